//! Implements [`Device`] for a GPU. Operations run in order on the device's main stream. Those that
//! overlap run on side streams, which fork from the main one and join it again.

use crate::driver::{Driver, Handle, STACK_LIMIT};
use crate::kernel::{self, Kernel};
use crate::kernels::{Entry, Kernels};
use crate::locked_device::LockedDevice;
use crate::pages;
use crate::probe;
use crate::session::{CurrentContext, STAGING, Session};
use crate::space::AddressSpace;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use warpguard_device::layout::{PAGE, SNAPSHOT_OFFSET, dirty_byte};
use warpguard_device::pages::Reconcile;
use warpguard_device::{
    Backing, Device, DeviceInfo, Error, KernelId, LaunchShape, NativeDevice, NextLaunch, Resources,
    Result,
};
use warpguard_ptx::Module;

/// A GPU. A process can have only one at a time, since it takes the layout's addresses.
pub struct CudaDevice {
    driver: Arc<Driver>,
    info: DeviceInfo,
    gpu: i32,
    /// Whether the device has retained the GPU's primary context, and so must release it.
    primary: bool,
    inner: Mutex<Inner>,
}

struct Inner {
    /// `None` after [`CudaDevice::leave`], until the device enters another context.
    session: Option<Session>,
    space: AddressSpace,
    kernels: Kernels,
    /// Each [built-in kernel](pages::Builtin), once it has been compiled.
    builtins: [Option<Kernel>; 4],
    /// The largest call stack that was asked for. It is kept here because the driver's limit ends
    /// with its context, and the program can lower it.
    stack: u32,
}

