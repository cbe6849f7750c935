/* A correct program that does what run-time checks are apt to take for errors. Its argument is a size. */
#include <alloca.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct { char tag; double weight; short count; } Padded;
typedef struct { unsigned low : 3, middle : 9; signed high : 4; } Bits;
typedef union { uint8_t byte; uint32_t word; Padded padded; } Either;
typedef struct { int only; } Single;
typedef struct { size_t length; char text[]; } Flexible;
static const char *const names[] = {"zero", "one", "two"};
static _Alignas(64) char aligned[3] = "ab";

static void copy_bytes(void *to, const void *from, size_t size) {
    for (size_t at = 0; at < size; at++) ((unsigned char *)to)[at] = ((const unsigned char *)from)[at];
}
static Padded make(int number) { Padded made; made.tag = 'a' + number % 26, made.weight = number / 4.0, made.count = number * 7 % 11; return made; }
static int by_count(const void *a, const void *b) {
    Padded first = *(const Padded *)a, second = *(const Padded *)b;
    return first.count != second.count ? first.count - second.count : (first.weight > second.weight) - (first.weight < second.weight);
}
static int first_byte(Either either) { return either.byte; }
typedef struct { _Bool only; } Flag;
static Flag flag_if(int is_set) { Flag flag; if (is_set) flag.only = 1; return flag; }
static Single pass(Single single) { return single; }
static int add(int count, ...) {
    va_list all, again;
    va_start(all, count);
    va_copy(again, all);
    int sum = 0;
    while (count--) sum += va_arg(again, Padded).count;
    va_end(again), va_end(all);
    return sum;
}
static int nested(int depth) {
    char here[depth + 1], *more = alloca(depth + 3);
    memset(here, depth, sizeof here), memset(more, 1, depth + 3);
    return here[depth] + more[depth + 2] + (depth ? nested(depth - 1) : 0);
}

static void records(int size) {
    Padded all[size + 1], other;
    for (int at = 0; at <= size; at++) all[at] = make(at);
    qsort(all, size + 1, sizeof *all, by_count);
    copy_bytes(&other, all + size / 2, sizeof other);
    Bits bits, same;
    bits.middle = size, bits.high = -3, same = bits;
    Either either;
    either.byte = size;
    Single unset, kept = pass(*(unset.only = size, &unset));
    union { uint32_t word; uint8_t bytes[4]; } partly;
    partly.bytes[2] = size;
    printf("%u ", partly.word >> 16 & 0xff);
    uint32_t mask[2];
    mask[1] &= ~0xffu, mask[1] |= 5;
    printf("%c %d %d %d %d %d %u\n", other.tag, same.middle, same.high, first_byte(either), kept.only, add(2, other, *all), mask[1] & 0xff);
}

static void strings(int size) {
    char *text = malloc(size + 1), *twice = calloc(2 * size + 1, 1), exact[size + 1], word[8];
    for (int at = 0; at < size; at++) text[at] = at % 5 == 4 ? ' ' : 'a' + at % 26;
    text[size] = 0;
    for (int skip = 0; skip <= size && skip < 5; skip++) {
        strcpy(exact + skip, text + skip), strncpy(exact, text + skip, size + 1), memmove(exact + skip, exact, size + 1 - skip);
        memcpy(exact, text + skip, size + 1 - skip);
        printf("%zu %d %d %d %zu ", strlen(text + skip), !strchr(text + skip, '#'), !memchr(text, '#', size), !strstr(text + skip, "fghi k"), strcspn(exact, "xz"));
    }
    char *copy = strdup(strncat(strcat(twice, text), text, size)), *part = strndup(text, 3);
    int words = 0, scanned = sscanf(text, "%7s", word);
    for (char *token = strtok(copy, " "); token; token = strtok(NULL, " ")) words++;
    printf("%d %s %s %.*s %d\n", words, scanned == 1 ? word : "-", part, size < 3 ? size : 3, text, snprintf(exact, sizeof exact, "%d", size * 1000));
    free(text), free(twice), free(copy), free(part);
}

static void memory(int size) {
    Flexible *flexible = malloc(offsetof(Flexible, text) + size);
    memset(flexible->text, 'f', flexible->length = size);
    unsigned char *growing = NULL;
    unsigned sum = 0;
    for (int at = 0; at < 9 * size; at++) (growing = realloc(growing, at + 1))[at] = at;
    for (int at = 0; at < 9 * size; at++) sum = sum * 31 + growing[at];
    for (int round = 0; round < size / 4; round++) {
        int *large = malloc(40000);
        sum += large[9999] = round;
        free(large);
    }
    for (int round = 1; round < 4; round++) {
        int scoped[round], fixed[2] = {round};
        if ((scoped[round - 1] = fixed[1]) == size) goto done;
    }
    switch (size) {
        int bypassed[2];
    default:
        sum += bypassed[1] = 3;
    }
done:
    printf("%u %zu %d %s %d %s\n", sum, flexible->length, nested(size % 7), names[size % 3], (int)((uintptr_t)aligned % 64), (char[]){'o', 'k', 0});
    free(flexible), free(growing);
}

int main(int argc, char **argv) {
    int size = atoi(argv[argc - 1]), unused;
    (void)unused;
    records(size), strings(size), memory(size);
    printf("%d %d\n", size % 2 && flag_if(size % 2).only, localtime(&(time_t){86400 * 200})->tm_year), flag_if(0);
    char line[5];
    while (fgets(line, sizeof line, stdin)) fputs(line, stdout);
    return 0;
}
