//! Measures what each scheme costs on each kernel, and what each border costs. A border is the
//! place between a protected launch and an unprotected one.

use crate::model::corruptions;
use crate::{Adjacency, KernelCosts, Model, Offer};
use std::collections::{BTreeMap, BTreeSet};
use warpguard_error::{Error, Result};
use warpguard_fault::Group;
use warpguard_ir::Mma;
use warpguard_profile::{Bench, Granularity, Times, median_times, median_times_until};
use warpguard_protect::{
    Choice, KernelProtection, Kernels, PlanEntry, Redundancy, Scheme, Sphere, code_hash,
};
use warpguard_replay::{Kernel, Script};
use warpguard_results::{LAYER, Summary};

/// What a plan may use.
#[derive(Debug, Clone)]
pub struct Candidates {
    pub protect: Redundancy,
    /// The kinds without replicas that are tried too.
    pub unreplicated: Vec<Redundancy>,
    pub schemes: Vec<Scheme>,
    pub spheres: Vec<Sphere>,
}

impl Candidates {
    /// Leaves out the schemes that don't guarantee that copies differ in SM and time, unless there
    /// is only one scheme.
    pub fn keep_diverse(&mut self) {
        if self.schemes.len() > 1 {
            self.schemes.retain(|scheme| scheme.guarantees_diversity());
            self.unreplicated.clear();
        }
    }
}

/// A protected kernel whose time is below this share of its plain time was measured in too much noise.
const IMPOSSIBLE: f64 = 0.9;

/// Fills in a [`Model`] by timing replays.
struct CostMeasurement<'a, 's> {
    bench: &'a mut Bench<'s>,
    model: Model,
    /// For each of the script's kernels, its index in the model.
    of_kernel: Vec<Option<usize>>,
    /// For each of the script's launches, its kernel's index in the model.
    of_launch: Vec<usize>,
    /// For each kernel or layer of the model, the mangled names of its launches.
    names: Vec<BTreeSet<&'s str>>,
}

/// Measures the model of a program. `campaign` is that of the unprotected program; only its kernels
/// get offers. `stage` is told what is being measured.
pub fn measure<'s>(
    bench: &mut Bench<'s>,
    script: &'s Script<'s>,
    campaign: &Summary,
    Candidates { protect, unreplicated, schemes, spheres }: &Candidates,
    stage: &dyn Fn(&str),
) -> Result<Model> {
    let mut measurement = CostMeasurement::new(bench, script, campaign);
    measurement.measure_borders(Choice::new(*protect, Scheme::Serial), script.labels.start)?;
    let chosen = |kernel: &KernelCosts| !kernel.mangled.is_empty() && !kernel.left_out;
    // A plan protects all its layers alike, and a black box has only one way.
    let only = [schemes
        .iter()
        .copied()
        .find(|scheme| *scheme == Scheme::Half)
        .or(schemes.first().copied())];
    let has_one_way = measurement.model.kernels[0].is_layer()
        || script.covered_kernels().len() > script.kernels.len();
    let schemes: &Vec<_> =
        &if has_one_way { only.into_iter().flatten().collect() } else { schemes.clone() };
    for &scheme in schemes {
        stage(&format!("measuring the cost of {protect} with {scheme}"));
        let choice = Choice { sphere: spheres[0], ..Choice::new(*protect, scheme) };
        measurement.measure_offers(|kernel| chosen(kernel).then_some(choice))?;
    }
    // Sharing inputs changes the copies and votes, and not which scheme suits a kernel.
    for &sphere in &spheres[1..] {
        measurement.measure_offers(|kernel| {
            let best = kernel.offers.iter().min_by_key(|offer| offer.added_ns)?;
            Some(Choice { sphere, ..best.choice })
        })?;
    }
    let multiplies =
        |kernel: &Kernel| kernel.prepared.instructions().any(|found| Mma::of(found).is_some());
    let may_serve = |protect: &&Redundancy| {
        **protect != Redundancy::Range
            || schemes.is_empty()
            || script.kernels.iter().any(multiplies)
    };
    for &protect in unreplicated.iter().filter(may_serve) {
        stage(&format!("measuring the cost of {protect}"));
        // A first run shows the obstacles, the bounds of `range` and the products of `checksum`.
        let plan = measurement
            .plan(&vec![Choice::new(protect, Scheme::Serial); measurement.model.kernels.len()]);
        measurement.bench.replay(Some(&plan), Granularity::Run)?;
        let rows = measurement.bench.summary().kernels;
        let row = |kernel: &KernelCosts| rows.iter().find(|row| row.mangled == kernel.mangled);
        for kernel in &mut measurement.model.kernels {
            kernel.obstacle = kernel.obstacle.take().or(row(kernel)
                .and_then(|row| row.uncovered.clone().or(row.note.clone()))
                .filter(|_| chosen(kernel)));
        }
        // Without a product, `checksum` only runs a launch twice.
        let serves = |row: &&KernelProtection| {
            protect != Redundancy::Checksum || row.smallest_error.is_some()
        };
        let offer = |kernel: &KernelCosts| {
            let rows = rows.iter().filter(|row| row.mangled == kernel.mangled).filter(serves);
            rows.max_by_key(|row| row.launches)?.choice()
        };
        measurement.measure_offers(|kernel| offer(kernel).filter(|_| chosen(kernel)))?;
    }
    for kernel in &mut measurement.model.kernels {
        let left_out = (!chosen(kernel)).then(|| "it is not among the chosen kernels".into());
        kernel.obstacle = kernel.obstacle.take().or(left_out).filter(|_| kernel.offers.is_empty());
    }
    Ok(measurement.model)
}

