//! Allocates a function's virtual registers to few physical ones, so that a warp's register file
//! stays in the cache.
//!
//! Every write is masked, so a lane sees only its own path, and ordinary liveness holds however
//! the warp diverges.

use super::flow::{self, Block};
use crate::program::{Class, Op, Slot};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

/// The result of register allocation for one function.
pub struct Allocation {
    /// For each virtual register, its number within its class.
    pub places: Vec<u32>,
    /// How many registers each class has.
    pub counts: [u32; 3],
    /// The virtual registers that may be read before they are written.
    pub cleared: Vec<Slot>,
}

/// Replaces each register that only ever holds one constant, such as a parameter, by that constant.
/// `copies` has the indices of the operations that only copy a value, in order.
pub fn forward_constants(code: &mut Vec<Op>, copies: &[usize]) {
    let mut writes = HashMap::<Slot, u32>::new();
    code.iter().flat_map(|op| op.outputs).for_each(|slot| *writes.entry(slot).or_default() += 1);
    let mut constants = HashMap::new();
    let mut removed = Vec::new();
    for &at in copies {
        let op = &code[at];
        let (to, from) = (op.outputs[0], *constants.get(&op.inputs[0]).unwrap_or(&op.inputs[0]));
        if from.is_constant()
            && writes[&to] == 1
            && !op.is_predicated()
            && to.class() != Class::Pred
        {
            constants.insert(to, from);
            removed.push(at);
        }
    }
    let mut at = 0;
    code.retain_mut(|op| {
        op.inputs = op.inputs.map(|slot| *constants.get(&slot).unwrap_or(&slot));
        for target in op.targets_mut() {
            *target -= removed.partition_point(|gone| *gone < *target as usize) as u32;
        }
        at += 1;
        removed.binary_search(&(at - 1)).is_err()
    });
}

/// What the operations do with one virtual register.
#[derive(Default, Clone)]
struct Uses {
    slot: Option<Slot>,
    /// The indices of the first and the last operation at which it is live.
    span: Option<(usize, usize)>,
    /// The blocks that may read it before they write it.
    exposed: Vec<usize>,
    /// The blocks that always write it.
    killed: Vec<usize>,
    /// Its latest write: the operation's index, predicate and flip.
    written: Option<(usize, Slot, u32)>,
}

impl Uses {
    /// Extends the live span to include the operation `at`.
    fn cover(&mut self, at: usize) {
        self.span = Some(self.span.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
    }
}

fn collect_uses(code: &[Op], blocks: &[Block]) -> Vec<Uses> {
    let slots =
        code.iter().flat_map(|op| op.inputs.iter().chain(&op.outputs).chain([&op.predicate]));
    let count = slots.filter_map(|slot| slot.number()).max().map_or(0, |last| last + 1);
    let mut all = vec![Uses::default(); count];
    for (index, block) in blocks.iter().enumerate() {
        for at in block.ops.clone() {
            let op = &code[at];
            let predicate_written =
                op.predicate.number().and_then(|n| all[n].written).map(|(at, ..)| at);
            for (slot, is_predicate) in
                op.inputs.map(|s| (s, false)).into_iter().chain([(op.predicate, true)])
            {
                let Some(uses) = slot.number().map(|number| &mut all[number]) else { continue };
                // A predicated write defines the value for a read under the same predicate, if the
                // predicate hasn't changed in between.
                let served = uses.written.is_some_and(|(written, predicate, flip)| {
                    let same = (predicate, flip) == (op.predicate, op.flip)
                        && predicate_written < Some(written);
                    block.ops.contains(&written) && same && !is_predicate
                });
                if !served && uses.killed.last() != Some(&index) {
                    uses.exposed.push(index);
                }
                uses.slot = Some(slot);
                uses.cover(at);
            }
            for slot in op.outputs {
                let Some(uses) = slot.number().map(|number| &mut all[number]) else { continue };
                if !op.is_predicated() {
                    uses.killed.push(index);
                }
                (uses.slot, uses.written) = (Some(slot), Some((at, op.predicate, op.flip)));
                uses.cover(at);
            }
        }
    }
    all
}

/// Finds each register's live span, and assigns physical registers by a linear scan.
pub fn allocate(code: &[Op]) -> Allocation {
    let blocks = flow::blocks(code);
    let mut all = collect_uses(code, &blocks);
    let mut cleared = Vec::new();
    let mut live_in = vec![usize::MAX; blocks.len()];
    for (number, uses) in all.iter_mut().enumerate() {
        while let Some(block) = uses.exposed.pop() {
            if std::mem::replace(&mut live_in[block], number) == number {
                continue;
            }
            uses.cover(blocks[block].ops.start);
            cleared.extend(uses.slot.filter(|_| block == 0));
            for &before in &blocks[block].predecessors {
                uses.cover(blocks[before].ops.end - 1);
                if uses.killed.binary_search(&before).is_err() {
                    uses.exposed.push(before);
                }
            }
        }
    }

    let span =
        |(number, uses): (usize, &Uses)| Some((uses.span?, number, uses.slot?.class() as usize));
    let mut spans: Vec<_> = all.iter().enumerate().filter_map(span).collect();
    spans.sort_unstable();
    let mut allocation = Allocation { places: vec![0; all.len()], counts: [0; 3], cleared };
    let mut free = [const { Vec::new() }; 3];
    let mut held = BinaryHeap::<Reverse<(usize, usize, u32)>>::new();
    for ((first, last), number, class) in spans {
        while let Some(&Reverse((_, class, place))) = held.peek().filter(|held| held.0.0 < first) {
            free[class].push(place);
            held.pop();
        }
        let place = free[class].pop().unwrap_or_else(|| {
            allocation.counts[class] += 1;
            allocation.counts[class] - 1
        });
        allocation.places[number] = place;
        held.push(Reverse((last, class, place)));
    }
    allocation
}
