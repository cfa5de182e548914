// Norm, rotation, rounding and the cache write of grouped-query attention. A warp takes one head of q, k or v.
#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {

namespace {

constexpr int kWarps = 4;

// A lane's share of a head: four channels of the first half, in v[0] to v[3], and their partners in the second half.
// Lanes past the end of the half hold zeros.
struct Share {
    int channel, half;
    Eight x{};

    __device__ Share(const bf16 *head, int head_dim) : channel(threadIdx.x % 32 * 4), half(head_dim / 2) {
        if (!active())
            return;
        uint2 first = *reinterpret_cast<const uint2 *>(head + channel);
        uint2 second = *reinterpret_cast<const uint2 *>(head + half + channel);
        x = Eight::from_bf16({first.x, first.y, second.x, second.y});
    }

    __device__ bool active() const { return channel < half; }

    __device__ void normalise(const float *weight, float eps) {
        float inverse_rms = rsqrtf(warp_sum(x.dot(x)) / static_cast<float>(2 * half) + eps);
        if (!active())
            return;
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] *= inverse_rms * weight[i / 4 * half + channel + i % 4];
    }

    __device__ void rotate(const float2 *angles) {
        if (!active())
            return;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 angle = angles[channel + i];
            float a = x.v[i], b = x.v[i + 4];
            x.v[i] = a * angle.x - b * angle.y;
            x.v[i + 4] = b * angle.x + a * angle.y;
        }
    }

    __device__ void store(bf16 *head) const {
        if (!active())
            return;
        uint4 bits = x.to_bf16();
        *reinterpret_cast<uint2 *>(head + channel) = {bits.x, bits.y};
        *reinterpret_cast<uint2 *>(head + half + channel) = {bits.z, bits.w};
    }

    __device__ void store_fp8(char *head, float *scale_out) {
        float scale = lt_fp8_scale(warp_max(x.largest_magnitude()));
        if (!active())
            return;
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] /= scale;
        uint2 bits = x.to_fp8();
        *reinterpret_cast<uint32_t *>(head + channel) = bits.x;
        *reinterpret_cast<uint32_t *>(head + half + channel) = bits.y;
        if (channel == 0)
            *scale_out = scale;
    }
};

__global__ void __launch_bounds__(kWarps * 32) gqa_store_kernel(lt_gqa_store_params p) {
    pdl_trigger_and_wait();
    const lt_gqa_cache cache = p.cache;
    int64_t row = blockIdx.x;
    int head = blockIdx.y * kWarps + threadIdx.x / 32, dim = cache.head_dim;
    if (head >= p.heads + 2 * cache.kv_heads)
        return;
    bool is_query = head < p.heads, is_value = head >= p.heads + cache.kv_heads;
    head -= is_query ? 0 : is_value ? p.heads + cache.kv_heads : p.heads;
    int64_t offset = row * p.stride + head * dim;
    int cache_row = p.batch.cache_row[row];
    Share share(static_cast<const bf16 *>(is_query ? p.q : is_value ? p.v : p.k) + offset, dim);
    if (cache_row < 0)
        return;

    if (!is_value) {
        if (const float *weight = is_query ? p.q_norm_weight : p.k_norm_weight)
            share.normalise(weight, p.eps);
        share.rotate(reinterpret_cast<const float2 *>(p.angles) + row * (dim / 2));
    }
    if (is_query)
        return share.store(static_cast<bf16 *>(p.q) + offset);

    int64_t page = cache_row / LT_PAGE_TOKENS;
    int token = cache_row % LT_PAGE_TOKENS;
    char *keys = static_cast<char *>(cache.pages) + page * lt_gqa_page_bytes(cache) + head * lt_gqa_head_bytes(cache);
    char *plane = is_value ? keys + lt_gqa_value_offset(cache) : keys;
    if (is_value && cache.dtype == LT_FP8)
        share.store_fp8(plane + token * dim, reinterpret_cast<float *>(keys + lt_gqa_scale_offset(cache)) + token);
    else
        share.store(reinterpret_cast<bf16 *>(plane) + token * dim);
}

} // namespace

void gqa_store(lt_backend *backend, const lt_gqa_store_params *p) {
    dim3 grid(p->batch.rows, LT_CEIL_DIV(p->heads + 2 * p->cache.kv_heads, kWarps));
    launch(context(backend), "gqa_store", gqa_store_kernel, {grid, kWarps * 32}, *p);
}

} // namespace lt
