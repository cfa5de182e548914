// A V4 layer's KV compressors, RMSNorm, RoPE and cache writes in one kernel. Its blocks have four jobs, none of which
// waits for another:
//  - for each sequence and compressor, whatever reads or writes the slot's states: the entries that earlier steps
//    began, and the states after the chunk's last tokens;
//  - the entries whose candidates all lie within a chunk;
//  - the window's keys, a warp to a row;
//  - the indexer's queries.
// A compressor has a thread for each channel, which takes its candidates in order. So an entry does not depend on how
// its tokens were cut into steps.
#include "kernels/cuda/attention/indexer/vector.cuh"
#include "kernels/cuda/attention/v4/v4.cuh"
#include "kernels/cuda/attention/v4/vector.cuh"
#include "kernels/v41_cache.h"

namespace lt {
namespace {

constexpr int kThreads = LT_V4_MAX_DIM, kWarps = kThreads / 32;

struct Job {
    lt_v4_store_params p;
    const lt_sequence *sequence_of;
    int sequence_blocks, entry_blocks, key_blocks; // the rest make queries
    bool is_early;
};

__device__ __forceinline__ void wait_for_keys(const Job &job) {
    if (!job.is_early)
        pdl_wait();
}

// ---- Rounding ----

__device__ __forceinline__ void put_key(const Vector &x, const lt_v4_cache &cache, char *to) {
    int narrow_dim = cache.dtype == LT_FP8 ? lt_v4_plain_dim(cache) : 0;
    float scale = 0;
#pragma unroll
    for (int i = 0; i < Vector::kParts; i++) {
        float largest = x.part[i].largest_magnitude();
        bool narrow = Vector::column(i) < narrow_dim;
        scale = fmaxf(scale, lt_v4_unrounded_scale(narrow ? largest : 0, narrow ? 0 : largest));
    }
    scale = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(raise_to_power_of_two(scale))));
    float inverse = cache.dtype == LT_FP8 ? 1 / scale : 1;
#pragma unroll
    for (int i = 0; i < Vector::kParts; i++) {
        int column = Vector::column(i);
        if (column < narrow_dim)
            *reinterpret_cast<uint2 *>(to + column) = (x.part[i] * inverse).to_fp8();
        else if (column < cache.head_dim)
            *reinterpret_cast<uint4 *>(to + 2 * column - narrow_dim) = (x.part[i] * inverse).to_bf16();
    }
    if (cache.dtype == LT_FP8 && threadIdx.x % 32 == 0)
        *reinterpret_cast<float *>(to + lt_v4_scale_offset(cache)) = scale;
}

// V4.1's rounding of a window's key.
__device__ __forceinline__ void round_in_groups(Vector &x) {
#pragma unroll
    for (Eight &eight : x.part) {
        float scale = raise_to_power_of_two(lt_fp8_scale(warp_max<LT_V41_WINDOW_GROUP / 8>(eight.largest_magnitude())));
        eight = Eight::from_fp8((eight * (1 / scale)).to_fp8()) * scale;
    }
}

// What follows the rotation of the indexer's keys and queries.
__device__ __forceinline__ Eight spread_and_round(const lt_v4_cache &cache, Eight x) {
    x = hadamard(x, cache.index_dim / 8);
    if (cache.dtype != LT_FP8)
        return x;
    return round_to_e2m1(
        x, raise_to_power_of_two(fmaxf(warp_max<LT_V4_FP4_GROUP / 8>(x.largest_magnitude()) / 6, 0x1p-126f)));
}

// ---- The window and the queries ----

__device__ __forceinline__ void store_window_key(const Job &job, int row) {
    const lt_v4_store_params &p = job.p;
    const lt_v4_cache &cache = p.cache;
    if (row >= p.batch.rows || p.batch.cache_row[row] < 0)
        return;
    lt_sequence sequence = job.sequence_of[row];
    char *spilled = static_cast<char *>(p.spilled) + (size_t)row * lt_v4_key_bytes(cache);
    char *ring = lt_v4_ring_key(cache, sequence.slot, sequence.position + row - sequence.first_row);
    bool has_room = sequence.first_row + sequence.rows - row <= lt_v4_ring_keys(cache);
    Vector weight = Vector::load(p.norm_weight, cache.head_dim);
    wait_for_keys(job);

    Vector x = Vector::load(static_cast<const bf16 *>(p.key) + row * p.key_stride, cache.head_dim);
    if (has_room && sequence.rows > LT_V4_SLACK)
        for (int i = threadIdx.x % 32; i < lt_v4_key_bytes(cache) / 16; i += 32)
            reinterpret_cast<uint4 *>(spilled)[i] = reinterpret_cast<const uint4 *>(ring)[i];
    x.normalise(weight, cache.head_dim, p.eps);
    x.rotate_end(cache.head_dim, cache.rope_dim, p.angles + (size_t)row * cache.rope_dim);
    if (cache.shares_entries && cache.dtype == LT_FP8)
        round_in_groups(x);
    __syncwarp();
    put_key(x, cache, has_room ? ring : spilled);
}

