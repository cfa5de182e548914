// MoE top-k by one warp for each row: softmax, sigmoid or sqrt-softplus scores, grouped top-k and hash routing.
#pragma once

#include "kernels/cuda/moe/router_gemv.cuh"
#include "kernels/ops.h"

namespace lt {

// Keys as integers of the same order. NaN ranks as minus infinity, and kOut below that.
constexpr uint32_t kOut = 0;

__device__ __forceinline__ uint32_t to_rank(float key) {
    int bits = __float_as_int(fmaxf(key, -INFINITY));
    return bits ^ (bits >> 31 | 0x80000000);
}

__device__ __forceinline__ float from_rank(uint32_t rank) {
    return __uint_as_float(rank & 0x80000000 ? rank & 0x7FFFFFFF : ~rank);
}

// ln(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1 and stays accurate for small e.
__device__ __forceinline__ float sqrt_softplus(float z) {
    float e = fast_exp2(-fabsf(z) * kLog2e), s = e * reciprocal(2 + e), series = 2.0f / 13, root;
#pragma unroll
    for (int n = 11; n > 0; n -= 2)
        series = fmaf(series, s * s, 2.0f / n);
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(fmaf(series, s, fmaxf(z, 0))));
    return root;
}

// One row's experts across a warp: entry i of a lane is expert 32 i + lane.
template <int kEach>
struct Candidates {
    float score[kEach];
    uint32_t rank[kEach];

    struct Best {
        uint32_t rank;
        int expert;
    };

    __device__ __forceinline__ static int expert(int i) { return 32 * i + threadIdx.x % 32; }

    // One row's logits. Entries past the last expert repeat it.
    __device__ __forceinline__ static void load(const lt_route_params &p, float (&logits)[kEach], const float *from) {
#pragma unroll
        for (int i = 0; i < kEach; i++)
            logits[i] = from[min(expert(i), p.router.rows - 1)];
    }

    __device__ __forceinline__ static void load(const lt_route_params &p, float (&logits)[kEach],
                                                const SplitLogit *from) {
        constexpr int kInFlight = kEach <= 8 ? kEach : kEach / 2;
#pragma unroll
        for (int first = 0; first < kEach; first += kInFlight) {
            float4 splits[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; i++)
                splits[i] = ld_relaxed_v4(from + min(expert(first + i), p.router.rows - 1));
            float zero = zero_after(splits[kInFlight - 1].x);
#pragma unroll
            for (int i = 0; i < kInFlight; i++)
                logits[first + i] = zero + splits[i].x + splits[i].y + splits[i].z + splits[i].w;
        }
    }

    __device__ __forceinline__ Candidates(const lt_route_params &p, const float (&logits)[kEach],
                                          const float (&bias)[kEach]) {
#pragma unroll
        for (int i = 0; i < kEach; i++)
            score[i] = expert(i) < p.router.rows ? logits[i] : -INFINITY;
        if (p.sqrt_softplus)
            change_scores([](float z) { return sqrt_softplus(z); });
        else if (p.sigmoid)
            change_scores([](float z) { return reciprocal(1 + fast_exp2(-z * kLog2e)); });
        else
            take_softmax();
#pragma unroll
        for (int i = 0; i < kEach; i++)
            rank[i] = expert(i) < p.router.rows ? to_rank(score[i] + bias[i]) : kOut;
    }

    template <typename Function>
    __device__ __forceinline__ void change_scores(Function function) {
#pragma unroll
        for (int i = 0; i < kEach; i++)
            score[i] = function(score[i]);
    }

    __device__ __forceinline__ void take_softmax() {
        float largest = -INFINITY, total = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++)
            largest = fmaxf(largest, score[i]);
        largest = from_rank(__reduce_max_sync(kAllLanes, to_rank(largest)));
        change_scores([&](float z) { return fast_exp2((z - largest) * kLog2e); });
#pragma unroll
        for (int i = 0; i < kEach; i++)
            total += score[i];
        float inverse = reciprocal(warp_sum(total));
        change_scores([&](float s) { return s * inverse; });
    }

    template <typename Eligible>
    __device__ __forceinline__ Best best(Eligible eligible) const {
        uint32_t own = kOut;
        int its = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++)
            own = max(own, eligible(expert(i)) ? rank[i] : kOut);
        uint32_t top = __reduce_max_sync(kAllLanes, own);
