//! Makes a kernel count what hardware counters would: instructions, lanes, sectors and bank
//! conflicts.
//!
//! A *sector* is the 32 bytes in which global memory is fetched. Shared memory serves a warp in
//! *passes*, and needs more of them when lanes want different words of one bank: a *bank conflict*.
//! A *run* is a series of instructions with no label or branch inside, which can be counted at
//! once.
//!
//! Each function counts in registers, and adds them to memory when it ends. What belongs to a warp
//! is counted by the lowest of the lanes that it concerns.

use crate::assumptions::raise_target_to_volta;
use crate::prepare::{fix_arithmetic, move_into_arena, with_plain_textures};
use crate::word_struct::word_struct;
use crate::{Placement, Prepared};
use std::collections::BTreeMap;
use warpguard_ir::{Access, AccessKind, Base, Builder, Family, Flow, Function, Instruction};
use warpguard_ir::{Predicate, Refusal, Reg, Space, Special, Statement, Type, at, lower, op, when};
use warpguard_ptx as ptx;

/// Threads add to one of this many sets of counters, by their SM.
const SLOTS: u64 = 32;
const SLOT_SIZE: u64 = 256;
/// The bytes that a kernel's counters take.
pub const SIZE: u64 = SLOTS * SLOT_SIZE;
pub const SECTOR: u64 = 32;
/// The bytes in a row of all banks of shared memory.
const BANK_ROW: u32 = 128;

word_struct! {
    /// What a kernel has done, besides the instructions of each [`Family`].
    Events, Event {
        /// Instructions that warps issued, and the lanes that were with them.
        issued Issued,
        lanes Lanes,
        /// The issued instructions other than moves, which `ptxas` mostly folds away.
        working Working,
        /// In global memory: the distinct bytes that warps asked for, and the sectors that hold them.
        load_bytes LoadBytes,
        load_sectors LoadSectors,
        store_sectors StoreSectors,
        /// Passes through shared memory: without any bank conflict, and as they were.
        least_passes LeastPasses,
        passes Passes,
    }
}

/// The sums over [`SIZE`] bytes of counters: the events, and the thread-instructions of each family.
pub fn totals(bytes: &[u8]) -> (Events, [u64; Family::ALL.len()]) {
    let mut sums = [0u64; SLOT_SIZE as usize / 8];
    for (index, word) in bytes.as_chunks().0.iter().enumerate() {
        sums[index % sums.len()] += u64::from_le_bytes(*word);
    }
    let events =
        Events::from_bytes(&std::array::from_fn(|byte| sums[byte / 8].to_le_bytes()[byte % 8]));
    (events, std::array::from_fn(|family| sums[Events::SIZE / 8 + family]))
}

/// As [`prepare`](crate::prepare), for a build whose counters lie at `address`.
pub fn counted(
    module: &ptx::Module,
    kernel: &str,
    placement: &Placement,
    address: u64,
) -> Result<Prepared, Refusal> {
    let mut lowered = lower(module, kernel)?;
    fix_arithmetic(&mut lowered);
    raise_target_to_volta(&mut lowered);
    // This comes before constants move to the arena, where they would pass for global memory.
    for function in &mut lowered.functions {
        let code = Builder::new("count", function);
        Counter { code, counters: BTreeMap::new(), address }.rewrite(function);
    }
    Ok(with_plain_textures(move_into_arena(lowered, module, placement)?, placement))
}

struct Counter {
    code: Builder,
    /// The register of each counter that the function uses, by the counter's offset in a slot.
    counters: BTreeMap<u64, Reg>,
    address: u64,
}

/// The offset of a family's counter in a slot.
fn of_family(family: Family) -> u64 {
    Events::SIZE as u64 + 8 * family as u64
}

/// Whether the threads that run the next statement may be others than those that run this one.
fn ends_a_run(statement: &Statement) -> bool {
    match statement {
        Statement::Instruction(last) => !matches!(last.effects().flow, Flow::Next | Flow::Trap),
        other => matches!(other, Statement::Label(_)),
    }
}

