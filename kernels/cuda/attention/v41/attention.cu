// V4.1's sparse attention over a sliding window in FP8 and entries in FP4, on mma.sync for sm80 and later.
//
// An FP4 value times its E4M3 scale is exact in BF16 but not in FP8, so keys are dequantised in registers and never
// pass through shared memory. A tensor-parallel rank has few heads, so they are the N of each mma and keys are its M. A
// block takes one row's tile of heads through a split of its keys, 16 at a time. Each warp owns 128 channels: the warps
// add up their partial scores, and movmatrix transposes each warp's keys to serve as its values.
#include "kernels/cuda/attention/rope.cuh"
#include "kernels/cuda/attention/sm80_paged.cuh"
#include "kernels/cuda/attention/v41/v41.cuh"

namespace lt {
namespace {

constexpr int kStepKeys = 16, kWarpChannels = 128, kLaneChannels = kWarpChannels / 4, kLanePairs = kLaneChannels / 2;
constexpr int kWarps = LT_V4_MAX_DIM / kWarpChannels;
constexpr int kRunSteps = 64; // whose keys a block locates at once
constexpr int kKeyShift = 8;  // keys come out 2 to this power too small, which keeps FP4's factors finite

struct Job {
    lt_v4_attention_params p;
    portable::Problem merge; // for its splits and their partial results
    const lt_sequence *sequence_of;
};

// A lane's 32 channels of keys lane / 4 and lane / 4 + 8.
using Keys = uint32_t[2][kLanePairs];

__device__ __forceinline__ int first_channel() {
    return threadIdx.x / 32 * kWarpChannels + threadIdx.x % 4 * kLaneChannels;
}

// Of an 8 x 8 matrix of BF16.
__device__ __forceinline__ uint32_t transposed(uint32_t fragment) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
    return fragment;
}

// A lane beyond head_dim reads the last channels again. Its queries are zeros, and its sums are dropped.
__device__ __forceinline__ int channel_to_read(const lt_v4_cache &cache) {
    return min(first_channel(), cache.head_dim - kLaneChannels);
}

// Their addresses come from shared memory, so __ldca tells the compiler that these are global loads.
struct RawWindowKey {
    uint4 bits[4];
    float scale;

    __device__ __forceinline__ void fetch(const lt_v4_cache &cache, const char *key) {
        int channel = channel_to_read(cache), plain = lt_v4_plain_dim(cache);
        auto from = reinterpret_cast<const uint4 *>(key + (channel < plain ? channel : 2 * channel - plain));
        scale = __ldca(reinterpret_cast<const float *>(key + lt_v4_scale_offset(cache)));
#pragma unroll
        for (int i = 0; i < 4; i++)
            bits[i] = i < 2 || channel >= plain ? __ldca(from + i) : uint4{};
    }

    __device__ __forceinline__ void to_pairs(const lt_v4_cache &cache, uint32_t (&pairs)[kLanePairs]) const {
        auto words = reinterpret_cast<const uint32_t *>(bits);
        uint32_t factor = pack_bf16(scale / (1 << kKeyShift), scale / (1 << kKeyShift));
        bool is_fp8 = channel_to_read(cache) < lt_v4_plain_dim(cache);
#pragma unroll
        for (int i = 0; i < kLanePairs; i++) {
            uint32_t narrow = i % 2 ? e4m3_to_bf16<2, 3>(words[i / 2]) : e4m3_to_bf16<0, 1>(words[i / 2]);
            pairs[i] = multiply_bf16x2(is_fp8 ? narrow : words[i], factor);
        }
    }
};

struct RawEntry {
    uint4 values;
    uint32_t scales;

    __device__ __forceinline__ void fetch(const lt_v4_cache &cache, const char *entry) {
        int channel = channel_to_read(cache);
        values = __ldca(reinterpret_cast<const uint4 *>(entry + channel / 2));
        scales = __ldca(reinterpret_cast<const uint16_t *>(entry + cache.head_dim / 2 + channel / LT_V41_ENTRY_GROUP));
    }

    __device__ __forceinline__ void to_pairs(uint32_t (&pairs)[kLanePairs]) const {
        uint32_t factors = e4m3_to_bf16<0, 1>(scales) + (126 - kKeyShift) * 0x00800080u;
        uint32_t low = __byte_perm(factors, 0, 0x1010), high = __byte_perm(factors, 0, 0x3232);
        dequantize_fp4(values.x, low, pairs), dequantize_fp4(values.y, low, pairs + 4);
        dequantize_fp4(values.z, high, pairs + 8), dequantize_fp4(values.w, high, pairs + 12);
    }
};

template <int kTiles>
union Shared {
    struct {
        float4 scores[2][kWarps][kTiles][32];
        const char *keys[kRunSteps * kStepKeys];
    };
    float sums[8 * kTiles][LT_V4_MAX_DIM + 4];
};

// The online softmax of kTiles times 8 heads, of which a lane follows 2 (lane % 4) and the next in each tile.
template <int kTiles>
struct Heads {
    const lt_v4_attention_params &p;
    Shared<kTiles> &shared;
    int row, first_head, turn;
    uint32_t queries[kTiles][kLanePairs];
    float sums[kTiles][kLanePairs / 2][4], peak[kTiles][2], weight[kTiles][2];

