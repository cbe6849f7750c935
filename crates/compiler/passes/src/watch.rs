//! Makes a kernel note its accesses to host-visible memory: managed, pinned and registered buffers.
//!
//! No CUDA call tells which of those a kernel uses, and the runtime needs to know which to keep
//! track of. They lie in the arena below `layout::ORIGIN`. The pass comes after all others, so it
//! sees the addresses that really are accessed.

use crate::global_accesses::{self, AccessPass};
use crate::silence::silence_module;
use crate::verified;
use warpguard_device::layout::{
    BASE, HOST_ACCESSED, HOST_PAGES_ACCESSED, ORIGIN, PAGE_BITS, PRIVATE_HOST_OFFSET, PROGRAM_END,
    SNAPSHOT_OFFSET,
};
use warpguard_ir::{
    Access, Address, Builder, Instruction, Refusal, Reg, Type, at, lower, op, when,
};
use warpguard_ptx as ptx;

/// Whether the thread has accessed host-visible memory in this function.
const SEEN: Reg = Reg::reserved("watch_seen", Type::Pred);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Watch {
    /// It notes only whether there was any, at [`HOST_ACCESSED`]. That costs a comparison for each access.
    Any,
    /// It notes the pages, at [`HOST_PAGES_ACCESSED`].
    Pages,
    /// The same, and those accesses go to the [private copy](PRIVATE_HOST_OFFSET).
    PagesOfPrivateCopy,
    /// The same, and all accesses to the arena go to its [snapshot](SNAPSHOT_OFFSET). It prints nothing.
    PagesOfSnapshot,
}

/// Rewrites a kernel on its way to the device, and so takes and returns PTX.
pub fn watch(module: &ptx::Module, kernel: &str, how: Watch) -> Result<ptx::Module, Refusal> {
    let watched = global_accesses::apply(&how, lower(module, kernel)?);
    let watched = if how == Watch::PagesOfSnapshot { silence_module(watched) } else { watched };
    Ok(verified(watched).to_ptx())
}

impl AccessPass for Watch {
    const NAME: &'static str = "watch";

    fn enter(&self, code: &mut Builder) {
        if *self == Watch::Any {
            code.push(op!(Mov.Pred, SEEN, 0));
        }
    }

    fn access(
        &self,
        code: &mut Builder,
        instruction: &Instruction,
        access: &Access,
    ) -> Option<Reg> {
        let Address { base, offset } = access.address;
        let above = code.compute(op!(Add.S64, base, offset.wrapping_sub(BASE as i64)));
        if *self == Watch::Any {
            let note = op!(Setp.Lt.Or.U64, SEEN, above, ORIGIN - BASE, SEEN);
            code.push_if(instruction.predicate, note);
            return None;
        }
        let on_host = code.compute(op!(Setp.Lt.U64, above, ORIGIN - BASE));
        let page = code.compute(op!(Shr.U64, above, PAGE_BITS));
        // Each page has two bytes: the first marks a read, and the second a write.
        let marks = code.compute(op!(Mad.Lo.U64, page, 2, HOST_PAGES_ACCESSED));
        let made = code.both(instruction.predicate, when(on_host));
        let mark = at(marks, access.writes().into());
        code.push_if(made, op!(St.Global.U8, mark, 1));
        let (moves, distance) = match self {
            Watch::Any | Watch::Pages => return None,
            Watch::PagesOfPrivateCopy => (on_host, PRIVATE_HOST_OFFSET),
            Watch::PagesOfSnapshot => {
                let in_arena = op!(Setp.Lt.U64, above, PROGRAM_END - BASE);
                (code.compute(in_arena), SNAPSHOT_OFFSET)
            }
        };
        let distance = code.compute(op!(Selp.B64, distance, 0, moves));
        Some(code.compute(op!(Add.S64, base, distance)))
    }

    fn leave(&self, code: &mut Builder) {
        if *self == Watch::Any {
            let flag = code.compute(op!(Mov.B64, HOST_ACCESSED));
            code.push_if(when(SEEN), op!(St.Global.U8, at(flag, 0), 1));
        }
    }
}
