// Rounding activations to FP8, with a scale for each row and 128 channels, and to NVFP4.
#pragma once

#include "kernels/cuda/gemm/problem.cuh"

namespace lt {

// In the layout that cuBLASLt reads.
struct Fp8Rows {
    uint8_t *data; // [scale_stride][cols]
    float *scales; // [cols / 128][scale_stride]
    int scale_stride, cols;

    Fp8Rows(Carver &carver, int rows, int width) : scale_stride(LT_ROUND_UP(rows, 4)), cols(width) {
        data = carver.take<uint8_t>((size_t)scale_stride * cols);
        scales = carver.take<float>((size_t)scale_stride * LT_CEIL_DIV(cols, LT_SCALE_BLOCK));
    }
};

// BF16 rows. With counts they are in the masked layout, and only the first count[e] of every max_rows are touched.
struct Bf16Rows {
    int rows, cols;
    const void *x;
    int64_t stride;
    const int32_t *count;
    int max_rows;

    __device__ bool is_live(unsigned row) const { return !count || row % max_rows < count[row / max_rows]; }
};

void quantise_rows(Context &ctx, const Bf16Rows &from, const Fp8Rows &to);

// Whether the user asked for rounding even where it saves no time.
inline bool must_round(const Context &ctx, const lt_matrix &weight) {
    return ctx.options.activations == LT_ACTIVATIONS_FP8 && (weight.dtype == LT_FP8 || weight.dtype == LT_MXFP4);
}

// Writes the rounded values as BF16 [rows][cols], for products that take no FP8. `to` may be a dense `from`.
void round_rows(Context &ctx, const Bf16Rows &from, bf16 *to);

// Rounds the inputs of `product` to NVFP4, each under the input scale of the matrix that it will meet, into BF16 rows
// of `to`, one for each pick, and makes them its input. Rows that the product will not read are skipped. With
// `gate_up`, an input is that matrix's ungated results, and the gate is applied first. `to` may be the input if no two
// picks share a row.
void round_fp4_input(Context &ctx, GemmProblem &product, const lt_matrix *gate_up, bf16 *to, int64_t to_stride);

} // namespace lt