// In each of its rounds a thread takes eight values of one head.
template <int kRounds>
__device__ __forceinline__ void store_queries(const lt_v4_store_params &p, int block) {
    int dim = p.cache.index_dim, heads = p.indexer.heads, shift = __ffs(dim / 8) - 1;
    int column = threadIdx.x * 8 & (dim - 1), rotated = column - (dim - p.cache.rope_dim);
    int row[kRounds], head[kRounds];
    bool wanted[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; i++) {
        unsigned vector = ((block * kRounds + i) * kThreads + threadIdx.x) >> shift;
        row[i] = vector / heads, head[i] = vector % heads;
        wanted[i] =
            row[i] < p.batch.rows && lt_keys_seen(p.batch.position[row[i]], LT_V4_INDEXED_RATIO) > p.indexer.top_k;
    }
    pdl_wait();
    uint4 bits[kRounds] = {};
    float weight[kRounds] = {};
#pragma unroll
    for (int i = 0; i < kRounds; i++) {
        if (!wanted[i])
            continue;
        const bf16 *from = static_cast<const bf16 *>(p.index_query) + row[i] * p.index_query_stride + head[i] * dim;
        bits[i] = *reinterpret_cast<const uint4 *>(from + column);
        weight[i] = p.head_weight[row[i] * p.head_weight_stride + head[i]];
    }
#pragma unroll
    for (int i = 0; i < kRounds; i++) {
        if (!__any_sync(kAllLanes, wanted[i]))
            continue;
        Eight x = Eight::from_bf16(bits[i]);
        if (wanted[i] && rotated >= 0)
            x = rotate(x, {}, rotated, 0, true, p.angles + (size_t)row[i] * p.cache.rope_dim);
        put_index_vector({query_pages(p.indexer, row[i]), p.cache.dtype, dim}, head[i], spread_and_round(p.cache, x),
                         weight[i] * rsqrtf(heads * dim), wanted[i]);
    }
}

// ---- The compressors ----

__device__ __forceinline__ void add_candidate(lt_v4_mean &mean, float value, float gate) {
    float lesser = __expf(-fabsf(gate - mean.log_weight));
    mean.value = fmaf(value - mean.value, __fdividef(gate > mean.log_weight ? 1 : lesser, 1 + lesser), mean.value);
    mean.log_weight = fmaxf(gate, mean.log_weight) + __logf(1 + lesser);
}

// What finishing an entry needs besides its values.
struct alignas(16) Closing {
    float norm_weight[LT_V4_MAX_DIM], angles[LT_V4_MAX_DIM];
    int number;
};

// One compressor on one sequence. The last of a thread's means is this block's entry; one before it is the next's.
template <int kRatio>
struct Compressor {
    static constexpr int kOpen = kRatio == LT_V4_INDEXED_RATIO ? 2 : 1;
    const lt_v4_store_params &p;
    bool for_indexer;
    lt_sequence sequence;
    lt_v4_mean means[kOpen];
    int prepared = -1; // the position that shared memory's Closing is for

    __device__ __forceinline__ const lt_v4_compressor &inputs() const {
        return for_indexer ? p.index_compressor : p.compressor;
    }
    __device__ __forceinline__ int width() const { return for_indexer ? p.cache.index_dim : p.cache.head_dim; }
    __device__ __forceinline__ bool has_channel() const { return threadIdx.x < width(); }
    __device__ __forceinline__ int row_of(int position) const {
        return sequence.first_row + position - sequence.position;
    }
    __device__ __forceinline__ lt_v4_mean *state(int position) const {
        return reinterpret_cast<lt_v4_mean *>(lt_v4_ring_state(p.cache, sequence.slot, position)) +
               (for_indexer ? 2 * p.cache.head_dim : 0) + threadIdx.x;
    }
    __device__ __forceinline__ const float *bias(int position, int i) const {
        return inputs().bias + (position % kRatio * kOpen + i) * width() + threadIdx.x;
    }

