//! Sets up a checkpointed run. A background thread serves requests to save or stop while the
//! program is busy on the host.

use crate::entry::Status;
use crate::process::{self, process};
use crate::{foreign_memory, protection};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;
use warpguard_protocol::{Board, Checkpointing, Mode, Note, Word};
use warpguard_restart::{Checkpointer, ProcessContext};
use warpguard_runtime::Supervisor;

static BOARD: OnceLock<Board> = OnceLock::new();
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How many of the program's calls have added to the checkpoint's log and returned.
static FINISHED_CALLS: AtomicU64 = AtomicU64::new(0);
static THREADS_HAVE_RACED: AtomicBool = AtomicBool::new(false);

/// Creates the checkpointer and starts the background thread. That thread calls `between_calls`,
/// which must give the checkpointer a turn, and fail once a kernel has faulted.
pub fn supervisor(
    settings: &Checkpointing,
    policy: Option<&str>,
    between_calls: fn() -> Status,
) -> Result<Box<dyn Supervisor>, String> {
    let exchange = &process().exchange;
    let board = Board::open(exchange).map_err(|error| error.to_string())?;
    let board = BOARD.get_or_init(|| board);
    board.install_signal_handlers();
    board.add(Word::DeviceProcess, std::process::id().into());
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { on_exit(report_exit, std::process::id() as usize) };
    let protection = policy.map(protection::protection).transpose()?;
    let threads = process().config.job.threads;
    let checkpointer = Checkpointer::new(
        settings,
        protection,
        ProcessContext { exchange, board, threads, note, obstacle },
    )?;
    let watch = move || {
        loop {
            std::thread::sleep(POLL_INTERVAL);
            // After a kernel's fault nothing may be saved, so a request to stop keeps the latest
            // checkpoint.
            if between_calls().is_err() && board.get(Word::Stop) > 0 {
                suspend();
            }
        }
    };
    std::thread::Builder::new().spawn(watch).map_err(|error| error.to_string())?;
    Ok(Box::new(checkpointer))
}

/// Why the program can no longer be checkpointed, or `None` if it can.
fn obstacle() -> Option<&'static str> {
    let Mode::Checkpoint { asked: settings, .. } = &process().config.job.mode else { return None };
    if THREADS_HAVE_RACED.load(SeqCst) {
        Some(
            "two of its threads have called CUDA at the same time, and a restart must make the calls in the same order; \
             make them from one thread, or in a fixed order",
        )
    } else if foreign_memory::any() && settings.stateless.is_none() {
        Some(
            "it has mapped device memory itself or from another process, which no checkpoint has; take that memory \
             from cudaMalloc, or give --stateless if kernels keep nothing in it",
        )
    } else {
        None
    }
}

/// Detects two logged calls from different threads that overlap in time. Chance decides their
/// order, so a restart could not repeat it.
pub struct RaceCheck(u64);

impl RaceCheck {
    /// Notes the start of a call. This must come before the runtime's lock is taken.
    pub fn begin() -> RaceCheck {
        RaceCheck(FINISHED_CALLS.load(SeqCst))
    }

    /// Runs `call` under the runtime's lock. If it adds to the log, and another logged call has
    /// finished since [`begin`](Self::begin), the two have raced.
    pub fn run<T>(self, call: impl FnOnce() -> T) -> T {
        let logged = || BOARD.get().map_or(0, |board| board.get(Word::Calls));
        let (before, result) = (logged(), call());
        if logged() != before && FINISHED_CALLS.fetch_add(1, SeqCst) != self.0 {
            THREADS_HAVE_RACED.store(true, SeqCst);
        }
        result
    }
}

/// Zeroes the stack that a call has used. What it left there would become the padding of later kernels'
/// parameters, and may look like pointers to pinned memory. A restart runs no kernels, so it would find
/// other such pointers, and make other calls.
#[inline(never)]
pub fn clear_stack() {
    std::hint::black_box(&mut [0u8; 12 << 10]);
}

/// Makes an answer that depends on timing or on other programs repeatable. A restart gets the value
/// that the first run got, and any other run gets `answer`.
pub fn repeatable(answer: u64) -> u64 {
    static REPEAT: LazyLock<Option<extern "C" fn(u64) -> u64>> = LazyLock::new(|| {
        // SAFETY: where that library is preloaded, its function has this type.
        unsafe {
            std::mem::transmute(libc::dlsym(
                libc::RTLD_DEFAULT,
                c"warpguard_repeat_device_answer".as_ptr(),
            ))
        }
    });
    let is_checkpointed = matches!(process().config.job.mode, Mode::Checkpoint { .. });
    is_checkpointed.then(|| *REPEAT).flatten().map_or(answer, |repeat| repeat(answer))
}

/// [`repeatable`] for a time in milliseconds.
pub fn repeatable_time(time: f32) -> f32 {
    f32::from_bits(repeatable(time.to_bits().into()) as u32)
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(i32, usize), argument: usize) -> i32;
}

/// Reports the exit of the process that uses the device, since a script around it may hide its exit
/// code. A forked child inherits this handler, and reports nothing.
extern "C" fn report_exit(code: i32, process: usize) {
    if let Some(board) = BOARD.get().filter(|_| process == std::process::id() as usize) {
        board.add(Word::Succeeded, (code == 0).into());
        board.word(Word::DeviceProcess).store(0, SeqCst);
    }
}

fn note(note: Note) {
    process()
        .reporter
        .note(&note)
        .unwrap_or_else(|error| process::fail(format!("reporting: {error}")));
}

/// Reports that the checkpoint is complete, and waits to be killed. Exiting would end the other
/// ranks of an MPI job before they have saved, and would let a script around the program go on.
pub fn suspend() -> ! {
    process::flush_output();
    BOARD.get().inspect(|board| board.add(Word::Stopped, 1));
    loop {
        std::thread::park();
    }
}
