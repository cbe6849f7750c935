//! Launches: covered ones, which a replay can repeat, and opaque ones, which it can't.

use crate::reach::words;
use crate::shadows::Written;
use crate::view::SHARE_PINNED;
use crate::{Error, Kernel, Launched, Obstacle, Result, Runtime, Stop};
use crate::{Launch, Native, NativeLaunch, OpaqueDetails, Ptx, Stream};
use std::sync::Arc;
use warpguard_device::{self as device, FaultKind, KernelId, LaunchShape};
use warpguard_ir::Instruction;
use warpguard_passes::Prepared;
use warpguard_passes::Watch;
use warpguard_recording::{Op, Opaque, RecordedLaunch, Repeat};

/// Launches as the program asked, waits, and returns the device time in nanoseconds. Given a kernel
/// of the device, it launches that in place of the program's own.
pub type RunNatively<'a> = &'a dyn Fn(Option<KernelId>) -> Result<u64>;

/// The name under which the launch of a graph is logged.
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
    /// Runs the launch through the real driver; `None` on a device that runs nothing but PTX.
    pub native: Option<RunNatively<'a>>,
}

impl Runtime {
    /// Runs a launch, as a covered one if possible and otherwise as an opaque one.
    pub fn launch(&mut self, request: &LaunchRequest) -> Result<()> {
        let LaunchRequest { kernel, shape, params, native, .. } = *request;
        shape.validate()?;
        self.prepare(kernel)?;
        let hints = self.follow_parameters(params)?;
        let obstacle = request.obstacle.or_else(|| self.memory_obstacle(kernel, params));
        let obstacle = obstacle.or_else(|| self.texture_obstacle(kernel));
        self.note_surface_writes(kernel);
        let of_kernel = match self.modules.prepared(kernel) {
            Some(prepared) => prepared.uncovered.clone(),
            None => kernel.definition().err().map(str::to_owned),
        };
        let reason = match of_kernel.or(obstacle.map(|obstacle| obstacle.reason().to_owned())) {
            Some(reason) => reason,
            None => match self.launch_covered(request, hints) {
                Err(Error::Device(device::Error::Unsupported(reason)))
                    if native.is_some()
                        && self.modules.prepared(kernel).is_some_and(|p| p.module.is_none()) =>
                {
                    reason
                }
                other => return other,
            },
        };
        self.admit_opaque(&kernel.name, &reason)?;
        let repeat = self.repeat(request);
        let record = &self.record(request, Native { name: &kernel.name });
        let details = |is_contained| OpaqueDetails {
            is_contained,
            cluster: request.cluster,
            kernel: Some(kernel),
        };
        let Some(native) = native else {
            let cannot = || {
                Error::unsupported(format!("`{}` can't run on this device: {reason}", kernel.name))
            };
            // Without the hardware, neither clusters nor foreign memory exist.
            let runs = obstacle.is_none_or(|obstacle| obstacle == Obstacle::ManyRegistrations);
            let compiled = self.compile(kernel, None)?.filter(|_| runs).ok_or_else(cannot)?;
            let platform = self.journal.platform.clone();
            return self.run_opaque(
                record,
                &reason,
                &details(true),
                repeat,
                Written::Arena,
                || Ok(platform.timed_launch(compiled, &shape, params)?),
            );
        };
        let replacement = self.replacement(kernel, obstacle)?;
        let writes_outside = self.writes_unmodelled_array(kernel);
        let prepared = self.modules.prepared(kernel);
        let code = prepared.as_ref().and_then(|prepared| prepared.module.as_deref());
        let allocates = code.is_some_and(calls_malloc);
        let keeps_state_outside = allocates || writes_outside;
        self.uses_heap |= allocates;
        let is_prepared = code.is_some()
            && (replacement.is_some() || prepared.is_some_and(|p| p.state.is_empty()));
        let contained = is_prepared
            && !keeps_state_outside
            && matches!(
                obstacle,
                None | Some(Obstacle::Cluster | Obstacle::ManyRegistrations | Obstacle::Texture(_))
            );
        self.run_opaque(record, &reason, &details(contained), repeat, Written::Host, || {
            native(replacement)
        })
    }

