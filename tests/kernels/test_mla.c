/* Latent attention: writing the paged cache, and attending over all of it or over chosen rows. */
#include <math.h>
#include <string.h>

#include "kernels/expanded.h"
#include "tests/kernels/batch.h"

enum { MAX_HEADS = 128, MAX_LATENT = 512, MAX_ROPE = 64, NOPE_DIM = 128 };

typedef struct shape {
    lt_dtype dtype;
    int32_t latent_dim, rope_dim, heads;
} shape;

/* As in a model, each head's rotated query follows its other part. */
typedef struct mla_case {
    shape s;
    kt_batch batch;
    lt_mla_cache cache;
    int64_t head_stride, q_stride, kv_stride;
    float scale;
    bool interleaved;
    kt_buffer *pages, *q, *q_latent, *out, *kv, *norm_weight, *angles;
    int32_t top_k;
    kt_buffer *chosen;
    bool round_scales; /* to powers of two */
} mla_case;

static const float eps = 1e-2F;

static mla_case make_case(shape s, const kt_batch_shape *batch, kt_buffer *(*make)(size_t, size_t)) {
    mla_case c = {.s = s, .batch = kt_make_batch(batch), .cache = {NULL, s.dtype, s.latent_dim, s.rope_dim}};
    c.head_stride = NOPE_DIM + s.rope_dim;
    c.q_stride = s.heads * c.head_stride + 8;
    c.pages = make((size_t)c.batch.page_count * lt_mla_page_bytes(c.cache), 1);
    c.q = make(c.batch.host.rows * c.q_stride, KT_ACT);
    return c;
}

static lt_mla_cache device_cache(const mla_case *c) {
    lt_mla_cache cache = c->cache;
    cache.pages = kt_at(c->pages, 0);
    return cache;
}

static size_t rope_query_at(const mla_case *c, int32_t row, int32_t head) {
    return row * c->q_stride + head * c->head_stride + NOPE_DIM;
}

/* A token's values are numbered through the latent and on through the rotated key. */
static lt_dtype value_dtype(const mla_case *c, int32_t i) {
    return i < c->s.latent_dim ? c->s.dtype : lt_rotated_dtype(c->s.dtype);
}

static size_t value_at(const mla_case *c, int32_t cache_row, int32_t i) {
    size_t page = (size_t)(cache_row / 64) * lt_mla_page_bytes(c->cache);
    int32_t size = lt_dtype_bytes(value_dtype(c, i));
    if (i < c->s.latent_dim)
        return page + lt_plane_offset(cache_row % 64, i * size);
    return page + lt_mla_rope_offset(c->cache) + lt_plane_offset(cache_row % 64, (i - c->s.latent_dim) * size);
}

static size_t scale_at(const mla_case *c, int32_t cache_row) {
    size_t page = (size_t)(cache_row / 64) * lt_mla_page_bytes(c->cache);
    return page + lt_mla_scale_offset(c->cache) + cache_row % 64 * sizeof(float);
}

/* Reads `count` values from `first` on; both are multiples of 4, and so many always lie together. */
static void read_token(const mla_case *c, const char *pages, int32_t cache_row, int32_t first, int32_t count,
                       float *values) {
    double scale = c->s.dtype == LT_FP8 ? kt_load(pages + scale_at(c, cache_row), LT_F32, 0) : 1;
    for (int32_t i = 0; i < count; i += 4) {
        const char *stored = pages + value_at(c, cache_row, first + i);
        for (int32_t j = 0; j < 4; j++)
            values[i + j] = (float)(scale * kt_load(stored, value_dtype(c, first + i), j));
    }
}

/* ---- Storing ---- */

