// An MPI program: each rank fills a buffer of its own length, and they add up their sums.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "check.h"

__global__ void fill(int *values, int rank) { values[threadIdx.x] = rank + 1; }

int main(int argc, char **argv) {
    int rank, size, *device, host[1024], rank_sum = 0, all = 0, expected = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const int count = 32 * (rank + 1);
    CHECK(cudaMalloc(&device, count * sizeof(int)));
    fill<<<1, count>>>(device, rank);
    CHECK(cudaMemcpy(host, device, count * sizeof(int), cudaMemcpyDeviceToHost));
    for (int i = 0; i < count; ++i) rank_sum += host[i];
    MPI_Allreduce(&rank_sum, &all, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int other = 1; other <= size; ++other) expected += 32 * other * other;
    EXPECT(all == expected);
    MPI_Finalize();
    puts("ok");
}
