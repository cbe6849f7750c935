//! Launches: covered ones, which a replay can repeat, and opaque ones, which it can't.

use crate::journal::Journal;
use crate::shadows::Written;
use crate::textures::Direction;
use crate::view::SHARE_PINNED;
use crate::{Error, Kernel, Launched, Obstacle, OwnBuild, Result, Runtime, Stop};
use crate::{Launch, Native, NativeLaunch, OpaqueDetails, Ptx, Stream};
use std::sync::Arc;
use warpguard_device::{self as device, FaultKind, KernelId, LaunchShape};
use warpguard_passes::Prepared;
use warpguard_passes::Watch;
use warpguard_recording::{Op, Opaque, RecordedLaunch, Repeat};

/// The name under which a graph is logged that warpguard can't take apart.
pub const GRAPH_LAUNCH: &str = "cuGraphLaunch";

/// A launch that the program has asked for.
pub struct LaunchRequest<'a> {
    pub kernel: &'a Kernel,
    pub shape: LaunchShape,
    /// The parameters, packed by the kernel's signature.
    pub params: &'a [u8],
    pub stream: Stream,
    /// What the caller already knows to keep this launch from being covered.
    pub obstacle: Option<Obstacle>,
    /// The blocks of a cluster, if the launch gives them.
    pub cluster: Option<[u32; 3]>,
    /// `None` on a device that runs nothing but PTX.
    pub own_build: Option<&'a dyn OwnBuild>,
}

impl Runtime {
    /// Runs a launch, as a covered one if possible and otherwise as an opaque one.
    pub fn launch(&mut self, request: &LaunchRequest) -> Result<()> {
        request.shape.validate()?;
        self.prepare(request.kernel)?;
        let redirected = self.redirect_to_flag_copies(request.kernel, request.params)?;
        self.send_flags()?;
        let params = redirected.as_deref().unwrap_or(request.params);
        self.launch_prepared(&LaunchRequest { params, ..*request })?;
        self.flags_may_change(Some(request.kernel))
    }

    fn launch_prepared(&mut self, request: &LaunchRequest) -> Result<()> {
        let LaunchRequest { kernel, params, own_build, .. } = *request;
        self.note_surface_writes(kernel);
        let hints = self.follow_parameters(params)?;
        let obstacle = request.obstacle.or_else(|| self.memory_obstacle(kernel, params));
        let obstacle = obstacle.or_else(|| self.texture_obstacle(kernel));
        if let (Some(Obstacle::OtherContext | Obstacle::OldDriver), Some(own_build)) =
            (obstacle, own_build)
        {
            let reason = &self.reason(kernel, obstacle);
            self.modules.note_use(kernel, true)?;
            self.admit_opaque(&kernel.name, reason)?;
            let launch = &self.record(request, Native { name: &kernel.name, black_box: None });
            let details = &OpaqueDetails { cluster: request.cluster, kernel: Some(kernel) };
            return self.run_opaque(launch, reason, details, None, Written::Host, |runtime| {
                runtime.journal.device().synchronize()?;
                own_build.run()
            });
        }
        let is_covered = |prepared: &mut crate::modules::LoadedKernel| prepared.uncovered.is_none();
        if obstacle.is_none() && self.modules.prepared(kernel).is_some_and(is_covered) {
            match self.launch_covered(request, hints) {
                // The driver can't compile the prepared build, but it has the program's own.
                Err(Error::Device(device::Error::Unsupported(_)))
                    if own_build.is_some()
                        && self.modules.prepared(kernel).is_some_and(|p| p.module.is_none()) =>
                {
                    self.graph_is_not_capturable()
                }
                other => return other,
            }
        }
        self.launch_black_box(request, obstacle)
    }

    /// Why a launch isn't covered.
    pub(crate) fn reason(&mut self, kernel: &Kernel, obstacle: Option<Obstacle>) -> String {
        let of_kernel = match self.modules.prepared(kernel) {
            Some(prepared) => prepared.uncovered.clone(),
            None => kernel.definition().err().map(str::to_owned),
        };
        of_kernel.or(obstacle.map(|obstacle| obstacle.reason().to_owned())).unwrap_or_default()
    }

