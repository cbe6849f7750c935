//! Gives one command exclusive use of a folder, also on cluster file systems that have no locks.
//!
//! Without locks, each command puts a marker file with its process tag into the folder, and then
//! looks for the markers of other commands. Two commands that start at once may both give up, but
//! they never both go on.

use crate::process_tag::{self, Creator};
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use tempfile::TempPath;

/// The name of the file that [`lock`] makes.
pub const LOCK: &str = "lock";
const MARKER: &str = ".warpguard-lock-";
/// A marker's content changes this often, which shows other machines that its command is running.
const HEARTBEAT: Duration = Duration::from_secs(1);
const MISSED_HEARTBEATS: u32 = 20;

/// Locks a folder until the file is closed. `None` if another process has it. Where the file system has
/// no locks, this keeps nobody out.
pub fn lock(folder: &Path) -> io::Result<Option<File>> {
    let file = File::options().append(true).create(true).open(folder.join(LOCK))?;
    Ok((!matches!(file.try_lock(), Err(TryLockError::WouldBlock))).then_some(file))
}

/// Whether the file system of this file has both `flock` and the record locks that SQLite takes.
///
/// Closing a file drops all of a process's record locks on it. So this opens one only the first time
/// that it is asked about a file system, which must be before any such lock is taken there.
pub fn has_locks(file: &Path) -> io::Result<bool> {
    static KNOWN: Mutex<BTreeMap<u64, bool>> = Mutex::new(BTreeMap::new());
    let (mut known, device) =
        (KNOWN.lock().unwrap_or_else(PoisonError::into_inner), file.metadata()?.dev());
    if let Some(answer) = known.get(&device) {
        return Ok(*answer);
    }
    let file = File::open(file)?;
    // SAFETY: all-zero is a valid `flock`, which asks about a read lock on the whole file.
    let has_record_locks = unsafe {
        let mut request: libc::flock = std::mem::zeroed();
        libc::fcntl(file.as_raw_fd(), libc::F_GETLK, &raw mut request) == 0
    };
    let has_flock = !matches!(file.try_lock_shared(), Err(TryLockError::Error(_)));
    Ok(*known.entry(device).or_insert(has_record_locks && has_flock))
}

/// Exclusive use of a folder, until this value is dropped.
pub struct Claim {
    _lock: File,
    /// Dropping the sender ends the heartbeat.
    _marker: Option<(TempPath, mpsc::Sender<()>)>,
}

/// Like [`lock`], but also excludes others on a file system without locks. Returns `None` if
/// another process has the folder.
pub fn claim(folder: &Path) -> io::Result<Option<Claim>> {
    let Some(_lock) = lock(folder)? else { return Ok(None) };
    if has_locks(&folder.join(LOCK))? {
        return Ok(Some(Claim { _lock, _marker: None }));
    }
    let prefix = process_tag::prefix(MARKER);
    let (file, path) = tempfile::Builder::new().prefix(&prefix).tempfile_in(folder)?.into_parts();
    // Other users must see the heartbeat.
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    let (alive, stopped) = mpsc::channel();
    std::thread::spawn(move || {
        let beats = (1u64..)
            .take_while(|_| stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout));
        for beat in beats {
            _ = file.write_all_at(&beat.to_le_bytes(), 0).and_then(|()| file.sync_data());
        }
    });
    let claim = Claim { _lock, _marker: Some((path, alive)) };
    Ok((!is_marked_by_another(folder)).then_some(claim))
}

/// Whether another command has claimed a folder that has no locks. The markers of commands that
/// have ended are removed. For a marker from another machine, finding that out takes 20 s.
pub fn is_marked_by_another(folder: &Path) -> bool {
    is_marked(folder, HEARTBEAT)
}

fn is_marked(folder: &Path, heartbeat: Duration) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().any(|entry| {
        let is_running = match process_tag::creator(&entry.file_name().to_string_lossy(), MARKER) {
            None | Some(Creator::ThisProcess) => return false,
            Some(Creator::Running) => true,
            Some(Creator::Ended) => false,
            Some(Creator::Unknown) => is_beating(&entry.path(), heartbeat),
        };
        if !is_running {
            _ = fs::remove_file(entry.path());
        }
        is_running
    })
}

/// Whether a marker's content changes within [`MISSED_HEARTBEATS`]. Its modification time can't
/// tell, since the clocks of two machines may differ.
fn is_beating(marker: &Path, heartbeat: Duration) -> bool {
    let Ok(first) = fs::read(marker) else { return false };
    let mut later = (0..MISSED_HEARTBEATS).map_while(|_| {
        std::thread::sleep(heartbeat);
        fs::read(marker).ok()
    });
    later.any(|content| content != first)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    #[test]
    fn a_lock_has_one_holder() {
        let folder = tempfile::tempdir().unwrap();
        let first = claim(folder.path()).unwrap();
        assert!(first.is_some() && claim(folder.path()).unwrap().is_none());
        drop(first);
        assert!(claim(folder.path()).unwrap().is_some());
    }

    #[test]
    fn another_machines_marker_counts_while_it_changes() {
        let (folder, done) = (tempfile::tempdir().unwrap(), AtomicBool::new(false));
        let marker = folder.path().join(format!("{MARKER}0123456789ab-7-7-x"));
        let file = File::create(&marker).unwrap();
        let while_changing = std::thread::scope(|scope| {
            scope.spawn(|| {
                for beat in (1u64..).take_while(|_| !done.load(Relaxed)) {
                    file.write_all_at(&beat.to_le_bytes(), 0).unwrap();
                    std::thread::sleep(Duration::from_millis(5));
                }
            });
            (is_marked(folder.path(), HEARTBEAT / 4), done.store(true, Relaxed)).0
        });
        assert!(while_changing && !is_marked(folder.path(), Duration::ZERO) && !marker.exists());
    }
}
