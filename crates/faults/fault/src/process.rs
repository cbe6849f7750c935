//! A trial inside the real program: the supervisor that the shim installs.

mod answered;

use crate::trial_config::read_json;
use crate::{
    Difference, Evidence, ExpectedCall, InjectionTarget, Injector, LaunchMode, Moment, Outcome,
    ProtectedRun, Reference, TrialConfig, TrialRequest,
};
use std::path::Path;
use warpguard_device::{self as device, FaultKind};
use warpguard_passes::sandbox::Halt;
use warpguard_protect::{self as protect, Event, Handled, OpenCpu};
use warpguard_recording::{Label, Op};
use warpguard_runtime::{Launched, NativeLaunch, PtxLaunch, Reach, State, Stop, Supervisor};
use warpguard_sandbox::{Sandbox, SandboxedLaunch};

/// The supervisor for the [`TrialRequest`] in this file.
pub fn process_trial(request: &Path, open_cpu: OpenCpu) -> Result<Box<dyn Supervisor>, String> {
    let request: TrialRequest = read_json(request)?;
    let config: TrialConfig = read_json(&request.config)?;
    let mut run = None;
    if let Some((policy, limits)) = &config.protection {
        let new = ProtectedRun::new(policy, open_cpu, Some(config.sites), false);
        let run = run.insert(new.map_err(|error| error.to_string())?);
        run.set_limits(limits.as_slice().into(), config.other_limits);
        run.set_target(request.fault.map_or(InjectionTarget::Nothing, InjectionTarget::Inject));
    }
    Ok(Box::new(ProcessTrial {
        run,
        reference: Reference::open(&config.reference).map_err(|error| error.to_string())?,
        started: request.fault.is_none(),
        request,
        config,
        injector: None,
        launches: 0,
        next: Some(0),
        evidence: Evidence::default(),
        saved: None,
        progress: answered::Progress::default(),
    }))
}

/// Runs each launch in the sandbox, injects the fault, and compares what the program reads with the
/// fault-free results.
struct ProcessTrial {
    request: TrialRequest,
    config: TrialConfig,
    reference: Reference,
    injector: Option<Injector>,
    run: Option<ProtectedRun>,
    /// The number of launches so far.
    launches: u64,
    /// Whether the fault's launch has run. A run without a fault counts as started.
    started: bool,
    /// The index of the next expected call; `None` once the program has left the recorded path.
    next: Option<usize>,
    evidence: Evidence,
    /// The evidence as the file has it.
    saved: Option<Evidence>,
    progress: answered::Progress,
}

fn failed(error: impl ToString) -> Stop {
    Stop::Failed(error.to_string())
}

/// The injector in `slot`, which is made on first use.
fn injector<'a>(slot: &'a mut Option<Injector>, state: State) -> Result<&'a mut Injector, Stop> {
    match slot {
        Some(injector) => Ok(injector),
        none => Ok(none.insert(Injector::new(state.device, true).map_err(failed)?)),
    }
}

impl ProcessTrial {
    /// Moves on to the next expected call, and returns what `matches` makes of it. Returns `None`
    /// if the program has left the recorded path, now or earlier.
    fn expect_call<T>(
        &mut self,
        matches: impl FnOnce(&ProcessTrial, ExpectedCall) -> Option<T>,
    ) -> Result<Option<T>, Stop> {
        let Some(next) = self.next else { return Ok(None) };
        let found = self.config.events.get(next).and_then(|event| matches(self, *event));
        self.next = found.as_ref().map(|_| next + 1);
        if found.is_none() && self.is_answered() {
            return Err(failed(crate::NEEDS_DEVICE));
        } else if found.is_none() && self.evidence.difference.is_none() && !self.config.unguarded {
            return Err(failed(format!(
                "after {} launches it made other device calls than when it was recorded",
                self.launches
            )));
        }
        if found.is_none() {
            self.evidence.leave_recorded_calls(
                self.config.to_the_end,
                "the program took another path after a tolerable error",
            );
            self.save_evidence()?;
        }
        Ok(found)
    }

