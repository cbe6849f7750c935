//! Replaces special registers, for passes that launch a kernel in another shape than the program's.
//!
//! Special registers are those that PTX predefines, such as the block's index `%ctaid`.

use warpguard_device::layout::GRID_WORKSPACE;
use warpguard_ir::{Coordinates, Instruction, Opcode, Operand, Refusal, Special, ToOperand, op};

/// The block's index and the grid's size.
pub const GRID: [Coordinates; 2] = [Coordinates::BlockIndex, Coordinates::GridSize];
/// The thread's index and the block's size.
pub const BLOCK: [Coordinates; 2] = [Coordinates::ThreadIndex, Coordinates::BlockSize];

/// Puts 32-bit operands in the place of those special registers for which `replacement` returns one.
pub fn substitute(
    instruction: &mut Instruction,
    mut replacement: impl FnMut(Special) -> Option<Operand>,
) {
    let mut has_replaced = false;
    for operand in &mut instruction.operands {
        operand.for_each_leaf_mut(&mut |leaf| {
            if let Operand::Special(special) = leaf
                && let Some(other) = replacement(special.without_clusters())
            {
                (*leaf, has_replaced) = (other, true);
            }
        });
    }
    // Old code reads special registers with a 16-bit move, which a 32-bit register doesn't allow.
    let is_narrow = instruction.ty().is_some_and(|ty| ty.bits() == 16);
    if has_replaced && instruction.opcode == Opcode::Mov && is_narrow {
        instruction.set_mnemonic(op!(Cvt.U16.U32));
    }
}

/// Refuses an instruction that reads one of these as a whole vector, which [`substitute`] can't replace.
pub fn check_single_axes(
    instruction: &Instruction,
    vectors: &[Coordinates],
) -> Result<(), Refusal> {
    let is_whole = |special: Special| {
        vectors.iter().any(|vector| special.without_clusters() == Special::AllAxes(*vector))
    };
    match instruction.specials().any(is_whole) {
        true => Err(Refusal::of(instruction, "reads all axes of a special register at once")),
        false => Ok(()),
    }
}

/// The two registers that hold the address of a cooperative launch's barrier.
pub const GRID_BARRIER: [Special; 2] = [Special::Envreg(1), Special::Envreg(2)];

/// If `special` is one of [`GRID_BARRIER`], the value for it that moves the barrier from the
/// driver's memory into the arena.
pub fn grid_barrier_in_arena(special: Special) -> Option<Operand> {
    let halves = [GRID_WORKSPACE >> 32, GRID_WORKSPACE & u64::from(u32::MAX)];
    GRID_BARRIER.iter().position(|half| *half == special).map(|half| halves[half].to_operand())
}
