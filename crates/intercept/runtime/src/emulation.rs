//! Runs a module on the CPU device as a GPU runs machine code: not rewritten, and with its variables
//! outside the arena. So all that is done for kernels without PTX can be tested without a GPU.

use crate::image::Image;
use crate::{Error, Result, Runtime};
use std::sync::Arc;
use warpguard_device::layout::NATIVE_VARIABLES;
use warpguard_device::{self as device, Device, GrowingArea, KernelId};
use warpguard_passes::{self as passes, Placement, Refusal};
use warpguard_ptx::Module;

/// Tells the functions of these modules apart from those of the modules in the arena.
const FIRST_MODULE: u32 = 1 << 10;

/// Loads modules on one device.
pub struct Emulator {
    area: GrowingArea,
    used: u64,
    modules: u32,
}

pub struct EmulatedModule {
    module: Module,
    placement: Placement,
}

fn unsupported(refusal: Refusal) -> device::Error {
    device::Error::Unsupported(refusal.to_string())
}

impl Default for Emulator {
    fn default() -> Self {
        Emulator { area: GrowingArea::at(NATIVE_VARIABLES.start), used: 0, modules: FIRST_MODULE }
    }
}

impl Emulator {
    /// Places the module's variables, and gives them their first values.
    pub fn load(&mut self, device: &dyn Device, module: Module) -> device::Result<EmulatedModule> {
        let mut placement = Placement { module: self.modules, ..Placement::default() };
        self.modules += 1;
        for variable in passes::variables(&module) {
            let offset = self.used.next_multiple_of(u64::from(variable.alignment()).max(16));
            self.used = offset.saturating_add(variable.size().max(1));
            placement.variables.insert(variable.name.clone(), NATIVE_VARIABLES.start + offset);
        }
        self.area.reserve(device, self.used)?;
        for variable in passes::variables(&module) {
            let data = passes::initial_bytes(&module, variable, &placement).map_err(unsupported)?;
            device.write(placement.variables[&variable.name], &data.unwrap_or_default())?;
        }
        Ok(EmulatedModule { module, placement })
    }
}

impl EmulatedModule {
    /// The address and size of a variable.
    pub fn variable(&self, name: &str) -> Option<(u64, u64)> {
        let variable = passes::variables(&self.module).find(|variable| variable.name == name)?;
        Some((self.placement.variables[name], variable.size()))
    }

    pub fn compile(&self, device: &dyn Device, kernel: &str) -> device::Result<KernelId> {
        let prepared =
            passes::prepare(&self.module, kernel, &self.placement).map_err(unsupported)?;
        device.compile(&prepared.to_ptx(), kernel)
    }
}

impl Runtime {
    /// The image as the CPU device has loaded it. It is loaded at its first use.
    pub(crate) fn emulated(&mut self, image: &Image) -> Result<Arc<EmulatedModule>> {
        if let Some(module) = self.black_boxes.emulated.get(&image.id()) {
            return Ok(module.clone());
        }
        let ptx = image.ptx_even_if_hidden().map_err(|reason| Error::unsupported(reason.into()))?;
        let loaded = self.black_boxes.emulator.load(self.journal.device(), ptx.module.clone())?;
        Ok(self.black_boxes.emulated.entry(image.id()).or_insert(Arc::new(loaded)).clone())
    }
}
