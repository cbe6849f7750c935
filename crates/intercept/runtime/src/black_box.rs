//! Launches of kernels that can't be rewritten.
//!
//! Such a kernel is a *black box*: a function from its parameters and memory to memory. The runtime
//! finds out what else it may use, and offers the launch to the supervisor.

use crate::emulation::{EmulatedModule, Emulator};
use crate::image::{Image, Target};
use crate::shadows::Written;
use crate::variables::{FindVariable, ModuleState, add_once};
use crate::{BlackBoxUse, Error, LaunchRequest, Native, Obstacle};
use crate::{OpaqueDetails, Result, Runtime, Variables};
use std::collections::HashMap;
use std::sync::Arc;
use warpguard_device::KernelId;
use warpguard_device::native::{Call, Place};
use warpguard_ir::Instruction;
use warpguard_passes::Prepared;
use warpguard_recording::Repeat;

const HEAP: &str = "it calls the device's runtime, as for `malloc`, which keeps state of its own";
const UNCOPIED: &str = "this run doesn't keep its module's variables";
const SURFACE: &str = "it may write a surface whose array isn't covered";

/// What the driver can tell about the program's own build of a kernel.
pub trait OwnBuild {
    /// Gives the build an ID on the device. It is called once for each kernel.
    fn adopt(&self) -> Result<KernelId>;

    /// The address and size of a variable of its module.
    fn variable(&self, name: &str) -> Option<(u64, u64)>;

    /// Launches it as the program asked, waits, and returns the device time in nanoseconds. This
    /// serves where warpguard can't launch it itself, as in another context.
    fn run(&self) -> Result<u64>;
}

/// A kernel that runs as it is.
pub struct BlackBox {
    /// Tells a program's black boxes apart.
    pub id: u32,
    pub image: Arc<Image>,
    /// The mangled name.
    pub name: String,
    /// Its ID on the [native](warpguard_device::Device::native) device.
    pub kernel: KernelId,
    /// Its prepared PTX, if it has any.
    pub prepared: Option<Arc<Prepared>>,
    pub prints: bool,
    /// Its code has addresses of the arena in it: those of its module's variables.
    pub has_fixed_addresses: bool,
    /// Why its launches aren't covered.
    pub(crate) reason: String,
    /// The counters for its launches: as covered ones, and as ones that aren't.
    pub(crate) counters: [usize; 2],
    variables: Option<Arc<Variables>>,
    /// Why it may keep state that warpguard can't see.
    unmodelled: Option<&'static str>,
    uses_wgmma: bool,
    /// It is the program's own build, and uses nothing but memory and its module's variables.
    is_self_contained: bool,
    /// Its module has variables.
    pub(crate) has_variables: bool,
}

impl BlackBox {
    /// A kernel of a recording, which a replay has loaded.
    pub fn recorded(id: u32, name: &str, kernel: KernelId) -> BlackBox {
        BlackBox {
            id,
            image: Image::missing("", Target { architecture: 0, driver: None }).into(),
            name: name.into(),
            kernel,
            prepared: None,
            prints: false,
            has_fixed_addresses: false,
            reason: String::new(),
            counters: [0; 2],
            variables: None,
            unmodelled: None,
            uses_wgmma: false,
            is_self_contained: true,
            has_variables: false,
        }
    }
}

#[derive(Default)]
pub struct BlackBoxes {
    /// By the kernel's ID, and what kept the launch from being covered.
    known: HashMap<(u64, Option<Obstacle>), Arc<BlackBox>>,
    count: u32,
    pub emulator: Emulator,
    /// By the ID of the image.
    pub emulated: HashMap<u64, Arc<EmulatedModule>>,
}

