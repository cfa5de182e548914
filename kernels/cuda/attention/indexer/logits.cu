// The indexer's scores. A page of keys times a row's heads is one product, after which each thread sums its own heads.
//
// A group is up to kTokens rows of one sequence, which share the reading of its keys. Laid end to end, the groups'
// pages are cut evenly among the blocks. A block is one warpgroup, and several on a multiprocessor take turns at the
// tensor cores. V4's pages hold 32 keys, so there a "page" is put together from two.
#include "kernels/cuda/ptx/sm90_wgmma.cuh"
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/v4_cache.h"

namespace lt {
namespace {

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

// A warp has 16 of a page's tokens. A thread has sums for two of them, eight apart, and ends up with one.
__device__ __forceinline__ int own_token() {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8;
}

__device__ __forceinline__ void store_score(const Params &p, int row, int page, float low, float high, float scale) {
    bool odd = threadIdx.x % 2;
    float sum = (odd ? high : low) + __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (threadIdx.x % 4 < 2)
        p.window.scores[(size_t)(row - p.window.first_row) * p.window.stride + page * LT_PAGE_TOKENS + own_token()] =
            sum * scale;
}

// ---- Any shape, on every card: mma.sync on values that come straight from the caches. ----

// Four values as two pairs of BF16. Keys and queries take their channels in the same order, so any order will do.
__device__ __forceinline__ uint2 load_four(const lt_index_cache &cache, const char *page, int place, int channel) {
    if (cache.dtype != LT_FP8)
        return *reinterpret_cast<const uint2 *>(page + lt_plane_offset(place, 2 * channel));
    uint32_t four = *reinterpret_cast<const uint32_t *>(page + lt_plane_offset(place, channel));
    float2 low = unpack_fp8(four), high = unpack_fp8(four >> 16);
    return {pack_bf16(low.x, low.y), pack_bf16(high.x, high.y)};
}

// Adds the weighted products with the `heads` queries of one page to a thread's two sums.
__device__ __forceinline__ void add_heads(const lt_index_cache &cache, const char *keys, int first_place,
                                          const char *queries, int heads, float (&sum)[2]) {
    int lane = threadIdx.x % 32, token = first_place + threadIdx.x / 32 % 2 * 16 + lane / 4;
    float product[LT_PAGE_TOKENS / 8][4] = {};
#pragma unroll 2
    for (int channel = lane % 4 * 4; channel < cache.dim; channel += 16) {
        uint2 low = load_four(cache, keys, token, channel), high = load_four(cache, keys, token + 8, channel);
#pragma unroll
        for (int j = 0; j < LT_PAGE_TOKENS / 8; j++) {
            if (8 * j >= heads)
                break;
            uint2 query = load_four(cache, queries, 8 * j + lane / 4, channel);
            mma_bf16(product[j], {low.x, high.x, low.y, high.y}, query.x, query.y);
        }
    }
    auto weights = reinterpret_cast<const float *>(queries + lt_index_scale_offset(cache));
#pragma unroll
    for (int i = 0; i < LT_PAGE_TOKENS / 2; i++)
        if (int head = i / 4 * 8 + lane % 4 * 2 + i % 2; head < heads)
            sum[i / 2 % 2] += weights[head] * fmaxf(product[i / 4][i % 4], 0);
}

__global__ __launch_bounds__(kWarpgroup) void portable_kernel(const __grid_constant__ Params p) {
    pdl_trigger_and_wait();
    const lt_index_cache cache = p.indexer.cache;
    size_t page_bytes = lt_index_page_bytes(cache), row_bytes = lt_index_query_bytes(cache, p.indexer.heads);
    for_each_span<1>(p, [&](const Span &span) {
        for (int at = span.begin; at < span.end; at++) {
            int half = threadIdx.x / 64;
            int cache_row = p.window.ratio ? span.cache_row<true>(at, half) : span.cache_row<false>(at, half);
            int first_place = cache_row % LT_PAGE_TOKENS;
            const char *keys = static_cast<const char *>(cache.pages) + cache_row / LT_PAGE_TOKENS * page_bytes;
            const char *queries = static_cast<const char *>(p.indexer.queries) + span.first_row * row_bytes;
            float sum[2] = {};
            for (int heads = p.indexer.heads; heads > 0; heads -= LT_PAGE_TOKENS, queries += page_bytes)
                add_heads(cache, keys, first_place, queries, heads, sum);
            store_score(p, span.first_row, at, sum[0], sum[1],
                        reinterpret_cast<const float *>(
                            keys + lt_index_scale_offset(cache))[first_place + own_token() % kHalf]);
        }
    });
}

// ---- 64 heads of 128 in FP8, on Hopper. ----

constexpr int kHeads = 64, kDim = 128, kStages = 4;

struct alignas(1024) Page {
    uint8_t values[LT_TILE_BYTES];
    float scales[LT_PAGE_TOKENS];
};

[[maybe_unused]] constexpr int kPageBytes = sizeof Page::values + sizeof Page::scales;

template <int kTokens>
struct Shared {
    static constexpr int kBlocksPerMultiprocessor = kTokens > 2 ? 3 : 4;

