//! Turns WebAssembly's nested blocks into labels and branches.

use super::{Emitter, Value, memory};
use crate::abi::Stop;
use crate::load::width;
use crate::program::Signature;
use std::collections::HashMap;
use warpguard_ir::{Label, Reg, Statement, Type, op, unless, when};
use wasmparser::{BlockType, BrTable, Operator};

/// An open `block`, `loop` or `if`, or the body of the function.
pub(super) struct Block {
    /// Where a branch to the block goes.
    label: Label,
    /// The registers that take the values of such a branch.
    targets: Vec<Reg>,
    /// For a loop, the position of its first operator.
    pub loop_start: Option<usize>,
    pub is_short_loop: bool,
    /// For an `if` whose `else` is still to come: the label of the `else`, and the block's parameters.
    pending_else: Option<(Label, Vec<Value>)>,
    /// The height of the stack below the block's parameters.
    height: usize,
    is_branched_to: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum BlockKind {
    /// A branch goes to its end.
    Forward,
    /// A branch goes to its start.
    Loop,
}

impl Emitter<'_> {
    pub(super) fn open_function(&mut self, results: &[Type]) {
        self.open(&Signature { params: Vec::new(), results: results.to_vec() }, BlockKind::Forward);
    }

    /// Translates a control operator, or skips any operator in unreachable code. Returns false
    /// for all others.
    pub(super) fn control(&mut self, operator: &Operator) -> bool {
        use Operator::*;
        // Paths join at these operators, so the next access need not be the one that was announced.
        if matches!(operator, Loop { .. } | Else | End) {
            self.needed_bytes = None;
        }
        match (operator, self.dead) {
            (Block { .. } | Loop { .. } | If { .. }, Some(depth)) => self.dead = Some(depth + 1),
            (End, Some(depth @ 1..)) => self.dead = Some(depth - 1),
            (End, _) => self.close(),
            (Else, None | Some(0)) => self.begin_else(),
            (_, Some(_)) | (Nop, _) => {}
            (Block { blockty }, _) => self.open(&self.signature(*blockty), BlockKind::Forward),
            (Loop { blockty }, _) => self.open(&self.signature(*blockty), BlockKind::Loop),
            (If { blockty }, _) => {
                let (test, else_label) = (self.pop_test(), self.code.label());
                self.open(&self.signature(*blockty), BlockKind::Forward);
                let block = self.blocks.last_mut().expect("it was just opened");
                block.pending_else = Some((else_label, self.stack[block.height..].to_vec()));
                self.charge_steps();
                self.code.push_if(unless(test), op!(Bra, else_label));
            }
            (Br { relative_depth }, _) => self.leave(*relative_depth),
            (Return, _) => self.leave(self.blocks.len() as u32 - 1),
            (BrIf { relative_depth }, _) => {
                let test = self.pop_test();
                self.charge_steps();
                let block = self.branch_target(*relative_depth);
                if block.targets.is_empty() {
                    let label = block.label;
                    self.code.push_if(when(test), op!(Bra, label));
                } else {
                    let not_taken = self.code.skip_unless(when(test));
                    self.branch(*relative_depth);
                    self.code.place(not_taken);
                }
            }
            (BrTable { targets }, _) => self.branch_table(targets),
            (Unreachable, _) => {
                let label = self.stop_label(Stop::Unreachable);
                self.code.push(op!(Bra, label));
                (self.dead, self.pending_steps) = (Some(0), 0);
            }
            (Call { function_index }, _) => self.call(*function_index),
            _ => return false,
        }
        true
    }

    fn signature(&self, ty: BlockType) -> Signature {
        match ty {
            BlockType::Empty => Signature::default(),
            BlockType::Type(ty) => {
                Signature { results: width(ty).into_iter().collect(), params: Vec::new() }
            }
            BlockType::FuncType(index) => self.program.types[index as usize].clone(),
        }
    }

