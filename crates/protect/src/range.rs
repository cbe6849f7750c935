//! Runs a launch whose accumulators are checked, and again if one is out of bounds.

use crate::plan::Call;
use crate::{Batch, Bound, Build, Error, On, Protector, Result, Role, memory};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::RANGE_REPORT;
use warpguard_passes::RangeReport;

/// A bound is this many times the largest accumulator that has been confirmed.
const MARGIN: f32 = 2.0;
/// The mirrors that keep what a second run needs, and what the first has made.
const BEFORE: u32 = 1;
const FIRST: u32 = 2;

pub struct Checked {
    pub name: String,
    pub build: Arc<Build>,
    pub bound: Option<Bound>,
    /// The one buffer that it seems to write, and whether it seems to read that too.
    pub output: Option<(Range<u64>, bool)>,
}

/// What the launches of a kernel have shown.
#[derive(Clone, Copy, Default)]
pub struct Learned {
    bound: Bound,
    /// Its accesses don't keep to the buffers that its arguments point into.
    strays: bool,
}

impl Protector {
    pub(crate) fn run_checked(
        &mut self,
        on: &mut On,
        call: &Call,
        checked: &Checked,
        launch: u64,
    ) -> Result<()> {
        self.leave(on)?;
        let known = self.state.learned.get(&call.kernel).copied();
        let bound = known.map(|own| own.bound).max(checked.bound).unwrap_or_default();
        let mut orders = RangeReport {
            bound: f32::from(bound).to_bits().into(),
            written: u64::MAX,
            ..Default::default()
        };
        if let Some((output, is_read)) = &checked.output {
            (orders.start, orders.written) = (output.start, output.end - output.start);
            orders.unread = if *is_read { 0 } else { orders.written };
        }
        let trusted = checked.output.clone().filter(|_| known.is_some_and(|own| !own.strays));
        let written =
            trusted.as_ref().map_or_else(|| self.state.memory.all(), |own| vec![own.0.clone()]);
        let clamp = self.policy.clamp;
        let kept = if clamp || matches!(trusted, Some((_, false))) { &[][..] } else { &written };
        self.keep(on, kept, BEFORE)?;

        let (mut findings, mut strays) = (Vec::new(), known.is_some_and(|own| own.strays));
        let last = loop {
            let turn = (launch, !findings.is_empty());
            let [peak, unbounded, strayed] = self.run_once(on, call, checked, turn, orders)?;
            let (found, earlier) = ([peak, unbounded], findings.last().copied());
            strays |= strayed != 0;
            findings.push(found);
            if clamp || found == [0, 0] || earlier == Some(found) {
                break found;
            }
            let problem = if strayed != 0 && trusted.is_some() {
                "it can't run again, since it left the buffers that its arguments point into; use dmr".into()
            } else if findings.len() > self.policy.retries as usize + 1 {
                format!("its largest sums were different in each of {} runs", findings.len())
            } else {
                if earlier.is_none() {
                    self.keep(on, &written, FIRST)?;
                }
                memory::spread(on, kept, BEFORE, [0])?;
                continue;
            };
            self.summary.detected += 1;
            return Err(Error::Detected(format!(
                "a fault could not be corrected: launch {launch} of `{}` has a sum above its bound of {bound}, and {problem}",
                checked.name
            )));
        };
        let faulty = findings.iter().any(|own| *own != last);
        // The second run was only a witness. Its other values are unchecked, and campaigns put no fault into them.
        if findings.len() > 1 && !faulty {
            memory::spread(on, &written, FIRST, [0])?;
        }
        self.summary.detected += u64::from(faulty || clamp && last != [0, 0]);
        self.summary.corrected += u64::from(faulty);
        let confirmed = Some(f32::from_bits(last[0] as u32)).filter(|own| *own > 0.0 && !clamp);
        let bound = confirmed.map_or(bound, |own| Bound::from(MARGIN * own));
        self.state.learned.insert(call.kernel, Learned { bound, strays });
        let row = &mut self.summary.kernels[self.latest_row];
        self.range_news += u64::from(row.bound < Some(bound) || findings.len() > 1);
        row.bound = row.bound.max(Some(bound));
        row.clamped += u64::from(clamp && last != [0, 0]);
        row.repeated += u64::from(findings.len() > 1);
        Ok(())
    }

    fn keep(&mut self, on: &mut On, ranges: &[Range<u64>], mirror: u32) -> Result<()> {
        ranges.iter().try_for_each(|range| self.mapped.cover(on.device, range))?;
        memory::spread(on, ranges, 0, [mirror])
    }

    /// Gives the part of the report that the kernel writes.
    fn run_once(
        &mut self,
        on: &mut On,
        call: &Call,
        checked: &Checked,
        (launch, again): (u64, bool),
        orders: RangeReport,
    ) -> Result<[u64; 3]> {
        let (role, orders) = (Role::Replicas { launch, again }, orders.to_bytes());
        if self
            .state
            .standing_orders
            .take()
            .is_none_or(|own| (own.0, &own.1[..]) != (launch, &orders))
        {
            on.write(RANGE_REPORT, &orders)?;
        }
        let launches = [(call.shape, call.params.to_vec())];
        on.launcher
            .run(on.device, &Batch { mirrors: 1, ..self.batch(&checked.build, role, &launches) })?;
        on.launcher.looks(&(RANGE_REPORT..RANGE_REPORT + RangeReport::SIZE as u64));
        let mut report = [0; RangeReport::SIZE];
        on.device.read(RANGE_REPORT, &mut report)?;
        // Sending them again would add a copy's latency to each launch of a kernel that repeats.
        self.state.standing_orders = (report[..] == orders).then_some((launch + 1, report));
        let RangeReport { peak, unbounded, strayed, .. } = RangeReport::from_bytes(&report);
        let found = [peak, unbounded, strayed];
        if found != [0; 3] {
            on.fill(RANGE_REPORT, size_of_val(&found) as u64, 0)?;
        }
        Ok(found)
    }
}