#pragma unroll
        for (int i = kEach - 1; i >= 0; i--)
            its = eligible(expert(i)) && rank[i] == own ? expert(i) : its;
        return {top, __reduce_min_sync(kAllLanes, own == top ? its : LT_MAX_EXPERTS)};
    }

    __device__ __forceinline__ static uint32_t add_ranks(uint32_t a, uint32_t b) {
        return to_rank(from_rank(a) + from_rank(b));
    }

    // Lane g returns the rank of group g.
    __device__ __forceinline__ uint32_t rank_groups(const lt_route_params &p, int size) const {
        uint32_t own = kOut;
#pragma unroll 1
        for (int g = 0; g < p.groups; g++) {
            auto inside = [&](int e) { return unsigned(e - g * size) < size; };
            Best first = best(inside);
            if (p.bias && size > 1)
                first.rank = add_ranks(first.rank, best([&](int e) { return inside(e) && e != first.expert; }).rank);
            own = threadIdx.x % 32 == g ? first.rank : own;
        }
        return own;
    }

    // The same for groups of 32 with a bias, as in V3, where each entry of the warp is a group.
    __device__ __forceinline__ uint32_t rank_groups_of_32() const {
        int lane = threadIdx.x % 32;
        uint32_t first = kOut, second = kOut;
#pragma unroll
        for (int g = 0; g < kEach; g++) {
            uint32_t top = __reduce_max_sync(kAllLanes, rank[g]);
            bool leads = __ballot_sync(kAllLanes, rank[g] == top) >> lane == 1;
            uint32_t next = __reduce_max_sync(kAllLanes, leads ? kOut : rank[g]);
            first = lane == g ? top : first, second = lane == g ? next : second;
        }
        return add_ranks(first, second);
    }

    // A bit for each of the best groups. Lane g has the rank of group g, for g below `groups`.
    __device__ __forceinline__ static uint32_t best_groups(uint32_t own, int groups, int wanted) {
        int lane = threadIdx.x % 32, beaten_by = 0;
#pragma unroll kEach
        for (int g = 0; g < groups; g++) {
            uint32_t other = __shfl_sync(kAllLanes, own, g);
            beaten_by += other > own || (other == own && g < lane);
        }
        return __ballot_sync(kAllLanes, beaten_by < wanted);
    }

    __device__ __forceinline__ void keep_best_groups(const lt_route_params &p) {
        uint32_t kept = 0;
        if (p.router.rows == 32 * p.groups && p.bias) {
            kept = best_groups(rank_groups_of_32(), kEach, p.top_groups);
        } else {
            int size = p.router.rows / p.groups;
            uint32_t groups = best_groups(rank_groups(p, size), p.groups, p.top_groups);
            float inverse = reciprocal(size);
#pragma unroll
            for (int i = 0; i < kEach; i++)
                kept |= (groups >> (int((expert(i) + 0.5f) * inverse) % 32) & 1) << i;
        }
#pragma unroll
        for (int i = 0; i < kEach; i++)
            rank[i] = kept >> i & 1 ? rank[i] : kOut;
    }

    // Takes the best expert out of the running and returns it.
    __device__ __forceinline__ int take() {
        int chosen = best([](int) { return true; }).expert;
#pragma unroll
        for (int i = 0; i < kEach; i++)
            rank[i] = expert(i) == chosen ? kOut : rank[i];
        return chosen;
    }

    // Lane j gets the j-th best expert, for j < count. It walks down the distinct ranks, which is three times as fast
    // as take(), and so returns false if any of the best are tied.
    __device__ __forceinline__ bool find_untied(int count, int &found) const {
        int lane = threadIdx.x % 32;
        uint32_t last = 0, own_rank = 0, own_lanes = 1;
        bool falls = true;
#pragma unroll 1
        for (int j = 0; j < count; j++) {
            uint32_t next = 0; // ranks below the last wrap round to the top
#pragma unroll
            for (int i = 0; i < kEach; i++)
                next = max(next, rank[i] - last);
            uint32_t top = __reduce_max_sync(kAllLanes, next), lanes = __ballot_sync(kAllLanes, next == top);
            falls &= j == 0 || top + last < last;
            last += top;
            own_rank = lane == j ? last : own_rank, own_lanes = lane == j ? lanes : own_lanes;
        }
        int source = 31 - __clz(own_lanes), as_good = 0, entry = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            as_good += rank[i] >= last;
            entry = __shfl_sync(kAllLanes, rank[i], source) == own_rank ? i : entry;
        }
        found = lane < count ? 32 * entry + source : found;
        return __reduce_add_sync(kAllLanes, as_good) == count && falls;
    }

    // Each lane may ask for another expert.
    __device__ __forceinline__ float score_of(int wanted) const {
        float found = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            float other = __shfl_sync(kAllLanes, score[i], wanted % 32);
            found = wanted / 32 == i ? other : found;
        }
        return found;
    }
};

// One row's top-k, of which lane j has the j-th. The experts are known before their weights.
template <int kEach>
class TopK {
  public:
    int expert;

    __device__ __forceinline__ TopK(const lt_route_params &params, int row, const Candidates<kEach> &all)
        : p(params), candidates(all) {
        expert = p.router.rows + lane - routed;
        if (p.table) {
            if (lane < routed)
                expert = p.cache_row[row] >= 0 ? p.table[p.token[row] * routed + lane] : 0;
            replace_repeats();
            return;
        }
        if (p.groups > 1)
            candidates.keep_best_groups(p);
        if (!candidates.find_untied(routed, expert)) {
#pragma unroll 1
            for (int j = 0; j < routed; j++) {
                int chosen = candidates.take();
                expert = lane == j ? chosen : expert;
            }
        }
    }

    __device__ __forceinline__ float weight() const {
        float own = candidates.score_of(expert) * times_named;
        if (p.normalise)
            own *= reciprocal(warp_sum(lane < routed ? own : 0) + 1e-20f);
        return lane < routed ? p.scale * own : 1;
    }

  private:
    const lt_route_params &p;
    Candidates<kEach> candidates;
    int lane = threadIdx.x % 32, routed = p.routing.top_k - (p.routing.experts - p.router.rows), times_named = 1;

    // An expert's list has room for one slot from each row. Fewer than 32 experts are in use when one is wanted.
    __device__ __forceinline__ void replace_repeats() {
        uint32_t same = __match_any_sync(kAllLanes, expert);
        uint32_t used = __reduce_or_sync(kAllLanes, lane < routed && expert < 32 ? 1u << expert : 0);
        times_named = __ffs(same) - 1 == lane ? __popc(same) : 0;
        for (uint32_t repeats = __ballot_sync(kAllLanes, times_named == 0); repeats; repeats &= repeats - 1) {
            int unused = __ffs(~used) - 1;
            expert = lane == __ffs(repeats) - 1 ? unused : expert;
            used |= 1u << unused;
        }
    }
};

} // namespace lt
