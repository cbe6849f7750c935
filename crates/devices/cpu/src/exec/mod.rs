//! Runs a [`Program`](crate::program::Program): operations, then warps, blocks and grids.
//!
//! Throughout, `on` is the mask of the lanes in which an operation runs: those that are active and
//! whose predicate holds.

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
