//! The ways in which a trial runs, and the choice between them.

use crate::baseline::Baseline;
use crate::data::Regions;
use crate::follower::{self, Follower, Ready, Replay};
use crate::launch_replay::{self, Ending, Rules};
use crate::metric::Metric;
use crate::process::{AnswersFile, Program, Rerun, TrialFault, gives_crashes};
use crate::{sample, sweep};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{
    BlockReplay, BuildKind, Evidence, Fault, Group, Limits, NEEDS_DEVICE, Place, ReplayResult,
    SiteSelection,
};
use warpguard_replay::{BlackBoxRole, Machine, Script, ScriptLaunch, Step, Work};
use warpguard_results::{Draw, Isolation, Judge, Settings, Trial};

/// Corruption that is passed on from a launch of fewer blocks than this soon affects all of them.
const FEW_BLOCKS: u64 = 8;

/// Runs trials in the quickest way that can settle them. All workers share one.
pub struct TrialRunner<'s> {
    pub script: &'s Script<'s>,
    pub settings: Settings,
    /// The hash that each fault's ID starts with. Computing it takes a pass over all kernels.
    pub id_hash: u32,
    pub device: DeviceKind,
    pub baseline: Baseline,
    /// For each kernel, its fault sites if it takes faults.
    pub kernel_sites: Vec<Option<SiteSelection>>,
    /// Every place that a lasting fault can have; none if faults are transient.
    pub lanes: Vec<Place>,
    pub program: Option<&'s Program>,
    pub scratch: PathBuf,
    /// Set up when the first trial needs the real program.
    pub rerun: OnceLock<Result<Rerun<'s>>>,
    pub answered: OnceLock<Option<Rerun<'s>>>,
    /// On a GPU, only one real program at a time has a context.
    pub gpu: Mutex<()>,
    /// The cores that trials may use.
    pub threads: usize,
    /// The trials that the real program has finished with answers, and the blocks that have run in views.
    pub answered_trials: AtomicU64,
    pub blocks_in_views: AtomicU64,
    /// Where faults in data can hit, if those are the faults.
    pub regions: Option<Regions>,
    /// With `--top-k`, the rows of scores that are judged.
    pub samples: Option<u64>,
    pub metric: Option<Metric>,
    pub follower_setup: follower::Setup,
    /// Started when the first trial needs it.
    pub follower: OnceLock<Result<(Mutex<Follower>, Ready)>>,
}

