//! The library that a program runs under.
//!
//! `libcuda.so.1` and `libcudart.so.*` hold only stubs. The launcher's build script generates them,
//! and each stub jumps here, through [`bind`]. So both APIs share one state, and a program on a GPU
//! never sees a `cuda*` symbol of ours.
//!
//! On a GPU, [`driver`] hooks the calls that warpguard must see, and all others go straight to the
//! real driver. On the CPU device, [`cpu_driver`] adds the rest of the driver API, and [`cudart`]
//! the runtime API.
//!
//! The entry points do their work through [`serve`], which owns the runtime. That runs on one of
//! two platforms, [`gpu`] and [`cpu`].

mod args;
mod bind;
mod callbacks;
mod checkpoint;
mod constants;
mod cpu;
mod cpu_driver;
mod cudart;
mod driver;
mod entry;
mod floats;
mod foreign_memory;
mod gpu;
mod graphs;
mod handles;
mod jit_link;
mod locks;
mod nvtx;
mod process;
mod protection;
mod serve;
mod symbols;
mod watchdog;
mod work;

/// The shim has a heap of its own. Real programs read memory from `malloc` that they never set,
/// which works while that memory is fresh. Keeping out of their heap leaves it as it is natively,
/// and the same in every mode.
#[global_allocator]
static HEAP: locks::TrackedAllocator<dlmalloc::GlobalDlmalloc> =
    locks::TrackedAllocator(dlmalloc::GlobalDlmalloc);
