// Persistent warp-specialised GEMM for sm90, for prefill: BF16, or FP8 with block scales as in DeepGEMM; dense or
// grouped, with SwiGLU in the epilogue.
//
// A tile is 128 tokens by two blocks of 128 weight rows: neighbours, or gate rows and their up rows. The producer
// warpgroup loads weights by TMA, and two consumer warpgroups issue wgmma on 64 tokens each. A cluster of two takes
// neighbouring M tiles and multicasts the weights, since L2 could not feed them singly.
//
// An MoE layer's gate_up gathers its tokens by cp.async, so no sorted copy of them is made. It applies the routing
// weights and writes the hidden rows sorted by expert, which the down projection loads by TMA and scatters to the
// slots.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/tile_scheduler.cuh"
#include "kernels/cuda/ptx/sm90_cluster.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt {
namespace {

// A step along K is kLine bytes of each row.
constexpr int kSide = 128, kLine = LT_TILE_ROW_BYTES, kBlockBytes = kSide * kLine, kStages = 4, kConsumerWarps = 8;

// No warp is ever this many work items ahead of another in its cluster.
constexpr int kQueueDepth = 8;

struct Job : GemmProblem {
    CUtensorMap weight_map, x_map;
    Fp8Rows x_fp8, out_fp8;
    uint32_t x_row_pieces; // the stride of x, in 16 bytes
    int experts, n_tiles, steps;
    int cluster;    // 1 or 2 blocks
    bool gathers;   // x is gathered by slot
    bool ping_pong; // if ungated; a gated kernel has no registers for it
    unsigned *tickets;
};

// A block's tile.
struct alignas(16) Tile {
    int expert, n_tile;
    int first, size; // tokens, counted within the expert; a size of 0 leaves this block idle
    int sorted_row;  // of the first token, among all experts' rows
    bool exists, multicast;

#if LT_HOPPER
    // Of a routed GEMM. Rows past the size repeat the last.
    __device__ int slot(const Job &job, int row) const {
        return size ? job.routing.slots[expert * job.p.rows + first + min(row, size - 1)] : 0;
    }

