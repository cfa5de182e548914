// The work of mla_store for one row, in pieces for a warp each. The first makes the cache entry (the latent's RMS norm,
// RoPE and FP8 quantisation), and the others rotate the queries. The warps may be part of another kernel.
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

// Draws what rotated() reads into L1, since its loads wait for each other.
__device__ __forceinline__ void prefetch_rope(const bf16 *vector, const float *angles, int dim) {
    int column = min(8 * int(threadIdx.x % 32), dim - 8);
    prefetch_l1(vector + column), prefetch_l1(angles + column);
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
        float largest = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            squares += value[i].dot(value[i]);
            latent[i] = value[i] * latent[i];
            largest = fmaxf(largest, latent[i].largest_magnitude());
        }
        key = has_key() ? rotated(kv + cache.latent_dim, column(0), cache.rope_dim, interleaved, angles) : Eight{};
        largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
        float inverse_rms = rsqrtf(__fdividef(warp_sum(squares), cache.latent_dim) + eps);
        scale = cache.dtype == LT_FP8 ? lt_fp8_scale(largest * inverse_rms) : 1;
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

__host__ __device__ inline int heads_in_piece(const lt_mla_store_params &p) {
    return 32 / (p.cache.rope_dim / 8);
}

__host__ __device__ inline int mla_store_pieces(const lt_mla_store_params &p) {
    return 1 + LT_CEIL_DIV(p.heads, heads_in_piece(p));
}

// A head stays within a warp, which reads all of it before writing any.
__device__ __forceinline__ void rotate_mla_queries(const lt_mla_store_params &p, int row, int first_head,
                                                   const float *angles) {
    int lanes_each = p.cache.rope_dim / 8, lane = threadIdx.x % 32;
    int head = first_head + lane / lanes_each, column = lane % lanes_each * 8;
    bool active = head < min(p.heads, first_head + heads_in_piece(p));
    bf16 *query = static_cast<bf16 *>(p.q_rope) + row * p.q_stride + min(head, p.heads - 1) * p.q_head_stride;
    pdl_wait();
    prefetch_rope(query, angles, p.cache.rope_dim);
    Eight turned = active ? rotated(query, column, p.cache.rope_dim, p.interleaved, angles) : Eight{};
    __syncwarp();
    if (active)
        turned.store(query + column);
}

// It waits for the previous kernel.
__device__ __forceinline__ void store_mla_piece(const lt_mla_store_params &p, int row, int piece) {
    const float *angles = p.angles + (size_t)row * p.cache.rope_dim;
    if (piece > 0)
        return rotate_mla_queries(p, row, (piece - 1) * heads_in_piece(p), angles);
    MlaEntry entry(p.cache, p.norm_weight);
    pdl_wait();
    auto kv = static_cast<const bf16 *>(p.kv) + row * p.kv_stride;
    prefetch_rope(kv + p.cache.latent_dim, angles, p.cache.rope_dim);
    int cache_row = p.batch.cache_row[row];
    entry.compute(kv, p.eps, p.interleaved, angles);
    entry.store(cache_row);
}

} // namespace lt
