//! The [`Context`]: a device whose launches are all protected.

use crate::confine::confine;
use crate::{Argument, Buffer, Error, Kernel, Module, Pod, Policy, Result, Summary};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use warpguard_cpu::CpuDevice;
use warpguard_cuda::CudaDevice;
use warpguard_device::{Device, DeviceInfo, DeviceKind, LaunchShape};
use warpguard_protect::{LiveProtection, Protector};
use warpguard_runtime::image::{Image, Target};
use warpguard_runtime::{
    self as runtime, Extent, Kind, LaunchRequest, Platform, Region, Runtime, Side,
};

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// A device with its memory, on which each launch is protected as a [`Policy`] says.
///
/// Calls take effect in their order. A launch may return before it has run, so a fault in it may
/// show in a later call.
pub struct Context {
    id: u64,
    platform: Arc<OwnedDevice>,
    runtime: Runtime,
    summary: Arc<Mutex<Summary>>,
    /// The error after which the copies can't be trusted. Every later call returns it again.
    failure: Option<Error>,
}

struct OwnedDevice(Box<dyn Device>);

impl Platform for OwnedDevice {
    fn device(&self) -> &dyn Device {
        &*self.0
    }
}

fn open_cpu() -> warpguard_device::Result<Box<dyn Device>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(Box::new(CpuDevice::with_mirrors(threads)?))
}

fn open_device(kind: Option<DeviceKind>) -> Result<Box<dyn Device>> {
    Ok(match kind {
        Some(DeviceKind::Cpu) => open_cpu()?,
        None if warpguard_cuda::probe().is_err() => open_cpu()?,
        _ => Box::new(CudaDevice::open()?),
    })
}

impl Context {
    /// Opens a device. With `None`, it takes the first GPU if there is one, and else the CPU
    /// device. A process can have one context on a GPU at a time.
    ///
    /// A launch past [`Policy::deadline`] fails when it ends. Only the sandbox, which
    /// [`Policy::guard`] turns on, ends a launch that hangs.
    ///
    /// A GPU can reach the host's memory, so there the sandbox is always on, and keeps every kernel
    /// within the context's memory. A policy under which a launch would run outside the sandbox is
    /// refused: one with `range`, or one that leaves launches out.
    pub fn open(device: Option<DeviceKind>, mut policy: Policy) -> Result<Context> {
        let device = open_device(device)?;
        if device.info().kind == DeviceKind::Cuda {
            confine(&mut policy)?;
        }
        Context::with_device(device, policy)
    }

    /// As [`open`](Self::open), but a GPU runs kernels outside the sandbox unless the policy asks
    /// for it. That is faster, and works with every policy.
    ///
    /// # Safety
    /// No kernel that is launched on this context may access memory outside the context's buffers
    /// and its module's variables, whatever arguments it is given.
    pub unsafe fn open_unchecked(device: Option<DeviceKind>, policy: Policy) -> Result<Context> {
        Context::with_device(open_device(device)?, policy)
    }

