// The CUDA back end: opens a GPU, and owns its stream, its fences (CUDA events), its CUDA graphs and its workspace.
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>

#include "kernels/cuda/attention/sm90_prefill.cuh"
#include "kernels/cuda/attention/v41/v41.cuh"
#include "kernels/cuda/engram/engram.cuh"
#include "kernels/cuda/gemm/cublaslt.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/norm/mhc.cuh"
#include "kernels/cuda/ptx/sm90_tma.cuh"
#include "kernels/cuda/runtime/fusion.cuh"
#include "kernels/cuda/runtime/memory.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {

namespace {

// ---- Workspace ----

size_t carve_workspace(const Context &ctx, const lt_op_limits &limits, void *memory, Workspace &workspace) {
    workspace.scratch_bytes = 0;
    for (auto scratch_bytes :
         {linear_scratch_bytes, route_scratch_bytes, experts_scratch_bytes, mla_scratch_bytes, gqa_scratch_bytes,
          portable_attention_scratch_bytes, sparse_mask_bytes, sample_scratch_bytes, mhc_scratch_bytes}) {
        size_t bytes = scratch_bytes(ctx, limits);
        workspace.scratch_bytes = LT_MAX(workspace.scratch_bytes, bytes);
    }
    workspace.scratch_bytes = LT_ROUND_UP(workspace.scratch_bytes, 1024);
    Carver carver(memory);
    workspace.counters = carver.take<int32_t>(kCounters);
    workspace.mla_plan = carver.take<char>(LT_MAX(mla_plan_bytes(ctx, limits), v4_plan_bytes(ctx, limits)));
    workspace.fusion = carver.take<char>(fusion_workspace_bytes(ctx));
    workspace.scratch = carver.take<char>(workspace.scratch_bytes);
    return carver.used;
}

size_t workspace_bytes(lt_backend *backend, const lt_op_limits *limits) {
    Workspace unbound;
    return carve_workspace(enter(backend), *limits, nullptr, unbound);
}

void bind_workspace(lt_backend *backend, const lt_op_limits *limits, void *memory) {
    Context &ctx = enter(backend);
    ctx.limits = *limits;
    carve_workspace(ctx, *limits, memory, ctx.workspace);
    check(ctx, cudaMemsetAsync(ctx.workspace.counters, 0, kCounters * sizeof(int32_t), ctx.stream), "bind_workspace");
}

// ---- The stream ----

// enter(), at a place where a graph or a step begins or ends.
Context &enter_settled(lt_backend *backend) {
    Context &ctx = enter(backend);
    if (ctx.peers)
        ctx.peers->settle();
    return ctx;
}

__global__ void copy_kernel(uint32_t *to, const volatile uint32_t *from, int words) {
    pdl_wait();
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < words)
        to[at] = from[at];
}

// Copies between host and device. A kernel moves small pinned buffers, such as a step's inputs, because the switch to
// a DMA engine and back takes longer than they do.
void copy(Context &ctx, const char *what, void *to, const void *from, size_t bytes, const void *host) {
    constexpr size_t kFewBytes = 64 << 10;
    cudaPointerAttributes memory;
    if (bytes == 0 || !check(ctx, cudaPointerGetAttributes(&memory, host), what))
        return;
    bool in_words = (bytes | (uintptr_t)to | (uintptr_t)from) % 4 == 0;
    if (memory.type == cudaMemoryTypeHost && bytes <= kFewBytes && in_words)
        launch(ctx, what, copy_kernel, {dim3(LT_CEIL_DIV(bytes, 1024)), 256}, static_cast<uint32_t *>(to),
               static_cast<const uint32_t *>(from), int(bytes / 4));
    else
        check(ctx, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, ctx.stream), what);
}

void copy_in(lt_backend *backend, void *device, const void *host, size_t bytes) {
    copy(enter(backend), "copy_in", device, host, bytes, host);
}

void copy_out(lt_backend *backend, void *host, const void *device, size_t bytes) {
    copy(enter(backend), "copy_out", host, device, bytes, host);
}

