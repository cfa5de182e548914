/* What V4's store leaves after two steps, against formulas over each sequence's whole history. The first step has every
 * earlier token and runs on with wrong ones, as far as LT_V4_SLACK allows. The second goes on from the same slot, or
 * from another that a snapshot fills. */
#include <math.h>
#include <string.h>

#include "tests/kernels/v4_keys.h"

enum { MAX_ROWS = 8192, INDEX_HEADS = 5, TOP_K = 8, MAX_CANDIDATES = 128 };

typedef enum resumption { SAME_SLOT, SNAPSHOT, SNAPSHOT_ONE_LATER } resumption;

/* A key, entry or query to be checked. */
typedef struct item {
    int32_t sequence, position;
} item;

typedef struct store_case {
    lt_v4_cache cache;
    resumption resumes;
    kt_batch batch; /* the second step; its rows come first in the inputs */
    lt_batch earlier;
    int32_t channels[2], offset[2]; /* of each compressor's values in `projected`; its gates follow */
    int64_t stride, key_stride, query_stride;
    item *window, *entries;
    int32_t window_count, entry_count;
    kt_buffer *earlier_sequence, *earlier_rows, *copies, *snapshots, *memory, *spilled, *queries;
    kt_buffer *key, *projected, *query, *head_weight, *frequency, *angles, *norm_weight[3], *bias[2];
} store_case;

static const float eps = 1e-2F;

static lt_v4_cache placed(const store_case *c, const void *memory) {
    return lt_v4_place(c->cache, (char *)memory, c->batch.page_count);
}

static lt_v4_compressor compressor(const store_case *c, int32_t i, int32_t first_row) {
    const float *values = kt_at(c->projected, first_row * c->stride + c->offset[i]);
    return (lt_v4_compressor){values, values + c->channels[i], c->stride, kt_at(c->bias[i], 0),
                              kt_at(c->norm_weight[i], 0)};
}

static void queue_step(const store_case *c, lt_backend *backend, lt_batch batch, int32_t first_row, void *queries) {
    lt_v4_cache cache = placed(c, kt_at(c->memory, 0));
    float *angles = kt_at(c->angles, 0);
    backend->ops->v4_plan(backend, &(lt_v4_plan_params){batch, cache, 1, TOP_K});
    backend->ops->rope_angles(backend, &(lt_rope_angles_params){batch.rows, cache.rope_dim / 2, batch.position,
                                                                kt_at(c->frequency, 0), 1, angles});
    backend->ops->v4_store(backend,
                           &(lt_v4_store_params){.batch = batch,
                                                 .cache = cache,
                                                 .key = kt_at(c->key, first_row * c->key_stride),
                                                 .key_stride = c->key_stride,
                                                 .norm_weight = kt_at(c->norm_weight[2], 0),
                                                 .eps = eps,
                                                 .angles = angles,
                                                 .frequency = kt_at(c->frequency, 0),
                                                 .spilled = kt_at(c->spilled, 0),
                                                 .compressor = compressor(c, 0, first_row),
                                                 .index_compressor = compressor(c, 1, first_row),
                                                 .indexer = {lt_v4_index_cache(cache), INDEX_HEADS, TOP_K, queries},
                                                 .index_query = kt_at(c->query, 0),
                                                 .index_query_stride = c->query_stride,
                                                 .head_weight = kt_at(c->head_weight, 0),
                                                 .head_weight_stride = INDEX_HEADS + 3});
}

/* The layer is listed twice, so that the second one's place in a snapshot counts. */
static void queue(const void *context, lt_backend *backend) {
    const store_case *c = context;
    lt_batch earlier = c->earlier;
    earlier.sequence = kt_at(c->earlier_sequence, 0);
    earlier.pages = kt_at(c->batch.pages, 0);
    earlier.token = kt_at(c->earlier_rows, 0);
    earlier.position = earlier.token + earlier.rows;
    earlier.cache_row = earlier.position + earlier.rows;
    backend->ops->begin_step(backend, &(lt_begin_step_params){.batch = earlier, .page_tokens = LT_V4_PAGE_TOKENS});
    queue_step(c, backend, earlier, c->batch.host.rows, NULL);
    lt_v4_cache layers[] = {placed(c, kt_at(c->memory, 0)), placed(c, kt_at(c->memory, 0))};
    int32_t copies = c->batch.host.sequences;
    for (int32_t i = 0; c->resumes != SAME_SLOT && i < 2; i++)
        backend->ops->v4_snapshots(backend, &(lt_v4_snapshots_params){2, copies, layers, kt_at(c->copies, i * copies),
                                                                      kt_at(c->snapshots, 0)});
    queue_step(c, backend, kt_device_batch(&c->batch), 0, kt_at(c->queries, 0));
}

