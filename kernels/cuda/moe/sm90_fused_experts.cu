// Fused MoE kernel for sm90: gate_up, SwiGLU and down of all quantised experts in one persistent launch, for decode.
// With few tokens each the experts cost only their bytes, and this streams them without a pause between the GEMMs.
//
// The work is a list of small tiles: every group of an expert's tokens by every few rows of its gate_up matrix, and
// then the same for the down matrices. Blocks take them from an atomic counter (a ticket). In a block, a producer warp
// loads weights by TMA, one warp gathers the tokens' rows, sixteen consumer warps dequantise and issue mma.sync, split
// by rows and along K, and two epilogue warps reduce and store. A down tile's weights are loaded at once, and only its
// activations wait for the group's gate_up tiles. Those have lower tickets, which running blocks hold, so the wait ends
// however few blocks are resident.
#include "kernels/cuda/moe/sm90_fused_experts.cuh"

#include <algorithm>

#include "kernels/cuda/moe/sm90_fused_mma.cuh"

namespace lt {
namespace {

using namespace fused;

#if LT_HOPPER

// The shared experts' gate_up, and then their down.
__device__ __forceinline__ void prefetch_shared(const Job &job) {
    constexpr int kMaxBytes = 24 << 20;
    int at = (threadIdx.x % 32 * gridDim.x + blockIdx.x) * kPrefetchPiece;
    for (int i = job.part[0].weight.count ? 0 : 1; at >= 0 && at < kMaxBytes && i < 4; i += 2)
        at -= LT_ROUND_UP(prefetch_last_matrices(job.part[i].weight, job.routing.shared, at), kPrefetchPiece);
}

// Lists the groups from the last expert down, so that the shared ones come first. The whole block calls it.
template <int kTokens>
__device__ __forceinline__ void list_groups(const Job &job, Control &control) {
    static_assert(LT_MAX_EXPERTS <= 32 * kConsumers);
    int expert = job.routing.experts - 1 - threadIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    int count = expert >= 0 ? job.routing.count[expert] : 0, own = LT_CEIL_DIV(count, kTokens);
    int through = warp_prefix_sum(own);
    if (lane == 31 && warp < kConsumers)
        control.warp_groups[warp] = through;
    __syncthreads();
    int at = __reduce_add_sync(kAllLanes, lane < min(warp, kConsumers) ? control.warp_groups[lane] : 0) + through - own;
    if (expert == job.part[0].first_expert - 1)
        control.shared_groups = at;
    if (expert == 0)
        control.groups = at + own;
    for (uint32_t first = 0; first < count; first += kTokens)
        control.group[at++] = {(uint32_t)expert, min(count - first, (uint32_t)kTokens), first};
    __syncthreads();
}

__device__ __forceinline__ const int32_t *slot_address(const Job &job, PackedGroup group, int token) {
    return job.routing.slots + group.expert * job.rows + group.first + token;
}

// The consumers do this while the first weights are on their way.
__device__ __forceinline__ void cache_first_slots(const Job &job, Control &control) {
#pragma unroll
    for (int i = 0; i < kCachedGroups * kNarrow; i += 32 * kConsumers) {
        int group = (i + threadIdx.x) / kNarrow, token = threadIdx.x % kNarrow;
        if (group < control.groups && token < control.group[group].size)
            control.slot[group][token] = *slot_address(job, control.group[group], token);
    }
    named_barrier_arrive(1, 32 * kConsumers + 32);
}

__device__ __forceinline__ int draw_ticket(const Job &job) {
    return threadIdx.x % 32 == 0 ? atomicAdd(&job.progress->ticket, 1) : 0;
}

__device__ __forceinline__ QueueEntry::Tile find_tile(const Job &job, const Control &control, unsigned ticket) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int first = i % 2 ? control.shared_groups : 0, end = i % 2 ? control.groups : control.shared_groups;
        unsigned row_blocks = job.part[i].row_blocks, tiles = (end - first) * row_blocks;
        if (ticket < tiles) {
            int group = first + ticket / row_blocks;
            return {i, int(ticket % row_blocks), group, control.group[group]};
        }
        ticket -= tiles;
    }
    return {};
}

