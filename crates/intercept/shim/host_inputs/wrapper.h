// Helpers for the functions that are preloaded in place of the C library's.
#pragma once
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include "streams.h"
#include <dlfcn.h>

#define CALLER __builtin_return_address(0)

// The function that the program would call without us.
#define REAL(name)                                     \
    ({                                                 \
        static void *_Atomic found;                    \
        if (!found) found = dlsym(RTLD_NEXT, #name);   \
        (__typeof__(&name))(void *)found;              \
    })

#pragma GCC visibility push(hidden)
// Fills the bytes as the first run did.
void repeat_random(void *bytes, size_t len, const void *caller);
struct timespec;
// `deadline`, or a copy in `room` that is by the real clock.
const struct timespec *real_deadline(const struct timespec *deadline, struct timespec *room, const void *caller);
#pragma GCC visibility pop
