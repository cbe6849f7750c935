//! The kind of protection `duplicate`: a launch runs once, and each of its threads computes twice.
//!
//! The kernel's side is the pass [`duplicate`]. A launch that finds a difference reports that, and the later ones
//! then do nothing. The host reads the report only before the program's memory is read or changed from outside.
//!
//! A failed launch is run again from its inputs, which mostly still stand. If it may overwrite what it reads, the
//! buffers that it writes are *saved* first, in a mirror. One such copy serves all following launches that
//! write only those buffers: they run again from the launch before which it was made.
//!
//! Those buffers are inferred from the arguments, and the kernel checks them. A kernel that has *strayed* from them is taken
//! to write all memory from then on, and a fault that comes before the host knows that is not corrected.

use crate::context::Context;
use crate::method::{Kind, Method, MethodState, Request};
use crate::{Batch, BatchRole, Build, Error, KernelProtection, Result};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::DUPLICATE_REPORT;
use warpguard_device::{LaunchShape, RangeSet};
use warpguard_passes::Prepared;
use warpguard_passes::duplicate::{
    Expectation, duplicate, duplicated_params, withholds_wrong_stores,
};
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
const REPORT: Range<u64> = DUPLICATE_REPORT..DUPLICATE_REPORT + 8;
/// A launch that writes more buffers than this is taken to write all memory.
const MOST_OUTPUTS: usize = 8;
/// The most launches between two checks. The mark of each is this less its index.
const MOST_LAUNCHES: usize = 1024;

#[derive(Default)]
struct Duplication {
    /// By the kernel's ID. The error is its obstacle.
    kernels: HashMap<u32, Result<KernelBuilds, String>>,
    /// The IDs of the kernels that have strayed.
    strays: Arc<HashSet<u32>>,
    unchecked: Unchecked,
}

struct KernelBuilds {
    original: Prepared,
    withholds_wrong_stores: bool,
    builds: HashMap<Expectation, Arc<Build>>,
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
    kernel: u32,
    /// The number of its outputs, unless it may write all memory.
    outputs: Option<usize>,
    launch: [(LaunchShape, Vec<u8>); 1],
    stack_limit: u32,
    /// The buffers that are saved before it.
    saves: RangeSet,
    /// The index of the launch whose copy it needs to run again; `None` if it needs none.
    copy: Option<usize>,
}

impl Duplication {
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

    /// With `are_unread`, it also checks that the launch reads none of its outputs.
    fn run(
        &mut self,
        context: &mut Context,
        logged: &Logged,
        is_retry: bool,
        are_unread: bool,
    ) -> Result<()> {
        let kernel = self
            .kernels
            .get_mut(&logged.kernel)
            .and_then(|kernel| kernel.as_mut().ok())
            .expect("it has no obstacle");
        let expectation = Expectation { outputs: logged.outputs, are_unread };
        let make = || {
            context
                .builds
                .add(duplicate(&kernel.original, expectation).expect("it has no obstacle"))
        };
        let build = kernel.builds.entry(expectation).or_insert_with(make);
        let batch = context.batch(
            build,
            BatchRole::Replicas { launch: logged.number, is_retry },
            &logged.launch,
        );
        Ok(context
            .launcher
            .run(context.device, &Batch { mirrors: 1, stack_limit: logged.stack_limit, ..batch })?)
    }

    fn save_and_run(
        &mut self,
        context: &mut Context,
        logged: &Logged,
        is_retry: bool,
    ) -> Result<()> {
        context.save_in_mirror(logged.saves.ranges(), SAVED)?;
        self.run(context, logged, is_retry, false)
    }

    /// The indices of the first launch that has failed, and of the first that has strayed. The report is cleared.
    fn take_report(
        &mut self,
        context: &mut Context,
        launches: &[Arc<Logged>],
    ) -> Result<[Option<usize>; 2]> {
        context.launcher.before_report_read(&REPORT);
        let mut marks = [[0; 4]; 2];
        context.device.read(REPORT.start, marks.as_flattened_mut())?;
        let indices = marks.map(|mark| {
            Some(u32::from_le_bytes(mark) as usize)
                .filter(|mark| *mark != 0)
                .map(|mark| MOST_LAUNCHES.wrapping_sub(mark))
        });
        if indices.iter().flatten().any(|index| *index >= launches.len()) {
            return Err(Error::Detected("a fault could not be corrected: it has hit the words in which kernels report faults".into()));
        } else if indices != [None; 2] {
            context.fill(REPORT.start, REPORT.end - REPORT.start, 0)?;
            Arc::make_mut(&mut self.strays)
                .extend(indices[1].map(|strayed| launches[strayed].kernel));
        }
        Ok(indices)
    }

