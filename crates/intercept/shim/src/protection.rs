//! Sets up a protected run, and ends the program when a launch misses its deadline.

use crate::process::{self, lock, process};
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};
use warpguard_cpu::CpuDevice;
use warpguard_protect::{LiveProtection, OpenCpu, Policy, Protector, Summary};
use warpguard_protocol::{Mode, Reporter};

/// The deadline of the running launch, and the message to report if it is missed.
static DEADLINE: Mutex<Option<(Instant, String)>> = Mutex::new(None);
static CHANGED: Condvar = Condvar::new();
/// Added to each deadline. A launch that is only a little late then ends by itself, so that its
/// time is known.
const GRACE: Duration = Duration::from_millis(1);

/// Gives the function with which a protector opens a CPU device, if it needs one.
pub fn open_cpu() -> OpenCpu {
    Box::new(|| Ok(Box::new(CpuDevice::with_mirrors(process().config.job.threads)?)))
}

/// The policy of a protected run.
pub fn policy() -> Option<&'static Policy> {
    static POLICY: LazyLock<Option<Policy>> = LazyLock::new(|| match &process().config.job.mode {
        Mode::Protect { policy } | Mode::Checkpoint { policy: Some(policy), .. } => {
            serde_json::from_str(policy).ok()
        }
        _ => None,
    });
    POLICY.as_ref()
}

/// How many copies protection keeps of each buffer, counting the program's own.
pub fn copies_of_memory() -> u64 {
    policy()
        .filter(|policy| policy.mirrors_everything())
        .map_or(1, |policy| policy.most_copies().into())
}

/// Creates the supervisor of a protected run. `policy` is JSON.
pub fn protection(policy: &str) -> Result<LiveProtection, String> {
    let policy: Policy = serde_json::from_str(policy).map_err(|error| error.to_string())?;
    let (launcher, deadline) = (warpguard_protect::launcher(&policy), policy.deadline);
    let mut protector = Protector::new(policy, open_cpu()).map_err(|error| error.to_string())?;
    // The CPU device's memory lies in this process.
    if process::real_driver().is_none() {
        protector.expect_outside_writes();
    }
    if let Some(deadline) = deadline {
        std::thread::Builder::new().spawn(watch).map_err(|error| error.to_string())?;
        protector.set_timer(move |late| {
            *lock(&DEADLINE) = late.map(|message| (Instant::now() + deadline + GRACE, message));
            CHANGED.notify_one();
        });
    }
    // A process that was forked shares its parent's reporter, and would overwrite its summary.
    let reporter = Reporter::create(&process().exchange).map_err(|error| error.to_string())?;
    let reporter: &Reporter = Box::leak(Box::new(reporter));
    reporter.keep_reader_waiting();
    let protection = LiveProtection::new(protector, launcher, |summary| report(reporter, summary));
    Ok(protection.with_tally(|row, launches| reporter.set_tally(row, launches)))
}

fn report(reporter: &Reporter, summary: &Summary) {
    let json = serde_json::to_vec(summary).expect("a summary has only plain fields");
    let kept = reporter.set_status(json);
    kept.unwrap_or_else(|error| process::fail(format!("reporting: {error}")));
}

/// The watchdog thread. It stops a late kernel by ending the process.
fn watch() {
    let mut due = lock(&DEADLINE);
    loop {
        let left = due.as_ref().map(|(time, _)| time.saturating_duration_since(Instant::now()));
        if let Some((_, message)) = due.take_if(|_| left == Some(Duration::ZERO)) {
            process::detected(message + ", and was stopped");
        }
        due = due.wait(|due| {
            let waited = CHANGED.wait_timeout(due, left.unwrap_or(Duration::from_secs(3600)));
            waited.unwrap_or_else(PoisonError::into_inner).0
        });
    }
}
