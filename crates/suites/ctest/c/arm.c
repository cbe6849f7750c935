/* Formats for a program whose `long double` is a `double`, as on Arm. The C library's is wider, so `%Lf`
 * becomes `%lf`. The linker sends all of `printf`'s and `scanf`'s families through here. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static char *narrow(char *format) {
    for (char *at = format; (at = strchr(at, '%')) && at[1]; at++) {
        at += 1 + strspn(at + 1, "0123456789$*.#+-' ");
        if (!*at) break;
        if (*at == 'L' && at[1] && strchr("aefgAEFG", at[1])) *at = 'l';
    }
    return format;
}

#define WRAP(name) \
    int __real_##name(FILE *, const char *, va_list); \
    int __wrap_##name(FILE *file, const char *format, va_list values) { \
        if (!strchr(format, 'L')) return __real_##name(file, format, values); \
        char copy[strlen(format) + 1]; \
        return __real_##name(file, narrow(strcpy(copy, format)), values); \
    }
WRAP(vfprintf)
WRAP(vfscanf)
