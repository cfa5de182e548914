// The operation `experts`: asks lt_select_moe for a plan, and runs the fused kernel or two grouped GEMMs with the
// quantisation of activations before each.
#include <algorithm>

#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/moe/sm90_fused_experts.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

// The two GEMMs, which meet in `hidden`: [routed slots][down.cols].
GemmProblem gate_up_problem(const lt_experts_params &p, void *hidden) {
    return {
        {p.rows, p.gate_up, nullptr, true, p.x, p.gate_up.cols, 0, hidden, p.down.cols}, p.routing, p.routing.top_k};
}

GemmProblem down_problem(const lt_experts_params &p, const void *hidden) {
    return {{p.rows, p.down, nullptr, false, hidden, p.down.cols, 0, p.out, p.down.rows}, p.routing, 1, true};
}

// W16A16, W8A16 and W4A16, on activations that are first rounded to FP8's values if the plan says so.
void bf16_experts(Context &ctx, const lt_experts_params &p, const lt_moe_plan &plan) {
    int dim = p.gate_up.cols, width = p.down.cols, slots = p.rows * p.routing.top_k;
    bool rounds = plan.down.act_quant == LT_ACT_FP8_PER_BLOCK;
    Carver scratch(ctx.workspace.scratch);
    bf16 *hidden = scratch.take<bf16>((size_t)slots * width), *rounded = scratch.take<bf16>((size_t)p.rows * dim);
    GemmProblem up = gate_up_problem(p, hidden), down = down_problem(p, hidden);
    down.routing_ready = !rounds;
    if (rounds)
        round_rows_to_fp8(ctx, {p.rows, dim, p.x, dim}, rounded), up.p.x = rounded;
    launch_gemm(ctx, up, plan.gate_up);
    if (rounds)
        round_rows_to_fp8(ctx, {slots, width, hidden, width}, hidden);
    launch_gemm(ctx, down, plan.down);
}

// W4A4's results, from the W4A16 kernels.
void w4a4_experts(Context &ctx, const lt_experts_params &p, const lt_moe_plan &plan) {
    auto hidden = static_cast<bf16 *>(ctx.workspace.scratch);
    GemmProblem up = gate_up_problem(p, hidden), down = down_problem(p, hidden);
    // Every expert has its own input scale, so each slot needs a row. The output has those, and is not yet in use.
    round_input_to_nvfp4(ctx, up, nullptr, static_cast<bf16 *>(p.out), p.gate_up.cols);
    // The kernel that rounds the hidden rows applies SwiGLU, and writes over the gate values.
    up.p.gated = false, up.p.out_stride = down.p.x_stride = p.gate_up.rows;
    launch_gemm(ctx, up, plan.gate_up);
    round_input_to_nvfp4(ctx, down, &p.gate_up, hidden, p.gate_up.rows);
    launch_gemm(ctx, down, plan.down);
}

void w8a8_experts(Context &ctx, const lt_experts_params &p, const lt_moe_plan &plan) {
    Carver scratch(ctx.workspace.scratch);
    Fp8Rows x(scratch, p.rows, p.gate_up.cols), hidden(scratch, p.rows * p.routing.top_k, p.down.cols);
    GemmProblem up = gate_up_problem(p, nullptr), down = down_problem(p, nullptr);
    down.routing_ready = true;
    up.routing_ready = quantise_rows(ctx, {p.rows, p.gate_up.cols, p.x, p.gate_up.cols}, x);
    cooperative_gemm(ctx, up, plan.gate_up, x, hidden);
    cooperative_gemm(ctx, down, plan.down, hidden);
}

// A hidden row's scale depends on all its tiles, so it is quantised by a kernel of its own and not in the epilogue.
void w4a8_experts(Context &ctx, const lt_experts_params &p, const lt_moe_plan &plan) {
    int dim = p.gate_up.cols, width = p.down.cols, slots = p.rows * p.routing.top_k;
    Carver scratch(ctx.workspace.scratch);
    bf16 *hidden = scratch.take<bf16>((size_t)slots * width);
    Fp8TokenRows x(scratch, p.rows, dim), hidden_fp8(scratch, slots, width, hidden);
    GemmProblem up = gate_up_problem(p, hidden), down = down_problem(p, nullptr);
    up.routing_ready = down.routing_ready = true;
    quantise_rows_per_token(ctx, {p.rows, dim, p.x, dim}, nullptr, x);
    w4a8_gemm(ctx, up, plan.gate_up, x);
    quantise_rows_per_token(ctx, {slots, width, hidden, width}, p.routing.expert, hidden_fp8);
    w4a8_gemm(ctx, down, plan.down, hidden_fp8);
}

