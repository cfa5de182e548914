// Per-token FP8 quantisation of activations, for the W4A8 GEMM. A block takes one row or a few short ones, a warp 1,024
// of a row's columns, and a lane 32 of those.
#include "kernels/cuda/quant/activations.cuh"
#include "kernels/cuda/quant/mxfp4_layout.cuh"
#include "kernels/select/gemm.h"

namespace lt {
namespace {

constexpr int kLaneCols = 32, kWarpCols = 32 * kLaneCols;

// Four lanes, each with a word of four runs, end up with the four words of one run each.
__device__ __forceinline__ uint4 swap_words(uint32_t (&word)[4]) {
#pragma unroll
    for (int step = 1; step <= 2; step *= 2) {
        bool upper = threadIdx.x & step;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i & step)
                continue;
            uint32_t other = __shfl_xor_sync(kAllLanes, upper ? word[i] : word[i + step], step);
            word[i] = upper ? other : word[i], word[i + step] = upper ? word[i + step] : other;
        }
    }
    return {word[0], word[1], word[2], word[3]};
}

__global__ __launch_bounds__(LT_W4A8_MAX_K / kLaneCols) void quantise_per_token_kernel(Bf16Rows from,
                                                                                       const int32_t *expert,
                                                                                       Fp8TokenRows to) {
    __shared__ float of_warp[LT_W4A8_MAX_K / kWarpCols];
    float *warp_largest = of_warp + threadIdx.y * blockDim.x / 32;
    pdl_wait();
    pdl_trigger(); // in this order, the next kernel may count on the routing
    int row = blockIdx.x * blockDim.y + threadIdx.y, column = threadIdx.x * kLaneCols, lane = threadIdx.x % 32;
    if (row >= from.rows || (expert && expert[row] < 0))
        return;
    Eight value[4] = {};
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (column < from.cols)
            value[i] = Eight::load(static_cast<const bf16 *>(from.x) + row * from.stride + column + 8 * i);
        largest = fmaxf(largest, value[i].largest_magnitude());
    }
    warp_largest[threadIdx.x / 32] = warp_max(largest);
    __syncthreads(); // and the row may now be overwritten
    float scale = raise_to_power_of_two(lt_fp8_scale(warp_max(lane < blockDim.x / 32 ? warp_largest[lane] : 0)));
    float inverse = __frcp_rn(scale);
    if (threadIdx.x == 0)
        to.scales[row] = scale;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t word[4];
#pragma unroll
        for (int i = 0, at = 4 * half; i < 4; i++, at++)
            word[i] = pack_fp8(value[0].v[at] * inverse, value[1].v[at] * inverse, value[2].v[at] * inverse,
                               value[3].v[at] * inverse);
        uint4 run = swap_words(word);
        uint8_t *block = to.data + row * to.stride + column / LT_SCALE_BLOCK * LT_SCALE_BLOCK;
        if (column < from.cols)
            *reinterpret_cast<uint4 *>(block + mx_place(4 * half + lane % 4)) = run;
    }
}

} // namespace

void quantise_rows_per_token(Context &ctx, const Bf16Rows &from, const int32_t *expert, const Fp8TokenRows &to) {
    int warps = LT_CEIL_DIV(from.cols, kWarpCols), rows_each = LT_MAX(4 / warps, 1);
    Shape shape{dim3(LT_CEIL_DIV(from.rows, rows_each)), dim3(32 * warps, rows_each)};
    launch(ctx, "quantise per token", quantise_per_token_kernel, shape, from, expert, to);
}

} // namespace lt