    pub(crate) fn record<'a, C>(&self, request: &LaunchRequest<'a>, code: C) -> Launch<'a, C> {
        let LaunchRequest { shape, params, stream, .. } = *request;
        Launch { code, shape, params, stream, stack_limit: self.stack_limit }
    }

    /// Notes that the program's own build of a kernel will run, in a way in which it can't be
    /// replaced.
    pub fn runs_unchanged(&mut self, kernel: &Kernel) -> Result<()> {
        self.prepare(kernel)?;
        self.modules.note_use(kernel, true)
    }

    /// Fails if the supervisor refuses a kernel or a graph that isn't covered.
    pub fn admit_opaque(&mut self, name: &str, reason: &str) -> Result<()> {
        self.journal.with_supervisor(|supervisor, _| supervisor.admit_opaque(name, reason))
    }

    /// Runs and logs work that may read and write any memory. `run` must do it, wait for it, and
    /// return the device time.
    pub fn opaque(
        &mut self,
        name: &str,
        reason: &str,
        run: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        self.review_registrations()?;
        let (launch, details) = (&NativeLaunch::named(name), &OpaqueDetails::default());
        self.run_opaque(launch, reason, details, None, Written::Host, |runtime| {
            runtime.journal.device().synchronize()?;
            run()
        })
    }

    /// Logs an opaque launch, and calls `run` unless the supervisor takes it. `written` says which
    /// copy of shared host memory `run` writes.
    pub(crate) fn run_opaque(
        &mut self,
        launch: &NativeLaunch,
        reason: &str,
        details: &OpaqueDetails,
        repeat: Option<Box<Repeat>>,
        written: Written,
        run: impl FnOnce(&mut Runtime) -> Result<u64>,
    ) -> Result<()> {
        let Native { name, black_box } = launch.code;
        let counter = |runtime: &Runtime, launched: &Launched| match (launched, black_box) {
            (Launched::Uncovered(reason) | Launched::Unprotected(reason), _) => {
                runtime.journal.platform.counter(name, Some(reason))
            }
            (Launched::LeftToRuntime, Some(usage)) => usage.kernel.counters[1],
            (_, Some(usage)) => usage.kernel.counters[0],
            (_, None) => runtime.journal.platform.counter(name, Some(reason)),
        };
        if black_box.is_none() {
            self.graph_is_not_capturable();
        }
        self.log_host_writes()?;
        if let Some(launched) = self.journal.with_supervisor(|supervisor, state| {
            supervisor.replaces_opaque(state, launch, details)
        })? {
            self.count(counter(self, &launched), Ok(0))?;
            self.leave_running()?;
            return self.may_have_written_all(Written::View);
        }
        let is_repeatable = repeat.is_some();
        let isolate = |journal: &mut Journal| {
            journal.with_supervisor(|supervisor, state| supervisor.isolate_effects(state))
        };
        if is_repeatable {
            isolate(&mut self.journal)?;
        }
        let arrays = self.textures.copies_for(details.kernel);
        self.copy_arrays(&arrays, Direction::ToDriver)?;
        let launched = self
            .journal
            .with_supervisor(|supervisor, state| supervisor.before_opaque(state, launch));
        let by_supervisor = launched.as_ref().is_ok_and(|how| *how == Launched::BySupervisor);
        let result = match &launched {
            Err(error) => Err(error.clone()),
            Ok(_) if by_supervisor => self.leave_running(),
            Ok(_) => run(self),
        };
        let error = if let Err(Error::Device(error)) = &result { Some(error) } else { None };
        self.journal.with_supervisor(|supervisor, _| supervisor.after_opaque(error))?;
        let nanos =
            self.count(counter(self, &launched.unwrap_or(Launched::BySupervisor)), result)?;
        self.copy_arrays(&arrays, Direction::FromDriver)?;
        self.may_have_written_all(if by_supervisor { Written::View } else { written })?;
        let is_untimed = self.lets_launches_run()?;
        // Only a recording keeps the texts, and it has each launch timed.
        let text = |text: &str| if is_untimed { String::new() } else { text.to_owned() };
        let opaque = Opaque { name: text(name), reason: text(reason), nanos, digest: None, repeat };
        self.journal.observe(&Op::Opaque(opaque))?;
        if is_repeatable {
            isolate(&mut self.journal)?;
        }
        // From here on the host may change shared memory. A supervisor that needs the launch's
        // effects must take them now, or it would count the host's writes among them.
        if !self.host.shadows.is_empty() {
            self.journal.before()?;
        }
        self.host.shadows.log_polls(&mut self.journal)
    }

    /// Updates the shadows after a launch that may have written any shared host buffer.
    fn may_have_written_all(&mut self, copy: Written) -> Result<()> {
        let view = &self.journal.view;
        let all: Vec<_> = view.shared.iter().map(|(&start, &end)| start..end).collect();
        self.host.shadows.launched(view, &all, copy)
    }

    /// Runs and logs a covered launch. `hints` are the [hints](crate::reach) of pinned memory in
    /// its parameters.
    fn launch_covered(&mut self, request: &LaunchRequest, hints: Vec<u64>) -> Result<()> {
        let LaunchRequest { kernel, shape, params, .. } = *request;
        let logged = self.log_kernel(kernel)?;
        let aliases = self.journal.view.aliases.len();
        self.log_host_writes()?;
        self.expose_reached(kernel, &shape, params, hints)?;
        // What the host wrote may have pointed to further registered memory, which needs another
        // build of the kernel.
        let is_same = self.journal.view.aliases.len() == aliases;
        let (id, code) = if is_same { logged } else { self.log_kernel(kernel)? };
        self.journal.before()?;
        self.modules.note_use(kernel, false)?;
        self.journal.view.begin_launch(self.journal.view.watch())?;
        let uses_objects = self.uses_objects(kernel);
        let is_stateless = !uses_objects
            && self.modules.prepared(kernel).is_some_and(|found| found.state.is_empty());
        let launch = self.record(request, Ptx { id, prepared: &code, is_stateless });
        self.note_graph_launch(launch.into(), Some((kernel, &code)), uses_objects);
        let launched =
            self.journal.with_supervisor(|supervisor, state| supervisor.launch(state, &launch));
        let (by_supervisor, uncovered) = match &launched {
            Ok(Launched::LeftToRuntime | Launched::LeftOut) => (false, None),
            Ok(Launched::Uncovered(reason)) => (false, Some(reason.clone())),
            Ok(Launched::Unprotected(reason)) => (true, Some(reason.clone())),
            Ok(Launched::BySupervisor) | Err(_) => (true, None),
        };
        let result = launched.and_then(|_| {
            if by_supervisor { self.leave_running() } else { self.run_plainly(request) }
        });
        let counter = self.journal.platform.counter(&kernel.name, uncovered.as_deref());
        let nanos = self.count(counter, result)?;
        let view = &self.journal.view;
        match (view.is_private(), by_supervisor) {
            (true, false) => self.may_have_written_all(Written::Arena)?,
            // A fault may have kept a kernel from noting a page.
            (true, true) => {
                view.written()?;
                self.may_have_written_all(Written::View)?;
            }
            (false, _) => self.host.shadows.launched(view, &view.written()?, Written::View)?,
        }
        self.journal.observe(&Op::Launch(RecordedLaunch { kernel: id, shape, params, nanos }))?;
        // The host needs no call to wait for a kernel: it can poll memory that the kernel writes.
        if !self.host.shadows.is_empty() && self.build(kernel).is_some_and(|build| build.signals) {
            self.host.shadows.log_reads(&mut self.journal)
        } else {
            self.host.shadows.log_polls(&mut self.journal)
        }
    }

    /// Logs the kernel's current build if that is new, and returns its ID in the log and its code.
    fn log_kernel(&mut self, kernel: &Kernel) -> Result<(u32, Arc<Prepared>)> {
        let next = self.modules.kernels_logged;
        let module = self.modules.id(&kernel.image).ok_or_else(|| not_prepared(kernel))?;
        let build = self.build(kernel).ok_or_else(|| not_prepared(kernel))?;
        let (id, code) = (*build.logged.get_or_insert(next), build.module.clone());
        if id == next {
            self.modules.kernels_logged += 1;
            let (name, aliases) = (kernel.name.clone(), self.journal.view.aliases.clone());
            self.journal.observe(&Op::Kernel { id, module, name, aliases })?;
        }
        Ok((id, code))
    }

    /// Runs a covered launch that the supervisor has left to us, on the host's own memory.
    fn run_plainly(
        &mut self,
        &LaunchRequest { kernel, shape, params, .. }: &LaunchRequest,
    ) -> Result<u64> {
        let watch = self.journal.view.watch().filter(|_| !self.journal.view.is_private());
        let compiled = self.compile(kernel, watch)?.ok_or_else(|| not_prepared(kernel))?;
        if self.lets_launches_run()? {
            self.journal.device().launch(compiled, &shape, params)?;
            self.leave_running()
        } else {
            Ok(self.journal.platform.timed_launch(compiled, &shape, params)?)
        }
    }

    pub(crate) fn lets_launches_run(&mut self) -> Result<bool> {
        self.journal.with_supervisor(|supervisor, _| Ok(supervisor.lets_launches_run()))
    }

    /// Leaves a launch running, unless it can reach the host's memory. Returns 0 as its time, which
    /// is unknown.
    pub(crate) fn leave_running(&mut self) -> Result<u64> {
        self.journal.busy = true;
        if self.host.shadows.is_empty() { Ok(0) } else { self.journal.drain().map(|()| 0) }
    }

    /// Adds a remedy to an illegal-address fault that hidden host memory may have caused. An access
    /// to such memory faults in a replica and on the CPU device.
    pub fn explain(&self, mut error: Error) -> Error {
        let view = &self.journal.view;
        if let Error::Device(device::Error::Fault { kind: FaultKind::IllegalAddress, message }) =
            &mut error
            && (view.is_private() && !view.hidden.is_empty()
                || self.host.without_copies().next().is_some())
        {
            *message += &format!(". If it uses pinned or registered memory, {SHARE_PINNED}");
        }
        error
    }

    /// Counts a launch if it has run, even if it faulted, and passes its result on.
    fn count(&self, counter: usize, result: Result<u64>) -> Result<u64> {
        if matches!(
            result,
            Ok(_)
                | Err(Error::Device(device::Error::Fault { .. }) | Error::Stop(Stop::Detected(_)))
        ) {
            self.journal.platform.count(counter);
        }
        result
    }

    /// Compiles the kernel's current build, or returns `None` if the kernel isn't prepared. If the
    /// device refuses it, it counts as not prepared from then on.
    pub(crate) fn compile(
        &mut self,
        kernel: &Kernel,
        watch: Option<Watch>,
    ) -> Result<Option<KernelId>> {
        let Some(id) = self.build(kernel).map(|build| build.id) else { return Ok(None) };
        let compiled = self.journal.view.build(id, watch);
        if let Err(device::Error::Unsupported(reason)) = &compiled
            && let Some(prepared) = self.modules.prepared(kernel)
        {
            (prepared.module, prepared.uncovered) = (None, Some(reason.clone()));
        }
        Ok(Some(compiled?))
    }

    /// As [`compile`](Self::compile), for a build that accesses registered memory where the program
    /// has it.
    fn compile_unchanged(&mut self, kernel: &Kernel) -> Result<Option<KernelId>> {
        if self.uses_objects(kernel) {
            return self.compile_for_driver_objects(kernel);
        }
        let aliases = std::mem::take(&mut self.journal.view.aliases);
        let compiled = self.compile(kernel, None);
        self.journal.view.aliases = aliases;
        compiled
    }

    /// The prepared build, if an opaque launch must run that because the program's own would miss
    /// variables that have moved to the arena.
    pub(crate) fn replacement(
        &mut self,
        kernel: &Kernel,
        obstacle: Option<Obstacle>,
    ) -> Result<Option<KernelId>> {
        let has_state = self.modules.prepared(kernel).is_some_and(|p| !p.state.is_empty());
        let wanted = has_state && obstacle.is_none_or(Obstacle::allows_prepared);
        let compiled = match wanted.then(|| self.compile_unchanged(kernel)) {
            None | Some(Err(Error::Device(device::Error::Unsupported(_)))) => None,
            Some(compiled) => compiled?,
        };
        self.modules.note_use(kernel, compiled.is_none())?;
        Ok(compiled)
    }
}

fn not_prepared(kernel: &Kernel) -> device::Error {
    device::Error::Failed(format!("`{}` is covered but not prepared", kernel.name))
}
