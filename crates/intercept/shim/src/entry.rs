//! Entry points: how they are declared, and what happens around each call.

use crate::constants::*;
use crate::process::{self, process, real_driver};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering, fence};
use warpguard_cuda::driver::{Failure, Handle, fault_kind};

/// A `CUresult` or a `cudaError_t`. The two have the same values for every error that the shim
/// gives through both APIs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub i32);

pub type Status<T = ()> = Result<T, Code>;

pub const INVALID: Code = Code(CUDA_ERROR_INVALID_VALUE);
pub const BAD_HANDLE: Code = Code(CUDA_ERROR_INVALID_HANDLE);
/// What both APIs answer once the process has begun to exit.
pub const SHUTTING_DOWN: usize = CUDA_ERROR_DEINITIALIZED as usize;

thread_local! {
    /// The latest error of a runtime API call on this thread, for `cudaGetLastError`.
    pub static LAST_ERROR: Cell<i32> = const { Cell::new(CUDA_SUCCESS) };
}

impl From<Failure> for Code {
    fn from(failure: Failure) -> Code {
        Code(failure.code)
    }
}

/// Converts the return value of a C function to a `Result`.
pub fn status(code: i32) -> Status {
    if code == CUDA_SUCCESS { Ok(()) } else { Err(Code(code)) }
}

/// The runs in which the shim handles an entry point.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Always,
    /// Runs in which warpguard's runtime does the device's work. In a plain run on a GPU, the call
    /// is forwarded.
    Served,
    Gpu,
    Cpu,
    /// As `Cpu`, for a function of the CUDA runtime API. Its error becomes the thread's last error.
    /// One that has the same arguments as a driver's function can also be an alias of that.
    Cudart,
}

impl Scope {
    /// Whether entry points of this scope are hooked on this kind of device.
    pub fn applies(self, on_gpu: bool) -> bool {
        match self {
            Scope::Always | Scope::Served => true,
            Scope::Gpu => on_gpu,
            Scope::Cpu | Scope::Cudart => !on_gpu,
        }
    }
}

/// One hooked function. Each array holds the variant for the legacy default stream, and then the
/// variant for the per-thread one.
pub struct Entry {
    /// The symbol, without `_ptsz` or `_ptds`.
    pub name: &'static str,
    pub scope: Scope,
    /// Gives the addresses of the shim's functions.
    pub hooks: fn() -> [usize; 2],
    /// The addresses of the real driver's functions; 0 on the CPU device.
    pub real: [AtomicUsize; 2],
}

/// One call by the program.
pub struct Call<'a> {
    pub name: &'static str,
    /// The real driver's function; 0 on the CPU device.
    pub real: usize,
    per_thread: bool,
    forward: &'a dyn Fn(usize) -> i32,
    /// What the C function returns in place of its status, if anything.
    value: Cell<Option<usize>>,
}

impl Call<'_> {
    /// Whether the call runs on the CPU device, which has no real driver to forward to.
    pub fn is_on_cpu(&self) -> bool {
        self.real == 0
    }

    /// Calls the real driver with the same arguments. On the CPU device this fails, since an
    /// argument that warpguard doesn't know can only be invalid there.
    pub fn forward(&self) -> Status {
        if self.is_on_cpu() { Err(INVALID) } else { status((self.forward)(self.real)) }
    }

    /// Calls the real driver with the same arguments. On the CPU device this succeeds and does
    /// nothing.
    pub fn forward_if_gpu(&self) -> Status {
        if self.is_on_cpu() { Ok(()) } else { self.forward() }
    }

    /// Replaces the null stream by the per-thread stream's handle, if this call means that one. The
    /// result names the same stream in any other call.
    pub fn stream(&self, stream: Handle) -> Handle {
        if stream == 0 && self.per_thread { CU_STREAM_PER_THREAD } else { stream }
    }

    /// Sets the return value, for the few functions that return something other than their status.
    pub fn set_return_value(&self, value: usize) -> Status {
        self.value.set(Some(value));
        Ok(())
    }
}

