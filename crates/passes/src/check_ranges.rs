//! Holds the accumulators of tensor cores against a bound.
//!
//! A NaN, an infinity or a huge term stays in a sum. So an accumulator is only looked at where it leaves
//! the chain of multiplications. Those that aren't finite are counted apart, so that a program's own
//! infinity hides no other sum.
//!
//! A second run needs the memory that the first has read. The host saves only what it expects to be
//! overwritten, so each access is also held against that expectation. A tuned kernel has neither registers
//! nor instructions to spare, so a thread only keeps the nearest of its loads and the furthest of its
//! stores, in units that fit 32 bits.

use crate::build::{Arg, Code, op, unless, when};
use crate::extract::definitions_mut;
use crate::fold_parameters::plain_move;
use crate::replicate::{accesses, names_a_variable};
use crate::words::words;
use std::collections::{BTreeSet, HashMap};
use warpguard_device::ALIGN;
use warpguard_device::layout::{BASE, END, RANGE_REPORT};
use warpguard_ptx::analysis::Declarations;
use warpguard_ptx::{Function, Instruction, Mma, Module, Opcode, Operand, Statement, Type};

words! {
    /// What lies at `layout::RANGE_REPORT`. The kernel writes the first three.
    RangeReport, Field {
        /// The bits of the largest finite size, if that is above the bound.
        peak Peak,
        /// How often it met a NaN or an infinity.
        unbounded Unbounded,
        /// Not 0 if an access broke the expectation.
        strayed Strayed,
        /// The bits of an `f32`.
        bound Bound,
        /// All stores go to the first `written` bytes from `start`, and no load to the first `unread`.
        start Start,
        written Written,
        unread Unread,
    }
}

const INFINITY: u32 = f32::INFINITY.to_bits();
const PEAK: &str = "%range_peak";
const UNBOUNDED: &str = "%range_unbounded";
const BOUND: &str = "%range_bound";
const START: &str = "%range_start";
const NEAREST: &str = "%range_nearest";
const FURTHEST: &str = "%range_furthest";
/// No two buffers share a unit, and 32 bits count all units of the arena.
const UNIT_BITS: u32 = 8;
const _: () = assert!(ALIGN >= 1 << UNIT_BITS && END - BASE <= 1 << (32 + UNIT_BITS));
const REPORT: &str = "%range_report";

/// For a prepared kernel; `None` if it has no accumulator. With `clamp`, they are also kept in bounds.
pub fn check_ranges(prepared: &Module, clamp: bool) -> Option<Module> {
    let (mut module, mut any) = (prepared.clone(), false);
    for function in definitions_mut(&mut module) {
        let sums = accumulators(function);
        any |= !sums.is_empty();
        function.body = Some(check(function, &sums, clamp));
    }
    any.then_some(module)
}

fn field(own: Field) -> Operand {
    Operand::address(REPORT, own.offset() as i64)
}

/// The registers that may hold a result of `mma`, with its type.
fn accumulators(function: &Function) -> HashMap<String, Type> {
    let mut sums = HashMap::new();
    for (instruction, form) in function.instructions().filter_map(|own| Some((own, Mma::of(own)?)))
    {
        sums.extend(
            instruction.destinations().into_iter().map(|own| (own.to_owned(), form.accumulator)),
        );
    }
    let moves: Vec<_> = function.instructions().filter_map(plain_move).collect();
    loop {
        let known = sums.len();
        for (to, from) in &moves {
            sums.get(*from).copied().inspect(|ty| _ = sums.insert((*to).to_owned(), *ty));
        }
        if sums.len() == known {
            return sums;
        }
    }
}

fn check(function: &Function, sums: &HashMap<String, Type>, clamp: bool) -> Vec<Statement> {
    let (mut code, names) = (Code::new("range"), Declarations::of(function));
    for (name, first) in [(PEAK, 0), (UNBOUNDED, 0), (FURTHEST, 0), (NEAREST, -1)] {
        code.declare(Type::B32, name);
        code.push(op!("mov.b32", name, first));
    }
    [BOUND, START].into_iter().for_each(|name| code.declare(Type::B32, name));
    code.declare(Type::B64, REPORT);
    code.push(op!("mov.b64", REPORT, RANGE_REPORT));
    if clamp {
        code.push(op!("ld.global.b32", BOUND, field(Field::Bound)));
    }
    let start = code.value(Type::B64, op!("ld.global.b64", field(Field::Start)));
    let start = unit(&mut code, &start);
    code.push(op!("neg.s32", START, start));
    for statement in function.statements() {
        if let Statement::Instruction(instruction) = statement {
            code.line = (instruction.line, instruction.source);
            let read: BTreeSet<&str> = match Mma::of(instruction) {
                Some(_) => {
                    instruction.operands.iter().skip(1).take(2).flat_map(Operand::names).collect()
                }
                None if plain_move(instruction).is_some() => BTreeSet::new(),
                None => instruction.sources().into_iter().collect(),
            };
            for (name, ty) in read.into_iter().filter_map(|own| sums.get_key_value(own)) {
                look_at(&mut code, instruction, name, *ty, clamp);
            }
            if !clamp && !names_a_variable(instruction, &names) {
                watch(&mut code, instruction);
            }
            if matches!(instruction.opcode(), Opcode::Ret | Opcode::Exit | Opcode::Call) {
                report(&mut code);
            }
        }
        code.statement(statement.clone());
    }
    code.line = (0, None);
    report(&mut code);
    code.finish()
}

