// Arrays and textures through the driver API. With an argument, a kernel also writes an array
// through a surface reference, which needs a GPU.
#define CUDA_ENABLE_DEPRECATED
#include "check.h"
#include <cuda.h>

#define HEADER ".version 8.0\n.target sm_75\n.address_size 64\n"
static const char READER[] = HEADER ".visible .entry sum(.param .u64 texture, .param .u64 out) {\n"
    ".reg .b64 %from, %to; .reg .b32 %a, %b, %c<3>; ld.param.u64 %from, [texture]; ld.param.u64 %to, [out];\n"
    "tex.1d.v4.s32.f32 {%a, %c0, %c1, %c2}, [%from, {0f3F000000}];\n"
    "tex.1d.v4.s32.f32 {%b, %c0, %c1, %c2}, [%from, {0f40600000}];\n"
    "add.s32 %a, %a, %b; st.global.s32 [%to], %a; ret; }\n";
static const char WRITER[] = HEADER ".global .surfref target;\n"
    ".visible .entry put() { .reg .b32 %x, %value; mov.b32 %x, 0; mov.b32 %value, 1000;\n"
    "sust.b.1d.b32.zero [target, {%x}], {%value}; ret; }\n";

static CUfunction load(const char *ptx, const char *name, CUmodule *module) {
    CUfunction kernel;
    CHECK(cuModuleLoadData(module, ptx));
    CHECK(cuModuleGetFunction(&kernel, *module, name));
    return kernel;
}

int main(int argc, char **argv) {
    CUcontext context;
    CUmodule module;
    CUstream stream;
    CUarray first, second;
    CUdeviceptr out;
    CUtexObject texture;
    int values[] = {1, 20, 300, 4000}, found[4], total;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, 0));
    CHECK(cuMemAlloc(&out, sizeof total));
    CUDA_ARRAY_DESCRIPTOR flat = {4, 0, CU_AD_FORMAT_SIGNED_INT32, 1};
    CUDA_ARRAY3D_DESCRIPTOR writable = {4, 0, 0, CU_AD_FORMAT_SIGNED_INT32, 1, CUDA_ARRAY3D_SURFACE_LDST};
    CHECK(cuArrayCreate(&first, &flat));
    CHECK(cuArray3DCreate(&second, &writable));

    // The second array becomes 300, 4000, 1, 20.
    CHECK(cuMemcpyHtoA(first, 0, values, sizeof values));
    CHECK(cuMemcpyAtoA(second, 0, first, 8, 8));
    CUDA_MEMCPY3D_BATCH_OP copy = {{CU_MEMCPY_OPERAND_TYPE_ARRAY}, {CU_MEMCPY_OPERAND_TYPE_ARRAY}, {2, 1, 1}};
    copy.src.op.array.array = first;
    copy.dst.op.array.array = second;
    copy.dst.op.array.offset.x = 2;
    copy.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    CHECK(cuMemcpy3DBatchAsync(1, &copy, 0, stream));
    if (argc > 1) {
        CUsurfref reference;
        CUfunction put = load(WRITER, "put", &module);
        CHECK(cuModuleGetSurfRef(&reference, module, "target"));
        CHECK(cuSurfRefSetArray(reference, second, 0));
        CHECK(cuLaunchKernel(put, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
    }

    CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_ARRAY, {{second}}};
    CUDA_TEXTURE_DESC sampling = {.flags = CU_TRSF_READ_AS_INTEGER};
    void *arguments[] = {&texture, &out};
    CHECK(cuTexObjectCreate(&texture, &resource, &sampling, NULL));
    CHECK(cuLaunchKernel(load(READER, "sum", &module), 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL));
    CHECK(cuMemcpyDtoH(&total, out, sizeof total));
    CHECK(cuMemcpyAtoH(found, second, 0, sizeof found));
    EXPECT(found[0] == (argc > 1 ? 1000 : 300) && found[1] == 4000 && found[2] == 1 && found[3] == 20);
    EXPECT(total == found[0] + 20);
    CHECK(cuTexObjectDestroy(texture));
    CHECK(cuArrayDestroy(first));
    puts("ok");
}