    /// Adds the errors of one read to the evidence.
    fn add_difference(&mut self, difference: &Difference) -> Result<(), Stop> {
        if !self.started && difference.intolerable > 0 && !self.config.to_the_end {
            return Err(failed(
                "before any fault, it read other results than when it was recorded",
            ));
        }
        if self.started && self.evidence.difference.intolerable == 0 {
            self.evidence.difference.add(difference);
        }
        self.save_evidence()
    }

    /// Saves the evidence, and ends the program if that decides the trial.
    fn save_evidence(&mut self) -> Result<(), Stop> {
        // The program may end at any moment, and not only through its exit handlers.
        let has_calls_left = self.next.is_some_and(|next| next < self.config.events.len());
        self.evidence.has_calls_left =
            has_calls_left && self.evidence.outcome_by_data() == Outcome::Tolerable;
        if self.started && self.saved.as_ref() != Some(&self.evidence) {
            let json = serde_json::to_vec(&self.evidence).map_err(failed)?;
            warpguard_input::write_atomically(&self.request.evidence, |draft| {
                std::fs::write(draft, json)
            })
            .map_err(failed)?;
            self.saved = Some(self.evidence.clone());
        }
        let wrong = self.evidence.difference.intolerable > 0 && !self.config.to_the_end;
        let is_stopped = self.evidence.reason().is_some() && self.crash().is_none();
        if wrong || is_stopped { Err(Stop::Done) } else { Ok(()) }
    }

    /// The error that the program is to get, if a kernel has crashed and crashes are its to handle.
    fn crash(&self) -> Option<device::Error> {
        let halt = self.evidence.halted.filter(|_| self.config.gives_crashes)?.halt;
        let kind = match halt {
            Halt::BadAddress => FaultKind::IllegalAddress,
            Halt::Trap => FaultKind::Trap,
            Halt::Assert => FaultKind::Assert,
            Halt::StackOverflow => FaultKind::StackOverflow,
            Halt::BadOperand => FaultKind::IllegalInstruction,
            Halt::OutOfFuel | Halt::Deadlock | Halt::Steered => return None,
        };
        Some(device::Error::Fault { kind, message: halt.to_string() })
    }

    /// On a GPU a launch returns before its kernel runs. So the program learns of a crash only when it
    /// next waits for the device or uses its memory, and not by asking right after the launch.
    fn report_crash(&self) -> Result<(), Stop> {
        self.crash().map_or(Ok(()), |crash| Err(Stop::Device(crash)))
    }

    /// Adds what kernels have reported to the evidence. Returns the sum of the hashes of what they
    /// printed.
    fn collect_reports(&mut self, state: State) -> Result<u64, Stop> {
        let Some(injector) = &self.injector else { return Ok(0) };
        let control = Sandbox::report(state.device).map_err(failed)?;
        let fired = self.request.fault.as_ref().and_then(|fault| match &self.run {
            Some(run) => run.fired(injector, &control, fault),
            None => injector.fired(&control, fault),
        });
        self.evidence.fired = self.evidence.fired.take().or(fired);
        self.evidence.halted = Sandbox::halted(&control);
        self.next = self.next.filter(|_| self.crash().is_none());
        self.run
            .as_ref()
            .inspect(|run| run.add_evidence(&mut self.evidence, self.config.sites.lasting));
        match self.evidence.reason().filter(|_| !self.started) {
            Some(reason) => Err(failed(format!("before any fault, it was stopped: {reason}"))),
            None => Ok(control.printed),
        }
    }

