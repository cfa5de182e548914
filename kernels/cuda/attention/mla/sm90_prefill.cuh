// Attention over keys and values that have been expanded from the latent cache.
#pragma once

#include <cuda_bf16.h>

#include "kernels/cuda/attention/mla/plan.cuh"
#include "kernels/expanded.h"

namespace lt {

constexpr int kExpandedTile = 128; // of queries, and of keys

// Some of a sequence's tokens.
struct ExpandedWindow {
    int first, tokens;      // whole tiles, with zeros beyond the sequence's end
    __nv_bfloat16 *keys;    // [tokens][heads][dim]
    __nv_bfloat16 *rotated; // [tokens][rope_dim]
    __nv_bfloat16 *values;  // [heads][dim][tokens]
    float *log_totals;      // [rows][heads]: with p.out, the state that one window leaves to the next
};

// The windows come in order.
void attend_expanded(Context &ctx, const lt_mla_expanded_params &p, const ExpandedWindow &window);

} // namespace lt
