//! Walks one function of a replica, and carries the replica's state into those that it calls.

use super::abi::{self, Assignment};
use super::identity::{self, Turns};
use super::{Form, Options, Traits, cohabit};
use crate::Refusal;
use crate::build::{Code, op};
use crate::instrument::Wait;
use crate::number_functions::call_operands;
use crate::promises::allow_divergence;
use crate::shared_layout::SharedLayout;
use std::collections::BTreeSet;
use warpguard_device::layout::PRINTED;
use warpguard_ptx::analysis::{Declarations, Pointers, Root, maybe_undefined};
use warpguard_ptx::{Function, Instruction, Module, Opcode, Operand};
use warpguard_ptx::{Space, Statement, Type, Variable};

/// How far the replica's mirror lies above the arena.
pub const OFFSET: &str = "%rep_offset";
/// Our stand-in for `vprintf`, from `capture.ptx`.
const CAPTURE: &str = "rep$printf";

/// What the functions of one module have in common.
pub struct Common<'a> {
    module: &'a Module,
    pub options: &'a Options,
    pub traits: Traits,
    pub shared: &'a SharedLayout,
    pub replaced: BTreeSet<String>,
    pointers: Pointers<'a>,
}

impl<'a> Common<'a> {
    pub fn new(
        module: &'a Module,
        kernel: &'a Function,
        roots: &'a [Root],
        shared: &'a SharedLayout,
        options: &'a Options,
    ) -> Self {
        let (traits, replaced) = (Traits::of(module), identity::replaced(module, options));
        let pointers =
            Pointers::trace(kernel, roots, options.outputs.map_or(options.pointers, |_| 0));
        Common { module, options, traits, shared, replaced, pointers }
    }

    pub fn moves_shared(&self) -> bool {
        matches!(self.options.form, Form::Threads(_)) && !self.shared.offsets.is_empty()
    }

    pub fn counts_apart(&self) -> bool {
        matches!(self.options.form, Form::Threads(_)) && self.traits.counting_barriers
    }

    pub fn waits_between_turns(&self) -> bool {
        matches!(self.options.form, Form::Reshaped { looped: true, .. })
            && (self.traits.barriers || self.traits.shared.is_some())
    }

    /// The registers that every function has, and gets from its caller.
    fn state(&self) -> Vec<(String, Type)> {
        let mut words: Vec<String> = self.replaced.iter().map(|n| identity::stand_in(n)).collect();
        words.extend(self.moves_shared().then(|| cohabit::SHARED.into()));
        words.extend(self.counts_apart().then(|| cohabit::REPLICA.into()));
        words
            .into_iter()
            .map(|name| (name, Type::B32))
            .chain([(OFFSET.into(), Type::B64)])
            .collect()
    }
}

pub struct Rewriter<'a, 'b> {
    pub common: &'b Common<'a>,
    function: &'a Function,
    pub names: Declarations<'a>,
    pub code: Code,
    pub turns: Option<Turns>,
}

impl<'a, 'b> Rewriter<'a, 'b> {
    pub fn new(common: &'b Common<'a>, function: &'a Function) -> Self {
        let (names, code) = (Declarations::of(function), Code::new("rep"));
        Rewriter { common, function, names, code, turns: None }
    }

    /// Only a kernel's own pointers are followed.
    pub fn pointers(&self) -> Option<&'b Pointers<'a>> {
        self.function.is_kernel.then_some(&self.common.pointers)
    }