impl CudaDevice {
    /// The first GPU, in its primary context. [`Error::Unavailable`] if there is none.
    pub fn open() -> Result<CudaDevice> {
        let driver = Arc::new(Driver::system()?);
        let (gpu, mut context) = (probe::devices(&driver)?[0], 0);
        // SAFETY: it only writes the result.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut context, gpu) }.map_err(|failure| {
            let cause = failure.message;
            Error::Unavailable(format!(
                "the GPU is busy or full ({cause}); free it, or use `--device cpu`"
            ))
        })?;
        // SAFETY: the context is retained until the device is dropped, or the attempt has failed.
        let mut device = unsafe {
            CudaDevice::attach(driver.clone(), context)
                .inspect_err(|_| drop(driver.cuDevicePrimaryCtxRelease_v2(gpu)))?
        };
        device.primary = true;
        Ok(device)
    }

    /// A device in a context that a program has made.
    ///
    /// # Safety
    /// The context must live until the device is dropped or [leaves](Self::leave) it.
    pub unsafe fn attach(driver: Arc<Driver>, context: Handle) -> Result<CudaDevice> {
        let current = CurrentContext::push(&driver, context)?;
        let mut gpu = 0;
        // SAFETY: it only writes the result.
        unsafe { driver.cuCtxGetDevice(&mut gpu) }?;
        let info = probe::describe(&driver, gpu)?;
        let mut space = AddressSpace::new(&driver, gpu)?;
        let session = Session::open(&driver, context).inspect_err(|_| space.release(&driver))?;
        let (kernels, builtins, stack) = Default::default();
        let inner = Inner { session: Some(session), space, kernels, builtins, stack };
        drop(current);
        Ok(CudaDevice { driver, info, gpu, primary: false, inner: Mutex::new(inner) })
    }

    /// The `CUdevice`.
    pub fn gpu(&self) -> i32 {
        self.gpu
    }

    /// The context that the device works in. `None` after [`leave`](Self::leave).
    pub fn context(&self) -> Option<Handle> {
        self.lock().session.as_ref().map(|session| session.context)
    }

    /// Releases all that the device has in its context, which is about to end. Memory and kernel
    /// IDs stay valid.
    pub fn leave(&self) {
        let inner = &mut *self.lock();
        let Some(mut session) = inner.session.take() else { return };
        let Ok(_current) = CurrentContext::push(&self.driver, session.context) else { return };
        session.close(&self.driver);
        inner.space.unregister_host(&self.driver);
        let kernels = inner.kernels.all_compiled().chain(inner.builtins.iter_mut().flatten());
        kernels.for_each(|kernel| kernel.unload(&self.driver));
    }

    /// Goes on in another context of the same GPU, after [`leave`](Self::leave).
    ///
    /// # Safety
    /// As for [`attach`](Self::attach).
    pub unsafe fn enter(&self, context: Handle) -> Result<()> {
        let mut inner = self.lock();
        let _current = CurrentContext::push(&self.driver, context)?;
        inner.session = Some(Session::open(&self.driver, context)?);
        inner.space.register_host(&self.driver)?;
        raise_stack(&self.driver, inner.stack)
    }

    /// Lets kernels on another GPU access the device's memory.
    pub fn share_with(&self, gpu: i32) -> Result<()> {
        self.with_lock(|locked| locked.space.share(locked.driver, gpu))
    }

    /// Launches, waits, and gives the kernel's time on the GPU in nanoseconds.
    pub fn timed_launch(
        &self,
        kernel: KernelId,
        shape: &LaunchShape,
        params: &[u8],
    ) -> Result<u64> {
        self.with_lock(|LockedDevice { driver, info, session, kernels, .. }| {
            let kernel = kernels.compiled(kernel)?;
            let (function, stream) = (kernel.fit(driver, info, shape)?, session.stream);
            session.time(driver, || kernel.launch(driver, stream, function, shape, params))
        })
    }

    /// The `CUfunction` for a launch in this shape, for a caller that launches it by itself.
    pub fn function(&self, kernel: KernelId, shape: &LaunchShape) -> Result<Handle> {
        self.with_lock(|locked| {
            locked.kernels.compiled(kernel)?.fit(locked.driver, locked.info, shape)
        })
    }

    /// Gives an ID to a function that the program has loaded, for [`NativeDevice::call`]. `offsets`
    /// are those of its parameters.
    ///
    /// # Safety
    /// The function must belong to the device's context, and stay loaded while the ID is used.
    pub unsafe fn adopt(&self, function: Handle, offsets: Vec<u64>) -> KernelId {
        self.lock().kernels.add(Entry::Adopted(function, offsets))
    }

    /// Calls `enqueue` with a stream whose work comes after all earlier operations, and before all
    /// later ones.
    pub fn with_stream<T>(&self, enqueue: impl FnOnce(Handle) -> T) -> Result<T> {
        self.with_lock(|locked| Ok(enqueue(locked.session.stream)))
    }

    fn add_kernel(&self, module: &Module, kernel: &str, linked: Option<u32>) -> Result<KernelId> {
        // Compiling may take minutes, so other threads may compile meanwhile.
        let _current =
            CurrentContext::push(&self.driver, self.context().ok_or_else(context_destroyed)?)?;
        let compiled = Kernel::compile(&self.driver, module, kernel, linked)?;
        Ok(self.lock().kernels.add(Entry::Compiled(compiled)))
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the device, and calls `work` with its context current. What `work` puts on the main
    /// stream comes after all earlier operations.
    pub(crate) fn with_lock<T>(&self, work: impl FnOnce(LockedDevice) -> Result<T>) -> Result<T> {
        self.with_lock_unjoined(|mut locked| locked.main_stream().and_then(|_| work(locked)))
    }

    /// As [`with_lock`](Self::with_lock), but the streams of the [sets](crate::sets) may be ahead of
    /// the main one.
    pub(crate) fn with_lock_unjoined<T>(
        &self,
        work: impl FnOnce(LockedDevice) -> Result<T>,
    ) -> Result<T> {
        let Inner { session, space, kernels, builtins, .. } = &mut *self.lock();
        let session = session.as_mut().ok_or_else(context_destroyed)?;
        let _current = CurrentContext::push(&self.driver, session.context)?;
        session.is_idle = false;
        work(LockedDevice {
            driver: &self.driver,
            info: &self.info,
            session,
            space,
            kernels,
            builtins,
        })
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let context = self.context();
        self.leave();
        let current = context.map(|context| CurrentContext::push(&self.driver, context));
        self.lock().space.release(&self.driver);
        drop(current);
        if self.primary {
            // SAFETY: it undoes the retain of `open`.
            let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.gpu) };
        }
    }
}

