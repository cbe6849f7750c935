//! Ends a program whose kernel waits for something that can't happen.
//!
//! The runtime does all work in the order of its calls. A kernel that waits for later work on another
//! stream, or for the host while the host waits for it, therefore never ends. Nothing tells such a
//! kernel from a slow one, so a limit on time applies wherever that could be the cause.

use crate::handles::Function;
use crate::process::{self, lock, process};
use crate::serve;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};
use warpguard_cuda::driver::Handle;
use warpguard_protocol::Mode;
use warpguard_runtime::Runtime;

const VARIABLE: &str = "WARPGUARD_WAIT_LIMIT";
const DEFAULT_SECONDS: f64 = 30.0;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const NO_STREAM: Handle = Handle::MAX;

/// The first kernel that may wait for something and may still be running, and its stream.
static KERNEL: Mutex<Option<Arc<Function>>> = Mutex::new(None);
static STREAM: AtomicUsize = AtomicUsize::new(NO_STREAM);
/// Work on another stream is queued behind that kernel.
static BLOCKS_OTHER_WORK: AtomicBool = AtomicBool::new(false);
/// The host is in the call that launches such a kernel, and might otherwise release it.
static BLOCKS_HOST: AtomicBool = AtomicBool::new(false);
static HAS_STREAMS: AtomicBool = AtomicBool::new(false);
/// How many waits have begun and how many have ended.
static WAITS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub fn note_new_stream() {
    HAS_STREAMS.store(true, Relaxed);
}

/// Takes note of any work that the program gives to a stream.
pub fn note_work(stream: Handle) {
    if ![NO_STREAM, stream].contains(&STREAM.load(Relaxed)) {
        BLOCKS_OTHER_WORK.store(true, Relaxed);
    }
}

/// Calls `launch`, which launches this kernel.
pub fn launching<T>(
    function: &Arc<Function>,
    stream: Handle,
    shares_host_memory: bool,
    launch: impl FnOnce() -> T,
) -> T {
    if !function.kernel.may_poll() {
        return launch();
    } else if STREAM.load(Relaxed) == NO_STREAM {
        static STARTED: Once = Once::new();
        STARTED.call_once(start);
        *lock(&KERNEL) = Some(function.clone());
        STREAM.store(stream, Relaxed);
    }
    BLOCKS_HOST.store(shares_host_memory || stream != 0 || HAS_STREAMS.load(Relaxed), Relaxed);
    let result = launch();
    BLOCKS_HOST.store(false, Relaxed);
    result
}

/// Notes that no launch is running.
pub fn note_idle() {
    STREAM.store(NO_STREAM, Relaxed);
    BLOCKS_OTHER_WORK.store(false, Relaxed);
}

/// Calls `wait`, which may wait for the device.
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    WAITS[0].fetch_add(1, Relaxed);
    let result = wait();
    WAITS[1].fetch_add(1, Relaxed);
    result
}

fn start() {
    let seconds = std::env::var(VARIABLE).map_or(Ok(DEFAULT_SECONDS), |text| text.parse());
    let Some(limit) = seconds.ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
    else {
        process::unsupported(format!("{VARIABLE} must be a number of seconds, or 0 for no limit"));
    };
    // A trial's kernels have limits of their own, and reaching one is its outcome.
    if !limit.is_zero() && !matches!(process().config.job.mode, Mode::Trial { .. }) {
        let spawned = std::thread::Builder::new().spawn(move || watch(limit));
        spawned.unwrap_or_else(|error| process::fail(format!("no thread for a watchdog: {error}")));
    }
}

fn watch(limit: Duration) {
    let (mut latest, mut since) = (0, Instant::now());
    let mut last_call = Instant::now();
    while since.elapsed() < limit + POLL_INTERVAL {
        std::thread::sleep(POLL_INTERVAL);
        let [begun, ended] = [0, 1].map(|index| WAITS[index].load(Relaxed));
        let is_suspect = BLOCKS_HOST.load(Relaxed) || BLOCKS_OTHER_WORK.load(Relaxed);
        if latest != ended || begun != ended {
            last_call = Instant::now();
        } else if last_call.elapsed() >= limit {
            require_no_polled_flag(limit);
            last_call = Instant::now();
        }
        if std::mem::replace(&mut latest, ended) != ended || begun <= ended || !is_suspect {
            since = Instant::now();
        }
    }
    let name =
        lock(&KERNEL).as_ref().map(|function| warpguard_ptx::plain_name(&function.kernel.name));
    process::unsupported(format!(
        "`{}` or a kernel after it has not ended within {limit:?}. It may be waiting for the host or \
         for later work on another stream, and warpguard runs all work in the order of its calls; \
         order it with events instead. If it is only slow, set {VARIABLE} to more seconds, or to 0",
        name.unwrap_or_default()
    ))
}

/// Ends a program that has made no call for this long, if it may be polling for what a kernel has
/// written to the copy of a flag.
fn require_no_polled_flag(limit: Duration) {
    if serve::is_working() && serve::query_runtime(Runtime::has_unfetched_flag) {
        process::unsupported(format!(
            "a kernel without PTX has written a few bytes of mapped host memory, which the host sees \
             at its next wait for the device, and the program has made no call for {limit:?}. If it \
             polls that memory, set WARPGUARD_SHARE_PINNED=1"
        ));
    }
}
