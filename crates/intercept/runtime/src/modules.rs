//! The modules that the program has used: where their variables lie, and their prepared kernels.

use crate::image::Image;
use crate::kernel::refused;
use crate::reach::DryRuns;
use crate::view::View;
use crate::{Error, Kernel, Kind, Result, Runtime};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use warpguard_device::{Alias, KernelId};
use warpguard_ir::Qualifier;
use warpguard_passes::texture_table::{TABLE, Usage};
use warpguard_passes::{self as passes, Placement, Prepared};
use warpguard_ptx::analysis::{address_taken, reachable};
use warpguard_ptx::{Init, Module, Space, Variable, is_renamed};
use warpguard_recording::Op;

/// Stands for all function addresses among the names of a module's state.
const FUNCTIONS: &str = "the addresses of device functions";

#[derive(Default)]
pub struct Modules {
    /// The modules, by the ID of their image.
    loaded: HashMap<u64, Loaded>,
    /// How many builds of kernels have been logged, which is the next one's ID.
    pub kernels_logged: u32,
}

struct Loaded {
    /// Where its variables lie in the arena, or why they couldn't be moved there.
    placement: std::result::Result<Placement, String>,
    /// Whether its variables have been given their initial values since the last reset.
    initialised: bool,
    kernels: HashMap<String, LoadedKernel>,
    /// The names of the state that has been used in the arena.
    moved: BTreeSet<String>,
    /// The names of the state that has been used where the driver put it.
    native: BTreeSet<String>,
}

pub struct LoadedKernel {
    /// The prepared code, or `None` if the kernel couldn't be prepared.
    pub module: Option<Arc<Prepared>>,
    /// Why its launches can't be covered, if they can't.
    pub uncovered: Option<String>,
    /// The names of what it shares with the host and with other kernels, other than through
    /// parameters.
    pub state: Vec<String>,
    pub textures: Usage,
    /// The [build for the driver's objects](Modules::for_driver_objects), once there is one.
    for_driver_objects: Option<KernelId>,
    /// One build for each set of registered memory that it has been able to reach.
    pub builds: HashMap<Vec<Alias>, Build>,
}

/// A prepared kernel, whose accesses to registered memory go to the arena.
pub struct Build {
    pub module: Arc<Prepared>,
    /// Its ID in the [view](crate::view).
    pub id: KernelId,
    /// Its ID in the log, once it is there.
    pub logged: Option<u32>,
    /// Whether it can tell a polling host that its results are ready.
    pub signals: bool,
    pub dry_runs: DryRuns,
    /// Whether all its accesses derive from its parameters. The key says which words of those point
    /// into the arena.
    pub keeps_to_roots: HashMap<Vec<bool>, bool>,
}

impl Modules {
    pub fn reset(&mut self) {
        for loaded in self.loaded.values_mut() {
            loaded.initialised = false;
            loaded.moved.clear();
            loaded.native.clear();
        }
    }

    /// What [`Runtime::prepare`] made; `None` for a kernel with no PTX.
    pub fn prepared(&mut self, kernel: &Kernel) -> Option<&mut LoadedKernel> {
        self.loaded.get_mut(&kernel.image.id())?.kernels.get_mut(&kernel.name)
    }

    /// The module's ID in the log.
    pub fn id(&self, image: &Image) -> Option<u32> {
        Some(self.loaded.get(&image.id())?.placement.as_ref().ok()?.module)
    }

    /// A build of a prepared kernel that keeps its instructions on textures and surfaces, and so
    /// uses the driver's objects. Returns its ID in the view.
    pub fn for_driver_objects(&mut self, kernel: &Kernel, view: &View) -> Option<KernelId> {
        let loaded = self.loaded.get_mut(&kernel.image.id())?;
        let known = &mut loaded.kernels.get_mut(&kernel.name)?.for_driver_objects;
        if known.is_none() {
            let mut placement = loaded.placement.clone().ok()?;
            placement.variables.remove(TABLE);
            let built = passes::prepare(kernel.definition().ok()?.0, &kernel.name, &placement);
            *known = Some(view.add_kernel(&built.ok()?.to_ptx(), &kernel.name));
        }
        *known
    }

