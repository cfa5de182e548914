// The experts' products for many rows on Hopper, with FP8 activations and weights.
#pragma once

#include "kernels/cuda/gemm/problem.cuh"
#include "kernels/cuda/quant/activations.cuh"

namespace lt {

bool suits_w8a8_gemm(const Context &ctx, const lt_matrix &weight);

// A routed or masked product that reads `x` in place of its own. A gated one writes to `hidden`, rounded to FP8.
void w8a8_gemm(Context &ctx, const GemmProblem &product, const Fp8Rows &x, const Fp8Rows &hidden);

} // namespace lt
