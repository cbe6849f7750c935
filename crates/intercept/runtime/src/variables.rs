//! The variables of modules that run as they are.
//!
//! Machine code finds its variables where the driver has put them, so they can't move to the arena.
//! Each gets a *copy* there instead, which is what mirrors and checkpoints hold. The
//! host's reads and writes go to the copy. What kernels have written is *collected* into it only
//! when it is needed, and a copy that has been restored is *distributed* to the variables again.

use crate::image::Image;
use crate::image::native::Storage;
use crate::reach::words;
use crate::{Kind, Result, Runtime};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use warpguard_device::native::VariableCopy;
use warpguard_device::{self as device, Device, RangeSet};
use warpguard_recording::Op;

/// The alignment of each copy.
const ALIGNMENT: u64 = 16;
/// A larger variable with initial values is taken for a table, which kernels only read.
const LARGEST_STATE: u64 = 4096;

/// Gives the address and size of a module's variable, if it has one of that name.
pub type FindVariable<'a> = &'a dyn Fn(&str) -> Option<(u64, u64)>;

#[derive(Debug, Clone)]
pub struct Variable {
    /// Where the driver has put it.
    pub native: u64,
    pub copy: u64,
    pub len: u64,
    pub storage: Storage,
}

impl Variable {
    /// From the variable to its copy in the mirror at this offset.
    pub fn save(&self, offset: u64) -> VariableCopy {
        let is_global = self.storage != Storage::Constant;
        VariableCopy { to: self.copy + offset, from: self.native, len: self.len, is_global }
    }

    /// The other way round.
    pub fn load(&self, offset: u64) -> VariableCopy {
        VariableCopy { to: self.native, from: self.copy + offset, ..self.save(offset) }
    }
}

/// The variables of one module. Their copies share one allocation.
#[derive(Debug)]
pub struct Variables {
    pub list: Vec<Variable>,
    /// Their module has been unloaded, although a graph may still refer to them.
    is_gone: AtomicBool,
}

impl Variables {
    pub fn new(list: Vec<Variable>) -> Variables {
        Variables { list, is_gone: AtomicBool::new(false) }
    }

    /// The address and size of the allocation with the copies.
    pub fn copies(&self) -> (u64, u64) {
        let (first, last) = (&self.list[0], &self.list[self.list.len() - 1]);
        (first.copy, last.copy + last.len - first.copy)
    }

    /// Those that kernels are likely to write: all but constants and tables.
    pub fn state(&self) -> impl Iterator<Item = &Variable> {
        self.list.iter().filter(|variable| match variable.storage {
            Storage::Zeroed => true,
            Storage::Initialised => variable.len <= LARGEST_STATE,
            Storage::Constant | Storage::Managed => false,
        })
    }

    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }

    /// Brings the copies up to date. Any kernel may have written the variables, through a pointer.
    pub fn collect(&self, device: &dyn Device) -> device::Result<()> {
        let written = self.list.iter().filter(|found| found.storage != Storage::Constant);
        device.native().copy_variables(&mut written.map(|variable| variable.save(0)))
    }

    /// Gives the variables the values of their copies.
    pub fn distribute(&self, device: &dyn Device) -> device::Result<()> {
        device.native().copy_variables(&mut self.list.iter().map(|variable| variable.load(0)))
    }
}

/// What is known about the state that a module keeps outside the arena.
#[derive(Clone)]
pub enum ModuleState {
    None,
    Copied(Arc<Variables>),
    /// It has variables, and the supervisor wants no copies of them.
    Uncopied,
    /// It may have variables that have no copies, for this reason.
    Unknown(&'static str),
}

/// The variables of all modules that have been used.
#[derive(Default)]
pub struct NativeVariables {
    /// By the ID of the module's image.
    pub modules: HashMap<u64, ModuleState>,
    /// By each variable's own address, its module and its index there.
    by_address: BTreeMap<u64, (Arc<Variables>, usize)>,
    /// The addresses of all variables, and of their ends.
    addresses: RangeSet,
    /// The modules to whose variables the host has uploaded a pointer, so that any kernel may use
    /// them.
    pub in_memory: Vec<Arc<Variables>>,
    /// The addresses of the variables that the host has looked up, by image and name.
    pub looked_up: HashMap<u64, BTreeMap<String, Range<u64>>>,
}

impl NativeVariables {
    /// The variable that holds `address`, and its module's variables.
    pub fn containing(&self, address: u64) -> Option<(&Arc<Variables>, &Variable)> {
        let (_, (variables, index)) = self.by_address.range(..=address).next_back()?;
        let variable = &variables.list[*index];
        (address - variable.native < variable.len).then_some((variables, variable))
    }

    /// The modules into whose variables, or to whose ends, the words of `data` point. It lies at
    /// `address`.
    pub fn pointed_to(&self, address: u64, data: &[u8]) -> impl Iterator<Item = &Arc<Variables>> {
        let holder = |pointer| self.containing(pointer).or(self.containing(pointer - 1));
        self.pointers_in(address, data).filter_map(move |pointer| Some(holder(pointer)?.0))
    }

    /// The words of `data` that point into any variable or to its end, whether or not it has a copy.
    pub fn pointers_in(&self, address: u64, data: &[u8]) -> impl Iterator<Item = u64> {
        let ranges = self.addresses.ranges();
        let span =
            ranges.first().zip(ranges.last()).map_or(0..0, |(low, high)| low.start..high.end);
        let words = words(address, if span.is_empty() { &[] } else { data });
        words.filter(move |word| span.contains(word) && self.addresses.contains(*word))
    }