impl Runtime {
    /// Runs and logs a launch that isn't covered, in the runtime's own context.
    pub(crate) fn launch_black_box(
        &mut self,
        request: &LaunchRequest,
        obstacle: Option<Obstacle>,
    ) -> Result<()> {
        let LaunchRequest { kernel, shape, params, cluster, .. } = *request;
        let black_box = match self.black_boxes.known.get(&(kernel.id, obstacle)) {
            Some(known) => known.clone(),
            None => self.add_black_box(request, obstacle)?,
        };
        if self.hints.everything && self.takes_native_state()? {
            self.hidden_buffers().into_iter().try_for_each(|buffer| self.expose(buffer))?;
        }
        let native = &self.journal.variables;
        let mut variables = Vec::new();
        let used = black_box.variables.iter().chain(native.pointed_to(0, params));
        used.chain(&native.in_memory).for_each(|used| add_once(&mut variables, used.clone()));
        let is_foreign = matches!(obstacle, Some(Obstacle::ForeignMemory | Obstacle::DeviceHeap));
        let may_use_heap = black_box.prepared.is_none() && self.uses_heap;
        let (may_read_textures, may_write_surface) =
            self.use_of_objects(kernel, black_box.prepared.is_some());
        let of_launch = (obstacle.filter(|_| is_foreign).map(Obstacle::reason))
            .or(may_use_heap.then_some(Obstacle::DeviceHeap.reason()))
            .or((may_write_surface && self.textures.unmodelled().is_some()).then_some(SURFACE));
        let unmodelled = black_box.unmodelled.or(of_launch);
        let reaches_registered_memory = !self.journal.view.aliases.is_empty();
        let usage = BlackBoxUse {
            can_be_replayed: black_box.is_self_contained
                && !(of_launch.is_some() || reaches_registered_memory || may_read_textures),
            kernel: &black_box,
            cluster,
            variables: &variables,
            unmodelled,
            may_read_textures,
            may_write_surface,
            reaches_registered_memory,
        };
        let launch = self.record(request, Native { name: &kernel.name, black_box: Some(usage) });
        let details = OpaqueDetails { cluster, kernel: Some(kernel) };
        let repeat = black_box.uses_wgmma.then(|| self.repeat(request, obstacle)).flatten();
        let call = Call { kernel: black_box.kernel, shape, cluster, params };
        // Calls that only the driver sees, such as a copy from an array, must find its work done.
        let needs_wait = black_box.prints || unmodelled.is_some() || usage.may_read_textures;
        self.note_graph_launch(launch.into(), None, needs_wait);
        // The CPU device's builds go to the arena's copy of registered memory.
        let written = if request.own_build.is_some() { Written::Host } else { Written::Arena };
        self.run_opaque(&launch, &black_box.reason, &details, repeat, written, |runtime| {
            if needs_wait || !runtime.lets_launches_run()? {
                return Ok(runtime.journal.platform.timed_call(&call)?);
            }
            runtime.journal.device().native().call(&call, Place::Anywhere)?;
            runtime.leave_running()
        })
    }

    /// Finds the build that is to run, and what it uses.
    fn add_black_box(
        &mut self,
        request: &LaunchRequest,
        obstacle: Option<Obstacle>,
    ) -> Result<Arc<BlackBox>> {
        let kernel = request.kernel;
        let reason = self.reason(kernel, obstacle);
        let cannot_run =
            || Error::unsupported(format!("`{}` can't run on this device: {reason}", kernel.name));
        // Without the hardware, neither clusters nor foreign memory exist.
        let lacks_hardware = request.own_build.is_none()
            && (obstacle.is_some_and(|obstacle| !obstacle.can_be_emulated())
                || kernel.definition_even_if_hidden().is_err());
        if lacks_hardware {
            return Err(cannot_run());
        }
        let has_ptx = self.modules.prepared(kernel).is_some();
        let replacement = match request.own_build {
            Some(_) => self.replacement(kernel, obstacle)?,
            None if has_ptx => Some(self.compile(kernel, None)?.ok_or_else(cannot_run)?),
            None => None,
        };
        let id = match (replacement, request.own_build) {
            (Some(id), _) => id,
            (None, Some(own_build)) => own_build.adopt()?,
            (None, None) => {
                self.emulated(&kernel.image)?.compile(self.journal.device(), &kernel.name)?
            }
        };
        let loaded = self.modules.prepared(kernel);
        let has_state = loaded.as_ref().is_none_or(|loaded| !loaded.state.is_empty());
        let prepared = loaded.and_then(|loaded| loaded.module.clone());
        let find = request.own_build.map(|build| move |name: &str| build.variable(name));
        let state = match has_state && replacement.is_none() {
            true => {
                self.module_state(&kernel.image, find.as_ref().map(|find| find as FindVariable))?
            }
            false => ModuleState::None,
        };
        let calls = driver_calls(kernel.image.as_ref(), &kernel.name, prepared.as_deref());
        let uses_heap = calls.iter().any(|name| !["vprintf", "__assertfail"].contains(&&**name));
        self.uses_heap |= uses_heap;
        let is_known = !matches!(state, ModuleState::Unknown(_));
        let has_variables = !matches!(state, ModuleState::None);
        let prints = calls.iter().any(|name| name == "vprintf");
        let (variables, unmodelled) = match state {
            ModuleState::Uncopied => (None, Some(UNCOPIED)),
            ModuleState::None => (None, None),
            ModuleState::Copied(variables) => (Some(variables), None),
            ModuleState::Unknown(reason) => (None, Some(reason)),
        };
        let platform = &self.journal.platform;
        let black_box = Arc::new(BlackBox {
            id: self.black_boxes.count,
            image: kernel.image.clone(),
            name: kernel.name.clone(),
            kernel: id,
            prints,
            has_variables,
            is_self_contained: replacement.is_none() && is_known && !prints && !uses_heap,
            has_fixed_addresses: has_state && replacement.is_some(),
            counters: [None, Some(&*reason)].map(|reason| platform.counter(&kernel.name, reason)),
            variables,
            unmodelled: unmodelled.or(uses_heap.then_some(HEAP)),
            uses_wgmma: prepared
                .as_deref()
                .is_some_and(|code| warpguard_passes::injection::uses_wgmma(code)),
            prepared,
            reason,
        });
        self.black_boxes.count += 1;
        // The CPU device's build depends on the registered memory that kernels can reach.
        if request.own_build.is_some()
            || self.journal.view.aliases.is_empty() && !self.host.has_registrations()
        {
            self.black_boxes.known.insert((kernel.id, obstacle), black_box.clone());
        }
        Ok(black_box)
    }

