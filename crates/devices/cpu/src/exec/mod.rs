//! Runs a [`Program`](crate::program::Program): operations, then warps, blocks and grids.

pub mod access;
mod block;
mod calls;
mod collective;
mod context;
mod extensions;
mod float_mode;
mod grid;
mod launch;
mod printf;
mod racy;
mod registers;
pub mod tensor;
pub mod vector;
mod warp;

pub use extensions::Extensions;
pub use grid::Executor;
pub use registers::Lane;
pub use vector::Handler;
