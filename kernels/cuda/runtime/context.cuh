// The CUDA back end's state, and how its kernels are launched.
#pragma once

#include <algorithm>
#include <cuda_runtime.h>
#include <unordered_set>

#include "kernels/select/gpu.h"

namespace lt {

// Device memory for the operations, carved from the workspace.
struct Workspace {
    void *scratch; // contents last for one operation
    size_t scratch_bytes;
    void *mla_plan;    // the split-KV schedule: written once a step, read by every layer's attention
    void *fusion;      // what passes between fused kernels
    int32_t *counters; // [kCounters]; zero between operations
    // The rows that a norm has left in FP8 at the start of the scratch, until the next `linear` or `experts` ends.
    struct {
        const void *source;
        int rows, cols;
    } quantised;
};

constexpr int kCounters = 4096;

struct Blas;
class Peers;
struct Record;
struct Regions;

struct Context : lt_backend {
    cudaStream_t stream;
    cudaEvent_t fences[LT_FENCES];
    cudaStream_t side_stream; // for reads of host memory, which run beside `stream` until it is made to wait for them
    cudaEvent_t side_event;
    bool is_side_stream_busy;
    int multiprocessors;
    int max_shared_bytes;  // per block, opted in
    bool hopper;           // take the sm_90a kernels: the loaded code has them, and they are wanted
    bool dependent_launch; // programmatic dependent launch (PDL): a kernel may start before the last one ends
    bool cublaslt_nvfp4;   // this and the next as in lt_gpu
    int32_t splitk_clusters[LT_MAX_CLUSTER_BLOCKS + 1];
    lt_op_limits limits;
    Workspace workspace;
    Blas *blas;
    Regions *regions;
    Peers *peers;   // the group's, while it uses peer memory
    Record *record; // operations that wait to be fused; see fusion.cuh
    struct {
        bool has_streams;            // a GEMV has updated mHC's streams
        uint64_t holds_memory_until; // kernels_launched after the last one that took most of the shared memory
    } gemv;
    std::unordered_set<const void *> configured_kernels;
    lt_error failure; // the first one; empty while all is well
};

inline Context &context(lt_backend *backend) {
    return *static_cast<Context *>(backend);
}

inline lt_gpu gpu_of(const Context &ctx) {
    lt_gpu gpu{ctx.hopper, ctx.cublaslt_nvfp4, ctx.multiprocessors, ctx.options.activations};
    std::copy(std::begin(ctx.splitk_clusters), std::end(ctx.splitk_clusters), gpu.splitk_clusters);
    return gpu;
}

// Records the first failure for wait_fence to report. Returns whether `status` is success.
bool check(Context &ctx, cudaError_t status, const char *what);
void fail(Context &ctx, const char *what, const char *reason);
// Returns -EIO, with the first failure, if there has been one.
int report_failure(const Context &ctx, lt_error *error);

// Makes the back end's device current in this thread, and launches the recorded operations. Whatever uses the stream
// calls it first; the ops table does so for every operation that it does not record.
Context &enter(lt_backend *backend);

// A driver API function, or nullptr after recording a failure. The driver library is never linked.
void *driver_function(Context &ctx, const char *name);

// A bump allocator over a region. With a null base it only measures.
struct Carver {
    char *base;
    size_t used = 0;

    explicit Carver(void *region) : base(static_cast<char *>(region)) {}

    template <typename T>
    T *take(size_t count) {
        T *piece = base ? reinterpret_cast<T *>(base + used) : nullptr;
        used += LT_ROUND_UP(count * sizeof(T), 1024);
        return piece;
    }
};

// Opts a kernel in to the most shared memory, once. Under PDL two kernels share an SM only if they have the same
// shared memory carveout, so the small ones ask for it too.
void configure_kernel(Context &ctx, const char *name, const void *kernel);

// Two kernels that take these shares of a Hopper multiprocessor's shared memory fit side by side, with a few small
// ones.
constexpr int kLargerShare = 121 << 10, kSmallerShare = 95 << 10;

struct Shape {
    dim3 grid, block;
    size_t shared_bytes = 0;
    unsigned cluster_blocks = 1; // along x; more than one only on Hopper
};

// Every kernel launched here must call pdl_wait() before it touches memory that other kernels write or writes any
// itself, and in at least one block in any case: completion is only transitive if no kernel skips the wait.
template <typename... Params, typename... Args>
void launch(Context &ctx, const char *name, void (*kernel)(Params...), Shape shape, Args... args) {
    if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0)
        return;
    ctx.kernels_launched++;
    configure_kernel(ctx, name, reinterpret_cast<const void *>(kernel));
    cudaLaunchAttribute attributes[2]{};
    cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, ctx.stream, attributes, 0};
    if (ctx.dependent_launch) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster_blocks > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {shape.cluster_blocks, 1, 1};
    }
    check(ctx, cudaLaunchKernelEx(&config, kernel, args...), name);
}

} // namespace lt
