// The experts' products for many rows on Hopper, with FP8 activations and MXFP4 weights.
#pragma once

#include "kernels/cuda/quant/activations.cuh"

namespace lt {

// FP8 rows under one scale each, a power of two, with every 128 columns permuted by mx_place.
//
// The model gives each 128 columns such a scale. E4M3 being a floating-point type, the largest of those gives the same
// values, except for any that are 2^14 times smaller than the row's largest.
struct MxRows {
    uint8_t *data;
    int64_t stride; // in bytes
    float *scales;

    MxRows(Carver &carver, int rows, int cols)
        : data(carver.take<uint8_t>((size_t)rows * cols)), stride(cols), scales(carver.take<float>(rows)) {}
    // In the place of the BF16 rows that they are rounded from.
    MxRows(Carver &carver, int rows, int cols, bf16 *place)
        : data(reinterpret_cast<uint8_t *>(place)), stride(cols * sizeof(bf16)), scales(carver.take<float>(rows)) {}
};

constexpr int kMostMxCols = 32768;

// With `expert`, the rows are picks, and those of no expert are skipped.
void round_mx_rows(Context &ctx, const Bf16Rows &from, const int32_t *expert, const MxRows &to);

bool suits_w4a8_gemm(const Context &ctx, const lt_matrix &weight);

// A routed or masked product that reads `x` in place of its own.
void w4a8_gemm(Context &ctx, const GemmProblem &product, const MxRows &x);

} // namespace lt
