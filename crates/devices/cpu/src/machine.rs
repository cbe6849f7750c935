//! The modelled GPU: an H100's limits, and where the state spaces lie.

pub const ARCHITECTURE: u32 = 90;
pub const SM_COUNT: u32 = 132;
pub const LANES: usize = 32;
pub const WARPS_PER_SM: u32 = 64;
pub const BLOCKS_PER_SM: u32 = 32;
/// The registers per thread that every kernel is reported to use.
pub const REGISTERS: u32 = 32;
/// Cycles per second, and bytes per second. They are only for estimates, and pace nothing.
pub const CLOCK: u64 = 1_980_000_000;
pub const BANDWIDTH: u64 = 3_352_000_000_000;
pub const BARRIERS: usize = 16;

/// The most shared memory of a block, in bytes.
pub const MAX_SHARED: u32 = 227 << 10;
/// The most local memory of a thread, in bytes.
pub const MAX_LOCAL: u32 = 512 << 10;
pub const MAX_PARAMS: u32 = 32764;

/// The first shared address. Hardware keeps the ones below for itself.
pub const SHARED_START: u32 = 1024;
/// The reserved shared address at which cooperative groups have their scratch space.
pub const RESERVED_SCRATCH: u32 = 256;
/// The `.param` address of a kernel's first parameter. The parameters of device functions are in
/// local memory, and have its addresses, which are all lower.
pub const PARAM_START: u32 = 1 << 24;

/// Each window of generic addresses is this large, and aligned to its size.
pub const WINDOW_BITS: u32 = 32;
pub const SHARED_WINDOW: u64 = 0x7F01 << WINDOW_BITS;
pub const LOCAL_WINDOW: u64 = 0x7F02 << WINDOW_BITS;
/// As on hardware, this window counts as global memory.
pub const PARAM_WINDOW: u64 = 0x7F04 << WINDOW_BITS;
/// Global memory that the driver gives a cooperative launch for its barrier.
pub const WORKSPACE: u64 = 0x7F08 << WINDOW_BITS;

/// How many blocks of this size an SM can hold, if only their threads limit that.
pub fn blocks_per_sm(threads: u32) -> u32 {
    (WARPS_PER_SM / threads.div_ceil(LANES as u32)).min(BLOCKS_PER_SM)
}

/// The numbers of the set bits, from the lowest.
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lowest lane of a mask that isn't empty.
pub fn first_lane(mask: u32) -> usize {
    mask.trailing_zeros() as usize % LANES
}