    /// Notes which build of a kernel is about to run: the program's own if `native`, and otherwise
    /// the prepared one. The two have separate copies of the module's state, so this fails if both
    /// would use the same part of it.
    pub fn note_use(&mut self, kernel: &Kernel, native: bool) -> Result<()> {
        let Some(loaded) = self.loaded.get_mut(&kernel.image.id()) else { return Ok(()) };
        let Some(prepared) = loaded.kernels.get(&kernel.name) else { return Ok(()) };
        if prepared.state.is_empty() {
            return Ok(());
        }
        let users = if native { &mut loaded.native } else { &mut loaded.moved };
        users.extend(prepared.state.iter().cloned());
        loaded.check_coherent()
    }
}

impl Loaded {
    /// Fails if some state has been used both in the arena and where the driver put it.
    fn check_coherent(&self) -> Result<()> {
        let Some(name) = self.moved.intersection(&self.native).next() else { return Ok(()) };
        let mut users: Vec<_> = (self.kernels.iter().filter(|(_, k)| k.state.contains(name)))
            .map(|(kernel, prepared)| match &prepared.uncovered {
                Some(reason) => format!("`{kernel}` ({reason})"),
                None => format!("`{kernel}`"),
            })
            .collect();
        users.sort();
        Err(Error::unsupported(format!(
            "warpguard has moved `{name}`, but a kernel that must run unchanged uses it too (one \
             that can't be rewritten, is in a graph that can't be taken apart, or runs in a \
             second context), and would see another copy. Its users are {}. Pass it as a parameter \
             instead",
            users.join(", ")
        )))
    }
}

/// Whether a kernel has a fence or a write that reaches the whole system, or a volatile store.
fn signals(prepared: &Prepared) -> bool {
    prepared.instructions().any(|instruction| {
        let only_reads = instruction.effects().accesses().any(|access| !access.writes());
        match instruction.global_access() {
            Some(access) if access.writes() && instruction.has(Qualifier::Volatile) => true,
            _ => {
                instruction.has(Qualifier::Sys)
                    && (instruction.effects().fence.is_some() || !only_reads)
            }
        }
    })
}

/// Whether kernels may write a variable. Two copies of any other do no harm.
fn is_state(variable: &Variable) -> bool {
    crate::image::native::is_state(&variable.name, variable.size())
}

/// The variables that a kernel names, and those that their initialisers point to.
fn state_of(module: &Module, kernel: &str) -> Vec<String> {
    let variables: HashMap<&str, &Variable> =
        passes::variables(module).map(|variable| (variable.name.as_str(), variable)).collect();
    let functions = address_taken(module);
    let (mut state, mut names) = (BTreeSet::new(), Vec::new());
    for instruction in reachable(module, kernel).into_iter().flat_map(|f| f.instructions()) {
        match instruction.call() {
            Some(call) => state.extend(call.prototype.map(|_| FUNCTIONS)),
            None => names.extend(instruction.operands.iter().flat_map(|operand| operand.names())),
        }
    }
    while let Some(name) = names.pop() {
        if functions.iter().any(|function| function.name == name) {
            state.insert(FUNCTIONS);
        } else if let Some(variable) =
            variables.get(name).filter(|v| is_state(v) && state.insert(name))
        {
            names.extend(variable.init.iter().flat_map(Init::names));
        }
    }
    state.into_iter().map(str::to_owned).collect()
}

impl Runtime {
    /// The address and size of a module's variable; `None` if it hasn't been moved to the arena.
    pub fn variable(&mut self, image: &Image, name: &str) -> Result<Option<(u64, u64)>> {
        let Ok(ptx) = image.ptx() else { return Ok(None) };
        let visible =
            |v: &&Variable| v.name == name && matches!(v.space, Space::Global | Space::Const);
        let Some(variable) = ptx.module.variables().find(visible) else {
            let is_ambiguous = ptx.module.variables().any(|v| is_renamed(&v.name, name));
            let problem =
                format!("several linked units have a private `{name}`; rename all but one");
            return if is_ambiguous { Err(Error::unsupported(problem)) } else { Ok(None) };
        };
        let Some(loaded) = self.load(image)? else { return Ok(None) };
        let placement = loaded.placement.as_ref().ok();
        let Some(&address) = placement.and_then(|p| p.variables.get(name)) else { return Ok(None) };
        loaded.moved.insert(name.to_owned());
        loaded.check_coherent()?;
        Ok(Some((address, variable.size())))
    }

    /// The build for the registered memory that kernels can reach now; `None` if it isn't prepared.
    pub(crate) fn build(&mut self, kernel: &Kernel) -> Option<&mut Build> {
        let (view, prepared) = (&self.journal.view, self.modules.prepared(kernel)?);
        let plain = prepared.module.as_ref()?;
        Some(prepared.builds.entry(view.aliases.clone()).or_insert_with(|| {
            let module = Arc::new(passes::alias(Prepared::clone(plain), &view.aliases));
            let id = view.add_kernel(&module.to_ptx(), &kernel.name);
            let (dry_runs, keeps_to_roots) = Default::default();
            Build { signals: signals(&module), module, id, logged: None, dry_runs, keeps_to_roots }
        }))
    }

