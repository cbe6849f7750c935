/* Makes the error that its first argument names, if the second is 1. With 0, the same code is correct.
 * The line that is to blame has the error's name in quotes, or in brackets if it is another line. */
#include <alloca.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct far { char gap[1 << 15]; int field; };
struct record { char name[4]; int count; };
struct wide { char gap[90], last; };
static struct wide rows[2];
static char global[5], initialised[3] = {1, 2, 3};
static char placed[3] __attribute__((section(".noinit")));
static const char tiny[] = "a", unterminated[4] = "abcd";
static const short table[3] = {1, 2, 3};

static void put(char *to, int at) { to[at] = 1; /* [stack] [before] [global] [initialised] [heap] [heap before] [aligned] [grown] [vla] [alloca] [by value] [section] [returned and reused] */ }
static void put_last(struct wide *all, int at) { all[at].last = 1; /* [stack rows] [global rows] [heap rows] */ }
static void take(struct wide copy, int at) { put(&copy.last, at); }
static int get(const short *from, int at) { return from[at]; /* [table] */ }
static int *address_of(int *variable) { return variable; }
static int *dangling(void) { int local = 1; return address_of(&local); }
static char *kept;
static void keep_address(void) { char local[1]; kept = local; }
static char *buffer(int is_local) { char local[1], *result = is_local ? local : global; return result; }
static void put_beside_local(char *to) { char local[1]; put(local, 0), put(to, 0); }
static int count_of(struct record passed) { return passed.count + 1; /* [unset argument] */ }
static int forever(int depth, int end) { return depth == end ? 0 : forever(depth | 1, end); /* [recursion] */ }
static int order(const void *a, const void *b) { return memcmp(a, b, 1); /* [qsort] */ }

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    const int wrong = argv[2][0] == '1';
    char local[6], *block = malloc(10), *text = "x";
    int words[2] = {1, 2}, *cells = malloc(2 * sizeof *cells), result = 0, unset;
    struct record record, copy;
    static struct far far;
    fputs("started", stdout);
#define IS(name) (!strcmp(argv[1], name))
    if IS("null") (wrong ? NULL : &far)->field = 1;
    if IS("stack") put(local, 5 + wrong);
    if IS("before") put(local, -wrong);
    if IS("global") put(global, 4 + wrong);
    if IS("initialised") put(initialised, 2 + wrong);
    if IS("table") get(table, 2 + wrong);
    if IS("memcmp") result = memcmp("ab\0\0", "ab", 3 + wrong);
    if IS("unterminated") { if (wrong) puts(unterminated); }
    if IS("after literal") { if (wrong) puts(&"xyz"[4]); }
    if IS("member") record.name[3 + wrong] = 1;
    if IS("vla") { char array[argc + 4]; put(array, 6 + wrong); }
    if IS("alloca") put(alloca(7), 6 + wrong);
    if IS("by value") take(rows[0], wrong);
    if IS("stack rows") { struct wide pair[2]; put_last(pair, 1 + wrong); }
    if IS("global rows") put_last(rows, 1 + wrong);
    if IS("heap rows") put_last(malloc(sizeof rows), 1 + wrong);
    if IS("strcpy") strcpy(local, wrong ? "sixsix" : "five5");
    if IS("memcpy") memcpy(&copy, words, sizeof words + wrong);
    if IS("overlap") memcpy(local + 3 - wrong, local, 3);
    if IS("strlen") memset(local, 'x', 6), local[5] = wrong, result = strlen(local);
    if IS("qsort") memset(block, 0, 10), qsort(block, 10 + wrong, 1, order);
    if IS("write") memset(block, '.', 10), fwrite(block, 1, 10 + wrong, stderr);
    if IS("heap") put(block, 9 + wrong);
    if IS("heap before") put(block, -wrong);
    if IS("aligned") put(aligned_alloc(64, 64), 63 + wrong);
    if IS("grown") put(realloc(malloc(260), 291), 290 + wrong);
    if IS("freed") { if (wrong) free(block); free(malloc(10)); block[0] = 1; }
    if IS("freed large") { char *large = malloc(270000); if (wrong) free(large); (void)malloc(270000), *large = 1; }
    if IS("moved") { char *moved = realloc(block, 11); (wrong ? block : moved)[0] = 1; }
    if IS("free twice") free(block), free(wrong ? block : NULL);
    if IS("free local") free(wrong ? local : block);
    if IS("scope") { int *pointer = words; { int inner = 1; if (wrong) pointer = &inner; } result = *pointer; }
    if IS("returned") result = *(wrong ? dangling() : words) + 1;
    if IS("returned and reused") put_beside_local(buffer(wrong));
    if IS("kept address") keep_address(), *(wrong ? kept : local) = 1;
    if IS("unset half") { memset(cells, 0, 4 - wrong); result = *cells + 1; }
    if IS("unset digit") { local[0] = '1'; if (!wrong) local[1] = 0; result = atoi(local); }
    if IS("unset text") { memset(block, 'x', 4 + 5 * !wrong), block[9] = 0; result = strlen(block); }
    if IS("unset output") memset(block, '.', 10 - wrong), fwrite(block, 1, 10, stderr);
    if IS("unset copy") { if (!wrong) record.count = 1; copy = record; result = copy.count > 0; }
    if IS("unset argument") { if (!wrong) record.count = 1; result = count_of(record); }
    if IS("unset after realloc") { cells[0] = 1, cells = realloc(cells, 40); result = cells[wrong] + 1; }
    if IS("section") put(placed, 2 + wrong);
    if IS("last member") { struct { int count; char text[4]; } both[2], *first = both; first->text[3 + wrong] = 1; }
    if IS("overlapping strings") strcpy(local, "abc"), strcpy(local, local + 2 - wrong);
    if IS("function type") { int (*call)(int, int) = (int (*)(int, int))abs; if (wrong) call(1, 2); }
    if IS("unset variable") { if (!wrong) unset = 1; result = unset; }
    if IS("unset member") { if (!wrong) record.count = 1; result = record.count > 0; }
    if IS("unset heap") { cells[0] = 1; result = cells[wrong] + 1; }
    if IS("unset byte") { local[0] = 1; result = local[wrong]; }
    if IS("tiny constant") (wrong ? (char *)tiny : local)[1] = 0;
    if IS("literal") (wrong ? text : local)[0] = 'y';
    if IS("recursion") forever(0, -wrong);
    if IS("shift") (void)(1u << (31 + wrong));
    if IS("add") (void)(INT_MAX + wrong);
    if IS("multiply") result = (INT_MAX / 2 + wrong) * 2;
    if IS("negate") result = -(INT_MIN + !wrong);
    if IS("remainder") result = (INT_MIN + !wrong) % (argc - 4);
    if IS("convert") result = (unsigned char)(255.0 + wrong);
    if IS("clz") result = __builtin_clz(!wrong);
    return 0 * result;
}