/* ---- The formulas ---- */

static int64_t input_row(const store_case *c, int32_t s, int32_t position) {
    const lt_sequence *sequence = &c->batch.host.sequence[s];
    return position >= sequence->position ? sequence->first_row + position - sequence->position
                                          : c->batch.host.rows + c->earlier.sequence[s].first_row + position;
}

static void rotate_end(const store_case *c, double *x, int32_t dim, int32_t position) {
    x += dim - c->cache.rope_dim;
    for (int32_t i = 0; i < c->cache.rope_dim / 2; i++, x += 2) {
        double angle = (float)position * ((const float *)c->frequency->initial)[i];
        double first = x[0];
        x[0] = first * cos(angle) - x[1] * sin(angle);
        x[1] = first * sin(angle) + x[1] * cos(angle);
    }
}

static double group_scale(const double *x, int32_t count, double least, double range) {
    double largest = least;
    for (int32_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(x[i]));
    return exp2(ceil(log2(largest / range)));
}

/* As the model does it, with a scale for every 64 values. */
static void round_key(const store_case *c, double *x) {
    int32_t narrow = c->cache.dtype == LT_FP8 ? lt_v4_plain_dim(c->cache) : 0;
    for (int32_t first = 0; first < narrow; first += 64) {
        int32_t count = LT_MIN(64, narrow - first);
        double scale = group_scale(x + first, count, 1e-4, 448);
        for (int32_t i = first; i < first + count; i++)
            x[i] = scale * kt_round(x[i] / scale, LT_FP8);
    }
    for (int32_t i = narrow; i < c->cache.head_dim; i++)
        x[i] = kt_round(x[i], lt_rotated_dtype(c->cache.dtype));
}

static void spread_and_round(const store_case *c, const double *x, double *want) {
    int32_t dim = c->cache.index_dim;
    for (int32_t i = 0; i < dim; i++) {
        want[i] = 0;
        for (int32_t j = 0; j < dim; j++)
            want[i] += (__builtin_parity(i & j) ? -x[j] : x[j]) / sqrt(dim);
    }
    for (double *group = want; group < want + dim; group += 32) {
        double scale = group_scale(group, 32, 1e-30, 6);
        for (int32_t i = 0; i < 32; i++) {
            double step = scale * (fabs(group[i]) < 2 * scale ? 0.5 : fabs(group[i]) < 4 * scale ? 1 : 2);
            group[i] = c->cache.dtype == LT_FP8 ? step * rint(group[i] / step) : kt_round(group[i], c->cache.dtype);
        }
    }
}

static void window_formula(const void *context, const lt_backend *backend, int32_t i, int32_t part, double *want) {
    const store_case *c = context;
    (void)backend, (void)part;
    item at = c->window[i];
    kt_dequantize((float *)c->key->initial + input_row(c, at.sequence, at.position) * c->key_stride, c->cache.head_dim,
                  want);
    kt_normalise(want, c->cache.head_dim, c->norm_weight[2]->initial, eps);
    rotate_end(c, want, c->cache.head_dim, at.position);
    round_key(c, want);
}

/* An entry's position is its block's first. */
static void compress(const store_case *c, int32_t which, item at, double *x) {
    int32_t ratio = c->cache.ratio;
    int32_t channels = c->channels[which];
    int32_t width = which ? c->cache.index_dim : c->cache.head_dim;
    int32_t first = ratio == 4 && at.position > 0 ? at.position - 4 : at.position;
    int32_t count = at.position + ratio - first;
    for (int32_t i = 0; i < width; i++) {
        double values[MAX_CANDIDATES] = {0};
        double gates[MAX_CANDIDATES] = {0};
        for (int32_t t = first; t < first + count; t++) {
            int32_t channel = ratio == 4 && t >= at.position ? width + i : i;
            const float *row = (float *)c->projected->initial + input_row(c, at.sequence, t) * c->stride;
            values[t - first] = row[c->offset[which] + channel];
            gates[t - first] = (double)row[c->offset[which] + channels + channel] +
                               ((float *)c->bias[which]->initial)[t % ratio * channels + channel];
        }
        kt_softmax(gates, count);
        x[i] = 0;
        for (int32_t k = 0; k < count; k++)
            x[i] += gates[k] * values[k];
    }
    kt_normalise(x, width, c->norm_weight[which]->initial, eps);
    rotate_end(c, x, width, at.position);
}

