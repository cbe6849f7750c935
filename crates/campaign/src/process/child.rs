//! Child processes that never outlive their use.

use super::relay::{self, Relay};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

/// Runs `command` to its end. It dies with this process, however that ends.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    bind(command);
    command.status()
}

/// As [`run`], but a request to end is the command's to answer, as if the user had started it.
pub fn run_in_front(command: &mut Command) -> io::Result<ExitStatus> {
    bind(command);
    let relay = Relay::new(command, &relay::ALL);
    let mut child = command.spawn()?;
    relay.to(child.id() as i32);
    await_end(&child);
    drop(relay);
    child.wait()
}

/// As [`run`], but it is killed once `enough` says so, which gives `None`.
pub fn run_until(
    command: &mut Command,
    enough: impl Fn() -> bool,
) -> io::Result<Option<ExitStatus>> {
    bind(command);
    let relay = Relay::new(command, &[libc::SIGUSR2]);
    let mut child = command.spawn()?;
    relay.to(child.id() as i32);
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