/// Sums the launches' times by kernel. `of_launch` has each launch's kernel.
fn by_kernel(of_launch: &[usize], times: &Times) -> Vec<u64> {
    let mut sums = vec![0; of_launch.iter().max().map_or(0, |last| last + 1)];
    of_launch.iter().zip(&times.launches).for_each(|(&kernel, time)| sums[kernel] += time);
    sums
}

/// The hash of the code of the kernels with this name; `None` if they differ in it.
fn unique_code_hash(script: &Script, mangled: &str) -> Option<u64> {
    let namesakes = script.kernels.iter().filter(|kernel| kernel.name == mangled);
    let mut codes = namesakes.map(|kernel| code_hash(&kernel.prepared));
    codes.next().filter(|first| codes.all(|hash| hash == *first))
}

impl<'a, 's> CostMeasurement<'a, 's> {
    fn new(bench: &'a mut Bench<'s>, script: &'s Script<'s>, campaign: &Summary) -> Self {
        let is_by_layer = campaign.group == Group::Output && !campaign.layers.is_empty();
        let (model, of_kernel) = (Model::default(), vec![None; script.kernels.len()]);
        let mut new =
            CostMeasurement { bench, model, of_kernel, of_launch: Vec::new(), names: Vec::new() };
        let add = |new: &mut Self, key: String, name: &dyn Fn() -> String| {
            let kernels = &mut new.model.kernels;
            kernels.iter().rposition(|kernel| kernel.mangled == key).unwrap_or_else(|| {
                let has_faults = match key.strip_prefix(LAYER) {
                    Some(layer) => campaign.layers.iter().any(|row| row.name == layer),
                    None => campaign.kernels.iter().any(|row| row.mangled == key),
                };
                kernels.push(KernelCosts {
                    name: name(),
                    code: unique_code_hash(script, &key),
                    left_out: !key.is_empty() && !has_faults,
                    sdc: corruptions(
                        &campaign.strata,
                        campaign.strata.harmful(),
                        &key,
                        campaign.trials,
                    ),
                    obstacle: key
                        .is_empty()
                        .then(|| "they take no faults, and can't be protected".into()),
                    mangled: key,
                    ..KernelCosts::default()
                });
                new.names.push(BTreeSet::new());
                kernels.len() - 1
            })
        };
        for (index, launch) in script.launches.iter().enumerate() {
            let (mangled, layer) = (script.kernel_name(index), script.labels.layer(index));
            let at = match launch.kernel() {
                _ if is_by_layer => add(&mut new, format!("{LAYER}{layer}"), &|| layer.into()),
                Some(kernel) => add(&mut new, mangled.into(), &|| script.display_name(kernel)),
                None if script.is_covered(launch) => {
                    add(&mut new, mangled.into(), &|| mangled.into())
                }
                None => add(&mut new, String::new(), &|| "launches that are not covered".into()),
            };
            launch.kernel().inspect(|&kernel| new.of_kernel[kernel] = Some(at));
            new.names[at].insert(mangled);
            new.of_launch.push(at);
        }
        // A program that is given the plan may launch kernels outside all layers.
        if is_by_layer {
            add(&mut new, LAYER.into(), &String::new);
        }
        new
    }

    fn plan(&self, choices: &[Choice]) -> Kernels {
        let entry = |(kernel, choice): (&KernelCosts, &Choice)| PlanEntry {
            name: if kernel.is_layer() { kernel.name.clone() } else { kernel.mangled.clone() },
            is_layer: kernel.is_layer(),
            choice: Some(*choice),
            code: None,
        };
        Kernels::Plan(self.model.kernels.iter().zip(choices).map(entry).collect())
    }