// This warp shares its scheduler with four busy ones, so everything in its loop is uniform.
__device__ __forceinline__ void load_weights(const Job &job, Pipeline pipe, int ticket) {
    uint64_t policy = cache_policy(true);
    for (;; pipe.turn++, ticket = draw_ticket(job)) {
        QueueEntry::Tile tile = find_tile(job, pipe.control(), __shfl_sync(kAllLanes, ticket, 0));
        if (threadIdx.x % 32 == 0)
            pipe.entry().tile = tile, pipe.control().queued[pipe.turn % kQueueDepth].arrive();
        if (__all_sync(kAllLanes, tile.group_rows.size == 0))
            return;
        const Part &part = job.part[__shfl_sync(kAllLanes, tile.part, 0)];
        unsigned start = (tile.group_rows.expert - part.first_expert) * part.weight.rows, row[2];
        for (int half = 0; half < 2; half++)
            row[half] = __shfl_sync(kAllLanes, start + part.first_row(tile.row_block, half), 0);
#pragma unroll 1
        for (int block = 0; block < part.column_blocks; block += part.stage_blocks, pipe.advance()) {
            pipe.empty().wait(pipe.round - 1);
            if (!elect_one())
                continue;
            pipe.full().arrive_expect_tx(2 * part.half_bytes());
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint8_t *to = pipe.weights() + half * part.half_bytes();
                int block_row = row[half] / LT_SCALE_BLOCK, within = row[half] % LT_SCALE_BLOCK;
                tma_load_4d(to, &part.values, {0, part.scale_bytes ? within / 8 : within, block, block_row},
                            pipe.full(), policy);
                if (part.scale_bytes)
                    tma_load_4d(to + part.stage_blocks * part.value_bytes, &part.scales,
                                {within * row_scale_bytes(part.weight.dtype) / 4, 0, block, block_row}, pipe.full(),
                                policy);
            }
        }
    }
}

// Which of 32 groups are known to have their hidden rows.
struct Readiness {
    int first = 0;
    uint32_t ready = 0;

    __device__ __forceinline__ void await(const Job &job, const Control &control, int group) {
        if (group / 32 * 32 != first)
            first = group / 32 * 32, ready = 0;
        while (!(ready >> group % 32 & 1)) {
            unsigned own = first + threadIdx.x % 32, seen;
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(job.progress->gate_stores + own) : "memory");
            int row_blocks = own < control.shared_groups ? job.part[0].row_blocks : job.part[1].row_blocks;
            ready = __ballot_sync(kAllLanes, seen == kEpilogueWarps * row_blocks);
            __syncwarp();
        }
    }
};

// The last block to need the counters leaves them at zero.
__device__ __forceinline__ void retire(const Job &job, const Control &control) {
    bool last = threadIdx.x % 32 == 0 && atomicInc(&job.progress->blocks_done, gridDim.x - 1) == gridDim.x - 1;
    if (!__any_sync(kAllLanes, last))
        return;
    job.progress->ticket = 0;
    for (int group = threadIdx.x % 32; group < control.groups; group += 32)
        job.progress->gate_stores[group] = 0;
}

// A lane's part in copying FP8's scales into Control::scale: one scale of a half of the tile, or four fine ones.
struct ScaleCopy {
    const float *from;
    int split;
    bool fine;

    __device__ __forceinline__ ScaleCopy(const Part &part, const QueueEntry::Tile &tile)
        : fine(lt_has_fine_scales(&part.weight)) {
        int lane = threadIdx.x % 32, scale_rows = fine ? part.fine_scale_rows() : 1;
        unsigned row =
            (tile.group_rows.expert - part.first_expert) * part.weight.rows + part.first_row(tile.row_block, lane % 2);
        split = lane / 2 >> (31 - __clz(scale_rows));
        from = part.weight.scales +
               (fine ? ((row / LT_FINE_SCALE_BLOCK + (lane / 2 & (scale_rows - 1))) * part.column_blocks + split) * 4
                     : row / LT_SCALE_BLOCK * lt_scale_stride(part.weight.cols) + split);
    }
    __device__ __forceinline__ void copy(float *to, int first_block, int blocks) const {
        if (split < blocks && fine)
            cp_async(shared_address(to + threadIdx.x % 32 * 4), from + 4 * first_block);
        else if (split < blocks)
            cp_async_4(to + threadIdx.x % 32, from + first_block);
    }
};