    // Within the matrix. A last block without a neighbour is taken twice.
    template <bool kGated>
    __device__ int weight_row(const Job &job, int half) const {
        int rows = job.p.weight.rows;
        return kGated ? n_tile * kSide + half * (rows / 2) : min(2 * n_tile + half, lt_scale_rows(rows) - 1) * kSide;
    }
#endif
};

struct Shared {
    struct alignas(1024) Stage {
        uint8_t x[kBlockBytes], weight[2][kBlockBytes];
    } stage[kStages];
    uint8_t outgoing[kConsumerWarps][16 * kLine];
    struct Scales {
        float x[kSide], weight[2];
    } scales[kStages];
    Tile tile[kStages]; // comes with its first stage, which spares the consumers finding it
    Barrier full[kStages], empty[kStages];
    ExpertTable table;
    int item[kQueueDepth]; // from tickets
    Barrier queued[kQueueDepth];
};

#if LT_HOPPER

// The index of the cluster's work item in a turn. After the first, items are drawn from a counter, since experts' last
// tiles differ in cost and a collective may hold a multiprocessor.
__device__ __forceinline__ int item_in_turn(const Job &job, Shared &shared, int turn) {
    if (turn == 0)
        return blockIdx.x >> (job.cluster - 1);
    shared.queued[(turn - 1) % kQueueDepth].wait((turn - 1) / kQueueDepth);
    return shared.item[(turn - 1) % kQueueDepth];
}

// Queues the work item after this turn's. One thread of each block calls it. Every item draws one ticket, so the last
// leaves the counter at zero.
__device__ __forceinline__ void draw_next_item(const Job &job, Shared &shared, int turn) {
    int &item = shared.item[turn % kQueueDepth];
    Barrier &queued = shared.queued[turn % kQueueDepth];
    if (blockIdx.x & (job.cluster - 1))
        return queued.arrive_expect_tx(sizeof item);
    int next = (gridDim.x >> (job.cluster - 1)) + atomicInc(job.tickets, shared.table.first_item[job.experts] - 1);
    item = next, queued.arrive();
    if (job.cluster > 1)
        st_async(map_shared_rank(&item, 1), __int_as_float(next), map_shared_rank(&queued, 1));
}

// A cluster's work items in one matrix. First come pairs of M tiles, in rasterisation groups that keep their x in L2
// while the weights pass by. An M tile that is left over follows, and there the two blocks take different N tiles.
__device__ __forceinline__ int items_of(const Job &job, int rows) {
    int m_tiles = LT_CEIL_DIV(rows, kSide), shift = job.cluster - 1;
    return (m_tiles >> shift) * job.n_tiles + (m_tiles & shift) * LT_CEIL_DIV(job.n_tiles, 2);
}

__device__ __forceinline__ Tile find_tile(const Job &job, Shared &shared, int turn) {
    constexpr int kGroupPairs = 8;
    int shift = job.cluster - 1, rank = blockIdx.x & shift;
    ExpertTable::Entry entry = shared.table.find(job.experts, item_in_turn(job, shared, turn));
    unsigned m_tiles = LT_CEIL_DIV(entry.rows, kSide), pairs = m_tiles >> shift, m_tile = m_tiles - 1;
    int left_over = entry.item - pairs * job.n_tiles, n_tile = 2 * left_over + rank;
    if (left_over < 0) {
        unsigned group = small_quotient(entry.item, kGroupPairs * job.n_tiles) * kGroupPairs;
        unsigned height = min(pairs - group, kGroupPairs), at = entry.item - group * job.n_tiles;
        n_tile = small_quotient(at, height), m_tile = ((group + at - n_tile * height) << shift) + rank;
    }
    int first = m_tile * kSide, size = entry.rows > 0 && n_tile < job.n_tiles ? min(kSide, entry.rows - first) : 0;
    return {entry.expert, n_tile, first, size, entry.first_row + first, entry.rows > 0, shift && left_over < 0};
}

// ---- The producer ----

__device__ __forceinline__ void issue_tma(const Job &job, const Tile &tile, const int (&weight_row)[2], int step,
                                          Shared::Stage &stage, Barrier &full) {
    full.arrive_expect_tx(tile.size ? (job.gathers ? 2 : 3) * kBlockBytes : 0);
    if (tile.size == 0)
        return;
    if (tile.multicast) {
        int half = blockIdx.x % 2;
        tma_load_2d_multicast(stage.weight[half], &job.weight_map, step * kLine, half ? weight_row[1] : weight_row[0],
                              full);
    } else {
#pragma unroll
        for (int half = 0; half < 2; half++)
            tma_load_2d(stage.weight[half], &job.weight_map, step * kLine, weight_row[half], full);
    }
    if (!job.gathers)
        tma_load_2d(stage.x, &job.x_map, step * kLine, tile.sorted_row, full);
}

// Each thread copies one token's scale. In a gather, eight lanes copy a row, and each warp the rows of its 32 tokens.
template <bool kFp8, bool kGated>
__device__ __forceinline__ void run_producer(const Job &job, Shared &shared) {
    const lt_matrix &weight = job.p.weight;
    int thread = threadIdx.x, warp = __shfl_sync(kAllLanes, thread / 32, 0), first_row = 32 * warp + thread % 32 / 8;
    bool gathers = kGated && job.gathers, copies = kFp8 || gathers;
    if (warp > 0 && !copies)
        return;
    for (int turn = 0, at = 0;; turn++) {
        const Tile tile = find_tile(job, shared, turn);
        int weight_row[2], own_row = gathers ? tile.slot(job, thread) / job.x_divisor : tile.sorted_row + thread;
#pragma unroll
        for (int half = 0; half < 2; half++)
            weight_row[half] = tile.expert * weight.rows + tile.weight_row<kGated>(job, half);
        int scale_at = (tile.expert * lt_scale_rows(weight.rows) + tile.weight_row<kGated>(job, thread % 2) / kSide) *
                       lt_scale_stride(weight.cols);
        uint32_t offset[8];
#pragma unroll
        for (int i = 0; kGated && i < 8; i++)
            offset[i] = __shfl_sync(kAllLanes, own_row, first_row + 4 * i) * job.x_row_pieces + thread % 8;
        shared.empty[at % kStages].wait(at / kStages - 1);
        if (thread == 0)
            shared.tile[at % kStages] = tile;
        __syncwarp();
#pragma unroll 1
        for (int step = 0; step < (tile.exists ? job.steps : 1); step++, at++) {
            int s = at % kStages;
            shared.empty[s].wait(at / kStages - 1);
            if (warp == 0 && elect_one())
                issue_tma(job, tile, weight_row, step, shared.stage[s], shared.full[s]);
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (gathers && first_row + 4 * i < tile.size)
                    cp_async(shared_address(shared.stage[s].x) + lt_plane_offset(first_row + 4 * i, thread % 8 * 16),
                             static_cast<const uint4 *>(job.p.x) + (offset[i] + 8 * step));
            if (kFp8 && thread < tile.size)
                cp_async_4(&shared.scales[s].x[thread], job.x_fp8.scales + (step * job.x_fp8.scale_stride + own_row));
            if (kFp8 && thread >= kWarpgroup - 2 && tile.size)
                cp_async_4(&shared.scales[s].weight[thread % 2], weight.scales + (scale_at + step));
            if (copies)
                shared.full[s].arrive_after_cp_async();
        }
        if (!tile.exists)
            return cp_async_commit(), cp_async_wait<0>();
        if (thread == 0)
            draw_next_item(job, shared, turn);
        __syncwarp();
    }
}

// ---- The mainloops ----

// sum[64 half + 4 j + 2 r + c] is column 8 j + 2 (lane % 4) + c of that half, in the warp's row lane / 4 + 8 r.
using Sums = float[128];

// Named barriers by which the two consumer warpgroups take turns to issue wgmmas (ping-pong). Left alone they fall into
// step, and the tensor cores wait while both scale their sums.
__device__ __forceinline__ void await_turn(int warpgroup) {
    named_barrier_sync(1 + warpgroup, 2 * kWarpgroup);
}

__device__ __forceinline__ void pass_turn(int warpgroup) {
    named_barrier_arrive(2 - warpgroup, 2 * kWarpgroup);
}

// Each step's products leave the tensor cores to be scaled and added in float32, while the other warpgroup's run. The
// first step's go straight to the sums.
__device__ __forceinline__ void mainloop_fp8(const Job &job, Shared &shared, int warp, int at, bool in_turns,
                                             Sums &sum) {
    using Half = float[64];
    int row = 16 * warp + threadIdx.x % 32 / 4;
    auto &halves = reinterpret_cast<Half(&)[2]>(sum);
    // Returns the scales of the thread's two rows.
    auto issue = [&](Half &to, int s, int half) {
        SmemDescriptor x(shared.stage[s].x + warp / 4 * 64 * kLine), weight(shared.stage[s].weight[half]);
        const Shared::Scales &scales = shared.scales[s];
        if (in_turns)
            await_turn(warp / 4);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++)
            wgmma_e4m3(to, x.at(32 * k), weight.at(32 * k), k > 0);
        wgmma_commit();
        if (in_turns)
            pass_turn(warp / 4);
        return float2{scales.x[row] * scales.weight[half], scales.x[row + 8] * scales.weight[half]};
    };
    auto scale_half = [&](Half &half, float2 scale) {
        pin(half);
#pragma unroll
        for (int i = 0; i < 64; i++)
            half[i] *= i / 2 % 2 ? scale.y : scale.x;
        pin(half);
    };
    float2 first[2] = {issue(halves[0], at % kStages, 0), issue(halves[1], at % kStages, 1)};
    wgmma_wait<1>();
    scale_half(halves[0], first[0]);
    wgmma_wait<0>();
    shared.empty[at % kStages].arrive_warp_in_cluster(job.cluster);
    scale_half(halves[1], first[1]);
#pragma unroll 1
    for (int end = at + job.steps; ++at < end;) {
        int s = at % kStages;
        shared.full[s].wait(at / kStages);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Half block;
            float2 scale = issue(block, s, half);
            wgmma_wait<0>();
            pin(block);
            if (half == 1)
                shared.empty[s].arrive_warp_in_cluster(job.cluster);
#pragma unroll
            for (int i = 0; i < 64; i++)
                halves[half][i] += block[i] * (i / 2 % 2 ? scale.y : scale.x);
            pin(sum);
        }
    }
}

