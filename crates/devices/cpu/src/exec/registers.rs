//! A warp's registers and its program's constants, as rows of 32 lanes.

use crate::machine::{LANES, lanes};
use crate::program::{Class, Op, Row, Slot, Values};
use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, Not};

/// What a row stores for each lane: `u32` or `u64`.
pub trait Bits:
    Lane<Bits = Self>
    + Default
    + Eq
    + Into<u64>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + Not<Output = Self>
{
    fn truncate(value: u64) -> Self;

    /// All ones if `mask` has the lane.
    #[inline(always)]
    fn spread(mask: u32, lane: usize) -> Self {
        let bit = Self::truncate(1 << lane);
        if Self::truncate(mask.into()) & bit == bit { !Self::default() } else { Self::default() }
    }
}

/// A value in one lane of a register.
pub trait Lane: Copy + 'static {
    type Bits: Bits;
    const CLASS: Class = if size_of::<Self::Bits>() == 8 { Class::Wide } else { Class::Word };

    fn from_lane(bits: Self::Bits) -> Self;
    /// A narrow integer is extended as its sign demands.
    fn to_lane(self) -> Self::Bits;
}

macro_rules! lane {
    ($($ty:ty: $bits:ty, $from:expr, $to:expr;)*) => {$(
        impl Lane for $ty {
            type Bits = $bits;

            #[inline(always)]
            fn from_lane(bits: $bits) -> $ty {
                $from(bits)
            }

            #[inline(always)]
            fn to_lane(self) -> $bits {
                $to(self)
            }
        }
    )*};
}

lane! {
    u8: u32, |x| x as u8, u32::from;
    i8: u32, |x| x as i8, |x| x as u32;
    u16: u32, |x| x as u16, u32::from;
    i16: u32, |x| x as i16, |x| x as u32;
    u32: u32, u32::from, u32::from;
    i32: u32, u32::cast_signed, i32::cast_unsigned;
    f32: u32, f32::from_bits, f32::to_bits;
    u64: u64, u64::from, u64::from;
    i64: u64, u64::cast_signed, i64::cast_unsigned;
    f64: u64, f64::from_bits, f64::to_bits;
}

impl Bits for u32 {
    #[inline(always)]
    fn truncate(value: u64) -> u32 {
        value as u32
    }
}

impl Bits for u64 {
    #[inline(always)]
    fn truncate(value: u64) -> u64 {
        value
    }
}

/// A row of `value(lane)`. Unlike `array::from_fn`, this is always inlined, which it must be to
/// use its caller's vector extensions.
#[inline(always)]
pub fn each_lane<T: Bits>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut row = [T::default(); LANES];
    for (lane, place) in row.iter_mut().enumerate() {
        *place = value(lane);
    }
    row
}

/// `a` in the lanes of `mask`, and `b` in the others.
#[inline(always)]
pub fn blend<T: Bits>(mask: u32, a: &[T; LANES], b: &[T; LANES]) -> [T; LANES] {
    each_lane(|lane| (a[lane] & T::spread(mask, lane)) | (b[lane] & !T::spread(mask, lane)))
}

/// Unchecked access to a warp's register file and to the constant pool.
pub struct Registers<'a> {
    /// The register file and the constant pool.
    bases: [*mut u8; 2],
    /// Lanes that have exited or never existed. Their registers may be overwritten.
    pub dead: u32,
    borrows: PhantomData<&'a mut [Row]>,
}

impl<'a> Registers<'a> {
    /// # Safety
    ///
    /// Every slot given to the methods must come from a program that has this pool and at most
    /// this many rows, and must have the class that the method reads or writes. Slots that are
    /// written or are an operation's predicate must not be constants. The compiler checks this of
    /// every operation that it emits.
    pub unsafe fn new(file: &'a mut [Row], pool: &'a [Row], dead: u32) -> Self {
        file[0].0[0] = u32::MAX;
        let bases = [file.as_mut_ptr().cast(), pool.as_ptr().cast_mut().cast()];
        Registers { bases, dead, borrows: PhantomData }
    }

