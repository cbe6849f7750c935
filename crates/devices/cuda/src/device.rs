//! [`Device`] on a GPU. Work goes in order on a stream of its own, which others branch from and join.

use crate::driver::{Driver, Handle, STACK_LIMIT};
use crate::kernel::{self, Kernel};
use crate::pages::{self, Work};
use crate::probe;
use crate::session::{Current, STAGING, Session};
use crate::space::Space;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use warpguard_device::layout::{PAGE, SNAPSHOT_OFFSET, dirty_byte};
use warpguard_device::pages::Reconcile;
use warpguard_device::{
    Backing, Device, DeviceInfo, Error, KernelId, LaunchShape, Relay, Resources, Result,
};
use warpguard_ptx::Module;

/// A process can have one at a time.
pub struct CudaDevice {
    driver: Arc<Driver>,
    info: DeviceInfo,
    gpu: i32,
    /// It has retained the GPU's primary context.
    primary: bool,
    inner: Mutex<Inner>,
}

struct Inner {
    /// `None` between contexts.
    session: Option<Session>,
    space: Space,
    kernels: Vec<Kernel>,
    builtins: [Option<Kernel>; 2],
    /// The largest call stack that was asked for. The limit itself is the context's, so it ends with
    /// that, and the program can lower it.
    stack: u32,
}

/// The device, locked and with its context current.
struct Active<'a> {
    driver: &'a Driver,
    info: &'a DeviceInfo,
    session: &'a mut Session,
    space: &'a mut Space,
    kernels: &'a mut Vec<Kernel>,
    builtins: &'a mut [Option<Kernel>; 2],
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
        let current = Current::push(&driver, context)?;
        let mut gpu = 0;
        // SAFETY: it only writes the result.
        unsafe { driver.cuCtxGetDevice(&mut gpu) }?;
        let info = probe::describe(&driver, gpu)?;
        let mut space = Space::new(&driver, gpu)?;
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

    /// The context that it works in, if any.
    pub fn context(&self) -> Option<Handle> {
        self.lock().session.as_ref().map(|session| session.context)
    }

    /// Lets go of the context, which is about to end. Memory and kernel IDs stay valid.
    pub fn leave(&self) {
        let inner = &mut *self.lock();
        let Some(mut session) = inner.session.take() else { return };
        let Ok(_current) = Current::push(&self.driver, session.context) else { return };
        session.close(&self.driver);
        inner.space.unregister_host(&self.driver);
        let kernels = inner.kernels.iter_mut().chain(inner.builtins.iter_mut().flatten());
        kernels.for_each(|kernel| kernel.unload(&self.driver));
    }

    /// Goes on in another context of the same GPU, after [`leave`](Self::leave).
    ///
    /// # Safety
    /// As for [`attach`](Self::attach).
    pub unsafe fn enter(&self, context: Handle) -> Result<()> {
        let mut inner = self.lock();
        let _current = Current::push(&self.driver, context)?;
        inner.session = Some(Session::open(&self.driver, context)?);
        inner.space.register_host(&self.driver)?;
        raise_stack(&self.driver, inner.stack)
    }

    /// Lets kernels on another GPU access the device's memory.
    pub fn share_with(&self, gpu: i32) -> Result<()> {
        self.with(|active| active.space.share(active.driver, gpu))
    }

    /// Launches, waits, and gives the kernel's time on the GPU in nanoseconds.
    pub fn timed_launch(
        &self,
        kernel: KernelId,
        shape: &LaunchShape,
        params: &[u8],
    ) -> Result<u64> {
        self.with(|Active { driver, info, session, kernels, .. }| {
            let kernel = find(kernels, kernel)?;
            let (function, stream) = (kernel.fit(driver, info, shape)?, session.stream);
            session.time(driver, || kernel.launch(driver, stream, function, shape, params))
        })
    }

    /// The `CUfunction` for a launch in this shape, for a caller that launches it by itself.
    pub fn function(&self, kernel: KernelId, shape: &LaunchShape) -> Result<Handle> {
        self.with(|active| find(active.kernels, kernel)?.fit(active.driver, active.info, shape))
    }

    fn add_kernel(&self, module: &Module, kernel: &str, linked: Option<u32>) -> Result<KernelId> {
        // Compiling may take minutes, so other threads may compile meanwhile.
        let _current = Current::push(&self.driver, self.context().ok_or_else(gone)?)?;
        let compiled = Kernel::compile(&self.driver, module, kernel, linked)?;
        let kernels = &mut self.lock().kernels;
        kernels.push(compiled);
        Ok(KernelId(kernels.len() as u32 - 1))
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, work: impl FnOnce(Active) -> Result<T>) -> Result<T> {
        let Inner { session, space, kernels, builtins, .. } = &mut *self.lock();
        let session = session.as_mut().ok_or_else(gone)?;
        let _current = Current::push(&self.driver, session.context)?;
        session.is_idle = false;
        work(Active { driver: &self.driver, info: &self.info, session, space, kernels, builtins })
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let context = self.context();
        self.leave();
        let current = context.map(|context| Current::push(&self.driver, context));
        self.lock().space.release(&self.driver);
        drop(current);
        if self.primary {
            // SAFETY: it undoes the retain of `open`.
            let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.gpu) };
        }
    }
}

