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
    int lane = threadIdx.x % 32, top_k = job.route.routing.top_k, shared = job.part[0].matrices;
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
    control().routed.arrive_warp();
}

// kEach is the router's experts over 32, rounded up.
template <int kEach>
__device__ __forceinline__ void route_token(const Job &job, int token) {
    const lt_route_params &p = job.route;
    float bias[kEach], logits[kEach];
#pragma unroll
    for (int i = 0; i < kEach; i++)
        bias[i] = p.bias && Candidates<kEach>::expert(i) < p.router.rows ? p.bias[Candidates<kEach>::expert(i)] : 0;
    pdl_wait();
    int cache_row = ld_relaxed(p.cache_row + token);
    Candidates<kEach>::load(p, logits, job.logits + token * p.router.rows);
    const TopK<kEach> top_k(p, token, {p, logits, bias});
    bool is_real = cache_row >= 0;
    int expert = is_real ? top_k.expert : -1;
    list_routes(job, token, expert);
    float weight = top_k.weight();
    if (int lane = threadIdx.x % 32, slot = token * p.routing.top_k + lane; lane < p.routing.top_k)
        routes(job).expert[slot] = expert, routes(job).weight[slot] = is_real ? weight : 0;
    control().weighed.arrive_warp();
}

constexpr int kNotRouted = -2;

// One warp of the grid writes the routing. Its block triggers the next kernel once the last layer's is cleared. That
// kernel may therefore poll for the routing before its pdl_wait(), and fetch its weights while this one still runs. The
// fence comes before the weights flow, which would make it take microseconds.
__device__ __forceinline__ void publish_routes(const Job &job) {
    const lt_routing &routing = job.route.routing;
    auto store_experts = [&](auto expert_of) {
        for (int slot = threadIdx.x % 32; slot < job.tokens * routing.top_k; slot += 32)
            asm volatile("st.relaxed.gpu.global.s32 [%0], %1;" ::"l"(routing.expert + slot), "r"(int(expert_of(slot)))
                         : "memory");
    };
    store_experts([](int) { return kNotRouted; });
    __threadfence();
    __syncwarp();
    pdl_trigger();
    control().weighed.wait(0);
    store_experts([&](int slot) { return routes(job).expert[slot]; });
    for (int slot = threadIdx.x % 32; slot < job.tokens * routing.top_k; slot += 32)
        routing.weight[slot] = routes(job).weight[slot];
}

__device__ __forceinline__ void read_published_routes(const Job &job, int token) {
    const lt_routing &routing = job.route.routing;
    int lane = threadIdx.x % 32, expert;
    do
        expert = lane < routing.top_k ? ld_relaxed(routing.expert + token * routing.top_k + lane) : -1;
    while (__any_sync(kAllLanes, expert == kNotRouted));
    list_routes(job, token, expert);
}

} // namespace lt::gemv

#endif