// Every token has the shared experts in its last slots, with weight 1.
void dense_shared_experts(Context &ctx, const lt_experts_params &p) {
    int dim = p.shared_down.rows, width = p.shared_down.cols, count = p.shared_down.count, top_k = p.routing.top_k;
    ScratchLease hidden(ctx, sizeof(bf16) * p.rows * width);
    for (int i = 0; i < count; i++) {
        bf16 *out = static_cast<bf16 *>(p.out) + (top_k - count + i) * dim;
        lt_linear_params up{p.rows, one_matrix(p.shared_gate_up, i), nullptr, true, p.x, dim, 0, hidden.memory, width};
        lt_linear_params down{p.rows,     one_matrix(p.shared_down, i), nullptr, false, hidden.memory, width, 0, out,
                              top_k * dim};
        linear(&ctx, &up);
        linear(&ctx, &down);
    }
}

} // namespace

lt_moe_shape moe_shape(const lt_experts_params &p) {
    auto set_of = [](const lt_matrix &gate_up, const lt_matrix &down) {
        return lt_expert_set{down.dtype, down.count, down.cols, gate_up.gated_width, lt_has_fine_scales(&down) != 0};
    };
    const lt_routing &routing = p.routing;
    return {p.rows,
            p.down.rows,
            routing.experts,
            routing.top_k,
            routing.ep_size,
            set_of(p.gate_up, p.down),
            set_of(p.shared_gate_up, p.shared_down)};
}

size_t experts_scratch_bytes(const Context &ctx, const lt_op_limits &limits) {
    int slots = limits.rows * limits.top_k;
    Carver a16(nullptr), w8a8(nullptr), w4a4(nullptr);
    a16.take<bf16>((size_t)slots * limits.expert_dim);
    Carver w4a8 = a16;
    if (ctx.options.activations == LT_ACTIVATIONS_FP8)
        a16.take<bf16>((size_t)limits.rows * limits.hidden_dim);
    Fp8Rows x(w8a8, limits.rows, limits.hidden_dim), hidden(w8a8, slots, limits.expert_dim);
    Fp8TokenRows token_x(w4a8, limits.rows, limits.hidden_dim), token_hidden(w4a8, slots, limits.expert_dim, nullptr);
    if (ctx.options.activations == LT_ACTIVATIONS_NVFP4)
        w4a4.take<bf16>((size_t)slots * 2 * limits.expert_dim);
    lt_op_limits dense{.rows = limits.experts ? limits.rows : 0,
                       .matrix_cols = LT_MAX(limits.hidden_dim, limits.expert_dim),
                       .gated_rows = 2 * limits.expert_dim};
    Carver shared(nullptr);
    shared.take<bf16>((size_t)limits.rows * limits.expert_dim), shared.take<char>(linear_scratch_bytes(ctx, dense));
    return std::max({a16.used, w8a8.used, w4a8.used, w4a4.used, shared.used});
}

void experts(Context &ctx, const lt_experts_params &p, const SinkhornWork &sinkhorn) {
    lt_moe_plan plan = lt_select_moe(gpu_of(ctx), moe_shape(p));
    if (plan.path == LT_MOE_SM90_FUSED) {
        fused_experts(ctx, p, plan, sinkhorn);
    } else if (plan.path == LT_MOE_SPLIT_SHARED) {
        experts(ctx, lt_some_experts(p, false));
        dense_shared_experts(ctx, p);
    } else if (plan.down.kernel == LT_GEMM_SM90_COOPERATIVE && p.down.dtype == LT_FP8) {
        w8a8_experts(ctx, p, plan);
    } else if (plan.down.kernel == LT_GEMM_SM90_W4A8) {
        w4a8_experts(ctx, p, plan);
    } else if (plan.down.act_quant == LT_ACT_NVFP4) {
        w4a4_experts(ctx, p, plan);
    } else {
        bf16_experts(ctx, p, plan);
    }
    ctx.workspace.quantised = {};
}

} // namespace lt
