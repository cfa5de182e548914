// The routing inside the experts' GEMVs. Every block of gate_up takes the top-k for itself, which saves a kernel, and
// one of them publishes it for the blocks of down. A warp takes a token.
#pragma once

#include "kernels/cuda/gemv/job.cuh"
#include "kernels/cuda/moe/topk.cuh"

#if LT_HOPPER

namespace lt::gemv {

// Fills in Routes. Lane j has the token's j-th expert, which is -1 in a padding row.
__device__ __forceinline__ void list_routes(const Job &job, int token, int expert) {
    Routes &r = routes(job);
    int lane = threadIdx.x % 32, top_k = job.route.routing.top_k, shared = job.part[0].count;
    bool is_real = lane < top_k && expert >= 0, is_routed = is_real && lane < top_k - shared;
    int place = lane + shared, routed_count = top_k - shared; // one token's experts can stay in their order
    if (job.tokens > 1) {
        if (is_routed)
            atomicOr(&r.chosen[expert / 32], 1u << expert % 32);
        named_barrier_sync(1, 32 * job.tokens);
        uint32_t word = lane < LT_COUNT(r.chosen) ? r.chosen[lane] : 0;
        int through = warp_prefix_sum(__popc(word)), own = is_routed ? expert / 32 : 0;
        place =
            shared + __shfl_sync(kAllLanes, through, own) - __popc(__shfl_sync(kAllLanes, word, own) >> (expert & 31));
        routed_count = __shfl_sync(kAllLanes, through, 31);
    }
    if (is_routed)
        r.routed[place - shared] = expert;
    if (is_real)
        r.slot[is_routed ? place : lane - (top_k - shared)][token] = token * top_k + lane + 1;
    if (token == 0 && lane == 0)
        r.routed_count = job.tokens > 1 || is_real ? routed_count : 0;
    control(job).routed.arrive_warp();
}

// kEach is the router's experts over 32, rounded up.
template <int kEach, typename Wait>
__device__ __forceinline__ void route_token(const Job &job, int token, Wait wait_for_logits) {
    const lt_route_params &p = job.route;
    float bias[kEach], weight = 0;
#pragma unroll
    for (int i = 0; i < kEach; i++)
        bias[i] = p.bias && Candidates<kEach>::expert(i) < p.router.rows ? p.bias[Candidates<kEach>::expert(i)] : 0;
    wait_for_logits();
    bool is_real = p.cache_row[token] >= 0;
    int expert = select_top_k(p, token, Candidates<kEach>(p, job.logits + token * p.router.rows, bias), weight);
    expert = is_real ? expert : -1;
    if (int lane = threadIdx.x % 32, slot = token * p.routing.top_k + lane; lane < p.routing.top_k)
        routes(job).expert[slot] = expert, routes(job).weight[slot] = is_real ? weight : 0;
    list_routes(job, token, expert);
}

// One warp of the grid writes the routing, and only then lets its block trigger the next kernel. That may therefore
// read the routing before its pdl_wait(), and fetch its weights while this kernel still runs.
__device__ __forceinline__ void publish_routes(const Job &job) {
    const lt_routing &routing = job.route.routing;
    control(job).routed.wait(0);
    for (int slot = threadIdx.x % 32; slot < job.tokens * routing.top_k; slot += 32)
        routing.expert[slot] = routes(job).expert[slot], routing.weight[slot] = routes(job).weight[slot];
    __threadfence();
    __syncwarp();
    pdl_trigger();
}

__device__ __forceinline__ void read_published_routes(const Job &job, int token) {
    const lt_routing &routing = job.route.routing;
    int lane = threadIdx.x % 32, expert = -1;
    if (lane < routing.top_k)
        asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];"
                     : "=r"(expert)
                     : "l"(routing.expert + token * routing.top_k + lane)
                     : "memory");
    list_routes(job, token, expert);
}

} // namespace lt::gemv

#endif
