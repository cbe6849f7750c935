//! Captures what kernels print, so that it can be compared between replicas or logged.
//!
//! NVIDIA's driver, the CPU device and protection all write that text to C's `stdout`, from the
//! thread that waits for the kernel. During that wait, `stdout` is set to a stream of ours.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock, PoisonError};

unsafe extern "C" {
    static stdout: AtomicPtr<libc::FILE>;
    fn fopencookie(
        cookie: *mut c_void,
        mode: *const c_char,
        functions: CookieFunctions,
    ) -> *mut libc::FILE;
}

#[repr(C)]
struct CookieFunctions {
    read: usize,
    write: extern "C" fn(*mut c_void, *const u8, usize) -> isize,
    seek_and_close: [usize; 2],
}

static PROGRAMS_STREAM: AtomicPtr<libc::FILE> = AtomicPtr::new(std::ptr::null_mut());
/// The number of the thread whose text is captured, or 0.
static CAPTURING_THREAD: AtomicU64 = AtomicU64::new(0);
static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

fn this_thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(THREADS.fetch_add(1, SeqCst) + 1);
    }
    NUMBER.get()
}

extern "C" fn write(_: *mut c_void, bytes: *const u8, len: usize) -> isize {
    // SAFETY: the C library gives `len` bytes, and the program's stream is the one that this stands in for.
    unsafe {
        let bytes = std::slice::from_raw_parts(bytes, len);
        if CAPTURING_THREAD.load(SeqCst) == this_thread() {
            TEXT.lock().unwrap_or_else(PoisonError::into_inner).extend(bytes);
            return len as isize;
        }
        let written = libc::fwrite(bytes.as_ptr().cast(), 1, len, PROGRAMS_STREAM.load(SeqCst));
        libc::fflush(PROGRAMS_STREAM.load(SeqCst));
        written as isize
    }
}

fn our_stream() -> *mut libc::FILE {
    static STREAM: OnceLock<usize> = OnceLock::new();
    // SAFETY: the mode is a C string, and the functions have the layout of `cookie_io_functions_t`.
    let open = || unsafe {
        let functions = CookieFunctions { read: 0, write, seek_and_close: [0; 2] };
        let stream = fopencookie(std::ptr::null_mut(), c"w".as_ptr(), functions);
        assert!(!stream.is_null(), "no memory for a stream");
        libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0);
        stream as usize
    };
    *STREAM.get_or_init(open) as _
}

/// Runs `work`, and returns the text that this thread has written to `stdout` meanwhile. The text of
/// other threads goes on to the program's stream. Captures may be nested.
pub fn capture<T>(work: impl FnOnce() -> T) -> (T, Vec<u8>) {
    let text = || TEXT.lock().unwrap_or_else(PoisonError::into_inner);
    let (start, was_capturing) = (text().len(), CAPTURING_THREAD.load(SeqCst) != 0);
    begin_capture();
    let result = work();
    (result, if was_capturing { text().split_off(start) } else { end_capture() })
}

/// As [`capture`], until [`end_capture`].
pub fn begin_capture() {
    if CAPTURING_THREAD.swap(this_thread(), SeqCst) == 0 {
        // SAFETY: it is a pointer that the C library lets programs replace.
        unsafe {
            PROGRAMS_STREAM.store(stdout.load(SeqCst), SeqCst);
            stdout.store(our_stream(), SeqCst);
        }
    }
}

/// Restores the program's stream, and returns the captured text.
pub fn end_capture() -> Vec<u8> {
    if CAPTURING_THREAD.load(SeqCst) == 0 {
        return Vec::new();
    }
    // SAFETY: as above.
    unsafe { stdout.store(PROGRAMS_STREAM.load(SeqCst), SeqCst) };
    CAPTURING_THREAD.store(0, SeqCst);
    std::mem::take(&mut TEXT.lock().unwrap_or_else(PoisonError::into_inner))
}
