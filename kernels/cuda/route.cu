// Routing: the router's logits, then a warp for each row that picks its experts and lists the row with them.
#include "kernels/cuda/blas.cuh"
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/product.cuh"

namespace lt {
namespace {

constexpr int kMostWarps = 16, kBlasRows = 16;

// A router is too small for a tiled product to spread over the card. For few rows, a block takes one expert instead.
constexpr int kDotThreads = 256, kDotPasses = 4, kDotRows = 4;
constexpr int64_t kMostDotProducts = 16 << 20;

__global__ __launch_bounds__(kDotThreads) void dot_kernel(lt_route_params p, float *logits) {
    __shared__ float warp_sums[kDotRows][kDotThreads / 32];
    release_dependents();
    int cols = p.router.cols, first = blockIdx.y * kDotRows;
    auto load = [&](const void *matrix, int row, int pass) {
        int piece = pass * kDotThreads + threadIdx.x;
        return piece < cols / 8 ? static_cast<const uint4 *>(matrix)[row * (cols / 8) + piece] : uint4{};
    };
    uint4 weight[kDotPasses];
#pragma unroll
    for (int i = 0; i < kDotPasses; i++)
        weight[i] = load(p.router.data, blockIdx.x, i);
    await_inputs();
    float sum[kDotRows] = {};
#pragma unroll
    for (int i = 0; i < kDotPasses && i * kDotThreads * 8 < cols; i++) {
        uint4 x[kDotRows];
#pragma unroll
        for (int r = 0; r < kDotRows; r++)
            x[r] = load(p.x, min(first + r, p.rows - 1), i);
#pragma unroll
        for (int r = 0; r < kDotRows; r++)
            sum[r] += Eight::from_bf16(x[r]).dot(Eight::from_bf16(weight[i]));
    }
#pragma unroll
    for (int r = 0; r < kDotRows; r++) {
        float total = warp_sum(sum[r]);
        if (threadIdx.x % 32 == 0)
            warp_sums[r][threadIdx.x / 32] = total;
    }
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    int r = threadIdx.x / 8;
    float total = warp_sum<8>(warp_sums[r][threadIdx.x % 8]);
    if (threadIdx.x % 8 == 0 && first + r < p.rows)
        logits[(first + r) * p.router.rows + blockIdx.x] = total;
}

void compute_logits(Context &ctx, const lt_route_params &p, float *logits) {
    int experts = p.router.rows, cols = p.router.cols;
    if ((int64_t)p.rows * experts * cols <= kMostDotProducts && cols <= kDotThreads * kDotPasses * 8)
        return launch(ctx, "router", dot_kernel, {dim3(experts, LT_CEIL_DIV(p.rows, kDotRows)), kDotThreads}, p,
                      logits);
    if (p.rows < kBlasRows || !blas_product(ctx, {p.rows, p.router, p.x, cols, nullptr, logits, experts, true}))
        widening_product(ctx, {{p.rows, p.router, nullptr, false, p.x, cols, 0, logits, experts, 0, true}, {}, 1});
}

// Keys as integers of the same order. NaN ranks below every number, and kOut below that.
constexpr uint32_t kOut = 0;

__device__ __forceinline__ uint32_t to_rank(float key) {
    uint32_t bits = __float_as_uint(key + 0.0f);
    return isnan(key) ? 1 : bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float from_rank(uint32_t rank) {
    return __uint_as_float(rank & 0x80000000 ? rank & 0x7FFFFFFF : ~rank);
}

__device__ __forceinline__ float sqrt_softplus(float z) {
    return sqrtf(fmaxf(z, 0) + log1pf(expf(-fabsf(z))));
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

    __device__ __forceinline__ Candidates(const lt_route_params &p, const float *logits, const float (&bias)[kEach]) {
        float largest = -INFINITY, total = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            score[i] = expert(i) < p.router.rows ? logits[expert(i)] : -INFINITY;
            largest = fmaxf(largest, score[i]);
        }
        largest = warp_max(largest);
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            score[i] = p.sqrt_softplus ? sqrt_softplus(score[i])
                       : p.sigmoid     ? 1 / (1 + expf(-score[i]))
                                       : expf(score[i] - largest);
            total += score[i];
        }
        total = p.sigmoid || p.sqrt_softplus ? 1 : warp_sum(total);
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            score[i] /= total;
            rank[i] = expert(i) < p.router.rows ? to_rank(score[i] + bias[i]) : kOut;
        }
    }

    template <typename Eligible>
    __device__ __forceinline__ Best best(Eligible eligible) const {
        Best own{kOut, 0};
#pragma unroll
        for (int i = 0; i < kEach; i++)
            if (eligible(expert(i)) && rank[i] > own.rank)
                own = {rank[i], expert(i)};
        uint32_t top = __reduce_max_sync(kAllLanes, own.rank);
        return {top, __reduce_min_sync(kAllLanes, own.rank == top ? own.expert : LT_MAX_EXPERTS)};
    }

