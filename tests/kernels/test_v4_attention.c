/* V4's and V4.1's attention over a window and entries that the test lays out itself. Everything else in the cache is
 * NaN. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/v4_keys.h"

typedef struct shape {
    lt_dtype dtype;
    int32_t dim, rope_dim, window, heads, top_k;
    bool is_v41;
} shape;

typedef struct attention_case {
    shape s;
    kt_batch batch;
    lt_v4_cache cache; /* on the host */
    int32_t top_k;     /* of this layer */
    int64_t q_stride;
    float scale;
    kt_buffer *memory, *spilled, *q, *sinks, *angles, *chosen, *out;
} attention_case;

static const float eps = 1e-2F;

static void queue(const void *context, lt_backend *backend) {
    const attention_case *c = context;
    lt_batch batch = kt_device_batch(&c->batch);
    lt_v4_cache cache = lt_v4_place(c->cache, kt_at(c->memory, 0), c->batch.page_count);
    backend->ops->v4_plan(backend, &(lt_v4_plan_params){batch, cache, c->s.heads, c->s.top_k});
    backend->ops->v4_attention(backend, &(lt_v4_attention_params){.batch = batch,
                                                                  .cache = cache,
                                                                  .heads = c->s.heads,
                                                                  .scale = c->scale,
                                                                  .eps = eps,
                                                                  .q = kt_at(c->q, 0),
                                                                  .q_stride = c->q_stride,
                                                                  .sinks = kt_at(c->sinks, 0),
                                                                  .angles = kt_at(c->angles, 0),
                                                                  .spilled = kt_at(c->spilled, 0),
                                                                  .choice = {c->top_k, kt_at(c->chosen, 0)},
                                                                  .out = kt_at(c->out, 0),
                                                                  .skips_norm = cache.shares_entries});
}

static int32_t visible_entries(const attention_case *c, int32_t position) {
    return c->cache.ratio ? (position + 1) / c->cache.ratio : 0;
}

static bool is_listed(const attention_case *c, int32_t row) {
    return c->top_k > 0 && visible_entries(c, c->batch.host.position[row]) > c->top_k;
}

static char *entry_at(const attention_case *c, int32_t entry) {
    return c->cache.entries + (size_t)entry * lt_v4_entry_bytes(c->cache);
}

/* Returns their number. */
static int32_t list_keys(const attention_case *c, int32_t row, const char **keys) {
    const lt_sequence *sequence = kt_sequence_of(&c->batch, row);
    int32_t position = c->batch.host.position[row];
    int32_t count = 0;
    for (int32_t t = position; t >= 0 && t > position - c->s.window; t--)
        keys[count++] = lt_v4_window_key(c->cache, c->spilled->initial, *sequence, t);
    for (int32_t i = 0; is_listed(c, row) && i < c->top_k; i++)
        keys[count++] = entry_at(c, ((const int32_t *)c->chosen->initial)[row * c->top_k + i]);
    for (int32_t i = 0; !is_listed(c, row) && i < visible_entries(c, position); i++)
        keys[count++] = entry_at(c, kt_v4_entry(&c->batch, sequence, c->cache.ratio, i));
    return count;
}

static void formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const attention_case *c = context;
    (void)backend;
    static const char *keys[KT_MAX_CONTEXT];
    static double scores[KT_MAX_CONTEXT];
    int32_t dim = c->s.dim;
    int32_t plain = dim - c->s.rope_dim;
    double q[LT_V4_MAX_DIM] = {0};
    double key[LT_V4_MAX_DIM] = {0};
    kt_dequantize((const float *)c->q->initial + row * c->q_stride + head * dim, dim, q);
    double squares = 0;
    for (int32_t i = 0; i < dim; i++)
        squares += q[i] * q[i];
    kt_rotate(q + plain, c->s.rope_dim, true, c->angles, row);

    int32_t count = list_keys(c, row, keys), in_window = LT_MIN(c->batch.host.position[row] + 1, c->s.window);
    double rms = c->cache.shares_entries ? 1 : sqrt(squares / dim + eps);
    for (int32_t k = 0; k < count; k++) {
        (k < in_window ? kt_v4_read_key : kt_v4_read_entry)(c->cache, keys[k], key);
        scores[k] = 0;
        for (int32_t i = 0; i < dim; i++)
            scores[k] += c->scale * q[i] * key[i] / rms;
    }
    scores[count] = ((const float *)c->sinks->initial)[head];
    kt_softmax(scores, count + 1);
    memset(want, 0, dim * sizeof *want);
    for (int32_t k = 0; k < count; k++) {
        (k < in_window ? kt_v4_read_key : kt_v4_read_entry)(c->cache, keys[k], key);
        for (int32_t i = 0; i < dim; i++)
            want[i] += scores[k] * key[i];
    }
    /* The rotation back is the rotation of the mirror image. */
    for (int32_t i = plain + 1; i < dim; i += 2)
        want[i] = -want[i];
    kt_rotate(want + plain, c->s.rope_dim, true, c->angles, row);
    for (int32_t i = plain + 1; i < dim; i += 2)
        want[i] = -want[i];
}

