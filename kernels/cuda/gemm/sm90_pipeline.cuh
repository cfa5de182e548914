// The producer warpgroup and the shared-memory pipeline of sm90_persistent.cu and sm90_w4a8.cu.
//
// A tile is two blocks of 128 weight rows by one group of tokens. One warp loads weights by TMA, running on into the
// next tile and starting before the previous kernel has ended. Two gather the tokens' rows by cp.async. The fourth
// writes each stage's tile coordinates and scales for the consumers.
#pragma once

#include <algorithm>

#include "kernels/cuda/gemm/sm90_dequant.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt::pipeline {

constexpr int kBlock = LT_SCALE_BLOCK, kMaxStages = 10, kMaxTokens = 128;

struct Job : GemmProblem {
    CUtensorMap weight_map; // FP8 only
    int capacity;           // tokens in a group
    int row_blocks, splits, split_blocks, stages, stage_bytes;
    int matrices;             // of a batched GEMM; otherwise 1
    int64_t out_plane_stride; // between the results of splits, or of those matrices
    bool read_once;           // the weights are not worth keeping in L2
    const float *x_scales;    // by row, if x is FP8, whose strides still count pairs of bytes
    int side_bytes;           // of each stage's destinations and scales of x
};

// What the consumers read with each stage.
struct StageInfo {
    struct alignas(16) Tile {
        int size; // of the group; 0 ends the work
        int steps, row_block, plane;
    } tile;
    float scale[2]; // by block row
    int spread[2];  // likewise, of MXFP4's scales
};

struct Control {
    Barrier full[kMaxStages], empty[kMaxStages];
    StageInfo info[kMaxStages];
    alignas(16) uint32_t x_offset[2][8][kMaxTokens / 8]; // the gather warps' own, in 16-byte pieces, by token % 8
};

constexpr int kControlBytes = LT_ROUND_UP(sizeof(Control), 1024);

__host__ __device__ constexpr int block_bytes(lt_dtype type) {
    return type == LT_NVFP4 ? kFp4ChunkBytes : type == LT_MXFP4 ? kMxChunkBytes : kBlock * kBlock;
}

// Divides shared memory into stages, and the work into tiles.
inline Job make_job(const Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan, lt_dtype x_type) {
    const lt_linear_params &p = problem.p;
    int capacity = plan.tile_m;
    Job job{problem};
    job.capacity = capacity;
    job.stage_bytes = 2 * block_bytes(p.weight.dtype) + capacity * kBlock * lt_dtype_bytes(x_type);
    job.side_bytes = capacity * sizeof(Destination) + (x_type == LT_FP8 ? capacity * sizeof(float) : 0);
    job.stages = std::min(kMaxStages, (ctx.max_shared_bytes - kControlBytes) / (job.stage_bytes + job.side_bytes));
    job.row_blocks = LT_CEIL_DIV(p.weight.rows, 2 * kBlock);
    job.splits = plan.k_splits, job.split_blocks = LT_CEIL_DIV(LT_CEIL_DIV(p.weight.cols, kBlock), plan.k_splits);
    job.matrices = problem.routing.count ? 1 : p.weight.count, job.out_plane_stride = p.out_matrix_stride;
    job.read_once = lt_gemm_tokens_per_matrix(shape_of(problem)) <= capacity;
    return job;
}

// One block for each multiprocessor, unless there are fewer tiles.
inline dim3 grid_of(const Context &ctx, const Job &job) {
    return std::min(ctx.multiprocessors,
                    lt_gemm_max_m_tiles(shape_of(job), job.capacity) * job.row_blocks * job.splits);
}

__host__ __device__ inline int shared_bytes(const Job &job) {
    return kControlBytes + job.stages * (job.stage_bytes + job.side_bytes);
}

#if LT_HOPPER

constexpr int kGatherThreads = 64;

// Shared memory is the control block, the stages (two blocks of weights, then planes of x) and what lies beside them.
template <lt_dtype kType_, lt_dtype kXType = LT_BF16>
struct Pipeline : StageCursor {
    static constexpr lt_dtype kType = kType_;
    static constexpr bool kFourBit = kType != LT_FP8, kFp8X = kXType == LT_FP8;
    static constexpr int kBlockBytes = block_bytes(kType);

    const Job &job;
    uint8_t *memory;

