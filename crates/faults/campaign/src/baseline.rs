//! The runs without a fault, from which a campaign learns what is right.

mod data_flow;
mod protected;
mod recorded;
mod replay;

pub use replay::{KeepRead, replay_and_compare};

use crate::variation::Variation;
use data_flow::DataFlow;
use protected::ProtectedBaseline;
use recorded::RecordedDifference;
use replay::{recording_differs, replay};
use std::path::Path;
use std::time::{Duration, Instant};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{BuildKind, Contents, Expected, LaunchMode, Limits, Reference, Tolerance};
use warpguard_ir::{Instruction, Type};
use warpguard_ptx::plain_name;
use warpguard_replay::{Digest, Kernel, Machine, Script, Step};
use warpguard_results::{Invalid, Settings};

/// The number of runs without a fault: usually, and where a kernel shows signs of depending on
/// scheduling.
const RUNS: u64 = 3;
const RUNS_IF_SUSPECT: u64 = 8;

/// What one launch does without a fault.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LaunchBaseline {
    /// The digest of memory after the launch; or before it, if the launch is skipped.
    pub digest: Digest,
    /// The number of fault sites that it executes.
    pub sites: u64,
    /// The fuel that its busiest thread uses.
    pub fuel: u64,
    /// A hash of what it prints; `None` if that varies between runs.
    pub printed: Option<u64>,
    /// The number of its replicas; 1 if it isn't protected.
    pub replicas: u32,
}

/// What the runs without a fault have shown, for trials to be compared with.
pub struct Baseline {
    pub launches: Vec<LaunchBaseline>,
    pub reads: Vec<Expected>,
    pub reference: Reference,
    /// How much of the data in all reads was stored by kernels, and how much of that is NaN or
    /// infinite.
    pub contents: Contents,
    /// For each launch, whether nothing reads its results.
    pub unread: Vec<bool>,
    /// For each kernel, why it depends on scheduling, if it does.
    pub scheduling: Vec<Option<&'static str>>,
    /// Whether memory differed between runs, so that the digests of one don't hold in another.
    pub unsteady: bool,
    pub notes: Vec<String>,
    /// Set if the replay differs from the recorded results for no known reason.
    pub differs: Option<Invalid>,
    pub protection: Option<ProtectedBaseline>,
    /// How long the longest of the runs took.
    pub time: Duration,
}

impl Baseline {
    /// Replays the script several times without a fault. `file` is created for the fault-free
    /// results. `fresh` says that the recording was just made on this device, so a replay must
    /// match it.
    pub fn measure(
        machine: &mut Machine,
        settings: &Settings,
        fresh: bool,
        file: &Path,
    ) -> Result<Baseline> {
        let script = machine.script;
        let (mut baseline, mut variation, read_varies) = Baseline::repeat(machine, settings, file)?;
        let suspect = script.kernels.iter().any(|kernel| kernel.scheduling.describe().is_some());
        let recorded = RecordedDifference::find(script, &baseline, &settings.tolerance)?;
        if fresh && suspect {
            variation.merge(&recorded.variation);
        } else {
            baseline.notes.extend(recording_differs(
                script,
                &recorded.variation,
                fresh,
                machine.device.info().kind,
            )?);
        }
        let culprits = script.kernels.iter().zip(&baseline.scheduling);
        let culprits = culprits.filter_map(|(kernel, why)| {
            Some(format!("`{}`: {}", plain_name(&kernel.name), (*why)?))
        });
        let verdict = variation.verdict(script, settings, &culprits.collect::<Vec<_>>())?;
        baseline.notes.extend(verdict);
        if machine.device.info().kind == DeviceKind::Cuda {
            let original = baseline.against_original(machine)?;
            if !original.total.is_none() && variation.total.is_none() {
                baseline.notes.push(format!(
                    "the untouched program rounds differently from the build that takes faults, in which fused multiply-adds are fixed: {}",
                    original.describe(script)
                ));
            }
        }
        baseline.note_untyped(script, &settings.tolerance);
        let flow = DataFlow::trace(machine, &baseline, &recorded.reads)
            .map_err(|error| error.within("the search for launches that nothing reads"))?;
        baseline.unread = flow.unread(script, &baseline);

        let unexplained = recorded.unexplained(machine, &baseline, &flow, &read_varies, fresh)?;
        baseline.differs = (unexplained.total.intolerable > 0)
            .then(|| Invalid::replay_differs(&unexplained.describe(script)));
        Ok(baseline)
    }

