//! Brings the replicas to agree: by a vote, or by running the epoch again.
//!
//! An epoch is logged as *steps*: its launches, and the host's changes to memory. Its *scope* is
//! the memory that the replicas have copies of, which is all of it, or only a kernel's outputs.
//!
//! A write from outside CUDA, such as MPI's, reaches only the first replica and looks like a fault
//! there. Where such writes are expected, correcting that replica could undo one, so the run ends
//! instead.

use super::launch::ReplicatedLaunch;
use super::mismatches::Mismatches;
use super::printed;
use super::runner::Runner;
use super::suspicion::Suspicion;
use super::vote::Receiver;
use crate::context::Context;
use crate::{Error, Result, VoteRequest};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{STRAY_STORE_FLAG, mirror};
use warpguard_recording::Op;

/// The mirror in which `dmr` keeps the state at the start of the epoch.
const AGREED: u32 = 2;
const STRAY_ACCESS: &str = "an access outside the buffers that it writes";
pub const OUTSIDE_WRITE: &str = "The cause may be a write to device memory from outside CUDA, such as \
                             MPI's, which mending would undo; move such data with cudaMemcpy";

/// What has happened since the mirrors last agreed as a whole.
#[derive(Clone, Default)]
pub struct Epoch {
    pub steps: Vec<Step>,
    /// The bytes that its steps hold.
    pub uploaded: u64,
    /// The replicas of the latest protected launch; 0 before the first.
    pub copies: u32,
    /// An unprotected kernel has written to the arena, so the other mirrors are out of date.
    pub is_stale: bool,
    /// Nothing has been voted on since the latest protected launch.
    pub is_unvoted: bool,
    /// The evidence against each SM, which is kept from one epoch to the next.
    pub suspicion: Suspicion,
}

#[derive(Clone)]
pub enum Step {
    Change(Op<Arc<[u8]>>),
    /// With its number among the program's launches.
    Launch(u64, Arc<ReplicatedLaunch>),
}

/// How one attempt to agree has ended.
enum Attempt {
    /// If a replica was outvoted, it has been corrected.
    Agreed { outvoted: bool, first_corrected: bool },
    /// There is no majority. The text says on what.
    Split(String),
}

impl Epoch {
    fn launches(&self) -> impl DoubleEndedIterator<Item = (u64, &ReplicatedLaunch)> {
        self.steps.iter().filter_map(|step| match step {
            Step::Launch(number, launch) => Some((*number, &**launch)),
            Step::Change(_) => None,
        })
    }

    fn latest(&self) -> Option<&ReplicatedLaunch> {
        self.launches().next_back().map(|(_, launch)| launch)
    }

    /// The memory that the replicas have copies of.
    fn scope(&self, context: &Context) -> Vec<Range<u64>> {
        let memory = &context.program.memory;
        self.latest().map_or_else(|| memory.all(), |launch| launch.scope(memory))
    }

    /// Votes on all memory, and starts the next epoch.
    pub fn end(&mut self, context: &mut Context, runner: &mut Runner) -> Result<()> {
        let Some(shares_inputs) = self.latest().map(|launch| launch.outputs.is_some()) else {
            return Ok(());
        };
        let scope = self.scope(context);
        self.agree(context, runner, &scope, &mut |_, _| {})?;
        // The mirror from which a retry starts gets the newly agreed memory.
        if !shares_inputs {
            context.copy_mirror(&scope, 1, self.copies..context.mirrors.count())?;
        }
        self.steps.clear();
        self.uploaded = 0;
        Ok(())
    }

