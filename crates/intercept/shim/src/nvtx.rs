//! Receives the program's NVTX ranges and marks.
//!
//! NVTX is a header in the program. At its first call it loads the library that `NVTX_INJECTION64_PATH`
//! names, and lets that fill in its tables of functions.
//!
//! Libraries put their ranges in domains of their own. Those count as lying outside the ranges of the
//! default domain, so that the innermost range of a launch is the program's own.

use crate::process::{self, lock};
use crate::serve;
use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use warpguard_recording::{Label, MARK_PREFIX};
use warpguard_runtime::{Result, Runtime};

/// A domain's handle is the address of its name. The default domain has 0.
type Domain = usize;

/// A range that is open.
struct OpenRange {
    domain: Domain,
    name: String,
}

thread_local! {
    /// The ranges that this thread has pushed.
    static PUSHED: RefCell<Vec<OpenRange>> = const { RefCell::new(Vec::new()) };
}
/// The ranges that any thread has started, with their IDs.
static STARTED: Mutex<Vec<(u64, OpenRange)>> = Mutex::new(Vec::new());
/// The number of ranges so far.
static RANGES: AtomicU64 = AtomicU64::new(0);
/// The latest launch has gone into a graph, and has no output yet.
static IS_CAPTURED: AtomicBool = AtomicBool::new(false);
/// The ranges of which the runtime was last told.
static TOLD: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// The names of the domains, each ending in a zero.
static DOMAINS: Mutex<Vec<&'static CStr>> = Mutex::new(Vec::new());

/// The calling thread's ranges, unless they are the `known` ones.
fn ranges_other_than(known: &[String]) -> Option<Vec<String>> {
    let started = lock(&STARTED);
    let changed = PUSHED.try_with(|pushed| {
        let pushed = pushed.borrow();
        let open = || started.iter().map(|(_, range)| range).chain(pushed.iter());
        let names = || {
            let of_libraries = open().filter(|range| range.domain != 0);
            of_libraries.chain(open().filter(|range| range.domain == 0)).map(|range| &range.name)
        };
        names().ne(known).then(|| names().cloned().collect::<Vec<_>>())
    });
    changed.ok().flatten()
}

/// Tells the runtime of the calling thread's ranges, if they are not those of the latest launch.
pub fn tell_ranges(runtime: &mut Runtime) -> Result<()> {
    IS_CAPTURED.store(false, Relaxed);
    if RANGES.load(Relaxed) == 0 {
        return Ok(());
    }
    let mut told = lock(&TOLD);
    let Some(names) = ranges_other_than(&told) else { return Ok(()) };
    told.clone_from(&names);
    runtime.label(Label::Ranges(names))
}

/// Notes that a launch goes into a graph. It will have the ranges in which the graph is launched, so a plan
/// can't protect it by those that it has now.
pub fn note_captured_launch() {
    IS_CAPTURED.store(true, Relaxed);
    let Some((policy, ranges)) = crate::protection::policy().zip(ranges_other_than(&[])) else {
        return;
    };
    if let Some(layer) = policy.layer_protected_by_name(&ranges) {
        process::unsupported(format!(
            "the layer `{layer}` is captured into a CUDA graph, whose kernels don't keep their NVTX ranges; \
             launch it without a graph, or protect all kernels with --protect"
        ));
    }
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    colour_and_payload: [u64; 4],
    message_type: i32,
    message: usize,
}

