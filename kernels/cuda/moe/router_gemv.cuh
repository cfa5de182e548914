// An MoE router's logits for a few tokens.
#pragma once

#include "kernels/cuda/norm/split_norm.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// A logit as the sums of four splits of K, which the top-k adds up.
struct alignas(16) SplitLogit {
    float of[4];
};

// x is [rows][router.cols], and `out` [rows][router.rows]. A norm takes the place of x, and with
// `stores_normed` its result is stored too.
void router_gemv(Context &ctx, int rows, const lt_matrix &router, const void *x, SplitLogit *out,
                 const SplitNorm &norm_before, bool stores_normed);

} // namespace lt