    /// Takes note of the pointers to variables in data that the host uploads.
    pub fn follow_data(&mut self, address: u64, data: &[u8]) {
        let found: Vec<_> = self.pointed_to(address, data).cloned().collect();
        found.into_iter().for_each(|variables| add_once(&mut self.in_memory, variables));
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Variables>> {
        self.modules.values().filter_map(|state| match state {
            ModuleState::Copied(variables) => Some(variables),
            _ => None,
        })
    }

    /// Forgets a module, and returns the allocation with its copies.
    pub fn remove(&mut self, image: u64) -> Option<u64> {
        self.looked_up.remove(&image);
        let ModuleState::Copied(gone) = self.modules.remove(&image)? else { return None };
        gone.is_gone.store(true, Relaxed);
        self.by_address.retain(|_, (variables, _)| !Arc::ptr_eq(variables, &gone));
        self.in_memory.retain(|variables| !Arc::ptr_eq(variables, &gone));
        Some(gone.copies().0)
    }
}

pub fn add_once(list: &mut Vec<Arc<Variables>>, variables: Arc<Variables>) {
    if !list.iter().any(|known| Arc::ptr_eq(known, &variables)) {
        list.push(variables);
    }
}

impl Runtime {
    /// The address and size of a variable of a module that runs as it is. `find` asks the driver, and
    /// is `None` on the CPU device.
    pub fn native_variable(
        &mut self,
        image: &Image,
        name: &str,
        find: Option<FindVariable>,
    ) -> Result<Option<(u64, u64)>> {
        self.module_state(image, find)?;
        let found = match find {
            Some(find) => find(name),
            None => self.emulated(image)?.variable(name),
        };
        let looked_up = self.journal.variables.looked_up.entry(image.id()).or_default();
        looked_up.extend(found.map(|(address, len)| (name.to_owned(), address..address + len)));
        Ok(found)
    }

    /// Whether `address` lies in such a variable that has a copy.
    pub fn is_variable(&self, address: u64) -> bool {
        self.journal.variables.containing(address).is_some()
    }

    /// Gives the module's variables their copies, if that is still to be done.
    pub(crate) fn module_state(
        &mut self,
        image: &Image,
        find: Option<FindVariable>,
    ) -> Result<ModuleState> {
        if let Some(state) = self.journal.variables.modules.get(&image.id()) {
            return Ok(state.clone());
        }
        let state = match find {
            Some(find) => self.copy_variables(image, find)?,
            None => {
                let module = self.emulated(image)?;
                self.copy_variables(image, &|name| module.variable(name))?
            }
        };
        if let ModuleState::Copied(variables) = &state {
            let entry =
                |(index, found): (usize, &Variable)| (found.native, (variables.clone(), index));
            self.journal.variables.by_address.extend(variables.list.iter().enumerate().map(entry));
        }
        self.journal.variables.modules.insert(image.id(), state.clone());
        Ok(state)
    }

    fn copy_variables(&mut self, image: &Image, find: FindVariable) -> Result<ModuleState> {
        let Some(symbols) = image.symbols() else {
            return Ok(ModuleState::Unknown("its module's variables can't be found"));
        };
        let (mut list, mut size) = (Vec::new(), 0);
        for (name, storage, _) in &symbols.variables {
            let (native, len) = match find(name) {
                _ if *storage == Storage::Managed => {
                    return Ok(ModuleState::Unknown("its module has a managed variable"));
                }
                Some(found) => found,
                None => {
                    return Ok(ModuleState::Unknown("the driver hides a variable of its module"));
                }
            };
            self.journal.variables.addresses.insert(native..native + len + 1);
            list.push(Variable { native, copy: size, len, storage: *storage });
            size += len.next_multiple_of(ALIGNMENT);
        }
        if list.is_empty() {
            return Ok(ModuleState::None);
        } else if !self.takes_native_state()? {
            return Ok(ModuleState::Uncopied);
        }
        // The first values are logged as a write, so they pass through the host.
        let address = self.claim(size, Kind::Device)?;
        self.journal.with_supervisor(|supervisor, state| supervisor.settle(state))?;
        let (device, mut data) = (self.journal.device(), vec![0; size as usize]);
        list.iter_mut().for_each(|variable| variable.copy += address);
        device.native().copy_variables(&mut list.iter().map(|variable| variable.save(0)))?;
        device.read(address, &mut data)?;
        self.store(&Op::Write { address, data: &data })?;
        let variables = Arc::new(Variables::new(list));
        self.journal.with_supervisor(|supervisor, _| {
            supervisor.note_variables(&variables);
            Ok(())
        })?;
        Ok(ModuleState::Copied(variables))
    }

    /// Comes before the host accesses `address`. If that lies in a variable, this brings the copies
    /// up to date, and returns the module's variables.
    pub(crate) fn open_variables(&mut self, address: u64) -> Result<Option<Arc<Variables>>> {
        let Some((variables, _)) = self.journal.variables.containing(address) else {
            return Ok(None);
        };
        let variables = variables.clone();
        self.journal.with_supervisor(|supervisor, state| supervisor.settle(state))?;
        variables.collect(self.journal.device())?;
        Ok(Some(variables))
    }
}
