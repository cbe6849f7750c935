//! Typed wrappers for the pointers that the program passes to CUDA calls.
//!
//! Only a C caller can make these types, and CUDA's manual requires its pointers to be valid. So
//! using one is as sound as the program is. A null pointer gives CUDA's invalid-value error.

use crate::entry::{INVALID, Status};
use std::ffi::{CStr, c_char};

/// A pointer to the place where a call writes a result.
#[repr(transparent)]
#[derive(Debug, Clone, Copy)]
pub struct Out<T>(*mut T);

/// A pointer to one input value, or to an array whose length is another argument.
#[repr(transparent)]
#[derive(Debug, Clone, Copy)]
pub struct In<T>(*const T);

/// A pointer to a C string.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl<T: Copy> Out<T> {
    /// Runs `call` with a local variable as its output, and returns what it wrote. This lets one
    /// entry point use another's result.
    pub fn capture(call: impl FnOnce(Out<T>) -> Status) -> Status<T>
    where
        T: Default,
    {
        let mut value = T::default();
        call(Out(&raw mut value)).map(|()| value)
    }

    pub const fn null() -> Out<T> {
        Out(std::ptr::null_mut())
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Status {
        if self.0.is_null() {
            return Err(INVALID);
        }
        // SAFETY: see the module's comment.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// Writes an optional result. A null pointer means that the program doesn't want it.
    pub fn set_optional(self, value: T) -> Status {
        self.set(value).or(Ok(()))
    }

    /// Reads back the value, usually after the real driver has written it.
    pub fn get(self) -> Status<T> {
        In(self.0.cast_const()).get()
    }

    /// Changes the type, for a result whose type depends on another argument.
    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }

    /// The pointer to element `index` of an output array. A null pointer stays null.
    pub fn element(self, index: usize) -> Out<T> {
        if self.0.is_null() { self } else { Out(self.0.wrapping_add(index)) }
    }
}

impl Out<u8> {
    /// Writes `text` as a C string, cut to fit a buffer of `len` bytes.
    pub fn set_text(self, text: &str, len: usize) -> Status {
        let bytes = text.bytes().take(len.checked_sub(1).ok_or(INVALID)?).chain([0]);
        bytes.enumerate().try_for_each(|(at, byte)| self.element(at).set(byte))
    }
}

impl<T: Copy> In<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn get(self) -> Status<T> {
        self.at(0)
    }

    pub fn at(self, index: usize) -> Status<T> {
        // SAFETY: see the module's comment.
        (!self.is_null()).then(|| unsafe { self.0.add(index).read_unaligned() }).ok_or(INVALID)
    }

    /// The pointer to element `index` of an array. A null pointer stays null.
    pub fn element(self, index: usize) -> In<T> {
        if self.0.is_null() { self } else { In(self.0.wrapping_add(index)) }
    }

    /// The first `count` elements of an array.
    pub fn to_vec(self, count: usize) -> Status<Vec<T>> {
        (0..count).map(|index| self.at(index)).collect()
    }

    /// A pointer to a value of the shim's own, which must outlive its use.
    pub fn to(value: &T) -> In<T> {
        In(value)
    }

    /// The same pointer, for a structure that the call also writes to.
    pub fn writable(self) -> Out<T> {
        Out(self.0.cast_mut())
    }

    /// Changes the type, for an input whose type depends on another argument.
    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }

    pub fn pointer(self) -> *const T {
        self.0
    }

    pub const fn null() -> In<T> {
        In(std::ptr::null())
    }
}

impl Text {
    pub fn get(self) -> Status<String> {
        self.bytes().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn bytes(self) -> Status<Vec<u8>> {
        // SAFETY: see the module's comment.
        let bytes = || unsafe { CStr::from_ptr(self.0) }.to_bytes().to_vec();
        (!self.0.is_null()).then(bytes).ok_or(INVALID)
    }

    pub fn pointer(self) -> *const c_char {
        self.0
    }
}

impl std::fmt::Debug for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:?}", self.get().unwrap_or_default())
    }
}
