//! Copies the streams of times and random numbers into the log, and out of it for a restart.
//!
//! The preloaded library in `crates/intercept/shim/host_inputs` writes and reads them, as files in the exchange folder.
//! Each has a header of four words (its calls, its entries, and the ID of its process), and then entries of two.

use crate::log::{Attachment, Log};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use warpguard_store::{Error, Result};

const FOLDER: &str = "host-inputs";
const HEADER: u64 = 32;
const ENTRY: u64 = 16;
/// The fourth part of a stream's name, if the stream holds a process ID.
const PROCESS_ID: &str = "15";

/// The name of a stream whose only entry is the job's monotonic clock when it was saved. A
/// restart's clock continues from there.
const JOB_CLOCK: &str = "0";
/// The file with the offset that this run adds to the machine's monotonic clock.
const CLOCK_OFFSET: &str = ".offset";

/// The machine's monotonic clock, in nanoseconds.
fn machine_clock() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only writes the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The word with this index in a file, or 0.
fn word_of(file: &File, index: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_at(&mut bytes, 8 * index).map(|_| u64::from_le_bytes(bytes))
}

/// New entries of one stream. In the log, it is `calls`, `first`, the name, a zero byte, and the entries.
struct Addition<'a> {
    name: &'a str,
    calls: u64,
    /// The number of the first entry.
    first: u64,
    entries: &'a [u8],
}

impl<'a> Addition<'a> {
    fn parse(data: &'a [u8]) -> Option<Addition<'a>> {
        let (calls, data) = data.split_first_chunk()?;
        let (first, data) = data.split_first_chunk()?;
        let (name, entries) = data.split_at(data.iter().position(|byte| *byte == 0)?);
        let name = str::from_utf8(name).ok().filter(|name| is_stream(name))?;
        let (calls, first) = (u64::from_le_bytes(*calls), u64::from_le_bytes(*first));
        (first < 1 << 40).then_some(Addition { name, calls, first, entries: &entries[1..] })
    }

    fn to_bytes(&self) -> Vec<u8> {
        [
            &self.calls.to_le_bytes(),
            &self.first.to_le_bytes(),
            self.name.as_bytes(),
            &[0],
            self.entries,
        ]
        .concat()
    }

    fn count(&self) -> u64 {
        self.first + self.entries.len() as u64 / ENTRY
    }
}

fn is_stream(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// Writes the streams that a run begins with. In a restart they come from `log`, the checkpoint's
/// log.
pub fn unpack(exchange: &Path, log: Option<Log>) -> Result<()> {
    let folder = exchange.join(FOLDER);
    fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
    let Some(mut log) = log else { return Ok(()) };
    while log.has_past() {
        match log.next_attachment()? {
            Some((Attachment::HostInputs, data)) => {
                let addition = Addition::parse(&data).ok_or_else(|| log.damaged())?;
                let path = folder.join(addition.name);
                let write = |file: File| {
                    let header = [addition.calls, addition.count(), 0, 0].map(u64::to_le_bytes);
                    file.write_all_at(header.as_flattened(), 0)?;
                    file.write_all_at(addition.entries, HEADER + ENTRY * addition.first)
                };
                let file = File::options().write(true).create(true).truncate(false).open(&path);
                file.and_then(write).map_err(Error::io(&path))?;
            }
            Some(_) => {}
            None => log.skip()?,
        }
    }
    let Ok(saved) = File::open(folder.join(JOB_CLOCK)) else { return Ok(()) };
    let offset = word_of(&saved, HEADER / 8 + 1).map(|time| time.wrapping_sub(machine_clock()));
    offset
        .and_then(|offset| fs::write(folder.join(CLOCK_OFFSET), offset.to_le_bytes()))
        .map_err(Error::io(&folder))
}

/// Tracks how much of each stream is in the log.
pub struct HostInputs {
    folder: PathBuf,
    /// For each stream, the calls and the entries that the log has.
    logged: HashMap<String, (u64, u64)>,
}

impl HostInputs {
    pub fn new(exchange: &Path) -> HostInputs {
        HostInputs { folder: exchange.join(FOLDER), logged: HashMap::new() }
    }

    /// Records that the log has this attachment.
    pub fn note(&mut self, data: &[u8]) {
        let addition = Addition::parse(data);
        self.logged.extend(
            addition.map(|addition| (addition.name.into(), (addition.calls, addition.count()))),
        );
    }

    /// Logs what all processes of the program have been given since the last call.
    pub fn add_to(&mut self, log: &mut Log) -> Result<()> {
        for entry in fs::read_dir(&self.folder).map_err(Error::io(&self.folder))? {
            let path = entry.map_err(Error::io(&self.folder))?.path();
            let Some(name) =
                path.file_name().and_then(|name| name.to_str()).filter(|name| is_stream(name))
            else {
                continue;
            };
            let data = self.addition(&path, name).map_err(Error::io(&path))?;
            self.note(&data);
            log.attach(Attachment::HostInputs, &data)?;
        }
        let offset = File::open(self.folder.join(CLOCK_OFFSET)).and_then(|file| word_of(&file, 0));
        let entry = [0, machine_clock().wrapping_add(offset.unwrap_or(0))].map(u64::to_le_bytes);
        let clock = Addition { name: JOB_CLOCK, calls: 1, first: 0, entries: entry.as_flattened() };
        log.attach(Attachment::HostInputs, &clock.to_bytes())
    }

    /// The attachment with a stream's entries that the log lacks. Empty if there are none.
    fn addition(&self, path: &Path, name: &str) -> io::Result<Vec<u8>> {
        let file = File::open(path)?;
        // The stream's thread may be running. It stores an entry before it counts the call.
        let (calls, count, pid) = (word_of(&file, 0)?, word_of(&file, 1)?, word_of(&file, 2)?);
        let (logged_calls, first) = self.logged.get(name).copied().unwrap_or_default();
        // A script keeps its real ID, which it passes to other programs.
        let is_others_id =
            name.split('-').nth(3) == Some(PROCESS_ID) && pid != u64::from(std::process::id());
        if calls <= logged_calls || is_others_id {
            return Ok(Vec::new());
        }
        let mut entries = vec![0; (ENTRY * count.saturating_sub(first)) as usize];
        file.read_exact_at(&mut entries, HEADER + ENTRY * first)?;
        let first_call = |entry: &[u8; ENTRY as usize]| u64::from_le_bytes(entry.as_chunks().0[0]);
        let counted = entries.as_chunks().0.partition_point(|entry| first_call(entry) < calls);
        Ok(Addition { name, calls, first, entries: &entries[..counted * ENTRY as usize] }
            .to_bytes())
    }
}
