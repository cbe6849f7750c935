//! Corrupts one product inside the dot product of an `mma.sync`.
//!
//! The thread that is hit picks one of its four results and a term. The warp fetches both factors,
//! rounds their product to the input format, and corrupts that. To accumulate it exactly as the device
//! would, it multiplies once more, with the faulty product and 1 in place of the factors. Only the one
//! result is taken from there.
//!
//! A *term* is one product of a dot product. The method above is that of [`Group::Mma`].
//! [`Group::MmaSubtract`] instead subtracts the right term from the finished result, and adds the
//! faulty one. [`Mma`] has the table of which lane holds which element.

use super::hook::BEFORE_32;
use super::{Group, Injection};
use crate::sandbox::{Emitter, Param};
use warpguard_ir::{Builder, Instruction, Mma, Operand, Reg, Special, ToOperand, Type, op, when};

/// Where a factor lies in the warp: the lane that holds it, and the index of its register there.
#[derive(Clone, Copy)]
struct FactorPlace {
    lane: Reg,
    register: Reg,
}

/// Returns the value of the register with this index.
fn select(code: &mut Builder, registers: &[Operand], index: Reg) -> Reg {
    let chosen = code.compute(op!(Mov.B32, registers[0]));
    for (candidate, register) in registers.iter().enumerate().skip(1) {
        let here = code.compute(op!(Setp.Eq.U32, index, candidate));
        code.push_if(when(here), op!(Mov.B32, chosen, register));
    }
    chosen
}

/// Where `holds`, sets the register with this index.
fn assign(code: &mut Builder, registers: &[Operand], index: Reg, value: Reg, holds: Reg) {
    for (candidate, register) in registers.iter().enumerate() {
        let here = code.compute(op!(Setp.Eq.And.U32, index, candidate, holds));
        code.push_if(when(here), op!(Mov.B32, register, value));
    }
}

/// Returns as an `f32` the value whose low bits are in this format.
fn widen(code: &mut Builder, bits: Reg, format: Type) -> Reg {
    match format {
        Type::F16 => {
            let half = code.compute(op!(Cvt.U16.U32, bits));
            code.compute(op!(Cvt.F32.F16, half))
        }
        Type::BF16 => code.compute(op!(Shl.B32, bits, 16)),
        Type::TF32 => code.compute(op!(Shl.B32, bits, 13)),
        _ => bits,
    }
}

/// Rounds an `f32` to this format, and returns it in the low bits.
fn narrow(code: &mut Builder, value: Reg, format: Type) -> Reg {
    match format {
        Type::F32 => value,
        Type::TF32 => {
            let rounded = code.compute(op!(Cvt.Rna.TF32.F32, value));
            code.compute(op!(Shr.U32, rounded, 13))
        }
        _ => {
            let half = code.compute(op!(Cvt.Rn[format].F32, value));
            code.compute(op!(Cvt.U32.U16, half))
        }
    }
}

impl Injection {
    /// Emits an `mma.sync` as a site of term faults. Returns `None`, and emits nothing, if it isn't one.
    pub(super) fn hook_terms(
        &self,
        emitter: &mut Emitter,
        instruction: &Instruction,
    ) -> Option<()> {
        let (selection, form) = (self.active(emitter)?, Mma::of(instruction)?);
        let is_site = selection.group.hits_terms() && instruction.origin.is_program();
        let operands = <&[Operand; 4]>::try_from(&instruction.operands[..]).ok();
        let operands = operands.filter(|_| is_site && selection.admits(form.width()))?;
        let is_hit = self.count_site(emitter, instruction, None, vec![form.width()]);
        let victims = emitter.code.compute(op!(Vote.Sync.Ballot.B32, is_hit, -1));
        let has_victim = emitter.code.compute(op!(Setp.Ne.U32, victims, 0));
        let (plain, done) = (emitter.code.skip_unless(when(has_victim)), emitter.code.label());
        let fragments = operands.each_ref().map(Operand::elements);
        corrupt_term(emitter, instruction, form, fragments, [is_hit, victims], selection.group);
        emitter.code.push(op!(Bra, done));
        emitter.code.place(plain);
        emitter.code.push(instruction.clone());
        emitter.code.place(done);
        Some(())
    }
}

