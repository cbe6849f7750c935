//! The kernel's side of the protection `range`: checks the accumulators of tensor cores against a
//! bound.
//!
//! A NaN, an infinity or a huge term stays in a sum. So an accumulator is checked only where
//! something other than the next multiplication reads it. Those that aren't finite are counted
//! apart, so that a program's own infinity hides no other sum.
//!
//! If a sum is above the bound, the host runs the launch again, which needs the memory that the
//! first run has read. The host saves only what it expects to be overwritten. So each access is
//! also checked against that expectation, and one that breaks it has *strayed*. A tuned kernel has
//! neither registers nor instructions to spare, so a thread keeps only its lowest load address and
//! its highest store address, in *units* of 256 bytes, which fit 32 bits.

use crate::Prepared;
use crate::address_units::{UNIT_BITS, unit};
use crate::word_struct::word_struct;
use std::collections::HashMap;
use warpguard_device::layout::RANGE_REPORT;
use warpguard_ir::{AccessKind, Base, Builder, Flow, Function, Instruction, Mma, Operand, Origin};
use warpguard_ir::{Qualifier, Reg, Statement, ToOperand, Type, op, unless, when};

word_struct! {
    /// What lies at `layout::RANGE_REPORT`. The kernel writes the first three.
    RangeReport, Field {
        /// The largest finite magnitude of an accumulator, as the bits of an `f32`, if that is
        /// above the bound.
        peak Peak,
        /// How often it met a NaN or an infinity.
        unbounded Unbounded,
        /// Not 0 if an access broke the expectation.
        strayed Strayed,
        /// The bound, as the bits of an `f32`.
        bound Bound,
        /// The host's expectation: all stores go to the first `written` bytes from `start`, and no
        /// load to the first `unread`.
        start Start,
        written Written,
        unread Unread,
    }
}

const INFINITY: u32 = f32::INFINITY.to_bits();
/// The thread's share of the report's fields of these names.
const PEAK: Reg = Reg::reserved("range_peak", Type::B32);
const UNBOUNDED: Reg = Reg::reserved("range_unbounded", Type::B32);
const BOUND: Reg = Reg::reserved("range_bound", Type::B32);
/// The negated unit of the report's `start`, and the lowest load and highest store in units from there.
const START: Reg = Reg::reserved("range_start", Type::B32);
const LOWEST_LOAD: Reg = Reg::reserved("range_lowest_load", Type::B32);
const HIGHEST_STORE: Reg = Reg::reserved("range_highest_store", Type::B32);
/// The report's address.
const REPORT: Reg = Reg::reserved("range_report", Type::B64);

/// `None` if the kernel has no accumulator. With `clamp`, accumulators are also kept within the bound.
pub fn check_ranges(prepared: &Prepared, clamp: bool) -> Option<Prepared> {
    prepared.instructions().find_map(Mma::of)?;
    let mut module = prepared.clone().into_module();
    module.functions.iter_mut().for_each(|function| rewrite(function, clamp));
    Some(Prepared::new(module))
}

/// The registers that may hold a result of `mma`, each with that result's type.
fn accumulators(function: &Function) -> HashMap<Reg, Type> {
    let mut sums = HashMap::new();
    for instruction in function.instructions() {
        if let Some(form) = Mma::of(instruction) {
            sums.extend(instruction.writes().into_iter().map(|reg| (reg, form.accumulator)));
        }
    }
    let moves: Vec<_> = function.instructions().filter_map(Instruction::as_register_move).collect();
    loop {
        let known = sums.len();
        for (to, from) in &moves {
            sums.get(from).copied().inspect(|ty| _ = sums.insert(*to, *ty));
        }
        if sums.len() == known {
            return sums;
        }
    }
}

fn rewrite(function: &mut Function, clamp: bool) {
    let (mut code, sums) = (Builder::new("range", function), accumulators(function));
    for (reg, first) in [(PEAK, 0), (UNBOUNDED, 0), (HIGHEST_STORE, 0), (LOWEST_LOAD, -1)] {
        code.push(op!(Mov.B32, reg, first));
    }
    code.push(op!(Mov.B64, REPORT, RANGE_REPORT));
    if clamp {
        code.push(op!(Ld.Global.B32, BOUND, Field::Bound.at(REPORT)));
    }
    let start = code.compute(op!(Ld.Global.B64, Field::Start.at(REPORT)));
    let start = unit(&mut code, start);
    code.push(op!(Neg.S32, START, start));
    for statement in std::mem::take(&mut function.body) {
        if let Statement::Instruction(instruction) = &statement {
            code.origin = instruction.origin;
            let mut leaving = used_outside_sums(instruction);
            leaving.retain(|reg| sums.contains_key(reg));
            // The checks are fault sites, and stored fault IDs count them in this order.
            leaving.sort_by_key(|reg| function.register_name(*reg));
            leaving.dedup();
            leaving.iter().for_each(|reg| check(&mut code, instruction, *reg, sums[reg], clamp));
            if !clamp {
                note_access(&mut code, instruction);
            }
            if matches!(instruction.effects().flow, Flow::Return | Flow::Exit | Flow::Call) {
                report(&mut code);
            }
        }
        code.keep(statement);
    }
    code.origin = Origin::Added;
    report(&mut code);
    code.finish(function);
}

