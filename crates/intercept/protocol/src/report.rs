//! What the shim reports to warpguard. It is written as it happens, so it is complete however the
//! program ends.
//!
//! Each process has a file of counters, which it maps and bumps without a system call, and a file
//! of notes, to which it appends a line at a time.

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

pub const PREFIX: &str = "process-";
pub const RESTARTED: &str = "process-restarted";
pub const HEAD: &str = "process-head";
const COUNTERS: usize = 1 << 16;
/// Counts the counters in use. It lies in the mapping so that a forked process shares it.
const TAKEN: Counter = Counter(COUNTERS - 1);
/// Which of the two status files holds the latest complete line, plus 1; 0 before the first.
const STATUS: Counter = Counter(COUNTERS - 2);
const TALLIES: Range<usize> = COUNTERS - 4096..STATUS.0;

/// What happened in a run, summed over its processes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// All launches, covered or not.
    pub launches: u64,
    /// The launches that weren't covered, sorted by name and then by reason.
    pub uncovered: Vec<Uncovered>,
    /// The launches that CUDA refused, by their kernel's mangled name. They are not among `launches`.
    #[serde(default)]
    pub refused: BTreeMap<String, u64>,
    /// Whether the program called the shim at all.
    pub reached: bool,
    /// Whether the program went on from a checkpoint of the checkpoint library.
    pub restarted: bool,
    /// Whether the program was one of the checkpoint library's heads, which launch nothing.
    #[serde(default)]
    pub head: bool,
    /// One of the program's own kernels faulted.
    pub device_fault: Option<String>,
    /// In a trial, a call failed since the device had too little memory.
    #[serde(default)]
    pub out_of_memory: bool,
    /// The program needs an instruction or a call that warpguard lacks, and was ended.
    pub unsupported: Option<String>,
    /// warpguard itself failed, and ended the program.
    pub failure: Option<String>,
    /// Protection found a fault that it couldn't correct, and ended the program.
    pub detected: Option<String>,
    /// Kernels that a checkpoint can't interrupt, with the reason.
    pub uninterrupted: Vec<(String, String)>,
    pub remarks: Vec<String>,
    /// The latest [status](Reporter::set_status) of each process that has one, and its
    /// [tallies](Reporter::set_tally) up to the last that isn't 0.
    pub statuses: Vec<(Vec<u8>, Vec<u64>)>,
}

/// The launches of one kernel that weren't covered for one reason.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uncovered {
    /// A kernel's mangled name, or the name of a driver call.
    pub name: String,
    pub reason: String,
    pub launches: u64,
}

/// One line in a process's file of notes. Each adds to the [`Report`]'s field of the like name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Note {
    Uncovered {
        counter: usize,
        name: String,
        reason: String,
    },
    Uninterrupted {
        name: String,
        reason: String,
    },
    /// A launch of this kernel has failed before it began.
    Refused(String),
    Remark(String),
    DeviceFault(String),
    OutOfMemory,
    Unsupported(String),
    Failure(String),
    Detected(String),
}

/// Counts one kind of launch. Its number comes from [`Reporter::uncovered`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Counter(pub usize);

impl Counter {
    pub const COVERED: Counter = Counter(0);
}

/// Writes one process's part of the report.
pub struct Reporter {
    counters: MmapRaw,
    notes: File,
    path: PathBuf,
    statuses: Mutex<[Option<File>; 2]>,
    known: Mutex<HashMap<(String, String), Counter>>,
}

impl Reporter {
    pub fn create(exchange: &Path) -> io::Result<Reporter> {
        let mut number = 0;
        let (notes, path) = loop {
            let path = exchange.join(format!("{PREFIX}{number}.notes"));
            match File::options().append(true).create_new(true).open(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
                other => break (other?, path),
            }
        };
        let file = File::create_new(path.with_extension("counters"))?;
        file.set_len(8 * COUNTERS as u64)?;
        let (counters, (statuses, known)) = (MmapRaw::map_raw(&file)?, Default::default());
        Ok(Reporter { counters, notes, path, statuses, known })
    }

    /// Makes [`Report::read`] wait for the end of this process, which may outlive the one that
    /// warpguard started.
    pub fn keep_reader_waiting(&self) {
        lock(&self.notes, libc::F_WRLCK);
    }

    pub fn note(&self, note: &Note) -> io::Result<()> {
        let mut line = serde_json::to_vec(note)?;
        line.push(b'\n');
        (&self.notes).write_all(&line)
    }

    /// Replaces the one line that gives the process's status. Two files are written in turn, so the
    /// previous line stays complete until the new one is.
    pub fn set_status(&self, mut line: Vec<u8>) -> io::Result<()> {
        let mut files = self.statuses.lock().unwrap_or_else(PoisonError::into_inner);
        let side = self.word(STATUS).load(Ordering::Relaxed) % 2;
        let file = match &mut files[side as usize] {
            Some(file) => file,
            none => none.insert(File::create(self.path.with_extension(format!("status{side}")))?),
        };
        line.push(b'\n');
        file.write_all_at(&line, 0)?;
        self.word(STATUS).store(side + 1, Ordering::Relaxed);
        Ok(())
    }

    /// Stores a number that changes too often to go in the status. An index beyond the first few
    /// thousand is ignored.
    pub fn set_tally(&self, index: usize, value: u64) {
        TALLIES
            .clone()
            .nth(index)
            .inspect(|&at| self.word(Counter(at)).store(value, Ordering::Relaxed));
    }