    /// Passes an event to the protector, if there is one. A fault that it can't correct ends the
    /// trial.
    fn feed(&mut self, state: State, event: Event) -> Result<Option<Handled>, Stop> {
        let Some(run) = &mut self.run else { return Ok(None) };
        let done = match run.feed(state.device, injector(&mut self.injector, state)?, None, event) {
            Ok(done) => Some(done),
            Err(protect::Error::Detected(message)) => {
                self.evidence.detected = Some(message);
                None
            }
            Err(other) => return Err(failed(other)),
        };
        self.collect_reports(state)?;
        self.save_evidence().map(|()| done)
    }

    /// Does what a fault in data does right before the latest launch, or right after it.
    fn damage(&mut self, state: State, is_after: bool) -> Result<(), Stop> {
        let (Some(fault), Some(damage)) = (&self.request.fault, &self.request.damage) else {
            return Ok(());
        };
        let moment = Moment { launch: self.launches - 1, is_after };
        if moment.launch < fault.launch {
            return Ok(());
        }
        self.started = true;
        let mirrors = self.run.as_ref().map_or(1, |run| run.protector.policy().mirrors());
        let injector = injector(&mut self.injector, state)?;
        injector.sandbox.cover(state.device, &state.memory.arena().extent(), mirrors)?;
        injector.damage(state.device, fault, damage, moment)?;
        self.collect_reports(state).map(drop)
    }

    fn compare_final_buffers(&mut self, state: State) -> Result<(), Stop> {
        while let Some(&ExpectedCall::Final(expected)) =
            self.next.and_then(|next| self.config.events.get(next))
        {
            self.next = self.next.map(|next| next + 1);
            self.feed(
                state,
                Event::Read { address: expected.address, len: expected.len, data: None },
            )?;
            let difference =
                self.reference.compare_device(state.device, &expected, &self.config.tolerance);
            self.add_difference(&difference.map_err(failed)?)?;
        }
        Ok(())
    }
}

impl Supervisor for ProcessTrial {
    fn reach(&self) -> Reach {
        let due = self.config.exposed.iter().filter(|(launches, _)| *launches == self.launches);
        Reach::Recorded(due.map(|(_, address)| *address).collect())
    }

    fn before_change(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.report_crash()?;
        self.feed(state, Event::WillChange(op)).map(drop)
    }

    fn label(&mut self, _: State, label: Label) -> Result<(), Stop> {
        if let (Some(run), Label::Ranges(ranges)) = (&mut self.run, label) {
            run.protector.set_ranges(&ranges);
        }
        Ok(())
    }

    fn synchronized(&mut self, _: State) -> Result<(), Stop> {
        self.report_crash()
    }

