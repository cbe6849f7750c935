//! Child processes that never outlive their use.

use super::relay::{self, Relay};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

/// Runs `command` to its end. It dies with this process, however that ends.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    tie_to_parent(command);
    command.status()
}

/// As [`run`], but signals are passed on to the command, as if the user had started it directly.
pub fn run_in_foreground(command: &mut Command) -> io::Result<ExitStatus> {
    tie_to_parent(command);
    let relay = Relay::new(command, &relay::ALL);
    let mut child = command.spawn()?;
    relay.to(child.id() as i32);
    await_end(&child);
    drop(relay);
    child.wait()
}

fn await_end(child: &Child) {
    while !has_ended(child) {}
}

/// Waits for the child to end, and returns `false` if the wait was interrupted. The child is not
/// reaped, so its process ID can't be reused yet.
fn has_ended(child: &Child) -> bool {
    // SAFETY: all-zero is a valid `siginfo_t`, and `waitid` writes only to it.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        match libc::waitid(libc::P_PID, child.id(), &mut info, libc::WEXITED | libc::WNOWAIT) {
            0 => info.si_pid() != 0,
            _ => io::Error::last_os_error().kind() != io::ErrorKind::Interrupted,
        }
    }
}

/// Makes the command's process die with this one.
fn tie_to_parent(command: &mut Command) {
    let die_with_parent = || {
        // SAFETY: this only sets an attribute of the calling process.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(die_with_parent) };
}
