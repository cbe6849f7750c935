//! The calls that query and set a kernel's attributes and occupancy on the CPU device.

use crate::args::Out;
use crate::constants::*;
use crate::cpu::{Limits, info};
use crate::entry::{INVALID, Status, entries};
use crate::handles;
use std::sync::atomic::Ordering::Relaxed;
use warpguard_cuda::driver::Handle;

pub fn limits(handle: Handle) -> Status<Limits> {
    Ok(handles::function(handle)?.limits())
}

entries! {
    ENTRIES: Cpu;

    fn cuFuncGetAttribute | cuKernelGetAttribute(_, out: Out<u32>, which: i32, handle: Handle) {
        out.set(limits(handle)?.attribute(which)?)
    }

    fn cuFuncSetAttribute(_, handle: Handle, which: i32, value: u32) {
        let function = handles::function(handle)?;
        if which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES {
            if value > info().max_shared.saturating_sub(function.limits().static_shared) {
                return Err(INVALID);
            }
            function.shared_limit.store(value, Relaxed);
        } else if let Some(axis) = REQUIRED_CLUSTER.iter().position(|&attribute| attribute == which) {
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
        offset.set(param.0).and(size.set_optional(param.1))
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
