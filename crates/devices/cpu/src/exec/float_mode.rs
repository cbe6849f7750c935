//! Isolates kernels from the floating-point mode of the program that hosts the device.
//!
//! A program linked with `-ffast-math` flushes subnormal numbers in all its threads, and any
//! program may change the rounding mode or unmask exceptions.

/// Sets the thread to round to nearest, with subnormal numbers and no traps, until it is dropped.
pub struct FloatMode(Control);

impl FloatMode {
    pub fn standard() -> FloatMode {
        FloatMode(swap(STANDARD))
    }
}

impl Drop for FloatMode {
    fn drop(&mut self) {
        swap(self.0);
    }
}

#[cfg(target_arch = "x86_64")]
type Control = u32;
#[cfg(target_arch = "x86_64")]
const STANDARD: Control = 0x1F80;

#[cfg(target_arch = "x86_64")]
fn swap(new: Control) -> Control {
    let mut old = 0;
    // SAFETY: the pointers are valid. The value is the one that Rust assumes, or the one that the
    // thread had before.
    unsafe {
        std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const new);
    }
    old
}

#[cfg(target_arch = "aarch64")]
type Control = u64;
#[cfg(target_arch = "aarch64")]
const STANDARD: Control = 0;

#[cfg(target_arch = "aarch64")]
fn swap(new: Control) -> Control {
    let old;
    // SAFETY: the value is the one that Rust assumes, or the one that the thread had before.
    unsafe { std::arch::asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) new) };
    old
}
