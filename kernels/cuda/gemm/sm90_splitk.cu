// Split-K W16A16 and W8A16 GEMM for sm90, for the few rows of a decode step: dense, batched, or two of the same input.
//
// Such a GEMM lasts a few microseconds, so what counts is how soon it ends after its input is ready. A block takes
// 128 weight rows and a share of K, and at most half of a multiprocessor, so that it fetches its weights while the
// previous kernel still runs. The blocks that share the rows form a cluster and reduce through distributed shared
// memory. Splitting K rather than taking fewer rows keeps each block's share of the input small.
#include <algorithm>

#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/sm90_splitk_epilogue.cuh"
#include "kernels/cuda/gemm/sm90_splitk_mma.cuh"

namespace lt {
namespace {

using namespace splitk;

constexpr char kName[] = "split-K GEMM";
// Two blocks fit a multiprocessor. More would crowd onto those that the previous kernel leaves first.
constexpr int kMinBlockBytes = 76 << 10, kMaxBlockBytes = 113 << 10, kLoneBlockBytes = 115 << 10;

#if LT_HOPPER

template <int kTokens>
__device__ __forceinline__ void run_producer(const Job &job, const Work &work, Control &control, uint8_t *stages) {
    const Operand &operand = work.operand;
    const CUtensorMap *map = &job.weight_map[work.index];
    uint64_t policy = cache_policy(true);
    int base = work.matrix * operand.p.weight.rows, planes = planes_of(operand.type);
    int row[2] = {base + work.first_row(0), base + work.first_row(1)}, bytes = stage_bytes(operand.type, kTokens);
    auto load_weights = [&](int step, int stage) {
        control.full[stage].arrive_expect_tx(bytes);
#pragma unroll
        for (int half = 0; half < 2; half++)
            tma_load_2d(stages + stage * bytes + half * kHalfRows * kLine, map, (work.first_line + step) * kLine,
                        row[half], control.full[stage], policy);
    };
    auto load_x = [&](int step, int stage) {
#pragma unroll
        for (int plane = 0; plane < 2; plane++)
            if (plane < planes)
                tma_load_3d(stages + stage * bytes + kWeightBytes + plane * kTokens * kLine, &job.x_map,
                            ((work.first_line + step) * planes + plane) * kLine, work.first_token, work.matrix,
                            control.full[stage]);
    };
    int early = min(operand.stages, work.steps);
    tma_prefetch_descriptor(&job.x_map);
#pragma unroll 1
    for (int step = 0; step < early; step++)
        load_weights(step, step);
    pdl_wait();
#pragma unroll 1
    for (int step = 0; step < early; step++)
        load_x(step, step);
    StageCursor at;
#pragma unroll 1
    for (int step = early; step < work.steps; step++, at.advance(operand.stages)) {
        control.empty[at.stage].wait(at.round);
        load_weights(step, at.stage), load_x(step, at.stage);
    }
}

template <typename T>
__device__ __forceinline__ void run_consumer(const Job &job, const Work &work, Control &control, uint8_t *stages) {
    load_scales<T>(work, control);
    named_barrier_sync(1, 32 * kWarps);
    if (job.splits > 1)
        cluster_wait();
    Epilogue epilogue(job, work, T::kTokens, row_in_half<T>(threadIdx.x % 32 * 4));
    pdl_wait(); // unlike a wait for a barrier, it takes no issue slots from the kernel that is still running
    epilogue.prefetch(job);
    complete_norm<T::kTokens>(job, work, control);
    float sum[T::kTokens / 2] = {};
    pin(sum);
    mainloop<T>(work, control, stages, sum);
    uint8_t *inbox = stages + job.inbox_at;
    send_sums<T::kTokens>(job, control, inbox, sum);
    epilogue.run<T::kTokens>(job, control, inbox);
}

// The producer warp helps with mla_store, which has several slow pieces for each token and comes with a short K.
__device__ __forceinline__ void run_side_jobs(const Job &job, bool is_producer) {
    const FusedWork &fused = job.fused;
    int blocks = gridDim.x * gridDim.y * gridDim.z,
        block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    SideWarp{job.rows(), is_producer * blocks + block, 2 * blocks}.store_mla(fused.store);
    if (is_producer)
        return;
    const SideWarp side{job.rows(), block, blocks};
    pdl_wait();
    pdl_trigger();
    side.finish_sinkhorn(fused.sinkhorn);
    side.store_normed<8>(fused.norm_before);
}

#endif

// The operands have weights in BF16 or in kFp8Type.
template <int kTokens, lt_dtype kFp8Type>
__global__ __launch_bounds__(kThreads, 2) void splitk_gemm_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &control = *reinterpret_cast<Control *>(memory);
    uint8_t *stages = memory + sizeof(Control);
    const Work work(job, kTokens);
    if (!job.fused.triggers_after_wait)
        pdl_trigger();
    if (threadIdx.x < kMaxStages)
        control.full[threadIdx.x].init(1), control.empty[threadIdx.x].init(kWarps);
    if (threadIdx.x == 32) {
        control.drained.init(kWarps * job.splits), control.reduced.init(kWarps);
        fence_barrier_init();
    }
    fence_proxy_async();
    __syncthreads();
    if (job.splits > 1)
        cluster_arrive_relaxed();
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp < kWarps)
        return work.operand.type == LT_BF16 ? run_consumer<Tiling<LT_BF16, kTokens>>(job, work, control, stages)
                                            : run_consumer<Tiling<kFp8Type, kTokens>>(job, work, control, stages);
    if (warp == kProducerWarp && elect_one())
        run_producer<kTokens>(job, work, control, stages);
    __syncwarp();
    run_side_jobs(job, warp == kProducerWarp);
    if (job.splits > 1)
        cluster_wait();
#endif
}

