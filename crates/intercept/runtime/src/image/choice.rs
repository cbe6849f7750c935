//! Which entry of a fat binary stands for the code that the driver would run.
//!
//! The driver takes machine code if any runs on the device, and compiles PTX only otherwise. Each
//! entry comes from a compilation of its own, with its own `__CUDA_ARCH__`, so another entry's PTX
//! can be another program: often an empty fallback. Machine code is therefore replaced only by the
//! PTX that it was made from.

use super::fatbin::{Code, Entry, Features};
use super::{DAMAGED, NO_PTX, Target, cubin, isa_too_new};
use warpguard_passes::AssemblerOptions;

/// Copies of the entries from which the PTX will be chosen. They stay compressed until the module
/// is first used.
pub struct Candidates {
    /// The machine code that the driver would run, if there is any for the device.
    machine: Option<Entry<'static>>,
    /// The PTX that the device accepts. Without machine code, it is only the entry that the driver
    /// would compile.
    ptx: Vec<Entry<'static>>,
}

/// Orders entries by the driver's preference. Of two that fit a device, it takes the greater.
fn rank(entry: &Entry) -> (u32, Features) {
    (entry.architecture, entry.features())
}

/// The machine code that the driver would run on a device of this architecture.
pub fn machine_code<'a, 'b>(entries: &'a [Entry<'b>], architecture: u32) -> Option<&'a Entry<'b>> {
    let forces_ptx = std::env::var_os("CUDA_FORCE_PTX_JIT").is_some_and(|value| value == "1");
    let runs = |entry: &&Entry| entry.code == Code::Machine && entry.runs_on(architecture);
    entries.iter().filter(runs).filter(|_| !forces_ptx).max_by_key(|entry| rank(entry))
}

impl Candidates {
    /// Selects the entries for a device. If it can use no PTX, the error gives the reason and its
    /// remedy.
    pub fn of(entries: Vec<Entry>, target: Target) -> Result<Candidates, String> {
        let (mut ptx, others): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.code == Code::Ptx);
        ptx.sort_by_key(rank);
        let oldest = ptx.first().ok_or(NO_PTX)?.architecture;
        let machine_for = |architecture| machine_code(&others, architecture);
        let mut architecture = target.architecture;
        let fits = machine_for(architecture).is_some()
            || ptx.iter().any(|entry| entry.compiles_for(architecture));
        if !fits && target.driver.is_none() {
            architecture = oldest;
        }
        ptx.retain(|entry| entry.compiles_for(architecture));
        let too_new = ptx.last().map(|entry| isa_too_new(entry.version));
        ptx.retain(|entry| target.takes_isa(entry.version));
        if ptx.is_empty() {
            return Err(too_new.unwrap_or_else(|| {
                format!(
                    "its PTX is for compute_{oldest}, too new or too specific for this GPU; if it \
                     is your code, add \
                     `-gencode arch=compute_{architecture},code=compute_{architecture}`"
                )
            }));
        }
        let machine = machine_for(architecture).map(|entry| entry.clone().into_owned());
        let first = if machine.is_some() { 0 } else { ptx.len() - 1 };
        Ok(Candidates { machine, ptx: ptx.drain(first..).map(Entry::into_owned).collect() })
    }

    /// The PTX, and the options that it was or would be assembled with. `jit_options` are those
    /// that the program gave to the driver, which count only if there is no machine code.
    pub fn unpack(&self, jit_options: &str) -> Result<(String, AssemblerOptions), String> {
        let (entry, options) = match &self.machine {
            None => (&self.ptx[0], format!("{} {jit_options}", self.ptx[0].options)),
            Some(machine) => {
                let cubin = machine.unpack().ok_or(DAMAGED)?;
                let entry = self.source_of(machine, &cubin)?;
                // nvcc notes some options, such as `--Ofast-compile`, only in the machine code.
                (entry, cubin::options(&cubin).unwrap_or_else(|| entry.options.clone()))
            }
        };
        Ok((entry.text().ok_or(DAMAGED)?, AssemblerOptions::parse(&options)))
    }

    /// The PTX entry that the machine code was made from.
    ///
    /// A cubin names the architecture of its PTX by number alone. So code for `sm_90a` is taken to
    /// come from `compute_90a`, although `ptxas` can also make it from `compute_90`.
    fn source_of(&self, machine: &Entry, cubin: &[u8]) -> Result<&Entry<'static>, String> {
        let architecture = cubin::source_architecture(cubin).ok_or(DAMAGED)?;
        let machine_features =
            if cubin::is_specific(cubin) { Features::Specific } else { machine.features() };
        let features = match machine_features {
            Features::Family if architecture / 10 == machine.architecture / 10 => Features::Family,
            _ if architecture == machine.architecture => machine_features,
            _ => Features::Baseline,
        };
        self.ptx.iter().find(|entry| rank(entry) == (architecture, features)).ok_or_else(|| {
            let wanted = format!("compute_{architecture}{}", features.suffix());
            format!(
                "its machine code for sm_{}{} was made from {wanted}, and its only PTX is for \
                 other architectures, which may do something else; if it is your code, add \
                 `-gencode arch={wanted},code={wanted}`",
                machine.architecture,
                machine_features.suffix()
            )
        })
    }
}
