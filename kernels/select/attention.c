/* The rules that choose an attention kernel. The thresholds were measured on an H200 with `make bench`. */
#include "kernels/select/attention.h"

#include <math.h>

#include "kernels/expanded.h"

/* ---- GQA ---- */

/* The prefill kernel runs at three times the paged one's rate, but takes two launches for each sequence and a block
 * for every 128 queries of a head. So a sequence must occupy a quarter of the card, and for longer than two launches.
 */
static int32_t gqa_expanded_rows(lt_attention_shape s) {
    const double least_head_rows = 4096, least_head_pairs = 6e6;
    double position = s.position;
    double for_pairs = sqrt(position * position + 2 * least_head_pairs / s.heads) - position;
    return (int32_t)ceil(fmax(least_head_rows / s.heads, for_pairs));
}

static lt_attention_plan select_gqa(lt_gpu gpu, lt_attention_shape s) {
    lt_attention_plan plan = {LT_ATTENTION_SM80_PAGED, .expanded_rows = INT32_MAX};
    if (!gpu.sm90 || (s.value_dim != 64 && s.value_dim != 128))
        return plan;
    if (s.may_expand)
        plan.expanded_rows = gqa_expanded_rows(s);
    if (s.sequence_rows == 1 && s.heads <= LT_SM90_MOST_GROUP * s.kv_heads && s.kv_heads <= gpu.multiprocessors) {
        plan.kernel = LT_ATTENTION_SM90_GQA_DECODE;
        /* Two blocks fit a multiprocessor. */
        int32_t parts = LT_MIN(2 * gpu.multiprocessors / s.kv_heads, gpu.multiprocessors);
        plan.tiling = (lt_kv_tiling){LT_SM90_MOST_GROUP, .unit_tokens = 1, .lanes = s.kv_heads, .parts = parts};
    }
    return plan;
}

/* ---- MLA and V4 ---- */

/* Expanding the context pays once enough queries share it, and they give every multiprocessor a block. */
static int32_t mla_expanded_rows(lt_attention_shape s) {
    enum { LEAST_HEAD_ROWS = 16384 };
    return LT_MAX(LT_EXPANDED_LEAST_ROWS, LEAST_HEAD_ROWS / s.heads);
}

/* In the expanded form a sparse query still pays for every key, and for its share of expanding them. The absorbed form
 * pays only for the listed keys, but for no fewer than 50 heads, since gathering them then sets its pace. */
static bool masking_pays(lt_attention_shape s) {
    const double absorbed_cost = 3, setup_rows = 1024; /* the former of a head and a key, against the expanded form's */
    double rows = LT_MAX(s.sequence_rows, mla_expanded_rows(s)), keys = s.position + rows / 2;
    return s.position + rows <= LT_EXPANDED_MAX_SPARSE_CONTEXT &&
           keys * s.heads * (1 + setup_rows / rows) <= absorbed_cost * fmin(keys, s.top_k) * LT_MAX(s.heads, 50);
}

static lt_kv_tiling absorbed_tiling(lt_gpu gpu, lt_attention_shape s) {
    bool sparse = s.top_k > 0;
    int32_t wanted = sparse ? s.heads : s.sequence_rows * s.heads;
    /* With short contexts, a few drafts finish soonest if each reads the keys for itself in the small batches' kernel.
     */
    if (s.is_short && s.batch_rows <= LT_SHORT_BATCH_ROWS && s.heads <= 16)
        wanted = s.heads;
    int32_t tile_rows = wanted <= 16 ? 16 : wanted <= 32 ? 32 : LT_SM90_MOST_TILE_ROWS;
    /* A few short lists cannot occupy the card, and narrow tiles start and finish sooner. */
    int32_t pages = s.batch_rows * LT_CEIL_DIV(s.top_k, LT_PAGE_TOKENS);
    while (sparse && tile_rows > 16 && pages * LT_CEIL_DIV(s.heads, tile_rows / 2) <= 2 * gpu.multiprocessors)
        tile_rows /= 2;
    int32_t lanes = LT_CEIL_DIV(s.heads, tile_rows);
    return (lt_kv_tiling){tile_rows, .unit_tokens = sparse ? 1 : LT_MAX(1, tile_rows / s.heads), .lanes = lanes,
                          .parts = LT_MAX(1, gpu.multiprocessors / lanes)};
}

/* It does not split the keys, so the rows alone must fill the card. On sm90 it wins only for V4 with few heads, where
 * the two query terms double the cost of a wgmma that is mostly padding. */
static bool takes_sparse_prefill(lt_gpu gpu, lt_attention_shape s) {
    bool fills_card = s.sequence_rows >= 64 && s.batch_rows * LT_CEIL_DIV(s.heads, 16) >= 3 * gpu.multiprocessors;
    return fills_card && (!gpu.sm90 || (s.kind == LT_MQA_WINDOWED && s.heads <= 16));
}

static lt_attention_plan select_shared_key(lt_gpu gpu, lt_attention_shape s) {
    /* V4's number of keys differs by layer and position. It only guides the width of the tiles. */
    enum { USUAL_V4_KEYS = 640 };
    if (s.kind == LT_MQA_WINDOWED)
        s.top_k = USUAL_V4_KEYS;
    lt_attention_plan plan = {LT_ATTENTION_SM80_PAGED, absorbed_tiling(gpu, s), .expanded_rows = INT32_MAX};
    if (s.dtype != LT_FP8 || s.value_dim != LT_SM90_LATENT_DIM || s.rope_dim != LT_SM90_ROPE_DIM)
        return plan;
    if (takes_sparse_prefill(gpu, s)) {
        plan.kernel = LT_ATTENTION_SM80_SPARSE_PREFILL;
        if (gpu.sm90 && s.heads % 4 == 0) /* a warp stages four heads of one token at a time */
            plan.tiling =
                (lt_kv_tiling){LT_SM90_MOST_TILE_ROWS, LT_SM90_MOST_TILE_ROWS / s.heads, 1, gpu.multiprocessors};
        return plan;
    }
    if (!gpu.sm90)
        return plan;
    plan.kernel = LT_ATTENTION_SM90_ABSORBED;
    /* The small kernel lets the next GEMM start early. */
    plan.is_small_batch = plan.tiling.tile_rows == 16 && s.batch_rows <= (s.kind == LT_MLA ? LT_SHORT_BATCH_ROWS : 32);
    /* V4 keeps its queries in BF16, and rounding them to FP8 would move its results by some percent. */
    plan.rounds_queries = s.kind == LT_MLA && gpu.activations != LT_ACTIVATIONS_BF16;
    if (s.may_expand && s.kind == LT_MLA && (s.top_k == 0 || masking_pays(s)))
        plan.expanded_rows = mla_expanded_rows(s);
    return plan;
}

lt_attention_plan lt_select_attention(lt_gpu gpu, lt_attention_shape shape) {
    if (shape.kind == LT_MQA_FP4_ENTRIES)
        return (lt_attention_plan){LT_ATTENTION_SM80_FP4_ENTRIES, .expanded_rows = INT32_MAX};
    lt_attention_plan plan = (shape.kind == LT_GQA ? select_gqa : select_shared_key)(gpu, shape);
    if (shape.sequence_rows >= plan.expanded_rows)
        plan.kernel = LT_ATTENTION_SM90_PREFILL;
    return plan;
}
