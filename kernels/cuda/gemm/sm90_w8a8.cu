// A resident block takes tiles of 128 picks of one expert by two blocks of 128 weight rows. One warpgroup fetches:
// weights by the copy engine, and the picks' rows one by one, so that no sorted copy of them is ever made. Two
// warpgroups multiply, 64 picks each. In the first product the two blocks are gate and up rows, so a tile yields
// exactly one scale block of the hidden activations, which leave as FP8. Busy experts are taken by pairs of
// blocks that share each fetch of weights, since L2 could not feed them singly.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt {
namespace {

constexpr int kSide = 128, kBlockBytes = kSide * kSide, kStages = 4;

struct Job : GemmProblem {
    CUtensorMap weight_map;
    Fp8Rows x, hidden; // `hidden` takes a gated product's results
    int team;          // blocks in a cluster: 1 or 2
};

struct Shared {
    struct alignas(1024) Stage {
        uint8_t x[kBlockBytes], weight[2][kBlockBytes];
    } stage[kStages];
    uint8_t outgoing[8][16 * 2 * kSide]; // by warp: 16 rows
    struct Scales {
        float x[kSide], weight[2];
    } scales[kStages];
    Barrier full[kStages], empty[kStages];
};

#if LT_HOPPER

template <bool kGated>
struct Tile {
    Group group;
    int column_block;

    bool exists;

    __device__ Tile(const Job &job, int turn) {
        int column_blocks = job.p.weight.rows / (2 * kSide), index = (turn * gridDim.x + blockIdx.x) / job.team;
        int before = blockIdx.x % job.team * kSide;
        group = find_group(job.routing, job.team * kSide, index / column_blocks), column_block = index % column_blocks;
        exists = group.size > 0;
        group.first += min(before, group.size - 1), group.size = min(kSide, group.size - before);
    }
    // Spare rows repeat the last pick.
    __device__ int slot(const Job &job, int row) const { return row_of(job, group, max(0, min(row, group.size - 1))); }
    // Counted in blocks of 128 rows from the first expert's first.
    __device__ int weight_block(const Job &job, int half) const {
        int blocks = job.p.weight.rows / kSide;
        return group.expert * blocks + (kGated ? column_block + half * (blocks / 2) : 2 * column_block + half);
    }
};

template <bool kGated>
__device__ __forceinline__ void run_producer(const Job &job, Shared &shared) {
    int thread = threadIdx.x, warp = __shfl_sync(kAllLanes, thread / 32, 0), cols = job.p.weight.cols, turn = 0;
    for (int index = 0;; index++) {
        Tile<kGated> tile(job, index);
        if (!tile.exists)
            return cp_async_commit(), cp_async_wait<0>();
        // Eight lanes copy a row, and each warp the 32 rows whose scales it copies.
        int own_row = tile.slot(job, thread) / job.x_divisor;
        int first_row = thread / 32 * 32 + thread % 32 / 8, weight_block = tile.weight_block(job, warp % 2);
        uint32_t offset[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            offset[i] = __shfl_sync(kAllLanes, own_row, first_row + 4 * i) * (cols / 16) + thread % 8;
        for (int k = 0; k < cols / kSide; k++, turn++) {
            int s = turn % kStages;
            shared.empty[s].wait(turn / kStages - 1);
            if (warp < 2 && elect_one()) {
                shared.full[s].arrive_expect_tx(kBlockBytes);
                uint8_t *to = shared.stage[s].weight[warp];
                if (job.team == 1)
                    tma_load_2d(to, &job.weight_map, k * kSide, weight_block * kSide, shared.full[s]);
                else if (warp == blockIdx.x % 2)
                    tma_load_2d_multicast(to, &job.weight_map, k * kSide, weight_block * kSide, shared.full[s]);
                cp_async_4(&shared.scales[s].weight[warp],
                           job.p.weight.scales + weight_block * lt_scale_stride(cols) + k);
            }
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (first_row + 4 * i < tile.group.size)
                    cp_async(shared_address(shared.stage[s].x) + lt_plane_offset(first_row + 4 * i, thread % 8 * 16),
                             reinterpret_cast<const uint4 *>(job.x.data) + (offset[i] + 8 * k));
            cp_async_4(&shared.scales[s].x[thread], job.x.scales + k * job.x.scale_stride + own_row);
            shared.full[s].arrive_after_cp_async();
        }
    }
}

// sum[half][4 j + 2 r + c] is column 8 j + 2 (lane % 4) + c of the warp's row lane / 4 + 8 r.
using Sums = float[2][64];

// Sends a warp's 16 staged rows of kPieces x 16 bytes to the rows of their picks. Lane i holds row i % 16's pick.
template <int kPieces>
__device__ __forceinline__ void send_rows(const uint8_t *staged, uint8_t *to, size_t row_bytes, int slot, int rows) {
    int lane = threadIdx.x % 32, piece = lane % kPieces;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPieces / 2; i++) {
        int row = lane / kPieces + i * (32 / kPieces), destination = __shfl_sync(kAllLanes, slot, row);
        uint4 value = reinterpret_cast<const uint4 *>(staged)[row * kPieces + (piece ^ row % 8)];
        if (row < rows)
            reinterpret_cast<uint4 *>(to + destination * row_bytes)[piece] = value;
    }
    __syncwarp();
}

__device__ __forceinline__ void store_hidden(const Job &job, Sums &sum, uint8_t *staged, int block, int slot,
                                             int rows) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int row = lane / 4 + 8 * r, destination = __shfl_sync(kAllLanes, slot, row);
        float largest = 0;
#pragma unroll
        for (int i = 0; i < 32; i++) {
            int at = i / 2 * 4 + 2 * r + i % 2;
            sum[0][at] = swiglu(sum[0][at], sum[1][at], job.p.weight.limit);
            largest = fmaxf(largest, fabsf(sum[0][at]));
        }
        float scale = lt_fp8_scale(warp_max<4>(largest)), inverse = __frcp_rn(scale);
        if (lane % 4 == 0 && row < rows)
            job.hidden.scales[block * job.hidden.scale_stride + destination] = scale;
#pragma unroll
        for (int j = 0; j < 16; j++)
            *reinterpret_cast<uint16_t *>(staged + lt_plane_offset(row, 8 * j + lane % 4 * 2)) =
                pack_fp8(sum[0][4 * j + 2 * r] * inverse, sum[0][4 * j + 2 * r + 1] * inverse);
    }
    send_rows<8>(staged, job.hidden.data + block * kSide, job.p.weight.rows / 2, slot, rows);
}

