// Chooses how a product with NVFP4 weights runs, and rounds its input first if the options ask for that.
#include "kernels/cuda/gemm/nvfp4.cuh"

#include "kernels/cuda/quant/activations.cuh"

namespace lt {
namespace {

bool rounds(const Context &ctx) {
    return ctx.options.activations == LT_ACTIVATIONS_NVFP4;
}

void multiply(Context &ctx, const GemmProblem &product) {
    if (product.p.rows == 0)
        return;
    if (ctx.hopper)
        persistent_gemm(ctx, product);
    else
        mma_gemm(ctx, product);
}

bf16 *scratch(const Context &ctx) {
    return static_cast<bf16 *>(ctx.workspace.scratch);
}

} // namespace

size_t fp4_scratch_bytes(const Context &ctx, const lt_op_limits &limits) {
    size_t hidden = sizeof(bf16) * limits.rows * limits.picks * limits.expert_dim;
    if (!rounds(ctx))
        return hidden;
    int most = LT_MAX(limits.rows, limits.logit_rows);
    size_t dense = sizeof(bf16) * LT_MIN(most, kFp4BatchRows) * limits.matrix_cols;
    size_t blas = ctx.fp4_blas ? fp4_blas_scratch_bytes(limits.matrix_cols) : 0;
    return LT_MAX(2 * hidden, LT_MAX(dense, blas));
}

void fp4_linear(Context &ctx, const lt_linear_params &p) {
    if (!rounds(ctx) || p.weight.count > 1)
        return multiply(ctx, {p, {}, 1});
    if (ctx.fp4_blas && fp4_blas_linear(ctx, p, ctx.workspace.scratch))
        return;
    for (int first = 0; first < p.rows; first += kFp4BatchRows) {
        GemmProblem product{some_rows(p, first, LT_MIN(kFp4BatchRows, p.rows - first)), {}, 1};
        round_fp4_input(ctx, product, nullptr, scratch(ctx), p.weight.cols);
        multiply(ctx, product);
    }
}

void fp4_experts(Context &ctx, const lt_experts_params &p) {
    GemmProblem up = gate_up_product(p, scratch(ctx)), down = down_product(p, scratch(ctx));
    if (!rounds(ctx)) {
        down.routing_ready = true;
        multiply(ctx, up);
        return multiply(ctx, down);
    }
    // Every expert rounds under its own scale, so each pick needs a row. The output has those, and is not yet in use.
    round_fp4_input(ctx, up, nullptr, static_cast<bf16 *>(p.out), p.gate_up.cols);
    // The kernel that rounds the hidden rows applies the gate, and writes over the gate values.
    up.p.gated = false, up.p.out_stride = down.p.x_stride = p.gate_up.rows;
    multiply(ctx, up);
    round_fp4_input(ctx, down, &p.gate_up, scratch(ctx), p.gate_up.rows);
    multiply(ctx, down);
}

void fp4_grouped(Context &ctx, const lt_grouped_params &p) {
    if (!rounds(ctx) || p.max_rows == 0)
        return multiply(ctx, masked_product(p));
    in_batches_of_experts(ctx, p, [&](const lt_grouped_params &some) {
        GemmProblem product = masked_product(some);
        round_fp4_input(ctx, product, nullptr, scratch(ctx), p.weight.cols);
        multiply(ctx, product);
    });
}

} // namespace lt
