//! The passes, on small kernels.

mod refusals;
mod snapshots;

use warpguard_device::layout::FIRST_ALLOCATION;
use warpguard_passes::{Placement, Prepared, Refusal, variables};
use warpguard_ptx::Module;

/// Gives each variable an address, 256 bytes after the one before.
fn place(module: &Module) -> Placement {
    let addresses = (FIRST_ALLOCATION..).step_by(256);
    let names = variables(module).map(|variable| variable.name.clone());
    Placement { module: 0, variables: names.zip(addresses).collect() }
}

/// Prepares the first kernel of a module's text.
fn prepare(text: &str) -> Result<Prepared, Refusal> {
    let module = warpguard_ptx::parse(text).unwrap();
    warpguard_passes::prepare(&module, &module.kernels().next().unwrap().name, &place(&module))
}
