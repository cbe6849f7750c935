//! The kernel's side of the protection `duplicate`: each thread computes everything twice.
//!
//! Every register has a *shadow*, and each load or computation is repeated on the shadows. An instruction that
//! can't be repeated, such as a store, an atomic or a branch, first compares its operands with their shadows.
//! A thread that finds a difference ends before its next store to global memory, and leaves its launch's *mark* in
//! the word at `layout::DUPLICATE_REPORT`. Earlier launches have higher marks.
//!
//! The host needn't look at that word after each launch, because later launches do nothing once it is set. And
//! threads that have got data from the failed one, through a barrier or a shuffle, look at it before they store.
//! So a failed launch has written only what it would have written without the fault, and can be run again.
//!
//! That needs the launch's inputs. The host infers from the arguments which buffers it overwrites, and a pointer
//! to a buffer's end misleads it. So the kernel is told those *outputs*, and one that breaks the
//! [expectation](Expectation) has *strayed*. It leaves its mark in the next word.
//!
//! `ptxas` merges equal computations. So each chain of shadows starts with an exclusive or with a zero that
//! comes from a parameter.

mod rewriter;

use crate::address_units::UNIT_BITS;
use crate::{Prepared, assumptions};
use std::ops::Range;
use warpguard_ir::analysis::Scheduling;
use warpguard_ir::{AccessKind, Flow, Instruction, Knowledge, Module, Opcode, Qualifier};
use warpguard_ir::{Refusal, Special, Wait};

/// What a build checks about the kernel's accesses to global memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Expectation {
    /// All stores go to so many outputs. `None` checks nothing.
    pub outputs: Option<usize>,
    /// No load comes from them.
    pub are_unread: bool,
}

/// What the rewriting of a function needs to know of the whole kernel.
#[derive(Clone, Copy)]
struct Traits {
    withholds_wrong_stores: bool,
    /// A thread may get data from another, or from its own code in another function.
    passes_data: bool,
}

/// With an expectation of outputs, only the kernel itself may access global memory, and no function that it calls.
pub fn duplicate(prepared: &Prepared, expectation: Expectation) -> Result<Prepared, Refusal> {
    prepared.instructions().try_for_each(require_known)?;
    let traits = Traits {
        withholds_wrong_stores: withholds_wrong_stores(prepared),
        passes_data: prepared.instructions().any(passes_data),
    };
    let mut module = prepared.clone().into_module();
    for function in &mut module.functions {
        rewriter::rewrite(
            function,
            traits,
            if function.is_kernel { expectation } else { Expectation::default() },
        )?;
    }
    assumptions::raise_target_to_volta(&mut module);
    assumptions::allow_parameters(&mut module);
    Ok(Prepared::new(module))
}

/// The parameters of a [duplicated](duplicate) kernel. `mark` must not be 0.
pub fn duplicated_params(params: &[u8], mark: u32, outputs: &[Range<u64>]) -> Vec<u8> {
    let mut all = params.to_vec();
    all.resize(params.len().next_multiple_of(4), 0);
    let units = |output: &Range<u64>| {
        let (first, end) = (output.start >> UNIT_BITS, output.end.div_ceil(1 << UNIT_BITS));
        [first as u32, (end - first) as u32]
    };
    all.extend(
        [0, mark].into_iter().chain(outputs.iter().flat_map(units)).flat_map(u32::to_le_bytes),
    );
    all
}

/// Whether a launch that fails has made no wrong store. A thread can't end early if others may wait for its
/// stores or count its arrival, and data that comes by atomics or volatile loads passes no barrier.
pub fn withholds_wrong_stores(module: &Module) -> bool {
    let is_counted =
        |instruction: &Instruction| instruction.effects().wait == Some(Wait::NamedBarrier);
    !Scheduling::of(module).ordered_atomics
        && !module.instructions().any(|found| is_coherent_load(found) || is_counted(found))
}

fn require_known(instruction: &Instruction) -> Result<(), Refusal> {
    if instruction.effects().knowledge != Knowledge::Complete {
        Err(Refusal::of(instruction, "can't be repeated"))
    } else if instruction.calls_printf() {
        Err(Refusal::at(instruction.origin, "it prints, so it can't be run again"))
    } else if instruction.writes().iter().chain(&instruction.reads()).any(|reg| reg.elements > 1) {
        Err(Refusal::of(instruction, "uses a vector register"))
    } else {
        Ok(())
    }
}

fn passes_data(instruction: &Instruction) -> bool {
    let effects = instruction.effects();
    effects.wait.is_some() || effects.flow == Flow::Call
}

/// Whether it is a load that is meant to see other threads' stores.
fn is_coherent_load(instruction: &Instruction) -> bool {
    use Qualifier::*;
    instruction.effects().accesses().any(|access| access.kind == AccessKind::Read)
        && instruction.has_any(&[Volatile, Relaxed, Acquire, Cv, Mmio])
}

/// Whether executing it a second time gives the same result, and changes nothing else.
fn is_repeatable(instruction: &Instruction) -> bool {
    let effects = instruction.effects();
    effects.has_result
        && effects.flow == Flow::Next
        && matches!(effects.wait, None | Some(Wait::Lanes | Wait::Warp))
        && instruction.opcode != Opcode::Activemask
        && effects.accesses().all(|access| access.kind == AccessKind::Read)
        && !is_coherent_load(instruction)
        && !instruction.specials().any(Special::observes_hardware)
}
