#include "tests/kernels/mla_case.h"

#include <math.h>
#include <string.h>

#include "kernels/select/attention.h"

kt_mla_case kt_mla_make(kt_mla_shape s, const kt_batch_shape *batch, kt_buffer *(*make)(size_t, size_t)) {
    kt_mla_case c = {.s = s, .batch = kt_make_batch(batch), .cache = {NULL, s.dtype, s.latent_dim, s.rope_dim}};
    c.head_stride = NOPE_DIM + s.rope_dim;
    c.q_stride = s.heads * c.head_stride + 8;
    c.pages = make((size_t)c.batch.page_count * lt_mla_page_bytes(c.cache), 1);
    c.q = make(c.batch.host.rows * c.q_stride, KT_ACT);
    return c;
}

lt_mla_cache kt_mla_cache(const kt_mla_case *c) {
    lt_mla_cache cache = c->cache;
    cache.pages = kt_at(c->pages, 0);
    return cache;
}

bool kt_mla_is_tuned(const kt_mla_case *c, const lt_backend *backend) {
    lt_attention_shape shape = lt_mla_shape(c->cache, c->s.heads, c->top_k, c->batch.host);
    lt_attention_kernel kernel = lt_select_attention(backend->device->describe(backend), shape).kernel;
    return kernel != LT_ATTENTION_SM80_PAGED && kernel != LT_ATTENTION_SM80_SPARSE_PREFILL;
}

size_t kt_mla_query_at(const kt_mla_case *c, int32_t row, int32_t head) {
    return row * c->q_stride + head * c->head_stride + NOPE_DIM;
}

lt_dtype kt_mla_dtype(const kt_mla_case *c, int32_t i) {
    return i < c->s.latent_dim ? c->s.dtype : lt_rotated_dtype(c->s.dtype);
}

size_t kt_mla_value_at(const kt_mla_case *c, int32_t cache_row, int32_t i) {
    size_t page = (size_t)(cache_row / 64) * lt_mla_page_bytes(c->cache);
    int32_t size = lt_dtype_bytes(kt_mla_dtype(c, i));
    if (i < c->s.latent_dim)
        return page + lt_plane_offset(cache_row % 64, i * size);
    return page + lt_mla_rope_offset(c->cache) + lt_plane_offset(cache_row % 64, (i - c->s.latent_dim) * size);
}

size_t kt_mla_scale_at(const kt_mla_case *c, int32_t cache_row) {
    size_t page = (size_t)(cache_row / 64) * lt_mla_page_bytes(c->cache);
    return page + lt_mla_scale_offset(c->cache) + cache_row % 64 * sizeof(float);
}

void kt_mla_read(const kt_mla_case *c, const char *pages, int32_t cache_row, int32_t first, int32_t count,
                 float *values) {
    double scale = c->s.dtype == LT_FP8 ? kt_load(pages + kt_mla_scale_at(c, cache_row), LT_F32, 0) : 1;
    for (int32_t i = 0; i < count; i += 4) {
        const char *stored = pages + kt_mla_value_at(c, cache_row, first + i);
        for (int32_t j = 0; j < 4; j++)
            values[i + j] = (float)(scale * kt_load(stored, kt_mla_dtype(c, first + i), j));
    }
}

/* ---- Attending ---- */

void kt_mla_queue(const void *context, lt_backend *backend) {
    const kt_mla_case *c = context;
    lt_mla_attention_params p = {
        .batch = kt_device_batch(&c->batch),
        .cache = kt_mla_cache(c),
        .heads = c->s.heads,
        .scale = c->scale,
        .q_latent = kt_at(c->q_latent, 0),
        .q_rope = kt_at(c->q, NOPE_DIM),
        .q_stride = c->q_stride,
        .q_head_stride = c->head_stride,
        .out = kt_at(c->out, 0),
        .choice = {c->top_k, kt_at(c->chosen, 0)},
    };
    backend->ops->mla_plan(backend, &(lt_mla_plan_params){p.batch, p.cache, p.heads, p.choice.top_k});
    if (backend->is_gpu) { /* one plan must serve a second layer */
        backend->ops->mla_attention(backend, &p);
        backend->device->fill(backend, p.out, 0xFF, c->out->count * lt_dtype_bytes(backend->act));
    }
    backend->ops->mla_attention(backend, &p);
}

