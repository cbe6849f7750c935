//! The loop of both launch macros. It also checks the rules that a kernel must follow for a launch
//! in slices to be right, even one that is never resumed.

use crate::arguments::Arguments;
use crate::launch_lock;
use crate::lock;
use crate::reach::{Fingerprint, Reach};
use crate::slices::{Slice, Step};
use std::collections::BTreeSet;
use std::sync::Mutex;
use warpguard_store::{Error, Result};

const REMEDY: &str = "make FTI_CONTINUE() or BACKUP_CONTINUE() its first statement";

/// Chooses the slices of a launch, and saves checkpoints between them.
pub trait Slicer {
    /// Called once, before the first slice.
    fn start(&mut self, arguments: &Arguments, step: Step) -> Result<()>;
    /// The next slice, or `None` once the launch is over.
    fn next(&mut self, arguments: &Arguments, step: Step) -> Result<Option<Slice>>;
}

struct RunningLaunch {
    /// The arguments as they were evaluated for the first slice.
    arguments: Arguments,
    /// While the probe runs: what memory held before it.
    before_probe: Option<Fingerprint>,
}

static CURRENT: Mutex<Option<RunningLaunch>> = Mutex::new(None);
/// The sites whose kernels have passed the probe.
static PROBED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Takes the launch lock. Returns whether it had to wait for another thread's launch.
pub fn begin() -> bool {
    let has_waited = launch_lock::acquire();
    *lock(&CURRENT) = None;
    has_waited
}

fn contents(arguments: &Arguments) -> Result<Reach> {
    Reach::of(arguments, Vec::new())?.read()
}

/// Fails if the kernel has changed memory in the probe, which is a slice with no blocks that runs
/// before a site's first launch.
fn check_probe(arguments: &Arguments, before: &Fingerprint) -> Result<()> {
    let after = contents(arguments)?;
    if let Some(at) = after.changed_since(before).next() {
        let label = &after.buffers[at].label;
        return Err(Error(format!(
            "{arguments} writes to {label} before its CONTINUE, which each slice would repeat; {REMEDY}"
        )));
    }
    lock(&PROBED).insert(arguments.site);
    Ok(())
}

/// One step of the macro's loop. Returns `true` if it has filled `slice` for the macro to launch,
/// and `false` once the launch is over.
pub fn advance(slicer: &mut dyn Slicer, slice: &mut Slice, step: Step) -> Result<bool> {
    let (arguments, mut current) = (Arguments::take(), lock(&CURRENT));
    let mut is_first = current.is_none();
    let launch = current
        .get_or_insert_with(|| RunningLaunch { arguments: arguments.clone(), before_probe: None });
    if !launch.arguments.agrees_with(&arguments) {
        return Err(Error(format!(
            "the arguments of {arguments} are evaluated for each slice, and have changed; compute them before the launch"
        )));
    }
    if step.missed_continue && !step.failed {
        return Err(Error(format!(
            "{arguments} never came to its CONTINUE, so each slice would run all its blocks; {REMEDY}"
        )));
    }
    if let Some(before) = launch.before_probe.take() {
        is_first = true;
        if !step.failed {
            check_probe(&arguments, &before)?;
        }
    } else if is_first && step.blocks > 0 && !lock(&PROBED).contains(&arguments.site) {
        launch.before_probe = Some(contents(&arguments)?.fingerprint);
        *slice = Slice::default();
        return Ok(true);
    }
    if is_first {
        slicer.start(&launch.arguments, step)?;
    }
    let Some(next) = slicer.next(&launch.arguments, step)? else {
        *current = None;
        launch_lock::release();
        return Ok(false);
    };
    *slice = next;
    Ok(true)
}