static void queue_store(const void *context, lt_backend *backend) {
    const mla_case *c = context;
    lt_mla_store_params p = {
        .batch = kt_device_batch(&c->batch),
        .cache = device_cache(c),
        .kv = kt_at(c->kv, 0),
        .kv_stride = c->kv_stride,
        .norm_weight = kt_at(c->norm_weight, 0),
        .eps = eps,
        .angles = kt_at(c->angles, 0),
        .interleaved = c->interleaved,
        .heads = c->s.heads,
        .q_rope = kt_at(c->q, NOPE_DIM),
        .q_stride = c->q_stride,
        .q_head_stride = c->head_stride,
    };
    backend->ops->mla_store(backend, &p);
}

static void read_latent(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const mla_case *c = context;
    (void)part;
    read_token(c, data, c->batch.host.cache_row[row], 0, c->s.latent_dim, values);
}

static void read_key(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const mla_case *c = context;
    (void)part;
    read_token(c, data, c->batch.host.cache_row[row], c->s.latent_dim, c->s.rope_dim, values);
}

/* Returns the token's scale. */
static double stored_latent(const mla_case *c, int32_t row, double *latent) {
    kt_widen((float *)c->kv->initial + row * c->kv_stride, c->s.latent_dim, latent);
    kt_normalise(latent, c->s.latent_dim, c->norm_weight->initial, eps);
    if (c->s.dtype == LT_FP8)
        return kt_round_group(latent, c->s.latent_dim);
    for (int32_t i = 0; i < c->s.latent_dim; i++)
        latent[i] = kt_round(latent[i], c->s.dtype);
    return 1;
}

static void latent_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    (void)backend;
    (void)part;
    stored_latent(context, row, want);
}

static void key_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const mla_case *c = context;
    (void)backend;
    (void)part;
    double latent[MAX_LATENT];
    double scale = stored_latent(c, row, latent);
    kt_widen((float *)c->kv->initial + row * c->kv_stride + c->s.latent_dim, c->s.rope_dim, want);
    kt_rotate(want, c->s.rope_dim, c->interleaved, c->angles, row);
    for (int32_t i = 0; i < c->s.rope_dim; i++)
        want[i] = scale * kt_round(want[i] / scale, lt_rotated_dtype(c->s.dtype));
}

static void query_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const mla_case *c = context;
    (void)backend;
    kt_widen((float *)c->q->initial + rope_query_at(c, row, head), c->s.rope_dim, want);
    kt_rotate(want, c->s.rope_dim, c->interleaved, c->angles, row);
}

static kt_rows real_rows(const mla_case *c, const char *what, const kt_buffer *buffer, int32_t width) {
    return (kt_rows){what,
                     buffer,
                     c->batch.real_rows,
                     .width = width,
                     .junk_row = c->batch.junk_row,
                     .junk_rows = c->batch.junk_rows};
}

static void check_store(const void *context, const lt_backend *backend) {
    const mla_case *c = context;
    kt_rows rows = real_rows(c, "latent", c->pages, c->s.latent_dim);
    rows.read = read_latent;
    rows.formula = latent_formula;
    rows.bound = kt_cache_bound(backend, c->s.dtype);
    kt_check_rows(c, backend, &rows);

    rows = real_rows(c, "rotated key", c->pages, c->s.rope_dim);
    rows.read = read_key;
    rows.formula = key_formula;
    rows.bound = kt_cache_bound(backend, lt_rotated_dtype(c->s.dtype));
    kt_check_rows(c, backend, &rows);

    rows = real_rows(c, "rotated query", c->q, c->s.rope_dim);
    rows.parts = c->s.heads;
    rows.first = NOPE_DIM;
    rows.stride = c->q_stride;
    rows.part_stride = c->head_stride;
    rows.formula = query_formula;
    rows.bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND;
    kt_check_rows(c, backend, &rows);
}

