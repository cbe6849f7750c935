//! Runs one launch until its result can be trusted.

use super::SAVED;
use super::check::Checker;
use super::product::Matrix;
use crate::context::Context;
use crate::method::Request;
use crate::{Batch, BatchRole, Build, Error, Result};
use std::ops::Range;
use warpguard_device::layout::STORE_BOUNDS;
use warpguard_device::pages;
use warpguard_passes::StoreBounds;

/// How the runs of a confined launch have ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    /// Two runs have failed the check with the same result, which is therefore right.
    Confirmed,
    /// Two runs have tried to store outside the result. Memory is as it was before them.
    Strays,
}

pub struct Attempts<'a, 'c> {
    context: &'a mut Context<'c>,
    request: &'a Request<'a>,
    runs: u32,
}

impl<'a, 'c> Attempts<'a, 'c> {
    pub fn new(context: &'a mut Context<'c>, request: &'a Request<'a>) -> Self {
        Attempts { context, request, runs: 0 }
    }

    pub fn has_repeated(&self) -> bool {
        self.runs > 1
    }

    fn run(&mut self, build: &Build) -> Result<()> {
        let (context, Request { launch, number, .. }) = (&mut *self.context, self.request);
        let (launches, is_retry) = ([(launch.shape, launch.params.to_vec())], self.runs > 0);
        self.runs += 1;
        let batch =
            context.batch(build, BatchRole::Replicas { launch: *number, is_retry }, &launches);
        Ok(context.launcher.run(context.device, &Batch { mirrors: 1, ..batch })?)
    }

    fn hash(&mut self, ranges: &[Range<u64>]) -> Result<u64> {
        let mut hashes = Vec::new();
        for range in ranges {
            self.context.launcher.before_report_read(range);
            hashes.extend(self.context.device.hash_pages(range.start, range.end - range.start)?);
        }
        Ok(pages::combine(&hashes))
    }

    /// Prepares the run that follows so many with different results, unless those are too many.
    fn start_over(&mut self, ranges: &[Range<u64>], different: usize) -> Result<()> {
        if different > 1 + self.context.policy.retries as usize {
            self.context.report.summary.detected += 1;
            return Err(Error::Detected(format!(
                "a fault could not be corrected: launch {} of `{}` gave another result in each of {different} runs",
                self.request.number, self.request.kernel.name
            )));
        }
        Ok(self.context.copy_mirror(ranges, SAVED, [0])?)
    }

    fn count_correction(&mut self, is_corrected: bool) {
        let summary = &mut self.context.report.summary;
        summary.detected += u64::from(is_corrected);
        summary.corrected += u64::from(is_corrected);
    }

    /// Runs a build that can store only to the product's result, until it passes the check or two runs agree.
    pub fn run_confined(
        &mut self,
        build: &Build,
        checker: &mut Checker,
        matrices: &[Matrix; 3],
    ) -> Result<Verdict> {
        let (result, mut earlier) = ([matrices[2].range()], Vec::new());
        let bounds =
            StoreBounds { start: result[0].start, end: result[0].end, strayed: 0 }.to_bytes();
        self.context.save_in_mirror(&result, SAVED)?;
        loop {
            self.context.write(STORE_BOUNDS, &bounds)?;
            self.run(build)?;
            let passes = checker.passes(self.context, matrices)?;
            self.context
                .launcher
                .before_report_read(&(STORE_BOUNDS..STORE_BOUNDS + bounds.len() as u64));
            let mut found = [0; StoreBounds::SIZE];
            self.context.device.read(STORE_BOUNDS, &mut found)?;
            let has_strayed = found[..] != bounds[..];
            if passes && !has_strayed {
                self.count_correction(!earlier.is_empty());
                return Ok(Verdict::Passed);
            }
            // A run that has strayed is incomplete, so its result says nothing.
            let outcome = if has_strayed { None } else { Some(self.hash(&result)?) };
            if earlier.contains(&outcome) {
                self.count_correction(earlier.len() > 1);
                self.context.copy_mirror(if has_strayed { &result } else { &[] }, SAVED, [0])?;
                return Ok(if has_strayed { Verdict::Strays } else { Verdict::Confirmed });
            }
            earlier.push(outcome);
            self.start_over(&result, earlier.len())?;
        }
    }

    /// Runs the kernel as it is, until two runs leave all memory the same.
    pub fn run_until_equal(&mut self, build: &Build) -> Result<()> {
        let (all, mut earlier) = (self.context.program.memory.all(), Vec::new());
        self.context.save_in_mirror(&all, SAVED)?;
        loop {
            self.run(build)?;
            let hash = self.hash(&all)?;
            if earlier.contains(&hash) {
                self.count_correction(earlier.len() > 1);
                return Ok(());
            }
            earlier.push(hash);
            self.start_over(&all, earlier.len())?;
        }
    }
}
