//! The ways in which a trial runs, and the choice between them.

use crate::baseline::Baseline;
use crate::launch_replay::{self, Ending};
use crate::process::{Program, Rerun, gives_crashes};
use crate::{sample, sweep};
use std::path::PathBuf;
use std::sync::OnceLock;
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{
    BlockReplay, BuildKind, Evidence, Fault, Limits, Place, ReplayResult, SiteSelection,
};
use warpguard_replay::{Machine, Script, ScriptLaunch, Step, Work};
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
                &self.kernel_sites,
                &self.scratch,
            )
        };
        self.rerun.get_or_init(set_up).as_ref().map_err(Error::clone)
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
        self.seek(machine, draws[0].launch)?;
        let tallies = self
            .baseline
            .protection
            .as_ref()
            .map_or(&[][..], |protection| &protection.tallies[draws[0].launch]);
        sample::locate(machine, &self.settings, self.id_hash, self.fault_free(), tallies, draws)
    }

    fn kernel_suits_blocks(&self, kernel: usize) -> bool {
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
        let whole = self.settings.duration.lasts() || sampled;
        !saves_nothing && !whole && self.kernel_suits_blocks(call.kernel as usize)
    }

    /// Sets up block replay on a machine. Returns `None` if it isn't wanted, suits no launch, or
    /// has no room.
    pub fn set_up_block_replay(&self, machine: &mut Machine<'s>) -> Result<Option<BlockReplay>> {
        let Settings { isolation, protection, .. } = &self.settings;
        let suits = (0..self.script.launches.len()).any(|launch| self.suits_blocks(launch));
        if *isolation != Isolation::Block || !suits {
            return Ok(None);
        }
        if protection.is_none() {
            let kinds = [BuildKind::AccessTrace, BuildKind::BlockJobs];
            machine
                .build_ahead(self.fault_free(), &kinds, |kernel| self.kernel_suits_blocks(kernel));
        }
        let mirrors = protection.as_ref().map_or(1, |policy| policy.mirrors());
        Ok(BlockReplay::new(&*machine.device, &self.script.extent, mirrors)?)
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
        let call =
            self.script.launches[warpguard_results::launch_of(&fault, &evidence) as usize].call();
        let kernel = call.expect("faults are aimed at covered launches").kernel;
        let kernel = self.script.kernels[kernel as usize].name.clone();
        Trial { fault, kernel, outcome: evidence.outcome(), evidence, path }
    }

    /// Runs one trial by a replay of whole launches, and in the real program if that doesn't settle
    /// it.
    pub fn run(&self, machine: &mut Machine<'s>, fault: &Fault) -> Result<Trial> {
        let in_trial = |error: Error| error.within(&format!("the trial {fault}"));
        if self.settings.isolation != Isolation::Process {
            self.seek(machine, fault.launch as usize)?;
            let (evidence, ending) =
                launch_replay::replay(machine, &self.baseline, &self.settings.tolerance, fault)
                    .map_err(in_trial)?;
            let needs_program = match ending {
                Ending::Settled => self.needs_program(&evidence),
                Ending::Diverged => match self.program.map(|_| self.rerun()) {
                    // Only a program that can't be run again leaves the trial unresolved.
                    None | Some(Err(Error::Target(_))) => false,
                    Some(rerun) => rerun.map(|_| true)?,
                },
                Ending::ReachedUncovered => self.settings.unguarded,
            };
            if !needs_program {
                return Ok(self.settled(*fault, evidence, Isolation::Launch));
            }
        }
        let (outcome, evidence) = self.rerun()?.trial(fault).map_err(in_trial)?;
        Ok(Trial { outcome, ..self.settled(*fault, evidence, Isolation::Process) })
    }
}
