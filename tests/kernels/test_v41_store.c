/* What V4.1 stores: the compressor's entries and unfinished pairs, the indexer's keys and queries, and the window's
 * keys. */
#include <math.h>
#include <string.h>

#include "tests/kernels/v4_keys.h"

enum { ROPE_DIM = 64, INDEX_DIM = LT_V41_INDEX_DIM, HEADS = 5, TOP_K = 2, MAX_DIM = LT_V4_MAX_DIM };

typedef struct store_case {
    kt_batch batch;
    lt_v4_cache shape;
    int64_t stride;
    kt_buffer *input, *norm, *frequency, *key, *key_norm, *angles, *window_key;
    kt_buffer *entries, *index_keys, *slots, *spilled, *pairs, *latent, *queries;
} store_case;

static const float eps = 1e-2F;

static lt_v4_cache pairs_in(const store_case *c, const void *memory) {
    return lt_v41_ring(8 * c->shape.head_dim, 2, (char *)memory);
}

static void queue(const void *context, lt_backend *backend) {
    const store_case *c = context;
    const lt_ops *ops = backend->ops;
    lt_batch batch = kt_device_batch(&c->batch);
    lt_v4_cache cache = c->shape;
    cache.entries = kt_at(c->entries, 0);
    cache.index_keys = kt_at(c->index_keys, 0);
    cache.slots = kt_at(c->slots, 0);
    const float *norm = kt_at(c->norm, 0), *frequency = kt_at(c->frequency, 0), *angles = kt_at(c->angles, 0);
    ops->v4_plan(backend, &(lt_v4_plan_params){batch, cache, 8, TOP_K});
    ops->v41_compress(backend, &(lt_v41_compress_params){batch, cache, pairs_in(c, kt_at(c->pairs, 0)),
                                                         kt_at(c->input, 0), kt_at(c->input, cache.head_dim), c->stride,
                                                         norm, eps, frequency, kt_at(c->latent, 0)});
    ops->v41_index_keys(
        backend, &(lt_v41_index_keys_params){batch, cache, kt_at(c->key, 0), kt_at(c->key_norm, 0), eps, frequency});
    lt_v41_indexer indexer = {cache, HEADS, TOP_K, kt_at(c->queries, 0), HEADS * INDEX_DIM, NULL};
    ops->v41_index_queries(backend, &(lt_v41_index_queries_params){batch, indexer, angles});
    ops->v4_store(backend, &(lt_v4_store_params){batch, cache, kt_at(c->window_key, 0), cache.head_dim, norm, eps,
                                                 angles, .spilled = kt_at(c->spilled, 0)});
}

/* ---- Formulas ---- */

static int32_t position_of(const store_case *c, int32_t row) {
    return c->batch.host.position[row];
}

static bool completes(const store_case *c, int32_t row) {
    return (position_of(c, row) + 1) % c->shape.ratio == 0;
}

static void round_to_fp4(const store_case *c, double *x, int32_t dim, bool is_entry) {
    static const double codes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    int32_t group = is_entry ? 16 : 32;
    for (double *at = x; c->shape.dtype == LT_FP8 && at < x + dim; at += group) {
        double largest = 0;
        for (int32_t i = 0; i < group; i++)
            largest = fmax(largest, fabs(at[i]));
        double scale = is_entry ? kt_round(fmax(largest / 6, 0x1p-9), LT_FP8) : exp2(ceil(log2(largest / 6)));
        for (int32_t i = 0; i < group; i++) {
            double size = fabs(at[i]) / scale;
            size_t code = 0;
            while (code < 7 && (code % 2 ? size >= (codes[code] + codes[code + 1]) / 2
                                         : size > (codes[code] + codes[code + 1]) / 2))
                code++;
            at[i] = copysign(codes[code] * scale, at[i]);
        }
    }
}

static void latent_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const store_case *c = context;
    (void)backend, (void)part;
    int32_t dim = c->shape.head_dim;
    const lt_sequence *s = kt_sequence_of(&c->batch, row);
    const float *own = (const float *)c->input->initial + row * c->stride;
    memset(want, 0, sizeof *want * dim);
    if (!completes(c, row))
        return;
    kt_dequantize(own, dim, want);
    if (c->shape.ratio == 2) {
        const float *first = row > s->first_row
                                 ? own - c->stride
                                 : (float *)lt_v4_ring_key(pairs_in(c, c->pairs->initial), s->slot, s->position - 1);
        for (int32_t i = 0; i < dim; i++) {
            double a = exp((double)first[dim + i]), b = exp((double)own[dim + i]);
            want[i] = (a * first[i] + b * own[i]) / (a + b);
        }
    }
    kt_normalise(want, dim, c->norm->initial, eps);
}

