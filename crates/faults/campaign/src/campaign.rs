//! A campaign from its baseline to its verdict.

mod run;
mod sites;
mod verdict;

pub use run::{Progress, RunRequest};

use crate::baseline::{self, Baseline};
use crate::data::survey;
use crate::metric::Metric;
use crate::process::{Program, ProgramExit, Rerun};
use crate::runner::TrialRunner;
use crate::targets::{id_hash, kernel_sites};
use crate::validity::without_faults;
use crate::workers::Worker;
use crate::{follower, launch_replay};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;
use warpguard_device::{Device, DeviceKind};
use warpguard_error::Result;
use warpguard_fault::{Census, Fault, Group, Limits, Place};
use warpguard_protect::{Kernels, Policy};
use warpguard_replay::{BlackBoxRole, Machine, OpenCpu, Script};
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
    /// was. `scratch` is an empty folder that outlives the campaign. Trials may use `threads` cores.
    pub fn new(
        script: &'s Script<'s>,
        settings: Settings,
        program: Option<&'s Program>,
        (devices, threads): (Devices, usize),
        open_cpu: OpenCpu,
        scratch: &Path,
    ) -> Result<Self> {
        script.require_covered_launch()?;
        if script.has_wgmma_kernel() && settings.needs_program() {
            return Err(warpguard_error::Error::Input(
                "faults in wgmma's accumulators run only in replays; leave out --isolate process and --judge program".into(),
            ));
        }
        if script.has_wgmma_kernel() && settings.duration.lasts() {
            return Err(warpguard_error::Error::Input(
                "faults in wgmma's accumulators are transient; leave out --duration".into(),
            ));
        }
        let kernel_sites = kernel_sites(script, &settings)?;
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
        let is_aimed = warpguard_results::name_filter("--opcode", &settings.aim.opcode)?;
        let take_census = |Machine { injector, device, .. }: &Machine| {
            settings.duration.lasts().then(|| injector.census(&**device, &is_aimed)).transpose()
        };
        let mut census = take_census(&machines[0])?;
        let plain_sites = sites::plain(script, &settings, &baseline, census.as_ref());
        let needs_follower = script.black_box_role == BlackBoxRole::Target;
        let surveys = settings.hits_elements() && !needs_follower;
        let mut regions = surveys
            .then(|| survey(&mut machines[0], &baseline, &settings))
            .transpose()?
            .map(|found| found.regions);
        let is_partial =
            |policy: &Policy| !matches!(policy.kernels, Kernels::Matching { pattern: None, .. });
        if needs_follower && settings.protection.is_some() && settings.needs_program() {
            return Err(warpguard_error::Error::Input(
                "faults in protected black boxes run only in replays; leave out --isolate process and --judge program".into(),
            ));
        } else if needs_follower
            && settings.group == Group::Memory
            && settings.protection.as_ref().is_some_and(is_partial)
        {
            return Err(warpguard_error::Error::Input(
                "faults in the buffers of black boxes are tested only with all launches protected; leave out --plan and --kernel, or use --group output".into(),
            ));
        } else if let Some(policy) = settings.protection.as_ref().filter(|_| !needs_follower) {
            baseline.add_protection(&mut machines, policy, &settings, open_cpu)?;
            census = take_census(&machines[0])?;
            regions.iter_mut().for_each(|regions| regions.copies = baseline.copies(&settings));
        }
        let (device, metric) =
            (machines[0].device.info().kind, settings.metric.as_ref().filter(|_| !needs_follower));
        let mut runner = TrialRunner {
            script,
            id_hash: id_hash(script, &settings),
            device,
            kernel_sites,
            lanes: sites::lanes(&settings, census.as_ref()),
            program: program.filter(|_| {
                !(script.has_wgmma_kernel() || needs_follower && settings.protection.is_some())
            }),
            scratch: scratch.to_owned(),
            rerun: OnceLock::new(),
            answered: OnceLock::new(),
            gpu: Default::default(),
            threads,
            answered_trials: Default::default(),
            blocks_in_views: Default::default(),
            regions,
            samples: baseline.samples(script, &settings.tolerance)?,
            metric: metric.map(|command| Metric::start(command, script, &baseline)).transpose()?,
            follower_setup: follower::Setup {
                recording: script.recording.path().to_owned(),
                settings: settings.clone(),
                typed_redux: settings.typed_redux,
                device,
                threads,
                scratch: scratch.to_owned(),
            },
            follower: OnceLock::new(),
            settings,
            baseline,
        };
        if needs_follower {
            let ready = runner.follower()?.1.clone();
            ready.regions.unread.iter().for_each(|&launch| runner.baseline.unread[launch] = true);
            runner.baseline.notes.extend(ready.notes);
            runner.regions = Some(ready.regions);
        }
        if runner.lanes.is_empty() && !runner.settings.aim.is_anywhere() {
            return Err(warpguard_error::Error::Input(format!(
                "without a fault, nothing of the group {} ran{}; choose another --sm, --lane or --opcode",
                runner.settings.group,
                runner.settings.aim.describe().replace(',', "")
            )));
        }
        let population = sites::population(&runner, &plain_sites, None)?;
        if runner.settings.needs_program() {
            runner.rerun()?;
        }
        let count = machines.len();
        let workers = machines
            .into_iter()
            .map(|machine| Worker::new(&runner, machine, count))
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
        let follower = self.runner.follower.get().filter(|_| self.runner.needs_follower());
        let of_follower = follower.and_then(|started| started.as_ref().ok()?.1.protection.as_ref());
        of_follower.or(self
            .runner
            .baseline
            .protection
            .as_ref()
            .map(|protection| &protection.summary))
    }

    /// The places from which faults are drawn.
    pub fn strata(&self) -> &Strata {
        &self.population.strata
    }

    /// The share of the launches whose results nothing reads.
    pub fn unread_launches(&self) -> f64 {
        let unread = &self.runner.baseline.unread[self.runner.script.labels.start..];
        unread.iter().filter(|unread| **unread).count() as f64 / unread.len() as f64
    }

    /// The causes that make the experiment invalid, as far as the runs without a fault show them. Kernels
    /// whose mangled name is `allowed` need take no faults.
    pub fn invalid(&self, allowed: &dyn Fn(&str) -> bool) -> Vec<Invalid> {
        let mut left_out = BTreeMap::new();
        for launch in self.runner.regions.iter().flat_map(|regions| &regions.left_out) {
            *left_out.entry(self.runner.script.kernel_name(*launch)).or_default() += 1;
        }
        let left_out = without_faults(
            left_out,
            allowed,
            "or some of what they write, which --buffer leaves out",
        );
        let is_blind =
            self.strata().sites(LaunchScope::Read) == 0.0 || self.unread_launches() == 1.0;
        let nan = Invalid::of_reference(&self.runner.baseline.contents);
        let causes = [
            left_out,
            self.runner.baseline.differs.clone(),
            nan,
            is_blind.then(Invalid::nothing_is_read),
        ];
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
        let replay = self.runner.replay(&mut self.workers[0].machine, fault)?;
        let in_program =
            &self.runner.trial_fault(fault, self.runner.may_reach_black_boxes(&replay))?;
        let trial = self.runner.finish(self.runner.after_replay(fault, Some(replay))?)?;
        let Some(program) = self.runner.program else { return Ok((trial, None)) };
        let TrialRunner { script, settings, baseline, kernel_sites, scratch, .. } = &self.runner;
        let finish = Rerun::run_on_real_files(
            program,
            script,
            settings,
            baseline,
            kernel_sites,
            scratch,
            in_program,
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
        let has_black_boxes = self.runner.script.black_box_role != BlackBoxRole::Skipped;
        if !can_tell || has_black_boxes || trial.path != Isolation::Launch {
            return Ok(None);
        }
        let mut differs = false;
        for order in 1..=OTHER_ORDERS {
            self.runner.seek(machine, trial.fault.launch as usize)?;
            machine.device.reorder(order);
            let damage = self.runner.trial_fault(&trial.fault, false)?.damage;
            let fault = (&trial.fault, damage.as_ref());
            let replayed =
                launch_replay::replay(machine, self.runner.rules(), fault, &mut |_| Ok(()));
            machine.device.reorder(0);
            differs |= replayed?.0.outcome() != trial.outcome;
        }
        Ok(Some(differs))
    }
}
