//! Rewrites branches, calls and returns, so that no thread runs for ever or overflows its stack.
//!
//! A thread has *fuel*: about how many more instructions it may run. Only loops and calls can
//! repeat code, so fuel is taken at each backward branch and at the start of each callee. A call
//! also opens a *frame* for the callee's local variables, in the [sandbox's stack](super::plan).

use super::state::*;
use super::{ControlField, Emitter, Halt, KernelParams};
use strum::EnumString;
use warpguard_ir::{
    Flow, FunctionId, Instruction, Operand, Origin, Predicate, Refusal, Reg, Space,
};
use warpguard_ir::{Special, ToOperand, Type, Var, Variable, at, op, unless, when};

/// Our stand-in for `vprintf`, from `printf.ptx`.
const PRINTF: &str = "wg$printf";
/// A local variable whose address tells how much of the real stack is in use.
const STACK_MARKER: Var = Var::reserved("wg$marker", Space::Local);
/// Sleeps are cut to this length, which PTX allows. A loop of long ones would take too long to use
/// up its fuel.
const LONGEST_SLEEP_NS: u32 = 1000;
/// A thread reads the clock, or looks for another's halt, once in this much fuel.
const CHECK_INTERVAL: i64 = 1 << 10;

/// The instructions that `printf.ptx` has beyond PTX. Its head says what they do.
#[derive(EnumString)]
enum PrintfPrimitive {
    #[strum(serialize = "wg.printed")]
    AddToHash,
    #[strum(serialize = "wg.echo")]
    IsEchoing,
    #[strum(serialize = "wg.real")]
    ToRealAddress,
}

