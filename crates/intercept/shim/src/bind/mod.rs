//! Finds the target of each exported function at its first call.
//!
//! A stub loads the address of its [`Slot`] into a scratch register and jumps to the slot's target.
//! That is [`warpguard_bind`] at first, and afterwards a hook or the real driver's function, so a
//! forwarded call costs one jump and we needn't know its arguments.

mod lookup;

use crate::constants::*;
use crate::entry::Entry;
use crate::graphs::calls;
use crate::process::{self, lock, process, real_driver};
use crate::symbols::{is_known, split_stream_suffix};
use std::arch::naked_asm;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};

/// The data behind one stub. The launcher's build script generates the same layout in assembly.
#[repr(C)]
pub struct Slot {
    target: AtomicUsize,
    name: AtomicPtr<c_char>,
    /// The major version of the runtime API; 0 for the driver API.
    runtime: AtomicUsize,
    /// The function that the real `cuGetProcAddress` returned; 0 for an exported symbol.
    real: AtomicUsize,
}

/// The number of stubs that `cuGetProcAddress` can hand out, besides the exported ones.
const SPARES: usize = 2048;
static SPARE_SLOTS: [Slot; SPARES] = [const {
    Slot {
        target: AtomicUsize::new(0),
        name: AtomicPtr::new(std::ptr::null_mut()),
        runtime: AtomicUsize::new(0),
        real: AtomicUsize::new(0),
    }
}; SPARES];

fn all_entries() -> Vec<&'static Entry> {
    let others = &[lookup::ENTRIES, lookup::CUDART, calls::ENTRIES, calls::IN_EVERY_RUN];
    [crate::driver::TABLES, crate::cpu_driver::TABLES, crate::cudart::TABLES, others]
        .concat()
        .concat()
}

/// The entry points that apply to this process's device, by name.
static ENTRIES: LazyLock<HashMap<&str, &Entry>> = LazyLock::new(|| {
    let applies = |entry: &&Entry| entry.scope.applies(real_driver().is_some());
    all_entries().into_iter().filter(applies).map(|entry| (entry.name, entry)).collect()
});

/// The address of the shim's function for an exported symbol, or `None` if the shim doesn't hook
/// it. The hook forwards to `real`.
pub fn hook(symbol: &str, real: usize) -> Option<usize> {
    let (name, per_thread) = split_stream_suffix(symbol);
    ENTRIES.get(name).map(|entry| entry.bind(per_thread, real))
}

/// The address of a stub that is bound at its first call, as an exported function is. If the shim
/// doesn't hook `symbol`, the stub forwards to `real`.
pub fn spare_stub(symbol: &str, real: usize) -> usize {
    static TAKEN: Mutex<Vec<(String, usize)>> = Mutex::new(Vec::new());
    let mut taken = lock(&TAKEN);
    let known = taken.iter().position(|(name, target)| name == symbol && *target == real);
    let index = known.unwrap_or_else(|| {
        let slot = SPARE_SLOTS.get(taken.len()).expect("more stubs than the driver has functions");
        slot.name.store(CString::new(symbol).unwrap_or_default().into_raw(), SeqCst);
        slot.real.store(real, SeqCst);
        slot.target.store(warpguard_bind as *const () as usize, SeqCst);
        taken.push((symbol.to_owned(), real));
        taken.len() - 1
    });
    spare_stubs as *const () as usize + index * STUB_SIZE
}

/// The target of a stub whose function the real driver lacks.
extern "C" fn absent() -> i32 {
    CUDA_ERROR_NOT_SUPPORTED
}

/// The target of a first call from a signal handler that has interrupted the allocator.
extern "C" fn shutting_down() -> usize {
    crate::entry::SHUTTING_DOWN
}

