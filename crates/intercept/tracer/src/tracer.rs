//! Follows a program and all its processes and threads, from its start to their end.

use crate::calls::{self, Call, Purpose};
use crate::tracee::{Registers, Tracee};
use crate::{Error, Result};
use libc::{SIGKILL, SIGSTOP, SIGTRAP, c_int, pid_t};
use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Time is counted in waits of this length, so it stands still while we are suspended.
const TICK: Duration = Duration::from_millis(10);
/// How long the program's other processes may go on after it, as a `tee` does to finish its file.
const GRACE: Duration = Duration::from_secs(1);
const SYSCALL_STOP: c_int = SIGTRAP | 0x80;
const OPTIONS: c_int = libc::PTRACE_O_EXITKILL
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK;

/// What to do with the program's calls. An error ends the program before its call runs.
pub trait Handler: Send {
    const PURPOSE: Purpose;
    /// Whether other threads' calls are held back while the handler waits for the end of one call.
    const ONE_CALL_AT_A_TIME: bool = false;
    /// What the handler keeps from the start of a call to its end.
    type Pending;

    /// Called before a call runs. If it returns `Some`, [`leave`](Self::leave) is called
    /// afterwards.
    fn enter(
        &mut self,
        tracee: Tracee,
        call: Call,
        registers: Registers,
    ) -> Result<Option<Self::Pending>>;

    fn leave(&mut self, _: Tracee, _: Self::Pending, _: Registers) -> Result<()> {
        Ok(())
    }

    /// Called when a process has executed a new program.
    fn executed(&mut self, tracee: Tracee);

    /// Offers the handler a signal that was sent from outside the program. If it returns true, the
    /// program doesn't get the signal.
    fn takes_signal(&mut self, _signal: c_int) -> bool {
        false
    }

    /// Called when a thread could not access a mapped file at this address.
    fn bus_error(&mut self, _: Tracee, _address: u64) -> Result<()> {
        Ok(())
    }

    /// Whether the program has exceeded a limit other than time, and must be killed.
    fn is_over_limit(&self) -> bool {
        false
    }
}

/// How a traced program has ended.
pub struct Termination {
    /// The exit status of its first process. `None` if we killed that at a limit.
    pub status: Option<ExitStatus>,
    /// Whether one of its processes died of a signal that is sent by others, such as `SIGKILL`.
    pub was_killed: bool,
}

/// The state of the command's own process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Root {
    Starting,
    Running(pid_t),
    /// It has ended, but other processes of the program are still running.
    Ended,
}

/// A `must_end` for [`trace`] that ends the program after `limit`, or shortly after its first
/// process has ended.
pub fn time_limit(limit: Duration) -> impl FnMut(Root) -> bool {
    let (mut left, mut grace) = (limit, GRACE);
    move |root| {
        let left = if root == Root::Ended { &mut grace } else { &mut left };
        *left = left.saturating_sub(TICK);
        left.is_zero()
    }
}

#[derive(Default)]
struct Threads {
    live: HashSet<pid_t>,
    /// Whether we are killing all threads, including any that start from now on.
    killing: bool,
}

fn lock(threads: &Mutex<Threads>) -> MutexGuard<'_, Threads> {
    threads.lock().unwrap_or_else(PoisonError::into_inner)
}

fn kill(pid: pid_t) {
    // SAFETY: it takes only numbers. A thread is listed only until we have reaped it.
    unsafe { libc::kill(pid, SIGKILL) };
}

fn kill_all(threads: &Mutex<Threads>) {
    let mut threads = lock(threads);
    threads.killing = true;
    threads.live.iter().copied().for_each(kill);
}

