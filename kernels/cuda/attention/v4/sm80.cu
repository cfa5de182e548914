// V4's attention for any shape, on every card, from the parts of attention/sm80_paged.cuh. A block takes 32 heads of
// one row through a split of that row's keys.
#include "kernels/cuda/attention/rope.cuh"
#include "kernels/cuda/attention/sm80_paged.cuh"
#include "kernels/cuda/attention/v4/v4.cuh"

namespace lt {
namespace {

using namespace portable;
using L = Layout<LT_V4_MAX_DIM, 0, 2, true>;

struct Job {
    Problem problem;
    lt_v4_attention_params p;
    const lt_sequence *sequence_of;
};

// A warp reads a vector eight values to a lane, in so many passes.
constexpr int kPasses = LT_V4_MAX_DIM / 256;

__device__ __forceinline__ int column_in_pass(int pass) {
    return pass * 256 + threadIdx.x % 32 * 8;
}

// Leaves the normalised and rotated queries where the keys will go.
__device__ void stage_queries(const lt_v4_attention_params &p, int row, const Tile &tile, L::Shared &shared) {
    int dim = p.cache.head_dim, plain = lt_v4_plain_dim(p.cache);
    for (int line = threadIdx.x / 32; line < tile.lines; line += L::kWarps) {
        const bf16 *from = static_cast<const bf16 *>(p.q) + row * p.q_stride + (tile.first_line + line) * dim;
        Eight x[kPasses];
        float squares = 0;
#pragma unroll
        for (int pass = 0; pass < kPasses; pass++) {
            x[pass] = column_in_pass(pass) < dim ? Eight::load(from + column_in_pass(pass)) : Eight{};
            squares += x[pass].dot(x[pass]);
        }
        float inverse_rms = p.skips_norm ? 1 : rsqrtf(warp_sum(squares) / dim + p.eps);
#pragma unroll
        for (int pass = 0; pass < kPasses; pass++) {
            int column = column_in_pass(pass);
            if (column >= plain && column < dim)
                x[pass] = rotate(x[pass], {}, column - plain, 0, true, p.angles + (size_t)row * p.cache.rope_dim);
            (x[pass] * inverse_rms).store(&shared.tokens[line][column]);
        }
    }
}

// One of a row's keys, or null from `end` on.
__device__ const char *locate(const lt_v4_attention_params &p, const lt_sequence &sequence, int row, lt_v4_view view,
                              int key, int end) {
    if (key >= end)
        return nullptr;
    key -= view.window_keys;
    if (key < 0)
        return lt_v4_window_key(p.cache, p.spilled, sequence, p.batch.position[row] + 1 + key);
    int page_keys = lt_page_keys(p.cache.ratio);
    size_t entry = view.listed ? p.choice.cache_row[(size_t)row * p.choice.top_k + key]
                               : p.batch.pages[sequence.first_page + key / page_keys] * page_keys + key % page_keys;
    return p.cache.entries + entry * lt_v4_key_bytes(p.cache);
}

// A warp's keys of one step, in flight while the step before is computed.
struct Keys {
    static constexpr int kCount = kStepTokens / L::kWarps;
    uint4 bits[kCount][kPasses];
    float scale;

    __device__ static bool is_narrow(const lt_v4_cache &cache, int column) {
        return cache.dtype == LT_FP8 && column < lt_v4_plain_dim(cache);
    }

    // Each lane names one of the step's keys.
    __device__ void fetch(const lt_v4_cache &cache, const char *own) {
        int narrow_dim = cache.dtype == LT_FP8 ? lt_v4_plain_dim(cache) : 0;
        scale = own && cache.dtype == LT_FP8 ? *reinterpret_cast<const float *>(own + lt_v4_scale_offset(cache)) : 1;
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            auto key = reinterpret_cast<const char *>(
                __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), threadIdx.x / 32 * kCount + i));
#pragma unroll
            for (int pass = 0; pass < kPasses; pass++) {
                int column = column_in_pass(pass);
                bits[i][pass] = {};
                if (key && column < narrow_dim) {
                    uint2 narrow = *reinterpret_cast<const uint2 *>(key + column);
                    bits[i][pass] = make_uint4(narrow.x, narrow.y, 0, 0);
                } else if (key && column < cache.head_dim) {
                    bits[i][pass] = *reinterpret_cast<const uint4 *>(key + 2 * column - narrow_dim);
                }
            }
        }
    }

    __device__ void deposit(const lt_v4_cache &cache, L::Shared &shared) const {
#pragma unroll
        for (int i = 0; i < kCount; i++)
#pragma unroll
            for (int pass = 0; pass < kPasses; pass++)
                *reinterpret_cast<uint4 *>(&shared.tokens[threadIdx.x / 32 * kCount + i][column_in_pass(pass)]) =
                    is_narrow(cache, column_in_pass(pass)) ? dequantize(bits[i][pass]) : bits[i][pass];
        if (threadIdx.x < kStepTokens)
            shared.scales[threadIdx.x] = scale;
    }
};

