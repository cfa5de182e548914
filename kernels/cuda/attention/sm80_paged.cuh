// Paged causal FlashAttention-2 on mma.sync for sm80 and later, over GQA and MLA caches of any supported size.
//
// Either cache has a plane of values, in FP8 or BF16, and a plane of rotated keys in BF16. In a latent cache the values
// are the rest of the key as well, and all heads share them. Query heads that share a KV head are packed into the M
// dimension: a "line" is one (query token, head) pair. A block takes a tile of lines and walks their context 32 tokens
// at a time. Each warp owns 16 lines and at most 128 channels of either plane, which keeps its queries and accumulators
// in registers; warps with the same lines add up their partial scores through shared memory. In sparse attention a tile
// holds one row's lines, and the context is its index list.
#pragma once

#include <cmath>

#include "kernels/cuda/attention/dequant.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt::portable {

constexpr int kStepTokens = 32;
constexpr int kMinSplitTokens = 64;

struct Queries {
    const bf16 *data;
    int64_t row_stride, head_stride;
};

struct Problem {
    lt_batch batch;
    int fewest_rows;  // sequences with fewer, or with more than batch.max_sequence_rows, are left to other kernels
    int heads, group; // query heads: in all, and for each KV head
    float scale_log2;
    Queries q_rotated, q_latent;

    const char *pages;
    int page_bytes, head_bytes;
    int value_offset, rotated_offset, scale_offset; // within a head's part of a page
    int value_dim, rotated_dim;
    bool fp8;
    lt_sparse_indices choice;

    int tiles_per_sequence; // or 0 if the tiles are packed, as find_tile describes
    int splits;
    bf16 *out;           // [rows][heads][value_dim]
    float *partial;      // [rows][heads][splits][value_dim], instead of `out` if there are several splits
    float *log2_weights; // [rows][heads][splits]; -infinity for a split in which the line sees nothing
};

// Sets `splits` and what goes with it, for a kernel with so many blocks in each split.
void choose_splits(const Context &ctx, Problem &p, int64_t blocks, int blocks_per_multiprocessor);
// The same for a given number, or as many as the scratch memory holds.
void set_splits(const Context &, Problem &, int64_t wanted);
void merge_splits(Context &ctx, const char *name, const Problem &p);

// Planes narrower than these widths are padded with zeros.
template <int kValueWidth_, int kRotatedWidth_, int kLineWarps_, bool kLatent_, bool kSparse_ = false>
struct Layout {
    static constexpr int kValueWidth = kValueWidth_, kRotatedWidth = kRotatedWidth_;
    static constexpr bool kLatent = kLatent_, kSparse = kSparse_;
    static constexpr int kChannelWarps = LT_CEIL_DIV(kValueWidth, 128);
    static constexpr int kWarps = kLineWarps_ * kChannelWarps, kThreads = kWarps * 32;
    static constexpr int kBlocksPerMultiprocessor = kWarps > 4 ? 1 : kValueWidth > 64 ? 2 : 3;
    static constexpr int kLines = kLineWarps_ * 16;
    static constexpr int kWarpValues = kValueWidth / kChannelWarps, kWarpRotated = kRotatedWidth / kChannelWarps;
    static constexpr int kPitch = kValueWidth + kRotatedWidth + 8; // the padding spreads ldmatrix over all banks

    struct Shared {
        bf16 tokens[kStepTokens][kPitch]; // values, then rotated keys
        float scales[kStepTokens];
        float4 scores[kChannelWarps > 1 ? kWarps : 1][kStepTokens / 8][32];
    };
};

// ---- Finding the work ----

struct Tile {
    lt_sequence sequence;
    int first_line;        // within the sequence and the KV head
    int lines;             // none for a spare block
    const int32_t *chosen; // the cache rows that stand for the sequence's positions, or null
};