    /// As [`measure`](Self::measure), on a machine that runs black boxes. They may vary by themselves,
    /// but must give the recorded results within the tolerance.
    pub fn measure_with_black_boxes(
        machine: &mut Machine,
        settings: &Settings,
        file: &Path,
    ) -> Result<Baseline> {
        let script = machine.script;
        let (mut baseline, mut variation, _) = Baseline::repeat(machine, settings, file)?;
        variation
            .merge(&RecordedDifference::find(script, &baseline, &settings.tolerance)?.variation);
        let culprit = "a black box gives other results when it is run again".to_owned();
        baseline.notes.extend(variation.verdict(script, settings, &[culprit])?);
        Ok(baseline)
    }

    /// Runs the script several times. Gives how the runs differ, and for each read whether it does.
    fn repeat(
        machine: &mut Machine,
        settings: &Settings,
        file: &Path,
    ) -> Result<(Baseline, Variation, Vec<bool>)> {
        let script = machine.script;
        let limits = Limits::fault_free(settings.max_steps);
        machine.build_ahead(limits, &[BuildKind::WholeLaunch], |_| true);
        let mut reference = Reference::create(file)?;
        let has_halves = script.kernels.iter().any(computes_halves);
        let (mut reads, mut contents, started) = (Vec::new(), Contents::default(), Instant::now());
        let launches = replay(machine, limits, true, |machine, _, read| {
            let (device, range) = (&*machine.device, (read.address, read.len, read.dtype));
            let mut kept =
                reference.keep(device, read.address, read.len, read.dtype, has_halves)?;
            // A list of scores could as well be those of several samples.
            let row = read.shape.last().copied().filter(|_| read.shape.len() > 1);
            kept.classes = settings.classes.or(row).unwrap_or(0);
            reads.push(kept);
            Ok(Reference::add_contents(&mut contents, device, range, &settings.tolerance)?)
        })?;
        let scheduling: Vec<_> =
            script.kernels.iter().map(|kernel| kernel.scheduling.describe()).collect();
        let suspect = scheduling.iter().any(Option::is_some);
        let mut baseline = Baseline {
            launches,
            reads,
            reference,
            contents,
            unread: Vec::new(),
            scheduling,
            unsteady: false,
            notes: Vec::new(),
            differs: None,
            protection: None,
            time: started.elapsed(),
        };

        let mut variation = Variation::default();
        let mut read_varies = vec![false; script.reads.len()];
        for run in 1..if suspect { RUNS_IF_SUSPECT } else { RUNS } {
            machine.device.reorder(run);
            let again = replay(machine, limits, false, |machine, index, _| {
                let found = baseline.reference.compare_device(
                    &*machine.device,
                    &baseline.reads[index],
                    &settings.tolerance,
                )?;
                variation.add(index, &found);
                read_varies[index] |= !found.is_none();
                Ok(())
            })?;
            baseline.compare_run(script, &again);
        }
        machine.device.reorder(0);
        Ok((baseline, variation, read_varies))
    }

    /// With `--top-k`, the number of rows of scores that are judged. Fails if there are none.
    pub fn samples(&self, script: &Script, tolerance: &Tolerance) -> Result<Option<u64>> {
        let Some(k) = tolerance.top_k else { return Ok(None) };
        let judged = script
            .reads
            .iter()
            .zip(&self.reads)
            .filter(|(read, _)| read.after > script.labels.start);
        let rows: Vec<_> = judged
            .filter_map(|(read, expected)| Some((read.len, expected.scores(tolerance)?)))
            .collect();
        if let Some((_, (_, classes))) =
            rows.iter().find(|(_, (_, classes))| *classes <= k as usize)
        {
            return Err(Error::Input(format!(
                "--top-k {k} would accept any row of {classes} scores; give a smaller one, or a tolerance"
            )));
        } else if rows.is_empty() {
            return Err(Error::Input("--top-k needs rows of floating-point scores, and the host reads none; give their length with --classes, and their type with --dtype".into()));
        }
        Ok(Some(rows.iter().map(|(len, (ty, classes))| len / (ty.size() * classes) as u64).sum()))
    }

