//! Emits *hooks*: the code at an instruction that counts a fault site, and corrupts a value if this
//! is the chosen one.
//!
//! Each thread counts the sites that it passes, and the fault hits when the count reaches the
//! target in the kernel's parameters. Every fault model is a pair of masks: a value becomes `value
//! & keep ^ flip`.

use super::{COUNT, Injection, Site, TARGET, lasting};
use crate::sandbox::{ControlField, Emitter, Param, control};
use warpguard_ir::Type::{B16, B32, B64};
use warpguard_ir::{Builder, Instruction, Predicate, Refusal, Reg, Type, op, when};

/// The number of the site at which this function has injected the fault, plus 1, or 0. A store at each site would
/// make `ptxas` take three times as long, so the hit is kept in registers until the thread leaves the function.
const HIT_SITE: Reg = Reg::reserved("fault_site", B32);
/// The value before the fault, in the register of its width. The others stay 0.
const BEFORE_16: Reg = Reg::reserved("fault_before_short", B16);
pub const BEFORE_32: Reg = Reg::reserved("fault_before_word", B32);
const BEFORE_64: Reg = Reg::reserved("fault_before_long", B64);

/// A fault makes a value `value & keep ^ flip`. Each width has its own masks, and a predicate counts as 32 bits.
const KEEP_16: Reg = Reg::reserved("fault_keep_short", B16);
const KEEP_32: Reg = Reg::reserved("fault_keep_word", B32);
const KEEP_64: Reg = Reg::reserved("fault_keep_long", B64);
const FLIP_1: Reg = Reg::reserved("fault_flip_predicate", B32);
const FLIP_16: Reg = Reg::reserved("fault_flip_short", B16);
const FLIP_32: Reg = Reg::reserved("fault_flip_word", B32);
const FLIP_64: Reg = Reg::reserved("fault_flip_long", B64);
pub const HELD_MASKS: [(Param, Reg); 7] = [
    (Param::Keep, KEEP_16),
    (Param::Keep, KEEP_32),
    (Param::Keep, KEEP_64),
    (Param::Flip1, FLIP_1),
    (Param::Flip16, FLIP_16),
    (Param::Flip32, FLIP_32),
    (Param::Flip64, FLIP_64),
];

/// The truth table with which `lop3` computes `a & b ^ c`.
pub const AND_XOR: u32 = 0xF0 & 0xCC ^ 0xAA;

/// Notes that this function has not injected the fault yet.
pub fn clear_hit(code: &mut Builder) {
    [BEFORE_16, BEFORE_32, BEFORE_64, HIT_SITE]
        .into_iter()
        .for_each(|reg| code.clear_if(None, reg));
}

impl Injection {
    /// Writes the site and the earlier value to the control block, if this function has injected the fault.
    pub(super) fn report_hit(&self, emitter: &mut Emitter) {
        let has_hit = emitter.code.compute(op!(Setp.Ne.U32, HIT_SITE, 0));
        let mut before = BEFORE_64;
        for narrow in [BEFORE_16, BEFORE_32] {
            let wide = emitter.code.compute(op!(Cvt.U64[Type::unsigned(narrow.bits())], narrow));
            before = emitter.code.compute(op!(Or.B64, before, wide));
        }
        let report_site = match self.is_lasting() {
            true => lasting::report_site(emitter, HIT_SITE),
            false => op!(St.Global.U32, control(ControlField::Site), HIT_SITE),
        };
        emitter.code.push_if(when(has_hit), report_site);
        emitter
            .code
            .push_if(when(has_hit), op!(St.Global.U64, control(ControlField::Before), before));
    }

    /// Makes `instruction` a site at which one of `values` may be hit. `predicate` holds where it has run.
    pub(super) fn hook(
        &self,
        emitter: &mut Emitter,
        instruction: &Instruction,
        predicate: Option<Predicate>,
        values: &[Reg],
    ) -> Result<(), Refusal> {
        if values.is_empty() {
            return Ok(());
        }
        let widths = values.iter().map(|value| value.bits()).collect();
        let is_hit = self.count_site(emitter, instruction, predicate, widths);
        if let [value] = values {
            return corrupt(&mut emitter.code, is_hit, *value, instruction);
        }
        let (pick, code) = (emitter.parameter(Param::Pick, B32), &mut emitter.code);
        let pick = code.compute(op!(Rem.U32, pick, values.len()));
        values.iter().enumerate().try_for_each(|(index, value)| {
            let is_picked = code.compute(op!(Setp.Eq.And.U32, pick, index, is_hit));
            corrupt(code, is_picked, *value, instruction)
        })
    }

    /// Adds a site to the list, counts the thread's pass through it, and returns whether the fault hits now.
    pub(super) fn count_site(
        &self,
        emitter: &mut Emitter,
        instruction: &Instruction,
        predicate: Option<Predicate>,
        widths: Vec<u32>,
    ) -> Reg {
        let (site, code) = (Site::new(emitter.module, instruction, widths), &mut emitter.code);
        let here = if self.is_lasting() {
            lasting::note_opcode(code, site.opcode(), predicate)
        } else {
            code.push_if(predicate, op!(Add.S64, COUNT, COUNT, 1));
            COUNT
        };
        let is_hit = code.compute(match predicate {
            Some(predicate) => op!(Setp.Eq.And.S64, here, TARGET, predicate),
            None => op!(Setp.Eq.S64, here, TARGET),
        });
        let mut sites = self.sites.borrow_mut();
        sites.push(site);
        code.push_if(when(is_hit), op!(Mov.B32, HIT_SITE, sites.len()));
        is_hit
    }
}

fn corrupt(
    code: &mut Builder,
    is_hit: Reg,
    target: Reg,
    instruction: &Instruction,
) -> Result<(), Refusal> {
    let [before, keep, flip] = match target.bits() {
        1 => [BEFORE_32, KEEP_32, FLIP_1],
        16 => [BEFORE_16, KEEP_16, FLIP_16],
        32 => [BEFORE_32, KEEP_32, FLIP_32],
        64 => [BEFORE_64, KEEP_64, FLIP_64],
        _ => return Err(Refusal::of(instruction, "writes an 8-bit register")),
    };
    let (is_predicate, ty, hit) = (target.ty == Type::Pred, before.ty, when(is_hit));
    let value = if is_predicate { code.compute(op!(Selp.B32, 1, 0, target)) } else { target };
    code.push_if(hit, op!(Mov[ty], before, value));
    if ty == B32 {
        code.push_if(hit, op!(Lop3.B32, value, value, keep, flip, AND_XOR));
    } else {
        code.push_if(hit, op!(And[ty], value, value, keep));
        code.push_if(hit, op!(Xor[ty], value, value, flip));
    }
    if is_predicate {
        code.push_if(hit, op!(Setp.Ne.U32, target, value, 0));
    }
    Ok(())
}
