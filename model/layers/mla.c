/* Multi-head latent attention (MLA) over the paged latent cache, for DeepSeek V2 to V3.2. Decode and short chunks use
 * the absorbed form, in which all heads share one key; long prefill chunks expand the latents to keys and values per
 * head. */
#include "kernels/expanded.h"
#include "model/layers/decoder.h"

static lt_mla_cache format_of(const lt_model_config *c, lt_dtype dtype, void *pages) {
    return (lt_mla_cache){pages, dtype, c->kv_lora_rank, c->qk_rope_head_dim};
}

void lt_declare_mla_cache(const lt_model_config *config, lt_cache_spec *spec) {
    const lt_index_cache keys = {.dtype = spec->dtype, .dim = config->index_head_dim};
    for (int32_t layer = 0; layer < spec->layers; layer++) {
        spec->region[layer][LT_LATENT_REGION].bytes.page = lt_mla_page_bytes(format_of(config, spec->dtype, NULL));
        spec->region[layer][LT_INDEXER_REGION].bytes.page = keys.dim ? lt_index_page_bytes(keys) : 0;
    }
}

lt_mla_cache lt_latent_cache(const lt_model *model, int32_t layer) {
    return format_of(&model->config, model->cache.dtype, lt_kv_region(&model->kv, layer, LT_LATENT_REGION));
}

static lt_attention_shape shape_of(const lt_model *model) {
    const lt_model_config *c = &model->config;
    lt_attention_shape shape = lt_mla_shape(lt_latent_cache(model, 0), c->num_attention_heads,
                                            model->buffers.index.choice.top_k, (lt_batch){0});
    shape.may_expand = c->qk_nope_head_dim == LT_EXPANDED_DIM && c->v_head_dim == LT_EXPANDED_DIM;
    return shape;
}

/* The fewest query rows for which a sequence takes the expanded form; below that the absorbed form is quicker. In
 * sparse attention that also depends on the position, and one long chunk that is too far on keeps the whole step
 * absorbed. */
static int32_t expanded_rows(const lt_pass *p) {
    if (!p->host_sequence)
        return INT32_MAX;
    lt_attention_shape shape = shape_of(p->model);
    int32_t least = lt_select_for(p->model, shape).expanded_rows;
    for (int32_t i = 0; shape.top_k && i < p->batch.sequences; i++) {
        shape.sequence_rows = p->host_sequence[i].rows;
        shape.position = p->host_sequence[i].position;
        if (shape.sequence_rows >= least)
            least = lt_select_for(p->model, shape).expanded_rows;
    }
    return least;
}

/* The batch as absorbed attention sees it; max_sequence_rows is 0 if nothing is left for it. */
static lt_batch absorbed_batch(const lt_pass *p) {
    lt_batch batch = p->batch;
    int32_t limit = expanded_rows(p);
    if (batch.max_sequence_rows < limit)
        return batch;
    batch.max_sequence_rows = 0;
    for (const lt_sequence *s = p->host_sequence; s < p->host_sequence + batch.sequences; s++)
        if (s->rows < limit)
            batch.max_sequence_rows = LT_MAX(batch.max_sequence_rows, s->rows);
    return batch;
}

/* A GEMM per head, over the rows of the sequences that take the absorbed form: one call for each contiguous run. */
static void project_heads(const lt_pass *p, lt_matrix weight, void *x, int64_t x_stride, int64_t x_head_stride,
                          void *out) {
    int32_t limit = expanded_rows(p), candidates = p->batch.max_sequence_rows < limit ? 0 : p->batch.sequences;
    int64_t out_stride = (int64_t)weight.count * weight.rows;
    for (int32_t i = 0, first = 0; i <= candidates; i++) {
        lt_sequence next = i < candidates ? p->host_sequence[i] : (lt_sequence){.first_row = p->batch.rows};
        if (i < candidates && next.rows < limit)
            continue;
        if (first < next.first_row)
            p->ops->linear(p->backend, &(lt_linear_params){.rows = next.first_row - first,
                                                           .weight = weight,
                                                           .x = lt_advance(p, x, first * x_stride),
                                                           .x_stride = x_stride,
                                                           .x_matrix_stride = x_head_stride,
                                                           .out = lt_advance(p, out, first * out_stride),
                                                           .out_stride = out_stride,
                                                           .out_matrix_stride = weight.rows});
        first = next.first_row + next.rows;
    }
}