fn look_at(code: &mut Code, user: &Instruction, name: &str, ty: Type, clamp: bool) {
    let halves = (ty == Type::F16).then(|| [(); 2].map(|()| code.register(Type::B16)));
    let pair = halves.as_ref().map(|own| Operand::Vector(own.iter().map(Arg::operand).collect()));
    pair.as_ref().inspect(|pair| code.push(op!("mov.b32", pair, name)));
    let values = match &halves {
        Some(halves) => {
            halves.iter().map(|own| code.value(Type::B32, op!("cvt.f32.f16", own))).collect()
        }
        None => vec![code.value(Type::B32, op!("mov.b32", name))],
    };
    for value in &values {
        let size = code.value(Type::B32, op!("abs.f32", value));
        let limit = code.value(Type::B32, op!("mov.b32", INFINITY));
        let finite = code.value(Type::Pred, op!("setp.lt.f32", size, limit));
        let [known, other] =
            [when(&finite), unless(&finite)].map(|own| code.both(own, user.guard.clone()));
        code.guarded(known, op!("max.f32", PEAK, PEAK, size));
        code.guarded(other, op!("add.u32", UNBOUNDED, UNBOUNDED, 1));
        if clamp {
            let beyond = code.value(Type::Pred, op!("setp.gtu.f32", size, BOUND));
            code.guarded(when(&beyond), op!("copysign.f32", value, value, BOUND));
        }
    }
    if clamp {
        halves
            .iter()
            .flatten()
            .zip(&values)
            .for_each(|(half, value)| code.push(op!("cvt.rz.f16.f32", half, value)));
        code.guarded(user.guard.clone(), op!("mov.b32", name, pair.unwrap_or(values[0].operand())));
    }
}

fn watch(code: &mut Code, instruction: &Instruction) {
    let Some(access) = accesses(instruction) else { return };
    let Operand::Address { base, offset } = &instruction.operands[access.operand] else { return };
    let address = match base {
        Some(base) => code.value(Type::B64, op!("add.s64", base, *offset)),
        None => code.value(Type::B64, op!("mov.b64", *offset)),
    };
    let place = unit(code, &address);
    let within = code.value(Type::B32, op!("add.u32", place, START));
    let global = access.generic.then(|| code.value(Type::Pred, op!("isspacep.global", address)));
    let made = code.both(global.as_deref().and_then(when), instruction.guard.clone());
    if access.writes {
        code.guarded(made.clone(), op!("max.u32", FURTHEST, FURTHEST, within));
    }
    if instruction.opcode() != Opcode::St {
        code.guarded(made, op!("min.u32", NEAREST, NEAREST, within));
    }
}

fn unit(code: &mut Code, address: &str) -> String {
    let shifted = code.value(Type::B64, op!("shr.u64", address, UNIT_BITS));
    code.value(Type::B32, op!("cvt.u32.u64", shifted))
}

fn report(code: &mut Code) {
    let bound = code.value(Type::B32, op!("ld.global.b32", field(Field::Bound)));
    let beyond = code.value(Type::Pred, op!("setp.gt.u32", PEAK, bound));
    code.guarded(when(&beyond), op!("red.global.max.u32", field(Field::Peak), PEAK));
    let any = code.value(Type::Pred, op!("setp.ne.u32", UNBOUNDED, 0));
    code.guarded(when(&any), op!("red.global.add.u32", field(Field::Unbounded), UNBOUNDED));
    code.push(op!("mov.b32", UNBOUNDED, 0));
    for (place, relation, len) in [(FURTHEST, "ge", Field::Written), (NEAREST, "lt", Field::Unread)]
    {
        let bytes = code.value(Type::B64, op!("mul.wide.u32", place, 1 << UNIT_BITS));
        let len = code.value(Type::B64, op!("ld.global.b64", field(len)));
        let astray = code.value(Type::Pred, op!(format!("setp.{relation}.u64"), bytes, len));
        code.guarded(when(&astray), op!("red.global.or.b32", field(Field::Strayed), 1));
    }
}
