// MoE routing: the router GEMM, then a warp for each row that takes its top-k and lists its slots under their experts.
#include "kernels/cuda/gemm/cublaslt.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/moe/topk.cuh"
#include "kernels/cuda/ptx/sm90_cluster.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kMaxWarps = 16;

// Returns whether the logits are SplitLogit.
bool compute_logits(Context &ctx, const lt_route_params &p, const SplitNorm &norm, void *logits) {
    int experts = p.router.rows, cols = p.router.cols;
    GemmProblem problem = dense_problem({p.rows, p.router, nullptr, false, p.x, cols, 0, logits, experts, 0, true});
    lt_gemm_shape shape = shape_of(problem);
    shape.layout = LT_GEMM_ROUTER;
    lt_gemm_plan plan = lt_select_gemm(gpu_of(ctx), shape);
    lt_gemm_kernel kernel = plan.kernel;
    if (kernel == LT_GEMM_ROUTER_GEMV) {
        router_gemv(ctx, p.rows, p.router, p.x, static_cast<SplitLogit *>(logits), norm, norm.dim > 0);
    } else if (kernel == LT_GEMM_SM90_SPLITK) {
        splitk_gemm(ctx, plan, problem.p, nullptr, {norm});
    } else if (kernel != LT_GEMM_CUBLASLT ||
               !cublas_gemm(ctx, {p.rows, p.router, p.x, cols, nullptr, logits, experts, true})) {
        shape.excluded = 1u << LT_GEMM_CUBLASLT;
        launch_gemm(ctx, problem, lt_select_gemm(gpu_of(ctx), shape));
    }
    return kernel == LT_GEMM_ROUTER_GEMV;
}

struct Job : lt_route_params {
    const void *logits;
    bool are_split;
    // A lone block or cluster counts in its first block's shared memory, and this is null. Otherwise the blocks count
    // here, and the last to finish hands the counts over and zeroes them.
    int *counters;
    bool warms_up; // takes a top-k of the router's weights while it waits, which brings the code into the cache
};

// The threads that count in the same shared memory meet. Only stores from before an `ordering` meeting become visible.
__device__ __forceinline__ void meet(const Job &p, bool ordering) {
#if LT_HOPPER
    if (gridDim.x > 1 && !p.counters)
        return ordering ? cluster_sync() : cluster_sync_relaxed();
#endif
    __syncthreads();
}

template <int kEach>
__global__ __launch_bounds__(32 * kMaxWarps, kEach <= 8 ? 2 : 1) void topk_kernel(const __grid_constant__ Job p) {
    __shared__ int own_tally[LT_MAX_EXPERTS];
    pdl_trigger();
    int lane = threadIdx.x % 32, row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    float bias[kEach];
#pragma unroll
    for (int i = 0; i < kEach; i++)
        bias[i] = p.bias && 32 * i + lane < p.router.rows ? p.bias[32 * i + lane] : 0;
    for (int e = threadIdx.x; e < p.routing.experts; e += blockDim.x)
        own_tally[e] = 0;
    meet(p, true);

    float weight = 0;
    int expert = 0;
    bool real = false;
#pragma unroll 1
    for (int left = p.warms_up; left >= 0; left--) {
        if (left == 0)
            pdl_wait();
        if (row >= p.rows)
            continue;
        real = left == 0 && p.cache_row[row] >= 0;
        const void *from = left ? p.router.data : p.logits;
        int first = left ? 0 : row * p.router.rows;
        float logits[kEach];
        if (p.are_split)
            Candidates<kEach>::load(p, logits, static_cast<const SplitLogit *>(from) + first);
        else
            Candidates<kEach>::load(p, logits, static_cast<const float *>(from) + first);
        const TopK<kEach> top_k(p, row, {p, logits, bias});
        expert = top_k.expert, weight = top_k.weight();
    }

    int *tally = own_tally;
#if LT_HOPPER
    if (!p.counters && blockIdx.x > 0)
        tally = static_cast<int *>(__cluster_map_shared_rank(own_tally, 0));
#endif
    bool has_slot = row < p.rows && lane < p.routing.top_k;
    int at = row * p.routing.top_k + lane, place = has_slot && real ? atomicAdd(tally + expert, 1) : 0;
    if (has_slot)
        p.routing.expert[at] = real ? expert : -1, p.routing.weight[at] = real ? weight : 0;
    if (p.counters) { // a block reserves its places with one addition for each expert, since those to one address queue
        __syncthreads();
        for (int e = threadIdx.x; e < p.routing.experts; e += blockDim.x)
            own_tally[e] = own_tally[e] ? atomicAdd(p.counters + e, own_tally[e]) : 0;
        __syncthreads();
        place += has_slot && real ? own_tally[expert] : 0, tally = p.counters;
    }
    if (has_slot && real)
        p.routing.slots[expert * p.rows + place] = at;
    // The counting is then over, for each addition has returned its place.
    meet(p, false);
    if (p.counters) {
        auto finished = reinterpret_cast<unsigned *>(p.counters + LT_MAX_EXPERTS);
        if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(finished, gridDim.x - 1) == gridDim.x - 1))
            return;
    } else if (blockIdx.x > 0) {
        return;
    }
    for (int e = threadIdx.x; e < p.routing.experts; e += blockDim.x)
        p.routing.count[e] = atomicExch(tally + e, 0);
}

} // namespace

size_t route_scratch_bytes(const Context &, const lt_op_limits &limits) {
    size_t logits = limits.experts * LT_MAX(limits.rows * sizeof(float), LT_ROUTER_GEMV_MAX_M * sizeof(SplitLogit));
    return logits ? fp8_rows_bytes(limits.rows, limits.hidden_dim) + logits : 0;
}

void route(Context &ctx, const lt_route_params &p, const SplitNorm &norm_before) {
    ScratchLease kept(ctx, fp8_rows_bytes(ctx.workspace.quantised.rows, ctx.workspace.quantised.cols));
    void *logits = ctx.workspace.scratch;
    int experts = p.router.rows;
    bool are_split = compute_logits(ctx, p, norm_before, logits);

    auto kernel = experts <= 64    ? topk_kernel<2>
                  : experts <= 256 ? topk_kernel<8>
                  : experts <= 384 ? topk_kernel<12>
                                   : topk_kernel<LT_MAX_EXPERTS / 32>;
    // A warp is quickest alone on its scheduler, which is worth several blocks unless the experts are few.
    int lone_block_rows = experts <= 64 ? kMaxWarps : kMaxWarps / 2;
    int warps = p.rows <= lone_block_rows ? LT_MAX(p.rows, 4) : p.rows <= 4 * ctx.multiprocessors ? 4 : kMaxWarps;
    bool is_cluster = ctx.hopper && p.rows <= LT_MAX_CLUSTER_BLOCKS * kMaxWarps;
    if (is_cluster)
        warps = LT_MAX(warps, LT_CEIL_DIV(p.rows, LT_MAX_CLUSTER_BLOCKS));
    unsigned blocks = LT_CEIL_DIV(p.rows, warps);
    Job job{p, logits, are_split, is_cluster || blocks == 1 ? nullptr : ctx.workspace.counters, is_cluster && !p.table};
    launch(ctx, "route", kernel, {dim3(blocks), dim3(32 * warps), 0, is_cluster ? blocks : 1}, job);
}

} // namespace lt
