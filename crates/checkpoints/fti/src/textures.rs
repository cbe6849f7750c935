//! The texture and surface objects of the files that include our headers. No checkpoint holds their memory.

use crate::lock;
use std::sync::Mutex;

/// A texture and a surface may have the same handle, which is then here twice.
static HANDLES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

#[unsafe(no_mangle)]
extern "C" fn warpguard_handle_created(handle: u64) {
    lock(&HANDLES).push(handle);
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_handle_destroyed(handle: u64) {
    let mut handles = lock(&HANDLES);
    if let Some(index) = handles.iter().position(|known| *known == handle) {
        handles.swap_remove(index);
    }
}

pub fn handles() -> Vec<u64> {
    lock(&HANDLES).clone()
}
