//! Turns a finished campaign's counts into its summary.

use super::{Campaign, Progress};
use crate::runner::TrialRunner;
use crate::targets::targets;
use crate::trial_counts::TrialCounts;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use warpguard_device::DeviceKind;
use warpguard_error::Result;
use warpguard_fault::Outcome;
use warpguard_ptx::{demangle, plain_name};
use warpguard_replay::Uncovered;
use warpguard_results::{Counts, KernelSummary, LaunchScope, Rate, Store, Summary, TAIL, Voter};

impl Campaign<'_> {
    /// The summary without its rates, which are left to [`Summary::conclude`].
    pub(super) fn summarise(
        &self,
        store: &Store,
        counts: &TrialCounts,
        state: Progress,
    ) -> Result<Summary> {
        let TrialRunner { script, settings, baseline, .. } = &self.runner;
        let (outcomes, voter) = (counts.total(), counts.voter);
        let seconds: f64 = store.get("seconds")?.unwrap_or(0.0);
        let mut notes = baseline.notes.clone();
        notes.extend(counts.strata.exposure_note());
        match self.runner.rerun.get() {
            Some(Ok(rerun)) => notes.extend(rerun.note()),
            Some(Err(error)) => notes.push(format!("some trials are unresolved, since they could not be finished in the program: {error}")),
            None => {}
        }
        if self.runner.device == DeviceKind::Cuda
            && self.runner.answered.get().is_some_and(Option::is_none)
        {
            notes.push("each trial in the real program has made a CUDA context, which is slow; most need none if the program is linked with -cudart shared".into());
        }
        if let Some(Err(error)) = self.runner.follower.get() {
            notes.push(format!(
                "some trials are unresolved, since the black boxes can't be run again: {error}"
            ));
        } else if self.runner.follower.get().is_some()
            && outcomes[Outcome::Unresolved] > 0
            && !settings.unguarded
        {
            notes.push("only floating-point data is followed through black boxes; for its type to be known, name its buffer or give --dtype. Nor is a trial followed through them once the host has read a tolerable error. --unguarded follows all".into());
        }
        let [block_trials, parallel_trials, launch_trials, process_trials] = counts.paths;
        let chosen = targets(script, settings)?;
        let launches = script.launches.iter().zip(&chosen).skip(script.labels.start);
        let left_out = launches.filter(|(launch, chosen)| script.is_covered(launch) && !**chosen);
        let info = self.workers[0].machine.device.info();
        Ok(Summary {
            device: info.kind,
            device_name: info.name.clone(),
            seed: settings.seed,
            group: settings.group,
            model: settings.model,
            duration: settings.duration,
            shape: settings.shape,
            buffer: settings.buffer.clone(),
            faults_per_trial: settings.faults,
            bit_error_rates: settings.bit_error_rates.clone(),
            samples: self.runner.samples,
            trials: outcomes.total(),
            trials_per_second: if seconds > 0.0 { store.len()? as f64 / seconds } else { 0.0 },
            resumed_trials: state.resumed,
            block_trials,
            parallel_trials,
            launch_trials,
            process_trials,
            answered_trials: self.runner.answered_trials.load(Relaxed),
            blocks_in_views: self.runner.blocks_in_views.load(Relaxed),
            sites: counts.strata.0.iter().fold(0, |sum, stratum| stratum.sites.saturating_add(sum)),
            outcomes,
            voter: Voter { trials: voter.total(), outcomes: voter },
            covered: script.covered(),
            launches_left_out: left_out.count() as u64,
            unread_launches: self.unread_launches(),
            exposure: Some(counts.strata.exposure(LaunchScope::All)),
            sdc_rate: Rate::UNKNOWN,
            sdc_rate_per_run: None,
            sdc_rate_read: None,
            tail: TAIL,
            confidence: warpguard_results::CONFIDENCE,
            aim: settings.aim.clone(),
            gate: None,
            invalid: Vec::new(),
            setup: None,
            strata: counts.strata.clone(),
            kernels: self.kernel_summaries(counts, &chosen),
            layers: Vec::new(),
            uncovered: [
                script.uncovered(),
                self.protection().map(Uncovered::by_protection).unwrap_or_default(),
            ]
            .concat(),
            protection: self
                .protection()
                .map(|summary| summary.kernels.clone())
                .unwrap_or_default(),
            notes,
            shard: None,
            missing_shards: Vec::new(),
        })
    }

    /// The kernels that faults were aimed at, in the order of their first launch.
    fn kernel_summaries(&self, counts: &TrialCounts, chosen: &[bool]) -> Vec<KernelSummary> {
        let TrialRunner { script, settings, baseline, .. } = &self.runner;
        let names =
            (0..chosen.len()).filter(|&launch| chosen[launch] && !settings.has_several_faults());
        let names: HashSet<&str> = names.map(|launch| script.kernel_name(launch)).collect();
        let mut rows: Vec<KernelSummary> = Vec::new();
        for (index, launch) in script.launches.iter().enumerate().skip(script.labels.start) {
            let mangled = script.kernel_name(index);
            if !script.is_covered(launch) || !names.contains(mangled) {
                continue;
            }
            let at = rows.iter().position(|row| row.mangled == mangled).unwrap_or_else(|| {
                rows.push(KernelSummary {
                    name: plain_name(mangled),
                    mangled: mangled.into(),
                    launches: 0,
                    sites: 0,
                    trials: 0,
                    outcomes: Counts::default(),
                    sdc_rate: Rate::UNKNOWN,
                    depends_on_scheduling: launch
                        .kernel()
                        .and_then(|kernel| baseline.scheduling[kernel])
                        .map(str::to_owned),
                });
                rows.len() - 1
            });
            rows[at].launches += 1;
            if self.census.is_none() {
                rows[at].sites = rows[at].sites.saturating_add(self.population.sites_of(index));
            }
            rows[at].outcomes.add(&counts.outcomes[index]);
        }
        let names: Vec<String> = rows.iter().map(|row| row.name.clone()).collect();
        for row in &mut rows {
            if names.iter().filter(|name| **name == row.name).count() > 1 {
                row.name = demangle(&row.mangled);
            }
        }
        rows
    }
}
