//! The kind of protection `duplicate`: a launch runs once, and each of its threads computes twice.
//!
//! The kernel's side is the pass [`duplicate`]. A launch that finds a difference reports that, and the later ones
//! then do nothing. The host reads the report only before the program's memory is read or changed from outside.
//!
//! A failed launch is run again from its inputs, which mostly still stand. If it may overwrite what it reads, the
//! buffers that it writes are *saved* first, in a mirror. One such copy serves all following launches that
//! write only those buffers: they run again from the launch before which it was made.

use crate::context::Context;
use crate::method::{Kind, Method, MethodState, Request};
use crate::{Batch, BatchRole, Build, Error, KernelProtection, Result};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::DUPLICATE_REPORT;
use warpguard_device::{LaunchShape, RangeSet, pages};
use warpguard_passes::duplicate::{Duplicated, duplicate, params_with_mark};
use warpguard_recording::Op;

pub const KIND: Kind = Kind {
    copies: 1,
    mirrors: |policy| 1 + u32::from(policy.retries > 0),
    takes_bound: false,
    obstacle: |_, _| None,
    method: "duplicate",
    start: |_| Box::new(Duplication::default()),
};

const SAVED: u32 = 1;
const REPORT: Range<u64> = DUPLICATE_REPORT..DUPLICATE_REPORT + 4;
/// The most launches between two checks. The mark of each is this less its index.
const MOST_LAUNCHES: usize = 1024;

#[derive(Default)]
struct Duplication {
    /// By the kernel's ID: its build and whether that withholds wrong stores, or its obstacle.
    builds: HashMap<u32, Result<(Arc<Build>, bool), String>>,
    unchecked: Unchecked,
}

/// The launches since the last check.
#[derive(Clone, Default)]
struct Unchecked {
    launches: Vec<Arc<Logged>>,
    /// The buffers that they may have written, and those that have been saved for them.
    written: RangeSet,
    saved: RangeSet,
    /// The index of the launch with the latest copy, unless a launch has since written other buffers.
    latest_copy: Option<usize>,
}

/// All that it takes to run a launch, now or again.
struct Logged {
    number: u64,
    name: String,
    build: Arc<Build>,
    launch: [(LaunchShape, Vec<u8>); 1],
    stack_limit: u32,
    /// The buffers that are saved before it.
    saves: RangeSet,
    /// The index of the launch whose copy it needs to run again; `None` if it needs none.
    copy: Option<usize>,
}

impl Duplication {
    fn build(
        &mut self,
        context: &mut Context,
        request: &Request,
    ) -> Result<(Arc<Build>, bool), String> {
        let code = request.launch.code;
        let make = || match duplicate(code.prepared) {
            Ok(Duplicated { body, withholds_wrong_stores }) => {
                Ok((context.builds.add(body), withholds_wrong_stores))
            }
            Err(refusal) => Err(format!("{refusal}; give it dmr in a plan")),
        };
        self.builds.entry(code.id).or_insert_with(make).clone()
    }

    /// Decides what is saved before a launch that `writes` these buffers, and which copy it relies on.
    fn plan_copy(
        &mut self,
        context: &mut Context,
        writes: &[Range<u64>],
        needs_copy: bool,
    ) -> Result<(RangeSet, Option<usize>)> {
        let Unchecked { launches, latest_copy, .. } = &mut self.unchecked;
        latest_copy.take_if(|at| !writes.iter().all(|range| launches[*at].saves.covers(range)));
        let mut saves = RangeSet::default();
        if needs_copy && latest_copy.is_none() {
            // An earlier copy of a buffer may still be needed. Saving all that the launches since have written
            // lets the new copy last through a loop of them.
            let saved = &self.unchecked.saved;
            if writes.iter().any(|range| saved.missing(range) != [range.clone()]) {
                saves = self.unchecked.written.clone();
                self.check_all(context)?;
            }
            writes.iter().for_each(|range| saves.insert(range.clone()));
            saves.ranges().iter().for_each(|range| self.unchecked.saved.insert(range.clone()));
            self.unchecked.latest_copy = Some(self.unchecked.launches.len());
        }
        writes.iter().for_each(|range| self.unchecked.written.insert(range.clone()));
        Ok((saves, self.unchecked.latest_copy.filter(|_| needs_copy)))
    }
}

impl Logged {
    fn run(&self, context: &mut Context, is_retry: bool) -> Result<()> {
        let batch = context.batch(
            &self.build,
            BatchRole::Replicas { launch: self.number, is_retry },
            &self.launch,
        );
        Ok(context
            .launcher
            .run(context.device, &Batch { mirrors: 1, stack_limit: self.stack_limit, ..batch })?)
    }

    fn save_and_run(&self, context: &mut Context, is_retry: bool) -> Result<()> {
        context.save_in_mirror(self.saves.ranges(), SAVED)?;
        self.run(context, is_retry)
    }
}

/// The index of the launch that has failed, if one has. The report is cleared.
fn take_failure(context: &mut Context, launches: &[Arc<Logged>]) -> Result<Option<usize>> {
    context.launcher.before_report_read(&REPORT);
    let mut mark = [0; 4];
    context.device.read(REPORT.start, &mut mark)?;
    if mark == [0; 4] {
        return Ok(None);
    }
    context.fill(REPORT.start, 4, 0)?;
    let index = MOST_LAUNCHES
        .checked_sub(u32::from_le_bytes(mark) as usize)
        .filter(|index| *index < launches.len());
    index.map(Some).ok_or_else(|| {
        context.report.summary.detected += 1;
        Error::Detected(
            "a fault could not be corrected: it has hit the word in which kernels report faults"
                .into(),
        )
    })
}