/// Runs `command` until all its processes have ended, or until `must_end` returns true; that is
/// asked every 10 ms. No process of the program outlives this call, or our process.
pub fn trace<H: Handler>(
    command: &mut Command,
    handler: &mut H,
    mut must_end: impl FnMut(Root) -> bool,
) -> Result<Termination> {
    // LeakSanitizer traces its own process, and fails if it can't.
    let mut options = std::env::var_os("LSAN_OPTIONS").unwrap_or_default();
    options.push(":detect_leaks=0");
    command.env("LSAN_OPTIONS", options);
    let (threads, (root_sender, root_states)) = (&Mutex::default(), mpsc::channel());
    std::thread::scope(|scope| {
        // A thread of its own has no other children to wait for.
        let tracer = scope.spawn(move || {
            let root = start(command, H::PURPOSE)?;
            _ = root_sender.send(Root::Running(root));
            let (unstarted, calls, waiting, known) = Default::default();
            let (progress, stops_at_entry) = (Progress::Forked, None);
            Tracer {
                handler,
                threads,
                root,
                progress,
                unstarted,
                calls,
                waiting,
                known,
                stops_at_entry,
            }
            .follow(root_sender)
        });
        let mut root = Root::Starting;
        loop {
            match root_states.recv_timeout(TICK) {
                Ok(state) => root = state,
                Err(RecvTimeoutError::Timeout) if must_end(root) => kill_all(threads),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Forks the child that executes `command`, and returns its ID. The child first stops, so that we
/// can set our options. If anything fails, it exits with the error's number.
///
/// `Command::spawn` can't serve: it waits for the `execve`, at which the filter waits for us.
fn start(command: &mut Command, purpose: Purpose) -> Result<pid_t> {
    let mut filter = calls::filter(purpose);
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the child makes system calls and allocates, which glibc allows after `fork`, and it
    // never returns. `program` outlives its use.
    unsafe {
        let pid = libc::fork();
        if pid != 0 {
            return if pid > 0 { Ok(pid) } else { Err(Error::Folder(io::Error::last_os_error())) };
        }
        let (zero, one, mode) = (0u64, 1u64, u64::from(libc::SECCOMP_MODE_FILTER));
        libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL as u64);
        let install = || libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) == 0;
        let give_up_setuid = || libc::prctl(libc::PR_SET_NO_NEW_PRIVS, one, zero, zero, zero) == 0;
        let be_traced = || libc::ptrace(libc::PTRACE_TRACEME, 0, zero, zero) == 0;
        let is_ready = (be_traced() || enter_user_namespace().is_ok() && be_traced())
            && (install() || give_up_setuid() && install())
            && libc::raise(SIGSTOP) == 0;
        let error = if is_ready { command.exec() } else { io::Error::last_os_error() };
        libc::_exit(error.raw_os_error().unwrap_or(libc::EINVAL))
    }
}

/// With Yama's `ptrace_scope` 2, a tracer needs `CAP_SYS_PTRACE`. We have that in a user namespace which
/// our child has made. The child keeps its user and group there.
fn enter_user_namespace() -> io::Result<()> {
    // SAFETY: these calls take and give only numbers.
    let (user, group, entered) =
        unsafe { (libc::geteuid(), libc::getegid(), libc::unshare(libc::CLONE_NEWUSER)) };
    if entered != 0 {
        return Err(io::Error::last_os_error());
    }
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    std::fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// How far the program's first process has come in starting.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Forked,
    Traced,
    Executed,
}

struct Tracer<'a, H: Handler> {
    handler: &'a mut H,
    threads: &'a Mutex<Threads>,
    root: pid_t,
    progress: Progress,
    /// The threads that have yet to get the `SIGSTOP` with which tracing begins.
    unstarted: HashSet<pid_t>,
    /// The calls whose end we wait for, and whether each has had its stop at the entry.
    calls: HashMap<Tracee, (H::Pending, bool)>,
    /// The threads that stay at the start of a call until `calls` is empty, with the status of that stop.
    waiting: VecDeque<(pid_t, c_int)>,
    /// All threads that the program has had.
    known: HashSet<pid_t>,
    /// Whether a call stops at its entry after the filter has stopped it, as under gVisor and Linux
    /// before 4.8. `None` until the first call shows it.
    stops_at_entry: Option<bool>,
}

fn next_event() -> Option<(pid_t, c_int)> {
    loop {
        let mut status = 0;
        // SAFETY: it writes only `status`.
        match unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) } {
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            -1 => return None,
            pid => return Some((pid, status)),
        }
    }
}

