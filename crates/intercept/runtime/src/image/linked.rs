//! Code that a device linker has made of several inputs: nvcc's, for `-rdc=true`, or the driver's.
//!
//! The linked machine code has no PTX of its own. Its PTX is that of the inputs, which warpguard
//! links in the same way.

use super::choice::Candidates;
use super::fatbin::{self, Code, Entry, Features};
use super::native::NativeCode;
use super::{DAMAGED, Image, Ptx, Source, Target, Unit, cubin, read_ptx};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const LINK_TIME_OPTIMISED: &str = "it was built for link-time optimisation, which leaves no PTX of \
                                   the code that runs; build it without `-dlto`";
const UNSEEN_INPUT: &str = "it was linked with machine code that has no PTX; link only objects \
                            that nvcc has built with `-arch=sm_XX`";
pub(super) const NOT_LINKING: &str = "it is linked code, and an earlier release, which didn't \
                                      cover that, began this checkpoint; use another folder";

static IS_LINKING: AtomicBool = AtomicBool::new(true);

/// Whether linked code is given its PTX in this process.
pub fn is_linking() -> bool {
    IS_LINKING.load(Relaxed)
}

/// From now on, linked code has no PTX. Images are loaded before the runtime starts, so this is a
/// setting of the process.
pub(crate) fn stop_linking() {
    IS_LINKING.store(false, Relaxed);
}

/// The inputs of a link.
pub(super) struct Inputs {
    sources: Vec<(Source, String)>,
    /// The linked machine code that the driver would run, if it is known.
    machine: Option<Entry<'static>>,
}

/// nvcc's wrapper around linked code.
#[repr(C)]
pub(super) struct Wrapper {
    magic_and_version: u64,
    linked: *const u8,
    /// The fat binary of each input, and then a null pointer.
    inputs: *const *const u8,
}

/// The fat binary at an address, which may also be that of nvcc's wrapper around one.
///
/// # Safety
/// `start` must be null, or point to a whole fat binary or wrapper.
unsafe fn fat_binary_at<'a>(start: *const u8) -> Option<&'a [u8]> {
    // SAFETY: both are at least as long as a fat binary's header, and as long as that says.
    unsafe {
        let header =
            (!start.is_null()).then(|| std::slice::from_raw_parts(start, fatbin::HEADER))?;
        if header.starts_with(&super::WRAPPER) {
            return fat_binary_at(super::field(header, 8, 8)? as *const u8);
        }
        let size = fatbin::size(header).filter(|&size| size < isize::MAX as u64)?;
        Some(std::slice::from_raw_parts(start, size as usize))
    }
}

impl Image {
    /// Reads code that nvcc has linked from memory.
    ///
    /// # Safety
    /// The wrapper must be whole, and so must all that it points to.
    pub(super) unsafe fn linked_at(wrapper: *const Wrapper, target: Target) -> Image {
        // SAFETY: the caller vouches for the wrapper, whose list ends with a null pointer.
        let found = unsafe {
            let Wrapper { linked, inputs: list, .. } = wrapper.read_unaligned();
            let next =
                |index| (!list.is_null()).then(|| *list.add(index)).filter(|at| !at.is_null());
            let inputs: Option<Vec<_>> =
                (0..).map_while(next).map(|at| fat_binary_at(at)).collect();
            fat_binary_at(linked).zip(inputs)
        };
        match found {
            Some((linked, inputs)) => Image::linked_by_nvcc(linked, &inputs, target),
            None => Image::missing(DAMAGED, target),
        }
    }

    /// Code that nvcc has linked. `linked` and each of the `inputs` are fat binaries.
    pub fn linked_by_nvcc(linked: &[u8], inputs: &[&[u8]], target: Target) -> Image {
        let inputs = Inputs::of_nvcc(linked, inputs, target);
        let source = inputs.map_or_else(Source::Missing, Source::Linked);
        Image { native: NativeCode::of(linked, target), ..Image::with(source, target) }
    }

