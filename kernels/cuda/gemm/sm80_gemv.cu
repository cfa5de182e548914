// Portable grouped W4A16 GEMV for sm80 and later: 4-bit experts with a few tokens each, as in a decode step.
//
// Dequantising them takes about as long as reading them, so what counts is the number of instructions. A warp therefore
// works alone, without shared memory or barriers: it loads its weight rows and up to eight tokens straight into
// registers, a step ahead of mma.sync, and draws later steps into L2.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/sm80_dequant.cuh"

namespace lt {
namespace {

constexpr int kWarps = 4, kTokens = 8, kWarpRows = 16; // the last for each row tile

struct Job : GemmProblem {
    int row_blocks; // of each group
    int tiles;      // that a warp takes in turn
};

__device__ __forceinline__ uint4 load_once(const uint8_t *from) {
    uint4 v;
    asm("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(from));
    return v;
}

// A warp's tile is two halves of 8 x kRowTiles rows: gate rows and their up rows, or neighbours.
// sum[r][2 half + c] is row 8 r + lane / 4 of that half, for token 2 (lane % 4) + c.
template <lt_dtype kType, int kRowTiles>
struct Tile {
    using W = Lines<kType>;
    using Scales = std::conditional_t<W::kScaleWords == 1, uint8_t, uint16_t>; // a lane's, for one step

    // A lane's share of 128 columns.
    struct Step {
        uint4 values[kRowTiles][2], x[4] = {};
        uint32_t scales[kRowTiles][2];
    };

    const uint8_t *values[2], *scales[2]; // by half
    const uint4 *x;
    bool has_token;                 // or else the lane's x stays zero
    int values_apart, scales_apart; // from one row tile to the next
    float sum[kRowTiles][4] = {};

    __device__ __forceinline__ Tile(const lt_matrix &weight, int expert, const int (&first_row)[2], const uint4 *row,
                                    bool real)
        : x(row + W::x_piece(0, threadIdx.x % 4, 0)), has_token(real) {
        int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4, scale = quad * sizeof(Scales);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            values[half] = W::first_piece(weight, expert, first_row[half] + g, quad);
            scales[half] = W::first_scales(weight, expert, first_row[half] + g, scale / 4) + scale % 4;
        }
        values_apart = W::first_piece(weight, 0, 8, 0) - W::first_piece(weight, 0, 0, 0);
        scales_apart = W::first_scales(weight, 0, 8, 0) - W::first_scales(weight, 0, 0, 0);
    }

    // Loads the step that lies `on` steps from where the pointers are.
    __device__ __forceinline__ void load(Step &step, int on) const {
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; i++) {
            step.values[i / 2][i % 2] = load_once(values[i % 2] + i / 2 * values_apart + on * W::kStride);
            step.scales[i / 2][i % 2] =
                __ldg(reinterpret_cast<const Scales *>(scales[i % 2] + i / 2 * scales_apart + on * W::kScaleStride));
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (has_token)
                step.x[i] = x[on * W::kCols / 8 + i];
    }

    __device__ __forceinline__ void prefetch(int on) const {
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; i++)
            prefetch_l2(values[i % 2] + i / 2 * values_apart + on * W::kStride);
#pragma unroll
        for (int half = 0; half < 2; half++)
            prefetch_l2(scales[half] + on * W::kScaleStride);
    }

    __device__ __forceinline__ void multiply(const Step &step) {
#pragma unroll
        for (int piece = 0; piece < 4; piece++) {
            uint4 b = W::arrange(step.x[piece]);
#pragma unroll
            for (int r = 0; r < kRowTiles; r++) {
                uint32_t a[2][4];
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    uint4 v = step.values[r][i % 2];
                    a[i / 4][i % 4] =
                        W::dequant({v.x, v.y, v.z, v.w}, &step.scales[r][i % 2], piece / 2, 0, piece % 2 * 4 + i / 2);
                }
                mma_bf16(sum[r], a[0], b.x, b.y), mma_bf16(sum[r], a[1], b.z, b.w);
            }
        }
    }