    /// Compares another run with this baseline. The kernel of the first launch that differs is
    /// marked as depending on scheduling.
    fn compare_run(&mut self, script: &Script, again: &[LaunchBaseline]) {
        let mut same_so_far = true;
        for ((kept, other), launch) in self.launches.iter_mut().zip(again).zip(&script.launches) {
            let Some(kernel) = launch.kernel() else {
                same_so_far &= kept.digest == other.digest;
                continue;
            };
            if same_so_far && (kept.digest, kept.sites) != (other.digest, other.sites) {
                self.scheduling[kernel]
                    .get_or_insert("its runs without a fault differ, which suggests a race");
            }
            same_so_far &= kept.digest == other.digest;
            kept.fuel = kept.fuel.max(other.fuel);
            if kept.printed.take_if(|printed| Some(*printed) != other.printed).is_some() {
                let note = format!(
                    "what `{}` prints varies from run to run, so it is not judged",
                    plain_name(&script.kernels[kernel].name)
                );
                self.notes.extend((!self.notes.contains(&note)).then_some(note));
            }
        }
        self.unsteady |= !same_so_far;
    }

    /// How the results differ when `ptxas` fuses multiplications and additions by itself, as it
    /// does in the untouched program. The machine's snapshot is out of date afterwards.
    fn against_original(&self, machine: &mut Machine) -> Result<Variation> {
        let script = machine.script;
        let mut variation = Variation::default();
        let untouched = script.kernels.iter().map(|kernel| {
            let (module, placement) = &script.modules[kernel.module];
            warpguard_passes::relocate(module, &kernel.name, placement)
                .map_err(|refusal| Error::Target(refusal.to_string()))
        });
        let untouched = untouched.collect::<Result<Vec<_>>>()?;
        let mut builds = Vec::new();
        for (kernel, module) in script.kernels.iter().zip(&untouched) {
            // Outside the sandbox, a kernel's `printf` would print, and a recursion would need its
            // own stack.
            let plain = !kernel.prints && !kernel.uses_wgmma && module.functions.len() == 1;
            let may_fuse = plain && warpguard_passes::may_contract(&module.to_ptx());
            builds.push(
                may_fuse
                    .then(|| machine.device.compile(&module.to_ptx(), &kernel.name))
                    .transpose()?,
            );
        }
        if builds.iter().all(Option::is_none) {
            return Ok(variation);
        }
        machine.rewind()?;
        machine.clear()?;
        for step in &script.steps {
            match *step {
                Step::Change(ref op) => machine.change(op)?,
                Step::Read(index) => {
                    let found = self.reference.compare_device(
                        &*machine.device,
                        &self.reads[index],
                        &Tolerance::default(),
                    )?;
                    variation.add(index, &found);
                    // From here on, the host might not have made these calls.
                    if !found.is_none() {
                        break;
                    }
                }
                Step::Launch(index) => {
                    let Some(call) = script.launches[index].call() else { continue };
                    match builds[call.kernel as usize] {
                        Some(build) => machine.device.launch(build, &call.shape, &call.params)?,
                        None => {
                            machine.launch(call, self.limits(script, index), LaunchMode::Plain)?
                        }
                    }
                }
            }
        }
        Ok(variation)
    }

    /// Adds a note for each kind of data that the tolerance doesn't apply to.
    fn note_untyped(&mut self, script: &Script, tolerance: &Tolerance) {
        if tolerance.is_exact() {
            return;
        }
        let (unclear, all) =
            (self.reads.iter().filter(|read| read.unclear).count(), self.reads.len());
        if unclear > 0 && tolerance.dtype.is_none() {
            self.notes.push(format!("{unclear} of the {all} reads hold data whose type isn't clear, which is compared exactly; give --dtype"));
        }
        if script.kernels.iter().any(|kernel| kernel.prints) {
            self.notes.push("the values that kernels give to printf are compared exactly; to judge what is printed, use --judge program".into());
        }
    }

    /// The limits of a launch that takes a fault, or follows one.
    pub fn limits(&self, script: &Script, launch: usize) -> Limits {
        Limits::after(self.launches[launch].fuel, polls(script, launch))
    }
}

/// Whether any instruction of the kernel gives 16-bit floats.
fn computes_halves(kernel: &Kernel) -> bool {
    let mut types = kernel.prepared.instructions().filter_map(Instruction::ty);
    types.any(|ty| matches!(ty, Type::F16 | Type::F16x2 | Type::BF16 | Type::BF16x2))
}

/// Whether the launch's kernel waits in a loop for memory to change.
fn polls(script: &Script, launch: usize) -> bool {
    script.launches[launch].kernel().is_some_and(|kernel| script.kernels[kernel].scheduling.polls)
}