impl<H: Handler> Tracer<'_, H> {
    /// The next thread that has stopped or ended, with its status. `None` once all have ended.
    fn next_stop(&mut self) -> Option<(pid_t, c_int)> {
        if self.calls.is_empty() && !self.waiting.is_empty() {
            return self.waiting.pop_front();
        }
        loop {
            let (pid, status) = next_event()?;
            self.waiting.retain(|(waiting, _)| *waiting != pid);
            let starts_call =
                libc::WIFSTOPPED(status) && status >> 16 == libc::PTRACE_EVENT_SECCOMP;
            if !(H::ONE_CALL_AT_A_TIME && starts_call && !self.calls.is_empty()) {
                return Some((pid, status));
            }
            self.waiting.push_back((pid, status));
        }
    }

    fn follow(mut self, root_sender: mpsc::Sender<Root>) -> Result<Termination> {
        let (mut termination, mut failure) =
            (Termination { status: None, was_killed: false }, None);
        while let Some((pid, status)) = self.next_stop() {
            let mut threads = lock(self.threads);
            let killing = threads.killing;
            if !libc::WIFSTOPPED(status) {
                threads.live.remove(&pid);
                self.calls.remove(&Tracee(pid));
                let status = Some(ExitStatus::from_raw(status)).filter(|_| !killing);
                let sent = [SIGKILL, libc::SIGTERM, libc::SIGHUP, libc::SIGINT];
                let signal = status.and_then(|status| status.signal());
                termination.was_killed |= signal.is_some_and(|signal| sent.contains(&signal));
                if pid == self.root {
                    termination.status = status;
                    _ = root_sender.send(Root::Ended);
                }
                continue;
            }
            if threads.live.insert(pid) {
                self.unstarted.insert(pid);
                self.known.insert(pid);
            }
            drop(threads);
            if killing {
                kill(pid);
                continue;
            }
            match self.stopped(Tracee(pid), status) {
                Ok(signal) if !self.handler.is_over_limit() => self.resume(Tracee(pid), signal),
                handled => {
                    failure = handled.err();
                    kill_all(self.threads);
                }
            }
        }
        let cause = termination.status.and_then(|status| status.code()).unwrap_or(libc::EPERM);
        let cause = io::Error::from_raw_os_error(cause);
        match (failure, self.progress) {
            (Some(failure), _) => Err(failure),
            (None, _) if lock(self.threads).killing => Ok(termination),
            (None, Progress::Forked) => Err(Error::Forbidden(cause)),
            (None, Progress::Traced) => Err(Error::Start(cause)),
            (None, Progress::Executed) => Ok(termination),
        }
    }

    /// Lets a thread go on. That fails only if it was killed meanwhile, which is no error.
    fn resume(&self, tracee: Tracee, signal: c_int) {
        let is_in_call = self.calls.contains_key(&tracee);
        let request = if is_in_call { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT };
        _ = tracee.request(request, 0, signal as u64);
    }

    /// Handles a stop, and returns the signal that the thread is to receive, or 0.
    fn stopped(&mut self, tracee: Tracee, status: c_int) -> Result<c_int> {
        match (libc::WSTOPSIG(status), status >> 16) {
            (SIGSTOP, 0) if self.progress == Progress::Forked => {
                let set = tracee.request(libc::PTRACE_SETOPTIONS, 0, OPTIONS as u64);
                set.map_err(Error::Forbidden)?;
                self.unstarted.clear();
                self.progress = Progress::Traced;
            }
            (SIGSTOP, 0) if self.unstarted.remove(&tracee.0) => {}
            (SIGTRAP, libc::PTRACE_EVENT_SECCOMP) => {
                if let (Ok(index), Ok(registers)) = (tracee.event_message(), tracee.registers())
                    && let Some(call) =
                        self.handler.enter(tracee, calls::stopped_at(index), registers)?
                {
                    self.calls.insert(tracee, (call, false));
                }
            }
            (SYSCALL_STOP, _) => self.stopped_in_call(tracee)?,
            (SIGTRAP, libc::PTRACE_EVENT_EXEC) => {
                // A thread that executes a program takes the number of its process.
                let former = tracee.event_message().map_or(tracee.0, |pid| pid as pid_t);
                lock(self.threads).live.retain(|pid| *pid != former || *pid == tracee.0);
                self.calls.retain(|thread, _| ![former, tracee.0].contains(&thread.0));
                self.progress = Progress::Executed;
                self.handler.executed(tracee);
            }
            (signal, 0) => {
                let Ok(info) = tracee.signal_info() else { return Ok(0) };
                if (signal, info.si_code) == (libc::SIGBUS, libc::BUS_ADRERR) {
                    // SAFETY: this kind of signal has an address.
                    self.handler.bus_error(tracee, unsafe { info.si_addr() } as u64)?;
                }
                // SAFETY: a signal that a process has sent, as its code says, has that process's number.
                let is_from_outside =
                    info.si_code <= 0 && !self.known.contains(&unsafe { info.si_pid() });
                return Ok(if is_from_outside && self.handler.takes_signal(signal) {
                    0
                } else {
                    signal
                });
            }
            _ => {}
        }
        Ok(0)
    }

    fn stopped_in_call(&mut self, tracee: Tracee) -> Result<()> {
        let (Some((call, has_entered)), Ok(registers)) =
            (self.calls.remove(&tracee), tracee.registers())
        else {
            return Ok(());
        };
        if *self.stops_at_entry.get_or_insert(registers.is_at_entry()) && !has_entered {
            self.calls.insert(tracee, (call, true));
            return Ok(());
        }
        self.handler.leave(tracee, call, registers)
    }
}
