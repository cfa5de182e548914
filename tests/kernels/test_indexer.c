/* The indexer: storing keys and queries, scoring them, and choosing the best. */
#include <math.h>
#include <string.h>

#include "tests/kernels/batch.h"

enum { MAX_DIM = 256, LONGEST = 131072 };

typedef struct shape {
    lt_dtype dtype;
    int32_t dim, heads, top_k;
    int32_t ratio; /* as in lt_index_window */
} shape;

typedef enum score_kind { NORMAL, FEW_VALUES, MOSTLY_ZERO, NEAR_TIES, NOT_A_NUMBER } score_kind;

typedef struct index_case {
    shape s;
    kt_batch batch;
    lt_index_cache cache;
    int32_t rope_dim;
    bool interleaved;
    int64_t key_stride, query_stride;
    int32_t tokens_per_key, window_rows, stride;
    score_kind kind;
    kt_buffer *pages, *queries, *key, *query, *head_weight, *norm_weight, *norm_bias, *angles, *scores, *chosen;
} index_case;

static const float eps = 1e-2F;

static index_case make_case(shape s, const kt_batch_shape *batch) {
    kt_batch_shape paged = *batch;
    paged.page_tokens = s.ratio ? 128 : 64;
    index_case c = {.s = s, .batch = kt_make_batch(&paged), .cache = {NULL, s.dtype, s.dim}};
    c.tokens_per_key = s.ratio ? s.ratio : 1;
    c.stride = LT_ROUND_UP(c.batch.longest / c.tokens_per_key, LT_PAGE_TOKENS);
    return c;
}

static int32_t key_row(const index_case *c, const lt_sequence *sequence, int32_t key) {
    return kt_cache_row(&c->batch, sequence, key * c->tokens_per_key) / c->tokens_per_key;
}

static void make_caches(index_case *c, kt_buffer *(*make)(size_t, size_t)) {
    c->pages = make((size_t)c->batch.page_count * lt_index_page_bytes(c->cache), 1);
    c->queries = make(c->batch.host.rows * lt_index_query_bytes(c->cache, c->s.heads), 1);
}

static lt_indexer device_indexer(const index_case *c) {
    return (lt_indexer){{kt_at(c->pages, 0), c->s.dtype, c->s.dim}, c->s.heads, c->s.top_k, kt_at(c->queries, 0)};
}

static lt_batch planned_batch(const index_case *c, lt_backend *backend) {
    lt_batch batch = kt_device_batch(&c->batch);
    backend->ops->mla_plan(backend, &(lt_mla_plan_params){batch, {NULL, LT_BF16, 64, 32}, 1, c->s.top_k});
    return batch;
}

static bool is_sparse(const index_case *c, int32_t row) {
    return (c->batch.host.position[row] + 1) / c->tokens_per_key > c->s.top_k;
}

/* An entry is a key's cache row, or a query's place among all the queries' pages. */
static int32_t query_entry(const index_case *c, int32_t row, int32_t head) {
    return row * LT_ROUND_UP(c->s.heads, 64) + head;
}

static size_t value_at(const index_case *c, int32_t entry, int32_t i) {
    return (size_t)(entry / 64) * lt_index_page_bytes(c->cache) +
           lt_plane_offset(entry % 64, i * lt_dtype_bytes(c->s.dtype));
}

static size_t scale_at(const index_case *c, int32_t entry) {
    return (size_t)(entry / 64) * lt_index_page_bytes(c->cache) + lt_index_scale_offset(c->cache) +
           entry % 64 * sizeof(float);
}

/* Returns the scale, which is not applied. */
static double read_entry(const index_case *c, const char *pages, int32_t entry, double *values) {
    for (int32_t i = 0; i < c->s.dim; i++)
        values[i] = kt_load(pages + value_at(c, entry, i), c->s.dtype, 0);
    return kt_load(pages + scale_at(c, entry), LT_F32, 0);
}

/* ---- Storing ---- */

