/* What is linked into every module. All is weak, for programs that bring their own.
 * CHECKS says whether the module has run-time checks. */
#include <errno.h>
#include <stdint.h>
#include <string.h>

#define IMPORT(name) __attribute__((import_module("warpguard"), import_name(name)))
#define WEAK __attribute__((weak))
IMPORT("output_buffer") void warpguard_output_buffer(void *end_and_start);
IMPORT("stop") _Noreturn void warpguard_stop(int why, size_t detail);
/* The reasons are those of `abi::Stop`, and the check's number is that of `checks.rs`. */
enum { NEEDS_HEAP = 5, BAD_FREE = 13, FAILED_CHECK = 14 };
enum { STACK_PROTECTOR = 1, OVERLAPPING_COPY = 3 };

/* It tells the translator that stack and heap may be sized freely. */
__attribute__((export_name("warpguard_fitted"))) void warpguard_fitted(void) {}

/* Variables follow the constants, and memory is writable from an aligned address on. This one aligns
 * the start of all variables, so that no constant lies beyond that address. */
__attribute__((used, aligned(16))) char warpguard_alignment = 1;

WEAK uintptr_t __stack_chk_guard = 0xe2d1c300;
WEAK void __stack_chk_fail(void) { warpguard_stop(FAILED_CHECK, STACK_PROTECTOR); }

/* The C library would flush the first line, before it finds that there is no terminal. Cases whose
 * lines differ in length would then write one at a time, and not as a warp. `setvbuf` may be the
 * program's own, so this sets wasi-libc's field, if it finds that in its place. */
extern WEAK struct { void *before[5], *end, *start, *after[7]; int descriptor, mode, line_end; } __stdout_FILE;
__attribute__((constructor(101))) static void buffer_output(void) {
    if (!&__stdout_FILE || __stdout_FILE.descriptor != 1 || __stdout_FILE.line_end != '\n') return;
    __stdout_FILE.line_end = -1;
    warpguard_output_buffer(&__stdout_FILE.end);
}

/* The only time zone is UTC. The C library's functions for that follow null pointers, which is harmless elsewhere. */
void __wrap___secs_to_zone(long long time, int is_local, int *is_summer, int *offset, long *other_offset, const char **name) {
    *is_summer = *offset = 0, *name = "UTC";
    if (other_offset) *other_offset = 0;
}
const char *__wrap___tm_to_tzname(const void *time) { return "UTC"; }

#include "heap.c"
#if CHECKS
#include "library.c"
#endif