    /// The counter for launches of `name` that aren't covered for this reason.
    pub fn uncovered(&self, name: &str, reason: &str) -> io::Result<Counter> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (name.to_owned(), reason.to_owned());
        if let Some(&counter) = known.get(&key) {
            return Ok(counter);
        }
        let counter = 1 + self.word(TAKEN).fetch_add(1, Ordering::Relaxed) as usize;
        if counter >= TALLIES.start {
            return Err(io::Error::other("too many different kernels are not covered"));
        }
        self.note(&Note::Uncovered { counter, name: key.0.clone(), reason: key.1.clone() })?;
        known.insert(key, Counter(counter));
        Ok(Counter(counter))
    }

    pub fn count(&self, counter: Counter) {
        self.word(counter).fetch_add(1, Ordering::Relaxed);
    }

    fn word(&self, counter: Counter) -> &AtomicU64 {
        // SAFETY: counters lie inside the mapping, which is aligned and only accessed atomically.
        unsafe { AtomicU64::from_ptr(self.counters.as_mut_ptr().cast::<u64>().add(counter.0)) }
    }
}

/// Waits for a lock on the whole file. Unlike `flock`'s, a forked process doesn't inherit it.
fn lock(file: &File, kind: libc::c_int) {
    // SAFETY: all-zero is a valid `flock`, which covers the whole file, and `fcntl` only reads it.
    let try_lock = || unsafe {
        let request = libc::flock { l_type: kind as _, ..std::mem::zeroed() };
        libc::fcntl(file.as_raw_fd(), libc::F_SETLKW, &request)
    };
    while try_lock() != 0 && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted {}
}

impl Report {
    /// Sums the reports of all processes of the run. It waits for those that have called
    /// [`Reporter::keep_reader_waiting`].
    pub fn read(exchange: &Path) -> io::Result<Report> {
        let notes = |number| File::open(exchange.join(format!("{PREFIX}{number}.notes"))).ok();
        (0..).map_while(notes).for_each(|file| lock(&file, libc::F_RDLCK));
        let [restarted, head] = [RESTARTED, HEAD].map(|marker| exchange.join(marker).exists());
        let mut report = Report { restarted, head, ..Report::default() };
        let mut uncovered = BTreeMap::<_, u64>::new();
        for number in 0.. {
            let path = exchange.join(format!("{PREFIX}{number}.notes"));
            let Some(notes) = read_if_there(&path)? else { break };
            let counters = read_if_there(&path.with_extension("counters"))?.unwrap_or_default();
            let count = |at| counters.as_chunks().0.get(at).copied().map_or(0, u64::from_ne_bytes);
            report.reached = true;
            report.launches += count(Counter::COVERED.0);
            // A process that is killed can leave half a line.
            for line in notes.split_inclusive(|&byte| byte == b'\n').filter(|l| l.ends_with(b"\n"))
            {
                match serde_json::from_slice(line)? {
                    Note::Uncovered { counter, name, reason } => {
                        report.launches += count(counter);
                        *uncovered.entry((name, reason)).or_default() += count(counter);
                    }
                    Note::Uninterrupted { name, reason } => {
                        report.uninterrupted.push((name, reason))
                    }
                    Note::Refused(name) => *report.refused.entry(name).or_default() += 1,
                    Note::Remark(text) => report.remarks.push(text),
                    Note::DeviceFault(text) => _ = report.device_fault.get_or_insert(text),
                    Note::OutOfMemory => report.out_of_memory = true,
                    Note::Unsupported(text) => _ = report.unsupported.get_or_insert(text),
                    Note::Failure(text) => _ = report.failure.get_or_insert(text),
                    Note::Detected(text) => _ = report.detected.get_or_insert(text),
                }
            }
            if let Some(side) = count(STATUS.0).checked_sub(1) {
                let status = fs::read(path.with_extension(format!("status{side}")))?;
                let line = status.split(|&byte| byte == b'\n').next().unwrap_or_default();
                let end = TALLIES.clone().rfind(|&at| count(at) != 0).map_or(0, |last| last + 1);
                report.statuses.push((line.into(), (TALLIES.start..end).map(count).collect()));
            }
        }
        report.uncovered = (uncovered.into_iter().filter(|(_, launches)| *launches > 0))
            .map(|((name, reason), launches)| Uncovered { name, reason, launches })
            .collect();
        Ok(report)
    }
}

fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_add_up_and_half_a_line_is_ignored() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(Report::read(folder.path()).unwrap(), Report::default());
        for failure in ["first", "second"] {
            let reporter = Reporter::create(folder.path()).unwrap();
            reporter.count(Counter::COVERED);
            reporter.count(reporter.uncovered("k", "no PTX").unwrap());
            reporter.uncovered("never launched", "no PTX").unwrap();
            reporter.note(&Note::Failure(failure.into())).unwrap();
            for status in ["the longest", "longer", failure] {
                reporter.set_status(status.into()).unwrap();
            }
            reporter.set_tally(1, 7);
            (&reporter.notes).write_all(b"{\"Unsupp").unwrap();
        }
        let uncovered = vec![Uncovered { name: "k".into(), reason: "no PTX".into(), launches: 2 }];
        let failure = Some("first".into());
        let statuses = vec![("first".into(), vec![0, 7]), ("second".into(), vec![0, 7])];
        let expected = Report {
            launches: 4,
            uncovered,
            reached: true,
            failure,
            statuses,
            ..Report::default()
        };
        assert_eq!(Report::read(folder.path()).unwrap(), expected);
    }
}
