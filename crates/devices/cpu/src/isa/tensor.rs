//! Decodes `mma.sync`. Its arithmetic is in [`crate::exec::tensor`].

use super::{Decoder, Result};
use crate::exec::tensor::{OPERANDS, pack};
use crate::program::{Action, Class, Collective};
use warpguard_ir::{Instruction, Mma, Type};

impl Decoder<'_> {
    pub(super) fn multiply_tiles(&mut self) -> Result {
        let form = Mma::of(&Instruction::from_mnemonic(&self.instruction.mnemonic()))
            .ok_or("it is supported only as m16n8, dense, for f16, bf16 and tf32")?;
        for word in ["sync", "aligned", "row", "col", &format!("m16n8k{}", form.k)] {
            self.required(&[word])?;
        }
        self.modifiers.retain(|modifier| Type::from_name(modifier).is_none());
        let everyone = self.constant(Class::Word, u32::MAX.into());
        self.emit(Action::Collective(Collective::Sync), &[everyone]);
        let sum = if form.accumulator == Type::F32 { Type::F32 } else { Type::B32 };
        let (counts, types) = (form.registers(), [Type::B32, Type::B32, sum]);
        for operand in 0..3 {
            let registers = self.elements(operand + 1, counts[operand])?;
            let slots = registers.iter().map(|register| self.value(register, types[operand]));
            let slots = slots.collect::<Result<Vec<_>>>()?;
            let stage = Action::Vector(self.extensions.stage());
            self.emit(stage, &slots).immediate = OPERANDS[operand] as i64;
        }
        let multiply = Action::Vector(self.extensions.multiply_tiles());
        self.emit(multiply, &[]).immediate = pack(form, self.symbols.tensor_cores);
        for (result, place) in self.elements(0, counts[2])?.iter().zip(OPERANDS[2] as i64..) {
            let unstage = Action::Vector(self.extensions.unstage());
            let value = self.produce_with(unstage, Class::Word, &[], place);
            self.assign(result, sum, value)?;
        }
        Ok(())
    }
}
