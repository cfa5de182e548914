// Records the back end's first error, sets kernels' attributes and looks up driver API functions.
#include "kernels/cuda/runtime/context.cuh"

#include <cerrno>

#include "kernels/cuda/runtime/fusion.cuh"

namespace lt {

void fail(Context &ctx, const char *what, const char *reason) {
    if (ctx.failure.message[0] == '\0')
        lt_error_set(&ctx.failure, "%s: %s: %s", ctx.name, what, reason);
}

bool check(Context &ctx, cudaError_t status, const char *what) {
    if (status == cudaSuccess)
        return true;
    // The runtime would otherwise repeat the error to the next back end that this thread uses.
    cudaGetLastError();
    fail(ctx, what, cudaGetErrorString(status));
    return false;
}

int report_failure(const Context &ctx, lt_error *error) {
    return ctx.failure.message[0] == '\0' ? 0 : lt_fail(error, -EIO, "%s", ctx.failure.message);
}

Context &enter(lt_backend *backend) {
    Context &ctx = context(backend);
    check(ctx, cudaSetDevice(ctx.options.device_index), "selecting the device");
    run_record(ctx);
    return ctx;
}

void configure_kernel(Context &ctx, const char *name, const void *kernel) {
    cudaFuncAttributes attributes;
    if (!ctx.configured_kernels.insert(kernel).second || !check(ctx, cudaFuncGetAttributes(&attributes, kernel), name))
        return;
    int dynamic_bytes = ctx.max_shared_bytes - (int)attributes.sharedSizeBytes;
    check(ctx, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), name);
    check(ctx,
          cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          name);
}

void *driver_function(Context &ctx, const char *name) {
    constexpr unsigned kSignaturesOfCuda12 = 12000;
    void *function = nullptr;
    cudaDriverEntryPointQueryResult result;
    if (!check(ctx, cudaGetDriverEntryPointByVersion(name, &function, kSignaturesOfCuda12, cudaEnableDefault, &result),
               name))
        return nullptr;
    if (result != cudaDriverEntryPointSuccess) {
        fail(ctx, name, "the NVIDIA driver lacks this function");
        return nullptr;
    }
    return function;
}

} // namespace lt
