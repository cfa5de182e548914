// The latent's norm, RoPE, rounding and the cache write in one kernel. A block takes a row: its first warp the cache
// entry, the others the queries.
#include "kernels/cuda/attention/mla/entry.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kThreads = 32 + 128;

__device__ __forceinline__ const float *angles_of(const lt_mla_store_params &p) {
    return p.angles + (size_t)blockIdx.x * p.cache.rope_dim;
}

__device__ __forceinline__ void store_entry(const lt_mla_store_params &p) {
    MlaEntry entry(p.cache, p.norm_weight);
    pdl_wait();
    int cache_row = p.batch.cache_row[blockIdx.x];
    entry.compute(static_cast<const bf16 *>(p.kv) + blockIdx.x * p.kv_stride, p.eps, p.interleaved, angles_of(p));
    entry.store(cache_row);
}

// A head stays within a warp, which reads all of it before writing any.
__device__ __forceinline__ void rotate_queries(const lt_mla_store_params &p) {
    int lanes_each = p.cache.rope_dim / 8, heads_each = 32 / lanes_each, lane = threadIdx.x % 32;
    int column = lane % lanes_each * 8;
    pdl_wait();
    for (int first = (threadIdx.x / 32 - 1) * heads_each; first < p.heads; first += (kThreads / 32 - 1) * heads_each) {
        int head = first + lane / lanes_each;
        bool active = head < min(p.heads, first + heads_each);
        bf16 *query = static_cast<bf16 *>(p.q_rope) + blockIdx.x * p.q_stride + head * p.q_head_stride;
        Eight turned = active ? rotated(query, column, p.cache.rope_dim, p.interleaved, angles_of(p)) : Eight{};
        __syncwarp();
        if (active)
            turned.store(query + column);
    }
}

__global__ __launch_bounds__(kThreads) void store_kernel(lt_mla_store_params p) {
    pdl_trigger();
    if (threadIdx.x < 32)
        store_entry(p);
    else
        rotate_queries(p);
}

} // namespace

void mla_store(lt_backend *backend, const lt_mla_store_params *p) {
    Context &ctx = context(backend);
    if (p->cache.latent_dim > MlaEntry::kMostLatent || p->cache.rope_dim > MlaEntry::kMostRope)
        return fail(ctx, "mla_store", "the latent may have at most 512 values and the rotated key 256");
    launch(ctx, "mla_store", store_kernel, {dim3(p->batch.rows), kThreads}, *p);
}

} // namespace lt