// Makes the tile's row a sequence of its own, no longer than its list.
template <typename L>
__device__ Tile find_row_tile(const Problem &p) {
    __shared__ int first_page;
    int tiles_each = LT_CEIL_DIV(p.heads, L::kLines), row = blockIdx.x / tiles_each;
    if (p.batch.cache_row[row] < 0)
        return {};
    for (int s = threadIdx.x; s < p.batch.sequences; s += L::kThreads)
        if (lt_sequence sequence = p.batch.sequence[s];
            row >= sequence.first_row && row < sequence.first_row + sequence.rows)
            first_page = sequence.first_page;
    __syncthreads();
    int position = p.batch.position[row], top_k = p.choice.top_k, first_line = blockIdx.x % tiles_each * L::kLines;
    return {{0, row, 1, min(position, top_k - 1), first_page},
            first_line,
            min(L::kLines, p.heads - first_line),
            position < top_k ? nullptr : p.choice.cache_row + (size_t)row * top_k};
}

// Packed, sequence s starts at tile s + (the lines before it) / kLines. That wastes at most a tile for each sequence
// and can be looked up without a running sum.
template <typename L>
__device__ Tile find_tile(const Problem &p) {
    __shared__ int owner;
    int tile = gridDim.x - 1 - blockIdx.x; // late lines see the most, so they start first
    Tile found{};
    if (p.tiles_per_sequence > 0) {
        found.sequence = p.batch.sequence[tile / p.tiles_per_sequence];
        found.first_line = tile % p.tiles_per_sequence * L::kLines;
    } else {
        auto first_line = [&](int s) {
            return (tile - s - p.batch.sequence[s].first_row * p.group / L::kLines) * L::kLines;
        };
        bool mine = false;
        for (int s = threadIdx.x; s < p.batch.sequences; s += L::kThreads)
            if (int line = first_line(s); line >= 0 && line < p.batch.sequence[s].rows * p.group) {
                owner = s;
                mine = true;
            }
        if (!__syncthreads_or(mine))
            return found;
        found.sequence = p.batch.sequence[owner];
        found.first_line = first_line(owner);
    }
    if (found.sequence.rows >= p.fewest_rows && found.sequence.rows <= p.batch.max_sequence_rows)
        found.lines = max(0, min(L::kLines, found.sequence.rows * p.group - found.first_line));
    return found;
}

// One of the two lines whose fragments a thread holds.
struct Line {
    int row, head;
    int position; // -1 if the tile has no such line

    __device__ Line(const Problem &p, const Tile &tile, int place) {
        int line = tile.first_line + place, token = line / p.group;
        row = tile.sequence.first_row + token;
        head = blockIdx.y * p.group + line % p.group;
        position = place < tile.lines ? tile.sequence.position + token : -1;
    }
};

// ---- From the cache to shared memory, through registers, where FP8 is dequantised ----

__device__ __forceinline__ uint4 dequantize(uint4 eight) {
    return {e4m3_to_bf16<0, 1>(eight.x), e4m3_to_bf16<2, 3>(eight.x), e4m3_to_bf16<0, 1>(eight.y),
            e4m3_to_bf16<2, 3>(eight.y)};
}

// Where a step's tokens lie. `index` is their page or, in sparse attention, the cache row of this lane's token.
template <typename L>
struct Source {
    int index, position;

    __device__ Source(const Problem &p, const Tile &tile, int step_position, int end)
        : index(0), position(step_position) {
        int own = position + (L::kSparse ? threadIdx.x % 32 : 0);
        if (own >= end)
            return;
        if (L::kSparse && tile.chosen) {
            index = tile.chosen[own];
        } else {
            index = p.batch.pages[tile.sequence.first_page + own / LT_PAGE_TOKENS];
            index = L::kSparse ? index * LT_PAGE_TOKENS + own % LT_PAGE_TOKENS : index;
        }
    }

    // The KV head's part of a token's page, and the token's place there. The whole warp calls it.
    __device__ const char *locate(const Problem &p, int token, int &place) const {
        unsigned cache_row = L::kSparse ? __shfl_sync(kAllLanes, index, token) : 0;
        place = L::kSparse ? cache_row % LT_PAGE_TOKENS : (position & (LT_PAGE_TOKENS - kStepTokens)) + token;
        int64_t page = L::kSparse ? cache_row / LT_PAGE_TOKENS : index;
        return p.pages + page * p.page_bytes + blockIdx.y * p.head_bytes;
    }
};

