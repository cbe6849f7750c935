//! Sends a kernel's accesses to registered host memory to the copy of it in the arena.
//!
//! Only the address of an access changes. So the kernel sees the host's own pointers, as it does
//! in CUDA, wherever they are kept.

use crate::build::{Code, op};
use crate::global_accesses::{self, AccessPass, Address};
use warpguard_device::Alias;
use warpguard_ptx::{Instruction, Module, Type};

struct Aliases<'a>(&'a [Alias]);

/// Rewrites a [prepared](crate::prepare) module. Without aliases, it stays as it is.
pub fn alias(prepared: Module, aliases: &[Alias]) -> Module {
    if aliases.is_empty() { prepared } else { global_accesses::apply(&Aliases(aliases), &prepared) }
}

impl AccessPass for Aliases<'_> {
    const PREFIX: &'static str = "alias";

    fn access(&self, code: &mut Code, _: &Instruction, address: &Address) -> Option<String> {
        let distance = code.value(Type::B64, op!("mov.b64", 0));
        for alias in self.0 {
            let bias = (address.offset as u64).wrapping_sub(alias.host);
            let within = code.value(Type::B64, op!("add.s64", address.base, bias));
            let inside = code.value(Type::Pred, op!("setp.lt.u64", within, alias.len));
            let to_copy = alias.copy.wrapping_sub(alias.host);
            code.push(op!("selp.b64", distance, to_copy, distance, inside));
        }
        Some(code.value(Type::B64, op!("add.s64", address.base, distance)))
    }
}
