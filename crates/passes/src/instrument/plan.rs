//! Where shared and local variables lie, and what else holds for a whole kernel.
//!
//! `ptxas` lays these out as it likes. We do it instead, so that an address, and so the effect of
//! flipping one of its bits, is the same in every build and on both devices.

use crate::Refusal;
use crate::shared_layout::{SharedLayout, offsets};
use std::collections::{HashMap, HashSet};
use warpguard_ptx::analysis::{Layout, Scheduling};
use warpguard_ptx::{Function, Instruction, Module, Opcode, Operand, Space, Variable};

/// The most local memory that CUDA gives a thread.
const MAX_STACK: u64 = 512 << 10;
/// What a call takes from the stack besides its variables, so that endless recursion overflows.
const CALL_COST: u64 = 16;
/// A longer chain of calls counts as a recursion, which spares our own stack.
const MAX_CHAIN: u32 = 500;

pub struct Plan {
    pub shared: SharedLayout,
    pub frames: HashMap<String, Frame>,
    /// The size and alignment of the local array that holds all frames.
    pub stack: u32,
    pub stack_align: u32,
    pub recursive: bool,
    /// Threads wait for each other in ways that need the guard's own shared memory.
    pub waits: bool,
    /// Some barrier reduces a predicate.
    pub reduces: bool,
    /// Its loops may wait for what another block writes.
    pub polls: bool,
}

#[derive(Default)]
pub struct Frame {
    /// Local variables, and copies of the parameters whose address is taken.
    pub offsets: HashMap<String, u32>,
    pub size: u32,
}

impl Plan {
    pub fn new(module: &Module, kernel: &Function, stack_limit: u32) -> Result<Plan, Refusal> {
        if let Some(variable) = module.variables().find(|v| v.space != Space::Shared) {
            return Err(Refusal::new(
                variable.line,
                format!("`{}` is outside any function", variable.name),
            ));
        }
        let shared = SharedLayout::of(module, kernel)?;
        let contents: Vec<_> = module.definitions().map(|f| (f, frame_contents(f))).collect();
        let stack_align =
            contents.iter().flat_map(|(_, all)| all).map(|v| v.alignment()).fold(16, u32::max);
        let recursive = deepest(module, kernel, &|_| 0, 0, &mut HashMap::new()).is_none();
        let mut frames = HashMap::new();
        for (function, variables) in contents {
            let layout = Layout::of(variables.iter().copied());
            let size = layout.size + if recursive { CALL_COST } else { 0 };
            let size = size.next_multiple_of(stack_align.into()).min(MAX_STACK + 1) as u32;
            frames.insert(
                function.name.clone(),
                Frame { offsets: offsets(&variables, &layout), size },
            );
        }
        let size = |function: &Function| u64::from(frames[&function.name].size);
        let stack = deepest(module, kernel, &size, 0, &mut HashMap::new()).unwrap_or_else(|| {
            module.definitions().map(size).sum::<u64>()
                + u64::from(stack_limit.next_multiple_of(16))
        });
        if stack > MAX_STACK {
            return Err(Refusal::new(kernel.line, "the kernel needs over 512 KiB of local memory"));
        }
        let instructions = || module.definitions().flat_map(Function::instructions);
        Ok(Plan {
            shared,
            frames,
            stack: stack as u32,
            stack_align,
            recursive,
            waits: instructions().any(|i| Wait::of(i).is_some_and(|wait| wait != Wait::Block)),
            reduces: instructions().any(|i| Wait::of(i) == Some(Wait::Block) && i.has("red")),
            polls: Scheduling::of(module).polls || instructions().any(suggests_waiting),
        })
    }

    pub fn uses_shared(&self) -> bool {
        self.waits || !self.shared.offsets.is_empty()
    }
}

/// A loop can also wait with plain loads, if it has a fence or its loads bypass the SM's cache.
fn suggests_waiting(instruction: &Instruction) -> bool {
    match instruction.opcode() {
        Opcode::Membar | Opcode::Fence => !instruction.has("cta"),
        Opcode::Ld => instruction.has("cg"),
        opcode => opcode == Opcode::Nanosleep,
    }
}

fn frame_contents(function: &Function) -> Vec<&Variable> {
    let taken: HashSet<&str> = (function.instructions())
        .filter(|instruction| matches!(instruction.opcode(), Opcode::Mov | Opcode::Cvta))
        .flat_map(Instruction::sources)
        .collect();
    let copied = |v: &&Variable| v.space == Space::Param && taken.contains(v.name.as_str());
    let locals = function.variables().filter(|variable| variable.space == Space::Local);
    function.params.iter().filter(copied).chain(locals).collect()
}

/// The largest sum of `size` along a chain of calls; `None` if there is recursion.
fn deepest<'a>(
    module: &'a Module,
    function: &'a Function,
    size: &dyn Fn(&Function) -> u64,
    callers: u32,
    known: &mut HashMap<&'a str, Option<u64>>,
) -> Option<u64> {
    if let Some(depth) = known.get(function.name.as_str()) {
        return *depth;
    } else if callers == MAX_CHAIN {
        return None;
    }
    known.insert(&function.name, None);
    let mut below = 0;
    for callee in function.instructions().filter_map(|i| module.function(i.call()?.callee)) {
        below = below.max(deepest(module, callee, size, callers + 1, known)?);
    }
    known.insert(&function.name, Some(below + size(function)));
    Some(below + size(function))
}

/// How an instruction waits for other threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// For the lanes in the mask that is its last operand.
    Lanes,
    /// For the whole warp, at this very instruction.
    Warp,
    /// For the whole block, at barrier 0.
    Block,
    /// At any other barrier.
    Named,
}

impl Wait {
    pub fn of(instruction: &Instruction) -> Option<Wait> {
        use Opcode::*;
        Some(match instruction.opcode() {
            Shfl | Vote | Match | Redux | Elect => Wait::Lanes,
            Bar if instruction.has("warp") => Wait::Lanes,
            Mma | Ldmatrix | Stmatrix | Movmatrix => Wait::Warp,
            Bar | Barrier => match instruction.operands.as_slice() {
                [Operand::Int(0)] if instruction.has("sync") => Wait::Block,
                [_, Operand::Int(0), _] if instruction.has("red") => Wait::Block,
                _ => Wait::Named,
            },
            _ => return None,
        })
    }
}
