// Preload it to have a file system without locks, as Lustre is when it is mounted with `noflock`.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int file, int operation) { return errno = ENOSYS, -1; }

int fcntl(int file, int command, ...) {
    if (command == F_GETLK || command == F_SETLK || command == F_SETLKW) return errno = ENOSYS, -1;
    va_list arguments;
    va_start(arguments, command);
    long result = syscall(SYS_fcntl, file, command, va_arg(arguments, long));
    va_end(arguments);
    return result;
}

int fcntl64(int file, int command, ...) __attribute__((alias("fcntl")));
