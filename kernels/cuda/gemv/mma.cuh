// The GEMV's arithmetic: a warp dequantises 16 rows by one K block of a stage in registers, and multiplies them with up
// to eight tokens by mma.sync. sum[2 half + c] is row lane / 4 of that half, for token 2 (lane % 4) + c.
#pragma once

#include "kernels/cuda/gemm/sm90_dequant.cuh"
#include "kernels/cuda/gemv/job.cuh"

#if LT_HOPPER

namespace lt::gemv {

// Where a lane reads: for each half within a stage's first K block, and within its token's K block of x.
struct LaneOffsets {
    uint32_t values[2], scales[2], x;
};

// The addresses for one K block.
struct Step {
    uint32_t weights, group_scales, x, scales[2];
};

// Where one of a warp's rows lies in a stage's first K block, counted in rows. The mma's two halves are the gate and
// the up rows of a gated matrix. Rows past the tile's end repeat earlier ones.
__device__ __forceinline__ int place_of(const Part &part, int warp_n, int half, int row_in_half) {
    int first = min((part.gated ? warp_n : 2 * warp_n + half) * 8, part.tile_n - 8);
    return (part.gated ? half * part.tile_n : 0) + first + row_in_half;
}

// Four FP8 weights of each half's row, times four values of x. The sums are over kFp8Factor.
__device__ __forceinline__ void mma_fp8(float (&sum)[4], uint32_t low, uint32_t high, uint32_t b0, uint32_t b1) {
    mma_bf16(sum, {dequant_fp8<0>(low), dequant_fp8<0>(high), dequant_fp8<1>(low), dequant_fp8<1>(high)}, b0, b1);
}

// Each format has the sizes of one row of a K block, the token whose x a lane reads, offsets(), multiply(), and
// factor(): what the sums of multiply() must be multiplied by, from the address of a half's scale. Only with
// kStepFactors does that differ between K blocks. multiply() adds to kChains sums. This one is for the 4-bit types.
template <Format kFormat>
struct Mma {
    static constexpr lt_dtype kType = kFormat == Format::kMxfp4 ? LT_MXFP4 : LT_NVFP4;
    static constexpr int kColumns = LT_SCALE_BLOCK, kRowBytes = kRowValueBytes;
    static constexpr int kChains = 1;
    static constexpr bool kStepFactors = false;
    static constexpr int kGroupScaleBytes = LT_SCALE_BLOCK / (kType == LT_MXFP4 ? LT_MXFP4_GROUP : LT_NVFP4_GROUP);

    __device__ __forceinline__ static int token_of(int lane) { return lane % 8; }
    __device__ __forceinline__ static LaneOffsets offsets(const Part &part, int warp_n) {
        unsigned lane = threadIdx.x % 32;
        LaneOffsets own{{}, {}, lane / 8 * 16};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            own.values[half] =
                Fragments<kType>::value_offset(place_of(part, warp_n, half, Fragments<kType>::value_row()));
            own.scales[half] = part.value_bytes + place_of(part, warp_n, half, lane / 4) * row_scale_bytes(kType);
        }
        return own;
    }
    __device__ __forceinline__ static float factor(uint32_t entry) {
        return kType == LT_NVFP4 ? at<float>(entry) * kFp4Factor : at<MxBlockRow>(entry).factor();
    }
    __device__ __forceinline__ static void multiply(float (&sum)[2][4], const LaneOffsets &own, const Step &step) {
        Fragments<kType> weights;
#pragma unroll
        for (int half = 0; half < 2; half++)
            weights.load(half, step.weights + own.values[half], step.group_scales + own.scales[half]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t a[2][4], b[4];
            ldmatrix_x4(b, step.x + 64 * i);
            if constexpr (kType == LT_MXFP4) {
                weights.unscaled(i, a);
                weights.add_group(sum[0], i, a, b);
            } else {
                weights.template dequant<true>(i, a);
                mma_bf16(sum[0], a[0], b[0], b[1]), mma_bf16(sum[0], a[1], b[2], b[3]);
            }
        }
    }
};

template <>
struct Mma<Format::kBf16> {
    static constexpr int kColumns = 64, kRowBytes = LT_TILE_ROW_BYTES, kGroupScaleBytes = 0, kChains = 2;
    static constexpr bool kStepFactors = false;

