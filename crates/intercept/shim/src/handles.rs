//! What the program's handles for modules, libraries, functions and kernels stand for.

use crate::constants::*;
use crate::cpu::Limits;
use crate::entry::{BAD_HANDLE, Status};
use crate::process::{lock, real_driver};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use warpguard_cuda::driver::{Driver, Handle};
use warpguard_protocol::Counter;
use warpguard_runtime::image::{Image, Target};
use warpguard_runtime::{Kernel, Obstacle};

const UNSEEN: &str = "it was loaded by a private route of the driver, so its PTX can't be found";

/// What the shim knows about a `CUfunction` or a `CUkernel`.
pub struct Function {
    pub kernel: Kernel,
    /// Whether the handle is a `CUkernel`, which has a `CUfunction` in each context.
    pub in_library: bool,
    pub c_name: CString,
    /// What keeps every launch of it from being covered, apart from problems with its PTX.
    pub obstacle: OnceLock<Option<Obstacle>>,
    /// In a plain run: whether its attributes asked for clusters at its first launch.
    pub clustered: OnceLock<bool>,
    /// In a plain run: the counter for its launches that meet no obstacle.
    pub counter: OnceLock<Counter>,
    /// On the CPU device: the limits that follow from its PTX.
    limits: OnceLock<Limits>,
    /// On the CPU device: the dynamic shared memory that it has opted in to, or `u32::MAX`.
    pub shared_limit: AtomicU32,
    /// On the CPU device: the blocks of a cluster, as the program has set them.
    pub cluster: [AtomicU32; 3],
}

static IMAGES: Mutex<BTreeMap<Handle, Arc<Image>>> = Mutex::new(BTreeMap::new());
static FUNCTIONS: Mutex<BTreeMap<Handle, Arc<Function>>> = Mutex::new(BTreeMap::new());

/// A new handle of any kind, for the CPU device.
pub fn fresh() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// Which PTX the device accepts. On a GPU, that is the device of this thread's context, or else the
/// first.
pub fn target() -> Status<Target> {
    let Some(driver) = real_driver() else { return Ok(crate::cpu::target()) };
    let mut gpu = 0;
    // SAFETY: it only writes the result, and leaves it alone if there is no context.
    let _ = unsafe { driver.cuCtxGetDevice(&mut gpu) };
    let architecture = driver.attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
        + driver.attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Target { architecture, driver: Some(driver.version()?) })
}

/// Whether `WARPGUARD_BLACK_BOX` matches this kernel, so that its module counts as having no PTX.
pub fn is_black_box(kernel: &str) -> bool {
    const VARIABLE: &str = "WARPGUARD_BLACK_BOX";
    let Ok(pattern) = std::env::var(VARIABLE) else { return false };
    let matches = warpguard_protect::kernel_filter(Some(&pattern))
        .unwrap_or_else(|error| crate::process::unsupported(format!("{VARIABLE}: {error}")));
    matches(kernel)
}

pub fn add_image(handle: Handle, image: Arc<Image>) {
    lock(&IMAGES).insert(handle, image);
}

pub fn image(handle: Handle) -> Status<Arc<Image>> {
    lock(&IMAGES).get(&handle).cloned().ok_or(BAD_HANDLE)
}

/// Forgets a module or library and all its functions, since the driver will reuse their handles.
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

/// Notes what a handle stands for. If it is already known as this kernel, the cached facts are
/// kept.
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
        limits: OnceLock::new(),
        shared_limit: AtomicU32::new(u32::MAX),
        cluster: Default::default(),
    });
    functions.insert(handle, function.clone());
    function
}

/// Forgets a handle that the driver may have reused for another function, in a call that isn't
/// hooked.
pub fn forget_function(handle: Handle) {
    lock(&FUNCTIONS).remove(&handle);
}

/// Looks up a function's handle. On a GPU, the driver is asked about one that came from a call that
/// isn't hooked.
pub fn function(handle: Handle) -> Status<Arc<Function>> {
    if let Some(function) = lock(&FUNCTIONS).get(&handle) {
        return Ok(function.clone());
    }
    let driver = real_driver().filter(|_| handle != 0).ok_or(BAD_HANDLE)?;
    let (owner, name, in_library) = discover(driver, handle);
    // A graph's node gives the `CUfunction` of a `CUkernel`, whose module is the driver's own.
    let is_its_kernel = |(kernel, function): &(&Handle, &Arc<Function>)| {
        function.in_library
            && function.kernel.name == name
            && function.in_context(driver, **kernel) == Ok(handle)
    };
    let of_kernel =
        lock(&FUNCTIONS).iter().find(is_its_kernel).map(|(_, found)| found.kernel.image.clone());
    let image = of_kernel
        .map_or_else(|| image(owner), Ok)
        .or_else(|_| target().map(|target| Arc::new(Image::missing(UNSEEN, target))))?;
    Ok(add_function(handle, image, name, in_library))
}

/// Asks the real driver for a handle's module or library, and its name. The bool is true for a
/// `CUkernel`.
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
    /// On the CPU device: its limits, including the dynamic shared memory that it has opted in to.
    pub fn limits(&self) -> Limits {
        let mut limits = *self.limits.get_or_init(|| Limits::of(&self.kernel));
        let opted_in = self.shared_limit.load(Ordering::Relaxed);
        if opted_in != u32::MAX {
            limits.max_dynamic_shared = opted_in;
        }
        limits
    }

    /// The `CUfunction` for `handle` in this thread's context.
    pub fn in_context(&self, driver: &Driver, handle: Handle) -> Status<Handle> {
        let mut function = handle;
        if self.in_library {
            // SAFETY: the handle is a `CUkernel`.
            unsafe { driver.cuKernelGetFunction(&mut function, handle) }?;
        }
        Ok(function)
    }
}
