// The indexer's logits (DeepGEMM's paged MQA logits): how the work is divided, and how results are stored. A page of
// keys times a row's heads is one small GEMM, after which each thread sums its own heads under ReLU and their weights.
//
// A group is up to kTokens rows of one sequence, which share the reading of its keys. Laid end to end, the groups'
// pages are cut evenly among the blocks. V4's pages hold 32 keys, so there a "page" is put together from two.
#pragma once

#include "kernels/cuda/ptx/sm90_tma.cuh"
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/v4_cache.h"

namespace lt::index_logits {

// The published indexer, for which there are faster kernels.
constexpr int kHeads = 64, kDim = 128, kPageBytes = LT_TILE_BYTES + LT_PAGE_TOKENS * sizeof(float);

inline bool has_published_shape(const lt_indexer &indexer) {
    return indexer.cache.dtype == LT_FP8 && indexer.cache.dim == kDim && indexer.heads == kHeads;
}

using Params = lt_index_scores_params;

constexpr int kHalf = LT_PAGE_TOKENS / 2;

// The pages of one group that fall to this block.
struct Span {
    int first_row, rows;
    const int32_t *pages;
    int begin, end;
    int keys; // that its sequence has

    // The cache row of a key at the start of either half of a page. A half that does not exist repeats the other.
    template <bool kHalves>
    __device__ int cache_row(int page, int half) const {
        return kHalves ? pages[min(2 * page + half, (keys - 1) / kHalf)] * kHalf
                       : pages[page] * LT_PAGE_TOKENS + half * kHalf;
    }
};

// A sequence's rows that lie in the window and need scores.
struct Share {
    int first_row = 0, rows = 0, first_page = 0, keys = 0, pages = 0;

    __device__ Share(const Params &p, int s) {
        if (s >= p.batch.sequences)
            return;
        lt_sequence sequence = p.batch.sequence[s];
        int end = min(sequence.first_row + sequence.rows, p.window.first_row + p.window.rows);
        int first_scored = (p.indexer.top_k + 1) * max(p.window.ratio, 1) - 1;
        first_row = max(sequence.first_row + max(first_scored - sequence.position, 0), p.window.first_row);
        rows = max(end - first_row, 0), first_page = sequence.first_page;
        keys = sequence.position + end - sequence.first_row;
        keys = p.window.ratio ? keys / LT_V4_INDEXED_RATIO : keys, pages = LT_CEIL_DIV(keys, LT_PAGE_TOKENS);
    }
    template <int kTokens>
    __device__ int cost() const {
        return LT_CEIL_DIV(rows, kTokens) * pages;
    }
};

// Every warp finds the block's spans for itself, a lane to a sequence.
template <int kTokens, typename Visit>
__device__ __forceinline__ void for_each_span(const Params &p, Visit visit) {
    int lane = threadIdx.x % 32, total = 0;
    for (int s = lane; s < p.batch.sequences; s += 32)
        total += Share(p, s).cost<kTokens>();
    int each = LT_CEIL_DIV(__reduce_add_sync(kAllLanes, total), (int)gridDim.x);
    int begin = blockIdx.x * each, end = begin + each; // counted from the sequences in hand
#pragma unroll 1
    for (int first = 0; first < p.batch.sequences && end > 0; first += 32) {
        int cost = Share(p, first + lane).cost<kTokens>(), through = warp_prefix_sum(cost);
        unsigned mine = __ballot_sync(kAllLanes, cost > 0 && through > begin && through - cost < end);
#pragma unroll 1
        for (; mine; mine &= mine - 1) {
            Share share(p, first + __ffs(mine) - 1);
            int before = __shfl_sync(kAllLanes, through - cost, __ffs(mine) - 1);
            int stop = min(end - before, share.cost<kTokens>());
#pragma unroll 1
            for (int at = max(begin - before, 0); at < stop;) {
                int skipped = at / share.pages * kTokens, page = at % share.pages,
                    count = min(share.pages - page, stop - at);
                visit(Span{share.first_row + skipped, min(kTokens, share.rows - skipped),
                           p.batch.pages + share.first_page, page, page + count, share.keys});
                at += count;
            }
        }
        int passed = __shfl_sync(kAllLanes, through, 31);
        begin -= passed, end -= passed;
    }
}

// A warp has a quarter of a page's tokens at a time. A thread has sums for two of them, eight apart, and ends up with
// one.
__device__ __forceinline__ int own_token(int quarter = threadIdx.x / 32) {
    return quarter * 16 + threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8;
}

__device__ __forceinline__ void store_score(const Params &p, int row, int page, float low, float high, float scale,
                                            int quarter = threadIdx.x / 32) {
    bool odd = threadIdx.x % 2;
    float sum = (odd ? high : low) + __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (threadIdx.x % 4 < 2)
        p.window
            .scores[(size_t)(row - p.window.first_row) * p.window.stride + page * LT_PAGE_TOKENS + own_token(quarter)] =
            sum * scale;
}

void launch_sm80(Context &ctx, const Params &p);

} // namespace lt::index_logits