    /// The `cubin` that the driver has linked from these images, each with its own JIT options.
    pub fn linked_by_driver(cubin: &[u8], inputs: Vec<Image>, target: Target) -> Image {
        let sources = inputs.into_iter().map(|input| (input.source, input.jit_options)).collect();
        let source = Source::Linked(Inputs { sources, machine: None });
        Image { native: NativeCode::of(cubin, target), ..Image::with(source, target) }
    }
}

impl Inputs {
    fn of_nvcc(linked: &[u8], inputs: &[&[u8]], target: Target) -> Result<Inputs, String> {
        let linked = fatbin::entries(linked).ok_or(DAMAGED)?;
        let machine = super::choice::machine_code(&linked, target.architecture).cloned();
        // The linker took each input's code for the architecture that it linked for. Without
        // machine code for this device, the driver links the inputs itself.
        let (architecture, features) = machine
            .as_ref()
            .map_or((target.architecture, Features::Specific), |m| (m.architecture, m.features()));
        let mut sources = Vec::new();
        for input in inputs {
            let mut entries = fatbin::entries(input).ok_or(DAMAGED)?;
            if entries.iter().any(|entry| entry.code == Code::Other) {
                return Err(LINK_TIME_OPTIMISED.into());
            }
            entries.retain(|entry| entry.features() <= features);
            let source = match Candidates::of(entries, Target { architecture, ..target }) {
                Ok(candidates) => Source::FatBinary(candidates),
                Err(_) if machine.is_none() && is_device_runtime(input) => continue,
                Err(reason) => Source::Missing(reason),
            };
            sources.push((source, String::new()));
        }
        Ok(Inputs { sources, machine: machine.map(Entry::into_owned) })
    }

    /// The PTX of each input. `jit_options` are those that the program gave when it loaded the code.
    pub(super) fn units(&self, jit_options: &str) -> Result<Vec<Unit>, String> {
        let (mut units, mut problem) = (Vec::new(), None);
        for (source, own_options) in &self.sources {
            match source.units(&format!("{jit_options} {own_options}")) {
                Ok(found) => units.extend(found),
                Err(reason) => problem = problem.or(Some(reason)),
            }
        }
        if let Some(reason) = problem {
            // What the other inputs need from this one tells more, since it may be a library that
            // the user has never named.
            let needed = if units.is_empty() { None } else { link(units).err() };
            let unusable =
                || format!("it was linked from an input that has no usable PTX: {reason}");
            return Err(needed.unwrap_or_else(unusable));
        }
        // nvcc lists only the inputs that are host objects.
        if let Some(machine) = &self.machine
            && cubin::all_options(&machine.unpack().ok_or(DAMAGED)?).len() > units.len()
        {
            return Err(UNSEEN_INPUT.into());
        }
        Ok(units)
    }
}

/// Whether a fat binary is the library of dynamic parallelism. A build without machine code lists
/// that even if nothing calls it. It can be left out, since a call of it is then refused.
fn is_device_runtime(input: &[u8]) -> bool {
    let defines_launch =
        |line: &str| line.starts_with(".visible") && line.ends_with(" cudaLaunchDevice(");
    let ptx = fatbin::entries(input).into_iter().flatten().filter(|entry| entry.code == Code::Ptx);
    ptx.filter_map(|entry| entry.text()).any(|text| text.lines().any(defines_launch))
}

/// Links the units. The text is printed anew, so its lines are not those of the inputs.
pub(super) fn link(units: Vec<Unit>) -> Result<Ptx, String> {
    let modules = units.into_iter().map(|unit| Ok(read_ptx(unit)?.module));
    let linked = warpguard_ptx::link(modules.collect::<Result<_, String>>()?);
    read_ptx((linked.map_err(|error| error.to_string())?.to_string(), Default::default()))
}
