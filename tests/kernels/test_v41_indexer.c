/* V4.1's indexer: scores over FP4 keys, the candidate blocks, and the top-k within them. Values are small multiples of
 * powers of two, so that every back end gets the same scores, and with them many ties. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/v4_keys.h"

enum { DIM = LT_V41_INDEX_DIM, BLOCK = LT_V41_BLOCK_KEYS, MOST_KEYS = 1 << 20 };

typedef struct shape {
    lt_dtype dtype;
    int32_t ratio, heads, top_k, blocks;
} shape;

/* The first queries choose among all keys and make the candidates. The second choose among those. */
typedef struct indexer_case {
    shape s;
    kt_batch batch;
    int32_t stride;
    kt_buffer *keys, *queries[2], *weights, *scores, *block_scores, *candidates, *chosen[2];
} indexer_case;

static void queue(const void *context, lt_backend *backend) {
    const indexer_case *c = context;
    lt_batch batch = kt_device_batch(&c->batch);
    lt_v4_cache cache = {
        c->s.dtype, 512, 64, 128, c->s.ratio, DIM, .index_keys = kt_at(c->keys, 0), .shares_entries = true};
    lt_sparse_indices candidates = {c->s.blocks, kt_at(c->candidates, 0)};
    backend->ops->v4_plan(backend, &(lt_v4_plan_params){batch, cache, 8, c->s.top_k});
    for (int32_t i = 0; i < 4; i++) { /* each queries' rows in two windows */
        int32_t pass = i / 2, half = batch.rows / 2;
        lt_index_window window = {i % 2 * half,        i % 2 ? batch.rows - half : half,
                                  kt_at(c->scores, 0), c->stride,
                                  c->s.ratio,          .candidates = pass ? candidates : (lt_sparse_indices){0}};
        lt_v41_indexer indexer = {
            cache, c->s.heads, c->s.top_k, kt_at(c->queries[pass], 0), c->s.heads * DIM, kt_at(c->weights, 0)};
        float *block_scores = pass ? NULL : kt_at(c->block_scores, 0);
        backend->ops->v41_index_scores(backend, &(lt_v41_index_scores_params){batch, indexer, window, block_scores});
        backend->ops->index_choose(backend,
                                   &(lt_index_choose_params){batch, window, {c->s.top_k, kt_at(c->chosen[pass], 0)}});
        lt_index_window blocks = {window.first_row,  window.rows, block_scores,
                                  c->stride / BLOCK, c->s.ratio,  .of_blocks = true};
        if (block_scores)
            backend->ops->index_choose(backend, &(lt_index_choose_params){batch, blocks, candidates});
    }
}

static int32_t keys_seen(const indexer_case *c, int32_t row) {
    return (c->batch.host.position[row] + 1) / c->s.ratio;
}

static void take_scores(const indexer_case *c, int32_t pass, int32_t row, double *scores) {
    for (int32_t i = 0; i < keys_seen(c, row); i++) {
        double key[DIM];
        kt_v41_read_index_key(c->s.dtype, c->keys->initial,
                              kt_v4_entry(&c->batch, kt_sequence_of(&c->batch, row), c->s.ratio, i), key);
        scores[i] = 0;
        for (int32_t head = row * c->s.heads; head < (row + 1) * c->s.heads; head++) {
            double dot = 0;
            for (int32_t d = 0; d < DIM; d++)
                dot += key[d] * ((const float *)c->queries[pass]->initial)[head * DIM + d];
            scores[i] += ((const float *)c->weights->initial)[head] * fmax(dot, 0);
        }
    }
}

