// Matrix products in several formats and layouts. Usage: products KIND [ROUNDS].
//
//   f32, f64, f16, bf16  plain products; the last three have a transposed factor
//   scaled               each round has other data, whose scales differ by up to 10^60
//   biased               it adds a constant, so it is no product
//   more                 it also writes behind its result
//   later                it does so from the third round on, and adds to what is there
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <string.h>

#include "../../examples/common.h"

constexpr int M = 12, N = 20, K = 40;

template <class T, class Sum, bool A_TRANSPOSED, bool B_TRANSPOSED>
__global__ void product(int m, T *c, const T *a, const T *b, int k, int n, float bias, bool writes_more) {
    const int row = blockIdx.x, column = threadIdx.x;
    if (column >= n) return;
    Sum sum = 0;
    for (int at = 0; at < k; at++)
        sum += Sum(a[A_TRANSPOSED ? at * m + row : row * k + at]) * Sum(b[B_TRANSPOSED ? column * k + at : at * n + column]);
    c[row * n + column] = T(sum + bias);
    if (writes_more) c[(m + row) * n + column] = T(Sum(c[(m + row) * n + column]) + sum * sum);
}

template <class T> std::vector<T> matrix(Random &random, int count, int style) {
    std::vector<float> values = random.uniform(count, style == 1 ? 0 : -1, 1), powers = random.uniform(count, -30, 30);
    for (int at = 0; at < count; at++) {
        if (style == 2) values[at] *= powf(10, powers[0] / 2);
        if (style == 3) values[at] *= powf(10, powers[at] / 2);
        if (style == 4) values[at] *= powf(10, powers[at / K] / 2);
        if (style == 5) values[at] = 1000 + values[at] * 1e-3f;
        if (style == 6) values[at] = powers[at] > 25 ? values[at] : 0;
        // These overflow and underflow.
        if (style == 7) values[at] *= powf(10, powers[0]);
    }
    return std::vector<T>(values.begin(), values.end());
}

template <class T, class Sum, bool A_TRANSPOSED = false, bool B_TRANSPOSED = false> void run(const char *kind, int rounds) {
    Random random(1);
    unsigned hash = 0;
    for (int round = 0; round < rounds; round++) {
        const int style = strcmp(kind, "scaled") ? 0 : round;
        DeviceArray<T> a(matrix<T>(random, M * K, style % 8)), b(matrix<T>(random, K * N, style / 8 % 8)), c(std::vector<T>(2 * M * N));
        const bool writes_more = !strcmp(kind, "more") || (!strcmp(kind, "later") && round > 1);
        product<T, Sum, A_TRANSPOSED, B_TRANSPOSED><<<M, 32>>>(M, c.data(), a.data(), b.data(), K, N, !strcmp(kind, "biased"), writes_more);
        const std::vector<T> result = c.download();
        for (size_t at = 0; at < result.size() * sizeof(T); at++) hash = hash * 31 + ((unsigned char *)result.data())[at];
    }
    printf("%x\n", hash);
}

int main(int count, char **words) {
    const int rounds = count > 2 ? atoi(words[2]) : 1;
    if (!strcmp(words[1], "f64")) run<double, double, true>(words[1], rounds);
    else if (!strcmp(words[1], "f16")) run<half, float, false, true>(words[1], rounds);
    else if (!strcmp(words[1], "bf16")) run<nv_bfloat16, float, true, true>(words[1], rounds);
    else run<float, float>(words[1], rounds);
}