/// # Safety
/// `text` must be null, or end in a zero.
unsafe fn narrow(text: *const c_char) -> String {
    // SAFETY: as the caller says.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
/// As for [`narrow`].
unsafe fn wide(text: *const u32) -> String {
    // SAFETY: it stops at the zero.
    let units =
        (0..).map_while(|at| unsafe { text.wrapping_add(at).as_ref() }.filter(|c| **c != 0));
    units.map(|unit| char::from_u32(*unit).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// # Safety
/// `attributes` must be null or whole.
unsafe fn message(attributes: *const Attributes) -> String {
    // SAFETY: the type says what the message is. A registered string's handle is its address.
    unsafe {
        match attributes.as_ref().map(|found| (found.message_type, found.message)) {
            Some((1 | 3, text)) => narrow(text as _),
            Some((2, text)) => wide(text as _),
            _ => String::new(),
        }
    }
}

fn depth(pushed: &[OpenRange], domain: Domain) -> c_int {
    pushed.iter().filter(|range| range.domain == domain).count() as c_int
}

fn push(domain: Domain, name: String) -> c_int {
    RANGES.fetch_add(1, Relaxed);
    let push = |pushed: &RefCell<Vec<OpenRange>>| {
        pushed.borrow_mut().push(OpenRange { domain, name });
        depth(&pushed.borrow(), domain) - 1
    };
    PUSHED.try_with(push).unwrap_or(-1)
}

extern "C" fn pop(domain: Domain) -> c_int {
    let pop = |pushed: &RefCell<Vec<OpenRange>>| {
        let pushed = &mut *pushed.borrow_mut();
        pushed.remove(pushed.iter().rposition(|range| range.domain == domain)?);
        Some(depth(pushed, domain))
    };
    PUSHED.try_with(pop).ok().flatten().unwrap_or(-1)
}

fn start(domain: Domain, name: String) -> u64 {
    let id = RANGES.fetch_add(1, Relaxed) + 1;
    lock(&STARTED).push((id, OpenRange { domain, name }));
    id
}

extern "C" fn end(id: u64) {
    lock(&STARTED).retain(|(known, _)| *known != id);
}

extern "C" fn end_in_domain(_: Domain, id: u64) {
    end(id)
}

fn mark(_: Domain, text: String) {
    let Some(words) = text.strip_prefix(MARK_PREFIX) else { return };
    match words.parse() {
        Ok(Label::Output(_)) if IS_CAPTURED.load(Relaxed) => {}
        // An error of the device reaches the program at its next call.
        Ok(label) => _ = serve::serve_if_started(|runtime| runtime.label(label)),
        Err(problem) => process::unsupported(format!("the NVTX mark `{text}`: {problem}")),
    }
}

/// The handle of a string, which stays valid for ever.
fn register(_: Domain, text: String) -> usize {
    Box::leak((text + "\0").into_boxed_str()).as_ptr() as usize
}

fn create_domain(_: Domain, name: String) -> Domain {
    let mut domains = lock(&DOMAINS);
    if let Some(known) = domains.iter().find(|known| known.to_bytes() == name.as_bytes()) {
        return known.as_ptr() as Domain;
    }
    let handle = register(0, name);
    // SAFETY: a registered string ends in a zero, and is never freed.
    domains.push(unsafe { CStr::from_ptr(handle as _) });
    handle
}

/// The address of a C function that reads its text with `$read` and passes it to `$handle`.
macro_rules! entry {
    ($handle:ident($read:ident($text:ty) $(in $domain:ident)?) -> $result:ty) => {{
        unsafe extern "C" fn entry($($domain: Domain,)? text: *const $text) -> $result {
            // SAFETY: NVTX's documentation asks that of the program.
            $handle([0, $($domain)?].into_iter().sum(), unsafe { $read(text) })
        }
        entry as *const () as usize
    }};
}

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    function_table: unsafe extern "C" fn(c_int, *mut *const *mut usize, *mut c_uint) -> c_int,
}

/// # Safety
/// Only NVTX may call it.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: unsafe extern "C" fn(u32) -> *const Callbacks,
) -> c_int {
    // By `NvtxCallbackIdCore` and `NvtxCallbackIdCore2`.
    let core = [
        (1, entry!(mark(message(Attributes)) -> ())),
        (2, entry!(mark(narrow(c_char)) -> ())),
        (3, entry!(mark(wide(u32)) -> ())),
        (4, entry!(start(message(Attributes)) -> u64)),
        (5, entry!(start(narrow(c_char)) -> u64)),
        (6, entry!(start(wide(u32)) -> u64)),
        (7, end as *const () as usize),
        (8, entry!(push(message(Attributes)) -> c_int)),
        (9, warpguard_range_push as *const () as usize),
        (10, entry!(push(wide(u32)) -> c_int)),
        (11, warpguard_range_pop as *const () as usize),
    ];
    let with_domains = [
        (1, entry!(mark(message(Attributes) in domain) -> ())),
        (2, entry!(start(message(Attributes) in domain) -> u64)),
        (3, end_in_domain as *const () as usize),
        (4, entry!(push(message(Attributes) in domain) -> c_int)),
        (5, pop as *const () as usize),
        (10, entry!(register(narrow(c_char) in domain) -> usize)),
        (11, entry!(register(wide(u32) in domain) -> usize)),
        (12, entry!(create_domain(narrow(c_char)) -> Domain)),
        (13, entry!(create_domain(wide(u32)) -> Domain)),
    ];
    // SAFETY: NVTX gives tables whose entries, up to their size, point to its function pointers.
    unsafe {
        let Some(callbacks) = export_table(1).as_ref() else { return 0 };
        for (module, functions) in [(1, &core[..]), (5, &with_domains)] {
            let (mut table, mut size) = (std::ptr::null(), 0);
            if (callbacks.function_table)(module, &mut table, &mut size) != 0 {
                for &(index, function) in functions.iter().filter(|(index, _)| *index < size) {
                    **table.add(index as usize) = function;
                }
            }
        }
    }
    1
}

/// As `nvtxRangePushA`. The Python package calls this and the next two, so it needs no NVTX.
///
/// # Safety
/// As for [`narrow`].
#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_range_push(name: *const c_char) -> c_int {
    // SAFETY: as the caller says.
    push(0, unsafe { narrow(name) })
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_range_pop() -> c_int {
    pop(0)
}

/// # Safety
/// As for [`narrow`].
#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_mark(text: *const c_char) {
    // SAFETY: as the caller says.
    mark(0, unsafe { narrow(text) })
}
