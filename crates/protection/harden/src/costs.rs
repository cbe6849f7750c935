//! Measures what each scheme costs on each kernel, and what each border costs. A border is the
//! place between a protected launch and an unprotected one.

use crate::model::corruptions;
use crate::{Adjacency, KernelCosts, Model, Offer};
use std::collections::BTreeMap;
use warpguard_error::{Error, Result};
use warpguard_ir::Mma;
use warpguard_profile::{Bench, Granularity, Times, median_times, median_times_until};
use warpguard_protect::{Choice, Kernels, PlanEntry, Redundancy, Scheme, Sphere, code_hash};
use warpguard_replay::{Kernel, Script, ScriptLaunch};
use warpguard_results::Summary;

/// What a plan may use.
#[derive(Debug, Clone)]
pub struct Candidates {
    pub protect: Redundancy,
    /// Whether `range` is tried too, for the kernels that use tensor cores.
    pub range: bool,
    pub schemes: Vec<Scheme>,
    pub spheres: Vec<Sphere>,
}

impl Candidates {
    /// Leaves out the schemes that don't guarantee that copies differ in SM and time, unless there
    /// is only one scheme.
    pub fn keep_diverse(&mut self) {
        if self.schemes.len() > 1 {
            self.schemes.retain(|scheme| scheme.guarantees_diversity());
            self.range = false;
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
}

/// Measures the model of a program. `campaign` is that of the unprotected program; only its kernels
/// get offers. `stage` is told what is being measured.
pub fn measure<'s>(
    bench: &mut Bench<'s>,
    script: &'s Script<'s>,
    campaign: &Summary,
    Candidates { protect, range, schemes, spheres }: &Candidates,
    stage: &dyn Fn(&str),
) -> Result<Model> {
    let mut measurement = CostMeasurement::new(bench, script, campaign);
    measurement.measure_borders(Choice::new(*protect, Scheme::Serial))?;
    let chosen =
        |kernel: &KernelCosts| campaign.kernels.iter().any(|row| row.mangled == kernel.mangled);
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
    if *range && (schemes.is_empty() || script.kernels.iter().any(multiplies)) {
        stage("measuring the bounds and the cost of range");
        let plan = measurement.plan(&vec![Choice::range(None); measurement.model.kernels.len()]);
        measurement.bench.replay(Some(&plan), Granularity::Run)?;
        let rows = measurement.bench.summary().kernels;
        let row = |kernel: &KernelCosts| rows.iter().find(|row| row.mangled == kernel.mangled);
        for kernel in &mut measurement.model.kernels {
            kernel.obstacle = kernel
                .obstacle
                .take()
                .or(row(kernel).and_then(|row| row.uncovered.clone()).filter(|_| chosen(kernel)));
        }
        measurement.measure_offers(|kernel| row(kernel)?.choice().filter(|_| chosen(kernel)))?;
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
        let (mut kernels, mut of_kernel) =
            (Vec::<KernelCosts>::new(), vec![None; script.kernels.len()]);
        let mut place = |launch: &ScriptLaunch| {
            let index = launch.kernel();
            let mangled = index.map_or("", |index| &script.kernels[index].name);
            let at =
                kernels.iter().position(|kernel| kernel.mangled == mangled).unwrap_or_else(|| {
                    let trials = campaign.kernels.iter().find(|row| row.mangled == mangled);
                    kernels.push(KernelCosts {
                        name: index.map_or("launches that are not covered".into(), |index| {
                            script.display_name(index)
                        }),
                        mangled: mangled.into(),
                        code: unique_code_hash(script, mangled),
                        left_out: index.is_some() && trials.is_none(),
                        sdc: corruptions(
                            &campaign.strata,
                            campaign.strata.harmful(),
                            mangled,
                            campaign.trials,
                        ),
                        obstacle: index
                            .is_none()
                            .then(|| "they take no faults, and can't be protected".into()),
                        ..KernelCosts::default()
                    });
                    kernels.len() - 1
                });
            index.inspect(|&index| of_kernel[index] = Some(at));
            at
        };
        let of_launch = script.launches.iter().map(&mut place).collect();
        CostMeasurement {
            bench,
            model: Model { kernels, ..Model::default() },
            of_kernel,
            of_launch,
        }
    }

    fn plan(&self, choices: &[Choice]) -> Kernels {
        let entry = |(kernel, choice): (&KernelCosts, &Choice)| PlanEntry {
            name: kernel.mangled.clone(),
            choice: Some(*choice),
            code: None,
        };
        Kernels::Plan(self.model.kernels.iter().zip(choices).map(entry).collect())
    }

    fn by_kernel(&self, times: &Times) -> Vec<u64> {
        by_kernel(&self.of_launch, times)
    }

    /// Measures the unprotected times, and what each border costs under the choice `serial`.
    fn measure_borders(&mut self, serial: Choice) -> Result<()> {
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
        for (pair, border) in self.of_launch.windows(2).zip(crossed.borders) {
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
            let filler = Choice::new(any.protect, Scheme::Serial);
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
            let mut rows = summary.kernels.iter().filter(|row| row.mangled == kernel.mangled);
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
