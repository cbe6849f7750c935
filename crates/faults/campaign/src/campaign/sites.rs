//! The fault sites of each launch, from the runs without a fault.

use crate::baseline::Baseline;
use crate::data::Regions;
use crate::runner::TrialRunner;
use crate::sample;
use crate::targets::targets;
use std::ops::Range;
use warpguard_error::Result;
use warpguard_fault::{Census, Group, Place};
use warpguard_replay::{Script, Step};
use warpguard_results::{LaneAim, LaunchSites, Population, Settings};

/// Every place that a lasting fault can have; none if faults are transient.
pub fn lanes(settings: &Settings, census: Option<&Census>) -> Vec<Place> {
    let LaneAim { sm: wanted_sm, lane: wanted_lane, .. } = settings.aim;
    let is_aimed = |place: &Place| matches!(*place, Place::Lane { sm, lane, .. } if wanted_sm.unwrap_or(sm) == sm && wanted_lane.unwrap_or(lane) == lane);
    census
        .iter()
        .flat_map(|census| census.places(settings.group, settings.duration))
        .filter(is_aimed)
        .collect()
}

/// The sites of each launch. `lanes` is the number of places that a lasting fault can have. They all
/// count for the first launch, where such a fault begins.
fn by_launch(script: &Script, settings: &Settings, baseline: &Baseline, lanes: usize) -> Vec<u64> {
    if settings.duration.lasts() {
        let mut sites = vec![0; script.launches.len()];
        script.first_covered().inspect(|&first| sites[first] = lanes as u64);
        sites
    } else if settings.group == Group::Memory {
        sample::memory_sites(script, settings)
    } else {
        baseline.launches.iter().map(|measured| measured.sites).collect()
    }
}

/// The sites of each launch in the unprotected program, from its baseline and census.
pub fn plain(
    script: &Script,
    settings: &Settings,
    baseline: &Baseline,
    census: Option<&Census>,
) -> Vec<u64> {
    let unprotected = Settings { protection: None, ..settings.clone() };
    by_launch(script, &unprotected, baseline, lanes(settings, census).len())
}

/// Divides the sites of the chosen launches into strata. `plain` has those of the unprotected
/// program, and `stored` has the sites of each launch as an earlier command counted them.
pub fn population(
    runner: &TrialRunner,
    plain: &[u64],
    stored: Option<Vec<u64>>,
) -> Result<Population> {
    let TrialRunner { script, settings, baseline, lanes, .. } = runner;
    if let Some(regions) = &runner.regions {
        return Population::new(&in_data(runner, regions), settings);
    }
    // A fault in memory, or one that lasts, is there for later launches too.
    let in_one_launch = settings.duration.is_transient() && settings.group != Group::Memory;
    let sites = stored
        .filter(|stored| stored.len() == plain.len())
        .unwrap_or_else(|| by_launch(script, settings, baseline, lanes.len()));
    let describe = |(index, chosen): (usize, bool)| {
        let launch = &script.launches[index];
        let Some(call) = launch.call().filter(|_| chosen) else { return LaunchSites::default() };
        let tallies = baseline
            .protection
            .iter()
            .filter(|_| in_one_launch)
            .flat_map(|protection| &protection.tallies[index]);
        let voter = tallies
            .filter(|tally| tally.vote.is_some())
            .map(|tally| tally.sites)
            .sum::<u64>()
            .min(sites[index]);
        let unread = in_one_launch && baseline.unread[index];
        // The vote before a read of the host also covers the results of earlier launches.
        let mut later = script.steps[launch.step + 1..].iter();
        let host_reads = later.find(|step| !matches!(step, Step::Change(_)));
        LaunchSites {
            kernel: if settings.duration.lasts() {
                ""
            } else {
                &script.kernels[call.kernel as usize].name
            },
            layer: runner.layer(index),
            sites: [sites[index] - voter, voter],
            unread: [unread, unread && !matches!(host_reads, Some(Step::Read(_)))],
            plain_sites: plain[index],
        }
    };
    let launches: Vec<_> =
        targets(script, settings)?.into_iter().enumerate().map(describe).collect();
    Population::new(&launches, settings)
}

/// The sites of each launch for faults in data. Trials with several faults all count for the first.
fn in_data<'a>(runner: &'a TrialRunner, regions: &Regions) -> Vec<LaunchSites<'a>> {
    let TrialRunner { script, settings, baseline, .. } = runner;
    let describe = |launch: usize| {
        if settings.has_several_faults() {
            let sites = if regions.first_launch() == Some(launch) { regions.total() } else { 0 };
            return LaunchSites { sites: [sites, 0], plain_sites: sites, ..LaunchSites::default() };
        }
        let Range { start, end } = regions.of_launch(launch);
        LaunchSites {
            kernel: script.kernel_name(launch),
            layer: runner.layer(launch),
            sites: [(end - start) * u64::from(regions.copies(launch)), 0],
            unread: [settings.group == Group::Output && baseline.unread[launch], false],
            plain_sites: end - start,
        }
    };
    (0..script.launches.len()).map(describe).collect()
}
