// Weight-streaming GEMV for sm90 and up to eight tokens: W16A16, W8A16 or W4A16, dense, batched or over an MoE's
// experts.
//
// A small batch waits mostly for the latency between dependent kernels, during which memory would idle. So a block
// takes whole weight rows and only part of a multiprocessor, and under PDL it starts while earlier kernels still run.
// It fills a ring in shared memory with weights at once (producer.cuh). When the activations arrive, only the mma.sync
// (consumer.cuh) and the epilogue (epilogue.cuh) are left. No block waits for another of its grid, so any share of the
// card will do.
#include "kernels/cuda/gemv/consumer.cuh"
#include "kernels/cuda/gemv/epilogue.cuh"
#include "kernels/cuda/gemv/plan.cuh"
#include "kernels/cuda/gemv/producer.cuh"
#include "kernels/cuda/gemv/side_warp.cuh"

namespace lt::gemv {
namespace {

#if LT_HOPPER

// Barriers are set up one at a time, so the warps share them.
template <Mode kMode>
__device__ __forceinline__ void set_up_block(const Job &job, int warp) {
    Control &c = control();
    if (elect_one()) {
        if (warp == kProducerWarp) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                if (job.part[i].matrices)
                    tma_prefetch_descriptor(&job.values[i]);
                if (job.part[i].is_fp4())
                    tma_prefetch_descriptor(&job.group_scales[i]);
            }
        } else if (warp == kSideWarp) {
            c.x_full.init(1), c.routed.init(job.tokens), c.weighed.init(job.tokens);
            c.summed.init(job.teams * kTeamWarps), c.collected.init(LT_CEIL_DIV(job.tokens, 2));
        } else if (warp < kFirstEpilogueWarp + kTeamWarps) {
#pragma unroll
            for (int i = 0; i < kTeams; i++) {
                int set = (warp - kFirstEpilogueWarp) * kTeams + i;
                c.full[set].init(32 + 1), c.empty[set].init(kTeamWarps);
            }
        }
        fence_proxy_async();
    }
    if (kMode != Mode::kDense && threadIdx.x < offsetof(Routes, routed) / sizeof(uint4))
        reinterpret_cast<uint4 *>(&routes(job))[threadIdx.x] = {};
    __syncthreads();
}

template <typename V>
__device__ __forceinline__ void run_consumer(const Job &job, int warp) {
    bool updates_streams = V::kMode != Mode::kGateUp && V::kMayMix && job.streams.dim;
    if (V::kMode == Mode::kDown && warp < job.tokens)
        read_published_routes(job, warp);
    if (updates_streams)
        MixingRow(job).fetch();
    if (warp < job.teams * kTeamWarps)
        Consumer<V::kMode>(job, warp).run();
    else
        pdl_wait();
    if (updates_streams)
        MixingRow(job).multiply();
}

#endif

template <typename V>
__global__ __maxnreg__(kRegisters) void gemv_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (job.triggers_at_once)
        pdl_trigger();
    set_up_block<V::kMode>(job, warp);
    if (warp >= job.first_consumer + kConsumerWarps)
        pdl_wait(); // it only holds registers: see plan.cu
    else if (warp >= job.first_consumer)
        run_consumer<V>(job, warp - job.first_consumer);
    else if (warp >= kFirstEpilogueWarp)
        Epilogue<V>(job).run(warp - kFirstEpilogueWarp);
    else if (warp < kSideWarp)
        Producer<V::kMode>(job, !job.triggers_after_wait && (V::kMode != Mode::kGateUp || blockIdx.x != 0)).run();
    else
        run_side_jobs<V>(job);
#endif
}

template <Mode kMode>
auto kernel_with(bool sums, bool mixes) {
    return sums ? (mixes ? gemv_kernel<Variant<kMode, true, true>> : gemv_kernel<Variant<kMode, true, false>>)
                : (mixes ? gemv_kernel<Variant<kMode, false, true>> : gemv_kernel<Variant<kMode, false, false>>);
}

template <int kEach>
constexpr auto kGateUpKernel = gemv_kernel<Variant<Mode::kGateUp, false, true, kEach>>;

// A model's GEMVs share a kernel, whether or not they need all of it, which keeps it in the instruction cache.
auto kernel_for(Context &ctx, const Call &call) {
    int experts = call.route.router.rows;
    ctx.gemv.has_streams |= call.streams_after.dim > 0 || call.fused.sinkhorn.updates;
    return call.mode == Mode::kDense  ? kernel_with<Mode::kDense>(ctx.peers, ctx.gemv.has_streams)
           : call.mode == Mode::kDown ? kernel_with<Mode::kDown>(ctx.peers, ctx.gemv.has_streams)
           : experts <= 64            ? kGateUpKernel<2>
           : experts <= 256           ? kGateUpKernel<8>
           : experts <= 384           ? kGateUpKernel<12>
                                      : kGateUpKernel<LT_MAX_EXPERTS / 32>;
}

} // namespace

int launch_gemv(Context &ctx, const Call &call) {
    Job job{};
    Shape shape{};
    if (!plan_gemv(ctx, call, job, shape))
        return 0;
    launch(ctx, "GEMV", kernel_for(ctx, call), shape, job);
    return LT_CEIL_DIV(call.fused.norm_after.dim + call.streams_after.dim, job.part[0].tile_n);
}

} // namespace lt::gemv
