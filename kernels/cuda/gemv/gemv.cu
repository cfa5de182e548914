// Weight-streaming GEMV for sm90 and up to eight tokens: W16A16, W8A16 or W4A16, dense, batched or over an MoE's
// experts.
//
// A small batch waits mostly for the latency between dependent kernels, during which memory would idle. So a block
// takes whole weight rows and only part of a multiprocessor, and under PDL it starts while earlier kernels still run.
// Its producer warp fills a ring in shared memory at once (producer.cuh). When the activations arrive, only the
// mma.sync (consumer.cuh) and the epilogue (epilogue.cuh) are left. No block waits for another of its grid, so any
// share of the card will do.
#include "kernels/cuda/attention/mla/store.cuh"
#include "kernels/cuda/gemv/consumer.cuh"
#include "kernels/cuda/gemv/epilogue.cuh"
#include "kernels/cuda/gemv/producer.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt::gemv {
namespace {

// kRouterEach is as in route_token. With kStores, the grid's last blocks run mla_store. kMaySum is as in Epilogue.
// The registers let three blocks share a multiprocessor.
template <Mode kMode, int kRouterEach = 0, bool kStores = false, bool kMaySum = false>
__global__ __maxnreg__(64) void gemv_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    if (kStores && blockIdx.x >= job.blocks) {
        if (threadIdx.x < kMlaStoreThreads)
            store_mla_row(job.store, blockIdx.x - job.blocks);
        return;
    }
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (warp == 0 && lane < job.stages) {
        auto &stage = at<StageControl>(Turn{lane}.control(job));
        stage.full.init(32 + 1), stage.empty.init(kWarps);
    } else if (warp == 1 && lane == 0) {
        Control &c = control(job);
        c.x_full.init(1), c.routed.init(job.tokens), c.summed.init(kWarps),
            c.collected.init(LT_CEIL_DIV(job.tokens, 2));
    } else if (warp == kWarps && lane < 2) {
        tma_prefetch_descriptor(&job.values[lane]);
        if (lt_is_4bit(job.part[lane].p.weight.dtype))
            tma_prefetch_descriptor(&job.group_scales[lane]);
    } else if (unsigned piece = threadIdx.x - 64;
               kMode != Mode::kDense && piece < offsetof(Routes, routed) / sizeof(uint4)) {
        reinterpret_cast<uint4 *>(&routes(job))[piece] = {};
    }
    fence_proxy_async();
    __syncthreads();
    if (warp == kWarps)
        return Producer<kMode>(job).run(kMode != Mode::kGateUp || blockIdx.x != job.blocks - 1);
    if (warp > kWarps)
        return Epilogue<kMode, kMaySum>(job).template run<kRouterEach>();
    if (kMode == Mode::kDown && warp < job.tokens)
        read_published_routes(job, warp);
    Consumer<kMode>(job, warp).run();
#endif
}

// ---- The parts ----

lt_gemm_shape shape_of(const Operand &operand, int matrices) {
    lt_gemm_shape shape = lt::shape_of(dense_problem(operand.p));
    shape.matrices = matrices;
    return shape;
}

// Splitting x into FP8 terms pays from about 64 KB of weights for each block. Down's two parts share their sums, so
// both take wgmma or neither.
bool takes_wgmma(const Call &call, const lt_matrix &weight) {
    constexpr size_t kLeastBytes = 8 << 20;
    auto is_coarse_fp8 = [](const lt_matrix &m) { return m.dtype == LT_FP8 && !lt_has_fine_scales(&m); };
    const lt_matrix &first = call.operands[0].p.weight, &second = call.operands[1].p.weight;
    if (call.operands[0].p.rows > 1 || !is_coarse_fp8(weight))
        return false;
    if (call.mode == Mode::kDown)
        return is_coarse_fp8(first) && is_coarse_fp8(second) && first.cols == second.cols;
    return call.mode == Mode::kGateUp || weight.count * matrix_bytes(weight) >= kLeastBytes;
}

Format format_of(const Call &call, const lt_matrix &weight) {
    if (takes_wgmma(call, weight))
        return Format::kFp8OneToken;
    if (lt_is_4bit(weight.dtype))
        return weight.dtype == LT_MXFP4 ? Format::kMxfp4 : Format::kNvfp4;
    return weight.dtype == LT_BF16 ? Format::kBf16 : lt_has_fine_scales(&weight) ? Format::kFineFp8 : Format::kFp8;
}