static int32_t seen_count(const kt_mla_case *c, int32_t row) {
    return LT_MIN(c->batch.host.position[row] + 1, c->top_k ? c->top_k : INT32_MAX);
}

static int32_t seen_row(const kt_mla_case *c, int32_t row, int32_t i) {
    if (c->top_k && c->batch.host.position[row] >= c->top_k)
        return ((const int32_t *)c->chosen->initial)[row * c->top_k + i];
    return kt_cache_row(&c->batch, kt_sequence_of(&c->batch, row), i);
}

static void attention_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const kt_mla_case *c = context;
    (void)backend;
    int32_t seen = seen_count(c, row);
    int32_t dim = c->s.latent_dim + c->s.rope_dim;
    static double weights[KT_MAX_CONTEXT];
    double query[MAX_LATENT + MAX_ROPE];
    float token[MAX_LATENT + MAX_ROPE] = {0};
    kt_dequantize((float *)c->q_latent->initial + (row * c->s.heads + head) * c->s.latent_dim, c->s.latent_dim, query);
    kt_dequantize((float *)c->q->initial + kt_mla_query_at(c, row, head), c->s.rope_dim, query + c->s.latent_dim);
    for (int32_t t = 0; t < seen; t++) {
        kt_mla_read(c, c->pages->initial, seen_row(c, row, t), 0, dim, token);
        weights[t] = 0;
        for (int32_t i = 0; i < dim; i++)
            weights[t] += c->scale * query[i] * token[i];
    }
    kt_softmax(weights, seen);
    memset(want, 0, c->s.latent_dim * sizeof *want);
    for (int32_t t = 0; t < seen; t++) {
        kt_mla_read(c, c->pages->initial, seen_row(c, row, t), 0, c->s.latent_dim, token);
        for (int32_t i = 0; i < c->s.latent_dim; i++)
            want[i] += weights[t] * token[i];
    }
}

static kt_bound attention_bound(const kt_mla_case *c, const lt_backend *backend) {
    if (!backend->is_gpu)
        return (kt_bound){2e-4, 1e-4};
    bool tuned = kt_mla_is_tuned(c, backend);
    if (tuned && backend->options.activations != LT_ACTIVATIONS_BF16 && c->s.latent_size == 0)
        return (kt_bound){1.2e-1, 5e-2};
    return tuned ? (kt_bound){2e-2, 1e-2} : (kt_bound){1.2e-2, 6e-3};
}

static void check_attention(const void *context, const lt_backend *backend) {
    const kt_mla_case *c = context;
    kt_rows rows = kt_real_rows(&c->batch, "out", c->out, c->s.heads, c->s.latent_dim);
    rows.stride = c->s.heads * c->s.latent_dim;
    rows.formula = attention_formula;
    rows.formula_cost = 2 * (c->top_k ? c->top_k : c->batch.longest) * c->s.latent_dim;
    rows.bound = attention_bound(c, backend);
    kt_check_rows(c, backend, &rows);
}

static void fill_token(const kt_mla_case *c, int32_t cache_row, double shift) {
    char *pages = c->pages->initial;
    float scale = 1;
    if (c->s.dtype == LT_FP8) {
        scale = kt_between(0.35F, 1.4F) / KT_FP8_DEVIATION * (c->s.latent_size ? c->s.latent_size : 1);
        scale = c->round_scales ? exp2f(rintf(log2f(scale))) : scale;
        memcpy(pages + kt_mla_scale_at(c, cache_row), &scale, sizeof scale);
    }
    int32_t together = 16 / lt_dtype_bytes(c->s.dtype);
    for (int32_t i = 0; i < c->s.latent_dim; i += together)
        kt_fill_stored(pages + kt_mla_value_at(c, cache_row, i), c->s.dtype, together);
    for (int32_t i = 0; c->s.latent_size && i < c->s.latent_dim; i++)
        pages[kt_mla_value_at(c, cache_row, i)] &= 0x7F;
    float key[MAX_ROPE];
    kt_fill_normal(key, c->s.rope_dim, c->s.dtype == LT_FP8 ? KT_FP8_DEVIATION : 1);
    key[0] = shift != 0 ? (float)kt_round(shift / (c->scale * SHIFT_QUERY * scale), LT_BF16) : key[0] / SHIFT_QUERY;
    for (int32_t i = 0; i < c->s.rope_dim; i++) {
        char *stored = pages + kt_mla_value_at(c, cache_row, c->s.latent_dim + i);
        if (c->s.dtype == LT_F32)
            memcpy(stored, &key[i], sizeof key[i]);
        else
            kt_store_bf16(stored, 0, key[i]);
    }
}

