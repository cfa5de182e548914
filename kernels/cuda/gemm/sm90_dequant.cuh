// Dequantisation of NVFP4 and MXFP4 weights in registers on sm90: a thread's share of 16 rows by 128 columns in shared
// memory becomes BF16 A fragments. load(r, ...) reads for the low or the high eight rows, and dequant(i, ...) gives the
// fragments of columns 32 i to 32 i + 31.
#pragma once

#include "kernels/cuda/gemm/problem.cuh"
#include "kernels/cuda/quant/mxfp4_layout.cuh"
#include "kernels/cuda/quant/nvfp4_layout_sm90.cuh"

namespace lt {

constexpr int kRowValueBytes = LT_SCALE_BLOCK / 2, kChunkValueBytes = LT_SCALE_BLOCK * kRowValueBytes;

__host__ __device__ inline int row_scale_bytes(lt_dtype type) {
    return type == LT_MXFP4 ? LT_SCALE_BLOCK / LT_MXFP4_GROUP : LT_SCALE_BLOCK / LT_NVFP4_GROUP;
}

// Experts' hidden rows are stored times this, since they may be small and MXFP4's sums are subnormal.
constexpr float kHiddenLift = 0x1p16f;

template <lt_dtype kType>
struct Fragments;

template <>
struct Fragments<LT_NVFP4> {
    uint32_t values[2][4], scales[2][2];

    // The lane names the values of this one of the eight rows. It always names the scales of row lane / 4.
    __device__ __forceinline__ static int value_row() { return threadIdx.x % 32 / 4; }
    __device__ __forceinline__ static int value_offset(int row) { return (4 * row + threadIdx.x % 4) * 16; }

    __device__ __forceinline__ void load(int r, uint32_t value_address, uint32_t scale_address) {
        ld_shared_v4(values[r], value_address);
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(scales[r][0]), "=r"(scales[r][1]) : "r"(scale_address));
    }
    template <bool kByMultiply = false>
    __device__ __forceinline__ void dequant(int i, uint32_t (&fragments)[2][4]) const {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            int r = j % 2, pair = i % 2 * 4 + j / 2;
            fragments[j / 4][j % 4] =
                dequant_fp4<kByMultiply>(values[r][i / 2 * 2], values[r][i / 2 * 2 + 1], scales[r][i / 2], pair);
        }
    }
};

template <>
struct Fragments<LT_MXFP4> {
    uint32_t values[2][4], scales[2];

    __device__ __forceinline__ static int value_row() { return threadIdx.x % 8; }
    __device__ __forceinline__ static int value_offset(int row) { return mx_value_offset(row, threadIdx.x % 32 / 8); }

    __device__ __forceinline__ void load(int r, uint32_t value_address, uint32_t scale_address) {
        ldmatrix_x4(values[r], value_address);
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(scales[r]) : "r"(scale_address));
    }
    template <bool kByMultiply = false>
    __device__ __forceinline__ void dequant(int i, uint32_t (&fragments)[2][4]) const {
#pragma unroll
        for (int j = 0; j < 8; j++)
            fragments[j / 4][j % 4] =
                dequant_mx_pair<kByMultiply>(values[j % 2][i], j / 2, dequant_mx_scale(scales[j % 2], i));
    }
    // The same without the scales, for add_group().
    __device__ __forceinline__ void unscaled(int i, uint32_t (&fragments)[2][4]) const {
#pragma unroll
        for (int j = 0; j < 8; j++)
            fragments[j / 4][j % 4] = unscaled_mx_pair<true>(values[j % 2][i], j / 2);
    }
    // Two mma.sync take exactly one group, whose sums are fewer to scale than its weights. Until then they are 2^-126
    // of the true ones, so float32 holds them to 2^-23 of an activation of 1.
    __device__ __forceinline__ void add_group(float (&sum)[4], int i, const uint32_t (&a)[2][4],
                                              const uint32_t (&b)[4]) const {
        float group[4] = {};
        mma_bf16(group, a[0], b[0], b[1]), mma_bf16(group, a[1], b[2], b[3]);
#pragma unroll
        for (int j = 0; j < 4; j++) { // the next scale's lowest bit may land in the sign
            uint32_t scale = shifted_left<true>(i ? __byte_perm(scales[j / 2], 0, 0x4440 + i) : scales[j / 2], 23);
            sum[j] = fmaf(group[j], fabsf(__uint_as_float(scale)), sum[j]);
        }
    }
};

} // namespace lt