static bool may_be_tuned(shape s) {
    return s.dtype == LT_FP8 && s.dim == 512 && s.rope_dim == 64;
}

static kt_bound bound(const attention_case *c, const lt_backend *backend) {
    if (!backend->is_gpu)
        return (kt_bound){2e-4, 1e-4};
    return backend->options.portable_kernels || !may_be_tuned(c->s) ? (kt_bound){2e-2, 8e-3} : (kt_bound){2e-2, 1e-2};
}

static void check(const void *context, const lt_backend *backend) {
    const attention_case *c = context;
    int32_t keys = c->s.window + (c->top_k ? c->top_k : visible_entries(c, c->batch.longest));
    kt_check_rows(c, backend,
                  &(kt_rows){"out", c->out, c->batch.real_rows, c->s.heads, c->s.dim, .stride = c->s.heads * c->s.dim,
                             .part_stride = c->s.dim, .formula = formula, .formula_cost = 16L * keys * c->s.dim,
                             .junk_row = c->batch.junk_row, .junk_rows = c->batch.junk_rows,
                             .bound = bound(c, backend)});
}

/* In FP8 every key has a scale of its own. */
static void fill_key(const attention_case *c, const char *place) {
    char *key = (char *)place;
    int32_t plain = c->s.dim - c->s.rope_dim;
    if (c->s.dtype != LT_FP8) {
        kt_fill_stored(key, c->s.dtype, c->s.dim);
        return;
    }
    float rotated[LT_V4_MAX_DIM];
    float scale = exp2f((float)kt_below(3) - 1) / KT_FP8_DEVIATION;
    kt_fill_stored(key, LT_FP8, plain);
    kt_fill_normal(rotated, c->s.rope_dim, KT_FP8_DEVIATION);
    for (int32_t i = 0; i < c->s.rope_dim; i++)
        kt_store_bf16(key + plain, i, rotated[i]);
    memcpy(key + lt_v4_scale_offset(c->cache), &scale, sizeof scale);
}

static void fill_entry(const attention_case *c, char *entry) {
    if (!lt_v4_has_fp4_entries(c->cache)) {
        fill_key(c, entry);
        return;
    }
    for (int32_t i = 0; i < c->s.dim / 2 + c->s.dim / 16; i++) /* scales run from 2^-9 to 0.47 */
        entry[i] = (char)(i < c->s.dim / 2 ? kt_below(256) : 1 + kt_below(47));
}

static void fill_sequence(const attention_case *c, const lt_sequence *sequence) {
    int32_t end = sequence->position + sequence->rows;
    for (int32_t t = LT_MAX(sequence->position - c->s.window + 1, 0); t < end; t++)
        fill_key(c, lt_v4_window_key(c->cache, c->spilled->initial, *sequence, t));
    for (int32_t i = 0; i < visible_entries(c, end - 1); i++)
        fill_entry(c, entry_at(c, kt_v4_entry(&c->batch, sequence, c->cache.ratio, i)));
}

static void fill_list(const attention_case *c, int32_t row) {
    int32_t *list = (int32_t *)c->chosen->initial + row * c->top_k;
    int32_t visible = visible_entries(c, c->batch.host.position[row]);
    for (int32_t i = 0, wanted = c->top_k; wanted > 0; i++)
        if ((int32_t)kt_below(visible - i) < wanted)
            list[c->top_k - wanted--] = kt_v4_entry(&c->batch, kt_sequence_of(&c->batch, row), c->cache.ratio, i);
}

static void make_queries(attention_case *c) {
    int32_t rows = c->batch.host.rows;
    c->scale = 1 / sqrtf((float)c->s.dim);
    c->q_stride = c->s.heads * c->s.dim + 24;
    c->q = kt_input(rows * c->q_stride, KT_ACT);
    c->angles = kt_random_angles(rows, c->s.rope_dim / 2);
    for (size_t i = 0; i < c->angles->count; i++)
        ((float *)c->angles->initial)[i] /= 1.1F;
    /* Most sinks weigh about as much as the keys. One hides them all, and one is hidden by them. */
    c->sinks = kt_vector(c->s.heads, 2, 8);
    ((float *)c->sinks->initial)[0] = c->s.heads > 2 ? 30 : 0;
    ((float *)c->sinks->initial)[c->s.heads / 2] = c->s.heads > 2 ? -200 : 5;
    for (int32_t row = 0; row < rows; row++) {
        if (!kt_is_junk_row(&c->batch, row))
            kt_fill_rows(c->q, row * c->q_stride, c->s.heads, c->s.dim, c->s.dim);
        else if (c->batch.shape.junk)
            kt_junk(c->q, row * c->q_stride, c->q_stride);
        for (int32_t head = 0; c->s.is_v41 && !kt_is_junk_row(&c->batch, row) && head < c->s.heads; head++)
            kt_fill_normal((float *)c->q->initial + row * c->q_stride + head * c->s.dim, c->s.dim,
                           head % 4 == 1 ? 2 : 1);
        if (is_listed(c, row))
            fill_list(c, row);
    }
}

