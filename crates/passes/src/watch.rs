//! Makes a kernel note its accesses to host-visible memory.
//!
//! It comes after all other passes, and sees the addresses that really are accessed.

use crate::build::{Code, op, when};
use crate::global_accesses::{self, AccessPass, Address};
use warpguard_device::layout::{
    BASE, HOST_ACCESSED, HOST_PAGES_ACCESSED, ORIGIN, PAGE_BITS, PRIVATE_HOST_OFFSET, PROGRAM_END,
    SNAPSHOT_OFFSET,
};
use warpguard_ptx::{Instruction, Module, Operand, Type};

/// Whether the thread has accessed host-visible memory in this function.
const SEEN: &str = "%watch_seen";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Watch {
    /// It notes only whether there was any, at [`HOST_ACCESSED`]. That costs a comparison for each access.
    Any,
    /// It notes the pages, at [`HOST_PAGES_ACCESSED`].
    Pages,
    /// The same, and those accesses go to the [private copy](PRIVATE_HOST_OFFSET).
    PagesOfPrivateCopy,
    /// The same, and all accesses to the arena go to its [snapshot](SNAPSHOT_OFFSET).
    PagesOfSnapshot,
}

pub fn watch(module: &Module, how: Watch) -> Module {
    global_accesses::apply(&how, module)
}

impl AccessPass for Watch {
    const PREFIX: &'static str = "watch";

    fn enter(&self, code: &mut Code) {
        if *self == Watch::Any {
            code.declare(Type::Pred, SEEN);
            code.push(op!("mov.pred", SEEN, 0));
        }
    }

    fn access(&self, code: &mut Code, access: &Instruction, address: &Address) -> Option<String> {
        let Address { base, offset, .. } = address;
        let above = code.value(Type::B64, op!("add.s64", base, offset.wrapping_sub(BASE as i64)));
        if *self == Watch::Any {
            let note = op!("setp.lt.or.u64", SEEN, above, ORIGIN - BASE, SEEN);
            code.guarded(access.guard.clone(), note);
            return None;
        }
        let on_host = code.value(Type::Pred, op!("setp.lt.u64", above, ORIGIN - BASE));
        let page = code.value(Type::B64, op!("shr.u64", above, PAGE_BITS));
        let marks = code.value(Type::B64, op!("mad.lo.u64", page, 2, HOST_PAGES_ACCESSED));
        let made = code.both(access.guard.clone(), when(&on_host));
        let mark = Operand::address(marks, address.access.writes.into());
        code.guarded(made, op!("st.global.u8", mark, 1));
        let (moves, distance) = match self {
            Watch::Any | Watch::Pages => return None,
            Watch::PagesOfPrivateCopy => (on_host, PRIVATE_HOST_OFFSET),
            Watch::PagesOfSnapshot => {
                let in_arena = op!("setp.lt.u64", above, PROGRAM_END - BASE);
                (code.value(Type::Pred, in_arena), SNAPSHOT_OFFSET)
            }
        };
        let distance = code.value(Type::B64, op!("selp.b64", distance, 0, moves));
        Some(code.value(Type::B64, op!("add.s64", base, distance)))
    }

    fn leave(&self, code: &mut Code) {
        if *self == Watch::Any {
            let flag = code.value(Type::B64, op!("mov.b64", HOST_ACCESSED));
            code.guarded(when(SEEN), op!("st.global.u8", Operand::address(flag, 0), 1));
        }
    }
}
