// Builds the plan of plan.cuh on the device, where the sequences' lengths are.
#include "kernels/cuda/attention/mla/plan.cuh"

#include "kernels/cuda/attention/mla/split_kv.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

// This kernel does not release its dependents early, so every later kernel may read the plan and the batch before
// pdl_wait().
__global__ __launch_bounds__(kPlanThreads) void plan_kernel(lt_batch batch, int top_k, MlaTiling tiling, MlaPlan plan) {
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

bool mla_is_tuned(lt_backend *backend, lt_mla_cache cache) {
    return context(backend).hopper && cache.dtype == LT_FP8 && cache.latent_dim == kLatentDim &&
           cache.rope_dim == kRopeDim;
}

size_t mla_plan_bytes(const Context &ctx, const lt_op_limits &limits) {
    Carver carver(nullptr);
    MlaPlan measured(carver, ctx, limits);
    return carver.used;
}

void mla_plan(lt_backend *backend, const lt_mla_plan_params *p) {
    Context &ctx = context(backend);
    // The indexer counts on this kernel too, to read the batch early.
    if (mla_is_tuned(backend, p->cache) || (ctx.dependent_launch && p->top_k > 0))
        launch(ctx, "mla_plan", plan_kernel, {1, kPlanThreads}, p->batch, p->top_k,
               MlaTiling(ctx, p->batch, p->heads, p->top_k), MlaPlan::of(ctx));
}

} // namespace lt