    #[inline(always)]
    fn source<T>(&self, slot: Slot) -> &T {
        // SAFETY: by the contract of `new`, a `T` lies there, aligned and initialised.
        unsafe { &*self.bases[usize::from(slot.is_constant())].add(slot.offset()).cast() }
    }

    #[inline(always)]
    fn target<T>(&mut self, slot: Slot) -> &mut T {
        // SAFETY: by the contract of `new`, a `T` lies there in the file, which we borrow mutably.
        unsafe { &mut *self.bases[0].add(slot.offset()).cast() }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn mask(&self, slot: Slot) -> u32 {
        *self.source(slot)
    }

    /// As [`mask`](Self::mask), for a slot that is no constant.
    #[inline(always)]
    pub fn predicate(&mut self, slot: Slot) -> u32 {
        *self.target(slot)
    }

    #[inline(always)]
    pub fn set_mask(&mut self, slot: Slot, value: u32, on: u32) {
        let mask = self.target::<u32>(slot);
        *mask = value & on | *mask & !on;
    }

    #[inline(always)]
    pub fn row<T: Bits>(&self, slot: Slot) -> &[T; LANES] {
        self.source(slot)
    }

    #[inline(always)]
    pub fn set_row<T: Bits>(&mut self, slot: Slot, value: [T; LANES], on: u32) {
        let whole = on | self.dead == u32::MAX;
        let row: &mut [T; LANES] = self.target(slot);
        if whole {
            *row = value;
        } else {
            // In place, or both cases would go through the stack. Hiding the ones keeps this from
            // becoming masked stores, which AMD's processors are slow at.
            let ones = std::hint::black_box(!T::default());
            for (lane, old) in row.iter_mut().enumerate() {
                let on = T::spread(on, lane) & ones;
                *old = (value[lane] & on) | (*old & !on);
            }
        }
    }

    /// One lane of a slot of any class.
    #[inline]
    pub fn get(&self, slot: Slot, lane: usize) -> u64 {
        match slot.class() {
            Class::Pred => u64::from(self.mask(slot) >> lane & 1),
            Class::Word => self.row::<u32>(slot)[lane].into(),
            Class::Wide => self.row::<u64>(slot)[lane],
        }
    }

    #[inline]
    pub fn set(&mut self, slot: Slot, lane: usize, value: u64) {
        match slot.class() {
            Class::Pred => self.set_mask(slot, (value as u32) << lane, 1 << lane),
            Class::Word => self.target::<[u32; LANES]>(slot)[lane] = value as u32,
            Class::Wide => self.target::<[u64; LANES]>(slot)[lane] = value,
        }
    }

    /// All lanes of a slot of any class.
    #[inline]
    pub fn values(&self, slot: Slot) -> Values {
        match slot.class() {
            Class::Pred => each_lane(|lane| u64::from(self.mask(slot) >> lane & 1)),
            Class::Word => each_lane(|lane| self.row::<u32>(slot)[lane].into()),
            Class::Wide => *self.row(slot),
        }
    }

    /// The [`values`](Self::values) of an operation's inputs.
    #[inline]
    pub fn inputs(&self, op: &Op) -> [Values; 4] {
        let mut inputs = [[0; LANES]; 4];
        for (values, slot) in inputs.iter_mut().zip(op.inputs) {
            if slot != Slot::ZERO {
                *values = self.values(slot);
            }
        }
        inputs
    }

    pub fn set_values(&mut self, slot: Slot, values: &Values, on: u32) {
        match slot.class() {
            Class::Pred => lanes(on).for_each(|lane| self.set(slot, lane, values[lane])),
            Class::Word => self.set_row(slot, each_lane(|lane| values[lane] as u32), on),
            Class::Wide => self.set_row(slot, *values, on),
        }
    }

    /// Gives the lanes of `on` one value.
    pub fn fill(&mut self, slot: Slot, value: u64, on: u32) {
        match slot.class() {
            Class::Pred => self.set_mask(slot, (value as u32 & 1).wrapping_neg(), on),
            Class::Word => self.set_row(slot, [value as u32; LANES], on),
            Class::Wide => self.set_row(slot, [value; LANES], on),
        }
    }
}
