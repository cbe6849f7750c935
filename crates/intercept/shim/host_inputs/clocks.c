// The functions that read a clock, and those that wait until a time that was worked out from one.
#include "wrapper.h"
#include <semaphore.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/times.h>
#include <time.h>
#include <unistd.h>

static const int64_t SECOND = 1000000000;

static struct timespec as_timespec(int64_t time) { return (struct timespec){time / SECOND, time % SECOND}; }

// The time is rounded down to a multiple of `unit`, which keeps the log short.
static int read_clock(clockid_t clock, struct timespec *time, int64_t unit, const void *caller) {
    int result = REAL(clock_gettime)(clock, time);
    bool is_logged = result == 0 && clock >= 0 && clock < CLOCKS;
    Stream *stream = is_logged ? stream_for(clock, caller) : NULL;
    if (stream) *time = as_timespec(repeat_time(stream, time->tv_sec * SECOND + time->tv_nsec / unit * unit));
    return result;
}

int clock_gettime(clockid_t clock, struct timespec *time) { return read_clock(clock, time, 1, CALLER); }

int timespec_get(struct timespec *time, int base) {
    if (base != TIME_UTC) return REAL(timespec_get)(time, base);
    return read_clock(CLOCK_REALTIME, time, 1, CALLER) ? 0 : base;
}

// The type of its second parameter differs between versions of the C library.
int logged_gettimeofday(struct timeval *time, void *zone) __asm__("gettimeofday");
int logged_gettimeofday(struct timeval *time, void *zone) {
    struct timespec now;
    if (zone) *(struct timezone *)zone = (struct timezone){0, 0};
    if (time && read_clock(CLOCK_REALTIME, &now, 1000, CALLER) == 0) *time = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
    return 0;
}

time_t time(time_t *result) {
    struct timespec now;
    read_clock(CLOCK_REALTIME_COARSE, &now, SECOND, CALLER);
    return result ? *result = now.tv_sec : now.tv_sec;
}

clock_t clock(void) {
    struct timespec used;
    if (read_clock(CLOCK_PROCESS_CPUTIME_ID, &used, 1000, CALLER)) return -1;
    return used.tv_sec * CLOCKS_PER_SEC + used.tv_nsec / 1000;
}

// `time` and the result are in units of `unit` nanoseconds.
static int64_t repeat_in_units(int kind, int64_t time, int64_t unit, const void *caller) {
    Stream *stream = stream_for(kind, caller);
    return stream ? repeat_time(stream, time * unit) / unit : time;
}

int getrusage(__rusage_who_t who, struct rusage *usage) {
    if (REAL(getrusage)(who, usage)) return -1;
    int kind = PROCESSOR_TIMES + (who == RUSAGE_SELF ? 0 : who == RUSAGE_CHILDREN ? 2 : 4);
    for (struct timeval *time = &usage->ru_utime; time <= &usage->ru_stime; time++) {
        int64_t micros = repeat_in_units(kind++, time->tv_sec * 1000000 + time->tv_usec, 1000, CALLER);
        *time = (struct timeval){micros / 1000000, micros % 1000000};
    }
    for (long *count = &usage->ru_maxrss; count <= &usage->ru_nivcsw; count++) {
        Stream *stream = stream_for(USAGE, CALLER);
        if (stream) *count = repeat(stream, *count);
    }
    return 0;
}

clock_t times(struct tms *used) {
    int64_t tick = SECOND / sysconf(_SC_CLK_TCK), now = REAL(times)(used);
    for (int i = 0; used && i < 4; i++) {
        clock_t *time = &used->tms_utime + i;
        *time = repeat_in_units(PROCESSOR_TIMES + i, *time, tick, CALLER);
    }
    return repeat_in_units(TICKS, now, tick, CALLER);
}

// MPI's own calls are not followed, but this one is the program's.
double MPI_Wtime(void) {
    struct timespec now;
    REAL(clock_gettime)(CLOCK_MONOTONIC, &now);
    // We can't find an MPI that was loaded privately, as Python does. Any origin of time will do for it.
    double seconds = REAL(MPI_Wtime) ? REAL(MPI_Wtime)() : now.tv_sec + now.tv_nsec * 1e-9;
    Stream *stream = stream_for(MPI_TIME, CALLER);
    return stream ? repeat_time(stream, seconds * 1e9) / 1e9 : seconds;
}

const struct timespec *real_deadline(const struct timespec *deadline, struct timespec *room, const void *caller) {
    // A deadline that means "never" stays as it is.
    if (!deadline || deadline->tv_sec >= 4 * SECOND) return deadline;
    // No machine has been running for 30 years, so a later time is by the calendar.
    int64_t shift = deadline_shift(deadline->tv_sec > SECOND, caller);
    if (!shift) return deadline;
    int64_t time = deadline->tv_sec * SECOND + deadline->tv_nsec + shift;
    *room = as_timespec(time > 0 ? time : 0);
    return room;
}

#define REAL_DEADLINE real_deadline(deadline, &(struct timespec){0, 0}, CALLER)

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *deadline, struct timespec *left) {
    return REAL(clock_nanosleep)(clock, flags, flags & TIMER_ABSTIME ? REAL_DEADLINE : deadline, left);
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
    // Where there are two versions, dlsym may give the one for programs from before 2003.
    static __typeof__(&pthread_cond_timedwait) _Atomic real;
    if (!real) real = dlvsym(RTLD_NEXT, "pthread_cond_timedwait", "GLIBC_2.3.2") ?: dlsym(RTLD_NEXT, "pthread_cond_timedwait");
    return real(condition, mutex, REAL_DEADLINE);
}

int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock, const struct timespec *deadline) {
    return REAL(pthread_cond_clockwait)(condition, mutex, clock, REAL_DEADLINE);
}

int pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *deadline) {
    return REAL(pthread_mutex_timedlock)(mutex, REAL_DEADLINE);
}

int pthread_mutex_clocklock(pthread_mutex_t *mutex, clockid_t clock, const struct timespec *deadline) {
    return REAL(pthread_mutex_clocklock)(mutex, clock, REAL_DEADLINE);
}

int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) { return REAL(sem_timedwait)(semaphore, REAL_DEADLINE); }

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
    return REAL(sem_clockwait)(semaphore, clock, REAL_DEADLINE);
}

// For the shim: an answer of the device that depends on timing or on other programs.
uint64_t warpguard_repeat_device_answer(uint64_t value) {
    Stream *stream = stream_for(DEVICE, (const void *)1);
    return stream ? repeat(stream, value) : value;
}
