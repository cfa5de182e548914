// Builds the split-KV schedule of plan.cuh for MLA and GQA. It runs on the device, where the sequences' lengths are.
#include "kernels/cuda/attention/split_kv/plan.cuh"

#include "kernels/cuda/attention/split_kv/partition.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

// This kernel does not call pdl_trigger(), so every later kernel may read the plan, the batch and the cache rows of
// earlier steps before its own pdl_wait(). Sequences with more than batch.max_sequence_rows are left out.
__global__ __launch_bounds__(kPlanThreads) void plan_kernel(lt_batch batch, int top_k, lt_kv_tiling tiling,
                                                            KvPlan plan) {
    pdl_wait();
    auto rows_of = [&](int s) { return batch.sequence[s].rows > batch.max_sequence_rows ? 0 : batch.sequence[s].rows; };
    int units = scan(
        batch.sequences, [&](int s) { return LT_CEIL_DIV(rows_of(s), tiling.unit_tokens); },
        [&](int s, int unit) {
            lt_sequence sequence = batch.sequence[s];
            sequence.rows = rows_of(s);
            int most_seen = top_k > 0 ? top_k : INT32_MAX;
            for (int at = 0; at < sequence.rows; at += tiling.unit_tokens) {
                int position = sequence.position + at;
                plan.units[unit++] = {sequence.first_row + at, min(tiling.unit_tokens, sequence.rows - at),
                                      min(position, most_seen - 1),
                                      position < most_seen ? sequence.first_page : kFromList};
            }
        });
    cut_into_parts(plan, tiling, units);
}

} // namespace

size_t mla_plan_bytes(const Context &ctx, const lt_op_limits &limits) {
    Carver carver(nullptr);
    KvPlan measured(carver, ctx, limits);
    return carver.used;
}

void mla_plan(lt_backend *backend, const lt_mla_plan_params *p) {
    Context &ctx = context(backend);
    lt_attention_plan plan = lt_select_attention(gpu_of(ctx), lt_mla_shape(p->cache, p->heads, p->top_k, p->batch));
    // The indexer counts on this kernel too, to read the batch early.
    if (plan.kernel == LT_ATTENTION_SM90_ABSORBED || (ctx.dependent_launch && p->top_k > 0))
        launch(ctx, "mla_plan", plan_kernel, {1, kPlanThreads}, p->batch, p->top_k, plan.tiling, KvPlan::of(ctx));
}

void gqa_plan(lt_backend *backend, const lt_gqa_plan_params *p) {
    Context &ctx = context(backend);
    lt_batch decodes = p->batch;
    decodes.max_sequence_rows = 1;
    lt_attention_plan plan = lt_select_attention(gpu_of(ctx), lt_gqa_shape(p->cache, p->heads, decodes));
    if (plan.kernel == LT_ATTENTION_SM90_GQA_DECODE)
        launch(ctx, "gqa_plan", plan_kernel, {1, kPlanThreads}, decodes, 0, plan.tiling, KvPlan::of(ctx));
}

} // namespace lt
