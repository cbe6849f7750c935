//! The program's memory, on the host or on any device.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{copy_nonoverlapping, null_mut};
use warpguard_checkpoint::{Draft, Error, Image, Result, Variable};

/// Of `CUpointer_attribute` and `CUmemorytype`.
const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const BUFFER_ID: c_int = 7;
const ORDINAL: c_int = 9;
const DEVICE: u64 = 2;
/// The `CUresult`s of a driver that doesn't know an address: it is invalid, or the driver is not initialised, has
/// shut down, is a stub, has no device, or has no context.
const UNKNOWN: [c_int; 6] = [1, 3, 4, 34, 100, 201];

/// Bytes that the program has vouched for.
#[derive(Debug, Clone, Copy)]
pub struct Region {
    pub address: usize,
    pub len: u64,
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
            .filter(|own| !own.is_null())
            .ok_or_else(|| Error(format!("the CUDA driver lacks {name:?}")))
    }

    /// 0 for memory that the driver doesn't know. After a kernel's fault it may not say, which is an error.
    fn attribute(self, which: c_int, address: usize) -> Result<u64> {
        let mut value = 0u64;
        call!(self, c"cuPointerGetAttribute", &mut value => *mut u64, which => c_int, address => usize; unless UNKNOWN)?;
        Ok(value)
    }

    /// Does `work` in the context that owns `address`, while that and the calling thread's are idle.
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

pub fn is_cuda_s(address: usize) -> bool {
    Driver::loaded().is_some_and(|own| !matches!(own.attribute(MEMORY_TYPE, address), Ok(0)))
}

/// Tells the allocation at `address` from all others that the process ever has; 0 if there is none, and `None` if
/// the driver doesn't say.
pub fn allocation_id(address: usize) -> Option<u64> {
    Driver::loaded()?.attribute(BUFFER_ID, address).ok()
}

impl Region {
    /// `work` gets the way to copy so many bytes to an address from another.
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

    /// `work` gets the way to fill a buffer from an offset.
    pub fn read(
        self,
        work: impl FnOnce(&dyn Fn(u64, &mut [u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        self.access(|copy| {
            work(&|at, part| {
                copy(part.as_mut_ptr() as usize, self.address + at as usize, part.len())
            })
        })
    }

    /// A failure shows when the draft is committed.
    pub fn save(self, draft: &mut Draft, id: i64, name: Option<String>) {
        let saved = self.read(|fetch| draft.add(Variable { id, name, len: self.len }, fetch));
        saved.unwrap_or_else(|error| draft.fail(Error(format!("variable {id}: {error}"))));
    }

    pub fn fits(self, image: &Image, id: i64) -> Result<()> {
        match image.variable(id).map(|own| own.len) {
            Some(len) if len == self.len => Ok(()),
            Some(len) => Err(Error(format!(
                "variable {id} has {len} bytes in the checkpoint, and {} now",
                self.len
            ))),
            None => Err(Error(format!("variable {id} is not in the checkpoint"))),
        }
    }

    pub fn load(self, image: &Image, id: i64) -> Result<()> {
        self.fits(image, id)?;
        self.access(|copy| {
            image.read(id, |at, part| {
                copy(self.address + at as usize, part.as_ptr() as usize, part.len())
            })
        })
    }
}
