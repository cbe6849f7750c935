//! The points at which other passes add their code to a sandboxed kernel.
//!
//! Fault injection and block replay are such extensions. The sandbox calls each method at its
//! place, as it emits a function.

use super::state::BAD;
use super::{Emitter, Param};
use warpguard_ir::{Builder, Instruction, Predicate, Refusal, Reg, op};

/// Code that runs inside the sandbox. The sandbox checks none of it, so it must be safe by itself.
///
/// The methods are in the order in which their code runs. Each does nothing by default.
#[allow(unused_variables)]
pub trait Extension {
    /// The parameters that the extension reads so often that every function holds them in these
    /// registers.
    fn held_parameters(&self) -> &[(Param, Reg)] {
        &[]
    }

    /// The registers that it sets in the kernel, and that every function must see.
    fn inherited_registers(&self) -> &[Reg] {
        &[]
    }

    /// Registers that every function must see, and whose changes a callee also passes back to its
    /// caller.
    fn updated_registers(&self) -> &[Reg] {
        &[]
    }

    /// Emits the first code of each function. None of the sandbox's state is set yet.
    fn start_function(&self, code: &mut Builder) {}

    /// Emits code at the kernel's start. If it returns a predicate, the kernel's body is emitted twice: threads
    /// for which it holds run a [traced](Emitter::is_traced) copy, and the others a faster one.
    fn enter_kernel(&self, emitter: &mut Emitter, identity: Identity) -> Option<Reg> {
        None
    }

    /// Emits code before the body of each function, when all state is set.
    fn begin_body(&self, emitter: &mut Emitter) {}

    /// Whether [`before_checks`](Self::before_checks) may change addresses in the body being emitted.
    fn changes_addresses(&self, emitter: &Emitter) -> bool {
        false
    }

    /// Emits code before the addresses of an instruction are checked. They are in these registers.
    fn before_checks(
        &self,
        emitter: &mut Emitter,
        original: &Instruction,
        predicate: Option<Predicate>,
        addresses: &[Reg],
    ) -> Result<(), Refusal> {
        Ok(())
    }

    /// Emits code between the check of an access that may be to global memory and the access itself.
    /// It may return the address to access in place of the real one.
    fn before_global_access(&self, emitter: &mut Emitter, access: &CheckedAccess) -> Option<Reg> {
        None
    }

    /// May emit other code in place of a warp-wide instruction, once all its lanes are present. Returns whether it did.
    fn replace_collective(&self, emitter: &mut Emitter, instruction: &Instruction) -> bool {
        false
    }

    /// Emits code after one of the function's instructions. `predicate` holds where that has run.
    fn after_instruction(
        &self,
        emitter: &mut Emitter,
        original: &Instruction,
        predicate: Option<Predicate>,
    ) -> Result<(), Refusal> {
        Ok(())
    }

    /// Emits code wherever a thread leaves the function: by a call, a return or its end.
    fn leave_function(&self, emitter: &mut Emitter) {}

    /// Emits the last code that a thread runs, whether it has halted or finished.
    fn end_thread(&self, emitter: &mut Emitter) {}
}

/// A thread as a fault's ID names it. Each register has 64 bits.
#[derive(Clone, Copy)]
pub struct Identity {
    /// The linear index of the block. In a protected program, it counts over all replicas.
    pub block: Reg,
    /// The linear index of the thread in that block, and the number of threads in it.
    pub thread: Reg,
    pub threads: Reg,
}

/// An access that may be to global memory, after its check.
pub struct CheckedAccess {
    /// The address as the program sees it, and as the device does.
    pub address: Reg,
    pub real_address: Reg,
    pub bytes: u32,
    pub writes: bool,
    pub(super) predicate: Option<Predicate>,
    pub(super) outside_arena: Reg,
}

impl CheckedAccess {
    /// Returns a predicate that holds where the access is really made, and is to the arena.
    pub fn is_made(&self, code: &mut Builder) -> Reg {
        let is_made = code.compute(op!(Or.Pred, BAD, self.outside_arena));
        code.push(op!(Not.Pred, is_made, is_made));
        if let Some(predicate) = self.predicate {
            code.push(op!(And.Pred, is_made, is_made, predicate));
        }
        is_made
    }
}
