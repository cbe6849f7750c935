//! The kernel, shape and arguments of a launch, which the launch macros describe before each slice.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::fmt;
use std::mem::ManuallyDrop;

/// The description of one launch.
#[derive(Default, Clone)]
pub struct Arguments {
    /// Identifies the place in the program that makes the launch.
    pub site: usize,
    /// The kernel as the source names it. The text lies in the program's read-only data.
    pub kernel: &'static CStr,
    pub line: c_int,
    /// The sizes of the grid and of a block.
    pub shape: [u32; 6],
    pub shared: usize,
    /// The bytes of the arguments that are numbers.
    pub numbers: Vec<u8>,
    /// The pointers to memory that the kernel may write.
    pub targets: Vec<usize>,
    /// The pointers to `const`.
    pub sources: Vec<usize>,
    /// The words of numbers and structs, any of which may be an address.
    pub words: Vec<usize>,
    /// The words of structs, and the numbers that have the type of a texture or a surface.
    pub handles: Vec<u64>,
}

// `NEXT` is never dropped, since a launch may come from a handler of `exit`. Between launches it is
// empty, so nothing leaks.
thread_local!(static NEXT: RefCell<ManuallyDrop<Arguments>> = RefCell::default());

impl Arguments {
    /// Takes the description that this thread's macro has just given.
    pub fn take() -> Arguments {
        ManuallyDrop::into_inner(NEXT.take())
    }

    /// Whether two slices have the same shape and arguments. Structs are left out, since not every
    /// compiler can clear their padding.
    pub fn agrees_with(&self, other: &Arguments) -> bool {
        (self.shape, self.shared, &self.numbers, &self.targets, &self.sources)
            == (other.shape, other.shared, &other.numbers, &other.targets, &other.sources)
    }

    fn add_words(&mut self, bytes: &[u8]) {
        self.words.extend(bytes.chunks(size_of::<usize>()).map(|chunk| {
            let mut word = [0; size_of::<usize>()];
            word[..chunk.len()].copy_from_slice(chunk);
            usize::from_ne_bytes(word)
        }));
    }
}

impl fmt::Display for Arguments {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "`{}` at line {}", self.kernel.to_string_lossy(), self.line)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_describe_launch(
    site: usize,
    kernel: *const c_char,
    line: c_int,
    shape: &[u32; 6],
    shared: usize,
) {
    // SAFETY: the header gives a string literal.
    let kernel = unsafe { CStr::from_ptr(kernel) };
    NEXT.with_borrow_mut(|next| {
        **next = Arguments { site, kernel, line, shape: *shape, shared, ..Arguments::default() }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_describe_number(bytes: *const u8, len: usize) {
    // SAFETY: the header gives an argument's own bytes.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, len) };
    NEXT.with_borrow_mut(|next| {
        next.numbers.extend(bytes);
        next.add_words(bytes);
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_describe_struct(bytes: *const u8, len: usize) {
    // SAFETY: the header gives an argument's own bytes.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, len) };
    NEXT.with_borrow_mut(|next| {
        next.add_words(bytes);
        next.handles.extend(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
    });
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_describe_handle(handle: u64) {
    NEXT.with_borrow_mut(|next| next.handles.push(handle));
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_describe_target(address: usize) {
    NEXT.with_borrow_mut(|next| next.targets.push(address));
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_describe_source(address: usize) {
    NEXT.with_borrow_mut(|next| next.sources.push(address));
}
