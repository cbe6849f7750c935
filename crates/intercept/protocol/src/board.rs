//! The words of memory that warpguard and a checkpointed program share. They carry requests to the
//! program, and its counts back.

use memmap2::MmapRaw;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// The words on a [`Board`].
#[derive(Debug, Clone, Copy)]
pub enum Word {
    /// Not 0 once the program has been asked to stop.
    Stop,
    /// Not 0 once the program has saved its checkpoint and stopped.
    Stopped,
    /// The ID of the process that uses the device, from its first call until it exits.
    DeviceProcess,
    /// Not 0 once the process that uses the device has exited with 0.
    Succeeded,
    /// Not 0 while a checkpoint is asked for.
    Save,
    Resumed,
    /// The number of device calls in the log.
    Calls,
    Checkpoints,
    /// The number of checkpoints taken inside a launch.
    MidKernel,
    /// 1 if the program stopped inside a launch, of which it has run a part.
    CutShort,
    LaunchesSkipped,
    BlocksSkipped,
    /// The number of slices that launches have run in. A launch that runs whole counts as one.
    Slices,
    LongestSliceNs,
}

/// A file of 64-bit words in the exchange folder, which each process maps.
pub struct Board(MmapRaw);

impl Board {
    /// Maps the board. The first process to open it creates it, filled with zeros.
    pub fn open(exchange: &Path) -> io::Result<Board> {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(exchange.join("board"))?;
        file.set_len(4096)?;
        MmapRaw::map_raw(&file).map(Board)
    }

    /// One word, for atomic access. This is safe to call from a signal handler.
    pub fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: the words lie inside the mapping, which is aligned and only accessed atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast::<u64>().add(word as usize)) }
    }

    pub fn get(&self, word: Word) -> u64 {
        self.word(word).load(Relaxed)
    }

    pub fn add(&self, word: Word, amount: u64) {
        self.word(word).fetch_add(amount, Relaxed);
    }

    /// Posts the request that a signal stands for: SIGTERM for a stop, or SIGUSR1 for a checkpoint.
    /// Returns false, and does nothing, for any other signal.
    pub fn post_signal(&self, signal: libc::c_int) -> bool {
        REQUESTS.contains(&signal) && {
            self.add(if signal == libc::SIGTERM { Word::Stop } else { Word::Save }, 1);
            true
        }
    }

    /// Blocks the request signals until [`release_signals`](Self::release_signals). Call it before
    /// any other thread is started.
    pub fn hold_signals() {
        mask_requests(libc::SIG_BLOCK);
    }

    /// Installs handlers that [post](Self::hear) the request signals on this board. A signal that
    /// the process already handles is left alone.
    pub fn install_signal_handlers(&'static self) {
        static SIGNAL_BOARD: AtomicPtr<Board> = AtomicPtr::new(std::ptr::null_mut());
        extern "C" fn handle(signal: libc::c_int) {
            // SAFETY: it was set before this handler was, to a board that lives for ever.
            unsafe { &*SIGNAL_BOARD.load(SeqCst) }.post_signal(signal);
        }
        SIGNAL_BOARD.store(std::ptr::from_ref(self).cast_mut(), SeqCst);
        for signal in REQUESTS {
            // SAFETY: all-zero is a valid `sigaction`, and the handler only adds to an atomic.
            unsafe {
                let mut old: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut old);
                if [libc::SIG_IGN, libc::SIG_DFL].contains(&old.sa_sigaction) {
                    libc::signal(signal, handle as extern "C" fn(_) as _);
                }
            }
        }
    }

    /// Ends [`hold_signals`](Self::hold_signals) for this thread, and for those that it starts.
    pub fn release_signals() {
        mask_requests(libc::SIG_UNBLOCK);
    }
}

const REQUESTS: [libc::c_int; 2] = [libc::SIGTERM, libc::SIGUSR1];

fn mask_requests(how: libc::c_int) {
    // SAFETY: all-zero is an empty set, and these calls use only that and this thread's mask.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        REQUESTS.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(how, &set, std::ptr::null_mut());
    }
}
