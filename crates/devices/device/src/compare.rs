//! Compares data with its fault-free form.

use crate::ElementType;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A number is tolerable if `|found - expected| <= atol + rtol * |expected|`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tolerance {
    pub rtol: f64,
    pub atol: f64,
    /// The type of all data. Without it, the tolerance holds for data known to be floating-point.
    pub dtype: Option<ElementType>,
    /// In place of `rtol` and `atol`: a row of scores is tolerable if it has the same highest classes,
    /// this many of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top_k: Option<u32>,
}

/// How far data is from its fault-free form.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    /// The number of elements that differ. Where the type is unknown, each byte is an element.
    pub elements: u64,
    /// How many of the differing elements are beyond the tolerance; with `top_k`, how many rows are.
    pub intolerable: u64,
    /// How many of the differing elements aren't floating-point numbers.
    pub not_float: u64,
    /// The largest errors. They are `f64::MAX` where a NaN or an infinity is one side of a pair,
    /// and 0 where the type is unknown.
    pub max_abs: f64,
    pub max_rel: f64,
}

/// How many bytes of some data kernels have stored, and how many of those are NaNs or infinities.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Contents {
    pub stored: u64,
    pub nan: u64,
    pub infinite: u64,
}

impl Difference {
    /// Whether no element differs.
    pub fn is_none(&self) -> bool {
        self.elements == 0
    }

    pub fn add(&mut self, other: &Difference) {
        self.elements += other.elements;
        self.intolerable += other.intolerable;
        self.not_float += other.not_float;
        self.max_abs = self.max_abs.max(other.max_abs);
        self.max_rel = self.max_rel.max(other.max_rel);
    }

    /// A difference in `count` elements whose error can't be measured, and so is intolerable.
    pub fn unmeasured(count: u64) -> Difference {
        Difference {
            elements: count,
            intolerable: count,
            not_float: count,
            ..Difference::default()
        }
    }
}

impl Tolerance {
    pub fn is_exact(&self) -> bool {
        self.rtol == 0.0 && self.atol == 0.0
    }

    /// Compares data of type `known`. Values are equal if their bits are, and any NaN equals one that
    /// arithmetic gives.
    pub fn compare(&self, found: &[u8], expected: &[u8], known: Option<ElementType>) -> Difference {
        self.compare_stored(found, expected, known, false)
    }

    /// As [`compare`](Self::compare). With `copied`, a kernel may only have copied the data, which
    /// may then be integers although its type is floating-point.
    pub fn compare_stored(
        &self,
        found: &[u8],
        expected: &[u8],
        known: Option<ElementType>,
        copied: bool,
    ) -> Difference {
        let copied = copied && self.dtype.is_none();
        let ty = self.dtype.or(known);
        let size = ty.map_or(1, ElementType::size);
        let mut total = Difference::default();
        for (found, expected) in found.chunks(256).zip(expected.chunks(256)).filter(|(a, b)| a != b)
        {
            for (found, expected) in
                found.chunks(size).zip(expected.chunks(size)).filter(|(a, b)| a != b)
            {
                total.add(&match ty {
                    Some(ty) if copied && is_likely_integer(expected, ty) => {
                        Difference::unmeasured(1)
                    }
                    Some(ty) if found.len() == size => self.element(found, expected, ty),
                    _ => Difference::unmeasured(1),
                });
            }
        }
        total
    }

    /// Compares whole rows of `classes` floating-point scores by their `k` highest classes.
    pub fn compare_classes(
        found: &[u8],
        expected: &[u8],
        (ty, classes): (ElementType, usize),
        k: usize,
    ) -> Difference {
        let scores = |row: &[u8]| -> Vec<f64> {
            row.chunks_exact(ty.size()).map(|bytes| ty.to_f64(bytes)).collect()
        };
        let (mut total, size) = (Difference::default(), classes * ty.size());
        for (found, expected) in
            found.chunks(size).zip(expected.chunks(size)).filter(|(a, b)| a != b)
        {
            let difference = Tolerance::default().compare(found, expected, Some(ty));
            let [found, expected] = [found, expected].map(scores);
            let has_new_nan = found.iter().zip(&expected).any(|(a, b)| a.is_nan() && !b.is_nan());
            let is_wrong = has_new_nan || highest(&found, k) != highest(&expected, k);
            total.add(&Difference { intolerable: is_wrong.into(), ..difference });
        }
        total
    }

