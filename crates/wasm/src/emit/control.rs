//! Blocks and branches.

use super::{Emitter, Value, memory};
use crate::abi::Stop;
use crate::load::width;
use crate::program::Signature;
use std::collections::HashMap;
use warpguard_passes::build::{unless, when};
use warpguard_passes::op;
use warpguard_ptx::{Statement, Type};
use wasmparser::{BlockType, BrTable, Operator};

pub(super) struct Block {
    /// Where a branch to it goes, and the registers that take the branch's values.
    label: String,
    targets: Vec<Value>,
    /// The position of a loop's start.
    pub looping: Option<usize>,
    pub is_short_loop: bool,
    /// For an `if` before its `else`: where that starts, and its parameters.
    otherwise: Option<(String, Vec<Value>)>,
    height: usize,
    branched_to: bool,
}

impl Emitter<'_> {
    pub(super) fn open_function(&mut self, results: &[Type]) {
        self.open(&Signature { params: Vec::new(), results: results.to_vec() }, false);
    }

    /// It also takes all code that can't be reached.
    pub(super) fn control(&mut self, operator: &Operator) -> bool {
        use Operator::*;
        // An access after one of these may be reached from elsewhere.
        if matches!(operator, Loop { .. } | Else | End) {
            self.needed_bytes = None;
        }
        match (operator, self.dead) {
            (Block { .. } | Loop { .. } | If { .. }, Some(depth)) => self.dead = Some(depth + 1),
            (End, Some(depth @ 1..)) => self.dead = Some(depth - 1),
            (End, _) => self.close(),
            (Else, None | Some(0)) => self.otherwise(),
            (_, Some(_)) | (Nop, _) => {}
            (Block { blockty }, _) => self.open(&self.signature(*blockty), false),
            (Loop { blockty }, _) => self.open(&self.signature(*blockty), true),
            (If { blockty }, _) => {
                let (test, label) = (self.pop_test(), self.code.label());
                self.open(&self.signature(*blockty), false);
                let block = self.blocks.last_mut().expect("it was just opened");
                block.otherwise = Some((label.clone(), self.stack[block.height..].to_vec()));
                self.pay();
                self.code.guarded(unless(&test), op!("bra", label));
            }
            (Br { relative_depth }, _) => self.leave(*relative_depth),
            (Return, _) => self.leave(self.blocks.len() as u32 - 1),
            (BrIf { relative_depth }, _) => {
                let test = self.pop_test();
                self.pay();
                let block = self.block(*relative_depth);
                if block.targets.is_empty() {
                    let label = block.label.clone();
                    self.code.guarded(when(&test), op!("bra", label));
                } else {
                    let past = self.code.label();
                    self.code.guarded(unless(&test), op!("bra", past));
                    self.branch(*relative_depth);
                    self.code.place(&past);
                }
            }
            (BrTable { targets }, _) => self.table(targets),
            (Unreachable, _) => {
                let label = self.stop_label(Stop::Unreachable);
                self.code.push(op!("bra", label));
                (self.dead, self.unpaid) = (Some(0), 0);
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

    fn open(&mut self, signature: &Signature, looping: bool) {
        // Some paths through the block may write a local, and others not.
        self.detach(None);
        let targets = self.fresh(if looping { &signature.params } else { &signature.results });
        let (label, height) = (self.code.label(), self.stack.len() - signature.params.len());
        if looping {
            self.hand_over(&targets);
            self.stack.splice(height.., targets.clone());
            self.pay();
            self.code.place(&label);
            self.check();
        }
        let code = &self.program.functions[self.function as usize].code;
        let is_short_loop = looping && memory::is_short(&code[self.position..]);
        let looping = looping.then_some(self.position);
        self.blocks.push(Block {
            label,
            targets,
            looping,
            is_short_loop,
            otherwise: None,
            height,
            branched_to: false,
        });
    }

    /// The block that a branch goes to.
    fn block(&mut self, depth: u32) -> &Block {
        let index = self.blocks.len() - 1 - depth as usize;
        self.blocks[index].branched_to = true;
        &self.blocks[index]
    }

    /// Copies the top of the stack, which may hold some of `targets` in another order.
    fn hand_over(&mut self, targets: &[Value]) {
        let top = self.stack[self.stack.len() - targets.len()..].to_vec();
        let mut values: Vec<Value> = top.into_iter().map(|value| self.number(value)).collect();
        if values.len() > 1 {
            values = values.iter().map(|value| self.copy(value)).collect();
        }
        targets.iter().zip(&values).for_each(|(to, from)| self.assign(to, from));
    }

    fn branch(&mut self, depth: u32) {
        let Block { label, targets, .. } = self.block(depth);
        let (label, targets) = (label.clone(), targets.clone());
        self.hand_over(&targets);
        self.code.push(op!("bra", label));
    }

    fn leave(&mut self, depth: u32) {
        self.pay();
        self.branch(depth);
        self.dead = Some(0);
    }

    fn table(&mut self, table: &BrTable) {
        let index = self.pop();
        self.pay();
        let (mut stubs, mut order) = (HashMap::new(), Vec::new());
        let depths = table.targets().map(|depth| depth.expect("the module is valid"));
        let mut label = |depth| match self.block(depth) {
            block if block.targets.is_empty() => block.label.clone(),
            _ => {
                let new = || {
                    order.push(depth);
                    self.code.label()
                };
                stubs.entry(depth).or_insert_with(new).clone()
            }
        };
        let targets = depths.chain([table.default()]).map(&mut label).collect();
        let index = self.code.value(Type::B32, op!("min.u32", index.operand, table.len()));
        self.switch(&index, targets);
        for depth in order {
            self.code.place(&stubs[&depth]);
            self.branch(depth);
        }
        self.dead = Some(0);
    }

    /// `index` is within `targets`.
    pub(super) fn switch(&mut self, index: &str, targets: Vec<String>) {
        let name = self.code.label();
        let directive = "branchtargets".into();
        self.code.statement(Statement::Targets { name: name.clone(), directive, targets });
        self.code.push(op!("brx.idx", index, name));
    }

    fn otherwise(&mut self) {
        if self.dead.is_none() {
            self.leave(0);
        }
        let block = self.blocks.last_mut().expect("the module is valid");
        let (label, params) = block.otherwise.take().expect("the module is valid");
        self.stack.truncate(block.height);
        self.stack.extend(params);
        self.code.place(&label);
        self.dead = None;
    }

    fn close(&mut self) {
        if self.blocks.last().is_some_and(|block| block.otherwise.is_some()) {
            self.otherwise();
        }
        let block = self.blocks.pop().expect("the module is valid");
        if block.looping.is_some() || !block.branched_to {
            // Only the code before it leads here.
            return;
        }
        if self.dead.take().is_none() {
            self.hand_over(&block.targets);
            self.pay();
        }
        self.code.place(&block.label);
        self.stack.truncate(block.height);
        self.stack.extend(block.targets);
    }
}