static void queue_store(const void *context, lt_backend *backend) {
    const index_case *c = context;
    backend->ops->index_store(backend, &(lt_index_store_params){.batch = planned_batch(c, backend),
                                                                .indexer = device_indexer(c),
                                                                .key = kt_at(c->key, 0),
                                                                .query = kt_at(c->query, 0),
                                                                .key_stride = c->key_stride,
                                                                .query_stride = c->query_stride,
                                                                .head_weight = kt_at(c->head_weight, 0),
                                                                .norm_weight = kt_at(c->norm_weight, 0),
                                                                .norm_bias = kt_at(c->norm_bias, 0),
                                                                .eps = eps,
                                                                .angles = kt_at(c->angles, 0),
                                                                .rope_dim = c->rope_dim,
                                                                .interleaved = c->interleaved});
}

static void transform(const index_case *c, int32_t row, double *x, double factor, double *want) {
    kt_rotate(x, c->rope_dim, c->interleaved, c->angles, row);
    double largest = 1e-4;
    for (int32_t i = 0; i < c->s.dim; i++) {
        want[i] = 0;
        for (int32_t j = 0; j < c->s.dim; j++)
            want[i] += (__builtin_parity(i & j) ? -x[j] : x[j]) / sqrt(c->s.dim);
        largest = fmax(largest, fabs(want[i]));
    }
    double scale = c->s.dtype == LT_FP8 ? exp2(ceil(log2(largest / 448))) : 1;
    for (int32_t i = 0; i < c->s.dim; i++)
        want[i] = factor * scale * kt_round(want[i] / scale, c->s.dtype);
}

/* Part 0 of a row is its key, and the others are its weighted queries, or zeros if it needs none. */
static void stored_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const index_case *c = context;
    (void)backend;
    int32_t dim = c->s.dim;
    double x[MAX_DIM] = {0};
    if (part > 0) {
        kt_dequantize((float *)c->query->initial + row * c->query_stride + (part - 1) * dim, dim, x);
        double weight = ((float *)c->head_weight->initial)[row * c->s.heads + part - 1];
        transform(c, row, x, is_sparse(c, row) ? weight / sqrt(c->s.heads * dim) : 0, want);
        return;
    }
    kt_dequantize((float *)c->key->initial + row * c->key_stride, dim, x);
    double mean = 0;
    for (int32_t i = 0; i < dim; i++)
        mean += x[i] / dim;
    for (int32_t i = 0; i < dim; i++)
        x[i] -= mean;
    kt_normalise(x, dim, c->norm_weight->initial, eps);
    for (int32_t i = 0; i < dim; i++)
        x[i] += ((float *)c->norm_bias->initial)[i];
    transform(c, row, x, 1, want);
}

static void query_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    stored_formula(context, backend, row, head + 1, want);
}

static void read_scaled(const index_case *c, const void *data, int32_t entry, float *values) {
    double stored[MAX_DIM];
    double scale = read_entry(c, data, entry, stored);
    for (int32_t i = 0; i < c->s.dim; i++)
        values[i] = (float)(scale * stored[i]);
}

static void read_key(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const index_case *c = context;
    (void)part;
    read_scaled(c, data, c->batch.host.cache_row[row], values);
}

static void read_query(const void *context, const void *data, int32_t row, int32_t head, float *values) {
    const index_case *c = context;
    memset(values, 0, c->s.dim * sizeof *values);
    if (is_sparse(c, row))
        read_scaled(c, data, query_entry(c, row, head), values);
}

static void check_store(const void *context, const lt_backend *backend) {
    const index_case *c = context;
    kt_rows rows = {"key",
                    c->pages,
                    c->batch.real_rows,
                    .width = c->s.dim,
                    .read = read_key,
                    .formula = stored_formula,
                    .formula_cost = 8 * c->s.dim * c->s.dim,
                    .junk_row = c->batch.junk_row,
                    .junk_rows = c->batch.junk_rows,
                    .bound = kt_cache_bound(backend, c->s.dtype)};
    kt_check_rows(c, backend, &rows);
    rows.what = "query";
    rows.buffer = c->queries;
    rows.parts = c->s.heads;
    rows.read = read_query;
    rows.formula = query_formula;
    kt_check_rows(c, backend, &rows);
}

