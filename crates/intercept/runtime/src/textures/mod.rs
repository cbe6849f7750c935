//! CUDA arrays, and texture and surface objects.
//!
//! Each array is an ordinary allocation in the arena, and each object has a descriptor in a
//! [table](warpguard_passes::texture_table) there. Covered kernels use only those, so the log holds
//! all that a replay, a mirror or a checkpoint needs.
//!
//! On a GPU the driver has the same arrays and objects, for kernels that run unchanged. The arena's
//! copy of an array is the true one. The driver's is brought up to date before opaque work, and
//! what that work may have written is copied back.

mod describe;

pub use describe::{Array, ArrayShape, Format, Number, Resource, Sampling};
pub use warpguard_passes::texture_table::AddressMode;

use crate::{Kernel, Kind, Obstacle, Result, Runtime};
use describe::Described;
use std::collections::BTreeMap;
use std::sync::Arc;
use warpguard_device::{self as device, KernelId};
use warpguard_passes::texture_table::{
    Descriptor, ENTRIES, ENTRY_BYTES, TABLE, TABLE_BYTES, Usage,
};
use warpguard_ptx::Module;
use warpguard_recording::Op;

const TOO_MANY: &str = "the program has more than 4,094 textures and surfaces; destroy those that \
                        it no longer needs";
const OUTSIDE: &str = "a texture reads memory that warpguard doesn't model; use cudaMalloc";
const EARLIER_RELEASE: &str = "an earlier release, which didn't cover textures and surfaces, \
                               began this checkpoint; use another folder";

/// The real driver's copy of an array.
pub trait DriverArray: Send + Sync {
    /// Copies the whole array, and waits for that.
    fn copy(&self, array: &Array, direction: Direction) -> Result<()>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToDriver,
    FromDriver,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectKind {
    Texture,
    Surface,
}

/// An object that the program creates.
pub enum Object {
    Texture(Resource, Sampling),
    Surface(Array),
    /// It has something that warpguard doesn't model. The text says what, with the remedy.
    Unmodelled(ObjectKind, &'static str),
}

struct LiveArray {
    array: Array,
    driver: Option<Arc<dyn DriverArray>>,
    /// Whether the driver's copy may differ from the arena's.
    is_stale: bool,
    /// Whether it has been bound to a surface reference, which only unchanged kernels use.
    has_reference: bool,
}

#[derive(Default)]
pub(crate) struct Textures {
    /// False while a checkpoint of an earlier release is followed.
    are_covered: bool,
    /// The table's address, once a module needs it.
    table: Option<u64>,
    /// The arrays by their addresses, and those addresses by the program's handles.
    arrays: BTreeMap<u64, LiveArray>,
    addresses: BTreeMap<u64, u64>,
    /// The objects, by their handles.
    objects: BTreeMap<(u64, ObjectKind), Described>,
}

/// The copies that keep the driver's arrays in step with one piece of opaque work.
pub(crate) struct ArrayCopies(Vec<(Direction, Array, Arc<dyn DriverArray>)>);

impl Textures {
    pub fn new(are_covered: bool) -> Textures {
        Textures { are_covered, ..Textures::default() }
    }

    /// Notes that the arena has been written at this address.
    pub fn note_write(&mut self, address: u64) {
        if let Some((start, live)) = self.arrays.range_mut(..=address).next_back() {
            live.is_stale |= address - start < live.array.shape.bytes();
        }
    }

    /// The addresses of the arrays that have a surface.
    fn surface_arrays(&self) -> Vec<u64> {
        let surfaces = self.objects.iter().filter(|((_, kind), _)| *kind == ObjectKind::Surface);
        surfaces.filter_map(|(_, described)| Some(described.as_ref().ok()?.base)).collect()
    }

    /// The copies for opaque work that is about to run. A kernel can write only the arrays that
    /// have a surface. Other work, such as a graph or a copy, may write any.
    pub fn copies_for(&mut self, kernel: Option<&Kernel>) -> ArrayCopies {
        let (written, mut copies) = (self.surface_arrays(), Vec::new());
        for LiveArray { array, driver, is_stale, has_reference } in self.arrays.values_mut() {
            let Some(driver) = driver else { continue };
            let may_be_written =
                kernel.is_none() || *has_reference || written.contains(&array.address);
            let before = std::mem::take(is_stale).then_some(Direction::ToDriver);
            let directions =
                before.into_iter().chain(may_be_written.then_some(Direction::FromDriver));
            copies.extend(directions.map(|direction| (direction, *array, driver.clone())));
        }
        ArrayCopies(copies)
    }

