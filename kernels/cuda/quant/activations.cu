// Activation quantisation before a GEMM, to FP8 per 128 channels or to NVFP4. A lane takes eight columns of a few rows.
#include "kernels/cuda/quant/activations.cuh"

#include "kernels/nvfp4.h"

namespace lt {
namespace {

constexpr int kThreads = 256, kRowsEach = 4;

// A Rounding says which rows it wants, loads their values, and rounds and stores them with the whole warp.
template <typename Rounding>
__global__ __launch_bounds__(kThreads) void quantise_rows_kernel(const __grid_constant__ Rounding rounding) {
    pdl_wait();
    pdl_trigger(); // in this order, the next kernel may count on the routing
    const Bf16Rows &from = rounding.from;
    unsigned row_lanes = LT_CEIL_DIV(from.cols, LT_SCALE_BLOCK) * kLanesPerBlock;
    unsigned at = blockIdx.x * kThreads + threadIdx.x, first = at / row_lanes * kRowsEach, column = at % row_lanes * 8;
    bool inside[kRowsEach];
    decltype(rounding.load(0, 0)) loaded[kRowsEach] = {};
#pragma unroll
    for (unsigned i = 0, row = first; i < kRowsEach; i++, row++) {
        inside[i] = row < from.rows && column < from.cols && rounding.wants(row);
        if (inside[i])
            loaded[i] = rounding.load(row, column);
    }
    if (!__any_sync(kAllLanes, inside[0] || inside[1] || inside[2] || inside[3]))
        return;
#pragma unroll
    for (int i = 0; i < kRowsEach; i++)
        rounding.store(loaded[i], first + i, column, inside[i]);
}

struct PlainRows {
    Bf16Rows from;

    __device__ bool wants(int) const { return true; }
    __device__ uint4 load(int row, int column) const {
        return *reinterpret_cast<const uint4 *>(static_cast<const bf16 *>(from.x) + row * from.stride + column);
    }
};

struct ToFp8 : PlainRows {
    Fp8Rows to;

    __device__ void store(uint4 loaded, int row, int column, bool inside) const {
        to.store(Eight::from_bf16(loaded), row, column, inside);
    }
};

struct ThroughFp8 : PlainRows {
    bf16 *to;

    __device__ void store(uint4 loaded, int row, int column, bool inside) const {
        RoundedEight rounded(Eight::from_bf16(loaded));
        if (inside)
            (Eight::from_fp8(rounded.bytes) * rounded.scale).store(to + (size_t)row * from.cols + column);
    }
};

struct ThroughFp4 : PlainRows, Nvfp4Rounding {
    __device__ int matrix(int row) const { return expert ? expert[row] : 0; }
    __device__ bool wants(int row) const { return matrix(row) >= 0; }
    __device__ Eight load(int row, int column) const {
        auto at = [&](int first) { return Eight::from_bf16(PlainRows::load(row / divisor, first + column)); };
        return gated ? swiglu(at(0), at(from.cols), limit) : at(0);
    }
    __device__ void store(Eight value, int row, int column, bool inside) const {
        float largest = warp_max<LT_NVFP4_GROUP / 8>(value.largest_magnitude());
        if (!inside)
            return;
        float input_scale = input_scales[matrix(row)];
        float scale = unpack_fp8(pack_fp8(lt_fp4_scale(largest, input_scale), 0)).x, unit = scale * input_scale;
#pragma unroll
        for (float &v : value.v)
            v = unit == 0 ? 0 : scale * lt_from_e2m1(lt_to_e2m1(v / unit));
        value.store(to + row * to_stride + column);
    }
};

template <typename Rounding>
void launch_rounding(Context &ctx, const Rounding &rounding) {
    const Bf16Rows &from = rounding.from;
    int64_t lanes =
        (int64_t)LT_CEIL_DIV(from.rows, kRowsEach) * LT_CEIL_DIV(from.cols, LT_SCALE_BLOCK) * kLanesPerBlock;
    launch(ctx, "round activations", quantise_rows_kernel<Rounding>, {dim3(LT_CEIL_DIV(lanes, kThreads)), kThreads},
           rounding);
}

} // namespace

bool quantise_rows(Context &ctx, const Bf16Rows &from, const Fp8Rows &to) {
    const auto &done = ctx.workspace.quantised;
    if (done.source == from.x && done.rows == from.rows && done.cols == from.cols && to.data == ctx.workspace.scratch)
        return false;
    launch_rounding(ctx, ToFp8{{from}, to});
    return true;
}

void round_rows_to_fp8(Context &ctx, const Bf16Rows &from, bf16 *to) {
    launch_rounding(ctx, ThroughFp8{{from}, to});
}

void round_rows_to_nvfp4(Context &ctx, const Bf16Rows &from, const Nvfp4Rounding &rounding) {
    launch_rounding(ctx, ThroughFp4{{from}, rounding});
}

} // namespace lt
