// Kernels that print.
#include <cassert>
#include <cstdio>

extern "C" __global__ void formats(unsigned *out) {
    const int one = out[0] + 1;
    char local[] = {'l', char('n' + one), 'c', 0};
    out[0] = printf("%d %5i|%-5u|%05x %#o %X %+d %c %%\n", -one, 2, 3u, 255, 8, 0xABu, one, 'z');
    printf("%ld %lld %llu %llx %hd %hu\n", -(1L << 40), -2LL, ~0ULL, 1ULL << 63, short(-3), 65535);
    printf("%f %.2f %10.3e %g %G %a %lf\n", 1.5f, 2.675, 12345.678, 1e-5, 1e20, 1.0, -1.0 / (one - 1));
    printf("%d %s|%8s|%-8s|%.2s %s\n", one, "text", "right", "left", "cut", local);
    printf("%p %p %s\n", (void *)0x1234, (void *)0, (char *)0);
    printf("%*d|\n", 4, one);
    out[1] = printf("no arguments\n");
}

extern "C" __global__ void each_block(unsigned *out) {
    for (int i = 0; i < 2000; ++i) out[blockIdx.x] = out[blockIdx.x] * 3 + out[blockIdx.x + 512];
    if (threadIdx.x < 2) printf("%d.%d ", blockIdx.x, threadIdx.x);
}

extern "C" __global__ void claims(unsigned *) { assert(threadIdx.x != 3 || blockIdx.x != 1); }
