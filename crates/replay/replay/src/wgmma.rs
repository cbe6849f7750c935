//! Selects the opaque launches that run after all, since they use `wgmma` and a campaign's faults
//! hit only their accumulators.

use crate::Kernel;
use std::collections::HashMap;
use warpguard_device::DeviceKind;
use warpguard_passes::instrument::check_wgmma_injection;
use warpguard_passes::{Placement, prepare, relocate};
use warpguard_ptx::Module;
use warpguard_recording::{Op, Recording, Repeat};

/// A module, a kernel of it, and the shape of its clusters.
type Key = (u32, String, Option<[u32; 3]>);

/// Decides which opaque launches run, and prepares their kernels. In the script, those kernels
/// follow the recording's.
pub(crate) struct WgmmaSelector<'a> {
    wanted: &'a dyn Fn(&str) -> bool,
    /// The index that the first of `kernels` has in the script.
    first: usize,
    recorded_on_gpu: bool,
    known: HashMap<Key, Option<u32>>,
    pub kernels: Vec<Kernel>,
}

impl<'a> WgmmaSelector<'a> {
    pub fn new(recording: &Recording, wanted: &'a dyn Fn(&str) -> bool) -> Self {
        let first = recording.ops().filter(|op| matches!(op, Op::Kernel { .. })).count();
        let recorded_on_gpu = recording.header().device == Some(DeviceKind::Cuda);
        WgmmaSelector { wanted, first, recorded_on_gpu, known: HashMap::new(), kernels: Vec::new() }
    }

    /// The index of the launch's kernel, if it is to run.
    pub fn kernel(
        &mut self,
        modules: &[(Module, Placement)],
        name: &str,
        repeat: &Repeat,
    ) -> Option<u32> {
        let make = || {
            let (whole, placement) =
                (self.wanted)(name).then(|| &modules[repeat.module as usize])?;
            // It must round as in the recorded run, which on a GPU was the program's own build.
            let mut module =
                if self.recorded_on_gpu { relocate } else { prepare }(whole, name, placement)
                    .ok()?;
            check_wgmma_injection(&module).ok()?;
            if let Some(shape) = repeat.cluster {
                module = module.with_cluster(shape);
            }
            self.kernels.push(Kernel::new(name.into(), repeat.module as usize, module, true));
            Some((self.first + self.kernels.len() - 1) as u32)
        };
        *self.known.entry((repeat.module, name.into(), repeat.cluster)).or_insert_with(make)
    }
}