    __device__ __forceinline__ void run(int steps) {
        Step even, odd;
        load(even, 0);
#pragma unroll 1
        for (int left = steps; left > 0; left -= 2) {
            if (left > 1)
                load(odd, 1);
            if (left > 3)
                prefetch(2), prefetch(3);
            multiply(even);
            if (left == 1)
                break;
            if (left > 2)
                load(even, 2);
            multiply(odd);
#pragma unroll
            for (int half = 0; half < 2; half++)
                values[half] += 2 * W::kStride, scales[half] += 2 * W::kScaleStride;
            x += 2 * W::kCols / 8;
        }
    }
};

template <lt_dtype kType, int kRowTiles>
__global__ __launch_bounds__(32 * kWarps,
                             kRowTiles == 1 ? 5 : 4) void mma_gemv_kernel(const __grid_constant__ Job job) {
    constexpr int kHalfRows = kWarpRows / 2 * kRowTiles;
    const lt_linear_params &p = job.p;
    gemm_prologue(job);
    Group group = find_group(job.routing, kTokens, blockIdx.x / job.row_blocks);
    if (group.size == 0)
        return pdl_wait();

    // A lane multiplies for token g, and stores for two others.
    int g = threadIdx.x % 32 / 4, first_token = threadIdx.x % 4 * 2, slot = row_of(job, group, min(g, group.size - 1));
    auto x = reinterpret_cast<const uint4 *>(static_cast<const bf16 *>(p.x) + slot / job.x_divisor * p.x_stride);
    float weight = job.weighted ? job.routing.weight[slot] : 1;
    pdl_wait();

    int first_block_row = group.expert * lt_scale_rows(p.weight.rows);
    int first_tile = blockIdx.x % job.row_blocks * kWarps * job.tiles + threadIdx.x / 32;
    int end_tile = min(first_tile + kWarps * job.tiles, p.weight.rows / (kWarpRows * kRowTiles));
#pragma unroll 1
    for (int at = first_tile; at < end_tile; at += kWarps) {
        int column = at * kHalfRows << !p.gated;
        int first_row[2] = {column, column + (p.gated ? p.weight.rows / 2 : kHalfRows)};
        Tile<kType, kRowTiles> tile(p.weight, group.expert, first_row, x, g < group.size);
        float factor[2];
#pragma unroll
        for (int half = 0; half < 2; half++)
            factor[half] = Lines<kType>::factor(job, group.expert, first_block_row + first_row[half] / LT_SCALE_BLOCK);
        tile.run(p.weight.cols / LT_SCALE_BLOCK);
#pragma unroll
        for (int c = 0; c < 2; c++) {
            int holder = 4 * (first_token + c);
            bf16 *out = static_cast<bf16 *>(p.out) + __shfl_sync(kAllLanes, slot, holder) * p.out_stride + column + g;
            float by = __shfl_sync(kAllLanes, weight, holder);
#pragma unroll
            for (int r = 0; r < kRowTiles && first_token + c < group.size; r++) {
                float low = tile.sum[r][c] * factor[0], high = tile.sum[r][2 + c] * factor[1];
                out[8 * r] = __float2bfloat16((p.gated ? swiglu(low, high, p.weight.limit) : low) * by);
                if (!p.gated)
                    out[8 * r + kHalfRows] = __float2bfloat16(high * by);
            }
        }
    }
}

template <int kRowTiles>
void launch_tiling(Context &ctx, const GemmProblem &problem, int tile_n) {
    const lt_matrix &weight = problem.p.weight;
    Job job{problem, LT_CEIL_DIV(weight.rows, tile_n), tile_n / (kWarps * kWarpRows * kRowTiles)};
    auto kernel =
        weight.dtype == LT_MXFP4 ? mma_gemv_kernel<LT_MXFP4, kRowTiles> : mma_gemv_kernel<LT_NVFP4, kRowTiles>;
    dim3 grid(job.row_blocks * lt_gemm_max_m_tiles(shape_of(problem), kTokens));
    launch(ctx, "mma.sync GEMV", kernel, {grid, 32 * kWarps}, job);
}

} // namespace

void mma_gemv(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan) {
    (plan.tile_n == kWarps * kWarpRows ? launch_tiling<1> : launch_tiling<2>)(ctx, problem, plan.tile_n);
}

} // namespace lt