    /// Makes the replicas equal in these ranges. Under a vote on the host, `receive` gets their bytes.
    pub fn agree(
        &mut self,
        context: &mut Context,
        runner: &mut Runner,
        ranges: &[Range<u64>],
        receive: Receiver,
    ) -> Result<()> {
        self.is_unvoted = false;
        let retries =
            if self.copies < context.mirrors.count() { context.policy.retries } else { 0 };
        let (mut tried, mut first_before_retry, mut mismatches) = (0, None, Mismatches::default());
        loop {
            let attempt = self.attempt(context, runner, ranges, receive, &mut mismatches)?;
            // This waits for the device, so it comes after the comparison has been launched.
            runner.placement.require_all_claimed(context)?;
            let is_faulty = !matches!(attempt, Attempt::Agreed { outvoted: false, .. });
            context.report.summary.detected += u64::from(is_faulty && tried == 0);
            match attempt {
                Attempt::Agreed { first_corrected, .. } => {
                    let first_changed = first_corrected
                        || first_before_retry.is_some()
                            && first_before_retry != self.hash_first_replica(context)?;
                    if first_changed && context.host.expects_outside_writes {
                        return Err(Error::Detected(format!(
                            "the first replica differs from the others after {}. {OUTSIDE_WRITE}. \
                             Otherwise a kernel has a race, or it is a fault",
                            self.describe_launches()
                        )));
                    }
                    context.report.summary.corrected += u64::from(is_faulty || tried > 0);
                    return mismatches.blame_sms(context, &mut self.suspicion);
                }
                Attempt::Split(what) if tried == retries => {
                    return Err(self.give_up(context, &what, tried));
                }
                Attempt::Split(_) => {
                    if tried == 0 {
                        first_before_retry = self.hash_first_replica(context)?;
                    }
                    self.run_again(context, runner)?
                }
            }
            tried += 1;
        }
    }

    /// The hashes of the first replica's pages, to tell whether a retry changes them. `None` unless
    /// writes from outside CUDA are expected.
    fn hash_first_replica(&self, context: &Context) -> Result<Option<Vec<Vec<u64>>>> {
        let hash =
            |range: &Range<u64>| context.device.hash_pages(range.start, range.end - range.start);
        let hashes = || self.scope(context).iter().map(hash).collect();
        context.host.expects_outside_writes.then(hashes).transpose().map_err(Error::Device)
    }

    /// Votes once, on the replicas that have finished: on what they print, and then on `ranges`.
    fn attempt(
        &self,
        context: &mut Context,
        runner: &mut Runner,
        ranges: &[Range<u64>],
        receive: Receiver,
        mismatches: &mut Mismatches,
    ) -> Result<Attempt> {
        let launch = self.latest();
        let reasons = why_stopped(context, launch)?;
        let (finished, stopped): (Vec<u32>, Vec<u32>) =
            (0..self.copies).partition(|&replica| reasons[replica as usize].is_none());
        let printing = launch.filter(|launch| launch.prints);
        let mut records = Vec::new();
        for replica in (0..self.copies).filter(|_| printing.is_some()) {
            records.extend(
                Some(printed::take(context, replica)?).filter(|_| finished.contains(&replica)),
            );
        }
        if finished.len() < 2 {
            let describe = |(replica, why)| format!("replica {replica} was stopped for {why}");
            let all: Vec<_> = stopped.iter().zip(reasons.iter().flatten()).map(describe).collect();
            return Ok(Attempt::Split(all.join(", and ")));
        }
        let agreed_text = printing
            .map_or(Ok(Some(Default::default())), |launch| printed::vote(&records, &launch.name))?;
        let Some((text, misprinted)) = agreed_text else {
            return Ok(Attempt::Split("the replicas give different values to printf".into()));
        };
        let tolerance = launch.and_then(|launch| launch.tolerance.clone()).unwrap_or_default();
        let (scope, exact) = (self.scope(context), tolerance.buffers.is_empty());
        context.launcher.before_vote(&VoteRequest {
            ranges,
            mirrors: &finished,
            exact,
            scope: &scope,
        });
        // The voter's blocks can't be kept off a suspect SM.
        let trusts_device = self.suspicion.suspects.is_empty();
        let mut found =
            runner.voter.vote(context, ranges, &finished, &tolerance, trusts_device, receive)?;
        if let Some((launch, dispute)) = launch.zip(found.dispute).filter(|_| stopped.is_empty()) {
            mismatches.note(context, launch, dispute)?;
        }
        let outvoted = found.outvoted || misprinted || !stopped.is_empty();
        let mut first_corrected = found.first_corrected || finished[0] != 0;
        if outvoted && found.split.is_none() && ranges != scope {
            // A replica that is wrong in one buffer may be wrong in others.
            found = runner.voter.vote(
                context,
                &scope,
                &finished,
                &tolerance,
                trusts_device,
                &mut |_, _| {},
            )?;
            first_corrected |= found.first_corrected;
        }
        if let Some(address) = found.split {
            let place = context.program.memory.describe(address);
            return Ok(Attempt::Split(format!("no two replicas agree on {place}")));
        }
        context.copy_mirror(&scope, finished[0], stopped)?;
        context.report.output.extend(text);
        Ok(Attempt::Agreed { outvoted, first_corrected })
    }

