//! Makes a kernel access the arena's copy of registered host memory, in place of the original.
//!
//! Only the address of an access changes. So the kernel sees the host's own pointers, as it does
//! in CUDA, wherever they are kept.
//!
//! Registered memory is the program's own host memory, which it has made visible to kernels with
//! `cudaHostRegister`. It lies outside the arena. An [`Alias`] pairs one such range with its copy.

use crate::Prepared;
use crate::global_accesses::{self, AccessPass};
use warpguard_device::Alias;
use warpguard_ir::{Access, Address, Builder, Instruction, Reg, op};

struct Aliases<'a>(&'a [Alias]);

/// Without aliases, the kernel stays as it is.
pub fn alias(prepared: Prepared, aliases: &[Alias]) -> Prepared {
    if aliases.is_empty() {
        return prepared;
    }
    Prepared::new(global_accesses::apply(&Aliases(aliases), prepared.into_module()))
}

impl AccessPass for Aliases<'_> {
    const NAME: &'static str = "alias";

    fn access(&self, code: &mut Builder, _: &Instruction, access: &Access) -> Option<Reg> {
        let Address { base, offset } = access.address;
        let distance = code.compute(op!(Mov.B64, 0));
        for alias in self.0 {
            let within = code.compute(op!(Add.S64, base, (offset as u64).wrapping_sub(alias.host)));
            let is_inside = code.compute(op!(Setp.Lt.U64, within, alias.len));
            let to_copy = alias.copy.wrapping_sub(alias.host);
            code.push(op!(Selp.B64, distance, to_copy, distance, is_inside));
        }
        Some(code.compute(op!(Add.S64, base, distance)))
    }
}
