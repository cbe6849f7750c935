//! What the program's handles for modules, libraries, functions and kernels stand for.

use crate::entry::{BAD_HANDLE, Status};
use crate::process::{lock, real};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use warpguard_cuda::driver::{Driver, Handle};
use warpguard_protocol::Counter;
use warpguard_runtime::image::{Image, Target};
use warpguard_runtime::{Kernel, Obstacle, Signature};

const UNSEEN: &str = "it was loaded by a private route of the driver, so its PTX can't be found";

pub struct Function {
    pub kernel: Kernel,
    /// It is a `CUkernel`, which has a `CUfunction` in each context.
    pub in_library: bool,
    pub c_name: CString,
    /// What keeps all its launches from being covered, besides its PTX.
    pub obstacle: OnceLock<Option<Obstacle>>,
    /// In a plain run: whether its attributes asked for clusters at its first launch.
    pub clustered: OnceLock<bool>,
    /// In a plain run: what counts its ordinary launches.
    pub counter: OnceLock<Counter>,
    /// The driver's view of a kernel that has no PTX.
    pub signature: OnceLock<Signature>,
    /// On the CPU device: what its PTX allows.
    pub limits: OnceLock<crate::cpu::Limits>,
    /// On the CPU device: the dynamic shared memory that it has opted in to, or `u32::MAX`.
    pub shared_limit: AtomicU32,
    /// On the CPU device: the blocks of a cluster, as the program has set them.
    pub cluster: [AtomicU32; 3],
}

static IMAGES: Mutex<BTreeMap<Handle, Arc<Image>>> = Mutex::new(BTreeMap::new());
static FUNCTIONS: Mutex<BTreeMap<Handle, Arc<Function>>> = Mutex::new(BTreeMap::new());

/// A handle of any kind, for the CPU device.
pub fn fresh() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// What PTX the device takes: the GPU of this thread's context, or else the first.
pub fn target() -> Status<Target> {
    let Some(driver) = real() else { return Ok(crate::cpu::target()) };
    let mut gpu = 0;
    // SAFETY: it only writes the result, and leaves it alone if there is no context.
    let _ = unsafe { driver.cuCtxGetDevice(&mut gpu) };
    let architecture = driver.attribute(gpu, 75)? * 10 + driver.attribute(gpu, 76)?;
    Ok(Target { architecture, driver: Some(driver.version()?) })
}

pub fn add_image(handle: Handle, image: Arc<Image>) {
    lock(&IMAGES).insert(handle, image);
}

pub fn image(handle: Handle) -> Status<Arc<Image>> {
    lock(&IMAGES).get(&handle).cloned().ok_or(BAD_HANDLE)
}

/// Forgets every handle of a module or library, since the driver will use them again.
pub fn unload(handle: Handle) -> Status {
    let gone = image(handle)?;
    lock(&IMAGES).retain(|_, image| !Arc::ptr_eq(image, &gone));
    lock(&FUNCTIONS).retain(|_, function| !Arc::ptr_eq(&function.kernel.image, &gone));
    Ok(())
}

/// The handle that the CPU device has given out for this kernel before.
pub fn find(image: &Arc<Image>, name: &str) -> Option<Handle> {
    let same = |f: &Function| Arc::ptr_eq(&f.kernel.image, image) && f.kernel.name == name;
    lock(&FUNCTIONS).iter().find(|(_, function)| same(function)).map(|(&handle, _)| handle)
}

pub fn add_function(
    handle: Handle,
    image: Arc<Image>,
    name: String,
    in_library: bool,
) -> Arc<Function> {
    let mut functions = lock(&FUNCTIONS);
    let same = |f: &&Arc<Function>| Arc::ptr_eq(&f.kernel.image, &image) && f.kernel.name == name;
    if let Some(known) = functions.get(&handle).filter(same) {
        return known.clone();
    }
    let function = Arc::new(Function {
        c_name: CString::new(name.clone()).unwrap_or_default(),
        kernel: Kernel::new(image, name),
        in_library,
        obstacle: OnceLock::new(),
        clustered: OnceLock::new(),
        counter: OnceLock::new(),
        signature: OnceLock::new(),
        limits: OnceLock::new(),
        shared_limit: AtomicU32::new(u32::MAX),
        cluster: Default::default(),
    });
    functions.insert(handle, function.clone());
    function
}

/// The driver may have given the handle to another function, by a call that we don't see.
pub fn forget_function(handle: Handle) {
    lock(&FUNCTIONS).remove(&handle);
}

/// On a GPU, the driver is asked about a handle that came by a route that isn't hooked.
pub fn function(handle: Handle) -> Status<Arc<Function>> {
    if let Some(function) = lock(&FUNCTIONS).get(&handle) {
        return Ok(function.clone());
    }
    let driver = real().filter(|_| handle != 0).ok_or(BAD_HANDLE)?;
    let (owner, name, in_library) = discover(driver, handle);
    let image = image(owner)
        .or_else(|_| target().map(|target| Arc::new(Image::missing(UNSEEN, target))))?;
    Ok(add_function(handle, image, name, in_library))
}

/// The module or library of a function or kernel, its name, and whether it is a kernel.
fn discover(driver: &Driver, handle: Handle) -> (Handle, String, bool) {
    let (mut owner, mut name) = (0, std::ptr::null());
    // SAFETY: the handle is the program's, and the driver refuses one of the other kind. A name
    // lives as long as its module.
    unsafe {
        let in_library = driver.cuKernelGetName(&mut name, handle).is_ok();
        let _ = if in_library {
            driver.cuKernelGetLibrary(&mut owner, handle)
        } else {
            driver.cuFuncGetName(&mut name, handle).and(driver.cuFuncGetModule(&mut owner, handle))
        };
        let name = if name.is_null() { c"(unnamed)" } else { CStr::from_ptr(name) };
        (owner, name.to_string_lossy().into_owned(), in_library)
    }
}

impl Function {
    /// The `CUfunction` of its handle in this thread's context.
    pub fn in_context(&self, driver: &Driver, handle: Handle) -> Status<Handle> {
        let mut function = handle;
        if self.in_library {
            // SAFETY: the handle is a `CUkernel`.
            unsafe { driver.cuKernelGetFunction(&mut function, handle) }?;
        }
        Ok(function)
    }
}