    __device__ __forceinline__ int own_head(int tile, int i) const {
        return first_head + 8 * tile + threadIdx.x % 4 * 2 + i;
    }

    __device__ __forceinline__ void start(bool has_sinks) {
        int channel = first_channel();
        if (threadIdx.x * 8 < p.cache.rope_dim)
            prefetch_l1(angles() + threadIdx.x * 8);
#pragma unroll
        for (int tile = 0; tile < kTiles; tile++) {
            int head = min(first_head + 8 * tile + int(threadIdx.x % 32 / 4), p.heads - 1);
            const bf16 *from = static_cast<const bf16 *>(p.q) + row * p.q_stride + head * p.cache.head_dim + channel;
#pragma unroll
            for (int i = 0; i < kLaneChannels / 8; i++)
                reinterpret_cast<uint4 *>(queries[tile])[i] =
                    channel < p.cache.head_dim ? reinterpret_cast<const uint4 *>(from)[i] : uint4{};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                peak[tile][i] = has_sinks ? p.sinks[min(own_head(tile, i), p.heads - 1)] * kLog2e : -1e30f;
                weight[tile][i] = has_sinks && threadIdx.x % 32 < 4;
            }
        }
    }

    __device__ __forceinline__ void rotate_queries() {
        int rotated = first_channel() - lt_v4_plain_dim(p.cache);
        if (rotated < 0 || rotated >= p.cache.rope_dim)
            return;
#pragma unroll
        for (int i = 0; i < kTiles * kLaneChannels / 8; i++) {
            uint4 &bits = reinterpret_cast<uint4 *>(queries[i % kTiles])[i / kTiles];
            bits = rotate(Eight::from_bf16(bits), {}, rotated + i / kTiles * 8, 0, true, angles()).to_bf16();
        }
    }

    __device__ __forceinline__ const float *angles() const {
        return p.angles + (size_t)row * p.cache.rope_dim;
    }

