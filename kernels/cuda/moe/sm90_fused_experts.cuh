// The fused MoE kernel's launcher.
#pragma once

#include "kernels/cuda/norm/sinkhorn.cuh"
#include "kernels/select/moe.h"

namespace lt {

// For a plan with LT_MOE_SM90_FUSED. It keeps a BF16 hidden row for each routed slot in the scratch.
void fused_experts(Context &ctx, const lt_experts_params &p, const lt_moe_plan &plan, const SinkhornWork &sinkhorn);

} // namespace lt