    /// Goes back to the agreed state, and repeats each step.
    fn run_again(&self, context: &mut Context, runner: &mut Runner) -> Result<()> {
        context.copy_mirror(&self.scope(context), AGREED, 0..self.copies)?;
        for step in &self.steps {
            match step {
                Step::Launch(number, launch) => runner.run(context, launch, *number, true)?,
                Step::Change(op) => context.repeat_in_mirrors(&op.borrowed(), 0..self.copies)?,
            }
        }
        Ok(())
    }

    fn describe_launches(&self) -> String {
        let (mut numbers, mut names) = (Vec::new(), Vec::new());
        for (number, launch) in self.launches() {
            numbers.push(number);
            names.extend(Some(format!("`{}`", launch.name)).filter(|name| !names.contains(name)));
        }
        match numbers.as_slice() {
            [] => "the last vote, with no launch since".into(),
            [only] => format!("launch {only} of {}", names[0]),
            [first, .., last] => format!("launches {first} to {last}, of {}", names.join(", ")),
        }
    }

    fn give_up(&self, context: &Context, what: &str, retries: u32) -> Error {
        let mut message =
            format!("a fault could not be corrected: {what}, after {}", self.describe_launches());
        if retries > 0 {
            message += &format!(
                ". They were run {} times. Either the hardware is broken, or",
                retries + 1
            );
        } else {
            message += ". If this happens in every run,";
        }
        let was_stopped = what.contains("stopped");
        message += if was_stopped {
            " the kernel fails by itself, or needs a higher --max-steps or --deadline"
        } else if self.launches().any(|(_, launch)| launch.polls) {
            " a kernel that watches other blocks has several right results; leave it out with --kernel"
        } else if context.policy.sample.is_some() && retries > 0 {
            " a kernel has a race; --protect tmr can outvote a broken SM, and name it"
        } else {
            " a kernel has a race or reads uninitialised memory, such as a struct's padding; --eager finds out which"
        };
        if context.host.expects_outside_writes && retries == 0 && !was_stopped {
            message += &format!(". {OUTSIDE_WRITE}");
        }
        Error::Detected(message)
    }
}

/// For each replica that didn't do all its work, the reason.
fn why_stopped(
    context: &mut Context,
    launch: Option<&ReplicatedLaunch>,
) -> Result<[Option<String>; 3]> {
    let mut reasons = context.launcher.stopped(context.device)?.replicas;
    let Some(launch) = launch.filter(|launch| launch.outputs.is_some()) else { return Ok(reasons) };
    let mut strays = 0;
    for (flag, reason) in
        (0..launch.copies).map(|replica| STRAY_STORE_FLAG + mirror(replica)).zip(&mut reasons)
    {
        if context.read_words(flag)? != [0] {
            context.fill(flag, 8, 0)?;
            (*reason, strays) = (Some(STRAY_ACCESS.into()), strays + 1);
        }
    }
    if strays == launch.copies {
        let name = &launch.name;
        return Err(Error::Refused(format!(
            "every replica of `{name}` makes {STRAY_ACCESS}; use `--sphere all`"
        )));
    }
    Ok(reasons)
}
