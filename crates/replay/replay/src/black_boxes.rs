//! Runs the black boxes of a recording again, on the kind of device that recorded them.

use crate::{Script, ScriptLaunch, Step, Work};
use std::collections::HashMap;
use warpguard_device::native::{Call, ModuleId, Place};
use warpguard_device::{self as device, Device, KernelId};
use warpguard_error::{Error, Result};
use warpguard_ptx::plain_name;
use warpguard_recording::Op;
use warpguard_runtime::emulation::{EmulatedModule, Emulator};

enum Module {
    Loaded(ModuleId),
    Emulated(Box<EmulatedModule>),
}

/// A script's black boxes, loaded on a device.
#[derive(Default)]
pub struct BlackBoxes {
    emulator: Emulator,
    modules: Vec<Module>,
    /// The kernel of each launch that can be run again.
    kernels: Vec<Option<KernelId>>,
}

impl Module {
    /// A kernel, and the size of its parameters if that isn't checked at its launch.
    fn kernel(&self, device: &dyn Device, name: &str) -> device::Result<(KernelId, usize)> {
        match (self, device.native().loader()) {
            (Module::Loaded(module), Some(loader)) => loader.kernel(*module, name),
            (Module::Emulated(module), _) => Ok((module.compile(device, name)?, 0)),
            (Module::Loaded(_), None) => unreachable!("the loader has loaded it"),
        }
    }

    fn write_variable(&self, device: &dyn Device, name: &str, value: &[u8]) -> device::Result<()> {
        match (self, device.native().loader()) {
            (Module::Loaded(module), Some(loader)) => loader.write_variable(*module, name, value),
            (Module::Emulated(module), _) => {
                let found = module.variable(name).filter(|(_, len)| *len == value.len() as u64);
                let missing = || device::Error::Failed(format!("it has no such variable `{name}`"));
                device.write(found.ok_or_else(missing)?.0, value)
            }
            (Module::Loaded(_), None) => unreachable!("the loader has loaded it"),
        }
    }
}

impl BlackBoxes {
    /// Loads the modules afresh, so that their variables have their first values. It loads none if
    /// the device is of another kind.
    pub fn load(&mut self, device: &dyn Device, script: &Script) -> Result<()> {
        if !script.has_black_boxes_for(device.info()) {
            return Ok(());
        }
        let mut load = |code: &[u8]| -> Result<Module> {
            if let Some(loader) = device.native().loader() {
                return Ok(Module::Loaded(loader.load(code)?));
            }
            let module = warpguard_ptx::parse(&String::from_utf8_lossy(code))
                .map_err(|error| Error::Input(format!("the PTX of a black box, {error}")))?;
            Ok(Module::Emulated(self.emulator.load(device, module)?.into()))
        };
        self.modules =
            script.native_modules.iter().map(|module| load(module.code)).collect::<Result<_>>()?;
        let mut known = HashMap::new();
        self.kernels.clear();
        for launch in &script.launches {
            let (Some(call), Work::Opaque(opaque)) = (&launch.native, &launch.work) else {
                self.kernels.push(None);
                continue;
            };
            let within = || format!("the kernel `{}`", plain_name(&opaque.name));
            let find = || self.modules[call.module as usize].kernel(device, &opaque.name);
            let found = known.entry((call.module, &opaque.name)).or_insert_with(find).clone();
            let (kernel, size) = found.map_err(|error| Error::from(error).within(&within()))?;
            if call.params.len() < size {
                return Err(Error::Input(format!(
                    "{} lacks parameters; record it again",
                    within()
                )));
            }
            self.kernels.push(Some(kernel));
        }
        Ok(())
    }

    /// The call of the launch with this index, if it can be run again.
    pub fn call<'s>(&self, script: &'s Script, index: usize) -> Option<Call<'s>> {
        let (kernel, call) =
            ((*self.kernels.get(index)?)?, script.launches[index].native.as_ref()?);
        Some(Call { kernel, shape: call.shape, cluster: call.cluster, params: call.params })
    }

    /// Starts the launch with this index, if it can be run again. Returns whether it can.
    pub fn launch(&self, device: &dyn Device, script: &Script, index: usize) -> Result<bool> {
        let Some((call, native)) =
            self.call(script, index).zip(script.launches[index].native.as_ref())
        else {
            return Ok(false);
        };
        for (name, value) in &native.variables {
            self.modules[native.module as usize].write_variable(device, name, value)?;
        }
        Ok(device.native().call(&call, Place::Anywhere).map(|()| true)?)
    }

    /// The script's steps, without the effects of the launches that are run again.
    pub fn steps<'s, 'r>(
        &self,
        script: &'s Script<'r>,
    ) -> impl Iterator<Item = &'s Step<'r>> + use<'s, 'r> {
        let (is_loaded, mut is_run_again) = (!self.kernels.is_empty(), false);
        script.steps.iter().filter(move |step| match step {
            Step::Launch(index) => {
                let ScriptLaunch { native, .. } = &script.launches[*index];
                is_run_again = is_loaded && native.is_some();
                true
            }
            Step::Change(Op::Effect { .. }) => !is_run_again,
            _ => true,
        })
    }
}
