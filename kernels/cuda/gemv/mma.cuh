// The GEMV's arithmetic: a warp dequantises 16 rows by one K block of a stage in registers, and multiplies them with up
// to eight tokens by mma.sync. sum[2 half + c] is row lane / 4 of that half, for token 2 (lane % 4) + c.
#pragma once

#include "kernels/cuda/gemm/sm90_dequant.cuh"
#include "kernels/cuda/gemv/job.cuh"

#if LT_HOPPER

namespace lt::gemv {

// Where one of a warp's rows lies in a stage's first K block, counted in rows. The mma's two halves are the gate and
// the up rows of a gated matrix. Rows past the tile's end repeat earlier ones.
__device__ __forceinline__ int place_of(const Part &part, int warp_n, int half, int row_in_half) {
    int first = min((part.p.gated ? warp_n : 2 * warp_n + half) * 8, part.tile_n - 8);
    return (part.p.gated ? half * part.tile_n : 0) + first + row_in_half;
}

// Four FP8 weights of each half's row, times four values of x. The sums are over kFp8Factor.
__device__ __forceinline__ void mma_fp8(float (&sum)[4], uint32_t low, uint32_t high, uint32_t b0, uint32_t b1) {
    mma_bf16(sum, {dequant_fp8<0>(low), dequant_fp8<0>(high), dequant_fp8<1>(low), dequant_fp8<1>(high)}, b0, b1);
}

// Each type has:
//  - token() and x_offset(): the token whose row of x this lane reads, and where in a K block;
//  - multiply(), for the K block that starts `rows_before` rows into a stage, with the addresses of its x and scales;
//  - factor(): what those sums must be multiplied by.
// This one is for the 4-bit types.
template <lt_dtype kType, bool kFine = false>
struct Mma {
    uint32_t values[2], scales[2];

    __device__ __forceinline__ Mma(const Part &part, int warp_n) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            values[half] =
                hoisted(Fragments<kType>::value_offset(place_of(part, warp_n, half, Fragments<kType>::value_row())));
            scales[half] =
                hoisted(part.value_bytes + place_of(part, warp_n, half, threadIdx.x % 32 / 4) * row_scale_bytes(kType));
        }
    }
    __device__ __forceinline__ static int token() {
        return threadIdx.x % 8;
    }
    __device__ __forceinline__ static int x_offset() {
        return threadIdx.x % 32 / 8 * 16;
    }
    __device__ __forceinline__ static float factor(uint32_t entry) {
        return kType == LT_NVFP4 ? at<float>(entry) * kFp4Factor : at<MxBlockRow>(entry).factor();
    }
    __device__ __forceinline__ void multiply(float (&sum)[2][4], uint32_t stage, int rows_before, uint32_t x,
                                             const uint32_t (&)[2]) const {
        Fragments<kType> weights;
#pragma unroll
        for (int half = 0; half < 2; half++)
            weights.load(half, stage + rows_before * kRowValueBytes + values[half],
                         stage + rows_before * row_scale_bytes(kType) + scales[half]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t a[2][4], b[4];
            ldmatrix_x4(b, x + 64 * i);
            weights.template dequant<true>(i, a);
            mma_bf16(sum[0], a[0], b[0], b[1]), mma_bf16(sum[1], a[1], b[2], b[3]);
        }
    }
};

template <>
struct Mma<LT_BF16> {
    uint32_t values;

    __device__ __forceinline__ Mma(const Part &part, int warp_n)
        : values(hoisted(lt_plane_offset(place_of(part, warp_n, threadIdx.x / 8 % 2, threadIdx.x % 8),
                                         threadIdx.x / 16 % 2 * 16))) {}
    __device__ __forceinline__ static int token() { return threadIdx.x % 8; }
    __device__ __forceinline__ static int x_offset() { return threadIdx.x % 32 / 8 * 16; }
    __device__ __forceinline__ static float factor(uint32_t) { return 1; }
    __device__ __forceinline__ void multiply(float (&sum)[2][4], uint32_t stage, int rows_before, uint32_t x,
                                             const uint32_t (&)[2]) const {
        uint32_t a[4][4], b[2][4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            ldmatrix_x4(a[i], (stage + rows_before * LT_TILE_ROW_BYTES + values) ^ 32 * i);
            if (i % 2 == 0)
                ldmatrix_x4(b[i / 2], x + 32 * i);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            mma_bf16(sum[i % 2], a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
};

// A lane has 32 neighbouring columns of both operands. Half the lanes take their two pieces of 16 in reverse, which
// avoids bank conflicts in x.
template <>
struct Mma<LT_FP8> {
    uint32_t values[2];
    int x_step = hoisted(threadIdx.x & 2 ? -32 : 32);

    __device__ __forceinline__ static int first_column() { return threadIdx.x % 4 * 32 + (threadIdx.x & 2) * 8; }

    __device__ __forceinline__ Mma(const Part &part, int warp_n) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            values[half] = hoisted(lt_plane_offset(place_of(part, warp_n, half, threadIdx.x % 32 / 4), first_column()));
    }
    __device__ __forceinline__ static int token() {
        return threadIdx.x % 32 / 4;
    }
    __device__ __forceinline__ static int x_offset() {
        return first_column() * sizeof(bf16);
    }
    __device__ __forceinline__ static float factor(uint32_t entry) {
        return at<float>(entry) * kFp8Factor;
    }
    __device__ __forceinline__ void multiply(float (&sum)[2][4], uint32_t stage, int rows_before, uint32_t x,
                                             const uint32_t (&)[2]) const {
        uint32_t weights[2][2][4], b[2][2][4];
#pragma unroll
        for (int piece = 0; piece < 2; piece++) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                ld_shared_v4(weights[piece][i], (stage + rows_before * LT_TILE_ROW_BYTES + values[i]) ^ 16 * piece);
                ld_shared_v4(b[piece][i], x + piece * x_step + 16 * i);
            }
        }
#pragma unroll
        for (int step = 0; step < 8; step++) {
            int piece = step / 4, k = step % 4;
            mma_fp8(sum[k % 2], weights[piece][0][k], weights[piece][1][k], b[piece][k / 2][k % 2 * 2],
                    b[piece][k / 2][k % 2 * 2 + 1]);
        }
    }
};

// With fine scales an mma must stay within 32 columns, so a lane has four of every 16, which ldmatrix deals out.
template <>
struct Mma<LT_FP8, true> : Mma<LT_BF16> {
    using Mma<LT_BF16>::Mma;

    __device__ __forceinline__ static int token() { return threadIdx.x % 32 / 4; }
    __device__ __forceinline__ static int x_offset() { return threadIdx.x % 4 * 8; }
    __device__ __forceinline__ void multiply(float (&sum)[2][4], uint32_t stage, int rows_before, uint32_t x,
                                             const uint32_t (&entry)[2]) const {
        uint32_t scales[2][4];
        ld_shared_v4(scales[0], entry[0]), ld_shared_v4(scales[1], entry[1]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t a[4];
            ldmatrix_x4(a, (stage + rows_before * LT_TILE_ROW_BYTES + values) ^ 32 * i);
            uint2 b[2] = {at<uint2>(x + 64 * i), at<uint2>(x + 64 * i + 32)};
            float own[4] = {};
            mma_fp8(own, a[0], a[1], b[0].x, b[0].y), mma_fp8(own, a[2], a[3], b[1].x, b[1].y);
#pragma unroll
            for (int c = 0; c < 4; c++)
                sum[0][c] = fmaf(own[c], __uint_as_float(scales[c / 2][i]) * kFp8Factor, sum[0][c]);
        }
    }
};

} // namespace lt::gemv

#endif
