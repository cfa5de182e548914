// Fused QK-norm, RoPE, FP8 quantisation of V and KV cache write for GQA. kLanes lanes take one head of q, k or v. Each
// holds eight channels of the head's first half and their RoPE partners in the second.
#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kThreads = 128;

// `turns` has the eight pairs' cosines and sines.
__device__ __forceinline__ void rotate_halves(Eight (&x)[2], const Eight (&turns)[2]) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float cosine = turns[i / 4].v[i % 4 * 2], sine = turns[i / 4].v[i % 4 * 2 + 1], first = x[0].v[i];
        x[0].v[i] = first * cosine - x[1].v[i] * sine;
        x[1].v[i] = x[1].v[i] * cosine + first * sine;
    }
}

template <int kLanes>
__global__ __launch_bounds__(kThreads) void gqa_store_kernel(const __grid_constant__ lt_gqa_store_params p) {
    pdl_trigger();
    const lt_gqa_cache cache = p.cache;
    int64_t row = blockIdx.x;
    int head = (blockIdx.y * kThreads + threadIdx.x) / kLanes, dim = cache.head_dim;
    const int column[2] = {int(threadIdx.x % kLanes * 8), int(threadIdx.x % kLanes * 8 + dim / 2)};
    bool active = head < p.heads + 2 * cache.kv_heads && column[0] < dim / 2;
    bool is_query = head < p.heads, is_value = head >= p.heads + cache.kv_heads;
    head -= is_query ? 0 : is_value ? p.heads + cache.kv_heads : p.heads;
    const float *norm_weight = is_value ? nullptr : is_query ? p.q_norm_weight : p.k_norm_weight;
    Eight weight[2] = {}, x[2] = {}, turns[2] = {};
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (active && norm_weight)
            weight[i] = Eight::load(norm_weight + column[i]);
    pdl_wait();

    int64_t offset = row * p.stride + head * dim;
    int cache_row = p.batch.cache_row[row];
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (active)
            x[i] = Eight::load(static_cast<const bf16 *>(is_query ? p.q : is_value ? p.v : p.k) + offset + column[i]);
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (active && !is_value)
            turns[i] = Eight::load(p.angles + row * dim + 2 * column[0] + 8 * i);
    // Most warps have no use for one of the two reductions, and most models none for the first.
    float squares = 0, scale = 1;
    if (p.q_norm_weight || p.k_norm_weight)
        squares = warp_sum<kLanes>(x[0].dot(x[0]) + x[1].dot(x[1]));
    // Attention dequantises E4M3's NaN to a number, so a NaN has to reach the scale, through the second term.
    if (__any_sync(kAllLanes, is_value))
        scale = lt_fp8_scale(warp_max<kLanes>(fmaxf(x[0].largest_magnitude(), x[1].largest_magnitude()))) +
                warp_sum<kLanes>(x[0].dot({}) + x[1].dot({}));
    if (!active || cache_row < 0)
        return;

#pragma unroll
    for (int i = 0; i < 2; i++)
        if (norm_weight)
            x[i] = x[i] * weight[i] * rsqrtf(__fdividef(squares, dim) + p.eps);
    int token = cache_row % LT_PAGE_TOKENS;
    char *keys = static_cast<char *>(cache.pages) + (int64_t)(cache_row / LT_PAGE_TOKENS) * lt_gqa_page_bytes(cache) +
                 head * lt_gqa_head_bytes(cache);
    char *plane = is_value ? keys + lt_gqa_value_offset(cache) : keys;
    bf16 *out = is_query ? static_cast<bf16 *>(p.q) + offset : reinterpret_cast<bf16 *>(plane) + token * dim;
    bool to_fp8 = is_value && cache.dtype == LT_FP8;
    if (!is_value)
        rotate_halves(x, turns);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (to_fp8)
            *reinterpret_cast<uint2 *>(plane + token * dim + column[i]) = (x[i] * reciprocal(scale)).to_fp8();
        else
            x[i].store(out + column[i]);
    }
    if (to_fp8 && column[0] == 0)
        reinterpret_cast<float *>(keys + lt_gqa_scale_offset(cache))[token] = scale;
}

} // namespace

void gqa_store(lt_backend *backend, const lt_gqa_store_params *p) {
    int lanes = p->cache.head_dim <= 64 ? 4 : p->cache.head_dim <= 128 ? 8 : 16;
    auto kernel = lanes == 4 ? gqa_store_kernel<4> : lanes == 8 ? gqa_store_kernel<8> : gqa_store_kernel<16>;
    dim3 grid(p->batch.rows, LT_CEIL_DIV((p->heads + 2 * p->cache.kv_heads) * lanes, kThreads));
    launch(context(backend), "gqa_store", kernel, {grid, kThreads}, *p);
}

} // namespace lt