static void run_store(shape s, const kt_batch_shape *batch, bool interleaved) {
    if (!kt_begin(s.dtype == LT_F32 ? KT_CPU_ONLY : 0, "mla_store %s %d+%d heads=%d %s %s", kt_dtype_name(s.dtype),
                  s.latent_dim, s.rope_dim, s.heads, interleaved ? "interleaved" : "half-split", batch->name))
        return;
    mla_case c = make_case(s, batch, kt_output);
    int32_t dim = s.latent_dim + s.rope_dim;
    c.interleaved = interleaved;
    c.kv_stride = dim + 24;
    c.kv = kt_input(c.batch.host.rows * c.kv_stride, KT_ACT);
    c.norm_weight = kt_vector(s.latent_dim, 0.5F, 1.5F);
    c.angles = kt_random_angles(c.batch.host.rows, s.rope_dim / 2);
    for (int32_t row = 0; row < c.batch.host.rows; row++) {
        if (!kt_is_junk_row(&c.batch, row)) {
            kt_fill_rows(c.kv, row * c.kv_stride, 1, 0, dim);
            kt_fill_rows(c.q, rope_query_at(&c, row, 0), s.heads, c.head_stride, s.rope_dim);
        } else if (batch->junk) {
            kt_junk(c.kv, row * c.kv_stride, dim);
        }
        for (int32_t head = 0; head < s.heads; head++)
            kt_writable(c.q, rope_query_at(&c, row, head), s.rope_dim);
    }
    memset(c.kv->initial, 0, c.batch.real_rows > 100 ? s.latent_dim * sizeof(float) : 0); /* the smallest scale */
    for (int32_t row = 0; row < c.batch.real_rows; row++) {
        for (int32_t i = 0; i < dim; i++)
            kt_writable(c.pages, value_at(&c, c.batch.host.cache_row[row], i), lt_dtype_bytes(value_dtype(&c, i)));
        if (s.dtype == LT_FP8)
            kt_writable(c.pages, scale_at(&c, c.batch.host.cache_row[row]), sizeof(float));
    }
    kt_run(queue_store, check_store, &c);
}

static void store(void) {
    static const shape shapes[] = {
        {LT_FP8, 512, 64, 16}, {LT_BF16, 512, 64, 20}, {LT_FP8, 512, 64, 128}, {LT_FP8, 96, 32, 3},
        {LT_BF16, 64, 32, 4},  {LT_FP8, 32, 16, 2},    {LT_F32, 96, 48, 2},
    };
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        for (const kt_batch_shape *batch = kt_store_batches; batch->name; batch++)
            run_store(shapes[i], batch, true);
        run_store(shapes[i], &kt_store_batches[1], false);
    }
}

/* ---- Attending ---- */

