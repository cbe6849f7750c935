// Ways for a protected program to go on or to end. The argument names one.
#include "check.h"
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

__global__ void add(int *data, int index) { data[index] += 1; }
__global__ void sum(float *total) { atomicAdd(total, 0.1f * threadIdx.x); }

static int *data;
static volatile sig_atomic_t caught;

static int count(int launches, int index = 0) {
    int result = 0;
    cudaMalloc(&data, sizeof result);
    cudaMemset(data, 0, sizeof result);
    for (int i = 0; i < launches; i++) add<<<1, 1>>>(data, index);
    cudaMemcpy(&result, data, sizeof result, cudaMemcpyDeviceToHost);
    return result;
}

int main(int, char **argv) {
    auto is = [&](const char *name) { return strcmp(argv[1], name) == 0; };
    if (is("child") || is("varying_child") || is("late_child")) {
        int started[2];
        EXPECT(pipe(started) == 0);
        if (fork() == 0) {
            count(1);
            close(started[1]);
            if (is("late_child")) usleep(300000);
            if (is("varying_child")) sum<<<2, 32>>>((float *)data);
            printf("child %d\n", count(2));
            return 0;
        }
        close(started[1]);
        EXPECT(read(started[0], started, 1) == 0);
        if (!is("late_child")) wait(nullptr);
        printf("parent %d\n", count(1));
    } else if (is("ignores_fault")) {
        printf("%d\n", count(1, 1 << 28));
    } else if (is("SIGUSR1") || is("SIGUSR2")) {
        int number = is("SIGUSR1") ? SIGUSR1 : SIGUSR2;
        signal(number, [](int number) { caught = number; });
        count(1);
        kill(getppid(), number);
        for (int i = 0; i < 1000 && !caught; i++) usleep(10000);
        EXPECT(caught == number);
        puts("ok");
    } else if (is("exits_in_handler")) {
        count(1);
        atexit([] { cudaFree(data); });
        signal(SIGALRM, [](int) { exit(7); });
        itimerval soon = {{0, 0}, {0, 20000}};
        setitimer(ITIMER_REAL, &soon, nullptr);
        for (cudaPointerAttributes found;;) {
            cudaPointerGetAttributes(&found, data);
            if (argv[2]) add<<<1, 1>>>(data, 0);
        }
    }
}
