//! Turns a function of one lane into code for a whole warp.
//!
//! Each handler is compiled twice, for the baseline processor and for AVX2, and one of the two is
//! chosen when a kernel is decoded. Handlers compute all lanes, active or not, so the functions
//! must not panic on any input.

use super::context::{Context, ExecResult};
use super::extensions::Extensions;
use super::registers::{Bits, Lane, blend, each_lane};
use crate::program::Op;

type Code = unsafe fn(&mut Context, &Op, u32) -> ExecResult;

/// Runs an operation in the lanes of a mask.
#[derive(Clone, Copy)]
pub struct Handler(Code);

impl Handler {
    #[inline(always)]
    pub fn run(self, context: &mut Context, op: &Op, on: u32) -> ExecResult {
        // SAFETY: the code needs only extensions that `Extensions::detect` has found.
        unsafe { self.0(context, op, on) }
    }
}

impl Extensions {
    /// Compiles `body` for these extensions. It must capture nothing, and should be
    /// `#[inline(always)]`. It is given the extensions that it was compiled for, as a constant.
    pub fn handler<F>(self, _body: F) -> Handler
    where
        F: Fn(Extensions, &mut Context, &Op, u32) -> ExecResult + Copy,
    {
        #[inline(always)]
        fn body<F: Copy>() -> F {
            const { assert!(size_of::<F>() == 0) };
            // SAFETY: `F` has no bytes and is `Copy`, and `handler` was given one.
            unsafe { std::mem::zeroed() }
        }

        fn baseline<F>(context: &mut Context, op: &Op, on: u32) -> ExecResult
        where
            F: Fn(Extensions, &mut Context, &Op, u32) -> ExecResult + Copy,
        {
            body::<F>()(Extensions::NONE, context, op, on)
        }

        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
        fn avx2<F>(context: &mut Context, op: &Op, on: u32) -> ExecResult
        where
            F: Fn(Extensions, &mut Context, &Op, u32) -> ExecResult + Copy,
        {
            body::<F>()(Extensions::with_avx2(), context, op, on)
        }

        #[cfg(target_arch = "x86_64")]
        if self.has_avx2() {
            return Handler(avx2::<F>);
        }
        Handler(baseline::<F>)
    }

    /// `output = f(inputs)`
    pub fn map<A: Lane, B: Lane, C: Lane, D: Lane>(
        self,
        f: impl Fn(A, B, C) -> D + Copy,
    ) -> Handler {
        self.handler(
            #[inline(always)]
            move |_, Context { registers, .. }, op, on| {
                let [a, b, c, _] = op.inputs;
                let (a, b, c) = (registers.row(a), registers.row(b), registers.row(c));
                let result = each_lane(|l| {
                    f(A::from_lane(a[l]), B::from_lane(b[l]), C::from_lane(c[l])).to_lane()
                });
                registers.set_row(op.outputs[0], result, on);
                Ok(())
            },
        )
    }

    /// `output = table(f(a, b), c)`, where the [`TruthTable`] is the operation's immediate.
    pub fn compare<T: Lane>(self, f: impl Fn(T, T) -> bool + Copy) -> Handler {
        self.handler(
            #[inline(always)]
            move |extensions, Context { registers, .. }, op, on| {
                let [a, b, c, _] = op.inputs;
                let (a, b) = (registers.row(a), registers.row(b));
                let holds = extensions.mask_of(&each_lane(|l| {
                    let holds = f(T::from_lane(a[l]), T::from_lane(b[l]));
                    T::Bits::truncate(u64::from(holds).wrapping_neg())
                }));
                let result = TruthTable(op.immediate).apply(holds, registers.mask(c));
                registers.set_mask(op.outputs[0], result, on);
                Ok(())
            },
        )
    }

    /// `output = table(a, b)`, on predicates.
    pub fn logic(self) -> Handler {
        self.handler(
            #[inline(always)]
            |_, Context { registers, .. }, op, on| {
                let (a, b) = (registers.mask(op.inputs[0]), registers.mask(op.inputs[1]));
                registers.set_mask(op.outputs[0], TruthTable(op.immediate).apply(a, b), on);
                Ok(())
            },
        )
    }

    /// `output = if c { a } else { b }`
    pub fn select<T: Bits>(self) -> Handler {
        self.handler(
            #[inline(always)]
            |_, Context { registers, .. }, op, on| {
                let [a, b, c, _] = op.inputs;
                let result = blend::<T>(registers.mask(c), registers.row(a), registers.row(b));
                registers.set_row(op.outputs[0], result, on);
                Ok(())
            },
        )
    }
}

/// A Boolean function of two predicates, as an exclusive or of the terms `1`, `a`, `b` and `a & b`.
/// Each term has a byte, which is all ones if the function has that term.
#[derive(Debug, Clone, Copy)]
pub struct TruthTable(pub i64);

impl TruthTable {
    pub fn of(f: impl Fn(bool, bool) -> bool) -> TruthTable {
        let (neither, a, b, both) =
            (f(false, false), f(true, false), f(false, true), f(true, true));
        let terms = [neither, neither ^ a, neither ^ b, neither ^ a ^ b ^ both];
        TruthTable(u32::from_le_bytes(terms.map(|term| if term { 0xFF } else { 0 })).into())
    }

    #[inline(always)]
    fn apply(self, a: u32, b: u32) -> u32 {
        let term = |index: u32| (self.0 >> (8 * index)) as i8 as u32;
        term(0) ^ (b & term(2)) ^ (a & (term(1) ^ (b & term(3))))
    }
}
