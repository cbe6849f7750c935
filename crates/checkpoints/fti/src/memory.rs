//! The program's memory, on the host or on any device.

use std::ffi::{CStr, c_int, c_void};
use std::hash::Hasher;
use std::ptr::{copy_nonoverlapping, null_mut};
use twox_hash::XxHash3_64;
use warpguard_store::{CHUNK, Draft, Error, Image, Result, Variable};

/// Values of `CUpointer_attribute`, and one of `CUmemorytype`.
const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
const ORDINAL: c_int = 9;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;
const DEVICE: u64 = 2;
/// A value of `CUdevice_attribute`.
const PAGEABLE_MEMORY_ACCESS: c_int = 88;
/// A value of `CUlimit`.
const HEAP_SIZE: c_int = 2;
/// The `CUresult`s of a driver that doesn't know an address: it is invalid, or the driver is not initialised, has
/// shut down, is a stub, has no device, or has no context.
const UNKNOWN: [c_int; 6] = [1, 3, 4, 34, 100, 201];

/// A range of the program's memory. The program is responsible for its being valid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Region {
    pub address: usize,
    pub len: u64,
}

/// An allocation or a module variable.
#[derive(Clone)]
pub struct Buffer {
    pub region: Region,
    /// The buffer's name in messages.
    pub label: String,
    /// It is `__constant__`, or the only pointers to it are arguments that point to `const`.
    pub is_const: bool,
}

/// The driver, if the program has loaded it. Under `warpguard run`, that is the shim, whose copies give only
/// data that replicas agree on.
#[derive(Clone, Copy)]
struct Driver(*mut c_void);

/// Calls a function of the driver, whose parameters have these types. The codes after `unless` are no errors.
macro_rules! call {
    ($driver:expr, $name:literal $(, $arg:expr => $ty:ty)* $(; unless $codes:expr)?) => {
        $driver.symbol($name).and_then(|address| {
            // SAFETY: the types are those of `cuda.h`, and each pointer is to memory that the call may use.
            match unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($ty),*) -> c_int>(address)($($arg),*) } {
                0 => Ok(()),
                $(code if $codes.contains(&code) => Ok(()),)?
                code => Err(Error(format!("{} gave CUDA's error {code}", $name.to_string_lossy()))),
            }
        })
    };
}

impl Driver {
    fn loaded() -> Option<Driver> {
        // SAFETY: this loads nothing.
        let library =
            unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
        (!library.is_null()).then_some(Driver(library))
    }

    fn symbol(self, name: &CStr) -> Result<*mut c_void> {
        // SAFETY: the library stays loaded.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        Some(address)
            .filter(|address| !address.is_null())
            .ok_or_else(|| Error(format!("the CUDA driver lacks {name:?}")))
    }

    /// An attribute of a pointer, or 0 for memory that the driver doesn't know. After a kernel's
    /// fault the driver may refuse to answer, which is an error.
    fn attribute(self, which: c_int, address: usize) -> Result<u64> {
        let mut value = 0u64;
        call!(self, c"cuPointerGetAttribute", &mut value => *mut u64, which => c_int, address => usize; unless UNKNOWN)?;
        Ok(value)
    }

    /// Runs `work` in the context that owns `address`, after waiting for both that context and the
    /// calling thread's.
    fn within(self, address: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (owner, mut current) = (self.attribute(CONTEXT, address)? as *mut c_void, null_mut());
        call!(self, c"cuCtxGetCurrent", &mut current => *mut *mut c_void)?;
        if !current.is_null() && current != owner {
            call!(self, c"cuCtxSynchronize")?;
        }
        if !owner.is_null() {
            return self.in_context(owner, work);
        }
        // Memory of a pool, or that the program has mapped itself, belongs only to a device.
        let (ordinal, mut device, mut primary) =
            (self.attribute(ORDINAL, address)? as c_int, 0, null_mut());
        call!(self, c"cuDeviceGet", &mut device => *mut c_int, ordinal => c_int)?;
        call!(self, c"cuDevicePrimaryCtxRetain", &mut primary => *mut *mut c_void, device => c_int)?;
        let done = self.in_context(primary, work);
        done.and(call!(self, c"cuDevicePrimaryCtxRelease_v2", device => c_int))
    }

