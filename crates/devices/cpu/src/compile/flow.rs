//! Finds basic blocks, and orders them so that a warp reconverges if its lanes with the lowest
//! program counter always run first.
//!
//! Compilers put cold blocks last, and a loop's exit before the rest of its body. Here a block
//! comes after all that lead to it, a loop's blocks stay together, and each loop has one backward
//! branch, at its end. Results never depend on this order, only the widths of strands do.

use crate::program::{Action, Op};
use std::ops::Range;

pub struct Block {
    pub ops: Range<usize>,
    /// The block that it falls through to, if any, is the last.
    pub successors: Vec<usize>,
    pub predecessors: Vec<usize>,
}

/// Splits `code` into basic blocks. Its last operation must not fall through.
pub fn blocks(code: &[Op]) -> Vec<Block> {
    let mut starts = vec![0, code.len()];
    for (at, op) in code.iter().enumerate() {
        starts.extend(op.targets().iter().map(|&target| target as usize));
        if !op.targets().is_empty() || !op.falls_through() {
            starts.push(at + 1);
        }
    }
    starts.sort_unstable();
    starts.dedup();
    let block = |ends: &[usize]| {
        let last = &code[ends[1] - 1];
        let targets = last.targets().iter().map(|&target| target as usize);
        let next = targets.chain(last.falls_through().then_some(ends[1]));
        let successors = next.map(|at| starts.partition_point(|start| *start < at)).collect();
        Block { ops: ends[0]..ends[1], successors, predecessors: Vec::new() }
    };
    let mut blocks: Vec<Block> = starts.windows(2).map(block).collect();
    for from in 0..blocks.len() {
        for to in blocks[from].successors.clone() {
            blocks[to].predecessors.push(from);
        }
    }
    blocks
}

/// The blocks that the entry reaches.
fn reverse_postorder(blocks: &[Block]) -> Vec<usize> {
    let mut seen = vec![false; blocks.len()];
    seen[0] = true;
    let (mut path, mut order) = (vec![(0, blocks[0].successors.iter())], Vec::new());
    while let Some((block, rest)) = path.last_mut() {
        match rest.find(|&&next| !std::mem::replace(&mut seen[next], true)) {
            Some(&next) => path.push((next, blocks[next].successors.iter())),
            None => {
                order.push(*block);
                path.pop();
            }
        }
    }
    order.reverse();
    order
}

/// One unit of the reordered code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Piece {
    Block(usize),
    /// A branch to this loop header, where the lanes that go round again meet.
    Latch(usize),
}

/// Orders the blocks and latches: by the ranks of the enclosing loops' headers, from the outermost,
/// and then by the block's rank. A rank is a position in reverse postorder.
fn arrange(blocks: &[Block], ranked: &[usize], ranks: &[usize]) -> Vec<Piece> {
    let mut keys = vec![Vec::new(); blocks.len()];
    let mut pieces = Vec::new();
    for &block in ranked {
        let rank = ranks[block];
        keys[block].push(rank);
        let behind = |at: usize| {
            let earlier = blocks[at].predecessors.iter().copied();
            earlier.filter(move |&from| (rank..usize::MAX).contains(&ranks[from]))
        };
        let mut pending: Vec<usize> = behind(block).collect();
        if !pending.is_empty() {
            pieces.push(([&keys[block][..], &[usize::MAX]].concat(), Piece::Latch(block)));
        }
        while let Some(member) = pending.pop() {
            if keys[member].last() != Some(&rank) {
                keys[member].push(rank);
                pending.extend(behind(member));
            }
        }
        pieces.push((keys[block].clone(), Piece::Block(block)));
    }
    pieces.sort_unstable();
    pieces.into_iter().map(|(_, piece)| piece).collect()
}

/// Reorders a function, and drops what can't be reached. The entry stays first.
pub fn order(mut code: Vec<Op>) -> Vec<Op> {
    exit_early(&mut code);
    let blocks = blocks(&code);
    let ranked = reverse_postorder(&blocks);
    let mut ranks = vec![usize::MAX; blocks.len()];
    ranked.iter().enumerate().for_each(|(rank, &block)| ranks[block] = rank);
    let mut pieces = arrange(&blocks, &ranked, &ranks);

    // A loop whose last block has its only backward branch needs no latch.
    let mut latched = vec![false; blocks.len()];
    pieces.dedup_by(|piece, before| {
        let Piece::Latch(header) = *piece else { return false };
        let back = |from: &&usize| (ranks[header]..usize::MAX).contains(&ranks[**from]);
        let mut sources = blocks[header].predecessors.iter().filter(back);
        latched[header] = sources.any(|&from| Piece::Block(from) != *before);
        !latched[header]
    });
    let destination = |from: usize, to: usize| match latched[to] && ranks[to] <= ranks[from] {
        true => Piece::Latch(to),
        false => Piece::Block(to),
    };
    let label = |piece| match piece {
        Piece::Block(block) => 2 * block as u32,
        Piece::Latch(header) => 2 * header as u32 + 1,
    };

    let mut old: Vec<Option<Op>> = code.into_iter().map(Some).collect();
    let mut new: Vec<Op> = Vec::with_capacity(old.len());
    let mut places = vec![0; 2 * blocks.len()];
    for (at, &piece) in pieces.iter().enumerate() {
        places[label(piece) as usize] = new.len() as u32;
        let next = match piece {
            Piece::Latch(header) => Some(Piece::Block(header)),
            Piece::Block(block) => {
                let Block { ops, successors, .. } = &blocks[block];
                new.extend(old[ops.clone()].iter_mut().filter_map(Option::take));
                let mut successors = successors.iter().map(|&to| destination(block, to));
                let last = new.last_mut().expect("no block is empty");
                if matches!(last.action, Action::Branch(_)) && !last.is_predicated() {
                    new.pop();
                } else {
                    for (target, to) in last.targets_mut().iter_mut().zip(&mut successors) {
                        *target = label(to);
                    }
                }
                successors.next()
            }
        };
        if let Some(next) = next.filter(|next| pieces.get(at + 1) != Some(next)) {
            new.push(Op::new(Action::Branch(label(next)), 0));
        }
    }
    for target in new.iter_mut().flat_map(Op::targets_mut) {
        *target = places[*target as usize];
    }
    new
}

/// Turns a branch to an exit into an exit. The lanes that are left then count as the whole warp.
fn exit_early(code: &mut [Op]) {
    for at in 0..code.len() {
        if let Action::Branch(target) = code[at].action
            && let target @ Op { action: Action::Exit, .. } = &code[target as usize]
            && !target.is_predicated()
        {
            code[at].action = Action::Exit;
        }
    }
}
