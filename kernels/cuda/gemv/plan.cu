// The GEMV's tiles and tensor maps, the layout of its shared memory, its share of a multiprocessor and the pace of its
// loads. The sizes were measured on an H200.
#include "kernels/cuda/gemv/plan.cuh"

#include "kernels/cuda/gemm/sm90_dequant.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt::gemv {
namespace {

// ---- The parts ----

Format format_of(const lt_matrix &weight) {
    if (lt_is_4bit(weight.dtype))
        return weight.dtype == LT_MXFP4 ? Format::kMxfp4 : Format::kNvfp4;
    return weight.dtype == LT_BF16 ? Format::kBf16 : lt_has_fine_scales(&weight) ? Format::kFineFp8 : Format::kFp8;
}

// A map's dimensions are bytes, rows, the halves of a gated matrix, K blocks and matrices.
bool map_plain(Context &ctx, const lt_matrix &w, Part &part, CUtensorMap &values) {
    unsigned halves = 1 + part.gated;
    size_t row_bytes = w.cols * lt_dtype_bytes(w.dtype), rows = w.rows / halves;
    part.value_bytes = part.stage_bytes = halves * part.stage_blocks * part.tile_n * LT_TILE_ROW_BYTES;
    part.scale_rows = lt_fp8_scale_rows(&w), part.scale_stride = lt_fp8_scale_stride(&w);
    part.scale_shift = __builtin_ctz(lt_fp8_block(&w)), part.scale_step = LT_SCALE_BLOCK / lt_fp8_block(&w);
    return encode_tensor_map(ctx,
                             {w.data,
                              5,
                              {LT_TILE_ROW_BYTES, rows, halves, size_t(part.k_blocks), size_t(w.count)},
                              {row_bytes, rows * row_bytes, LT_TILE_ROW_BYTES, w.rows * row_bytes},
                              {LT_TILE_ROW_BYTES, unsigned(part.tile_n), halves, unsigned(part.stage_blocks), 1}},
                             CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B, values);
}

// In these two maps a row is eight rows of a chunk, and the last dimension counts the block rows of all matrices.
bool map_fp4(Context &ctx, const lt_matrix &w, Part &part, CUtensorMap &values, CUtensorMap &group_scales) {
    unsigned halves = 1 + part.gated;
    size_t chunk_bytes = kChunkValueBytes + LT_SCALE_BLOCK * row_scale_bytes(w.dtype);
    size_t block_rows = lt_scale_rows(w.rows), block_row_bytes = chunk_bytes * part.k_blocks;
    int box_rows = halves * part.stage_blocks * part.tile_n;
    part.value_bytes = box_rows * kRowValueBytes;
    part.stage_bytes = part.value_bytes + box_rows * row_scale_bytes(w.dtype);
    part.scale_rows = block_rows, part.scale_stride = 1, part.scale_shift = __builtin_ctz(LT_SCALE_BLOCK);
    auto map = [&](size_t offset, unsigned row_bytes, CUtensorMap &to) {
        unsigned words = 8 * row_bytes / sizeof(uint32_t);
        return encode_tensor_map(ctx,
                                 {static_cast<char *>(w.data) + offset,
                                  5,
                                  {words, LT_SCALE_BLOCK / 8, halves, size_t(part.k_blocks), w.count * block_rows},
                                  {8 * row_bytes, block_rows / halves * block_row_bytes, chunk_bytes, block_row_bytes},
                                  {words, unsigned(part.tile_n / 8), halves, unsigned(part.stage_blocks), 1}},
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_NONE, to);
    };
    return map(0, kRowValueBytes, values) && map(kChunkValueBytes, row_scale_bytes(w.dtype), group_scales);
}

void select_tilings(const Context &ctx, const Call &call, lt_gemv_tiling (&tilings)[2]) {
    lt_gemm_shape shapes[2];
    for (int i = 0; i < 2; i++) {
        shapes[i] = shape_of(dense_problem(call.operands[i].p));
        shapes[i].matrices = call.operands[i].count;
        shapes[i].layout = call.mode == Mode::kDense ? LT_GEMM_DENSE : LT_GEMM_ROUTED;
    }
    lt_select_gemv_tilings(gpu_of(ctx), shapes, call.fused.norm_after.dim + call.streams_after.dim, tilings);
}

bool describe_part(Context &ctx, const Call &call, int index, const lt_gemv_tiling &tiling, Job &job) {
    const lt_linear_params &p = call.operands[index].p;
    const lt_matrix &w = p.weight;
    Part &part = job.part[index];
    part.matrices = call.operands[index].count, part.first_matrix = call.operands[index].first;
    part.tiles = tiling.tiles, part.tile_n = tiling.tile_n, part.warp_shift = __builtin_ctz(tiling.warps_n);
    part.k_blocks = w.cols / lt_gemv_block_k(w.dtype), part.stage_blocks = tiling.stage_blocks;
    part.tile_stages = LT_CEIL_DIV(part.k_blocks, part.stage_blocks);
    part.inverse_tile_stages = (1u << 20) / part.tile_stages + 1;
    part.inverse_tiles = (uint64_t{1} << 32) / part.tiles + 1;
    part.format = format_of(w), part.gated = p.gated, part.rows = w.rows, part.scales = w.scales, part.limit = w.limit;
    part.out = p.out, part.out_f32 = p.out_f32, part.bias = p.bias;
    part.out_stride = p.out_stride, part.out_matrix_stride = p.out_matrix_stride;
    return part.matrices == 0 ||
           (lt_is_4bit(w.dtype) ? map_fp4(ctx, w, part, job.values[index], job.group_scales[index])
                                : map_plain(ctx, w, part, job.values[index]));
}

// Returns the rows of x.
int describe_input(const Call &call, Job &job) {
    const lt_linear_params &p = call.operands[1].p;
    const SplitNorm &norm = call.fused.norm_before;
    int cols = LT_MAX(p.weight.cols, call.operands[0].p.weight.cols);
    int rows = call.mode == Mode::kDown ? p.rows * call.route.routing.top_k : p.rows;
    job.x = norm.dim ? norm.weighted : static_cast<const bf16 *>(p.x);
    job.x_stride = norm.dim ? norm.stride : p.x_stride, job.x_matrix_stride = p.x_matrix_stride;
    job.x_row_bytes = padded_stride(cols) * sizeof(bf16);
    job.x_copies = job.x_stride == padded_stride(cols) ? 1 : rows;
    job.x_copy_bytes = (rows / job.x_copies - 1) * job.x_row_bytes + cols * sizeof(bf16);
    return rows;
}

// ---- The blocks ----

// Returns the stages of the busiest block, or a few more.
int spread_tiles(const Context &ctx, const Call &call, Job &job) {
    const Part *part = job.part;
    int tiles = part[0].matrices * part[0].tiles + part[1].matrices * part[1].tiles;
    job.norm_after.parts = LT_CEIL_DIV(call.fused.norm_after.dim, part[0].tile_n);
    int least = LT_CEIL_DIV(call.fused.norm_after.dim + call.streams_after.dim, part[0].tile_n);
    // Multiprocessors that would not save a round are left to the small kernels, which crowd there.
    int timed = call.mode == Mode::kGateUp ? part[1].matrices * part[1].tiles : tiles;
    job.blocks = LT_MAX(LT_CEIL_DIV(timed, LT_CEIL_DIV(timed, ctx.multiprocessors)), least);
    if (call.mode == Mode::kDense && part[1].matrices) // their tiles differ in size
        job.blocks = LT_MAX(LT_MIN(tiles, ctx.multiprocessors), least);
    if (call.mode == Mode::kDown)
        job.blocks = part[1].tiles;
    else if (call.mode == Mode::kDense && part[0].matrices > 1)
        job.blocks = tiles; // a block holds the x of only one matrix
    int stages = 0;
    for (const Part &p : job.part)
        stages += LT_CEIL_DIV(p.matrices * p.tiles, job.blocks) * p.tile_stages;
    return stages;
}

// The ring gets what is left of `share`, but no less than streaming needs. If x alone keeps the block from sharing its
// multiprocessor, there is no reason to be sparing.
int lay_out_shared(const Context &ctx, const Call &call, int all_stages, int share, Job &job) {
    constexpr int kLeastStages = 4, kLoneRingBytes = 96 << 10;
    job.scale_bytes = sizeof(float);
    for (const Part &part : job.part) {
        job.stage_stride = LT_MAX(job.stage_stride, LT_ROUND_UP(part.stage_bytes, 1024));
        job.scale_bytes = part.format == Format::kFineFp8 ? sizeof(float4) : job.scale_bytes;
    }
    int x_rows = describe_input(call, job),
        stream_values = call.streams_after.dim ? LT_STREAMS * job.part[0].tile_n : 0;
    auto lay_out = [&] {
        size_t used = sizeof(Control) + job.stages * job.stage_stride;
        auto take = [&](size_t bytes) { return int(std::exchange(used, used + LT_ROUND_UP(bytes, 16))); };
        job.scales_at = take(job.stages * 32 * job.scale_bytes);
        job.x_at = take(x_rows * job.x_row_bytes);
        job.sums_at = take(job.tokens * kSumStride * sizeof(float));
        job.routes_at = take(call.mode == Mode::kDense ? 0 : sizeof(Routes));
        job.streams_at = take(job.tokens * stream_values * sizeof(bf16));
        job.fn_at = take(LT_MHC_NUMBERS * stream_values * sizeof(float));
        return int(used);
    };
    job.stages = LT_MIN(all_stages, kLeastStages);
    int least = LT_MAX(kLeastStages, lay_out() > kLargerShare ? kLoneRingBytes / job.stage_stride : 0);
    job.stages = LT_MIN(all_stages, kMaxStages);
    while (lay_out() > (job.stages > least ? share : ctx.max_shared_bytes))
        job.stages--;
    return lay_out();
}

// Under PDL a grid's blocks go to the multiprocessors that come free first, and two on the same one take twice as long.
// So a block with much to do holds more than half of some resource. Two GEMVs in a row still fit side by side, since
// one holds the shared memory and the other, with warps to spare, the registers. Each takes the whole of its share of
// shared memory, so that the gap that it leaves fits the next.
Shape share_multiprocessor(Context &ctx, const Call &call, int all_stages, Job &job) {
    constexpr int kOverHalfWarps = (32 << 10) / (32 * kRegisters) + 1;
    bool is_exclusive = all_stages > 1 && job.blocks <= ctx.multiprocessors;
    bool holds_memory = call.mode == Mode::kGateUp || ctx.gemv.holds_memory_until != ctx.kernels_launched;
    int share = is_exclusive && holds_memory ? kLargerShare : kSmallerShare;
    int bytes = lay_out_shared(ctx, call, all_stages, share, job);
    job.teams = LT_MIN(job.stages, kTeams);
    job.first_consumer = kFirstEpilogueWarp + (call.mode == Mode::kGateUp ? job.tokens : LT_CEIL_DIV(job.tokens, 2));
    // Down's first consumers read the tokens' routes.
    int consumers = call.streams_after.dim ? kConsumerWarps
                                           : LT_MAX(job.teams * kTeamWarps, call.mode == Mode::kDown ? job.tokens : 0);
    int warps = job.first_consumer + consumers;
    if (is_exclusive && holds_memory)
        ctx.gemv.holds_memory_until = ctx.kernels_launched + 1;
    else if (is_exclusive)
        warps = LT_MAX(warps, kOverHalfWarps);
    return {dim3(job.blocks), dim3(32 * warps), size_t(is_exclusive ? LT_MAX(bytes, share) : bytes)};
}

// Loads beyond what keeps memory busy only lengthen its queues, in which every miss of any kernel then waits. A
// kernel with few weights lets the next one start at once. Down starts early enough to follow gate_up without a pause.
void pace_loads(Mode mode, int all_stages, Job &job) {
    constexpr int kPrefetchBytes = 32 << 10, kLeadBytes = 64 << 10, kGateUpLeadBytes = 112 << 10;
    const Part &last = job.part[job.part[1].matrices > 0];
    auto stages_of = [&](int bytes) { return LT_MAX((bytes + last.stage_bytes / 2) / last.stage_bytes, 1); };
    int streaming_bytes = (mode == Mode::kDense ? 64 : 48) << 10;
    bool streams = mode != Mode::kDense || all_stages > job.stages;
    int lead = stages_of(mode == Mode::kGateUp ? kGateUpLeadBytes : kLeadBytes);
    job.window = LT_MIN(stages_of(streams ? streaming_bytes : kPrefetchBytes), job.stages);
    job.triggers_at_once = mode != Mode::kGateUp && !job.triggers_after_wait && all_stages <= lead;
    job.trigger_tiles = LT_CEIL_DIV(lead, last.tile_stages);
    job.trigger_stage = job.trigger_tiles * last.tile_stages - lead;
}

} // namespace

bool plan_gemv(Context &ctx, const Call &call, Job &job, Shape &shape) {
    job.tokens = call.operands[0].p.rows, job.triggers_after_wait = call.fused.triggers_after_wait;
    job.norm_before = call.fused.norm_before, job.norm_after = call.fused.norm_after, job.streams = call.streams_after;
    job.route = call.route, job.logits = call.logits;
    job.combined = call.combined, job.round = call.round, job.store = call.fused.store,
    job.sinkhorn = call.fused.sinkhorn;
    lt_gemv_tiling tilings[2];
    select_tilings(ctx, call, tilings);
    if (!describe_part(ctx, call, 0, tilings[0], job) || !describe_part(ctx, call, 1, tilings[1], job))
        return false;
    const Part &shared = job.part[0], &routed = job.part[1];
    job.are_parts_alike = shared.format == routed.format && shared.k_blocks == routed.k_blocks;
    int all_stages = spread_tiles(ctx, call, job);
    shape = share_multiprocessor(ctx, call, all_stages, job);
    pace_loads(call.mode, all_stages, job);
    return true;
}

} // namespace lt::gemv