static void entry_formula(const void *context, const lt_backend *backend, int32_t i, int32_t part, double *want) {
    const store_case *c = context;
    (void)backend, (void)part;
    compress(c, 0, c->entries[i], want);
    round_key(c, want);
}

static void index_key_formula(const void *context, const lt_backend *backend, int32_t i, int32_t part, double *want) {
    const store_case *c = context;
    (void)backend, (void)part;
    double x[LT_V4_MAX_DIM] = {0};
    compress(c, 1, c->entries[i], x);
    spread_and_round(c, x, want);
}

static bool has_queries(const store_case *c, int32_t row) {
    return (c->batch.host.position[row] + 1) / 4 > TOP_K;
}

static void query_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const store_case *c = context;
    (void)backend;
    int32_t dim = c->cache.index_dim;
    double x[LT_V4_MAX_DIM] = {0};
    kt_dequantize((float *)c->query->initial + row * c->query_stride + head * dim, dim, x);
    rotate_end(c, x, dim, c->batch.host.position[row]);
    spread_and_round(c, x, want);
    double weight = ((float *)c->head_weight->initial)[row * (INDEX_HEADS + 3) + head] / sqrt(INDEX_HEADS * dim);
    for (int32_t i = 0; i < dim; i++)
        want[i] *= has_queries(c, row) ? weight : 0;
}

/* ---- Reading the results ---- */

static void read_key(const store_case *c, const char *key, float *values) {
    double wide[LT_V4_MAX_DIM] = {0};
    kt_v4_read_key(c->cache, key, wide);
    for (int32_t i = 0; i < c->cache.head_dim; i++)
        values[i] = (float)wide[i];
}

static void read_window(const void *context, const void *data, int32_t i, int32_t part, float *values) {
    const store_case *c = context;
    (void)part;
    const void *spilled = data == c->memory->got ? c->spilled->got : c->spilled->twin[0];
    lt_sequence sequence = c->batch.host.sequence[c->window[i].sequence];
    read_key(c, lt_v4_window_key(placed(c, data), spilled, sequence, c->window[i].position), values);
}

static int32_t entry_number(const store_case *c, int32_t i) {
    return kt_cache_row(&c->batch, &c->batch.host.sequence[c->entries[i].sequence], c->entries[i].position) /
           c->cache.ratio;
}

static void read_entry(const void *context, const void *data, int32_t i, int32_t part, float *values) {
    const store_case *c = context;
    (void)part;
    read_key(c, placed(c, data).entries + (size_t)entry_number(c, i) * lt_v4_key_bytes(c->cache), values);
}

static void read_vector(const store_case *c, const char *pages, int32_t number, float *values) {
    lt_index_cache cache = lt_v4_index_cache(c->cache);
    const char *page = pages + (size_t)(number / 64) * lt_index_page_bytes(cache);
    for (int32_t i = 0; i < cache.dim; i++)
        values[i] =
            (float)(kt_load(page + lt_plane_offset(number % 64, i * lt_dtype_bytes(cache.dtype)), cache.dtype, 0) *
                    kt_load(page + lt_index_scale_offset(cache), LT_F32, number % 64));
}

static void read_index_key(const void *context, const void *data, int32_t i, int32_t part, float *values) {
    const store_case *c = context;
    (void)part;
    read_vector(c, placed(c, data).index_keys, entry_number(c, i), values);
}

static void read_query(const void *context, const void *data, int32_t row, int32_t head, float *values) {
    const store_case *c = context;
    memset(values, 0, c->cache.index_dim * sizeof *values);
    if (has_queries(c, row))
        read_vector(c, data, row * 64 + head, values);
}

/* Both sides round, and a near tie that falls the other way moves an FP4 value by up to a third of the largest. */
static void check(const void *context, const lt_backend *backend) {
    const store_case *c = context;
    int32_t dim = c->cache.head_dim;
    kt_bound bound = kt_cache_bound(backend, c->cache.dtype);
    kt_check_rows(c, backend,
                  &(kt_rows){"window", c->memory, c->window_count, .width = dim, .read = read_window,
                             .formula = window_formula, .formula_cost = 16 * dim, .bound = bound});
    if (c->entry_count > 0)
        kt_check_rows(c, backend,
                      &(kt_rows){"entries", c->memory, c->entry_count, .width = dim, .read = read_entry,
                                 .formula = entry_formula, .formula_cost = 8 * c->cache.ratio * dim, .bound = bound});
    if (c->cache.ratio != 4)
        return;
    dim = c->cache.index_dim;
    bound = c->cache.dtype == LT_FP8 ? (kt_bound){0.15, 1e-2} : bound;
    kt_check_rows(c, backend,
                  &(kt_rows){"indexer keys", c->memory, c->entry_count, .width = dim, .read = read_index_key,
                             .formula = index_key_formula, .formula_cost = 4 * dim * dim, .bound = bound});
    kt_check_rows(c, backend,
                  &(kt_rows){"queries", c->queries, c->batch.real_rows, INDEX_HEADS, dim, .read = read_query,
                             .formula = query_formula, .formula_cost = 4 * dim * dim, .bound = bound});
}

