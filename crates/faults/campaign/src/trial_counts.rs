//! Counts trials as they are stored or found, so that a verdict needs no pass over the results.

use std::collections::BTreeMap;
use warpguard_fault::{Outcome, Unit};
use warpguard_replay::Script;
use warpguard_results::{Counts, Isolation, Judge, Population, Row, Strata, Trial};

/// The counts of all trials so far.
pub struct TrialCounts {
    pub strata: Strata,
    /// The outcomes for each launch.
    pub outcomes: Vec<Counts>,
    /// The outcomes of the trials whose fault hit a vote.
    pub voter: Counts,
    /// The number of trials that each [`Isolation`] has settled.
    pub paths: [u64; 4],
    /// The instructions that were hit, by kernel, PTX line and source line, with the source file.
    pub places: BTreeMap<(u32, u32, u32), Option<String>>,
    /// The kernel of each launch.
    kernels: Vec<u32>,
    population: Population,
    judge: Judge,
}

/// What is counted of a trial.
struct Entry<'a> {
    launch: u64,
    voter: bool,
    outcome: Outcome,
    path: Isolation,
    /// Whether the host read wrong data in the real program, and nothing stopped it.
    read_wrong: bool,
    ptx_line: Option<u32>,
    source: Option<(&'a str, u32)>,
}

impl TrialCounts {
    pub fn new(script: &Script, population: &Population, judge: &Judge) -> TrialCounts {
        let kernels =
            script.launches.iter().map(|launch| launch.call().map_or(0, |call| call.kernel));
        TrialCounts {
            strata: population.strata.clone(),
            population: population.clone(),
            judge: judge.clone(),
            outcomes: vec![Counts::default(); script.launches.len()],
            voter: Counts::default(),
            paths: [0; 4],
            places: BTreeMap::new(),
            kernels: kernels.collect(),
        }
    }

    pub fn total(&self) -> Counts {
        let mut sum = Counts::default();
        self.outcomes.iter().for_each(|counts| sum.add(counts));
        sum
    }

    pub fn add(&mut self, Trial { fault, outcome, evidence, path, .. }: &Trial) {
        let fired = evidence.fired.as_ref();
        self.count(Entry {
            launch: warpguard_results::launch_of(fault, evidence),
            voter: matches!(fault.unit, Unit::Vote(_)),
            outcome: *outcome,
            path: *path,
            read_wrong: *path == Isolation::Process
                && !evidence.difference.is_none()
                && evidence.reason().is_none(),
            ptx_line: fired.and_then(|fired| Some(fired.instruction.as_ref()?.0)),
            source: fired
                .and_then(|fired| fired.source.as_ref())
                .map(|(file, line)| (&**file, *line)),
        });
    }

    pub fn add_row(&mut self, row: &Row) {
        self.count(Entry {
            launch: row.launch,
            voter: row.hit_voter(),
            outcome: row.outcome,
            path: row.path,
            read_wrong: row.path == Isolation::Process && row.elements > 0 && row.reason.is_none(),
            ptx_line: row.ptx_line,
            source: row.source_file.as_deref().zip(row.source_line),
        });
    }

    fn count(
        &mut self,
        Entry { launch, voter, outcome, path, read_wrong, ptx_line, source }: Entry,
    ) {
        let Some(counts) = self.outcomes.get_mut(launch as usize) else { return };
        counts[outcome] += 1;
        self.voter[outcome] += u64::from(voter);
        self.paths[path as usize] += 1;
        let stratum = &mut self.strata.0[self.population.stratum_of(launch, voter)];
        stratum.outcomes[outcome] += 1;
        if let (true, Judge::Program { check, .. }) = (read_wrong, &self.judge) {
            match outcome {
                Outcome::Sdc | Outcome::Detected => stratum.wrong_seen += 1,
                // Without a check, `Tolerable` means that the judge has seen the output change.
                Outcome::Tolerable if check.is_none() => stratum.wrong_seen += 1,
                Outcome::Masked | Outcome::Tolerable => stratum.wrong_unseen += 1,
                _ => {}
            }
        }
        if let Some(line) = ptx_line {
            let place = (self.kernels[launch as usize], line, source.map_or(0, |(_, line)| line));
            self.places.entry(place).or_insert_with(|| source.map(|(file, _)| file.to_owned()));
        }
    }
}