/// Finds the function that a stub should jump to, and stores it in the slot for later calls.
extern "C" fn resolve(slot: &Slot) -> usize {
    if crate::locks::is_allocating() {
        return shutting_down as *const () as usize;
    }
    // SAFETY: a slot's name is a string that lives as long as the slot.
    let symbol = unsafe { CStr::from_ptr(slot.name.load(SeqCst)) }.to_str().unwrap_or_default();
    let target = if let Some(driver) = real_driver() {
        let given = Some(slot.real.load(SeqCst)).filter(|&real| real != 0);
        let real = given.or_else(|| driver.symbol(symbol));
        if process().serves && !is_known(symbol) {
            process::unsupported(format!(
                "the program calls `{symbol}`, which is newer than this warpguard and might change \
                 memory unseen; upgrade warpguard"
            ));
        }
        match real.map(|real| (real, hook(symbol, real))) {
            Some((real, None)) if process().traces => {
                process::print_line(&format!("{symbol} is forwarded"));
                return real;
            }
            Some((real, hook)) => hook.unwrap_or(real),
            None => absent as *const () as usize,
        }
    } else {
        // A function whose arguments changed with the major version has an entry for each.
        let versioned =
            format!("{}_cuda{}", split_stream_suffix(symbol).0, slot.runtime.load(SeqCst));
        hook(&(versioned + &symbol[split_stream_suffix(symbol).0.len()..]), 0)
            .or_else(|| hook(symbol, 0))
            .unwrap_or_else(|| {
                process::unsupported(format!(
                    "the program calls `{symbol}`, which the CPU device lacks; run it on a GPU"
                ))
            })
    };
    slot.target.store(target, SeqCst);
    target
}

#[cfg(target_arch = "x86_64")]
const STUB_SIZE: usize = 10;
#[cfg(target_arch = "aarch64")]
const STUB_SIZE: usize = 16;

/// The code of all spare stubs, one after another, each [`STUB_SIZE`] bytes long.
#[unsafe(naked)]
extern "C" fn spare_stubs() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".set warpguard_slot, 0",
        ".rept {count}",
        "lea r11, [rip + {slots} + warpguard_slot]",
        "jmp qword ptr [r11]",
        ".set warpguard_slot, warpguard_slot + {size}",
        ".endr",
        count = const SPARES, size = const size_of::<Slot>(), slots = sym SPARE_SLOTS,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".set warpguard_slot, 0",
        ".rept {count}",
        "adrp x17, {slots} + warpguard_slot",
        "add x17, x17, :lo12:{slots} + warpguard_slot",
        "ldr x16, [x17]",
        "br x16",
        ".set warpguard_slot, warpguard_slot + {size}",
        ".endr",
        count = const SPARES, size = const size_of::<Slot>(), slots = sym SPARE_SLOTS,
    );
}

/// Saves the argument registers around [`resolve`], and jumps to what it gives. No CUDA function
/// has more than four floating-point arguments.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn warpguard_bind() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi; push rsi; push rdx; push rcx; push r8; push r9",
        "sub rsp, 72",
        "movups [rsp], xmm0; movups [rsp + 16], xmm1",
        "movups [rsp + 32], xmm2; movups [rsp + 48], xmm3",
        "mov rdi, r11",
        "call {resolve}",
        "movups xmm0, [rsp]; movups xmm1, [rsp + 16]",
        "movups xmm2, [rsp + 32]; movups xmm3, [rsp + 48]",
        "add rsp, 72",
        "pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
        "jmp rax",
        resolve = sym resolve,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x8, x30, [sp, #-112]!",
        "stp x0, x1, [sp, #16]; stp x2, x3, [sp, #32]",
        "stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]",
        "stp d0, d1, [sp, #80]; stp d2, d3, [sp, #96]",
        "mov x0, x17",
        "bl {resolve}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]; ldp x2, x3, [sp, #32]",
        "ldp x4, x5, [sp, #48]; ldp x6, x7, [sp, #64]",
        "ldp d0, d1, [sp, #80]; ldp d2, d3, [sp, #96]",
        "ldp x8, x30, [sp], #112",
        "br x16",
        resolve = sym resolve,
    );
}

#[cfg(test)]
mod tests {
    use super::split_stream_suffix;
    use std::collections::HashSet;

    #[test]
    fn every_entry_is_exported_and_declared_once() {
        let lists =
            [include_str!("../../symbols/driver.txt"), include_str!("../../symbols/runtime.txt")];
        let symbols =
            lists.iter().flat_map(|list| list.lines()).flat_map(|line| line.split(' ').next());
        let exported: HashSet<&str> = symbols.map(|symbol| split_stream_suffix(symbol).0).collect();
        let mut seen = HashSet::new();
        for entry in super::all_entries() {
            assert!(exported.contains(entry.name.trim_end_matches("_cuda12")), "{}", entry.name);
            for on_gpu in [false, true].into_iter().filter(|&gpu| entry.scope.applies(gpu)) {
                assert!(seen.insert((entry.name, on_gpu)), "{} is declared twice", entry.name);
            }
        }
    }
}
