// The indexer's exact top-k over each row of logits, by radix selection.
//
// Scores become ranks, unsigned integers in the same order. Each round counts the next 11 bits of the ranks that are
// still in doubt and finds the digit at which the choice ends. Then every warp counts what it has above that threshold
// and on it, which tells it where in the list to write. No step keeps candidates, so ties cannot overflow anything.
// On Hopper, a cluster of blocks shares a long row when there are few, and they count into each other's shared memory.
#include <cooperative_groups.h>

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/v4_cache.h"

namespace lt {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / 32, kMaxBlocks = 8;
constexpr int kRounds = 3, kDigitBits = 11, kDigits = 1 << kDigitBits;
constexpr int kStep = 4 * 32; // positions that a warp takes at a time

struct Counts {
    int above, equal;
};

struct Shared {
    int own[kDigits], all[kRounds][kDigits]; // the block's counts and the cluster's
    int warp_total[kWarps];
    Counts warp_counts[kMaxBlocks][kWarps];
    int digit, above, equal, first_page;
};

// The blocks that share a row: the grid's x, or only the first of them. Before Hopper it is one block.
struct Cluster {
    int blocks;

    __device__ void sync() const {
#if __CUDA_ARCH__ >= 900
        if (blocks > 1)
            return cooperative_groups::this_cluster().sync();
#endif
        __syncthreads();
    }
    template <typename T>
    __device__ T *in_block(T *own, [[maybe_unused]] int block) const {
#if __CUDA_ARCH__ >= 900
        if (blocks > 1)
            return cooperative_groups::this_cluster().map_shared_rank(own, block);
#endif
        return own;
    }
};

__device__ __forceinline__ uint32_t rank_of(float score) {
    uint32_t bits = __float_as_uint(score + 0.0f); // which makes the zeros one
    return bits ^ ((int32_t)bits >> 31 | 0x80000000u);
}

// A warp's run of the row. Positions past the row's end have rank 0, so they lose to all others, if only by coming
// later. A thread keeps its first `kept` steps in shared memory, and reads the rest again each time.
struct Ranks {
    const float *scores;
    int count, first, steps;
    uint4 *store;
    int kept;

    __device__ int position(int step) const { return first + step * kStep; }

    __device__ __forceinline__ float4 fetch(int step) const {
        return position(step) < count ? *reinterpret_cast<const float4 *>(scores + position(step)) : float4{};
    }
    __device__ __forceinline__ uint4 convert(float4 four, int step) const {
        int left = count - position(step);
        return {left > 0 ? rank_of(four.x) : 0, left > 1 ? rank_of(four.y) : 0, left > 2 ? rank_of(four.z) : 0,
                left > 3 ? rank_of(four.w) : 0};
    }

    // Calls visit(four ranks, step) for each step in order. The first pass fills the store.
    template <bool kFirstPass, typename Visit>
    __device__ __forceinline__ void for_each(Visit visit) const {
        constexpr int kInFlight = kFirstPass ? 8 : 4;
        int step = 0;
#pragma unroll 2
        for (; !kFirstPass && step < min(steps, kept); step++)
            visit(store[step * kThreads], step);
#pragma unroll 1
        for (; step < steps; step += kInFlight) {
            float4 fetched[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; i++)
                fetched[i] = step + i < steps ? fetch(step + i) : float4{};
#pragma unroll
            for (int i = 0; i < kInFlight; i++) {
                if (step + i >= steps)
                    break;
                uint4 four = convert(fetched[i], step + i);
                if (kFirstPass && step + i < kept)
                    store[(step + i) * kThreads] = four;
                visit(four, step + i);
            }
        }
    }
};

// The choice is every rank above `high`, and the first `wanted` from `low` to `high`.
struct Threshold {
    uint32_t low, high;
    int wanted;
};

// Narrows the threshold to one digit. Returns whether all that it leaves in doubt are wanted.
template <int kRound>
__device__ __forceinline__ bool narrow(Threshold &threshold, const Ranks &ranks, Cluster cluster, Shared &shared) {
    constexpr int kShift = LT_MAX(32 - (kRound + 1) * kDigitBits, 0);
    int *counts = cluster.blocks > 1 ? shared.own : shared.all[kRound];
    ranks.for_each<kRound == 0>([&](uint4 four, int) {
        for (uint32_t rank : {four.x, four.y, four.z, four.w})
            if (kRound == 0 || rank - threshold.low <= threshold.high - threshold.low)
                atomicAdd(&counts[(rank - threshold.low) >> kShift], 1);
    });
    __syncthreads();
    if (cluster.blocks > 1) {
        for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) {
            int count = shared.own[digit];
            shared.own[digit] = 0;
            for (int block = 0; count > 0 && block < cluster.blocks; block++)
                atomicAdd(cluster.in_block(&shared.all[kRound][digit], block), count);
        }
        cluster.sync();
    }

