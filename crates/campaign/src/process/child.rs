//! Child processes that never outlive their use.

use super::relay::{self, Relay};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// Runs `command` to its end. It dies with this process, however that ends.
///
/// With a `limit`, it runs in a process group of its own, which is killed when the command or this
/// process ends or the time is up; the last gives `None`. Without, it stays in ours, and can use
/// the terminal.
pub fn run(command: &mut Command, limit: Option<Duration>) -> io::Result<Option<ExitStatus>> {
    bind(command);
    let Some(limit) = limit else { return command.status().map(Some) };
    let group = Group::new()?;
    let mut child = command.process_group(group.id()).spawn()?;
    let (sender, receiver) = mpsc::channel();
    let in_time = std::thread::scope(|scope| {
        scope.spawn(|| {
            await_end(&child);
            sender.send(())
        });
        let in_time = receiver.recv_timeout(limit).is_ok();
        drop(group);
        // It may have left the group.
        // SAFETY: the child has not been reaped, so the number still names it and no other.
        unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGKILL) };
        in_time
    });
    let status = child.wait()?;
    Ok(in_time.then_some(status))
}

/// As [`run`] with no limit, but a request to end is the command's to answer, as if the user had
/// started it.
pub fn run_in_front(command: &mut Command) -> io::Result<ExitStatus> {
    bind(command);
    let mut child = command.spawn()?;
    let relay = Relay::to(&child, &relay::ALL);
    await_end(&child);
    drop(relay);
    child.wait()
}

/// As [`run`] with no limit, but it is killed once `enough` says so, which gives `None`.
pub fn run_until(
    command: &mut Command,
    enough: impl Fn() -> bool,
) -> io::Result<Option<ExitStatus>> {
    bind(command);
    let mut child = command.spawn()?;
    let relay = Relay::to(&child, &[libc::SIGUSR2]);
    let is_killed = loop {
        let enough = enough();
        if has_ended(&child, libc::WNOHANG) {
            break false;
        } else if enough {
            child.kill()?;
            break true;
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    drop(relay);
    child.wait().map(|status| Some(status).filter(|_| !is_killed))
}

/// A process group that is killed when this is dropped, or when our process ends in any way. Its
/// leader only waits for our end of a pipe to close.
struct Group(Child);

impl Group {
    fn new() -> io::Result<Group> {
        let mut leader = Command::new("/bin/sh");
        leader.args(["-c", "read -r _; kill -s KILL 0"]).env_clear().process_group(0);
        leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Group)
    }

    fn id(&self) -> libc::pid_t {
        self.0.id() as libc::pid_t
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: the leader has not been reaped, so the number still names its group and no other.
        unsafe { libc::killpg(self.id(), libc::SIGKILL) };
        _ = self.0.wait();
    }
}

fn await_end(child: &Child) {
    while !has_ended(child, 0) {}
}

/// It is not reaped, so that its number stays its own. `flags` are those of `waitid`.
fn has_ended(child: &Child, flags: libc::c_int) -> bool {
    // SAFETY: all-zero is a valid `siginfo_t`, and `waitid` writes only to it.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        match libc::waitid(
            libc::P_PID,
            child.id(),
            &mut info,
            flags | libc::WEXITED | libc::WNOWAIT,
        ) {
            0 => info.si_pid() != 0,
            _ => io::Error::last_os_error().kind() != io::ErrorKind::Interrupted,
        }
    }
}

fn bind(command: &mut Command) {
    let die_with_parent = || {
        // SAFETY: this only sets an attribute of the calling process.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(die_with_parent) };
}
