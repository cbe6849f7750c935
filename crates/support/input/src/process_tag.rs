//! Names that tell which process made a file, so that another can see whether that one has ended.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

/// Equal for processes that can see each other in `/proc`: those of one user, boot and container.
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
pub(crate) enum Maker {
    Us,
    Running,
    Ended,
    /// It ran on another machine, in another container or as another user.
    Unknown,
}

/// When a process that is running has started. With that, its number is unique.
fn start_of(pid: u32) -> Option<String> {
    let stat = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18).map(str::to_owned)
}

/// How the names of this process's files of one `kind` start. Anything may follow.
pub(crate) fn prefix(kind: &str) -> String {
    let pid = std::process::id();
    format!("{kind}{}-{pid}-{}-", *MACHINE, start_of(pid).unwrap_or("0".into()))
}

/// `None` unless the name starts with a [`prefix`] of this kind.
pub(crate) fn maker(name: &str, kind: &str) -> Option<Maker> {
    let mut parts = name.strip_prefix(kind)?.splitn(4, '-');
    let (machine, pid, start) = (parts.next()?, parts.next()?.parse().ok()?, parts.next()?);
    let is_hash = machine.len() == MACHINE.len() && u64::from_str_radix(machine, 16).is_ok();
    parts.next().filter(|_| is_hash && start.parse::<u64>().is_ok())?;
    Some(match () {
        () if name.starts_with(&prefix(kind)) => Maker::Us,
        // A start of 0 means that the maker couldn't read /proc.
        () if machine != *MACHINE || start == "0" => Maker::Unknown,
        () if start_of(pid).is_some_and(|own| own == start) => Maker::Running,
        () => Maker::Ended,
    })
}

/// The prefix of a process that has had our number, and has ended.
#[cfg(test)]
pub(crate) fn prefix_of_ended(kind: &str) -> String {
    format!("{kind}{}-{}-1-", *MACHINE, std::process::id())
}
