//! Launches: covered ones, which a replay can repeat, and opaque ones, which it can't.

use crate::host_memory::words;
use crate::{Error, Kernel, Launched, Result, Runtime, Stop};
use warpguard_device::{self as device, KernelId, LaunchShape};
use warpguard_ptx::analysis::Root;
use warpguard_recording::{Launch, Op, Opaque, Repeat};

/// Launches as the program asked, waits, and gives the device time in nanoseconds. Given a kernel
/// of the device, it launches that in place of the program's own.
pub type Native<'a> = &'a dyn Fn(Option<KernelId>) -> Result<u64>;

/// The name under which the launch of a graph is logged.
pub const GRAPH_LAUNCH: &str = "cuGraphLaunch";

pub struct Request<'a> {
    pub kernel: &'a Kernel,
    pub shape: LaunchShape,
    /// Packed by the kernel's signature.
    pub params: &'a [u8],
    pub obstacle: Option<Obstacle>,
    /// The blocks of a cluster, if the launch gives them.
    pub cluster: Option<[u32; 3]>,
    /// `None` on a device that runs nothing but PTX.
    pub native: Option<Native<'a>>,
}

/// What keeps one launch from being covered, whatever its kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Cluster,
    /// The clusters are an attribute of the program's own build, which no other build has.
    ClusterAttribute,
    ForeignMemory,
    OtherContext,
    OtherPtx,
}

impl Obstacle {
    pub fn reason(self) -> &'static str {
        match self {
            Obstacle::Cluster | Obstacle::ClusterAttribute => {
                "it is launched in clusters of blocks; launch it without cluster dimensions"
            }
            Obstacle::ForeignMemory => {
                "a parameter points into memory that warpguard doesn't model (IPC, the program's \
                 own mappings, a graph's allocations, the host's heap or stack, or registered \
                 memory by its host address); use cudaMalloc, cudaMallocManaged or \
                 cudaHostGetDevicePointer"
            }
            Obstacle::OtherContext => {
                "it runs on a second GPU or in a second context; use one context, and show one GPU \
                 with CUDA_VISIBLE_DEVICES"
            }
            Obstacle::OtherPtx => {
                "the machine code that this GPU runs was not made from the PTX beside it; embed \
                 the PTX of the same architecture, as `-arch=sm_XX` does"
            }
        }
    }

    /// Whether the prepared build can stand in for the program's own.
    fn allows_prepared(self) -> bool {
        matches!(self, Obstacle::Cluster | Obstacle::ForeignMemory)
    }
}