static void allow_entry(const index_case *c, kt_buffer *buffer, int32_t entry) {
    for (int32_t i = 0; i < c->s.dim; i++)
        kt_writable(buffer, value_at(c, entry, i), lt_dtype_bytes(c->s.dtype));
    kt_writable(buffer, scale_at(c, entry), sizeof(float));
}

static void run_store(shape s, int32_t rope_dim, bool interleaved, const kt_batch_shape *batch) {
    if (!kt_begin(s.dtype == LT_F32 ? KT_CPU_ONLY : 0, "index_store %s %dx%d rope=%d %s %s", kt_dtype_name(s.dtype),
                  s.heads, s.dim, rope_dim, interleaved ? "interleaved" : "half-split", batch->name))
        return;
    index_case c = make_case(s, batch);
    int32_t rows = c.batch.host.rows;
    make_caches(&c, kt_output);
    c.rope_dim = rope_dim;
    c.interleaved = interleaved;
    c.key_stride = s.dim + 24;
    c.query_stride = s.heads * s.dim + 8;
    c.key = kt_input(rows * c.key_stride, KT_ACT);
    c.query = kt_input(rows * c.query_stride, KT_ACT);
    c.head_weight = kt_vector((size_t)rows * s.heads, -1, 1);
    c.norm_weight = kt_vector(s.dim, 0.5F, 1.5F);
    c.norm_bias = kt_vector(s.dim, -0.5F, 0.5F);
    c.angles = kt_random_angles(rows, rope_dim / 2);
    for (int32_t row = 0; row < rows; row++) {
        if (!kt_is_junk_row(&c.batch, row)) {
            kt_fill_rows(c.key, row * c.key_stride, 1, 0, s.dim);
            kt_fill_rows(c.query, row * c.query_stride, s.heads, s.dim, s.dim);
        } else if (batch->junk) {
            kt_junk(c.key, row * c.key_stride, s.dim);
            kt_junk(c.query, row * c.query_stride, c.query_stride);
        }
    }
    for (int32_t row = 0; row < c.batch.real_rows; row++) {
        allow_entry(&c, c.pages, c.batch.host.cache_row[row]);
        for (int32_t head = 0; is_sparse(&c, row) && head < s.heads; head++)
            allow_entry(&c, c.queries, query_entry(&c, row, head));
    }
    kt_run(queue_store, check_store, &c);
}

static void store(void) {
    static const shape shapes[] = {{LT_FP8, 128, 64, 64, 0}, {LT_BF16, 128, 8, 64, 0}, {LT_FP8, 64, 16, 16, 0},
                                   {LT_FP8, 32, 70, 64, 0},  {LT_BF16, 256, 3, 16, 0}, {LT_F32, 64, 2, 64, 0}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        for (const kt_batch_shape *batch = kt_store_batches; batch->name; batch++)
            run_store(shapes[i], shapes[i].dim / 2, false, batch);
        run_store(shapes[i], shapes[i].dim / 2, true, &kt_store_batches[0]);
    }
    run_store((shape){LT_FP8, 16, 2, 16, 0}, 16, false, &kt_store_batches[1]);
    run_store((shape){LT_BF16, 64, 2, 16, 0}, 48, false, &kt_store_batches[1]);
}

/* ---- Scores ---- */

/* The windows lie one after the other in the buffer, so that all of them can be checked. */
static lt_index_window window_at(const index_case *c, int32_t first) {
    return (lt_index_window){first,
                             LT_MIN(c->window_rows, c->batch.host.rows - first),
                             kt_at(c->scores, (size_t)first * c->stride),
                             c->stride,
                             c->s.ratio,
                             .of_blocks = false};
}

static void queue_scores(const void *context, lt_backend *backend) {
    const index_case *c = context;
    lt_batch batch = planned_batch(c, backend);
    for (int32_t first = 0; first < batch.rows; first += c->window_rows)
        backend->ops->index_scores(backend, &(lt_index_scores_params){batch, device_indexer(c), window_at(c, first)});
}

static int32_t scored_count(const index_case *c, int32_t row) {
    return is_sparse(c, row) ? (c->batch.host.position[row] + 1) / c->tokens_per_key : 0;
}

