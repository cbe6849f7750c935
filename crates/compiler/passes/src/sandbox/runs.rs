//! Finds the warp-wide instructions before which lanes must wait for each other.
//!
//! Before such an instruction, the sandbox [makes sure](super::sync) that all lanes of its mask are
//! coming. Lanes that are together can't part again before the next branch. A *run* is a series of
//! these instructions with one mask and no branch or label between them. Only its first needs the
//! check, provided that all lanes start the same run.
//!
//! Library kernels have hundreds of these instructions, and a check for each is slow to compile and
//! to run.

use std::collections::HashMap;
use warpguard_ir::{Flow, Function, Operand, Statement, Wait};

/// For each first instruction of a run, by its position from 1, the mnemonics of the run. Lanes
/// meet under these as their key, so only lanes that start equal runs meet.
pub fn runs(function: &Function) -> HashMap<u32, String> {
    let mut runs: HashMap<u32, String> = HashMap::new();
    // The position and mask of the run that the next instruction could join.
    let mut open: Option<(u32, &Operand)> = None;
    let mut position = 0;
    for statement in &function.body {
        let instruction = match statement {
            Statement::Instruction(instruction) => instruction,
            Statement::Label(_) => {
                open = None;
                continue;
            }
            _ => continue,
        };
        position += 1;
        let effects = instruction.effects();
        if let (Some(Wait::Lanes), Some(mask)) = (effects.wait, instruction.operands.last()) {
            let is_unconditional = instruction.predicate.is_none();
            let first = (open.filter(|(_, open_mask)| is_unconditional && *open_mask == mask))
                .map_or(position, |(first, _)| first);
            *runs.entry(first).or_default() += &(instruction.mnemonic() + " ");
            open = is_unconditional.then_some((first, mask));
        } else if effects.wait.is_some() || effects.flow != Flow::Next {
            open = None;
        }
        let written = instruction.writes();
        open.take_if(|(_, mask)| mask.registers().iter().any(|reg| written.contains(reg)));
    }
    runs
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_run_ends_where_lanes_may_part_or_the_mask_changes() {
        let module = warpguard_ptx::parse(
            ".version 8.0 .target sm_75 .address_size 64
            .entry k() {
                .reg .b32 %m, %v; .reg .pred %p;
                vote.sync.ballot.b32 %v, %p, %m;
                vote.sync.ballot.b32 %m, %p, %m;
                vote.sync.ballot.b32 %v, %p, %m;
                vote.sync.ballot.b32 %v, %p, -1;
                @%p vote.sync.ballot.b32 %v, %p, -1;
                vote.sync.ballot.b32 %v, %p, -1;
                @%p bra on;
                vote.sync.ballot.b32 %v, %p, -1;
            on: vote.sync.ballot.b32 %v, %p, -1;
                bar.warp.sync -1;
            }",
        );
        let runs = super::runs(&warpguard_ir::lower(&module.unwrap(), "k").unwrap().functions[0]);
        let mut found: Vec<_> =
            runs.iter().map(|(first, run)| (*first, run.split_whitespace().count())).collect();
        found.sort_unstable();
        assert_eq!(found, [(1, 2), (3, 1), (4, 1), (5, 1), (6, 1), (8, 1), (9, 2)]);
    }
}
