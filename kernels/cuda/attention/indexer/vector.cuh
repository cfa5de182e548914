// The Hadamard transform, FP8 quantisation and cache write of an indexer's key or query, which lies across dim / 8
// lanes, eight values to a lane. The whole warp calls these.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/ops.h"

namespace lt {

__device__ __forceinline__ Eight hadamard(Eight x, int lanes) {
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
        Eight before = x;
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] = before.v[i ^ step] + (i & step ? -before.v[i] : before.v[i]);
    }
#pragma unroll
    for (int step = 1; step < 32; step *= 2)
        if (step < lanes)
#pragma unroll
            for (float &v : x.v)
                v = fmaf(v, threadIdx.x & step ? -1.0f : 1.0f, __shfl_xor_sync(kAllLanes, v, step));
    return x * (1 / sqrtf(8 * lanes));
}

__device__ __forceinline__ void *query_pages(const lt_indexer &indexer, int row) {
    return static_cast<char *>(indexer.queries) + row * lt_index_query_bytes(indexer.cache, indexer.heads);
}

// Rounds to the cache's type and, if `wanted`, stores with a scale that includes `factor`.
__device__ __forceinline__ void put_index_vector(const lt_index_cache &cache, int entry, const Eight &x, float factor,
                                                 bool wanted) {
    int lanes = cache.dim / 8, column = (threadIdx.x & (lanes - 1)) * 8, place = entry % LT_PAGE_TOKENS;
    float largest = x.largest_magnitude();
#pragma unroll
    for (int step = 1; step < 32; step *= 2)
        if (step < lanes)
            largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
    float scale = cache.dtype == LT_FP8 ? raise_to_power_of_two(lt_fp8_scale(largest)) : 1;
    if (!wanted)
        return;
    char *page = static_cast<char *>(cache.pages) + (size_t)(entry / LT_PAGE_TOKENS) * lt_index_page_bytes(cache);
    if (cache.dtype == LT_FP8)
        *reinterpret_cast<uint2 *>(page + lt_plane_offset(place, column)) = (x * (1 / scale)).to_fp8();
    else
        *reinterpret_cast<uint4 *>(page + lt_plane_offset(place, 2 * column)) = x.to_bf16();
    if (column == 0)
        reinterpret_cast<float *>(page + lt_index_scale_offset(cache))[place] = scale * factor;
}

} // namespace lt
