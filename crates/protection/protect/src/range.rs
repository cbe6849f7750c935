//! The kind of protection `range`: a launch runs once, and checks the sums that its tensor cores
//! make.
//!
//! Each kernel has a *bound*, the largest magnitude that is expected of a sum. If a sum is above
//! it, the launch runs again. The same result twice means that the sum is right, and raises the
//! bound. Different results mean a fault. With `--clamp`, the kernel instead cuts such a sum down
//! to the bound, and nothing runs again.
//!
//! There are no replicas. Two mirrors only serve to save memory for the second run. The kernel's
//! side is the pass [`check_ranges`], which reports in a [`RangeReport`].

use crate::context::Context;
use crate::method::{Kind, Method, MethodState, Request};
use crate::{Batch, BatchRole, Bound, Build, Error, KernelProtection, Result};
use std::collections::HashMap;
use std::sync::Arc;
use warpguard_device::layout::RANGE_REPORT;
use warpguard_passes::{RangeReport, check_ranges};

pub const KIND: Kind = Kind {
    copies: 1,
    mirrors: |policy| 2 + u32::from(!policy.clamp),
    takes_bound: true,
    obstacle: |_, _| None,
    method: "range",
    start: |_| Box::new(RangeChecks::default()),
};

/// A bound is this many times the largest sum that has been confirmed.
const MARGIN: f32 = 2.0;
/// The mirror that keeps memory as it was before the launch.
const BEFORE: u32 = 1;
/// The mirror that keeps what the first run has written.
const FIRST_RESULT: u32 = 2;

#[derive(Default)]
struct RangeChecks {
    /// By the kernel's ID. A kernel that uses no tensor cores has `None`.
    builds: HashMap<u32, Option<Arc<Build>>>,
    state: State,
}

#[derive(Clone, Default)]
struct State {
    learned: HashMap<u32, Learned>,
    /// What the report on the device holds, and the number of the launch that may rely on that.
    report_on_device: Option<(u64, Vec<u8>)>,
}

/// What the launches of one kernel have shown.
#[derive(Clone, Copy)]
struct Learned {
    bound: Bound,
    /// It accesses memory outside the buffers that its arguments point into.
    strays: bool,
}

impl RangeChecks {
    fn build(&mut self, context: &mut Context, request: &Request) -> Option<Arc<Build>> {
        let code = request.launch.code;
        let make = || Some(context.builds.add(check_ranges(code.prepared, context.policy.clamp)?));
        self.builds.entry(code.id).or_insert_with(make).clone()
    }

    /// Returns the fields of the report that the kernel writes: `peak`, `unbounded` and `strayed`.
    fn run_once(
        &mut self,
        context: &mut Context,
        request: &Request,
        build: &Build,
        limits: RangeReport,
        is_retry: bool,
    ) -> Result<[u64; 3]> {
        let (launch, limits) = (request.number, limits.to_bytes());
        if self
            .state
            .report_on_device
            .take()
            .is_none_or(|(number, bytes)| number != launch || bytes != limits)
        {
            context.write(RANGE_REPORT, &limits)?;
        }
        let launches = [(request.launch.shape, request.launch.params.to_vec())];
        let batch = context.batch(build, BatchRole::Replicas { launch, is_retry }, &launches);
        context.launcher.run(context.device, &Batch { mirrors: 1, ..batch })?;
        context
            .launcher
            .before_report_read(&(RANGE_REPORT..RANGE_REPORT + RangeReport::SIZE as u64));
        let mut report = [0; RangeReport::SIZE];
        context.device.read(RANGE_REPORT, &mut report)?;
        // Sending the limits again would add a copy's latency to each launch of a kernel that repeats.
        self.state.report_on_device = (report[..] == limits).then_some((launch + 1, limits));
        let RangeReport { peak, unbounded, strayed, .. } = RangeReport::from_bytes(&report);
        let found = [peak, unbounded, strayed];
        if found != [0; 3] {
            context.fill(RANGE_REPORT, size_of_val(&found) as u64, 0)?;
        }
        Ok(found)
    }
}

impl Method for RangeChecks {
    fn obstacle(&mut self, context: &mut Context, request: &mut Request) -> Option<String> {
        if self.build(context, request).is_none() {
            Some("range checks only tensor cores, and it uses none; give it dmr in a plan".into())
        } else if request.kernel.traits.prints || request.launch.shape.cooperative {
            Some("it prints or is cooperative, so range can't run it again; use dmr".into())
        } else {
            None
        }
    }

