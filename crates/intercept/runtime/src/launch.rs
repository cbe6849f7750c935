//! Launches: covered ones, which a replay can repeat, and opaque ones, which it can't.

use crate::reach::words;
use crate::shadows::Written;
use crate::view::SHARE_PINNED;
use crate::{Error, Kernel, Launched, Obstacle, Result, Runtime, Stop};
use crate::{Launch, Native, NativeLaunch, Ptx, Stream};
use std::sync::Arc;
use warpguard_device::{self as device, FaultKind, KernelId, LaunchShape};
use warpguard_ir::Instruction;
use warpguard_passes::Prepared;
use warpguard_passes::Watch;
use warpguard_recording::{Op, Opaque, RecordedLaunch, Repeat};

/// Launches as the program asked, waits, and gives the device time in nanoseconds. Given a kernel
/// of the device, it launches that in place of the program's own.
pub type RunNatively<'a> = &'a dyn Fn(Option<KernelId>) -> Result<u64>;

/// The name under which the launch of a graph is logged.
pub const GRAPH_LAUNCH: &str = "cuGraphLaunch";

pub struct LaunchRequest<'a> {
    pub kernel: &'a Kernel,
    pub shape: LaunchShape,
    /// Packed by the kernel's signature.
    pub params: &'a [u8],
    pub stream: Stream,
    pub obstacle: Option<Obstacle>,
    /// The blocks of a cluster, if the launch gives them.
    pub cluster: Option<[u32; 3]>,
    /// `None` on a device that runs nothing but PTX.
    pub native: Option<RunNatively<'a>>,
}

impl Runtime {
    pub fn launch(&mut self, request: &LaunchRequest) -> Result<()> {
        let LaunchRequest { kernel, shape, params, native, .. } = *request;
        shape.validate()?;
        self.prepare(kernel)?;
        let signs = self.follow_parameters(params)?;
        let obstacle = request.obstacle.or_else(|| self.memory_obstacle(kernel, params));
        let of_kernel = match self.modules.prepared(kernel) {
            Some(prepared) => prepared.uncovered.clone(),
            None => kernel.definition().err().map(str::to_owned),
        };
        let reason = match of_kernel.or(obstacle.map(|obstacle| obstacle.reason().to_owned())) {
            Some(reason) => reason,
            None => match self.launch_covered(request, signs) {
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
        let Some(native) = native else {
            let cannot = || {
                Error::unsupported(format!("`{}` can't run on this device: {reason}", kernel.name))
            };
            // Without the hardware, neither clusters nor foreign memory exist.
            let runs = obstacle.is_none_or(|obstacle| obstacle == Obstacle::ManyRegistrations);
            let compiled = self.compile(kernel, None)?.filter(|_| runs).ok_or_else(cannot)?;
            let platform = self.journal.platform.clone();
            return self.unguarded(record, &reason, true, repeat, Written::Arena, || {
                Ok(platform.timed_launch(compiled, &shape, params)?)
            });
        };
        let stand_in = self.stand_in(kernel, obstacle)?;
        let prepared = self.modules.prepared(kernel);
        let code = prepared.as_ref().and_then(|prepared| prepared.module.as_deref());
        let allocates = code.is_some_and(calls_malloc);
        let keeps_state_outside = allocates || code.is_some_and(writes_surface);
        self.uses_heap |= allocates;
        let is_prepared =
            code.is_some() && (stand_in.is_some() || prepared.is_some_and(|p| p.state.is_empty()));
        let contained = is_prepared
            && !keeps_state_outside
            && matches!(obstacle, None | Some(Obstacle::Cluster | Obstacle::ManyRegistrations));
        self.unguarded(record, &reason, contained, repeat, Written::Host, || native(stand_in))
    }

    fn record<'a, C>(&self, request: &LaunchRequest<'a>, code: C) -> Launch<'a, C> {
        let LaunchRequest { shape, params, stream, .. } = *request;
        Launch { code, shape, params, stream, stack_limit: self.stack_limit }
    }

    fn repeat(&mut self, request: &LaunchRequest) -> Option<Box<Repeat>> {
        let LaunchRequest { kernel, shape, params, obstacle, cluster, .. } = *request;
        let is_ours = obstacle.is_none_or(|own| own == Obstacle::Cluster)
            && self.memory_obstacle(kernel, params).is_none()
            && words(0, params).all(|word| self.host.copy_of(word).is_none());
        let module = self.modules.id(&kernel.image)?;
        let code = self.modules.prepared(kernel)?.module.as_ref()?;
        let repeat = || Box::new(Repeat { module, shape, cluster, params: params.to_vec() });
        (is_ours && warpguard_passes::injection::uses_wgmma(code)).then(repeat)
    }

    /// For a launch that goes into a graph, and runs when that does. Gives the kernel to launch in
    /// place of the program's own, if it must be replaced.
    pub fn defer(
        &mut self,
        kernel: &Kernel,
        params: &[u8],
        obstacle: Option<Obstacle>,
    ) -> Result<Option<KernelId>> {
        self.prepare(kernel)?;
        self.follow_parameters(params)?;
        self.stand_in(kernel, obstacle)
    }

    /// The program's own build of a kernel will run by a route that we can't change.
    pub fn runs_unchanged(&mut self, kernel: &Kernel) -> Result<()> {
        self.prepare(kernel)?;
        self.modules.note_use(kernel, true)
    }

