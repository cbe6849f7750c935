//! The journal on disk. The field names are the stored format, which `docs/formats.md` describes.

use super::appended::Range;
use super::{FOLDER, at};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use twox_hash::XxHash3_64;

pub const VERSION: u32 = 1;
pub const ENTRIES: &str = "entries";
pub const RANGES: &str = "ranges";
/// The file that shows how long the run has lived. It is rewritten at each [`HEARTBEAT`] while the
/// program runs, and has the text [`CLOSED`] once the program has ended.
pub const ALIVE: &str = "alive";
pub const CLOSED: &str = "closed";
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// The first line of the file [`ENTRIES`].
#[derive(Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    pub command: Vec<String>,
    /// Linux's ID for this boot of this machine.
    pub boot: String,
}

/// One later line of the file [`ENTRIES`]: the state of a path before a change.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// The time of the change, in nanoseconds since 1970. It orders the entries of several ranks.
    pub time: u64,
    pub path: Name,
    pub before: Before,
    /// Whether the run was given the file open, as by `>>`.
    pub is_stream: bool,
}

/// A path, which is relative if it lies below the working folder, so that the job can move.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

/// What was at a path before the program changed it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Before {
    Nothing,
    Folder {
        mode: u32,
    },
    /// The file `copy-N` beside the entries has its content, where N is the entry's number. A hard link has no hash.
    File {
        inode: u64,
        hash: Option<u64>,
    },
    /// A large file that the program has replaced without reading it. It is put back filled with zeros.
    Unread(Attributes),
    /// The same file or folder, with these attributes.
    Attributes(Attributes),
    /// The same file, without the appended ranges that have this entry's number.
    Shorter {
        is_new: bool,
        /// Whether a process outside the program wrote the ranges, so that others may have written
        /// among them.
        is_shared: bool,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub len: u64,
    pub modified: SystemTime,
}

impl Attributes {
    pub fn of(data: &std::fs::Metadata) -> io::Result<Attributes> {
        // An earlier time can't be stored.
        let modified = data.modified()?.max(SystemTime::UNIX_EPOCH);
        Ok(Attributes { mode: data.mode(), len: data.len(), modified })
    }
}

impl Before {
    /// Whether undoing replaces all that is at the path.
    pub fn is_whole(self) -> bool {
        !matches!(self, Before::Shorter { .. } | Before::Attributes(_))
    }
}

impl Name {
    pub fn of(path: &Path, working_folder: &Path) -> Name {
        let bytes =
            path.strip_prefix(working_folder).unwrap_or(path).as_os_str().as_bytes().to_vec();
        String::from_utf8(bytes).map_or_else(|error| Name::Bytes(error.into_bytes()), Name::Text)
    }

    pub fn path(&self, working_folder: &Path) -> PathBuf {
        match self {
            Name::Text(text) => working_folder.join(text),
            Name::Bytes(bytes) => working_folder.join(OsString::from_vec(bytes.clone())),
        }
    }
}

/// Linux's ID for this boot of this machine; empty if it can't be read.
pub fn boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// The path of the saved file for the entry with this number.
pub fn copy_in(journal: &Path, entry: usize) -> PathBuf {
    journal.join(format!("copy-{entry}"))
}

/// Encodes one line of [`ENTRIES`]: the hash of the value's JSON, a space, and that JSON.
pub fn line(value: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_string(value).expect("it has only plain fields");
    format!("{:016x} {json}\n", XxHash3_64::oneshot(json.as_bytes())).into_bytes()
}

/// Decodes one line of [`ENTRIES`]. `None` if it is damaged.
fn parse<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    let (hash, json) = str::from_utf8(line).ok()?.trim_end().split_once(' ')?;
    let is_whole = u64::from_str_radix(hash, 16) == Ok(XxHash3_64::oneshot(json.as_bytes()));
    serde_json::from_str(json).ok().filter(|_| is_whole)
}

pub fn hash_of(file: &Path) -> io::Result<u64> {
    let mut reader = BufReader::with_capacity(1 << 20, std::fs::File::open(file)?);
    let mut hasher = XxHash3_64::new();
    while let part @ [_, ..] = reader.fill_buf()? {
        hasher.write(part);
        let len = part.len();
        reader.consume(len);
    }
    Ok(hasher.finish())
}

fn damaged(path: &Path) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged", path.display()))
}

/// The journal of a run that is over.
pub struct Stored {
    pub command: Vec<String>,
    /// The checkpoint's folder, which holds the journal's.
    pub(super) folder: PathBuf,
    pub(super) entries: Vec<Entry>,
    pub(super) ranges: Vec<Range>,
    /// A file that was changed after this time was not changed by the run.
    pub(super) end: SystemTime,
    /// Whether the machine may have failed before the latest changes to `ranges` were on disk.
    pub(super) may_lag: bool,
}

impl Stored {
    pub fn exists(folder: &Path) -> bool {
        folder.join(FOLDER).join(ENTRIES).exists()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Reads the journal in a checkpoint's folder, and checks its copies.
    pub fn read(folder: &Path) -> io::Result<Stored> {
        let journal = folder.join(FOLDER);
        let read = |name| std::fs::read(journal.join(name)).map_err(at(&journal.join(name)));
        let (text, path) = (read(ENTRIES)?, journal.join(ENTRIES));
        // An unfinished last line is ignored, since its change was never made.
        let mut lines =
            text.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        let header: Header = lines.next().and_then(parse).ok_or_else(|| damaged(&path))?;
        if header.version > VERSION {
            let problem = format!("it has version {}; use a newer warpguard", header.version);
            return Err(at(&path)(io::Error::other(problem)));
        }
        let entries: Vec<Entry> =
            lines.map(parse).collect::<Option<_>>().ok_or_else(|| damaged(&path))?;
        for (number, entry) in entries.iter().enumerate() {
            let copy = copy_in(&journal, number);
            if let Before::File { hash, .. } = entry.before {
                copy.symlink_metadata().map_err(at(&copy))?;
                if hash.is_some() && hash != hash_of(&copy).ok() {
                    return Err(damaged(&copy));
                }
            }
        }
        let ranges =
            Range::parse_all(&read(RANGES)?).ok_or_else(|| damaged(&journal.join(RANGES)))?;
        let is_closed = read(ALIVE)? == CLOSED.as_bytes();
        let end = journal.join(ALIVE).metadata()?.modified()?;
        Ok(Stored {
            command: header.command,
            folder: folder.to_owned(),
            entries,
            ranges,
            end: if is_closed { end } else { end + 3 * HEARTBEAT },
            may_lag: !is_closed && header.boot != boot(),
        })
    }
}