void fill(lt_backend *backend, void *device, uint8_t byte, size_t bytes) {
    Context &ctx = enter(backend);
    if (bytes > 0)
        check(ctx, cudaMemsetAsync(device, byte, bytes, ctx.stream), "fill");
}

void set_fence(lt_backend *backend, int32_t fence) {
    Context &ctx = enter_settled(backend);
    check(ctx, cudaEventRecord(ctx.fences[fence], ctx.stream), "queued work");
}

int wait_fence(lt_backend *backend, int32_t fence, lt_error *error) {
    Context &ctx = enter(backend);
    check(ctx, cudaEventSynchronize(ctx.fences[fence]), "queued work");
    return report_failure(ctx, error);
}

// ---- Graphs. An lt_graph is an instantiated CUDA graph. ----

void begin_graph(lt_backend *backend) {
    Context &ctx = enter_settled(backend);
    // In this mode other threads may go on allocating and uploading.
    check(ctx, cudaStreamBeginCapture(ctx.stream, cudaStreamCaptureModeThreadLocal), "starting a graph");
}

int end_graph(lt_backend *backend, lt_graph **graph, lt_error *error) {
    Context &ctx = enter_settled(backend);
    cudaGraph_t recorded = nullptr;
    cudaGraphExec_t runnable = nullptr;
    if (check(ctx, cudaStreamEndCapture(ctx.stream, &recorded), "recording a graph") &&
        check(ctx, cudaGraphInstantiate(&runnable, recorded, 0), "instantiating a graph"))
        check(ctx, cudaGraphUpload(runnable, ctx.stream), "uploading a graph");
    if (recorded)
        cudaGraphDestroy(recorded);
    int code = report_failure(ctx, error);
    if (code == 0)
        *graph = reinterpret_cast<lt_graph *>(runnable);
    else if (runnable)
        cudaGraphExecDestroy(runnable);
    return code;
}

void launch_graph(lt_backend *backend, lt_graph *graph) {
    Context &ctx = enter_settled(backend);
    check(ctx, cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), ctx.stream), "launching a graph");
}

void free_graph(lt_backend *backend, lt_graph *graph) {
    Context &ctx = enter(backend);
    if (graph)
        check(ctx, cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph)), "freeing a graph");
}

// ---- Opening and closing ----

lt_gpu describe(const lt_backend *backend) {
    return gpu_of(*static_cast<const Context *>(backend));
}

void close_backend(lt_backend *backend) {
    if (!backend)
        return;
    Context &ctx = enter(backend);
    if (ctx.stream)
        cudaStreamSynchronize(ctx.stream);
    blas_close(ctx.blas);
    regions_close(ctx.regions);
    for (cudaEvent_t fence : ctx.fences)
        if (fence)
            cudaEventDestroy(fence);
    if (ctx.stream)
        cudaStreamDestroy(ctx.stream);
    if (ctx.side_stream)
        cudaStreamDestroy(ctx.side_stream);
    if (ctx.side_event)
        cudaEventDestroy(ctx.side_event);
    cudaGetLastError();
    delete ctx.record;
    delete &ctx;
}

// Makes the device current, and then runs the operation.
template <auto kOperation, typename Params>
void entered(lt_backend *backend, const Params *params) {
    kOperation(&enter(backend), params);
}

template <typename Params>
void recorded(lt_backend *backend, const Params *params) {
    record_or_run(backend, *params, params->rows);
}

template <typename Params>
void recorded_store(lt_backend *backend, const Params *params) {
    record_or_run(backend, *params, params->batch.rows);
}

