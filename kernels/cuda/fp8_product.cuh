// The experts' products for many rows on Hopper, with FP8 activations and weights.
#pragma once

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/product.cuh"

namespace lt {

bool suits_fp8_product(const Context &ctx, const lt_matrix &weight);

// A routed or masked product that reads `x` in place of its own. A gated one writes to `hidden`, rounded to FP8.
void fp8_product(Context &ctx, const Product &product, const Fp8Rows &x, const Fp8Rows &hidden);

} // namespace lt
