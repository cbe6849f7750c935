//! A campaign from its baseline to its verdict.

mod run;
mod sites;
mod verdict;

pub use run::{Asked, Progress};

use crate::baseline::{self, Baseline};
use crate::process::{Finish, Program, Rerun};
use crate::trial;
use crate::trials::Trials;
use crate::workers::Worker;
use std::path::Path;
use std::sync::OnceLock;
use warpguard_device::{Device, DeviceKind};
use warpguard_error::Result;
use warpguard_fault::{Census, Fault, Limits, Place};
use warpguard_replay::Machine;
use warpguard_replay::OpenCpu;
use warpguard_replay::Script;
use warpguard_results::{Invalid, Isolation, Over, Population, Settings, Strata, Trial};

/// The orders in which a fault is tried again, to see whether it makes a race.
const OTHER_ORDERS: u64 = 8;

/// The devices that trials run on side by side; at least one, and all of one kind.
pub type Devices = Vec<Box<dyn Device>>;

/// What one replay without a fault has shown.
pub struct Replayed {
    /// If the results are not the recorded ones.
    pub note: Option<String>,
    pub protection: Option<warpguard_protect::Summary>,
    /// Why protection stopped it, if it did.
    pub detected: Option<String>,
}

pub struct Campaign<'s> {
    trials: Trials<'s>,
    workers: Vec<Worker<'s>>,
    /// The fault sites of each launch in the unprotected program.
    plain_sites: Vec<u64>,
    population: Population,
    /// The places of faults that last.
    census: Option<Census>,
    /// [`run`](Self::run) has been called.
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
        if script.has_confined() && settings.needs_program() {
            return Err(warpguard_error::Error::Input(
                "faults in wgmma's accumulators run only in replays; leave out --isolate process, --judge program and --unguarded".into(),
            ));
        }
        if script.has_confined() && settings.duration.lasts() {
            return Err(warpguard_error::Error::Input(
                "faults in wgmma's accumulators are transient; leave out --duration".into(),
            ));
        }
        let targets = crate::targets::targets(&script, &settings)?;
        let mut kernel_sites = vec![None; script.kernels.len()];
        for call in script
            .launches
            .iter()
            .zip(&targets)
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
            machines.iter_mut().try_for_each(|own| own.add_protection(policy, open_cpu, sites))?;
            if settings.duration.lasts() {
                Census::clear(&*machines[0].device)?;
            }
            baseline.protect(&mut machines[0], &settings)?;
            census = take_census(&machines[0])?;
            let limits =
                baseline.protection.as_ref().map(|own| own.limits.clone()).unwrap_or_default();
            for protected in machines.iter_mut().flat_map(|machine| &mut machine.protected) {
                protected.run.set_limits(limits.clone(), baseline.other_limits());
            }
        }
        let lanes = sites::lanes(&settings, census.as_ref());
        let trials = Trials {
            script,
            settings,
            device: machines[0].device.info().kind,
            baseline,
            kernel_sites,
            lanes,
            program: program.filter(|_| !script.has_confined()),
            scratch: scratch.to_owned(),
            rerun: OnceLock::new(),
        };
        let population = sites::population(&trials, &plain_sites, None)?;
        if trials.settings.needs_program() {
            trials.rerun()?;
        }
        let workers = machines.into_iter().map(|own| trials.hire(own)).collect::<Result<_>>()?;
        Ok(Campaign { trials, workers, plain_sites, population, census, has_run: false })
    }

    /// Replays a script once, guarded and in silence. If that succeeds, it needs no guard.
    pub fn vet(script: &'s Script<'s>, device: Box<dyn Device>, max_steps: u64) -> Result<()> {
        let mut machine = Machine::new(device, script, vec![None; script.kernels.len()], false)?;
        baseline::replay_and_compare(
            &mut machine,
            Limits::fault_free(max_steps),
            &mut |_, _| Ok(()),
        )
        .map(drop)
    }

    /// Replays a script once, guarded and without a fault, and lets its kernels print. `keep` gets
    /// each read's name and bytes.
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
        self.trials.baseline.protection.as_ref().map(|protection| &protection.summary)
    }

    /// The places from which faults are drawn.
    pub fn strata(&self) -> &Strata {
        &self.population.strata
    }

    /// The share of the launches whose results nothing reads.
    pub fn unread_launches(&self) -> f64 {
        let unread = &self.trials.baseline.unread;
        unread.iter().filter(|unread| **unread).count() as f64 / unread.len() as f64
    }

    /// What makes the experiment invalid, of what the runs without a fault have shown.
    pub fn invalid(&self) -> Vec<Invalid> {
        let is_blind = self.strata().sites(Over::Read) == 0.0 || self.unread_launches() == 1.0;
        let nan = Invalid::of_reference(&self.trials.baseline.contents);
        let causes =
            [self.trials.baseline.differs.clone(), nan, is_blind.then(Invalid::nothing_is_read)];
        causes.into_iter().flatten().collect()
    }

    /// What the runs without a fault showed that the user should know.
    pub fn notes(&self) -> &[String] {
        &self.trials.baseline.notes
    }

    /// Runs one fault as a campaign would. If there is a program, it then also runs with that fault,
    /// on the caller's own terminal and files, and its end is given too.
    pub fn reproduce(&mut self, fault: &Fault) -> Result<(Trial, Option<Finish>)> {
        let sms = self.workers[0].machine.device.info().sm_count;
        if matches!(fault.place, Place::Lane { sm, .. } if sm >= sms) {
            return Err(warpguard_error::Error::Input(format!(
                "{fault} names an SM that this device lacks: it has 0 to {}; use the campaign's device",
                sms - 1
            )));
        }
        let trial = self.trials.run(&mut self.workers[0].machine, fault)?;
        let Some(program) = self.trials.program else { return Ok((trial, None)) };
        let Trials { script, settings, baseline, kernel_sites, scratch, .. } = &self.trials;
        let finish =
            Rerun::in_the_open(program, script, settings, baseline, kernel_sites, scratch, fault)?;
        Ok((trial, Some(finish)))
    }

    /// Whether another order of blocks and warps gives the trial another outcome, as it may when the
    /// fault sends one thread to another's data. Only the CPU device can tell.
    pub fn is_race(&mut self, trial: &Trial) -> Result<Option<bool>> {
        let machine = &mut self.workers[0].machine;
        // Another order also puts blocks on other SMs, which a fault that lasts would show as a race.
        let tells =
            machine.device.info().kind == DeviceKind::Cpu && !trial.fault.duration().lasts();
        if !tells || trial.path != Isolation::Launch {
            return Ok(None);
        }
        let mut differs = false;
        for order in 1..=OTHER_ORDERS {
            self.trials.seek(machine, trial.fault.launch as usize)?;
            machine.device.reorder(order);
            let Trials { baseline, settings, .. } = &self.trials;
            let replayed = trial::replay(machine, baseline, &settings.tolerance, &trial.fault);
            machine.device.reorder(0);
            differs |= replayed?.0.outcome() != trial.outcome;
        }
        Ok(Some(differs))
    }
}
