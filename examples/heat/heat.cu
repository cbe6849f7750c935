// Heat in a plate that cools as it radiates, in strips over MPI ranks, with checkpoints inside its kernels.
//
//   nvcc -ccbin mpicxx heat.cu $(warpguard fti-config --cflags --libs) -o heat
//   mpirun -n 4 ./heat config.fti [COLUMNS [STEPS]]
//
// Kill it at any time, and give the same command again. Each rank has about as many rows as columns.
#include <fti.h>

#include "../common.h"

// Rows 0 and `rows + 1` are the neighbours'.
__global__ void FTI_KERNEL_DEF(conduct, const float *heat, float *flow, int rows, int columns) {
    FTI_CONTINUE();
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = 1 + blockIdx.y * blockDim.y + threadIdx.y;
    if (row > rows || column >= columns) return;
    const size_t at = size_t(row) * columns + column;
    const float sides = heat[at - (column > 0)] + heat[at + (column + 1 < columns)];
    flow[at] = 0.2f * (sides + heat[at - columns] + heat[at + columns] - 4 * heat[at]);
}

__global__ void FTI_KERNEL_DEF(advance, float *heat, const float *flow, size_t count) {
    FTI_CONTINUE();
    const size_t at = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (at >= count) return;
    const float square = heat[at] * heat[at];
    heat[at] += flow[at] - 0.01f * square * square;
}

static void swap_row(float *own, float *halo, int columns, int to, int from) {
    std::vector<float> row(columns);
    CHECK(cudaMemcpy(row.data(), own, columns * sizeof(float), cudaMemcpyDeviceToHost));
    MPI_Sendrecv_replace(row.data(), columns, MPI_FLOAT, to, 0, from, 0, FTI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(cudaMemcpy(halo, row.data(), columns * sizeof(float), cudaMemcpyHostToDevice));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    const int columns = argc > 2 ? std::atoi(argv[2]) : 2048, steps = argc > 3 ? std::atoi(argv[3]) : 1000;
    if (argc < 2 || columns < 16 || columns > 16384) {
        std::fprintf(stderr, "usage: %s CONFIG [COLUMNS [STEPS]]\nCOLUMNS is from 16 to 16384\n", argv[0]);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    // FTI_NREC means that the checkpoints are lost, and the job starts over.
    if (FTI_Init(argv[1], MPI_COMM_WORLD) == FTI_NSCS) MPI_Abort(MPI_COMM_WORLD, 2);
    int rank, ranks, devices, step = 0;
    MPI_Comm_rank(FTI_COMM_WORLD, &rank);
    MPI_Comm_size(FTI_COMM_WORLD, &ranks);
    CHECK(cudaGetDeviceCount(&devices));
    CHECK(cudaSetDevice(rank % devices));

    // Odd ranks have less to do, and end each kernel early.
    const int rows = rank % 2 ? columns / 4 : columns, above = (rank + ranks - 1) % ranks, below = (rank + 1) % ranks;
    const size_t inner = size_t(rows) * columns, all = inner + 2 * columns;
    const DeviceArray<float> plate(Random(rank).uniform(all, 0.0f, 1.0f)), flows(std::vector<float>(all, 0.0f));
    float *heat = plate.data(), *flow = flows.data();
    FTI_Protect(0, &step, 1, FTI_INTG);
    FTI_Protect(1, heat, all, FTI_SFLT);
    FTI_Protect(2, flow, all, FTI_SFLT);

    const dim3 tile(32, 8), tiles(blocks_for(columns, 32), blocks_for(rows, 8));
    for (; step < steps; ++step) {
        FTI_Snapshot();
        swap_row(heat + inner, heat, columns, below, above);
        swap_row(heat + columns, heat + inner + columns, columns, above, below);
        FTI_Protect_Kernel(1, 0.001, conduct, tiles, tile, 0, 0, heat, flow, rows, columns);
        FTI_Protect_Kernel(2, 0.001, advance, blocks_for(inner, 256), 256, 0, 0, heat + columns, flow + columns, inner);
        CHECK(cudaGetLastError());
    }

    unsigned long long own = 0, sum;
    for (float value : plate.download()) own = own * 31 + static_cast<unsigned long long>(value * 0x1p40f);
    MPI_Reduce(&own, &sum, 1, MPI_UNSIGNED_LONG_LONG, MPI_SUM, 0, FTI_COMM_WORLD);
    if (rank == 0) std::printf("after %d steps, the checksum is %016llx\n", steps, sum);
    FTI_Finalize();
    return MPI_Finalize();
}
