// The indexer's LayerNorm, RoPE, Hadamard step, rounding and cache write in one kernel. A row's vectors are its key and
// then its queries. Each lies across kLanes lanes, eight values to a lane.
#include "kernels/cuda/attention/indexer/vector.cuh"
#include "kernels/cuda/attention/rope.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kThreads = 128;

template <int kLanes>
__device__ __forceinline__ Eight layer_norm(Eight x, const Eight &weight, const Eight &bias, float eps) {
    constexpr Eight kOnes{{1, 1, 1, 1, 1, 1, 1, 1}};
    x += kOnes * (-warp_sum<kLanes>(x.dot(kOnes)) / (8 * kLanes));
    x = x * weight * rsqrtf(warp_sum<kLanes>(x.dot(x)) / (8 * kLanes) + eps);
    return x += bias;
}

template <int kLanes>
__global__ __launch_bounds__(kThreads) void index_store_kernel(const __grid_constant__ lt_index_store_params p) {
    constexpr int kDim = 8 * kLanes;
    pdl_trigger();
    const lt_index_cache cache = p.indexer.cache;
    int row = blockIdx.x, heads = p.indexer.heads, column = threadIdx.x % kLanes * 8;
    int head = (blockIdx.y * kThreads + threadIdx.x) / kLanes - 1;
    int cache_row = p.batch.cache_row[row];
    bool is_key = head < 0, wanted = is_key ? p.key && cache_row >= 0
                                            : p.query && head < heads && p.batch.position[row] >= p.indexer.top_k;
    Eight weight = is_key ? Eight::load(p.norm_weight + column) : Eight{};
    Eight bias = is_key ? Eight::load(p.norm_bias + column) : Eight{};
    pdl_wait();
    if (!__any_sync(kAllLanes, wanted))
        return;

    const bf16 *from = is_key ? static_cast<const bf16 *>(p.key) + row * p.key_stride
                              : static_cast<const bf16 *>(p.query) + row * p.query_stride + head * kDim;
    Eight x = wanted ? Eight::load(from + column) : Eight{}, partner;
    float factor = wanted && !is_key ? p.head_weight[row * heads + head] * rsqrtf(heads * kDim) : 1;
    if (__any_sync(kAllLanes, is_key)) {
        Eight normed = layer_norm<kLanes>(x, weight, bias, p.eps);
        x = is_key ? normed : x;
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        partner.v[i] = __shfl_sync(kAllLanes, x.v[i], partner_column(column, p.rope_dim) / 8, kLanes);
    if (column < p.rope_dim)
        x = rotate(x, partner, column, p.rope_dim, p.interleaved, p.angles + (size_t)row * p.rope_dim);
    x = hadamard(x, kLanes);
    void *pages = is_key ? cache.pages : query_pages(p.indexer, row);
    put_index_vector({pages, cache.dtype, kDim}, is_key ? cache_row : head, x, factor, wanted);
}

} // namespace

void index_store(lt_backend *backend, const lt_index_store_params *p) {
    int dim = p->indexer.cache.dim;
    auto kernel = dim == 16    ? index_store_kernel<2>
                  : dim == 32  ? index_store_kernel<4>
                  : dim == 64  ? index_store_kernel<8>
                  : dim == 128 ? index_store_kernel<16>
                               : index_store_kernel<32>;
    dim3 grid(p->batch.rows, LT_CEIL_DIV(((p->query ? p->indexer.heads : 0) + 1) * dim / 8, kThreads));
    launch(context(backend), "index_store", kernel, {grid, kThreads}, *p);
}

} // namespace lt