/* ---- The cases ---- */

/* With a snapshot, the first step has the spare slots. */
static void make_first_step(store_case *c) {
    int32_t count = c->batch.host.sequences;
    c->earlier_sequence = kt_input(count, sizeof(lt_sequence));
    c->copies = kt_input(2 * (size_t)count, sizeof(lt_v4_copy));
    c->snapshots = kt_output(2 * lt_v4_snapshot_bytes(c->cache) * count, 1);
    c->earlier = (lt_batch){.sequences = count, .sequence = c->earlier_sequence->initial};
    lt_v4_copy *copies = c->copies->initial;
    for (int32_t s = 0; s < count; s++) {
        lt_sequence later = c->batch.host.sequence[s];
        int32_t saved_at = later.position + (c->resumes == SNAPSHOT_ONE_LATER);
        int32_t rows = LT_MIN(saved_at + LT_V4_SLACK - 1, LT_ROUND_UP(later.position + later.rows, LT_V4_PAGE_TOKENS));
        int32_t slot = later.slot + (c->resumes == SAME_SLOT ? 0 : count);
        c->earlier.sequence[s] = (lt_sequence){slot, c->earlier.rows, rows, 0, later.first_page};
        c->earlier.rows += rows;
        c->earlier.max_sequence_rows = LT_MAX(c->earlier.max_sequence_rows, rows);
        bool copied = later.rows > 0 && saved_at > 0;
        copies[s] = (lt_v4_copy){copied ? slot : -1, saved_at, s, false};
        copies[count + s] = (lt_v4_copy){copied ? later.slot : -1, saved_at, s, true};
    }
    c->earlier_rows = kt_output(3 * (size_t)c->earlier.rows, sizeof(int32_t));
    memset(c->earlier_rows->initial, 0, c->earlier.rows * sizeof(int32_t));
}

static void make_inputs(store_case *c) {
    lt_v4_cache cache = c->cache;
    int32_t rows = c->batch.host.rows + c->earlier.rows;
    int32_t widths[] = {cache.head_dim, cache.index_dim, cache.head_dim};
    for (int32_t i = 0; i < 3; i++)
        c->norm_weight[i] = kt_vector(widths[i], 0.25F, 2);
    for (int32_t i = 0; i < 2; i++) {
        c->channels[i] = cache.ratio == 4 ? 2 * widths[i] : cache.ratio && i == 0 ? widths[i] : 0;
        c->offset[i] = (int32_t)c->stride;
        c->stride += 2 * c->channels[i] + 4;
        c->bias[i] = kt_vector((size_t)cache.ratio * c->channels[i], -2, 2);
    }
    c->key_stride = cache.head_dim + 8;
    c->query_stride = INDEX_HEADS * cache.index_dim + 16;
    c->key = kt_input(rows * c->key_stride, KT_ACT);
    c->projected = kt_input(rows * c->stride, sizeof(float));
    c->query = kt_input(c->batch.host.rows * c->query_stride, KT_ACT);
    for (int32_t row = 0; row < rows; row++) {
        if (row >= c->batch.real_rows && row < c->batch.host.rows)
            continue;
        kt_fill_rows(c->key, row * c->key_stride, 1, 0, cache.head_dim);
        for (int32_t i = 0; i < 2; i++)
            kt_fill_normal((float *)c->projected->initial + row * c->stride + c->offset[i], 2 * (size_t)c->channels[i],
                           row % 97 == 50 ? 60 : 2);
    }
    kt_fill_rows(c->query, 0, c->batch.real_rows, c->query_stride, INDEX_HEADS * cache.index_dim);
    c->head_weight = kt_vector((size_t)c->batch.host.rows * (INDEX_HEADS + 3), -1, 1);
    c->frequency = kt_vector(cache.rope_dim / 2, 0, 1);
    c->angles = kt_output((size_t)rows * cache.rope_dim, sizeof(float));
    c->spilled = kt_output((size_t)rows * lt_v4_key_bytes(cache), 1);
    c->queries = kt_output(c->batch.host.rows * lt_index_query_bytes(lt_v4_index_cache(cache), INDEX_HEADS), 1);
}

