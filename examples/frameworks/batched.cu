// Products of matrices with cuBLAS: a plain one, and a batch that is given by tables of pointers.
// Build it with `nvcc batched.cu -lcublas`. It checks a sample on the host, and prints a hash.
#include "../common.h"
#include <cstring>
#include <cublas_v2.h>

constexpr int SIZE = 256, BATCH = 16, ELEMENTS = SIZE * SIZE;

int main() {
    std::vector<float> a(BATCH * ELEMENTS), b(a.size()), c(a.size());
    for (size_t i = 0; i < a.size(); i++) a[i] = (i * 7 % 23) / 23.f, b[i] = (i * 5 % 19) / 19.f;
    float *matrices[3], **tables[3];
    for (int k = 0; k < 3; k++) {
        CHECK(cudaMalloc(&matrices[k], 4 * a.size()));
        CHECK(cudaMemcpy(matrices[k], (k == 0 ? a : k == 1 ? b : c).data(), 4 * a.size(), cudaMemcpyHostToDevice));
        float *pointers[BATCH];
        for (int i = 0; i < BATCH; i++) pointers[i] = matrices[k] + i * ELEMENTS;
        CHECK(cudaMalloc(&tables[k], sizeof pointers));
        CHECK(cudaMemcpy(tables[k], pointers, sizeof pointers, cudaMemcpyHostToDevice));
    }

    // Each round adds the products to the results, and the first of them once more.
    const float one = 1;
    const int rounds = 4;
    cublasHandle_t cublas;
    bool failed = cublasCreate(&cublas);
    for (int round = 0; round < rounds && !failed; round++) {
        failed |= cublasSgemm(cublas, CUBLAS_OP_N, CUBLAS_OP_N, SIZE, SIZE, SIZE, &one, matrices[0], SIZE,
                              matrices[1], SIZE, &one, matrices[2], SIZE);
        failed |= cublasSgemmBatched(cublas, CUBLAS_OP_N, CUBLAS_OP_N, SIZE, SIZE, SIZE, &one, tables[0], SIZE,
                                     tables[1], SIZE, &one, tables[2], SIZE, BATCH);
    }
    CHECK(cudaMemcpy(c.data(), matrices[2], 4 * c.size(), cudaMemcpyDeviceToHost));

    for (int i = 0; i < BATCH; i++) {
        double sum = 0;
        for (int k = 0; k < SIZE; k++) sum += a[i * ELEMENTS + k * SIZE] * b[i * ELEMENTS + k];
        sum *= i == 0 ? 2 * rounds : rounds;
        failed |= std::fabs(c[i * ELEMENTS] - sum) > 1e-4 * sum;
    }
    unsigned long long hash = 0;
    for (float value : c) {
        unsigned bits;
        memcpy(&bits, &value, 4);
        hash = (hash ^ bits) * 0x100000001b3;
    }
    printf("batched %016llx\n", hash);
    return failed;
}