    // The first candidate of the entry that a position is the last to join.
    __device__ __forceinline__ static int origin(int position) {
        return max(0, (position / kRatio + 1 - kOpen) * kRatio);
    }

    __device__ __forceinline__ void clear() {
#pragma unroll
        for (lt_v4_mean &mean : means)
            mean = {0, -INFINITY};
    }

    // Takes in the positions from `from` to before `to`, and keeps the states from `first_kept` on.
    __device__ __forceinline__ void advance(int from, int to, int first_kept) {
        constexpr int kInFlight = 8 / kOpen;
        // A long run would wait for memory in every round, so each lane draws some of its warp's lines into L2.
#pragma unroll 1
        for (int position = from + kInFlight + threadIdx.x % 32; kOpen == 1 && position < to && has_channel();
             position += 32) {
            int64_t at = row_of(position) * inputs().stride + threadIdx.x;
            prefetch_l2(inputs().value + at), prefetch_l2(inputs().gate + at), prefetch_l2(bias(position, 0));
        }
#pragma unroll 1
        for (; from < to && has_channel(); from += kInFlight) {
            float value[kInFlight][kOpen], gate[kInFlight][kOpen];
#pragma unroll
            for (int j = 0; j < kInFlight * kOpen; j++) {
                int position = min(from + j / kOpen, to - 1), i = j % kOpen;
                int64_t at = row_of(position) * inputs().stride + i * width() + threadIdx.x;
                value[j / kOpen][i] = inputs().value[at], gate[j / kOpen][i] = inputs().gate[at] + *bias(position, i);
            }
#pragma unroll
            for (int j = 0; j < kInFlight; j++) {
                if (from + j >= to)
                    break;
                if ((from + j) % kRatio == 0)
                    means[kOpen - 1] = means[0], means[0] = {0, -INFINITY};
#pragma unroll
                for (int i = 0; i < kOpen; i++) {
                    add_candidate(means[i], value[j][i], gate[j][i]);
                    if (from + j >= first_kept)
                        state(from + j)[i * width()] = means[i];
                }
            }
        }
    }

    // For the entry that ends at a position. The whole block calls it, and may do so before pdl_wait().
    __device__ __forceinline__ const Closing &prepare(int position) {
        __shared__ Closing closing;
        if (prepared == position)
            return closing;
        prepared = position;
        __syncthreads();
        int cache_row = p.batch.cache_row[row_of(position)], pair = kThreads - 1 - threadIdx.x;
        float weight = has_channel() ? inputs().norm_weight[threadIdx.x] : 0;
        if (pair < p.cache.rope_dim / 2)
            sincosf((float)(position + 1 - kRatio) * p.frequency[pair], &closing.angles[2 * pair + 1],
                    &closing.angles[2 * pair]);
        closing.norm_weight[threadIdx.x] = weight;
        if (threadIdx.x == 0)
            closing.number = cache_row / kRatio;
        return closing;
    }

    // Stores the entry that ends at a position. The whole block calls it.
    __device__ __forceinline__ void finish(int position) {
        __shared__ __align__(16) float entry[LT_V4_MAX_DIM];
        const Closing &closing = prepare(position);
        entry[threadIdx.x] = means[kOpen - 1].value;
        __syncthreads();
        if (threadIdx.x >= 32)
            return;
        int number = closing.number;
        Vector x = Vector::load(entry, width());
        x.normalise(Vector::load(closing.norm_weight, width()), width(), p.eps);
        x.rotate_end(width(), p.cache.rope_dim, closing.angles);
        if (for_indexer)
            put_index_vector(lt_v4_index_cache(p.cache), number, spread_and_round(p.cache, x.part[0]), 1,
                             Vector::column(0) < width());
        else
            put_key(x, p.cache, p.cache.entries + (size_t)number * lt_v4_key_bytes(p.cache));
    }

    // Goes on from the slot's state, skips what other blocks finish, and leaves the chunk's last states.
    __device__ __forceinline__ void continue_sequence(const Job &job) {
        int start = sequence.position, end = start + sequence.rows, first_kept = end - LT_V4_RING_STATES;
        if (sequence.rows > 0 && has_channel()) {
#pragma unroll
            for (int i = 0; i < kOpen; i++)
                prefetch_l2(state(max(start - 1, 0)) + i * width()), prefetch_l2(bias(start, i));
        }
        if (int last = start | (kRatio - 1); last < end)
            prepare(last);
        wait_for_keys(job);
        clear();
#pragma unroll
        for (int i = 0; i < kOpen; i++)
            if (sequence.rows > 0 && start > 0 && has_channel())
                means[i] = state(start - 1)[i * width()];
#pragma unroll 1
        for (int at = start; at < end;) {
            bool begun_earlier = origin(at) < start;
            if (!begun_earlier && origin(max(first_kept, 0)) > at)
                at = origin(first_kept), clear();
            int stop = begun_earlier ? min((at / kRatio + 1) * kRatio, end) : end;
            advance(at, stop, first_kept);
            if (begun_earlier && stop % kRatio == 0)
                finish(stop - 1);
            at = stop;
        }
    }
};