// A stage is given back once the next one's wgmmas have been issued.
__device__ __forceinline__ void mainloop_bf16(const Job &job, Shared &shared, int warp, int at, Sums &sum) {
    auto issue = [&](bool add) {
        const Shared::Stage &stage = shared.stage[at % kStages];
        SmemDescriptor x(stage.x + warp / 4 * 64 * kLine), weight(stage.weight);
        shared.full[at % kStages].wait(at / kStages);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++)
            wgmma_bf16(sum, x.at(32 * k), weight.at(32 * k), add || k > 0);
        wgmma_commit();
    };
    int end = at + job.steps;
    issue(false);
#pragma unroll 1
    while (++at < end) {
        issue(true);
        wgmma_wait<1>();
        shared.empty[(at - 1) % kStages].arrive_warp_in_cluster(job.cluster);
    }
    wgmma_wait<0>();
    pin(sum);
    shared.empty[(end - 1) % kStages].arrive_warp_in_cluster(job.cluster);
}

// ---- The epilogue ----

// Takes a warp's 16 rows through shared memory, kLine bytes of each at a time, so that they leave as whole lines.
struct RowWriter {
    uint8_t *staged, *to[4]; // the latter for rows lane / 8 + 4 i
    int rows;

    // Lane i holds the index of row i % 16 in `out`.
    __device__ __forceinline__ RowWriter(uint8_t *staging, void *out, size_t stride_bytes, int out_row, int live_rows)
        : staged(staging), rows(live_rows) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            to[i] = static_cast<uint8_t *>(out) + threadIdx.x % 8 * 16 +
                    __shfl_sync(kAllLanes, out_row, threadIdx.x % 32 / 8 + 4 * i) * stride_bytes;
    }

    // Sends what is staged to byte `at` of the rows, which end `bytes` on.
    __device__ __forceinline__ void flush(int at, int bytes) const {
        int first = threadIdx.x % 32 / 8, byte = threadIdx.x % 8 * 16;
        uint4 value[4];
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++)
            value[i] = *reinterpret_cast<const uint4 *>(staged + lt_plane_offset(first + 4 * i, byte));
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (first + 4 * i < rows && at + byte < bytes)
                *reinterpret_cast<uint4 *>(to[i] + at) = value[i];
    }
};

