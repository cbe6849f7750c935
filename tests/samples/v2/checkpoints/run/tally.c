// The program that `job/saved` is a checkpoint of. Any change to its device calls makes it another.
// It stops itself in the step that $STOP names, and $PADDING moves its heap.
#include <cuda.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define TEXT(name) #name
#define CALL(name, ...) ((__typeof__(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), TEXT(name)))(__VA_ARGS__)

static const char PTX[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 values);\n"
    ".global .b8 text[3] = {107, 10, 0};\n.entry add(.param .u64 state) {\n"
    ".reg .b64 %at; .param .b32 result; .param .b64 format; .param .b64 values;\n"
    "ld.param.u64 %at, [state]; red.global.add.u64 [%at], 1;\ncvta.global.u64 %at, text;\n"
    "st.param.b64 [format], %at; st.param.b64 [values], 0;\ncall (result), vprintf, (format, values);\nret;\n}\n";

int main(void) {
    void *volatile padding = malloc(atoi(getenv("PADDING") ?: "1"));
    struct { long count, *step; } state = {time(NULL), calloc(1000, sizeof(long))};
    CUcontext context;
    CUmodule module;
    CUfunction add;
    CUdeviceptr on_device;
    void *params[] = {&on_device};
    FILE *total = fopen("total", "r+"), *log = fopen("log", "a");
    long before;
    if (fscanf(total, "%ld", &before) != 1 || CALL(cuInit, 0) || CALL(cuDevicePrimaryCtxRetain, &context, 0) ||
        CALL(cuCtxSetCurrent, context) || CALL(cuModuleLoadData, &module, PTX) ||
        CALL(cuModuleGetFunction, &add, module, "add") || CALL(cuMemAlloc, &on_device, sizeof state) ||
        CALL(cuMemcpyHtoD, on_device, &state, sizeof state))
        return 1;
    for (int step = 1; step <= 3; step++) {
        if (CALL(cuLaunchKernel, add, 1, 1, 1, 1, 1, 1, 0, NULL, params, NULL) ||
            CALL(cuMemcpyDtoH, &state, on_device, sizeof state))
            return 1;
        fprintf(log, "%ld %ld\n", ++*state.step, state.count), fflush(log);
        rewind(total), fprintf(total, "%ld\n", before + step), fflush(total);
        if (step == atoi(getenv("STOP") ?: "0")) raise(SIGTERM), sleep(30), sleep(30);
    }
    free(padding);
}
