//! Signs that a kernel's result or its path depends on the order in which threads run.
//!
//! Replicas and replays of such a kernel may differ without any fault.

use crate::{AccessKind, Instruction, Module, Qualifier, Reg, Special, Type, Variable};
use std::collections::HashSet;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Scheduling {
    /// It sums floating-point values atomically, so rounding depends on the order.
    pub float_atomics: bool,
    /// It uses the result of an atomic, or exchanges values with one.
    pub ordered_atomics: bool,
    /// It reads memory in a way that sees other blocks' progress, as waiting for them does.
    pub polls: bool,
    /// It reads a clock, a performance counter, or the place where it runs.
    pub observes_hardware: bool,
}

impl Scheduling {
    /// The signs in all functions of a module.
    pub fn of(module: &Module) -> Scheduling {
        let mut found = Scheduling::default();
        for function in &module.functions {
            // The caller reads a result that is returned in a register.
            let returned = function.returns.iter().filter_map(Variable::as_register);
            let read =
                function.instructions().flat_map(Instruction::reads).chain(returned).collect();
            function.instructions().for_each(|instruction| found.note(instruction, &read));
        }
        found
    }

    fn note(&mut self, instruction: &Instruction, read: &HashSet<Reg>) {
        use Qualifier::*;
        self.observes_hardware |= instruction.specials().any(Special::observes_hardware);
        for access in instruction.effects().accesses() {
            match access.kind {
                AccessKind::Update => {
                    let is_used = instruction.writes().iter().any(|reg| read.contains(reg));
                    let is_float = instruction.ty().is_some_and(Type::is_float);
                    self.float_atomics |= instruction.has(Add) && is_float;
                    self.ordered_atomics |= is_used || instruction.has_any(&[Exch, Cas]);
                    self.polls |= is_used && access.may_be_global;
                }
                AccessKind::Read => {
                    let is_coherent = instruction.has_any(&[Volatile, Relaxed, Acquire, Cv]);
                    self.polls |= is_coherent && access.may_be_global;
                }
                AccessKind::Write | AccessKind::Prefetch => {}
            }
        }
    }

    /// The first sign that was found, as a sentence for users.
    pub fn describe(&self) -> Option<&'static str> {
        [
            (self.float_atomics, "it adds floating-point values atomically"),
            (self.ordered_atomics, "it uses the results of atomics, or exchanges values with them"),
            (self.polls, "it watches memory that other threads write"),
            (self.observes_hardware, "it reads a clock or its SM's number"),
        ]
        .into_iter()
        .find_map(|(found, text)| found.then_some(text))
    }
}