fn context_destroyed() -> Error {
    Error::Failed("the GPU's context was destroyed".into())
}

/// Raises the current context's limit on each thread's stack to at least `bytes`.
fn raise_stack(driver: &Driver, bytes: u32) -> Result<()> {
    let mut limit = 0;
    // SAFETY: these take no pointer but the result's.
    unsafe {
        driver.cuCtxGetLimit(&mut limit, STACK_LIMIT)?;
        if limit < bytes.into() {
            driver.cuCtxSetLimit(STACK_LIMIT, bytes.into())?;
        }
    }
    Ok(())
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn native(&self) -> &dyn NativeDevice {
        self
    }

    fn map(&self, range: Range<u64>, backing: Backing) -> Result<()> {
        self.with_lock(|mut locked| {
            locked.space.map(locked.driver, range.clone(), backing)?;
            match backing {
                Backing::Device => {
                    locked.fill(range.start, range.end.saturating_sub(range.start), 0)
                }
                Backing::Host | Backing::Filler => Ok(()),
            }
        })
    }

    fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        self.with_lock(|mut locked| locked.write(address, data))
    }

    fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.with_lock(|mut locked| locked.read(address, data))
    }

    fn fill(&self, address: u64, len: u64, pattern: u32) -> Result<()> {
        self.with_lock_unjoined(|mut locked| locked.fill(address, len, pattern))
    }

    fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        self.with_lock_unjoined(|mut locked| locked.copy(to, from, len))
    }

    fn compile(&self, module: &Module, kernel: &str) -> Result<KernelId> {
        self.add_kernel(module, kernel, None)
    }

    fn compile_and_link(&self, module: &Module, kernel: &str, registers: u32) -> Result<KernelId> {
        self.add_kernel(module, kernel, Some(registers))
    }

    fn launch(&self, kernel: KernelId, shape: &LaunchShape, params: &[u8]) -> Result<()> {
        self.with_lock(|LockedDevice { driver, info, session, kernels, .. }| {
            kernels.compiled(kernel)?.start(driver, info, session.stream, shape, params)
        })
    }

    fn launch_together(&self, launches: &[(KernelId, LaunchShape, Vec<u8>)]) -> Result<()> {
        self.with_lock(|LockedDevice { driver, info, session, kernels, .. }| {
            session.fork(driver, launches.len(), |index, stream| {
                let (kernel, shape, params) = &launches[index];
                kernels.compiled(*kernel)?.start(driver, info, stream, shape, params)
            })
        })
    }

    fn launch_pipelined(&self, lanes: usize, next: &mut NextLaunch) -> Result<()> {
        self.with_lock(|LockedDevice { driver, info, session, kernels, .. }| {
            session.launch_pipelined(driver, lanes.max(1), |running, stream| {
                let Some((kernel, shape, params)) = next(running) else { return Ok(false) };
                kernels
                    .compiled(kernel)?
                    .start(driver, info, stream, &shape, &params)
                    .map(|()| true)
            })
        })
    }

    fn overlap(
        &self,
        launch: Option<&(KernelId, LaunchShape, Vec<u8>)>,
        copies: &[[u64; 3]],
    ) -> Result<()> {
        self.with_lock(|LockedDevice { driver, info, session, kernels, space, .. }| {
            let backing = |address, len| {
                space.parts(address, len).map(|mut parts| parts.next().map(|(_, backing)| backing))
            };
            session.fork(driver, copies.len() + usize::from(launch.is_some()), |index, stream| {
                let Some(&[to, from, len]) = copies.get(index) else {
                    let (kernel, shape, params) = launch.expect("it was counted");
                    return kernels.compiled(*kernel)?.start(driver, info, stream, shape, params);
                };
                // SAFETY: both ends are mapped, and host-backed memory is pinned.
                Ok(unsafe {
                    match (backing(to, len)?, backing(from, len)?) {
                        (None, _) => Ok(()),
                        (Some(Backing::Device | Backing::Filler), _) => {
                            driver.cuMemcpyHtoDAsync_v2(to, from, len, stream)
                        }
                        (Some(Backing::Host), _) => {
                            driver.cuMemcpyDtoHAsync_v2(to, from, len, stream)
                        }
                    }
                }?)
            })
        })
    }

    fn resources(&self, kernel: KernelId, shape: &LaunchShape) -> Result<Resources> {
        self.with_lock(|LockedDevice { driver, info, kernels, .. }| {
            kernel::resources(driver, kernels.compiled(kernel)?.fit(driver, info, shape)?, shape)
        })
    }

    fn synchronize(&self) -> Result<()> {
        // The driver takes over a microsecond to find a stream empty.
        if self.lock().session.as_ref().is_some_and(|session| session.is_idle) {
            return Ok(());
        }
        self.with_lock(|LockedDevice { driver, session, .. }| {
            Ok(session.wait(driver).map(|()| session.is_idle = true)?)
        })
    }

    fn start_timer(&self) -> Result<Instant> {
        self.with_lock(|locked| {
            Ok(locked.session.start_timer(locked.driver).map(|()| Instant::now())?)
        })
    }

    fn stop_timer(&self, _started: Instant) -> Result<u64> {
        self.with_lock(|locked| Ok(locked.session.stop_timer(locked.driver)?))
    }

    fn reserve_stack(&self, bytes: u32) -> Result<()> {
        let mut inner = self.lock();
        let context = inner.session.as_ref().ok_or_else(context_destroyed)?.context;
        let (_current, bytes) =
            (CurrentContext::push(&self.driver, context)?, bytes.max(inner.stack));
        raise_stack(&self.driver, bytes).map(|()| inner.stack = bytes)
    }

    fn hash_pages(&self, address: u64, len: u64) -> Result<Vec<u64>> {
        const STEP: u64 = STAGING / 8 * PAGE;
        self.with_lock(|mut locked| {
            let mut hashes = Vec::new();
            for done in (0..len).step_by(STEP as usize) {
                let (start, len) = (address.saturating_add(done), STEP.min(len - done));
                let pages = len.div_ceil(PAGE);
                let staged = locked.session.stage(locked.driver, 8 * pages)?;
                locked.run_builtin(pages::hash(start, len, staged), &[(start, len)])?;
                locked.session.wait(locked.driver)?;
                // SAFETY: the kernel has stored that many words there, and `stage` aligns.
                hashes.extend(unsafe {
                    std::slice::from_raw_parts(staged as *const u64, pages as _)
                });
            }
            Ok(hashes)
        })
    }

    fn reconcile(&self, range: Range<u64>, action: Reconcile) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let (start, len) = (range.start, range.end - range.start);
        let sum = match action {
            Reconcile::Measure { sum } | Reconcile::Commit { sum } => (sum, 8),
            Reconcile::Restore => (0, 0),
        };
        if !(start | len).is_multiple_of(PAGE) || !sum.0.is_multiple_of(8) {
            return Err(Error::Failed(format!("{range:x?} or {action:x?} is misaligned")));
        }
        self.with_lock(|mut locked| {
            let _mapped = locked.space.parts(start, len)?;
            let touched = [(start + SNAPSHOT_OFFSET, len), (dirty_byte(start), len / PAGE), sum];
            locked.run_builtin(pages::reconcile(&range, action, self.info.sm_count), &touched)
        })
    }
}