    /// Compares data at `address` whose types are given by its part of the type map.
    pub fn compare_tagged(
        &self,
        found: &[u8],
        expected: &[u8],
        address: u64,
        tags: &[u8],
    ) -> Difference {
        if self.dtype.is_some() {
            return self.compare(found, expected, None);
        }
        let mut total = Difference::default();
        for (range, tag) in tag_runs(address, found.len(), tags) {
            let (found, expected) = (&found[range.clone()], &expected[range]);
            let (ty, copied) = (ElementType::from_tag(tag), tag & ElementType::COPIED != 0);
            total.add(&self.compare_stored(found, expected, ty, copied));
        }
        total
    }

    /// Counts the stored bytes, NaNs and infinities in data at `address`. `tags` is the data's part
    /// of the type map, and `known`, if given, is the type of all of it.
    pub fn contents(
        &self,
        data: &[u8],
        address: u64,
        tags: &[u8],
        known: Option<ElementType>,
    ) -> Contents {
        let (mut contents, declared) = (Contents::default(), self.dtype.or(known));
        for (range, tag) in tag_runs(address, data.len(), tags).filter(|(_, tag)| *tag != 0) {
            contents.stored += range.len() as u64;
            let Some(ty) = declared.or(ElementType::from_tag(tag)) else { continue };
            let copied = declared.is_none() && tag & ElementType::COPIED != 0;
            for element in data[range].chunks_exact(ty.size()) {
                let Number::Float(value) = Number::read(element, ty) else { break };
                let is_nan = value.is_nan() && (!copied || is_computed_nan(element, ty));
                contents.nan += u64::from(is_nan) * ty.size() as u64;
                contents.infinite += u64::from(value.is_infinite()) * ty.size() as u64;
            }
        }
        contents
    }

    fn element(&self, found: &[u8], expected: &[u8], ty: ElementType) -> Difference {
        let (error, scale) = match (Number::read(found, ty), Number::read(expected, ty)) {
            (Number::Float(a), Number::Float(b))
                if a.is_nan() && b.is_nan() && is_computed_nan(expected, ty) =>
            {
                return Difference::default();
            }
            (Number::Float(a), Number::Float(b)) if a.is_finite() && b.is_finite() => {
                ((a - b).abs(), b.abs())
            }
            (Number::Integer(a), Number::Integer(b)) => (a.abs_diff(b) as f64, b.abs() as f64),
            _ => (f64::INFINITY, 0.0),
        };
        let applies = !self.is_exact() && (ty.is_float() || self.dtype.is_some());
        let tolerable = applies && error.is_finite() && error <= self.atol + self.rtol * scale;
        Difference {
            elements: 1,
            intolerable: u64::from(!tolerable),
            not_float: u64::from(!ty.is_float()),
            max_abs: error.min(f64::MAX),
            max_rel: if error == 0.0 { 0.0 } else { (error / scale).min(f64::MAX) },
        }
    }
}

/// The indices of the `k` highest scores, in ascending order. Of equal scores, the first is higher.
fn highest(scores: &[f64], k: usize) -> Vec<usize> {
    let mut classes: Vec<usize> = (0..scores.len()).collect();
    // Adding zero makes -0 equal to 0.
    let order =
        |a: &usize, b: &usize| (scores[*b] + 0.0).total_cmp(&(scores[*a] + 0.0)).then(a.cmp(b));
    if k < classes.len() {
        classes.select_nth_unstable_by(k, order);
    }
    classes.truncate(k);
    classes.sort_unstable();
    classes
}

