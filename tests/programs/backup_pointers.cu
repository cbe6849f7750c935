// Ways in which a launch of the macros without MPI can point to memory, saved or not.
#include <cuda_backup.h>

#include <string>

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

int main(int count, char **words) {
    const std::string way = words[count - 1];
    const int size = 4096;
    char *saved, *plain = nullptr;
    CHECK(BACKUP_cudaMalloc(&saved, size));
    if (way != "end") CHECK(cudaMalloc(&plain, size));
    if (way == "neighbour") {
        if (plain != saved + size) return std::fprintf(stderr, "the allocations have a gap\n"), 1;
        BACKUP_KERNEL_LAUNCH(mark, 1, 1, 0, 0, plain, 0);
    } else if (way == "end") {
        BACKUP_KERNEL_LAUNCH(mark, 1, 1, 0, 0, saved + size, -1);
    } else {
        const Task task = {size, way == "saved-struct" ? saved : plain};
        BACKUP_KERNEL_LAUNCH(mark_last, 1, 1, 0, 0, task);
    }
    CHECK(cudaDeviceSynchronize());
}
