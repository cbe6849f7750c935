//! File names that identify the process that made the file, so that another process can tell
//! whether it has ended.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

/// A hash that is equal for processes that can see each other in `/proc`: those of one user, boot
/// and container.
static MACHINE: LazyLock<String> = LazyLock::new(|| {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let host = fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |data| data.ino());
    let user = fs::metadata("/proc/self").map_or(0, |data| data.uid());
    let all = [&boot, &host, &namespace.to_le_bytes()[..], &user.to_le_bytes()].concat();
    format!("{:012x}", twox_hash::XxHash3_64::oneshot(&all) >> 16)
});

/// What has become of the process that made a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Creator {
    ThisProcess,
    Running,
    Ended,
    /// It ran on another machine, in another container or as another user.
    Unknown,
}

/// The start time of a running process, or `None` if it has ended. Process IDs are reused, but an
/// ID with its start time is unique.
fn start_of(pid: u32) -> Option<String> {
    let stat = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18).map(str::to_owned)
}

/// The prefix for the names of this process's files of one `kind`. Any text may follow it.
pub(crate) fn prefix(kind: &str) -> String {
    let pid = std::process::id();
    format!("{kind}{}-{pid}-{}-", *MACHINE, start_of(pid).unwrap_or("0".into()))
}

/// The state of the process that made the file `name`. `None` if the name doesn't start with a
/// [`prefix`] of this kind.
pub(crate) fn creator(name: &str, kind: &str) -> Option<Creator> {
    let mut parts = name.strip_prefix(kind)?.splitn(4, '-');
    let (machine, pid, start) = (parts.next()?, parts.next()?.parse().ok()?, parts.next()?);
    let is_hash = machine.len() == MACHINE.len() && u64::from_str_radix(machine, 16).is_ok();
    parts.next().filter(|_| is_hash && start.parse::<u64>().is_ok())?;
    Some(match () {
        () if name.starts_with(&prefix(kind)) => Creator::ThisProcess,
        // A start time of 0 means that the file's creator couldn't read /proc.
        () if machine != *MACHINE || start == "0" => Creator::Unknown,
        () if start_of(pid).is_some_and(|actual| actual == start) => Creator::Running,
        () => Creator::Ended,
    })
}

/// The prefix of an earlier process that had this process's ID.
#[cfg(test)]
pub(crate) fn prefix_of_ended(kind: &str) -> String {
    format!("{kind}{}-{}-1-", *MACHINE, std::process::id())
}
