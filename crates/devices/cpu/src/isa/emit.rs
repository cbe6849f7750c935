//! Emits operations. Each puts its result in a new register, and runs under the current
//! instruction's predicate.
//!
//! Operations reach registers without checks, so this is where the classes of operands are checked
//! against the code that will read them.

use super::Decoder;
use crate::exec::vector::TruthTable;
use crate::exec::{Handler, Lane};
use crate::machine::{LANES, lanes};
use crate::program::{Action, Class, Op, Scalar, Slot};
use warpguard_ptx::Type;

impl Decoder<'_> {
    pub(super) fn temporary(&mut self, class: Class) -> Slot {
        self.register_count += 1;
        Slot::register(Slot::RESERVED + 4 * self.register_count, class)
    }

    pub(super) fn constant(&mut self, class: Class, value: u64) -> Slot {
        self.pool.value(class, value)
    }

    /// An operation with no result.
    pub(super) fn emit(&mut self, action: Action, inputs: &[Slot]) -> &mut Op {
        let mut op = Op::new(action, self.instruction.line);
        (op.predicate, op.flip) = self.predicate;
        op.inputs[..inputs.len()].copy_from_slice(inputs);
        self.fresh = None;
        self.body.code.push_mut(op)
    }

    /// An operation whose result goes into a new register of this class, which is returned.
    pub(super) fn produce(&mut self, action: Action, class: Class, inputs: &[Slot]) -> Slot {
        self.produce_with(action, class, inputs, 0)
    }

    pub(super) fn produce_with(
        &mut self,
        action: Action,
        class: Class,
        inputs: &[Slot],
        immediate: i64,
    ) -> Slot {
        let result = self.temporary(class);
        let op = self.emit(action, inputs);
        (op.outputs[0], op.immediate) = (result, immediate);
        self.fresh = Some(result);
        result
    }

    fn vector(
        &mut self,
        handler: Handler,
        class: Class,
        inputs: [Slot; 3],
        expected: [Class; 3],
        immediate: i64,
    ) -> Slot {
        assert_eq!(inputs.map(Slot::class), expected, "{}", self.instruction);
        self.produce_with(Action::Vector(handler), class, &inputs, immediate)
    }

    /// Vector code for a function that captures nothing.
    pub(super) fn map3<A: Lane, B: Lane, C: Lane, D: Lane>(
        &mut self,
        inputs: [Slot; 3],
        f: impl Fn(A, B, C) -> D + Copy,
    ) -> Slot {
        self.vector(self.extensions.map(f), D::CLASS, inputs, [A::CLASS, B::CLASS, C::CLASS], 0)
    }

    pub(super) fn map2<A: Lane, B: Lane, D: Lane>(
        &mut self,
        [a, b]: [Slot; 2],
        f: impl Fn(A, B) -> D + Copy,
    ) -> Slot {
        self.map3(
            [a, b, Slot::ZERO],
            #[inline(always)]
            move |a, b, _: u32| f(a, b),
        )
    }

    pub(super) fn map1<A: Lane, D: Lane>(&mut self, a: Slot, f: impl Fn(A) -> D + Copy) -> Slot {
        self.map3(
            [a, Slot::ZERO, Slot::ZERO],
            #[inline(always)]
            move |a, _: u32, _: u32| f(a),
        )
    }

    /// A call of `f` for each active lane. Missing inputs are zero.
    pub(super) fn scalar(
        &mut self,
        class: Class,
        inputs: &[Slot],
        f: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Slot {
        let scalar = Scalar(Box::new(move |[a, b, c, d], on| {
            let mut results = [0; LANES];
            for lane in lanes(on) {
                results[lane] = f([a[lane], b[lane], c[lane], d[lane]]);
            }
            results
        }));
        self.produce(Action::Scalar(Box::new(scalar)), class, inputs)
    }

    /// `table(f(a, b), c)`
    pub(super) fn test<T: Lane>(
        &mut self,
        inputs: [Slot; 3],
        table: TruthTable,
        f: impl Fn(T, T) -> bool + Copy,
    ) -> Slot {
        let expected = [T::CLASS, T::CLASS, Class::Pred];
        self.vector(self.extensions.compare(f), Class::Pred, inputs, expected, table.0)
    }

    pub(super) fn combine(&mut self, [a, b]: [Slot; 2], table: TruthTable) -> Slot {
        let inputs = [a, b, Slot::TRUE];
        self.vector(self.extensions.logic(), Class::Pred, inputs, [Class::Pred; 3], table.0)
    }

    /// `if c { a } else { b }`, where `a` isn't a predicate.
    pub(super) fn select(&mut self, [a, b, c]: [Slot; 3]) -> Slot {
        let (handler, class) = match a.class() {
            Class::Wide => (self.extensions.select::<u64>(), Class::Wide),
            _ => (self.extensions.select::<u32>(), Class::Word),
        };
        self.vector(handler, class, [a, b, c], [class, class, Class::Pred], 0)
    }

    /// A copy, which later writes of the original don't change.
    pub(super) fn duplicate(&mut self, value: Slot) -> Slot {
        self.body.copies.push(self.body.code.len());
        match value.class() {
            Class::Pred => self.combine([value, value], TruthTable::of(|a, _| a)),
            Class::Word => self.map1(value, |x: u32| x),
            Class::Wide => self.map1(value, |x: u64| x),
        }
    }

    /// Writes `value` to a register. If the latest operation made the value, it is changed to write
    /// there directly, so `value` can't be used again.
    pub(super) fn copy_to(&mut self, register: Slot, value: Slot) {
        assert!(register.class() == value.class() && !register.is_constant());
        if self.fresh != Some(value) {
            self.duplicate(value);
        }
        self.body.code.last_mut().expect("an operation made the value").outputs[0] = register;
        self.fresh = None;
    }

    /// A value of type `ty` in all the bits of `class`, cut or extended as its sign demands.
    pub(super) fn resize(&mut self, value: Slot, ty: Type, class: Class) -> Slot {
        let word = match (ty.bits(), ty.is_signed()) {
            (1, _) => return value,
            (64, _) if class == Class::Wide => return value,
            (64, _) => return self.map1(value, |x: u64| x as u32),
            (8, false) => self.map1(value, |x: u8| x),
            (8, true) => self.map1(value, |x: i8| x),
            (16, false) => self.map1(value, |x: u16| x),
            (16, true) => self.map1(value, |x: i16| x),
            _ => value,
        };
        match class {
            Class::Wide if ty.is_signed() => self.map1(word, |x: i32| i64::from(x)),
            Class::Wide => self.map1(word, |x: u32| u64::from(x)),
            _ => word,
        }
    }
}
