//! A trial inside the real program: the supervisor that the shim installs.

use crate::trial_config::read_json;
use crate::{
    InjectionTarget, TrialConfig, Difference, ExpectedCall, Evidence, Injector, SandboxedLaunch, TrialRequest, Reference, Role, ProtectedRun,
    LaunchMode,
};
use std::collections::HashMap;
use std::path::Path;
use warpguard_device::{self as device, FaultKind};
use warpguard_passes::sandbox::{DEFAULT_STACK_LIMIT, Halt};
use warpguard_protect::{self as protect, Call, On, OpenCpu, Protector, Verdict};
use warpguard_passes::Prepared;
use warpguard_recording::{Launch, Op};
use warpguard_runtime::{Launched, Reach, State, Stop, Supervisor};

/// The supervisor for the [`TrialRequest`] in this file.
pub fn process_trial(order: &Path, open_cpu: OpenCpu) -> Result<Box<dyn Supervisor>, String> {
    let order: TrialRequest = read_json(order)?;
    let briefing: TrialConfig = read_json(&order.briefing)?;
    let mut run = None;
    if let Some((policy, limits)) = &briefing.protection {
        let new = ProtectedRun::new(policy, open_cpu, Some(briefing.sites), false);
        let run = run.insert(new.map_err(|error| error.to_string())?);
        run.set_limits(limits.as_slice().into(), briefing.other_limits);
        run.aim(order.fault.map_or(InjectionTarget::Nothing, InjectionTarget::Inject));
    }
    Ok(Box::new(Trial {
        run,
        reference: Reference::open(&briefing.reference).map_err(|error| error.to_string())?,
        started: order.fault.is_none(),
        order,
        briefing,
        injector: None,
        names: HashMap::new(),
        stack_limit: DEFAULT_STACK_LIMIT,
        launches: 0,
        next: Some(0),
        evidence: Evidence::default(),
        saved: None,
    }))
}

struct Trial {
    order: TrialRequest,
    briefing: TrialConfig,
    reference: Reference,
    injector: Option<Injector>,
    run: Option<ProtectedRun>,
    names: HashMap<u32, String>,
    stack_limit: u32,
    launches: u64,
    /// The fault's launch has run.
    started: bool,
    /// The event to come; `None` once the program has left the recorded path.
    next: Option<usize>,
    evidence: Evidence,
    saved: Option<Evidence>,
}

fn failed(error: impl ToString) -> Stop {
    Stop::Failed(error.to_string())
}

fn injector<'a>(slot: &'a mut Option<Injector>, state: State) -> Result<&'a mut Injector, Stop> {
    match slot {
        Some(injector) => Ok(injector),
        none => Ok(none.insert(Injector::new(state.device, true).map_err(failed)?)),
    }
}

impl Trial {
    /// The next event, if `matches` accepts it.
    fn follow<T>(
        &mut self,
        matches: impl FnOnce(&Trial, ExpectedCall) -> Option<T>,
    ) -> Result<Option<T>, Stop> {
        let Some(next) = self.next else { return Ok(None) };
        let found = self.briefing.events.get(next).and_then(|event| matches(self, *event));
        self.next = found.as_ref().map(|_| next + 1);
        if found.is_none() && self.evidence.difference.is_none() && !self.briefing.unguarded {
            return Err(failed(format!(
                "after {} launches it made other device calls than when it was recorded",
                self.launches
            )));
        }
        if found.is_none() && !self.briefing.to_the_end {
            self.evidence.unresolved =
                Some("the program took another path after a tolerable error".into());
            self.settle()?;
        }
        Ok(found)
    }

    fn note(&mut self, difference: &Difference) -> Result<(), Stop> {
        if !self.started && difference.intolerable > 0 && !self.briefing.to_the_end {
            return Err(failed(
                "before any fault, it read other results than when it was recorded",
            ));
        }
        if self.started && self.evidence.difference.intolerable == 0 {
            self.evidence.difference.add(difference);
        }
        self.settle()
    }

