/* What a configuration adds to the program's sources. It includes nothing, so that the program's
 * own feature macros still come first. */
#pragma GCC system_header

/* `count` numbers, `offset` bytes into an element. The kind is the size, with these flags. */
enum { WARPGUARD_SIGNED = 32, WARPGUARD_FLOAT = 64, WARPGUARD_BOOL = 128 };
struct warpguard_leaf { unsigned offset, kind, count; };
#define WARPGUARD_KIND(value) (unsigned)(sizeof(value) + __extension__ _Generic((value), \
    float: WARPGUARD_FLOAT, double: WARPGUARD_FLOAT, long double: WARPGUARD_FLOAT, _Bool: WARPGUARD_BOOL, \
    char: ((char)-1 < 0) * WARPGUARD_SIGNED, signed char: WARPGUARD_SIGNED, short: WARPGUARD_SIGNED, \
    int: WARPGUARD_SIGNED, long: WARPGUARD_SIGNED, long long: WARPGUARD_SIGNED, unsigned char: 0, \
    unsigned short: 0, unsigned: 0, unsigned long: 0, unsigned long long: 0))

/* How many elements it has: `length`, the value of input or result `length`, or up to a zero. */
enum { WARPGUARD_FIXED, WARPGUARD_BY_INPUT, WARPGUARD_BY_RESULT, WARPGUARD_STRING };

struct warpguard_view {
    const char *name;
    unsigned number, rule, length, stride, leaf_count;
    const struct warpguard_leaf *leaves;
};

/* `place` has `size` bytes. With a size of 0, it holds a pointer to the elements. */
void warpguard_watch(const struct warpguard_view *view, const volatile void *place, unsigned long size);
/* Keeps the value that a watched result has now, and stops watching. */
void warpguard_keep(const struct warpguard_view **view);
void warpguard_assign(const struct warpguard_view *view, volatile void *place, unsigned long size);