// A thread's pieces, of eight channels each, of one plane for one step.
template <typename L, int kWidth>
struct Pieces {
    static constexpr int kPerToken = kWidth / 8, kTokensPerPass = L::kThreads / kPerToken;
    static constexpr int kCount = kStepTokens / kTokensPerPass;
    uint4 bits[kCount];

    __device__ static int channel() { return threadIdx.x % kPerToken * 8; }
    __device__ static int token(int i) { return threadIdx.x / kPerToken + i * kTokensPerPass; }

    // Tokens from `live` on may hold anything, so they are replaced by zeros.
    template <int kBytes>
    __device__ void fetch(const Problem &p, const Source<L> &source, int offset, int dim, int live) {
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            int in_page;
            const char *plane = source.locate(p, token(i), in_page) + offset;
            const char *from = plane + (L::kLatent ? lt_plane_offset(in_page, channel() * kBytes)
                                                   : (in_page * dim + channel()) * kBytes);
            bool wanted = token(i) < live && channel() < dim;
            if constexpr (kBytes == 2) {
                bits[i] = wanted ? *reinterpret_cast<const uint4 *>(from) : uint4{};
            } else {
                uint2 narrow = wanted ? *reinterpret_cast<const uint2 *>(from) : uint2{};
                bits[i] = make_uint4(narrow.x, narrow.y, 0, 0);
            }
        }
    }

    __device__ void deposit(typename L::Shared &shared, int first_channel, bool fp8) const {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            *reinterpret_cast<uint4 *>(&shared.tokens[token(i)][first_channel + channel()]) =
                fp8 ? dequantize(bits[i]) : bits[i];
    }
};

// A step's tokens in flight, while the step before is computed.
template <typename L>
struct Fetched {
    Pieces<L, L::kValueWidth> values;
    Pieces<L, L::kRotatedWidth> rotated;
    float scale;

    __device__ void fetch(const Problem &p, const Source<L> &source, int end) {
        int live = min(end - source.position, kStepTokens), place;
        rotated.template fetch<2>(p, source, p.rotated_offset, p.rotated_dim, live);
        scale = 1;
        if (p.fp8) {
            values.template fetch<1>(p, source, p.value_offset, p.value_dim, live);
            const char *head = source.locate(p, threadIdx.x % kStepTokens, place);
            if ((int)threadIdx.x < live)
                scale = reinterpret_cast<const float *>(head + p.scale_offset)[place];
        } else {
            values.template fetch<2>(p, source, p.value_offset, p.value_dim, live);
        }
    }

    __device__ void deposit(const Problem &p, typename L::Shared &shared) const {
        values.deposit(shared, 0, p.fp8);
        rotated.deposit(shared, L::kValueWidth, false);
        if (threadIdx.x < kStepTokens)
            shared.scales[threadIdx.x] = scale;
    }
};

// ---- QK and PV. Of each 16 x 8 result a thread holds two adjacent columns of its first line, then of its second.

using Scores = float[kStepTokens / 8][4];

__device__ __forceinline__ int own_column() {
    return threadIdx.x % 4 * 2;
}

// A warp's 16 queries, over `kChannels` of their channels.
template <typename L, int kChannels>
struct QueryFragments {
    uint32_t pairs[kChannels / 16][4];

    __device__ void load(const Queries &q, const Line (&lines)[2], int first_channel, int dim) {
#pragma unroll
        for (int i = 0; i < kChannels / 4; i++) {
            const Line &line = lines[i % 2];
            int channel = first_channel + i / 2 * 8 + own_column();
            const bf16 *from = q.data + line.row * q.row_stride + line.head * q.head_stride + channel;
            pairs[i / 4][i % 4] = line.position >= 0 && channel < dim ? *reinterpret_cast<const uint32_t *>(from) : 0;
        }
    }