    __device__ Control &control() const { return *reinterpret_cast<Control *>(memory); }
    __device__ uint8_t *weights() const { return memory + kControlBytes + stage * job.stage_bytes; }
    __device__ uint8_t *x() const { return weights() + 2 * kBlockBytes; }
    __device__ Destination *destinations() const {
        return reinterpret_cast<Destination *>(memory + kControlBytes + job.stages * job.stage_bytes +
                                               stage * job.side_bytes);
    }
    __device__ float *x_scales() const { return reinterpret_cast<float *>(destinations() + job.capacity); }
    __device__ StageInfo &info() const { return control().info[stage]; }
    __device__ Barrier &full() const { return control().full[stage]; }
    __device__ Barrier &empty() const { return control().empty[stage]; }
    __device__ void advance() { StageCursor::advance(job.stages); }
};

struct Tile {
    Group group;
    int row_block, plane, begin, end; // the last two count blocks of 128 columns

    __device__ Tile(const Job &job, int index) {
        int blocks = LT_CEIL_DIV(job.p.weight.cols, kBlock), planes = job.splits * job.matrices;
        int rest = (unsigned)index / job.row_blocks, nth = planes > 1 ? rest / planes : rest,
            first = nth * job.capacity;
        row_block = index - rest * job.row_blocks, plane = rest - nth * planes;
        begin = job.splits > 1 ? plane * job.split_blocks : 0, end = min(blocks, begin + job.split_blocks);
        group = job.routing.count
                    ? find_group(job.routing, job.capacity, nth)
                    : Group{job.matrices > 1 ? plane : 0, first, max(0, min(job.capacity, job.p.rows - first))};
    }
    __device__ int scale_row(const Job &job, int half) const {
        return group.expert * lt_scale_rows(job.p.weight.rows) + block_row(job, half);
    }
    // A gated tile pairs a block of gate rows with its up rows. An odd block out is taken twice.
    __device__ int block_row(const Job &job, int half) const {
        return job.p.gated ? row_block + half * job.row_blocks
                           : min(2 * row_block + half, lt_scale_rows(job.p.weight.rows) - 1);
    }
};

// This warp shares its scheduler with four busy ones, so it does nothing but ask for weights.
template <typename R>
__device__ __forceinline__ void load_weights(const Job &job, R pipe) {
    const lt_matrix &weight = job.p.weight;
    uint64_t policy = cache_policy(job.read_once);
    for (int index = blockIdx.x;; index += gridDim.x) {
        Tile tile(job, index);
        if (tile.group.size == 0)
            return;
        int start[2]; // a chunk or a row
#pragma unroll
        for (int half = 0; half < 2; half++)
            start[half] = R::kFourBit ? tile.scale_row(job, half) * LT_CEIL_DIV(weight.cols, kBlock)
                                      : tile.group.expert * weight.rows + tile.block_row(job, half) * kBlock;
#pragma unroll 1
        for (int k = tile.begin; k < tile.end; k++, pipe.advance()) {
            pipe.empty().wait(pipe.round - 1);
            if (!elect_one())
                continue;
            pipe.full().arrive_expect_tx(2 * R::kBlockBytes);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint8_t *to = pipe.weights() + half * R::kBlockBytes;
                if (R::kFourBit)
                    tma_load_1d(to,
                                static_cast<const uint8_t *>(weight.data) + (size_t)(start[half] + k) * R::kBlockBytes,
                                R::kBlockBytes, pipe.full(), policy);
                else
                    tma_load_2d(to, &job.weight_map, k * kBlock, start[half], pipe.full(), policy);
            }
        }
    }
}

