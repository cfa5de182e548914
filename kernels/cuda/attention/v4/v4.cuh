// V4's operations on CUDA, and the plan that they share.
#pragma once

#include "kernels/cuda/attention/split_kv/plan.cuh"
#include "kernels/v4_attention.h"

namespace lt {

void v4_plan(lt_backend *, const lt_v4_plan_params *);
void v4_attention(lt_backend *, const lt_v4_attention_params *);
void v4_snapshots(lt_backend *, const lt_v4_snapshots_params *);

// With `is_early`, only the indexer's queries depend on the previous kernel, which triggers after its pdl_wait().
void v4_store(Context &, const lt_v4_store_params &, bool is_early = false);

struct V4AttentionParams : lt_v4_attention_params {
    const lt_sequence *sequence_of; // [rows]
    int page_shift;                 // a page has 2 to this power entries
    bool has_runs;                  // rows without a list are taken in runs, and so not by the sparse prefill kernel
};

void portable_v4_attention(Context &, const lt_v4_attention_params &);
void sparse_prefill_v4_attention(Context &, const V4AttentionParams &);
size_t v4_plan_bytes(const Context &, const lt_op_limits &);

// It takes the place of mla_plan's. Every row or run of rows is a unit, and its keys, 64 at a time, are its pages.
struct V4Plan {
    lt_sequence *sequence_of; // [rows]
    KvPlan window_only, indexed, dense;

    V4Plan(Carver &carver, const Context &ctx, const lt_op_limits &limits)
        : sequence_of(carver.take<lt_sequence>(limits.rows)), window_only(carver, ctx, limits),
          indexed(carver, ctx, limits), dense(carver, ctx, limits) {}

    static V4Plan of(const Context &ctx) {
        Carver carver(ctx.workspace.mla_plan);
        return {carver, ctx, ctx.limits};
    }
    __host__ __device__ const KvPlan &at_ratio(int ratio) const {
        return ratio == 0 ? window_only : ratio == LT_V4_INDEXED_RATIO ? indexed : dense;
    }
};

inline lt_attention_plan select_v4_attention(const Context &ctx, const lt_v4_cache &cache, int heads,
                                             const lt_batch &batch) {
    return lt_select_attention(gpu_of(ctx), lt_v4_shape(cache, heads, batch));
}

} // namespace lt
