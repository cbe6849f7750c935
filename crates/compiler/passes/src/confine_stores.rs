//! Keeps a kernel's stores to global memory within one range, so that `checksum` knows all that a launch has changed.
//!
//! A thread that would store elsewhere has *strayed*: it says so in a [`StoreBounds`], and ends.

use crate::Prepared;
use crate::global_accesses::{AccessPass, apply};
use crate::word_struct::word_struct;
use warpguard_device::layout::STORE_BOUNDS;
use warpguard_ir::{Access, Builder, Instruction, Reg, Wait, op, when};

word_struct! {
    /// What lies at `layout::STORE_BOUNDS`.
    StoreBounds, Field {
        start Start,
        end End,
        /// The kernel sets it.
        strayed Strayed,
    }
}

struct Confine;

/// `None` if a thread can't end early, since others count its arrival at a barrier.
pub fn confine_stores(prepared: &Prepared) -> Option<Prepared> {
    let is_counted =
        |instruction: &Instruction| instruction.effects().wait == Some(Wait::NamedBarrier);
    (!prepared.instructions().any(is_counted))
        .then(|| Prepared::new(apply(&Confine, prepared.clone().into_module())))
}

impl AccessPass for Confine {
    const NAME: &'static str = "confine";

    fn access(
        &self,
        code: &mut Builder,
        instruction: &Instruction,
        access: &Access,
    ) -> Option<Reg> {
        let bytes = access.bytes.filter(|_| access.writes())?;
        let bounds = code.compute(op!(Mov.B64, STORE_BOUNDS));
        let [start, end] = [Field::Start, Field::End]
            .map(|field| code.compute(op!(Ld.Global.Nc.U64, field.at(bounds))));
        let address = code.compute(op!(Add.S64, access.address.base, access.address.offset));
        let last = code.compute(op!(Sub.S64, end, bytes));
        let is_below = code.compute(op!(Setp.Lt.U64, address, start));
        let is_outside = code.compute(op!(Setp.Gt.Or.U64, address, last, is_below));
        let is_global = access.space.is_none().then(|| code.compute(op!(Isspacep.Global, address)));
        let is_made = code.both(is_global.map(when), instruction.predicate);
        let strays = code.both(is_made, when(is_outside));
        code.push_if(strays, op!(St.Global.U32, Field::Strayed.at(bounds), 1));
        code.push_if(strays, op!(Exit));
        None
    }
}
