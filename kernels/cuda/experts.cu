// Chooses how the experts run: in one kernel when each has few rows, on FP8 tensor cores when each has many, and
// otherwise as two products that take the activations as they are.
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/fp4.cuh"
#include "kernels/cuda/fp8_product.cuh"
#include "kernels/cuda/fused_experts.cuh"

namespace lt {
namespace {

// Rounding the activations pays only with more rows than this in all, and for each expert.
constexpr int kFewRows = 64, kFewRowsEach = 24, kFewMaskedRows = 32;

void unrounded_experts(Context &ctx, const lt_experts_params &p) {
    int dim = p.gate_up.cols, width = p.down.cols, picks = p.rows * p.routing.picks;
    Carver scratch(ctx.workspace.scratch);
    bf16 *hidden = scratch.take<bf16>((size_t)picks * width), *rounded = scratch.take<bf16>((size_t)p.rows * dim);
    Product up = gate_up_product(p, hidden), down = down_product(p, hidden);
    down.routing_ready = !must_round(ctx, p.down);
    if (must_round(ctx, p.gate_up))
        round_rows(ctx, {p.rows, dim, p.x, dim}, rounded), up.p.x = rounded;
    unrounded_product(ctx, up);
    if (must_round(ctx, p.down))
        round_rows(ctx, {picks, width, hidden, width}, hidden);
    unrounded_product(ctx, down);
}

void separate_products(Context &ctx, const lt_experts_params &p) {
    if (p.down.dtype == LT_FP4)
        return fp4_experts(ctx, p);
    Product up = gate_up_product(p, nullptr);
    if (p.rows <= kFewRows || rows_each(up) <= kFewRowsEach || !suits_fp8_product(ctx, p.down) ||
        !suits_fp8_product(ctx, p.gate_up))
        return unrounded_experts(ctx, p);
    Carver scratch(ctx.workspace.scratch);
    Fp8Rows x(scratch, p.rows, p.gate_up.cols, p.down.dtype);
    Fp8Rows hidden(scratch, p.rows * p.routing.picks, p.down.cols, p.down.dtype);
    quantise_rows(ctx, {p.rows, p.gate_up.cols, p.x, p.gate_up.cols}, x);
    Product down = down_product(p, nullptr);
    up.routing_ready = down.routing_ready = true;
    fp8_product(ctx, up, x, hidden);
    fp8_product(ctx, down, hidden, hidden);
}

} // namespace

size_t experts_scratch_bytes(const Context &, const lt_op_limits &limits) {
    Carver widening(nullptr), fp8(nullptr);
    widening.take<bf16>((size_t)limits.rows * limits.picks * limits.expert_dim);
    widening.take<bf16>((size_t)limits.rows * limits.hidden_dim);
    Fp8Rows x(fp8, limits.rows, limits.hidden_dim), hidden(fp8, limits.rows * limits.picks, limits.expert_dim);
    return LT_MAX(widening.used, fp8.used);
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

// With `fp8`, the product takes the rounded rows as FP8.
void rounded_grouped(Context &ctx, const lt_grouped_params &p, bool fp8) {
    Product product = masked_product(p);
    Bf16Rows rows{p.weight.count * p.max_rows, p.weight.cols, p.x, p.weight.cols, p.count, p.max_rows};
    product.routing_ready = true;
    Carver scratch(ctx.workspace.scratch);
    if (fp8) {
        Fp8Rows x(scratch, rows.rows, rows.cols, p.weight.dtype);
        quantise_rows(ctx, rows, x);
        return fp8_product(ctx, product, x, x);
    }
    round_rows(ctx, rows, static_cast<bf16 *>(ctx.workspace.scratch));
    product.p.x = ctx.workspace.scratch;
    unrounded_product(ctx, product);
}

} // namespace

void grouped(lt_backend *backend, const lt_grouped_params *p) {
    Context &ctx = context(backend);
    if (p->weight.dtype == LT_FP4)
        return fp4_grouped(ctx, *p);
    bool fp8 =
        p->max_rows > kFewMaskedRows && (!p->gated || p->weight.dtype == LT_MXFP4) && suits_fp8_product(ctx, p->weight);
    if (!fp8 && !must_round(ctx, p->weight))
        return unrounded_product(ctx, masked_product(*p));
    in_batches_of_experts(ctx, *p, [&](const lt_grouped_params &some) { rounded_grouped(ctx, some, fp8); });
}

} // namespace lt