template <int kColumns>
__device__ __forceinline__ void store_bf16(const Sums &sum, const RowWriter &writer, int columns) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < kColumns; first += kLine / 2) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float *s = sum + first / 2 + 8 * j;
            stmatrix_x4(shared_address(writer.staged) + lt_plane_offset(lane % 16, 32 * j + lane / 16 * 16),
                        pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7]));
        }
        writer.flush(2 * first, 2 * columns);
    }
}

// A gated tile is one scale block of its rows. `scales` is that of the warp's first row.
__device__ __forceinline__ void store_fp8(const Sums &sum, const RowWriter &writer, float *scales, float weight) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int row = lane / 4 + 8 * r;
        float largest = 0;
#pragma unroll
        for (int i = 0; i < 32; i++)
            largest = fmaxf(largest, fabsf(sum[i / 2 * 4 + 2 * r + i % 2]));
        float scale = lt_fp8_scale(warp_max<4>(largest)), inverse = __frcp_rn(scale);
#pragma unroll
        for (int j = 0; j < 16; j++)
            *reinterpret_cast<uint16_t *>(writer.staged + lt_plane_offset(row, 8 * j + lane % 4 * 2)) =
                pack_fp8(sum[4 * j + 2 * r] * inverse, sum[4 * j + 2 * r + 1] * inverse);
        scale *= __shfl_sync(kAllLanes, weight, row);
        if (lane % 4 == 0 && row < writer.rows)
            scales[row] = scale;
    }
    writer.flush(0, kLine);
}

// Lane i holds the slot of the warp's row i % 16, if there is a routing.
template <bool kFp8, bool kGated>
__device__ __forceinline__ void run_epilogue(const Job &job, const Tile &tile, int warp, int slot, Sums &sum,
                                             uint8_t *staging) {
    constexpr int kColumns = kGated ? kSide : 2 * kSide;
    const lt_linear_params &p = job.p;
    int lane = threadIdx.x % 32, column = tile.n_tile * kColumns, columns = (p.weight.rows >> kGated) - column;
    int first_row = tile.sorted_row + 16 * warp, rows = tile.size - 16 * warp;
    int out_row = !kGated && job.routing.count ? slot : first_row + lane % 16;
    if constexpr (kGated) {
        float weight = job.routing.count ? job.routing.weight[slot] : 1;
#pragma unroll
        for (int i = 0; i < 64; i++)
            sum[i] = swiglu(sum[i], sum[64 + i], p.weight.limit);
        if (const Fp8Rows &out = job.out_fp8; kFp8 && out.data)
            return store_fp8(sum, {staging, out.data + column, (size_t)out.cols, out_row, rows},
                             out.scales + tile.n_tile * out.scale_stride + first_row, weight);
        float weights[2] = {__shfl_sync(kAllLanes, weight, lane / 4), __shfl_sync(kAllLanes, weight, lane / 4 + 8)};
#pragma unroll
        for (int i = 0; i < 64; i++)
            sum[i] *= weights[i / 2 % 2];
    } else if (p.bias) {
#pragma unroll
        for (int j = 0; j < kColumns / 8; j++) {
            float2 bias =
                8 * j < columns ? reinterpret_cast<const float2 *>(p.bias + column + 8 * j)[lane % 4] : float2{};
            sum[4 * j] += bias.x, sum[4 * j + 1] += bias.y, sum[4 * j + 2] += bias.x, sum[4 * j + 3] += bias.y;
        }
    }
    store_bf16<kColumns>(
        sum, {staging, static_cast<bf16 *>(p.out) + column, p.out_stride * sizeof(bf16), out_row, rows}, columns);
}