__device__ void rotate_back(Accumulator<L> &accumulator, const lt_v4_attention_params &p, int row, int first_channel) {
#pragma unroll
    for (int n = 0; n < L::kWarpValues / 8; n++) {
        int column = first_channel + n * 8 + own_column() - lt_v4_plain_dim(p.cache);
        if (column < 0 || column >= p.cache.rope_dim)
            continue;
        float2 turn = *reinterpret_cast<const float2 *>(p.angles + (size_t)row * p.cache.rope_dim + column);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            float a = accumulator.sums[n][i], b = accumulator.sums[n][i + 1];
            accumulator.sums[n][i] = a * turn.x + b * turn.y, accumulator.sums[n][i + 1] = b * turn.x - a * turn.y;
        }
    }
}

// The grid's x is the tiles, and its z the splits.
__global__ void __launch_bounds__(L::kThreads, 1) v4_kernel(const __grid_constant__ Job job) {
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *reinterpret_cast<L::Shared *>(dynamic_shared);
    const lt_v4_attention_params &p = job.p;
    const Problem &problem = job.problem;
    pdl_trigger_and_wait();
    int tiles_each = LT_CEIL_DIV(p.heads, L::kLines), row = blockIdx.x / tiles_each;
    int first_head = blockIdx.x % tiles_each * L::kLines;
    if (p.batch.cache_row[row] < 0)
        return;
    lt_sequence sequence = job.sequence_of[row];
    lt_v4_view view = lt_v4_view_at(p.cache, p.choice.top_k, p.batch.position[row]);
    int seen = view.window_keys + view.entries;
    int span = max(kMinSplitTokens, LT_ROUND_UP(LT_CEIL_DIV(seen, problem.splits), kStepTokens));
    int begin = blockIdx.z * span, end = min(seen, begin + span), lane = threadIdx.x % 32;
    Keys keys;
    keys.fetch(p.cache, locate(p, sequence, row, view, begin + lane, end));
    const char *next = locate(p, sequence, row, view, begin + kStepTokens + lane, end);

    Tile tile{{0, row, 1, seen - 1, 0}, first_head, min(L::kLines, p.heads - first_head), nullptr};
    int warp = threadIdx.x / 32, first_line = warp / L::kChannelWarps * 16;
    int first_channel = warp % L::kChannelWarps * L::kWarpValues;
    bool has_lines = first_line < tile.lines;
    const Line lines[2] = {Line(problem, tile, first_line + lane / 4), Line(problem, tile, first_line + lane / 4 + 8)};
    stage_queries(p, row, tile, shared);
    __syncthreads();
    Line staged[2] = {lines[0], lines[1]};
    staged[0].head -= first_head, staged[1].head -= first_head;
    QueryFragments<L, L::kWarpValues> queries;
    queries.load({shared.tokens[0], 0, L::kPitch}, staged, first_channel, p.cache.head_dim);

    Accumulator<L> accumulator;
#pragma unroll
    for (int l = 0; l < 2; l++)
        if (blockIdx.z == 0 && lines[l].position >= 0)
            accumulator.peak[l] = p.sinks[lines[l].head] * kLog2e, accumulator.weight[l] = lane % 4 == 0;
    for (int first = begin; first < end; first += kStepTokens) {
        __syncthreads();
        keys.deposit(p.cache, shared);
        __syncthreads();
        keys.fetch(p.cache, next);
        next = locate(p, sequence, row, view, first + 2 * kStepTokens + lane, end);
        Scores scores = {};
        if (has_lines)
            queries.add_scores(scores, shared, first_channel);
        combine_scores<L>(scores, shared, has_lines);
        if (has_lines) {
            accumulator.softmax(scores, problem, shared.scales, lines, first);
            accumulator.add_values(scores, shared, first_channel);
        }
    }
    rotate_back(accumulator, p, row, first_channel);
    accumulator.store(problem, lines, first_channel);
}

} // namespace

void portable_v4_attention(Context &ctx, const lt_v4_attention_params &p) {
    Problem problem{};
    problem.batch = p.batch;
    problem.heads = problem.group = p.heads;
    problem.scale_log2 = p.scale * kLog2e;
    problem.value_dim = p.cache.head_dim;
    problem.out = static_cast<bf16 *>(p.out);
    int tiles = p.batch.rows * LT_CEIL_DIV(p.heads, L::kLines);
    // Unless they see every entry, rows have about as many keys as each other, so one round of blocks is even.
    if (p.cache.ratio == LT_V4_PAGE_TOKENS)
        choose_splits(ctx, problem, tiles, L::kBlocksPerMultiprocessor);
    else
        set_splits(ctx, problem, ctx.multiprocessors * L::kBlocksPerMultiprocessor / tiles);
    launch(ctx, "v4_attention", v4_kernel, {dim3(tiles, 1, problem.splits), L::kThreads, sizeof(L::Shared)},
           Job{problem, p, V4Plan::of(ctx).sequence_of});
    merge_splits(ctx, "v4_attention", problem);
}

} // namespace lt
