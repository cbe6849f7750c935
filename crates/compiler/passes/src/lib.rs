//! The passes that rewrite kernels. None knows a device or a file.
//!
//! [`prepare`] makes a kernel self-contained and gives it one meaning on every device. The passes
//! below then take that [`Prepared`] kernel. They are applied in this order, and each is optional:
//!
//! | Pass | Makes the kernel |
//! | --- | --- |
//! | [`alias`] | reach registered host memory through its copy in the arena |
//! | [`slice`](fn@slice) | run any range of its blocks, for checkpoints |
//! | [`replicate`], [`duplicate`] or [`check_ranges`] | run as one of several replicas, compute twice in each thread, or check its tensor cores |
//! | [`confine_stores`], in place of those | store only within one range |
//! | [`instrument`] | safe with faults ([`sandbox`]), able to take one ([`injection`]), and replayable by [block](block_replay) |
//!
//! [`watch`] makes a kernel note its accesses to host-visible memory. It comes after all of these,
//! and takes the finished PTX that is on its way to the device.
//!
//! Three more passes make kernels for measuring: [`counted`], which takes the place of [`prepare`],
//! [`writers`] and [`silence`].
//!
//! # Conventions
//!
//! - A *build* is one rewritten form of a kernel. A kernel can have many.
//! - Most functions here emit code, and don't run it. Where one "returns whether" or "returns the
//!   address" as a `Reg`, that register will hold the answer when the kernel runs. "Where `p`
//!   holds" means in the threads whose predicate `p` is true.
//! - Faults hit only instructions whose [`Origin`](warpguard_ir::Origin) is the program. A pass
//!   chooses the origin of what it adds, and so whether that has fault sites.
//! - Names such as `layout::CONTROL` are fixed device addresses, from [`warpguard_device::layout`].

mod address_units;
mod alias;
mod assembler_options;
mod assumptions;
pub mod block_replay;
mod check_ranges;
mod confine_stores;
pub mod count;
mod counting_barrier;
pub mod duplicate;
mod global_accesses;
pub mod injection;
pub mod instrument;
mod prepare;
pub mod replicate;
pub mod sandbox;
mod shared_layout;
mod silence;
mod slice;
mod specials;
pub mod texture_table;
mod watch;
mod word_struct;
pub mod writers;

pub use alias::alias;
pub use assembler_options::AssemblerOptions;
pub use check_ranges::{RangeReport, check_ranges};
pub use confine_stores::{StoreBounds, confine_stores};
pub use count::counted;
pub use prepare::{Placement, Prepared, contract, initial_bytes, may_contract};
pub use prepare::{prepare, relocate, variables};
pub use silence::silence;
pub use slice::{slice, slice_of};
pub use warpguard_ir::Refusal;
pub use watch::{Watch, watch};

use warpguard_ir::Module;

/// Every pass returns its result through this, so debug builds find a malformed one at its source.
#[track_caller]
fn verified(module: Module) -> Module {
    debug_assert_eq!(warpguard_ir::verify(&module), Ok(()), "a pass has made a malformed module");
    module
}