    fn with_device(device: Box<dyn Device>, policy: Policy) -> Result<Context> {
        let launcher = warpguard_protect::launcher(&policy);
        let protector = Protector::new(policy, Box::new(open_cpu))
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let summary = Arc::new(Mutex::new(protector.summary().clone()));
        let latest = summary.clone();
        let protection = LiveProtection::new(protector, launcher, move |current: &Summary| {
            latest.lock().unwrap_or_else(PoisonError::into_inner).clone_from(current);
        });
        let platform = Arc::new(OwnedDevice(device));
        let runtime = Runtime::new(platform.clone(), Some(Box::new(protection)))?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Context { id, platform, runtime, summary, failure: None })
    }

    pub fn device(&self) -> &DeviceInfo {
        self.platform.0.info()
    }

    /// Loads PTX, or a fat binary that holds PTX.
    pub fn load(&self, code: impl AsRef<[u8]>) -> Result<Module> {
        let target = Target { architecture: self.device().architecture, driver: None };
        let image = Image::new(code.as_ref(), target);
        image.ptx().map_err(|reason| Error::Invalid(reason.into()))?;
        Ok(Module(Arc::new(image)))
    }

    /// Allocates a buffer of `len` elements, filled with zeros.
    pub fn allocate<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let size = (len as u64).saturating_mul(size_of::<T>() as u64).max(1);
        let address = self.call(|runtime| runtime.allocate(size, Kind::Device))?;
        Ok(Buffer::new(self.id, address, len))
    }

    /// A new buffer that holds `values`.
    pub fn upload<T: Pod>(&mut self, values: &[T]) -> Result<Buffer<T>> {
        let buffer = self.allocate(values.len())?;
        self.write(&buffer, 0, values).map(|()| buffer)
    }

    /// A module's global or constant variable.
    pub fn variable<T: Pod>(&mut self, module: &Module, name: &str) -> Result<Buffer<T>> {
        let found = self.call(|runtime| runtime.variable(&module.0, name))?;
        let (address, size) =
            found.ok_or_else(|| Error::Invalid(format!("the module has no variable `{name}`")))?;
        Ok(Buffer::new(self.id, address, size as usize / size_of::<T>().max(1)))
    }

    /// Replaces the elements from `first` on.
    pub fn write<T: Pod>(&mut self, buffer: &Buffer<T>, first: usize, values: &[T]) -> Result<()> {
        let to = self.region(buffer, first, values.len())?;
        let from = Region::linear(Side::Any, values.as_ptr() as u64);
        // SAFETY: the host's end is the slice.
        self.call(|runtime| unsafe {
            runtime.copy(to, from, Extent::linear(size_of_val(values) as u64))
        })
    }

    /// Waits for all launches, votes, and copies the elements from `first` on into `values`. After
    /// an error, `values` must not be used.
    pub fn read<T: Pod>(
        &mut self,
        buffer: &Buffer<T>,
        first: usize,
        values: &mut [T],
    ) -> Result<()> {
        let from = self.region(buffer, first, values.len())?;
        let (to, size) =
            (Region::linear(Side::Any, values.as_mut_ptr() as u64), size_of_val(values));
        // SAFETY: the host's end is the slice, in which any bytes are valid.
        self.call(|runtime| unsafe { runtime.copy(to, from, Extent::linear(size as u64)) })
    }

    /// [Reads](Self::read) a whole buffer.
    pub fn download<T: Pod>(&mut self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); buffer.len()];
        self.read(buffer, 0, &mut values).map(|()| values)
    }

    pub fn free<T>(&mut self, buffer: Buffer<T>) -> Result<()> {
        self.require_same_context(buffer.context)?;
        self.call(|runtime| runtime.free(buffer.address()))
    }

    /// Launches a kernel under the context's policy.
    ///
    /// A kernel with a wrong address may change the context's other buffers, as in CUDA. One that
    /// leaves the context's memory is stopped, and the error shows here or in a later call.
    pub fn launch(
        &mut self,
        kernel: &Kernel,
        shape: LaunchShape,
        arguments: &[Argument],
    ) -> Result<()> {
        arguments
            .iter()
            .filter_map(|argument| argument.context)
            .try_for_each(|context| self.require_same_context(context))?;
        let params = &kernel.pack(arguments)?;
        let request = LaunchRequest {
            kernel: &kernel.0,
            stream: Default::default(),
            shape,
            params,
            obstacle: None,
            cluster: None,
            own_build: None,
        };
        self.call(|runtime| runtime.launch(&request))
    }

    /// Waits for all launches, and prints what they gave to `printf`.
    pub fn synchronize(&mut self) -> Result<()> {
        self.call(Runtime::synchronize)
    }

    /// What protection has done, up to the latest read, synchronisation or error.
    pub fn summary(&self) -> Summary {
        self.summary.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Closes the context, and returns the final summary. It first votes on the latest launches, if
    /// nothing was read after them.
    pub fn finish(mut self) -> Result<Summary> {
        self.call(Runtime::finish).map(|()| self.summary())
    }

    fn require_same_context(&self, context: u64) -> Result<()> {
        let foreign = || Error::Invalid("the buffer belongs to another context".into());
        (context == self.id).then_some(()).ok_or_else(foreign)
    }

    fn region<T>(&self, buffer: &Buffer<T>, first: usize, count: usize) -> Result<Region> {
        self.require_same_context(buffer.context)?;
        if first.checked_add(count).is_none_or(|end| end > buffer.len()) {
            return Err(Error::Invalid(format!(
                "{count} elements from {first} on don't fit in a buffer of {}",
                buffer.len()
            )));
        }
        Ok(Region::linear(Side::Device, buffer.address() + (first * size_of::<T>()) as u64))
    }

    /// Calls the runtime, unless the context has failed. A crash or a detected fault fails it for
    /// good.
    fn call<T>(&mut self, work: impl FnOnce(&mut Runtime) -> runtime::Result<T>) -> Result<T> {
        use warpguard_device::Error::{Failed, Fault};
        self.failure.clone().map_or(Ok(()), Err)?;
        work(&mut self.runtime).map_err(|cause| {
            let crashed = matches!(cause, runtime::Error::Device(Fault { .. } | Failed(_)));
            let error = Error::from(cause);
            if crashed || matches!(error, Error::Detected(_)) {
                self.failure = Some(error.clone());
            }
            error
        })
    }
}
