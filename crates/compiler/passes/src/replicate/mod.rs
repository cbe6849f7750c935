//! Makes a kernel run as one of several replicas, each on a mirror of its own.
//!
//! The real launch often has another shape than the program's: its grid may hold the blocks of all
//! replicas, for example. The [`Arrangement`] says how the one maps to the other.
//!
//! The result has two parts. The [`Prologue`] finds out which replica and block a thread belongs
//! to. The *body* is the kernel, in which
//!
//! - [`identity`] gives special registers such as `%ctaid` the values that the program expects,
//! - [`translate`] sends each access to the replica's mirror,
//! - [`shared_block`] keeps shared memory and barriers apart where one real block does the work of
//!   several,
//! - `printf` leaves a record for the host to vote on (`capture.ptx`).
//!
//! The sandbox takes the body as it takes any kernel, so faults can hit the code that this pass
//! adds there. The prologue is put in front afterwards, since a fault ID names a block, and the
//! block isn't known before the prologue has run.
//!
//! # Terms
//!
//! - A *root* is a 64-bit kernel argument or constant that may be a pointer: see [`Root`].
//! - A block *claims* its work if it chooses at run time, by its SM, which block of which replica
//!   it will be: see [`claim`].
//! - A *reshaped* launch has fewer or smaller blocks than the program's, so that all replicas fit
//!   on the device at once. Its work is cut into *pieces*: a piece is one of the program's blocks,
//!   or a part of that block's threads. A real block may do several pieces, one in each *turn* of a
//!   loop around the kernel's code.
//! - Replicas *share their inputs* under the sphere `outputs`. They then read from the arena, and
//!   their mirrors hold only the *outputs*, the buffers that the kernel writes.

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
use crate::assumptions::{allow_dynamic_shared, allow_parameters, raise_target_to_volta};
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
    /// One launch holds all replicas. Its grid is two or three times as long on this axis.
    Blocks(Axis),
    /// One launch holds all replicas. Each of its blocks is two or three times as long on this
    /// axis.
    Threads(Axis),
    /// Each real block claims the next of the replicas' blocks that is meant for its SM.
    Claimed,
    /// A launch is one replica on a grid of one dimension. With `divided`, a piece of work is only
    /// a part of one of the program's blocks. With `looped`, each real block does several pieces.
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
    /// If the replicas share their inputs, the number of buffers that the kernel writes. Global
    /// accesses must then all be in the kernel itself and not in its callees, and each generic
    /// address must be a global one.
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

/// The kernel's roots: the arguments and constants from which its addresses may come.
pub fn roots(kernel: &Function) -> Vec<Root> {
    Root::all(kernel, is_address)
}

/// Whether each global access of a prepared kernel comes from an argument or a module variable that
/// points into the arena. It is false for a kernel that follows a pointer from memory.
pub fn keeps_to_roots(prepared: &Module, params: &[u8]) -> bool {
    prepared.functions.iter().all(|function| {
        let roots = if function.is_kernel { roots(function) } else { Vec::new() };
        let in_arena = roots.iter().map(|root| RootSet::from(is_address(root.value(params))));
        let chosen = in_arena.enumerate().map(|(bit, is_chosen)| is_chosen << bit).sum();
        let pointers = Pointers::trace(function, &roots, chosen);
        function.instructions().all(|instruction| {
            let address =
                instruction.global_access().map(|access| &instruction.operands[access.operand]);
            address.is_none_or(|address| pointers.roots_of(address) != 0)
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
    raise_target_to_volta(&mut module);
    allow_parameters(&mut module);
    Ok(Replica { body: Prepared::new(module), prologue: Prologue::new(options, shared.align) })
}
