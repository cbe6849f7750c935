//! The library that a program runs under.
//!
//! `libcuda.so.1` and `libcudart.so.*` are only lists of names: `warpguard-host` generates them,
//! and each of their functions jumps here, through [`bind`]. So both APIs share one state, and a
//! program on a GPU never sees a `cuda*` symbol of ours.
//!
//! On a GPU, [`driver`] hooks what warpguard must see, and all else goes straight to the real
//! driver. On the CPU device, [`cpu`] adds the rest of the driver API, and [`cudart`] the runtime
//! API.

mod args;
mod bind;
mod callbacks;
mod checkpoint;
mod cpu;
mod cudart;
mod driver;
mod entry;
mod gpu;
mod handles;
mod locks;
mod process;
mod protection;
mod serve;

/// Real programs read memory from `malloc` that they never set, and get away with it while it is
/// fresh. With a heap of our own, it stays as fresh as it is natively, and the same in every mode.
#[global_allocator]
static HEAP: locks::Counted<dlmalloc::GlobalDlmalloc> = locks::Counted(dlmalloc::GlobalDlmalloc);
