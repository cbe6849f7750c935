//! The device's built-in kernels, and the launches of those behind `hash_pages` and `reconcile`.

use std::ops::Range;
use warpguard_device::layout::{PAGE, SNAPSHOT_OFFSET, dirty_byte};
use warpguard_device::pages::Reconcile;
use warpguard_device::{Dim3, LaunchShape};
use warpguard_ptx::Module;

const WARPS_PER_BLOCK: u64 = 8;

#[derive(Clone, Copy)]
pub enum Builtin {
    HashPages,
    Reconcile,
    Occupy,
    CopyMany,
}

/// One launch of a built-in kernel.
pub struct BuiltinLaunch {
    pub kernel: Builtin,
    pub shape: LaunchShape,
    pub params: Vec<u8>,
}

impl Builtin {
    /// The kernel's module and its name.
    pub fn source(self) -> (Module, &'static str) {
        let (text, name) = match self {
            Builtin::HashPages => (include_str!("hash_pages.ptx"), "hash_pages"),
            Builtin::Reconcile => (include_str!("reconcile.ptx"), "reconcile"),
            Builtin::Occupy => (include_str!("occupy.ptx"), "occupy"),
            Builtin::CopyMany => (include_str!("copy_many.ptx"), "copy_many"),
        };
        (warpguard_ptx::parse(text).expect("the tests parse it"), name)
    }
}

fn shape(warps: u64) -> LaunchShape {
    let blocks = warps.div_ceil(WARPS_PER_BLOCK) as u32;
    LaunchShape::new(Dim3::new(blocks, 1, 1), Dim3::new(32 * WARPS_PER_BLOCK as u32, 1, 1))
}

/// The most warps that an SM of any GPU holds.
const WARPS_PER_SM: u64 = 64;

/// The launch that stores a hash for each page at `hashes`. `len` must not be 0.
pub fn hash(address: u64, len: u64, hashes: u64) -> BuiltinLaunch {
    let params = [address, len, hashes].map(u64::to_le_bytes).concat();
    BuiltinLaunch { kernel: Builtin::HashPages, shape: shape(len.div_ceil(PAGE)), params }
}

/// The launch that compares the dirty pages of `range` with the snapshot, or copies them to or from
/// it, as the [`Reconcile`] says. `range` must be one or more whole pages.
pub fn reconcile(range: &Range<u64>, action: Reconcile, sm_count: u32) -> BuiltinLaunch {
    let (action, sum_address) = match action {
        Reconcile::Measure { sum } => (0u32, sum),
        Reconcile::Commit { sum } => (1, sum),
        Reconcile::Restore => (2, 0),
    };
    let pages = (range.end - range.start) / PAGE;
    let words = [range.start, pages, dirty_byte(range.start), SNAPSHOT_OFFSET, sum_address];
    let mut params = words.map(u64::to_le_bytes).concat();
    params.extend(action.to_le_bytes());
    BuiltinLaunch {
        kernel: Builtin::Reconcile,
        shape: shape(pages.min(WARPS_PER_SM * u64::from(sm_count))),
        params,
    }
}

#[cfg(test)]
mod tests {
    use super::BuiltinLaunch;
    use warpguard_cpu::CpuDevice;
    use warpguard_device::Device;

    fn run(device: &CpuDevice, launch: BuiltinLaunch) {
        let (module, name) = launch.kernel.source();
        device
            .launch(device.compile(&module, name).unwrap(), &launch.shape, &launch.params)
            .unwrap();
    }

    #[test]
    fn the_hash_kernel_matches_the_definition() {
        let device = CpuDevice::new(2).unwrap();
        crate::tests::check_hashes(&device, |address, len| {
            let mut bytes = vec![0; 8 * len.div_ceil(super::PAGE) as usize];
            run(&device, super::hash(address, len, crate::tests::SCRATCH));
            device.read(crate::tests::SCRATCH, &mut bytes).unwrap();
            bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
        });
    }

    #[test]
    fn the_reconcile_kernel_matches_the_definition() {
        // With one SM, each warp goes round its outer loop more than once.
        for sm_count in [1, 132] {
            let device = CpuDevice::new(2).unwrap();
            crate::tests::check_reconcile(&device, |range, action| {
                run(&device, super::reconcile(&range, action, sm_count));
            });
        }
    }
}
