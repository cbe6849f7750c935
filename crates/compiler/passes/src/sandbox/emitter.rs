//! Walks one function, and sends each instruction to the part of the sandbox that handles it.
//!
//! [`Emitter`] has further methods in most other files of this folder. The [parent module](super)
//! defines the terms.

use super::plan::{Frame, Plan};
use super::state::BAD;
use super::{Config, Extension, runs};
use crate::assumptions::allow_divergence;
use std::collections::HashMap;
use warpguard_ir::analysis::{StoredTypes, maybe_undefined};
use warpguard_ir::{
    AccessKind, Builder, DirectiveKind, Flow, Function, Instruction, Label, Module,
};
use warpguard_ir::{Opcode, Predicate, Refusal, Space, Statement, Var, op, unless, when};

/// Emits the sandboxed form of one function.
pub struct Emitter<'a> {
    pub code: Builder,
    /// The module before it is sandboxed.
    pub module: &'a Module,
    pub config: &'a Config,
    /// Whether the body being emitted keeps track of its line, and can note the types of its stores.
    /// Extensions add their slow code only there.
    pub is_traced: bool,
    pub(super) function: &'a Function,
    pub(super) plan: &'a Plan,
    pub(super) frame: &'a Frame,
    pub(super) extensions: &'a [&'a dyn Extension],
    pub(super) stored_types: StoredTypes<'a>,
    /// The warp-wide instructions before which lanes must wait for each other: see [`runs::runs`].
    pub(super) runs: HashMap<u32, String>,
    /// A number for each kind of warp-wide instruction in the module. Only lanes with equal numbers meet.
    pub(super) meeting_keys: &'a mut HashMap<String, u32>,
    pub(super) body: BodyState,
}

/// What is known of the copy of the body that is being emitted.
#[derive(Default)]
pub struct BodyState {
    /// How many of its instructions have been emitted.
    pub position: u32,
    /// The position of each label that has been passed.
    pub labels: HashMap<Label, u32>,
    pub table_lengths: HashMap<Label, usize>,
    pub parameter_sizes: HashMap<Var, u64>,
}

impl<'a> Emitter<'a> {
    pub(super) fn new(
        module: &'a Module,
        function: &'a Function,
        config: &'a Config,
        plan: &'a Plan,
        extensions: &'a [&'a dyn Extension],
        meeting_keys: &'a mut HashMap<String, u32>,
    ) -> Self {
        Emitter {
            code: Builder::new("wg", function),
            module,
            config,
            is_traced: true,
            function,
            plan,
            frame: &plan.frames[&function.id],
            extensions,
            stored_types: StoredTypes::of(function),
            runs: runs::runs(function),
            meeting_keys,
            body: BodyState::default(),
        }
    }

    pub(super) fn emit(mut self) -> Result<Function, Refusal> {
        let (added_parameter, runs_traced) = match self.function.is_kernel {
            true => self.enter_kernel(),
            false => (self.enter_function(), None),
        };
        self.extensions.iter().for_each(|extension| extension.begin_body(&mut self));
        self.open_frame();
        let fast_start = runs_traced.map(|predicate| self.code.skip_unless(when(predicate)));
        self.emit_body(self.function)?;
        if let Some(fast_start) = fast_start {
            self.code.place(fast_start);
            self.is_traced = false;
            let fast_copy = self.code.separate_copy(self.function);
            self.emit_body(&fast_copy)?;
        }
        self.emit_thread_end();
        let mut sandboxed = self.function.clone();
        self.code.finish(&mut sandboxed);
        sandboxed.params.push(added_parameter);
        sandboxed.directives.retain(|directive| directive.kind != DirectiveKind::Noreturn);
        Ok(sandboxed)
    }

    fn emit_body(&mut self, function: &Function) -> Result<(), Refusal> {
        self.body = BodyState::of(function);
        // A read of an undefined register must give the same value in every run.
        maybe_undefined(function).into_iter().for_each(|reg| self.code.clear_if(None, reg));
        for statement in &function.body {
            match statement {
                Statement::Instruction(instruction) => self.emit_instruction(instruction)?,
                // Shared and local variables have moved into the sandbox's arrays.
                Statement::Variable(variable) if variable.space != Space::Param => {}
                Statement::Label(label) => {
                    self.body.labels.insert(*label, self.body.position);
                    self.code.place(*label);
                }
                other => self.code.keep(other.clone()),
            }
        }
        self.return_or_exit(Flow::Return);
        Ok(())
    }

    fn emit_instruction(&mut self, original: &Instruction) -> Result<(), Refusal> {
        self.body.position += 1;
        let (effects, mut instruction) = (original.effects(), original.clone());
        // A fault can make any branch diverge.
        allow_divergence(&mut instruction);
        // These become several instructions with branches among them, so a branch replaces their predicate.
        let has_branches =
            effects.wait.is_some() || !matches!(effects.flow, Flow::Next | Flow::Branch);
        let skipped_unless = instruction.predicate.take_if(|_| has_branches);
        let skip = skipped_unless.map(|predicate| self.code.skip_unless(predicate));
        let has_run = self.preserved_predicate(&instruction);
        self.resolve_symbols(&mut instruction)?;
        if effects.flow != Flow::Next {
            self.emit_jump(instruction, effects.flow)?;
        } else if effects.sleeps {
            self.emit_sleep(instruction);
        } else if effects.accesses().any(|access| access.kind == AccessKind::Prefetch) {
            // A prefetch changes no result, so it is left out and needs no check.
        } else if matches!(original.opcode, Opcode::Cvta | Opcode::Isspacep) {
            self.convert_address(instruction)?;
        } else if !self.emit_printf_primitive(&instruction) {
            let checked = self.check_accesses(instruction, original)?;
            match effects.wait {
                Some(wait) => self.emit_wait(checked, wait)?,
                None => self.code.push(checked),
            }
        }
        for extension in self.extensions {
            extension.after_instruction(self, original, has_run)?;
        }
        skip.inspect(|skip| self.code.place(*skip));
        Ok(())
    }

    /// The instruction's predicate, in a register that the instruction doesn't overwrite.
    fn preserved_predicate(&mut self, instruction: &Instruction) -> Option<Predicate> {
        let predicate = instruction.predicate?;
        if !instruction.writes().contains(&predicate.reg) {
            return Some(predicate);
        }
        Some(Predicate { reg: self.code.compute(op!(Mov.Pred, predicate.reg)), ..predicate })
    }

    /// A predicate that holds where `predicate` does and no access has failed.
    pub(super) fn unless_bad(&mut self, predicate: Option<Predicate>) -> Predicate {
        let Some(predicate) = predicate else { return unless(BAD) };
        let is_good = self.code.compute(op!(Not.Pred, BAD));
        when(self.code.compute(op!(And.Pred, is_good, predicate)))
    }
}

impl BodyState {
    fn of(function: &Function) -> BodyState {
        let table_length = |statement: &Statement| match statement {
            Statement::BranchTargets { name, targets } => Some((*name, targets.len())),
            _ => None,
        };
        let variables = function.signature().chain(function.variables());
        BodyState {
            table_lengths: function.body.iter().filter_map(table_length).collect(),
            parameter_sizes: variables.map(|variable| (variable.var, variable.size())).collect(),
            ..BodyState::default()
        }
    }
}