    fn open(&mut self, signature: &Signature, kind: BlockKind) {
        let is_loop = kind == BlockKind::Loop;
        // A copy that was made inside the block, at a write to the local, would be missing on other paths.
        self.copy_locals_on_stack(None);
        let targets =
            self.new_registers(if is_loop { &signature.params } else { &signature.results });
        let (label, height) = (self.code.label(), self.stack.len() - signature.params.len());
        if is_loop {
            self.move_to_targets(&targets);
            self.stack.splice(height.., targets.iter().copied().map(Value::from));
            self.charge_steps();
            self.code.place(label);
            self.check_fuel_and_accesses();
        }
        let code = &self.program.functions[self.function as usize].code;
        self.blocks.push(Block {
            label,
            targets,
            loop_start: is_loop.then_some(self.position),
            is_short_loop: is_loop && memory::is_short_loop(&code[self.position..]),
            pending_else: None,
            height,
            is_branched_to: false,
        });
    }

    /// Returns the block that a branch of this depth goes to, and notes that it needs its label.
    fn branch_target(&mut self, depth: u32) -> &Block {
        let index = self.blocks.len() - 1 - depth as usize;
        self.blocks[index].is_branched_to = true;
        &self.blocks[index]
    }

    /// Copies the top of the stack to `targets`. Several values go through temporaries, because
    /// the stack may hold some of the targets in another order.
    fn move_to_targets(&mut self, targets: &[Reg]) {
        let top = self.stack[self.stack.len() - targets.len()..].to_vec();
        let mut values: Vec<Value> = top.into_iter().map(|value| self.materialise(value)).collect();
        if values.len() > 1 {
            values = values.into_iter().map(|value| self.copy(value)).collect();
        }
        targets.iter().zip(values).for_each(|(target, value)| self.assign(*target, value));
    }

    fn branch(&mut self, depth: u32) {
        let block = self.branch_target(depth);
        let (label, targets) = (block.label, block.targets.clone());
        self.move_to_targets(&targets);
        self.code.push(op!(Bra, label));
    }

    /// Emits an unconditional branch, after which the code is unreachable.
    fn leave(&mut self, depth: u32) {
        self.charge_steps();
        self.branch(depth);
        self.dead = Some(0);
    }

    /// A target that takes values is reached through a stub that moves them.
    fn branch_table(&mut self, table: &BrTable) {
        let index = self.pop();
        self.charge_steps();
        let (mut stubs, mut stub_order) = (HashMap::new(), Vec::new());
        let depths = table.targets().map(|depth| depth.expect("the module is valid"));
        let label_for = |depth| match self.branch_target(depth) {
            block if block.targets.is_empty() => block.label,
            _ => *stubs.entry(depth).or_insert_with(|| {
                stub_order.push(depth);
                self.code.label()
            }),
        };
        let targets = depths.chain([table.default()]).map(label_for).collect();
        let index = self.code.compute(op!(Min.U32, index, table.len()));
        self.switch(index, targets);
        for depth in stub_order {
            self.code.place(stubs[&depth]);
            self.branch(depth);
        }
        self.dead = Some(0);
    }

    /// Jumps to `targets[index]`. The index is not checked.
    pub(super) fn switch(&mut self, index: Reg, targets: Vec<Label>) {
        let name = self.code.label();
        self.code.keep(Statement::BranchTargets { name, targets });
        self.code.push(op!(Brx.Idx, index, name));
    }

    fn begin_else(&mut self) {
        if self.dead.is_none() {
            self.leave(0);
        }
        let block = self.blocks.last_mut().expect("the module is valid");
        let (label, params) = block.pending_else.take().expect("the module is valid");
        self.stack.truncate(block.height);
        self.stack.extend(params);
        self.code.place(label);
        self.dead = None;
    }

    fn close(&mut self) {
        if self.blocks.last().is_some_and(|block| block.pending_else.is_some()) {
            self.begin_else();
        }
        let block = self.blocks.pop().expect("the module is valid");
        if block.loop_start.is_some() || !block.is_branched_to {
            // No branch goes to the end of this block, so its results can stay where they are.
            return;
        }
        if self.dead.take().is_none() {
            self.move_to_targets(&block.targets);
            self.charge_steps();
        }
        self.code.place(block.label);
        self.stack.truncate(block.height);
        self.stack.extend(block.targets.into_iter().map(Value::from));
    }
}