    /// Why some live object has no descriptor.
    pub fn unmodelled(&self) -> Option<&'static str> {
        self.objects.values().find_map(|described| described.as_ref().err().copied())
    }
}

impl Runtime {
    /// Does those of the copies that go in this direction. Only the program's own memory takes part, so
    /// the supervisor first finishes what it has put off.
    pub(crate) fn copy_arrays(&mut self, copies: &ArrayCopies, direction: Direction) -> Result<()> {
        let mut wanted = copies.0.iter().filter(|(own, ..)| *own == direction).peekable();
        if wanted.peek().is_some() {
            self.graph_is_not_capturable();
            self.journal.with_supervisor(|supervisor, state| supervisor.settle(state))?;
            self.journal.device().synchronize()?;
        }
        wanted.try_for_each(|(_, array, driver)| driver.copy(array, direction))
    }

    /// Whether the program has a live texture object, through which any kernel may read the arena.
    fn has_textures(&self) -> bool {
        self.textures.objects.keys().any(|(_, kind)| *kind == ObjectKind::Texture)
    }

    /// Whether the program has a live surface, through which any kernel may write an array.
    fn has_surfaces(&self) -> bool {
        self.textures.objects.keys().any(|(_, kind)| *kind == ObjectKind::Surface)
            || self.textures.arrays.values().any(|live| live.has_reference)
    }

    /// Allocates a new array's copy in the arena. `driver` is `None` on a device without a driver.
    pub fn create_array(
        &mut self,
        handle: u64,
        shape: ArrayShape,
        driver: Option<Arc<dyn DriverArray>>,
    ) -> Result<()> {
        if self.textures.are_covered {
            let array = Array { address: self.claim(shape.bytes(), Kind::Device)?, shape };
            self.textures.addresses.insert(handle, array.address);
            self.textures.arrays.insert(
                array.address,
                LiveArray { array, driver, is_stale: true, has_reference: false },
            );
        }
        Ok(())
    }

    /// The array with this handle, or `None` if the runtime doesn't model it.
    pub fn array(&self, handle: u64) -> Option<Array> {
        Some(self.textures.arrays.get(self.textures.addresses.get(&handle)?)?.array)
    }

    /// Whether an address lies in an array's copy.
    pub fn is_in_array(&self, address: u64) -> bool {
        self.pointer(address).is_some_and(|found| self.textures.arrays.contains_key(&found.start))
    }

    /// Notes that the program has bound an array to a surface reference.
    pub fn note_surface_reference(&mut self, handle: u64) {
        let address = self.textures.addresses.get(&handle);
        if let Some(live) = address.and_then(|address| self.textures.arrays.get_mut(address)) {
            live.has_reference = true;
        }
    }

    pub fn destroy_array(&mut self, handle: u64) -> Result<()> {
        let Some(address) = self.textures.addresses.remove(&handle) else { return Ok(()) };
        self.textures.arrays.remove(&address);
        self.release(address)
    }

    /// The lowest handle that no object has, for a device without a driver.
    pub fn free_object_handle(&self) -> u64 {
        let taken = self.textures.objects.keys().map(|(handle, _)| *handle);
        taken.fold(1, |free, handle| free + u64::from(handle == free))
    }

    /// Notes a new object. Returns why it isn't modelled, if it isn't.
    pub fn create_object(&mut self, handle: u64, object: Object) -> Result<Option<&'static str>> {
        let (kind, mut described) = match object {
            Object::Unmodelled(kind, reason) => (kind, Err(reason)),
            Object::Surface(array) => (ObjectKind::Surface, array.surface()),
            Object::Texture(resource, sampling) => {
                let architecture = self.journal.device().info().architecture;
                let is_modelled = self
                    .pointer(resource.address())
                    .is_some_and(|found| found.kind != Kind::Registered);
                let described = resource.texture(&sampling, architecture);
                (ObjectKind::Texture, if is_modelled { described } else { Err(OUTSIDE) })
            }
        };
        let kinds = [ObjectKind::Texture, ObjectKind::Surface];
        let is_taken =
            kinds.iter().any(|other| self.textures.objects.contains_key(&(handle, *other)));
        if !self.textures.are_covered {
            described = Err(EARLIER_RELEASE);
        } else if handle >= ENTRIES - 1 || is_taken {
            described = Err(TOO_MANY);
        }
        self.textures.objects.insert((handle, kind), described.clone());
        self.generation += 1;
        match described {
            Ok(descriptor) => self.publish(handle, &descriptor).map(|()| None),
            Err(reason) => Ok(Some(reason)),
        }
    }

