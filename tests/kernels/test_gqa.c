/* Grouped-query attention: writing the paged cache, and attending over it. */
#include <math.h>
#include <string.h>

#include "tests/kernels/batch.h"

enum { MAX_HEADS = 64, MAX_DIM = 256 };

typedef struct shape {
    lt_dtype dtype;
    int32_t heads, kv_heads, dim;
} shape;

/* As in a model, a row of `qkv` holds the queries, then the keys, then the values. */
typedef struct gqa_case {
    shape s;
    kt_batch batch;
    lt_gqa_cache cache;
    int64_t stride;
    float scale;
    kt_buffer *pages, *qkv, *out, *q_norm, *k_norm, *angles;
} gqa_case;

static const float eps = 1e-2F;

static gqa_case make_case(shape s, const kt_batch_shape *batch, kt_buffer *(*make)(size_t, size_t)) {
    gqa_case c = {.s = s, .batch = kt_make_batch(batch), .cache = {NULL, s.dtype, s.kv_heads, s.dim}};
    c.stride = (s.heads + 2 * s.kv_heads) * s.dim + 8;
    c.pages = make((size_t)c.batch.page_count * lt_gqa_page_bytes(c.cache), 1);
    c.qkv = make(c.batch.host.rows * c.stride, KT_ACT);
    return c;
}

static lt_gqa_cache device_cache(const gqa_case *c) {
    lt_gqa_cache cache = c->cache;
    cache.pages = kt_at(c->pages, 0);
    return cache;
}

/* `head` counts on through the keys and the values. */
static float *input_head(const gqa_case *c, int32_t row, int32_t head) {
    return (float *)c->qkv->initial + row * c->stride + head * c->s.dim;
}

/* Where a token's parts lie in the cache, in bytes. */
typedef struct place {
    size_t key, value, scale;
} place;

static place place_of(const gqa_case *c, int32_t cache_row, int32_t head) {
    size_t start = (size_t)(cache_row / 64) * lt_gqa_page_bytes(c->cache) + head * lt_gqa_head_bytes(c->cache);
    int32_t token = cache_row % 64;
    return (place){
        start + token * c->s.dim * lt_dtype_bytes(lt_rotated_dtype(c->s.dtype)),
        start + lt_gqa_value_offset(c->cache) + token * c->s.dim * lt_dtype_bytes(c->s.dtype),
        start + lt_gqa_scale_offset(c->cache) + token * sizeof(float),
    };
}

static double cached_key(const gqa_case *c, const char *pages, place at, int32_t i) {
    return kt_load(pages + at.key, lt_rotated_dtype(c->s.dtype), i);
}

static double cached_value(const gqa_case *c, const char *pages, place at, int32_t i) {
    return kt_load(pages + at.value, c->s.dtype, i) * (c->s.dtype == LT_FP8 ? kt_load(pages + at.scale, LT_F32, 0) : 1);
}

/* ---- Storing ---- */

static void queue_store(const void *context, lt_backend *backend) {
    const gqa_case *c = context;
    lt_gqa_store_params p = {
        .batch = kt_device_batch(&c->batch),
        .cache = device_cache(c),
        .heads = c->s.heads,
        .q = kt_at(c->qkv, 0),
        .k = kt_at(c->qkv, c->s.heads * c->s.dim),
        .v = kt_at(c->qkv, (c->s.heads + c->s.kv_heads) * c->s.dim),
        .stride = c->stride,
        .q_norm_weight = kt_at(c->q_norm, 0),
        .k_norm_weight = kt_at(c->k_norm, 0),
        .eps = eps,
        .angles = kt_at(c->angles, 0),
    };
    backend->ops->gqa_store(backend, &p);
}

static void read_key(const void *context, const void *data, int32_t row, int32_t head, float *values) {
    const gqa_case *c = context;
    for (int32_t i = 0; i < c->s.dim; i++)
        values[i] = (float)cached_key(c, data, place_of(c, c->batch.host.cache_row[row], head), i);
}

static void read_value(const void *context, const void *data, int32_t row, int32_t head, float *values) {
    const gqa_case *c = context;
    for (int32_t i = 0; i < c->s.dim; i++)
        values[i] = (float)cached_value(c, data, place_of(c, c->batch.host.cache_row[row], head), i);
}

