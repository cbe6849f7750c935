//! The process's one [`Runtime`], behind the lock that puts all device work in one order.

use crate::constants::*;
use crate::entry::{Code, INVALID, Status};
use crate::floats::DefaultFloats;
use crate::process::{self, lock, process, real_driver};
use crate::{callbacks, checkpoint, cpu, gpu, locks, protection, watchdog};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use warpguard_device::{self as device, FaultKind};
use warpguard_protocol::Mode;
use warpguard_recording::Header;
use warpguard_runtime::{Error, Platform, Recorder, Result, Runtime, Stop, Supervisor};

static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);
static STARTED: AtomicBool = AtomicBool::new(false);
/// The error that every call gives from now on, or 0.
static STICKY: AtomicI32 = AtomicI32::new(0);

/// Fails once a kernel has faulted, and in a forked process, as CUDA does.
pub fn healthy() -> Status {
    crate::entry::status(STICKY.load(SeqCst))
}

/// Runs `work` after all that the program has asked for before. The runtime starts at its first
/// use.
pub fn serve<T>(work: impl FnOnce(&mut Runtime) -> Result<T>) -> Status<T> {
    healthy()?;
    callbacks::wait()?;
    enter(work)
}

/// As [`serve`], but if the runtime has not started, `work` is skipped and the result is the
/// default.
pub fn serve_if_started<T: Default>(work: impl FnOnce(&mut Runtime) -> Result<T>) -> Status<T> {
    if STARTED.load(SeqCst) { serve(work) } else { callbacks::wait().map(|()| T::default()) }
}

/// Asks the runtime a question that needs neither the device nor earlier work to be done. The
/// answer is the default before the runtime has started, and after a fault.
pub fn query_runtime<T: Default>(question: impl FnOnce(&Runtime) -> T) -> T {
    if healthy().is_err() {
        T::default()
    } else {
        lock(&RUNTIME).as_ref().map(question).unwrap_or_default()
    }
}

/// As [`serve`], but doesn't wait for pending callbacks.
fn enter<T>(work: impl FnOnce(&mut Runtime) -> Result<T>) -> Status<T> {
    let race_check = checkpoint::RaceCheck::begin();
    let mut locked = lock(&RUNTIME);
    healthy()?;
    let _floats = DefaultFloats::set();
    let _relaxed = real_driver().map(gpu::RelaxedCapture::new).transpose()?;
    let platform: Arc<dyn Platform> =
        if real_driver().is_some() { gpu::attach()? } else { cpu::platform() };
    let runtime = locked.get_or_insert_with(|| start(platform));
    let outcome = watchdog::waiting(|| race_check.run(|| work(runtime)));
    if matches!(process().config.job.mode, Mode::Checkpoint { .. }) {
        checkpoint::clear_stack();
    }
    if !runtime.is_busy() {
        watchdog::note_idle();
    }
    outcome.map_err(|error| translate(runtime.explain(error)))
}

/// Whether the runtime has started, and has a context to work in.
pub fn is_working() -> bool {
    STARTED.load(SeqCst) && !gpu::is_between_contexts()
}

/// Runs `work` if the runtime [is working](is_working), without a wait for pending callbacks.
pub fn if_working(work: impl FnOnce(&mut Runtime) -> Result<()>) -> Status {
    if is_working() { enter(work) } else { Ok(()) }
}

/// Tells the runtime that the program has waited for the device.
pub fn synchronized() -> Status {
    if is_working() { serve(Runtime::synchronize) } else { callbacks::wait() }
}

/// Waits for launches that the runtime has left running. The real driver doesn't know that they
/// belong to the program's streams.
pub fn drain() -> Status {
    if_working(Runtime::drain)
}

fn start(platform: Arc<dyn Platform>) -> Runtime {
    let runtime = Runtime::new(platform, supervisor());
    // SAFETY: the handlers are plain functions of a library that is never unloaded. The driver and
    // the CUDA runtime have registered theirs by now, so ours runs while both still work.
    unsafe {
        libc::atexit(finish);
        libc::pthread_atfork(None, None, Some(forked));
    }
    STARTED.store(true, SeqCst);
    let mut runtime = runtime
        .unwrap_or_else(|error| process::fail(format!("the device can't be set up: {error}")));
    if std::env::var_os("WARPGUARD_SHARE_PINNED").is_some_and(|value| value != "0") {
        runtime.share_all_pinned_memory();
    }
    runtime
}

