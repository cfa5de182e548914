// Both products of the experts in one kernel, for decoding on Hopper.
#pragma once

#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// Whether it can take this call, and is the fastest way to.
bool suits_fused_experts(const Context &ctx, const lt_experts_params &p);

// It rounds no activations, and keeps a BF16 row for each pick in the scratch.
void fused_experts(Context &ctx, const lt_experts_params &p);

} // namespace lt
