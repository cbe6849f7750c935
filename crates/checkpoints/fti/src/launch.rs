//! The loop of both launch macros, and the rules without which a launch in slices is wrong even if it is never resumed.

use crate::api::lock;
use crate::arguments::Arguments;
use crate::reach::{Fingerprint, Reach};
use crate::slices::{Slice, Step};
use crate::turn;
use std::collections::BTreeSet;
use std::sync::Mutex;
use warpguard_store::{Error, Result};

const REMEDY: &str = "make FTI_CONTINUE() or BACKUP_CONTINUE() its first statement";

/// What decides on the slices of a launch, and saves it between them.
pub trait Slicer {
    /// Comes before the first slice.
    fn start(&mut self, arguments: &Arguments, step: Step) -> Result<()>;
    /// `None` once the launch is over.
    fn next(&mut self, arguments: &Arguments, step: Step) -> Result<Option<Slice>>;
}

struct Launch {
    /// As they were first evaluated.
    arguments: Arguments,
    /// While the probe runs: what memory held before it.
    before_probe: Option<Fingerprint>,
}

static CURRENT: Mutex<Option<Launch>> = Mutex::new(None);
/// The sites whose kernels have passed the probe.
static PROBED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Waits for other threads' launches, and gives whether there was one.
pub fn begin() -> bool {
    let has_waited = turn::take();
    *lock(&CURRENT) = None;
    has_waited
}

fn contents(arguments: &Arguments) -> Result<Reach> {
    Reach::of(arguments, Vec::new())?.read()
}

/// The probe is a slice with no blocks, before a site's first launch. The kernel must change nothing in it.
fn judge_probe(arguments: &Arguments, before: &Fingerprint) -> Result<()> {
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

/// One step of the macro's loop. It fills `slice`, and gives whether the macro is to launch that.
pub fn advance(slicer: &mut dyn Slicer, slice: &mut Slice, step: Step) -> Result<bool> {
    let (arguments, mut current) = (Arguments::take(), lock(&CURRENT));
    let mut is_first = current.is_none();
    let launch =
        current.get_or_insert_with(|| Launch { arguments: arguments.clone(), before_probe: None });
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
            judge_probe(&arguments, &before)?;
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
        turn::give_up();
        return Ok(false);
    };
    *slice = next;
    Ok(true)
}