impl Entry {
    /// Stores `real` as the function to forward to, and returns the address of the hook.
    pub fn bind(&self, per_thread: bool, real: usize) -> usize {
        self.real[usize::from(per_thread)].store(real, Ordering::Release);
        (self.hooks)()[usize::from(per_thread)]
    }

    /// Handles one call, with tracing and the reporting of faults, and gives the C function's
    /// return value. `variant` indexes this entry's arrays, and `arguments` formats the arguments
    /// for the trace.
    pub fn run(
        &self,
        variant: usize,
        forward: &dyn Fn(usize) -> i32,
        arguments: &dyn Fn() -> String,
        body: &dyn Fn(&Call) -> Status,
    ) -> usize {
        if crate::locks::any_held() {
            return SHUTTING_DOWN;
        }
        let (process, name) = (process(), self.name);
        // The stub found this hook by a plain load, which on aarch64 doesn't order the next one.
        fence(Ordering::Acquire);
        let target = self.real[variant].load(Ordering::Acquire);
        let call =
            Call { name, real: target, per_thread: variant == 1, forward, value: Cell::new(None) };
        if process.traces {
            process::print_line(&format!("{name}{}{}", ["", " per thread"][variant], arguments()));
        }
        let forwarded = self.scope == Scope::Served && !process.serves;
        let Err(Code(code)) = (if forwarded { call.forward() } else { body(&call) }) else {
            return call.value.get().unwrap_or(0);
        };
        if process.traces {
            process::print_line(&format!("{name} gave {code}"));
        }
        if let (Some(_), Some(driver)) = (fault_kind(code), real_driver()) {
            process::device_fault(|| {
                driver.check(name, code).err().map(|f| f.message).unwrap_or_default()
            });
        }
        if (self.scope == Scope::Cudart || name.starts_with("cuda")) && code != CUDA_ERROR_NOT_READY
        {
            LAST_ERROR.set(code);
        }
        code as usize
    }
}

/// Declares a table of entry points, each written `fn name | alias (call, arguments) { body }` with
/// the arguments of the C function. The body is also an ordinary function that gives a [`Status`].
macro_rules! entries {
    (
        $table:ident: $scope:ident;
        $($(#[$doc:meta])* fn $name:ident $(| $alias:ident)* ($($params:tt)*) $body:block)*
    ) => {
        $crate::entry::entries!(@table $table $scope $([$name $($alias)*] $name ($($params)*))*);
        $($crate::entry::entries!(@body $(#[$doc])* $name ($($params)*) $body);)*
    };
    (@table $table:ident $scope:ident $([$($name:ident)*] $body:ident $params:tt)*) => {
        pub static $table: &[&$crate::entry::Entry] =
            &[$($($crate::entry::entries!(@entry $scope $name $body $params),)*)*];
    };
    (@body $(#[$doc:meta])* $name:ident ($call:pat $(, $arg:ident: $ty:ty)* $(,)?) $body:block) => {
        $(#[$doc])*
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub fn $name($call: &$crate::entry::Call $(, $arg: $ty)*) -> $crate::entry::Status $body
    };
    (@entry $scope:ident $name:ident $body:ident ($call:pat $(, $arg:ident: $ty:ty)* $(,)?)) => {{
        extern "C" fn hook<const VARIANT: usize>($($arg: $ty),*) -> usize {
            // SAFETY: it is the driver's function of this name, whose arguments these are.
            let forward = |real| unsafe {
                std::mem::transmute::<usize, extern "C" fn($($ty),*) -> i32>(real)($($arg),*)
            };
            let arguments = || format!("{:x?}", ($(&$arg,)*));
            ENTRY.run(VARIANT, &forward, &arguments, &|call| $body(call $(, $arg)*))
        }
        static ENTRY: $crate::entry::Entry = $crate::entry::Entry {
            name: stringify!($name),
            scope: $crate::entry::Scope::$scope,
            hooks: || [hook::<0> as *const () as usize, hook::<1> as *const () as usize],
            real: [const { std::sync::atomic::AtomicUsize::new(0) }; 2],
        };
        &ENTRY
    }};
}

pub(crate) use entries;
