// Persistent W8A16 and W4A16 GEMM for sm90, dense or grouped, for memory-bound shapes.
//
// Four consumer warpgroups take stages from sm90_pipeline.cuh, dequantise the weights in registers and issue wgmma with
// A and B swapped. The instruction's N follows the tile's token count, so a nearly empty expert costs only its bytes.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/sm90_pipeline.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"

namespace lt {
namespace {

using namespace pipeline;

#if LT_HOPPER

constexpr int kConsumerWarps = 16;

// The two of a tile's 256 rows that a consumer thread holds. Gated, they are a gate row and its up row. Otherwise
// they are spread so that a transposed warp has four neighbouring columns in each lane, without bank conflicts.
struct Rows {
    int row[2];

    // `g` is the thread's place among eight.
    __device__ explicit Rows(bool gated, int g = threadIdx.x % 32 / 4) {
        int warp = threadIdx.x / 32 - 4;
        row[0] = gated ? 8 * warp + g : 16 * warp + g / 2 * 4 + g % 2 + g / 4 * 2;
        row[1] = row[0] ^ (gated ? kBlock : 2);
    }
};

// A thread's weights in one stage.
template <lt_dtype kType>
struct Weights : Fragments<kType> {
    uint32_t value_place[2], scale_place[2];

    __device__ __forceinline__ Weights(const Rows &rows, bool gated) {
        Rows named(gated, this->value_row());
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int chunk = rows.row[r] / kBlock * block_bytes(kType);
            value_place[r] = chunk + this->value_offset(named.row[r] % kBlock);
            scale_place[r] = chunk + kChunkValueBytes + rows.row[r] % kBlock * row_scale_bytes(kType);
            asm("" : "+r"(value_place[r]), "+r"(scale_place[r])); // cheaper kept than worked out again
        }
    }
    __device__ __forceinline__ void load(uint32_t stage) {
#pragma unroll
        for (int r = 0; r < 2; r++)
            Fragments<kType>::load(r, stage + value_place[r], stage + scale_place[r]);
    }
};

template <>
struct Weights<LT_FP8> {
    uint32_t place[2], start[2];

    __device__ __forceinline__ Weights(const Rows &rows, bool)
        : place{(uint32_t)lt_plane_offset(rows.row[0], threadIdx.x % 4 * 2),
                (uint32_t)lt_plane_offset(rows.row[1], threadIdx.x % 4 * 2)} {}
    __device__ __forceinline__ void load(uint32_t stage) { start[0] = stage + place[0], start[1] = stage + place[1]; }
    __device__ __forceinline__ void dequant(int i, uint32_t (&fragments)[2][4]) const {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            uint32_t pair;
            asm volatile("ld.shared.u16 %0, [%1];"
                         : "=r"(pair)
                         : "r"((start[j % 2] ^ (2 * i + j / 4) * 16) + j / 2 % 2 * 8));
            fragments[j / 4][j % 4] = dequant_fp8<0>(pair);
        }
    }
};

// With very few tokens, warps are better off on their own, with no waiting for the rest of their warpgroup.
template <lt_dtype kType>
__device__ __forceinline__ void multiply_by_warp(const Pipeline<kType> &pipe, Weights<kType> &weights,
                                                 float (&sum)[4]) {
    int lane = threadIdx.x % 32;
    uint32_t x = shared_address(pipe.x()) + lt_plane_offset(lane % 8, lane / 8 * 16);
    weights.load(shared_address(pipe.weights()));
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t fragments[2][4], b[4];
        weights.dequant(i, fragments);
        ldmatrix_x4(b, (x ^ i % 2 * 64) + i / 2 * pipe.job.capacity * LT_TILE_ROW_BYTES);
        mma_bf16(sum, fragments[0], b[0], b[1]), mma_bf16(sum, fragments[1], b[2], b[3]);
    }
}

template <lt_dtype kType, int kTokens>
__device__ __forceinline__ void multiply_by_warpgroup(const Pipeline<kType> &pipe, Weights<kType> &weights,
                                                      float (&sum)[kTokens / 2], bool add) {
    constexpr int kAhead =
        kTokens * (kType == LT_FP8 ? 2 : 1) == kMaxTokens ? 1 : 4; // as many sets as the registers hold
    weights.load(shared_address(pipe.weights()));
    SmemDescriptor planes[2] = {SmemDescriptor(pipe.x()),
                                SmemDescriptor(pipe.x() + pipe.job.capacity * LT_TILE_ROW_BYTES)};
    uint32_t fragments[kAhead][2][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (i >= kAhead)
            wgmma_wait<kAhead - 1>();
        weights.dequant(i, fragments[i % kAhead]);
        wgmma_fence();
        wgmma_bf16(sum, fragments[i % kAhead][0], planes[i / 2].at(i % 2 * 64), add || i > 0);
        wgmma_bf16(sum, fragments[i % kAhead][1], planes[i / 2].at(i % 2 * 64 + 32), true);
        wgmma_commit();
    }
    wgmma_wait<0>();
    pin(sum);
}

