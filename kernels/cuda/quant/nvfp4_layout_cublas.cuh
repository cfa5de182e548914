// The order in which cuBLASLt reads NVFP4 operands. Weights are kept in it wherever Hopper's kernels are not used.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/nvfp4.h"

namespace lt {

// Sixteen values as a checkpoint holds them.
struct Fp4Group {
    uint64_t codes;
    uint8_t scale;

    __device__ __forceinline__ static Fp4Group round(const Eight &low, const Eight &high, float global_scale) {
        float values[LT_NVFP4_GROUP];
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i] = low.v[i], values[i + 8] = high.v[i];
        float largest = fmaxf(low.largest_magnitude(), high.largest_magnitude());
        uint8_t scale = pack_fp8(lt_fp4_scale(largest, global_scale), 0);
        return {lt_fp4_codes(values, unpack_fp8(scale).x * global_scale), scale};
    }

    // Half of the values, without the global scale. They are exact in BF16.
    __device__ __forceinline__ Eight dequant(int half) const {
        Eight eight;
#pragma unroll
        for (int i = 0; i < 8; i++)
            eight.v[i] = lt_from_e2m1(codes >> 4 * (8 * half + i));
        return eight * unpack_fp8(scale).x;
    }
};

// One matrix of lt_fp4_bytes: row-major values and then tiled scales, with rows and columns padded to whole blocks.
struct TiledFp4 {
    uint8_t *values, *scales;
    int rows, cols; // padded

    __host__ __device__ TiledFp4(void *data, int real_rows, int real_cols)
        : values(static_cast<uint8_t *>(data)), rows(LT_ROUND_UP(real_rows, LT_SCALE_BLOCK)),
          cols(LT_ROUND_UP(real_cols, LT_SCALE_BLOCK)) {
        scales = values + (size_t)rows * cols / 2;
    }

    __host__ __device__ int groups() const { return cols / LT_NVFP4_GROUP; }
    __device__ uint8_t *values_at(int row, int group) const { return values + ((size_t)row * groups() + group) * 8; }
    __device__ uint8_t *scale_at(int row, int group) const {
        return scales + lt_tiled_scale_offset(row, group, groups());
    }

    // The tensor cores' scales have no sign, so a negative one passes its sign to the values.
    __device__ void store(int row, int group, Fp4Group given) const {
        *reinterpret_cast<uint64_t *>(values_at(row, group)) =
            given.scale & 0x80 ? given.codes ^ 0x8888888888888888 : given.codes;
        *scale_at(row, group) = given.scale & 0x7F;
    }
};

__host__ __device__ inline uint8_t *fp4_data(const lt_matrix &matrix, int index) {
    return static_cast<uint8_t *>(matrix.data) + index * lt_fp4_bytes(matrix.rows, matrix.cols);
}

} // namespace lt