static void finish_entry(const store_case *c, int32_t row, double *x, int32_t dim, bool is_entry) {
    double *pair = x + dim - ROPE_DIM;
    for (int32_t i = 0; i < ROPE_DIM / 2; i++, pair += 2) {
        double angle = (float)(position_of(c, row) + 1 - c->shape.ratio) * ((const float *)c->frequency->initial)[i];
        double a = pair[0], b = pair[1];
        pair[0] = a * cos(angle) - b * sin(angle);
        pair[1] = a * sin(angle) + b * cos(angle);
    }
    if (completes(c, row))
        round_to_fp4(c, x, dim, is_entry);
    else
        memset(x, 0, sizeof *x * dim);
}

static void entry_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const store_case *c = context;
    latent_formula(c, backend, row, part, want);
    finish_entry(c, row, want, c->shape.head_dim, true);
}

static void key_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const store_case *c = context;
    (void)backend, (void)part;
    kt_dequantize((const float *)c->key->initial + row * INDEX_DIM, INDEX_DIM, want);
    kt_normalise(want, INDEX_DIM, c->key_norm->initial, eps);
    finish_entry(c, row, want, INDEX_DIM, false);
}

static void query_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const store_case *c = context;
    (void)backend;
    kt_dequantize((const float *)c->queries->initial + (row * HEADS + head) * INDEX_DIM, INDEX_DIM, want);
    if ((position_of(c, row) + 1) / c->shape.ratio <= TOP_K)
        return;
    kt_rotate(want + INDEX_DIM - ROPE_DIM, ROPE_DIM, true, c->angles, row);
    round_to_fp4(c, want, INDEX_DIM, false);
}

static bool is_in_ring(const store_case *c, int32_t row) {
    const lt_sequence *s = kt_sequence_of(&c->batch, row);
    return s->first_row + s->rows - row <= LT_V4_SLACK + 2;
}

static void window_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const store_case *c = context;
    (void)backend, (void)part;
    int32_t dim = c->shape.head_dim;
    kt_dequantize((const float *)c->window_key->initial + row * dim, dim, want);
    kt_normalise(want, dim, c->norm->initial, eps);
    kt_rotate(want + dim - ROPE_DIM, ROPE_DIM, true, c->angles, row);
    for (int32_t i = 0; c->shape.dtype == LT_FP8 && i < dim; i += 32)
        kt_round_binary_group(want + i, 32);
    if (!is_in_ring(c, row))
        memset(want, 0, sizeof *want * dim);
}

static bool keeps_pair(const store_case *c, int32_t row) {
    return is_in_ring(c, row) && position_of(c, row) % 2 == 0;
}

static void pair_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const store_case *c = context;
    (void)backend, (void)part;
    for (int32_t i = 0; i < 2 * c->shape.head_dim; i++)
        want[i] = keeps_pair(c, row) ? ((const float *)c->input->initial)[row * c->stride + i] : 0;
}

/* ---- Reading. A row that stores nothing reads as zeros. ---- */

static void narrow(const double *values, int32_t count, bool exists, float *out) {
    for (int32_t i = 0; i < count; i++)
        out[i] = exists ? (float)values[i] : 0;
}

static void read_entry(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const store_case *c = context;
    (void)part;
    double x[MAX_DIM];
    size_t number = c->batch.host.cache_row[row] / c->shape.ratio;
    kt_v4_read_entry(c->shape, (const char *)data + number * lt_v4_entry_bytes(c->shape), x);
    narrow(x, c->shape.head_dim, completes(c, row), values);
}

static void read_key(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const store_case *c = context;
    (void)part;
    double x[INDEX_DIM];
    kt_v41_read_index_key(c->shape.dtype, data, c->batch.host.cache_row[row] / c->shape.ratio, x);
    narrow(x, INDEX_DIM, completes(c, row), values);
}

static void read_window(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const store_case *c = context;
    (void)part;
    double x[MAX_DIM];
    lt_v4_cache cache = c->shape;
    cache.slots = (char *)data;
    kt_v4_read_key(cache, lt_v4_ring_key(cache, kt_sequence_of(&c->batch, row)->slot, position_of(c, row)), x);
    narrow(x, cache.head_dim, is_in_ring(c, row), values);
}

static void read_pair(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const store_case *c = context;
    (void)part;
    const float *kept =
        (float *)lt_v4_ring_key(pairs_in(c, data), kt_sequence_of(&c->batch, row)->slot, position_of(c, row));
    for (int32_t i = 0; i < 2 * c->shape.head_dim; i++)
        values[i] = keeps_pair(c, row) ? kept[i] : 0;
}

