//! Keeps the program's floating-point settings out of warpguard's arithmetic.
//!
//! A program built with `-ffast-math` flushes subnormals, and any program may change the rounding
//! mode. Neither may affect the CPU device's results, or the comparison of outputs in a trial.

/// Sets this thread's floating-point environment to the default until it is dropped.
pub struct DefaultFloats([u64; 8]);

#[link(name = "m")]
unsafe extern "C" {
    fn fegetenv(saved: *mut [u64; 8]) -> i32;
    fn fesetenv(saved: *const [u64; 8]) -> i32;
}

impl DefaultFloats {
    pub fn set() -> DefaultFloats {
        let mut saved = [0; 8];
        // SAFETY: a `fenv_t` has at most 32 bytes, and -1 is glibc's `FE_DFL_ENV`.
        unsafe {
            fegetenv(&mut saved);
            fesetenv(usize::MAX as _);
        }
        DefaultFloats(saved)
    }
}

impl Drop for DefaultFloats {
    fn drop(&mut self) {
        // SAFETY: it is what `fegetenv` stored.
        unsafe { fesetenv(&self.0) };
    }
}
