//! Passes signals on to the program that runs in the foreground, which may have work to save.

use libc::{
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, c_void, sigaction, siginfo_t,
};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32};

/// The child's process ID; 0 until it has started.
static CHILD: AtomicI32 = AtomicI32::new(0);
/// A bit for each signal that has yet to be passed on.
static PENDING: AtomicU32 = AtomicU32::new(0);
/// A bit for each signal that warpguard was started to ignore, as `nohup` does with SIGHUP.
static IGNORED: AtomicU32 = AtomicU32::new(0);
/// The latest request to end; 0 if there was none.
static LATEST: AtomicI32 = AtomicI32::new(0);

/// The signals that ask a program to end, and then the two whose meaning it defines itself.
pub(super) const ALL: [c_int; 6] = [SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2];

/// The latest signal that asked warpguard to end and was left to a program to answer, if any.
pub fn relayed_signal() -> Option<i32> {
    Some(LATEST.load(Relaxed)).filter(|signal| *signal != 0)
}

/// Passes signals on while it exists. It holds their earlier actions, and restores them when
/// dropped.
pub(super) struct Relay(Vec<(c_int, sigaction)>);

extern "C" fn pass_on(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    if !matches!(signal, SIGUSR1 | SIGUSR2) && IGNORED.load(SeqCst) & 1 << signal == 0 {
        LATEST.store(signal, Relaxed);
    }
    // SAFETY: the kernel gives a valid `info`.
    let is_from_key =
        matches!(signal, SIGINT | SIGQUIT) && unsafe { (*info).si_code } == libc::SI_KERNEL;
    // The terminal sends Ctrl-C and Ctrl-\ to the whole process group, so a child that has started
    // has the signal already.
    if !is_from_key || CHILD.load(SeqCst) == 0 {
        PENDING.fetch_or(1 << signal, SeqCst);
        send_pending();
    }
}

fn send_pending() {
    let child @ 1.. = CHILD.load(SeqCst) else { return };
    let pending = PENDING.swap(0, SeqCst);
    for signal in ALL.into_iter().filter(|signal| pending & 1 << signal != 0) {
        // SAFETY: `kill` is allowed in a handler, and the child isn't reaped while the handler is set.
        unsafe { libc::kill(child, signal) };
    }
}

impl Relay {
    /// Starts catching `signals`. Call it before `command` starts, since that may signal this
    /// process at once. The relay must be dropped before the child is reaped.
    pub fn new(command: &mut Command, signals: &[c_int]) -> Relay {
        CHILD.store(0, SeqCst);
        let handle = |&signal: &c_int| {
            // SAFETY: all-zero is a valid `sigaction`, and the handler has the form that its flags say.
            unsafe {
                let [mut new, mut old]: [sigaction; 2] = std::mem::zeroed();
                new.sa_sigaction = pass_on as *const () as usize;
                new.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                sigaction(signal, std::ptr::null(), &mut old);
                IGNORED.fetch_or(u32::from(old.sa_sigaction == libc::SIG_IGN) << signal, SeqCst);
                sigaction(signal, &new, std::ptr::null_mut());
                (signal, old)
            }
        };
        let earlier: Vec<_> = signals.iter().map(handle).collect();
        // The child inherits the earlier actions, so it ignores the signals that warpguard was to
        // ignore.
        let for_child = earlier.clone();
        // SAFETY: `sigaction` is allowed between `fork` and `exec`.
        unsafe {
            command.pre_exec(move || {
                restore(&for_child);
                Ok(())
            })
        };
        Relay(earlier)
    }

    /// Names the child that gets the signals, including those that have come so far.
    pub fn to(&self, child: libc::pid_t) {
        CHILD.store(child, SeqCst);
        send_pending();
    }
}

fn restore(actions: &[(c_int, sigaction)]) {
    for (signal, old) in actions {
        // SAFETY: it is what the system gave us for this signal.
        unsafe { sigaction(*signal, old, std::ptr::null_mut()) };
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        restore(&self.0);
    }
}
