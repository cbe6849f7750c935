//! Runs the black boxes of a recording again, on the kind of device that recorded them.
//!
//! The variables of their modules lie where the driver puts them. They have
//! [copies](Script::variable_copies), through which a replay sets them, compares them and puts them
//! back.

use crate::script::NativeModule;
use crate::{Script, ScriptLaunch, Step, Work};
use std::collections::HashMap;
use std::sync::Arc;
use warpguard_device::native::{Call, ModuleId, Place};
use warpguard_device::{self as device, Device, KernelId};
use warpguard_error::{Error, Result};
use warpguard_protect::Protector;
use warpguard_ptx::plain_name;
use warpguard_recording::Op;
use warpguard_runtime::emulation::{EmulatedModule, Emulator};
use warpguard_runtime::image::native::Storage;
use warpguard_runtime::{BlackBox, BlackBoxUse, Native, NativeLaunch, Variable, Variables};

enum Code {
    Loaded(ModuleId),
    Emulated(Box<EmulatedModule>),
}

/// One of a script's modules, loaded on a device.
struct Module {
    code: Code,
    /// The name of each of the variables.
    names: Vec<String>,
    variables: Arc<Variables>,
}

/// A script's black boxes, loaded on a device.
#[derive(Default)]
pub struct BlackBoxes {
    emulator: Emulator,
    modules: Vec<Arc<Module>>,
    /// The kernel of each launch that can be run again.
    kernels: Vec<Option<Arc<BlackBox>>>,
    /// What the copies of the variables held when the modules had just been loaded.
    first_values: Arc<[u8]>,
}

impl Module {
    fn load(device: &dyn Device, emulator: &mut Emulator, module: &NativeModule) -> Result<Module> {
        let code = match device.native().loader() {
            Some(loader) => Code::Loaded(loader.load(module.code)?),
            None => {
                let module = warpguard_ptx::parse(&String::from_utf8_lossy(module.code))
                    .map_err(|error| Error::Input(format!("the PTX of a black box, {error}")))?;
                Code::Emulated(emulator.load(device, module)?.into())
            }
        };
        let (mut names, mut list) = (Vec::new(), Vec::new());
        for (name, storage, copy) in &module.variables {
            let found = match &code {
                Code::Loaded(id) => device.native().loader().and_then(|l| l.variable(*id, name)),
                Code::Emulated(module) => module.variable(name),
            };
            let Some((native, len)) = found else { continue };
            list.push(Variable {
                native,
                copy: copy.start,
                len: len.min(copy.end - copy.start),
                storage: *storage,
            });
            names.push(name.clone());
        }
        Ok(Module { code, names, variables: Variables::new(list).into() })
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
    /// Loads the modules, unless the device is of another kind. The script's memory must be mapped.
    pub fn load(device: &dyn Device, script: &Script) -> Result<BlackBoxes> {
        let mut loaded = BlackBoxes::default();
        if !script.has_black_boxes_for(device.info()) {
            return Ok(loaded);
        }
        for module in &script.native_modules {
            loaded.modules.push(Module::load(device, &mut loaded.emulator, module)?.into());
        }
        let copies = &script.variable_copies;
        let mut values = vec![0; (copies.end - copies.start) as usize];
        if !copies.is_empty() {
            device.write(copies.start, &values)?;
            device.native().copy_variables(&mut loaded.variables().map(|found| found.save(0)))?;
            device.read(copies.start, &mut values)?;
        }
        (loaded.first_values, loaded.kernels) =
            (values.into(), loaded.find_kernels(device, script)?);
        Ok(loaded)
    }

    fn find_kernels(
        &self,
        device: &dyn Device,
        script: &Script,
    ) -> Result<Vec<Option<Arc<BlackBox>>>> {
        let mut known = HashMap::new();
        let mut kernels = Vec::new();
        for launch in &script.launches {
            let (Some(call), Work::Opaque(opaque)) = (&launch.native, &launch.work) else {
                kernels.push(None);
                continue;
            };
            let (within, id) =
                (|| format!("the kernel `{}`", plain_name(&opaque.name)), known.len() as u32);
            let find = || {
                let (kernel, size) =
                    self.modules[call.module as usize].kernel(device, &opaque.name)?;
                Ok::<_, device::Error>((
                    Arc::new(BlackBox::recorded(id, &opaque.name, kernel)),
                    size,
                ))
            };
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

    /// The same black boxes with variables of their own, so that both can run at once.
    pub fn duplicate(&mut self, device: &dyn Device, script: &Script) -> Result<BlackBoxes> {
        let mut twin = BlackBoxes::default();
        for (module, image) in self.modules.iter().zip(&script.native_modules) {
            twin.modules.push(
                match module.variables.list.iter().any(|found| found.storage != Storage::Constant) {
                    true => Module::load(device, &mut self.emulator, image)?.into(),
                    false => module.clone(),
                },
            );
        }
        twin.kernels = twin.find_kernels(device, script)?;
        Ok(twin)
    }

    fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.modules.iter().flat_map(|module| &module.variables.list)
    }

    /// Tells a protector of the variables.
    pub fn introduce(&self, protector: &mut Protector) {
        self.modules.iter().for_each(|module| protector.note_variables(&module.variables));
    }

    /// The operations that make the copies of the variables, with their first values. A replay does them
    /// first, and then [distributes](Self::distribute) the values.
    pub fn first_operations(&self, script: &Script) -> Vec<Op<Arc<[u8]>>> {
        let (address, data) = (script.variable_copies.start, self.first_values.clone());
        let operations =
            [Op::Alloc { address, size: data.len() as u64 }, Op::Write { address, data }];
        if self.first_values.is_empty() { Vec::new() } else { operations.into() }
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
            (self.kernels.get(index)?.as_ref()?.kernel, script.launches[index].native.as_ref()?);
        Some(Call { kernel, shape: call.shape, cluster: call.cluster, params: call.params })
    }

    /// The same launch as a protector takes it, if it is to protect black boxes. Otherwise only its name.
    pub fn for_protector<'a>(&'a self, script: &'a Script, index: usize) -> NativeLaunch<'a> {
        let (launch, name) = (&script.launches[index], script.kernel_name(index));
        let kernel =
            self.kernels.get(index).and_then(Option::as_ref).filter(|_| script.is_covered(launch));
        let Some((kernel, call)) = kernel.zip(launch.native.as_ref()) else {
            return NativeLaunch::named(name);
        };
        let variables = &self.modules[call.module as usize].variables;
        let usage = BlackBoxUse {
            kernel,
            cluster: call.cluster,
            variables: if variables.list.is_empty() {
                &[]
            } else {
                std::slice::from_ref(variables)
            },
            unmodelled: None,
            may_read_textures: false,
            may_write_surface: false,
            reaches_registered_memory: false,
            can_be_replayed: true,
        };
        NativeLaunch::new(Native { name, black_box: Some(usage) }, call.shape, call.params)
    }

    /// Sets the variables that the host has written before the launch with this index.
    pub fn prepare(&self, device: &dyn Device, script: &Script, index: usize) -> Result<()> {
        let Some(call) =
            script.launches[index].native.as_ref().filter(|_| !self.kernels.is_empty())
        else {
            return Ok(());
        };
        let module = &self.modules[call.module as usize];
        call.variables
            .iter()
            .try_for_each(|(name, value)| module.write_variable(device, name, value))
    }

    /// Starts the [prepared](Self::prepare) launch with this index, if it can be run again. Returns
    /// whether it can.
    pub fn launch(&self, device: &dyn Device, script: &Script, index: usize) -> Result<bool> {
        let Some(call) = self.call(script, index) else { return Ok(false) };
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
