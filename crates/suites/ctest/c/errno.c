/* `errno` as on Linux, for a program that uses it. The C library was built with WASI's numbers, and its
 * math functions set none. `ir/library.rs` sends the program's calls of F to `warpguard_F`, and adds a
 * line at the end of this file for each math function that the program calls. */
#define _GNU_SOURCE
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const unsigned char linux_numbers[] = {
    [E2BIG] = 7, [EACCES] = 13, [EADDRINUSE] = 98, [EADDRNOTAVAIL] = 99, [EAFNOSUPPORT] = 97, [EAGAIN] = 11,
    [EALREADY] = 114, [EBADF] = 9, [EBADMSG] = 74, [EBUSY] = 16, [ECANCELED] = 125, [ECHILD] = 10, [ECONNABORTED] = 103,
    [ECONNREFUSED] = 111, [ECONNRESET] = 104, [EDEADLK] = 35, [EDESTADDRREQ] = 89, [EDOM] = 33, [EDQUOT] = 122,
    [EEXIST] = 17, [EFAULT] = 14, [EFBIG] = 27, [EHOSTUNREACH] = 113, [EIDRM] = 43, [EILSEQ] = 84, [EINPROGRESS] = 115,
    [EINTR] = 4, [EINVAL] = 22, [EIO] = 5, [EISCONN] = 106, [EISDIR] = 21, [ELOOP] = 40, [EMFILE] = 24, [EMLINK] = 31,
    [EMSGSIZE] = 90, [EMULTIHOP] = 72, [ENAMETOOLONG] = 36, [ENETDOWN] = 100, [ENETRESET] = 102, [ENETUNREACH] = 101,
    [ENFILE] = 23, [ENOBUFS] = 105, [ENODEV] = 19, [ENOENT] = 2, [ENOEXEC] = 8, [ENOLCK] = 37, [ENOLINK] = 67,
    [ENOMEM] = 12, [ENOMSG] = 42, [ENOPROTOOPT] = 92, [ENOSPC] = 28, [ENOSYS] = 38, [ENOTCONN] = 107, [ENOTDIR] = 20,
    [ENOTEMPTY] = 39, [ENOTRECOVERABLE] = 131, [ENOTSOCK] = 88, [ENOTSUP] = 95, [ENOTTY] = 25, [ENXIO] = 6,
    [EOVERFLOW] = 75, [EOWNERDEAD] = 130, [EPERM] = 1, [EPIPE] = 32, [EPROTO] = 71, [EPROTONOSUPPORT] = 93,
    [EPROTOTYPE] = 91, [ERANGE] = 34, [EROFS] = 30, [ESPIPE] = 29, [ESRCH] = 3, [ESTALE] = 116, [ETIMEDOUT] = 110,
    [ETXTBSY] = 26, [EXDEV] = 18, [ENOTCAPABLE] = 1,
};

static int to_linux(int number) { return (unsigned)number < sizeof linux_numbers ? linux_numbers[number] : number; }

static int to_wasi(int number) {
    for (unsigned at = 0; at < sizeof linux_numbers; at++)
        if (linux_numbers[at] == number) return at;
    return -1;
}

/* The library's own `errno` holds an error only until the program next looks. */
int *__errno_location(void) {
    static int seen;
    if (errno) seen = to_linux(errno);
    errno = 0;
    return &seen;
}

char *warpguard_strerror(int number) { return to_wasi(number) < 0 ? "Unknown error" : strerror(to_wasi(number)); }

int warpguard_strerror_r(int number, char *to, size_t size) {
    return strlcpy(to, warpguard_strerror(number), size) < size ? 0 : to_linux(ERANGE);
}

void warpguard_perror(const char *text) {
    const char *message = warpguard_strerror(*__errno_location());
    if (text && *text) fputs(text, stderr), fputs(": ", stderr);
    fputs(message, stderr), fputs("\n", stderr);
}

int warpguard_clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    return to_linux(clock_nanosleep(clock, flags, time, left));
}

/* Where text is no number, the C library sets EINVAL. glibc and newlib do so only for a bad base. */
#define CONVERT(type, call, base) \
    int before = errno; \
    type result = call; \
    if (errno == EINVAL && (unsigned)base <= 36 && base != 1) errno = before; \
    return result;
#define INTEGER(type, name) type warpguard_##name(const char *text, char **end, int base) { CONVERT(type, name(text, end, base), base) }
#define REAL(type, name) type warpguard_##name(const char *text, char **end) { CONVERT(type, name(text, end), 0) }
#define SCAN(call) { va_list all; va_start(all, format); CONVERT(int, call, 0) }
INTEGER(long, strtol) INTEGER(unsigned long, strtoul) INTEGER(long long, strtoll) INTEGER(unsigned long long, strtoull)
INTEGER(intmax_t, strtoimax) INTEGER(uintmax_t, strtoumax) REAL(float, strtof) REAL(double, strtod) REAL(long double, strtold)
double warpguard_atof(const char *text) { return warpguard_strtod(text, 0); }
int warpguard_scanf(const char *format, ...) SCAN(vscanf(format, all))
int warpguard_fscanf(FILE *file, const char *format, ...) SCAN(vfscanf(file, format, all))
int warpguard_sscanf(const char *text, const char *format, ...) SCAN(vsscanf(text, format, all))

/* A NaN from numbers is a domain error. An infinity from finite ones, or a zero by underflow, is a range error. */
#define WRAP(type, name, underflows, parameters, ...) \
    type warpguard_##name parameters { \
        type result = name(__VA_ARGS__); \
        if (__builtin_isnan(result) && !__builtin_isnan(x) && !__builtin_isnan((type)y)) errno = EDOM; \
        else if (!__builtin_isfinite(x) || !__builtin_isfinite((type)y)) return result; \
        else if (__builtin_isinf(result) || (underflows && result == 0 && x != 0)) errno = ERANGE; \
        return result; \
    }
enum { y = 0 };
#define UNARY(type, name, underflows) WRAP(type, name, underflows, (type x), x)
#define BINARY(type, name, underflows) WRAP(type, name, underflows, (type x, type y), x, y)
#define SCALING(type, name, underflows) WRAP(type, name, underflows, (type x, int y), x, y)
