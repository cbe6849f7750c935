//! The events of one run.
//!
//! The host puts each kernel into its stream. At the head of that, and once the one before has ended,
//! it joins the execution engine's queue. Only the head of that queue hands out blocks, in order, and
//! each goes to the emptiest SM that may take it and has room. The blocks on an SM share it evenly.

use crate::gpu::Room;
use crate::{Gpu, Launch, Policy};
use std::collections::{BTreeSet, VecDeque};

/// Blocks with less than this left end together.
const ROUNDING: f64 = 1e-3;

/// One block of one copy, once it has ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ran {
    pub launch: usize,
    pub copy: usize,
    pub block: usize,
    pub sm: usize,
    pub start: f64,
    pub end: f64,
}

/// A fault in the scheduler: this bit of the SM's number that it gives out is stuck at this value.
#[derive(Debug, Clone, Copy)]
pub struct Stuck(pub u32, pub bool);

struct Resident {
    ran: Ran,
    /// Its time to go if it were alone, and the share of the SM that it would then use.
    left: f64,
    load: f64,
}

struct Sm {
    free: Room,
    blocks: Vec<Resident>,
    /// When `left` was last brought up to date, and when the next block ends.
    since: f64,
    due: f64,
}

impl Sm {
    fn slowdown(&self) -> f64 {
        self.blocks.iter().map(|own| own.load).sum::<f64>().max(1.0)
    }

    fn advance(&mut self, now: f64) {
        let done = (now - self.since) / self.slowdown();
        self.blocks.iter_mut().for_each(|own| own.left -= done);
        self.since = now;
    }

    fn least_left(&self) -> f64 {
        self.blocks.iter().map(|own| own.left.max(0.0)).fold(f64::INFINITY, f64::min)
    }
}

/// A kernel is numbered through launches and their copies.
struct Run<'a> {
    gpu: &'a Gpu,
    launches: &'a [Launch],
    policy: Policy,
    stuck: Option<Stuck>,
    now: f64,
    sms: Vec<Sm>,
    /// Each busy SM after the bits of its `due`, which sort as the numbers do.
    agenda: BTreeSet<(u64, usize)>,
    /// Each kernel with its blocks that haven't ended, and with its next block.
    streams: [VecDeque<(usize, u64)>; 2],
    engines: [VecDeque<(usize, usize)>; 2],
}

/// Gives the time of the run, and tells `ended` of each block. Each launch must fit an SM.
pub fn run(
    gpu: &Gpu,
    launches: &[Launch],
    policy: Policy,
    stuck: Option<Stuck>,
    ended: &mut dyn FnMut(Ran),
) -> f64 {
    let sm = |_| Sm { free: gpu.room(), blocks: Vec::new(), since: 0.0, due: f64::INFINITY };
    let (sms, agenda, streams, engines) =
        ((0..gpu.sms).map(sm).collect(), BTreeSet::new(), Default::default(), Default::default());
    let mut run = Run { gpu, launches, policy, stuck, now: 0.0, sms, agenda, streams, engines };
    for (number, launch) in launches.iter().enumerate() {
        if launch.waits {
            run.until(f64::INFINITY, ended);
        }
        for copy in 0..policy.copies() {
            let arrival = run.now + 1e3 * gpu.launch_us;
            run.until(arrival, ended);
            run.now = arrival;
            let (kernel, stream) =
                (number * policy.copies() + copy, &mut run.streams[policy.stream(copy)]);
            stream.push_back((kernel, launch.blocks));
            if stream.len() == 1 {
                run.engines[policy.engine(copy)].push_back((kernel, 0));
                run.hand_out();
            }
        }
    }
    run.until(f64::INFINITY, ended);
    run.now
}

impl Run<'_> {
    fn until(&mut self, limit: f64, ended: &mut dyn FnMut(Ran)) {
        while let Some(&(due, _)) = self.agenda.first().filter(|own| f64::from_bits(own.0) <= limit)
        {
            self.now = f64::from_bits(due);
            while let Some(&(_, sm)) = self.agenda.first().filter(|own| own.0 == due) {
                self.end_blocks(sm, ended);
            }
            self.hand_out();
        }
    }

    fn reschedule(&mut self, number: usize) {
        let sm = &mut self.sms[number];
        self.agenda.remove(&(sm.due.to_bits(), number));
        sm.due = self.now + sm.least_left() * sm.slowdown();
        self.agenda.extend(sm.due.is_finite().then_some((sm.due.to_bits(), number)));
    }

    fn end_blocks(&mut self, number: usize, ended: &mut dyn FnMut(Ran)) {
        let sm = &mut self.sms[number];
        sm.advance(self.now);
        let least = sm.least_left();
        for Resident { ran, .. } in sm.blocks.extract_if(.., |own| own.left <= least + ROUNDING) {
            let needs = self.launches[ran.launch].needs();
            sm.free.iter_mut().zip(needs).for_each(|(free, need)| *free += need);
            ended(Ran { end: self.now, ..ran });
            let stream = &mut self.streams[self.policy.stream(ran.copy)];
            stream[0].1 -= 1;
            if stream[0].1 == 0 {
                stream.pop_front();
                if let Some(&(next, _)) = stream.front() {
                    self.engines[self.policy.engine(next % self.policy.copies())]
                        .push_back((next, 0));
                }
            }
        }
        self.reschedule(number);
    }

    fn hand_out(&mut self) {
        for engine in 0..self.engines.len() {
            while let Some(&(kernel, block)) = self.engines[engine].front() {
                let (launch, copy) = (kernel / self.policy.copies(), kernel % self.policy.copies());
                let needs = self.launches[launch].needs();
                let Some(number) = self.choose(copy, block, needs) else { break };
                let ((left, load), sm) =
                    (self.gpu.pace(&self.launches[launch], self.policy), &mut self.sms[number]);
                sm.advance(self.now);
                sm.free.iter_mut().zip(needs).for_each(|(free, need)| *free -= need);
                let ran = Ran { launch, copy, block, sm: number, start: self.now, end: self.now };
                sm.blocks.push(Resident { ran, left, load });
                self.reschedule(number);
                self.engines[engine][0].1 += 1;
                if block as u64 + 1 == self.launches[launch].blocks {
                    self.engines[engine].pop_front();
                }
            }
        }
    }

    fn choose(&self, copy: usize, block: usize, needs: Room) -> Option<usize> {
        let count = self.sms.len();
        let reached = self.policy.choices(count, copy, block).map(|own| match self.stuck {
            None => own,
            Some(Stuck(bit, value)) => (own & !(1 << bit) | usize::from(value) << bit) % count,
        });
        let fits =
            |own: &usize| self.sms[*own].free.iter().zip(needs).all(|(free, need)| *free >= need);
        reached.filter(fits).min_by_key(|own| self.gpu.threads - self.sms[*own].free[0])
    }
}
