//! Runs every policy, and sums up its time and its diversity. The types' field names are the keys
//! of `simulation.json`.

use crate::scheduler::{self, BlockRun, StuckBit};
use crate::{Gpu, ModelledLaunch, SchedulerPolicy};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};
use strum::{Display, VariantArray};

/// How many launches the timeline shows.
const TIMELINE_LAUNCHES: usize = 8;
const MAX_BLOCKS: u64 = 20_000_000;

#[derive(Debug, Clone, Serialize)]
pub struct Simulation {
    pub gpu: Gpu,
    pub launches: u64,
    pub pulse_ns: f64,
    pub policies: BTreeMap<SchedulerPolicy, PolicyResult>,
    pub kernels: Vec<KernelClass>,
    pub notes: Vec<String>,
}

/// The time and diversity of a run under one policy.
#[derive(Debug, Clone, Default, Serialize)]
pub struct PolicyResult {
    /// In seconds, from the first launch, with no time for copies or votes.
    pub time: f64,
    /// The pairs of copies of one block.
    pub pairs: u64,
    /// The pairs whose copies ran on the same SM.
    pub same_sm: u64,
    pub min_stagger_ns: Option<f64>,
    /// The share of all blocks' time in which the other copy is within a pulse of the same point, so
    /// that a fault which strikes all SMs at once may harm both alike. It is 1 without redundancy.
    pub common_cause: f64,
    pub scheduler_faults: Option<SchedulerFaults>,
    #[serde(skip)]
    pub timeline: Vec<Span>,
}

/// The effect on the longest launch of each possible stuck bit in the SM numbers that the scheduler
/// gives out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct SchedulerFaults {
    pub tried: u32,
    /// How many of the faults put more pairs on one SM than a healthy scheduler does.
    pub harmful: u32,
    /// The largest share of pairs on one SM under any of the faults.
    pub worst_same_sm: f64,
}

/// A time in which an SM held blocks of one copy of one launch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Span {
    pub launch: usize,
    pub copy: usize,
    pub sm: usize,
    pub start: f64,
    pub end: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// The first copy has ended before the host has launched the second.
    Short,
    /// The device holds both copies at once.
    Friendly,
    /// The device doesn't hold both copies at once.
    Heavy,
}

/// The launches of a kernel that are of one class.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct KernelClass {
    pub name: String,
    pub class: Class,
    pub launches: u64,
    /// The launches' total time in seconds, each alone on the device.
    pub time: f64,
}

/// Simulates the launches under every policy. `pulse` is how long a fault that strikes all SMs
/// lasts.
pub fn simulate(gpu: &Gpu, launches: &[ModelledLaunch], pulse: f64) -> Result<Simulation, String> {
    if let Some(ModelledLaunch { kernel, threads, registers, shared_bytes, .. }) =
        launches.iter().find(|launch| gpu.resident(launch) == 0)
    {
        return Err(format!(
            "a block of `{kernel}` has {threads} threads of {registers} registers, and {shared_bytes} bytes of shared \
             memory, which no SM of the {} holds; choose another --gpu",
            gpu.name
        ));
    } else if launches.iter().fold(0, |sum: u64, launch| sum.saturating_add(launch.blocks))
        > MAX_BLOCKS
    {
        return Err(format!(
            "the model takes at most {MAX_BLOCKS} blocks; choose fewer with --launch or --kernel"
        ));
    }
    let (kernels, longest) = classes(gpu, launches);
    let outcome = |policy| {
        let shape = |launch: &ModelledLaunch| {
            if policy == SchedulerPolicy::Reshape { launch.reshaped(gpu) } else { launch.clone() }
        };
        let launches: Vec<ModelledLaunch> = launches.iter().map(shape).collect();
        let faults = launches.get(longest).filter(|_| policy != SchedulerPolicy::None);
        let scheduler_faults = faults.map(|launch| scheduler_faults(gpu, launch, policy));
        (
            policy,
            PolicyResult {
                scheduler_faults,
                ..simulate_policy(gpu, &launches, policy, None, pulse)
            },
        )
    };
    Ok(Simulation {
        gpu: gpu.clone(),
        launches: launches.len() as u64,
        pulse_ns: pulse,
        policies: SchedulerPolicy::VARIANTS.iter().copied().map(outcome).collect(),
        kernels,
        notes: Vec::new(),
    })
}