/// Splits `len` bytes at `address` into runs that have one tag.
///
/// The bytes before a run's first aligned element may be the rest of an overwritten element, so
/// they get the tag `UNCLEAR`. A comparison then gives the same answer however a read is split up.
fn tag_runs(address: u64, len: usize, tags: &[u8]) -> impl Iterator<Item = (Range<usize>, u8)> {
    let (mut start, mut covered) = (0, 0);
    tags.chunk_by(u8::eq).flat_map(move |run| {
        covered += 2 * run.len();
        let end = (covered - address as usize % 2).min(len);
        let (ty, at) = (ElementType::from_tag(run[0]), address + start as u64);
        let head = at.next_multiple_of(ty.map_or(1, |ty| ty.size() as u64)) - at;
        let whole = end.min(start + head as usize);
        [(std::mem::replace(&mut start, end)..whole, ElementType::UNCLEAR), (whole..end, run[0])]
    })
}

fn bits(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

/// The masks of a floating-point type's sign and of its fraction. `None` for an integer type.
fn masks(ty: ElementType) -> Option<(u64, u64)> {
    use ElementType::*;
    let (_, width) =
        [(F16, 10), (Bf16, 7), (F32, 23), (F64, 52)].into_iter().find(|(float, _)| *float == ty)?;
    Some((1 << (8 * ty.size() - 1), (1 << width) - 1))
}

/// Whether a NaN is one that arithmetic gives: with no payload, or positive with all bits set. Others are
/// most often negative integers.
fn is_computed_nan(nan: &[u8], ty: ElementType) -> bool {
    let Some((sign, fraction)) = masks(ty) else { return false };
    bits(nan) == sign - 1 || bits(nan) & fraction == fraction.div_ceil(2)
}

/// Whether data with a floating-point type is more likely an integer. Read as floating-point
/// numbers, small positive integers are subnormal and negative ones are NaNs.
pub fn is_likely_integer(bytes: &[u8], ty: ElementType) -> bool {
    let Some((sign, fraction)) = masks(ty) else { return false };
    // Subnormal numbers are ordinary in 16 bits.
    let is_subnormal = ty.size() > 2 && (1..=fraction).contains(&bits(bytes));
    is_subnormal || bits(bytes) & (sign - 1) > (sign - 1) & !fraction
}

enum Number {
    Float(f64),
    Integer(i128),
}

impl ElementType {
    /// The value of one element.
    pub fn to_f64(self, bytes: &[u8]) -> f64 {
        match Number::read(bytes, self) {
            Number::Float(value) => value,
            Number::Integer(value) => value as f64,
        }
    }
}

impl Number {
    fn read(bytes: &[u8], ty: ElementType) -> Number {
        use ElementType::*;
        let (bits, unused) = (bits(bytes), 64 - 8 * bytes.len());
        match ty {
            F16 => Number::Float(f16::from_bits(bits as u16).to_f64()),
            Bf16 => Number::Float(bf16::from_bits(bits as u16).to_f64()),
            F32 => Number::Float(f32::from_bits(bits as u32).into()),
            F64 => Number::Float(f64::from_bits(bits)),
            I8 | I16 | I32 | I64 => Number::Integer(((bits as i64) << unused >> unused).into()),
            U8 | U16 | U32 | U64 => Number::Integer(bits.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ElementType::{F32, I32};

    fn floats(tolerance: Tolerance, found: f32, expected: f32) -> (u64, u64) {
        let difference =
            tolerance.compare(&found.to_le_bytes(), &expected.to_le_bytes(), Some(F32));
        (difference.elements, difference.intolerable)
    }

    #[test]
    fn a_nan_equals_only_another_nan() {
        let loose = Tolerance { rtol: 1e30, atol: 1e30, dtype: None, top_k: None };
        assert_eq!(floats(Tolerance::default(), f32::from_bits(0x7fff_ffff), f32::NAN), (0, 0));
        assert_eq!(floats(loose, f32::NAN, 1.0), (1, 1));
        assert_eq!(floats(loose, 1.0, f32::NAN), (1, 1));
        assert_eq!(floats(loose, 1.0, f32::INFINITY), (1, 1));
    }

    #[test]
    fn a_row_is_wrong_if_its_highest_classes_are() {
        let wrong = |found: [f32; 4], k| {
            let [found, right] = [found, [1.0, 4.0, 3.0, 2.0]].map(|row| row.map(f32::to_le_bytes));
            Tolerance::compare_classes(found.as_flattened(), right.as_flattened(), (F32, 4), k)
                .intolerable
        };
        assert_eq!([1, 2].map(|k| wrong([1.0, 3.0, 4.0, 2.0], k)), [1, 0]);
        assert_eq!([1, 2].map(|k| wrong([1.0, 9.0, 1.5, 2.0], k)), [0, 1]);
        // Of equal scores the first counts, as in `argmax`.
        assert_eq!([wrong([4.0, 4.0, 3.0, 2.0], 1), wrong([1.0, 4.0, 4.0, 2.0], 1)], [1, 0]);
        assert_eq!(wrong([1.0, 4.0, 3.0, f32::NAN], 1), 1);
    }

    #[test]
    fn the_tolerance_is_relative_to_the_fault_free_value() {
        let half = Tolerance { rtol: 0.5, ..Tolerance::default() };
        assert_eq!(floats(half, 1.0, 2.0), (1, 0));
        assert_eq!(floats(half, 2.0, 1.0), (1, 1));
        assert_eq!(floats(Tolerance::default(), -0.0, 0.0), (1, 1));
        let size = half.compare(&3f32.to_le_bytes(), &2f32.to_le_bytes(), Some(F32));
        assert_eq!((size.max_abs, size.max_rel), (1.0, 0.5));
    }

    #[test]
    fn each_part_of_tagged_data_has_its_own_type() {
        // A float, an integer, and a word that no kernel stored; all three are NaN as floats.
        let tags = [F32.tag(), F32.tag(), I32.tag(), I32.tag(), 0, 0];
        let [found, expected] = [-1i32, i32::MAX].map(|word| word.to_le_bytes().repeat(3));
        let exact = Tolerance::default();
        assert_eq!(exact.compare_tagged(&found, &expected, 64, &tags).intolerable, 2);
        assert_eq!(
            exact.compare_tagged(&found[5..11], &expected[5..11], 69, &tags[2..]).intolerable,
            1
        );
    }

    #[test]
    fn integers_that_pass_through_floats_are_compared_by_their_bits() {
        let loose = Tolerance { rtol: 0.1, atol: 0.1, dtype: None, top_k: None };
        let copied = |found: i32, expected: i32| {
            let [found, expected] = [found, expected].map(i32::to_le_bytes);
            loose.compare_tagged(&found, &expected, 0, &[F32.tag() | ElementType::COPIED; 2])
        };
        for (found, expected) in [(-2, -1), (i32::MAX - 1, i32::MAX), (101, 100)] {
            assert_eq!(copied(found, expected).intolerable, 1, "{expected}");
        }
        assert_eq!(copied(1.01f32.to_bits() as i32, 1f32.to_bits() as i32).intolerable, 0);
        assert_eq!(
            floats(loose, f32::from_bits(-2i32 as u32), f32::from_bits(-1i32 as u32)),
            (1, 1)
        );
    }

    #[test]
    fn only_what_kernels_stored_as_floats_counts_as_nan() {
        let words = [0x7fff_ffff, 0x7fff_ffff, u32::MAX, 0x7f80_0000, 0x7fff_ffff, 0x7fff_ffff];
        let copied = F32.tag() | ElementType::COPIED;
        let tags = [F32.tag(), copied, copied, F32.tag(), I32.tag(), 0].map(|tag| [tag; 2]);
        let data = words.map(u32::to_le_bytes);
        let found =
            Tolerance::default().contents(data.as_flattened(), 0, tags.as_flattened(), None);
        assert_eq!(found, Contents { stored: 20, nan: 8, infinite: 4 });
    }

    #[test]
    fn integers_are_never_taken_for_floats() {
        let (found, expected) = ((-1i32).to_le_bytes(), (-2i32).to_le_bytes());
        let loose = Tolerance { atol: 5.0, ..Tolerance::default() };
        assert_eq!(loose.compare(&found, &expected, None).intolerable, 1);
        assert_eq!(loose.compare(&found, &expected, Some(I32)).intolerable, 1);
        let declared = Tolerance { dtype: Some(I32), ..loose }.compare(&found, &expected, None);
        assert_eq!((declared.elements, declared.intolerable, declared.max_abs), (1, 0, 1.0));
    }
}