static void rotated_head(const gqa_case *c, int32_t row, int32_t head, const kt_buffer *norm, double *want) {
    kt_dequantize(input_head(c, row, head), c->s.dim, want);
    if (norm)
        kt_normalise(want, c->s.dim, norm->initial, eps);
    kt_rotate(want, c->s.dim, false, c->angles, row);
}

static void query_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const gqa_case *c = context;
    (void)backend;
    rotated_head(c, row, head, c->q_norm, want);
}

static void key_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const gqa_case *c = context;
    (void)backend;
    rotated_head(c, row, c->s.heads + head, c->k_norm, want);
    for (int32_t i = 0; i < c->s.dim; i++)
        want[i] = kt_round(want[i], lt_rotated_dtype(c->s.dtype));
}

static void value_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const gqa_case *c = context;
    (void)backend;
    kt_dequantize(input_head(c, row, c->s.heads + c->s.kv_heads + head), c->s.dim, want);
    if (c->s.dtype == LT_FP8)
        kt_round_group(want, c->s.dim);
}

static void check_store(const void *context, const lt_backend *backend) {
    const gqa_case *c = context;
    kt_rows rows = kt_real_rows(&c->batch, "query", c->qkv, c->s.heads, c->s.dim);
    rows.stride = c->stride;
    rows.formula = query_formula;
    rows.bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND;
    kt_check_rows(c, backend, &rows);

    rows = kt_real_rows(&c->batch, "key", c->pages, c->s.kv_heads, c->s.dim);
    rows.read = read_key;
    rows.formula = key_formula;
    rows.bound = kt_cache_bound(backend, lt_rotated_dtype(c->s.dtype));
    kt_check_rows(c, backend, &rows);

    rows.what = "value";
    rows.read = read_value;
    rows.formula = value_formula;
    rows.bound = kt_cache_bound(backend, c->s.dtype);
    kt_check_rows(c, backend, &rows);
}

static void run_store(shape s, const kt_batch_shape *batch, bool norms) {
    if (!kt_begin(s.dtype == LT_F32 ? KT_CPU_ONLY : 0, "gqa_store %s %d/%dx%d%s %s", kt_dtype_name(s.dtype), s.heads,
                  s.kv_heads, s.dim, norms ? " norms" : "", batch->name))
        return;
    gqa_case c = make_case(s, batch, kt_output);
    c.q_norm = norms ? kt_vector(s.dim, 0.5F, 1.5F) : NULL;
    c.k_norm = norms ? kt_vector(s.dim, 0.5F, 1.5F) : NULL;
    c.angles = kt_random_angles(c.batch.host.rows, s.dim / 2);
    for (int32_t row = 0; row < c.batch.host.rows; row++) {
        if (!kt_is_junk_row(&c.batch, row))
            kt_fill_rows(c.qkv, row * c.stride, s.heads + 2 * s.kv_heads, s.dim, s.dim);
        else if (batch->junk)
            kt_junk(c.qkv, row * c.stride, c.stride);
        kt_writable(c.qkv, row * c.stride, s.heads * s.dim);
        for (int32_t head = 0; row < c.batch.real_rows && head < s.kv_heads; head++) {
            place at = place_of(&c, c.batch.host.cache_row[row], head);
            kt_writable(c.pages, at.key, s.dim * lt_dtype_bytes(lt_rotated_dtype(s.dtype)));
            kt_writable(c.pages, at.value, s.dim * lt_dtype_bytes(s.dtype));
            if (s.dtype == LT_FP8)
                kt_writable(c.pages, at.scale, sizeof(float));
        }
    }
    if (c.batch.real_rows > 100) /* the smallest scale */
        memset(input_head(&c, 0, s.heads + s.kv_heads), 0, s.dim * sizeof(float));
    kt_run(queue_store, check_store, &c);
}

static void store(void) {
    static const shape shapes[] = {
        {LT_FP8, 9, 3, 64}, {LT_BF16, 9, 3, 64},     {LT_FP8, 12, 2, 128}, {LT_BF16, 16, 8, 128},
        {LT_FP8, 4, 4, 16}, {LT_FP8, 2, 1, MAX_DIM}, {LT_BF16, 4, 2, 80},  {LT_F32, 4, 2, 48},
    };
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        for (const kt_batch_shape *batch = kt_store_batches; batch->name; batch++)
            run_store(shapes[i], batch, true);
        run_store(shapes[i], &kt_store_batches[1], false);
    }
}