static void run(shape s, int32_t ratio, kt_batch_shape batch) {
    int64_t work = 0;
    for (const kt_run_of_sequences *r = batch.runs; r->count; r++)
        work += (int64_t)r->count * (r->rows * s.heads + 100) * s.dim * (s.window + (ratio ? r->context / ratio : 0));
    unsigned flags = (s.dtype == LT_F32 ? KT_CPU_ONLY : 0) | (work > 1e8 ? KT_LARGE : 0);
    if (!kt_begin(flags, "v4%s_attention %s %dx%d window=%d ratio=%d top=%d %s", s.is_v41 ? "1" : "",
                  kt_dtype_name(s.dtype), s.heads, s.dim, s.window, ratio, s.top_k, batch.name))
        return;
    batch.page_tokens = LT_V4_PAGE_TOKENS;
    attention_case c = {
        .s = s, .batch = kt_make_batch(&batch), .top_k = ratio == 4 || (ratio && s.is_v41) ? s.top_k : 0};
    bool is_block = strcmp(batch.name, "blocks") == 0; /* DSpark's: each row has the position of its sequence's last */
    for (int32_t row = 0; is_block && row < c.batch.real_rows; row++) {
        const lt_sequence *sequence = kt_sequence_of(&c.batch, row);
        c.batch.host.position[row] = sequence->position + sequence->rows - 1;
    }
    c.cache = (lt_v4_cache){s.dtype, s.dim, s.rope_dim, s.window, ratio, .index_dim = 64, .shares_entries = s.is_v41};
    c.memory = kt_v4_layer(kt_input, c.cache, &c.batch, 0);
    c.cache = lt_v4_place(c.cache, c.memory->initial, c.batch.page_count);
    c.spilled = kt_input((size_t)c.batch.host.rows * lt_v4_key_bytes(c.cache), 1);
    c.chosen = c.top_k ? kt_input((size_t)c.batch.host.rows * c.top_k, sizeof(int32_t)) : NULL;
    c.out = kt_output((size_t)c.batch.host.rows * s.heads * s.dim, KT_ACT);
    make_queries(&c);
    for (const lt_sequence *q = c.batch.host.sequence; q < c.batch.host.sequence + c.batch.real_sequences; q++)
        if (!kt_is_junk_row(&c.batch, q->first_row))
            fill_sequence(&c, q);
    if (batch.junk) {
        kt_junk_unwritten(c.memory);
        kt_junk_unwritten(c.spilled);
    }
    kt_run(queue, check, &c);
}

static const int32_t ratios[] = {0, 4, 128};

