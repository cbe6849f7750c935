/* Prints what depends on the platform and is the same on Linux and in newlib. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define ERROR_OF(call) (errno = 0, result = (call), printf("%d ", errno))

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    volatile double result, zero = argc - 1;
    struct stat status;
    printf("%d %d %d\n", BYTE_ORDER == LITTLE_ENDIAN, BYTE_ORDER == BIG_ENDIAN, EAGAIN);
    ERROR_OF(strtod("1e999", NULL)), ERROR_OF(log(zero)), ERROR_OF(acosf(zero + 2)), ERROR_OF(pow(zero + 10, -400));
    ERROR_OF(sqrt(zero + 4)), ERROR_OF(exp(-1 / zero)), ERROR_OF(fstat(77, &status));
    ERROR_OF(strtol("z", NULL, 10)), ERROR_OF(strtod("z", NULL)), ERROR_OF(strtol("1", NULL, 99)), ERROR_OF(sscanf("z", "%d", &argc));
    errno = ENOENT;
    perror("kept");
    printf("%d %s\n", errno, strerror(EINVAL));

    struct timespec resolution;
    double start = seconds();
    int failed = usleep(20000) | nanosleep(&(struct timespec){0, 10000000}, NULL);
    printf("%d %d ", failed, seconds() - start >= 0.03);
    failed = clock_getres(CLOCK_REALTIME, &resolution) | fstat(0, &status);
    printf("%d %d %d %d\n", failed, resolution.tv_nsec > 0, S_ISREG(status.st_mode), (int)status.st_size);
    return 0;
}
