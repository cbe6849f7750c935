//! `mov`, and the conversion of addresses between state spaces.

use super::{Decoder, Result, SCALARS};
use crate::exec::vector::TruthTable;
use crate::machine::{LOCAL_WINDOW, PARAM_WINDOW, SHARED_WINDOW, WINDOW_BITS};
use crate::program::{Class, Slot};
use warpguard_ptx::{Opcode, Operand, Type};

impl Decoder<'_> {
    pub(super) fn mov(&mut self) -> Result {
        let others = [Type::Pred, Type::F16, Type::F16x2, Type::BF16, Type::BF16x2];
        let (ty, count) = self.vector_type(&[SCALARS, &others].concat())?;
        match (self.operand(0)?, self.operand(1)?) {
            _ if count > 1 => self.move_vector(ty, count),
            (Operand::Vector(parts), _) => self.unpack(ty, parts),
            (_, Operand::Vector(parts)) => {
                let part = part_type(ty, parts.len())?;
                let parts = parts.iter().map(|operand| self.value(operand, part));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                let value = self.pack(&parts, part);
                self.finish(ty, value)
            }
            (_, source) => {
                let value = self.value(source, ty)?;
                self.finish(ty, value)
            }
        }
    }

    fn move_vector(&mut self, ty: Type, count: usize) -> Result {
        let mut values = Vec::new();
        for source in self.elements(1, count)? {
            let value = self.value(&source, ty)?;
            values.push(self.duplicate(value));
        }
        let targets = self.elements(0, count)?;
        targets.iter().zip(values).try_for_each(|(target, value)| self.assign(target, ty, value))
    }

    /// One value from one, two or four parts of type `part`, the lowest first.
    pub(super) fn pack(&mut self, parts: &[Slot], part: Type) -> Slot {
        match (parts, part.bits()) {
            (&[whole], _) => whole,
            (&[a, b], 8) => self.map2([a, b], |a: u8, b: u8| u16::from(a) | u16::from(b) << 8),
            (&[a, b], 16) => self.map2([a, b], |a: u16, b: u32| u32::from(a) | b << 16),
            (&[a, b], _) => self.map2([a, b], |a: u32, b: u32| u64::from(a) | u64::from(b) << 32),
            (_, bits) => {
                let halves = [&parts[..2], &parts[2..]].map(|half| self.pack(half, part));
                self.pack(&halves, if bits == 8 { Type::B16 } else { Type::B32 })
            }
        }
    }

    /// The bits of `value` from `shift` on, in a word.
    pub(super) fn part(&mut self, value: Slot, shift: u32) -> Slot {
        let amount = self.word_of(shift);
        match value.class() {
            Class::Wide => self.map2([value, amount], |x: u64, n: u32| x.wrapping_shr(n) as u32),
            _ if shift == 0 => value,
            _ => self.map2([value, amount], u32::wrapping_shr),
        }
    }

    fn unpack(&mut self, ty: Type, targets: &[Operand]) -> Result {
        let part = part_type(ty, targets.len())?;
        let whole = self.input(1, ty)?;
        // Each part reads it, so it must stay where it is.
        self.fresh = None;
        for (target, index) in targets.iter().zip(0..) {
            if target.as_name() != Some("_") {
                let value = self.part(whole, index * part.bits());
                self.assign(target, part, value)?;
            }
        }
        Ok(())
    }

    /// `cvta` and `isspacep`
    pub(super) fn address_space(&mut self, opcode: Opcode) -> Result {
        const SHARED: [&str; 3] = ["shared", "shared::cta", "shared::cluster"];
        let spaces = [&SHARED[..], &["global", "local", "param", "param::entry", "const"]].concat();
        let space = self.required(&spaces)?;
        let window = match space {
            "local" => Some(LOCAL_WINDOW),
            "param" | "param::entry" => Some(PARAM_WINDOW),
            _ => SHARED.contains(&space).then_some(SHARED_WINDOW),
        };
        let address = self.input(1, Type::U64)?;
        if opcode == Opcode::Isspacep {
            let holds = match window {
                Some(window) => self.in_window(address, window),
                // Constants have become global memory.
                None if space == "const" => self.constant(Class::Pred, 0),
                None => {
                    let windows = [SHARED_WINDOW, LOCAL_WINDOW].map(|w| self.in_window(address, w));
                    self.combine(windows, TruthTable::of(|a, b| !a && !b))
                }
            };
            return self.finish(Type::Pred, holds);
        }
        let (to_space, ty) = (self.flag("to"), self.ty(&[Type::U64])?);
        let result = match window {
            None => address,
            Some(_) if to_space => self.map1(address, |x: u64| x & u64::from(u32::MAX)),
            Some(window) => {
                let window = self.constant(Class::Wide, window);
                self.map2([address, window], |x: u64, window: u64| x & u64::from(u32::MAX) | window)
            }
        };
        self.finish(ty, result)
    }

    fn in_window(&mut self, address: Slot, window: u64) -> Slot {
        let inputs = [address, self.constant(Class::Wide, window), Slot::TRUE];
        self.test(inputs, TruthTable::of(|a, _| a), |x: u64, window| {
            (x ^ window) >> WINDOW_BITS == 0
        })
    }
}

fn part_type(whole: Type, parts: usize) -> Result<Type> {
    match (whole.bits(), parts) {
        (_, 1) if whole != Type::Pred => Ok(whole),
        (16, 2) | (32, 4) => Ok(Type::B8),
        (32, 2) | (64, 4) => Ok(Type::B16),
        (64, 2) => Ok(Type::B32),
        _ => Err(format!("a `.{}` doesn't have {parts} parts", whole.name())),
    }
}
