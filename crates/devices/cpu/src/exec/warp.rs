//! Runs the lanes of one warp, which may diverge.
//!
//! Lanes with the same program counter form a strand. The strand with the lowest counter runs, and
//! merges with those that it reaches; the compiler orders the code so that this reconverges where
//! hardware does. A strand that keeps looping is put to sleep until all others have run, so a lane
//! that waits for another never starves it.

use super::calls::{self, Stacks};
use super::collective;
use super::context::{Context, ExecResult, Fault};
use super::printf;
use crate::machine::{BARRIERS, LANES, first_lane, lanes};
use crate::program::{Action, Barrier, BarrierKind, Op, Program, Slot, Special};
use warpguard_device::FaultKind;

/// The loop iterations after which a warp lets others run.
const TIME_SLICE: u32 = 1 << 18;
/// What an iteration counts for if it may be waiting for another thread. A slice has enough of
/// them for every lane to win a compare-and-swap.
const POLLING_COST: u32 = TIME_SLICE / 64;
/// The longest `nanosleep`.
const MAX_SLEEP: u64 = 1_000_000;

/// The lanes of a warp that are at one program counter.
#[derive(Debug, Clone, Copy)]
pub struct Strand {
    pub pc: u32,
    pub lanes: u32,
}

/// Why a warp has stopped running.
pub enum Pause {
    Exited,
    /// It can go on, but may be waiting for another warp or block.
    Yielded,
    /// All its threads have reached a barrier.
    Arrived(Arrival),
}

/// A warp's arrival at a barrier.
pub struct Arrival {
    pub barrier: usize,
    /// How many threads the barrier waits for, if the instruction says.
    pub threads: Option<u32>,
    /// False for `bar.arrive`, after which the warp goes on.
    pub waits: bool,
    /// How many threads hold the reduced predicate, and how many don't.
    pub votes: [u32; 2],
}

#[derive(Default)]
pub struct Warp {
    pub stacks: Stacks,
    /// Strands that can run, from the highest program counter to the lowest.
    ready: Vec<Strand>,
    /// Strands at collective operations that lack members.
    at_collective: Vec<Strand>,
    /// Strands at barriers.
    arrived: Vec<Strand>,
    /// The votes of a barrier that has let the warp through.
    released: Option<[u32; 2]>,
    /// Lanes that have used up their time slice, and wait until the others have run.
    asleep: u32,
    /// Whether a time slice has ended since the warp was last converged.
    overdue: bool,
    /// Whether this loop iteration has read something that another thread or time may change.
    polled: bool,
    /// How much of the time slice is used, in loop iterations.
    spent: u32,
    started: bool,
}

impl Warp {
    pub fn reset(&mut self, program: &Program, threads: u32) {
        self.stacks.reset(program.local_bytes, program.functions.len() > 1);
        self.ready.clear();
        self.at_collective.clear();
        self.arrived.clear();
        self.ready.push(Strand { pc: program.kernel().entry, lanes: threads });
        (self.released, self.asleep, self.spent) = (None, 0, 0);
        (self.overdue, self.polled, self.started) = (false, false, false);
    }

    /// Lets the warp past the barrier that it has arrived at.
    pub fn release(&mut self, votes: [u32; 2]) {
        self.released = Some(votes);
    }

    /// A strand that waits at a barrier.
    pub fn at_barrier(&self) -> Option<Strand> {
        self.arrived.first().copied()
    }

    pub fn run(&mut self, context: &mut Context) -> ExecResult<Pause> {
        let program = context.launch.program;
        if !std::mem::replace(&mut self.started, true) {
            calls::clear(context, program.kernel(), u32::MAX);
            if program.functions.len() > 1 {
                context.registers.fill(Slot::FRAME, 0, u32::MAX);
            }
        }
        if let Some(votes) = self.released.take() {
            self.leave_barrier(context, votes);
        }
        while let Some((strand, limit)) = self.next_strand(context.registers.dead) {
            let yields = match context.block.only_waits {
                true => self.run_strand::<true>(context, strand, limit)?,
                false => self.run_strand::<false>(context, strand, limit)?,
            };
            if yields {
                return Ok(Pause::Yielded);
            }
        }
        if context.registers.dead == u32::MAX {
            return Ok(Pause::Exited);
        }
        if let Some(&strand) = self.at_collective.first() {
            let what = "deadlock: it waits for lanes of its member mask that never come";
            return Err(fault_at(context, FaultKind::Deadlock, strand, what.into()));
        }
        self.arrival(context).map(Pause::Arrived)
    }

    /// Makes lanes ready to run at `pc`, merged with any strand that is there.
    fn make_ready(&mut self, pc: u32, lanes: u32) {
        if lanes != 0 {
            let at = self.ready.iter().rposition(|strand| strand.pc >= pc);
            match at {
                Some(at) if self.ready[at].pc == pc => self.ready[at].lanes |= lanes,
                _ => self.ready.insert(at.map_or(0, |at| at + 1), Strand { pc, lanes }),
            }
        }
    }

