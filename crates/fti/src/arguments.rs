//! What `cuda_backup.h` tells of a launch before it begins.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

#[derive(Default)]
pub struct Arguments {
    pub numbers: Vec<u8>,
    /// The pointers that aren't to `const`, and those that are.
    pub targets: Vec<usize>,
    pub sources: Vec<usize>,
    /// The words of structs, any of which may be a pointer.
    pub words: Vec<usize>,
    /// The sizes of the grid and of a block.
    pub shape: [u32; 6],
}

// It is never dropped, since a launch may come from a handler of `exit`. Between launches it is empty.
thread_local!(static NEXT: RefCell<ManuallyDrop<Arguments>> = RefCell::default());

impl Arguments {
    /// Those of this thread's next launch.
    pub fn take() -> Arguments {
        ManuallyDrop::into_inner(NEXT.take())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_backup_number(bytes: *const u8, len: usize) {
    // SAFETY: the header gives an argument's own bytes.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, len) };
    NEXT.with_borrow_mut(|own| own.numbers.extend(bytes));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_backup_struct(bytes: *const u8, len: usize) {
    // SAFETY: the header gives an argument's own bytes.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, len) };
    let words = bytes.as_chunks().0.iter().copied().map(usize::from_ne_bytes);
    NEXT.with_borrow_mut(|own| own.words.extend(words));
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_target(address: usize) {
    NEXT.with_borrow_mut(|own| own.targets.push(address));
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_source(address: usize) {
    NEXT.with_borrow_mut(|own| own.sources.push(address));
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_shape(shape: &[u32; 6]) {
    NEXT.with_borrow_mut(|own| own.shape = *shape);
}
