//! The memory that a launch can reach, and a fingerprint of the launch that is the same in each run.
//!
//! A kernel reaches the module variables, the allocations that its arguments point into, and those that pointers in
//! all of these lead to. Addresses differ between runs, so each counts by what it points to.

use crate::arguments::Arguments;
use crate::memory::{
    Buffer, Region, allocation_at, has_used_device_heap, is_mapped, kernels_reach_all_memory,
};
use crate::{build_hash, module_variables, textures};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::hash::Hasher;
use twox_hash::XxHash3_64;
use warpguard_store::{Error, Result};

/// A number outside this range is never taken for an address.
const ADDRESSES: std::ops::Range<usize> = 1 << 32..1 << 57;
/// Below this, the address of a host's object can't be told from a count.
const HOST_ADDRESSES_START: usize = 1 << 40;
/// A word in memory is looked up only if it is this near to an allocation that is known already.
const NEAR: usize = 1 << 40;
/// In a larger buffer only a pointer to the start of an allocation counts, since bulk data would often pass for others.
pub const SMALL: u64 = 64 << 10;
const ALLOCATION_ALIGNMENT: usize = 256;

/// Where an address points: into a saved variable by its ID, or into a buffer by its index, at an offset.
#[derive(Serialize)]
enum Place {
    Saved(i64, usize),
    Buffer(usize, usize),
    Host,
}

/// What must be the same when a launch is resumed. The field names are the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    kernel: String,
    build: u64,
    shape: [u32; 6],
    shared: usize,
    /// Hashes of the pointer arguments, of all other arguments, and of each buffer's contents.
    pub pointers: u64,
    values: u64,
    buffers: Vec<u64>,
}

impl Fingerprint {
    /// Whether it was taken in the build that holds this string literal.
    pub fn is_of_build(&self, literal: &'static CStr) -> bool {
        self.build == build_hash::of(literal)
    }
}

/// The memory that one launch can access.
pub struct Reach {
    /// The variables that checkpoints hold, with their IDs.
    saved: Vec<(i64, Region)>,
    pub buffers: Vec<Buffer>,
    /// The allocations that end where an argument points, which may be meant as a pointer to their end.
    pub neighbours: Vec<Buffer>,
    /// An argument points to ordinary host memory that isn't saved.
    has_host_pointer: bool,
    /// The index of a buffer that holds a number which is the handle of a texture or a surface.
    holder_of_handle: Option<usize>,
    /// Its `buffers` are empty until [`Reach::read`].
    pub fingerprint: Fingerprint,
}

/// A hash that stands in for an address, and is the same in each run.
fn code(place: &Place) -> usize {
    XxHash3_64::oneshot(&serde_json::to_vec(place).expect("it has only numbers")) as usize
}