/* ---- Attending ---- */

static void queue_attention(const void *context, lt_backend *backend) {
    const gqa_case *c = context;
    lt_gqa_attention_params p = {
        .batch = kt_device_batch(&c->batch),
        .cache = device_cache(c),
        .heads = c->s.heads,
        .scale = c->scale,
        .q = kt_at(c->qkv, 0),
        .q_stride = c->stride,
        .out = kt_at(c->out, 0),
        .host_sequence = c->batch.host.sequence,
    };
    backend->ops->gqa_plan(backend, &(lt_gqa_plan_params){p.batch, p.cache, p.heads});
    if (backend->is_gpu) { /* one plan must serve a second layer */
        backend->ops->gqa_attention(backend, &p);
        backend->device->fill(backend, p.out, 0xFF, c->out->count * lt_dtype_bytes(backend->act));
    }
    backend->ops->gqa_attention(backend, &p);
}

static void attention_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const gqa_case *c = context;
    (void)backend;
    const lt_sequence *sequence = kt_sequence_of(&c->batch, row);
    int32_t seen = c->batch.host.position[row] + 1;
    int32_t kv_head = head / (c->s.heads / c->s.kv_heads);
    static double weights[KT_MAX_CONTEXT];
    for (int32_t t = 0; t < seen; t++) {
        place at = place_of(c, kt_cache_row(&c->batch, sequence, t), kv_head);
        weights[t] = 0;
        for (int32_t i = 0; i < c->s.dim; i++)
            weights[t] += cached_key(c, c->pages->initial, at, i) * input_head(c, row, head)[i] * c->scale;
    }
    kt_softmax(weights, seen);
    memset(want, 0, c->s.dim * sizeof *want);
    for (int32_t t = 0; t < seen; t++) {
        place at = place_of(c, kt_cache_row(&c->batch, sequence, t), kv_head);
        for (int32_t i = 0; i < c->s.dim; i++)
            want[i] += weights[t] * cached_value(c, c->pages->initial, at, i);
    }
}

static void check_attention(const void *context, const lt_backend *backend) {
    const gqa_case *c = context;
    kt_rows rows = kt_real_rows(&c->batch, "out", c->out, c->s.heads, c->s.dim);
    rows.stride = c->s.heads * c->s.dim;
    rows.formula = attention_formula;
    rows.formula_cost = 2 * c->batch.longest * c->s.dim;
    rows.bound = backend->is_gpu ? (kt_bound){1.2e-2, 6e-3} : (kt_bound){2e-4, 1e-4};
    kt_check_rows(c, backend, &rows);
}

/* The shift of the scores rides on the first value of each key. */
enum { SHIFT_QUERY = 4 };

static void fill_token(const gqa_case *c, int32_t cache_row, double shift) {
    char *pages = c->pages->initial;
    for (int32_t head = 0; head < c->s.kv_heads; head++) {
        place at = place_of(c, cache_row, head);
        kt_fill_stored(pages + at.key, lt_rotated_dtype(c->s.dtype), c->s.dim);
        kt_fill_stored(pages + at.value, c->s.dtype, c->s.dim);
        float first = (float)(shift / (c->scale * SHIFT_QUERY));
        if (shift != 0 && c->s.dtype == LT_F32)
            memcpy(pages + at.key, &first, sizeof first);
        else if (shift != 0)
            kt_store_bf16(pages + at.key, 0, first);
        float scale = kt_between(0.25F, 2) / KT_FP8_DEVIATION;
        if (c->s.dtype == LT_FP8)
            memcpy(pages + at.scale, &scale, sizeof scale);
    }
}

