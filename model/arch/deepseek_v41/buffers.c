/* V4.1's work buffers. */
#include "model/arch/deepseek_v41/deepseek_v41.h"

/* Rows that are scored at a time at the longest context. On a GPU they fill the card, and take 512 MiB. */
enum { GPU_WINDOW_ROWS = 128, CPU_WINDOW_ROWS = 32 };

static lt_sparse_indices take_list(const lt_model *model, lt_bump *bump, int32_t top_k, int32_t among) {
    if (top_k == 0 || among <= top_k)
        return (lt_sparse_indices){0};
    return (lt_sparse_indices){top_k, lt_bump_take(bump, sizeof(int32_t) * model->limits.rows * top_k)};
}

/* What must last from one layer to another. */
static void take_lasting(lt_model *model, lt_bump *bump, int32_t engram_width) {
    const lt_model_config *c = &model->config;
    const lt_layout layout = model->share.layout;
    lt_v41_buffers *own = LT_OWN(lt_v41_buffers, model->buffers.own);
    int32_t keys = model->limits.context_tokens, ranks = layout.dp_attention ? layout.ranks : 1;
    lt_v4_lay_out_streams(model, bump);
    model->buffers.index.choice = take_list(model, bump, c->index_topk, keys);
    own->candidates =
        take_list(model, bump, lt_v41_config_of(c)->candidate_blocks, LT_CEIL_DIV(keys, LT_V41_BLOCK_KEYS));
    own->narrowed = lt_bump_take(bump, sizeof *own->narrowed * model->limits.sequences);
    own->ngram = lt_bump_take(bump, engram_width ? sizeof *own->ngram * ranks * model->limits.rows : 0);
    own->embeddings = lt_take_rows(model, bump, (int64_t)ranks * engram_width);
}

static size_t lay_out_attention(lt_model *model, lt_bump bump) {
    const lt_model_config *c = &model->config;
    lt_index_buffers *index = &model->buffers.index;
    lt_v41_buffers *own = LT_OWN(lt_v41_buffers, model->buffers.own);
    int32_t rows = LT_MIN(model->limits.rows, model->backend->is_gpu ? GPU_WINDOW_ROWS : CPU_WINDOW_ROWS);
    lt_v4_lay_out_projections(model, &bump);
    own->latent = lt_take_rows(model, &bump, c->head_dim);
    own->index_key = lt_take_rows(model, &bump, LT_V41_INDEX_DIM);
    index->head_weight = lt_bump_take(&bump, sizeof(float) * model->limits.rows * c->index_n_heads);

    lt_bump scores = bump;
    own->score_floats =
        index->choice.top_k ? (size_t)rows * LT_ROUND_UP(model->limits.context_tokens, LT_PAGE_TOKENS) : 0;
    index->window.scores = lt_bump_take(&scores, sizeof(float) * own->score_floats);
    own->block_scores =
        lt_bump_take(&scores, own->candidates.top_k ? sizeof(float) * own->score_floats / LT_V41_BLOCK_KEYS : 0);
    model->buffers.mixed = lt_take_rows(model, &bump, model->limits.heads * c->head_dim);
    return LT_MAX(bump.used, scores.used);
}

void lt_v41_lay_out(lt_model *model, lt_bump *bump) {
    const lt_model_config *c = &model->config;
    const lt_layout layout = model->share.layout;
    lt_v41_buffers *own = LT_OWN(lt_v41_buffers, model->buffers.own);
    bool has_engram = lt_v41_latest(c, c->num_hidden_layers, LT_HAS_ENGRAM) >= 0;
    int32_t engram_width = has_engram ? lt_v41_config_of(c)->engram_columns * lt_v41_config_of(c)->engram_dim : 0;
    take_lasting(model, bump, engram_width);
    size_t ffn_end = lt_ffn_lay_out(model, bump), attention_end = lay_out_attention(model, *bump);
    /* A rank that is the only one leaves its experts' results in the FFN's buffers until Engram's gate adds them up. */
    if (layout.ranks == 1)
        bump->used = ffn_end;
    own->own_embeddings = lt_take_rows(model, bump, layout.dp_attention ? engram_width : 0);
    own->projected = lt_take_rows(model, bump, has_engram ? (LT_STREAMS + 1) * c->hidden_size : 0);
    bump->used = LT_MAX(bump->used, LT_MAX(ffn_end, attention_end));
}
