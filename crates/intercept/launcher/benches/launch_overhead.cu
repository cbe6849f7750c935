// Prints the host's time for one launch in nanoseconds: the median over batches that are short
// enough never to fill the queue.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

constexpr int BATCHES = 101, LAUNCHES = 200;

__global__ void touch(int *data, int value) { *data = value; }

int main() {
    int *data;
    cudaMalloc(&data, sizeof *data);
    std::vector<double> times;
    for (int batch = 0; batch < BATCHES; batch++) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < LAUNCHES; i++) touch<<<1, 1>>>(data, i);
        std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
        times.push_back(taken.count() / LAUNCHES);
        if (cudaGetLastError() != cudaSuccess || cudaDeviceSynchronize() != cudaSuccess) return 1;
    }
    std::sort(times.begin(), times.end());
    printf("%.0f\n", times[BATCHES / 2]);
}