impl Runtime {
    pub fn launch(&mut self, request: &Request) -> Result<()> {
        let Request { kernel, shape, params, native, .. } = *request;
        shape.validate()?;
        self.prepare(kernel)?;
        self.host.expose_targets(&mut self.journal, 0, params);
        let foreign = || self.points_outside(kernel, params).then_some(Obstacle::ForeignMemory);
        let obstacle = request.obstacle.or_else(foreign);
        let of_kernel = match self.modules.prepared(kernel) {
            Some(prepared) => prepared.uncovered.clone(),
            None => kernel.definition().err().map(str::to_owned),
        };
        let reason = match of_kernel.or(obstacle.map(|obstacle| obstacle.reason().to_owned())) {
            Some(reason) => reason,
            None => match self.launch_covered(request) {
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
        let Some(native) = native else {
            let cannot = || {
                Error::unsupported(format!("`{}` can't run on this device: {reason}", kernel.name))
            };
            // Without the hardware, neither clusters nor foreign memory exist.
            let compiled =
                self.compile(kernel)?.filter(|_| obstacle.is_none()).ok_or_else(cannot)?;
            let platform = self.journal.platform.clone();
            return self.unguarded(&kernel.name, &reason, true, repeat, || {
                Ok(platform.timed_launch(compiled, &shape, params)?)
            });
        };
        let stand_in = self.stand_in(kernel, obstacle)?;
        let is_prepared = self
            .modules
            .prepared(kernel)
            .is_some_and(|p| p.module.is_some() && (p.state.is_empty() || stand_in.is_some()));
        let contained = is_prepared && obstacle.is_none_or(|own| own == Obstacle::Cluster);
        self.unguarded(&kernel.name, &reason, contained, repeat, || native(stand_in))
    }

    fn repeat(&mut self, request: &Request) -> Option<Box<Repeat>> {
        let Request { kernel, shape, params, obstacle, cluster, .. } = *request;
        let is_ours = obstacle.is_none_or(|own| own == Obstacle::Cluster)
            && !self.points_outside(kernel, params);
        let module = self.modules.id(&kernel.image)?;
        let code = self.modules.prepared(kernel)?.module.as_ref()?;
        let repeat = || Box::new(Repeat { module, shape, cluster, params: params.to_vec() });
        (is_ours && warpguard_passes::instrument::uses_wgmma(code)).then(repeat)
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
        self.host.expose_targets(&mut self.journal, 0, params);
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
        self.unguarded(name, reason, false, None, run)
    }

    fn unguarded(
        &mut self,
        name: &str,
        reason: &str,
        contained: bool,
        repeat: Option<Box<Repeat>>,
        run: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        self.host.log_writes(&mut self.journal)?;
        if self
            .journal
            .ask(|supervisor, state| supervisor.replaces_opaque(state, name, contained))?
        {
            self.count(name, Some(reason), Ok(0))?;
            self.journal.device().synchronize()?;
            self.host.device_wrote();
            return Ok(());
        }
        let stands_alone = repeat.is_some();
        if stands_alone {
            self.journal.before()?;
        }
        self.journal.ask(|supervisor, state| supervisor.before_opaque(state, name))?;
        self.journal.device().synchronize()?;
        let nanos = self.count(name, Some(reason), run())?;
        self.host.device_wrote();
        let opaque = Opaque {
            name: name.to_owned(),
            reason: reason.to_owned(),
            nanos,
            digest: None,
            repeat,
        };
        self.journal.observe(&Op::Opaque(opaque))?;
        // From here on the host may change shared memory, which must not pass for an effect.
        if stands_alone || self.host.any_exposed() { self.journal.before() } else { Ok(()) }
    }

    fn launch_covered(&mut self, &Request { kernel, shape, params, .. }: &Request) -> Result<()> {
        let lost =
            || device::Error::Failed(format!("`{}` is covered but not prepared", kernel.name));
        let (module, next) =
            (self.modules.id(&kernel.image).ok_or_else(lost)?, self.modules.kernels_logged);
        let prepared = self.modules.prepared(kernel).ok_or_else(lost)?;
        let (id, code) =
            (*prepared.logged.get_or_insert(next), prepared.module.clone().ok_or_else(lost)?);
        if id == next {
            self.modules.kernels_logged += 1;
            self.journal.observe(&Op::Kernel { id, module, name: kernel.name.clone() })?;
        }
        self.host.log_writes(&mut self.journal)?;
        self.journal.before()?;
        self.modules.note_use(kernel, false)?;
        let mut launch = Launch { kernel: id, shape, params, nanos: 0 };
        let launched =
            self.journal.ask(|supervisor, state| supervisor.launch(state, &code, &launch));
        let (ran, uncovered) = match launched {
            Ok(Launched::Yes) => (self.let_run(), None),
            Ok(Launched::Unprotected(reason)) => (self.let_run(), Some(reason)),
            Ok(verdict) => {
                let compiled = self.compile(kernel)?.ok_or_else(lost)?;
                let ran = if self.journal.ask(|supervisor, _| Ok(supervisor.lets_launches_run()))? {
                    let launched = self.journal.device().launch(compiled, &shape, params);
                    launched.map_err(Error::from).and_then(|()| self.let_run())
                } else {
                    self.journal
                        .platform
                        .timed_launch(compiled, &shape, params)
                        .map_err(Error::from)
                };
                let uncovered =
                    if let Launched::Uncovered(reason) = verdict { Some(reason) } else { None };
                (ran, uncovered)
            }
            Err(error) => (Err(error), None),
        };
        launch.nanos = self.count(&kernel.name, uncovered.as_deref(), ran)?;
        self.host.device_wrote();
        self.journal.observe(&Op::Launch(launch))
    }

    /// Waits for a launch only if it can reach the host's memory. Its time is unknown, and so 0.
    fn let_run(&mut self) -> Result<u64> {
        self.journal.busy = true;
        if self.host.any_exposed() { self.journal.drain().map(|()| 0) } else { Ok(0) }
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
    fn compile(&mut self, kernel: &Kernel) -> Result<Option<KernelId>> {
        let Some(prepared) = self.modules.prepared(kernel) else { return Ok(None) };
        if let (None, Some(module)) = (prepared.compiled, &prepared.module) {
            let compiled = self.journal.device().compile(module, &kernel.name);
            if let Err(device::Error::Unsupported(reason)) = &compiled {
                (prepared.module, prepared.uncovered) = (None, Some(reason.clone()));
            }
            prepared.compiled = Some(compiled?);
        }
        Ok(prepared.compiled)
    }

    /// The prepared build, where the program's own would miss variables that have moved.
    fn stand_in(
        &mut self,
        kernel: &Kernel,
        obstacle: Option<Obstacle>,
    ) -> Result<Option<KernelId>> {
        let has_state = self.modules.prepared(kernel).is_some_and(|p| !p.state.is_empty());
        let wanted = has_state && obstacle.is_none_or(Obstacle::allows_prepared);
        let compiled = match wanted.then(|| self.compile(kernel)) {
            None | Some(Err(Error::Device(device::Error::Unsupported(_)))) => None,
            Some(compiled) => compiled?,
        };
        self.modules.note_use(kernel, compiled.is_none())?;
        Ok(compiled)
    }

    fn points_outside(&self, kernel: &Kernel, params: &[u8]) -> bool {
        let platform = &self.journal.platform;
        // Padding and unused fields often hold the host's addresses, and a size may equal a low one.
        let is_pageable = |word: u64| word >> 32 != 0 && platform.is_pageable(word);
        let is_loaded = |word| {
            let Ok((_, definition)) = kernel.definition() else { return false };
            Root::all(definition, |_| false).into_iter().any(|root| root.value(params) == word)
        };
        words(0, params).filter(|&word| !Runtime::is_ours(word)).any(|word| {
            self.pointer(word).is_some()
                || platform.is_foreign(word)
                || is_pageable(word) && is_loaded(word)
        })
    }
}
