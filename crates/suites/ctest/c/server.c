/* Runs the cases of a native build, each in a process of its own. It starts before the program's
 * constructors, and makes system calls itself, since the program may define `read` and the like.
 *
 * A request is four words (the bytes of the arguments and of standard input, the limit on output,
 * and that on time in milliseconds), and then those bytes. An answer is the wait status, and then
 * the size and the bytes of standard output, standard error and the results. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

static int argument_count;
static char **arguments;

int __real_main(int, char **, char **);
int __wrap_main(void) { return __real_main(argument_count, arguments, environ); }

/* A sanitizer would exit with 1, which a case may expect. Leaks are no error on a device either. */
__attribute__((weak)) const char *__asan_default_options(void) { return "abort_on_error=1:detect_leaks=0"; }
__attribute__((weak)) const char *__ubsan_default_options(void) { return "abort_on_error=1"; }

static long must(long result) {
    if (result < 0) _exit(1);
    return result;
}

static void transfer(long call, int descriptor, void *data, size_t size) {
    for (char *at = data; size;) {
        long done = must(syscall(call, descriptor, at, size));
        if (!done) _exit(0);
        at += done;
        size -= done;
    }
}

static void pass(int to, int from, size_t size) {
    static char buffer[1 << 16];
    for (size_t part; size; size -= part) {
        part = size < sizeof buffer ? size : sizeof buffer;
        transfer(SYS_read, from, buffer, part);
        transfer(SYS_write, to, buffer, part);
    }
}

/* A case that is stopped still shows what it has printed. The signal then ends it. */
static void flush_and_end(int number) {
    fflush_unlocked(stdout);
    syscall(SYS_kill, syscall(SYS_getpid), number);
}

static void flush_at_signals(void) {
    static char stack[1 << 16];
    must(syscall(SYS_sigaltstack, &(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, 0));
    struct sigaction action = {.sa_handler = flush_and_end, .sa_flags = SA_ONSTACK | SA_RESETHAND};
    const int numbers[] = {SIGABRT, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGPROF};
    for (size_t at = 0; at < sizeof numbers / sizeof *numbers; at++) must(sigaction(numbers[at], &action, 0));
}

static void become_case(const int files[5], const uint32_t request[4]) {
    size_t size = request[0], list = (size + 2) * sizeof(char *);
    arguments = mmap(0, list + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (arguments == MAP_FAILED) _exit(1);
    char *text = (char *)arguments + list;
    must(syscall(SYS_lseek, files[4], 0L, SEEK_SET));
    transfer(SYS_read, files[4], text, size);
    static char name[] = "program";
    arguments[argument_count++] = name;
    for (size_t at = 0; at < size; at++)
        if (!at || !text[at - 1]) arguments[argument_count++] = text + at;
    must(syscall(SYS_lseek, files[0], 0L, SEEK_SET));
    for (int at = 0; at < 4; at++) must(syscall(SYS_dup3, files[at], at < 3 ? at : 255, 0));
    must(syscall(SYS_setrlimit, RLIMIT_FSIZE, &(struct rlimit){request[2], request[2]}));
    must(syscall(SYS_setrlimit, RLIMIT_CORE, &(struct rlimit){0, 0}));
    must(syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL));
    /* The second timer is for a case that sleeps. */
    struct itimerval limit = {.it_value = {request[3] / 1000, request[3] % 1000 * 1000}};
    must(syscall(SYS_setitimer, ITIMER_PROF, &limit, 0));
    limit.it_value.tv_sec = 10 * limit.it_value.tv_sec + 60;
    must(syscall(SYS_setitimer, ITIMER_REAL, &limit, 0));
}

__attribute__((constructor(101))) static void serve(void) {
    int files[5];
    flush_at_signals();
    for (int at = 0; at < 5; at++) files[at] = must(syscall(SYS_memfd_create, "case", 0));
    must(syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL));
    for (;;) {
        uint32_t request[4];
        transfer(SYS_read, 0, request, sizeof request);
        for (int at = 0; at < 5; at++) {
            must(syscall(SYS_ftruncate, files[at], 0L));
            must(syscall(SYS_lseek, files[at], 0L, SEEK_SET));
        }
        pass(files[4], 0, request[0]);
        pass(files[0], 0, request[1]);
        long child = must(fork());
        if (!child) {
            become_case(files, request);
            return;
        }
        int status;
        must(syscall(SYS_wait4, child, &status, 0, 0));
        transfer(SYS_write, 1, &status, sizeof status);
        for (int at = 1; at < 4; at++) {
            uint32_t size = must(syscall(SYS_lseek, files[at], 0L, SEEK_END));
            must(syscall(SYS_lseek, files[at], 0L, SEEK_SET));
            transfer(SYS_write, 1, &size, sizeof size);
            pass(1, files[at], size);
        }
    }
}