/// Sorts the launches into classes. Also returns the index of the longest launch.
fn classes(gpu: &Gpu, launches: &[ModelledLaunch]) -> (Vec<KernelClass>, usize) {
    let (mut rows, mut longest) = (Vec::<KernelClass>::new(), (0.0, 0));
    for (index, launch) in launches.iter().enumerate() {
        let delay = 1e3 * gpu.launch_us;
        let time = scheduler::run(
            gpu,
            std::slice::from_ref(launch),
            SchedulerPolicy::None,
            None,
            &mut |_| {},
        ) - delay;
        let class = match () {
            () if time <= delay => Class::Short,
            () if 2 * launch.blocks > gpu.resident(launch) * u64::from(gpu.sms) => Class::Heavy,
            () => Class::Friendly,
        };
        match rows.iter_mut().find(|row| row.name == launch.kernel && row.class == class) {
            Some(row) => (row.launches, row.time) = (row.launches + 1, row.time + time / 1e9),
            None => rows.push(KernelClass {
                name: launch.kernel.clone(),
                class,
                launches: 1,
                time: time / 1e9,
            }),
        }
        longest = if time > longest.0 { (time, index) } else { longest };
    }
    (rows, longest.1)
}

fn simulate_policy(
    gpu: &Gpu,
    launches: &[ModelledLaunch],
    policy: SchedulerPolicy,
    stuck: Option<StuckBit>,
    pulse: f64,
) -> PolicyResult {
    let (mut outcome, mut waiting) = (PolicyResult::default(), HashMap::<_, BlockRun>::new());
    let (mut exposed, mut total, mut spans) = (0.0, 0.0, BTreeMap::<_, Vec<Span>>::new());
    let nanos = scheduler::run(gpu, launches, policy, stuck, &mut |block_run| {
        let BlockRun { launch, copy, block, sm, start, end } = block_run;
        if launch < TIMELINE_LAUNCHES {
            let earlier = spans.entry((launch, copy, sm)).or_default();
            let start = std::iter::from_fn(|| earlier.pop_if(|last| last.end >= start))
                .fold(start, |least, span| least.min(span.start));
            earlier.push(Span { launch, copy, sm, start, end });
        }
        let Some(other) = waiting.remove(&(launch, block)) else {
            return waiting
                .extend((policy != SchedulerPolicy::None).then_some(((launch, block), block_run)));
        };
        let (stagger, both) = (start - other.start, end - start + other.end - other.start);
        outcome.pairs += 1;
        outcome.same_sm += u64::from(sm == other.sm);
        outcome.min_stagger_ns =
            Some(outcome.min_stagger_ns.map_or(stagger.abs(), |least| least.min(stagger.abs())));
        (exposed, total) =
            (exposed + both * share_within([stagger, end - other.end], pulse), total + both);
    });
    outcome.common_cause =
        if policy == SchedulerPolicy::None { 1.0 } else { exposed / total.max(f64::MIN_POSITIVE) };
    PolicyResult { time: nanos / 1e9, timeline: spans.into_values().flatten().collect(), ..outcome }
}

/// The share of a block's time in which the lag between its copies is less than `pulse`. The lag
/// changes evenly from `first` to `last`.
pub(crate) fn share_within([first, last]: [f64; 2], pulse: f64) -> f64 {
    let (low, high) = (first.min(last), first.max(last));
    match high - low {
        0.0 => f64::from(low.abs() < pulse),
        way => (high.min(pulse) - low.max(-pulse)).max(0.0) / way,
    }
}

fn scheduler_faults(
    gpu: &Gpu,
    launch: &ModelledLaunch,
    policy: SchedulerPolicy,
) -> SchedulerFaults {
    let same_sm =
        |stuck| simulate_policy(gpu, std::slice::from_ref(launch), policy, stuck, 0.0).same_sm;
    let (healthy, bits) = (same_sm(None), gpu.sms.next_power_of_two().ilog2());
    let found: Vec<u64> = (0..bits)
        .flat_map(|bit| [false, true].map(|value| same_sm(Some(StuckBit { bit, value }))))
        .collect();
    SchedulerFaults {
        tried: 2 * bits,
        harmful: found.iter().filter(|count| **count > healthy).count() as u32,
        worst_same_sm: found.into_iter().max().unwrap_or(0) as f64 / launch.blocks as f64,
    }
}