// sum[4 j + 2 r + c] is the thread's row r for token 8 j + 2 (lane % 4) + c.
template <int kTokens>
__device__ __forceinline__ void store_tile(const Job &job, StageInfo::Tile info, const Destination *destination,
                                           const Rows &rows, const float (&sum)[kTokens / 2]) {
    const lt_linear_params &p = job.p;
    int warp = threadIdx.x / 32 - 4, g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    int64_t plane = info.plane * job.out_plane_stride;
    auto out = [&](int token, int column) {
        return static_cast<bf16 *>(p.out) + plane + destination[token].row * p.out_stride + column;
    };
    if (p.gated) {
#pragma unroll
        for (int j = 0; j < kTokens / 8 && 8 * j < info.size; j++) {
            const float *s = sum + 4 * j;
            uint32_t pair =
                transposed(pack_bf16(swiglu(s[0], s[2], p.weight.limit), swiglu(s[1], s[3], p.weight.limit)));
            if (8 * j + g < info.size)
                *reinterpret_cast<uint32_t *>(out(8 * j + g, info.row_block * kBlock + 8 * warp + 2 * quad)) = pair;
        }
    } else if (!p.out_f32 && !p.bias && p.weight.rows % 4 == 0) {
        int column = info.row_block * 2 * kBlock + 16 * warp + 4 * quad;
#pragma unroll
        for (int j = 0; j < kTokens / 8 && 8 * j < info.size; j++) {
            const float *s = sum + 4 * j;
            float a = destination[8 * j + 2 * quad].weight, b = destination[8 * j + 2 * quad + 1].weight;
            uint32_t low = transposed(pack_bf16(s[0] * a, s[1] * b)), high = transposed(pack_bf16(s[2] * a, s[3] * b));
            if (8 * j + g < info.size && column < p.weight.rows)
                *reinterpret_cast<uint2 *>(out(8 * j + g, column)) = quad < 2 ? uint2{low, high} : uint2{high, low};
        }
    } else {
        // One loop serves every token, so the sums move down through the registers that it reads.
        float rest[kTokens / 2];
#pragma unroll
        for (int i = 0; i < kTokens / 2; i++)
            rest[i] = sum[i];
#pragma unroll 1
        for (int first = 2 * quad; first < info.size; first += 8) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int column = info.row_block * 2 * kBlock + rows.row[i / 2];
                Destination to = destination[first + i % 2];
                if (first + i % 2 < info.size && column < p.weight.rows)
                    store_one(p, plane + to.row * p.out_stride, column, rest[i] * to.weight);
            }
#pragma unroll
            for (int i = 4; i < kTokens / 2; i++)
                rest[i - 4] = rest[i];
        }
    }
}

// The tile's first stage is full.
template <lt_dtype kType, int kTokens>
__device__ __forceinline__ void multiply_tile(const Job &job, Pipeline<kType> &pipe, const Rows &rows) {
    constexpr bool kFourBit = kType != LT_FP8;
    Weights<kType> weights(rows, job.p.gated);
    float sum[kTokens / 2] = {};
    pin(sum);
#pragma unroll 1
    for (int left = __shfl_sync(kAllLanes, pipe.info().tile.steps, 0); left > 0; left--) {
        pipe.full().wait(pipe.round);
        if constexpr (kFourBit) {
            if constexpr (kTokens == 8)
                multiply_by_warp(pipe, weights, sum);
            else
                multiply_by_warpgroup<kType, kTokens>(pipe, weights, sum, true);
        } else {
            float block[kTokens / 2] = {};
            if constexpr (kTokens == 8)
                multiply_by_warp(pipe, weights, block);
            else
                multiply_by_warpgroup<kType, kTokens>(pipe, weights, block, false);
            float scale[2] = {pipe.info().scale[rows.row[0] / kBlock], pipe.info().scale[rows.row[1] / kBlock]};
#pragma unroll
            for (int i = 0; i < kTokens / 2; i++)
                sum[i] += block[i] * scale[i / 2 % 2];
        }
        if (left > 1)
            pipe.empty().arrive_warp(), pipe.advance();
    }
    if constexpr (kFourBit) {
        float scale[2] = {pipe.info().scale[rows.row[0] / kBlock], pipe.info().scale[rows.row[1] / kBlock]};
#pragma unroll
        for (int i = 0; i < kTokens / 2; i++)
            sum[i] *= scale[i / 2 % 2];
    }
    store_tile<kTokens>(job, pipe.info().tile, pipe.destinations(), rows, sum);
    pipe.empty().arrive_warp();
    pipe.advance();
}