/* Also marks what may be written: the slots, and the sequences' own pages. */
static void list_items(store_case *c) {
    lt_v4_cache cache = placed(c, c->memory->initial);
    c->window = kt_allocate(MAX_ROWS, sizeof(item));
    c->entries = kt_allocate(MAX_ROWS, sizeof(item));
    size_t slots = cache.slots - cache.index_keys;
    kt_writable(c->memory, 0, cache.entries - cache.index_keys);
    kt_writable(c->memory, slots, c->memory->count - slots);
    for (int32_t s = 0; s < c->batch.real_sequences; s++) {
        const lt_sequence *sequence = &c->batch.host.sequence[s];
        int32_t end = sequence->position + sequence->rows;
        for (int32_t t = LT_MAX(sequence->position - cache.window + 1, 0); t < end; t++)
            c->window[c->window_count++] = (item){s, t};
        for (int32_t t = 0; cache.ratio && t + cache.ratio <= end; t += cache.ratio)
            c->entries[c->entry_count++] = (item){s, t};
        for (int32_t t = 0; t < end; t += LT_V4_PAGE_TOKENS) {
            size_t page = kt_cache_row(&c->batch, sequence, t) / LT_V4_PAGE_TOKENS;
            size_t bytes = lt_v4_page_entry_bytes(cache);
            kt_writable(c->memory, cache.entries - cache.index_keys + page * bytes, bytes);
        }
    }
}

static void run(lt_v4_cache cache, resumption resumes, kt_batch_shape batch) {
    static const char *const names[] = {"same-slot", "snapshot", "snapshot-one-later"};
    unsigned flags = cache.dtype == LT_F32 ? KT_CPU_ONLY : cache.head_dim > 128 && resumes != SNAPSHOT ? KT_LARGE : 0;
    if (!kt_begin(flags, "v4_store %s %d+%d window=%d ratio=%d %s %s", kt_dtype_name(cache.dtype), cache.head_dim,
                  cache.index_dim, cache.window, cache.ratio, names[resumes], batch.name))
        return;
    batch.page_tokens = LT_V4_PAGE_TOKENS;
    store_case c = {.cache = cache, .resumes = resumes, .batch = kt_make_batch(&batch)};
    c.memory = kt_v4_layer(kt_output, cache, &c.batch, c.batch.host.sequences);
    make_first_step(&c);
    make_inputs(&c);
    list_items(&c);
    kt_run(queue, check, &c);
}

static void store(void) {
    static const kt_batch_shape batches[] = {
        {"decodes", .runs = {{1, 1, 1}, {1, 1, 4}, {1, 1, 41}, {1, 1, 128}, {1, 1, 129}, {1, 1, 256}},
         .padding_rows = 2, .padding_sequences = 2},
        {"drafts", .runs = {{1, 4, 4}, {1, 4, 7}, {1, 3, 129}, {1, 4, 132}, {1, 2, 257}}},
        {"chunks", .runs = {{1, 13, 60}, {1, 14, 142}, {1, 21, 23}, {1, 1, 8}, {1, 300, 390}, {1, 131, 131}},
         .padding_rows = 3},
    };
    static const lt_v4_cache shapes[] = {{LT_FP8, 512, 64, 128, .index_dim = 128},
                                         {LT_BF16, 128, 64, 32, .index_dim = 256},
                                         {LT_FP8, 48, 16, 5, .index_dim = 32},
                                         {LT_F32, 64, 32, 16, .index_dim = 64}};
    static const int32_t ratios[] = {0, 4, 128};
    for (size_t i = 0; i < LT_COUNT(shapes) * LT_COUNT(ratios); i++) {
        lt_v4_cache cache = shapes[i / LT_COUNT(ratios)];
        cache.ratio = ratios[i % LT_COUNT(ratios)];
        for (resumption resumes = SAME_SLOT; resumes <= SNAPSHOT_ONE_LATER; resumes++)
            for (size_t j = 0; j < LT_COUNT(batches); j++)
                run(cache, resumes, batches[j]);
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv, (lt_op_limits){.rows = MAX_ROWS, .sequences = KT_MAX_SEQUENCES});
    const struct CMUnitTest tests[] = {KT_TESTS(store)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
