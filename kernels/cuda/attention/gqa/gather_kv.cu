// GQA prefill for sm90: gathers a sequence's K and V from their pages into contiguous BF16, as many tokens at a time as
// the scratch holds, and has sm90_prefill.cu attend over each such window. Dequantising V here, once, keeps that work
// out of a kernel that would repeat it for every tile of queries.
#include "kernels/cuda/attention/gqa/kernels.cuh"
#include "kernels/cuda/attention/sm90_prefill.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kThreads = 256;

// A block takes one page (x) of one KV head (y). Tokens from `tokens` on become zeros.
template <int kDim>
__global__ __launch_bounds__(kThreads) void gather_kernel(lt_gqa_cache cache, const int32_t *pages, int tokens,
                                                          KvWindow window) {
    constexpr int kPerToken = kDim / 8, kPasses = LT_PAGE_TOKENS * kPerToken / kThreads;
    __shared__ __align__(16) bf16 values[LT_PAGE_TOKENS][kDim + 8];
    pdl_trigger_and_wait();
    int first = blockIdx.x * LT_PAGE_TOKENS, head = blockIdx.y, channel = threadIdx.x % kPerToken * 8;
    const char *page = static_cast<const char *>(cache.pages) + head * lt_gqa_head_bytes(cache);
    if (first < tokens)
        page += (size_t)pages[blockIdx.x] * lt_gqa_page_bytes(cache);
    auto token_of = [](int pass) { return int(pass * kThreads + threadIdx.x) / kPerToken; };

    uint4 key[kPasses] = {};
    Eight value[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
        int token = token_of(pass), at = token * kDim + channel;
        if (first + token >= tokens)
            continue;
        const char *plane = page + lt_gqa_value_offset(cache);
        key[pass] = reinterpret_cast<const uint4 *>(page)[at / 8];
        value[pass] = cache.dtype == LT_FP8
                          ? Eight::from_fp8(reinterpret_cast<const uint2 *>(plane)[at / 8]) *
                                reinterpret_cast<const float *>(page + lt_gqa_scale_offset(cache))[token]
                          : Eight::load(reinterpret_cast<const bf16 *>(plane) + at);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
        size_t token = first + token_of(pass);
        *reinterpret_cast<uint4 *>(window.keys + (token * cache.kv_heads + head) * kDim + channel) = key[pass];
        value[pass].store(&values[token_of(pass)][channel]);
    }
    __syncthreads();

    // A warp transposes 32 tokens by 8 channels at a time. Its rows are named so that a lane gets 8 adjacent tokens.
    int lane = threadIdx.x % 32, source = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
        int piece = (pass * kThreads + threadIdx.x) / 32, first_token = piece % 2 * 32, first_channel = piece / 2 * 8;
        uint32_t eight[4];
        ldmatrix_x4_trans(eight, shared_address(&values[first_token + source][first_channel]));
        size_t row = head * kDim + channel_of_value_row(first_channel + lane / 4);
        *reinterpret_cast<uint4 *>(window.values + row * window.tokens + first + first_token +
                                   lane % 4 * 8) = {eight[0], eight[1], eight[2], eight[3]};
    }
}

} // namespace

// Enough for windows of 16,384 tokens of 8 KV heads, if the context can be that long.
size_t gqa_scratch_bytes(const Context &ctx, const lt_op_limits &limits) {
    constexpr size_t kMostWindowBytes = 64 << 20;
    size_t tile_bytes = 2 * sizeof(bf16) * kPrefillTile * limits.heads * limits.value_dim;
    size_t whole = tile_bytes * LT_CEIL_DIV(limits.context_tokens, kPrefillTile);
    Carver carver(nullptr);
    carver.take<float>((size_t)limits.rows * limits.heads);
    return gpu_of(ctx).sm90 ? carver.used + LT_MAX(tile_bytes, LT_MIN(whole, kMostWindowBytes)) : 0;
}

void gqa_prefill(Context &ctx, const lt_gqa_attention_params &p, const lt_sequence &sequence) {
    const lt_gqa_cache cache = p.cache;
    int width = cache.kv_heads * cache.head_dim, context = sequence.position + sequence.rows;
    Carver scratch(ctx.workspace.scratch);
    PrefillQueries queries{sequence.rows,
                           sequence.position,
                           p.heads,
                           p.scale,
                           static_cast<const bf16 *>(p.q) + sequence.first_row * p.q_stride,
                           p.q_stride,
                           static_cast<bf16 *>(p.out) + (size_t)sequence.first_row * p.heads * cache.head_dim,
                           scratch.take<float>((size_t)sequence.rows * p.heads)};
    size_t room = gqa_scratch_bytes(ctx, ctx.limits) - scratch.used;
    int most = room / (2 * sizeof(bf16) * width) / kPrefillTile * kPrefillTile;
    KvWindow window{.kv_heads = cache.kv_heads, .head_dim = cache.head_dim};
    window.keys = scratch.take<bf16>((size_t)most * width), window.values = scratch.take<bf16>((size_t)most * width);
    for (window.first = 0; window.first < context; window.first += most) {
        int tokens = LT_MIN(most, context - window.first);
        window.tokens = LT_ROUND_UP(tokens, kPrefillTile);
        launch(ctx, "gathering K and V", cache.head_dim == 128 ? gather_kernel<128> : gather_kernel<64>,
               {dim3(window.tokens / LT_PAGE_TOKENS, cache.kv_heads), kThreads}, cache,
               p.batch.pages + sequence.first_page + window.first / LT_PAGE_TOKENS, tokens, window);
        attend_window(ctx, queries, window);
    }
}

} // namespace lt
