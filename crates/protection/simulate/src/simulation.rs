//! Runs every policy, and sums up its time and its diversity. The field names are its JSON.

use crate::scheduler::{self, Ran, Stuck};
use crate::{Gpu, Launch, Policy};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};

/// The launches of the timeline.
const DRAWN: usize = 8;
const MOST_BLOCKS: u64 = 20_000_000;

#[derive(Debug, Clone, Serialize)]
pub struct Simulation {
    pub gpu: Gpu,
    pub launches: u64,
    pub pulse_ns: f64,
    pub policies: BTreeMap<Policy, Outcome>,
    pub kernels: Vec<KernelClass>,
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Outcome {
    /// In seconds, from the first launch, with no time for copies or votes.
    pub time: f64,
    /// Pairs of copies of one block, and those of them that ran on one SM.
    pub pairs: u64,
    pub same_sm: u64,
    pub min_stagger_ns: Option<f64>,
    /// The share of all blocks' time in which the other copy is within a pulse of the same point, so
    /// that a fault which strikes all SMs at once may harm both alike. It is 1 without redundancy.
    pub common_cause: f64,
    pub scheduler_faults: Option<SchedulerFaults>,
    #[serde(skip)]
    pub timeline: Vec<Span>,
}

/// Each stuck bit in the SM numbers that the scheduler gives out, in the longest launch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct SchedulerFaults {
    pub tried: u32,
    /// Those that put more pairs on one SM than there were, and the largest share of such pairs.
    pub harmful: u32,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// It has ended before the host has launched the second copy.
    Short,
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
    /// In seconds, each alone on the device.
    pub time: f64,
}

/// `pulse` is how long a fault that strikes all SMs lasts.
pub fn simulate(gpu: &Gpu, launches: &[Launch], pulse: f64) -> Result<Simulation, String> {
    if let Some(Launch { kernel, threads, registers, shared_bytes, .. }) =
        launches.iter().find(|own| gpu.resident(own) == 0)
    {
        return Err(format!(
            "a block of `{kernel}` has {threads} threads of {registers} registers, and {shared_bytes} bytes of shared \
             memory, which no SM of the {} holds; choose another --gpu",
            gpu.name
        ));
    } else if launches.iter().fold(0, |sum: u64, own| sum.saturating_add(own.blocks)) > MOST_BLOCKS
    {
        return Err(format!(
            "the model takes at most {MOST_BLOCKS} blocks; choose fewer with --launch or --kernel"
        ));
    }
    let (kernels, longest) = classes(gpu, launches);
    let outcome = |policy| {
        let shape =
            |own: &Launch| if policy == Policy::Reshape { own.reshaped(gpu) } else { own.clone() };
        let launches: Vec<Launch> = launches.iter().map(shape).collect();
        let faults = launches.get(longest).filter(|_| policy != Policy::None);
        let scheduler_faults = faults.map(|launch| scheduler_faults(gpu, launch, policy));
        (policy, Outcome { scheduler_faults, ..follow(gpu, &launches, policy, None, pulse) })
    };
    Ok(Simulation {
        gpu: gpu.clone(),
        launches: launches.len() as u64,
        pulse_ns: pulse,
        policies: Policy::ALL.map(outcome).into(),
        kernels,
        notes: Vec::new(),
    })
}

/// Also gives the index of the longest launch.
fn classes(gpu: &Gpu, launches: &[Launch]) -> (Vec<KernelClass>, usize) {
    let (mut rows, mut longest) = (Vec::<KernelClass>::new(), (0.0, 0));
    for (index, launch) in launches.iter().enumerate() {
        let delay = 1e3 * gpu.launch_us;
        let time =
            scheduler::run(gpu, std::slice::from_ref(launch), Policy::None, None, &mut |_| {})
                - delay;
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

fn follow(
    gpu: &Gpu,
    launches: &[Launch],
    policy: Policy,
    stuck: Option<Stuck>,
    pulse: f64,
) -> Outcome {
    let (mut outcome, mut waiting) = (Outcome::default(), HashMap::<_, Ran>::new());
    let (mut exposed, mut total, mut spans) = (0.0, 0.0, BTreeMap::<_, Vec<Span>>::new());
    let nanos = scheduler::run(gpu, launches, policy, stuck, &mut |own| {
        let Ran { launch, copy, block, sm, start, end } = own;
        if launch < DRAWN {
            let earlier = spans.entry((launch, copy, sm)).or_default();
            let start = std::iter::from_fn(|| earlier.pop_if(|last| last.end >= start))
                .fold(start, |least, own| least.min(own.start));
            earlier.push(Span { launch, copy, sm, start, end });
        }
        let Some(other) = waiting.remove(&(launch, block)) else {
            return waiting.extend((policy != Policy::None).then_some(((launch, block), own)));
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
        if policy == Policy::None { 1.0 } else { exposed / total.max(f64::MIN_POSITIVE) };
    Outcome { time: nanos / 1e9, timeline: spans.into_values().flatten().collect(), ..outcome }
}

/// The part of its way in which a lag that changes evenly between these two is less than `pulse`.
pub(crate) fn share_within([first, last]: [f64; 2], pulse: f64) -> f64 {
    let (low, high) = (first.min(last), first.max(last));
    match high - low {
        0.0 => f64::from(low.abs() < pulse),
        way => (high.min(pulse) - low.max(-pulse)).max(0.0) / way,
    }
}

fn scheduler_faults(gpu: &Gpu, launch: &Launch, policy: Policy) -> SchedulerFaults {
    let same_sm = |stuck| follow(gpu, std::slice::from_ref(launch), policy, stuck, 0.0).same_sm;
    let (healthy, bits) = (same_sm(None), gpu.sms.next_power_of_two().ilog2());
    let found: Vec<u64> =
        (0..bits).flat_map(|bit| [false, true].map(|own| same_sm(Some(Stuck(bit, own))))).collect();
    SchedulerFaults {
        tried: 2 * bits,
        harmful: found.iter().filter(|own| **own > healthy).count() as u32,
        worst_same_sm: found.into_iter().max().unwrap_or(0) as f64 / launch.blocks as f64,
    }
}
