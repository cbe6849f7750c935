/* Gives variables the values of a case, and reports results, for a configuration.
 *
 * Standard input starts with its own size in 8 bytes. Then each input has its number of values in
 * 16 bytes, and each value is an integer and a double. At the exit, descriptor 255 gets each result
 * that was reached: its number and its elements as words, and then a kind and 8 bytes a number.
 * The kind of a number that was never set is 0. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { int64_t whole; double real; } Value;

static struct {
    const struct warpguard_view *view;
    /* Set while it is watched. */
    const char *place;
    size_t size, elements, room;
    char *kept;
} results[WARPGUARD_RESULTS + 1];

/* Only a module with checks has these. */
__attribute__((weak)) int warpguard_is_set(const void *start, size_t size);
__attribute__((weak)) void warpguard_copy_state(char *to, const char *from, size_t size);

static int is_set(const void *start, size_t size) { return !warpguard_is_set || warpguard_is_set(start, size); }

static _Noreturn void refuse(const char *name, const char *problem) {
    const char *parts[] = {"warpguard: ", name, problem};
    for (int at = 0; at < 3; at++) (void)!write(2, parts[at], strlen(parts[at]));
    abort();
}

static void read_all(void *to, size_t size) {
    for (ssize_t done; size; size -= done, to = (char *)to + done)
        if ((done = read(0, to, size)) <= 0) refuse("input", ": the case's values are cut short\n");
}

static Value *inputs;

/* Before the program can read what isn't meant for it. */
__attribute__((constructor(102))) static void read_inputs(void) {
    if (!WARPGUARD_HAS_VALUES) return;
    uint64_t size;
    read_all(&size, sizeof size);
    read_all(inputs = malloc(size), size);
}

static const Value *input(unsigned number) {
    const Value *at = inputs;
    while (number--) at += 1 + at->whole;
    return at;
}

static Value load(const char *at, unsigned kind) {
    union { uint64_t bits; float narrow; double wide; long double widest; } any = {0};
    unsigned size = kind % WARPGUARD_SIGNED, unused = (64 - 8 * size) % 64;
    memcpy(&any, at, size);
    if (kind & WARPGUARD_FLOAT) return (Value){0, size == 4 ? any.narrow : size == 8 ? any.wide : (double)any.widest};
    return (Value){kind & WARPGUARD_SIGNED ? (int64_t)(any.bits << unused) >> unused : (int64_t)any.bits, 0};
}

static void store(char *at, unsigned kind, Value value) {
    union { int64_t bits; float narrow; double wide; long double widest; } any = {value.whole};
    unsigned size = kind % WARPGUARD_SIGNED;
    if (kind & WARPGUARD_BOOL) any.bits = value.whole != 0;
    if (kind == WARPGUARD_FLOAT + 4) any.narrow = (float)value.real;
    if (kind == WARPGUARD_FLOAT + 8) any.wide = value.real;
    if (kind == WARPGUARD_FLOAT + 16) any.widest = value.real;
    memcpy(at, &any, size);
}

#define EACH_NUMBER(view, start, elements) \
    for (size_t element = 0; element < (elements); element++) \
        for (const struct warpguard_leaf *leaf = (view)->leaves; leaf < (view)->leaves + (view)->leaf_count; leaf++) \
            for (char *at = (start) + element * (view)->stride + leaf->offset, \
                      *end = at + leaf->count * (leaf->kind % WARPGUARD_SIGNED); at < end; at += leaf->kind % WARPGUARD_SIGNED)

void warpguard_assign(const struct warpguard_view *view, volatile void *place, unsigned long size) {
    const Value *value = input(view->number);
    size_t numbers = 0;
    for (unsigned leaf = 0; leaf < view->leaf_count; leaf++) numbers += view->leaves[leaf].count;
    size_t elements = (size_t)value++->whole / numbers;
    char *start = (char *)place;
    if (!size) *(char **)place = start = calloc(elements + 1, view->stride);
    else if (elements * view->stride > size) refuse(view->name, ": the case has more values than the variable holds\n");
    EACH_NUMBER(view, start, elements) {
        store(at, leaf->kind, *value);
        int64_t kept = load(at, leaf->kind).whole;
        double real = leaf->kind & WARPGUARD_SIGNED ? (double)kept : (double)(uint64_t)kept;
        /* A character has no double, and any sign. */
        int overflows = __builtin_isinf(load(at, leaf->kind).real) && !__builtin_isinf(value->real);
        if (leaf->kind & WARPGUARD_FLOAT ? overflows : real < value->real || real > value->real)
            refuse(view->name, ": the case has a value that the variable can't hold\n");
        value++;
    }
}

void warpguard_watch(const struct warpguard_view *view, const volatile void *place, unsigned long size) {
    results[view->number].view = view;
    results[view->number].place = (const char *)place;
    results[view->number].size = size;
}

static void keep(unsigned number) {
    __typeof__(&results[0]) result = &results[number];
    if (!result->place) return;
    const struct warpguard_view *view = result->view;
    if (!result->size && !is_set(result->place, sizeof(char *))) return;
    const char *start = result->size ? result->place : *(const char *const *)result->place;
    int64_t elements = view->length;
    if (!start || (view->rule == WARPGUARD_STRING && !is_set(start, 1))) return;
    if (view->rule == WARPGUARD_STRING) elements = strnlen(start, result->size ? result->size : SIZE_MAX / 2);
    if (view->rule == WARPGUARD_BY_INPUT) elements = input(view->length)[1].whole;
    if (view->rule == WARPGUARD_BY_RESULT) {
        keep(view->length);
        if (!results[view->length].kept) refuse(view->name, ": its length has no value yet\n");
        if (!is_set(results[view->length].kept, 1)) return;
        elements = load(results[view->length].kept, results[view->length].view->leaves->kind).whole;
    }
    if (elements < 0 || (uint64_t)elements > (result->size ? result->size : 1 << 28) / view->stride)
        refuse(view->name, ": its length is more than the variable holds, or negative\n");
    size_t bytes = (size_t)elements * view->stride;
    if (bytes >= result->room) result->kept = realloc(result->kept, result->room = bytes + 1);
    memcpy(result->kept, start, bytes);
    if (warpguard_copy_state) warpguard_copy_state(result->kept, start, bytes);
    result->elements = (size_t)elements;
}

void warpguard_keep(const struct warpguard_view **view) {
    keep((*view)->number);
    results[(*view)->number].place = 0;
}

static char pending[252];
static size_t pending_size;

static void put(const void *data, size_t size) {
    if (!size || pending_size + size > sizeof pending) {
        (void)!write(255, pending, pending_size);
        pending_size = 0;
    }
    memcpy(pending + pending_size, data, size);
    pending_size += size;
}

__attribute__((destructor)) static void report(void) {
    for (unsigned number = 0; number < WARPGUARD_RESULTS; number++) {
        keep(number);
        if (!results[number].kept) continue;
        put((uint32_t[]){number, results[number].elements}, 8);
        EACH_NUMBER(results[number].view, results[number].kept, results[number].elements) {
            Value value = load(at, leaf->kind);
            put(&(unsigned char){is_set(at, leaf->kind % WARPGUARD_SIGNED) ? leaf->kind : 0}, 1);
            put(leaf->kind & WARPGUARD_FLOAT ? (void *)&value.real : &value.whole, 8);
        }
    }
    put("", 0);
}
