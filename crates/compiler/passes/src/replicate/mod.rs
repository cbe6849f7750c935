//! Makes a kernel run as one of several replicas, each on a mirror of its own.
//!
//! The result has two parts. The [`Prologue`] finds out which replica and block a thread belongs
//! to, and for [`Arrangement::Claimed`] makes it so. The body is the kernel, in which
//!
//! - [`identity`] gives `%ctaid` and its kin the values that the program expects,
//! - [`translate`] sends each access to the replica's mirror,
//! - [`shared_block`] lets replicas share a block, and blocks follow each other in one,
//! - `printf` leaves a record for the host to vote on (`capture.ptx`).
//!
//! The sandbox takes the body as it takes any kernel, so faults hit all that is added there. The
//! prologue is put in front afterwards, since a fault can't be named before its block is known.

mod abi;
mod claim;
mod identity;
pub(crate) mod position;
mod prologue;
mod rewriter;
mod shared_block;
mod traits;
mod translate;

pub use abi::{AUDIT_RECORD, ReplicaParams, STAMPS, placement};
pub use prologue::Prologue;
pub use traits::KernelTraits;

use crate::Prepared;
use crate::assumptions::{allow_dynamic_shared, allow_parameters, require_volta};
use crate::shared_layout::SharedLayout;
use rewriter::{ModuleContext, Rewriter};
use warpguard_device::layout::{BASE, PROGRAM_END};
use warpguard_ir::analysis::{Pointers, Root, RootSet};
use warpguard_ir::{Function, Module, Refusal, Variable, lower_library};

/// The axis along which replicas lie in one launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Axis {
    X,
    Y,
}

/// How the threads of a launch stand for those of the replicas.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Arrangement {
    /// A launch is one replica, in the program's own shape.
    Whole,
    /// The grid is as many times as long as there are replicas.
    Blocks(Axis),
    /// Each block is.
    Threads(Axis),
    /// A block does the next piece of work that is meant for its SM.
    Claimed,
    /// A launch is one replica on a grid of one dimension. With `looped`, each block does several
    /// of the program's in turn; with `divided`, only a part of each.
    Reshaped { looped: bool, divided: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Options {
    pub arrangement: Arrangement,
    /// The number of replicas: 2 or 3.
    pub copies: u32,
    pub cooperative: bool,
    /// The kernel's [`roots`] that point into the arena.
    pub pointers: RootSet,
    /// If inputs are shared, the number of buffers that it writes. Only the kernel itself may then make
    /// accesses, and none through a generic address that isn't global.
    pub outputs: Option<u32>,
}

pub struct Replica {
    /// Its kernel takes the parameters that [`ReplicaParams::append`] makes.
    pub body: Prepared,
    pub prologue: Prologue,
}

/// Whether a number lies in the arena.
pub fn is_address(value: u64) -> bool {
    (BASE..PROGRAM_END).contains(&value)
}

/// The values from which a kernel's addresses may come.
pub fn roots(kernel: &Function) -> Vec<Root> {
    Root::all(kernel, is_address)
}

/// Whether each of a prepared kernel's accesses comes from an argument or a variable in the arena.
pub fn keeps_to_roots(prepared: &Module, params: &[u8]) -> bool {
    prepared.functions.iter().all(|function| {
        let roots = if function.is_kernel { roots(function) } else { Vec::new() };
        let in_arena = roots.iter().map(|root| RootSet::from(is_address(root.value(params))));
        let chosen = in_arena.enumerate().map(|(bit, is_chosen)| is_chosen << bit).sum();
        let pointers = Pointers::trace(function, &roots, chosen);
        function.instructions().all(|instruction| {
            let address =
                instruction.global_access().map(|access| &instruction.operands[access.operand]);
            address.is_none_or(|address| pointers.origin(address) != 0)
        })
    })
}

/// Rewrites a kernel that the sandbox would accept.
/// [`KernelTraits`] says which arrangements suit it.
pub fn replicate(prepared: &Prepared, options: &Options) -> Result<Replica, Refusal> {
    let mut module = prepared.clone().into_module();
    allow_dynamic_shared(&mut module);
    if module.externals.extract_if(.., |external| external.id.is_printf()).count() > 0 {
        module.functions.extend(lower_library(include_str!("capture.ptx")));
    }
    let kernel = prepared.kernel();
    let (shared, roots) = (SharedLayout::of(&module, kernel)?, roots(kernel));
    let context = ModuleContext::new(&module, kernel, &roots, &shared, options);
    let mut functions = Vec::new();
    if context.waits_between_turns() {
        functions.push(shared_block::AT_WORK.function());
    }
    for function in &module.functions {
        functions.push(Rewriter::new(&context, function).emit()?);
    }
    if context.moves_shared() {
        let array = Variable::reserved_bytes(shared_block::SHARED_ARRAY, shared.align, None);
        module.variables = vec![array];
    }
    module.functions = functions;
    require_volta(&mut module);
    allow_parameters(&mut module);
    Ok(Replica { body: Prepared::new(module), prologue: Prologue::new(options, shared.align) })
}