    /// Takes the strand to run next. With it comes the program counter of the strand above, at
    /// which the two merge. `None` if no strand is ready.
    fn next_strand(&mut self, dead: u32) -> Option<(Strand, u32)> {
        let lowest = self.ready.len().checked_sub(1)?;
        let awake = self.ready.iter().rposition(|strand| strand.lanes & !self.asleep != 0);
        let at = awake.unwrap_or(lowest);
        let strand = self.ready.remove(at);
        if strand.lanes | dead == u32::MAX {
            (self.asleep, self.overdue) = (0, false);
        } else if awake.is_none() {
            self.asleep = 0;
        }
        Some((strand, at.checked_sub(1).map_or(u32::MAX, |above| self.ready[above].pc)))
    }

    /// Runs until the strand splits, waits or reaches `limit`. True if the warp should yield.
    /// With `WATCH`, it keeps [`only_waits`](super::context::BlockState::only_waits) up to date.
    #[inline(never)]
    fn run_strand<const WATCH: bool>(
        &mut self,
        context: &mut Context,
        strand: Strand,
        limit: u32,
    ) -> ExecResult<bool> {
        let code = &context.launch.program.code[..];
        let Strand { mut pc, lanes: active } = strand;
        while pc < limit {
            let op = &code[pc as usize];
            let on = active & (context.registers.predicate(op.predicate) ^ op.flip);
            if WATCH && on != 0 {
                context.block.only_waits =
                    context.block.only_waits && context.launch.program.waits_at(op);
            }
            if on == 0 {
                pc += op.skip;
            } else if let Action::Vector(handler) = op.action {
                handler.run(context, op, on)?;
                pc += 1;
            } else if let Action::Branch(target) = op.action {
                let expired = target <= pc && self.count_iteration();
                // Only a sleeping strand can lie below this one.
                if on != active || expired || self.asleep != 0 {
                    self.make_ready(pc + 1, active & !on);
                    self.make_ready(target, on);
                    return Ok(expired && self.end_slice(on));
                }
                pc = target;
            } else if self.step(context, op, Strand { pc, lanes: on })? {
                pc += 1;
            } else {
                self.make_ready(pc + 1, active & !on);
                return self.transfer_control(context, op, Strand { pc, lanes: on });
            }
        }
        self.make_ready(pc, active);
        Ok(false)
    }

    /// Counts a loop iteration. True if it ends the slice.
    #[inline(always)]
    fn count_iteration(&mut self) -> bool {
        self.spent += if std::mem::take(&mut self.polled) { POLLING_COST } else { 1 };
        self.spent >= TIME_SLICE
    }

    /// Ends a time slice, and returns true: the warp should yield. The `looping` lanes go to sleep
    /// only at the second end in one divergence, so a short one that happens to meet an end keeps
    /// its order.
    fn end_slice(&mut self, looping: u32) -> bool {
        self.spent = 0;
        if std::mem::replace(&mut self.overdue, true) {
            self.asleep |= looping;
        }
        true
    }