template <lt_dtype kType>
__device__ __forceinline__ void run_consumer(const Job &job, Pipeline<kType> pipe) {
    Rows rows(job.p.gated);
    for (;;) {
        pipe.full().wait(pipe.round);
        int size = __shfl_sync(kAllLanes, pipe.info().tile.size, 0);
        if (size == 0)
            return;
        if (size <= 8)
            multiply_tile<kType, 8>(job, pipe, rows);
        else if (size <= 16)
            multiply_tile<kType, 16>(job, pipe, rows);
        else if (size <= 32)
            multiply_tile<kType, 32>(job, pipe, rows);
        else if (size <= 64 || kType == LT_FP8)
            multiply_tile<kType, 64>(job, pipe, rows);
        else if constexpr (kType != LT_FP8)
            multiply_tile<kType, kMaxTokens>(job, pipe, rows);
    }
}

#endif

template <lt_dtype kType>
__global__ __launch_bounds__(5 * kWarpgroup, 1) void persistent_gemm_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    Pipeline<kType> pipe{{}, job, memory};
    init_pipeline(job, pipe, kConsumerWarps);
    if (threadIdx.x < kWarpgroup) {
        setmaxnreg_dec<32>();
        run_producer(job, pipe);
    } else {
        setmaxnreg_inc<112>();
        run_consumer(job, pipe);
    }
#endif
}

// Adds up [splits][rows][weight.rows] partial sums, four columns to a thread.
__global__ void reduce_splits_kernel(lt_linear_params p, const float4 *partials, int splits) {
    pdl_trigger_and_wait();
    int fours = p.weight.rows / 4, width = fours >> p.gated, at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= width)
        return;
    float sum[2][4] = {};
#pragma unroll 8
    for (int s = 0; s < splits; s++) {
        for (int half = 0; half < 2; half++) {
            float4 part = half <= p.gated ? partials[(s * p.rows + blockIdx.y) * fours + half * width + at] : float4{};
            sum[half][0] += part.x, sum[half][1] += part.y, sum[half][2] += part.z, sum[half][3] += part.w;
        }
    }
    for (int i = 0; i < 4; i++)
        store_one(p, blockIdx.y * p.out_stride, 4 * at + i,
                  p.gated ? swiglu(sum[0][i], sum[1][i], p.weight.limit) : sum[0][i]);
}

} // namespace

void persistent_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan) {
    const lt_linear_params &p = problem.p;
    lt_dtype type = p.weight.dtype;
    Job job = make_job(ctx, problem, plan, LT_BF16);
    if (type == LT_FP8 && !map_weights(ctx, p.weight, kBlock, job.weight_map))
        return;

    char *partials =
        static_cast<char *>(ctx.workspace.scratch) + ctx.workspace.scratch_bytes - LT_PERSISTENT_PARTIAL_BYTES;
    if (job.splits > 1) {
        job.p.gated = false, job.p.bias = nullptr;
        job.p.out = partials, job.p.out_f32 = true, job.p.out_stride = p.weight.rows;
        job.out_plane_stride = p.rows * p.weight.rows;
    }
    auto kernel = type == LT_FP8     ? persistent_gemm_kernel<LT_FP8>
                  : type == LT_NVFP4 ? persistent_gemm_kernel<LT_NVFP4>
                                     : persistent_gemm_kernel<LT_MXFP4>;
    launch(ctx, "persistent GEMM", kernel, {grid_of(ctx, job), 5 * kWarpgroup, (size_t)shared_bytes(job)}, job);
    if (job.splits > 1)
        launch(ctx, "split-K reduction", reduce_splits_kernel,
               {dim3(LT_CEIL_DIV(p.weight.rows / 4 >> p.gated, 128), p.rows), 128}, p,
               reinterpret_cast<const float4 *>(partials), job.splits);
}

} // namespace lt
