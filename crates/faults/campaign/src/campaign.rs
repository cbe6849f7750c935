//! A campaign from its baseline to its verdict.

mod run;
mod sites;
mod verdict;

pub use run::{Progress, RunRequest};

use crate::baseline::{self, Baseline};
use crate::launch_replay;
use crate::process::{Program, ProgramExit, Rerun};
use crate::runner::TrialRunner;
use crate::targets::{id_hash, targets};
use crate::workers::Worker;
use std::path::Path;
use std::sync::OnceLock;
use warpguard_device::{Device, DeviceKind};
use warpguard_error::Result;
use warpguard_fault::{Census, Fault, Limits, Place};
use warpguard_replay::{Machine, OpenCpu, Script};
use warpguard_results::{Invalid, Isolation, LaunchScope, Population, Settings, Strata, Trial};

/// The number of other block and warp orders in which a fault is tried, to see whether it causes a
/// race.
const OTHER_ORDERS: u64 = 8;

/// The devices that trials run on side by side; at least one, and all of one kind.
pub type Devices = Vec<Box<dyn Device>>;

/// What one replay without a fault has shown.
pub struct Replayed {
    /// Says how the results differ from the recorded ones, if they do.
    pub note: Option<String>,
    pub protection: Option<warpguard_protect::Summary>,
    /// Why protection stopped it, if it did.
    pub detected: Option<String>,
}

/// A script with its baseline, ready to run trials.
pub struct Campaign<'s> {
    runner: TrialRunner<'s>,
    workers: Vec<Worker<'s>>,
    /// The fault sites of each launch in the unprotected program.
    plain_sites: Vec<u64>,
    population: Population,
    /// The opcodes that each lane ran, if faults are lasting.
    census: Option<Census>,
    /// Whether [`run`](Self::run) has been called.
    has_run: bool,
}

impl<'s> Campaign<'s> {
    /// Runs the script without a fault. `program` is what was just recorded as `script`, if anything
    /// was. `scratch` is an empty folder that outlives the campaign.
    pub fn new(
        script: &'s Script<'s>,
        settings: Settings,
        program: Option<&'s Program>,
        devices: Devices,
        open_cpu: OpenCpu,
        scratch: &Path,
    ) -> Result<Self> {
        script.require_covered_launch()?;
        if script.has_wgmma_kernel() && settings.needs_program() {
            return Err(warpguard_error::Error::Input(
                "faults in wgmma's accumulators run only in replays; leave out --isolate process, --judge program and --unguarded".into(),
            ));
        }
        if script.has_wgmma_kernel() && settings.duration.lasts() {
            return Err(warpguard_error::Error::Input(
                "faults in wgmma's accumulators are transient; leave out --duration".into(),
            ));
        }
        let chosen_launches = targets(script, &settings)?;
        let mut kernel_sites = vec![None; script.kernels.len()];
        for call in script
            .launches
            .iter()
            .zip(&chosen_launches)
            .filter_map(|(launch, chosen)| launch.call().filter(|_| *chosen))
        {
            kernel_sites[call.kernel as usize] = Some(settings.selection());
        }
        let machines = devices
            .into_iter()
            .map(|device| Machine::new(device, script, kernel_sites.clone(), false));
        let mut machines = machines.collect::<Result<Vec<_>>>()?;
        let mut baseline = Baseline::measure(
            &mut machines[0],
            &settings,
            program.is_some(),
            &scratch.join(Rerun::REFERENCE),
        )?;
        let take_census = |Machine { injector, device, .. }: &Machine| {
            settings.duration.lasts().then(|| injector.census(&**device)).transpose()
        };
        let mut census = take_census(&machines[0])?;
        let plain_sites = sites::plain(script, &settings, &baseline, census.as_ref());
        if let Some(policy) = &settings.protection {
            let sites = Some(settings.selection());
            machines
                .iter_mut()
                .try_for_each(|machine| machine.add_protection(policy, open_cpu, sites))?;
            if settings.duration.lasts() {
                Census::clear(&*machines[0].device)?;
            }
            baseline.protect(&mut machines[0], &settings)?;
            census = take_census(&machines[0])?;
            let limits = baseline
                .protection
                .as_ref()
                .map(|protection| protection.limits.clone())
                .unwrap_or_default();
            for protected in machines.iter_mut().flat_map(|machine| &mut machine.protected) {
                protected.run.set_limits(limits.clone(), baseline.other_limits());
            }
        }
        let lanes = sites::lanes(&settings, census.as_ref());
        let runner = TrialRunner {
            script,
            id_hash: id_hash(script, &settings),
            settings,
            device: machines[0].device.info().kind,
            baseline,
            kernel_sites,
            lanes,
            program: program.filter(|_| !script.has_wgmma_kernel()),
            scratch: scratch.to_owned(),
            rerun: OnceLock::new(),
        };
        let population = sites::population(&runner, &plain_sites, None)?;
        if runner.settings.needs_program() {
            runner.rerun()?;
        }
        let workers = machines
            .into_iter()
            .map(|machine| Worker::new(&runner, machine))
            .collect::<Result<_>>()?;
        Ok(Campaign { runner, workers, plain_sites, population, census, has_run: false })
    }

