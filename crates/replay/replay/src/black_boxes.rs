//! Runs the black boxes of a recording again, on the kind of device that recorded them.
//!
//! The variables of their modules lie where the driver puts them. They have copies at
//! [`VARIABLE_COPIES`], through which a replay sets them, compares them and puts them back.

use crate::{Script, ScriptLaunch, Step, Work};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{GRANULE, VARIABLE_COPIES};
use warpguard_device::native::{Call, ModuleId, Place};
use warpguard_device::{self as device, Backing, Device, KernelId};
use warpguard_error::{Error, Result};
use warpguard_ptx::plain_name;
use warpguard_recording::Op;
use warpguard_runtime::emulation::{EmulatedModule, Emulator};
use warpguard_runtime::image::native::{Storage, Symbols};
use warpguard_runtime::{Variable, Variables};

enum Code {
    Loaded(ModuleId),
    Emulated(Box<EmulatedModule>),
}

/// One of a script's modules, loaded on a device.
struct Module {
    code: Code,
    /// The name of each of the variables.
    names: Vec<String>,
    variables: Variables,
}

/// A script's black boxes, loaded on a device.
#[derive(Default)]
pub struct BlackBoxes {
    emulator: Emulator,
    modules: Vec<Arc<Module>>,
    /// The kernel of each launch that can be run again.
    kernels: Vec<Option<KernelId>>,
    /// What the copies of the variables held when the modules had just been loaded.
    first_values: Vec<u8>,
}

impl Module {
    /// Loads a module. The copies of its variables start at `next_copy`, which is moved past them.
    fn load(
        device: &dyn Device,
        emulator: &mut Emulator,
        image: &[u8],
        next_copy: &mut u64,
    ) -> Result<Module> {
        let code = match device.native().loader() {
            Some(loader) => Code::Loaded(loader.load(image)?),
            None => {
                let module = warpguard_ptx::parse(&String::from_utf8_lossy(image))
                    .map_err(|error| Error::Input(format!("the PTX of a black box, {error}")))?;
                Code::Emulated(emulator.load(device, module)?.into())
            }
        };
        let (mut names, mut list) = (Vec::new(), Vec::new());
        for (name, storage) in Symbols::of(image).unwrap_or_default().variables {
            let found = match &code {
                Code::Loaded(id) => device.native().loader().and_then(|l| l.variable(*id, &name)),
                Code::Emulated(module) => module.variable(&name),
            };
            let Some((native, len)) = found else { continue };
            list.push(Variable { native, copy: *next_copy, len, storage });
            names.push(name);
            *next_copy += len.next_multiple_of(16);
        }
        Ok(Module { code, names, variables: Variables::new(list) })
    }

    /// A kernel, and the size of its parameters if that isn't checked at its launch.
    fn kernel(&self, device: &dyn Device, name: &str) -> device::Result<(KernelId, usize)> {
        match (&self.code, device.native().loader()) {
            (Code::Loaded(module), Some(loader)) => loader.kernel(*module, name),
            (Code::Emulated(module), _) => Ok((module.compile(device, name)?, 0)),
            (Code::Loaded(_), None) => unreachable!("the loader has loaded it"),
        }
    }

    /// Sets a variable and its copy. One that can hold nothing isn't listed, and is left alone.
    fn write_variable(&self, device: &dyn Device, name: &str, value: &[u8]) -> Result<()> {
        let Some(index) = self.names.iter().position(|known| known == name) else { return Ok(()) };
        let variable = &self.variables.list[index];
        if variable.len != value.len() as u64 {
            return Err(Error::Input(format!("the variable `{name}` has another size")));
        }
        device.write(variable.copy, value)?;
        Ok(device.native().copy_variables(&mut std::iter::once(variable.load(0)))?)
    }
}

impl BlackBoxes {
    /// Loads the modules, unless the device is of another kind. A device can have them only once.
    pub fn load(device: &dyn Device, script: &Script) -> Result<BlackBoxes> {
        let mut loaded = BlackBoxes::default();
        if !script.has_black_boxes_for(device.info()) {
            return Ok(loaded);
        }
        let mut end = VARIABLE_COPIES;
        for module in &script.native_modules {
            loaded
                .modules
                .push(Module::load(device, &mut loaded.emulator, module.code, &mut end)?.into());
        }
        loaded.first_values = vec![0; (end - VARIABLE_COPIES) as usize];
        if end > VARIABLE_COPIES {
            device.map(loaded.granules(), Backing::Device)?;
            device.native().copy_variables(&mut loaded.variables().map(|found| found.save(0)))?;
            device.read(VARIABLE_COPIES, &mut loaded.first_values)?;
        }
        loaded.kernels = loaded.find_kernels(device, script)?;
        Ok(loaded)
    }

    fn find_kernels(&self, device: &dyn Device, script: &Script) -> Result<Vec<Option<KernelId>>> {
        let mut known = HashMap::new();
        let mut kernels = Vec::new();
        for launch in &script.launches {
            let (Some(call), Work::Opaque(opaque)) = (&launch.native, &launch.work) else {
                kernels.push(None);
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
            kernels.push(Some(kernel));
        }
        Ok(kernels)
    }

    /// The same black boxes with variables of their own, so that both can run at once. The addresses of
    /// the copies are the same.
    pub fn duplicate(&mut self, device: &dyn Device, script: &Script) -> Result<BlackBoxes> {
        let mut twin =
            BlackBoxes { first_values: self.first_values.clone(), ..BlackBoxes::default() };
        for (module, image) in self.modules.iter().zip(&script.native_modules) {
            let list = &module.variables.list;
            twin.modules.push(match list.iter().any(|found| found.storage != Storage::Constant) {
                true => {
                    Module::load(device, &mut self.emulator, image.code, &mut { list[0].copy })?
                        .into()
                }
                false => module.clone(),
            });
        }
        twin.kernels = twin.find_kernels(device, script)?;
        Ok(twin)
    }

    fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.modules.iter().flat_map(|module| &module.variables.list)
    }

    /// Where the copies of the variables lie.
    pub fn copies(&self) -> Range<u64> {
        VARIABLE_COPIES..VARIABLE_COPIES + self.first_values.len() as u64
    }

    /// The whole granules of the [copies](Self::copies).
    pub fn granules(&self) -> Range<u64> {
        VARIABLE_COPIES..self.copies().end.next_multiple_of(GRANULE)
    }

    /// Gives the variables the values that they had when they were loaded.
    pub fn reset(&self, device: &dyn Device) -> Result<()> {
        if !self.first_values.is_empty() {
            device.write(VARIABLE_COPIES, &self.first_values)?;
        }
        Ok(self.distribute(device)?)
    }

    /// Brings the copies that lie `offset` above the usual ones up to date.
    pub fn collect(&self, device: &dyn Device, offset: u64) -> device::Result<()> {
        let written = self.variables().filter(|found| found.storage != Storage::Constant);
        device.native().copy_variables(&mut written.map(|found| found.save(offset)))
    }

    /// Sets the variables from the usual copies.
    pub fn distribute(&self, device: &dyn Device) -> device::Result<()> {
        device.native().copy_variables(&mut self.variables().map(|found| found.load(0)))
    }

    /// As [`distribute`](Self::distribute), for those that kernels can write.
    pub fn distribute_state(&self, device: &dyn Device) -> device::Result<()> {
        let written = self.variables().filter(|found| found.storage != Storage::Constant);
        device.native().copy_variables(&mut written.map(|found| found.load(0)))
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
