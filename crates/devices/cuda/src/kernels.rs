//! The kernels that a device knows by their IDs: those that it has compiled, and functions that the
//! program has loaded.

use crate::adopted::Function;
use crate::driver::{Driver, Handle};
use crate::kernel::Kernel;
use warpguard_device::native::Call;
use warpguard_device::{DeviceInfo, Error, KernelId, Result};

pub enum Entry {
    Compiled(Kernel),
    /// With the offsets of its parameters.
    Adopted(Handle, Vec<u64>),
}

#[derive(Default)]
pub struct Kernels(Vec<Entry>);

fn unknown(id: KernelId) -> Error {
    Error::InvalidLaunch(format!("no {id:?}"))
}

impl Kernels {
    pub fn add(&mut self, entry: Entry) -> KernelId {
        self.0.push(entry);
        KernelId(self.0.len() as u32 - 1)
    }

    pub fn compiled(&mut self, id: KernelId) -> Result<&mut Kernel> {
        match self.0.get_mut(id.0 as usize) {
            Some(Entry::Compiled(kernel)) => Ok(kernel),
            _ => Err(unknown(id)),
        }
    }

    pub fn all_compiled(&mut self) -> impl Iterator<Item = &mut Kernel> {
        self.0.iter_mut().filter_map(|entry| match entry {
            Entry::Compiled(kernel) => Some(kernel),
            Entry::Adopted(..) => None,
        })
    }

    /// The function that runs a call. The context must be current.
    pub fn function(
        &mut self,
        driver: &Driver,
        gpu: &DeviceInfo,
        call: &Call,
    ) -> Result<Function<'_>> {
        match self.0.get_mut(call.kernel.0 as usize).ok_or_else(|| unknown(call.kernel))? {
            Entry::Adopted(handle, offsets) => Ok(Function { handle: *handle, offsets }),
            Entry::Compiled(kernel) => {
                let handle = kernel.fit(driver, gpu, &call.shape)?;
                Ok(Function { handle, offsets: kernel.offsets() })
            }
        }
    }
}