    /// Fails if the supervisor refuses a kernel or a graph that isn't covered.
    pub fn admit_opaque(&mut self, name: &str, reason: &str) -> Result<()> {
        self.journal.ask(|supervisor, _| supervisor.admit_opaque(name, reason))
    }

    /// Logs work that may read and write any memory. `run` does it, waits, and gives the device
    /// time.
    pub fn opaque(
        &mut self,
        name: &str,
        reason: &str,
        run: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        self.review_registrations()?;
        self.unguarded(&NativeLaunch::named(name), reason, false, None, Written::Host, run)
    }

    fn unguarded(
        &mut self,
        launch: &NativeLaunch,
        reason: &str,
        contained: bool,
        repeat: Option<Box<Repeat>>,
        written: Written,
        run: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        let name = launch.code.name;
        self.log_host_writes()?;
        if self
            .journal
            .ask(|supervisor, state| supervisor.replaces_opaque(state, name, contained))?
        {
            self.count(name, Some(reason), Ok(0))?;
            self.journal.device().synchronize()?;
            return self.may_have_written_all(Written::View);
        }
        let stands_alone = repeat.is_some();
        if stands_alone {
            self.journal.before()?;
        }
        self.journal.ask(|supervisor, state| supervisor.before_opaque(state, launch))?;
        let ran = self.journal.device().synchronize().map(|()| run());
        self.journal.ask(|supervisor, _| {
            supervisor.after_opaque();
            Ok(())
        })?;
        let nanos = self.count(name, Some(reason), ran?)?;
        self.may_have_written_all(written)?;
        let opaque = Opaque {
            name: name.to_owned(),
            reason: reason.to_owned(),
            nanos,
            digest: None,
            repeat,
        };
        self.journal.observe(&Op::Opaque(opaque))?;
        // From here on the host may change shared memory, which must not pass for an effect.
        if stands_alone || !self.host.shadows.is_empty() {
            self.journal.before()?;
        }
        self.host.shadows.log_polls(&mut self.journal)
    }

    fn may_have_written_all(&mut self, copy: Written) -> Result<()> {
        let view = &self.journal.view;
        let all: Vec<_> = view.shared.iter().map(|(&start, &end)| start..end).collect();
        self.host.shadows.launched(view, &all, copy)
    }

    /// `signs` are those of pinned memory in its parameters.
    fn launch_covered(&mut self, request: &LaunchRequest, signs: Vec<u64>) -> Result<()> {
        let LaunchRequest { kernel, shape, params, .. } = *request;
        let logged = self.log_kernel(kernel)?;
        let aliases = self.journal.view.aliases.len();
        self.log_host_writes()?;
        self.expose_reached(kernel, &shape, params, signs)?;
        // What the host wrote may have pointed to further registered memory.
        let is_same = self.journal.view.aliases.len() == aliases;
        let (id, code) = if is_same { logged } else { self.log_kernel(kernel)? };
        self.journal.before()?;
        self.modules.note_use(kernel, false)?;
        self.journal.view.begin_launch(self.journal.view.watch())?;
        let launch = self.record(request, Ptx { id, prepared: &code });
        let launched = self.journal.ask(|supervisor, state| supervisor.launch(state, &launch));
        let (by_supervisor, uncovered) = match &launched {
            Ok(Launched::No) => (false, None),
            Ok(Launched::Uncovered(reason)) => (false, Some(reason.clone())),
            Ok(Launched::Unprotected(reason)) => (true, Some(reason.clone())),
            Ok(Launched::Yes) | Err(_) => (true, None),
        };
        let ran = launched
            .and_then(|_| if by_supervisor { self.let_run() } else { self.run_plainly(request) });
        let nanos = self.count(&kernel.name, uncovered.as_deref(), ran)?;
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

    /// Gives the ID in the log and the code of the kernel's present build.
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
        if self.journal.ask(|supervisor, _| Ok(supervisor.lets_launches_run()))? {
            self.journal.device().launch(compiled, &shape, params)?;
            self.let_run()
        } else {
            Ok(self.journal.platform.timed_launch(compiled, &shape, params)?)
        }
    }

    /// Waits for a launch only if it can reach the host's memory. Its time is unknown, and so 0.
    fn let_run(&mut self) -> Result<u64> {
        self.journal.busy = true;
        if self.host.shadows.is_empty() { Ok(0) } else { self.journal.drain().map(|()| 0) }
    }

    /// An access to host memory that is out of reach is a fault, in a replica or on the CPU device.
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

    fn count(&self, name: &str, uncovered: Option<&str>, ran: Result<u64>) -> Result<u64> {
        if matches!(
            ran,
            Ok(_)
                | Err(Error::Device(device::Error::Fault { .. }) | Error::Stop(Stop::Detected(_)))
        ) {
            self.journal.platform.launched(name, uncovered);
        }
        ran
    }

    /// `None` if it isn't prepared. One that the device refuses counts as such from then on.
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

    /// The same, for a build that accesses registered memory where the program has it.
    fn compile_unchanged(&mut self, kernel: &Kernel) -> Result<Option<KernelId>> {
        let aliases = std::mem::take(&mut self.journal.view.aliases);
        let compiled = self.compile(kernel, None);
        self.journal.view.aliases = aliases;
        compiled
    }

    /// The prepared build, where the program's own would miss variables that have moved.
    fn stand_in(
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

/// The array behind a surface lies outside the arena.
fn writes_surface(prepared: &Prepared) -> bool {
    let mut opcodes = prepared.instructions().filter_map(|found| found.unknown_opcode.as_deref());
    opcodes.any(|opcode| ["sust", "sured"].contains(&opcode))
}