    __device__ void add_scores(Scores &scores, const typename L::Shared &shared, int first_channel) const {
        int lane = threadIdx.x % 32;
        uint32_t origin = shared_address(&shared.tokens[lane / 16 * 8 + lane % 8][first_channel + lane / 8 % 2 * 8]);
#pragma unroll
        for (int k = 0; k < kChannels / 16; k++)
#pragma unroll
            for (int n = 0; n < kStepTokens / 16; n++) {
                uint32_t keys[4];
                ldmatrix_x4(keys, origin + (n * 16 * L::kPitch + k * 16) * sizeof(bf16));
                mma_bf16(scores[2 * n], pairs[k], keys[0], keys[1]);
                mma_bf16(scores[2 * n + 1], pairs[k], keys[2], keys[3]);
            }
    }
};

// Sums the scores of the warps that share lines, in one order, so that all of them get the same result.
template <typename L>
__device__ void combine_scores(Scores &scores, typename L::Shared &shared, bool has_lines) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_warp = warp / L::kChannelWarps * L::kChannelWarps;
    if (has_lines) {
#pragma unroll
        for (int n = 0; n < kStepTokens / 8; n++)
            shared.scores[warp][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }
    __syncthreads();
    if (!has_lines)
        return;
#pragma unroll
    for (int n = 0; n < kStepTokens / 8; n++) {
        scores[n][0] = scores[n][1] = scores[n][2] = scores[n][3] = 0;
#pragma unroll
        for (int other = 0; other < L::kChannelWarps; other++) {
            float4 part = shared.scores[first_warp + other][n][lane];
            scores[n][0] += part.x;
            scores[n][1] += part.y;
            scores[n][2] += part.z;
            scores[n][3] += part.w;
        }
    }
}

// The running softmax and weighted sum of a warp's lines, over its channels of the values.
template <typename L>
struct Accumulator {
    float sums[L::kWarpValues / 8][4] = {};
    float peak[2] = {-1e30F, -1e30F}; // finite, so that a line that has seen nothing makes no NaN
    float weight[2] = {};             // of this thread's columns only

    // Turns scores into probabilities that carry their token's scale.
    __device__ void softmax(Scores &scores, const Problem &p, const float *scales, const Line (&lines)[2],
                            int position) {
#pragma unroll
        for (int l = 0; l < 2; l++) {
            float highest = peak[l];
#pragma unroll
            for (int i = 0; i < kStepTokens / 4; i++) {
                int token = i / 2 * 8 + own_column() + i % 2;
                float &score = scores[i / 2][2 * l + i % 2];
                score *= L::kLatent ? p.scale_log2 * scales[token] : p.scale_log2;
                score = position + token <= lines[l].position ? score : -INFINITY;
                highest = fmaxf(highest, score);
            }
            highest = warp_max<4>(highest);
            float decay = exp2f(peak[l] - highest);
            peak[l] = highest;
            weight[l] *= decay;
#pragma unroll
            for (auto &sum : sums) {
                sum[2 * l] *= decay;
                sum[2 * l + 1] *= decay;
            }
#pragma unroll
            for (int i = 0; i < kStepTokens / 4; i++) {
                float &score = scores[i / 2][2 * l + i % 2];
                float probability = exp2f(score - highest);
                weight[l] += probability;
                score = probability * scales[i / 2 * 8 + own_column() + i % 2];
            }
        }
    }

