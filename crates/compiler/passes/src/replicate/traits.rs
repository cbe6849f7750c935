//! Finds the properties of a kernel that decide which schemes can replicate it, such as its
//! barriers and its use of warps.
//!
//! Where a property can rule a scheme out, it is kept as a [`Refusal`] that names the instruction.

use crate::shared_layout::SharedLayout;
use crate::specials::GRID_BARRIER;
use std::collections::HashSet;
use warpguard_ir::analysis::Scheduling;
use warpguard_ir::{Access, Base, Flow, Function, Instruction, Module, Opcode, Operand, Qualifier};
use warpguard_ir::{Refusal, Reg, Space, Special, Statement, Type, Wait};

#[derive(Debug, Clone, Default)]
pub struct KernelTraits {
    /// How it depends on the order of threads. The barrier of a cooperative launch is left out,
    /// since the order of arrivals there changes no result.
    pub scheduling: Scheduling,
    pub adds_floats: bool,
    pub prints: bool,
    /// It has a loop or a call, and so may run for long.
    pub loops: bool,
    /// The size of its static shared memory and the alignment of all, if it has any shared memory.
    pub shared: Option<(u32, u32)>,
    pub barriers: bool,
    /// A barrier combines a predicate over the block, as `__syncthreads_count` does.
    pub counting_barriers: bool,
    /// The first instruction that waits for only a part of the block.
    pub partial_barrier: Option<Refusal>,
    /// The first instruction that depends on which threads form a warp.
    pub warps: Option<Refusal>,
    /// The first instruction whose last bits differ between devices.
    pub approximate: Option<Refusal>,
    /// A function other than the kernel ends its thread.
    pub exits_in_call: bool,
    /// It takes the generic address of a parameter.
    pub addresses_parameters: bool,
}

impl KernelTraits {
    pub fn of(module: &Module) -> KernelTraits {
        let layout =
            module.kernels().next().and_then(|kernel| SharedLayout::of(module, kernel).ok());
        let layout = layout.filter(|layout| !layout.offsets.is_empty());
        let mut traits = KernelTraits {
            scheduling: Scheduling::of(&without_grid_barriers(module)),
            shared: layout.map(|layout| (layout.static_size, layout.align)),
            ..KernelTraits::default()
        };
        for function in &module.functions {
            let mut passed_labels = HashSet::new();
            for statement in &function.body {
                match statement {
                    Statement::Label(label) => _ = passed_labels.insert(*label),
                    Statement::Instruction(instruction) => {
                        let mut targets = instruction.operands.iter().filter_map(Operand::as_label);
                        traits.loops |= targets.any(|label| passed_labels.contains(&label));
                        traits.exits_in_call |=
                            !function.is_kernel && instruction.effects().flow == Flow::Exit;
                        traits.note(instruction);
                    }
                    _ => {}
                }
            }
        }
        traits
    }

    fn note(&mut self, instruction: &Instruction) {
        let (opcode, space, effects) =
            (instruction.opcode, instruction.space(), instruction.effects());
        let keep_first = |slot: &mut Option<Refusal>, problem: &str| {
            slot.get_or_insert_with(|| Refusal::of(instruction, problem));
        };
        // Old code lets a warp talk through volatile shared memory, with no barrier.
        let is_in_step =
            instruction.has(Qualifier::Volatile) && matches!(space, None | Some(Space::Shared));
        if instruction.specials().any(Special::depends_on_lane) {
            let problem = "reads its lane's number, which depends on which threads form a warp";
            keep_first(&mut self.warps, problem);
        } else if effects.shares_with_lanes || effects.wait == Some(Wait::Lanes) || is_in_step {
            keep_first(&mut self.warps, "depends on which threads form a warp");
        }
        // Tiles of several warps meet in the shared memory that the driver reserves, once a block.
        let has_tiles = instruction.specials().any(Special::locates_reserved_shared_memory);
        if effects.wait == Some(Wait::NamedBarrier) || has_tiles {
            keep_first(&mut self.partial_barrier, "waits for a part of the block");
        }
        if instruction.has_any(&[Qualifier::Approx, Qualifier::Full]) || opcode == Opcode::Mma {
            let problem = "is approximate, so its last bits differ between devices";
            keep_first(&mut self.approximate, problem);
        }
        self.barriers |= matches!(effects.wait, Some(Wait::Block | Wait::NamedBarrier));
        self.counting_barriers |= effects.wait == Some(Wait::Block) && effects.has_result;
        self.adds_floats |= matches!(opcode, Opcode::Add | Opcode::Fma)
            && instruction.ty().is_some_and(Type::is_float);
        self.prints |= instruction.calls_printf();
        self.loops |= effects.flow == Flow::Call;
        self.addresses_parameters |= opcode == Opcode::Cvta && space == Some(Space::Param);
    }

    /// Whether a reshaped launch may let a thread do another block's work once it has done its own.
    /// Threads that wait for a part of their block rely on the others' exit, and blocks that poll
    /// memory rely on their order.
    pub fn can_loop(&self) -> bool {
        let waits =
            self.warps.is_some() || self.partial_barrier.is_some() || self.counting_barriers;
        !waits && !self.exits_in_call && !self.scheduling.polls
    }

    /// Whether a block may be divided into smaller ones, because its threads have nothing to do
    /// with each other.
    pub fn can_divide(&self) -> bool {
        self.can_loop() && !self.barriers && self.shared.is_none()
    }
}

/// The module without its accesses to the barrier of a cooperative launch.
fn without_grid_barriers(module: &Module) -> Module {
    let mut module = module.clone();
    for function in &mut module.functions {
        let addresses = grid_barrier_addresses(function);
        let is_to_barrier = |access: Access| matches!(access.address.base, Base::Reg(base) if addresses.contains(&base));
        function.body.retain(|statement| match statement {
            Statement::Instruction(instruction) => {
                !instruction.effects().accesses().any(is_to_barrier)
            }
            _ => true,
        });
    }
    module
}

/// The registers that are computed from the two halves of that barrier's address.
fn grid_barrier_addresses(function: &Function) -> HashSet<Reg> {
    use Opcode::*;
    let mut found = HashSet::new();
    for instruction in function.instructions() {
        if matches!(instruction.opcode, Mov | Cvt | Cvta | Bfi | Shl | Or | Add)
            && (instruction.specials().any(|special| GRID_BARRIER.contains(&special))
                || instruction.reads().iter().any(|reg| found.contains(reg)))
        {
            found.extend(instruction.writes());
        }
    }
    found
}
