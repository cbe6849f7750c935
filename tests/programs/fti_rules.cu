// One rank that keeps or breaks a rule of FTI's kernel macros, as its argument says. It makes eight launches, and prints
// the first element of a buffer. It ends like a killed job after launch number STOP, and OTHER changes a kernel's input.
#include <fti.h>

#include <string>
#include <utility>

#include "../../examples/common.h"

constexpr int BLOCKS = 4;
__constant__ long factor;
__device__ int tally;

__global__ void FTI_KERNEL_DEF(mix, const long *from, long *to, const long *input, long add) {
    FTI_CONTINUE();
    to[blockIdx.x] += from[blockIdx.x] * factor + input[blockIdx.x] + add;
}

__global__ void FTI_KERNEL_DEF(count) {
    FTI_CONTINUE();
    atomicAdd(&tally, 1);
}

__global__ void FTI_KERNEL_DEF(idle, long *) { FTI_CONTINUE(); }

__global__ void FTI_KERNEL_DEF(takes_surface, cudaSurfaceObject_t) { FTI_CONTINUE(); }

__global__ void FTI_KERNEL_DEF(writes_through, long *const *table) {
    FTI_CONTINUE();
    if (blockIdx.x == 0) ++**table;
}

__global__ void FTI_KERNEL_DEF(lacks_continue, long *to) {
    if (blockIdx.x == 0 && threadIdx.x == 0) ++*to;
}

__global__ void FTI_KERNEL_DEF(continues_late, long *to) {
    ++to[blockIdx.x];
    FTI_CONTINUE();
}

#ifdef HEAP
__global__ void FTI_KERNEL_DEF(allocates, long *to) {
    FTI_CONTINUE();
    to[blockIdx.x] = (long)malloc(8);
}
#endif

static int step, launches;
static long *input, add = 7;

static void after_launch() {
    const char *stop = std::getenv("STOP");
    if (++launches == (stop ? std::atoi(stop) : 0)) MPI_Abort(MPI_COMM_WORLD, 7);
}

static void mix_in_helper(const long *from, long *to) {
    FTI_Protect_Kernel(1, 0, mix, BLOCKS, 1, 0, 0, from, to, input, add);
    after_launch();
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (FTI_Init("config.fti", MPI_COMM_WORLD) != FTI_SCES) return 2;
    const std::string way = argv[1], other = std::getenv("OTHER") ? std::getenv("OTHER") : "";
    const long three = other == "constant" ? 4 : 3;
    long *a, *b, first;
    for (long **buffer : {&a, &b, &input}) {
        CHECK(cudaMalloc(buffer, sizeof(long[BLOCKS])));
        CHECK(cudaMemset(*buffer, buffer == &input && other == "input", sizeof(long[BLOCKS])));
    }
    CHECK(cudaMemcpyToSymbol(factor, &three, sizeof three));
    add += other == "argument";
    if (way != "counter") FTI_Protect(0, &step, 1, FTI_INTG);
    FTI_Protect(1, a, BLOCKS, FTI_LONG);
    if (way != "output") FTI_Protect(2, b, BLOCKS, FTI_LONG);
    if (way == "helper") FTI_Protect(3, &launches, 1, FTI_INTG);
    if (FTI_Status() && FTI_Recover() != FTI_SCES) return 2;

    void *too_much;
    if (way == "handled-error" && cudaMalloc(&too_much, size_t{1} << 60) == cudaSuccess) return 2;
    if (way == "variable") FTI_Protect_Kernel(3, 0, count, BLOCKS, 1, 0, 0);
    if (way == "no-continue") FTI_Protect_Kernel(3, 0, lacks_continue, BLOCKS, 1, 0, 0, a);
    if (way == "late-continue") FTI_Protect_Kernel(3, 0, continues_late, BLOCKS, 1, 0, 0, a);
#ifdef HEAP
    FTI_Protect_Kernel(3, 0, allocates, BLOCKS, 1, 0, 0, a);
#endif
    if (way == "large-table") {
        long **table, *inside;
        CHECK(cudaMalloc(&table, 1 << 17));
        CHECK(cudaMalloc(&inside, 24));
        inside += 1;
        CHECK(cudaMemcpy(table, &inside, sizeof inside, cudaMemcpyHostToDevice));
        FTI_Protect_Kernel(3, 0, writes_through, BLOCKS, 1, 0, 0, table);
    }
    if (way.find("repointed") == 0) {
        // Only the last launch gets a pointer to other memory than `a`.
        long **table, *last;
        const size_t size = way == "repointed" ? sizeof last : 1 << 17;
        CHECK(cudaMalloc(&table, size));
        CHECK(cudaMemset(table, 0, size));
        CHECK(cudaMalloc(&last, 40));
        if (way == "repointed-to-protected") FTI_Protect(4, last, 5, FTI_LONG);
        for (; step < 3; ++step) {
            CHECK(cudaMemcpy(table, step < 2 ? &a : &last, sizeof last, cudaMemcpyHostToDevice));
            FTI_Protect_Kernel(3, 0, writes_through, BLOCKS, 1, 0, 0, (long *const *)table);
        }
    }
    if (way.find("surface") == 0) {
        // The CPU device makes no surfaces, so only the library hears of this one.
        const cudaSurfaceObject_t surface = 1;
        warpguard_created(cudaSuccess, &surface);
        CHECK(cudaMemcpy(input, &surface, sizeof surface, cudaMemcpyHostToDevice));
        if (way == "surface") FTI_Protect_Kernel(3, 0, takes_surface, BLOCKS, 1, 0, 0, surface);
    }
    for (; way == "kernel-pointer" && step < 2; ++step) {
        const auto kernel = step == 0 ? idle : lacks_continue;
        FTI_Protect_Kernel(3, 0, kernel, BLOCKS, 1, 0, 0, a);
    }

    const bool swaps = way.find("swap") == 0;
    for (; step < (swaps ? 8 : 4); ++step) {
        if (way == "helper") {
            mix_in_helper(a, b);
            mix_in_helper(b, a);
            continue;
        }
        FTI_Protect_Kernel(1, 0, mix, BLOCKS, 1, 0, 0, a, b, input, add);
        after_launch();
        if (swaps) std::swap(a, b);
        if (way == "swap-and-protect") FTI_Protect(1, a, BLOCKS, FTI_LONG), FTI_Protect(2, b, BLOCKS, FTI_LONG);
        if (way == "swap-elsewhere") FTI_Protect_Kernel(2, 0, idle, BLOCKS, 1, 0, 0, input);
        if (!swaps) FTI_Protect_Kernel(way == "reused-id" ? 1 : 2, 0, mix, BLOCKS, 1, 0, 0, b, a, input, add);
        if (!swaps || way == "swap-elsewhere") after_launch();
    }
    CHECK(cudaMemcpy(&first, a, sizeof first, cudaMemcpyDeviceToHost));
    std::printf("%ld\n", first);
    FTI_Finalize();
    return MPI_Finalize();
}
