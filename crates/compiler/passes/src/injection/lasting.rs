//! What changes in a build whose faults last: one lane of one SM is broken for one opcode.
//!
//! The kernel's parameters then name an SM in place of a block, a lane in place of a thread, and an
//! [opcode](Site::opcode) in place of a count. A thread counts nothing. It sets a bit for each
//! opcode that it runs, and at its end it adds those bits to a table of what ran where, the census.

use super::{COUNT, PLACE, Site};
use crate::sandbox::{ControlField, Emitter, Identity, Param, control};
use warpguard_device::layout;
use warpguard_device::pages::mix;
use warpguard_ir::{Builder, Instruction, Operand, Predicate, Reg, Special, ToOperand, Type};
use warpguard_ir::{at, op, when};

/// For each SM and each of its lanes, a word with the [bits](Site::census_bit) of the opcodes that ran there.
pub const CENSUS: u64 = layout::CONTROL + 4096;
pub const CENSUS_WORDS: u64 = 1024 * 32;

impl Site {
    /// A hash of the mnemonic and the widths, which is never 0. Fault IDs depend on it.
    pub fn opcode(&self) -> u32 {
        let parts = self.instruction.bytes().map(u32::from).chain(self.widths.iter().copied());
        (parts.fold(0, |hash, part| mix(hash, part.into())) as u32).max(1)
    }

    pub fn census_bit(opcode: u32) -> u64 {
        1 << (opcode % 64)
    }
}

/// The SM as the block, and the lane as one of its 32 threads.
pub fn identify_lane(code: &mut Builder) -> Identity {
    let parts = [Special::Smid.to_operand(), Special::Laneid.to_operand(), Operand::Int(32)];
    let [block, thread, threads] = parts.map(|part| {
        let narrow = code.compute(op!(Mov.U32, part));
        code.compute(op!(Cvt.U64.U32, narrow))
    });
    Identity { block, thread, threads }
}

/// Notes that the opcode runs where `predicate` holds, and returns it in a register. [`COUNT`]
/// holds the thread's bits for the census.
pub fn note_opcode(code: &mut Builder, opcode: u32, predicate: Option<Predicate>) -> Reg {
    code.push_if(predicate, op!(Or.B64, COUNT, COUNT, Site::census_bit(opcode)));
    code.compute(op!(Mov.B64, u64::from(opcode)))
}

/// Returns the instruction that reports a hit at `site`. Many threads are hit in many launches. The
/// host ranks launches through [`Param::Epoch`], and the report with the greatest stays.
pub fn report_site(emitter: &mut Emitter, site: Reg) -> Instruction {
    let epoch = emitter.parameter(Param::Epoch, Type::B32);
    let both = emitter.code.compute(op!(Mov.B64, Operand::vector([site, epoch])));
    op!(Red.Global.Max.U64, control(ControlField::Site), both)
}

/// Adds the thread's opcodes to the census, where `tallies` holds. Its count is then 1 if it has met any site.
pub fn report_opcodes(code: &mut Builder, tallies: Reg) {
    let word = code.compute(op!(And.B64, PLACE, CENSUS_WORDS - 1));
    let word = code.compute(op!(Mad.Lo.U64, word, 8, CENSUS));
    code.push_if(when(tallies), op!(Red.Global.Or.B64, at(word, 0), COUNT));
    code.push(op!(Min.U64, COUNT, COUNT, 1));
}