    // Gives a tile's probabilities as the B operand of PV.
    __device__ __forceinline__ uint2 softmax(int tile, int count) {
        int lane = threadIdx.x % 32;
        float score[4] = {}, highest[2];
#pragma unroll
        for (int warp = 0; warp < kWarps; warp++) {
            float4 part = warp < blockDim.x / 32 ? shared.scores[turn % 2][warp][tile][lane] : float4{};
            score[0] += part.x, score[1] += part.y, score[2] += part.z, score[3] += part.w;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            score[i] = lane / 4 + i / 2 * 8 < count ? score[i] * (p.scale * kLog2e * (1 << kKeyShift)) : -INFINITY;
        // The peak may lag behind the highest score, so that the sums are seldom rescaled.
        constexpr float kSlack = 8;
        highest[0] = fmaxf(score[0], score[2]), highest[1] = fmaxf(score[1], score[3]);
        if (__any_sync(kAllLanes, highest[0] > peak[tile][0] + kSlack || highest[1] > peak[tile][1] + kSlack)) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
#pragma unroll
                for (int step = 4; step < 32; step *= 2)
                    highest[i] = fmaxf(highest[i], __shfl_xor_sync(kAllLanes, highest[i], step));
                float next = fmaxf(highest[i], peak[tile][i]), decay = fast_exp2(peak[tile][i] - next);
                peak[tile][i] = next, weight[tile][i] *= decay;
#pragma unroll
                for (auto &sum : sums[tile])
                    sum[i] *= decay, sum[2 + i] *= decay;
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            weight[tile][i % 2] += score[i] = fast_exp2(score[i] - peak[tile][i % 2]);
        return {transposed(pack_bf16(score[0], score[1])), transposed(pack_bf16(score[2], score[3]))};
    }

    // Only the first `count` keys are real. The whole block calls it.
    __device__ __forceinline__ void add(const Keys &keys, int count) {
#pragma unroll
        for (int tile = 0; tile < kTiles; tile++) {
            float dots[2][4] = {};
#pragma unroll
            for (int i = 0; i < kLanePairs; i += 2)
                mma_bf16(dots[i / 2 % 2], {keys[0][i], keys[1][i], keys[0][i + 1], keys[1][i + 1]}, queries[tile][i],
                         queries[tile][i + 1]);
            shared.scores[turn % 2][threadIdx.x / 32][tile][threadIdx.x % 32] = {
                dots[0][0] + dots[1][0], dots[0][1] + dots[1][1], dots[0][2] + dots[1][2], dots[0][3] + dots[1][3]};
        }
        uint32_t values[kLanePairs / 2][4];
#pragma unroll
        for (int i = 0; i < 2 * kLanePairs; i++)
            values[i / 4][i % 4] = transposed(keys[i / 2 % 2][i / 4 * 2 + i % 2]);
        __syncthreads();
#pragma unroll
        for (int tile = 0; tile < kTiles; tile++) {
            uint2 probabilities = softmax(tile, count);
#pragma unroll
            for (int i = 0; i < kLanePairs / 2; i++)
                mma_bf16(sums[tile][i], values[i], probabilities.x, probabilities.y);
        }
        turn++;
    }

    __device__ __forceinline__ size_t line_of(const portable::Problem &merge, int head) const {
        return ((size_t)row * p.heads + head) * merge.splits + blockIdx.y;
    }

    // The sums go through shared memory, so that a thread has eight neighbouring channels to rotate back and store.
    __device__ __forceinline__ void finish(const portable::Problem &merge) {
        int group = threadIdx.x % 32 / 4, dim = p.cache.head_dim;
        int channel = threadIdx.x / 32 * kWarpChannels + group / 2 * kLaneChannels + group % 2;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2 * kTiles; i++) {
            int tile = i / 2, head = own_head(tile, i % 2);
            float total = weight[tile][i % 2];
#pragma unroll
            for (int step = 4; step < 32; step *= 2)
                total += __shfl_xor_sync(kAllLanes, total, step);
            if (merge.splits > 1 && threadIdx.x < 4 && head < p.heads)
                merge.log2_weights[line_of(merge, head)] = peak[tile][i % 2] + __log2f(total);
            float factor = __fdividef(1 << kKeyShift, total);
#pragma unroll
            for (int j = 0; j < kLanePairs; j++)
                shared.sums[head - first_head][channel + 2 * j] = sums[tile][j / 2][j % 2 * 2 + i % 2] * factor;
        }
        __syncthreads();
        for (int at = threadIdx.x * 8; at < min(8 * kTiles, p.heads - first_head) * dim; at += blockDim.x * 8) {
            int head = at / dim, column = at % dim, rotated = column - lt_v4_plain_dim(p.cache);
            Eight x = Eight::load(&shared.sums[head][column]);
            constexpr Eight kConjugate = {{1, -1, 1, -1, 1, -1, 1, -1}};
            if (rotated >= 0)
                x = rotate(x * kConjugate, {}, rotated, 0, true, angles()) * kConjugate;
            size_t to = line_of(merge, first_head + head) * dim + column;
            merge.splits > 1 ? x.store(merge.partial + to) : x.store(merge.out + to);
        }
    }
};

// A row's steps count through its window and then its entries. Past the end of either, its last key repeats.
struct Row {
    lt_sequence sequence;
    int index, position;
    lt_v4_view view;

    __device__ __forceinline__ Row(const Job &job, int row)
        : sequence(job.sequence_of[row]), index(row), position(job.p.batch.position[row]),
          view(lt_v4_view_at(job.p.cache, job.p.choice.top_k, position)) {}

    __device__ __forceinline__ int window_steps() const { return LT_CEIL_DIV(view.window_keys, kStepKeys); }

