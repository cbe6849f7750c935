//! Passes signals on to the program that runs in front, which may have work to save.

use libc::{
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, c_void, sigaction, siginfo_t,
};
use std::process::Child;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

static CHILD: AtomicI32 = AtomicI32::new(0);
static LATEST: AtomicI32 = AtomicI32::new(0);

/// Requests to end, and then the signals that mean what the program says they do.
pub(super) const ALL: [c_int; 6] = [SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2];

/// The latest request to end that was left to a program.
pub fn relayed_signal() -> Option<i32> {
    Some(LATEST.load(Relaxed)).filter(|signal| *signal != 0)
}

/// Holds what the signals did before.
pub(super) struct Relay(Vec<(c_int, sigaction)>);

extern "C" fn pass_on(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    if !matches!(signal, SIGUSR1 | SIGUSR2) {
        LATEST.store(signal, Relaxed);
    }
    // SAFETY: the kernel gives a valid `info`, `kill` is allowed in a handler, and the child isn't
    // reaped while the handler is set.
    unsafe {
        // A key's signal goes to the whole group, so the child has it already.
        if !(matches!(signal, SIGINT | SIGQUIT) && (*info).si_code == libc::SI_KERNEL) {
            libc::kill(CHILD.load(Relaxed), signal);
        }
    }
}

impl Relay {
    /// It must be dropped before the child is reaped.
    pub fn to(child: &Child, signals: &[c_int]) -> Relay {
        CHILD.store(child.id() as i32, Relaxed);
        let handle = |&signal: &c_int| {
            // SAFETY: all-zero is a valid `sigaction`, and the handler has the form that its flags say.
            unsafe {
                let [mut new, mut old]: [sigaction; 2] = std::mem::zeroed();
                new.sa_sigaction = pass_on as *const () as usize;
                new.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                sigaction(signal, &new, &mut old);
                (signal, old)
            }
        };
        Relay(signals.iter().map(handle).collect())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        for (signal, old) in &self.0 {
            // SAFETY: it is what the system gave us for this signal.
            unsafe { sigaction(*signal, old, std::ptr::null_mut()) };
        }
    }
}
