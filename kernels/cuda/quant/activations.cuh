// Quantising activations before a GEMM: to FP8 per 128 channels or per token, and to NVFP4.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {

struct Bf16Rows {
    int rows, cols;
    const void *x;
    int64_t stride;
};

// ---- LT_ACT_FP8_PER_BLOCK ----

constexpr int kLanesPerBlock = LT_SCALE_BLOCK / 8;

// Sixteen neighbouring lanes round 128 channels to FP8. The whole warp takes part.
struct RoundedEight {
    uint2 bytes;
    float scale;

    __device__ __forceinline__ explicit RoundedEight(Eight value)
        : scale(lt_fp8_scale(warp_max<kLanesPerBlock>(value.largest_magnitude()))) {
        float inverse = __frcp_rn(scale);
        // BF16 values often fall on a tie, so the quotient is corrected to what a true division gives.
#pragma unroll
        for (float &v : value.v)
            v = fmaf(fmaf(-scale, v * inverse, v), inverse, v * inverse);
        bytes = value.to_fp8();
    }
};

// In the layout that cuBLASLt reads.
struct Fp8Rows {
    uint8_t *data; // [scale_stride][cols]
    float *scales; // [cols / 128][scale_stride]
    int scale_stride, cols;

    Fp8Rows() = default;
    Fp8Rows(Carver &carver, int rows, int width) : scale_stride(LT_ROUND_UP(rows, 4)), cols(width) {
        data = carver.take<uint8_t>((size_t)scale_stride * cols);
        scales = carver.take<float>((size_t)scale_stride * LT_CEIL_DIV(cols, LT_SCALE_BLOCK));
    }

    // The whole warp calls it, with neighbouring columns of one or two rows.
    __device__ __forceinline__ void store(const Eight &value, int row, int column, bool inside) const {
        RoundedEight rounded(value);
        if (!inside)
            return;
        *reinterpret_cast<uint2 *>(data + (size_t)row * cols + column) = rounded.bytes;
        if (column % LT_SCALE_BLOCK == 0)
            scales[column / LT_SCALE_BLOCK * scale_stride + row] = rounded.scale;
    }
};

inline size_t fp8_rows_bytes(int rows, int cols) {
    Carver carver(nullptr);
    Fp8Rows measured(carver, rows, cols);
    return carver.used;
}

// Returns false, having launched nothing, if the norm before has done it.
bool quantise_rows(Context &ctx, const Bf16Rows &from, const Fp8Rows &to);

// Quantises and dequantises into BF16 [rows][cols], for kernels that take no FP8. `to` may be a dense `from`.
void round_rows_to_fp8(Context &ctx, const Bf16Rows &from, bf16 *to);

// ---- LT_ACT_FP8_PER_TOKEN ----

// FP8 rows for the W4A8 kernel: one scale each, a power of two, and every 128 columns permuted by mx_place.
//
// DeepSeek-V4 gives each 128 columns such a scale. E4M3 being a floating-point type, the largest of those gives the
// same values, except for any that are 2^14 times smaller than the row's largest.
struct Fp8TokenRows {
    uint8_t *data;
    int64_t stride; // in bytes
    float *scales;

    Fp8TokenRows(Carver &carver, int rows, int cols)
        : data(carver.take<uint8_t>((size_t)rows * cols)), stride(cols), scales(carver.take<float>(rows)) {}
    // In place, over the BF16 rows that they are quantised from.
    Fp8TokenRows(Carver &carver, int rows, int cols, bf16 *place)
        : data(reinterpret_cast<uint8_t *>(place)), stride(cols * sizeof(bf16)), scales(carver.take<float>(rows)) {}
};

// With `expert`, the rows are routed slots, and those with expert -1 are skipped.
void quantise_rows_per_token(Context &ctx, const Bf16Rows &from, const int32_t *expert, const Fp8TokenRows &to);

// ---- LT_ACT_NVFP4 ----

// Each row is rounded under the input scale of the matrix that it will meet. The results leave that scale out, and so
// are exact in BF16.
struct Nvfp4Rounding {
    const int32_t *expert;     // of each row if they are routed slots, or null; rows with -1 are skipped
    const float *input_scales; // by matrix
    int divisor;               // row r is read from row r / divisor
    bool gated;                // the input is gate values and then up values, and SwiGLU is applied first
    float limit;               // SwiGLU's, as in lt_matrix
    bf16 *to;
    int64_t to_stride;
};

void round_rows_to_nvfp4(Context &ctx, const Bf16Rows &from, const Nvfp4Rounding &rounding);

} // namespace lt