static int falling(const void *a, const void *b) {
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

/* Sets all but the best `wanted` to minus infinity. Ties go to the first. */
static void keep_best(double *scores, int32_t count, int32_t wanted) {
    static double sorted[MOST_KEYS];
    if (count <= wanted)
        return;
    qsort(memcpy(sorted, scores, sizeof *scores * count), count, sizeof *scores, falling);
    int32_t ties = 0;
    for (int32_t i = 0; i < wanted; i++)
        ties += sorted[i] == sorted[wanted - 1];
    for (int32_t i = 0; i < count; i++)
        if (scores[i] < sorted[wanted - 1] || (scores[i] == sorted[wanted - 1] && ties-- <= 0))
            scores[i] = -INFINITY;
}

/* Part 0 is the first queries' list and part 1 the second's. A row that needs no list has -1, as the buffer starts. */
static void list_formula(const indexer_case *c, int32_t row, int32_t pass, double *want) {
    static double scores[MOST_KEYS], blocks[MOST_KEYS / BLOCK];
    int32_t seen = keys_seen(c, row), block_count = LT_CEIL_DIV(seen, BLOCK);
    take_scores(c, 0, row, scores);
    if (pass) {
        for (int32_t i = 0; i < seen; i++)
            blocks[i / BLOCK] = i == seen - 1 ? INFINITY : i % BLOCK ? fmax(blocks[i / BLOCK], scores[i]) : scores[i];
        keep_best(blocks, block_count, c->s.blocks);
        take_scores(c, 1, row, scores);
        for (int32_t i = 0; i < seen; i++)
            scores[i] = blocks[i / BLOCK] == -INFINITY ? -INFINITY : scores[i];
    }
    keep_best(scores, seen, c->s.top_k);
    for (int32_t i = 0; i < c->s.top_k; i++)
        want[i] = -1;
    for (int32_t i = 0; seen > c->s.top_k && i < seen; i++)
        if (scores[i] > -INFINITY)
            *want++ = kt_v4_entry(&c->batch, kt_sequence_of(&c->batch, row), c->s.ratio, i);
}

static void among_all(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    (void)backend, (void)part;
    list_formula(context, row, 0, want);
}

static void among_candidates(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    (void)backend, (void)part;
    list_formula(context, row, 1, want);
}

static void read_list(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const indexer_case *c = context;
    (void)part;
    for (int32_t i = 0; i < c->s.top_k; i++)
        values[i] = (float)((const int32_t *)data)[row * c->s.top_k + i];
}

static void check(const void *context, const lt_backend *backend) {
    const indexer_case *c = context;
    for (int32_t pass = 0; pass < 2; pass++)
        kt_check_rows(c, backend,
                      &(kt_rows){pass ? "among candidates" : "among all", c->chosen[pass], c->batch.real_rows, 1,
                                 c->s.top_k, .read = read_list, .formula = pass ? among_candidates : among_all,
                                 .formula_cost = (int64_t)c->batch.longest * c->s.heads * DIM / 16});
}

static void fill_key(const indexer_case *c, int32_t number) {
    char *block = (char *)c->keys->initial + number / BLOCK * lt_v41_index_block_bytes(c->s.dtype);
    char *values = block + lt_v41_index_value_offset(c->s.dtype, number);
    for (int32_t i = 0; i < DIM / 2; i++) {
        if (c->s.dtype == LT_FP8)
            values[i] = (char)kt_below(256);
        else
            for (int32_t j = 0; j < 2; j++)
                kt_store_bf16(values, 2 * i + j, (double)kt_below(9) - 4);
    }
    for (int32_t i = 0; c->s.dtype == LT_FP8 && i < DIM / 32; i++)
        block[lt_v41_index_scale_offset(number) + i] = (char)(124 + kt_below(3));
}

static kt_buffer *small_integers(size_t count, size_t size, int32_t least) {
    kt_buffer *buffer = kt_input(count, size);
    for (size_t i = 0; i < count; i++)
        ((float *)buffer->initial)[i] = (float)(least + (int32_t)kt_below(4));
    return buffer;
}

static void run(shape s, kt_batch_shape batch) {
    int64_t work = kt_batch_pairs(&batch) * s.heads * DIM;
    if (!kt_begin(work > 3e8 ? KT_LARGE : 0, "v41_indexer %s ratio=%d heads=%d top=%d blocks=%d %s",
                  kt_dtype_name(s.dtype), s.ratio, s.heads, s.top_k, s.blocks, batch.name))
        return;
    batch.page_tokens = LT_V4_PAGE_TOKENS;
    indexer_case c = {.s = s, .batch = kt_make_batch(&batch)};
    size_t rows = (size_t)c.batch.host.rows;
    c.stride = LT_ROUND_UP(c.batch.longest / s.ratio + 1, LT_PAGE_TOKENS);
    c.keys = kt_input(c.batch.page_count * lt_page_keys(s.ratio) / BLOCK * lt_v41_index_block_bytes(s.dtype), 1);
    for (const lt_sequence *q = c.batch.host.sequence; q < c.batch.host.sequence + c.batch.real_sequences; q++)
        for (int32_t i = 0; i < (q->position + q->rows) / s.ratio; i++)
            fill_key(&c, kt_v4_entry(&c.batch, q, s.ratio, i));
    for (int32_t pass = 0; pass < 2; pass++) {
        c.queries[pass] = small_integers(rows * s.heads * DIM, KT_ACT, -2);
        c.chosen[pass] = kt_output(rows * s.top_k, sizeof(int32_t));
    }
    c.weights = small_integers(rows * s.heads, sizeof(float), -1);
    c.scores = kt_output(rows * c.stride, sizeof(float));
    c.block_scores = kt_output(rows * c.stride / BLOCK, sizeof(float));
    c.candidates = kt_output(rows * s.blocks, sizeof(int32_t));
    kt_run(queue, check, &c);
}

/* With 2, 8 or 32 heads the factor of the scores is a power of two. */
static void small(void) {
    static const shape shapes[] = {
        {LT_FP8, 1, 8, 16, 4}, {LT_FP8, 2, 2, 16, 3}, {LT_BF16, 1, 32, 7, 5}, {LT_BF16, 2, 8, 32, 6}};
    static const kt_batch_shape batches[] = {{"edges",
                                              .runs = {{1, 1, 1}, {1, 70, 70}, {1, 1, 128}, {1, 1, 129}, {1, 6, 260}},
                                              .padding_rows = 3, .padding_sequences = 1},
                                             {"decode", .runs = {{12, 1, 300, 900}}}};
    for (size_t i = 0; i < LT_COUNT(shapes) * LT_COUNT(batches); i++)
        run(shapes[i / LT_COUNT(batches)], batches[i % LT_COUNT(batches)]);
}

static void published_widths(void) {
    for (int32_t ratio = 1; ratio <= 2; ratio++) {
        const shape s = {LT_FP8, ratio, 32, 512, 2048};
        run(s, (kt_batch_shape){"candidates-edge", .runs = {{1, 2, 16385 * ratio}, {1, 1, 513 * ratio}}});
        run(s, (kt_batch_shape){"chunk", .runs = {{1, 40, 40000}, {3, 1, 100, 30000}}, .padding_rows = 1});
        run(s, (kt_batch_shape){"million", .runs = {{1, 2, MOST_KEYS}}});
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(8, 512));
    const struct CMUnitTest tests[] = {KT_TESTS(small), KT_TESTS(published_widths)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