impl Emitter<'_> {
    pub(super) fn emit_jump(
        &mut self,
        instruction: Instruction,
        flow: Flow,
    ) -> Result<(), Refusal> {
        match flow {
            Flow::Next => self.code.push(instruction),
            Flow::Branch => {
                // A branch backwards pays for the instructions that it may repeat.
                let target = instruction.operands.first().and_then(Operand::as_label);
                if let Some(start) = target.and_then(|label| self.body.labels.get(&label)).copied()
                {
                    self.note_line(instruction.origin);
                    self.burn(self.body.position - start);
                }
                self.code.push(instruction);
            }
            Flow::BranchTable => self.jump_table(instruction)?,
            Flow::Call => self.call(instruction)?,
            Flow::Trap => self.halt(None, Halt::Trap, instruction.origin),
            Flow::Return | Flow::Exit => self.return_or_exit(flow),
        }
        Ok(())
    }

    pub(super) fn emit_sleep(&mut self, mut sleep: Instruction) {
        for duration in &mut sleep.operands {
            *duration = self.code.compute(op!(Min.U32, *duration, LONGEST_SLEEP_NS)).to_operand();
        }
        self.code.push(sleep);
    }

    /// Takes fuel, and stops the thread if that was the last, or if an access has failed.
    ///
    /// A thread that may be waiting for another block also stops once any thread has halted. The
    /// launch's outcome is known then, and what the thread waits for may never come.
    pub(super) fn burn(&mut self, instructions: u32) {
        self.code.push(op!(Sub.S64, FUEL, FUEL, instructions.max(1)));
        let timed = self.config.timed;
        let polls = self.plan.polls && self.config.isolation.is_none();
        if timed || polls {
            // The check is due if the fuel has just crossed a multiple of the interval.
            let within = self.code.compute(op!(And.B64, FUEL, CHECK_INTERVAL - 1));
            let is_due = op!(Setp.Ge.S64, within, CHECK_INTERVAL - i64::from(instructions.max(1)));
            let is_due = self.code.compute(is_due);
            if timed {
                self.spend_fuel_if_above(is_due, op!(Mov.U64, Special::Globaltimer), DEADLINE);
            }
            if polls {
                let read_halt = op!(Ld.Volatile.Global.U32, control(ControlField::Halt));
                self.spend_fuel_if_above(is_due, read_halt, 0);
            }
        }
        let stop = self.code.compute(op!(Setp.Lt.Or.S64, FUEL, 0, BAD));
        self.code.push_if(when(stop), op!(Bra, STOP_LABEL));
    }

    /// Where `is_due` holds, runs `read`, and takes all the fuel if its result is above `limit`.
    /// `read` is given without its result operand.
    fn spend_fuel_if_above(&mut self, is_due: Reg, mut read: Instruction, limit: impl ToOperand) {
        let value = self.code.compute(op!(Mov.B64, 0));
        read.operands.insert(0, value.to_operand());
        self.code.push_if(when(is_due), read);
        let above = self.code.compute(op!(Setp.Gt.U64, value, limit));
        self.code.push_if(when(above), op!(Mov.B64, FUEL, -1));
    }

    pub(super) fn stop_if_bad(&mut self) {
        self.code.push_if(when(BAD), op!(Bra, STOP_LABEL));
    }

    /// Remembers the line for a halt, unless an access has already failed.
    pub(super) fn note_line(&mut self, origin: Origin) {
        if let Some(line) = origin.line().filter(|_| self.is_traced) {
            self.code.push_if(unless(BAD), op!(Mov.B32, LINE, line));
        }
    }

    /// Stops the thread where `predicate` holds. An earlier failed access is reported instead.
    pub(super) fn halt(&mut self, predicate: Option<Predicate>, halt: Halt, origin: Origin) {
        self.stop_if_bad();
        self.code.push(op!(Mov.B32, HALT, halt as u32));
        self.code.push(op!(Mov.B32, LINE, origin.line().unwrap_or(0)));
        self.code.push_if(predicate, op!(Bra, HALT_LABEL));
    }

    /// A return from the kernel is an exit.
    pub(super) fn return_or_exit(&mut self, flow: Flow) {
        self.stop_if_bad();
        if flow == Flow::Return && !self.function.is_kernel {
            self.save_for_caller();
            self.code.push(op!(Ret));
        } else {
            // Hardware may hold this lane back on its way to the common exit, so the lanes that
            // wait for it are told here already.
            self.mark_exited();
            self.code.push(op!(Bra, EXIT_LABEL));
        }
    }

    fn jump_table(&mut self, instruction: Instruction) -> Result<(), Refusal> {
        let table = instruction.operands.get(1).and_then(Operand::as_label);
        let length = table.and_then(|table| self.body.table_lengths.get(&table));
        let length = *length.ok_or_else(|| Refusal::of(&instruction, "has no list of targets"))?;
        let outside = self.code.compute(op!(Setp.Ge.U32, instruction.operands[0], length));
        self.halt(Some(when(outside)), Halt::BadOperand, instruction.origin);
        self.burn(self.body.position);
        self.code.push(instruction);
        Ok(())
    }

    fn call(&mut self, mut instruction: Instruction) -> Result<(), Refusal> {
        let refuse = || Refusal::of(&instruction, "names no function");
        let (callee, printf) =
            (instruction.callee().ok_or_else(refuse)?, FunctionId::added(PRINTF));
        if callee.is_failed_assertion() {
            self.halt(None, Halt::Assert, instruction.origin);
            return Ok(());
        }
        self.stop_if_bad();
        if self.function.id == printf {
            // This is the stand-in's own call of the real `vprintf`.
            self.code.push(instruction);
            return Ok(());
        }
        let callee = if callee.is_printf() { printf } else { callee.clone() };
        self.save_for_callee();
        instruction.redirect_call(callee, [self.code.argument(Type::B64, SAVED)]);
        self.code.push(instruction);
        self.reload();
        self.code.push(op!(Add.U32, TOP, FRAME, self.frame.size));
        Ok(())
    }

    /// Takes this function's frame from the stack, as zeros but for the copied parameters.
    pub(super) fn open_frame(&mut self) {
        let size = self.frame.size;
        self.code.push(op!(Mov.B32, FRAME, TOP));
        self.code.push(op!(Add.U32, TOP, FRAME, size));
        if self.plan.recursive && !self.function.is_kernel {
            self.check_stack();
        }
        if size == 0 {
            return;
        }
        let frame = self.code.compute(op!(Cvt.U64.U32, FRAME));
        let frame = self.code.compute(op!(Add.U64, frame, STACK));
        let end = self.code.compute(op!(Add.U64, frame, size));
        let next = self.code.compute(op!(Mov.B64, frame));
        let again = self.code.label();
        self.code.place(again);
        self.code.push(op!(
            St.Local.V4.B32,
            at(next, 0),
            Operand::Vector(vec![Operand::Int(0); 4])
        ));
        self.code.push(op!(Add.U64, next, next, 16));
        let more = self.code.compute(op!(Setp.Lt.U64, next, end));
        self.code.push_if(when(more), op!(Bra, again));
        for param in &self.function.params {
            let Some(&start) = self.frame.offsets.get(&param.var) else { continue };
            for (ty, offset) in param.pieces() {
                let value = self.code.compute(op!(Ld.Param[ty], at(param.var, offset)));
                self.code.push(op!(St.Local[ty], at(frame, i64::from(start) + offset), value));
            }
        }
    }

    /// Halts the thread if either stack overflows: the sandbox's, whose limit is the same on every
    /// device, or the real one.
    fn check_stack(&mut self) {
        self.code.declare(Variable::reserved_bytes(STACK_MARKER, 4, Some(4)));
        let here = self.code.compute(op!(Mov.U64, STACK_MARKER));
        self.code.push(op!(St.Local.U32, at(here, 0), TOP));
        let used = self.code.compute(op!(Sub.S64, SAVED, here));
        let used = self.code.compute(op!(Abs.S64, used));
        let full = self.code.compute(op!(Setp.Gt.U32, TOP, self.plan.stack));
        let full = self.code.compute(op!(Setp.Gt.Or.U64, used, self.plan.recursion_budget, full));
        self.halt(Some(when(full)), Halt::StackOverflow, self.function.origin);
    }

    /// Emits the code for a [`PrintfPrimitive`], and returns whether the instruction is one.
    pub(super) fn emit_printf_primitive(&mut self, instruction: &Instruction) -> bool {
        let primitive = instruction.unknown_opcode.as_ref().map(|_| instruction.mnemonic().parse());
        let (Some(Ok(primitive)), [operand]) = (primitive, &instruction.operands[..]) else {
            return false;
        };
        match primitive {
            PrintfPrimitive::AddToHash => {
                let hash = control(ControlField::Printed);
                self.code.push_if(unless(BAD), op!(Red.Global.Add.U64, hash, operand));
            }
            PrintfPrimitive::IsEchoing => {
                let is_echoing = self.flag(KernelParams::ECHO);
                self.code.push(op!(Mov.Pred, operand, is_echoing));
            }
            PrintfPrimitive::ToRealAddress => {
                let address = self.code.compute(op!(Mov.B64, operand));
                let real = self.locate_generic(address, true, false).real;
                self.code.push(op!(Mov.B64, operand, real));
            }
        }
        true
    }
}