const lt_ops kOps = {
    .begin_step = entered<begin_step>,
    .cut_batch = entered<cut_batch>,
    .embed = entered<embed>,
    .rope_angles = entered<rope_angles>,
    .add_norm = recorded,
    .norm = recorded,
    .linear = recorded,
    .mla_store = recorded_store,
    .mla_plan = entered<mla_plan>,
    .mla_attention = entered<mla_attention>,
    .index_store = entered<index_store>,
    .index_scores = entered<index_scores>,
    .index_choose = entered<index_choose>,
    .gqa_plan = entered<gqa_plan>,
    .gqa_store = entered<gqa_store>,
    .gqa_attention = entered<gqa_attention>,
    .route = recorded,
    .experts = recorded,
    .sample = entered<sample>,
    .accept = entered<accept>,
    .draft_input = entered<draft_input>,
    .markov_embed = entered<markov_embed>,
    .share_drafts = entered<share_drafts>,
    .score = entered<score>,
    .randomise = entered<randomise>,
    .quantise = entered<quantise>,
    .pack_fp4 = entered<pack_fp4>,
    .mhc_start = entered<mhc_start>,
    .mhc_mix = recorded,
    .mhc_head = entered<mhc_head>,
    .mhc_draft = entered<mhc_draft>,
    .v4_plan = entered<v4_plan>,
    .v4_store = recorded_store,
    .v4_attention = entered<v4_attention>,
    .v4_snapshots = entered<v4_snapshots>,
    .v41_compress = entered<v41_compress>,
    .v41_index_keys = entered<v41_index_keys>,
    .v41_index_queries = entered<v41_index_queries>,
    .v41_index_scores = entered<v41_index_scores>,
    .engram_ngrams = entered<engram_ngrams>,
    .engram_gather = entered<engram_gather>,
    .engram_gate = entered<engram_gate>,
    .engram_await = engram_await,
    .mla_expanded = entered<mla_expanded>,
};

const lt_device_calls kDeviceCalls = {
    .close = close_backend,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .seal = seal,
    .allocate_persistent = allocate_persistent,
    .adopt = adopt,
    .pin = pin_host,
    .unpin = unpin_host,
    .allocate_staging = allocate_staging,
    .release_staging = release_staging,
    .upload = upload,
    .copy_2d = copy_2d,
    .workspace_bytes = workspace_bytes,
    .bind_workspace = bind_workspace,
    .copy_in = copy_in,
    .copy_out = copy_out,
    .fill = fill,
    .set_fence = set_fence,
    .wait_fence = wait_fence,
    .begin_graph = begin_graph,
    .end_graph = end_graph,
    .launch_graph = launch_graph,
    .free_graph = free_graph,
    .describe = describe,
};

// Never run: the runtime can describe it only if the build holds code for the card.
__global__ void probe_kernel() {}

// Each architecture's code has its own value, so this tells what the driver has loaded. A Hopper card also runs code
// for sm_90 and older PTX, in which the sm_90a kernels have empty bodies.
__device__ int code_is_sm90a = LT_HOPPER;

// False while the driver gives cudaErrorSystemNotReady. The runtime would repeat that error for the life of the
// process, so the driver is asked directly.
bool fabric_is_ready() {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    auto init = driver ? reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit")) : nullptr;
    return !init || init(0) != cudaErrorSystemNotReady;
}

int fail_for_fabric(lt_error *error) {
    return lt_fail(error, -EAGAIN, "CUDA gives error 802, system not yet initialized: Fabric Manager is not ready");
}

