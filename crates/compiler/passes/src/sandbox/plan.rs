//! Where shared and local variables lie, and what else holds for a whole kernel.
//!
//! `ptxas` lays these out as it likes. We do it instead, so that an address, and so the effect of
//! flipping one of its bits, is the same in every build and on both devices.
//!
//! The local variables of one function form its *frame*. All frames lie in one local array, the
//! sandbox's stack. The *real* stack is the one that the device keeps for calls and spilled
//! registers.

use crate::shared_layout::{SharedLayout, offsets};
use std::collections::{HashMap, HashSet};
use warpguard_ir::analysis::Scheduling;
use warpguard_ir::{
    Function, FunctionId, Instruction, Module, Opcode, Operand, Qualifier, Refusal,
};
use warpguard_ir::{Scope, Space, Var, Variable, Wait};
use warpguard_ptx::analysis::Layout;

/// The most local memory that CUDA gives a thread.
const MAX_STACK: u64 = 512 << 10;
/// What a call takes from the stack besides its variables, so that endless recursion overflows.
const CALL_COST: u64 = 16;
/// A longer chain of calls counts as a recursion, so that [`deepest`] can't overflow the host's
/// stack.
const MAX_CHAIN: u32 = 500;

pub struct Plan {
    pub shared: SharedLayout,
    pub frames: HashMap<FunctionId, Frame>,
    /// The size and alignment of the local array that holds all frames.
    pub stack: u32,
    pub stack_align: u32,
    pub recursive: bool,
    /// How much of the real stack the frames of a recursion may take. Sandboxed frames are larger than the program's own.
    pub recursion_budget: u32,
    /// Threads wait for each other in ways that need the sandbox's own shared memory.
    pub waits: bool,
    /// Some barrier combines a predicate over the block, as `__syncthreads_count` does.
    pub reduces: bool,
    /// Its loops may wait for what another block writes.
    pub polls: bool,
}

#[derive(Default)]
pub struct Frame {
    /// Local variables, and copies of the parameters whose address is taken.
    pub offsets: HashMap<Var, u32>,
    pub size: u32,
}

impl Plan {
    pub fn new(module: &Module, kernel: &Function, stack_limit: u32) -> Result<Plan, Refusal> {
        if let Some(variable) =
            module.variables.iter().find(|variable| variable.space != Space::Shared)
        {
            return Err(Refusal::at(
                variable.origin(),
                format!("`{}` is outside any function", variable.name),
            ));
        }
        let shared = SharedLayout::of(module, kernel)?;
        let contents: Vec<_> =
            module.functions.iter().map(|function| (function, frame_contents(function))).collect();
        let stack_align = contents
            .iter()
            .flat_map(|(_, all)| all)
            .map(|variable| variable.alignment())
            .fold(16, u32::max);
        let recursive = deepest(module, kernel, &|_| 0, 0, &mut HashMap::new()).is_none();
        let mut frames = HashMap::new();
        for (function, variables) in contents {
            let layout = Layout::of(variables.iter().copied());
            let size = layout.size + if recursive { CALL_COST } else { 0 };
            let size = size.next_multiple_of(stack_align.into()).min(MAX_STACK + 1) as u32;
            frames
                .insert(function.id.clone(), Frame { offsets: offsets(&variables, &layout), size });
        }
        let size = |function: &Function| u64::from(frames[&function.id].size);
        let stack = deepest(module, kernel, &size, 0, &mut HashMap::new()).unwrap_or_else(|| {
            module.functions.iter().map(size).sum::<u64>()
                + u64::from(stack_limit.next_multiple_of(16))
        });
        if stack > MAX_STACK {
            return Err(Refusal::at(
                kernel.origin,
                "the kernel needs over 512 KiB of local memory",
            ));
        }
        let (stack, instructions) = (stack as u32, || module.instructions());
        let waits = || instructions().filter_map(|instruction| instruction.effects().wait);
        let reduces = |barrier: &Instruction| {
            barrier.effects().wait == Some(Wait::Block) && barrier.has(Qualifier::Red)
        };
        Ok(Plan {
            shared,
            frames,
            stack,
            stack_align,
            recursive,
            recursion_budget: stack.saturating_add(stack_limit.saturating_mul(4)).min(480 << 10),
            waits: waits().any(|wait| wait != Wait::Block),
            reduces: instructions().any(reduces),
            polls: Scheduling::of(module).polls || instructions().any(suggests_waiting),
        })
    }

    pub fn uses_shared(&self) -> bool {
        self.waits || !self.shared.offsets.is_empty()
    }

    /// The real stack that a recursive kernel needs, or 0. That is the recursion's budget, and room for the
    /// frames that are opened before the budget is next checked, even if all their registers spill.
    pub fn real_stack(&self, module: &Module) -> u32 {
        if !self.recursive {
            return 0;
        }
        let registers = module.functions.iter().flat_map(Function::registers);
        let spills: u64 = registers.map(|reg| u64::from(reg.ty.bytes())).sum();
        (self.recursion_budget + (1024 + spills).min(16 << 10) as u32).next_multiple_of(16)
    }
}

/// Whether this instruction suggests that a loop waits for other blocks with plain loads: it is a
/// fence beyond the block, a sleep, or a load that bypasses the SM's cache.
fn suggests_waiting(instruction: &Instruction) -> bool {
    let effects = instruction.effects();
    effects.fence == Some(Scope::BeyondBlock)
        || effects.sleeps
        || effects.loads_result() && instruction.has(Qualifier::Cg)
}

/// The variables that live in a function's frame.
fn frame_contents(function: &Function) -> Vec<&Variable> {
    let address_taken: HashSet<Var> = (function.instructions())
        .filter(|instruction| matches!(instruction.opcode, Opcode::Mov | Opcode::Cvta))
        .flat_map(|instruction| instruction.inputs().iter().flat_map(Operand::leaves))
        .filter_map(Operand::variable)
        .collect();
    let copied = function.params.iter().filter(|param| address_taken.contains(&param.var));
    copied.chain(function.variables().filter(|variable| variable.space == Space::Local)).collect()
}

/// The largest sum of `size` along a chain of calls; `None` if there is recursion.
fn deepest<'a>(
    module: &'a Module,
    function: &'a Function,
    size: &dyn Fn(&Function) -> u64,
    callers: u32,
    known: &mut HashMap<&'a FunctionId, Option<u64>>,
) -> Option<u64> {
    if let Some(depth) = known.get(&function.id) {
        return *depth;
    } else if callers == MAX_CHAIN {
        return None;
    }
    // A call that comes back to this function finds `None`, which means recursion.
    known.insert(&function.id, None);
    let mut below = 0;
    for callee in function.instructions().filter_map(|call| module.function(call.callee()?)) {
        below = below.max(deepest(module, callee, size, callers + 1, known)?);
    }
    known.insert(&function.id, Some(below + size(function)));
    Some(below + size(function))
}