__device__ __forceinline__ void store_out(const Job &job, Sums &sum, uint8_t *staged, int block, int slot, int rows,
                                          float weight) {
    int lane = threadIdx.x % 32;
    float low = __shfl_sync(kAllLanes, weight, lane / 4), high = __shfl_sync(kAllLanes, weight, lane / 4 + 8);
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const float *s = sum[half] + 8 * j;
            stmatrix_x4(shared_address(staged) + lane % 16 * 256 + ((2 * j + lane / 16) ^ lane % 8) * 16,
                        pack_bf16(s[0] * low, s[1] * low), pack_bf16(s[2] * high, s[3] * high),
                        pack_bf16(s[4] * low, s[5] * low), pack_bf16(s[6] * high, s[7] * high));
        }
        send_rows<16>(staged, reinterpret_cast<uint8_t *>(static_cast<bf16 *>(job.p.out) + (2 * block + half) * kSide),
                      job.p.weight.rows * sizeof(bf16), slot, rows);
    }
}

template <bool kGated>
__device__ __forceinline__ void run_consumer(const Job &job, Shared &shared) {
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32 - 4, 0), lane = threadIdx.x % 32, turn = 0;
    for (int index = 0;; index++) {
        Tile<kGated> tile(job, index);
        if (!tile.exists)
            return;
        int slot = tile.slot(job, 16 * warp + lane % 16), end = turn + job.p.weight.cols / kSide;
        if (warp / 4 * 64 >= tile.group.size) {
            for (; turn < end; turn++)
                shared.full[turn % kStages].wait(turn / kStages),
                    shared.empty[turn % kStages].arrive_warp_in_cluster(job.team);
            continue;
        }
        Sums sum = {};
        for (; turn < end; turn++) {
            int s = turn % kStages;
            shared.full[s].wait(turn / kStages);
            SmemDescriptor x(shared.stage[s].x + warp / 4 * 64 * kSide);
            const Shared::Scales &scales = shared.scales[s];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                SmemDescriptor weight(shared.stage[s].weight[half]);
                float block[64];
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < 4; k++)
                    wgmma_e4m3(block, x.at(32 * k), weight.at(32 * k), k > 0);
                wgmma_commit();
                float scale[2] = {scales.x[16 * warp + lane / 4] * scales.weight[half],
                                  scales.x[16 * warp + lane / 4 + 8] * scales.weight[half]};
                wgmma_wait<0>();
                pin(block);
                if (half == 1)
                    shared.empty[s].arrive_warp_in_cluster(job.team);
#pragma unroll
                for (int i = 0; i < 64; i++)
                    sum[half][i] += block[i] * scale[i / 2 % 2];
                pin(sum[half]);
            }
        }
        int rows = tile.group.size - 16 * warp;
        if (kGated)
            store_hidden(job, sum, shared.outgoing[warp], tile.column_block, slot, rows);
        else
            store_out(job, sum, shared.outgoing[warp], tile.column_block, slot, rows,
                      job.weighted ? job.routing.weight[slot] : 1);
    }
}

#endif

template <bool kGated>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void fp8_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    if (threadIdx.x < kStages) {
        shared.full[threadIdx.x].init(kWarpgroup + 2), shared.empty[threadIdx.x].init(8 * job.team);
        fence_proxy_async();
    }
    cluster_sync();
    pdl_trigger_and_wait();
    if (threadIdx.x < kWarpgroup) {
        setmaxnreg_dec<56>();
        run_producer<kGated>(job, shared);
        cluster_sync();
    } else {
        setmaxnreg_inc<224>();
        run_consumer<kGated>(job, shared);
        cluster_sync(); // the partner may still be arriving on this block's barriers
    }
#endif
}

} // namespace

void w8a8_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan, const Fp8Rows &x,
               const Fp8Rows &hidden) {
    Job job{problem, {}, x, hidden, plan.multicast};
    Shape shape{dim3(ctx.multiprocessors / job.team * job.team), 3 * kWarpgroup, sizeof(Shared), (unsigned)job.team};
    if (map_fp8_blocks(ctx, problem.p.weight, job.weight_map))
        launch(ctx, "FP8 product", problem.p.gated ? fp8_kernel<true> : fp8_kernel<false>, shape, job);
}

} // namespace lt