    Page page[kStages];
    uint8_t queries[kTokens][LT_TILE_BYTES];
    Barrier full[kStages], queries_full;
};

#if LT_HOPPER

// `turn` counts the block's pages, and `round` its spans. A group that is short of rows repeats its last one.
template <bool kHalves, int kTokens>
__device__ __forceinline__ void score_span(const Params &p, const Span &span, Shared<kTokens> &shared, int &turn,
                                           int round) {
    constexpr int kTogether = LT_MIN(kTokens, 2); // rows in one product
    auto address = [&](unsigned cache_row) {
        return static_cast<const char *>(p.indexer.cache.pages) + (size_t)(cache_row / LT_PAGE_TOKENS) * kPageBytes;
    };
    auto find = [&](int at) { return int2{span.cache_row<kHalves>(at, 0), kHalves ? span.cache_row<true>(at, 1) : 0}; };
    auto fetch = [&](int2 page, int stage) {
        Page &to = shared.page[stage];
        shared.full[stage].arrive_expect_tx(kPageBytes);
        if (!kHalves)
            tma_load_1d(&to, address(page.x), kPageBytes, shared.full[stage]);
#pragma unroll
        for (int half = 0; kHalves && half < 2; half++) {
            unsigned cache_row = half ? page.y : page.x, place = cache_row % LT_PAGE_TOKENS;
            const char *from = address(cache_row);
            tma_load_1d(to.values + half * kHalf * kDim, from + place * kDim, kHalf * kDim, shared.full[stage]);
            tma_load_1d(to.scales + half * kHalf, from + LT_TILE_BYTES + place * sizeof(float), kHalf * sizeof(float),
                        shared.full[stage]);
        }
    };
    auto row_of = [&](int token) { return span.first_row + min(token, span.rows - 1); };
    auto queries_of = [&](int token) {
        return static_cast<const char *>(p.indexer.queries) + (size_t)row_of(token) * kPageBytes;
    };

    bool opens = threadIdx.x < min(kStages, span.end - span.begin);
    int2 page = opens ? find(span.begin + threadIdx.x) : int2{};
    if (round == 0 && opens) { // the newest page is still being written, but L2 stays coherent
        tma_prefetch_l2(address(page.x), kPageBytes);
        if (kHalves)
            tma_prefetch_l2(address(page.y), kPageBytes);
    }
    pdl_wait();
    if (threadIdx.x == 0) {
        shared.queries_full.arrive_expect_tx(sizeof shared.queries);
        for (int token = 0; token < kTokens; token++)
            tma_load_1d(shared.queries[token], queries_of(token), LT_TILE_BYTES, shared.queries_full);
    }
    if (opens)
        fetch(page, (turn + threadIdx.x) % kStages);
    float2 weight[kTokens][kHeads / 8];
#pragma unroll
    for (int i = 0; i < kTokens * kHeads / 8; i++)
        weight[i / 8][i % 8] =
            reinterpret_cast<const float2 *>(queries_of(i / 8) + LT_TILE_BYTES)[i % 8 * 4 + threadIdx.x % 4];
    shared.queries_full.wait(round);

#pragma unroll 1
    for (int at = span.begin; at < span.end; at++, turn++) {
        int stage = turn % kStages;
        bool refills = threadIdx.x == 0 && at + kStages < span.end;
        page = refills ? find(at + kStages) : int2{};
        shared.full[stage].wait(turn / kStages);
        float scale = shared.page[stage].scales[own_token()];
#pragma unroll
        for (int first = 0; first < kTokens; first += kTogether) {
            SmemDescriptor keys(&shared.page[stage]), queries(shared.queries[first]);
            float product[kTogether * kHeads / 2];
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < kDim; i += 32)
                wgmma_e4m3(product, keys.at(i), queries.at(i), i > 0);
            wgmma_commit();
            wgmma_wait<0>();
            pin(product);
            if (first + kTogether == kTokens) {
                __syncthreads();
                if (refills)
                    fetch(page, stage);
            }
#pragma unroll
            for (int token = 0; token < kTogether; token++) {
                float sum[4] = {};
#pragma unroll
                for (int i = 0; i < kHeads / 2; i++) {
                    float2 pair = weight[first + token][i / 4];
                    sum[i % 4] = fmaf(i % 2 ? pair.y : pair.x, fmaxf(product[token * kHeads / 2 + i], 0), sum[i % 4]);
                }
                store_score(p, row_of(first + token), at, sum[0] + sum[1], sum[2] + sum[3], scale);
            }
        }
    }
}

#endif

template <int kTokens, bool kHalves>
__global__
__launch_bounds__(kWarpgroup,
                  Shared<kTokens>::kBlocksPerMultiprocessor) void hopper_kernel(const __grid_constant__ Params p) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<Shared<kTokens> *>(memory);
    pdl_trigger();
    if (threadIdx.x < kStages)
        shared.full[threadIdx.x].init(1);
    if (threadIdx.x == 0)
        shared.queries_full.init(1);
    fence_proxy_async();
    __syncthreads();
    int turn = 0, round = 0;
    for_each_span<kTokens>(p, [&](const Span &span) { score_span<kHalves>(p, span, shared, turn, round++); });
    if (blockIdx.x == 0) // idle blocks make room for later kernels, and one block's wait is enough
        pdl_wait();
#endif
}

template <int kTokens>
void launch_hopper(Context &ctx, const Params &p) {
    dim3 grid(ctx.multiprocessors * Shared<kTokens>::kBlocksPerMultiprocessor);
    launch(ctx, "index_scores", p.window.ratio ? hopper_kernel<kTokens, true> : hopper_kernel<kTokens, false>,
           {grid, kWarpgroup, sizeof(Shared<kTokens>)}, p);
}

} // namespace

void index_scores(lt_backend *backend, const Params *p) {
    Context &ctx = context(backend);
    const lt_indexer &indexer = p->indexer;
    int tokens = p->batch.max_sequence_rows;
    if (ctx.hopper && indexer.cache.dtype == LT_FP8 && indexer.cache.dim == kDim && indexer.heads == kHeads)
        (tokens == 1 ? launch_hopper<1> : tokens == 2 ? launch_hopper<2> : launch_hopper<4>)(ctx, *p);
    else
        launch(ctx, "index_scores", portable_kernel, {dim3(6 * ctx.multiprocessors), kWarpgroup}, *p);
}

} // namespace lt
