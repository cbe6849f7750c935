// Long programs in which errors spread. Usage: spreading KIND SIDE LAUNCHES [READS [feedback]].
//
//   stencil    heat flows over a square of floats, between two buffers
//   copies     the same in doubles, with a copy back and an upload to one row after each launch
//   eliminate  Gaussian elimination in place, with blocks of 4 x 4 and an odd pitch
//   chase      each cell takes the value of the cell that it points to, and all blocks add to one sum
//
// The host reads the result READS times, evenly spread, and prints a sum of each. With `feedback`, it
// uploads that result again.
#include "../../examples/common.h"

template <class T> __global__ void relax(const T *from, T *to, int side) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y, at = y * side + x;
    if (x < 1 || y < 1 || x >= side - 1 || y >= side - 1) return;
    to[at] = T(0.2) * (from[at] + from[at - 1] + from[at + 1] + from[at - side] + from[at + side]);
}

__global__ void eliminate(float *matrix, int side, int pivot) {
    const int x = blockIdx.x * 4 + threadIdx.x, y = blockIdx.y * 4 + threadIdx.y, pitch = side + 1;
    if (x <= pivot || y <= pivot || x >= side || y >= side) return;
    matrix[y * pitch + x] -= matrix[y * pitch + pivot] / matrix[pivot * pitch + pivot] * matrix[pivot * pitch + x];
}

__global__ void chase(const int *from, int *to, int count, int *sum) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count) return;
    const int next = (from[from[at]] + at) % count;
    if (next % 7) to[at] = next;
    if (sum && next % 64 == 0) atomicAdd(sum, next);
}

bool has_feedback;

template <class T, class Step> void run(int launches, int reads, Step step) {
    for (int launch = 0; launch < launches; launch++) {
        DeviceArray<T> &result = step(launch);
        if ((launch + 1) * reads / launches == launch * reads / launches) continue;
        double sum = 0;
        const std::vector<T> values = result.download();
        for (T value : values) sum += value;
        if (has_feedback) cudaMemcpy(result.data(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
        printf("%.3g\n", sum);
    }
}

template <class T> void stencil(int side, int launches, int reads, bool copies) {
    const std::vector<float> floats = Random(1).uniform(side * side, 1, 2);
    const std::vector<T> start(floats.begin(), floats.end());
    DeviceArray<T> a(start), b(start);
    run<T>(launches, reads, [&](int launch) -> DeviceArray<T> & {
        const bool is_swapped = launch % 2 && !copies;
        DeviceArray<T> &from = is_swapped ? b : a, &to = is_swapped ? a : b;
        relax<<<dim3((side + 15) / 16, (side + 15) / 16), dim3(16, 16)>>>(from.data(), to.data(), side);
        if (!copies) return to;
        cudaMemcpy(from.data(), to.data(), start.size() * sizeof(T), cudaMemcpyDeviceToDevice);
        cudaMemcpy(from.data() + launch % side * side, start.data(), side * sizeof(T) - 3, cudaMemcpyHostToDevice);
        return from;
    });
}

int main(int count, char **words) {
    const int side = atoi(words[2]), launches = atoi(words[3]), reads = count > 4 ? atoi(words[4]) : 1;
    has_feedback = count > 5;
    if (words[1][0] == 's') stencil<float>(side, launches, reads, false);
    else if (words[1][1] == 'o') stencil<double>(side, launches, reads, true);
    else if (words[1][0] == 'e') {
        std::vector<float> start = Random(2).uniform(side * (side + 1), -1, 1);
        for (int row = 0; row < side; row++) start[row * (side + 2)] += side;
        static DeviceArray<float> &matrix = *new DeviceArray<float>(start);
        run<float>(launches, reads, [&](int pivot) -> DeviceArray<float> & {
            eliminate<<<dim3((side + 3) / 4, (side + 3) / 4), dim3(4, 4)>>>(matrix.data(), side, pivot % side);
            return matrix;
        });
    } else {
        std::vector<int> start(side * side);
        for (int at = 0; at < side * side; at++) start[at] = (at * 37 + 11) % (side * side);
        DeviceArray<int> a(start), b(start), sum(std::vector<int>(1));
        run<int>(launches, reads, [&](int launch) -> DeviceArray<int> & {
            DeviceArray<int> &from = launch % 2 ? b : a, &to = launch % 2 ? a : b;
            chase<<<(side * side + 63) / 64, 64>>>(from.data(), to.data(), side * side, launch % 5 == 4 ? sum.data() : nullptr);
            return to;
        });
        printf("%d\n", sum.download()[0]);
    }
}