    fn in_context(self, context: *mut c_void, work: impl FnOnce() -> Result<()>) -> Result<()> {
        call!(self, c"cuCtxPushCurrent_v2", context => *mut c_void)?;
        let idle = || call!(self, c"cuCtxSynchronize");
        let done = idle().and_then(|()| work()).and_then(|()| idle());
        done.and(call!(self, c"cuCtxPopCurrent_v2", &mut null_mut() => *mut *mut c_void))
    }
}

/// Whether CUDA has allocated or registered this address. If the driver gives an error, that counts
/// as yes.
pub fn belongs_to_cuda(address: usize) -> bool {
    Driver::loaded().is_some_and(|driver| !matches!(driver.attribute(MEMORY_TYPE, address), Ok(0)))
}

/// The driver's ID of the allocation at `address`, which is never reused in a process. 0 if there
/// is no allocation, and `None` if the driver doesn't say.
pub fn allocation_id(address: usize) -> Option<u64> {
    Driver::loaded()?.attribute(BUFFER_ID, address).ok()
}

/// The whole allocation of CUDA's in which `address` lies.
pub fn allocation_at(address: usize) -> Option<Region> {
    let driver = Driver::loaded()?;
    driver.attribute(MEMORY_TYPE, address).ok().filter(|kind| *kind != 0)?;
    let (mut start, mut len) = (0, 0);
    // The attributes serve without a context, but for mapped memory they give the whole reserved range.
    if call!(driver, c"cuMemGetAddressRange_v2", &mut start => *mut u64, &mut len => *mut u64, address => usize).is_err() {
        start = driver.attribute(RANGE_START, address).ok()?;
        len = driver.attribute(RANGE_SIZE, address).ok()?;
    }
    Some(Region { address: start as usize, len }).filter(|region| region.contains(address))
}

/// Whether this address is in device memory that the host can't access.
pub fn is_device_only(address: usize) -> bool {
    Driver::loaded().is_some_and(|driver| {
        driver.attribute(MEMORY_TYPE, address) == Ok(DEVICE)
            && driver.attribute(IS_MANAGED, address) == Ok(0)
    })
}

/// Whether kernels on the current device can use memory from `malloc`.
pub fn kernels_reach_all_memory() -> bool {
    let (Some(driver), mut device, mut answer) = (Driver::loaded(), 0, 0) else { return false };
    call!(driver, c"cuCtxGetDevice", &mut device => *mut c_int).is_ok()
        && call!(driver, c"cuDeviceGetAttribute", &mut answer => *mut c_int, PAGEABLE_MEMORY_ACCESS => c_int, device => c_int).is_ok()
        && answer != 0
}

/// Whether a kernel that calls `malloc` has run in the current context. From then on, CUDA refuses to set the heap's size.
pub fn has_used_device_heap() -> bool {
    let (Some(driver), mut size) = (Driver::loaded(), 0) else { return false };
    call!(driver, c"cuCtxGetLimit", &mut size => *mut usize, HEAP_SIZE => c_int).is_ok()
        && call!(driver, c"cuCtxSetLimit", HEAP_SIZE => c_int, size => usize).is_err()
}

/// Whether the process has anything mapped there.
pub fn is_mapped(address: usize) -> bool {
    // SAFETY: `sysconf` has no conditions, and `mincore` writes one byte for the one page.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::mincore((address / page * page) as *mut c_void, 1, &mut 0) == 0
    }
}