    /// Loads the kernel's module and prepares the kernel, once. [`Modules::prepared`] then has the
    /// result.
    pub(crate) fn prepare(&mut self, kernel: &Kernel) -> Result<()> {
        let Some(loaded) = self.load(&kernel.image)? else { return Ok(()) };
        if loaded.kernels.contains_key(&kernel.name) {
            return Ok(());
        }
        let Ok((whole, _)) = kernel.definition() else { return Ok(()) };
        let prepared = loaded.placement.as_ref().map_err(String::clone).and_then(|placement| {
            passes::prepare(whole, &kernel.name, placement).map_err(|refusal| refused(&refusal))
        });
        let uncovered = match &prepared {
            Ok(module) => crate::kernel::uncovered(module),
            Err(reason) => Some(reason.clone()),
        };
        let (module, state) = (prepared.ok().map(Arc::new), state_of(whole, &kernel.name));
        let textures = Usage::of(reachable(whole, &kernel.name));
        let (for_driver_objects, builds) = Default::default();
        let prepared =
            LoadedKernel { module, uncovered, state, textures, for_driver_objects, builds };
        loaded.kernels.insert(kernel.name.clone(), prepared);
        Ok(())
    }

    /// Places and initialises the module's variables, if that is still to be done. `None` if the
    /// image has no PTX.
    fn load(&mut self, image: &Image) -> Result<Option<&mut Loaded>> {
        let Ok(ptx) = image.ptx() else { return Ok(None) };
        let known = self.modules.loaded.get(&image.id());
        if known.is_some_and(|loaded| loaded.initialised) {
            return Ok(self.modules.loaded.get_mut(&image.id()));
        }
        let again = known.is_some();
        let mut placement = match known {
            Some(loaded) => loaded.placement.clone(),
            None => Ok(self.place(&ptx.module, &ptx.text)?),
        };
        if let Ok(placed) = &placement
            && let Some(reason) = self.initialise(&ptx.module, placed, again)?
        {
            placement = Err(reason);
        }
        let (kernels, moved, native) = Default::default();
        let new = Loaded { placement, initialised: false, kernels, moved, native };
        let loaded = self.modules.loaded.entry(image.id()).or_insert(new);
        loaded.initialised = true;
        Ok(Some(loaded))
    }

    /// Allocates the module's variables in the arena, and logs the module.
    fn place(&mut self, module: &Module, text: &str) -> Result<Placement> {
        let mut placement =
            Placement { module: self.modules.loaded.len() as u32, ..Placement::default() };
        for variable in passes::variables(module) {
            let kind = if variable.is_managed() { Kind::Managed } else { Kind::Device };
            // Allocations are aligned to 512 bytes, so only a larger alignment needs room to spare.
            let align = u64::from(variable.alignment());
            let spare = align.saturating_sub(512);
            let address = self.claim(variable.size().max(1).saturating_add(spare), kind)?;
            placement.variables.insert(variable.name.clone(), address.next_multiple_of(align));
        }
        placement.variables.extend(self.place_texture_table(module)?);
        let (id, variables) = (placement.module, placement.variables.clone());
        self.journal.observe(&Op::Module { id, ptx: text.as_bytes(), variables })?;
        Ok(placement)
    }

    /// Writes the variables' initial values; `again` is true after a reset. Returns the reason if
    /// an initialiser isn't supported.
    fn initialise(
        &mut self,
        module: &Module,
        placement: &Placement,
        again: bool,
    ) -> Result<Option<String>> {
        // A managed variable belongs to no context, and the host may have set it since the reset.
        let afresh =
            |variable: &&Variable| variable.size() > 0 && !(again && variable.is_managed());
        for variable in passes::variables(module).filter(afresh) {
            let address = placement.variables[&variable.name];
            match passes::initial_bytes(module, variable, placement) {
                Ok(Some(data)) => self.store(&Op::Write { address, data: &data })?,
                Ok(None) if again => {
                    self.store(&Op::Fill { address, len: variable.size(), pattern: 0 })?
                }
                Ok(None) => {}
                Err(refusal) => return Ok(Some(refused(&refusal))),
            }
        }
        Ok(None)
    }
}
