// One of CUTLASS's kernels, as libraries build theirs: `product` for 128 x 128 x 128 in f32, or
// `convolution` for 3 x 3 over a 16 x 16 image with 32 channels, and 64 filters.
#include "../../../examples/common.h"
#include <cutlass/conv/kernel/default_conv2d_fprop.h>
// This header relies on the one above.
#include <cutlass/conv/device/implicit_gemm_convolution.h>
#include <cutlass/gemm/device/gemm.h>
#include <nvtx3/nvToolsExt.h>

using namespace cutlass;

bool product(float *a, float *b, float *out) {
    using Rows = layout::RowMajor;
    gemm::device::Gemm<float, Rows, float, Rows, float, Rows> run;
    return run({{128, 128, 128}, {a, 128}, {b, 128}, {out, 128}, {out, 128}, {1, 0}}) == Status::kSuccess;
}

bool convolution(float *image, float *filters, float *out) {
    using Layout = layout::TensorNHWC;
    using Kernel = conv::kernel::DefaultConv2dFprop<
        float, Layout, float, Layout, float, Layout, float, arch::OpClassSimt, arch::Sm50,
        gemm::GemmShape<64, 64, 8>, gemm::GemmShape<32, 32, 8>, gemm::GemmShape<1, 1, 1>,
        epilogue::thread::LinearCombination<float, 1, float, float>,
        gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 2, arch::OpMultiplyAdd>::Kernel;
    const Tensor4DCoord in(1, 16, 16, 32), weights(64, 3, 3, 32), result(1, 16, 16, 64);
    const conv::Conv2dProblemSize problem(in, weights, {1, 1, 1, 1}, {1, 1}, {1, 1}, result,
                                          conv::Mode::kCrossCorrelation, 1);
    conv::device::ImplicitGemmConvolution<Kernel> run;
    return run({problem, {image, Layout::packed(in)}, {filters, Layout::packed(weights)},
                {out, Layout::packed(result)}, {out, Layout::packed(result)}, {1, 0}}) == Status::kSuccess;
}

int main(int, char **names) {
    Random random(5);
    const bool is_product = names[1][0] == 'p';
    DeviceArray<float> a(random.uniform(1 << 15, -1, 1)), b(random.uniform(1 << 15, -1, 1)), out(1 << 14);
    char mark[100];
    snprintf(mark, sizeof mark, "warpguard buffer %p f32 %s out", out.data(), is_product ? "128x128" : "256x64");
    nvtxMarkA(mark);
    const bool has_run = (is_product ? product : convolution)(a.data(), b.data(), out.data());
    out.download();
    return !has_run;
}