    // Lists the addresses of the keys of steps `first` to `end`. The whole block calls it.
    __device__ __forceinline__ void locate(const lt_v4_attention_params &p, int first, int end,
                                           const char **keys) const {
        const int32_t *pages =
            view.listed ? p.choice.cache_row + (size_t)index * p.choice.top_k : p.batch.pages + sequence.first_page;
        int shift = view.listed ? 0 : __ffs(lt_page_keys(p.cache.ratio)) - 1, window_end = window_steps() * kStepKeys;
        first *= kStepKeys, end *= kStepKeys;
#pragma unroll 1
        for (int key = max(first, window_end) + 4 * threadIdx.x; key < end; key += 4 * blockDim.x) {
            unsigned numbers[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int entry = min(key + i - window_end, view.entries - 1);
                numbers[i] = (pages[entry >> shift] << shift) + (entry & ((1 << shift) - 1));
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                keys[key + i - first] = lt_v4_entry(p.cache, numbers[i]);
        }
#pragma unroll 1
        for (int key = first + threadIdx.x; key < min(end, window_end); key += blockDim.x)
            keys[key - first] =
                lt_v4_window_key(p.cache, p.spilled, sequence, position - max(view.window_keys - 1 - key, 0));
    }
};

// Adds steps `first` to `end`, which have been located. Entries are fetched a step ahead.
template <int kTiles>
__device__ __forceinline__ void add_run(Heads<kTiles> &heads, lt_v4_view view, int first, int end) {
    const lt_v4_cache &cache = heads.p.cache;
    const char *const *own = heads.shared.keys + threadIdx.x % 32 / 4;
    int step = first, window_steps = LT_CEIL_DIV(view.window_keys, kStepKeys);
    Keys keys;
#pragma unroll 1
    for (; step < min(window_steps, end); step++, own += kStepKeys) {
        RawWindowKey raw[2];
        raw[0].fetch(cache, own[0]), raw[1].fetch(cache, own[8]);
        raw[0].to_pairs(cache, keys[0]), raw[1].to_pairs(cache, keys[1]);
        heads.add(keys, view.window_keys - step * kStepKeys);
    }
    if (step == end)
        return;
    RawEntry raw[2];
    raw[0].fetch(cache, own[0]), raw[1].fetch(cache, own[8]);
#pragma unroll 1
    for (int left = min(view.entries - (step - window_steps) * kStepKeys, (end - step) * kStepKeys); left > 0;
         left -= kStepKeys) {
        raw[0].to_pairs(keys[0]), raw[1].to_pairs(keys[1]);
        own += kStepKeys;
        if (left > kStepKeys)
            raw[0].fetch(cache, own[0]), raw[1].fetch(cache, own[8]);
        heads.add(keys, left);
    }
}

constexpr int resident_blocks(int tiles) {
    return tiles == 1 ? 3 : 2; // one more would spill registers
}

// The grid's x is the rows and their tiles of heads, and its y the splits.
template <int kTiles>
__global__ __launch_bounds__(32 * kWarps,
                             resident_blocks(kTiles)) void attention_kernel(const __grid_constant__ Job job) {
    __shared__ __align__(16) Shared<kTiles> shared;
    const lt_v4_attention_params &p = job.p;
    pdl_trigger();
    int tiles_each = LT_CEIL_DIV(p.heads, 8 * kTiles), index = blockIdx.x / tiles_each;
    if (p.batch.cache_row[index] < 0)
        return pdl_wait();
    const Row row(job, index);
    int steps = row.window_steps() + LT_CEIL_DIV(row.view.entries, kStepKeys);
    int span = LT_CEIL_DIV(steps, job.merge.splits), first = blockIdx.y * span, end = min(steps, first + span);
    Heads<kTiles> heads{p, shared, index, int(blockIdx.x % tiles_each) * 8 * kTiles};
    pdl_wait();
    if (first >= end) {
        if (int head = heads.first_head + threadIdx.x; threadIdx.x < 8 * kTiles && head < p.heads)
            job.merge.log2_weights[heads.line_of(job.merge, head)] = -INFINITY;
        return;
    }
    heads.start(blockIdx.y == 0);
    row.locate(p, first, min(end, first + kRunSteps), shared.keys);
    heads.rotate_queries();
    while (true) {
        __syncthreads();
        add_run(heads, row.view, first, min(end, first + kRunSteps));
        if ((first += kRunSteps) >= end)
            break;
        Row(job, index).locate(p, first, min(end, first + kRunSteps), shared.keys); // anew, to spare registers
    }
    heads.finish(job.merge);
}

} // namespace

void fp4_entry_attention(Context &ctx, const lt_v4_attention_params &p) {
    int tiles = p.heads > 8 ? 2 : 1, blocks = p.batch.rows * LT_CEIL_DIV(p.heads, 8 * tiles);
    portable::Problem merge{};
    merge.batch = p.batch;
    merge.heads = p.heads;
    merge.value_dim = p.cache.head_dim;
    merge.out = static_cast<bf16 *>(p.out);
    // As many splits as one wave of blocks holds, down to two steps each, or one if multiprocessors are to spare.
    constexpr int kUsualSteps = 40;
    int most = blocks * kUsualSteps <= ctx.multiprocessors ? kUsualSteps : kUsualSteps / 2;
    portable::set_splits(ctx, merge, LT_MIN(resident_blocks(tiles) * ctx.multiprocessors / blocks, most));
    launch(ctx, "v41_attention", tiles == 1 ? attention_kernel<1> : attention_kernel<2>,
           {dim3(blocks, merge.splits), dim3(32 * LT_CEIL_DIV(p.cache.head_dim, kWarpChannels))},
           Job{p, merge, V4Plan::of(ctx).sequence_of});
    portable::merge_splits(ctx, "v41_attention", merge);
}

} // namespace lt
