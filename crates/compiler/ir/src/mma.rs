//! `mma.sync` on floating-point tiles: D = A × B + C, where A is 16 × K and B is K × 8.
//!
//! Lane `4 g + t` holds, with P elements in a register:
//!
//! | Of | In | The element at |
//! | --- | --- | --- |
//! | A | register `r`, part `p` | row `g + 8 (r % 2)`, column `P t + p + 4 P (r / 2)` |
//! | B | register `r`, part `p` | row `P t + p + 4 P r`, column `g` |
//! | C and D | element `e` | row `g + 8 (e / 2)`, column `2 t + e % 2` |

use crate::{Instruction, Opcode, Qualifier, Type};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mma {
    /// The terms of each dot product.
    pub k: u32,
    /// `F16`, `BF16` or `TF32`.
    pub input: Type,
    /// `F32` or `F16`.
    pub accumulator: Type,
}

impl Mma {
    /// `None` for any other instruction, and for sparse, integer, 8-bit and 64-bit ones.
    pub fn of(instruction: &Instruction) -> Option<Mma> {
        use Type::*;
        let (Opcode::Mma, Some([16, 8, k])) = (instruction.opcode, instruction.shape()) else {
            return None;
        };
        let [accumulator, input, b, c] = instruction.types().collect::<Vec<_>>().try_into().ok()?;
        let known = matches!(
            (k, input, accumulator),
            (8 | 16, F16, F16 | F32) | (8 | 16, BF16, F32) | (4 | 8, TF32, F32)
        );
        let dense = !instruction.has_any(&[Qualifier::Sp, Qualifier::SpOrdered]);
        (known && dense && (b, c) == (input, accumulator)).then_some(Mma { k, input, accumulator })
    }

    /// How many input elements one register holds.
    pub fn packing(self) -> u32 {
        32 / self.input.bits()
    }

    /// The bits of an input element's sign, exponent and mantissa. `TF32` uses 19 of its 32.
    pub fn width(self) -> u32 {
        if self.input == Type::TF32 { 19 } else { 16 }
    }

    /// How many registers a lane has of A, of B, and of C or D.
    pub fn registers(self) -> [usize; 3] {
        let b = (self.k / (4 * self.packing())) as usize;
        [2 * b, b, self.accumulator.bytes() as usize]
    }
}