    fn read(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<(), Stop> {
        self.report_crash()?;
        if self.is_answered() {
            return self.answer_read(address, data);
        }
        self.feed(state, Event::Read { address, len: data.len() as u64, data: None })?;
        state.device.read(address, data).map_err(failed)
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.require_answered(op)?;
        self.feed(state, Event::Changed(op))?;
        match *op {
            Op::Opaque(_) => {
                self.damage(state, true)?;
                self.save_evidence()?;
                self.compare_final_buffers(state)?
            }
            Op::Read { address, len, data: Some(data), .. } => {
                let same = |_: &ProcessTrial, event| match event {
                    ExpectedCall::Read(expected)
                        if (expected.address, expected.len) == (address, len) =>
                    {
                        Some(expected)
                    }
                    _ => None,
                };
                if let Some(expected) = self.expect_call(same)? {
                    self.add_difference(
                        &self
                            .reference
                            .compare(data, &expected, &self.config.tolerance)
                            .map_err(failed)?,
                    )?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn launch(&mut self, state: State, launch: &PtxLaunch) -> Result<Launched, Stop> {
        if self.crash().is_some() {
            return Ok(Launched::BySupervisor);
        }
        let name = launch.code.prepared.name().to_owned();
        let expected = self.expect_call(|trial, event| match event {
            ExpectedCall::Launch { kernel, shape, limits, printed }
                if shape == launch.shape
                    && trial.config.kernels.get(kernel as usize) == Some(&name) =>
            {
                Some((limits, printed))
            }
            _ => None,
        })?;
        let fault = self.request.fault.filter(|fault| fault.launch == self.launches);
        self.launches += 1;
        self.started |= fault.is_some();
        if self.is_answered() {
            return self.answer_launch(launch).map(|()| Launched::BySupervisor);
        }
        let limits = expected.map_or(self.config.other_limits, |(limits, _)| limits);
        let sandboxed = SandboxedLaunch {
            sites: self.config.targets.contains(&name).then_some(self.config.sites),
            ..SandboxedLaunch::new(*launch, state.memory.arena().extent(), limits)
        };
        let prepared = injector(&mut self.injector, state)?;
        prepared.clear(state.device).map_err(failed)?;
        prepared.set_launch(self.launches - 1);
        if let Some(fault) = &fault {
            let mirrors = self.run.as_ref().map_or(1, |run| run.protector.policy().mirrors());
            prepared.sandbox.cover(state.device, &sandboxed.extent, mirrors).map_err(failed)?;
            prepared.begin_fault(state.device, fault, &sandboxed.extent).map_err(failed)?;
        }
        self.damage(state, false)?;
        if self.feed(state, Event::Launch((*launch).into()))? != Some(Handled::Fully) {
            let mode = fault.as_ref().filter(|fault| fault.is_in_a_replica());
            let mode = mode.map_or(LaunchMode::Plain, LaunchMode::Inject);
            injector(&mut self.injector, state)?
                .launch(state.device, &sandboxed, mode)
                .map_err(failed)?;
        }
        self.damage(state, true)?;
        state.device.synchronize().map_err(failed)?;
        let agreed = self.run.as_mut().map_or(0, |run| run.take_output(true));
        let printed = self.collect_reports(state)?.wrapping_add(agreed);
        let misprinted =
            expected.and_then(|(_, printed)| printed).is_some_and(|right| right != printed);
        self.add_difference(&Difference::unmeasured(u64::from(
            misprinted && self.evidence.halted.is_none(),
        )))?;
        self.compare_final_buffers(state)?;
        Ok(Launched::BySupervisor)
    }

    fn before_opaque(&mut self, state: State, launch: &NativeLaunch) -> Result<Launched, Stop> {
        self.report_crash()?;
        let expected = self.expect_call(|_, event| {
            if let ExpectedCall::Opaque { digest } = event { Some(digest) } else { None }
        })?;
        self.launches += 1;
        self.damage(state, false)?;
        // As in a replay, a black box needs no replicas.
        self.feed(state, Event::Launch(NativeLaunch::named(launch.code.name).into()))?;
        // The replay can't know what a host does that has read an error.
        let is_safe = self.request.may_reach_black_boxes && self.evidence.difference.is_none();
        if !self.started || self.config.unguarded || is_safe {
            return self.save_evidence().map(|()| Launched::LeftToRuntime);
        }
        let is_damaged = self.request.damage.as_ref().is_some_and(|damage| {
            let now = Moment { launch: self.launches - 1, is_after: false };
            damage.patches.first().is_some_and(|first| first.moment <= now)
        });
        let intact = match expected {
            _ if !self.evidence.difference.is_none() => false,
            Some(Some(digest)) => state.memory.digest(state.device).map_err(failed)? == digest,
            Some(None) => !is_damaged,
            None => false,
        };
        if !intact {
            self.evidence.unresolved = Some(Evidence::reached_uncovered(launch.code.name));
        }
        self.save_evidence().map(|()| Launched::LeftToRuntime)
    }

    fn context_ends(&mut self, state: State) -> Result<(), Stop> {
        self.feed(state, Event::End).map(drop)
    }

    fn finish(&mut self, state: State) -> Result<(), Stop> {
        if self.run.as_ref().is_some_and(|run| run.protector.has_unchecked_launch()) {
            self.feed(state, Event::End)?;
        }
        self.save_evidence()
    }
}
