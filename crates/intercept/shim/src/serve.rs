//! The one runtime, behind the one lock that puts all device work in order.

use crate::entry::{Code, INVALID, Status};
use crate::process::{self, lock, process, real};
use crate::{callbacks, checkpoint, cpu, gpu, locks, protection};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use warpguard_cuda::driver::code;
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

/// Does `work` after all that the program asked for before. The runtime starts at its first use.
pub fn serve<T>(work: impl FnOnce(&mut Runtime) -> Result<T>) -> Status<T> {
    healthy()?;
    callbacks::wait()?;
    enter(work)
}

/// The same, but gives the default while there is no runtime, and so nothing to do.
pub fn serve_if_started<T: Default>(work: impl FnOnce(&mut Runtime) -> Result<T>) -> Status<T> {
    if STARTED.load(SeqCst) { serve(work) } else { callbacks::wait().map(|()| T::default()) }
}

/// For a question that doesn't depend on the work before it, and touches no device.
pub fn consult<T: Default>(question: impl FnOnce(&Runtime) -> T) -> T {
    if healthy().is_err() {
        T::default()
    } else {
        lock(&RUNTIME).as_ref().map(question).unwrap_or_default()
    }
}

fn enter<T>(work: impl FnOnce(&mut Runtime) -> Result<T>) -> Status<T> {
    let arrival = checkpoint::Arrival::now();
    let mut slot = lock(&RUNTIME);
    healthy()?;
    let _floats = DefaultFloats::set();
    let _relaxed = real().map(gpu::Relaxed::new).transpose()?;
    let platform: Arc<dyn Platform> =
        if real().is_some() { gpu::attach()? } else { cpu::platform() };
    let runtime = slot.get_or_insert_with(|| start(platform));
    arrival.run(|| work(runtime)).map_err(|error| translate(runtime.explain(error)))
}

/// The program has waited for the device.
pub fn synchronized() -> Status {
    if STARTED.load(SeqCst) && !gpu::is_between_contexts() {
        serve(Runtime::synchronize)
    } else {
        callbacks::wait()
    }
}

/// Logs what the host may see at this point of the order, without waiting for callbacks.
pub fn before_callback() -> Status {
    if STARTED.load(SeqCst) && !gpu::is_between_contexts() {
        enter(Runtime::synchronize)
    } else {
        Ok(())
    }
}

/// Waits for launches that are still running, which the driver doesn't know to be the program's.
pub fn drain() -> Status {
    if STARTED.load(SeqCst) && !gpu::is_between_contexts() { enter(Runtime::drain) } else { Ok(()) }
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

fn supervisor() -> Option<Box<dyn Supervisor>> {
    let assignment = &process().assignment;
    let sole = || match warpguard_protocol::claim(&process().exchange) {
        Ok(true) => Ok(()),
        Ok(false) => Err("a second process of the program uses CUDA, and warpguard follows only \
                          one; give it the command of that one process"
            .to_owned()),
        Err(error) => Err(format!("{}: {error}", process().exchange.display())),
    };
    let supervisor = match &assignment.job.mode {
        Mode::Plain => return None,
        Mode::Record { path } => sole().and_then(|()| {
            let header =
                Header { command: assignment.command.clone(), device: Some(assignment.job.device) };
            let recorder = Recorder::create(path, &header).map_err(|error| error.to_string())?;
            Ok(Box::new(recorder) as Box<dyn Supervisor>)
        }),
        Mode::Trial { order } => {
            sole().and_then(|()| warpguard_fault::process_trial(order, protection::open_cpu()))
        }
        Mode::Protect { policy } => protection::protection(policy).map(|own| Box::new(own) as _),
        Mode::Checkpoint { asked, policy } => {
            sole().and_then(|()| checkpoint::supervisor(asked, policy.as_deref()))
        }
    };
    Some(supervisor.unwrap_or_else(|problem| process::fail(problem)))
}

/// From a thread that may have no context. The end of one has left nothing for the device to do.
fn aside(work: fn(&mut Runtime) -> Result<()>) -> Status {
    healthy()?;
    let mut slot = lock(&RUNTIME);
    healthy()?;
    let _floats = DefaultFloats::set();
    let _relaxed = real().map(gpu::Relaxed::new);
    slot.as_mut().map_or(Ok(()), work).map_err(translate)
}

/// Fails once a kernel has faulted.
pub fn between_calls() -> Status {
    aside(Runtime::between_calls)
}

extern "C" fn finish() {
    if !locks::any_held() {
        let _ = aside(Runtime::finish);
    }
}

extern "C" fn forked() {
    STICKY.store(code::NOT_INITIALIZED, SeqCst);
}

/// The program's error code. What isn't the program's to handle ends it.
fn translate(error: Error) -> Code {
    match error {
        Error::InvalidValue | Error::Device(device::Error::InvalidLaunch(_)) => INVALID,
        Error::AlreadyRegistered => Code(code::ALREADY_REGISTERED),
        Error::NotRegistered => Code(code::NOT_REGISTERED),
        Error::Driver(code) => Code(code),
        Error::Device(device::Error::OutOfMemory(_)) => {
            if matches!(process().assignment.job.mode, Mode::Trial { .. }) {
                _ = process().reporter.note(&warpguard_protocol::Note::OutOfMemory);
            }
            Code(code::OUT_OF_MEMORY)
        }
        Error::Device(device::Error::Fault { kind, message }) => {
            process::device_fault(|| message);
            let code = match kind {
                FaultKind::IllegalAddress => code::ILLEGAL_ADDRESS,
                FaultKind::MisalignedAddress => code::MISALIGNED_ADDRESS,
                FaultKind::IllegalInstruction => code::ILLEGAL_INSTRUCTION,
                FaultKind::StackOverflow => code::STACK_ERROR,
                FaultKind::Trap | FaultKind::Deadlock => code::LAUNCH_FAILED,
                FaultKind::Assert => code::ASSERT,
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

/// A program built with `-ffast-math` flushes subnormals, and one may change the rounding. Neither
/// may reach the CPU device's arithmetic, or a judge's.
pub struct DefaultFloats([u64; 8]);

#[link(name = "m")]
unsafe extern "C" {
    fn fegetenv(saved: *mut [u64; 8]) -> i32;
    fn fesetenv(saved: *const [u64; 8]) -> i32;
}

impl DefaultFloats {
    pub fn set() -> DefaultFloats {
        let mut saved = [0; 8];
        // SAFETY: a `fenv_t` has at most 32 bytes, and -1 is glibc's `FE_DFL_ENV`.
        unsafe {
            fegetenv(&mut saved);
            fesetenv(usize::MAX as _);
        }
        DefaultFloats(saved)
    }
}

impl Drop for DefaultFloats {
    fn drop(&mut self) {
        // SAFETY: it is what `fegetenv` stored.
        unsafe { fesetenv(&self.0) };
    }
}
