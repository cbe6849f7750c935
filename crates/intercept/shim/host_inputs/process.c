// The functions that start threads, and those that give or take the process's ID.
//
// Programs seed from their ID, so the executable's own code gets that of the first run. The calls that
// usually take a process's own ID understand that one too.
#include "wrapper.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    void *(*function)(void *);
    void *argument;
    uint64_t name;
    int64_t shifts[2];
} Start;

static void *start_thread(void *given) {
    Start start = *(Start *)given;
    free(given);
    follow_this_thread(start.name, start.shifts);
    return start.function(start.argument);
}

int pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*function)(void *), void *argument) {
    uint64_t name = name_for_new_thread(CALLER);
    if (!name) return REAL(pthread_create)(id, attributes, function, argument);
    Start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    *start = (Start){function, argument, name, {deadline_shift(false, CALLER), deadline_shift(true, CALLER)}};
    int result = REAL(pthread_create)(id, attributes, start_thread, start);
    if (result) free(start);
    return result;
}

pid_t getpid(void) { return repeat_pid(REAL(getpid)(), CALLER); }

// The first thread has its process's ID.
static pid_t thread_id(const void *caller) {
    pid_t id = REAL(syscall)(SYS_gettid);
    return id == REAL(getpid)() ? repeat_pid(id, caller) : id;
}

pid_t gettid(void) { return thread_id(CALLER); }

// The ID that a process really has, for one that the program gives.
static int real_pid(int pid) { return pid > 0 && pid == logged_pid ? REAL(getpid)() : pid; }

int kill(pid_t pid, int signal) { return REAL(kill)(pid < 0 ? -real_pid(-pid) : real_pid(pid), signal); }

int setpgid(pid_t pid, pid_t group) { return REAL(setpgid)(real_pid(pid), real_pid(group)); }

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *set) { return REAL(sched_setaffinity)(real_pid(pid), size, set); }

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) { return REAL(sched_getaffinity)(real_pid(pid), size, set); }

// `path`, or a copy in `room` if it leads into the folder in /proc of the logged ID.
static const char *real_path(const char *path, char room[256]) {
    if (!logged_pid || !path || strncmp(path, "/proc/", 6)) return path;
    char *rest;
    bool is_ours = strtol(path + 6, &rest, 10) == logged_pid && *rest == '/';
    return is_ours && snprintf(room, 256, "/proc/self%s", rest) < 256 ? room : path;
}

FILE *fopen(const char *path, const char *mode) { return REAL(fopen)(real_path(path, (char[256]){0}), mode); }

FILE *fopen64(const char *path, const char *mode) __attribute__((alias("fopen")));

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return REAL(open)(real_path(path, (char[256]){0}), flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));

long syscall(long number, ...) {
    long arguments[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++) arguments[i] = va_arg(rest, long);
    va_end(rest);
    struct timespec room;
    if (number == SYS_gettid) return thread_id(CALLER);
    if (number == SYS_getpid) return repeat_pid(REAL(getpid)(), CALLER);
    if (number == SYS_tgkill) arguments[0] = real_pid(arguments[0]), arguments[1] = real_pid(arguments[1]);
    if (number == SYS_futex && (arguments[1] & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET)
        arguments[3] = (long)real_deadline((struct timespec *)arguments[3], &room, CALLER);
    long result = REAL(syscall)(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
    if (number == SYS_getrandom && result > 0) repeat_random((void *)arguments[0], result, CALLER);
    return result;
}
