//! Votes, shuffles and the like, which exchange values between the lanes of a member mask.

use super::registers::{Registers, blend};
use super::warp::Strand;
use crate::machine::{LANES, first_lane, lanes};
use crate::program::{Action, Collective, Op, Reduction, Shuffle, Values};

/// Whether every member of the operation is among the lanes of `on`, or has exited.
pub fn is_complete(registers: &Registers, op: &Op, on: u32) -> bool {
    let masks = blend(on, registers.row::<u32>(op.inputs[0]), &[0; LANES]);
    masks.iter().fold(0, |all, mask| all | mask) & !(on | registers.dead) == 0
}

/// Finds a group of waiting lanes that can now go on together: they wait at the same kind of
/// collective operation with the same mask, and no member is missing. Returns their mask.
pub fn find_complete(registers: &Registers, code: &[Op], waiting: &[Strand]) -> Option<u32> {
    let mut keys = [None; LANES];
    for strand in waiting {
        let op = &code[strand.pc as usize];
        for lane in lanes(strand.lanes) {
            keys[lane] = Some((kind(op), registers.get(op.inputs[0], lane) as u32));
        }
    }
    let mut left = waiting.iter().fold(0, |all, strand| all | strand.lanes);
    while left != 0 {
        let key = keys[first_lane(left)];
        let group = lanes(left).filter(|&lane| keys[lane] == key).fold(0, |m, lane| m | 1 << lane);
        if key.is_some_and(|(_, members)| members & !(group | registers.dead) == 0) {
            return Some(group);
        }
        left &= !group;
    }
    None
}

fn kind(op: &Op) -> Collective {
    match op.action {
        Action::Collective(kind) => kind,
        _ => unreachable!("lanes wait for members only at collective operations"),
    }
}

/// Does one kind of operation for strands that may stand at different instructions.
pub fn exchange(registers: &mut Registers, code: &[Op], strands: &[Strand]) {
    let first = &code[strands[0].pc as usize];
    let kind = kind(first);
    if kind == Collective::Sync {
        return;
    }
    let mut inputs = registers.inputs(first);
    for strand in &strands[1..] {
        for (values, slot) in inputs.iter_mut().zip(code[strand.pc as usize].inputs) {
            *values = blend(strand.lanes, &registers.values(slot), values);
        }
    }
    let present = strands.iter().fold(0, |all, strand| all | strand.lanes);
    let (values, flags) = match kind {
        Collective::Shuffle(mode) => shuffle(mode, &inputs, present),
        _ => combine(kind, &inputs, present),
    };
    for strand in strands {
        let [value, flag] = code[strand.pc as usize].outputs;
        registers.set_values(value, &values, strand.lanes);
        registers.set_mask(flag, flags, strand.lanes);
    }
}

/// Returns each lane's value, and the mask of lanes whose source was in range. PTX leaves the value
/// of a lane that takes no part undefined; here it is zero.
fn shuffle(mode: Shuffle, [_, a, b, c]: &[Values; 4], present: u32) -> (Values, u32) {
    let (mut values, mut flags) = ([0; LANES], 0);
    for target in 0..LANES {
        let lane = target as i32;
        let (b, clamp, segment) =
            (b[target] as i32 & 31, c[target] as i32 & 31, c[target] as i32 >> 8 & 31);
        let bound = lane & segment | clamp & !segment;
        let source = match mode {
            Shuffle::Up => lane - b,
            Shuffle::Down => lane + b,
            Shuffle::Butterfly => lane ^ b,
            Shuffle::Index => lane & segment | b & !segment,
        };
        let valid = if mode == Shuffle::Up { source >= bound } else { source <= bound };
        let source = if valid { source as usize % LANES } else { target };
        values[target] = if present >> source & 1 == 1 { a[source] } else { 0 };
        flags |= u32::from(valid) << target;
    }
    (values, flags)
}

/// Does a vote, match, election or reduction. Returns each lane's value, and the mask of its
/// predicate result.
fn combine(kind: Collective, [masks, a, ..]: &[Values; 4], present: u32) -> (Values, u32) {
    let having = |value: u64| equal(a, value);
    let one_mask = present & !equal(masks, masks[first_lane(present)]) == 0;
    let (mut values, mut flags) = ([0; LANES], 0);
    let mut left = present;
    while left != 0 {
        let lane = first_lane(left);
        let members = masks[lane] as u32 & present;
        let mut alike = if one_mask { present } else { equal(masks, masks[lane]) };
        let (value, flag) = match kind {
            Collective::Ballot => (having(1) & members, 0),
            Collective::All => (u32::from(having(0) & members == 0), 0),
            Collective::Any => (u32::from(having(1) & members != 0), 0),
            Collective::Uniform => (u32::from([0, members].contains(&(having(1) & members))), 0),
            Collective::Elect => (first_lane(members) as u32, 1 << first_lane(members)),
            Collective::MatchAny => {
                let same = having(a[lane]);
                alike &= same;
                (same & members, 0)
            }
            Collective::MatchAll if members & !having(a[lane]) == 0 => (members, u32::MAX),
            Collective::Reduce(how) => {
                let values = lanes(members).map(|lane| a[lane] as u32);
                (values.reduce(|x, y| reduce(how, x, y)).unwrap_or(0), 0)
            }
            Collective::MatchAll | Collective::Sync | Collective::Shuffle(_) => (0, 0),
        };
        lanes(alike & left).for_each(|lane| values[lane] = value.into());
        flags |= flag & alike & left;
        left &= !alike;
    }
    (values, flags)
}

/// The lanes that have this value.
fn equal(values: &Values, value: u64) -> u32 {
    values.iter().rev().fold(0, |mask, held| mask << 1 | u32::from(*held == value))
}

fn reduce(how: Reduction, x: u32, y: u32) -> u32 {
    match how {
        Reduction::Add => x.wrapping_add(y),
        Reduction::And => x & y,
        Reduction::Or => x | y,
        Reduction::Xor => x ^ y,
        Reduction::Min { signed: true } => (x as i32).min(y as i32) as u32,
        Reduction::Max { signed: true } => (x as i32).max(y as i32) as u32,
        Reduction::Min { signed: false } => x.min(y),
        Reduction::Max { signed: false } => x.max(y),
    }
}