// A short tile of many tokens waits for these loads, so a warp with the registers makes several at once.
template <int kAtOnce>
__device__ __forceinline__ void write_destinations(const Job &job, const Group &group, Destination *to) {
#pragma unroll 1
    for (int token = threadIdx.x % 32; token < group.size; token += 32 * kAtOnce) {
        Destination own[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            own[i].row = row_of(job, group, min(token + 32 * i, group.size - 1));
#pragma unroll
        for (Destination &destination : own)
            destination.weight = job.weighted ? job.routing.weight[destination.row] : 1;
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            to[token + 32 * i] = own[i];
    }
}

template <typename R>
__device__ __forceinline__ void write_stage_info(const Job &job, R pipe) {
    const lt_matrix &weight = job.p.weight;
    int lane = threadIdx.x % 32;
    for (int index = blockIdx.x;; index += gridDim.x) {
        Tile tile(job, index);
        if (tile.group.size == 0)
            break;
        int steps = tile.end - tile.begin, scale_row = tile.scale_row(job, lane % 2);
        float scale = 0; // in FP8, lane 2 i + half holds that of step i, modulo 16
        int spread = 0;
        if (R::kType == LT_NVFP4)
            scale =
                weight.scales[scale_row] * kFp4Factor * (job.x_rounded ? weight.input_scales[tile.group.expert] : 1);
        if (R::kType == LT_MXFP4)
            scale = MxBlockRow::at(weight, scale_row).factor(), spread = MxBlockRow::at(weight, scale_row).spread;
#pragma unroll 1
        for (int step = 0; step < steps; step++, pipe.advance()) {
            if (!R::kFourBit && step % 16 == 0)
                scale = weight.scales[scale_row * lt_scale_stride(weight.cols) +
                                      min(tile.begin + step + lane / 2, tile.end - 1)] *
                        kFp8Factor;
            pipe.empty().wait(pipe.round - 1);
            StageInfo &info = pipe.info();
            if (lane / 2 == (R::kFourBit ? 0 : step % 16))
                info.scale[lane % 2] = scale;
            if (R::kFp8X && lane < 2)
                info.spread[lane] = spread;
            if (lane == 0)
                info.tile = {tile.group.size, steps, tile.row_block, tile.plane};
            if (step + 1 == steps)
                write_destinations<R::kFp8X ? kMaxTokens / 32 : 1>(job, tile.group, pipe.destinations());
            pipe.full().arrive_warp();
        }
    }
    pipe.empty().wait(pipe.round - 1);
    if (lane == 0) {
        pipe.info().tile.size = 0;
        pipe.full().arrive(), pipe.full().arrive(); // for the weights too
    }
}

// The gather warps set the pace of busy tiles, so they read several offsets at once, and a turn ahead.
template <int kCount>
__device__ __forceinline__ void find_rows(const uint4 *(&start)[kCount], const uint4 *from, const uint32_t *offsets) {
    struct alignas(4 * kCount) Offsets {
        uint32_t of[kCount];
    } loaded = *reinterpret_cast<const Offsets *>(offsets);
#pragma unroll
    for (int i = 0; i < kCount; i++)
        start[i] = from + loaded.of[i];
}

template <typename R>
__device__ __forceinline__ void end_gathering(const R &pipe) {
    pipe.empty().wait(pipe.round - 1);
    pipe.full().arrive_after_cp_async();
    cp_async_commit();
    cp_async_wait<0>();
}

// Eight lanes copy a token's 128 columns. Spare rows repeat the last token.
template <typename R>
__device__ __forceinline__ void gather_x(const Job &job, R pipe) {
    constexpr int kAtOnce = 2;
    int thread = threadIdx.x - 32, piece = thread % 8, first = thread / 8;
    pdl_wait();
    for (int index = blockIdx.x, turn = 0;; index += gridDim.x, turn ^= 1) {
        Tile tile(job, index);
        if (tile.group.size == 0)
            break;
        auto offset = pipe.control().x_offset[turn];
#pragma unroll
        for (int i = 0, token = thread; i < kMaxTokens / kGatherThreads; i++, token += kGatherThreads) {
            uint32_t row = row_of(job, tile.group, min(token, tile.group.size - 1)) / job.x_divisor;
            offset[token % 8][token / 8] =
                row * (uint32_t)(job.p.x_stride / 8) + tile.group.expert * (uint32_t)(job.p.x_matrix_stride / 8);
        }
        named_barrier_sync(1, kGatherThreads);
        int passes = LT_CEIL_DIV(tile.group.size - first, 8);
        int at = 16 * tile.begin + piece, pieces = job.p.weight.cols / 8;
        const uint4 *from = static_cast<const uint4 *>(job.p.x) + at;
        for (int k = tile.begin; k < tile.end; k++, pipe.advance()) {
            uint32_t to = shared_address(pipe.x()) + lt_plane_offset(first, 16 * piece),
                     plane = job.capacity * LT_TILE_ROW_BYTES;
            const uint4 *start[kAtOnce];
            asm("" : "+l"(from)); // cheaper kept than worked out again
            find_rows(start, from, offset[first]);
            pipe.empty().wait(pipe.round - 1);
#pragma unroll 1
            for (int pass = 0; pass < passes; pass += kAtOnce, to += kAtOnce * 8 * LT_TILE_ROW_BYTES) {
#pragma unroll
                for (int i = 0; i < kAtOnce; i++) {
                    uint32_t place = to + i * 8 * LT_TILE_ROW_BYTES;
                    cp_async(place, start[i], at < pieces);
                    cp_async(place + plane, start[i] + 8, at + 8 < pieces);
                }
                find_rows(start, from, &offset[first][(pass + kAtOnce) % (kMaxTokens / 8)]);
            }
            at += 16, from += 16;
            pipe.full().arrive_after_cp_async();
        }
    }
    end_gathering(pipe);
}

// With half the bytes to copy and more registers, these gather warps keep their offsets at hand. Spare rows are left as
// they are. The tokens' scales come with a tile's last stage.
template <typename R>
__device__ __forceinline__ void gather_fp8(const Job &job, R pipe) {
    constexpr int kEachPass = kGatherThreads / 8, kPasses = kMaxTokens / kEachPass;
    int thread = threadIdx.x - 32, lane = thread % 32, first = thread / 8;
    pdl_wait();
    for (int index = blockIdx.x;; index += gridDim.x) {
        Tile tile(job, index);
        if (tile.group.size == 0)
            break;
        // Each lane looks up the rows of its eight's tokens in every eighth pass.
        int row[kPasses / 8];
        uint32_t offset[kPasses];
#pragma unroll
        for (int i = 0; i < kPasses / 8; i++)
            row[i] = row_of(job, tile.group, min(first + (8 * i + lane % 8) * kEachPass, tile.group.size - 1)) /
                     job.x_divisor;
#pragma unroll
        for (int pass = 0; pass < kPasses; pass++)
            offset[pass] = __shfl_sync(kAllLanes, row[pass / 8], pass % 8, 8) * (uint32_t)(job.p.x_stride / 8);
        const uint4 *from = static_cast<const uint4 *>(job.p.x) + lane % 8;
        int size = __shfl_sync(kAllLanes, tile.group.size, 0);
#pragma unroll 1
        for (int left = job.split_blocks; left > 0; left--, from += 8, pipe.advance()) {
            uint32_t to = shared_address(pipe.x()) + lt_plane_offset(first, lane % 8 * 16);
            asm("" : "+l"(from)); // cheaper kept than worked out again
            pipe.empty().wait(pipe.round - 1);
#pragma unroll
            for (int pass = 0; pass < kPasses; pass++) {
                if (pass * kEachPass % 32 == 0 && pass * kEachPass >= size)
                    break;
                cp_async(to + pass * kEachPass * LT_TILE_ROW_BYTES, from + offset[pass]);
            }
            if (left == 1) {
#pragma unroll
                for (int i = 0; i < kPasses / 8; i++)
                    cp_async_4(pipe.x_scales() + first + (8 * i + lane % 8) * kEachPass, job.x_scales + row[i]);
            }
            pipe.full().arrive_after_cp_async();
        }
    }
    end_gathering(pipe);
}

// The whole block calls this. The first warpgroup then goes on to run_producer.
template <typename R>
__device__ __forceinline__ void init_pipeline(const Job &job, const R &pipe, int consumer_warps) {
    if (threadIdx.x < kMaxStages) {
        pipe.control().full[threadIdx.x].init(2 + kGatherThreads);
        pipe.control().empty[threadIdx.x].init(consumer_warps);
        fence_proxy_async();
    }
    if (!R::kFourBit && threadIdx.x == 32)
        tma_prefetch_descriptor(&job.weight_map);
    __syncthreads();
    gemm_prologue(job);
}

template <typename R>
__device__ __forceinline__ void run_producer(const Job &job, const R &pipe) {
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp == 0)
        load_weights(job, pipe);
    else if (warp == 3)
        write_stage_info(job, pipe);
    else if constexpr (R::kFp8X)
        gather_fp8(job, pipe);
    else
        gather_x(job, pipe);
}

// Transposes a warp's 8 x 8 matrix of 16-bit values, of which each lane holds a pair.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

#endif

} // namespace lt::pipeline
