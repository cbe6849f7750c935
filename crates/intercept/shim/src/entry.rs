//! Entry points: how they are declared, and what happens around each call.

use crate::process::{self, process, real};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering, fence};
use warpguard_cuda::driver::{Failure, Handle, code, fault_kind};

/// A `CUresult` or a `cudaError_t`. The two agree wherever we use both.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub i32);

pub type Status<T = ()> = Result<T, Code>;

pub const INVALID: Code = Code(code::INVALID_VALUE);
pub const BAD_HANDLE: Code = Code(code::INVALID_HANDLE);
/// What both APIs answer once the process has begun to exit.
pub const SHUTTING_DOWN: usize = 4;
const PER_THREAD_STREAM: Handle = 2;

impl From<Failure> for Code {
    fn from(failure: Failure) -> Code {
        Code(failure.code)
    }
}

pub fn status(code: i32) -> Status {
    if code == 0 { Ok(()) } else { Err(Code(code)) }
}

/// Where an entry point takes the call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Always,
    /// Where the runtime does the device's work. In a plain run on a GPU the call is forwarded.
    Served,
    Gpu,
    Cpu,
    /// The runtime API, which is ours on the CPU device alone.
    Cudart,
}

impl Scope {
    pub fn applies(self, on_gpu: bool) -> bool {
        match self {
            Scope::Always | Scope::Served => true,
            Scope::Gpu => on_gpu,
            Scope::Cpu | Scope::Cudart => !on_gpu,
        }
    }
}

/// Its arrays have the variant for the legacy default stream, then that for the per-thread one.
pub struct Entry {
    /// Without `_ptsz` or `_ptds`.
    pub name: &'static str,
    pub scope: Scope,
    pub hooks: fn() -> [usize; 2],
    pub real: [AtomicUsize; 2],
}

/// One call by the program.
pub struct Call<'a> {
    pub name: &'static str,
    /// The real driver's function; 0 on the CPU device.
    pub real: usize,
    per_thread: bool,
    forward: &'a dyn Fn(usize) -> i32,
    value: Cell<Option<usize>>,
}

impl Call<'_> {
    /// Leaves the call to the real driver. On the CPU device, what isn't ours is invalid.
    pub fn forward(&self) -> Status {
        if self.real == 0 { Err(INVALID) } else { status((self.forward)(self.real)) }
    }

    /// Lets the real driver do its part, if there is one.
    pub fn pass(&self) -> Status {
        if self.real == 0 { Ok(()) } else { self.forward() }
    }

    /// The stream that this call means by `stream`, named so that any call takes it the same way.
    pub fn stream(&self, stream: Handle) -> Handle {
        if stream == 0 && self.per_thread { PER_THREAD_STREAM } else { stream }
    }

    /// For the few functions that return something other than their own status.
    pub fn give(&self, value: usize) -> Status {
        self.value.set(Some(value));
        Ok(())
    }
}

impl Entry {
    /// The hook, which will forward to `real`.
    pub fn bind(&self, per_thread: bool, real: usize) -> usize {
        self.real[usize::from(per_thread)].store(real, Ordering::Release);
        (self.hooks)()[usize::from(per_thread)]
    }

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
            process::say(&format!("{name}{}{}", ["", " per thread"][variant], arguments()));
        }
        let forwarded = self.scope == Scope::Served && !process.serves;
        let Err(Code(code)) = (if forwarded { call.forward() } else { body(&call) }) else {
            return call.value.get().unwrap_or(0);
        };
        if process.traces {
            process::say(&format!("{name} gave {code}"));
        }
        if let (Some(_), Some(driver)) = (fault_kind(code), real()) {
            process::device_fault(|| {
                driver.check(name, code).err().map(|f| f.message).unwrap_or_default()
            });
        }
        if self.scope == Scope::Cudart && code != code::NOT_READY {
            crate::cudart::remember(Code(code));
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
