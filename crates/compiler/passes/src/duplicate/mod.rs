//! The kernel's side of the protection `duplicate`: each thread computes everything twice.
//!
//! Every register has a *shadow*, and each load or computation is repeated on the shadows. An instruction that
//! can't be repeated, such as a store, an atomic or a branch, first compares its operands with their shadows.
//! A thread that finds a difference goes on, but writes no more global memory, and leaves its launch's *mark* in
//! the word at `layout::DUPLICATE_REPORT`. Earlier launches have higher marks.
//!
//! The host needn't look at that word after each launch, because later launches do nothing once it is set. And
//! threads that have got data from the failed one, through a barrier or a shuffle, look at it before they store.
//! So a failed launch has written only what it would have written without the fault, and can be run again.
//!
//! `ptxas` merges equal computations. So each chain of shadows starts with an exclusive or with a zero that
//! comes from a parameter.

mod rewriter;

use crate::Prepared;
use warpguard_ir::analysis::Scheduling;
use warpguard_ir::{AccessKind, Flow, Instruction, Knowledge, Module, Opcode, Qualifier};
use warpguard_ir::{Refusal, Special, Wait};

/// A kernel that computes twice.
pub struct Duplicated {
    pub body: Prepared,
    /// A launch that fails has made no wrong store. That can't be ensured if threads pass data by atomics
    /// or volatile accesses: those may wait for each other's stores, and have no barrier.
    pub withholds_wrong_stores: bool,
}

/// What the rewriting of a function needs to know of the whole kernel.
#[derive(Clone, Copy)]
struct Traits {
    withholds_wrong_stores: bool,
    /// A thread may get data from another, or from its own code in another function.
    passes_data: bool,
}

pub fn duplicate(prepared: &Prepared) -> Result<Duplicated, Refusal> {
    prepared.instructions().try_for_each(require_known)?;
    let traits = Traits::of(prepared);
    let mut module = prepared.clone().into_module();
    module.functions.iter_mut().try_for_each(|function| rewriter::rewrite(function, traits))?;
    crate::assumptions::allow_parameters(&mut module);
    Ok(Duplicated {
        body: Prepared::new(module),
        withholds_wrong_stores: traits.withholds_wrong_stores,
    })
}

/// The parameters of a [duplicated](duplicate) kernel. `mark` must not be 0.
pub fn params_with_mark(params: &[u8], mark: u32) -> Vec<u8> {
    let mut all = params.to_vec();
    all.resize(params.len().next_multiple_of(4), 0);
    all.extend([0, mark].map(u32::to_le_bytes).as_flattened());
    all
}

impl Traits {
    fn of(module: &Module) -> Traits {
        Traits {
            withholds_wrong_stores: !Scheduling::of(module).ordered_atomics
                && !module.instructions().any(is_coherent_load),
            passes_data: module.instructions().any(passes_data),
        }
    }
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
        && !matches!(instruction.opcode, Opcode::Activemask | Opcode::Elect)
        && effects.accesses().all(|access| access.kind == AccessKind::Read)
        && !is_coherent_load(instruction)
        && !instruction.specials().any(Special::observes_hardware)
}