/// One hash of the contents of all these regions.
pub fn hash_of(regions: impl IntoIterator<Item = Region>) -> Result<u64> {
    let mut hasher = XxHash3_64::new();
    regions
        .into_iter()
        .try_for_each(|region| region.for_each_chunk(|chunk| hasher.write(chunk)))?;
    Ok(hasher.finish())
}

impl Region {
    pub fn end(self) -> usize {
        self.address + self.len as usize
    }

    pub fn contains(self, address: usize) -> bool {
        (self.address..self.end()).contains(&address)
    }

    /// The parts of this region that lie in none of `others`.
    pub fn without(self, others: impl Iterator<Item = Region>) -> Vec<Region> {
        let mut overlaps: Vec<_> = others
            .filter(|other| other.address < self.end() && self.address < other.end())
            .collect();
        overlaps.sort();
        let (mut parts, mut start) = (Vec::new(), self.address);
        for other in overlaps.into_iter().chain([Region { address: self.end(), len: 0 }]) {
            if start < other.address {
                parts.push(Region { address: start, len: (other.address - start) as u64 });
            }
            start = start.max(other.end());
        }
        parts
    }

    /// Gives `take` a copy of each part in turn.
    pub fn for_each_chunk(self, mut take: impl FnMut(&mut [u8])) -> Result<()> {
        let mut buffer = vec![0; CHUNK.min(self.len as usize)];
        self.read(|fetch| {
            (0..self.len).step_by(CHUNK).try_for_each(|at| {
                let chunk = &mut buffer[..CHUNK.min((self.len - at) as usize)];
                fetch(at, chunk).map(|()| take(chunk))
            })
        })
    }

    /// Calls `work` with a function `copy(to, from, len)` that suits this region's kind of memory.
    fn access(
        self,
        work: impl FnOnce(&dyn Fn(usize, usize, usize) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let on_host = |to, from, len| {
            // SAFETY: one end lies in this region, and the other in a buffer of ours.
            unsafe { copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
            Ok(())
        };
        let Some(driver) = Driver::loaded().filter(|_| self.len > 0) else { return work(&on_host) };
        let by_driver =
            |to, from, len| call!(driver, c"cuMemcpy", to => usize, from => usize, len => usize);
        match driver.attribute(MEMORY_TYPE, self.address)? {
            0 => work(&on_host),
            DEVICE => driver.within(self.address, || work(&by_driver)),
            _ => driver.within(self.address, || work(&on_host)),
        }
    }

    /// Calls `work` with a function `fetch(offset, buffer)` that reads from this region.
    fn read(
        self,
        work: impl FnOnce(&dyn Fn(u64, &mut [u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        self.access(|copy| {
            work(&|at, part| {
                copy(part.as_mut_ptr() as usize, self.address + at as usize, part.len())
            })
        })
    }

    /// Adds the region to a checkpoint as the variable `id`. A failure is returned when the draft
    /// is committed.
    pub fn save(self, draft: &mut Draft, id: i64, name: Option<String>) {
        let saved = self.read(|fetch| draft.add(Variable { id, name, len: self.len }, fetch));
        saved.unwrap_or_else(|error| draft.fail(Error(format!("variable {id}: {error}"))));
    }

    fn fits(self, image: &Image, id: i64) -> Result<()> {
        match image.variable(id).map(|variable| variable.len) {
            Some(len) if len == self.len => Ok(()),
            Some(len) => Err(Error(format!(
                "variable {id} has {len} bytes in the checkpoint, and {} now",
                self.len
            ))),
            None => Err(Error(format!("variable {id} is not in the checkpoint"))),
        }
    }

    /// Overwrites the region with the variable `id` of a checkpoint, which must have the same size.
    pub fn load(self, image: &Image, id: i64) -> Result<()> {
        self.fits(image, id)?;
        self.access(|copy| {
            image.read(id, |at, part| {
                copy(self.address + at as usize, part.as_ptr() as usize, part.len())
            })
        })
    }
}
