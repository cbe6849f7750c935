//! Sets up a protected run, and ends it when a launch is late.

use crate::process::{self, lock, process};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use warpguard_cpu::CpuDevice;
use warpguard_protect::{LiveProtection, OpenCpu, Policy, Protector, Summary};
use warpguard_protocol::Reporter;

/// When the launch that is running will be late, and what to say then.
static DUE: Mutex<Option<(Instant, String)>> = Mutex::new(None);
static CHANGED: Condvar = Condvar::new();
/// A launch that is only a little late ends by itself, and then its time is known.
const GRACE: Duration = Duration::from_millis(1);

pub fn open_cpu() -> OpenCpu {
    Box::new(|| Ok(Box::new(CpuDevice::with_mirrors(process().assignment.job.threads)?)))
}

pub fn protection(policy: &str) -> Result<LiveProtection, String> {
    let policy: Policy = serde_json::from_str(policy).map_err(|error| error.to_string())?;
    let (launcher, deadline) = (warpguard_protect::launcher(&policy), policy.deadline);
    let mut protector = Protector::new(policy, open_cpu()).map_err(|error| error.to_string())?;
    // The CPU device's memory lies in this process.
    if process::real().is_none() {
        protector.expect_outside_writes();
    }
    if let Some(deadline) = deadline {
        std::thread::Builder::new().spawn(watch).map_err(|error| error.to_string())?;
        protector.set_timer(move |late| {
            *lock(&DUE) = late.map(|message| (Instant::now() + deadline + GRACE, message));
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

/// The end of the process also ends its kernels.
fn watch() {
    let mut due = lock(&DUE);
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