/// Runs the launch with this index again, and those that were skipped after it. Returns the next that fails.
fn run_again(
    context: &mut Context,
    launches: &[Arc<Logged>],
    failed: usize,
) -> Result<Option<usize>> {
    let first = launches[failed].copy.unwrap_or(failed);
    let restored = launches[failed].copy.map(|at| launches[at].saves.clone()).unwrap_or_default();
    let others: Vec<_> =
        context.program.memory.all().iter().flat_map(|range| restored.missing(range)).collect();
    // Which buffers a launch uses is only inferred from its arguments. If it does change its own inputs,
    // running it twice shows that.
    let mut hashes = [Vec::new(), Vec::new()];
    for hashes in &mut hashes {
        context.copy_mirror(restored.ranges(), SAVED, [0])?;
        launches[first..=failed].iter().try_for_each(|launch| launch.run(context, true))?;
        if let Some(again) = take_failure(context, launches)? {
            return Ok(Some(again));
        }
        for Range { start, end } in &others {
            hashes.push(pages::combine(&context.device.hash_pages(*start, end - start)?));
        }
    }
    if hashes[0] != hashes[1] {
        return Err(uncorrected(
            &launches[failed],
            "it gives another result each time that it runs again; use dmr",
        ));
    }
    launches[failed + 1..].iter().try_for_each(|launch| launch.save_and_run(context, true))?;
    take_failure(context, launches)
}

fn uncorrected(Logged { number, name, .. }: &Logged, reason: &str) -> Error {
    Error::Detected(format!(
        "a fault could not be corrected: a thread in launch {number} of `{name}` got two different results, and {reason}"
    ))
}

impl Method for Duplication {
    fn obstacle(&mut self, context: &mut Context, request: &mut Request) -> Option<String> {
        let cooperative =
            "it is cooperative, and may not fit with twice the registers; give it dmr in a plan";
        self.build(context, request).err().or(request
            .launch
            .shape
            .cooperative
            .then(|| cooperative.into()))
    }

    fn launch(&mut self, context: &mut Context, request: Request) -> Result<()> {
        let (build, withholds_wrong_stores) =
            self.build(context, &request).expect("it has no obstacle");
        let Request { launch, kernel, choice, number, .. } = request;
        let row = context.report.summary.row(KernelProtection::of(choice, kernel.row()));
        context.report.count_launch(row);
        if self.unchecked.launches.len() == MOST_LAUNCHES {
            self.check_all(context)?;
        }
        let memory = &context.program.memory;
        let known = kernel
            .outputs_and_whether_read(launch.params, launch.code.prepared, memory)
            .filter(|_| withholds_wrong_stores);
        let (writes, is_read) = known.unwrap_or_else(|| (memory.all(), true));
        let (saves, copy) =
            self.plan_copy(context, &writes, is_read && context.policy.retries > 0)?;
        let mark = (MOST_LAUNCHES - self.unchecked.launches.len()) as u32;
        let logged = Logged {
            number,
            name: kernel.name.clone(),
            build,
            launch: [(launch.shape, params_with_mark(launch.params, mark))],
            stack_limit: context.program.stack_limit,
            saves,
            copy,
        };
        logged.save_and_run(context, false)?;
        self.unchecked.launches.push(logged.into());
        // No call tells when the host uses such memory.
        let may_be_seen =
            context.program.memory.has_shared() || context.host.expects_outside_writes;
        if context.policy.eager || may_be_seen { self.check_all(context) } else { Ok(()) }
    }

    fn before_change(&mut self, context: &mut Context, op: &Op<&[u8]>) -> Result<()> {
        if op.written().is_some() || matches!(op, Op::Free { .. }) {
            self.check_all(context)
        } else {
            Ok(())
        }
    }

    fn before_read(
        &mut self,
        context: &mut Context,
        _address: u64,
        _len: u64,
        _data: Option<&mut [u8]>,
    ) -> Result<bool> {
        self.check_all(context).map(|()| false)
    }

    fn has_unchecked_launch(&self) -> bool {
        !self.unchecked.launches.is_empty()
    }

    fn check_all(&mut self, context: &mut Context) -> Result<()> {
        let launches = std::mem::take(&mut self.unchecked).launches;
        if launches.is_empty() {
            return Ok(());
        }
        let Some(mut failed) = take_failure(context, &launches)? else { return Ok(()) };
        context.report.summary.detected += 1;
        for _ in 0..context.policy.retries {
            let Some(again) = run_again(context, &launches, failed)? else {
                context.report.summary.corrected += 1;
                return Ok(());
            };
            failed = again;
        }
        Err(uncorrected(
            &launches[failed],
            match context.policy.retries {
                0 => "--retries is 0",
                _ => {
                    "so did one in each retry. The fault may be permanent, or the kernel may have a data race"
                }
            },
        ))
    }

    fn save(&self) -> MethodState {
        Arc::new(self.unchecked.clone())
    }

    fn restore(&mut self, state: &MethodState) {
        self.unchecked.clone_from(state.downcast_ref().expect("it comes from `save`"));
    }
}