/// Emits the product with one faulty term. `hit` holds in the one lane that is in the mask `victims`.
fn corrupt_term(
    emitter: &mut Emitter,
    instruction: &Instruction,
    form: Mma,
    [d, a, b, c]: [&[Operand]; 4],
    [hit, victims]: [Reg; 2],
    group: Group,
) {
    let flip = if form.input == Type::TF32 { Param::Flip19 } else { Param::Flip16 };
    let [pick, keep, flip] =
        [Param::Pick, Param::Keep, flip].map(|param| emitter.parameter(param, Type::B32));
    let (code, width) = (&mut emitter.code, form.width());
    // The two lowest bits of `pick` choose the result, and the next ones the term.
    let element = code.compute(op!(And.B32, pick, 3));
    let term = code.compute(op!(Bfe.U32, pick, 2, form.k.ilog2()));
    let (places, start) = factor_places(code, form, victims, element, term);
    let [left, right] = [(a, places[0]), (b, places[1])].map(|(registers, place)| {
        let mine = select(code, registers, place.register);
        let held = code.compute(op!(Shfl.Sync.Idx.B32, mine, place.lane, 31, -1));
        let bits = code.compute(op!(Bfe.U32, held, start, width));
        (held, widen(code, bits, form.input))
    });
    let product = code.compute(op!(Mul.Rn.F32, left.1, right.1));
    let product = narrow(code, product, form.input);
    code.push_if(when(hit), op!(Mov.B32, BEFORE_32, product));
    let faulty = code.compute(op!(And.B32, product, keep));
    code.push(op!(Xor.B32, faulty, faulty, flip));

    // The result's register, and its first bit and width there. Two `f16` share a register.
    let (index, position, size) = match form.accumulator {
        Type::F16 => {
            let part = code.compute(op!(And.B32, element, 1));
            (code.compute(op!(Shr.U32, element, 1)), code.compute(op!(Shl.B32, part, 4)), 16)
        }
        _ => (element, code.compute(op!(Mov.B32, 0)), 32),
    };
    let result = |code: &mut Builder, registers: &[Operand]| {
        let register = select(code, registers, index);
        code.compute(op!(Bfe.U32, register, position, size))
    };
    let wrong = if group == Group::Mma {
        let one = code.compute(op!(Mov.B32, 1f32.to_bits()));
        let (one, lane) =
            (narrow(code, one, form.input), code.compute(op!(Mov.U32, Special::Laneid)));
        let changes = [(a, places[0], left.0, faulty), (b, places[1], right.0, one)];
        let [a, b] = changes.map(|(registers, place, held, value)| {
            let copies: Vec<Operand> =
                registers.iter().map(|reg| code.compute(op!(Mov.B32, reg)).to_operand()).collect();
            let changed = code.compute(op!(Bfi.B32, value, held, start, width));
            let holds = code.compute(op!(Setp.Eq.U32, lane, place.lane));
            assign(code, &copies, place.register, changed, holds);
            copies
        });
        let ty = if size == 32 { Type::F32 } else { Type::B32 };
        let other: Vec<Operand> = d.iter().map(|_| code.register(ty).to_operand()).collect();
        let operands = [other.clone(), a, b, c.to_vec()].map(Operand::Vector).into();
        code.push(Instruction { operands, ..instruction.clone() });
        code.push(instruction.clone());
        result(code, &other)
    } else {
        code.push(instruction.clone());
        let right = result(code, d);
        let right = widen(code, right, form.accumulator);
        let [old, new] = [product, faulty].map(|bits| widen(code, bits, form.input));
        let sum = code.compute(op!(Sub.Rn.F32, right, old));
        code.push(op!(Add.Rn.F32, sum, sum, new));
        narrow(code, sum, form.accumulator)
    };
    let register = select(code, d, index);
    code.push(op!(Bfi.B32, register, wrong, register, position, size));
    assign(code, d, index, register, hit);
}

/// Where the factors from A and from B lie, and the bit at which both start. See [`Mma`].
fn factor_places(
    code: &mut Builder,
    form: Mma,
    victims: Reg,
    element: Reg,
    term: Reg,
) -> ([FactorPlace; 2], Reg) {
    let victim = code.compute(op!(Bfind.U32, victims));
    let shift = form.packing().ilog2();
    let (member, step) =
        (code.compute(op!(Bfe.U32, term, shift, 2)), code.compute(op!(Shr.U32, term, shift + 2)));
    let (group, upper) =
        (code.compute(op!(And.B32, victim, 28)), code.compute(op!(Shr.U32, element, 1)));
    let left = FactorPlace {
        lane: code.compute(op!(Add.U32, group, member)),
        register: code.compute(op!(Mad.Lo.U32, step, 2, upper)),
    };
    let (pair, odd) =
        (code.compute(op!(And.B32, victim, 3)), code.compute(op!(And.B32, element, 1)));
    let column = code.compute(op!(Mad.Lo.U32, pair, 2, odd));
    let right =
        FactorPlace { lane: code.compute(op!(Mad.Lo.U32, column, 4, member)), register: step };
    let part = code.compute(op!(And.B32, term, form.packing() - 1));
    ([left, right], code.compute(op!(Mad.Lo.U32, part, 16, form.input.bits() - form.width())))
}