    pub fn emit(mut self) -> Result<Function, Refusal> {
        let function = self.function;
        let own_line = (if function.name == CAPTURE { 0 } else { function.line }, None);
        let moved = |own: &&Variable| own.space == Space::Shared && self.common.moves_shared();
        for variable in function.variables().filter(|own| own.space != Space::Param && !moved(own))
        {
            self.code.statement(Statement::Variable(variable.clone()));
        }
        self.code.line = own_line;
        let gained = self.enter();
        self.code.line = (0, None);
        self.define_registers();
        for statement in function.statements() {
            match statement {
                Statement::Instruction(instruction) => self.instruction(instruction)?,
                Statement::Variable(variable) if variable.space != Space::Param => {}
                other => self.code.statement(other.clone()),
            }
        }
        self.code.line = own_line;
        self.end_turn();

        let mut rewritten = Function { body: Some(self.code.finish()), ..function.clone() };
        rewritten.params.extend(gained);
        if matches!(
            self.common.options.form,
            Form::Threads(_) | Form::Reshaped { divided: true, .. }
        ) {
            let bounds = ["maxntid", "reqntid", "minnctapersm", "maxnreg"];
            rewritten.directives.retain(|directive| !bounds.contains(&directive.name.as_str()));
        }
        Ok(rewritten)
    }

    /// Sets the replica's state, and gives the parameters that the function gains.
    fn enter(&mut self) -> Vec<Variable> {
        let state = self.common.state();
        state.iter().for_each(|(name, ty)| self.code.declare(*ty, name));
        if self.function.is_kernel {
            self.identify();
            self.begin_turn();
            let outputs = self.common.options.outputs.unwrap_or(0);
            let size = Assignment::SIZE as u64 + 16 * u64::from(outputs);
            return vec![Variable::bytes(Space::Param, abi::PARAM, 8, Some(size))];
        }
        let receive = |(name, ty): (String, Type)| {
            let param = format!("rep${}", &name[1..]);
            self.code.push(op!(
                format!("ld.param.{}", ty.name()),
                name,
                Operand::address(&param, 0)
            ));
            Variable::scalar(Space::Param, ty, param)
        };
        state.into_iter().map(receive).collect()
    }

    /// Compilers store undefined registers as padding, which would differ between replicas.
    fn define_registers(&mut self) {
        for name in maybe_undefined(self.function, &self.names) {
            match self.names.register(name).map(Type::bits) {
                Some(1) => self.code.push(op!("mov.pred", name, 0)),
                Some(bits @ (16 | 32 | 64)) => self.code.push(op!(format!("mov.b{bits}"), name, 0)),
                _ => {}
            }
        }
    }

    /// Emits one of the function's own instructions.
    pub fn keep(&mut self, instruction: Instruction) {
        self.code.statement(Statement::Instruction(instruction));
    }

    fn instruction(&mut self, original: &Instruction) -> Result<(), Refusal> {
        self.code.line = (original.line, original.source);
        let mut instruction = original.clone();
        self.replace_specials(&mut instruction)?;
        self.resolve_shared(&mut instruction);
        // A warp may hold threads of several replicas or turns, which need not branch alike.
        if matches!(self.common.options.form, Form::Threads(_) | Form::Reshaped { .. }) {
            allow_divergence(&mut instruction);
        }
        match (original.opcode(), &self.turns) {
            (Opcode::Prefetch | Opcode::Prefetchu, _) => {}
            (Opcode::Ret | Opcode::Exit, Some(turns)) => {
                self.code.guarded(instruction.guard, op!("bra", turns.next));
            }
            (Opcode::Call, _) => self.call(instruction),
            _ if Wait::of(original) == Some(Wait::Block) => self.barrier(instruction),
            _ if original.name == "rep" => {
                let bound = if original.has("start") { PRINTED.start } else { PRINTED.end };
                self.code.push(op!("mov.b64", original.operands[0], bound));
            }
            _ => {
                self.translate(&mut instruction, original);
                self.move_back(&mut instruction, original);
                self.keep(instruction);
                self.move_roots(original);
            }
        }
        Ok(())
    }

    fn call(&mut self, mut instruction: Instruction) {
        let operands = instruction.call().and_then(|call| {
            let callee = if call.callee == "vprintf" { CAPTURE } else { call.callee };
            self.common.module.function(callee)?;
            let state = self.common.state().into_iter();
            let state = state.map(|(name, ty)| self.code.argument(ty, name));
            let arguments = call.arguments.iter().cloned().chain(state).collect();
            Some(call_operands(call.returns.to_vec(), callee, arguments))
        });
        instruction.operands = operands.unwrap_or(instruction.operands);
        self.keep(instruction);
    }
}
