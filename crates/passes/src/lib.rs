//! Passes from PTX to PTX. None knows a device or a file.
//!
//! [`prepare`] makes a kernel self-contained and gives it one meaning on every device. Every kernel
//! that warpguard compiles has been through it.

mod alias;
mod assembler_options;
pub mod build;
mod check_ranges;
mod combine;
mod contract;
pub mod count;
mod extract;
mod fold_parameters;
mod global_accesses;
pub mod instrument;
mod lower_wmma;
mod names;
mod number_functions;
mod place;
mod promises;
mod refusal;
pub mod replicate;
mod roll_call;
mod shared_layout;
mod silence;
mod slice;
mod watch;
mod words;
pub mod writers;

pub use alias::alias;
pub use assembler_options::AssemblerOptions;
pub use check_ranges::{RangeReport, check_ranges};
pub use combine::combine;
pub use contract::{contract, may_contract};
pub use names::original_name;
pub use place::{Placement, initial_bytes, variables};
pub use refusal::Refusal;
pub use silence::silence;
pub use slice::{slice, slice_of};
pub use watch::{Watch, watch};

use warpguard_ptx::Module;

/// A module of one kernel and the functions that it calls, all flat, in which
///
/// - no name of the program is one that a pass may add,
/// - global and constant variables are addresses in the arena,
/// - a function's address is a number that doesn't depend on the compiler, and calls are direct,
/// - every contraction of a multiplication and an addition is written out,
/// - `wmma` is loads, stores and `mma.sync`.
///
/// Instructions keep their lines in the original text.
pub fn prepare(module: &Module, kernel: &str, placement: &Placement) -> Result<Module, Refusal> {
    let mut prepared = relocate(module, kernel, placement)?;
    contract(&mut prepared);
    lower_wmma::lower_wmma(&mut prepared);
    Ok(prepared)
}

/// As [`prepare`], but contraction and `wmma` are left to `ptxas`, as in the untouched program.
pub fn relocate(module: &Module, kernel: &str, placement: &Placement) -> Result<Module, Refusal> {
    settle(extract::extract(module, kernel)?, module, placement)
}

/// As [`prepare`], with [counters](count) at `address`. They come before constants move to the arena,
/// where they would pass for global memory.
pub fn counted(
    module: &Module,
    kernel: &str,
    placement: &Placement,
    address: u64,
) -> Result<Module, Refusal> {
    let mut extracted = extract::extract(module, kernel)?;
    contract(&mut extracted);
    lower_wmma::lower_wmma(&mut extracted);
    count::count(&mut extracted, address);
    settle(extracted, module, placement)
}

fn settle(
    mut relocated: Module,
    module: &Module,
    placement: &Placement,
) -> Result<Module, Refusal> {
    number_functions::number_functions(&mut relocated, module, placement.module)?;
    place::place(&mut relocated, placement)?;
    fold_parameters::fold_parameters(&mut relocated);
    Ok(relocated)
}

/// Whether a [prepared](prepare) kernel can run with faults, and if not, why.
pub fn check_guardable(prepared: &Module) -> Result<(), Refusal> {
    let sites = Some(instrument::Selection::of(instrument::Group::Gp));
    instrument::instrument(prepared, &instrument::Options { sites, ..Default::default() }).map(drop)
}

/// Whether a prepared kernel that uses `wgmma` can take faults in its accumulators, and if not, why.
pub fn check_confinable(prepared: &Module) -> Result<(), Refusal> {
    let options = instrument::Options { mode: instrument::Mode::Confined, ..Default::default() };
    instrument::instrument(prepared, &options).map(drop)
}