    fn record<'a, C>(&self, request: &LaunchRequest<'a>, code: C) -> Launch<'a, C> {
        let LaunchRequest { shape, params, stream, .. } = *request;
        Launch { code, shape, params, stream, stack_limit: self.stack_limit }
    }

    /// What a replay needs to run this opaque launch again. Only a kernel with `wgmma` that keeps
    /// to the arena gets it.
    fn repeat(&mut self, request: &LaunchRequest) -> Option<Box<Repeat>> {
        let LaunchRequest { kernel, shape, params, obstacle, cluster, .. } = *request;
        let is_ours = obstacle.is_none_or(|obstacle| obstacle == Obstacle::Cluster)
            && self.memory_obstacle(kernel, params).is_none()
            && self.texture_obstacle(kernel).is_none()
            && words(0, params).all(|word| self.host.copy_of(word).is_none());
        let module = self.modules.id(&kernel.image)?;
        let code = self.modules.prepared(kernel)?.module.as_ref()?;
        let repeat = || Box::new(Repeat { module, shape, cluster, params: params.to_vec() });
        (is_ours && warpguard_passes::injection::uses_wgmma(code)).then(repeat)
    }

    /// Prepares a launch that is being captured, and so runs when its graph does. Returns the
    /// kernel to launch in place of the program's own, if that must be replaced.
    pub fn defer(
        &mut self,
        kernel: &Kernel,
        params: &[u8],
        obstacle: Option<Obstacle>,
    ) -> Result<Option<KernelId>> {
        self.prepare(kernel)?;
        self.follow_parameters(params)?;
        self.replacement(kernel, obstacle)
    }

    /// Notes that the program's own build of a kernel will run, by a route on which it can't be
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
        self.run_opaque(
            &NativeLaunch::named(name),
            reason,
            &OpaqueDetails::default(),
            None,
            Written::Host,
            run,
        )
    }

    /// Runs and logs an opaque launch. `written` says which copy of shared host memory it writes.
    fn run_opaque(
        &mut self,
        launch: &NativeLaunch,
        reason: &str,
        details: &OpaqueDetails,
        repeat: Option<Box<Repeat>>,
        written: Written,
        run: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        let name = launch.code.name;
        self.log_host_writes()?;
        if self.journal.with_supervisor(|supervisor, state| {
            supervisor.replaces_opaque(state, launch, details)
        })? {
            self.count(name, Some(reason), Ok(0))?;
            self.journal.device().synchronize()?;
            return self.may_have_written_all(Written::View);
        }
        let is_repeatable = repeat.is_some();
        if is_repeatable {
            self.journal.before()?;
        }
        self.journal
            .with_supervisor(|supervisor, state| supervisor.before_opaque(state, launch))?;
        let copies = self.textures.copies_for(details.kernel);
        let result = self.journal.device().synchronize().map(|()| copies.around(run));
        self.journal.with_supervisor(|supervisor, _| {
            supervisor.after_opaque();
            Ok(())
        })?;
        let nanos = self.count(name, Some(reason), result?)?;
        self.may_have_written_all(written)?;
        let opaque = Opaque {
            name: name.to_owned(),
            reason: reason.to_owned(),
            nanos,
            digest: None,
            repeat,
        };
        self.journal.observe(&Op::Opaque(opaque))?;
        // From here on the host may change shared memory. The supervisor must take the launch's
        // effects now, or it would count the host's writes among them.
        if is_repeatable || !self.host.shadows.is_empty() {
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
        let launch = self.record(request, Ptx { id, prepared: &code });
        let launched =
            self.journal.with_supervisor(|supervisor, state| supervisor.launch(state, &launch));
        let (by_supervisor, uncovered) = match &launched {
            Ok(Launched::LeftToRuntime) => (false, None),
            Ok(Launched::Uncovered(reason)) => (false, Some(reason.clone())),
            Ok(Launched::Unprotected(reason)) => (true, Some(reason.clone())),
            Ok(Launched::BySupervisor) | Err(_) => (true, None),
        };
        let result = launched.and_then(|_| {
            if by_supervisor { self.leave_running() } else { self.run_plainly(request) }
        });
        let nanos = self.count(&kernel.name, uncovered.as_deref(), result)?;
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
        if self.journal.with_supervisor(|supervisor, _| Ok(supervisor.lets_launches_run()))? {
            self.journal.device().launch(compiled, &shape, params)?;
            self.leave_running()
        } else {
            Ok(self.journal.platform.timed_launch(compiled, &shape, params)?)
        }
    }

    /// Leaves a launch running, unless it can reach the host's memory. Returns 0 as its time, which
    /// is unknown.
    fn leave_running(&mut self) -> Result<u64> {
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
    fn count(&self, name: &str, uncovered: Option<&str>, result: Result<u64>) -> Result<u64> {
        if matches!(
            result,
            Ok(_)
                | Err(Error::Device(device::Error::Fault { .. }) | Error::Stop(Stop::Detected(_)))
        ) {
            self.journal.platform.launched(name, uncovered);
        }
        result
    }

    /// Compiles the kernel's current build, or returns `None` if the kernel isn't prepared. If the
    /// device refuses it, it counts as not prepared from then on.
    fn compile(&mut self, kernel: &Kernel, watch: Option<Watch>) -> Result<Option<KernelId>> {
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
    fn replacement(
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

/// Whether a prepared kernel allocates from the device's heap, as `new` does too.
fn calls_malloc(prepared: &Prepared) -> bool {
    let mut callees = prepared.instructions().filter_map(Instruction::callee);
    callees.any(|callee| ["malloc", "__nv_aligned_device_malloc"].contains(&callee.name()))
}
