//! The campaign's side: starts followers, and turns their deaths into outcomes.

use super::{COMMAND, Ready, Replay, Reply, Request, Setup};
use crate::launch_replay::Ending;
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use warpguard_device::FaultKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{Evidence, Fault, Halt, Halted};
use warpguard_results::Isolation;

/// A trial hangs once it has taken this many times as long as a run without a fault, and this many
/// seconds more.
const SLOWDOWN: u32 = 20;
const SPARE_SECONDS: f64 = 10.0;

struct Process {
    child: Child,
    replies: Receiver<serde_json::Result<Reply>>,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Tool(format!("the process that runs black boxes has failed: {cause}"))
}

impl Process {
    fn start(setup: &Setup) -> Result<(Process, Ready)> {
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        let mut child = command
            .arg(COMMAND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(failed)?;
        let (lines, (sender, replies)) =
            (BufReader::new(child.stdout.take().expect("it is piped")).lines(), mpsc::channel());
        std::thread::spawn(move || {
            lines
                .map_while(std::io::Result::ok)
                .try_for_each(|line| sender.send(serde_json::from_str(&line)).ok())
        });
        let mut process = Process { child, replies };
        process.send(setup)?;
        match process.receive(Duration::MAX)? {
            Some(Reply::Ready(ready)) => Ok((process, *ready)),
            _ => Err(Error::Target(
                "without any fault, a black box fails when it is run again".into(),
            )),
        }
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message).map_err(failed)? + "\n";
        self.child.stdin.as_mut().expect("it is piped").write_all(line.as_bytes()).map_err(failed)
    }

    /// `None` if nothing comes in time.
    fn receive(&mut self, patience: Duration) -> Result<Option<Reply>> {
        match self.replies.recv_timeout(patience) {
            Ok(Ok(Reply::Failed(error))) => Err(error),
            Ok(reply) => reply.map(Some).map_err(failed),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(failed(self.child.wait().map_err(failed)?)),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = (self.child.kill(), self.child.wait());
    }
}

/// What a follower has last said that it runs.
enum Running {
    Nothing,
    Alone(usize, Box<Evidence>),
    Together(Vec<usize>, u32),
}

pub struct Follower {
    setup: Setup,
    process: Option<Process>,
    /// How long a run without a fault takes.
    time: Duration,
    spare_time: Duration,
}

impl Follower {
    pub fn start(setup: Setup) -> Result<(Follower, Ready)> {
        let (process, ready) = Process::start(&setup)?;
        let seconds = std::env::var("WARPGUARD_WAIT_LIMIT").ok().and_then(|text| text.parse().ok());
        let spare_time =
            Duration::try_from_secs_f64(seconds.unwrap_or(SPARE_SECONDS)).unwrap_or(Duration::MAX);
        Ok((Follower { setup, process: Some(process), time: ready.time, spare_time }, ready))
    }

    /// Runs faults that are in the order of their launches, and gives `done` their indices and results
    /// as they come.
    pub fn run(
        &mut self,
        faults: &[Fault],
        done: &mut dyn FnMut(Vec<(usize, Replay)>) -> Result<()>,
    ) -> Result<()> {
        let mut open: BTreeMap<usize, Fault> = faults.iter().copied().enumerate().collect();
        let mut suspects = HashSet::new();
        while !open.is_empty() {
            let mut process = self
                .process
                .take()
                .map_or_else(|| Process::start(&self.setup).map(|(new, _)| new), Ok)?;
            let request: Request =
                open.iter().map(|(&at, &fault)| (at, fault, suspects.contains(&at))).collect();
            process.send(&request)?;
            let Some((running, halt)) = self.listen(&mut process, &mut open, done)? else {
                self.process = Some(process);
                break;
            };
            drop(process);
            match running {
                Running::Alone(at, evidence) => {
                    let evidence =
                        Evidence { halted: Some(Halted { halt, line: None }), ..*evidence };
                    open.remove(&at);
                    done(vec![(
                        at,
                        Replay { evidence, ending: Ending::Settled, path: Isolation::Launch },
                    )])?;
                }
                Running::Together(trials, _) if trials.is_empty() => {
                    self.setup.settings.isolation = Isolation::Launch
                }
                Running::Together(trials, _) => suspects.extend(trials),
                Running::Nothing => {
                    return Err(failed(format!("without any fault, a kernel met {halt}")));
                }
            }
        }
        Ok(())
    }

    /// Takes replies until no trial is open. If the follower dies first, this returns what it ran, and
    /// the cause.
    fn listen(
        &self,
        process: &mut Process,
        open: &mut BTreeMap<usize, Fault>,
        done: &mut dyn FnMut(Vec<(usize, Replay)>) -> Result<()>,
    ) -> Result<Option<(Running, Halt)>> {
        let mut running = Running::Nothing;
        while !open.is_empty() {
            let patience =
                |runs: u32| (self.time * SLOWDOWN * runs).saturating_add(self.spare_time);
            let patience = match running {
                Running::Nothing => Duration::MAX,
                Running::Alone(..) => patience(1),
                Running::Together(_, copies) => patience(copies),
            };
            running = match process.receive(patience)? {
                None => return Ok(Some((running, Halt::OutOfFuel))),
                Some(Reply::Lost(kind)) => return Ok(Some((running, halt_of(kind)))),
                Some(Reply::Alone(at, evidence)) => Running::Alone(at, evidence),
                Some(Reply::Together(trials, copies)) => Running::Together(trials, copies),
                Some(Reply::Done(trials)) => {
                    trials.iter().for_each(|(at, _)| _ = open.remove(at));
                    done(trials).map(|()| Running::Nothing)?
                }
                Some(Reply::Safe | Reply::Ready(_) | Reply::Failed(_)) => Running::Nothing,
            };
        }
        Ok(None)
    }
}

fn halt_of(kind: FaultKind) -> Halt {
    match kind {
        FaultKind::IllegalAddress | FaultKind::MisalignedAddress => Halt::BadAddress,
        FaultKind::IllegalInstruction => Halt::BadOperand,
        FaultKind::StackOverflow => Halt::StackOverflow,
        FaultKind::Trap => Halt::Trap,
        FaultKind::Assert => Halt::Assert,
        FaultKind::Deadlock => Halt::Deadlock,
    }
}
