/* What is linked into every module: mostly an allocator, since the C library's takes whole pages of
 * 64 KiB and is 12 KB of code.
 *
 * Sizes are rounded to four classes for each doubling. A freed block waits for another request of
 * its class, so every call takes a few steps. All is weak, for programs that bring their own. */
#include <errno.h>
#include <stdint.h>
#include <string.h>

#define IMPORT(name) __attribute__((import_module("warpguard"), import_name(name)))
#define WEAK __attribute__((weak))
IMPORT("heap_start") char *warpguard_heap_start(void);
IMPORT("heap_end") char *warpguard_heap_end(void);
IMPORT("stop") _Noreturn void warpguard_stop(int why, size_t detail);
enum { NEEDS_HEAP = 5, DIVISION_BY_ZERO = 8, BAD_FREE = 13 };

/* It tells the translator that stack and heap may be sized freely. */
__attribute__((export_name("warpguard_fitted"))) void warpguard_fitted(void) {}

_Noreturn void __ubsan_handle_divrem_overflow_minimal_abort(void) { warpguard_stop(DIVISION_BY_ZERO, 0); }

/* The C library would flush the first line, before it finds that there is no terminal. Cases whose
 * lines differ in length would then write one at a time, and not as a warp. `setvbuf` may be the
 * program's own, so this sets wasi-libc's field, if it finds that in its place. */
extern WEAK struct { void *others[14]; int descriptor, mode, line_end; } __stdout_FILE;
__attribute__((constructor(101))) static void buffer_output(void) {
    if (&__stdout_FILE && __stdout_FILE.descriptor == 1 && __stdout_FILE.line_end == '\n') __stdout_FILE.line_end = -1;
}

enum { USED = 0x75736564, FREE = 0x66726565, ALIGNED = 0x616c6967 };
/* Of an aligned block, `next` is the header of the one that it lies in. */
typedef struct Header { size_t size, class, state; struct Header *next; } Header;

static Header *waiting[104];
static size_t used;

static void *allocate(size_t size) {
    if (size > 1u << 30) {
        errno = ENOMEM;
        return 0;
    }
    size_t units = size ? (size - 1) / 16 : 0;
    int shift = units < 8 ? 0 : 29 - __builtin_clz(units);
    size_t class = 4 * shift + (units >> shift);
    Header *block = waiting[class];
    if (block) {
        waiting[class] = block->next;
    } else {
        size_t rounded = (((units >> shift) + 1) << shift) * 16;
        char *start = warpguard_heap_start();
        block = (Header *)(start + used);
        used += sizeof(Header) + rounded;
        if (used > (size_t)(warpguard_heap_end() - start)) warpguard_stop(NEEDS_HEAP, used);
        block->size = rounded;
        block->class = class;
    }
    block->state = USED;
    return block + 1;
}

static Header *header(void *pointer) {
    Header *block = (Header *)pointer - 1;
    if ((uintptr_t)pointer % 16 || (block->state != USED && block->state != ALIGNED)) warpguard_stop(BAD_FREE, 0);
    return block;
}

static void release(void *pointer) {
    if (!pointer) return;
    Header *block = header(pointer);
    if (block->state == ALIGNED) {
        block->state = FREE;
        block = block->next;
    }
    block->state = FREE;
    block->next = waiting[block->class];
    waiting[block->class] = block;
}

static void *allocate_zeros(size_t count, size_t size) {
    void *pointer = allocate(__builtin_mul_overflow(count, size, &size) ? SIZE_MAX : size);
    return pointer ? memset(pointer, 0, size) : 0;
}

WEAK void *malloc(size_t size) { return allocate(size); }
WEAK void *__libc_malloc(size_t size) { return allocate(size); }
WEAK void free(void *pointer) { release(pointer); }
WEAK void __libc_free(void *pointer) { release(pointer); }
WEAK void *calloc(size_t count, size_t size) { return allocate_zeros(count, size); }
WEAK void *__libc_calloc(size_t count, size_t size) { return allocate_zeros(count, size); }
WEAK size_t malloc_usable_size(void *pointer) { return pointer ? header(pointer)->size : 0; }

WEAK void *realloc(void *old, size_t size) {
    if (!old) return allocate(size);
    size_t kept = header(old)->size;
    if (size <= kept) return old;
    void *moved = allocate(size);
    if (moved) {
        memcpy(moved, old, kept);
        release(old);
    }
    return moved;
}

WEAK void *aligned_alloc(size_t alignment, size_t size) {
    if (alignment <= 16) return allocate(size);
    char *outer = allocate((size | alignment) >> 30 ? SIZE_MAX : size + alignment);
    if (!outer) return 0;
    Header *inner = (Header *)(outer + alignment - (uintptr_t)outer % alignment) - 1;
    *inner = (Header){size, 0, ALIGNED, (Header *)outer - 1};
    return inner + 1;
}

WEAK int posix_memalign(void **result, size_t alignment, size_t size) {
    if (alignment < sizeof(void *) || alignment & (alignment - 1)) return EINVAL;
    void *pointer = aligned_alloc(alignment, size);
    if (pointer) *result = pointer;
    return pointer ? 0 : ENOMEM;
}
