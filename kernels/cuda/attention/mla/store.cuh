// The work of mla_store for one row, by one block: its first warp makes the cache entry (the latent's RMS norm, RoPE
// and FP8 quantisation), and the others rotate the queries. The blocks may be part of another kernel's grid.
#pragma once

#include "kernels/cuda/attention/rope.cuh"
#include "kernels/ops.h"

namespace lt {

// Eight rotated values of a vector, from `column` on.
__device__ __forceinline__ Eight rotated(const bf16 *vector, int column, int dim, bool interleaved,
                                         const float *angles) {
    Eight own = Eight::load(vector + column);
    Eight partner = interleaved ? own : Eight::load(vector + partner_column(column, dim));
    return rotate(own, partner, column, dim, interleaved, angles);
}

class MlaEntry {
  public:
    static constexpr int kEach = 2, kMostLatent = 32 * 8 * kEach, kMostRope = 32 * 8;

    // Reads only weights.
    __device__ __forceinline__ MlaEntry(const lt_mla_cache &c, const float *norm_weight) : cache(c) {
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            latent[i] = column(i) < cache.latent_dim ? Eight::load(norm_weight + column(i)) : Eight{};
            squares += 0 * latent[i].dot(latent[i]);
        }
    }

    __device__ __forceinline__ void compute(const bf16 *kv, float eps, bool interleaved, const float *angles) {
        Eight value[kEach];
#pragma unroll
        for (int i = 0; i < kEach; i++)
            value[i] = column(i) < cache.latent_dim ? Eight::load(kv + column(i)) : Eight{};
        key = has_key() ? rotated(kv + cache.latent_dim, column(0), cache.rope_dim, interleaved, angles) : Eight{};
        float largest = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            squares += value[i].dot(value[i]);
            latent[i] = value[i] * latent[i];
            largest = fmaxf(largest, latent[i].largest_magnitude());
        }
        float inverse_rms = rsqrtf(__fdividef(warp_sum(squares), cache.latent_dim) + eps);
        scale = cache.dtype == LT_FP8 ? lt_fp8_scale(warp_max(largest) * inverse_rms) : 1;
#pragma unroll
        for (Eight &eight : latent)
            eight = eight * (inverse_rms * reciprocal(scale));
        key = key * reciprocal(scale);
    }

    __device__ __forceinline__ void write(uint8_t *page, int token) const {
        bool fp8 = cache.dtype == LT_FP8;
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            if (column(i) < cache.latent_dim && fp8)
                *reinterpret_cast<uint2 *>(page + lt_plane_offset(token, column(i))) = latent[i].to_fp8();
            else if (column(i) < cache.latent_dim)
                *reinterpret_cast<uint4 *>(page + lt_plane_offset(token, 2 * column(i))) = latent[i].to_bf16();
        }
        if (has_key())
            *reinterpret_cast<uint4 *>(page + lt_mla_rope_offset(cache) + lt_plane_offset(token, 2 * column(0))) =
                key.to_bf16();
        if (fp8 && column(0) == 0)
            reinterpret_cast<float *>(page + lt_mla_scale_offset(cache))[token] = scale;
    }

    // A padding row stores nothing.
    __device__ __forceinline__ void store(int cache_row) const {
        if (cache_row >= 0)
            write(static_cast<uint8_t *>(cache.pages) + (size_t)(cache_row / LT_PAGE_TOKENS) * lt_mla_page_bytes(cache),
                  cache_row % LT_PAGE_TOKENS);
    }

  private:
    lt_mla_cache cache;
    Eight latent[kEach], key; // the latent starts as the norm's weights
    float scale;
    // Attention dequantises E4M3's NaN to a number, so a NaN weight has to reach the token's scale, through this sum.
    float squares = 0;

    __device__ __forceinline__ static int column(int i) {
        return (32 * i + threadIdx.x % 32) * 8;
    }
    __device__ __forceinline__ bool has_key() const {
        return column(0) < cache.rope_dim;
    }
};

constexpr int kMlaStoreThreads = 32 + 128;

// A head stays within a warp, which reads all of it before writing any.
__device__ __forceinline__ void rotate_mla_queries(const lt_mla_store_params &p, int row, const float *angles) {
    int lanes_each = p.cache.rope_dim / 8, heads_each = 32 / lanes_each, lane = threadIdx.x % 32;
    int column = lane % lanes_each * 8;
    pdl_wait();
    for (int first = (threadIdx.x / 32 - 1) * heads_each; first < p.heads;
         first += (kMlaStoreThreads / 32 - 1) * heads_each) {
        int head = first + lane / lanes_each;
        bool active = head < min(p.heads, first + heads_each);
        bf16 *query = static_cast<bf16 *>(p.q_rope) + row * p.q_stride + head * p.q_head_stride;
        Eight turned = active ? rotated(query, column, p.cache.rope_dim, p.interleaved, angles) : Eight{};
        __syncwarp();
        if (active)
            turned.store(query + column);
    }
}

__device__ __forceinline__ void store_mla_row(const lt_mla_store_params &p, int row) {
    pdl_trigger();
    const float *angles = p.angles + (size_t)row * p.cache.rope_dim;
    if (threadIdx.x >= 32)
        return rotate_mla_queries(p, row, angles);
    MlaEntry entry(p.cache, p.norm_weight);
    pdl_wait();
    int cache_row = p.batch.cache_row[row];
    entry.compute(static_cast<const bf16 *>(p.kv) + row * p.kv_stride, p.eps, p.interleaved, angles);
    entry.store(cache_row);
}

} // namespace lt