/// The supervisor that the job's mode calls for; `None` in a plain run.
fn supervisor() -> Option<Box<dyn Supervisor>> {
    let config = &process().config;
    let claim_run = || match warpguard_protocol::claim(&process().exchange) {
        Ok(true) => Ok(()),
        Ok(false) => Err("a second process of the program uses CUDA, and warpguard follows only \
                          one; give it the command of that one process"
            .to_owned()),
        Err(error) => Err(format!("{}: {error}", process().exchange.display())),
    };
    let supervisor = match &config.job.mode {
        Mode::Plain => return None,
        Mode::Record { path } => claim_run().and_then(|()| {
            let header =
                Header { command: config.command.clone(), device: Some(config.job.device) };
            let recorder = Recorder::create(path, &header).map_err(|error| error.to_string())?;
            Ok(Box::new(recorder) as Box<dyn Supervisor>)
        }),
        Mode::Trial { order } => {
            claim_run().and_then(|()| warpguard_fault::process_trial(order, protection::open_cpu()))
        }
        Mode::Protect { policy } => protection::protection(policy).map(|live| Box::new(live) as _),
        Mode::Checkpoint { asked: settings, policy } => claim_run()
            .and_then(|()| checkpoint::supervisor(settings, policy.as_deref(), between_calls)),
    };
    Some(supervisor.unwrap_or_else(|problem| process::fail(problem)))
}

/// Runs `work` if the runtime has started, from a thread that may have no context. No context is
/// attached: if the device's has ended, the device has nothing left to do.
pub fn run_without_context(work: impl FnOnce(&mut Runtime) -> Result<()>) -> Status {
    healthy()?;
    let mut locked = lock(&RUNTIME);
    healthy()?;
    let _floats = DefaultFloats::set();
    let _relaxed = real_driver().map(gpu::RelaxedCapture::new);
    watchdog::waiting(|| locked.as_mut().map_or(Ok(()), work)).map_err(translate)
}

/// Gives the supervisor a turn while the program is in no CUDA call. Fails once a kernel has
/// faulted.
fn between_calls() -> Status {
    run_without_context(Runtime::between_calls)
}

extern "C" fn finish() {
    if !locks::any_held() {
        let _ = run_without_context(Runtime::finish);
    }
}

extern "C" fn forked() {
    STICKY.store(CUDA_ERROR_NOT_INITIALIZED, SeqCst);
}

/// Converts a runtime error to the code that the program gets. An error that isn't the program's to
/// handle ends the process.
fn translate(error: Error) -> Code {
    match error {
        Error::InvalidValue | Error::Device(device::Error::InvalidLaunch(_)) => INVALID,
        Error::AlreadyRegistered => Code(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
        Error::NotRegistered => Code(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED),
        Error::Driver(code) => Code(code),
        Error::Device(device::Error::OutOfMemory(_)) => {
            if matches!(process().config.job.mode, Mode::Trial { .. }) {
                _ = process().reporter.note(&warpguard_protocol::Note::OutOfMemory);
            }
            Code(CUDA_ERROR_OUT_OF_MEMORY)
        }
        Error::Device(device::Error::Fault { kind, message }) => {
            process::device_fault(|| message);
            let code = match kind {
                FaultKind::IllegalAddress => CUDA_ERROR_ILLEGAL_ADDRESS,
                FaultKind::MisalignedAddress => CUDA_ERROR_MISALIGNED_ADDRESS,
                FaultKind::IllegalInstruction => CUDA_ERROR_ILLEGAL_INSTRUCTION,
                FaultKind::StackOverflow => CUDA_ERROR_HARDWARE_STACK_ERROR,
                FaultKind::Trap | FaultKind::Deadlock => CUDA_ERROR_LAUNCH_FAILED,
                FaultKind::Assert => CUDA_ERROR_ASSERT,
            };
            STICKY.store(code, SeqCst);
            Code(code)
        }
        Error::Device(device::Error::Unsupported(message))
        | Error::Stop(Stop::Refused(message)) => process::unsupported(message),
        Error::Stop(Stop::Detected(message)) => process::detected(message),
        Error::Stop(Stop::Device(error)) => translate(error.into()),
        Error::Device(device::Error::Unavailable(message) | device::Error::Failed(message))
        | Error::Stop(Stop::Failed(message)) => process::fail(message),
        Error::Stop(Stop::Suspended) => checkpoint::suspend(),
        Error::Stop(Stop::Done) => process::exit(0),
    }
}