    __device__ __forceinline__ static int token_of(int lane) { return lane % 8; }
    __device__ __forceinline__ static LaneOffsets offsets(const Part &part, int warp_n) {
        unsigned lane = threadIdx.x % 32;
        uint32_t values = lt_plane_offset(place_of(part, warp_n, lane / 8 % 2, lane % 8), lane / 16 * 16);
        return {{values}, {}, lane / 8 * 16};
    }
    __device__ __forceinline__ static float factor(uint32_t) { return 1; }
    __device__ __forceinline__ static void multiply(float (&sum)[2][4], const LaneOffsets &own, const Step &step) {
        uint32_t a[4][4], b[2][4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            ldmatrix_x4(a[i], (step.weights + own.values[0]) ^ 32 * i);
            if (i % 2 == 0)
                ldmatrix_x4(b[i / 2], step.x + 32 * i);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            mma_bf16(sum[i % 2], a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
};

// A lane has 32 neighbouring columns of both operands. Half the lanes take their two pieces of 16 in reverse, which
// avoids bank conflicts in x. The step from one piece of x to the other has the place of a scale's offset.
template <>
struct Mma<Format::kFp8> {
    static constexpr int kColumns = LT_SCALE_BLOCK, kRowBytes = LT_TILE_ROW_BYTES, kGroupScaleBytes = 0, kChains = 2;
    static constexpr bool kStepFactors = true;

    __device__ __forceinline__ static int token_of(int lane) { return lane / 4; }
    __device__ __forceinline__ static LaneOffsets offsets(const Part &part, int warp_n) {
        unsigned lane = threadIdx.x % 32, first = lane % 4 * 32 + (lane & 2) * 8;
        auto values = [&](int half) -> uint32_t {
            return lt_plane_offset(place_of(part, warp_n, half, lane / 4), first);
        };
        return {{values(0), values(1)}, {lane & 2 ? -32u : 32u}, 2 * first};
    }
    __device__ __forceinline__ static float factor(uint32_t entry) { return at<float>(entry) * kFp8Factor; }
    __device__ __forceinline__ static void multiply(float (&sum)[2][4], const LaneOffsets &own, const Step &step) {
#pragma unroll
        for (int piece = 0; piece < 2; piece++) {
            uint32_t weights[2][4], b[2][4];
#pragma unroll
            for (int i = 0; i < 2; i++)
                ld_shared_v4(weights[i], (step.weights + own.values[i]) ^ 16 * piece);
#pragma unroll
            for (int i = 0; i < 2; i++)
                ld_shared_v4(b[i], step.x + piece * own.scales[0] + 16 * i);
#pragma unroll
            for (int k = 0; k < 4; k++)
                mma_fp8(sum[k % 2], weights[0][k], weights[1][k], b[k / 2][k % 2 * 2], b[k / 2][k % 2 * 2 + 1]);
        }
    }
};

// With fine scales an mma must stay within 32 columns, so a lane has four of every 16, which ldmatrix deals out.
template <>
struct Mma<Format::kFineFp8> : Mma<Format::kBf16> {
    static constexpr int kColumns = LT_SCALE_BLOCK, kChains = 1;

    __device__ __forceinline__ static int token_of(int lane) { return lane / 4; }
    __device__ __forceinline__ static LaneOffsets offsets(const Part &part, int warp_n) {
        LaneOffsets own = Mma<Format::kBf16>::offsets(part, warp_n);
        own.x = threadIdx.x % 4 * 8;
        return own;
    }
    __device__ __forceinline__ static void multiply(float (&sum)[2][4], const LaneOffsets &own, const Step &step) {
        uint32_t scales[2][4];
        ld_shared_v4(scales[0], step.scales[0]), ld_shared_v4(scales[1], step.scales[1]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t a[4];
            ldmatrix_x4(a, (step.weights + own.values[0]) ^ 32 * i);
            uint2 b[2] = {at<uint2>(step.x + 64 * i), at<uint2>(step.x + 64 * i + 32)};
            float group[4] = {};
            mma_fp8(group, a[0], a[1], b[0].x, b[0].y), mma_fp8(group, a[2], a[3], b[1].x, b[1].y);
#pragma unroll
            for (int c = 0; c < 4; c++)
                sum[0][c] = fmaf(group[c], __uint_as_float(scales[c / 2][i]) * kFp8Factor, sum[0][c]);
        }
    }
};

} // namespace lt::gemv

#endif