template <lt_dtype kFp8Type>
auto kernel_for(int tokens) {
    return tokens == 8    ? splitk_gemm_kernel<8, kFp8Type>
           : tokens == 16 ? splitk_gemm_kernel<16, kFp8Type>
           : tokens == 32 ? splitk_gemm_kernel<32, kFp8Type>
                          : splitk_gemm_kernel<kMaxTokens, kFp8Type>;
}

// Shares out a block's shared memory, and returns its size. The sums have a place of their own if that costs no stage,
// since the cluster must otherwise meet before it sends them.
int lay_out_shared(Job &job, int tokens) {
    int room = kMaxBlockBytes - sizeof(Control), bytes = 0, inbox = inbox_bytes(tokens, job.splits);
    for (Operand &operand : job.operand) {
        int each = stage_bytes(operand.type, tokens);
        operand.stages = std::min({kMaxStages, room / each, LT_CEIL_DIV(operand.lines, job.splits)});
        bytes = std::max(bytes, operand.stages * each);
    }
    job.inbox_at = bytes + inbox <= room ? bytes : 0;
    return sizeof(Control) + std::max(bytes, job.inbox_at + inbox);
}

} // namespace

void query_splitk_occupancy(Context &ctx) {
    auto kernel = splitk_gemm_kernel<kMaxTokens, LT_FP8>;
    configure_kernel(ctx, kName, reinterpret_cast<const void *>(kernel));
    for (unsigned splits = 2; splits <= kMaxSplits; splits++) {
        cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
        cluster.val.clusterDim = {splits, 1, 1};
        cudaLaunchConfig_t config{splits, kThreads, kMaxBlockBytes, ctx.stream, &cluster, 1};
        check(ctx, cudaOccupancyMaxActiveClusters(&ctx.splitk_clusters[splits], kernel, &config), kName);
    }
}

void splitk_gemm(Context &ctx, const lt_gemm_plan &plan, const lt_linear_params &p, const lt_linear_params *second,
                 const FusedWork &fused) {
    int tokens = plan.tile_m, splits = plan.k_splits;
    Job job{.splits = splits,
            .token_tiles = LT_CEIL_DIV(p.rows, tokens),
            .inverse_splits = LT_CEIL_DIV(1u << 16, splits),
            .fused = fused};
    for (int i = 0; i < (second ? 2 : 1); i++) {
        const lt_matrix &weight = (i ? *second : p).weight;
        job.operand[i] = {kernel_type(weight), LT_CEIL_DIV(weight.rows, kTileRows),
                          lt_splitk_steps(weight.dtype, weight.cols), 0, i ? *second : p};
        if (!map_weights(ctx, weight, kHalfRows, job.weight_map[i]))
            return;
    }
    const SplitNorm &norm = fused.norm_before;
    size_t x_stride = (norm.dim ? norm.stride : p.x_stride) * sizeof(bf16);
    size_t x_matrix_stride = p.weight.count > 1 ? p.x_matrix_stride * sizeof(bf16) : x_stride;
    if (!map_rows(ctx,
                  {norm.dim ? norm.weighted : p.x, p.weight.cols * sizeof(bf16), (size_t)p.rows, x_stride,
                   (size_t)p.weight.count, x_matrix_stride},
                  tokens, job.x_map))
        return;
    dim3 grid(splits, job.operand[0].tiles + job.operand[1].tiles, p.weight.count * job.token_tiles);
    bool is_fine = job.operand[0].type == kFineFp8 || job.operand[1].type == kFineFp8;
    auto kernel = is_fine ? kernel_for<kFineFp8>(tokens) : kernel_for<LT_FP8>(tokens);
    size_t bytes = std::max(lay_out_shared(job, tokens), plan.spreads ? kLoneBlockBytes : kMinBlockBytes);
    launch(ctx, kName, kernel, {grid, kThreads, bytes, grid.x}, job);
}

} // namespace lt