template <bool kFp8, bool kGated>
__device__ __forceinline__ void run_consumer(const Job &job, Shared &shared) {
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32 - 4, 0);
    if (!kGated && job.ping_pong && warp >= 4)
        pass_turn(1);
    for (int at = 0;; at += job.steps) {
        shared.full[at % kStages].wait(at / kStages);
        const Tile tile = shared.tile[at % kStages];
        if (!__shfl_sync(kAllLanes, tile.exists, 0))
            return;
        int size = __shfl_sync(kAllLanes, tile.size, 0);
        if (warp / 4 * 64 >= size) {
            for (int idle = at; idle < at + job.steps; idle++) {
                shared.full[idle % kStages].wait(idle / kStages);
                shared.empty[idle % kStages].arrive_warp_in_cluster(job.cluster);
            }
            continue;
        }
        int slot = job.routing.count ? tile.slot(job, 16 * warp + threadIdx.x % 16) : 0;
        Sums sum;
        if constexpr (kFp8)
            mainloop_fp8(job, shared, warp, at, !kGated && job.ping_pong && size > 64, sum);
        else
            mainloop_bf16(job, shared, warp, at, sum);
        run_epilogue<kFp8, kGated>(job, tile, warp, slot, sum, shared.outgoing[warp]);
    }
}

#endif

template <bool kFp8, bool kGated>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void cooperative_gemm_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    if (threadIdx.x < kStages) {
        shared.full[threadIdx.x].init(kFp8 || job.gathers ? 1 + kWarpgroup : 1);
        shared.empty[threadIdx.x].init(kConsumerWarps * job.cluster);
        fence_proxy_async();
    }
    if (threadIdx.x < kQueueDepth)
        shared.queued[threadIdx.x].init(1), fence_barrier_init();
    if (threadIdx.x == 32)
        tma_prefetch_descriptor(&job.weight_map), tma_prefetch_descriptor(&job.x_map);
    gemm_prologue(job);
    if (threadIdx.x < 32)
        shared.table.fill(
            job.experts, [&](int e) { return job.routing.count ? job.routing.count[e] : job.p.rows; },
            [&](int rows) { return items_of(job, rows); });
    cluster_sync();
    pdl_wait();
    if (threadIdx.x < kWarpgroup) {
        setmaxnreg_dec<56>();
        run_producer<kFp8, kGated>(job, shared);
        cluster_sync();
    } else {
        setmaxnreg_inc<224>();
        run_consumer<kFp8, kGated>(job, shared);
        cluster_sync(); // the other block may still be arriving on this one's barriers
    }
#endif
}

} // namespace

void cooperative_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan, const Fp8Rows &x,
                      const Fp8Rows &out) {
    const lt_linear_params &p = problem.p;
    bool fp8 = p.weight.dtype == LT_FP8, routed = problem.routing.count;
    size_t row_bytes = p.weight.cols * lt_dtype_bytes(p.weight.dtype);
    size_t x_stride = fp8 ? x.cols : p.x_stride * sizeof(bf16);
    Job job{problem, {}, {}, x, out, uint32_t(x_stride / 16)};
    job.p.x = fp8 ? x.data : p.x;
    job.experts = p.weight.count, job.n_tiles = LT_CEIL_DIV(p.weight.rows, 2 * kSide), job.steps = row_bytes / kLine;
    job.cluster = plan.multicast, job.gathers = routed && p.gated;
    size_t x_rows = (size_t)p.rows * (routed && !p.gated ? problem.routing.top_k : 1);
    if (!map_weights(ctx, p.weight, kSide, job.weight_map) ||
        !map_rows(ctx, {job.p.x, row_bytes, x_rows, x_stride}, kSide, job.x_map))
        return;
    auto kernel = fp8 ? (p.gated ? cooperative_gemm_kernel<true, true> : cooperative_gemm_kernel<true, false>)
                      : (p.gated ? cooperative_gemm_kernel<false, true> : cooperative_gemm_kernel<false, false>);
    job.tickets = reinterpret_cast<unsigned *>(ctx.workspace.counters);
    job.ping_pong =
        fp8 && job.steps >= 8; // with a short K, one warpgroup's epilogue had better overlap the other's wgmmas
    unsigned cluster = job.cluster;
    launch(ctx, "cooperative GEMM", kernel,
           {dim3(ctx.multiprocessors / cluster * cluster), 3 * kWarpgroup, sizeof(Shared), cluster}, job);
}

} // namespace lt
