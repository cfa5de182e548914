// Finds each row's sequence, and shares out the attention of V4's three kinds of layer, a block for each kind.
#include "kernels/cuda/attention/split_kv/partition.cuh"
#include "kernels/cuda/attention/v4/v4.cuh"

namespace lt {
namespace {

// These two write the units and return their number.
__device__ int list_rows(const lt_batch &batch, const lt_v4_cache &cache, int top_k, const KvPlan &plan) {
    int units = 0;
    for (int row = threadIdx.x; row - (int)threadIdx.x < batch.rows; row += kPlanThreads) {
        bool real = row < batch.rows && batch.cache_row[row] >= 0;
        if (row < batch.rows) {
            lt_v4_view view = lt_v4_view_at(cache, top_k, batch.position[row]);
            plan.units[row] = {row, 1, view.window_keys + view.entries - 1, view.listed ? kFromList : 0};
        }
        units += __syncthreads_count(real);
    }
    return units;
}

// Rows that have a list are left out. A unit's position counts in its keys, of which the last are its own tokens'.
__device__ int list_runs(const lt_batch &batch, const lt_v4_cache &cache, int top_k, int length, const KvPlan &plan) {
    int units = 0, first_listed = top_k ? lt_first_listed(top_k, cache.ratio) : INT32_MAX;
    for (int s = 0; s < batch.sequences; s++) {
        lt_sequence sequence = batch.sequence[s];
        int rows = sequence.rows ? max(min(sequence.rows, first_listed - sequence.position), 0) : 0;
        for (int i = threadIdx.x; i * length < rows; i += kPlanThreads) {
            int tokens = min(length, rows - i * length), position = sequence.position + i * length;
            int before = lt_v4_view_at(cache, 0, position + tokens - 1).entries + min(position, cache.window - 1);
            plan.units[units + i] = {sequence.first_row + i * length, tokens, before, 0};
        }
        units += LT_CEIL_DIV(rows, length);
    }
    return units;
}

// Like mla_plan's kernel it does not call pdl_trigger(), so later kernels may read the plan and the batch before
// pdl_wait(). The last block finds the sequences.
__global__ __launch_bounds__(kPlanThreads) void plan_kernel(const __grid_constant__ lt_v4_plan_params p,
                                                            const __grid_constant__ lt_kv_tiling tiling,
                                                            const __grid_constant__ V4Plan plans) {
    pdl_wait();
    const lt_batch &batch = p.batch;
    if (blockIdx.x == gridDim.x - 1) {
        int team = LT_MIN(LT_ROUND_UP(batch.max_sequence_rows, 4), kPlanThreads), teams = kPlanThreads / team;
        for (int s = threadIdx.x / team; s < batch.sequences && threadIdx.x < teams * team; s += teams) {
            lt_sequence sequence = batch.sequence[s];
            for (int i = threadIdx.x % team; i < sequence.rows; i += team)
                plans.sequence_of[sequence.first_row + i] = sequence;
        }
        return;
    }
    lt_v4_cache cache = p.cache;
    cache.ratio = blockIdx.x == 0 ? 0 : blockIdx.x == 1 ? LT_V4_INDEXED_RATIO : LT_V4_PAGE_TOKENS;
    const KvPlan &plan = plans.at_ratio(cache.ratio);
    int top_k = cache.ratio == LT_V4_INDEXED_RATIO ? p.top_k : 0;
    cut_into_parts(plan, tiling,
                   tiling.unit_tokens > 1 ? list_runs(batch, cache, top_k, tiling.unit_tokens, plan)
                                          : list_rows(batch, cache, top_k, plan));
}

} // namespace

size_t v4_plan_bytes(const Context &ctx, const lt_op_limits &limits) {
    Carver carver(nullptr);
    V4Plan measured(carver, ctx, limits);
    return carver.used;
}

void v4_plan(lt_backend *backend, const lt_v4_plan_params *p) {
    Context &ctx = context(backend);
    lt_v4_cache window_only = p->cache; // V4.1 has such layers beside those with FP4 entries, which need no plan
    window_only.ratio = 0;
    lt_attention_plan plan = select_v4_attention(ctx, window_only, p->heads, p->batch);
    bool has_units = plan.kernel == LT_ATTENTION_SM90_ABSORBED || plan.tiling.unit_tokens > 1;
    if (p->batch.max_sequence_rows > 0)
        launch(ctx, "v4_plan", plan_kernel, {has_units ? 4u : 1u, kPlanThreads}, *p, plan.tiling, V4Plan::of(ctx));
}

} // namespace lt
