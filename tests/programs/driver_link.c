// Links two pieces of PTX with the driver's linker, and runs the result.
#include "check.h"
#include <cuda.h>
#include <string.h>

#define HEADER ".version 8.0\n.target sm_75\n.address_size 64\n"
// Each piece has a private `amount`, and a weak `add` in the first gives way to the second's.
static char FIRST[] = HEADER ".global .u32 amount = 1;\n"
    ".weak .func (.param .b32 sum) add(.param .b32 value) { st.param.b32 [sum], 0; ret; }\n"
    ".visible .entry k(.param .u64 out) { .reg .b32 %n; .reg .b64 %at; .param .b32 value, sum;\n"
    "ld.global.u32 %n, [amount]; st.param.b32 [value], %n; call (sum), add, (value);\n"
    "ld.param.b32 %n, [sum]; ld.param.u64 %at, [out]; st.global.u32 [%at], %n; ret; }\n";
static char SECOND[] = HEADER ".global .u32 amount = 40;\n"
    ".visible .func (.param .b32 sum) add(.param .b32 value) { .reg .b32 %a, %b;\n"
    "ld.param.b32 %a, [value]; ld.global.u32 %b, [amount]; add.u32 %a, %a, %b; st.param.b32 [sum], %a; ret; }\n";

int main(void) {
    CUcontext context;
    CUlinkState link;
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr out;
    void *linked, *arguments[] = {&out};
    size_t size;
    int result;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuLinkCreate(0, NULL, NULL, &link));
    CHECK(cuLinkAddData(link, CU_JIT_INPUT_PTX, FIRST, sizeof FIRST, "first", 0, NULL, NULL));
    CHECK(cuLinkAddData(link, CU_JIT_INPUT_PTX, SECOND, sizeof SECOND, "second", 0, NULL, NULL));
    CHECK(cuLinkComplete(link, &linked, &size));
    void *copy = memcpy(malloc(size), linked, size);
    CHECK(cuLinkDestroy(link));
    CHECK(cuModuleLoadData(&module, copy));
    CHECK(cuModuleGetFunction(&kernel, module, "k"));
    CHECK(cuMemAlloc(&out, sizeof result));
    CHECK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL));
    CHECK(cuMemcpyDtoH(&result, out, sizeof result));
    EXPECT(result == 41);
    puts("ok");
}
