//! A kernel's attributes and occupancy, worked out from its PTX.

use super::device::{BLOCKS_PER_SM, SHARED, THREADS_PER_SM};
use super::info;
use crate::args::Out;
use crate::driver::launch::REQUIRED_CLUSTER;
use crate::entry::{INVALID, Status, entries};
use crate::handles::{self, Function};
use crate::process;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use warpguard_cuda::driver::Handle;
use warpguard_cuda::driver::function::MAX_DYNAMIC_SHARED;
use warpguard_device::LaunchShape;
use warpguard_ptx::Space;
use warpguard_ptx::analysis::{Layout, reachable};

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_threads: u32,
    pub max_dynamic_shared: u32,
    static_shared: u32,
    architecture: u32,
}

impl Limits {
    /// Ends the program if the kernel has no PTX: whoever asks is about to launch it.
    pub fn of(function: &Function) -> Limits {
        let limits = *function.limits.get_or_init(|| {
            let name = &function.kernel.name;
            let (module, kernel) = function.kernel.definition().unwrap_or_else(|reason| {
                process::unsupported(format!("`{name}` can't run on the CPU device: {reason}"))
            });
            let functions = reachable(module, name);
            let operands =
                functions.iter().flat_map(|f| f.instructions()).flat_map(|i| &i.operands);
            let used: HashSet<&str> = operands.flat_map(|operand| operand.names()).collect();
            let variables = module.variables().chain(functions.iter().flat_map(|f| f.variables()));
            let shared = variables
                .filter(|v| v.space == Space::Shared && !v.is_extern() && used.contains(&*v.name));
            let static_shared = Layout::of(shared).size.min(u32::MAX.into()) as u32;
            let threads =
                kernel.directive_values("maxntid").or_else(|| kernel.directive_values("reqntid"));
            Limits {
                max_threads: threads
                    .map_or(1024, |dims| dims.into_iter().fold(1, u32::saturating_mul).min(1024)),
                max_dynamic_shared: SHARED.saturating_sub(static_shared),
                static_shared,
                architecture: module.architecture().unwrap_or(info().architecture),
            }
        });
        match function.shared_limit.load(Relaxed) {
            u32::MAX => limits,
            max_dynamic_shared => Limits { max_dynamic_shared, ..limits },
        }
    }

    fn blocks_per_sm(&self, threads: u32, dynamic_shared: u64) -> u32 {
        if threads == 0
            || threads > self.max_threads
            || dynamic_shared > self.max_dynamic_shared.into()
        {
            return 0;
        }
        let by_shared = info().max_shared / (self.static_shared + dynamic_shared as u32).max(1);
        (THREADS_PER_SM / threads.next_multiple_of(32)).min(BLOCKS_PER_SM).min(by_shared)
    }

    /// The largest cooperative grid with blocks of this shape.
    pub fn resident_blocks(&self, shape: &LaunchShape) -> u64 {
        u64::from(
            self.blocks_per_sm(shape.block.count() as u32, shape.shared.into()) * info().sm_count,
        )
    }

    /// A `CUfunction_attribute`.
    pub fn attribute(&self, which: i32) -> Status<u32> {
        Ok(match which {
            0 => self.max_threads,
            1 => self.static_shared,
            // Registers: as many as leave occupancy to the other limits.
            4 => 32,
            5 => self.architecture,
            6 => info().architecture,
            MAX_DYNAMIC_SHARED => self.max_dynamic_shared,
            // No preference for the split of shared memory and cache.
            9 => u32::MAX,
            2..=15 => 0,
            _ => return Err(INVALID),
        })
    }
}

pub fn limits(handle: Handle) -> Status<Limits> {
    Ok(Limits::of(&*handles::function(handle)?))
}

entries! {
    ENTRIES: Cpu;

    fn cuFuncGetAttribute | cuKernelGetAttribute(_, out: Out<u32>, which: i32, handle: Handle) {
        out.set(limits(handle)?.attribute(which)?)
    }

    fn cuFuncSetAttribute(_, handle: Handle, which: i32, value: u32) {
        let function = handles::function(handle)?;
        if which == MAX_DYNAMIC_SHARED {
            if value > info().max_shared.saturating_sub(Limits::of(&function).static_shared) {
                return Err(INVALID);
            }
            function.shared_limit.store(value, Relaxed);
        } else if let Some(axis) = REQUIRED_CLUSTER.iter().position(|&own| own == which) {
            function.cluster[axis].store(value, Relaxed);
        }
        Ok(())
    }
    fn cuKernelSetAttribute(call, which: i32, value: u32, handle: Handle) {
        cuFuncSetAttribute(call, handle, which, value)
    }

    fn cuFuncSetCacheConfig | cuFuncSetSharedMemConfig | cuKernelSetCacheConfig | cuFuncLoad(
        _, handle: Handle
    ) {
        handles::function(handle).map(drop)
    }

    fn cuFuncGetName | cuKernelGetName(_, out: Out<usize>, handle: Handle) {
        out.set(handles::function(handle)?.c_name.as_ptr() as usize)
    }

    fn cuFuncGetParamInfo | cuKernelGetParamInfo(
        _, handle: Handle, index: usize, offset: Out<usize>, size: Out<usize>
    ) {
        let function = handles::function(handle)?;
        let param = function.kernel.signature().and_then(|s| s.params.get(index)).ok_or(INVALID)?;
        offset.set(param.0).and(size.offer(param.1))
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor
        | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        _, out: Out<u32>, handle: Handle, threads: u32, shared: u64
    ) {
        out.set(limits(handle)?.blocks_per_sm(threads, shared))
    }

    fn cuOccupancyAvailableDynamicSMemPerBlock(_, out: Out<u64>, handle: Handle, blocks: u32) {
        let (limits, each) = (limits(handle)?, info().max_shared.checked_div(blocks));
        let left = each.ok_or(INVALID)?.saturating_sub(limits.static_shared);
        out.set(left.min(limits.max_dynamic_shared).into())
    }

    fn cuOccupancyMaxPotentialBlockSize | cuOccupancyMaxPotentialBlockSizeWithFlags(
        _, grid: Out<u32>, block: Out<u32>, handle: Handle,
        shared_for: Option<extern "C" fn(u32) -> u64>, shared: u64, limit: u32
    ) {
        let limits = limits(handle)?;
        let most = if limit == 0 { limits.max_threads } else { limit.min(limits.max_threads) };
        let blocks = |size| limits.blocks_per_sm(size, shared_for.map_or(shared, |f| f(size)));
        let sizes = (32..most).step_by(32).chain([most]);
        let best = sizes.max_by_key(|&size| size * blocks(size)).unwrap_or(most);
        grid.set(blocks(best) * info().sm_count).and(block.set(best))
    }
}