    // A thread takes two digits, from the top down.
    int lane = threadIdx.x % 32, digit = kDigits - 2 - 2 * threadIdx.x;
    int2 pair = *reinterpret_cast<int2 *>(&shared.all[kRound][digit]);
    int through = warp_prefix_sum(pair.x + pair.y);
    if (lane == 31)
        shared.warp_total[threadIdx.x / 32] = through;
    __syncthreads();
    through += __reduce_add_sync(kAllLanes, lane < threadIdx.x / 32 ? shared.warp_total[lane] : 0);
    int before = through - pair.x - pair.y;
    if (before < threshold.wanted && threshold.wanted <= through) {
        bool upper = threshold.wanted <= before + pair.y;
        shared.digit = digit + upper, shared.above = upper ? before : before + pair.y,
        shared.equal = upper ? pair.y : pair.x;
    }
    __syncthreads();
    threshold.low += (uint32_t)shared.digit << kShift;
    threshold.high = threshold.low + ((1u << kShift) - 1);
    threshold.wanted -= shared.above;
    return threshold.wanted == shared.equal;
}

// What the warps before this one hold.
__device__ __forceinline__ Counts count_earlier(const Threshold &threshold, const Ranks &ranks, Cluster cluster,
                                                Shared &shared) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, above = 0, reaching = 0;
    ranks.for_each<false>([&](uint4 four, int) {
        for (uint32_t rank : {four.x, four.y, four.z, four.w})
            above += rank > threshold.high, reaching += rank >= threshold.low;
    });
    Counts own{__reduce_add_sync(kAllLanes, above), __reduce_add_sync(kAllLanes, reaching - above)}, earlier{};
    if (lane < cluster.blocks)
        *cluster.in_block(&shared.warp_counts[blockIdx.x][warp], lane) = own;
    cluster.sync();
    for (int block = 0; block < blockIdx.x + (lane < warp); block++)
        earlier.above += shared.warp_counts[block][lane].above, earlier.equal += shared.warp_counts[block][lane].equal;
    return {__reduce_add_sync(kAllLanes, earlier.above), __reduce_add_sync(kAllLanes, earlier.equal)};
}

__device__ __forceinline__ void write_list(const Threshold &threshold, const Ranks &ranks, Counts earlier,
                                           const int32_t *pages, int page_shift, int32_t *list) {
    unsigned lanes_below = (1u << threadIdx.x % 32) - 1;
    int written = earlier.above + min(earlier.equal, threshold.wanted), open = threshold.wanted - earlier.equal;
    ranks.for_each<false>([&](uint4 four, int step) {
        int position = ranks.position(step);
        int page = position < ranks.count ? pages[position >> page_shift] : 0;
        uint32_t rank[4] = {four.x, four.y, four.z, four.w};
        bool taken[4], any_equal = false;
#pragma unroll
        for (int i = 0; i < 4; i++)
            taken[i] = rank[i] > threshold.high, any_equal |= !taken[i] && rank[i] >= threshold.low;
        if (open > 0 && __any_sync(kAllLanes, any_equal)) {
            int equal = 0;
#pragma unroll
            for (int i = 0; i < 4; i++)
                equal += !taken[i] && rank[i] >= threshold.low;
            int through = warp_prefix_sum(equal), place = through - equal;
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (!taken[i] && rank[i] >= threshold.low)
                    taken[i] = place++ < open;
            open -= __shfl_sync(kAllLanes, through, 31);
        }
        int own = taken[0] + taken[1] + taken[2] + taken[3], at = written;
#pragma unroll
        for (int bit = 0; bit < 3; bit++)
            at += __popc(__ballot_sync(kAllLanes, own >> bit & 1) & lanes_below) << bit;
        written += __reduce_add_sync(kAllLanes, own);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (taken[i])
                list[at++] = (page << page_shift) + (position & ((1 << page_shift) - 1)) + i;
    });
}