    __device__ void add_values(const Scores &probabilities, const typename L::Shared &shared, int first_channel) {
        int lane = threadIdx.x % 32;
        uint32_t origin = shared_address(&shared.tokens[lane % 16][first_channel + lane / 16 * 8]);
#pragma unroll
        for (int k = 0; k < kStepTokens / 16; k++) {
            const float *low = probabilities[2 * k], *high = probabilities[2 * k + 1];
            uint32_t pairs[4] = {pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]), pack_bf16(high[0], high[1]),
                                 pack_bf16(high[2], high[3])};
#pragma unroll
            for (int n = 0; n < L::kWarpValues / 16; n++) {
                uint32_t values[4];
                ldmatrix_x4_trans(values, origin + (k * 16 * L::kPitch + n * 16) * sizeof(bf16));
                mma_bf16(sums[2 * n], pairs, values[0], values[1]);
                mma_bf16(sums[2 * n + 1], pairs, values[2], values[3]);
            }
        }
    }

    __device__ void store(const Problem &p, const Line (&lines)[2], int first_channel) const {
        float totals[2] = {warp_sum<4>(weight[0]), warp_sum<4>(weight[1])};
#pragma unroll
        for (int l = 0; l < 2; l++) {
            if (lines[l].position < 0)
                continue;
            int64_t index = (static_cast<int64_t>(lines[l].row) * p.heads + lines[l].head) * p.splits + blockIdx.z;
            if (p.splits > 1 && first_channel + own_column() == 0)
                p.log2_weights[index] = peak[l] + log2f(totals[l]);
            if (p.splits > 1 && totals[l] == 0)
                continue;
            float inverse = 1 / totals[l];
#pragma unroll
            for (int n = 0; n < L::kWarpValues / 8; n++) {
                int channel = first_channel + n * 8 + own_column();
                float2 pair = {sums[n][2 * l] * inverse, sums[n][2 * l + 1] * inverse};
                if (channel < p.value_dim && p.splits > 1)
                    *reinterpret_cast<float2 *>(p.partial + index * p.value_dim + channel) = pair;
                else if (channel < p.value_dim)
                    *reinterpret_cast<uint32_t *>(p.out + index * p.value_dim + channel) = pack_bf16(pair.x, pair.y);
            }
        }
    }
};

// The grid is tiles by KV heads by splits.
template <typename L>
__global__ void __launch_bounds__(L::kThreads, L::kBlocksPerMultiprocessor)
    attention_kernel(const __grid_constant__ Problem p) {
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *reinterpret_cast<typename L::Shared *>(dynamic_shared);
    pdl_trigger_and_wait();
    Tile tile = L::kSparse ? find_row_tile<L>(p) : find_tile<L>(p);
    if (tile.lines == 0)
        return;

    int seen = tile.sequence.position + (tile.first_line + tile.lines - 1) / p.group + 1;
    int span = max(kMinSplitTokens, LT_ROUND_UP(LT_CEIL_DIV(seen, p.splits), kStepTokens));
    int begin = blockIdx.z * span, end = min(seen, begin + span);
    Source<L> first(p, tile, begin, end), next(p, tile, begin + kStepTokens, end);

    int warp = threadIdx.x / 32, first_line = warp / L::kChannelWarps * 16;
    int first_value = warp % L::kChannelWarps * L::kWarpValues;
    int first_rotated = warp % L::kChannelWarps * L::kWarpRotated;
    bool has_lines = first_line < tile.lines;
    int place = first_line + threadIdx.x % 32 / 4;
    const Line lines[2] = {Line(p, tile, place), Line(p, tile, place + 8)};
    QueryFragments<L, L::kWarpRotated> q_rotated;
    QueryFragments<L, L::kWarpValues> q_latent;
    q_rotated.load(p.q_rotated, lines, first_rotated, p.rotated_dim);
    if constexpr (L::kLatent)
        q_latent.load(p.q_latent, lines, first_value, p.value_dim);

    Accumulator<L> accumulator;
    Fetched<L> fetched;
    fetched.fetch(p, first, end);
    for (int position = begin; position < end; position += kStepTokens) {
        __syncthreads();
        fetched.deposit(p, shared);
        __syncthreads();
        if (position + kStepTokens < end)
            fetched.fetch(p, next, end);
        next = Source<L>(p, tile, position + 2 * kStepTokens, end);

        Scores scores = {};
        if (has_lines) {
            q_rotated.add_scores(scores, shared, L::kValueWidth + first_rotated);
            if constexpr (L::kLatent)
                q_latent.add_scores(scores, shared, first_value);
        }
        if constexpr (L::kChannelWarps > 1)
            combine_scores<L>(scores, shared, has_lines);
        if (has_lines) {
            accumulator.softmax(scores, p, shared.scales, lines, position);
            accumulator.add_values(scores, shared, first_value);
        }
    }
    accumulator.store(p, lines, first_value);
}

} // namespace lt::portable