static void check(const void *context, const lt_backend *backend) {
    const store_case *c = context;
    int32_t dim = c->shape.head_dim, real = c->batch.real_rows;
    /* In FP4 a near tie that falls the other way moves one value by a third. */
    kt_bound act = backend->is_gpu ? KT_BF16_BOUND : (kt_bound){2e-4, 1e-4};
    kt_bound stored = c->shape.dtype == LT_FP8    ? (kt_bound){0.15, 1e-2}
                      : c->shape.dtype == LT_BF16 ? KT_BF16_BOUND
                                                  : act;
    const kt_rows outputs[] = {
        {"latent", c->latent, real, 1, dim, .stride = dim, .formula = latent_formula, .bound = act},
        {"entries", c->entries, real, 1, dim, .read = read_entry, .formula = entry_formula, .bound = stored},
        {"index keys", c->index_keys, real, 1, INDEX_DIM, .read = read_key, .formula = key_formula, .bound = stored},
        {"queries", c->queries, real, HEADS, INDEX_DIM, .stride = HEADS * INDEX_DIM, .part_stride = INDEX_DIM,
         .formula = query_formula, .bound = stored},
        {"window", c->slots, real, 1, dim, .read = read_window, .formula = window_formula, .bound = {2e-2, 5e-3}},
        {"pairs", c->pairs, real, 1, 2 * dim, .read = read_pair, .formula = pair_formula}};
    for (size_t i = 0; i < LT_COUNT(outputs) - (c->shape.ratio == 1); i++)
        kt_check_rows(c, backend, &outputs[i]);
}

static void run(lt_dtype dtype, int32_t dim, int32_t ratio, kt_batch_shape batch) {
    if (!kt_begin(dtype == LT_F32 ? KT_CPU_ONLY : 0, "v41_store %s dim=%d ratio=%d %s", kt_dtype_name(dtype), dim,
                  ratio, batch.name))
        return;
    batch.page_tokens = LT_V4_PAGE_TOKENS;
    store_case c = {
        kt_make_batch(&batch), {dtype, dim, ROPE_DIM, 32, ratio, .shares_entries = true}, .stride = 2 * dim + 8};
    size_t rows = (size_t)c.batch.host.rows, slots = (size_t)c.batch.host.sequences;
    size_t entries = (size_t)c.batch.page_count * lt_page_keys(ratio);
    c.input = kt_vector(rows * c.stride, -3, 3);
    c.norm = kt_vector(dim, -1, 2);
    c.key_norm = kt_vector(INDEX_DIM, -1, 2);
    c.frequency = kt_vector(ROPE_DIM / 2, 0, 1);
    c.angles = kt_random_angles((int32_t)rows, ROPE_DIM / 2);
    c.key = kt_input(rows * INDEX_DIM, KT_ACT);
    c.window_key = kt_input(rows * dim, KT_ACT);
    c.queries = kt_output(rows * HEADS * INDEX_DIM, KT_ACT);
    kt_fill_rows(c.key, 0, (int32_t)rows, INDEX_DIM, INDEX_DIM);
    kt_fill_rows(c.window_key, 0, (int32_t)rows, dim, dim);
    kt_fill_rows(c.queries, 0, (int32_t)rows * HEADS, INDEX_DIM, INDEX_DIM);
    c.entries = kt_output(entries * lt_v4_entry_bytes(c.shape), 1);
    c.index_keys = kt_output(entries / LT_V41_BLOCK_KEYS * lt_v41_index_block_bytes(dtype), 1);
    c.slots = kt_output(slots * lt_v4_slot_bytes(c.shape), 1);
    c.spilled = kt_output(rows * lt_v4_key_bytes(c.shape), 1);
    c.pairs = kt_output(slots * lt_v4_slot_bytes(pairs_in(&c, NULL)) / sizeof(float), sizeof(float));
    kt_fill_normal(c.pairs->initial, c.pairs->count, 1);
    c.latent = kt_output(rows * dim, KT_ACT);
    kt_run(queue, check, &c);
}

static void stores(void) {
    static const kt_batch_shape batches[] = {
        {"decode", .runs = {{1, 1, 1}, {1, 1, 2}, {9, 1, 127, 4}, {1, 1, 70001}}, .padding_rows = 2,
         .padding_sequences = 2},
        {"chunks", .runs = {{1, 6, 131}, {1, 13, 30}, {1, 14, 31}, {1, 15, 32}, {1, 150, 291}, {1, 37, 37}}}};
    static const lt_dtype dtypes[] = {LT_FP8, LT_BF16, LT_F32};
    for (size_t i = 0; i < LT_COUNT(dtypes) * LT_COUNT(batches); i++)
        for (int32_t kind = 0; kind < 4; kind++)
            run(dtypes[i / LT_COUNT(batches)], kind / 2 ? 512 : 192, 1 + kind % 2, batches[i % LT_COUNT(batches)]);
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(8, MAX_DIM));
    const struct CMUnitTest tests[] = {KT_TESTS(stores)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