static void fill_queries(const kt_mla_case *c, int32_t row) {
    for (int32_t head = 0; head < c->s.heads; head++) {
        float *rotated = (float *)c->q->initial + kt_mla_query_at(c, row, head);
        float *latent = (float *)c->q_latent->initial + (size_t)(row * c->s.heads + head) * c->s.latent_dim;
        kt_fill_normal(latent, c->s.latent_dim, kt_between(0.5F, 1.1F));
        kt_fill_normal(rotated, c->s.rope_dim, 1.5F);
        rotated[0] = SHIFT_QUERY;
    }
}

void kt_mla_fill(const kt_mla_case *c, const lt_sequence *q) {
    bool junk = kt_is_junk_row(&c->batch, q->first_row);
    int32_t *listed = kt_allocate(q->rows, sizeof *listed);
    for (int32_t t = 0; t < q->position + q->rows; t++) {
        bool seen = false;
        for (int32_t i = LT_MAX(t - q->position, 0); i < q->rows; i++) {
            int32_t position = q->position + i;
            bool dense = c->top_k == 0 || position < c->top_k;
            bool picked = !dense && (int32_t)kt_below(position + 1 - t) < c->top_k - listed[i];
            if (picked)
                ((int32_t *)c->chosen->initial)[(q->first_row + i) * c->top_k + listed[i]++] =
                    kt_cache_row(&c->batch, q, t);
            seen |= dense || picked;
        }
        if (seen && !junk)
            fill_token(c, kt_cache_row(&c->batch, q, t), kt_score_shift(&c->batch, q, t));
    }
}

void kt_mla_attend(kt_mla_shape s, int32_t top_k, const kt_batch_shape *batch) {
    bool large = kt_batch_pairs(batch) * s.heads * s.latent_dim > 200000000;
    unsigned flags = s.dtype == LT_F32 ? KT_CPU_ONLY : s.dtype == LT_FP8 && s.latent_dim == 512 ? KT_ROUNDS : 0;
    if (!kt_begin(flags | (large ? KT_LARGE : 0), "%s %s %d+%d heads=%d top=%d %s", top_k ? "sparse" : "mla_attention",
                  kt_dtype_name(s.dtype), s.latent_dim, s.rope_dim, s.heads, top_k, batch->name))
        return;
    kt_mla_case c = kt_mla_make(s, batch, kt_input);
    size_t row_values = (size_t)s.heads * s.latent_dim;
    c.scale = 1 / sqrtf((float)(s.latent_dim + s.rope_dim));
    c.q_latent = kt_input(c.batch.host.rows * row_values, KT_ACT);
    c.out = kt_output(c.batch.host.rows * row_values, KT_ACT);
    c.top_k = top_k;
    c.chosen = top_k ? kt_input((size_t)c.batch.host.rows * top_k, sizeof(int32_t)) : NULL;
    for (int32_t i = 0; i < c.batch.real_sequences; i++)
        kt_mla_fill(&c, &c.batch.host.sequence[i]);
    for (int32_t row = 0; row < c.batch.host.rows; row++) {
        if (!kt_is_junk_row(&c.batch, row)) {
            fill_queries(&c, row);
        } else if (batch->junk) {
            kt_junk(c.q, row * c.q_stride, c.q_stride);
            kt_junk(c.q_latent, row * row_values, row_values);
        }
    }
    if (batch->junk)
        kt_junk_unwritten(c.pages);
    kt_run(kt_mla_queue, check_attention, &c);
}
