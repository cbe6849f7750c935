/* The matrix product of examples/matmul.cu as scalar C. Prints the best time in seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

__attribute__((noinline)) void matmul(const float *a, const float *b, float *c, int n) {
    for (int row = 0; row < n; ++row) {
        for (int column = 0; column < n; ++column) {
            float sum = 0.0f;
            for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
            c[row * n + column] = sum;
        }
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    const int n = atoi(argv[1]), repeats = atoi(argv[2]);
    float *a = malloc(3 * sizeof(float) * n * n), *b = a + n * n, *c = b + n * n;
    if (!a) return 1;
    for (int i = 0; i < 2 * n * n; ++i) a[i] = 1.0f;
    double best = 1e9;
    for (int repeat = 0; repeat < repeats; ++repeat) {
        const double start = now();
        matmul(a, b, c, n);
        const double time = now() - start;
        if (time < best) best = time;
    }
    printf("%.9f\n", best);
    return c[n * n - 1] != n;
}
