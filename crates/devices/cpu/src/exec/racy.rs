//! Accesses to memory that another thread may be using at the same moment.
//!
//! Blocks that run on different threads may race, as they may on a GPU, and so may the host's own
//! threads. In Rust, a race on a plain access is undefined behaviour. Its atomics don't serve:
//! there are none for vectors, and those of different sizes must not race either. So these accesses
//! are assembly, with the instructions that plain ones would have. The compiler assumes nothing
//! about what they read, and the processor gives each byte some value that was stored.

use super::extensions::{Extensions, RUN};
use super::registers::{Bits, Lane, each_lane};
use crate::machine::LANES;
use std::arch::asm;

/// Expands `$body!` with the processor's instruction for `$size` bytes.
#[cfg(target_arch = "x86_64")]
macro_rules! by_size {
    (load, $size:expr, $body:ident) => {
        match $size {
            1 => $body!("movzx {value:e}, byte ptr [{base} + {offset}]"),
            2 => $body!("movzx {value:e}, word ptr [{base} + {offset}]"),
            4 => $body!("mov {value:e}, [{base} + {offset}]"),
            _ => $body!("mov {value}, [{base} + {offset}]"),
        }
    };
    (store, $size:expr, $body:ident) => {
        match $size {
            1 => $body!("mov [{base} + {offset}], {value:l}"),
            2 => $body!("mov [{base} + {offset}], {value:x}"),
            4 => $body!("mov [{base} + {offset}], {value:e}"),
            _ => $body!("mov [{base} + {offset}], {value}"),
        }
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! by_size {
    (load, $size:expr, $body:ident) => {
        match $size {
            1 => $body!("ldrb {value:w}, [{base}, {offset}]"),
            2 => $body!("ldrh {value:w}, [{base}, {offset}]"),
            4 => $body!("ldr {value:w}, [{base}, {offset}]"),
            _ => $body!("ldr {value}, [{base}, {offset}]"),
        }
    };
    (store, $size:expr, $body:ident) => {
        match $size {
            1 => $body!("strb {value:w}, [{base}, {offset}]"),
            2 => $body!("strh {value:w}, [{base}, {offset}]"),
            4 => $body!("str {value:w}, [{base}, {offset}]"),
            _ => $body!("str {value}, [{base}, {offset}]"),
        }
    };
}

/// Reads the `T` that lies `offset` bytes after `base`.
///
/// # Safety
/// Those bytes must be mapped.
#[inline(always)]
pub unsafe fn read<T: Lane>(base: *const u8, offset: usize) -> T {
    let value: u64;
    macro_rules! load {
        ($text:literal) => {
            asm!($text, base = in(reg) base, offset = in(reg) offset, value = lateout(reg) value,
                options(nostack, preserves_flags, readonly))
        };
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe { by_size!(load, size_of::<T>(), load) };
    T::from_lane(T::Bits::truncate(value))
}

/// Writes the `T` that lies `offset` bytes after `base`.
///
/// # Safety
/// Those bytes must be mapped, and no reference may point to them.
#[inline(always)]
pub unsafe fn write<T: Lane>(base: *mut u8, offset: usize, value: T) {
    let value: u64 = value.to_lane().into();
    macro_rules! store {
        ($text:literal) => {
            asm!($text, base = in(reg) base, offset = in(reg) offset, value = in(reg) value,
                options(nostack, preserves_flags))
        };
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe { by_size!(store, size_of::<T>(), store) }
}

/// The `T` at `at`, for each lane of a run.
///
/// # Safety
/// As for [`read`].
#[inline(always)]
pub unsafe fn read_repeated<T: Lane>(_extensions: Extensions, at: *const u8) -> [T; RUN] {
    // SAFETY: the caller vouches for the bytes, and any bits make a `T`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if size_of::<T>() == 4 && _extensions.has_avx2() {
            return std::mem::transmute_copy(&avx2::broadcast(at));
        }
        [read(at, 0); RUN]
    }
}

/// Reads consecutive elements.
///
/// # Safety
/// As for [`read`], for all of them.
#[inline(always)]
pub unsafe fn read_run<T: Lane>(extensions: Extensions, at: *const u8) -> [T; RUN] {
    let mut run = [T::from_lane(Default::default()); RUN];
    let (to, step) = (run.as_mut_ptr().cast::<u8>(), piece_size::<T>(extensions));
    for index in 0..size_of::<[T; RUN]>() / step {
        // SAFETY: the piece lies within both runs, and any bits make a `T`.
        unsafe {
            let (to, from) = (to.add(index * step), at.add(index * step));
            match step {
                8 => to.cast::<u64>().write_unaligned(read(from, 0)),
                #[cfg(target_arch = "x86_64")]
                32 => to.cast::<avx2::Vector>().write_unaligned(avx2::read(from)),
                _ => to.cast::<baseline::Vector>().write_unaligned(baseline::read(from)),
            }
        }
    }
    run
}

/// Reads an element for each lane, at its own offset from `base`.
///
/// # Safety
/// As for [`read`], for all of them.
#[inline(always)]
pub unsafe fn gather<A: Bits, T: Lane>(
    _extensions: Extensions,
    base: *const u8,
    offsets: &[A; LANES],
) -> [T::Bits; LANES] {
    let offset = |lane: usize| offsets[lane].into() as usize;
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() >= 4 && _extensions.has_avx2() {
        let (mut row, count) = ([T::Bits::default(); LANES], 16 / size_of::<T>());
        for index in 0..LANES / count {
            let at = index * count;
            // SAFETY: the caller vouches for the elements, and `count` of them fill a vector.
            unsafe {
                let piece = match count {
                    2 => avx2::gather_two(base, [offset(at), offset(at + 1)]),
                    _ => avx2::gather_four(
                        base,
                        [offset(at), offset(at + 1), offset(at + 2), offset(at + 3)],
                    ),
                };
                row.as_mut_ptr().add(at).cast::<baseline::Vector>().write_unaligned(piece);
            }
        }
        return row;
    }
    // SAFETY: the caller vouches for the elements.
    each_lane(|lane| unsafe { read::<T>(base, offset(lane)) }.to_lane())
}

/// Writes consecutive elements.
///
/// # Safety
/// As for [`write`], for all of them.
#[inline(always)]
pub unsafe fn write_run<T: Lane>(extensions: Extensions, at: *mut u8, run: [T; RUN]) {
    let (from, step) = (run.as_ptr().cast::<u8>(), piece_size::<T>(extensions));
    for index in 0..size_of::<[T; RUN]>() / step {
        // SAFETY: the piece lies within both runs.
        unsafe {
            let (to, from) = (at.add(index * step), from.add(index * step));
            match step {
                8 => write(to, 0, from.cast::<u64>().read_unaligned()),
                #[cfg(target_arch = "x86_64")]
                32 => avx2::write(to, from.cast::<avx2::Vector>().read_unaligned()),
                _ => baseline::write(to, from.cast::<baseline::Vector>().read_unaligned()),
            }
        }
    }
}

/// The most bytes of a run that one instruction moves.
#[inline(always)]
fn piece_size<T>(_extensions: Extensions) -> usize {
    #[cfg(target_arch = "x86_64")]
    if _extensions.has_avx2() {
        return size_of::<[T; RUN]>().min(32);
    }
    size_of::<[T; RUN]>().min(16)
}

/// Defines `read` and `write` for a `Vector` at any alignment. Their callers vouch for its bytes.
macro_rules! vector_accesses {
    ($(#[$attribute:meta])* $class:ident, $load:literal, $store:literal) => {
        $(#[$attribute])*
        pub unsafe fn read(at: *const u8) -> Vector {
            let value;
            // SAFETY: the caller vouches for the bytes.
            unsafe {
                std::arch::asm!($load, at = in(reg) at, value = lateout($class) value,
                    options(nostack, preserves_flags, readonly))
            };
            value
        }

        $(#[$attribute])*
        pub unsafe fn write(at: *mut u8, value: Vector) {
            // SAFETY: the caller vouches for the bytes.
            unsafe {
                std::arch::asm!($store, at = in(reg) at, value = in($class) value,
                    options(nostack, preserves_flags))
            }
        }
    };
}

#[cfg(target_arch = "aarch64")]
mod baseline {
    pub type Vector = std::arch::aarch64::uint8x16_t;
    vector_accesses!(
        #[inline(always)]
        vreg,
        "ldr {value:q}, [{at}]",
        "str {value:q}, [{at}]"
    );
}

#[cfg(target_arch = "x86_64")]
mod baseline {
    pub type Vector = std::arch::x86_64::__m128i;
    vector_accesses!(
        #[inline(always)]
        xmm_reg,
        "movups {value}, [{at}]",
        "movups [{at}], {value}"
    );
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    pub type Vector = std::arch::x86_64::__m256i;
    vector_accesses!(
        #[target_feature(enable = "avx2")]
        #[inline]
        ymm_reg,
        "vmovdqu {value}, [{at}]",
        "vmovdqu [{at}], {value}"
    );

    #[target_feature(enable = "avx2")]
    #[inline]
    pub unsafe fn broadcast(at: *const u8) -> Vector {
        let value;
        // SAFETY: the caller vouches for the four bytes.
        unsafe {
            std::arch::asm!("vpbroadcastd {value}, dword ptr [{at}]", at = in(reg) at,
                value = lateout(ymm_reg) value, options(nostack, preserves_flags, readonly))
        };
        value
    }

    #[target_feature(enable = "avx2")]
    #[inline]
    pub unsafe fn gather_two(base: *const u8, [a, b]: [usize; 2]) -> super::baseline::Vector {
        let value;
        // SAFETY: the caller vouches for eight bytes at each offset.
        unsafe {
            std::arch::asm!(
                "vmovq {value}, qword ptr [{base} + {a}]",
                "vmovhps {value}, {value}, qword ptr [{base} + {b}]",
                base = in(reg) base, a = in(reg) a, b = in(reg) b, value = out(xmm_reg) value,
                options(nostack, preserves_flags, readonly))
        };
        value
    }

    #[target_feature(enable = "avx2")]
    #[inline]
    pub unsafe fn gather_four(
        base: *const u8,
        [a, b, c, d]: [usize; 4],
    ) -> super::baseline::Vector {
        let value;
        // SAFETY: the caller vouches for four bytes at each offset.
        unsafe {
            std::arch::asm!(
                "vmovd {value}, dword ptr [{base} + {a}]",
                "vpinsrd {value}, {value}, dword ptr [{base} + {b}], 1",
                "vpinsrd {value}, {value}, dword ptr [{base} + {c}], 2",
                "vpinsrd {value}, {value}, dword ptr [{base} + {d}], 3",
                base = in(reg) base, a = in(reg) a, b = in(reg) b, c = in(reg) c, d = in(reg) d,
                value = out(xmm_reg) value, options(nostack, preserves_flags, readonly))
        };
        value
    }
}