    __device__ __forceinline__ void keep_best_groups(const lt_route_params &p) {
        int lane = threadIdx.x % 32, size = p.router.rows / p.groups, beaten_by = 0;
        uint32_t own = kOut; // lane g ranks group g
#pragma unroll 4
        for (int g = 0; g < p.groups; g++) {
            auto inside = [&](int e) { return unsigned(e - g * size) < size; };
            Best first = best(inside);
            if (p.bias && size > 1) {
                Best second = best([&](int e) { return inside(e) && e != first.expert; });
                first.rank = to_rank(from_rank(first.rank) + from_rank(second.rank));
            }
            own = lane == g ? first.rank : own;
        }
        for (int g = 0; g < p.groups; g++) {
            uint32_t other = __shfl_sync(kAllLanes, own, g);
            beaten_by += other > own || (other == own && g < lane);
        }
        uint32_t kept = __ballot_sync(kAllLanes, beaten_by < p.top_groups);
#pragma unroll
        for (int i = 0; i < kEach; i++)
            rank[i] = kept >> (expert(i) / size % 32) & 1 ? rank[i] : kOut;
    }

    // Takes an expert out of the running and returns its score.
    __device__ __forceinline__ float take(int chosen) {
        float own = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++)
            if (expert(i) == chosen)
                own = score[i], rank[i] = kOut;
        return __shfl_sync(kAllLanes, own, chosen % 32);
    }
};

// An expert's list has room for one pick from each row. Fewer than 32 experts are in use when one is wanted.
__device__ __forceinline__ void merge_repeats(int routed, int &expert, float &weight) {
    int lane = threadIdx.x % 32, first = __ffs(__match_any_sync(kAllLanes, expert)) - 1;
    uint32_t used = __reduce_or_sync(kAllLanes, lane < routed && expert < 32 ? 1u << expert : 0);
    for (uint32_t repeats = __ballot_sync(kAllLanes, first != lane); repeats; repeats &= repeats - 1) {
        int j = __ffs(repeats) - 1, unused = __ffs(~used) - 1;
        float moved = __shfl_sync(kAllLanes, weight, j);
        if (lane == __shfl_sync(kAllLanes, first, j))
            weight += moved;
        if (lane == j)
            expert = unused, weight = 0;
        used |= 1u << unused;
    }
}

// Lane j returns the row's j-th pick.
template <int kEach>
__device__ __forceinline__ int pick(const lt_route_params &p, int row, Candidates<kEach> candidates, float &weight) {
    int lane = threadIdx.x % 32, routed = p.routing.picks - (p.routing.experts - p.router.rows);
    int expert = p.router.rows + lane - routed;
    float total = 0;
    int listed = p.table && lane < routed && p.cache_row[row] >= 0 ? p.table[p.token[row] * routed + lane] : 0;
    if (p.groups > 1)
        candidates.keep_best_groups(p);
    for (int j = 0; j < routed; j++) {
        int chosen = p.table ? __shfl_sync(kAllLanes, listed, j) : candidates.best([](int) { return true; }).expert;
        float score = candidates.take(chosen);
        total += score;
        if (lane == j)
            expert = chosen, weight = score;
    }
    weight = lane >= routed ? 1 : p.scale * (p.normalise ? weight / (total + 1e-20f) : weight);
    if (p.table)
        merge_repeats(routed, expert, weight);
    return expert;
}

// A lone block counts in shared memory. Several count in `counters`, which the last to finish hands over and zeroes.
template <int kEach>
__global__ __launch_bounds__(32 * kMostWarps) void pick_kernel(lt_route_params p, const float *logits, int *counters) {
    __shared__ int own_tally[LT_MAX_EXPERTS];
    release_dependents();
    int lane = threadIdx.x % 32, row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    float bias[kEach];
#pragma unroll
    for (int i = 0; i < kEach; i++)
        bias[i] = p.bias && 32 * i + lane < p.router.rows ? p.bias[32 * i + lane] : 0;
    for (int e = threadIdx.x; e < p.routing.experts; e += blockDim.x)
        own_tally[e] = 0;
    __syncthreads();
    await_inputs();

    int *tally = gridDim.x == 1 ? own_tally : counters;
    if (row < p.rows) {
        bool real = p.cache_row[row] >= 0;
        float weight = 0;
        int expert = pick(p, row, Candidates<kEach>(p, logits + row * p.router.rows, bias), weight);
        int at = row * p.routing.picks + lane;
        if (lane < p.routing.picks) {
            p.routing.expert[at] = real ? expert : -1, p.routing.weight[at] = real ? weight : 0;
            if (real)
                p.routing.members[expert * p.rows + atomicAdd(tally + expert, 1)] = at;
        }
    }
    __syncthreads();
    if (gridDim.x > 1) {
        auto finished = reinterpret_cast<unsigned *>(counters + LT_MAX_EXPERTS);
        __threadfence();
        if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(finished, gridDim.x - 1) == gridDim.x - 1))
            return;
    }
    for (int e = threadIdx.x; e < p.routing.experts; e += blockDim.x)
        p.routing.count[e] = atomicExch(tally + e, 0);
}

} // namespace

size_t route_scratch_bytes(const Context &, const lt_op_limits &limits) {
    return (size_t)limits.rows * limits.experts * sizeof(float);
}

void route(lt_backend *backend, const lt_route_params *p) {
    Context &ctx = context(backend);
    auto logits = static_cast<float *>(ctx.workspace.scratch);
    int experts = p->router.rows;
    compute_logits(ctx, *p, logits);

    auto kernel = experts <= 64 ? pick_kernel<2> : experts <= 256 ? pick_kernel<8> : pick_kernel<LT_MAX_EXPERTS / 32>;
    int warps = LT_MIN(LT_MAX(p->rows, 4), kMostWarps);
    launch(ctx, "route", kernel, {dim3(LT_CEIL_DIV(p->rows, warps)), dim3(32 * warps)}, *p, logits,
           ctx.workspace.counters);
}

} // namespace lt
