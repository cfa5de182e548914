// The indexer's logits on mma.sync, for every card. Operands come straight from the caches, through L1.
#include "kernels/cuda/attention/dequant.cuh"
#include "kernels/cuda/attention/indexer/logits.cuh"

namespace lt::index_logits {
namespace {

// ---- Any shape ----

// Four values as two pairs of BF16. Keys and queries take their channels in the same order, so any order will do.
__device__ __forceinline__ uint2 load_four(const lt_index_cache &cache, const char *page, int place, int channel) {
    if (cache.dtype != LT_FP8)
        return *reinterpret_cast<const uint2 *>(page + lt_plane_offset(place, 2 * channel));
    uint32_t four = *reinterpret_cast<const uint32_t *>(page + lt_plane_offset(place, channel));
    float2 low = unpack_fp8(four), high = unpack_fp8(four >> 16);
    return {pack_bf16(low.x, low.y), pack_bf16(high.x, high.y)};
}

// Adds the weighted dot products with the `heads` queries of one page to a thread's two sums.
__device__ __forceinline__ void add_heads(const lt_index_cache &cache, const char *keys, int first_place,
                                          const char *queries, int heads, float (&sum)[2]) {
    int lane = threadIdx.x % 32, token = first_place + threadIdx.x / 32 % 2 * 16 + lane / 4;
    float dots[LT_PAGE_TOKENS / 8][4] = {};
#pragma unroll 2
    for (int channel = lane % 4 * 4; channel < cache.dim; channel += 16) {
        uint2 low = load_four(cache, keys, token, channel), high = load_four(cache, keys, token + 8, channel);
#pragma unroll
        for (int j = 0; j < LT_PAGE_TOKENS / 8; j++) {
            if (8 * j >= heads)
                break;
            uint2 query = load_four(cache, queries, 8 * j + lane / 4, channel);
            mma_bf16(dots[j], {low.x, high.x, low.y, high.y}, query.x, query.y);
        }
    }
    auto weights = reinterpret_cast<const float *>(queries + lt_index_scale_offset(cache));
#pragma unroll
    for (int i = 0; i < LT_PAGE_TOKENS / 2; i++)
        if (int head = i / 4 * 8 + lane % 4 * 2 + i % 2; head < heads)
            sum[i / 2 % 2] += weights[head] * fmaxf(dots[i / 4][i % 4], 0);
}

__global__ __launch_bounds__(kWarpgroup) void any_logits_kernel(const __grid_constant__ Params p) {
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

// ---- The published shape. A warp keeps one row's queries in registers, as F16. ----

// A lane's 32 channels of one key or query.
struct Channels {
    uint32_t word[8];

    __device__ __forceinline__ static Channels load(const char *page, int place) {
        auto piece = [&](int i) {
            return *reinterpret_cast<const uint4 *>(page + lt_plane_offset(place, threadIdx.x % 4 * 32 + 16 * i));
        };
        uint4 a = piece(0), b = piece(1);
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
};

// A quarter of a page. `quarter` counts from the sequence's first page.
struct Keys {
    Channels low, high;
    float scale;

    __device__ __forceinline__ static Keys load(const Params &p, const Span &span, int quarter) {
        int page = quarter / 4, half = quarter / 2 % 2;
        unsigned cache_row = p.window.ratio ? span.cache_row<true>(page, half) : span.cache_row<false>(page, half);
        auto from =
            static_cast<const char *>(p.indexer.cache.pages) + (size_t)(cache_row / LT_PAGE_TOKENS) * kPageBytes;
        int first = cache_row % LT_PAGE_TOKENS, place = first + quarter % 2 * 16 + threadIdx.x % 32 / 4;
        return {Channels::load(from, place), Channels::load(from, place + 8),
                reinterpret_cast<const float *>(from + LT_TILE_BYTES)[first + own_token(quarter % 2)]};
    }
};

// The warps take a row each if the group has several, and otherwise a quarter of each page.
__device__ __forceinline__ void score_span(const Params &p, const Span &span) {
    int warp = threadIdx.x / 32, row = span.first_row + (span.rows > 1 ? warp : 0), stride = span.rows > 1 ? 1 : 4;
    if (row >= span.first_row + span.rows)
        return;
    int quarter = 4 * span.begin + (span.rows > 1 ? 0 : warp), end = 4 * span.end;
    Keys next = Keys::load(p, span, quarter);
    auto queries = static_cast<const char *>(p.indexer.queries) + (size_t)row * kPageBytes;
    uint32_t query[kHeads / 8][8][2];
    float2 weight[kHeads / 8];
#pragma unroll
    for (int j = 0; j < kHeads / 8; j++) {
        Channels head = Channels::load(queries, 8 * j + threadIdx.x % 32 / 4);
#pragma unroll
        for (int k = 0; k < 8; k++)
            query[j][k][0] = e4m3_to_f16(head.word[k]), query[j][k][1] = e4m3_to_f16(head.word[k] >> 16);
        weight[j] = reinterpret_cast<const float2 *>(queries + LT_TILE_BYTES)[4 * j + threadIdx.x % 4];
    }
#pragma unroll 1
    for (; quarter < end; quarter += stride) {
        Keys keys = next;
        if (quarter + stride < end)
            next = Keys::load(p, span, quarter + stride);
        float dots[kHeads / 8][4] = {}, sum[4] = {};
#pragma unroll
        for (int k = 0; k < 8; k++) {
            uint32_t low = keys.low.word[k], high = keys.high.word[k];
            uint32_t a[4] = {e4m3_to_f16(low), e4m3_to_f16(high), e4m3_to_f16(low >> 16), e4m3_to_f16(high >> 16)};
#pragma unroll
            for (int j = 0; j < kHeads / 8; j++)
                mma_f16(dots[j], a, query[j][k][0], query[j][k][1]);
        }
#pragma unroll
        for (int i = 0; i < kHeads / 2; i++)
            sum[i % 4] = fmaf(i % 2 ? weight[i / 4].y : weight[i / 4].x, fmaxf(dots[i / 4][i % 4], 0), sum[i % 4]);
        store_score(p, row, quarter / 4, sum[0] + sum[1], sum[2] + sum[3], keys.scale, quarter % 4);
    }
}

__global__ __launch_bounds__(kWarpgroup, 2) void logits_kernel(const __grid_constant__ Params p) {
    pdl_trigger_and_wait();
    for_each_span<4>(p, [&](const Span &span) { score_span(p, span); });
}

} // namespace

void launch_sm80(Context &ctx, const Params &p) {
    if (has_published_shape(p.indexer))
        launch(ctx, "index_scores", logits_kernel, {dim3(2 * ctx.multiprocessors), kWarpgroup}, p);
    else
        launch(ctx, "index_scores", any_logits_kernel, {dim3(6 * ctx.multiprocessors), kWarpgroup}, p);
}

} // namespace lt::index_logits