/* Where the queries lie. Each head has its NoPE part (`plain`), then its RoPE part (`rotated`). */
typedef struct latent_queries {
    void *plain, *rotated;
    int64_t stride, head_stride;
} latent_queries;

static latent_queries queries_of(const lt_pass *p, const lt_layer_weights *w) {
    const lt_model_config *c = p->config;
    void *queries = c->q_lora_rank ? p->buffers->query : p->buffers->qkv;
    return (latent_queries){.plain = queries,
                            .rotated = lt_advance(p, queries, c->qk_nope_head_dim),
                            .stride = c->q_lora_rank ? w->q_b.rows : w->qkv.rows,
                            .head_stride = c->qk_nope_head_dim + c->qk_rope_head_dim};
}

static void project_queries(const lt_pass *p, const lt_layer_weights *w) {
    const lt_buffers *b = p->buffers;
    p->ops->norm(p->backend, &(lt_norm_params){.rows = p->batch.rows,
                                               .dim = p->config->q_lora_rank,
                                               .x = b->qkv,
                                               .x_stride = w->qkv.rows,
                                               .weight = w->q_norm,
                                               .eps = LT_LATENT_NORM_EPS,
                                               .feeds_fp8_gemm = lt_is_block_fp8(&w->q_b)});
    lt_project_queries(p, w, lt_defers_index_queries(p, w));
}

static void store(const lt_pass *p, const lt_layer_weights *w, int32_t layer) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    latent_queries q = queries_of(p, w);
    p->ops->mla_store(p->backend, &(lt_mla_store_params){.batch = p->batch,
                                                         .cache = lt_latent_cache(p->model, layer),
                                                         .kv = lt_advance(p, b->qkv, p->model->weights.key_row),
                                                         .kv_stride = w->qkv.rows,
                                                         .norm_weight = w->k_norm,
                                                         .eps = LT_LATENT_NORM_EPS,
                                                         .angles = b->angles,
                                                         .interleaved = c->rope_interleave,
                                                         .heads = c->num_attention_heads,
                                                         .q_rope = q.rotated,
                                                         .q_stride = q.stride,
                                                         .q_head_stride = q.head_stride});
}

static void attend_absorbed(const lt_pass *p, const lt_layer_weights *w, int32_t layer, lt_batch batch) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    latent_queries q = queries_of(p, w);
    project_heads(p, w->absorb_key, q.plain, q.stride, q.head_stride, b->absorbed);
    p->ops->mla_attention(p->backend, &(lt_mla_attention_params){.batch = batch,
                                                                 .cache = lt_latent_cache(p->model, layer),
                                                                 .heads = c->num_attention_heads,
                                                                 .scale = lt_model_softmax_scale(c),
                                                                 .q_latent = b->absorbed,
                                                                 .q_rope = q.rotated,
                                                                 .q_stride = q.stride,
                                                                 .q_head_stride = q.head_stride,
                                                                 .out = b->mixed,
                                                                 .choice = b->index.choice});
    project_heads(p, w->absorb_value, b->mixed, (int64_t)c->num_attention_heads * c->kv_lora_rank, c->kv_lora_rank,
                  b->heads);
}