    /// Runs the launch with this index again, and those that were skipped after it. Returns the next report.
    fn run_again(
        &mut self,
        context: &mut Context,
        launches: &[Arc<Logged>],
        failed: usize,
    ) -> Result<[Option<usize>; 2]> {
        let copy = launches[failed].copy;
        copy.iter()
            .try_for_each(|at| context.copy_mirror(launches[*at].saves.ranges(), SAVED, [0]))?;
        for logged in &launches[copy.unwrap_or(failed)..=failed] {
            self.run(context, logged, true, copy.is_none())?;
        }
        match self.take_report(context, launches)? {
            [None, None] => launches[failed + 1..]
                .iter()
                .try_for_each(|logged| self.save_and_run(context, logged, true))?,
            [again, strayed] => return Ok([again.or(Some(failed)), strayed]),
        }
        self.take_report(context, launches)
    }
}

fn uncorrected(Logged { number, name, .. }: &Logged, reason: &str) -> Error {
    Error::Detected(format!(
        "a fault could not be corrected: a thread in launch {number} of `{name}` got two different results, and {reason}"
    ))
}

impl Method for Duplication {
    fn obstacle(&mut self, _: &mut Context, request: &mut Request) -> Option<String> {
        let cooperative =
            "it is cooperative, and may not fit with twice the registers; give it dmr in a plan";
        let code = request.launch.code;
        let kernel = self.kernels.entry(code.id).or_insert_with(|| {
            duplicate(code.prepared, Expectation::default())
                .map_err(|refusal| format!("{refusal}; give it dmr in a plan"))?;
            let withholds_wrong_stores = withholds_wrong_stores(code.prepared);
            Ok(KernelBuilds {
                original: code.prepared.clone(),
                withholds_wrong_stores,
                builds: HashMap::new(),
            })
        });
        kernel.as_ref().err().cloned().or(request
            .launch
            .shape
            .cooperative
            .then(|| cooperative.into()))
    }

    fn launch(&mut self, context: &mut Context, request: Request) -> Result<()> {
        let Request { launch, kernel, choice, number, .. } = request;
        let row = context.report.summary.row(KernelProtection::of(choice, kernel.row()));
        context.report.count_launch(row);
        if self.unchecked.launches.len() == MOST_LAUNCHES {
            self.check_all(context)?;
        }
        let (memory, id) = (&context.program.memory, launch.code.id);
        let is_contained = !self.strays.contains(&id)
            && self.kernels[&id].as_ref().is_ok_and(|kernel| kernel.withholds_wrong_stores);
        let known = kernel.outputs_and_whether_read(launch.params, launch.code.prepared, memory);
        let known = known.filter(|(outputs, _)| {
            is_contained && outputs.len() <= MOST_OUTPUTS && context.policy.retries > 0
        });
        let outputs = known.as_ref().map(|(outputs, _)| outputs.len());
        let (writes, is_read) = known.unwrap_or_else(|| (memory.all(), true));
        let (saves, copy) =
            self.plan_copy(context, &writes, is_read && context.policy.retries > 0)?;
        let mark = (MOST_LAUNCHES - self.unchecked.launches.len()) as u32;
        let logged = Logged {
            number,
            name: kernel.name.clone(),
            kernel: id,
            outputs,
            launch: [(
                launch.shape,
                duplicated_params(launch.params, mark, &writes[..outputs.unwrap_or(0)]),
            )],
            stack_limit: context.program.stack_limit,
            saves,
            copy,
        };
        self.save_and_run(context, &logged, false)?;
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
        let (mut report, mut retries) = (self.take_report(context, &launches)?, 0);
        context.report.summary.detected += u64::from(report[0].is_some());
        while let [Some(failed), strayed] = report {
            let reason = match strayed {
                Some(at) => format!("`{}` reaches other buffers than its arguments point into, so nothing was saved to run it again; use dmr", launches[at].name),
                None if context.policy.retries == 0 => "--retries is 0".into(),
                None if retries == context.policy.retries => "so did one in each retry. The fault may be permanent, or the kernel may have a data race".into(),
                None => {
                    (report, retries) = (self.run_again(context, &launches, failed)?, retries + 1);
                    continue;
                }
            };
            return Err(uncorrected(&launches[failed], &reason));
        }
        context.report.summary.corrected += u64::from(retries > 0);
        Ok(())
    }

    fn save(&self) -> MethodState {
        Arc::new((self.unchecked.clone(), self.strays.clone()))
    }

    fn restore(&mut self, state: &MethodState) {
        (self.unchecked, self.strays) = state
            .downcast_ref::<(Unchecked, Arc<HashSet<u32>>)>()
            .expect("it comes from `save`")
            .clone();
    }
}
