// MLA prefill in expanded (MHA) form: up-projects the latent cache to every head's K and V with cuBLASLt, as many
// tokens at a time as the work buffer holds, and has sm90_prefill.cu attend over each such window.
#include "kernels/cuda/attention/mla/layout.cuh"
#include "kernels/cuda/attention/sm90_prefill.cuh"
#include "kernels/cuda/gemm/cublaslt.cuh"
#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/expanded.h"

namespace lt {
namespace {

__device__ __forceinline__ Eight eight_weights(const lt_matrix &weight, int head, unsigned row, unsigned col) {
    size_t at = ((size_t)head * weight.rows + row) * weight.cols + col;
    if (weight.dtype == LT_BF16)
        return Eight::load(static_cast<const bf16 *>(weight.data) + at);
    int scale_row = head * lt_scale_rows(weight.rows) + row / LT_SCALE_BLOCK;
    return Eight::from_fp8(static_cast<const uint2 *>(weight.data)[at / 8]) *
           weight.scales[scale_row * lt_scale_stride(weight.cols) + col / LT_SCALE_BLOCK];
}

// Dequantises both up-projections to BF16 [heads * dim][latent]. A block takes kChannels of a head.
constexpr int kChannels = 32, kWeightThreads = kChannels * LT_EXPANDED_DIM / 8;

__global__ void weights_kernel(lt_matrix absorb_key, lt_matrix absorb_value, bf16 *key, bf16 *value) {
    __shared__ float transposed[LT_EXPANDED_DIM][kChannels + 1];
    pdl_trigger();
    int head = blockIdx.y, first = kChannels * blockIdx.x;
    int row = threadIdx.x / (kChannels / 8), col = threadIdx.x % (kChannels / 8) * 8;
    int key_row = threadIdx.x % kChannels, key_col = threadIdx.x / kChannels * 8;
    Eight keys = eight_weights(absorb_key, head, first + key_row, key_col);
    Eight values = eight_weights(absorb_value, head, channel_of_value_row(row), first + col);
#pragma unroll
    for (int i = 0; i < 8; i++)
        transposed[key_col + i][key_row] = keys.v[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++)
        keys.v[i] = transposed[row][col + i];
    pdl_wait();
    size_t at = (head * LT_EXPANDED_DIM + row) * kLatentDim + first + col;
    keys.store(key + at), values.store(value + at);
}

// A warp takes a token out of its page. Those from `tokens` on become zeros.
__global__ void unpack_kernel(const uint8_t *cache, const int32_t *pages, int tokens, bf16 *latent, bf16 *rotated) {
    pdl_trigger_and_wait();
    int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32, place = token % LT_PAGE_TOKENS;
    uint4 bits = {}, key = {};
    float scale = 0;
    if (token < tokens) {
        const uint8_t *page = cache + (size_t)pages[token / LT_PAGE_TOKENS] * kMlaPageBytes;
        bits = *reinterpret_cast<const uint4 *>(page + lt_plane_offset(place, 16 * lane));
        key = *reinterpret_cast<const uint4 *>(page + kMlaRopeOffset + lt_plane_offset(place, lane % 8 * 16));
        scale = reinterpret_cast<const float *>(page + kMlaScaleOffset)[place];
    }
    bf16 *to = latent + (size_t)token * kLatentDim + 16 * lane;
    (Eight::from_fp8({bits.x, bits.y}) * scale).store(to), (Eight::from_fp8({bits.z, bits.w}) * scale).store(to + 8);
    if (lane < 8)
        (Eight::from_bf16(key) * scale).store(rotated + token * kRopeDim + 8 * lane);
}

// out[i][j] = a[i] . b[j]
void multiply(Context &ctx, const bf16 *a, int a_rows, bf16 *b, int b_rows, bf16 *out) {
    if (!cublas_gemm(ctx, {a_rows, {b, nullptr, LT_BF16, 1, b_rows, kLatentDim}, a, kLatentDim, nullptr, out, b_rows}))
        fail(ctx, "mla_expanded", "cuBLASLt has no GEMM of this shape");
}

} // namespace

void mla_expanded(lt_backend *backend, const lt_mla_expanded_params *p) {
    Context &ctx = context(backend);
    int heads = p->absorb_key.count, width = heads * LT_EXPANDED_DIM, context = p->position + p->rows;
    Carver work(p->work);
    bf16 *key_weights = work.take<bf16>(width * kLatentDim), *value_weights = work.take<bf16>(width * kLatentDim);
    PrefillQueries queries{p->rows,
                           p->position,
                           heads,
                           p->scale,
                           static_cast<const bf16 *>(p->query),
                           p->query_stride,
                           static_cast<bf16 *>(p->out),
                           work.take<float>((size_t)p->rows * heads),
                           make_sparse_mask(ctx, *p)};
    KvWindow window{.kv_heads = heads, .head_dim = LT_EXPANDED_DIM};
    size_t room = (size_t)p->work_rows * heads * kLatentDim - work.used / sizeof(bf16);
    int most = room / (kLatentDim + kRopeDim + 2 * width) / kPrefillTile * kPrefillTile;
    bf16 *latent = work.take<bf16>((size_t)most * kLatentDim);
    window.rotated = work.take<bf16>((size_t)most * kRopeDim);
    window.keys = work.take<bf16>((size_t)most * width), window.values = work.take<bf16>((size_t)most * width);

    launch(ctx, "dequantising kv_b", weights_kernel, {dim3(kLatentDim / kChannels, heads), kWeightThreads},
           p->absorb_key, p->absorb_value, key_weights, value_weights);
    for (window.first = 0; window.first < context; window.first += most) {
        int tokens = LT_MIN(most, context - window.first);
        window.tokens = LT_ROUND_UP(tokens, kPrefillTile);
        launch(ctx, "unpacking latents", unpack_kernel, {dim3(window.tokens / 8), 256},
               static_cast<const uint8_t *>(p->cache.pages), p->pages + window.first / LT_PAGE_TOKENS, tokens, latent,
               window.rotated);
        multiply(ctx, latent, window.tokens, key_weights, width, window.keys);
        multiply(ctx, value_weights, width, latent, window.tokens, window.values);
        attend_window(ctx, queries, window);
    }
}

} // namespace lt