impl<'s> TrialRunner<'s> {
    /// The runner of trials in the real program, which is set up on first use.
    pub fn rerun(&self) -> Result<&Rerun<'s>> {
        let set_up = || {
            let program = self.program.ok_or_else(|| {
                Error::Input(
                    "these trials need the program, and it is not the one that was recorded".into(),
                )
            })?;
            Rerun::new(
                program,
                self.script,
                &self.settings,
                &self.baseline,
                (&self.kernel_sites, false),
                &self.scratch,
            )
        };
        self.rerun.get_or_init(set_up).as_ref().map_err(Error::clone)
    }

    /// The process that runs black boxes, which is started on first use.
    pub fn follower(&self) -> Result<&(Mutex<Follower>, Ready)> {
        let start = || {
            Follower::start(self.follower_setup.clone())
                .map(|(new, ready)| (Mutex::new(new), ready))
        };
        self.follower.get_or_init(start).as_ref().map_err(Error::clone)
    }

    /// Whether all trials run in the follower.
    pub fn needs_follower(&self) -> bool {
        self.script.black_box_role == BlackBoxRole::Target
    }

    /// See [`Follower::run`].
    pub fn follow(
        &self,
        faults: &[Fault],
        done: &mut dyn FnMut(Vec<(usize, Replay)>) -> Result<()>,
    ) -> Result<()> {
        self.follower()?.0.lock().expect("no worker panics").run(faults, done)
    }

    pub fn rules(&self) -> Rules<'_> {
        Rules {
            baseline: &self.baseline,
            settings: &self.settings,
            metric: self.metric.as_ref(),
            guards: None,
        }
    }

    fn fault_free(&self) -> Limits {
        Limits::fault_free(self.settings.max_steps)
    }

    pub fn seek(&self, machine: &mut Machine, launch: usize) -> Result<()> {
        machine.seek(launch, self.fault_free())
    }

    /// The faults of draws that are all of one launch.
    pub fn locate(&self, machine: &mut Machine<'s>, draws: &[Draw]) -> Result<Vec<Fault>> {
        if self.settings.duration.lasts() {
            return Ok(sample::in_lanes(self.id_hash, &self.settings, &self.lanes, draws));
        }
        if let Some(regions) = &self.regions {
            let places = draws.iter().map(|draw| regions.place(&self.settings, draw));
            return Ok(sample::faults(self.id_hash, &self.settings, draws, places.collect()));
        }
        self.seek(machine, draws[0].launch)?;
        let tallies = self
            .baseline
            .protection
            .as_ref()
            .map_or(&[][..], |protection| &protection.tallies[draws[0].launch]);
        sample::locate(machine, &self.settings, self.id_hash, self.fault_free(), tallies, draws)
    }

    pub fn kernel_suits_blocks(&self, kernel: usize) -> bool {
        self.baseline.scheduling[kernel].is_none() && self.script.kernels[kernel].runs_by_block
    }

    /// Whether block replay can run the trials of this launch, and is worth it.
    pub fn suits_blocks(&self, launch: usize) -> bool {
        let ScriptLaunch { step, work: Work::Kernel(call), .. } = &self.script.launches[launch]
        else {
            return false;
        };
        // The CPU device runs one block at a time anyway, and a job is slower than a block.
        let saves_nothing = self.device == DeviceKind::Cpu
            && self.settings.protection.is_none()
            && call.shape.grid.count() < FEW_BLOCKS
            && matches!(self.script.steps.get(step + 1), Some(Step::Launch(_)));
        // A lasting fault affects many blocks, and sampled protection needs to know where each
        // block ran.
        let sampled =
            self.settings.protection.as_ref().is_some_and(|policy| policy.sample.is_some());
        let whole = self.settings.duration.lasts()
            || sampled
            || self.regions.is_some()
            || self.metric.is_some();
        self.settings.isolation == Isolation::Block
            && !saves_nothing
            && !whole
            && self.kernel_suits_blocks(call.kernel as usize)
    }

    /// Sets up block replay on a machine. Returns `None` if it isn't wanted, suits no launch, or
    /// has no room. Views need its traces.
    pub fn set_up_block_replay(
        &self,
        machine: &mut Machine<'s>,
        has_views: bool,
        threads: usize,
    ) -> Result<Option<BlockReplay>> {
        let protection = &self.settings.protection;
        let suits = (0..self.script.launches.len()).any(|launch| self.suits_blocks(launch));
        if !suits && !has_views {
            return Ok(None);
        }
        if protection.is_none() {
            let kinds = [
                Some(BuildKind::AccessTrace),
                suits.then_some(BuildKind::BlockJobs),
                has_views.then_some(BuildKind::InViews),
            ];
            let kinds: Vec<_> = kinds.into_iter().flatten().collect();
            machine
                .build_ahead(self.fault_free(), &kinds, |kernel| self.kernel_suits_blocks(kernel));
        }
        let mirrors = protection.as_ref().map_or(1, |policy| policy.mirrors());
        Ok(BlockReplay::new(&*machine.device, &self.script.extent, mirrors, threads)?)
    }

    /// See [`sweep::sweep`].
    pub fn sweep(
        &self,
        machine: &mut Machine<'s>,
        block_replay: &mut Option<BlockReplay>,
        faults: &[Fault],
    ) -> Result<Vec<(usize, ReplayResult)>> {
        self.seek(machine, faults[0].launch as usize)?;
        let rules = (&self.settings.tolerance, self.fault_free());
        sweep::sweep(machine, block_replay, &self.baseline, rules, faults)
            .map_err(|error| error.within("block replay, which --isolate launch avoids"))
    }

    /// Whether the judge needs the real program to go on from this complete evidence of a replay.
    pub fn needs_program(&self, evidence: &Evidence) -> bool {
        let has_crashed = evidence.halted.is_some_and(|halted| !halted.halt.is_hang());
        self.settings.judge != Judge::Device && !evidence.difference.is_none()
            || has_crashed && gives_crashes(&self.settings)
    }

    /// The finished trial, with the outcome that its evidence gives.
    pub fn settled(&self, fault: Fault, evidence: Evidence, path: Isolation) -> Trial {
        let launch = warpguard_results::launch_of(&fault, &evidence) as usize;
        let is_several = matches!(fault.place, Place::Several { .. });
        let buffer = match (fault.place, &self.regions) {
            (Place::Data { elements, .. }, Some(regions)) => {
                regions.holding(launch, elements.address).map(|region| {
                    let buffer = &regions.buffers[region.buffer];
                    (
                        buffer.name.clone(),
                        (elements.address - buffer.range.start) / u64::from(region.size),
                    )
                })
            }
            _ => None,
        };
        Trial {
            fault,
            kernel: if is_several { String::new() } else { self.script.kernel_name(launch).into() },
            layer: Some(self.layer(launch)).filter(|layer| !layer.is_empty()).map(str::to_owned),
            buffer,
            wrong_samples: self.samples.map(|all| evidence.difference.intolerable.min(all)),
            outcome: evidence.outcome(),
            evidence,
            path,
        }
    }

    /// The layer that the faults of a launch count for. A fault that is there for longer has none.
    pub fn layer(&self, launch: usize) -> &str {
        let Settings { duration, group, .. } = self.settings;
        let is_in_launch = duration.is_transient()
            && group != Group::Memory
            && !self.settings.has_several_faults();
        if is_in_launch { self.script.labels.layer(launch) } else { "" }
    }

    /// A fault as a trial in the real program needs it.
    pub fn trial_fault(&self, fault: &Fault, may_reach_black_boxes: bool) -> Result<TrialFault> {
        let damage = self
            .regions
            .as_ref()
            .map(|regions| regions.damage(&self.settings, fault))
            .transpose()?;
        Ok(TrialFault { fault: *fault, damage, may_reach_black_boxes, answers: None })
    }

    /// Runs one trial by a replay of whole launches: on this machine, or else in the follower.
    pub fn replay(&self, machine: &mut Machine<'s>, fault: &Fault) -> Result<Replay> {
        let mut replay = None;
        if !self.needs_follower() {
            self.seek(machine, fault.launch as usize)?;
            let damage = self.trial_fault(fault, false)?.damage;
            let (evidence, ending) = launch_replay::replay(
                machine,
                self.rules(),
                (fault, damage.as_ref()),
                &mut |_| Ok(()),
            )?;
            // Black boxes that can't be run again leave the trial unresolved.
            let goes_on = ending == Ending::ReachedUncovered
                && self.script.black_box_role == BlackBoxRole::Followed
                && !matches!(self.follower(), Err(Error::Target(_)));
            if !goes_on {
                return Ok(Replay { evidence, ending, path: Isolation::Launch });
            }
        }
        self.follow(&[*fault], &mut |mut done| {
            replay = done.pop();
            Ok(())
        })?;
        Ok(replay.expect("the follower gives each fault's result").1)
    }

    /// Whether a replay has shown that a trial's data may reach the black boxes of the real program.
    pub fn may_reach_black_boxes(&self, replay: &Replay) -> bool {
        self.script.black_box_role != BlackBoxRole::Skipped
            && replay.ending != Ending::ReachedUncovered
    }

    /// Does the part of a trial that needs a machine: a replay of whole launches, and the answers for the
    /// real program if that must finish it.
    pub fn begin(&self, machine: &mut Machine<'s>, fault: &Fault) -> Result<BegunTrial> {
        let has_black_boxes = self.script.black_box_role != BlackBoxRole::Skipped;
        let within = |error: Error| error.within(&format!("the trial {fault}"));
        let replay = (self.settings.isolation != Isolation::Process || has_black_boxes)
            .then(|| self.replay(machine, fault));
        let mut begun = self.after_replay(fault, replay.transpose().map_err(within)?)?;
        if let BegunTrial::NeedsProgram(_, answers) = &mut begun
            && self.answered().is_some()
        {
            *answers = Some(self.find_answers(machine, fault).map_err(within)?);
        }
        Ok(begun)
    }

    /// Makes a trial of its replay, if that settles it.
    pub fn after_replay(&self, fault: &Fault, replay: Option<Replay>) -> Result<BegunTrial> {
        let may_reach_black_boxes =
            replay.as_ref().is_some_and(|replay| self.may_reach_black_boxes(replay));
        if let Some(Replay { evidence, ending, path }) =
            replay.filter(|_| self.settings.isolation != Isolation::Process)
        {
            let needs_program = match ending {
                Ending::Settled => self.needs_program(&evidence),
                _ if self.settings.metric.is_some() => false,
                Ending::Diverged => match self.program.map(|_| self.rerun()) {
                    // Only a program that can't be run again leaves the trial unresolved.
                    None | Some(Err(Error::Target(_))) => false,
                    Some(rerun) => rerun.map(|_| true)?,
                },
                Ending::ReachedUncovered => self.settings.unguarded && self.program.is_some(),
            };
            if !needs_program {
                return Ok(BegunTrial::Settled(self.settled(*fault, evidence, path)));
            }
        }
        Ok(BegunTrial::NeedsProgram(self.trial_fault(fault, may_reach_black_boxes)?, None))
    }

    /// Runs the real program, if the trial needs it: with its answers, or else on the device.
    pub fn finish(&self, begun: BegunTrial) -> Result<Trial> {
        let (trial, answers) = match begun {
            BegunTrial::Settled(trial) => return Ok(trial),
            BegunTrial::NeedsProgram(trial, answers) => (trial, answers),
        };
        let answered = answers.as_ref().zip(self.answered.get().and_then(Option::as_ref)).map(
            |(answers, rerun)| {
                rerun.trial(&TrialFault { answers: Some(answers.0.clone()), ..trial.clone() })
            },
        );
        let ended = match answered
            .filter(|ended| !matches!(ended, Err(Error::Tool(why)) if why == NEEDS_DEVICE))
        {
            Some(ended) => {
                self.answered_trials.fetch_add(1, Relaxed);
                ended
            }
            None => {
                let _turn = (self.device == DeviceKind::Cuda).then(|| self.gpu.lock());
                self.rerun()?.trial(&trial)
            }
        };
        let (outcome, evidence) =
            ended.map_err(|error| error.within(&format!("the trial {}", trial.fault)))?;
        Ok(Trial { outcome, ..self.settled(trial.fault, evidence, Isolation::Process) })
    }
}

/// A trial that needs no machine any more.
pub enum BegunTrial {
    Settled(Trial),
    NeedsProgram(TrialFault, Option<AnswersFile>),
}
