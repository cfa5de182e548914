// V4.1's cache writes, a warp to a row: the compressor's entries and the indexer's keys. Also the indexer's queries,
// and the narrowing of a batch for the upper layers of a prefill.
#include "kernels/cuda/attention/v4/vector.cuh"
#include "kernels/cuda/attention/v41/v41.cuh"

namespace lt {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kDim = LT_V41_INDEX_DIM;

__device__ __forceinline__ uint32_t pack_fp4(const Eight &x, float scale) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        word |= lt_to_e2m1(x.v[i] / scale) << lt_v41_code_shift(i);
    return word;
}

__device__ __forceinline__ float index_scale(const Eight &x) {
    return raise_to_power_of_two(lt_v41_index_scale(warp_max<LT_V4_FP4_GROUP / 8>(x.largest_magnitude())));
}

// To the first position of the entry that ends at `position`.
__device__ __forceinline__ void rotate_entry(Vector &x, int dim, const lt_v4_cache &cache, const float *frequency,
                                             int position) {
    __shared__ __align__(16) float all_angles[kWarps][LT_V4_MAX_DIM];
    float *angles = all_angles[threadIdx.x / 32];
    for (int pair = threadIdx.x % 32; pair < cache.rope_dim / 2; pair += 32)
        sincosf((float)(position + 1 - cache.ratio) * frequency[pair], &angles[2 * pair + 1], &angles[2 * pair]);
    __syncwarp();
    x.rotate_end(dim, cache.rope_dim, angles);
}

__device__ __forceinline__ void put_entry(const Vector &x, const lt_v4_cache &cache, char *to) {
    if (cache.dtype != LT_FP8)
        return x.store(reinterpret_cast<bf16 *>(to), cache.head_dim);
#pragma unroll
    for (int i = 0; i < Vector::kParts; i++) {
        int column = Vector::column(i);
        uint32_t scale =
            pack_fp8(lt_v41_entry_scale(warp_max<LT_V41_ENTRY_GROUP / 8>(x.part[i].largest_magnitude())), 0);
        if (column >= cache.head_dim)
            continue;
        reinterpret_cast<uint32_t *>(to)[column / 8] = pack_fp4(x.part[i], unpack_fp8(scale).x);
        to[cache.head_dim / 2 + column / LT_V41_ENTRY_GROUP] = scale;
    }
}

// Mixes in the pair's first token. A sequence's first row alone reads the slot's ring, and then also writes it.
__device__ __forceinline__ void join_pair(Vector &x, const lt_v41_compress_params &p, const lt_sequence &sequence,
                                          int row) {
    int dim = p.cache.head_dim, position = sequence.position + row - sequence.first_row;
    auto kept = [&](int at) { return reinterpret_cast<float *>(lt_v4_ring_key(p.pairs, sequence.slot, at)); };
    bool is_first = row == sequence.first_row;
    if (position % 2) {
        Vector value = Vector::load(is_first ? kept(position - 1) : p.value + (row - 1) * p.stride, dim);
        Vector gate = Vector::load(is_first ? kept(position - 1) + dim : p.gate + (row - 1) * p.stride, dim);
        Vector own_gate = Vector::load(p.gate + row * p.stride, dim);
#pragma unroll
        for (int i = 0; i < Vector::kParts; i++)
#pragma unroll
            for (int j = 0; j < 8; j++)
                x.part[i].v[j] +=
                    (value.part[i].v[j] - x.part[i].v[j]) / (1 + __expf(own_gate.part[i].v[j] - gate.part[i].v[j]));
    }
    int end = position + sequence.rows;
    for (int at = LT_ROUND_UP(max(position, end - lt_v4_ring_keys(p.pairs)), 2); is_first && at < end; at += 2) {
        Vector value = Vector::load(p.value + (row + at - position) * p.stride, dim);
        Vector gate = Vector::load(p.gate + (row + at - position) * p.stride, dim);
        value.store(kept(at), dim), gate.store(kept(at) + dim, dim);
    }
}