// A map's dimensions are bytes, rows, the halves of a gated matrix, K blocks and matrices.
bool map_plain(Context &ctx, Part &part, CUtensorMap &values) {
    const lt_matrix &w = part.p.weight;
    unsigned halves = 1 + part.p.gated;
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
bool map_fp4(Context &ctx, Part &part, CUtensorMap &values, CUtensorMap &group_scales) {
    const lt_matrix &w = part.p.weight;
    unsigned halves = 1 + part.p.gated;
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

// The tile's height for one of the experts' parts, or 0 to choose freely.
int expert_tile(const Context &ctx, const Call &call, int part) {
    const Operand &shared = call.operands[0], &routed = call.operands[1];
    bool are_alike = shared.p.weight.dtype == routed.p.weight.dtype;
    if (call.mode == Mode::kGateUp) {
        // Shared experts of a wider type are spread thinly, so that they are done during the top-k.
        if (!are_alike)
            return part == 0 ? 8 : 0;
        return lt_select_gemv_tiling(gpu_of(ctx), shape_of(routed, shared.count + routed.count), 0).tile_n;
    }
    // Down has one tile for all the experts, and a block for each.
    lt_gemm_shape shape = shape_of(routed, 1);
    shape.dtype = lt_is_4bit(shared.p.weight.dtype) ? shared.p.weight.dtype : shape.dtype;
    lt_gemv_tiling tiling = lt_select_gemv_tiling(gpu_of(ctx), shape, 0);
    return tiling.tiles > SplitNorm::kMostBlocks ? LT_GEMV_MAX_TILE_N : tiling.tile_n;
}

bool cut_parts(Context &ctx, const Call &call, Job &job) {
    const Operand *operands = call.operands;
    for (int i = 0; i < 2; i++) {
        Part &part = job.part[i];
        const lt_matrix &weight = operands[i].p.weight;
        int tile_n = call.mode == Mode::kDense ? 0 : expert_tile(ctx, call, i);
        static_cast<Operand &>(part) = operands[i];
        static_cast<lt_gemv_tiling &>(part) =
            lt_select_gemv_tiling(gpu_of(ctx), shape_of(part, LT_MAX(part.count, 1)), tile_n);
        part.format = part.count ? format_of(call, weight) : Format::kAbsent;
        part.k_blocks = weight.cols / lt_gemv_block_k(weight.dtype);
        part.tile_stages = LT_CEIL_DIV(part.k_blocks, part.stage_blocks);
        part.warp_shift = __builtin_ctz(part.warps_n);
        part.inverse_tiles = (uint64_t{1} << 32) / part.tiles + 1;
        if (!(lt_is_4bit(weight.dtype) ? map_fp4(ctx, part, job.values[i], job.group_scales[i])
                                       : map_plain(ctx, part, job.values[i])))
            return false;
    }
    return true;
}

// ---- The blocks ----

// Returns the stages of the busiest block.
int spread_tiles(const Context &ctx, Mode mode, Job &job) {
    const Part *part = job.part;
    int tiles = mode == Mode::kDown ? part[1].tiles : part[0].count * part[0].tiles + part[1].count * part[1].tiles;
    // A block holds the activations of only one matrix of a batched GEMM.
    bool one_each = mode == Mode::kDown || (mode == Mode::kDense && part[0].count > 1);
    job.blocks = one_each ? tiles : std::min({tiles, ctx.multiprocessors, SplitNorm::kMostBlocks});
    int stages = 0;
    for (const Part &p : job.part)
        stages += LT_CEIL_DIV(p.count * p.tiles, job.blocks) * p.tile_stages;
    return stages;
}

void describe_input(const Call &call, Job &job) {
    lt_linear_params &input = job.part[1].p;
    if (call.norm_before.dim)
        input.x = call.norm_before.weighted, input.x_stride = call.norm_before.stride;
    job.x_cols = LT_MAX(input.weight.cols, job.part[0].p.weight.cols);
    job.x_rows = call.mode == Mode::kDown ? job.tokens * call.route.routing.top_k : job.tokens;
    for (const Part &part : job.part) {
        if (part.format == Format::kFp8OneToken) {
            job.row_operands = LT_CEIL_DIV(job.x_cols, kOperandColumns);
        } else if (part.format != Format::kAbsent) {
            job.x_row_bytes = padded_stride(job.x_cols) * sizeof(bf16);
            job.x_copies = input.x_stride == padded_stride(job.x_cols) ? 1 : job.x_rows;
            job.x_copy_bytes = (job.x_rows / job.x_copies - 1) * job.x_row_bytes + job.x_cols * sizeof(bf16);
        }
    }
}

bool has_4bit_experts(Mode mode, const Job &job) {
    return mode != Mode::kDense && lt_is_4bit(job.part[1].p.weight.dtype);
}

// The ring gets what is left of a block's share of shared memory, but no less than streaming needs. A block takes its
// whole share even for a smaller ring, or under PDL a grid would crowd onto the multiprocessors that come free first.
// The share is a half, except with 4-bit experts, whose dequantisation takes longer than their loads: gate_up takes two
// thirds, so that it has one block on a multiprocessor and leaves room for just one of down.
size_t lay_out_shared(const Context &ctx, Mode mode, int all_stages, Job &job) {
    constexpr int kLeastStages = 4, kHalfBytes = 113 << 10, kThirdBytes = 76 << 10;
    int share = !has_4bit_experts(mode, job) ? kHalfBytes
                : mode == Mode::kDown        ? kThirdBytes
                                             : 2 * kHalfBytes - kThirdBytes;
    job.scale_bytes = sizeof(float);
    for (const Part &part : job.part) {
        job.stage_stride = LT_MAX(job.stage_stride, LT_ROUND_UP(part.stage_bytes, 1024));
        job.scale_bytes = lt_has_fine_scales(&part.p.weight) ? sizeof(float4) : job.scale_bytes;
    }
    job.control_stride = sizeof(StageControl) + 32 * job.scale_bytes;
    auto lay_out = [&] {
        job.terms_at = job.stages * job.stage_stride;
        job.term_scales_at = job.terms_at + job.x_rows * job.row_operands * kOperandBytes;
        job.x_at = job.term_scales_at + LT_ROUND_UP(job.x_rows * job.row_operands, 4) * sizeof(float);
        job.stage_controls_at = job.x_at + job.x_rows * job.x_row_bytes;
        job.sums_at = job.stage_controls_at + job.stages * job.control_stride;
        job.control_at = job.sums_at + job.tokens * kSumStride * sizeof(float);
        job.routes_at = job.control_at + sizeof(Control);
        // A wgmma reads 64 rows, even where the last stage ends before.
        return LT_MAX(job.routes_at + int(mode == Mode::kDense ? 0 : sizeof(Routes)), job.terms_at + LT_TILE_BYTES);
    };
    job.stages = LT_MIN(all_stages, 32);
    while (lay_out() > (job.stages > kLeastStages ? share : ctx.max_shared_bytes))
        job.stages--;
    return job.blocks > ctx.multiprocessors ? lay_out() : LT_MAX(lay_out(), share);
}

// Measured on an H200. A kernel that starts takes issue slots from the running one, so it starts late, unless it is
// down, whose weights then arrive while gate_up's last blocks finish.
void pace_loads(Mode mode, int all_stages, Job &job) {
    constexpr int kPrefetchBytes = 32 << 10, kLeadBytes = 16 << 10, kGateUpLeadBytes = 112 << 10;
    int streaming_bytes = (has_4bit_experts(mode, job) ? 40 : 64) << 10;
    int stage_bytes = job.part[mode != Mode::kDense].stage_bytes;
    auto stages_of = [&](int bytes) { return LT_MAX((bytes + stage_bytes / 2) / stage_bytes, 1); };
    bool streams = mode != Mode::kDense || all_stages > job.stages + 1;
    job.window = LT_MIN(stages_of(streams ? streaming_bytes : kPrefetchBytes), job.stages);
    job.lead = stages_of(mode == Mode::kGateUp ? kGateUpLeadBytes : kLeadBytes);
}

// With peers, GEMVs without an all-reduce take the same kernel as those with one, which keeps it in the instruction
// cache. It is a little slower than the kernel that has none.
auto kernel_for(const Context &ctx, const Call &call) {
    int experts = call.route.router.rows;
    if (ctx.peers && call.mode != Mode::kGateUp && !call.store.batch.rows)
        return call.mode == Mode::kDense ? gemv_kernel<Mode::kDense, 0, false, true>
                                         : gemv_kernel<Mode::kDown, 0, false, true>;
    return call.store.batch.rows       ? gemv_kernel<Mode::kDense, 0, true>
           : call.mode == Mode::kDense ? gemv_kernel<Mode::kDense>
           : call.mode == Mode::kDown  ? gemv_kernel<Mode::kDown>
           : experts <= 64             ? gemv_kernel<Mode::kGateUp, 2>
           : experts <= 256            ? gemv_kernel<Mode::kGateUp, 8>
           : experts <= 384            ? gemv_kernel<Mode::kGateUp, 12>
                                       : gemv_kernel<Mode::kGateUp, LT_MAX_EXPERTS / 32>;
}

} // namespace

int launch_gemv(Context &ctx, const Call &call) {
    Job job{};
    job.norm_before = call.norm_before, job.norm_after = call.norm_after;
    job.route = call.route, job.logits = call.logits, job.combined = call.combined, job.store = call.store;
    job.round = call.round;
    if (!cut_parts(ctx, call, job))
        return 0;
    job.tokens = call.operands[0].p.rows;
    describe_input(call, job);
    int all_stages = spread_tiles(ctx, call.mode, job);
    size_t shared_bytes = lay_out_shared(ctx, call.mode, all_stages, job);
    pace_loads(call.mode, all_stages, job);
    dim3 grid(job.blocks + call.store.batch.rows),
        block(kFirstEpilogueThread + 32 * (call.mode == Mode::kGateUp ? job.tokens : LT_CEIL_DIV(job.tokens, 2)));
    launch(ctx, "GEMV", kernel_for(ctx, call), {grid, block, shared_bytes}, job);
    return job.blocks;
}

} // namespace lt::gemv
