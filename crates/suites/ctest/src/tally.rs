//! Judges outcomes as they come, counts them, and writes them down.

use crate::config::Interface;
use crate::cross_check::Sample;
use crate::engine::BatchOutcomes;
use crate::expected::ExpectedWriter;
use crate::files::{Output, ResultLine};
use crate::junit::Junit;
use crate::verdict::{Status, Verdict};
use crate::{Failure, Result, Suite, Summary};
use std::collections::BTreeSet;
use std::path::Path;

const SHOWN: usize = 10;

/// Collects the outcomes into the summary and the output files.
pub(crate) struct Tally<'a> {
    suite: &'a Suite,
    interface: Option<&'a Interface>,
    results: Option<Output>,
    junit: Option<Junit>,
    expected_writer: Option<ExpectedWriter>,
    pub sample: Option<Sample>,
    pub summary: Summary,
    /// The cases that name no exit code, and were saved with one other than 0.
    saved_codes: u64,
    /// The names of the first few labels.
    labels: BTreeSet<String>,
}

impl<'a> Tally<'a> {
    pub fn new(suite: &'a Suite, interface: Option<&'a Interface>, folder: &Path) -> Result<Self> {
        let results = suite.results.as_deref().filter(|path| *path != Path::new("/dev/null"));
        Ok(Tally {
            suite,
            interface,
            results: results.map(Output::create).transpose()?,
            junit: suite
                .junit
                .as_deref()
                .map(|path| Junit::create(path, &suite.name(), folder))
                .transpose()?,
            expected_writer: suite
                .bless
                .then(|| ExpectedWriter::create(&suite.expected_path()))
                .transpose()?,
            sample: suite.cross_check.map(|size| Sample::new(size, suite.seed)),
            summary: Summary::default(),
            saved_codes: 0,
            labels: BTreeSet::new(),
        })
    }

    /// The temporary paths of the files that are being written.
    pub fn drafts(&self) -> impl Iterator<Item = &Path> {
        let others = self
            .junit
            .iter()
            .map(|junit| &junit.output)
            .chain(self.expected_writer.iter().map(|expected_writer| &expected_writer.0));
        self.results.iter().chain(others).filter_map(Output::draft)
    }

    pub fn add(&mut self, BatchOutcomes { batch, first, outcomes }: &BatchOutcomes) -> Result<()> {
        // With `--bless`, the user says that this run's exit codes are right.
        let usual_exit = (!self.suite.bless).then_some(0);
        for (index, outcome) in (*first..).zip(outcomes) {
            let (case, summary) = (&batch.cases[index], &mut self.summary);
            let (expected, results) = (
                case.expected.as_deref(),
                self.interface.map(|interface| interface.decode(&outcome.results)),
            );
            let verdict = Verdict::of(outcome, results, expected, usual_exit);
            summary.cases += 1;
            for (name, _) in &case.labels {
                if self.labels.len() < SHOWN && !self.labels.contains(name) {
                    self.labels.insert(name.clone());
                }
            }
            *[
                &mut summary.passed,
                &mut summary.failed,
                &mut summary.crashed,
                &mut summary.timeout,
            ][verdict.status as usize] += 1;
            if verdict.status == Status::Passed {
                summary.unchecked += u64::from(expected.is_none());
                self.saved_codes += u64::from(
                    verdict.exit() != Some(0)
                        && expected.is_none_or(|expected| expected.exit.is_none()),
                );
            }
            let is_wanted = self.junit.is_some() || summary.failures.len() < SHOWN;
            let failure = verdict.reason.as_ref().filter(|_| is_wanted).map(|reason| Failure {
                id: case.id.clone(),
                line: case.line,
                status: verdict.status,
                reason: reason.clone(),
                details: verdict.details(),
                rerun: self.suite.rerun(&case.id),
            });
            if let Some(junit) = &mut self.junit {
                junit.add(case, outcome, failure.as_ref())?;
            }
            summary.failures.extend(failure.filter(|_| summary.failures.len() < SHOWN));
            if let Some(results) = &mut self.results {
                results.json(&ResultLine::of(case, &verdict))?;
            }
            if let Some(expected_writer) = &mut self.expected_writer {
                expected_writer.add(&case.id, case.fingerprint, &verdict)?;
            }
            if let Some(sample) = &mut self.sample {
                sample.offer(summary.cases, batch, index, outcome);
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Summary> {
        let Tally {
            suite, results, junit, expected_writer, mut summary, saved_codes, labels, ..
        } = self;
        results.map(Output::finish).transpose()?;
        junit.map(|junit| junit.finish(&summary)).transpose()?;
        let cases = summary.cases;
        let share = |count| format!("{count} of {cases} cases");
        if !labels.is_empty() {
            let names = Vec::from_iter(labels.iter().map(|name| format!("`{name:.80}`")));
            summary.notes.push(format!("taken as labels, and not checked: {}", names.join(", ")));
        }
        if let Some(expected_writer) = expected_writer {
            expected_writer.0.finish()?;
            let saved = share(summary.passed + summary.failed);
            summary.notes.push(format!(
                "saved the results of {saved} in {}",
                suite.expected_path().display()
            ));
            if saved_codes > 0 {
                summary.notes.push(format!(
                    "{} exited with another code than 0, which later runs will expect of them",
                    share(saved_codes)
                ));
            }
        } else if summary.unchecked > 0 {
            summary.notes.push(format!(
                "{} had only to exit with 0; --bless saves this run's output for later ones",
                share(summary.unchecked)
            ));
        }
        Ok(summary)
    }
}
