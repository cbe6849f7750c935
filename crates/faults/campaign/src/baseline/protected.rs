//! The run of a protected program without a fault.

use super::replay::replay;
use super::{Baseline, LaunchBaseline, polls};
use crate::variation::Variation;
use std::sync::Arc;
use std::time::Instant;
use warpguard_error::{Error, Result};
use warpguard_fault::{Census, Group, Limits, SiteTally};
use warpguard_protect::Policy;
use warpguard_replay::{BlackBoxRole, Machine, OpenCpu, Protected};
use warpguard_results::Settings;

/// What the protected run without a fault has shown.
pub struct ProtectedBaseline {
    pub summary: warpguard_protect::Summary,
    /// For each launch, the sites of its replicas and votes; none if it runs unprotected.
    pub tallies: Vec<Vec<SiteTally>>,
    /// For the replicas of each launch.
    pub limits: Arc<[Limits]>,
}

impl Baseline {
    /// Protects the machines, and [measures](Self::protect) the first.
    pub fn add_protection(
        &mut self,
        machines: &mut [Machine],
        policy: &Policy,
        settings: &Settings,
        open_cpu: OpenCpu,
    ) -> Result<()> {
        let sites = Some(settings.selection());
        machines
            .iter_mut()
            .try_for_each(|machine| machine.add_protection(policy, open_cpu, sites))?;
        if settings.duration.lasts() {
            Census::clear(&*machines[0].device)?;
        }
        let started = Instant::now();
        // The first run checks each black box, with a vote right after it. Trials then have no checks.
        if machines[0].script.black_box_role == BlackBoxRole::Target {
            self.protect(&mut machines[0], settings)?;
            machines[0]
                .protected
                .iter_mut()
                .for_each(|protected| protected.run.protector.start_over(policy.kernels.clone()));
        }
        self.protect(&mut machines[0], settings)?;
        self.time = self.time.max(started.elapsed());
        let limits = self
            .protection
            .as_ref()
            .map(|protection| protection.limits.clone())
            .unwrap_or_default();
        for protected in machines.iter_mut().flat_map(|machine| &mut machine.protected) {
            protected.run.set_limits(limits.clone(), self.other_limits());
        }
        Ok(())
    }

    /// For each launch, the number of copies of its data that faults can hit.
    pub fn copies(&self, settings: &Settings) -> Vec<u32> {
        let copies = |launch: &LaunchBaseline| {
            if settings.group == Group::Output { launch.replicas } else { settings.stored_copies() }
        };
        self.launches.iter().map(copies).collect()
    }

    /// Replays on a machine that is now protected, and takes the digests and sites from that run.
    /// Fails if protection finds an error or changes the results.
    fn protect(&mut self, machine: &mut Machine, settings: &Settings) -> Result<()> {
        let (script, mut variation) = (machine.script, Variation::default());
        let measured =
            replay(machine, Limits::fault_free(settings.max_steps), false, |machine, index, _| {
                let found = self.reference.compare_device(
                    &*machine.device,
                    &self.reads[index],
                    &settings.tolerance,
                )?;
                variation.add(index, &found);
                Ok(())
            })?;
        let detected = machine.detected().cloned();
        let Some(Protected { run, .. }) = &mut machine.protected else { return Ok(()) };
        let summary = run.protector.summary().clone();
        let problem = match detected {
            Some(message) => Some(message),
            None if let Some(row) = summary.kernels.iter().find(|row| row.clamped > 0) => {
                Some(format!(
                    "`{}` has a sum of its own that is above the bound or not finite, and --clamp changes it; raise the bound, or leave out --clamp",
                    row.name
                ))
            }
            None if summary.detected > 0 => Some(
                "its replicas differ; a kernel has a race, or reads uninitialised memory".into(),
            ),
            None if variation.total.intolerable > 0 && !self.unsteady => Some(format!(
                "its results are not those of the unprotected one: {}",
                variation.describe(script)
            )),
            None => None,
        };
        if let Some(problem) = problem {
            return Err(Error::Target(format!(
                "the protected program fails without any fault: {problem}"
            )));
        }
        for (kept, new) in self.launches.iter_mut().zip(measured) {
            *kept =
                LaunchBaseline { fuel: kept.fuel, printed: kept.printed.and(new.printed), ..new };
        }
        let mut tallies = vec![Vec::new(); self.launches.len()];
        for tally in run.take_tallies() {
            self.launches[tally.launch as usize].sites += tally.sites;
            tallies[tally.launch as usize].push(tally);
        }
        let fuel = |launch: usize| tallies[launch].first().map_or(0, |replicas| replicas.fuel);
        let limits = (0..tallies.len()).map(|launch| {
            self.limits(script, launch).max(Limits::after(fuel(launch), polls(script, launch)))
        });
        self.protection = Some(ProtectedBaseline { summary, limits: limits.collect(), tallies });
        machine.rewind()
    }

    /// The limits of a launch that the run without a fault didn't make.
    pub fn other_limits(&self) -> Limits {
        let most = self.launches.iter().map(|measured| measured.fuel).max().unwrap_or(0);
        let of_replicas =
            self.protection.iter().flat_map(|protection| protection.limits.iter().copied());
        of_replicas.fold(Limits::after(most, true), Limits::max)
    }
}