static void read_scores(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const index_case *c = context;
    (void)part;
    for (int32_t t = 0; t < c->stride; t++)
        values[t] = t < scored_count(c, row) ? ((const float *)data)[(size_t)row * c->stride + t] : 0;
}

static void scores_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const index_case *c = context;
    (void)backend;
    (void)part;
    static double queries[128][MAX_DIM];
    static double weights[128];
    for (int32_t head = 0; head < c->s.heads; head++)
        weights[head] = read_entry(c, c->queries->initial, query_entry(c, row, head), queries[head]);
    memset(want, 0, c->stride * sizeof *want);
    for (int32_t t = 0; t < scored_count(c, row); t++) {
        double key[MAX_DIM];
        double scale = read_entry(c, c->pages->initial, key_row(c, kt_sequence_of(&c->batch, row), t), key);
        for (int32_t head = 0; head < c->s.heads; head++) {
            double product = 0;
            for (int32_t i = 0; i < c->s.dim; i++)
                product += queries[head][i] * key[i];
            want[t] += weights[head] * fmax(scale * product, 0);
        }
    }
}

/* Hopper sums FP8 products with about 14 bits. */
static void check_scores(const void *context, const lt_backend *backend) {
    const index_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){"scores", c->scores, c->batch.real_rows, .width = c->stride, .read = read_scores,
                             .formula = scores_formula, .formula_cost = (int64_t)c->stride * c->s.heads * c->s.dim,
                             .junk_row = c->batch.junk_row, .junk_rows = c->batch.junk_rows,
                             .bound = backend->is_gpu ? (kt_bound){3e-3, 1e-3} : KT_FLOAT_BOUND});
}

static void fill_entry(const index_case *c, const kt_buffer *buffer, int32_t entry, float scale) {
    int32_t together = 16 / lt_dtype_bytes(c->s.dtype);
    for (int32_t i = 0; i < c->s.dim; i += together)
        kt_fill_stored((char *)buffer->initial + value_at(c, entry, i), c->s.dtype, together);
    memcpy((char *)buffer->initial + scale_at(c, entry), &scale, sizeof scale);
}

static void run_scores(shape s, int32_t window_rows, const kt_batch_shape *batch) {
    unsigned flags = kt_batch_pairs(batch) * s.heads * s.dim > 200000000 ? KT_LARGE : 0;
    if (!kt_begin(s.dtype == LT_F32 ? KT_CPU_ONLY : flags, "index_scores %s %dx%d ratio=%d top=%d window=%d %s",
                  kt_dtype_name(s.dtype), s.heads, s.dim, s.ratio, s.top_k, window_rows, batch->name))
        return;
    index_case c = make_case(s, batch);
    make_caches(&c, kt_input);
    c.window_rows = window_rows;
    c.scores = kt_output((size_t)c.batch.host.rows * c.stride, sizeof(float));
    for (const lt_sequence *q = c.batch.host.sequence; q < c.batch.host.sequence + c.batch.real_sequences; q++)
        for (int32_t t = 0; !kt_is_junk_row(&c.batch, q->first_row) && t < (q->position + q->rows) / c.tokens_per_key;
             t++)
            fill_entry(&c, c.pages, key_row(&c, q, t), kt_between(0.5F, 2));
    kt_writable(c.scores, 0, 0);
    for (int32_t row = 0; row < c.batch.real_rows; row++) {
        kt_writable(c.scores, (size_t)row * c.stride, is_sparse(&c, row) ? c.stride : 0);
        for (int32_t head = 0; is_sparse(&c, row) && head < s.heads; head++)
            fill_entry(&c, c.queries, query_entry(&c, row, head), kt_between(-1, 1));
    }
    if (batch->junk)
        kt_junk_unwritten(c.pages);
    kt_run(queue_scores, check_scores, &c);
}