int select_device(int index, cudaDeviceProp &card, bool &has_sm90a, lt_error *error) {
    if (!fabric_is_ready())
        return fail_for_fabric(error);
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return lt_fail(error, -ENODEV, "no NVIDIA driver is installed");
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return lt_fail(error, -ENODEV, "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorSystemNotReady)
        return fail_for_fabric(error);
    if (status != cudaSuccess)
        return lt_fail(error, -ENODEV, "no usable NVIDIA GPU: %s", cudaGetErrorString(status));
    if (index < 0 || index >= count)
        return lt_fail(error, -ENODEV, "there is no cuda:%d: the number of visible GPUs is %d", index, count);
    if ((status = cudaGetDeviceProperties(&card, index)) != cudaSuccess)
        return lt_fail(error, -ENODEV, "cannot query cuda:%d: %s", index, cudaGetErrorString(status));
    if (card.major < 8)
        return lt_fail(error, -ENODEV, "cuda:%d (%s) has compute capability %d.%d, but 8.0 (Ampere) or later is needed",
                       index, card.name, card.major, card.minor);
    if ((status = cudaSetDevice(index)) == cudaErrorSystemNotReady)
        return fail_for_fabric(error);
    if (status != cudaSuccess)
        return lt_fail(error, -ENODEV, "cannot use cuda:%d (%s): %s", index, card.name, cudaGetErrorString(status));
    cudaFuncAttributes attributes;
    int is_sm90a = 0;
    if ((status = cudaFuncGetAttributes(&attributes, probe_kernel)) != cudaSuccess ||
        (status = cudaMemcpyFromSymbol(&is_sm90a, code_is_sm90a, sizeof is_sm90a)) != cudaSuccess)
        return lt_fail(error, -ENODEV, "cannot load kernels on cuda:%d (%s): %s; build with CUDA_ARCHS=%d%d%s", index,
                       card.name, cudaGetErrorString(status), card.major, card.minor, card.major == 9 ? "a" : "");
    has_sm90a = is_sm90a;
    return 0;
}

bool open_queue(Context &ctx) {
    if (!check(ctx, cudaStreamCreateWithFlags(&ctx.stream, cudaStreamNonBlocking), "creating a stream") ||
        !check(ctx, cudaStreamCreateWithFlags(&ctx.side_stream, cudaStreamNonBlocking), "creating a stream") ||
        !check(ctx, cudaEventCreateWithFlags(&ctx.side_event, cudaEventDisableTiming), "creating an event"))
        return false;
    for (cudaEvent_t &fence : ctx.fences)
        if (!check(ctx, cudaEventCreateWithFlags(&fence, cudaEventBlockingSync | cudaEventDisableTiming),
                   "creating a fence"))
            return false;
    return true;
}

} // namespace

} // namespace lt

int lt_cuda_open(const lt_backend_options *options, lt_backend **backend, lt_error *error) {
    cudaDeviceProp card;
    bool has_sm90a = false;
    if (int code = lt::select_device(options->device_index, card, has_sm90a, error)) {
        cudaGetLastError();
        return code;
    }
    lt::Context &ctx = *new lt::Context();
    ctx.record = new lt::Record();
    ctx.ops = &lt::kOps;
    ctx.device = &lt::kDeviceCalls;
    ctx.options = *options;
    ctx.act = LT_BF16;
    ctx.is_gpu = true;
    snprintf(ctx.name, sizeof ctx.name, "cuda:%d (%.72s)", options->device_index, card.name);
    memcpy(ctx.uuid, card.uuid.bytes, sizeof ctx.uuid);
    ctx.multiprocessors = card.multiProcessorCount;
    ctx.max_shared_bytes = static_cast<int>(card.sharedMemPerBlockOptin);
    ctx.hopper = has_sm90a && !options->portable_kernels;
    if (card.major == 9 && !has_sm90a && !options->portable_kernels) {
        ctx.options.portable_kernels = true; // their weights have another layout, so kept ones must not be mixed up
        snprintf(ctx.notice, sizeof ctx.notice,
                 "this build has no sm_90a code, so it takes the slower portable kernels; build with CUDA_ARCHS=90a");
    }
    ctx.dependent_launch = ctx.hopper;
    if (!lt::open_queue(ctx) || !(ctx.regions = lt::regions_open(ctx)) || !(ctx.blas = lt::blas_open(ctx))) {
        int code = lt::report_failure(ctx, error);
        lt::close_backend(&ctx);
        return code;
    }
    if (ctx.hopper)
        lt::query_splitk_occupancy(ctx);
    if (card.major >= 10 && options->activations == LT_ACTIVATIONS_NVFP4 && !options->portable_kernels)
        lt::self_test_nvfp4_cublas(ctx);
    *backend = &ctx;
    return 0;
}
