//! Emits the code with which a thread sets up the sandbox's [state](super::state), passes it to the
//! functions that it calls, and ends.
//!
//! Registers belong to one function. So a caller writes the state to an array in local memory, the
//! *saved state*, and each callee gets that array's address as an added parameter. The registers
//! that pass in this way are *carried*. Parameters that are needed often are *held*: each function
//! loads them into registers once.

use super::state::*;
use super::{
    ControlField, Emitter, HALT_SLOTS, Halt, Identity, KERNEL_PARAMS, KernelParams, Param,
};
use super::{ReplicaRole, SHARED_ARRAY};
use crate::replicate::position;
use warpguard_device::layout;
use warpguard_ir::Coordinates::{BlockIndex, BlockSize, GridSize, ThreadIndex};
use warpguard_ir::{Base, Operand, Reg, Space, Special, Type, Var, Variable, at, op, when};

/// The parameter that a function other than the kernel gains: the address of the saved state.
const SAVED_PARAM: Var = Var::reserved("wg$state", Space::Param);
/// The saved state: 8 bytes for each carried register, and then the [`KernelParams`].
const SAVED_ARRAY: Var = Var::reserved("wg$saved", Space::Local);
/// The one array that holds the frames of all functions.
const STACK_ARRAY: Var = Var::reserved("wg$stack", Space::Local);

