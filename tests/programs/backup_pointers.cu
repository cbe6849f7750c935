// Ways in which launches of the macros without MPI can point to memory, saved or not, or meet each other.
// The variable OTHER changes a launch of "halves", "inputs" and "blocks".
#include <cuda_backup.h>

#include <string>
#include <thread>
#include <vector>

#include "../../examples/common.h"

struct Task {
    int count;
    char *bytes;
};

__global__ void BACKUP_KERNEL_DEF(mark, char *bytes, int offset) {
    BACKUP_CONTINUE();
    bytes[offset] = 1;
}

__global__ void BACKUP_KERNEL_DEF(mark_last, Task task) {
    BACKUP_CONTINUE();
    task.bytes[task.count - 1] = 1;
}

const int BLOCKS = 2000;

__global__ void BACKUP_KERNEL_DEF(add, int *sums, const int *steps) {
    BACKUP_CONTINUE();
    if (threadIdx.x == 0) sums[blockIdx.x] += steps[blockIdx.x] + 1;
}

// Prints the sum of all that the launches have added.
static int add_up(const std::string &way) {
    const bool other = std::getenv("OTHER");
    int *sums, *steps, total = 0;
    std::vector<int> all(2 * BLOCKS);
    CHECK(BACKUP_cudaMalloc(&sums, all.size() * sizeof(int)));
    CHECK(BACKUP_cudaMalloc(&steps, all.size() * sizeof(int)));
    const auto launch = [&](int half, int times) {
        const int *input = steps + (other && way == "inputs" ? BLOCKS : 0);
        while (times--) BACKUP_KERNEL_LAUNCH(add, BLOCKS, other && way == "blocks" ? 768 : 1024, 0, 0, sums + half * BLOCKS, input);
    };
    if (way == "threads") {
        std::thread first(launch, 0, 3), second(launch, 1, 3);
        first.join(), second.join();
    } else {
        launch(other && way == "halves", 1);
    }
    CHECK(cudaMemcpy(all.data(), sums, all.size() * sizeof(int), cudaMemcpyDeviceToHost));
    for (int own : all) total += own;
    return std::printf("%d\n", total), 0;
}

int main(int count, char **words) {
    const std::string way = words[count - 1];
    if (way == "threads" || way == "halves" || way == "inputs" || way == "blocks") return add_up(way);
    const int size = 4096;
    char *saved, *plain = nullptr;
    CHECK(BACKUP_cudaMalloc(&saved, size));
    if (way == "freed") CHECK(cudaFree(saved));
    if (way != "end") CHECK(cudaMalloc(&plain, size));
    if (way == "neighbour" || way == "freed") {
        std::printf("%td\n", plain - saved);
        BACKUP_KERNEL_LAUNCH(mark, 1, 1, 0, 0, plain, 0);
    } else if (way == "end") {
        BACKUP_KERNEL_LAUNCH(mark, 1, 1, 0, 0, saved + size, -1);
    } else {
        const Task task = {size, way == "saved-struct" ? saved : plain};
        BACKUP_KERNEL_LAUNCH(mark_last, 1, 1, 0, 0, task);
    }
    CHECK(cudaDeviceSynchronize());
}