__global__ __launch_bounds__(kThreads) void topk_kernel(const __grid_constant__ lt_index_choose_params p, int kept) {
    extern __shared__ uint4 store[];
    __shared__ __align__(16) Shared shared;
    pdl_trigger();
    int row = p.window.first_row + blockIdx.y;
    lt_index_view view = lt_index_view_at(&p.window, p.batch.position[row]);
    int count = view.count;
    Cluster cluster{count > kWarps * kStep ? (int)gridDim.x : 1};
    if (count <= p.choice.top_k || blockIdx.x >= cluster.blocks) {
        if (blockIdx.x + blockIdx.y == 0) // idle blocks make room for later kernels, and one block's wait is enough
            pdl_wait();
        return;
    }
    for (int s = threadIdx.x; s < p.batch.sequences; s += kThreads)
        if (lt_sequence sequence = p.batch.sequence[s];
            row >= sequence.first_row && row < sequence.first_row + sequence.rows)
            shared.first_page = sequence.first_page;
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads)
        shared.own[digit] = shared.all[0][digit] = shared.all[1][digit] = shared.all[2][digit] = 0;
    cluster.sync();

    int steps = LT_CEIL_DIV(count, cluster.blocks * kWarps * kStep);
    int first = (blockIdx.x * kWarps + threadIdx.x / 32) * steps * kStep, lane = threadIdx.x % 32;
    steps = min(steps, LT_CEIL_DIV(max(count - first, 0), kStep));
    Ranks ranks{p.window.scores + (size_t)blockIdx.y * p.window.stride,
                count,
                first + 4 * lane,
                steps,
                store + threadIdx.x,
                kept};
    const int32_t *pages = view.listed ? p.window.candidates.cache_row + (size_t)row * p.window.candidates.top_k
                                       : p.batch.pages + shared.first_page;
    int page_shift = __ffs(view.page_keys) - 1;
    if (int page = (first >> page_shift) + 8 * lane; !view.listed && 8 * lane < steps * kStep >> page_shift)
        prefetch_l1(pages + page);
    pdl_wait();

    Threshold threshold{0, UINT32_MAX, p.choice.top_k};
    if (!narrow<0>(threshold, ranks, cluster, shared) && !narrow<1>(threshold, ranks, cluster, shared))
        narrow<2>(threshold, ranks, cluster, shared);
    write_list(threshold, ranks, count_earlier(threshold, ranks, cluster, shared), pages, page_shift,
               p.choice.cache_row + (size_t)row * p.choice.top_k);
}

} // namespace

void index_choose(lt_backend *backend, const lt_index_choose_params *p) {
    constexpr int kStepBytes = kThreads * sizeof(uint4);
    Context &ctx = context(backend);
    // A cluster must fit in one group of multiprocessors, so some of them stay unused.
    int blocks = ctx.hopper ? kMaxBlocks : 1;
    while (blocks > 1 &&
           (p->window.rows * blocks > ctx.multiprocessors - 2 * blocks || p->window.stride < blocks * kThreads))
        blocks /= 2;
    int steps = LT_CEIL_DIV(p->window.stride, blocks * kWarps * kStep);
    int kept = LT_MIN(steps, (ctx.max_shared_bytes - (int)sizeof(Shared) - 1024) / kStepBytes);
    launch(ctx, "index_choose", topk_kernel,
           {dim3(blocks, p->window.rows), kThreads, (size_t)kept * kStepBytes, (unsigned)blocks}, *p, kept);
}

} // namespace lt