__global__ __launch_bounds__(kThreads) void compress_kernel(const __grid_constant__ lt_v41_compress_params p,
                                                            const lt_sequence *sequence_of) {
    pdl_trigger();
    int row = blockIdx.x * kWarps + threadIdx.x / 32, dim = p.cache.head_dim;
    Vector weight = Vector::load(p.norm_weight, dim);
    pdl_wait();
    if (row >= p.batch.rows)
        return;
    int cache_row = p.batch.cache_row[row], position = p.batch.position[row];
    Vector x = Vector::load(p.value + row * p.stride, dim);
    if (cache_row >= 0 && p.cache.ratio == 2)
        join_pair(x, p, sequence_of[row], row);
    bf16 *latent = static_cast<bf16 *>(p.latent) + (size_t)row * dim;
    if (cache_row < 0 || (position + 1) % p.cache.ratio)
        return Vector{}.store(latent, dim);
    x.normalise(weight, dim, p.eps);
    x.store(latent, dim);
    rotate_entry(x, dim, p.cache, p.frequency, position);
    put_entry(x, p.cache, lt_v4_entry(p.cache, cache_row / p.cache.ratio));
}

__global__ __launch_bounds__(kThreads) void keys_kernel(const __grid_constant__ lt_v41_index_keys_params p) {
    pdl_trigger();
    int row = blockIdx.x * kWarps + threadIdx.x / 32, column = Vector::column(0);
    Vector weight = Vector::load(p.norm_weight, kDim);
    pdl_wait();
    if (row >= p.batch.rows || p.batch.cache_row[row] < 0 || (p.batch.position[row] + 1) % p.cache.ratio)
        return;
    Vector x = Vector::load(static_cast<const bf16 *>(p.key) + (size_t)row * kDim, kDim);
    x.normalise(weight, kDim, p.eps);
    rotate_entry(x, kDim, p.cache, p.frequency, p.batch.position[row]);
    int number = p.batch.cache_row[row] / p.cache.ratio;
    char *block = lt_v41_index_block(p.cache, number / LT_V41_BLOCK_KEYS);
    char *values = block + lt_v41_index_value_offset(p.cache.dtype, number);
    if (p.cache.dtype != LT_FP8)
        return x.store(reinterpret_cast<bf16 *>(values), kDim);
    float scale = index_scale(x.part[0]);
    if (column >= kDim)
        return;
    reinterpret_cast<uint32_t *>(values)[column / 8] = pack_fp4(x.part[0], scale);
    block[lt_v41_index_scale_offset(number) + column / LT_V4_FP4_GROUP] = __float_as_uint(scale) >> 23;
}

// A block for each row, and a thread for eight values.
__global__ __launch_bounds__(LT_V41_MAX_INDEX_HEADS *kDim /
                             8) void queries_kernel(const __grid_constant__ lt_v41_index_queries_params p) {
    pdl_trigger_and_wait();
    const lt_v41_indexer &indexer = p.indexer;
    int row = blockIdx.x, rope_dim = indexer.cache.rope_dim, rotated = threadIdx.x * 8 % kDim - (kDim - rope_dim);
    if (lt_keys_seen(p.batch.position[row], indexer.cache.ratio) <= indexer.top_k)
        return;
    bool exists = threadIdx.x < indexer.heads * kDim / 8;
    bf16 *own = static_cast<bf16 *>(indexer.query) + row * indexer.query_stride + threadIdx.x * 8;
    Eight x = exists ? Eight::load(own) : Eight{};
    if (rotated >= 0)
        x = rotate(x, {}, rotated, 0, true, p.angles + (size_t)row * rope_dim);
    if (indexer.cache.dtype == LT_FP8)
        x = round_to_e2m1(x, index_scale(x));
    if (exists)
        x.store(own);
}

} // namespace

void v41_compress(lt_backend *backend, const lt_v41_compress_params *p) {
    Context &ctx = context(backend);
    launch(ctx, "v41_compress", compress_kernel, {dim3(LT_CEIL_DIV(p->batch.rows, kWarps)), kThreads}, *p,
           V4Plan::of(ctx).sequence_of);
}

void v41_index_keys(lt_backend *backend, const lt_v41_index_keys_params *p) {
    launch(context(backend), "v41_index_keys", keys_kernel, {dim3(LT_CEIL_DIV(p->batch.rows, kWarps)), kThreads}, *p);
}

void v41_index_queries(lt_backend *backend, const lt_v41_index_queries_params *p) {
    launch(context(backend), "v41_index_queries", queries_kernel,
           {dim3(p->batch.rows), dim3(LT_ROUND_UP(p->indexer.heads * kDim / 8, 32))}, *p);
}

} // namespace lt
