// Every shape, layout and type of wmma, then ldmatrix and cp.async, each against the host.
// It also prints a hash of what only hardware can confirm: the order of elements in fragments, and
// sums of arbitrary bits, special values among them.
#include <cuda_bf16.h>
#include <mma.h>

#include <type_traits>

#include "check.h"

using namespace nvcuda::wmma;

constexpr int STRIDE = 48, SIZE = 32 * STRIDE;
static unsigned long long hash = 0, state = 1;

static unsigned next() { return (state = state * 6364136223846793005ull + 1442695040888963407ull) >> 33; }

template <typename T> static void absorb(const T *values, int count) {
    for (size_t i = 0; i < count * sizeof(T); ++i) {
        hash = (hash ^ reinterpret_cast<const unsigned char *>(values)[i]) * 0x100000001b3ull;
    }
}

template <typename T> static T *managed(int count) {
    T *values;
    CHECK(cudaMallocManaged(&values, count * sizeof(T)));
    return values;
}

template <int M, int N, int K, typename Format, typename T, typename Sum, typename OfA, typename OfB>
__global__ void tile(const T *a, const T *b, Sum *c, T *order, layout_t layout) {
    __shared__ __align__(32) T near[SIZE];
    for (int i = threadIdx.x; i < SIZE; i += 32) near[i] = b[i];
    __syncwarp();
    fragment<matrix_a, M, N, K, Format, OfA> left;
    fragment<matrix_b, M, N, K, Format, OfB> right;
    fragment<accumulator, M, N, K, Sum> sum;
    load_matrix_sync(left, a, STRIDE);
    load_matrix_sync(right, near, STRIDE);
    load_matrix_sync(sum, c, STRIDE, layout);
    mma_sync(sum, left, right, sum);
    store_matrix_sync(c, sum, STRIDE, layout);
    order += 40 * threadIdx.x;
    for (int i = 0; i < left.num_elements; ++i) order[i] = left.x[i];
    for (int i = 0; i < right.num_elements; ++i) order[16 + i] = right.x[i];
    for (int i = 0; i < sum.num_elements; ++i) order[32 + i] = T(float(sum.x[i]));
}

static int at(bool by_rows, int row, int column) { return by_rows ? row * STRIDE + column : column * STRIDE + row; }

// Mostly near 1, so that terms meet; sometimes zero, subnormal, huge, infinite or NaN.
template <typename T> static T arbitrary() {
    const unsigned bits = next() << 16 ^ next(), kind = next() % 256;
    const float special[] = {0.0f, -0.0f, 1e-40f, 3e-6f, 6e4f, 3e38f, INFINITY, NAN};
    return T(kind < 8 ? special[kind] : int(bits) * 0x1p-29f / (1 << kind % 8));
}

template <int M, int N, int K, typename Format, typename T, typename Sum, typename OfA, typename OfB>
static void check_tile(layout_t layout) {
    T *a = managed<T>(SIZE), *b = managed<T>(SIZE), *order = managed<T>(32 * 40);
    Sum *c = managed<Sum>(SIZE);
    float expected[SIZE];
    CHECK(cudaMemset(order, 0, 32 * 40 * sizeof(T)));
    CHECK(cudaDeviceSynchronize());
    for (int i = 0; i < SIZE; ++i) {
        a[i] = T(float(next() % 9) - 4), b[i] = T(float(next() % 9) - 4);
        c[i] = Sum(expected[i] = float(next() % 99));
    }
    for (int i = 0; i < M * N * K; ++i) {
        const int row = i / K / N, column = i / K % N, k = i % K;
        expected[at(layout == mem_row_major, row, column)] += float(a[at(std::is_same_v<OfA, row_major>, row, k)]) *
                                                              float(b[at(std::is_same_v<OfB, row_major>, k, column)]);
    }
    tile<M, N, K, Format, T, Sum, OfA, OfB><<<1, 32>>>(a, b, c, order, layout);
    CHECK(cudaDeviceSynchronize());
    for (int i = 0; i < SIZE; ++i) EXPECT(float(c[i]) == expected[i]);
    absorb(order, 32 * 40);
    const auto of_order = hash;
    for (int i = 0; i < SIZE; ++i) a[i] = arbitrary<T>(), b[i] = arbitrary<T>(), c[i] = arbitrary<Sum>();
    tile<M, N, K, Format, T, Sum, OfA, OfB><<<1, 32>>>(a, b, c, order, layout);
    CHECK(cudaDeviceSynchronize());
    hash = 0;
    absorb(c, SIZE);
    printf("%dx%dx%d of %zu into %zu bytes: order %016llx, sums %016llx\n", M, N, K, sizeof(T), sizeof(Sum), of_order, hash);
    hash = 0;
    for (void *buffer : {(void *)a, (void *)b, (void *)c, (void *)order}) CHECK(cudaFree(buffer));
}

template <int M, int N, int K, typename Format, typename T, typename Sum> static void check_layouts() {
    check_tile<M, N, K, Format, T, Sum, row_major, col_major>(mem_row_major);
    check_tile<M, N, K, Format, T, Sum, col_major, row_major>(mem_col_major);
}

template <int M, int N> static void check_formats() {
    check_layouts<M, N, 16, half, half, float>();
    check_layouts<M, N, 16, half, half, half>();
    check_layouts<M, N, 16, nv_bfloat16, nv_bfloat16, float>();
}

// Row r is copied with only its first r % 17 bytes.
__global__ void move(const unsigned short *in, unsigned *out) {
    __shared__ __align__(16) unsigned short rows[32][8];
    const unsigned row = __cvta_generic_to_shared(rows[threadIdx.x]);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2; cp.async.commit_group; cp.async.wait_group 0;"
                 ::"r"(row), "l"(in + 8 * threadIdx.x), "r"(threadIdx.x % 17) : "memory");
    __syncwarp();
    unsigned v[7];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(row));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(v[4]), "=r"(v[5]) : "r"(row));
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(v[6]) : "r"(row));
    for (int i = 0; i < 7; ++i) out[7 * threadIdx.x + i] = v[i];
}

static void check_moves() {
    auto *in = managed<unsigned short>(256);
    auto *out = managed<unsigned>(7 * 32);
    for (int i = 0; i < 256; ++i) in[i] = next() | 0x0101;
    move<<<1, 32>>>(in, out);
    CHECK(cudaDeviceSynchronize());
    const auto element = [&](int row, int column) -> unsigned {
        const int left = row % 17 - 2 * column;
        return in[8 * row + column] & (left > 1 ? 0xffff : left == 1 ? 0xff : 0);
    };
    for (int lane = 0; lane < 32; ++lane) {
        const int g = lane / 4, t = 2 * (lane % 4);
        const unsigned *lane_out = out + 7 * lane;
        for (int m = 0; m < 4; ++m) EXPECT(lane_out[m] == (element(8 * m + g, t) | element(8 * m + g, t + 1) << 16));
        for (int m = 0; m < 2; ++m) EXPECT(lane_out[4 + m] == (element(8 * m + t, g) | element(8 * m + t + 1, g) << 16));
        EXPECT(lane_out[6] == lane_out[0]);
    }
}

int main() {
    check_formats<16, 16>();
    check_formats<32, 8>();
    check_formats<8, 32>();
    check_layouts<16, 16, 8, precision::tf32, float, float>();
    check_moves();
    printf("ok\n");
}
