//! The words that warpguard and a checkpointed program share: requests one way, counts the other.

use memmap2::MmapRaw;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

#[derive(Debug, Clone, Copy)]
pub enum Word {
    /// Not 0 once the program is to stop, and once it has.
    Stop,
    Stopped,
    /// Not 0 once the process that uses the device has exited with 0.
    Succeeded,
    /// Not 0 while a checkpoint is asked for.
    Save,
    Resumed,
    Checkpoints,
    /// Those taken inside a launch.
    MidKernel,
    /// 1 if it stopped inside a launch, of which it has run a part.
    CutShort,
    LaunchesSkipped,
    BlocksSkipped,
    /// A launch that runs whole is one.
    Slices,
    LongestSliceNs,
}

pub struct Board(MmapRaw);

impl Board {
    /// The first to ask makes it, with zeros.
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

    /// A signal handler may use it.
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

    /// From now on, SIGTERM asks for a stop and SIGUSR1 for a checkpoint. A signal that the program
    /// handles itself is left to it.
    pub fn hear_signals(&'static self) {
        static HEARING: AtomicPtr<Board> = AtomicPtr::new(std::ptr::null_mut());
        extern "C" fn hear(signal: libc::c_int) {
            // SAFETY: it was set before this handler was, to a board that lives for ever.
            let board = unsafe { &*HEARING.load(SeqCst) };
            board.add(if signal == libc::SIGTERM { Word::Stop } else { Word::Save }, 1);
        }
        HEARING.store(std::ptr::from_ref(self).cast_mut(), SeqCst);
        for signal in [libc::SIGTERM, libc::SIGUSR1] {
            // SAFETY: all-zero is a valid `sigaction`, and the handler only adds to an atomic.
            unsafe {
                let mut old: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut old);
                if [libc::SIG_IGN, libc::SIG_DFL].contains(&old.sa_sigaction) {
                    libc::signal(signal, hear as extern "C" fn(_) as _);
                }
            }
        }
    }
}
