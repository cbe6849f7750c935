/* The checks on copies and on calls of the C library that single accesses can't make, as a part of
 * runtime.c. `ir/library.rs` sends the program's calls of F to `warpguard_F`. */
#include <stdio.h>
#include <unistd.h>

/* The shadow of the aligned word in which an address lies. */
IMPORT("state") uint32_t warpguard_state(uintptr_t address);

/* The offset of the first byte from `at` on that is not set, or else `size`. */
static size_t next_unset(const void *start, size_t at, size_t size) {
    while (at < size) {
        uintptr_t address = (uintptr_t)start + at;
        uint32_t states = warpguard_state(address) >> address % 4 * 8;
        at += states ? __builtin_ctz(states) / 8 : 4 - address % 4;
        if (states) break;
    }
    return at < size ? at : size;
}

int warpguard_is_set(const void *start, size_t size) { return next_unset(start, 0, size) == size; }

/* The load stops the case, and says why. */
static void require_set(const volatile char *start, size_t size) {
    size_t at = next_unset((const void *)start, 0, size);
    if (at < size) (void)start[at];
}

static int overlap(const char *to, size_t to_size, const char *from, size_t from_size) {
    return (uintptr_t)to - (uintptr_t)from < from_size || (uintptr_t)from - (uintptr_t)to < to_size;
}

/* Follows a copy, whose stores have marked all of `to` as set. */
void warpguard_copy_state(char *to, const char *from, size_t size) {
    if (overlap(to, size, from, size)) return;
    for (size_t at = 0; (at = next_unset(from, at, size)) < size; at++) {
        uintptr_t address = (uintptr_t)from + at;
        if ((uint8_t)(warpguard_state(address & -4) >> address % 4 * 8) != UNSET) require_set(from + at, 1);
        warpguard_unset(to + at);
    }
}

size_t warpguard_fwrite(const void *data, size_t size, size_t count, FILE *file) {
    require_set(data, size * count);
    return fwrite(data, size, count, file);
}

ssize_t warpguard_write(int descriptor, const void *data, size_t size) {
    require_set(data, size);
    return write(descriptor, data, size);
}

static void require_apart(const char *to, size_t to_size, const char *from, size_t from_size) {
    if (to_size && overlap(to, to_size, from, from_size)) warpguard_stop(FAILED_CHECK, OVERLAPPING_COPY);
}

char *warpguard_strcpy(char *to, const char *from) {
    size_t size = strlen(from) + 1;
    require_apart(to, size, from, size);
    return memcpy(to, from, size);
}

char *warpguard_strncpy(char *to, const char *from, size_t size) {
    size_t length = strnlen(from, size);
    require_apart(to, size, from, length + (length < size));
    return strncpy(to, from, size);
}

char *warpguard_strcat(char *to, const char *from) {
    warpguard_strcpy(to + strlen(to), from);
    return to;
}