static const kt_batch_shape real_batches[] = {
    {"edge", .runs = {{1, 1, 2047}, {1, 1, 2048}, {1, 1, 2049}}, .padding_rows = 1, .padding_sequences = 1},
    {"edge-in-drafts", .runs = {{1, 4, 2050}, {1, 3, 2200}}},
    {"all-short", .runs = {{3, 1, 1, 2000}}},
    {"longest", .runs = {{1, 1, LONGEST}}},
    {"longest-among-short", .runs = {{2, 2, 2, 4000}, {1, 2, LONGEST - 1}, {1, 1, 5000}}},
    {"full-batch", .runs = {{130, 1, 1500, 4000}, {1, 1, 70001}}},
    {"chunk", .runs = {{1, 1, 3000}, {1, 150, 2150}, {1, 67, 9000}}, .padding_rows = 2},
};

static const kt_batch_shape small_batches[] = {
    {"prefill", .runs = {{1, 131, 131}}},
    {"many", .runs = {{70, 1, 1, 300}}, .padding_rows = 10, .padding_sequences = 10},
    {"two-tokens", .runs = {{1, 2, 17}, {1, 2, 65}, {1, 1, 128}, {2, 2, 200, 300}}},
    {"junk", .runs = {{4, 3, 30, 200}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
};

/* With a key for every four tokens, and a top k of 512. */
static const kt_batch_shape compressed_batches[] = {
    {"edge", .runs = {{1, 1, 2051}, {1, 1, 2052}, {1, 4, 2053}, {1, 2, 2176}, {1, 3, 2181}}, .padding_rows = 1},
    {"chunk", .runs = {{1, 1, 3000}, {1, 150, 2150}, {40, 1, 1500, 4000}, {1, 67, 9000}}, .padding_rows = 2},
    {"million", .runs = {{1, 1, 5000}, {1, 1, 1 << 20}}},
};

static void scores(void) {
    for (size_t i = 0; i < LT_COUNT(compressed_batches); i++)
        run_scores((shape){LT_FP8, 128, 64, 512, 4}, 140, &compressed_batches[i]);
    for (size_t i = 0; i < LT_COUNT(real_batches); i++)
        run_scores((shape){LT_FP8, 128, 64, 2048, 0}, 140, &real_batches[i]);
    static const shape shapes[] = {{LT_FP8, 128, 64, 16, 0}, {LT_FP8, 128, 8, 64, 0},  {LT_BF16, 64, 16, 16, 0},
                                   {LT_FP8, 16, 70, 16, 0},  {LT_BF16, 256, 3, 64, 0}, {LT_F32, 32, 2, 16, 0},
                                   {LT_FP8, 128, 64, 16, 4}, {LT_BF16, 128, 16, 3, 4}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        for (size_t j = 0; j < LT_COUNT(small_batches); j++)
            run_scores(shapes[i], 37, &small_batches[j]);
}

/* ---- Choosing ---- */

static void queue_choice(const void *context, lt_backend *backend) {
    const index_case *c = context;
    lt_batch batch = planned_batch(c, backend);
    lt_sparse_indices choice = {c->s.top_k, kt_at(c->chosen, 0)};
    for (int32_t first = 0; first < batch.rows; first += c->window_rows)
        backend->ops->index_choose(backend, &(lt_index_choose_params){batch, window_at(c, first), choice});
}

/* Whether position a goes before position b. */
static bool beats(const float *scores, int32_t a, int32_t b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
}

/* The list must be top_k of the row's own positions, rising, of which the worst beats the best that is left out. */
static void check_list(const index_case *c, int32_t row) {
    const float *scores = (const float *)c->scores->initial + (size_t)row * c->stride;
    const int32_t *list = (const int32_t *)c->chosen->got + (size_t)row * c->s.top_k;
    const lt_sequence *sequence = kt_sequence_of(&c->batch, row);
    int32_t listed = 0;
    int32_t worst = -1;
    int32_t best_left = -1;
    for (int32_t t = 0; t < scored_count(c, row); t++) {
        if (listed < c->s.top_k && list[listed] == key_row(c, sequence, t)) {
            listed++;
            worst = worst < 0 || beats(scores, worst, t) ? t : worst;
        } else if (best_left < 0 || beats(scores, t, best_left)) {
            best_left = t;
        }
    }
    if (kt_expect(listed == c->s.top_k, "row %d: entry %d is out of order or no row of the sequence", row, listed))
        kt_expect(c->kind == NOT_A_NUMBER || beats(scores, worst, best_left),
                  "row %d lists %d (%.9g) but not %d (%.9g)", row, worst, scores[worst], best_left, scores[best_left]);
}

static void check_choice(const void *context, const lt_backend *backend) {
    const index_case *c = context;
    (void)backend;
    for (int32_t row = 0; row < c->batch.real_rows; row++)
        if (is_sparse(c, row))
            check_list(c, row);
}

static float draw_score(score_kind kind, int32_t t) {
    static const float few[] = {-INFINITY, -1, -0.0F, 0, 1e-40F, INFINITY};
    switch (kind) {
    case FEW_VALUES:
        return few[kt_below(t % 9 ? 4 : LT_COUNT(few))];
    case MOSTLY_ZERO:
        return t % 120 == 77 ? kt_between(0.1F, 1) : 0;
    case NEAR_TIES:
        return 1 + (float)t * 0x1p-20F;
    case NOT_A_NUMBER:
        return t % 3 ? -NAN : NAN;
    default:
        return kt_between(-1, 1) + kt_between(-1, 1) + kt_between(-1, 1);
    }
}

static void run_choice(int32_t ratio, int32_t top_k, score_kind kind, int32_t window_rows,
                       const kt_batch_shape *batch) {
    static const char *const kinds[] = {"normal", "few-values", "mostly-zero", "near-ties", "nan"};
    if (!kt_begin(kt_batch_pairs(batch) > 300000 ? KT_LARGE : 0, "index_choose ratio=%d top=%d %s window=%d %s", ratio,
                  top_k, kinds[kind], window_rows, batch->name))
        return;
    index_case c = make_case((shape){.top_k = top_k, .ratio = ratio}, batch);
    c.kind = kind;
    c.window_rows = window_rows;
    c.scores = kt_input((size_t)c.batch.host.rows * c.stride, sizeof(float));
    c.chosen = kt_output((size_t)c.batch.host.rows * top_k, sizeof(int32_t));
    kt_writable(c.chosen, 0, 0);
    for (int32_t row = 0; row < c.batch.real_rows; row++) {
        float *scores = (float *)c.scores->initial + (size_t)row * c.stride;
        for (int32_t t = 0; t < c.stride; t++)
            scores[t] = t < scored_count(&c, row) ? draw_score(kind, t) : INFINITY;
        kt_writable(c.chosen, (size_t)row * top_k, is_sparse(&c, row) ? top_k : 0);
    }
    kt_run(queue_choice, check_choice, &c);
}

static void choice(void) {
    for (score_kind kind = NORMAL; kind <= NOT_A_NUMBER; kind++) {
        run_choice(0, 2048, kind, 1, &(kt_batch_shape){"six-thousand", .runs = {{1, 1, 6000}}});
        for (size_t i = 0; i < LT_COUNT(real_batches); i++)
            if (kind <= FEW_VALUES || kt_batch_pairs(&real_batches[i]) <= LONGEST)
                run_choice(0, 2048, kind, 140, &real_batches[i]);
        for (size_t i = 0; i < LT_COUNT(small_batches); i++)
            run_choice(0, i % 2 ? 16 : 37, kind, 50, &small_batches[i]);
    }
    for (size_t i = 0; i < LT_COUNT(compressed_batches); i++)
        run_choice(4, 512, NORMAL, 140, &compressed_batches[i]);
    for (size_t i = 0; i < LT_COUNT(small_batches); i++)
        run_choice(4, 3, FEW_VALUES, 50, &small_batches[i]);
    run_choice(0, 2048, NORMAL, 40, &(kt_batch_shape){"middling-batch", .runs = {{60, 1, 2000, 9000}}});
    run_choice(0, 1, NORMAL, 1, &(kt_batch_shape){"full-context", .runs = {{1, 1, 163840}}});
}

int main(int argc, char **argv) {
    kt_start(argc, argv, (lt_op_limits){.rows = KT_MAX_ROWS, .sequences = KT_MAX_SEQUENCES, .context_tokens = 163840});
    const struct CMUnitTest tests[] = {KT_TESTS(store), KT_TESTS(scores), KT_TESTS(choice)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