fn hash_words(words: &[usize]) -> u64 {
    XxHash3_64::oneshot(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
}

impl Reach {
    /// Finds the module variables and the allocations that the arguments point to. It reads no
    /// memory.
    pub fn of(arguments: &Arguments, saved: Vec<(i64, Region)>) -> Result<Reach> {
        let mut reach = Reach {
            saved,
            buffers: module_variables::all()?,
            neighbours: Vec::new(),
            has_host_pointer: false,
            holder_of_handle: None,
            fingerprint: Fingerprint {
                kernel: arguments.kernel.to_string_lossy().into_owned(),
                build: build_hash::of(arguments.kernel),
                shape: arguments.shape,
                shared: arguments.shared,
                pointers: 0,
                values: 0,
                buffers: Vec::new(),
            },
        };
        let mut pointers = Vec::new();
        for (addresses, is_const) in [(&arguments.targets, false), (&arguments.sources, true)] {
            for &address in addresses {
                let place = reach.follow_argument(address, is_const);
                reach.has_host_pointer |= place.is_none() && address != 0 && is_mapped(address);
                pointers.push(place.map_or(usize::from(address != 0), |place| code(&place)));
            }
        }
        let value = |&word: &usize| {
            let place =
                ADDRESSES.contains(&word).then(|| reach.follow_argument(word, false)).flatten();
            let on_host =
                || (word >= HOST_ADDRESSES_START && is_mapped(word)).then_some(Place::Host);
            place.or_else(on_host).map_or(word, |place| code(&place))
        };
        let values: Vec<usize> = arguments.words.iter().map(value).collect();
        (reach.fingerprint.pointers, reach.fingerprint.values) =
            (hash_words(&pointers), hash_words(&values));
        Ok(reach)
    }

    fn follow_argument(&mut self, address: usize, is_const: bool) -> Option<Place> {
        let before = address.checked_sub(1)?;
        let Some(place) = self.follow(address, is_const) else {
            return self.follow(before, is_const);
        };
        let neighbour = allocation_at(before).filter(|region| region.end() == address && !is_const);
        self.neighbours.extend(neighbour.map(|region| Buffer {
            region,
            label: format!(
                "the allocation of {} bytes that ends where an argument points",
                region.len
            ),
            is_const,
        }));
        Some(place)
    }

    /// Adds the buffer in which `address` lies, and returns the address's place. `None` if it is
    /// neither in a buffer nor in a saved variable.
    fn follow(&mut self, address: usize, is_const: bool) -> Option<Place> {
        let in_buffer = (self.add_buffer(address, is_const))
            .map(|index| Place::Buffer(index, address - self.buffers[index].region.address));
        let saved = self.saved.iter().find(|(_, region)| region.contains(address));
        saved.map(|(id, region)| Place::Saved(*id, address - region.address)).or(in_buffer)
    }

    /// Adds the buffer in which `address` lies, unless it is known, and returns its index.
    pub fn add_buffer(&mut self, address: usize, is_const: bool) -> Option<usize> {
        let known = self.buffers.iter().position(|buffer| buffer.region.contains(address));
        let index = known.or_else(|| {
            let region = allocation_at(address)?;
            let label = format!("an allocation of {} bytes", region.len);
            self.buffers.push(Buffer { region, label, is_const });
            Some(self.buffers.len() - 1)
        })?;
        self.buffers[index].is_const &= is_const;
        Some(index)
    }

    /// Hashes each buffer, and adds those that pointers in it lead to.
    pub fn read(mut self) -> Result<Reach> {
        let handles = textures::handles();
        while let Some(Buffer { region, .. }) = self.buffers.get(self.fingerprint.buffers.len()) {
            let (region, mut hasher) = (*region, XxHash3_64::new());
            let near = self.near(region);
            region.for_each_chunk(|chunk| {
                for bytes in chunk.as_chunks_mut().0 {
                    let word = usize::from_ne_bytes(*bytes);
                    if handles.contains(&(word as u64)) {
                        self.holder_of_handle = Some(self.fingerprint.buffers.len());
                    }
                    if near.start <= word
                        && word < near.end
                        && (region.len <= SMALL || starts_allocation(word))
                        && let Some(place) = self.follow(word, false)
                    {
                        *bytes = code(&place).to_ne_bytes();
                    }
                }
                hasher.write(chunk);
            })?;
            self.fingerprint.buffers.push(hasher.finish());
        }
        Ok(self)
    }

    /// The numbers that may be pointers, if `region` holds them.
    fn near(&self, region: Region) -> std::ops::Range<usize> {
        let starts = || self.buffers.iter().map(|buffer| buffer.region.address);
        starts().fold(region.address, usize::min).saturating_sub(NEAR).max(ADDRESSES.start)
            ..starts().fold(region.address, usize::max) + NEAR
    }

    /// Adds every buffer that a word of `region` points into, however large that region is. Returns
    /// the hash of its contents, and those buffers.
    pub fn scan(&mut self, region: Region) -> Result<(u64, BTreeSet<Region>)> {
        let (near, mut hasher, mut targets) =
            (self.near(region), XxHash3_64::new(), BTreeSet::new());
        region.for_each_chunk(|chunk| {
            hasher.write(chunk);
            let words = chunk.as_chunks().0.iter().copied().map(usize::from_ne_bytes);
            for word in words.filter(|word| near.contains(word)) {
                if let Some(index) = self.add_buffer(word, false) {
                    targets.insert(self.buffers[index].region);
                }
            }
        })?;
        Ok((hasher.finish(), targets))
    }

    /// The parts of a region that no checkpoint holds.
    pub fn unsaved(&self, region: Region) -> Vec<Region> {
        region.without(self.saved.iter().map(|(_, saved)| *saved))
    }

    /// Fails if the kernel can use memory whose extent can't be found out.
    pub fn require_bounds(&self, arguments: &Arguments) -> Result<()> {
        if textures::handles().iter().any(|handle| arguments.handles.contains(handle)) {
            return Err(Error(format!(
                "{arguments} gets a texture or a surface, whose memory no checkpoint holds; launch it without the macro"
            )));
        } else if self.has_host_pointer && kernels_reach_all_memory() {
            return Err(Error(format!(
                "{arguments} gets a pointer to ordinary host memory that isn't saved; allocate that with CUDA"
            )));
        }
        Ok(())
    }

    /// Fails if the kernel may have state that no checkpoint holds. Call it after [`Reach::read`],
    /// before saving.
    pub fn require_all_state(&self, arguments: &Arguments) -> Result<()> {
        let state = match self.holder_of_handle {
            Some(at) => {
                format!("a texture or a surface, whose handle is in {}", self.buffers[at].label)
            }
            None if has_used_device_heap() => {
                "the device's heap, since a kernel has called malloc or new".into()
            }
            None => return Ok(()),
        };
        Err(Error(format!(
            "{arguments} can reach {state}, and no checkpoint holds that memory; launch it without the macro"
        )))
    }

    /// The indices of the buffers whose contents are not as in `earlier`.
    pub fn changed_since(&self, earlier: &Fingerprint) -> impl Iterator<Item = usize> {
        (0..self.buffers.len())
            .filter(|at| self.fingerprint.buffers.get(*at) != earlier.buffers.get(*at))
    }

    /// Names the first thing that is not as in the run that was saved.
    pub fn difference_from(&self, saved: &Fingerprint) -> Option<String> {
        let now = &self.fingerprint;
        Some(if now.kernel != saved.kernel {
            format!("the saved kernel is `{}`", saved.kernel)
        } else if now.build != saved.build && !build_hash::has_same_kernels() {
            format!(
                "the program is another build; start the one that was saved, or set {}=1 if the kernels are unchanged",
                build_hash::SAME_KERNELS
            )
        } else if (now.shape, now.shared) != (saved.shape, saved.shared) {
            "its grid, its block or its shared memory has another size".into()
        } else if now.pointers != saved.pointers {
            "its pointers lead elsewhere, as when buffers were swapped".into()
        } else if now.values != saved.values {
            "a number or a struct among its arguments has another value".into()
        } else if let Some(at) = self.changed_since(saved).next() {
            format!("{} has other contents", self.buffers[at].label)
        } else if now.buffers.len() != saved.buffers.len() {
            "it reaches fewer allocations or module variables".into()
        } else {
            return None;
        })
    }
}

fn starts_allocation(address: usize) -> bool {
    address.is_multiple_of(ALLOCATION_ALIGNMENT)
        && allocation_at(address).is_some_and(|region| region.address == address)
}