fn gone() -> Error {
    Error::Failed("the GPU's context was destroyed".into())
}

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

fn find(kernels: &mut [Kernel], id: KernelId) -> Result<&mut Kernel> {
    kernels.get_mut(id.0 as usize).ok_or_else(|| Error::InvalidLaunch(format!("no {id:?}")))
}

/// Host-backed memory is written and read by the processor, after a wait: the driver refuses a copy
/// that spans two registrations.
impl Active<'_> {
    fn write(&mut self, address: u64, data: &[u8]) -> Result<()> {
        for (part, backing) in self.space.parts(address, data.len() as u64)? {
            let data = &data[(part.start - address) as usize..(part.end - address) as usize];
            if backing == Backing::Host {
                self.session.wait(self.driver)?;
                // SAFETY: the part is mapped in this process, and the GPU is done with it.
                unsafe { std::ptr::copy(data.as_ptr(), part.start as *mut u8, data.len()) };
                continue;
            }
            for (chunk, to) in data.chunks(STAGING as usize).zip(part.step_by(STAGING as usize)) {
                let len = chunk.len() as u64;
                let staged = self.session.stage(self.driver, len)?;
                // SAFETY: `stage` gave room for the chunk, and the target is mapped.
                unsafe {
                    std::ptr::copy_nonoverlapping(chunk.as_ptr(), staged as *mut u8, chunk.len());
                    self.driver.cuMemcpyHtoDAsync_v2(to, staged, len, self.session.stream)?;
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        for (part, backing) in self.space.parts(address, data.len() as u64)? {
            let data = &mut data[(part.start - address) as usize..(part.end - address) as usize];
            for (chunk, at) in data.chunks_mut(STAGING as usize).zip(part.step_by(STAGING as usize))
            {
                let (mut from, len) = (at, chunk.len() as u64);
                // SAFETY: the source is mapped, `stage` gave room for it, and the wait ends the
                // copy.
                unsafe {
                    if backing == Backing::Device {
                        from = self.session.stage(self.driver, len)?;
                        self.driver.cuMemcpyDtoHAsync_v2(from, at, len, self.session.stream)?;
                    }
                    self.session.wait(self.driver)?;
                    std::ptr::copy(from as *const u8, chunk.as_mut_ptr(), chunk.len());
                }
            }
        }
        Ok(())
    }

    fn fill(&mut self, address: u64, len: u64, pattern: u32) -> Result<()> {
        let from = |at: u64| pattern.rotate_right(8 * ((at - address) % 4) as u32);
        let (driver, stream) = (self.driver, self.session.stream);
        for (Range { start, end }, backing) in self.space.parts(address, len)? {
            if backing == Backing::Host {
                self.session.wait(driver)?;
                // SAFETY: the part is mapped in this process, and the GPU is done with it.
                let bytes = unsafe {
                    std::slice::from_raw_parts_mut(start as *mut u8, (end - start) as usize)
                };
                let (word, (words, rest)) = (from(start).to_le_bytes(), bytes.as_chunks_mut());
                words.fill(word);
                rest.copy_from_slice(&word[..rest.len()]);
            } else if pattern == pattern.rotate_right(8) {
                // SAFETY: the part is mapped.
                unsafe { driver.cuMemsetD8Async(start, pattern as u8, end - start, stream) }?;
            } else {
                let first = start.next_multiple_of(4).min(end);
                let last = (end / 4 * 4).max(first);
                self.write(start, &from(start).to_le_bytes()[..(first - start) as usize])?;
                self.write(last, &from(last).to_le_bytes()[..(end - last) as usize])?;
                if first < last {
                    // SAFETY: the words are aligned and mapped.
                    unsafe {
                        driver.cuMemsetD32Async(first, from(first), (last - first) / 4, stream)
                    }?;
                }
            }
        }
        Ok(())
    }

    fn copy(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        let targets = self.space.parts(to, len)?;
        if to.abs_diff(from) < len {
            // The driver leaves an overlapping copy undefined, and a replay must not vary.
            let mut bytes = vec![0; len as usize];
            self.read(from, &mut bytes)?;
            return self.write(to, &bytes);
        }
        for (target, target_backing) in targets {
            let source = from.saturating_add(target.start - to);
            for (part, backing) in self.space.parts(source, target.end - target.start)? {
                let (at, len) = (to + (part.start - from), part.end - part.start);
                // SAFETY: both are mapped and apart, and host memory is used only after a wait.
                unsafe {
                    if target_backing == Backing::Host {
                        self.read(part.start, std::slice::from_raw_parts_mut(at as _, len as _))?;
                    } else if backing == Backing::Host {
                        self.session.wait(self.driver)?;
                        self.write(at, std::slice::from_raw_parts(part.start as _, len as _))?;
                    } else {
                        self.driver.cuMemcpyDtoDAsync_v2(
                            at,
                            part.start,
                            len,
                            self.session.stream,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    /// `touched` is what the kernel accesses, as addresses and lengths.
    fn run(&mut self, work: Work, touched: &[(u64, u64)]) -> Result<()> {
        touched.iter().try_for_each(|&(address, len)| self.space.parts(address, len).map(drop))?;
        let kernel = match &mut self.builtins[work.kernel as usize] {
            Some(kernel) => kernel,
            empty => {
                let (module, name) = work.kernel.source();
                empty.insert(Kernel::compile(self.driver, &module, name, None)?)
            }
        };
        kernel.start(self.driver, self.info, self.session.stream, &work.shape, &work.params)
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn map(&self, range: Range<u64>, backing: Backing) -> Result<()> {
        self.with(|mut active| {
            active.space.map(active.driver, range.clone(), backing)?;
            match backing {
                Backing::Device => {
                    active.fill(range.start, range.end.saturating_sub(range.start), 0)
                }
                Backing::Host => Ok(()),
            }
        })
    }

    fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        self.with(|mut active| active.write(address, data))
    }

    fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.with(|mut active| active.read(address, data))
    }

    fn fill(&self, address: u64, len: u64, pattern: u32) -> Result<()> {
        self.with(|mut active| active.fill(address, len, pattern))
    }

    fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        self.with(|mut active| active.copy(to, from, len))
    }

    fn compile(&self, module: &Module, kernel: &str) -> Result<KernelId> {
        self.add_kernel(module, kernel, None)
    }

    fn compile_and_link(&self, module: &Module, kernel: &str, registers: u32) -> Result<KernelId> {
        self.add_kernel(module, kernel, Some(registers))
    }

    fn launch(&self, kernel: KernelId, shape: &LaunchShape, params: &[u8]) -> Result<()> {
        self.with(|Active { driver, info, session, kernels, .. }| {
            find(kernels, kernel)?.start(driver, info, session.stream, shape, params)
        })
    }

    fn launch_together(&self, launches: &[(KernelId, LaunchShape, Vec<u8>)]) -> Result<()> {
        self.with(|Active { driver, info, session, kernels, .. }| {
            session.fork(driver, launches.len(), |index, stream| {
                let (kernel, shape, params) = &launches[index];
                find(kernels, *kernel)?.start(driver, info, stream, shape, params)
            })
        })
    }

    fn relay(&self, lanes: usize, next: &mut Relay) -> Result<()> {
        self.with(|Active { driver, info, session, kernels, .. }| {
            session.relay(driver, lanes.max(1), |running, stream| {
                let Some((kernel, shape, params)) = next(running) else { return Ok(false) };
                find(kernels, kernel)?.start(driver, info, stream, &shape, &params).map(|()| true)
            })
        })
    }

    fn overlap(
        &self,
        launch: Option<&(KernelId, LaunchShape, Vec<u8>)>,
        copies: &[[u64; 3]],
    ) -> Result<()> {
        self.with(|Active { driver, info, session, kernels, space, .. }| {
            let backing =
                |address, len| space.parts(address, len).map(|mut all| all.next().map(|own| own.1));
            session.fork(driver, copies.len() + usize::from(launch.is_some()), |index, stream| {
                let Some(&[to, from, len]) = copies.get(index) else {
                    let (kernel, shape, params) = launch.expect("it was counted");
                    return find(kernels, *kernel)?.start(driver, info, stream, shape, params);
                };
                // SAFETY: both ends are mapped, and host-backed memory is pinned.
                Ok(unsafe {
                    match (backing(to, len)?, backing(from, len)?) {
                        (None, _) => Ok(()),
                        (Some(Backing::Device), _) => {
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
        self.with(|Active { driver, info, kernels, .. }| {
            kernel::resources(driver, find(kernels, kernel)?.fit(driver, info, shape)?, shape)
        })
    }

    fn synchronize(&self) -> Result<()> {
        // The driver takes over a microsecond to find a stream empty.
        if self.lock().session.as_ref().is_some_and(|session| session.is_idle) {
            return Ok(());
        }
        self.with(|Active { driver, session, .. }| {
            Ok(session.wait(driver).map(|()| session.is_idle = true)?)
        })
    }

    fn start_timer(&self) -> Result<Instant> {
        self.with(|active| {
            Ok(active.session.start_timer(active.driver).map(|()| Instant::now())?)
        })
    }

    fn stop_timer(&self, _started: Instant) -> Result<u64> {
        self.with(|active| Ok(active.session.stop_timer(active.driver)?))
    }

    fn reserve_stack(&self, bytes: u32) -> Result<()> {
        let mut inner = self.lock();
        let context = inner.session.as_ref().ok_or_else(gone)?.context;
        let (_current, bytes) = (Current::push(&self.driver, context)?, bytes.max(inner.stack));
        raise_stack(&self.driver, bytes).map(|()| inner.stack = bytes)
    }

    fn hash_pages(&self, address: u64, len: u64) -> Result<Vec<u64>> {
        const STEP: u64 = STAGING / 8 * PAGE;
        self.with(|mut active| {
            let mut hashes = Vec::new();
            for done in (0..len).step_by(STEP as usize) {
                let (start, len) = (address.saturating_add(done), STEP.min(len - done));
                let pages = len.div_ceil(PAGE);
                let staged = active.session.stage(active.driver, 8 * pages)?;
                active.run(pages::hash(start, len, staged), &[(start, len)])?;
                active.session.wait(active.driver)?;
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
        self.with(|mut active| {
            let _mapped = active.space.parts(start, len)?;
            let touched = [(start + SNAPSHOT_OFFSET, len), (dirty_byte(start), len / PAGE), sum];
            active.run(pages::reconcile(&range, action, self.info.sm_count), &touched)
        })
    }
}
