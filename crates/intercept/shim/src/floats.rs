//! Keeps the program's floating-point settings out of warpguard's arithmetic.
//!
//! A program built with `-ffast-math` flushes subnormals, and any program may change the rounding
//! mode. Neither may affect the CPU device's results, or the comparison of outputs in a trial.

/// Sets this thread's floating-point environment to the default until it is dropped.
pub struct DefaultFloats(Option<[u64; 8]>);

#[link(name = "m")]
unsafe extern "C" {
    fn fegetenv(saved: *mut [u64; 8]) -> i32;
    fn fesetenv(saved: *const [u64; 8]) -> i32;
}

/// Whether nothing needs to be set or put back. Doing so would be a tenth of the shim's time for a launch.
///
/// On a GPU, warpguard computes next to nothing, so it need not hide the flags that it raises.
fn is_default() -> bool {
    #[cfg(target_arch = "x86_64")]
    if crate::process::real_driver().is_some() {
        let mut mxcsr = 0u32;
        // SAFETY: it only stores the register.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut mxcsr) };
        return mxcsr & !0x3f == 0x1f80;
    }
    false
}

impl DefaultFloats {
    pub fn set() -> DefaultFloats {
        if is_default() {
            return DefaultFloats(None);
        }
        let mut saved = [0; 8];
        // SAFETY: a `fenv_t` has at most 32 bytes, and -1 is glibc's `FE_DFL_ENV`.
        unsafe {
            fegetenv(&mut saved);
            fesetenv(usize::MAX as _);
        }
        DefaultFloats(Some(saved))
    }
}

impl Drop for DefaultFloats {
    fn drop(&mut self) {
        // SAFETY: it is what `fegetenv` stored.
        self.0.inspect(|saved| _ = unsafe { fesetenv(saved) });
    }
}