impl Counter {
    fn rewrite(mut self, function: &mut Function) {
        let [returns, exits] = [(); 2].map(|()| self.code.label());
        for run in function.body.split_inclusive(ends_a_run) {
            self.count_run(run);
            for statement in run {
                let Statement::Instruction(instruction) = statement else {
                    self.code.keep(statement.clone());
                    continue;
                };
                let (effects, predicate) = (instruction.effects(), instruction.predicate);
                if predicate.is_some() {
                    self.add(of_family(effects.family), predicate, 1);
                }
                self.count_accesses(instruction);
                match effects.flow {
                    Flow::Return => self.code.push_if(predicate, op!(Bra, returns)),
                    Flow::Exit => self.code.push_if(predicate, op!(Bra, exits)),
                    _ => self.code.keep(statement.clone()),
                }
            }
        }
        for (label, end) in [(returns, op!(Ret)), (exits, op!(Exit))] {
            self.code.place(label);
            self.flush();
            self.code.push(end);
        }
        // Only now is it known which counters need clearing at the start.
        function.body = self.code.take_statements();
        self.counters.values().for_each(|counter| self.code.push(op!(Mov.B64, counter, 0)));
        self.code.prepend_to(function);
    }

    fn add(&mut self, offset: u64, predicate: impl Into<Option<Predicate>>, amount: u64) {
        let counter = *self.counters.entry(offset).or_insert_with(|| self.code.register(Type::B64));
        self.code.push_if(predicate, op!(Add.U64, counter, counter, amount));
    }

    /// Adds the thread's counters to those in memory.
    fn flush(&mut self) {
        let sm = self.code.compute(op!(Mov.U32, Special::Smid));
        let slot = self.code.compute(op!(Rem.U32, sm, SLOTS));
        let slot = self.code.compute(op!(Mad.Wide.U32, slot, SLOT_SIZE, self.address));
        for (&offset, counter) in &self.counters {
            let any = self.code.compute(op!(Setp.Ne.U64, counter, 0));
            self.code.push_if(when(any), op!(Red.Global.Add.U64, at(slot, offset as i64), counter));
        }
    }

    /// The number of lanes in `group` that are below this one.
    fn rank(&mut self, group: Reg) -> Reg {
        let below = self.code.compute(op!(Mov.U32, Special::LanemaskLt));
        let below = self.code.compute(op!(And.B32, below, group));
        self.code.compute(op!(Popc.B32, below))
    }

    /// Counts the instructions of a straight run that have no predicate, and all of them as issued.
    fn count_run(&mut self, run: &[Statement]) {
        let (mut all, mut working, mut unconditional) = (0, 0, BTreeMap::new());
        for statement in run {
            let Statement::Instruction(instruction) = statement else { continue };
            let family = instruction.effects().family;
            (all, working) = (all + 1, working + u64::from(family != Family::Move));
            *unconditional.entry(family).or_insert(0) += u64::from(instruction.predicate.is_none());
        }
        if all == 0 {
            return;
        }
        unconditional
            .into_iter()
            .for_each(|(family, count)| self.add(of_family(family), None, count));
        let present = self.code.compute(op!(Activemask.B32));
        let rank = self.rank(present);
        let is_lowest_lane = self.code.compute(op!(Setp.Eq.U32, rank, 0));
        self.add(Event::Lanes.offset(), None, all);
        self.add(Event::Issued.offset(), when(is_lowest_lane), all);
        self.add(Event::Working.offset(), when(is_lowest_lane), working);
    }

    /// Among the lanes for which `takes_part` holds: how many lower ones have the same 64-bit key,
    /// and whether this one is the first with it.
    fn first_with(&mut self, key: Reg, takes_part: Reg) -> (Reg, Reg) {
        let present = self.code.compute(op!(Activemask.B32));
        let key = self.code.compute(op!(Selp.B64, key, -1, takes_part));
        let peers = self.code.compute(op!(Match.Any.Sync.B64, key, present));
        let rank = self.rank(peers);
        let first = self.code.compute(op!(Setp.Eq.And.U32, rank, 0, takes_part));
        (rank, first)
    }

