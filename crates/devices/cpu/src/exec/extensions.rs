//! The processor's vector extensions, and the reductions of a row that compilers vectorise badly.

use super::registers::Bits;
use crate::machine::LANES;

/// The number of consecutive lanes in a run, whose addresses [`Extensions::is_regular`] compares.
pub const RUN: usize = 8;

/// Extensions that this processor is known to have.
#[derive(Debug, Clone, Copy)]
pub struct Extensions {
    #[cfg(target_arch = "x86_64")]
    avx2: bool,
}

impl Extensions {
    pub const NONE: Extensions = Extensions {
        #[cfg(target_arch = "x86_64")]
        avx2: false,
    };

    pub fn detect() -> Extensions {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let bits = has!("bmi1") && has!("bmi2") && has!("lzcnt") && has!("popcnt");
            Extensions { avx2: has!("avx2") && has!("fma") && bits }
        }
        #[cfg(not(target_arch = "x86_64"))]
        Extensions::NONE
    }

    /// The extensions for code that is already compiled for AVX2, and so can assume them.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
    #[inline]
    pub fn with_avx2() -> Extensions {
        Extensions { avx2: true }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn has_avx2(self) -> bool {
        self.avx2
    }

    /// Turns a row whose lanes are all ones or zero into a mask with a bit for each lane.
    #[inline(always)]
    pub fn mask_of<T: Bits>(self, row: &[T; LANES]) -> u32 {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: the processor has AVX2.
            return unsafe { avx2::mask_of(row) };
        }
        (0..LANES).fold(0, |mask, lane| mask | row[lane].into() as u32 & 1 << lane)
    }

    #[inline(always)]
    pub fn is_zero<T: Bits>(self, row: &[T; LANES]) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: the processor has AVX2.
            return unsafe { avx2::is_zero(row) };
        }
        row.iter().fold(T::default(), |all, lane| all | *lane) == T::default()
    }

    /// Whether in each run of lanes, a value is `step` more than the one before. The step is small.
    #[inline(always)]
    pub fn is_regular<T: Bits>(self, row: &[T; LANES], step: u64) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: the processor has AVX2.
            return unsafe { avx2::is_regular(row, step) };
        }
        let follows = |pair: &[T]| T::truncate(pair[0].into().wrapping_add(step)) == pair[1];
        row.chunks(RUN).all(|run| run.windows(2).all(follows))
    }
}

/// Every function here needs AVX2.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use super::{Bits, LANES, RUN};
    use std::arch::x86_64::*;

    /// The number of vectors in a row.
    const fn count<T>() -> usize {
        size_of::<[T; LANES]>() / size_of::<__m256i>()
    }

    #[inline(always)]
    fn vector<T: Bits>(row: &[T; LANES], index: usize) -> __m256i {
        let lanes = LANES / count::<T>();
        // SAFETY: the slice has the vector's size, and any bits make a vector.
        unsafe { row[index * lanes..][..lanes].as_ptr().cast::<__m256i>().read_unaligned() }
    }

    #[inline(always)]
    pub unsafe fn mask_of<T: Bits>(row: &[T; LANES]) -> u32 {
        let mut mask = 0;
        for index in 0..count::<T>() {
            // SAFETY: the caller has AVX2.
            mask |= unsafe {
                match size_of::<T>() {
                    4 => _mm256_movemask_ps(_mm256_castsi256_ps(vector(row, index))) << (8 * index),
                    _ => _mm256_movemask_pd(_mm256_castsi256_pd(vector(row, index))) << (4 * index),
                }
            };
        }
        mask as u32
    }

    #[inline(always)]
    pub unsafe fn is_zero<T: Bits>(row: &[T; LANES]) -> bool {
        // SAFETY: the caller has AVX2.
        unsafe {
            let mut any = _mm256_setzero_si256();
            for index in 0..count::<T>() {
                any = _mm256_or_si256(any, vector(row, index));
            }
            _mm256_testz_si256(any, any) == 1
        }
    }

    #[inline(always)]
    pub unsafe fn is_regular<T: Bits>(row: &[T; LANES], step: u64) -> bool {
        // SAFETY: the caller has AVX2.
        unsafe {
            let mut any = _mm256_setzero_si256();
            let step32 = _mm256_set1_epi32(step as i32);
            let narrow = _mm256_mullo_epi32(step32, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let low = _mm256_cvtepu32_epi64(_mm256_castsi256_si128(narrow));
            let high = _mm256_cvtepu32_epi64(_mm256_extracti128_si256::<1>(narrow));
            for index in 0..count::<T>() {
                let first = row[index * LANES / count::<T>() / RUN * RUN].into();
                let expected = match (size_of::<T>(), index % 2) {
                    (4, _) => _mm256_add_epi32(_mm256_set1_epi32(first as i32), narrow),
                    (_, 0) => _mm256_add_epi64(_mm256_set1_epi64x(first as i64), low),
                    _ => _mm256_add_epi64(_mm256_set1_epi64x(first as i64), high),
                };
                any = _mm256_or_si256(any, _mm256_xor_si256(expected, vector(row, index)));
            }
            _mm256_testz_si256(any, any) == 1
        }
    }
}
