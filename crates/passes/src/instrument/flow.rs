//! Branches, calls and frames: fuel, the stack, and the ways in which a thread ends.

use super::abi::{Halt, Orders, Slot};
use super::emitter::{EXIT_LABEL, Emitter, HALT_LABEL, STOP_LABEL, Shared, state::*};
use super::{Mode, sync};
use crate::Refusal;
use crate::build::{Arg, op, unless, when};
use crate::number_functions::{call_operands, pieces};
use warpguard_ptx::{Guard, Instruction, Opcode, Operand, Space, Statement, Type, Variable};

/// Our stand-in for `vprintf`, from `printf.ptx`.
const PRINTF: &str = "wg$printf";
/// Its address tells how much of the real stack is in use.
const STACK_MARKER: &str = "wg$marker";
/// A sleep may be shorter than asked, and a loop of long ones would outlast any fuel.
const LONGEST_SLEEP_NS: u32 = 1000;
/// A thread reads the clock, or looks for another's halt, once in this much fuel.
const LOOK_EVERY: i64 = 1 << 10;

pub fn is_printf(instruction: &Instruction) -> bool {
    instruction.call().is_some_and(|call| call.callee == "vprintf")
}

impl Shared<'_> {
    /// How much of the real stack the frames of a recursion may take. Guarded frames are larger
    /// than the program's own.
    fn recursion_budget(&self) -> u32 {
        self.plan.stack.saturating_add(self.options.stack_limit.saturating_mul(4)).min(480 << 10)
    }

    /// The budget, and room for the frames that are opened before it is next checked.
    pub fn real_stack(&self) -> u32 {
        let registers = self.module.definitions().flat_map(|function| function.variables());
        let spills: u64 = registers
            .filter(|v| v.space == Space::Reg)
            .map(|v| v.size() * u64::from(v.count.unwrap_or(1)))
            .sum();
        let margin = (1024 + spills).min(16 << 10) as u32;
        if self.plan.recursive {
            (self.recursion_budget() + margin).next_multiple_of(16)
        } else {
            0
        }
    }
}

impl Emitter<'_, '_> {
    pub fn flow(&mut self, mut instruction: Instruction) -> Result<(), Refusal> {
        match instruction.opcode() {
            Opcode::Bra => {
                let target = instruction.operands.first().and_then(Operand::as_name);
                if let Some(start) = target.and_then(|label| self.labels.get(label)).copied() {
                    self.note_line(instruction.line);
                    self.burn(self.position - start);
                }
                self.code.push(instruction);
            }
            Opcode::Brx => self.jump_table(instruction)?,
            Opcode::Call => self.call(instruction)?,
            Opcode::Trap | Opcode::Brkpt => self.halt(None, Halt::Trap, instruction.line),
            Opcode::Nanosleep => {
                for duration in &mut instruction.operands {
                    *duration = self
                        .code
                        .value(Type::B32, op!("min.u32", *duration, LONGEST_SLEEP_NS))
                        .operand();
                }
                self.code.push(instruction);
            }
            opcode => self.finish_thread_or_return(opcode),
        }
        Ok(())
    }

    /// Takes fuel, and stops the thread if that was the last, or if an access has failed.
    ///
    /// A thread that may be waiting for another block also stops once any thread has halted. The
    /// launch's outcome is known then, and what the thread waits for may never come.
    pub fn burn(&mut self, instructions: u32) {
        self.code.push(op!("sub.s64", FUEL, FUEL, instructions.max(1)));
        let timed = self.shared.options.timed;
        // The blocks of jobs wait for no others.
        let polls = self.plan.polls && self.shared.options.mode != Mode::Jobs;
        if timed || polls {
            let within = self.code.value(Type::B64, op!("and.b64", FUEL, LOOK_EVERY - 1));
            let looks = op!("setp.ge.s64", within, LOOK_EVERY - i64::from(instructions.max(1)));
            let looks = self.code.value(Type::Pred, looks);
            if timed {
                self.spend_fuel_if_above(&looks, "mov.u64", "%globaltimer", DUE);
            }
            if polls {
                self.spend_fuel_if_above(
                    &looks,
                    "ld.volatile.global.u32",
                    Self::control(Slot::Halt),
                    0,
                );
            }
        }
        let stop = self.code.value(Type::Pred, op!("setp.lt.or.s64", FUEL, 0, BAD));
        self.code.guarded(when(&stop), op!("bra", STOP_LABEL));
    }

    /// Where `looks` holds, reads `source`, and takes all the fuel if the value is above `limit`.
    fn spend_fuel_if_above(&mut self, looks: &str, read: &str, source: impl Arg, limit: impl Arg) {
        let value = self.code.value(Type::B64, op!("mov.b64", 0));
        self.code.guarded(when(looks), op!(read, value, source));
        let above = self.code.value(Type::Pred, op!("setp.gt.u64", value, limit));
        self.code.guarded(when(&above), op!("mov.b64", FUEL, -1));
    }

    pub fn stop_if_bad(&mut self) {
        self.code.guarded(when(BAD), op!("bra", STOP_LABEL));
    }

    /// Remembers the line for a halt, unless an access has already failed.
    pub fn note_line(&mut self, line: u32) {
        if self.traced && line != 0 {
            self.code.guarded(unless(BAD), op!("mov.b32", LINE, line));
        }
    }

    pub fn halt(&mut self, guard: Option<Guard>, halt: Halt, line: u32) {
        self.stop_if_bad();
        self.code.push(op!("mov.b32", HALT, halt as u32));
        self.code.push(op!("mov.b32", LINE, line));
        self.code.guarded(guard, op!("bra", HALT_LABEL));
    }

