//! Control flow, and the registers that may be read before they are written.
//!
//! Passes clear such registers, so that a kernel does the same in every run and in every replica.

use crate::{Flow, Function, Instruction, Label, Operand, Reg, Statement, Variable};
use std::collections::{HashMap, HashSet};

/// Instructions that are entered only at the first and left only at the last.
#[derive(Default)]
struct BasicBlock<'a> {
    instructions: Vec<&'a Instruction>,
    predecessors: Vec<usize>,
}

/// The blocks of a function in the order of its text. The first is the entry.
fn basic_blocks(function: &Function) -> Vec<BasicBlock<'_>> {
    let mut blocks = vec![BasicBlock::default()];
    let mut block_at: HashMap<Label, usize> = HashMap::new();
    let mut tables: HashMap<Label, &[Label]> = HashMap::new();
    let mut jumps: Vec<(usize, Label)> = Vec::new();
    for statement in &function.body {
        let current = blocks.len() - 1;
        let falls_through = match statement {
            Statement::Label(label) => {
                block_at.insert(*label, current + 1);
                true
            }
            Statement::BranchTargets { name, targets } => {
                tables.insert(*name, targets);
                continue;
            }
            Statement::Instruction(instruction) => {
                blocks[current].instructions.push(instruction);
                match instruction.effects().flow {
                    Flow::Branch | Flow::BranchTable => {
                        let target = instruction.operands.last().and_then(Operand::as_label);
                        jumps.extend(target.map(|target| (current, target)));
                    }
                    Flow::Return | Flow::Exit | Flow::Trap => {}
                    Flow::Next | Flow::Call => continue,
                }
                instruction.predicate.is_some()
            }
            _ => continue,
        };
        let predecessors = falls_through.then_some(current).into_iter().collect();
        blocks.push(BasicBlock { instructions: Vec::new(), predecessors });
    }
    for (from, target) in jumps {
        let table = tables.get(&target).copied().unwrap_or_default();
        for to in table.iter().chain([&target]).filter_map(|label| block_at.get(label)) {
            blocks[*to].predecessors.push(from);
        }
    }
    blocks
}

/// The registers that some path reads before any instruction has surely written them, in the order of the text.
pub fn maybe_undefined(function: &Function) -> Vec<Reg> {
    let blocks = basic_blocks(function);
    let mut written_in: Vec<HashSet<Reg>> = Vec::new();
    // For each register, the blocks that read it before they write it.
    let (mut readers, mut in_order) = (HashMap::<Reg, Vec<usize>>::new(), Vec::new());
    for (index, block) in blocks.iter().enumerate() {
        let mut written = HashSet::new();
        for instruction in &block.instructions {
            for reg in instruction.reads().into_iter().filter(|reg| !written.contains(reg)) {
                let readers = readers.entry(reg).or_default();
                in_order.extend(readers.is_empty().then_some(reg));
                readers.push(index);
            }
            if instruction.predicate.is_none() {
                written.extend(instruction.writes());
            }
        }
        written_in.push(written);
    }
    let reaches_entry = |reg: &Reg| {
        let (mut pending, mut seen) = (readers[reg].clone(), HashSet::new());
        while let Some(block) = pending.pop() {
            if block == 0 {
                return true;
            }
            let is_open = |from: &&usize| !written_in[**from].contains(reg) && seen.insert(**from);
            pending.extend(blocks[block].predecessors.iter().filter(is_open));
        }
        false
    };
    let parameters = function.params.iter().filter_map(Variable::as_register);
    let given: HashSet<Reg> = parameters.chain(function.set_by_prologue.iter().copied()).collect();
    in_order.retain(|reg| !given.contains(reg) && reaches_entry(reg));
    in_order
}