    /// Forgets an object, and returns whether there was one.
    pub fn destroy_object(&mut self, handle: u64, kind: ObjectKind) -> Result<bool> {
        let Some(described) = self.textures.objects.remove(&(handle, kind)) else {
            return Ok(false);
        };
        if described.is_ok() {
            self.publish(handle, &Descriptor::default())?;
        }
        Ok(true)
    }

    /// Writes a descriptor to the table, if there is one yet.
    fn publish(&mut self, handle: u64, descriptor: &Descriptor) -> Result<()> {
        if self.pointer(descriptor.base).is_some_and(|found| found.kind == Kind::Pinned) {
            self.device_pointer(descriptor.base)?;
        }
        let Some(table) = self.textures.table else { return Ok(()) };
        self.store(&Op::Write {
            address: table + handle * ENTRY_BYTES,
            data: &descriptor.to_bytes(),
        })
    }

    /// Ends all objects and arrays, as the end of their context does.
    pub(crate) fn reset_textures(&mut self) -> Result<()> {
        while let Some(&(handle, kind)) = self.textures.objects.keys().next() {
            self.destroy_object(handle, kind)?;
        }
        // The driver's handles differ between runs, and the addresses don't.
        self.textures.addresses.clear();
        std::mem::take(&mut self.textures.arrays).into_keys().try_for_each(|at| self.release(at))
    }

    /// The entry for the table in a module's placement, if the module needs one. The table is made
    /// only then, so a program without such code has the addresses that it always had.
    pub(crate) fn place_texture_table(&mut self, module: &Module) -> Result<Option<(String, u64)>> {
        if !self.textures.are_covered || Usage::of(module.definitions()) == Usage::None {
            return Ok(None);
        }
        if self.textures.table.is_none() {
            self.textures.table = Some(self.claim(TABLE_BYTES, Kind::Device)?);
            for ((handle, _), described) in self.textures.objects.clone() {
                described.map_or(Ok(()), |descriptor| self.publish(handle, &descriptor))?;
            }
        }
        Ok(self.textures.table.map(|address| (TABLE.to_owned(), address)))
    }

    fn texture_usage(&mut self, kernel: &Kernel) -> Usage {
        self.modules.prepared(kernel).map_or(Usage::None, |prepared| prepared.textures)
    }

    /// Notes a launch of a kernel, which may write surfaces in the arena.
    pub(crate) fn note_surface_writes(&mut self, kernel: &Kernel) {
        if self.texture_usage(kernel) == Usage::Writes {
            self.textures.surface_arrays().into_iter().for_each(|at| self.textures.note_write(at));
        }
    }

    /// Any handle may reach a kernel that uses objects, so it is covered only while all are modelled.
    pub(crate) fn texture_obstacle(&mut self, kernel: &Kernel) -> Option<Obstacle> {
        self.uses_objects(kernel).then(|| self.textures.unmodelled())?.map(Obstacle::Texture)
    }

    /// Whether a black box may use texture or surface objects, and whether it may write a surface.
    /// Without PTX, it may use any that is live.
    pub(crate) fn use_of_objects(&mut self, kernel: &Kernel, has_ptx: bool) -> (bool, bool) {
        match has_ptx {
            true => (self.uses_objects(kernel), self.texture_usage(kernel) == Usage::Writes),
            false => (self.has_textures() || self.has_surfaces(), self.has_surfaces()),
        }
    }

    /// For an opaque launch of a kernel that uses objects: a build that has its variables in the
    /// arena, and uses the driver's objects. `None` if it can't be built.
    pub(crate) fn compile_for_driver_objects(
        &mut self,
        kernel: &Kernel,
    ) -> Result<Option<KernelId>> {
        let view = &self.journal.view;
        let Some(id) = self.modules.for_driver_objects(kernel, view) else { return Ok(None) };
        match view.build(id, None) {
            Err(device::Error::Unsupported(_)) => Ok(None),
            compiled => Ok(Some(compiled?)),
        }
    }

    pub(crate) fn uses_objects(&mut self, kernel: &Kernel) -> bool {
        self.texture_usage(kernel) != Usage::None
    }
}