impl Emitter<'_> {
    /// Reads one of the kernel's added parameters into a new register. It comes from the block's
    /// own record if that has it, and in a callee from the saved state.
    pub fn parameter(&mut self, param: Param, ty: Type) -> Reg {
        let in_record = (self.config.isolation)
            .and_then(|isolation| Some(at(isolation.record, (isolation.offset_of)(param)? as i64)));
        self.code.compute(match in_record {
            Some(address) => op!(Ld.Global[ty], address),
            None if self.function.is_kernel => op!(Ld.Param[ty], param.at(KERNEL_PARAMS)),
            None => {
                op!(Ld.Local[ty], at(SAVED, self.saved_params_offset() + param.offset() as i64))
            }
        })
    }

    /// Returns whether the kernel's parameters have this flag.
    pub fn flag(&mut self, flag: u64) -> Reg {
        let flags = self.parameter(Param::Flags, Type::B32);
        let set = self.code.compute(op!(And.B32, flags, flag));
        self.code.compute(op!(Setp.Ne.U32, set, 0))
    }

    /// Sets the state that each function has for itself.
    fn start_function(&mut self) {
        self.extensions.iter().for_each(|extension| extension.start_function(&mut self.code));
        self.code.push(op!(Mov.Pred, BAD, 0));
        self.code.push(op!(Mov.B32, LINE, 0));
        self.code.push(match self.config.isolation {
            Some(isolation) => op!(Mov.B64, CONTROL, isolation.record),
            None => op!(Mov.B64, CONTROL, layout::CONTROL),
        });
    }

    fn load_held_parameters(&mut self) {
        let added = self.extensions.iter().flat_map(|extension| extension.held_parameters());
        for &(param, reg) in HELD_PARAMETERS.iter().chain(added) {
            let value = self.parameter(param, reg.ty);
            self.code.push(op!(Mov[reg.ty], reg, value));
        }
    }

    /// Returns the parameter that the kernel gains, and the predicate of the threads that run a traced copy of its body.
    pub(super) fn enter_kernel(&mut self) -> (Variable, Option<Reg>) {
        self.start_function();
        self.load_held_parameters();
        let (identity, mut runs_traced) = (self.identify(), None);
        for extension in self.extensions {
            runs_traced = runs_traced.or(extension.enter_kernel(self, identity));
        }
        let fuel = self.parameter(Param::Fuel, Type::B64);
        self.code.push(op!(Mov.B64, FUEL, fuel));
        self.set_up_memory();
        // Once any thread has halted the outcome is known, so later threads do nothing.
        let halt = self.code.compute(op!(Ld.Global.U32, control(ControlField::Halt)));
        let has_halted = self.code.compute(op!(Setp.Ne.U32, halt, 0));
        self.code.push_if(when(has_halted), op!(Bra, EXIT_LABEL));
        if self.module.functions.len() > 1 {
            self.create_saved_state();
        }
        (KernelParams::declaration(), runs_traced)
    }

    /// Sets the state that depends on which thread and replica this is.
    fn identify(&mut self) -> Identity {
        let (thread, threads) = self.code.linear_index(ThreadIndex.axes(), BlockSize.axes());
        self.code.push(op!(Cvt.U32.U64, THREAD, thread));
        self.code.push(op!(Cvt.U32.U64, THREADS, threads));
        let halts = self.parameter(Param::Halts, Type::B64);
        self.code.push(op!(Add.S64, HALTS, CONTROL, halts));
        self.code.push(op!(Mov.B64, MIRROR, 0));
        self.code.push(op!(Mov.B64, DEADLINE, 0));
        if self.config.timed {
            let now = self.code.compute(op!(Mov.U64, Special::Globaltimer));
            let time = self.parameter(Param::Time, Type::B64);
            self.code.push(op!(Add.S64, DEADLINE, now, time));
        }
        if self.config.role == ReplicaRole::Contained {
            let replica = self.code.compute(op!(Cvt.U64.U32, position::REPLICA));
            // A block's own record has one place for the halts of all its replicas.
            let apart = self.config.isolation.map_or(HALT_SLOTS[1] - HALT_SLOTS[0], |_| 0);
            self.code.push(op!(Mad.Lo.U64, HALTS, replica, apart, HALTS));
            self.code.push(op!(Mul.Lo.U64, MIRROR, replica, layout::mirror(1)));
        }
        if self.config.role != ReplicaRole::Unreplicated {
            use position::{BLOCK, THREAD, THREADS};
            return Identity { block: BLOCK, thread: THREAD, threads: THREADS };
        }
        let (block, _) = self.code.linear_index(BlockIndex.axes(), GridSize.axes());
        Identity { block, thread, threads }
    }

    /// Finds the arrays that hold local and shared memory, and clears the shared one.
    fn set_up_memory(&mut self) {
        let (plan, code) = (self.plan, &mut self.code);
        code.push(op!(Mov.B32, TOP, 0));
        let stack =
            Variable::reserved_bytes(STACK_ARRAY, plan.stack_align, Some(plan.stack.into()));
        let stack = if plan.stack > 0 { code.declare(stack).into() } else { Base::Zero };
        code.push(op!(Mov.U64, STACK, stack));
        let shared = if plan.uses_shared() { SHARED_ARRAY.into() } else { Base::Zero };
        code.push(op!(Mov.U32, SHARED, shared));
        if plan.uses_shared() {
            self.clear_shared_memory();
        }
    }

    fn clear_shared_memory(&mut self) {
        let (again, done) = (self.code.label(), self.code.label());
        let size = self.code.compute(op!(Mov.U32, Special::DynamicSmemSize));
        let offset = self.code.compute(op!(Shl.B32, THREAD, 4));
        self.code.place(again);
        let past = self.code.compute(op!(Setp.Ge.U32, offset, size));
        self.code.push_if(when(past), op!(Bra, done));
        let address = self.code.compute(op!(Add.U32, SHARED, offset));
        self.code.push(op!(
            St.Shared.V4.B32,
            at(address, 0),
            Operand::Vector(vec![Operand::Int(0); 4])
        ));
        self.code.push(op!(Mad.Lo.U32, offset, THREADS, 16, offset));
        self.code.push(op!(Bra, again));
        self.code.place(done);
        self.code.push(op!(Barrier.Sync, 0));
    }

    /// The registers that a callee may change for its caller.
    fn updated_by_callees(&self) -> Vec<Reg> {
        let added = self.extensions.iter().flat_map(|extension| extension.updated_registers());
        [FUEL].into_iter().chain(added.copied()).collect()
    }

    /// All registers that pass from a function to its callees. Those that can change come first.
    fn carried(&self) -> Vec<Reg> {
        let mut carried = self.updated_by_callees();
        carried.extend([TOP, HALTS, MIRROR, DEADLINE, STACK, THREAD, THREADS, SHARED]);
        carried
            .extend(self.extensions.iter().flat_map(|extension| extension.inherited_registers()));
        carried
    }

    fn saved_params_offset(&self) -> i64 {
        8 * self.carried().len() as i64
    }

    fn create_saved_state(&mut self) {
        let params_offset = self.saved_params_offset();
        let size = params_offset as u64 + KernelParams::SIZE as u64;
        self.code.declare(Variable::reserved_bytes(SAVED_ARRAY, 8, Some(size)));
        self.code.push(op!(Mov.U64, SAVED, SAVED_ARRAY));
        self.save(self.carried().len());
        for offset in (0..KernelParams::SIZE as i64).step_by(8) {
            let word = self.code.compute(op!(Ld.Param.B64, at(KERNEL_PARAMS, offset)));
            self.code.push(op!(St.Local.B64, at(SAVED, params_offset + offset), word));
        }
    }

    /// Returns the parameter that the function gains.
    pub(super) fn enter_function(&mut self) -> Variable {
        self.start_function();
        self.code.push(op!(Ld.Param.B64, SAVED, at(SAVED_PARAM, 0)));
        self.reload();
        self.burn(self.function.instructions().count() as u32);
        Variable::reserved_scalar(SAVED_PARAM, Type::B64)
    }

    /// Saves the first `count` of the carried registers.
    fn save(&mut self, count: usize) {
        for (offset, reg) in (0..).step_by(8).zip(self.carried()).take(count) {
            self.code.push(op!(St.Local[reg.ty], at(SAVED, offset), reg));
        }
    }

    fn leave_function(&mut self) {
        self.extensions.iter().for_each(|extension| extension.leave_function(self));
    }

    /// Saves the state before a call. A callee also needs [`TOP`], where its frame starts.
    pub(super) fn save_for_callee(&mut self) {
        self.leave_function();
        self.save(self.updated_by_callees().len() + 1);
    }

    pub(super) fn save_for_caller(&mut self) {
        self.leave_function();
        self.save(self.updated_by_callees().len());
    }

    /// Loads all the state. A caller does so after each call, so that `ptxas` need not keep these
    /// registers in the real stack frame.
    pub(super) fn reload(&mut self) {
        for (offset, reg) in (0..).step_by(8).zip(self.carried()) {
            self.code.push(op!(Ld.Local[reg.ty], reg, at(SAVED, offset)));
        }
        self.load_held_parameters();
    }

    /// Emits the code at which every thread ends. Only the first halt of a launch is kept.
    pub(super) fn emit_thread_end(&mut self) {
        let code = &mut self.code;
        code.place(STOP_LABEL);
        code.push(op!(Selp.B32, HALT, Halt::BadAddress as u32, Halt::OutOfFuel as u32, BAD));
        code.place(HALT_LABEL);
        let earlier = code.compute(op!(Atom.Global.Cas.B32, control(ControlField::Halt), 0, HALT));
        let is_first = code.compute(op!(Setp.Eq.U32, earlier, 0));
        code.push_if(when(is_first), op!(St.Global.U32, control(ControlField::Line), LINE));
        code.place(EXIT_LABEL);
        self.mark_exited();
        self.leave_function();
        self.extensions.iter().for_each(|extension| extension.end_thread(self));
        self.code.push(op!(Exit));
    }
}