// Entries that lie within a chunk end at least kRatio rows apart, so a block looks for one among so many rows.
template <int kRatio>
__device__ __forceinline__ void compress_within_chunk(const Job &job, bool for_indexer, int first_row) {
    __shared__ int last_row;
    const lt_batch &batch = job.p.batch;
    int row = first_row + threadIdx.x;
    bool ends = threadIdx.x < kRatio && row < batch.rows && batch.position[row] % kRatio == kRatio - 1 &&
                Compressor<kRatio>::origin(batch.position[row]) >= job.sequence_of[row].position;
    if (ends)
        last_row = row;
    ends = __syncthreads_or(ends);
    wait_for_keys(job);
    if (!ends)
        return;
    Compressor<kRatio> compressor{job.p, for_indexer, job.sequence_of[last_row], {}};
    int position = batch.position[last_row];
    compressor.clear();
    compressor.advance(compressor.origin(position), position + 1, INT32_MAX);
    compressor.finish(position);
}

template <int kRatio, int kQueryRounds = 1>
__global__ __launch_bounds__(kThreads, 2) void v4_store_kernel(const __grid_constant__ Job job) {
    pdl_trigger();
    int block = blockIdx.x;
    if constexpr (kRatio > 0) {
        constexpr int kCompressors = kRatio == LT_V4_INDEXED_RATIO ? 2 : 1;
        bool for_indexer = block % kCompressors == 1;
        if (block < job.sequence_blocks)
            return Compressor<kRatio>{job.p, for_indexer, job.p.batch.sequence[block / kCompressors], {}}
                .continue_sequence(job);
        block -= job.sequence_blocks;
        if (block < job.entry_blocks)
            return compress_within_chunk<kRatio>(job, for_indexer, block / kCompressors * kRatio);
        block -= job.entry_blocks;
    }
    if (block < job.key_blocks)
        store_window_key(job, block * kWarps + threadIdx.x / 32);
    else if (kRatio == LT_V4_INDEXED_RATIO)
        store_queries<kQueryRounds>(job.p, block - job.key_blocks);
    pdl_wait();
}

} // namespace

void v4_store(Context &ctx, const lt_v4_store_params &p, bool is_early) {
    const lt_batch &batch = p.batch;
    int ratio = p.cache.shares_entries ? 0 : p.cache.ratio, compressors = (ratio > 0) + (ratio == LT_V4_INDEXED_RATIO);
    int entries = ratio > 0 && batch.max_sequence_rows >= ratio ? LT_CEIL_DIV(batch.rows, ratio) : 0;
    int query_threads = compressors == 2 && p.indexer.queries ? p.indexer.heads * p.cache.index_dim / 8 : 0;
    Job job{p,
            V4Plan::of(ctx).sequence_of,
            batch.sequences * compressors,
            entries * compressors,
            LT_CEIL_DIV(batch.rows, kWarps),
            is_early};
    if (!p.key)
        job.sequence_blocks = job.entry_blocks = job.key_blocks = 0;
    // With several rounds a thread has more loads in flight, but a few rows finish later.
    constexpr int kManyRounds = 4;
    int rounds = batch.rows > ctx.multiprocessors ? kManyRounds : 1;
    dim3 grid(job.sequence_blocks + job.entry_blocks + job.key_blocks +
              LT_CEIL_DIV(batch.rows * query_threads, rounds * kThreads));
    auto kernel = ratio == 0                     ? v4_store_kernel<0>
                  : ratio != LT_V4_INDEXED_RATIO ? v4_store_kernel<LT_V4_PAGE_TOKENS>
                  : rounds == 1                  ? v4_store_kernel<LT_V4_INDEXED_RATIO>
                                                 : v4_store_kernel<LT_V4_INDEXED_RATIO, kManyRounds>;
    launch(ctx, "v4_store", kernel, {grid, kThreads}, job);
}

} // namespace lt