    /// Runs an operation after which the strand goes on to the next one. Returns false, and does
    /// nothing, for any other operation.
    #[inline(never)]
    fn step(&mut self, context: &mut Context, op: &Op, strand: Strand) -> ExecResult<bool> {
        let on = strand.lanes;
        match &op.action {
            Action::Scalar(function) => context.scalar(function, op, on),
            Action::Special(special) => {
                self.polled |= matches!(special, Special::Clock | Special::Timer);
                context.special(*special, op, on);
            }
            Action::Atomic(atomic) => context.atomic(atomic, op, on)?,
            Action::Poll => self.polled = true,
            &Action::CopyLocal { to, from, len } => {
                calls::copy_local(context, op, [to, from, len], on)?;
            }
            Action::Printf => printf::print(context, op, on)?,
            Action::Collective(_) if collective::is_complete(&context.registers, op, on) => {
                let code = &context.launch.program.code;
                collective::exchange(&mut context.registers, code, &[strand]);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Runs an operation that moves the strand elsewhere or makes it wait. Returns whether the warp
    /// should yield.
    #[inline(never)]
    fn transfer_control(
        &mut self,
        context: &mut Context,
        op: &Op,
        strand: Strand,
    ) -> ExecResult<bool> {
        let Strand { pc, lanes: on } = strand;
        match &op.action {
            Action::Switch(switch) => {
                let mut looping = 0;
                for lane in lanes(on) {
                    let index = context.registers.get(op.inputs[0], lane);
                    let Some(&target) = switch.targets.get(index as usize) else {
                        let what = format!("`brx.idx` has no target number {index}");
                        return Err(context.fault(FaultKind::IllegalInstruction, op, lane, what));
                    };
                    self.make_ready(target, 1 << lane);
                    looping |= u32::from(target <= pc) << lane;
                }
                return Ok(looping != 0 && self.count_iteration() && self.end_slice(looping));
            }
            Action::Call(call) => {
                let entry = self.stacks.call(context, *call, pc, on)?;
                self.make_ready(entry, on);
            }
            Action::Return => {
                for lane in lanes(on) {
                    let next = self.stacks.leave(context, lane);
                    self.make_ready(next, 1 << lane);
                }
            }
            Action::Exit => {
                context.registers.dead |= on;
                self.complete_collectives(context);
            }
            Action::Collective(_) => {
                self.at_collective.push(strand);
                self.complete_collectives(context);
            }
            Action::Barrier(_) => self.arrived.push(strand),
            Action::Sleep => {
                context.block.clock +=
                    context.registers.get(op.inputs[0], first_lane(on)).min(MAX_SLEEP);
                self.make_ready(pc + 1, on);
                self.asleep |= on;
                return Ok(true);
            }
            Action::Assert => return Err(printf::assertion(context, op, on)?),
            Action::Trap => return Err(fault_at(context, FaultKind::Trap, strand, "trap".into())),
            _ => unreachable!("`run_strand` or `step` does every other action"),
        }
        Ok(false)
    }

    /// Does the collective operations whose members have all come or exited.
    fn complete_collectives(&mut self, context: &mut Context) {
        let code = &context.launch.program.code;
        while !self.at_collective.is_empty()
            && let Some(group) =
                collective::find_complete(&context.registers, code, &self.at_collective)
        {
            let parts = self.at_collective.iter().map(|s| Strand { lanes: s.lanes & group, ..*s });
            let parts: Vec<Strand> = parts.filter(|part| part.lanes != 0).collect();
            collective::exchange(&mut context.registers, code, &parts);
            parts.iter().for_each(|part| self.make_ready(part.pc + 1, part.lanes));
            self.at_collective.iter_mut().for_each(|strand| strand.lanes &= !group);
            self.at_collective.retain(|strand| strand.lanes != 0);
        }
    }

    /// Describes the barrier at which all the warp's threads wait. It is a fault if they wait at
    /// different ones.
    fn arrival(&self, context: &Context) -> ExecResult<Arrival> {
        let registers = &context.registers;
        let mut found: Option<Arrival> = None;
        for &strand in &self.arrived {
            let (op, Barrier { kind, counted }) = barrier_at(context, strand);
            let [numbers, counts] = [0, 1].map(|index| registers.row::<u32>(op.inputs[index]));
            let lane = first_lane(strand.lanes);
            let (barrier, threads) = (numbers[lane] as usize, counted.then_some(counts[lane]));
            if barrier >= BARRIERS || threads.is_some_and(|n| n == 0 || n % LANES as u32 != 0) {
                let count = threads.map_or(String::new(), |n| format!(" for {n} threads"));
                let what = format!("there is no barrier {barrier}{count}");
                return Err(fault_at(context, FaultKind::IllegalInstruction, strand, what));
            }
            let arrival =
                found.get_or_insert(Arrival { barrier, threads, waits: false, votes: [0; 2] });
            let varies = !op.inputs[0].is_constant()
                && lanes(strand.lanes).any(|other| numbers[other] != numbers[lane]);
            if varies || arrival.barrier != barrier {
                let what = "deadlock: the threads of its warp wait at different barriers";
                return Err(fault_at(context, FaultKind::Deadlock, strand, what.into()));
            }
            let holds = registers.mask(op.inputs[2]);
            arrival.waits |= kind != BarrierKind::Arrive;
            arrival.votes[0] += (strand.lanes & holds).count_ones();
            arrival.votes[1] += (strand.lanes & !holds).count_ones();
        }
        Ok(found.expect("a thread that can't run and hasn't exited waits for something"))
    }

    fn leave_barrier(&mut self, context: &mut Context, [true_votes, false_votes]: [u32; 2]) {
        while let Some(strand) = self.arrived.pop() {
            let (op, barrier) = barrier_at(context, strand);
            let result = match barrier.kind {
                BarrierKind::Sync | BarrierKind::Arrive => None,
                BarrierKind::Count => Some(true_votes.into()),
                BarrierKind::All => Some((false_votes == 0).into()),
                BarrierKind::Any => Some((true_votes != 0).into()),
            };
            if let Some(result) = result {
                context.registers.fill(op.outputs[0], result, strand.lanes);
            }
            self.make_ready(strand.pc + 1, strand.lanes);
        }
    }
}

fn barrier_at<'a>(context: &Context<'a>, strand: Strand) -> (&'a Op, Barrier) {
    let op = &context.launch.program.code[strand.pc as usize];
    match op.action {
        Action::Barrier(barrier) => (op, barrier),
        _ => unreachable!("strands arrive only at barriers"),
    }
}

fn fault_at(context: &Context, kind: FaultKind, strand: Strand, what: String) -> Box<Fault> {
    let op = &context.launch.program.code[strand.pc as usize];
    context.fault(kind, op, first_lane(strand.lanes), what)
}
