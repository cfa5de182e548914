// The indexer's logits on sm90, by TMA and FP8 wgmma. A block is one warpgroup, and several on a multiprocessor take
// turns at the tensor cores.
#include "kernels/cuda/attention/indexer/logits.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"

namespace lt {
namespace {

using namespace index_logits;

constexpr int kStages = 4;

struct alignas(1024) Page {
    uint8_t values[LT_TILE_BYTES];
    float scales[LT_PAGE_TOKENS];
};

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
    constexpr int kTogether = LT_MIN(kTokens, 2); // rows in one wgmma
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
            float dots[kTogether * kHeads / 2];
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < kDim; i += 32)
                wgmma_e4m3(dots, keys.at(i), queries.at(i), i > 0);
            wgmma_commit();
            wgmma_wait<0>();
            pin(dots);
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
                    sum[i % 4] = fmaf(i % 2 ? pair.y : pair.x, fmaxf(dots[token * kHeads / 2 + i], 0), sum[i % 4]);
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
                  Shared<kTokens>::kBlocksPerMultiprocessor) void sm90_logits_kernel(const __grid_constant__ Params p) {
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
void launch_sm90(Context &ctx, const Params &p) {
    dim3 grid(ctx.multiprocessors * Shared<kTokens>::kBlocksPerMultiprocessor);
    launch(ctx, "index_scores", p.window.ratio ? sm90_logits_kernel<kTokens, true> : sm90_logits_kernel<kTokens, false>,
           {grid, kWarpgroup, sizeof(Shared<kTokens>)}, p);
}

} // namespace

void index_scores(lt_backend *backend, const Params *p) {
    Context &ctx = context(backend);
    int tokens = p->batch.max_sequence_rows;
    if (ctx.hopper && has_published_shape(p->indexer))
        (tokens == 1 ? launch_sm90<1> : tokens == 2 ? launch_sm90<2> : launch_sm90<4>)(ctx, *p);
    else
        launch_sm80(ctx, *p);
}

} // namespace lt