    /// Saves the evidence, and ends the program if that decides the trial.
    fn settle(&mut self) -> Result<(), Stop> {
        if self.started && self.saved.as_ref() != Some(&self.evidence) {
            let draft = self.order.evidence.with_extension("new");
            let json = serde_json::to_vec(&self.evidence).map_err(failed)?;
            std::fs::write(&draft, json)
                .and_then(|()| std::fs::rename(&draft, &self.order.evidence))
                .map_err(failed)?;
            self.saved = Some(self.evidence.clone());
        }
        let wrong = self.evidence.difference.intolerable > 0 && !self.briefing.to_the_end;
        let is_stopped = self.evidence.reason().is_some() && self.crash().is_none();
        if wrong || is_stopped { Err(Stop::Done) } else { Ok(()) }
    }

    /// The crash that is the program's to handle, if a kernel has had one.
    fn crash(&self) -> Option<device::Error> {
        let halt = self.evidence.halted.filter(|_| self.briefing.gives_crashes)?.halt;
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

    /// Takes in what kernels have reported, and gives the sum of what they printed.
    fn hear(&mut self, state: State) -> Result<u64, Stop> {
        let Some(injector) = &self.injector else { return Ok(0) };
        let control = Sandbox::report(state.device).map_err(failed)?;
        let fired = self.order.fault.as_ref().and_then(|fault| match &self.run {
            Some(run) => run.fired(injector, &control, fault),
            None => injector.fired(&control, fault),
        });
        self.evidence.fired = self.evidence.fired.take().or(fired);
        self.evidence.halted = Sandbox::halted(&control);
        self.next = self.next.filter(|_| self.crash().is_none());
        self.run
            .as_ref()
            .inspect(|own| own.add_evidence(&mut self.evidence, self.briefing.sites.lasting));
        match self.evidence.reason().filter(|_| !self.started) {
            Some(reason) => Err(failed(format!("before any fault, it was stopped: {reason}"))),
            None => Ok(control.printed),
        }
    }

    /// Lets the protector work, if there is one. A fault that it can't correct ends the trial.
    fn protect<T>(
        &mut self,
        state: State,
        work: impl FnOnce(&mut Protector, &mut On) -> protect::Result<T>,
    ) -> Result<Option<T>, Stop> {
        let Some(run) = &mut self.run else { return Ok(None) };
        let done = match run.with(state.device, injector(&mut self.injector, state)?, None, work) {
            Ok(done) => Some(done),
            Err(protect::Error::Detected(message)) => {
                self.evidence.detected = Some(message);
                None
            }
            Err(other) => return Err(failed(other)),
        };
        self.hear(state)?;
        self.settle().map(|()| done)
    }

    fn compare_final_buffers(&mut self, state: State) -> Result<(), Stop> {
        while let Some(&ExpectedCall::Final(expected)) =
            self.next.and_then(|next| self.briefing.events.get(next))
        {
            self.next = self.next.map(|next| next + 1);
            self.protect(state, |own, on| own.release(on, expected.address, expected.len, None))?;
            let difference =
                self.reference.compare_device(state.device, &expected, &self.briefing.tolerance);
            self.note(&difference.map_err(failed)?)?;
        }
        Ok(())
    }
}

impl Supervisor for Trial {
    fn reach(&self) -> Reach {
        let due = self.briefing.exposed.iter().filter(|(launches, _)| *launches == self.launches);
        Reach::Recorded(due.map(|(_, address)| *address).collect())
    }

    fn before_change(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.report_crash()?;
        self.protect(state, |protector, on| protector.before(on, op)).map(drop)
    }

    fn synchronized(&mut self, _: State) -> Result<(), Stop> {
        self.report_crash()
    }