    /// Replays a script once in the sandbox, and prints nothing. If that succeeds, the script is
    /// safe to run outside the sandbox.
    pub fn check_in_sandbox(
        script: &'s Script<'s>,
        device: Box<dyn Device>,
        max_steps: u64,
    ) -> Result<()> {
        let mut machine = Machine::new(device, script, vec![None; script.kernels.len()], false)?;
        baseline::replay_and_compare(
            &mut machine,
            Limits::fault_free(max_steps),
            &mut |_, _| Ok(()),
        )
        .map(drop)
    }

    /// Replays a script once in the sandbox, without a fault, and lets its kernels print. `keep`
    /// gets each read's name and bytes.
    pub fn replay_once(
        script: &'s Script<'s>,
        device: Box<dyn Device>,
        open_cpu: OpenCpu,
        settings: &Settings,
        keep: &mut baseline::KeepRead,
    ) -> Result<Replayed> {
        let mut machine = Machine::new(device, script, vec![None; script.kernels.len()], true)?;
        if let Some(policy) = &settings.protection {
            machine.add_protection(policy, open_cpu, None)?;
        }
        let note = baseline::replay_and_compare(
            &mut machine,
            Limits::fault_free(settings.max_steps),
            keep,
        )?;
        let protection = machine.run().map(|run| run.protector.summary().clone());
        Ok(Replayed { note, protection, detected: machine.detected().cloned() })
    }

    /// What protection does in a run without a fault.
    pub fn protection(&self) -> Option<&warpguard_protect::Summary> {
        self.runner.baseline.protection.as_ref().map(|protection| &protection.summary)
    }

    /// The places from which faults are drawn.
    pub fn strata(&self) -> &Strata {
        &self.population.strata
    }

    /// The share of the launches whose results nothing reads.
    pub fn unread_launches(&self) -> f64 {
        let unread = &self.runner.baseline.unread;
        unread.iter().filter(|unread| **unread).count() as f64 / unread.len() as f64
    }

    /// The causes that make the experiment invalid, as far as the runs without a fault show them.
    pub fn invalid(&self) -> Vec<Invalid> {
        let is_blind =
            self.strata().sites(LaunchScope::Read) == 0.0 || self.unread_launches() == 1.0;
        let nan = Invalid::of_reference(&self.runner.baseline.contents);
        let causes =
            [self.runner.baseline.differs.clone(), nan, is_blind.then(Invalid::nothing_is_read)];
        causes.into_iter().flatten().collect()
    }

    /// What the runs without a fault showed that the user should know.
    pub fn notes(&self) -> &[String] {
        &self.runner.baseline.notes
    }

    /// Runs one fault as a campaign would. If there is a program, it then also runs with that
    /// fault, on the caller's own terminal and files, and how it ended is returned too.
    pub fn reproduce(&mut self, fault: &Fault) -> Result<(Trial, Option<ProgramExit>)> {
        let sms = self.workers[0].machine.device.info().sm_count;
        if matches!(fault.place, Place::Lane { sm, .. } if sm >= sms) {
            return Err(warpguard_error::Error::Input(format!(
                "{fault} names an SM that this device lacks: it has 0 to {}; use the campaign's device",
                sms - 1
            )));
        }
        let trial = self.runner.run(&mut self.workers[0].machine, fault)?;
        let Some(program) = self.runner.program else { return Ok((trial, None)) };
        let TrialRunner { script, settings, baseline, kernel_sites, scratch, .. } = &self.runner;
        let finish = Rerun::run_on_real_files(
            program,
            script,
            settings,
            baseline,
            kernel_sites,
            scratch,
            fault,
        )?;
        Ok((trial, Some(finish)))
    }

    /// Whether another order of blocks and warps gives the trial another outcome, as it may when
    /// the fault sends one thread to another's data. `None` if that can't be told: it takes a
    /// transient fault that was replayed by launches on the CPU device.
    ///
    /// It misses some races, because the other orders neither interleave warps nor reorder lanes.
    pub fn is_race(&mut self, trial: &Trial) -> Result<Option<bool>> {
        let machine = &mut self.workers[0].machine;
        // Another order also puts blocks on other SMs, which would make a lasting fault look like a
        // race.
        let can_tell =
            machine.device.info().kind == DeviceKind::Cpu && !trial.fault.duration().lasts();
        if !can_tell || trial.path != Isolation::Launch {
            return Ok(None);
        }
        let mut differs = false;
        for order in 1..=OTHER_ORDERS {
            self.runner.seek(machine, trial.fault.launch as usize)?;
            machine.device.reorder(order);
            let TrialRunner { baseline, settings, .. } = &self.runner;
            let replayed =
                launch_replay::replay(machine, baseline, &settings.tolerance, &trial.fault);
            machine.device.reorder(0);
            differs |= replayed?.0.outcome() != trial.outcome;
        }
        Ok(Some(differs))
    }
}
