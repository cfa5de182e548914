// Chooses how the experts run: in one kernel when each has few rows, on FP8 tensor cores when each has many, and
// otherwise as two products that take the activations as they are.
#include <algorithm>

#include "kernels/cuda/gemm/nvfp4.cuh"
#include "kernels/cuda/gemm/sm90_w4a8.cuh"
#include "kernels/cuda/gemm/sm90_w8a8.cuh"
#include "kernels/cuda/moe/sm90_fused_experts.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

// Rounding the activations pays only with more rows than this in all, and for each expert.
constexpr int kFewRows = 64, kFewRowsEach = 24, kFewMxRowsEach = 12, kFewMaskedRows = 32;

void unrounded_experts(Context &ctx, const lt_experts_params &p) {
    int dim = p.gate_up.cols, width = p.down.cols, picks = p.rows * p.routing.picks;
    Carver scratch(ctx.workspace.scratch);
    bf16 *hidden = scratch.take<bf16>((size_t)picks * width), *rounded = scratch.take<bf16>((size_t)p.rows * dim);
    GemmProblem up = gate_up_product(p, hidden), down = down_product(p, hidden);
    down.routing_ready = !must_round(ctx, p.down);
    if (must_round(ctx, p.gate_up))
        round_rows(ctx, {p.rows, dim, p.x, dim}, rounded), up.p.x = rounded;
    unrounded_product(ctx, up);
    if (must_round(ctx, p.down))
        round_rows(ctx, {picks, width, hidden, width}, hidden);
    unrounded_product(ctx, down);
}

void fp8_experts(Context &ctx, const lt_experts_params &p) {
    Carver scratch(ctx.workspace.scratch);
    Fp8Rows x(scratch, p.rows, p.gate_up.cols), hidden(scratch, p.rows * p.routing.picks, p.down.cols);
    GemmProblem up = gate_up_product(p, nullptr), down = down_product(p, nullptr);
    up.routing_ready = down.routing_ready = true;
    quantise_rows(ctx, {p.rows, p.gate_up.cols, p.x, p.gate_up.cols}, x);
    w8a8_gemm(ctx, up, x, hidden);
    w8a8_gemm(ctx, down, hidden, hidden);
}

// A hidden row's scale depends on all its tiles, so it is rounded in a pass of its own.
void mxfp4_experts(Context &ctx, const lt_experts_params &p) {
    int dim = p.gate_up.cols, width = p.down.cols, picks = p.rows * p.routing.picks;
    Carver scratch(ctx.workspace.scratch);
    bf16 *hidden = scratch.take<bf16>((size_t)picks * width);
    MxRows x(scratch, p.rows, dim), rounded(scratch, picks, width, hidden);
    GemmProblem up = gate_up_product(p, hidden), down = down_product(p, nullptr);
    up.routing_ready = down.routing_ready = true;
    round_mx_rows(ctx, {p.rows, dim, p.x, dim}, nullptr, x);
    w4a8_gemm(ctx, up, x);
    round_mx_rows(ctx, {picks, width, hidden, width}, p.routing.expert, rounded);
    w4a8_gemm(ctx, down, rounded);
}

void separate_products(Context &ctx, const lt_experts_params &p) {
    int few = p.down.dtype == LT_MXFP4 ? kFewMxRowsEach : kFewRowsEach;
    bool busy = p.rows > kFewRows && rows_each(gate_up_product(p, nullptr)) > few;
    if (p.down.dtype == LT_NVFP4)
        fp4_experts(ctx, p);
    else if (busy && suits_w8a8_gemm(ctx, p.gate_up) && suits_w8a8_gemm(ctx, p.down))
        fp8_experts(ctx, p);
    else if (busy && suits_w4a8_gemm(ctx, p.gate_up) && suits_w4a8_gemm(ctx, p.down))
        mxfp4_experts(ctx, p);
    else
        unrounded_experts(ctx, p);
}

} // namespace

size_t experts_scratch_bytes(const Context &, const lt_op_limits &limits) {
    int picks = limits.rows * limits.picks;
    Carver widening(nullptr), fp8(nullptr);
    widening.take<bf16>((size_t)picks * limits.expert_dim);
    Carver mxfp4 = widening;
    widening.take<bf16>((size_t)limits.rows * limits.hidden_dim);
    Fp8Rows x(fp8, limits.rows, limits.hidden_dim), hidden(fp8, picks, limits.expert_dim);
    MxRows mx_x(mxfp4, limits.rows, limits.hidden_dim), mx_hidden(mxfp4, picks, limits.expert_dim, nullptr);
    return std::max({widening.used, fp8.used, mxfp4.used});
}

void experts(lt_backend *backend, const lt_experts_params *p) {
    Context &ctx = context(backend);
    if (suits_fused_experts(ctx, *p))
        return fused_experts(ctx, *p);
    if (!p->shared_down.count)
        return separate_products(ctx, *p);
    for (bool shared : {false, true}) {
        lt_experts_params some = lt_some_experts(*p, shared);
        experts(backend, &some);
    }
}

namespace {

bool takes_fp8(const Context &ctx, const lt_grouped_params &p) {
    return p.max_rows > kFewMaskedRows &&
           (suits_w4a8_gemm(ctx, p.weight) || (!p.gated && suits_w8a8_gemm(ctx, p.weight)));
}

void rounded_grouped(Context &ctx, const lt_grouped_params &p) {
    GemmProblem product = masked_product(p);
    Bf16Rows rows{p.weight.count * p.max_rows, p.weight.cols, p.x, p.weight.cols, p.count, p.max_rows};
    product.routing_ready = true;
    Carver scratch(ctx.workspace.scratch);
    if (!takes_fp8(ctx, p)) {
        round_rows(ctx, rows, static_cast<bf16 *>(ctx.workspace.scratch));
        product.p.x = ctx.workspace.scratch;
        unrounded_product(ctx, product);
    } else if (p.weight.dtype == LT_MXFP4) {
        MxRows x(scratch, rows.rows, rows.cols);
        round_mx_rows(ctx, rows, nullptr, x);
        w4a8_gemm(ctx, product, x);
    } else {
        Fp8Rows x(scratch, rows.rows, rows.cols);
        quantise_rows(ctx, rows, x);
        w8a8_gemm(ctx, product, x, x);
    }
}

} // namespace

void grouped(lt_backend *backend, const lt_grouped_params *p) {
    Context &ctx = context(backend);
    if (p->weight.dtype == LT_NVFP4)
        return fp4_grouped(ctx, *p);
    if (!takes_fp8(ctx, *p) && !must_round(ctx, p->weight))
        return unrounded_product(ctx, masked_product(*p));
    in_batches_of_experts(ctx, *p, [&](const lt_grouped_params &some) { rounded_grouped(ctx, some); });
}

} // namespace lt