static void queue_attention(const void *context, lt_backend *backend) {
    const mla_case *c = context;
    lt_mla_attention_params p = {
        .batch = kt_device_batch(&c->batch),
        .cache = device_cache(c),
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

static int32_t seen_count(const mla_case *c, int32_t row) {
    return LT_MIN(c->batch.host.position[row] + 1, c->top_k ? c->top_k : INT32_MAX);
}

static int32_t seen_row(const mla_case *c, int32_t row, int32_t i) {
    if (c->top_k && c->batch.host.position[row] >= c->top_k)
        return ((const int32_t *)c->chosen->initial)[row * c->top_k + i];
    return kt_cache_row(&c->batch, kt_sequence_of(&c->batch, row), i);
}

static void attention_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const mla_case *c = context;
    (void)backend;
    int32_t seen = seen_count(c, row);
    int32_t dim = c->s.latent_dim + c->s.rope_dim;
    static double weights[KT_MAX_CONTEXT];
    double query[MAX_LATENT + MAX_ROPE];
    float token[MAX_LATENT + MAX_ROPE] = {0};
    kt_widen((float *)c->q_latent->initial + (row * c->s.heads + head) * c->s.latent_dim, c->s.latent_dim, query);
    kt_widen((float *)c->q->initial + rope_query_at(c, row, head), c->s.rope_dim, query + c->s.latent_dim);
    for (int32_t t = 0; t < seen; t++) {
        read_token(c, c->pages->initial, seen_row(c, row, t), 0, dim, token);
        weights[t] = 0;
        for (int32_t i = 0; i < dim; i++)
            weights[t] += c->scale * query[i] * token[i];
    }
    kt_softmax(weights, seen);
    memset(want, 0, c->s.latent_dim * sizeof *want);
    for (int32_t t = 0; t < seen; t++) {
        read_token(c, c->pages->initial, seen_row(c, row, t), 0, c->s.latent_dim, token);
        for (int32_t i = 0; i < c->s.latent_dim; i++)
            want[i] += weights[t] * token[i];
    }
}

static kt_bound attention_bound(const mla_case *c, const lt_backend *backend) {
    if (!backend->is_gpu)
        return (kt_bound){2e-4, 1e-4};
    bool tuned = backend->device->mla_is_tuned((lt_backend *)backend, device_cache(c));
    if (tuned && c->s.dtype == LT_FP8 && backend->options.activations != LT_ACTIVATIONS_BF16)
        return (kt_bound){1.2e-1, 5e-2};
    return tuned ? (kt_bound){2e-2, 1e-2} : (kt_bound){1.2e-2, 6e-3};
}

static void check_attention(const void *context, const lt_backend *backend) {
    const mla_case *c = context;
    kt_rows rows = real_rows(c, "out", c->out, c->s.latent_dim);
    rows.parts = c->s.heads;
    rows.stride = c->s.heads * c->s.latent_dim;
    rows.part_stride = c->s.latent_dim;
    rows.formula = attention_formula;
    rows.formula_cost = 2 * (c->top_k ? c->top_k : c->batch.longest) * c->s.latent_dim;
    rows.bound = attention_bound(c, backend);
    kt_check_rows(c, backend, &rows);
}

/* The shift of the scores rides on the first rotated value, which is never rounded to FP8. */
enum { SHIFT_QUERY = 8 };

static void fill_token(const mla_case *c, int32_t cache_row, double shift) {
    char *pages = c->pages->initial;
    float scale = 1;
    if (c->s.dtype == LT_FP8) {
        scale = kt_between(0.35F, 1.4F) / KT_FP8_DEVIATION;
        scale = c->round_scales ? exp2f(rintf(log2f(scale))) : scale;
        memcpy(pages + scale_at(c, cache_row), &scale, sizeof scale);
    }
    int32_t together = 16 / lt_dtype_bytes(c->s.dtype);
    for (int32_t i = 0; i < c->s.latent_dim; i += together)
        kt_fill_stored(pages + value_at(c, cache_row, i), c->s.dtype, together);
    float key[MAX_ROPE];
    kt_fill_normal(key, c->s.rope_dim, c->s.dtype == LT_FP8 ? KT_FP8_DEVIATION : 1);
    key[0] = shift != 0 ? (float)kt_round(shift / (c->scale * SHIFT_QUERY * scale), LT_BF16) : key[0] / SHIFT_QUERY;
    for (int32_t i = 0; i < c->s.rope_dim; i++) {
        char *stored = pages + value_at(c, cache_row, c->s.latent_dim + i);
        if (c->s.dtype == LT_F32)
            memcpy(stored, &key[i], sizeof key[i]);
        else
            kt_store_bf16(stored, 0, key[i]);
    }
}

static void fill_queries(const mla_case *c, int32_t row) {
    for (int32_t head = 0; head < c->s.heads; head++) {
        float *rotated = (float *)c->q->initial + rope_query_at(c, row, head);
        float *latent = (float *)c->q_latent->initial + (size_t)(row * c->s.heads + head) * c->s.latent_dim;
        kt_fill_normal(latent, c->s.latent_dim, kt_between(0.5F, 1.1F));
        kt_fill_normal(rotated, c->s.rope_dim, 1.5F);
        rotated[0] = SHIFT_QUERY;
    }
}

/* Draws each row's list and fills only the tokens that some row sees, so that reading any other gives NaN. */
static void fill_sequence(const mla_case *c, const lt_sequence *q) {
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

static void run_sparse(shape s, int32_t top_k, const kt_batch_shape *batch) {
    bool large = kt_batch_pairs(batch) * s.heads * s.latent_dim > 200000000;
    unsigned flags = s.dtype == LT_F32 ? KT_CPU_ONLY : s.dtype == LT_FP8 && s.latent_dim == 512 ? KT_ROUNDS : 0;
    if (!kt_begin(flags | (large ? KT_LARGE : 0), "%s %s %d+%d heads=%d top=%d %s", top_k ? "sparse" : "mla_attention",
                  kt_dtype_name(s.dtype), s.latent_dim, s.rope_dim, s.heads, top_k, batch->name))
        return;
    mla_case c = make_case(s, batch, kt_input);
    size_t row_values = (size_t)s.heads * s.latent_dim;
    c.scale = 1 / sqrtf((float)(s.latent_dim + s.rope_dim));
    c.q_latent = kt_input(c.batch.host.rows * row_values, KT_ACT);
    c.out = kt_output(c.batch.host.rows * row_values, KT_ACT);
    c.top_k = top_k;
    c.chosen = top_k ? kt_input((size_t)c.batch.host.rows * top_k, sizeof(int32_t)) : NULL;
    for (int32_t i = 0; i < c.batch.real_sequences; i++)
        fill_sequence(&c, &c.batch.host.sequence[i]);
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
    kt_run(queue_attention, check_attention, &c);
}

static void run_attention(shape s, const kt_batch_shape *batch) {
    run_sparse(s, 0, batch);
}

static void run_every_batch(shape s) {
    for (const kt_batch_shape *batch = kt_attention_batches; batch->name; batch++)
        run_attention(s, batch);
}

static void published_sizes(void) {
    run_every_batch((shape){LT_FP8, 512, 64, 16});
    run_every_batch((shape){LT_BF16, 512, 64, 16});
    run_attention((shape){LT_FP8, 512, 64, 16}, &(kt_batch_shape){"very-long", .runs = {{1, 2, KT_MAX_CONTEXT}}});
    run_attention((shape){LT_FP8, 512, 64, 16}, &(kt_batch_shape){"full-batch", .runs = {{48, 1, 300, 1200}}});
}

static void head_counts(void) {
    static const kt_batch_shape batches[] = {
        {"decodes", .runs = {{1, 1, 1}, {1, 1, 64}, {1, 1, 65}, {1, 1, 1100}}, .padding_rows = 4,
         .padding_sequences = 4},
        {"one-to-four-tokens", .runs = {{1, 4, 66}, {1, 3, 3}, {1, 1, 300}, {1, 2, 129}}},
        {"chunk-and-decodes", .runs = {{1, 1, 200}, {1, 45, 150}, {1, 1, 63}}, .padding_rows = 1},
        {"growing", .runs = {{1, 2, 4100}}, .scores = KT_GROWING},
        {"junk", .runs = {{6, 1, 1, 200}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
    };
    static const int32_t heads[] = {4, 20, 32, 64, MAX_HEADS};
    for (size_t i = 0; i < LT_COUNT(heads); i++)
        for (size_t j = 0; j < LT_COUNT(batches); j++)
            run_attention((shape){LT_FP8, 512, 64, heads[i]}, &batches[j]);
    run_attention((shape){LT_FP8, 512, 64, MAX_HEADS}, &(kt_batch_shape){"many", .runs = {{70, 1, 1, 400}}});
    run_attention((shape){LT_BF16, 512, 64, 20}, &batches[2]);
    run_attention((shape){LT_BF16, 512, 64, MAX_HEADS}, &batches[1]);
}

static void small_sizes(void) {
    run_every_batch((shape){LT_FP8, 96, 32, 3});
    run_every_batch((shape){LT_BF16, 64, 32, 4});
    run_every_batch((shape){LT_F32, 48, 16, 2});
}

static void sparse(void) {
    static const kt_batch_shape real[] = {
        {"edge", .runs = {{1, 1, 2047}, {1, 1, 2048}, {1, 1, 2049}, {1, 4, 2050}}, .padding_rows = 1,
         .padding_sequences = 4},
        {"longest", .runs = {{1, 1, 131072}}},
        {"drafts", .runs = {{1, 2, 5000}}},
        {"chunk", .runs = {{1, 1, 70}, {1, 9, 2052}, {3, 1, 3000, 3000}}},
    };
    for (size_t i = 0; i < LT_COUNT(real); i++)
        run_sparse((shape){LT_FP8, 512, 64, MAX_HEADS}, 2048, &real[i]);
    run_sparse((shape){LT_BF16, 512, 64, MAX_HEADS}, 2048, &real[2]);

    static const kt_batch_shape batches[] = {
        {"prefill", .runs = {{1, 131, 131}}},
        {"chunks-and-decodes", .runs = {{4, 1, 1, 300}, {1, 37, 230}, {1, 3, 101}}, .padding_rows = 3,
         .padding_sequences = 2},
        {"growing", .runs = {{1, 2, 900}}, .scores = KT_GROWING},
        {"junk", .runs = {{6, 1, 90, 200}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
    };
    for (size_t i = 0; i < LT_COUNT(batches); i++) {
        run_sparse((shape){LT_FP8, 512, 64, 16}, 100, &batches[i]);
        run_sparse((shape){LT_FP8, 96, 32, 3}, 16, &batches[i]);
        run_sparse((shape){LT_BF16, 64, 32, 52}, 64, &batches[i]);
        run_sparse((shape){LT_F32, 48, 16, 2}, 70, &batches[i]);
    }
    run_sparse((shape){LT_FP8, 512, 64, 4}, 16, &batches[0]);
    run_sparse((shape){LT_FP8, 512, 64, 72}, 200, &batches[2]);
    run_sparse((shape){LT_FP8, 512, 64, MAX_HEADS}, 448, &(kt_batch_shape){"many", .runs = {{75, 1, 300, 500}}});
}

/* ---- The expanded form, against the operations that it stands for ---- */

typedef struct expanded_case {
    mla_case mla;
    kt_matrix absorb_key, absorb_value;
    kt_buffer *heads;
    int32_t work_rows;
} expanded_case;

static void queue_heads(lt_backend *backend, int32_t rows, const kt_matrix *weight, const kt_buffer *x, int64_t stride,
                        int64_t head_stride, const kt_buffer *out) {
    backend->ops->linear(backend, &(lt_linear_params){.rows = rows,
                                                      .weight = kt_device_matrix(weight),
                                                      .x = kt_at(x, 0),
                                                      .x_stride = stride,
                                                      .x_matrix_stride = head_stride,
                                                      .out = kt_at(out, 0),
                                                      .out_stride = (int64_t)weight->shape.count * weight->shape.rows,
                                                      .out_matrix_stride = weight->shape.rows});
}

static void queue_expanded(const void *context, lt_backend *backend) {
    const expanded_case *e = context;
    const mla_case *c = &e->mla;
    const lt_sequence *s = c->batch.host.sequence;
    if (!backend->ops->mla_expanded || !backend->device->mla_is_tuned(backend, c->cache)) {
        queue_heads(backend, s->rows, &e->absorb_key, c->q, c->q_stride, c->head_stride, c->q_latent);
        queue_attention(c, backend);
        queue_heads(backend, s->rows, &e->absorb_value, c->out, (int64_t)c->s.heads * MAX_LATENT, MAX_LATENT, e->heads);
        return;
    }
    backend->ops->mla_expanded(backend, &(lt_mla_expanded_params){.rows = s->rows,
                                                                  .position = s->position,
                                                                  .pages = kt_at(c->batch.pages, s->first_page),
                                                                  .cache = device_cache(c),
                                                                  .absorb_key = kt_device_matrix(&e->absorb_key),
                                                                  .absorb_value = kt_device_matrix(&e->absorb_value),
                                                                  .scale = c->scale,
                                                                  .query = kt_at(c->q, 0),
                                                                  .query_stride = c->q_stride,
                                                                  .out = kt_at(e->heads, 0),
                                                                  .work = kt_at(c->out, 0),
                                                                  .work_rows = e->work_rows});
}

static void check_expanded(const void *context, const lt_backend *backend) {
    const expanded_case *e = context;
    kt_rows rows = real_rows(&e->mla, "heads", e->heads, LT_EXPANDED_DIM);
    rows.parts = e->mla.s.heads;
    rows.stride = (int64_t)rows.parts * LT_EXPANDED_DIM;
    rows.part_stride = LT_EXPANDED_DIM;
    rows.bound = (kt_bound){3e-2, 1e-2};
    if (backend->is_gpu)
        kt_check_rows(e, backend, &rows);
}

static void run_expanded(lt_dtype weights, int32_t heads, int32_t work_rows, const kt_batch_shape *batch) {
    if (!kt_begin(0, "expanded %s heads=%d work=%d %s", kt_dtype_name(weights), heads, work_rows, batch->name))
        return;
    expanded_case e = {make_case((shape){LT_FP8, MAX_LATENT, MAX_ROPE, heads}, batch, kt_input),
                       kt_random_matrix(weights, heads, MAX_LATENT, NOPE_DIM),
                       kt_random_matrix(weights, heads, LT_EXPANDED_DIM, MAX_LATENT), .work_rows = work_rows};
    mla_case *c = &e.mla;
    c->scale = 1 / sqrtf(MAX_LATENT + MAX_ROPE);
    c->q_latent = kt_output((size_t)c->batch.host.rows * heads * MAX_LATENT, KT_ACT);
    c->out = kt_output((size_t)work_rows * heads * MAX_LATENT, KT_ACT);
    e.heads = kt_output((size_t)c->batch.host.rows * heads * LT_EXPANDED_DIM, KT_ACT);
    /* A rotated key times its scale is rounded to BF16, which would blur scores that are shifted by hundreds. */
    c->round_scales = batch->scores != KT_LEVEL;
    fill_sequence(c, c->batch.host.sequence);
    for (int32_t i = 0; i < c->batch.host.rows * heads; i++) {
        float *query = (float *)c->q->initial + rope_query_at(c, i / heads, i % heads) - NOPE_DIM;
        kt_fill_normal(query, c->head_stride, 1.5F);
        query[NOPE_DIM] = SHIFT_QUERY;
    }
    kt_run(queue_expanded, check_expanded, &e);
}

/* The least work buffer holds 256 to 384 tokens, so those cases take several windows. */
static void expanded(void) {
    run_expanded(LT_FP8, 16, KT_MAX_ROWS, &(kt_batch_shape){"whole", .runs = {{1, 700, 700}}});
    run_expanded(LT_FP8, 16, 512, &(kt_batch_shape){"growing", .runs = {{1, 512, 1301}}, .scores = KT_GROWING});
    run_expanded(LT_BF16, 3, 512, &(kt_batch_shape){"falling", .runs = {{1, 511, 640}}, .scores = KT_FALLING});
    run_expanded(LT_FP8, 40, 512, &(kt_batch_shape){"one row", .runs = {{1, 1, 129}}, .scores = KT_PEAKED});
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = KT_MAX_ROWS,
                            .sequences = KT_MAX_SEQUENCES,
                            .context_tokens = KT_MAX_CONTEXT,
                            .heads = MAX_HEADS,
                            .value_dim = MAX_LATENT});
    const struct CMUnitTest tests[] = {KT_TESTS(store),           KT_TESTS(small_sizes),
                                       KT_TESTS(published_sizes), KT_TESTS(head_counts),
                                       KT_TESTS(sparse),          KT_HALF(expanded, "_on_gpu", true)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