    /// Loads of whole matrices are left out, and so is the side of a copy that is in shared memory.
    fn count_accesses(&mut self, instruction: &Instruction) {
        let effects = instruction.effects();
        let mut accesses = effects.accesses();
        match (accesses.next(), accesses.next()) {
            // `cp.async`, whose second access is its source in global memory.
            (Some(_), Some(Access { address, bytes: Some(size), .. })) => {
                let address = self.code.compute(op!(Add.S64, address.base, address.offset));
                let takes_part = self.code.compute(op!(Mov.Pred, 0));
                self.code.push_if(instruction.predicate, op!(Mov.Pred, takes_part, 1));
                self.global(address, size, true, takes_part);
            }
            (Some(access), None) if !effects.shares_with_lanes => {
                self.count_access(access, instruction.predicate)
            }
            _ => {}
        }
    }

    fn count_access(&mut self, access: Access, predicate: Option<Predicate>) {
        let is_counted = access.may_be_global || access.space == Some(Space::Shared);
        let Some(size) = access.bytes.filter(|_| is_counted && access.kind != AccessKind::Prefetch)
        else {
            return;
        };
        let start = match access.address.base {
            Base::Zero => return,
            Base::Reg(base) if base.bits() == 32 => self.code.compute(op!(Cvt.U64.U32, base)),
            base => self.code.compute(op!(Mov.U64, base)),
        };
        let address = self.code.compute(op!(Add.S64, start, access.address.offset));
        for space in [Space::Global, Space::Shared] {
            let takes_part = match access.space {
                None => self.code.compute(op!(Isspacep[space], address)),
                Some(named) if named == space => self.code.compute(op!(Mov.Pred, 1)),
                Some(_) => continue,
            };
            if let Some(predicate) = predicate {
                self.code.push_if(!predicate, op!(Mov.Pred, takes_part, 0));
            }
            match space {
                Space::Global => self.global(address, size, !access.writes(), takes_part),
                _ => self.shared(address, size.max(4), takes_part),
            }
        }
    }

    fn shifted(&mut self, value: Reg, divisor: u64) -> Reg {
        self.code.compute(op!(Shr.U64, value, divisor.ilog2()))
    }

    /// Counts the distinct sectors of a warp's access to global memory, and the distinct bytes of a
    /// load.
    fn global(&mut self, address: Reg, size: u32, loads: bool, takes_part: Reg) {
        let sector = self.shifted(address, SECTOR);
        let (_, first) = self.first_with(sector, takes_part);
        let event = if loads { Event::LoadSectors } else { Event::StoreSectors };
        self.add(event.offset(), when(first), 1);
        if loads {
            let (_, first) = self.first_with(address, takes_part);
            self.add(Event::LoadBytes.offset(), when(first), size.into());
        }
    }

    /// Counts the passes of an access to shared memory. A warp is served in phases, each of as many
    /// lanes as fill a row of banks. A phase takes as many passes as its busiest bank has distinct
    /// elements.
    fn shared(&mut self, address: Reg, size: u32, takes_part: Reg) {
        let per_row = u64::from(BANK_ROW / size);
        let lane = self.code.compute(op!(Mov.U32, Special::Laneid));
        let lane = self.code.compute(op!(Cvt.U64.U32, lane));
        let (phase, element) = (self.shifted(lane, per_row), self.shifted(address, size.into()));
        let in_phase = |code: &mut Builder, key: Reg| code.compute(op!(Mad.Lo.U64, key, 32, phase));
        let key = in_phase(&mut self.code, element);
        let (_, distinct) = self.first_with(key, takes_part);
        let bank = self.code.compute(op!(And.B64, element, per_row - 1));
        let key = in_phase(&mut self.code, bank);
        let (pass, _) = self.first_with(key, distinct);
        let wide = self.code.compute(op!(Cvt.U64.U32, pass));
        let key = in_phase(&mut self.code, wide);
        let (_, begins) = self.first_with(key, distinct);
        let is_first = self.code.compute(op!(Setp.Eq.And.U32, pass, 0, begins));
        self.add(Event::Passes.offset(), when(begins), 1);
        self.add(Event::LeastPasses.offset(), when(is_first), 1);
    }
}
