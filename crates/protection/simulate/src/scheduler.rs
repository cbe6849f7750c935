//! Simulates the scheduling of one run, event by event.
//!
//! The host puts each kernel into its stream. When the kernel before it has ended, it joins the
//! execution engine's queue. Only the head of that queue hands out blocks, in order, and each block
//! goes to the emptiest SM that may take it and has room. The blocks on an SM share it evenly.

use crate::gpu::Resources;
use crate::{Gpu, ModelledLaunch, SchedulerPolicy};
use std::collections::{BTreeSet, VecDeque};

/// Blocks whose remaining times differ by less than this end together.
const ROUNDING: f64 = 1e-3;

/// One block of one copy, once it has ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct BlockRun {
    pub launch: usize,
    pub copy: usize,
    pub block: usize,
    pub sm: usize,
    pub start: f64,
    pub end: f64,
}

/// A fault in the scheduler: one bit of the SM numbers that it gives out is stuck at one value.
#[derive(Debug, Clone, Copy)]
pub struct StuckBit {
    pub bit: u32,
    pub value: bool,
}

/// A block that is running on an SM.
struct Resident {
    block_run: BlockRun,
    /// The time that the block still needs if it has the SM to itself.
    remaining: f64,
    /// The share of the SM that it then uses.
    load: f64,
}

struct Sm {
    free: Resources,
    blocks: Vec<Resident>,
    /// When the blocks' `remaining` was last brought up to date.
    since: f64,
    /// When the next block ends.
    due: f64,
}

impl Sm {
    fn slowdown(&self) -> f64 {
        self.blocks.iter().map(|block| block.load).sum::<f64>().max(1.0)
    }

    fn advance(&mut self, now: f64) {
        let done = (now - self.since) / self.slowdown();
        self.blocks.iter_mut().for_each(|block| block.remaining -= done);
        self.since = now;
    }

    fn least_remaining(&self) -> f64 {
        self.blocks.iter().map(|block| block.remaining.max(0.0)).fold(f64::INFINITY, f64::min)
    }
}

/// The state of a simulated run. Each copy of each launch is a kernel, with the number `launch *
/// copies + copy`.
struct Run<'a> {
    gpu: &'a Gpu,
    launches: &'a [ModelledLaunch],
    policy: SchedulerPolicy,
    stuck: Option<StuckBit>,
    now: f64,
    sms: Vec<Sm>,
    /// The `due` time of each busy SM, with its number. Times are kept as their bits, which sort as
    /// non-negative floats do.
    events: BTreeSet<(u64, usize)>,
    /// Each stream's kernels, with their number of blocks that haven't ended.
    streams: [VecDeque<(usize, u64)>; 2],
    /// Each engine's queue of kernels, with the next block to dispatch.
    engines: [VecDeque<(usize, usize)>; 2],
}

/// Returns the time of the run, and calls `on_block_end` for each block. A block of each launch
/// must fit an SM.
pub fn run(
    gpu: &Gpu,
    launches: &[ModelledLaunch],
    policy: SchedulerPolicy,
    stuck: Option<StuckBit>,
    on_block_end: &mut dyn FnMut(BlockRun),
) -> f64 {
    let sm = |_| Sm { free: gpu.sm_capacity(), blocks: Vec::new(), since: 0.0, due: f64::INFINITY };
    let (sms, events, streams, engines) =
        ((0..gpu.sms).map(sm).collect(), BTreeSet::new(), Default::default(), Default::default());
    let mut run = Run { gpu, launches, policy, stuck, now: 0.0, sms, events, streams, engines };
    for (number, launch) in launches.iter().enumerate() {
        if launch.waits {
            run.run_until(f64::INFINITY, on_block_end);
        }
        for copy in 0..policy.copies() {
            let arrival = run.now + 1e3 * gpu.launch_us;
            run.run_until(arrival, on_block_end);
            run.now = arrival;
            let (kernel, stream) =
                (number * policy.copies() + copy, &mut run.streams[policy.stream(copy)]);
            stream.push_back((kernel, launch.blocks));
            if stream.len() == 1 {
                run.engines[policy.engine(copy)].push_back((kernel, 0));
                run.dispatch_blocks();
            }
        }
    }
    run.run_until(f64::INFINITY, on_block_end);
    run.now
}

impl Run<'_> {
    fn run_until(&mut self, limit: f64, on_block_end: &mut dyn FnMut(BlockRun)) {
        while let Some(&(due, _)) =
            self.events.first().filter(|(due, _)| f64::from_bits(*due) <= limit)
        {
            self.now = f64::from_bits(due);
            while let Some(&(_, sm)) = self.events.first().filter(|(time, _)| *time == due) {
                self.end_blocks(sm, on_block_end);
            }
            self.dispatch_blocks();
        }
    }

    fn reschedule(&mut self, number: usize) {
        let sm = &mut self.sms[number];
        self.events.remove(&(sm.due.to_bits(), number));
        sm.due = self.now + sm.least_remaining() * sm.slowdown();
        self.events.extend(sm.due.is_finite().then_some((sm.due.to_bits(), number)));
    }

    fn end_blocks(&mut self, number: usize, on_block_end: &mut dyn FnMut(BlockRun)) {
        let sm = &mut self.sms[number];
        sm.advance(self.now);
        let least = sm.least_remaining();
        for Resident { block_run, .. } in
            sm.blocks.extract_if(.., |block| block.remaining <= least + ROUNDING)
        {
            let needs = self.launches[block_run.launch].needs();
            sm.free.iter_mut().zip(needs).for_each(|(free, need)| *free += need);
            on_block_end(BlockRun { end: self.now, ..block_run });
            let stream = &mut self.streams[self.policy.stream(block_run.copy)];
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

    fn dispatch_blocks(&mut self) {
        for engine in 0..self.engines.len() {
            while let Some(&(kernel, block)) = self.engines[engine].front() {
                let (launch, copy) = (kernel / self.policy.copies(), kernel % self.policy.copies());
                let needs = self.launches[launch].needs();
                let Some(number) = self.choose(copy, block, needs) else { break };
                let ((remaining, load), sm) = (
                    self.gpu.block_time(&self.launches[launch], self.policy),
                    &mut self.sms[number],
                );
                sm.advance(self.now);
                sm.free.iter_mut().zip(needs).for_each(|(free, need)| *free -= need);
                let block_run =
                    BlockRun { launch, copy, block, sm: number, start: self.now, end: self.now };
                sm.blocks.push(Resident { block_run, remaining, load });
                self.reschedule(number);
                self.engines[engine][0].1 += 1;
                if block as u64 + 1 == self.launches[launch].blocks {
                    self.engines[engine].pop_front();
                }
            }
        }
    }

    /// The emptiest SM that may take the block and has room for it, if there is one.
    fn choose(&self, copy: usize, block: usize, needs: Resources) -> Option<usize> {
        let count = self.sms.len();
        let reached = self.policy.allowed_sms(count, copy, block).map(|sm| match self.stuck {
            None => sm,
            Some(StuckBit { bit, value }) => (sm & !(1 << bit) | usize::from(value) << bit) % count,
        });
        let fits =
            |sm: &usize| self.sms[*sm].free.iter().zip(needs).all(|(free, need)| *free >= need);
        reached.filter(fits).min_by_key(|sm| self.gpu.threads - self.sms[*sm].free[0])
    }
}