    pub fn finish_thread_or_return(&mut self, opcode: Opcode) {
        self.stop_if_bad();
        if opcode == Opcode::Ret && !self.function.is_kernel {
            self.save_for_caller();
            self.code.push(op!("ret"));
        } else {
            // Lanes may be held back on their way to the common exit, so say it here already.
            sync::mark_exited(self);
            self.code.push(op!("bra", EXIT_LABEL));
        }
    }

    fn jump_table(&mut self, instruction: Instruction) -> Result<(), Refusal> {
        let table = instruction.operands.get(1).and_then(Operand::as_name);
        let length = self.function.statements().find_map(|statement| match statement {
            Statement::Targets { name, targets, .. } if Some(name.as_str()) == table => {
                Some(targets.len())
            }
            _ => None,
        });
        let length = length.ok_or_else(|| Refusal::of(&instruction, "has no list of targets"))?;
        let outside =
            self.code.value(Type::Pred, op!("setp.ge.u32", instruction.operands[0], length));
        self.halt(when(&outside), Halt::BadOperand, instruction.line);
        self.burn(self.position);
        self.code.push(instruction);
        Ok(())
    }

    fn call(&mut self, mut instruction: Instruction) -> Result<(), Refusal> {
        let call =
            instruction.call().ok_or_else(|| Refusal::of(&instruction, "names no function"))?;
        let callee = match call.callee {
            "__assertfail" => {
                self.halt(None, Halt::Assert, instruction.line);
                return Ok(());
            }
            "vprintf" if self.function.name == PRINTF => {
                self.stop_if_bad();
                self.code.push(instruction);
                return Ok(());
            }
            "vprintf" => PRINTF,
            callee => callee,
        };
        self.stop_if_bad();
        self.save_for_callee();
        let state = self.code.argument(Type::B64, SAVED);
        let arguments = [call.arguments, &[state]].concat();
        instruction.operands = call_operands(call.returns.to_vec(), callee, arguments);
        self.code.push(instruction);
        self.reload();
        self.code.push(op!("add.u32", TOP, FRAME, self.frame.size));
        Ok(())
    }

    /// Takes this function's frame from the stack, as zeros but for the copied parameters.
    pub fn open_frame(&mut self) {
        let size = self.frame.size;
        self.code.push(op!("mov.b32", FRAME, TOP));
        self.code.push(op!("add.u32", TOP, FRAME, size));
        if self.plan.recursive && !self.function.is_kernel {
            self.check_stack();
        }
        if size == 0 {
            return;
        }
        let frame = self.code.value(Type::B64, op!("cvt.u64.u32", FRAME));
        let frame = self.code.value(Type::B64, op!("add.u64", frame, STACK));
        let end = self.code.value(Type::B64, op!("add.u64", frame, size));
        let next = self.code.value(Type::B64, op!("mov.b64", frame));
        let again = self.code.label();
        self.code.place(&again);
        self.code.push(op!(
            "st.local.v4.b32",
            Operand::address(&next, 0),
            Operand::Vector(vec![Operand::Int(0); 4])
        ));
        self.code.push(op!("add.u64", next, next, 16));
        let more = self.code.value(Type::Pred, op!("setp.lt.u64", next, end));
        self.code.guarded(when(&more), op!("bra", again));
        for param in &self.function.params {
            let Some(&start) = self.frame.offsets.get(&param.name) else { continue };
            for (ty, offset) in pieces(param) {
                let load =
                    op!(format!("ld.param.{}", ty.name()), Operand::address(&param.name, offset));
                let value = self.code.value(if ty == Type::B8 { Type::B16 } else { ty }, load);
                let place = Operand::address(&frame, i64::from(start) + offset);
                self.code.push(op!(format!("st.local.{}", ty.name()), place, value));
            }
        }
    }

    /// Both stacks must hold: ours, whose limit is the same on every device, and the real one.
    fn check_stack(&mut self) {
        self.code.statement(Statement::Variable(Variable::bytes(
            Space::Local,
            STACK_MARKER,
            4,
            Some(4),
        )));
        let here = self.code.value(Type::B64, op!("mov.u64", STACK_MARKER));
        self.code.push(op!("st.local.u32", Operand::address(&here, 0), TOP));
        let used = self.code.value(Type::B64, op!("sub.s64", SAVED, here));
        let used = self.code.value(Type::B64, op!("abs.s64", used));
        let full = self.code.value(Type::Pred, op!("setp.gt.u32", TOP, self.plan.stack));
        let full = self
            .code
            .value(Type::Pred, op!("setp.gt.or.u64", used, self.shared.recursion_budget(), full));
        self.halt(when(&full), Halt::StackOverflow, self.function.line);
    }

    /// The three instructions that `printf.ptx` has beyond PTX.
    pub fn printf_primitive(&mut self, instruction: &Instruction) {
        let operand = &instruction.operands[0];
        if instruction.has("printed") {
            self.code.guarded(
                unless(BAD),
                op!("red.global.add.u64", Self::control(Slot::Printed), operand),
            );
        } else if instruction.has("echo") {
            let echo = self.flag(Orders::ECHO);
            self.code.push(op!("mov.pred", operand, echo));
        } else {
            let address = self.code.value(Type::B64, op!("mov.b64", operand));
            let real = self.locate_generic(&address, true, false).real;
            self.code.push(op!("mov.b64", operand, real));
        }
    }
}
