// Launches sm80_paged.cuh for GQA and MLA caches, and combines its KV splits.
#include "kernels/cuda/attention/sm80_paged.cuh"

#include "kernels/cuda/attention/gqa/kernels.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {

namespace portable {

namespace {

template <int kHeadDim>
using GroupedLayout = Layout<kHeadDim, kHeadDim, 4, false>;
using LatentLayout = Layout<512, 64, 2, true>;
using SparseLayout = Layout<512, 64, 2, true, true>;

constexpr int kMaxSplits = 64;
constexpr size_t kMaxScratchBytes = 64 << 20;
constexpr int kMergeWarps = 4, kLaneSplits = 8;

// A warp takes one line (x) and some of its channels (y). Each lane has four channels of up to kLaneSplits splits, and
// so many lanes lie side by side that all splits are read at once.
__global__ void __launch_bounds__(kMergeWarps * 32) merge_kernel(const __grid_constant__ Problem p, int side_lanes) {
    int64_t line = blockIdx.x * kMergeWarps + threadIdx.x / 32;
    int lane = threadIdx.x % 32, channel = (blockIdx.y * side_lanes + lane % side_lanes) * 4;
    int first = lane / side_lanes * kLaneSplits;
    const float *log2_weights = p.log2_weights + line * p.splits;
    const float *partial = p.partial + line * p.splits * p.value_dim + min(channel, p.value_dim - 4);
    pdl_trigger_and_wait();
    if (line >= p.batch.rows * p.heads)
        return;
    float weights[kLaneSplits], peak = -INFINITY, total = 0;
    float4 parts[kLaneSplits], sum{};
#pragma unroll
    for (int i = 0; i < kLaneSplits; i++) {
        bool exists = first + i < p.splits;
        weights[i] = exists ? log2_weights[first + i] : -INFINITY;
        parts[i] = exists ? *reinterpret_cast<const float4 *>(partial + (first + i) * p.value_dim) : float4{};
        peak = fmaxf(peak, weights[i]);
    }
    peak = warp_max(peak);
#pragma unroll
    for (int i = 0; i < kLaneSplits; i++) {
        float weight = exp2f(weights[i] - peak);
        float4 part = weights[i] == -INFINITY ? float4{} : parts[i]; // which was never written
        sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
        total += weight;
    }
    for (int step = side_lanes; step < 32; step *= 2) {
        auto add = [&](float &value) { value += __shfl_xor_sync(kAllLanes, value, step); };
        add(sum.x), add(sum.y), add(sum.z), add(sum.w), add(total);
    }
    float inverse = 1 / total;
    if (first == 0 && channel < p.value_dim)
        *reinterpret_cast<uint2 *>(p.out + line * p.value_dim + channel) = {
            pack_bf16(sum.x * inverse, sum.y * inverse), pack_bf16(sum.z * inverse, sum.w * inverse)};
}

size_t split_bytes(int rows, int heads, int value_dim) {
    return sizeof(float) * rows * heads * (value_dim + 1);
}

template <typename L>
void attend(Context &ctx, const char *name, Problem p) {
    const lt_batch &batch = p.batch;
    if (batch.rows == 0 || batch.sequences == 0 || batch.max_sequence_rows == 0)
        return;
    int64_t per_sequence = LT_CEIL_DIV(batch.max_sequence_rows * p.group, L::kLines);
    int64_t regular = per_sequence * batch.sequences, packed = batch.rows * p.group / L::kLines + batch.sequences;
    int64_t tiles = LT_MIN(regular, packed), kv_heads = p.heads / p.group;
    p.tiles_per_sequence = regular <= packed ? static_cast<int>(per_sequence) : 0;
    if (L::kSparse)
        tiles = batch.rows * LT_CEIL_DIV(p.heads, L::kLines);
    choose_splits(ctx, p, tiles * kv_heads, L::kBlocksPerMultiprocessor);
    launch(ctx, name, attention_kernel<L>, {dim3(tiles, kv_heads, p.splits), L::kThreads, sizeof(typename L::Shared)},
           p);
    merge_splits(ctx, name, p);
}

} // namespace

void choose_splits(const Context &ctx, Problem &p, int64_t blocks, int blocks_per_multiprocessor) {
    // Two rounds of blocks even out sequences of different lengths.
    set_splits(ctx, p, 2 * ctx.multiprocessors * blocks_per_multiprocessor / blocks);
}

void set_splits(const Context &ctx, Problem &p, int64_t wanted) {
    int64_t fitting =
        portable_attention_scratch_bytes(ctx, ctx.limits) / split_bytes(p.batch.rows, p.heads, p.value_dim);
    p.splits = static_cast<int>(LT_MAX(1, LT_MIN(LT_MIN(wanted, fitting), kMaxSplits)));
    if (p.splits > 1) {
        p.partial = static_cast<float *>(ctx.workspace.scratch);
        p.log2_weights = p.partial + static_cast<size_t>(p.batch.rows) * p.heads * p.splits * p.value_dim;
    }
}

void merge_splits(Context &ctx, const char *name, const Problem &p) {
    int side_lanes = 32;
    while (32 / side_lanes * kLaneSplits < p.splits)
        side_lanes /= 2;
    dim3 grid(LT_CEIL_DIV(p.batch.rows * p.heads, kMergeWarps), LT_CEIL_DIV(p.value_dim, 4 * side_lanes));
    if (p.splits > 1)
        launch(ctx, name, merge_kernel, {grid, kMergeWarps * 32}, p, side_lanes);
}

} // namespace portable