    fn by_kernel(&self, times: &Times) -> Vec<u64> {
        by_kernel(&self.of_launch, times)
    }

    /// Measures the unprotected times, and what each border costs under the choice `serial`.
    fn measure_borders(&mut self, serial: Choice, first_timed: usize) -> Result<()> {
        let plan = self.plan(&vec![serial; self.model.kernels.len()]);
        let bench = &mut *self.bench;
        let [whole, each, crossed] = median_times(|| {
            Ok([
                bench.replay(None, Granularity::Run)?,
                bench.replay(None, Granularity::Launches)?,
                bench.replay(Some(&plan), Granularity::Borders)?,
            ])
        })?;
        self.model.device_ns = whole.device;
        for (index, time) in self.by_kernel(&each).into_iter().enumerate() {
            self.model.kernels[index].time_ns = time;
        }
        // Launches before the first that can be protected take over its border.
        let first =
            crossed.borders.iter().copied().find(|border| border.leave > 0).unwrap_or_default();
        let mut sums: BTreeMap<(usize, usize), (u64, u64)> = BTreeMap::new();
        let pairs = self.of_launch.windows(2).zip(crossed.borders);
        for (pair, border) in pairs.skip(first_timed.saturating_sub(1)) {
            let border = if border.leave > 0 { border } else { first };
            if pair[0] != pair[1] {
                let sum = sums.entry((pair[0], pair[1])).or_default();
                *sum = (sum.0 + border.leave, sum.1 + border.enter);
            }
        }
        let adjacency =
            |((from, to), (leave_ns, enter_ns))| Adjacency { from, to, leave_ns, enter_ns };
        self.model.borders = sums.into_iter().map(adjacency).collect();
        Ok(())
    }

    /// Measures and adds the offer that `wanted` gives for each kernel, where that protects all its
    /// launches. The other kernels run as `serial`, so that no border is part of the measurement.
    fn measure_offers(&mut self, wanted: impl Fn(&KernelCosts) -> Option<Choice>) -> Result<()> {
        let mut wanted: Vec<Option<Choice>> = self.model.kernels.iter().map(wanted).collect();
        let (plain, protected) = loop {
            let Some(any) = wanted.iter().flatten().next() else { return Ok(()) };
            let filler = if self.model.kernels[0].is_layer() {
                *any
            } else {
                Choice::new(any.protect, Scheme::Serial)
            };
            let plan = self
                .plan(&wanted.iter().map(|choice| choice.unwrap_or(filler)).collect::<Vec<_>>());
            let bench = &mut *self.bench;
            let measure = || {
                Ok([
                    bench.replay(None, Granularity::Launches)?,
                    bench.replay(Some(&plan), Granularity::Launches)?,
                ])
            };
            let measured = median_times_until(measure, |both| {
                let [plain, protected] =
                    both.each_ref().map(|times| by_kernel(&self.of_launch, times));
                let mut times = wanted.iter().zip(plain.into_iter().zip(protected));
                times.all(|(choice, (a, b))| choice.is_none() || b as f64 >= IMPOSSIBLE * a as f64)
            });
            let culprit = self
                .bench
                .latest
                .filter(|_| self.bench.refused)
                .and_then(|kernel| self.of_kernel[kernel]);
            match (measured, culprit.filter(|&kernel| wanted[kernel].is_some())) {
                (Ok([plain, protected]), _) => break (plain, protected),
                (Err(Error::Target(reason)), Some(kernel)) => {
                    (wanted[kernel], self.model.kernels[kernel].obstacle) = (None, Some(reason));
                }
                (Err(error), _) => return Err(error),
            }
        };
        let (plain, protected, summary) =
            (self.by_kernel(&plain), self.by_kernel(&protected), self.bench.summary());
        for (index, kernel) in self.model.kernels.iter_mut().enumerate() {
            let Some(choice) = wanted[index] else { continue };
            let mut rows =
                summary.kernels.iter().filter(|row| self.names[index].contains(&*row.mangled));
            match rows.find(|row| row.sphere != Some(choice.sphere)) {
                Some(row) => kernel.obstacle = row.uncovered.clone().or(row.note.clone()),
                // No offer is free, whatever the noise says.
                None => kernel.offers.push(Offer {
                    choice,
                    added_ns: protected[index].saturating_sub(plain[index]).max(1),
                    leaves: 0.0,
                }),
            }
        }
        Ok(())
    }
}