static void run_attention(shape s, const kt_batch_shape *batch) {
    bool large = kt_batch_pairs(batch) * s.heads * s.dim > 200000000;
    if (!kt_begin((s.dtype == LT_F32 ? KT_CPU_ONLY : 0) | (large ? KT_LARGE : 0), "gqa_attention %s %d/%dx%d %s",
                  kt_dtype_name(s.dtype), s.heads, s.kv_heads, s.dim, batch->name))
        return;
    gqa_case c = make_case(s, batch, kt_input);
    c.scale = 1 / sqrtf((float)s.dim);
    c.out = kt_output((size_t)c.batch.host.rows * s.heads * s.dim, KT_ACT);
    for (const lt_sequence *q = c.batch.host.sequence; q < c.batch.host.sequence + c.batch.real_sequences; q++)
        for (int32_t t = 0; !kt_is_junk_row(&c.batch, q->first_row) && t < q->position + q->rows; t++)
            fill_token(&c, kt_cache_row(&c.batch, q, t), kt_score_shift(&c.batch, q, t));
    for (int32_t row = 0; row < c.batch.host.rows; row++) {
        for (int32_t head = 0; !kt_is_junk_row(&c.batch, row) && head < s.heads; head++) {
            kt_fill_normal(input_head(&c, row, head), s.dim, kt_between(0.5F, 2));
            *input_head(&c, row, head) = SHIFT_QUERY;
        }
        if (batch->junk && kt_is_junk_row(&c.batch, row))
            kt_junk(c.qkv, row * c.stride, c.stride);
    }
    if (batch->junk)
        kt_junk_unwritten(c.pages);
    kt_run(queue_attention, check_attention, &c);
}

static void published_sizes(void) {
    for (const kt_batch_shape *batch = kt_attention_batches; batch->name; batch++) {
        run_attention((shape){LT_FP8, 9, 3, 64}, batch);
        run_attention((shape){LT_BF16, 12, 2, 128}, batch);
        run_attention((shape){LT_FP8, 8, 2, 128}, batch);
    }
}

/* The heads of SmolLM2 and the distills, in batches that Hopper divides among its three kernels. */
static void deployed_heads(void) {
    static const kt_batch_shape batches[] = {
        {"ragged-decodes", .runs = {{40, 1, 1, 600}, {1, 1, 9000}}, .padding_rows = 7, .padding_sequences = 7},
        {"whole-prompt", .runs = {{1, 1, 70}, {1, 1001, 1001}}},
        {"all-three", .runs = {{2, 1, 1, 300}, {1, 470, 2500}, {1, 30, 400}, {1, 500, 1800}}, .scores = KT_GROWING},
        {"junk-beside-prefill", .runs = {{1, 500, 1700}, {1, 500, 1700}, {1, 1, 90}}, .padding_rows = 2, .junk = true},
    };
    static const shape shapes[] = {{LT_FP8, 9, 3, 64},    {LT_BF16, 15, 5, 64}, {LT_FP8, 32, 8, 128},
                                   {LT_BF16, 12, 2, 128}, {LT_FP8, 28, 4, 128}, {LT_FP8, 40, 8, 128},
                                   {LT_FP8, 8, 1, 128}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        for (size_t j = 0; j < LT_COUNT(batches); j++)
            run_attention(shapes[i], &batches[j]);
    /* The scratch holds 4,096 tokens of so many KV heads, and the second window starts within the chunk. */
    run_attention((shape){LT_FP8, 32, 32, 128}, &(kt_batch_shape){"two-windows", .runs = {{1, 300, 4290}}});
}

static void other_sizes(void) {
    static const kt_batch_shape batches[] = {
        {"decodes", .runs = {{1, 1, 1}, {1, 1, 64}, {1, 1, 65}, {1, 2, 1100}}, .padding_rows = 3,
         .padding_sequences = 4},
        {"chunk-and-decodes", .runs = {{1, 1, 200}, {1, 70, 150}, {1, 1, 63}}, .padding_rows = 1},
    };
    static const shape shapes[] = {
        {LT_BF16, 9, 3, 64}, {LT_FP8, 28, 4, 128},    {LT_FP8, MAX_HEADS, 8, 128}, {LT_FP8, 4, 4, 16},
        {LT_BF16, 4, 2, 32}, {LT_FP8, 2, 1, MAX_DIM}, {LT_BF16, 20, 1, 80},        {LT_F32, 4, 2, 48},
    };
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        for (size_t j = 0; j < LT_COUNT(batches); j++)
            run_attention(shapes[i], &batches[j]);
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(MAX_HEADS, MAX_DIM));
    const struct CMUnitTest tests[] = {KT_TESTS(store), KT_TESTS(published_sizes), KT_TESTS(deployed_heads),
                                       KT_TESTS(other_sizes)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
