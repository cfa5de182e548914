// The weight-streaming GEMV for steps of up to eight tokens, with the operations that can be fused into it.
// runtime/fusion.cu makes its calls from the recorded operations.
#pragma once

#include "kernels/cuda/comm/mailbox.cuh"
#include "kernels/cuda/gemm/fused_work.cuh"
#include "kernels/cuda/moe/router_gemv.cuh"
#include "kernels/cuda/norm/mhc_split.cuh"

namespace lt::gemv {

enum class Mode {
    kDense,  // one or two GEMMs of the same input, or one batched GEMM
    kGateUp, // top-k, and the experts' gate and up projections with SwiGLU and the routing weights
    kDown    // the experts' down projections, summed for each token
};

// Rows of x that lie so far apart come in one TMA copy, and are read without bank conflicts.
__host__ __device__ constexpr int padded_stride(int cols) {
    return cols + 8;
}

// Matrices `first` to first + count - 1 of `weight`. With the routed experts, `count` is how many may be expected.
struct Operand {
    lt_linear_params p;
    int first, count;
};

// runtime/fusion.cu keeps a dense one for split-K too.
struct Call {
    Mode mode;
    // They share `rows` and x. In the experts' modes the first is the shared experts and the second the routed ones,
    // and the rows of gate_up's result and of down's x are routed slots.
    Operand operands[2];
    FusedWork fused;            // only kDense takes a store
    StreamUpdate streams_after; // instead of a norm after

    lt_route_params route;    // of the experts' modes
    const SplitLogit *logits; // of kGateUp

    // Null, or [tokens][weight.rows]: the results again, after the all-reduce if there is a round. That
    // goes in one shot, and needs one GEMM.
    bf16 *combined;
    Round round;
};

// Returns the number of parts in the sums of norm_after or streams_after.
int launch_gemv(Context &ctx, const Call &call);

} // namespace lt::gemv