size_t portable_attention_scratch_bytes(const Context &, const lt_op_limits &limits) {
    using namespace portable;
    return LT_MIN(kMaxScratchBytes, kMaxSplits * split_bytes(limits.rows, limits.heads, limits.value_dim));
}

void portable_gqa_attention(Context &ctx, const lt_gqa_attention_params &params, int fewest_rows) {
    using namespace portable;
    const lt_gqa_cache cache = params.cache;
    Problem p{};
    p.batch = params.batch;
    p.heads = params.heads;
    p.fewest_rows = fewest_rows;
    p.group = params.heads / cache.kv_heads;
    p.scale_log2 = params.scale * kLog2e;
    p.q_rotated = {static_cast<const bf16 *>(params.q), params.q_stride, cache.head_dim};
    p.pages = static_cast<const char *>(cache.pages);
    p.page_bytes = lt_gqa_page_bytes(cache);
    p.head_bytes = lt_gqa_head_bytes(cache);
    p.value_offset = lt_gqa_value_offset(cache);
    p.scale_offset = lt_gqa_scale_offset(cache);
    p.value_dim = p.rotated_dim = cache.head_dim;
    p.fp8 = cache.dtype == LT_FP8;
    p.out = static_cast<bf16 *>(params.out);
    if (cache.head_dim <= 64)
        attend<GroupedLayout<64>>(ctx, "gqa_attention", p);
    else if (cache.head_dim <= 128)
        attend<GroupedLayout<128>>(ctx, "gqa_attention", p);
    else if (cache.head_dim <= 256)
        attend<GroupedLayout<256>>(ctx, "gqa_attention", p);
    else
        fail(ctx, "gqa_attention", "heads wider than 256 are not supported");
}

void portable_mla_attention(Context &ctx, const lt_mla_attention_params &params) {
    using namespace portable;
    const lt_mla_cache cache = params.cache;
    if (cache.latent_dim > LatentLayout::kValueWidth || cache.rope_dim > LatentLayout::kRotatedWidth)
        return fail(ctx, "mla_attention", "latents wider than 512 and rotated keys wider than 64 are not supported");
    Problem p{};
    p.batch = params.batch;
    p.heads = p.group = params.heads;
    p.scale_log2 = params.scale * kLog2e;
    p.q_rotated = {static_cast<const bf16 *>(params.q_rope), params.q_stride, params.q_head_stride};
    p.q_latent = {static_cast<const bf16 *>(params.q_latent), params.heads * cache.latent_dim, cache.latent_dim};
    p.pages = static_cast<const char *>(cache.pages);
    p.page_bytes = lt_mla_page_bytes(cache);
    p.rotated_offset = lt_mla_rope_offset(cache);
    p.scale_offset = lt_mla_scale_offset(cache);
    p.value_dim = cache.latent_dim;
    p.rotated_dim = cache.rope_dim;
    p.fp8 = cache.dtype == LT_FP8;
    p.out = static_cast<bf16 *>(params.out);
    p.choice = params.choice;
    (p.choice.top_k > 0 ? attend<SparseLayout> : attend<LatentLayout>)(ctx, "mla_attention", p);
}

} // namespace lt
