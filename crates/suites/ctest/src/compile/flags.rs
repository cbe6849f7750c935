//! The compilers' flags: warpguard's own, and what becomes of the user's.

use crate::Checks;
use std::ffi::OsString;

/// Flags for every build. They keep the compiler from removing the faults that a test should find,
/// and from fusing float operations. Without `-fsigned-char`, an Arm host would differ from
/// WebAssembly.
pub(super) const COMMON_FLAGS: &[&str] = &[
    "-O2",
    "-ffp-contract=off",
    "-fno-delete-null-pointer-checks",
    "-fno-finite-loops",
    "-fsigned-char",
    UNDECLARED,
];
const UNDECLARED: &str = "-Werror=implicit-function-declaration";
/// Accepts old C that GCC and earlier releases of clang only warn about.
pub(super) const LENIENT: &[&str] = &[
    "-Wno-error=implicit-int",
    "-Wno-error=int-conversion",
    "-Wno-error=incompatible-function-pointer-types",
];
/// Divisions are checked even with checks off, since a division by a zero that the compiler can see
/// would give any number.
const DIVISIONS: &str = "-fsanitize=integer-divide-by-zero";
const UNDEFINED: &str = "-fsanitize=shift,signed-integer-overflow,float-cast-overflow,array-bounds,vla-bound,unreachable,builtin";
/// The optimiser would remove a call of these whose result it knows or doesn't need, with any error in it.
const MEMORY_FUNCTIONS: &str = "malloc calloc realloc free aligned_alloc memalign strdup strndup memchr memcmp memccpy \
    bcmp strcpy stpcpy strncpy stpncpy strcat strncat strlen strnlen strcmp strncmp strcasecmp strncasecmp strchr \
    strrchr strstr strspn strcspn strpbrk sprintf snprintf vsprintf vsnprintf";
/// Sanitizers that need a library of their own. The checks take their place.
const REPLACED_SANITIZERS: [&str; 5] =
    ["address", "kernel-address", "hwaddress", "memory", "thread"];
/// How the flags start that choose an Arm processor or its conventions.
const ARM: &[&str] = &[
    "-mcpu=cortex-",
    "-mcpu=arm",
    "-mtune=cortex-",
    "-march=armv",
    "-mthumb",
    "-mno-thumb",
    "-marm",
    "-mfpu=",
    "-mfloat-abi=",
    "-mabi=aapcs",
    "-mlittle-endian",
    "-munaligned-access",
    "-mno-unaligned-access",
];

fn is_arm_flag(flag: &OsString) -> bool {
    ARM.iter().any(|start| flag.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// Whether the program is meant for a 32-bit Arm processor.
pub(super) fn is_for_arm(flags: &[OsString]) -> bool {
    flags.iter().any(is_arm_flag)
}

fn sanitizers(flag: &OsString) -> Option<std::str::Split<'_, char>> {
    Some(flag.to_str()?.strip_prefix("-fsanitize=")?.split(','))
}

/// Whether the user's flags name a sanitizer that the checks replace.
pub(super) fn asks_for_checks(flags: &[OsString]) -> bool {
    flags.iter().filter_map(sanitizers).flatten().any(|name| REPLACED_SANITIZERS.contains(&name))
}

/// The user's flags for the host's compiler.
pub(super) fn for_host(flags: &[OsString]) -> Vec<OsString> {
    let mut all = Vec::from_iter(is_for_arm(flags).then(|| "-funsigned-char".into()));
    // Otherwise a sanitizer only prints its finding, and the case passes.
    all.extend(flags.iter().find_map(sanitizers).map(|_| "-fno-sanitize-recover=all".into()));
    all.extend(flags.iter().filter(|flag| !is_arm_flag(flag)).cloned());
    all
}

/// The user's flags for compiling to WebAssembly.
pub(super) fn for_module(flags: &[OsString]) -> Vec<OsString> {
    let arm_types = ["-funsigned-char", "-Xclang", "-mlong-double-64"].map(OsString::from);
    let mut all = Vec::from_iter(arm_types.into_iter().filter(|_| is_for_arm(flags)));
    for flag in flags.iter().filter(|flag| !is_arm_flag(flag)) {
        match sanitizers(flag) {
            Some(names) => {
                let kept = names.filter(|name| !REPLACED_SANITIZERS.contains(name));
                all.extend(kept.map(|name| format!("-fsanitize={name}").into()));
            }
            // `-w` would also silence the error for an undeclared function.
            None if flag == "-w" => all.extend(["-Wno-everything", UNDECLARED].map(Into::into)),
            None => all.push(flag.clone()),
        }
    }
    all
}

/// The user's flags for linking a module. With `-O`, clang would hand it to `wasm-opt`, which drops
/// its names, and with `-fsanitize` it would look for that one's library.
pub(super) fn for_linker(flags: &[OsString]) -> Vec<OsString> {
    let is_kept = |flag: &&OsString| {
        !is_arm_flag(flag)
            && sanitizers(flag).is_none()
            && !flag.as_encoded_bytes().starts_with(b"-O")
    };
    flags.iter().filter(is_kept).cloned().collect()
}

/// The flags for the run-time checks. They come before the user's flags, which can therefore turn
/// single checks off.
pub(super) fn for_checks(checks: Checks, flags: &[OsString]) -> Vec<OsString> {
    let mut all = Vec::from(
        [DIVISIONS, "-fsanitize-minimal-runtime", "-fno-sanitize-recover=all"].map(OsString::from),
    );
    if checks == Checks::On {
        // Endless recursion must not become a loop.
        all.extend([UNDEFINED, "-fno-optimize-sibling-calls"].map(Into::into));
        // An array at the end of a struct may be longer than it says only if it says 0 or 1.
        all.push("-fstrict-flex-arrays=1".into());
        // At `-O0`, clang would not mark where the scopes of variables end.
        all.extend(["-Xclang", "-fsanitize-address-use-after-scope"].map(Into::into));
        all.extend(
            MEMORY_FUNCTIONS.split_whitespace().map(|name| format!("-fno-builtin-{name}").into()),
        );
        if flags.iter().any(|flag| flag == "-fwrapv" || flag == "-fno-strict-overflow") {
            all.push("-fno-sanitize=signed-integer-overflow,shift-base".into());
        }
    }
    all
}