template <int kTokens>
__device__ __forceinline__ void gather_x(const Job &job, Pipeline pipe) {
    int lane = threadIdx.x % 32;
    Readiness readiness;
    named_barrier_sync(1, 32 * kConsumers + 32);
    for (QueueEntry::Tile tile; (tile = pipe.await_tile()).group_rows.size; pipe.turn++) {
        const Part &part = job.part[tile.part];
        const lt_matrix &weight = part.weight;
        bool fp8 = weight.dtype == LT_FP8;
        int size = __shfl_sync(kAllLanes, tile.group_rows.size, 0);
        const int32_t *listed = slot_address(job, tile.group_rows, lane);
        int block_row =
            ((tile.group_rows.expert - part.first_expert) * weight.rows + part.first_row(tile.row_block, lane % 2)) /
            LT_SCALE_BLOCK;
        bool cached = tile.group < kCachedGroups && lane < kNarrow;
        unsigned slot = lane >= size ? 0 : cached ? pipe.control().slot[tile.group][lane] : *listed;
        if (!part.gated)
            readiness.await(job, pipe.control(), tile.group);
        if (lane < size)
            cp_async_4(pipe.entry().slot + lane, listed),
                cp_async_4(pipe.entry().weight + lane, job.routing.weight + slot);
        if (!fp8 && lane < 2)
            cp_async_4(pipe.entry().block_row + lane, weight.scales + block_row);

        // Eight lanes copy a token's row.
        uint32_t start = part.gated ? slot / job.routing.top_k * (weight.cols / 8) : slot * (job.hidden_stride / 8);
        uint32_t stride = part.x_row_bytes(), place = job.x_offset + lane / 8 * stride + lane % 8 * 16;
        int second = 128 + (fp8 ? (lane & 2 ? -32 : 32) : 0);
        const uint4 *from[kTokens / 4];
#pragma unroll
        for (int i = 0; i < kTokens / 4; i++)
            from[i] = reinterpret_cast<const uint4 *>(part.gated ? job.x : job.hidden) + lane % 8 +
                      __shfl_sync(kAllLanes, start, 4 * i + lane / 8);
        const ScaleCopy scales(part, tile);
#pragma unroll 1
        for (int first = 0; first < part.column_blocks; first += part.stage_blocks, pipe.advance()) {
            int blocks = min(part.stage_blocks, part.column_blocks - first);
            uint32_t to = shared_address(pipe.weights()) + place;
            pipe.empty().wait(pipe.round - 1);
            if (fp8)
                scales.copy(pipe.control().scale[pipe.stage], first, blocks);
#pragma unroll 1
            for (int block = 0; block < blocks; block++, to += 256) {
#pragma unroll
                for (int i = 0; i < kTokens / 4; i++) {
                    if (kTokens > kNarrow && (i == 2 || i == 4) && 4 * i >= size)
                        break;
                    if (4 * i + lane / 8 < size)
                        cp_async(to + 4 * i * stride, from[i]), cp_async(to + 4 * i * stride + second, from[i] + 8);
                    from[i] += 16;
                }
            }
            pipe.full().arrive_after_cp_async();
        }
    }
    retire(job, pipe.control());
}

#endif

// The bound on threads is one on registers, which leaves room for the neighbouring kernels. That is worth more to a
// step than the few spills that it costs wide groups.
template <int kTokens, lt_dtype kOnly = LT_FP8>
__global__ __launch_bounds__(kTokens == kWide ? 896 : 1024, 1) void fused_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    Pipeline pipe{{}, job, memory};
    Control &control = pipe.control();
    int helper = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) - kConsumers;
    pdl_trigger();
    if (threadIdx.x < kQueueDepth) {
        control.queued[threadIdx.x].init(1);
        if (threadIdx.x < kMaxStages)
            control.full[threadIdx.x].init(1 + 32), control.empty[threadIdx.x].init(kConsumers);
        if (threadIdx.x == 0)
            control.sums_full.init(kConsumers), control.sums_empty.init(kEpilogueWarps);
        fence_proxy_async();
    }
    if (const Part &part = job.part[threadIdx.x % 4];
        helper == 0 && threadIdx.x % 32 < (part.scale_bytes ? 8 : 4) && part.row_blocks)
        tma_prefetch_descriptor(threadIdx.x % 32 < 4 ? &part.values : &part.scales);
    if (helper == 1)
        prefetch_shared(job);
    pdl_wait();
    int ticket = helper == 0 ? draw_ticket(job) : 0;
    list_groups<kTokens>(job, control);
    if (helper < 0)
        cache_first_slots(job, control), run_consumer<kTokens, kOnly>(job, pipe);
    else if (helper == 0)
        load_weights(job, pipe, ticket);
    else if (helper == 1)
        gather_x<kTokens>(job, pipe);
    else // these warps are idle until the first tile is done
        job.sinkhorn.finish(blockIdx.x * 32 * kEpilogueWarps + threadIdx.x % (32 * kEpilogueWarps),
                            gridDim.x * 32 * kEpilogueWarps, job.rows),
            run_epilogue(job, pipe);
#endif
}

// `width` is lt_matrix.gated_width of the pair of matrices.
Part make_part(const lt_matrix &weight, int width, lt_fused_tile tile, bool gated, int first_expert) {
    Part part{{}, {}, weight, gated, first_expert};
    if (weight.count == 0)
        return part;
    part.column_blocks = weight.cols / LT_SCALE_BLOCK;
    part.splits = tile.k_splits, part.depth = tile.depth, part.stage_blocks = tile.k_splits * tile.depth;
    part.row_tiles = tile.tile_n / 16;
    part.real_row_tiles = LT_CEIL_DIV(gated && width ? width : weight.rows / 2, 8);
    part.real_groups = LT_CEIL_DIV(!gated && width ? width : weight.cols, 32);
    part.row_blocks = LT_CEIL_DIV(part.real_row_tiles, part.row_tiles);
    part.value_bytes = 8 * part.row_tiles * (weight.dtype == LT_FP8 ? LT_SCALE_BLOCK : kRowValueBytes);
    part.scale_bytes = weight.dtype == LT_FP8 ? 0 : 8 * part.row_tiles * row_scale_bytes(weight.dtype);
    return part;
}