    /// What a replay needs to run this launch of a kernel with `wgmma` in the sandbox; `None` unless
    /// it keeps to the arena.
    fn repeat(
        &mut self,
        request: &LaunchRequest,
        obstacle: Option<Obstacle>,
    ) -> Option<Box<Repeat>> {
        let LaunchRequest { kernel, shape, params, cluster, .. } = *request;
        let is_ours = obstacle.is_none_or(|obstacle| obstacle == Obstacle::Cluster)
            && self.memory_obstacle(kernel, params).is_none()
            && self.texture_obstacle(kernel).is_none()
            && crate::reach::words(0, params).all(|word| self.host.copy_of(word).is_none());
        let module = self.modules.id(&kernel.image)?;
        is_ours.then(|| Box::new(Repeat { module, shape, cluster, params: params.to_vec() }))
    }

    /// The program is about to unload a module, so no launch of its kernels can be repeated later.
    pub fn unload(&mut self, image: &Image) -> Result<()> {
        if self.has_finished && !self.journal.busy {
            return Ok(());
        }
        let is_its_own = |black_box: &Arc<BlackBox>| black_box.image.id() == image.id();
        let has_copies =
            matches!(self.journal.variables.modules.get(&image.id()), Some(ModuleState::Copied(_)));
        if has_copies || self.black_boxes.known.values().any(is_its_own) {
            self.journal.with_supervisor(|supervisor, state| supervisor.settle(state))?;
            self.journal.drain()?;
            self.black_boxes.known.retain(|_, black_box| !is_its_own(black_box));
            self.generation += 1;
        }
        self.black_boxes.emulated.remove(&image.id());
        self.journal.variables.remove(image.id()).map_or(Ok(()), |copies| self.release(copies))
    }

    /// Forgets all black boxes and their variables, since their context ends.
    pub(crate) fn forget_black_boxes(&mut self) -> Result<()> {
        if !self.black_boxes.known.is_empty() {
            self.journal.with_supervisor(|supervisor, state| supervisor.settle(state))?;
        }
        self.black_boxes.known.clear();
        self.black_boxes.emulated.clear();
        self.generation += 1;
        let images: Vec<u64> = self.journal.variables.modules.keys().copied().collect();
        let mut copies: Vec<u64> =
            images.into_iter().filter_map(|image| self.journal.variables.remove(image)).collect();
        copies.sort_unstable();
        copies.into_iter().try_for_each(|copies| self.release(copies))
    }
}

/// The functions of the driver that a kernel may call.
fn driver_calls(image: &Image, kernel: &str, prepared: Option<&Prepared>) -> Vec<String> {
    let Some(prepared) = prepared else {
        let calls = image.symbols().into_iter().flat_map(|symbols| symbols.calls(kernel));
        return calls.map(str::to_owned).collect();
    };
    let callees =
        prepared.instructions().filter_map(Instruction::callee).map(|callee| callee.name());
    let is_defined =
        |name: &&str| prepared.functions.iter().any(|f| f.name() == *name && !f.body.is_empty());
    callees.filter(|name| !is_defined(name)).map(str::to_owned).collect()
}
