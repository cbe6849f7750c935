//! Loaded code, and its kernels.

use crate::{Argument, Error, Result};
use std::sync::Arc;
use warpguard_ptx::{demangle, plain_name};
use warpguard_runtime::{self as runtime, image::Image};

/// Code from [`Context::load`](crate::Context::load).
#[derive(Clone)]
pub struct Module(pub(crate) Arc<Image>);

/// A kernel that can be launched, from [`Module::kernel`].
pub struct Kernel(pub(crate) runtime::Kernel);

impl Module {
    /// Finds a kernel by its mangled name, its plain name or its signature. It fails if the kernel
    /// has an instruction that warpguard doesn't cover.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let ptx = self.0.ptx().map_err(|reason| Error::Invalid(reason.into()))?;
        let all = || ptx.module.kernels().map(|kernel| kernel.name.as_str());
        let named = |mangled: &&str| {
            *mangled == name || plain_name(mangled) == name || demangle(mangled) == name
        };
        let [found] = all().filter(named).collect::<Vec<_>>()[..] else {
            let names = all().map(demangle).collect::<Vec<_>>().join(", ");
            return Err(Error::Invalid(format!("`{name}` must name one kernel of: {names}")));
        };
        let kernel = runtime::Kernel::new(self.0.clone(), found.to_owned());
        match kernel.uncovered() {
            Some(reason) => Err(Error::Refused(format!("`{name}` can't be protected: {reason}"))),
            None => Ok(Kernel(kernel)),
        }
    }
}

impl Kernel {
    /// Lays out the arguments as the kernel's parameter block, after checking their sizes.
    pub(crate) fn pack(&self, arguments: &[Argument]) -> Result<Vec<u8>> {
        let signature = self.0.signature().cloned().unwrap_or_default();
        let wanted: Vec<usize> = signature.params.iter().map(|(_, size)| *size).collect();
        let given: Vec<usize> = arguments.iter().map(|argument| argument.bytes.len()).collect();
        if given != wanted {
            let name = plain_name(&self.0.name);
            return Err(Error::Invalid(format!(
                "`{name}` takes parameters of {wanted:?} bytes, and was given {given:?}"
            )));
        }
        // SAFETY: each argument has its parameter's size.
        Ok(unsafe { signature.pack(|index| arguments[index].bytes.as_ptr()) })
    }
}