/// The registers that an instruction reads other than to move them or to go on accumulating in them.
fn used_outside_sums(instruction: &Instruction) -> Vec<Reg> {
    match Mma::of(instruction) {
        Some(_) => instruction.inputs().iter().take(2).flat_map(Operand::registers).collect(),
        None if instruction.as_register_move().is_some() => Vec::new(),
        None => instruction.reads(),
    }
}

/// Checks an accumulator of type `ty` before `user` reads it.
fn check(code: &mut Builder, user: &Instruction, accumulator: Reg, ty: Type, clamp: bool) {
    let halves = (ty == Type::F16).then(|| [(); 2].map(|()| code.register(Type::B16)));
    let values = match halves {
        Some(halves) => {
            code.push(op!(Mov.B32, Operand::vector(halves), accumulator));
            halves.map(|half| code.compute(op!(Cvt.F32.F16, half))).into()
        }
        None => vec![code.compute(op!(Mov.B32, accumulator))],
    };
    for value in &values {
        let size = code.compute(op!(Abs.F32, value));
        let limit = code.compute(op!(Mov.B32, INFINITY));
        let finite = code.compute(op!(Setp.Lt.F32, size, limit));
        let [known, other] =
            [when(finite), unless(finite)].map(|case| code.both(case, user.predicate));
        code.push_if(known, op!(Max.F32, PEAK, PEAK, size));
        code.push_if(other, op!(Add.U32, UNBOUNDED, UNBOUNDED, 1));
        if clamp {
            let beyond = code.compute(op!(Setp.Gtu.F32, size, BOUND));
            code.push_if(when(beyond), op!(Copysign.F32, value, value, BOUND));
        }
    }
    if clamp {
        halves
            .iter()
            .flatten()
            .zip(&values)
            .for_each(|(half, value)| code.push(op!(Cvt.Rz.F16.F32, half, value)));
        let clamped = halves.map_or(values[0].to_operand(), Operand::vector);
        code.push_if(user.predicate, op!(Mov.B32, accumulator, clamped));
    }
}

/// Updates the thread's lowest load and highest store. An address below the start wraps round to a
/// high unit, which is right for both.
fn note_access(code: &mut Builder, instruction: &Instruction) {
    let Some(access) = instruction.global_access() else { return };
    let address = match access.address.base {
        // All variables that are left are shared or local.
        Base::Variable(_) => return,
        Base::Reg(base) => code.compute(op!(Add.S64, base, access.address.offset)),
        Base::Zero => code.compute(op!(Mov.B64, access.address.offset)),
    };
    let place = unit(code, address);
    let within = code.compute(op!(Add.U32, place, START));
    let is_global = access.space.is_none().then(|| code.compute(op!(Isspacep.Global, address)));
    let is_made = code.both(is_global.map(when), instruction.predicate);
    if access.writes() {
        code.push_if(is_made, op!(Max.U32, HIGHEST_STORE, HIGHEST_STORE, within));
    }
    if access.kind != AccessKind::Write {
        code.push_if(is_made, op!(Min.U32, LOWEST_LOAD, LOWEST_LOAD, within));
    }
}

/// Adds what the thread has found to the report.
fn report(code: &mut Builder) {
    let bound = code.compute(op!(Ld.Global.B32, Field::Bound.at(REPORT)));
    let beyond = code.compute(op!(Setp.Gt.U32, PEAK, bound));
    code.push_if(when(beyond), op!(Red.Global.Max.U32, Field::Peak.at(REPORT), PEAK));
    let any = code.compute(op!(Setp.Ne.U32, UNBOUNDED, 0));
    code.push_if(when(any), op!(Red.Global.Add.U32, Field::Unbounded.at(REPORT), UNBOUNDED));
    code.push(op!(Mov.B32, UNBOUNDED, 0));
    for (place, relation, len) in [
        (HIGHEST_STORE, Qualifier::Ge, Field::Written),
        (LOWEST_LOAD, Qualifier::Lt, Field::Unread),
    ] {
        let bytes = code.compute(op!(Mul.Wide.U32, place, 1 << UNIT_BITS));
        let len = code.compute(op!(Ld.Global.B64, len.at(REPORT)));
        let has_strayed = code.compute(op!(Setp[relation].U64, bytes, len));
        code.push_if(when(has_strayed), op!(Red.Global.Or.B32, Field::Strayed.at(REPORT), 1));
    }
}
