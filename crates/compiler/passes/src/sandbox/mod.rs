//! Makes a kernel safe to run with a fault. The manual and the flags call this the guard.
//!
//! Whatever values its registers hold, a sandboxed kernel can neither fault nor hang a device:
//!
//! - [`access`] checks every address, and [`marks`] notes what is written,
//! - [`flow`] makes loops and calls use up fuel, and bounds the stack,
//! - [`sync`] lets no thread wait in hardware for one that may never come,
//! - [`support`] refuses every kernel with an instruction that the others can't make safe.
//!
//! A thread that breaks a rule reports a [`Halt`] and exits. Shared memory, local memory and
//! registers start as zeros, so a stray read gives the same value in every run.
//!
//! The sandbox knows nothing of faults. They are added by an [`Extension`].
//!
//! # Terms
//!
//! - *Fuel* is about how many more instructions a thread may run. A thread that has none left
//!   counts as hung.
//! - To *halt* is to stop a thread and report why in the [`ControlBlock`], which the host reads.
//! - A kernel's body may be emitted twice. The *traced* copy keeps track of its PTX line, and has
//!   the slow code of extensions. Blocks that need neither run the other, faster copy.

mod abi;
mod access;
mod emitter;
mod entry;
mod extension;
mod flow;
mod marks;
mod plan;
mod runs;
mod state;
mod support;
mod symbols;
mod sync;

pub use abi::{ControlBlock, ControlField, HALT_SLOTS, Halt, KernelParams, Param};
pub use abi::{TALLY_OFFSET, TALLY_SLOTS};
pub use marks::element_type;

pub(crate) use emitter::Emitter;
pub(crate) use extension::{CheckedAccess, Extension, Identity};
pub(crate) use state::{BAD, CONTROL, FUEL, THREADS, control};

use crate::Prepared;
use crate::assumptions::{allow_dynamic_shared, allow_parameters, raise_target_to_volta};
use plan::Plan;
use std::collections::HashMap;
use warpguard_device::LaunchShape;
use warpguard_ir::{Directive, DirectiveKind, Function, Instruction, Module, Refusal, Reg};
use warpguard_ir::{Space, Var, Variable, lower_library};

/// The stack that CUDA gives a thread unless the program asks for another.
pub const DEFAULT_STACK_LIMIT: u32 = 1024;
/// The parameter that the kernel gains, which holds the [`KernelParams`].
pub(crate) const KERNEL_PARAMS: Var = Var::reserved("wg$params", Space::Param);
/// The one array that holds all shared memory.
const SHARED_ARRAY: Var = Var::reserved("wg$shared", Space::Shared);
/// Hardware hands out shared memory in pieces of this size, and tolerates an access within them.
const SHARED_GRANULE: u32 = 128;

/// The public [`Options`](crate::instrument::Options) describe the fields of the same names.
pub(crate) struct Config {
    pub threads: u32,
    pub resident_blocks: u32,
    pub stack_limit: u32,
    pub mirrors: u32,
    pub role: ReplicaRole,
    pub timed: bool,
    pub isolation: Option<Isolation>,
}

/// Makes the blocks of a launch independent of each other, as block replay needs. Each has a record
/// in global memory, or shares that of its view, which takes the place of the [`ControlBlock`] and of some [`KernelParams`]. None
/// waits for another or writes to the arena.
#[derive(Clone, Copy)]
pub(crate) struct Isolation {
    /// It holds the address of the block's record. Code in front of the sandbox's must set it.
    pub record: Reg,
    /// The offset at which the record has its own value of a parameter, if it has one.
    pub offset_of: fn(Param) -> Option<u64>,
}

/// The part that a kernel plays in a protected program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ReplicaRole {
    /// The kernel is not a replica.
    Unreplicated,
    /// The body of a [replica](crate::replicate), whose prologue says which block and thread it is.
    Replica,
    /// A replica whose halt doesn't stop the others, and that writes only its own mirror. If accesses
    /// may reach only one mirror, it reads only its own too.
    Contained,
}

/// What a sandboxed kernel needs from its launch, beyond what the original needs.
#[derive(Debug, Clone)]
pub struct Needs {
    /// The size of the real stack that a recursive kernel needs. It is 0 where the compiler knows the size.
    pub stack: u32,
    /// The static shared memory that has moved into the dynamic array; `None` if the kernel uses none of either kind.
    pub(crate) static_shared: Option<u32>,
    /// The sandbox has shared memory of its own, in which threads wait.
    pub(crate) waits: bool,
}

impl Needs {
    /// The bytes of shared memory that the program may use, and the bytes that the launch must ask for.
    pub(crate) fn shared_memory(&self, shape: &LaunchShape) -> (u32, u32) {
        let program = self.static_shared.map_or(0, |size| size.saturating_add(shape.shared));
        let program = program.min(1 << 30).next_multiple_of(SHARED_GRANULE);
        let waiting = if self.waits { sync::area_size(shape.block.count() as u32) } else { 0 };
        (program, program + waiting)
    }
}

impl KernelParams {
    pub(crate) fn declaration() -> Variable {
        Variable::reserved_bytes(KERNEL_PARAMS, 8, Some(KernelParams::SIZE as u64))
    }
}

/// Rewrites a kernel and its callees, with the code of the `extensions` added.
pub(crate) fn sandbox(
    prepared: &Prepared,
    config: &Config,
    extensions: &[&dyn Extension],
) -> Result<(Module, Needs), Refusal> {
    support::check(prepared)?;
    let mut source = prepared.clone().into_module();
    allow_dynamic_shared(&mut source);
    if source.instructions().any(Instruction::calls_printf) {
        source.functions.extend(lower_library(include_str!("printf.ptx")));
    }
    let plan = Plan::new(&source, prepared.kernel(), config.stack_limit)?;

    let mut module = Module::new(source.version, source.target.clone(), Vec::new());
    module.externals.extend(source.externals.iter().find(|found| found.id.is_printf()).cloned());
    if plan.uses_shared() {
        module.variables.push(Variable::reserved_bytes(SHARED_ARRAY, plan.shared.align, None));
    }
    if plan.waits {
        module.functions.extend(lower_library(include_str!("wait.ptx")));
    }
    if plan.reduces {
        module.functions.push(sync::COUNTING_BARRIER.function());
    }
    let mut meeting_keys = HashMap::new();
    for function in &source.functions {
        let emitter = Emitter::new(&source, function, config, &plan, extensions, &mut meeting_keys);
        module.functions.push(emitter.emit()?);
    }
    module.kernels_mut().for_each(|kernel| bound_registers(kernel, config));
    raise_target_to_volta(&mut module);
    allow_parameters(&mut module);
    let static_shared = plan.uses_shared().then_some(plan.shared.static_size);
    Ok((module, Needs { stack: plan.real_stack(&source), static_shared, waits: plan.waits }))
}

/// Replaces the kernel's launch bounds by those that the build must meet.
fn bound_registers(kernel: &mut Function, config: &Config) {
    use DirectiveKind::*;
    let directives = &mut kernel.directives;
    directives.retain(|directive| !matches!(directive.kind, Maxnreg | Minnctapersm | Maxntid));
    if !directives.iter().any(|directive| directive.kind == Reqntid) {
        directives.push(Directive::new(Maxntid, &[config.threads]));
    }
    if config.resident_blocks > 1 {
        directives.push(Directive::new(Minnctapersm, &[config.resident_blocks]));
    }
}
