//! Decodes `atom` and `red`.

use super::access::SCOPES;
use super::float::{self, format_of};
use super::{Decoder, Result, integer_value};
use crate::program::{Action, AddressSpace, Atomic, Class, Slot, Update};
use crate::softfloat::Rounding;
use warpguard_ptx::{Opcode, Type};

impl Decoder<'_> {
    pub(super) fn atomic(&mut self, opcode: Opcode) -> Result {
        use Type::*;
        if self.instruction.has("b128") {
            return Err("`.b128` isn't supported here".into());
        }
        let types = [B16, B32, B64, U32, U64, S32, S64, F16, F16x2, BF16, BF16x2, F32, F64];
        let (ty, count) = self.vector_type(&types)?;
        let operation = if ty.is_float() {
            self.required(if ty.is_half() { &["add", "min", "max"] } else { &["add"] })?
        } else {
            self.required(&["add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas"])?
        };
        if ty.is_half() {
            self.required(&["noftz"])?;
        }
        self.optional(&["relaxed", "acquire", "release", "acq_rel"]);
        self.optional(SCOPES);

        let first = usize::from(opcode == Opcode::Atom);
        let targets = if first == 1 { self.elements(0, count)? } else { Vec::new() };
        let address = self.address(first, &targets)?;
        let mut values = Vec::new();
        for source in self.elements(first + 1, count)? {
            let value = self.value(&source, ty)?;
            values.push(if count > 1 { self.duplicate(value) } else { value });
        }
        let swap = if operation == "cas" { self.input(first + 2, ty)? } else { Slot::ZERO };
        self.cache_hints(self.operands_taken)?;

        let results = &self.instruction.operands[..first];
        let mut names = results.iter().flat_map(|result| result.names());
        if names.any(|name| self.read.contains(name)) || self.returns_a_register() {
            self.mark_polling(address.space);
        }
        let commutes = !ty.is_float() && !["inc", "dec", "exch", "cas"].contains(&operation);
        self.body.ordered |= !commutes && address.space != AddressSpace::Shared;
        for (index, value) in values.into_iter().enumerate() {
            let action = Action::Atomic(Box::new(Atomic {
                size: ty.bytes(),
                update: update(operation, ty),
            }));
            let access = address.access(ty, index, count);
            let old =
                self.produce_with(action, Class::of(ty), &[address.base, value, swap], access);
            if let Some(target) = targets.get(index) {
                self.assign(target, ty, old)?;
            }
        }
        Ok(())
    }
}

fn update(operation: &str, ty: Type) -> Update {
    if ty.is_float() {
        return float_update(operation, ty);
    }
    let number = move |bits| integer_value(ty, bits);
    match operation {
        "add" => Box::new(|old, [b, _], _| old.wrapping_add(b)),
        "and" => Box::new(|old, [b, _], _| old & b),
        "or" => Box::new(|old, [b, _], _| old | b),
        "xor" => Box::new(|old, [b, _], _| old ^ b),
        "min" => Box::new(move |old, [b, _], _| number(old).min(number(b)) as u64),
        "max" => Box::new(move |old, [b, _], _| number(old).max(number(b)) as u64),
        "inc" => Box::new(|old, [b, _], _| if old >= b { 0 } else { old + 1 }),
        "dec" => Box::new(|old, [b, _], _| if old == 0 || old > b { b } else { old - 1 }),
        "exch" => Box::new(|_, [b, _], _| b),
        _ => Box::new(move |old, [b, c], _| if number(old) == number(b) { c } else { old }),
    }
}

fn float_update(operation: &str, ty: Type) -> Update {
    let format = format_of(ty);
    let add = move |a, b| format.round(format.value(a) + format.value(b), Rounding::Nearest);
    let extreme = (operation != "add").then_some(operation == "max");
    let half =
        move |a, b| extreme.map_or_else(|| add(a, b), |max| float::extreme(format, a, b, max));
    match ty {
        // The adder in the L2 cache passes a signalling NaN on as it is.
        Type::F64 => Box::new(|old, [b, _], global| {
            let (old, b) = (f64::from_bits(old), f64::from_bits(b));
            let nan = [b, old].into_iter().find(|x| global && x.is_nan());
            nan.unwrap_or(float::propagate(old + b, [old, b])).to_bits()
        }),
        // It also flushes subnormal numbers.
        Type::F32 => Box::new(move |old, [b, _], global| match global {
            true => format.flush(add(format.flush(old), format.flush(b))),
            false => add(old, b),
        }),
        Type::F16 | Type::BF16 => Box::new(move |old, [b, _], _| half(old, b)),
        _ => Box::new(move |old, [b, _], _| half(old, b) | half(old >> 16, b >> 16) << 16),
    }
}
