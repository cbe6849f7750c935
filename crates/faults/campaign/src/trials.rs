//! The ways in which a trial runs, and the choice between them.

use crate::baseline::Baseline;
use crate::process::{Program, Rerun, gives_crashes};
use crate::trial::{self, Ending};
use crate::workers::Worker;
use crate::{sample, sweep};
use std::path::PathBuf;
use std::sync::OnceLock;
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{
    BlockReplay, BuildKind, Evidence, Fault, Limits, Place, ReplayResult, SiteSelection,
};
use warpguard_replay::Machine;
use warpguard_replay::{Script, ScriptLaunch, Step, Work};
use warpguard_results::Draw;
use warpguard_results::{Isolation, Judge, Settings, Trial};

/// A difference that is handed on from a launch of fewer blocks soon concerns all of them.
const FEW_BLOCKS: u64 = 8;

/// What all workers share.
pub struct Trials<'s> {
    pub script: &'s Script<'s>,
    pub settings: Settings,
    pub device: DeviceKind,
    pub baseline: Baseline,
    pub kernel_sites: Vec<Option<SiteSelection>>,
    /// The places of faults that last; else none.
    pub lanes: Vec<Place>,
    pub program: Option<&'s Program>,
    pub scratch: PathBuf,
    /// Set up when the first trial needs the real program.
    pub rerun: OnceLock<Result<Rerun<'s>>>,
}

impl<'s> Trials<'s> {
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
            return Ok(sample::in_lanes(self.script, &self.settings, &self.lanes, draws));
        }
        self.seek(machine, draws[0].launch)?;
        let shares =
            self.baseline.protection.as_ref().map_or(&[][..], |own| &own.shares[draws[0].launch]);
        sample::locate(machine, &self.settings, self.fault_free(), shares, draws)
    }

    fn kernel_suits_blocks(&self, kernel: usize) -> bool {
        self.baseline.scheduling[kernel].is_none() && self.script.kernels[kernel].runs_by_block
    }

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
        // A fault that lasts concerns many blocks, and a sample needs to know where each ran.
        let sampled = self.settings.protection.as_ref().is_some_and(|own| own.sample.is_some());
        let whole = self.settings.duration.lasts() || sampled;
        !saves_nothing && !whole && self.kernel_suits_blocks(call.kernel as usize)
    }

    /// Gives the machine what block replay needs, if that is wanted and has room.
    pub fn hire(&self, mut machine: Machine<'s>) -> Result<Worker<'s>> {
        let Settings { isolation, protection, .. } = &self.settings;
        let suits = (0..self.script.launches.len()).any(|own| self.suits_blocks(own));
        if *isolation != Isolation::Block || !suits {
            return Ok(Worker::new(machine, None));
        }
        if protection.is_none() {
            let modes = [BuildKind::AccessTrace, BuildKind::BlockJobs];
            machine.build_ahead(self.fault_free(), &modes, |own| self.kernel_suits_blocks(own));
        }
        let mirrors = protection.as_ref().map_or(1, |own| own.mirrors());
        let block_replay = BlockReplay::new(&*machine.device, &self.script.extent, mirrors)?;
        Ok(Worker::new(machine, block_replay))
    }

    /// See [`sweep::sweep`].
    pub fn sweep(
        &self,
        worker: &mut Worker<'s>,
        faults: &[Fault],
    ) -> Result<Vec<(usize, ReplayResult)>> {
        let Worker { machine, block_replay, .. } = worker;
        self.seek(machine, faults[0].launch as usize)?;
        let rules = (&self.settings.tolerance, self.fault_free());
        sweep::sweep(machine, block_replay, &self.baseline, rules, faults)
            .map_err(|error| error.within("block replay, which --isolate launch avoids"))
    }

    /// Whether the judge wants more than this complete evidence of a replay.
    pub fn needs_program(&self, evidence: &Evidence) -> bool {
        let has_crashed = evidence.halted.is_some_and(|own| !own.halt.is_hang());
        self.settings.judge != Judge::Device && !evidence.difference.is_none()
            || has_crashed && gives_crashes(&self.settings)
    }

    pub fn settled(&self, fault: Fault, evidence: Evidence, path: Isolation) -> Trial {
        let call =
            self.script.launches[warpguard_results::launch_of(&fault, &evidence) as usize].call();
        let kernel = call.expect("faults are aimed at covered launches").kernel;
        let kernel = self.script.kernels[kernel as usize].name.clone();
        Trial { fault, kernel, outcome: evidence.outcome(), evidence, path }
    }

    /// By whole launches, or in the real program.
    pub fn run(&self, machine: &mut Machine<'s>, fault: &Fault) -> Result<Trial> {
        let in_trial = |error: Error| error.within(&format!("the trial {fault}"));
        if self.settings.isolation != Isolation::Process {
            self.seek(machine, fault.launch as usize)?;
            let (evidence, ending) =
                trial::replay(machine, &self.baseline, &self.settings.tolerance, fault)
                    .map_err(in_trial)?;
            let needs_program = match ending {
                Ending::Settled => self.needs_program(&evidence),
                Ending::Diverged => match self.program.map(|_| self.rerun()) {
                    // Only a program that can't be run again leaves the trial unresolved.
                    None | Some(Err(Error::Target(_))) => false,
                    Some(rerun) => rerun.map(|_| true)?,
                },
                Ending::Unguardable => self.settings.unguarded,
            };
            if !needs_program {
                return Ok(self.settled(*fault, evidence, Isolation::Launch));
            }
        }
        let (outcome, evidence) = self.rerun()?.trial(fault).map_err(in_trial)?;
        Ok(Trial { outcome, ..self.settled(*fault, evidence, Isolation::Process) })
    }
}