    fn launch(&mut self, context: &mut Context, request: Request) -> Result<()> {
        let build = self.build(context, &request).expect("a kernel without one has an obstacle");
        let row =
            context.report.summary.row(KernelProtection::of(request.choice, request.kernel.row()));
        context.report.count_launch(row);

        let (id, clamp) = (request.launch.code.id, context.policy.clamp);
        let known = self.state.learned.get(&id).copied();
        let bound =
            known.map(|learned| learned.bound).max(request.choice.bound).unwrap_or_default();
        let mut limits = RangeReport {
            bound: f32::from(bound).to_bits().into(),
            written: u64::MAX,
            ..Default::default()
        };
        let output = request.kernel.outputs_and_whether_read(
            request.launch.params,
            request.launch.code.prepared,
            &context.program.memory,
        );
        let output = output
            .filter(|(all, _)| all.len() == 1)
            .map(|(all, is_read)| (all[0].clone(), is_read));
        if let Some((buffer, is_read)) = &output {
            (limits.start, limits.written) = (buffer.start, buffer.end - buffer.start);
            limits.unread = if *is_read { 0 } else { limits.written };
        }
        // Once a launch has kept to its one output buffer, only that needs saving, and only if it is read too.
        let trusted = output.filter(|_| known.is_some_and(|learned| !learned.strays));
        let written = trusted
            .as_ref()
            .map_or_else(|| context.program.memory.all(), |(buffer, _)| vec![buffer.clone()]);
        let saved = if clamp || matches!(trusted, Some((_, false))) { &[][..] } else { &written };
        context.save_in_mirror(saved, BEFORE)?;

        let (mut findings, mut strays) = (Vec::new(), known.is_some_and(|learned| learned.strays));
        // Run until nothing is above the bound, or two runs in a row find the same.
        let last = loop {
            let [peak, unbounded, strayed] =
                self.run_once(context, &request, &build, limits, !findings.is_empty())?;
            let (found, earlier) = ([peak, unbounded], findings.last().copied());
            strays |= strayed != 0;
            findings.push(found);
            if clamp || found == [0, 0] || earlier == Some(found) {
                break found;
            }
            let problem = if strayed != 0 && trusted.is_some() {
                "it can't run again, since it left the buffers that its arguments point into; use dmr".into()
            } else if findings.len() > context.policy.retries as usize + 1 {
                format!("its largest sums were different in each of {} runs", findings.len())
            } else {
                if earlier.is_none() {
                    context.save_in_mirror(&written, FIRST_RESULT)?;
                }
                context.copy_mirror(saved, BEFORE, [0])?;
                continue;
            };
            context.report.summary.detected += 1;
            return Err(Error::Detected(format!(
                "a fault could not be corrected: launch {} of `{}` has a sum above its bound of {bound}, and {problem}",
                request.number, request.kernel.name
            )));
        };
        let (is_faulty, is_repeated) =
            (findings.iter().any(|found| *found != last), findings.len() > 1);
        // The second run has only confirmed the sums. Its other values are unchecked, and campaigns put no fault into them.
        if is_repeated && !is_faulty {
            context.copy_mirror(&written, FIRST_RESULT, [0])?;
        }
        let is_clamped = clamp && last != [0, 0];
        let confirmed = Some(f32::from_bits(last[0] as u32)).filter(|peak| *peak > 0.0 && !clamp);
        let bound = confirmed.map_or(bound, |peak| Bound::from(MARGIN * peak));
        self.state.learned.insert(id, Learned { bound, strays });

        let report = &mut *context.report;
        report.summary.detected += u64::from(is_faulty || is_clamped);
        report.summary.corrected += u64::from(is_faulty);
        let row = &mut report.summary.kernels[row];
        report.row_changes += u64::from(row.bound < Some(bound) || is_repeated);
        row.bound = row.bound.max(Some(bound));
        row.clamped += u64::from(is_clamped);
        row.repeated += u64::from(is_repeated);
        Ok(())
    }

    fn save(&self) -> MethodState {
        Arc::new(self.state.clone())
    }

    fn restore(&mut self, state: &MethodState) {
        self.state.clone_from(state.downcast_ref().expect("it comes from `save`"));
    }
}
