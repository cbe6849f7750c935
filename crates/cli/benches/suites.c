/* Runs an example's cases in this process, as fast as a host can: PROGRAM is its source.
 * Arguments: the cases, their size and the number of threads. It prints the seconds for all cases, as
 * scaled from the first SAMPLE for each thread. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_OUTPUT = 1024, SAMPLE = 20000 };
static _Thread_local const char *input;
static _Thread_local char *output;

#define fread(to, size, count, file) (memcpy(to, input, (size) * (count)), (count))
#define fwrite(from, size, count, file) memcpy(output, from, (size) * (count))
#define main run_case
#include PROGRAM
#undef main
#undef fread

static char *inputs;
/* Others can read it, so the compiler must do the work. */
char *outputs;
static long size, cases, threads;

static void *work(void *number) {
    for (long at = cases * (long)number / threads; at < cases * ((long)number + 1) / threads; at++) {
        input = inputs + at * size;
        output = outputs + at * MOST_OUTPUT;
        run_case();
    }
    return 0;
}

int main(int argc, char **argv) {
    FILE *file = argc == 4 ? fopen(argv[1], "rb") : 0;
    if (!file || fseek(file, 0, SEEK_END)) return 2;
    size = atol(argv[2]), threads = atol(argv[3]);
    const long all = ftell(file) / size;
    cases = all < SAMPLE * threads ? all : SAMPLE * threads;
    rewind(file);
    if (fread(inputs = malloc(cases * size), size, cases, file) != (size_t)cases) return 2;
    memset(outputs = malloc(cases * MOST_OUTPUT), 1, cases * MOST_OUTPUT);

    pthread_t workers[threads];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long at = 0; at < threads; at++) pthread_create(&workers[at], 0, work, (void *)at);
    for (long at = 0; at < threads; at++) pthread_join(workers[at], 0);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%.9f\n", (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9) * all / cases);
    return 0;
}
