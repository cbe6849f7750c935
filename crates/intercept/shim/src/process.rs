//! The shim's settings in this process, and how it reports to warpguard and ends the program.

use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use warpguard_cuda::driver::Driver;
use warpguard_protocol::{Counter, DETECTED, ENDED, EXCHANGE, Mode, Note, Reporter, ShimConfig};

pub use crate::locks::lock;

pub struct Process {
    /// The folder that this process shares with warpguard.
    pub exchange: PathBuf,
    pub config: ShimConfig,
    /// The real driver; `None` on the CPU device.
    pub driver: Option<Arc<Driver>>,
    /// Whether warpguard's runtime does the device's work. False only in a plain run on a GPU,
    /// where the real driver does it all.
    pub serves: bool,
    /// Whether `WARPGUARD_TRACE` asks for each call to be printed.
    pub traces: bool,
    pub reporter: Reporter,
}

static PROCESS: OnceLock<Process> = OnceLock::new();

/// The settings, which are read at the first CUDA call. So a helper process that only inherits the
/// shim never starts it.
pub fn process() -> &'static Process {
    PROCESS.get_or_init(|| {
        // The hook ends the process, so that no panic on any thread can unwind into C.
        std::panic::set_hook(Box::new(|panic| fail(format!("the shim {panic}"))));
        // SAFETY: this runs once.
        unsafe { dlmalloc::enable_alloc_after_fork() };
        start().unwrap_or_else(|problem| fail(format!("the shim can't start: {problem}")))
    })
}

fn start() -> Result<Process, String> {
    let unset = || format!("{EXCHANGE} is not set; the program must pass it on to its children");
    let exchange = PathBuf::from(std::env::var_os(EXCHANGE).ok_or_else(unset)?);
    let problem = |error| format!("{}: {error}", exchange.display());
    let reporter = Reporter::create(&exchange).map_err(problem)?;
    let noted = |problem: String| {
        let _ = reporter.note(&Note::Failure(problem.clone()));
        problem
    };
    let config = ShimConfig::read(&exchange).map_err(problem).map_err(noted)?;
    let driver = config.driver.as_deref().map(Driver::load).transpose();
    let driver = driver.map_err(|error| noted(error.to_string()))?.map(Arc::new);
    Ok(Process {
        serves: driver.is_none() || config.job.mode != Mode::Plain,
        traces: std::env::var_os("WARPGUARD_TRACE").is_some_and(|value| value != "0"),
        exchange,
        config,
        driver,
        reporter,
    })
}

/// The real driver; `None` on the CPU device.
pub fn real_driver() -> Option<&'static Driver> {
    process().driver.as_deref()
}

/// Whether this process has memory at all these addresses.
pub fn is_mapped(Range { start, end }: Range<u64>) -> bool {
    // SAFETY: `msync` takes any range, and with `MS_ASYNC` it only checks it.
    unsafe {
        let first = start - start % libc::sysconf(libc::_SC_PAGESIZE) as u64;
        first < 1 << 63 && libc::msync(first as _, (end - first) as usize, libc::MS_ASYNC) == 0
    }
}

/// Prints one line on standard error, with a single write.
pub fn print_line(message: &str) {
    let _ = std::io::stderr().write_all(format!("warpguard: {message}\n").as_bytes());
}

/// The counter for launches of `name`. `uncovered` is the reason why they aren't covered, if they
/// aren't.
pub fn counter(name: &str, uncovered: Option<&str>) -> Counter {
    let counter = uncovered.map(|reason| process().reporter.uncovered(name, reason));
    counter
        .unwrap_or(Ok(Counter::COVERED))
        .unwrap_or_else(|error| fail(format!("reporting: {error}")))
}

/// Counts one launch. The arguments are those of [`counter`].
pub fn count(name: &str, uncovered: Option<&str>) {
    process().reporter.count(counter(name, uncovered));
}

/// Reports the first fault of the program's own kernels. A protected program is ended, since it
/// might ignore the error and go on with wrong data.
pub fn device_fault(message: impl FnOnce() -> String) {
    static SEEN: AtomicBool = AtomicBool::new(false);
    if !SEEN.swap(true, Ordering::Relaxed) {
        report(Note::DeviceFault, message());
        if process().config.job.mode.is_protected() {
            exit(DETECTED)
        }
    }
}

/// Ends the program, because warpguard itself has failed.
pub fn fail(message: String) -> ! {
    report(Note::Failure, message);
    exit(ENDED)
}

/// Ends the program, because it needs what warpguard lacks.
pub fn unsupported(message: String) -> ! {
    report(Note::Unsupported, message);
    exit(ENDED)
}

/// Ends the program, because going on might give it wrong data.
pub fn detected(message: String) -> ! {
    report(Note::Detected, message);
    exit(DETECTED)
}

/// Sends a message to warpguard, which prints it. The shim prints it too if sending fails or calls
/// are traced.
fn report(note: fn(String) -> Note, message: String) {
    let process = PROCESS.get();
    let noted =
        process.is_some_and(|process| process.reporter.note(&note(message.clone())).is_ok());
    if !noted || process.is_some_and(|process| process.traces) {
        print_line(&message);
    }
}

/// Flushes the program's buffered output. Use it only just before the process ends.
pub fn flush_output() {
    unsafe extern "C" {
        /// Unlike `fflush(NULL)`, it doesn't wait for a thread that is reading a stream.
        fn fcloseall() -> i32;
    }
    // SAFETY: glibc leaves the streams open, and only takes their buffers away.
    unsafe { fcloseall() };
}

/// Ends the process without running the program's exit handlers.
pub fn exit(code: i32) -> ! {
    flush_output();
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(code) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_heap_and_the_stack_are_mapped_and_numbers_are_not() {
        let is_mapped = |address: u64| super::is_mapped(address..address.saturating_add(1));
        let heap = Box::new([0u8; 3]);
        assert!(is_mapped(&raw const heap[1] as u64) && is_mapped(&raw const heap as u64));
        assert!(![8, u64::MAX, 1.5f64.to_bits()].into_iter().any(is_mapped));
    }
}