// Every map is [block row][block of columns][line][word], where TMA gives zeros beyond the last block.
bool map_part(Context &ctx, Part &part) {
    const lt_matrix &weight = part.weight;
    size_t block_rows = (size_t)weight.count * weight.rows / LT_SCALE_BLOCK, blocks = part.column_blocks,
           cols = weight.cols;
    unsigned row_tiles = part.row_tiles, box_blocks = part.stage_blocks;
    if (weight.dtype == LT_FP8) {
        TensorMapShape values{weight.data,
                              4,
                              {LT_SCALE_BLOCK / 4, LT_SCALE_BLOCK, blocks, block_rows},
                              {cols, LT_SCALE_BLOCK, LT_SCALE_BLOCK * cols},
                              {LT_SCALE_BLOCK / 4, 8 * row_tiles, box_blocks, 1}};
        return encode_tensor_map(ctx, values, CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_128B, part.values);
    }
    constexpr unsigned kLine = 8 * kRowValueBytes;
    size_t scale_bytes = LT_SCALE_BLOCK * row_scale_bytes(weight.dtype), chunk = kChunkValueBytes + scale_bytes;
    TensorMapShape values{weight.data,
                          4,
                          {kLine / 4, kChunkValueBytes / kLine, blocks, block_rows},
                          {kLine, chunk, blocks * chunk},
                          {kLine / 4, row_tiles, box_blocks, 1}};
    TensorMapShape scales{static_cast<char *>(weight.data) + kChunkValueBytes,
                          4,
                          {scale_bytes / 4, 1, blocks, block_rows},
                          {scale_bytes, chunk, blocks * chunk},
                          {part.scale_bytes / 4u, 1, box_blocks, 1}};
    return encode_tensor_map(ctx, values, CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_NONE, part.values) &&
           encode_tensor_map(ctx, scales, CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_NONE, part.scales);
}

} // namespace

void fused_experts(Context &ctx, const lt_experts_params &p, const lt_moe_plan &plan, const SinkhornWork &sinkhorn) {
    int routed = p.down.count, width = p.gate_up.gated_width, shared_width = p.shared_gate_up.gated_width;
    Job job{{make_part(p.shared_gate_up, shared_width, plan.fused.shared_gate_up, true, routed),
             make_part(p.gate_up, width, plan.fused.gate_up, true, 0),
             make_part(p.shared_down, shared_width, plan.fused.shared_down, false, routed),
             make_part(p.down, width, plan.fused.down, false, 0)},
            p.routing,
            p.rows,
            0,
            static_cast<const bf16 *>(p.x),
            static_cast<bf16 *>(ctx.workspace.scratch),
            static_cast<bf16 *>(p.out),
            std::max(p.down.cols, p.shared_down.count ? p.shared_down.cols : 0),
            reinterpret_cast<Progress *>(ctx.workspace.counters),
            sinkhorn};
    job.capacity = std::min(p.rows, plan.fused.tile_m);
    int x_bytes = 0, sum_bytes = 0;
    for (Part &part : job.part) {
        if (part.weight.count && !map_part(ctx, part))
            return;
        job.x_offset = std::max(job.x_offset, 2 * part.half_bytes());
        x_bytes = std::max(x_bytes, job.capacity * part.x_row_bytes());
        sum_bytes = std::max<int>(sum_bytes, part.splits * job.capacity * part.sum_stride() * sizeof(float));
    }
    job.stage_bytes = LT_ROUND_UP(job.x_offset + x_bytes, 1024);
    job.stages = std::min({kMaxStages, plan.fused.bytes_in_flight / job.x_offset,
                           (ctx.max_shared_bytes - kControlBytes - sum_bytes) / job.stage_bytes});
    size_t shared_bytes = kControlBytes + job.stages * job.stage_bytes + sum_bytes;
    auto kernel = plan.fused.tile_m == kNarrow ? fused_kernel<kNarrow>
                  : p.down.dtype == LT_FP8     ? fused_kernel<kWide, LT_FP8>
                                               : fused_kernel<kWide, LT_NVFP4>;
    launch(ctx, "fused experts", kernel, {dim3(p.rows ? ctx.multiprocessors : 0), kThreads, shared_bytes}, job);
}

} // namespace lt
