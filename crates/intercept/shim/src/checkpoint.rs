//! Sets up a checkpointed run, and attends to it while the program is busy on the host.

use crate::driver::unmodelled;
use crate::process::{self, process};
use crate::{protection, serve};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;
use warpguard_protocol::{Board, Checkpointing, Mode, Note, Word};
use warpguard_restart::{Checkpointer, Surroundings};
use warpguard_runtime::Supervisor;

static BOARD: OnceLock<Board> = OnceLock::new();
const LOOK_EVERY: Duration = Duration::from_millis(5);
/// The program's calls that have added to the log and returned.
static FINISHED_CALLS: AtomicU64 = AtomicU64::new(0);
static THREADS_HAVE_RACED: AtomicBool = AtomicBool::new(false);

pub fn supervisor(
    asked: &Checkpointing,
    policy: Option<&str>,
) -> Result<Box<dyn Supervisor>, String> {
    let exchange = &process().exchange;
    let board = Board::open(exchange).map_err(|error| error.to_string())?;
    let board = BOARD.get_or_init(|| board);
    board.hear_signals();
    board.add(Word::DeviceProcess, std::process::id().into());
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { on_exit(ended, std::process::id() as usize) };
    let protection = policy.map(protection::protection).transpose()?;
    let threads = process().assignment.job.threads;
    let checkpointer = Checkpointer::new(
        asked,
        protection,
        Surroundings { exchange, board, threads, note, obstacle },
    )?;
    let watch = move || {
        loop {
            std::thread::sleep(LOOK_EVERY);
            // After a kernel's fault nothing may be saved, and the latest checkpoint stands.
            if serve::between_calls().is_err() && board.get(Word::Stop) > 0 {
                suspend();
            }
        }
    };
    std::thread::Builder::new().spawn(watch).map_err(|error| error.to_string())?;
    Ok(Box::new(checkpointer))
}

fn obstacle() -> Option<&'static str> {
    let Mode::Checkpoint { asked, .. } = &process().assignment.job.mode else { return None };
    if THREADS_HAVE_RACED.load(SeqCst) {
        Some(
            "two of its threads have called CUDA at the same time, and a restart must make the calls in the same order; \
             make them from one thread, or in a fixed order",
        )
    } else if unmodelled::any() && asked.stateless.is_none() {
        Some(
            "it has mapped device memory itself or from another process, which no checkpoint has; take that memory \
             from cudaMalloc, or give --stateless if kernels keep nothing in it",
        )
    } else {
        None
    }
}

/// Notices a call that had to wait for another thread's, where both are in the log. Chance decides their order.
pub struct Arrival(u64);

impl Arrival {
    /// Comes before the runtime's lock is taken.
    pub fn now() -> Arrival {
        Arrival(FINISHED_CALLS.load(SeqCst))
    }

    /// `call` runs under that lock.
    pub fn run<T>(self, call: impl FnOnce() -> T) -> T {
        let logged = || BOARD.get().map_or(0, |board| board.get(Word::Calls));
        let (before, result) = (logged(), call());
        if logged() != before && FINISHED_CALLS.fetch_add(1, SeqCst) != self.0 {
            THREADS_HAVE_RACED.store(true, SeqCst);
        }
        result
    }
}

/// For an answer that depends on timing or on other programs: in a restart, it is the one that the first run got.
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
    let is_checkpointed = matches!(process().assignment.job.mode, Mode::Checkpoint { .. });
    is_checkpointed.then(|| *REPEAT).flatten().map_or(answer, |repeat| repeat(answer))
}

/// The same for a time in milliseconds.
pub fn repeatable_time(time: f32) -> f32 {
    f32::from_bits(repeatable(time.to_bits().into()) as u32)
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(i32, usize), argument: usize) -> i32;
}

/// A script around the program may hide how that has ended.
extern "C" fn ended(code: i32, process: usize) {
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

/// The checkpoint is complete. The program waits to be killed, since its end would end the other ranks of an
/// MPI job before they have saved, and would let a script around it go on.
pub fn suspend() -> ! {
    process::flush_output();
    BOARD.get().inspect(|board| board.add(Word::Stopped, 1));
    loop {
        std::thread::park();
    }
}
