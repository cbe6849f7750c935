//! Keeps other processes from adding to a file while a restart takes bytes out of it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

/// A file that others have open is taken to have no writer if it hasn't changed for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(200);
/// How long to wait for another writer to stop.
const MAX_WAIT: Duration = Duration::from_secs(3);
/// The `fcntl` command that chooses a lease's signal. The `libc` crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// Takes a write lease, and returns whether that succeeded. Only the sole user of a file gets one,
/// and others then wait in `open` until the file is closed.
fn take_lease(file: &File) -> bool {
    // SAFETY: these calls take and give only numbers. SIGURG, which announces such an `open`, is ignored by default.
    unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0
    }
}

/// Opens the file once nobody else is writing to it. It must not be opened again until it is closed.
pub fn open_alone(path: &Path) -> io::Result<File> {
    let (file, began) = (File::options().read(true).write(true).open(path)?, Instant::now());
    let (mut len, mut since) = (file.metadata()?.len(), began);
    while !take_lease(&file) {
        let data = file.metadata()?;
        if data.len() != len {
            (len, since) = (data.len(), Instant::now());
        }
        let is_old = data.modified()?.elapsed().is_ok_and(|age| age > MAX_WAIT);
        // The lock keeps out another job's restart. Some file systems have no locks.
        if (is_old || since.elapsed() > QUIET_PERIOD)
            && !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock))
        {
            break;
        }
        if began.elapsed() > MAX_WAIT {
            return Err(io::Error::other(
                "another process keeps writing to this file or has locked it, so the job's earlier output \
                 can't be taken out; restart when that process has ended, or move the file away",
            ));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(file)
}