    fn read(&mut self, state: State, address: u64, data: &mut [u8]) -> Result<(), Stop> {
        self.report_crash()?;
        self.protect(state, |own, on| own.release(on, address, data.len() as u64, None))?;
        state.device.read(address, data).map_err(failed)
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        self.protect(state, |protector, on| protector.after(on, op))?;
        match *op {
            Op::Kernel { id, ref name, .. } => _ = self.names.insert(id, name.clone()),
            Op::StackLimit { bytes } => self.stack_limit = bytes,
            Op::Opaque(_) => self.compare_final_buffers(state)?,
            Op::Read { address, len, data: Some(data), .. } => {
                let same = |_: &Trial, event| match event {
                    ExpectedCall::Read(expected) if (expected.address, expected.len) == (address, len) => {
                        Some(expected)
                    }
                    _ => None,
                };
                if let Some(expected) = self.follow(same)? {
                    self.note(
                        &self
                            .reference
                            .compare(data, &expected, &self.briefing.tolerance)
                            .map_err(failed)?,
                    )?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn launch(
        &mut self,
        state: State,
        prepared: &Prepared,
        launch: &Launch<&[u8]>,
    ) -> Result<Launched, Stop> {
        if self.crash().is_some() {
            return Ok(Launched::Yes);
        }
        let name = self.names.get(&launch.kernel).cloned().unwrap_or_default();
        let expected = self.follow(|trial, event| match event {
            ExpectedCall::Launch { kernel, shape, limits, printed }
                if shape == launch.shape
                    && trial.briefing.kernels.get(kernel as usize) == Some(&name) =>
            {
                Some((limits, printed))
            }
            _ => None,
        })?;
        let fault = self.order.fault.filter(|fault| fault.launch == self.launches);
        self.launches += 1;
        self.started |= fault.is_some();
        let guarded = SandboxedLaunch {
            kernel: launch.kernel,
            prepared,
            sites: self.briefing.targets.contains(&name).then_some(self.briefing.sites),
            shape: launch.shape,
            params: launch.params,
            extent: state.memory.arena().extent(),
            stack_limit: self.stack_limit,
            limits: expected.map_or(self.briefing.other_limits, |(limits, _)| limits),
            role: Role::default(),
        };
        let own = injector(&mut self.injector, state)?;
        own.clear(state.device).map_err(failed)?;
        own.reach(self.launches - 1);
        if let Some(fault) = &fault {
            let mirrors = self.run.as_ref().map_or(1, |own| own.protector.policy().mirrors());
            let covered = own.cover(state.device, &guarded.extent, mirrors);
            covered
                .and_then(|()| own.corrupt(state.device, fault, &guarded.extent))
                .map_err(failed)?;
        }
        let call =
            Call { kernel: launch.kernel, prepared, shape: launch.shape, params: launch.params };
        if self.protect(state, |protector, on| protector.launch(on, &call))?
            != Some(Verdict::Protected)
        {
            let mode = fault.as_ref().filter(|fault| fault.is_in_a_replica());
            let mode = mode.map_or(LaunchMode::Plain, LaunchMode::Inject);
            injector(&mut self.injector, state)?
                .launch(state.device, &guarded, mode)
                .map_err(failed)?;
        }
        state.device.synchronize().map_err(failed)?;
        let agreed = self.run.as_mut().map_or(0, |run| run.take_output(true));
        let printed = self.hear(state)?.wrapping_add(agreed);
        let misprinted =
            expected.and_then(|(_, printed)| printed).is_some_and(|right| right != printed);
        self.note(&Difference::unmeasured(u64::from(
            misprinted && self.evidence.halted.is_none(),
        )))?;
        self.compare_final_buffers(state)?;
        Ok(Launched::Yes)
    }

    fn before_opaque(&mut self, state: State, name: &str) -> Result<(), Stop> {
        self.report_crash()?;
        let expected =
            self.follow(
                |_, event| if let ExpectedCall::Opaque { digest } = event { Some(digest) } else { None },
            )?;
        self.launches += 1;
        self.protect(state, Protector::opaque)?;
        if !self.started || self.briefing.unguarded {
            return Ok(());
        }
        let intact = match expected {
            _ if !self.evidence.difference.is_none() => false,
            Some(Some(digest)) => state.memory.digest(state.device).map_err(failed)? == digest,
            Some(None) => true,
            None => false,
        };
        if !intact {
            self.evidence.unresolved = Some(Evidence::unguardable(name));
        }
        self.settle()
    }

    fn context_ends(&mut self, state: State) -> Result<(), Stop> {
        self.protect(state, Protector::finish).map(drop)
    }

    fn finish(&mut self, state: State) -> Result<(), Stop> {
        if self.run.as_ref().is_some_and(|run| run.protector.is_unvoted()) {
            self.protect(state, Protector::finish)?;
        }
        let unread = self.next.is_some_and(|next| next < self.briefing.events.len());
        if unread && !self.briefing.to_the_end && !self.evidence.difference.is_none() {
            self.evidence.unresolved =
                Some("the program ended early after a tolerable error".into());
        }
        self.settle()
    }
}
