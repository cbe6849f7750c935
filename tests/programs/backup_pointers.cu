// Ways in which launches of the macros without MPI can reach memory, saved or not, or meet each other. It prints the
// sum of all that they have added. The variable OTHER changes the launch in the way that it names.
#include <cuda_backup.h>

#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "../../examples/common.h"

const int BLOCKS = 2000;
__constant__ int increment;
__device__ int tally;

struct Task {
    int step;
    int *sums;
};

__global__ void BACKUP_KERNEL_DEF(add, int *sums, const int *steps) {
    BACKUP_CONTINUE();
    if (threadIdx.x == 0) sums[blockIdx.x] += steps[blockIdx.x] + increment;
}

__global__ void BACKUP_KERNEL_DEF(add_task, Task task) {
    BACKUP_CONTINUE();
    if (threadIdx.x == 0) task.sums[blockIdx.x] += task.step;
}

__global__ void BACKUP_KERNEL_DEF(add_before, int *end) {
    BACKUP_CONTINUE();
    if (threadIdx.x == 0) ++end[-1 - int(blockIdx.x)];
}

__global__ void BACKUP_KERNEL_DEF(add_to_tally) {
    BACKUP_CONTINUE();
    if (threadIdx.x == 0) atomicAdd(&tally, 1);
}

__global__ void BACKUP_KERNEL_DEF(lacks_continue) {}

static int *allocate(int count, bool is_saved) {
    int *buffer;
    CHECK(is_saved ? BACKUP_cudaMalloc(&buffer, count * sizeof(int)) : cudaMalloc(&buffer, count * sizeof(int)));
    CHECK(cudaMemset(buffer, 0, count * sizeof(int)));
    return buffer;
}

int main(int argc, char **argv) {
    const std::string way = argv[argc - 1], other = std::getenv("OTHER") ? std::getenv("OTHER") : "";
    // With "end", the next allocation may begin where this one ends.
    std::vector<int> all(way == "end" ? 4096 : 2 * BLOCKS);
    if (way == "freed") CHECK(cudaFree(allocate(all.size(), true)));
    const bool is_plain = way == "plain" || way == "freed" || way == "struct" || way == "end";
    int *sums = allocate(all.size(), !is_plain), *steps = allocate(all.size(), way != "plain");
    const int one = other == "constant" ? 2 : 1;
    CHECK(cudaMemcpyToSymbol(increment, &one, sizeof one));
    if (other == "input-data") CHECK(cudaMemset(steps, 1, sizeof(int)));
    void *too_much;
    if (way == "handled-error" && cudaMalloc(&too_much, size_t{1} << 60) == cudaSuccess) return 2;

    const auto launch = [&](int half, int times) {
        const int *input = steps + (other == "input-pointer" ? BLOCKS : 0);
        while (times--) BACKUP_KERNEL_LAUNCH(add, BLOCKS, other == "block" ? 768 : 1024, 0, 0, sums + half * BLOCKS, input);
    };
    if (way == "threads") {
        std::thread first(launch, 0, 3), second(launch, 1, 3);
        first.join(), second.join();
    } else if (way == "struct") {
        Task task;
        std::memset(&task, 0, sizeof task);
        task.step = other == "field" ? 2 : 1, task.sums = sums;
        BACKUP_KERNEL_LAUNCH(add_task, BLOCKS, 1024, 0, 0, task);
    } else if (way == "end") {
        BACKUP_KERNEL_LAUNCH(add_before, BLOCKS, 1024, 0, 0, sums + all.size());
    } else if (way == "variable") {
        BACKUP_KERNEL_LAUNCH(add_to_tally, BLOCKS, 1024, 0, 0);
    } else if (way == "no-continue") {
        BACKUP_KERNEL_LAUNCH(lacks_continue, 1, 1, 0, 0);
    } else {
        launch(other == "output-pointer", 1);
    }
    int total;
    CHECK(cudaMemcpyFromSymbol(&total, tally, sizeof total));
    CHECK(cudaMemcpy(all.data(), sums, all.size() * sizeof(int), cudaMemcpyDeviceToHost));
    for (int sum : all) total += sum;
    std::printf("%d\n", total);
}