/* Attention for one sequence in expanded form, into buffers->heads. The expanded keys and values use buffers->mixed. */
static void attend_expanded(const lt_pass *p, const lt_layer_weights *w, int32_t layer, const lt_sequence *s) {
    latent_queries q = queries_of(p, w);
    lt_sparse_indices choice = p->buffers->index.choice;
    if (choice.top_k)
        choice.cache_row += (size_t)s->first_row * choice.top_k;
    p->ops->mla_expanded(p->backend, &(lt_mla_expanded_params){
                                         .rows = s->rows,
                                         .position = s->position,
                                         .pages = p->batch.pages + s->first_page,
                                         .cache = lt_latent_cache(p->model, layer),
                                         .absorb_key = w->absorb_key,
                                         .absorb_value = w->absorb_value,
                                         .scale = lt_model_softmax_scale(p->config),
                                         .query = lt_advance(p, q.plain, s->first_row * q.stride),
                                         .query_stride = q.stride,
                                         .out = lt_advance(p, p->buffers->heads, (int64_t)s->first_row * w->o.cols),
                                         .work = p->buffers->mixed,
                                         .work_rows = p->model->limits.rows,
                                         .choice = choice});
}

static void attend(const lt_pass *p, const lt_layer_weights *w, int32_t layer) {
    lt_batch absorbed = absorbed_batch(p);
    if (absorbed.max_sequence_rows > 0)
        attend_absorbed(p, w, layer, absorbed);
    for (int32_t i = 0; absorbed.max_sequence_rows < p->batch.max_sequence_rows && i < absorbed.sequences; i++)
        if (p->host_sequence[i].rows > absorbed.max_sequence_rows)
            attend_expanded(p, w, layer, &p->host_sequence[i]);
}

static void plan(const lt_pass *p) {
    p->ops->mla_plan(p->backend, &(lt_mla_plan_params){.batch = absorbed_batch(p),
                                                       .cache = lt_latent_cache(p->model, 0),
                                                       .heads = p->config->num_attention_heads,
                                                       .top_k = p->buffers->index.choice.top_k});
}

/* The order lets a back end fuse: the store comes directly before the absorbed GEMM, which does not depend on it. */
static void run(const lt_pass *p, const lt_layer_weights *w, int32_t layer, bool attends) {
    if (p->config->q_lora_rank)
        project_queries(p, w);
    if (lt_is_sparse(p))
        lt_store_index(p, layer);
    if (lt_is_sparse(p) && attends)
        lt_choose_positions(p, layer);
    store(p, w, layer);
    if (attends)
        attend(p, w, layer);
}

const lt_attention_sublayer lt_mla_sublayer = {plan, run};

/* The cost of prefill goes by multiplications in a layer: a token's own, over those for each token before it. */
void lt_assess_mla(const lt_model *model, lt_runner_info *info) {
    const lt_model_config *c = &model->config;
    int64_t hidden = c->hidden_size, heads = c->num_attention_heads;
    int64_t queries = heads * (c->qk_nope_head_dim + c->qk_rope_head_dim);
    int64_t own = lt_ffn_multiplications(model) + hidden * heads * c->v_head_dim +
                  (c->q_lora_rank ? c->q_lora_rank * (hidden + queries) : hidden * queries) +
                  c->kv_lora_rank * (hidden + heads * (c->qk_nope_head_dim + c->v_head_dim));
    int64_t pair = heads * (2 * c->kv_lora_rank + c->qk_rope_head_dim);
    if (c->index_topk) {
        own += pair * c->index_topk;
        pair = (int64_t)c->index_n_heads * c->index_head_dim;
    }
    info->tuned_attention = lt_attention_is_tuned(model, shape_of(model));
    lt_prefill_cost *cost = &info->prefill_cost;
    cost->paged.parity = (int32_t)LT_MIN(LT_CEIL_DIV(own, pair), INT32_MAX);
    int32_t least_rows = lt_select_for(model, shape_of(model)).expanded_rows;
    if (least_rows == INT32_MAX || model->buffers.index.choice.top_k) /* which expands only where that costs less */
        return;
    int64_t expanded_pair = queries + heads * c->v_head_dim;
    int64_t up_projection = heads * c->kv_lora_rank * (c->qk_nope_head_dim + c->v_head_dim);
    cost->expanded_rows = least_rows;
    cost->expanded = (lt_attention_cost){(int32_t)(own / expanded_pair), (int32_t)(up_projection / expanded_pair)};
}