static const kt_batch_shape batches[] = {
    {"first-token", .runs = {{1, 1, 1}}},
    {"edges", .runs = {{1, 1, 3}, {1, 1, 4}, {1, 1, 68}, {1, 1, 127}, {1, 1, 128}, {1, 1, 129}, {1, 1, 700}}},
    {"drafts", .runs = {{1, 4, 4}, {1, 3, 69}, {1, 4, 130}, {1, 2, 257}}, .padding_rows = 3, .padding_sequences = 1},
    {"chunks", .runs = {{1, 1, 300}, {1, 14, 200}, {1, 150, 290}, {1, 37, 37}}, .padding_rows = 3},
    {"junk", .runs = {{4, 3, 30, 300}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
};

static void any_shape(void) {
    static const shape shapes[] = {{LT_FP8, 128, 64, 32, 4, 16, false},  {LT_BF16, 128, 64, 32, 3, 16, false},
                                   {LT_FP8, 48, 16, 5, 35, 7, false},    {LT_F32, 64, 32, 16, 2, 16, false},
                                   {LT_FP8, 512, 64, 128, 2, 16, false}, {LT_BF16, 512, 64, 128, 8, 0, false}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        for (size_t j = 0; j < LT_COUNT(ratios) * LT_COUNT(batches); j++)
            run(shapes[i], ratios[j % LT_COUNT(ratios)], batches[j / LT_COUNT(ratios)]);
}

static void published_widths(void) {
    static const kt_batch_shape real[] = {
        {"one", .runs = {{1, 1, 5001}}},
        {"top-k-edge", .runs = {{1, 1, 2051}, {1, 4, 2054}, {1, 2, 4100}, {1, 1, 9}}, .padding_rows = 1},
        {"many", .runs = {{70, 1, 1, 600}, {1, 1, 20000}}, .padding_rows = 9, .padding_sequences = 9},
        {"chunk", .runs = {{2, 1, 1, 300}, {1, 150, 2150}}},
    };
    static const int32_t heads[] = {8, 32, 64, 128};
    for (size_t i = 0; i < LT_COUNT(heads); i++)
        for (size_t j = 0; j < LT_COUNT(ratios) * LT_COUNT(real); j++)
            run((shape){LT_FP8, 512, 64, 128, heads[i], heads[i] == 128 ? 1024 : 512, false},
                ratios[j % LT_COUNT(ratios)], real[j / LT_COUNT(ratios)]);
    run((shape){LT_FP8, 512, 64, 128, 64, 512, false}, 128,
        (kt_batch_shape){"million", .runs = {{1, 2, 1 << 20}, {1, 1, 99}}});
    run((shape){LT_FP8, 512, 64, 128, 24, 32, false}, 4, batches[LT_COUNT(batches) - 1]);
}

static void v41(void) {
    static const shape shapes[] = {{LT_FP8, 128, 64, 32, 4, 16, true},
                                   {LT_FP8, 320, 64, 5, 19, 0, true},
                                   {LT_BF16, 128, 64, 32, 3, 16, true},
                                   {LT_FP8, 512, 64, 128, 2, 32, true}};
    static const kt_batch_shape real[] = {
        {"top-k-edge", .runs = {{1, 1, 513}, {1, 6, 1028}, {1, 2, 4100}, {1, 1, 9}}, .padding_rows = 1},
        {"many", .runs = {{70, 1, 1, 1500}, {1, 1, 20000}}, .padding_rows = 9, .padding_sequences = 9},
        {"chunk", .runs = {{2, 1, 1, 300}, {1, 600, 1200}}}};
    static const int32_t heads[] = {8, 16, 64};
    for (size_t i = 0; i < LT_COUNT(shapes) * LT_COUNT(batches) * 3; i++)
        run(shapes[i / 3 / LT_COUNT(batches)], (int32_t)(i % 3), batches[i / 3 % LT_COUNT(batches)]);
    for (size_t i = 0; i < LT_COUNT(heads) * LT_COUNT(real) * 3; i++)
        run((shape){LT_FP8, 512, 64, 128, heads[i / 3 / LT_COUNT(real)], 512, true}, (int32_t)(i % 3),
            real[i / 3 % LT_COUNT(real)]);
    run((shape){LT_FP8, 128, 64, 32, 4, 0, true}, 1, (kt_batch_shape){"unsplit-and-dense", .runs = {{1, 600, 2500}}});
    run((shape){LT_FP8, 512, 64, 128, 8, 512, true}, 2, (kt_batch_shape){"one", .runs = {{1, 1, 5001}}});
}

/* Enough rows for every token to have blocks of its own. */
static void long_chunks(void) {
    static const kt_batch_shape chunks[] = {
        {"long-chunks", .runs = {{3, 1, 1, 900}, {1, 300, 300}, {1, 310, 2300}}, .padding_rows = 3},
        {"junk", .runs = {{4, 150, 150, 600}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
        {"split-runs", .runs = {{1, 403, 2100}, {1, 3, 60000}, {1, 6, 1025}}},
    };
    for (size_t j = 0; j < LT_COUNT(ratios); j++) {
        run((shape){LT_FP8, 512, 64, 128, 16, 512, false}, ratios[j], chunks[0]);
        run((shape){LT_FP8, 512, 64, j ? 128 : 20, 12, 512, false}, ratios[j], chunks[2]);
        run((shape){LT_FP8, 512, 64, 128, j ? 8 : 24, 50, false}, ratios[j], chunks[1]);
    }
}

static void draft_blocks(void) {
    static const shape shapes[] = {{LT_BF16, 128, 64, 37, 4, 0, false},
                                   {LT_FP8, 512, 64, 133, 8, 0, false},
                                   {LT_FP8, 512, 64, 133, 16, 0, false},
                                   {LT_FP8, 512, 64, 133, 128, 0, false}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        run(shapes[i], 0,
            (kt_batch_shape){"blocks", .runs = {{1, 5, 6}, {3, 5, 130, 136}, {2, 5, 140, 3000}}, .padding_rows = 10,
                             .padding_sequences = 2});
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = KT_MAX_ROWS, .sequences = KT_MAX_SEQUENCES, .heads = 128, .value_dim = 512});
    const struct CMUnitTest tests[] = {KT_TESTS(any_shape), KT_TESTS(published_widths), KT_TESTS(long_chunks),
                                       KT_TESTS(v41), KT_TESTS(draft_blocks)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
