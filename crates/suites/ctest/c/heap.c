/* The allocator, as a part of runtime.c. The C library's takes whole pages of 64 KiB and is 12 KB of code.
 *
 * Sizes are rounded to four classes for each doubling. A freed block waits for another request of
 * its class, so every call takes a few steps. With checks, the headers and the rounding are redzones,
 * and a freed block first spends some time in quarantine, where any access to it is found. */
IMPORT("heap_start") char *warpguard_heap_start(void);
IMPORT("heap_end") char *warpguard_heap_end(void);
IMPORT("heap_limit") size_t warpguard_heap_limit(void);
IMPORT("paint") void warpguard_paint(void *start, size_t size, int state);
IMPORT("poison") void warpguard_poison(void *start, size_t size);
IMPORT("unset") void warpguard_unset(void *byte);
void warpguard_copy_state(char *to, const char *from, size_t size);

/* Those of `shadow::State`. */
enum { SET = 0, UNSET = 1, REDZONE = 4, FREED = 16 };
enum { QUARANTINE_BYTES = 256 << 10, WIDEST_REDZONE = 1024 };
enum { USED = 0x75736564, FREE = 0x66726565, ALIGNED = 0x616c6967 };
/* With checks, `size` is what the program asked for. Of an aligned block, `next` is the header of the
 * one that it lies in. */
typedef struct Header { size_t size, class, state; struct Header *next; } Header;

static Header *waiting[104], *oldest, *newest;
static size_t used, quarantined;

#define paint(start, size, state) (CHECKS ? warpguard_paint(start, size, state) : (void)0)

static Header read_header(Header *block) {
    paint(block, sizeof *block, SET);
    Header header = *block;
    paint(block, sizeof *block, REDZONE);
    return header;
}

static void write_header(Header *block, Header header) {
    paint(block, sizeof *block, SET);
    *block = header;
    paint(block, sizeof *block, REDZONE);
}

static void link_to(Header *block, Header *next) {
    paint(block, sizeof *block, SET);
    block->next = next;
    paint(block, sizeof *block, REDZONE);
}

static size_t room_of(size_t class) { return class < 8 ? (class + 1) * 16 : ((class % 4 + 5) << (class / 4 - 1)) * 16; }

/* The redzone after an array holds one more element, if it has two or more and they aren't very large. */
static size_t with_redzone(size_t size) { return size + CHECKS * (size / 2 < WIDEST_REDZONE ? size / 2 : WIDEST_REDZONE); }

static void reuse(Header *block, size_t class) {
    link_to(block, waiting[class]);
    waiting[class] = block;
}

/* A block leaves when enough has been freed after it, or when the program may need its room. */
static void shorten_quarantine(void) {
    while (oldest) {
        Header *block = oldest, header = read_header(block);
        size_t later = quarantined - sizeof header - room_of(header.class);
        if (later < QUARANTINE_BYTES && quarantined <= warpguard_heap_limit() / 32) return;
        oldest = header.next;
        quarantined = later;
        reuse(block, header.class);
    }
}

/* Poisons all the room, so that `realloc` can grow into it. */
static void open_for_use(char *start, size_t size, size_t room) {
    if (!CHECKS) return;
    size_t whole = size & -16;
    warpguard_poison(start, room);
    paint(start + whole, room - whole, REDZONE);
    paint(start + whole, size - whole, UNSET);
}

static void *allocate(size_t size) {
    if (size > 1u << 30) {
        errno = ENOMEM;
        return 0;
    }
    if (CHECKS) shorten_quarantine();
    size_t units = size ? (with_redzone(size) - 1) / 16 : 0;
    int shift = units < 8 ? 0 : 29 - __builtin_clz(units);
    size_t class = 4 * shift + (units >> shift), room = room_of(class);
    Header *block = waiting[class];
    if (block) {
        waiting[class] = read_header(block).next;
    } else {
        char *start = warpguard_heap_start();
        block = (Header *)(start + used);
        used += sizeof(Header) + room;
        /* The place of the next header is already a redzone. */
        size_t needed = used + CHECKS * sizeof(Header);
        if (needed > (size_t)(warpguard_heap_end() - start)) warpguard_stop(NEEDS_HEAP, needed);
        paint(start + used, sizeof(Header), REDZONE);
    }
    write_header(block, (Header){CHECKS ? size : room, class, USED, 0});
    open_for_use((char *)(block + 1), size, room);
    return block + 1;
}

/* The header of a block that is in use. */
static Header header_of(void *pointer) {
    uintptr_t offset = (uintptr_t)pointer - sizeof(Header) - (uintptr_t)warpguard_heap_start();
    if (offset % 16 || offset >= used) warpguard_stop(BAD_FREE, 0);
    Header header = read_header((Header *)pointer - 1);
    if (header.state != USED && header.state != ALIGNED) warpguard_stop(BAD_FREE, 0);
    return header;
}

static void release(void *pointer) {
    if (!pointer) return;
    Header *block = (Header *)pointer - 1, header = header_of(pointer);
    if (header.state == ALIGNED) {
        write_header(block, (Header){0, 0, FREE, 0});
        block = header.next;
        header = read_header(block);
    }
    write_header(block, (Header){0, header.class, FREE, 0});
    if (!CHECKS) return reuse(block, header.class);
    paint(block + 1, room_of(header.class), FREED);
    if (oldest) link_to(newest, block);
    else oldest = block;
    newest = block;
    quarantined += sizeof header + room_of(header.class);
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
WEAK size_t malloc_usable_size(void *pointer) { return pointer ? header_of(pointer).size : 0; }

/* Painting starts at a multiple of 16. */
static void grow_in_place(char *start, Header header, size_t size) {
    size_t at = header.size;
    for (; at % 16 && at < size; at++) warpguard_unset(start + at);
    if (at < size) paint(start + at, size - at, UNSET);
    header.size = size;
    write_header((Header *)start - 1, header);
}

WEAK void *realloc(void *old, size_t size) {
    if (!old) return allocate(size);
    Header header = header_of(old);
    if (!CHECKS && size <= header.size) return old;
    /* With checks, a small block always moves, so that a pointer to the old one is found. */
    if (CHECKS && header.state == USED && size > 256 && size >= header.size && size <= 1u << 30 &&
        with_redzone(size) <= room_of(header.class)) {
        grow_in_place(old, header, size);
        return old;
    }
    void *moved = allocate(size);
    if (moved) {
        if (header.size < size) size = header.size;
        memcpy(moved, old, size);
        if (CHECKS) warpguard_copy_state(moved, old, size);
        release(old);
    }
    return moved;
}

WEAK void *aligned_alloc(size_t alignment, size_t size) {
    if (alignment <= 16) return allocate(size);
    char *outer = allocate((size | alignment) >> 30 ? SIZE_MAX : size + alignment);
    if (!outer) return 0;
    Header *inner = (Header *)(outer + alignment - (uintptr_t)outer % alignment) - 1;
    paint(outer, size + alignment, REDZONE);
    paint(inner + 1, size, UNSET);
    write_header(inner, (Header){size, 0, ALIGNED, (Header *)outer - 1});
    return inner + 1;
}

/* Its result goes straight to the program, so it has Linux's numbers for EINVAL and ENOMEM. */
WEAK int posix_memalign(void **result, size_t alignment, size_t size) {
    if (alignment < sizeof(void *) || alignment & (alignment - 1)) return 22;
    void *pointer = aligned_alloc(alignment, size);
    if (pointer) *result = pointer;
    return pointer ? 0 : 12;
}
