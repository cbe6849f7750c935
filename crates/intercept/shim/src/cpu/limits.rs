//! A kernel's attributes and occupancy, worked out from its PTX.

use super::device::{BLOCKS_PER_SM, SHARED, THREADS_PER_SM};
use super::info;
use crate::constants::*;
use crate::entry::{INVALID, Status};
use crate::process;
use std::collections::HashSet;
use warpguard_device::LaunchShape;
use warpguard_ptx::Space;
use warpguard_ptx::analysis::{Layout, reachable};
use warpguard_runtime::Kernel;

/// What a kernel's PTX allows its launches on the CPU device.
#[derive(Clone, Copy)]
pub struct Limits {
    pub max_threads: u32,
    pub max_dynamic_shared: u32,
    pub static_shared: u32,
    architecture: u32,
}

impl Limits {
    /// Ends the program if the kernel has no PTX, since a caller that asks is about to launch it.
    pub fn of(kernel: &Kernel) -> Limits {
        let name = &kernel.name;
        let (module, definition) = kernel.definition_even_if_hidden().unwrap_or_else(|reason| {
            process::unsupported(format!("`{name}` can't run on the CPU device: {reason}"))
        });
        let functions = reachable(module, name);
        let operands = functions.iter().flat_map(|f| f.instructions()).flat_map(|i| &i.operands);
        let used: HashSet<&str> = operands.flat_map(|operand| operand.names()).collect();
        let variables = module.variables().chain(functions.iter().flat_map(|f| f.variables()));
        let shared = variables
            .filter(|v| v.space == Space::Shared && !v.is_extern() && used.contains(&*v.name));
        let static_shared = Layout::of(shared).size.min(u32::MAX.into()) as u32;
        let threads = definition
            .directive_values("maxntid")
            .or_else(|| definition.directive_values("reqntid"));
        Limits {
            max_threads: threads
                .map_or(1024, |dims| dims.into_iter().fold(1, u32::saturating_mul).min(1024)),
            max_dynamic_shared: SHARED.saturating_sub(static_shared),
            static_shared,
            architecture: module.architecture().unwrap_or(info().architecture),
        }
    }

    /// How many blocks of this size fit on an SM at once; 0 if the kernel can't have such blocks.
    pub fn blocks_per_sm(&self, threads: u32, dynamic_shared: u64) -> u32 {
        if threads == 0
            || threads > self.max_threads
            || dynamic_shared > self.max_dynamic_shared.into()
        {
            return 0;
        }
        let by_shared = info().max_shared / (self.static_shared + dynamic_shared as u32).max(1);
        (THREADS_PER_SM / threads.next_multiple_of(32)).min(BLOCKS_PER_SM).min(by_shared)
    }

    /// How many blocks of this shape fit on the device at once, which is the largest cooperative
    /// grid.
    pub fn resident_blocks(&self, shape: &LaunchShape) -> u64 {
        u64::from(
            self.blocks_per_sm(shape.block.count() as u32, shape.shared.into()) * info().sm_count,
        )
    }

    /// The value of a `CUfunction_attribute`.
    pub fn attribute(&self, which: i32) -> Status<u32> {
        Ok(match which {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => self.max_threads,
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => self.static_shared,
            // So few that registers never limit the occupancy.
            CU_FUNC_ATTRIBUTE_NUM_REGS => 32,
            CU_FUNC_ATTRIBUTE_PTX_VERSION => self.architecture,
            CU_FUNC_ATTRIBUTE_BINARY_VERSION => info().architecture,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => self.max_dynamic_shared,
            // No preference for the split of shared memory and cache.
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => u32::MAX,
            CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES..CU_FUNC_ATTRIBUTE_MAX => 0,
            _ => return Err(INVALID),
        })
    }
}
