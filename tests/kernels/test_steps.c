/* The small steps: laying out the batch, embeddings, rotation angles and the two norms. */
#include <math.h>
#include <string.h>

#include "tests/kernels/batch.h"

enum { MAX_DIM = 7168, SPARE_ROW = 123456 };

static const float eps = 1e-2F;

/* ---- begin_step ---- */

typedef struct begin_case {
    kt_batch want, given;
    kt_buffer *slots, *repeats, *last_position;
    int32_t first_token;
} begin_case;

static void queue_begin(const void *context, lt_backend *backend) {
    const begin_case *c = context;
    backend->ops->begin_step(backend, &(lt_begin_step_params){kt_device_batch(&c->given), kt_at(c->slots, 0),
                                                              c->first_token, kt_at(c->repeats, 0), SPARE_ROW,
                                                              LT_PAGE_TOKENS, kt_at(c->last_position, 0)});
}

static void expect_same_integers(const char *what, const kt_buffer *got, const kt_buffer *want) {
    for (size_t i = 0; i < got->count * got->size / sizeof(int32_t); i++)
        kt_expect(((int32_t *)got->got)[i] == ((int32_t *)want->initial)[i], "%s: integer %zu is %d for %d", what, i,
                  ((int32_t *)got->got)[i], ((int32_t *)want->initial)[i]);
}

static void check_begin(const void *context, const lt_backend *backend) {
    const begin_case *c = context;
    (void)backend;
    expect_same_integers("sequence", c->given.sequence, c->want.sequence);
    expect_same_integers("token", c->given.token, c->want.token);
    expect_same_integers("position", c->given.position, c->want.position);
    expect_same_integers("cache_row", c->given.cache_row, c->want.cache_row);
    for (int32_t row = 0; c->last_position && row < c->want.real_rows; row++) {
        const lt_sequence *sequence = kt_sequence_of(&c->want, row);
        kt_expect(((int32_t *)c->last_position->got)[row] == sequence->position + sequence->rows - 1,
                  "row %d has a wrong last position", row);
    }
}

/* Two of three decodes continue from their slot, whose contents the others must ignore. Some of those repeat a row. */
static void run_begin(const kt_batch_shape *shape, int32_t first_token) {
    if (!kt_begin(0, "begin_step %s from token %d", shape->name, first_token))
        return;
    begin_case c = {.want = kt_make_batch(shape), .first_token = first_token};
    const lt_batch *want = &c.want.host;
    c.given = c.want;
    c.given.sequence = kt_output(want->sequences, sizeof(lt_sequence));
    c.given.token = kt_output(want->rows, sizeof(int32_t));
    c.given.position = kt_output(want->rows, sizeof(int32_t));
    c.given.cache_row = kt_output(want->rows, sizeof(int32_t));
    c.slots = kt_input(want->sequences, sizeof(lt_slot_state));
    lt_sequence *sequence = memcpy(c.given.sequence->initial, want->sequence, want->sequences * sizeof *sequence);
    int32_t *token = memcpy(c.given.token->initial, want->token, c.want.real_rows * sizeof *token);
    memset(c.given.cache_row->initial, 0x7F, want->rows * sizeof(int32_t));
    c.last_position = first_token ? kt_output(want->rows, sizeof(int32_t)) : NULL;
    c.repeats = first_token ? NULL : kt_input(want->sequences, sizeof(bool));
    for (int32_t s = 0; s < c.want.real_sequences; s++) {
        bool continues = first_token + sequence[s].rows <= 1 + LT_MAX_DRAFTS && s % 3 != 2;
        bool repeats = c.repeats && !continues && s % 2;
        if (c.repeats)
            ((bool *)c.repeats->initial)[s] = repeats;
        if (repeats)
            ((int32_t *)c.want.cache_row->initial)[sequence[s].first_row] = SPARE_ROW;
        if (!continues)
            continue;
        lt_slot_state *slot = (lt_slot_state *)c.slots->initial + sequence[s].slot;
        slot->position = sequence[s].position - first_token;
        sequence[s].position = LT_FROM_SLOT;
        for (int32_t i = 0; i < sequence[s].rows; i++) {
            slot->token[first_token + i] = token[sequence[s].first_row + i];
            token[sequence[s].first_row + i] = LT_FROM_SLOT;
        }
    }
    kt_run(queue_begin, check_begin, &c);
}

static void begin_step(void) {
    for (const kt_batch_shape *shape = kt_attention_batches; shape->name; shape++)
        for (int32_t first_token = 0; first_token <= 2; first_token += 2)
            run_begin(shape, first_token);
    run_begin(&(kt_batch_shape){"many-rows", .runs = {{200, 1, 1, 200}, {1, 700, 777}}, .padding_rows = 124,
                                .padding_sequences = 55},
              0);
}

/* ---- embed and rope_angles, which each turn an integer into a row ---- */

typedef struct lookup_case {
    int32_t rows, width;
    kt_matrix table;
    kt_buffer *index, *frequency, *out;
} lookup_case;

static const float angle_factor = 1.25F;

static lookup_case make_lookup(int32_t rows, int32_t width, int32_t limit) {
    lookup_case c = {.rows = rows, .width = width};
    c.index = kt_input(rows, sizeof(int32_t));
    c.out = kt_output((size_t)rows * width, sizeof(float));
    for (int32_t row = 0; row < rows; row++)
        ((int32_t *)c.index->initial)[row] = row == 0 ? limit - 1 : row == 1 ? 0 : (int32_t)kt_below(limit);
    return c;
}

static void queue_lookup(const void *context, lt_backend *backend) {
    const lookup_case *c = context;
    if (c->frequency)
        backend->ops->rope_angles(backend,
                                  &(lt_rope_angles_params){c->rows, c->width / 2, kt_at(c->index, 0),
                                                           kt_at(c->frequency, 0), angle_factor, kt_at(c->out, 0)});
    else
        backend->ops->embed(
            backend, &(lt_embed_params){c->rows, kt_at(c->index, 0), kt_device_matrix(&c->table), kt_at(c->out, 0)});
}

static void lookup_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const lookup_case *c = context;
    (void)backend;
    (void)part;
    int32_t index = ((int32_t *)c->index->initial)[row];
    for (int32_t i = 0; i < c->width; i++) {
        if (c->frequency) {
            double angle = (float)index * ((float *)c->frequency->initial)[i / 2];
            want[i] = angle_factor * (i % 2 ? sin(angle) : cos(angle));
        } else {
            want[i] = kt_load(c->table.data->initial, LT_BF16, (size_t)index * c->width + i);
        }
    }
}

static void check_lookup(const void *context, const lt_backend *backend) {
    const lookup_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){"out", c->out, c->rows, .width = c->width, .stride = c->width, .formula = lookup_formula,
                             .bound = c->frequency ? KT_FLOAT_BOUND : (kt_bound){0, 0}});
}

static void embed(void) {
    static const int32_t sizes[][2] = {{1, 16}, {5, 576}, {300, 96}, {9, MAX_DIM}};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        if (!kt_begin(0, "embed rows=%d dim=%d", sizes[i][0], sizes[i][1]))
            continue;
        lookup_case c = make_lookup(sizes[i][0], sizes[i][1], 301);
        c.table = kt_random_matrix(LT_BF16, 1, 301, c.width);
        kt_run(queue_lookup, check_lookup, &c);
    }
}

/* Positions reach DeepSeek's longest context, where a fast sine would be far off. */
static void rope_angles(void) {
    static const int32_t sizes[][2] = {{1, 32}, {7, 8}, {300, 32}, {33, 128}};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        int32_t pairs = sizes[i][1];
        if (!kt_begin(0, "rope_angles rows=%d pairs=%d", sizes[i][0], pairs))
            continue;
        lookup_case c = make_lookup(sizes[i][0], 2 * pairs, 163840);
        c.frequency = kt_input(pairs, sizeof(float));
        for (int32_t j = 0; j < pairs; j++)
            ((float *)c.frequency->initial)[j] = powf(1e4F, -(float)j / (float)pairs);
        kt_run(queue_lookup, check_lookup, &c);
    }
}

/* ---- add_norm and norm ---- */

typedef struct norm_case {
    int32_t rows, dim, addend_count, junk_row, junk_rows;
    int64_t stride;
    kt_buffer *residual, *addends, *gather, *weight, *out; /* `norm` has no residual, and works on `out` */
} norm_case;

static void queue_norm(const void *context, lt_backend *backend) {
    const norm_case *c = context;
    if (c->residual)
        backend->ops->add_norm(backend,
                               &(lt_add_norm_params){c->rows, c->dim, kt_at(c->residual, 0), kt_at(c->addends, 0),
                                                     c->addend_count, kt_at(c->gather, 0), kt_at(c->weight, 0), eps,
                                                     .out = kt_at(c->out, 0)});
    else
        backend->ops->norm(
            backend, &(lt_norm_params){c->rows, c->dim, kt_at(c->out, 0), c->stride, kt_at(c->weight, 0), .eps = eps});
}

static void sum_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const norm_case *c = context;
    (void)backend;
    (void)part;
    int32_t r = c->gather ? ((int32_t *)c->gather->initial)[row] : row;
    kt_dequantize((float *)(c->residual ? c->residual : c->out)->initial + r * c->stride, c->dim, want);
    for (int32_t a = 0; a < c->addend_count; a++)
        for (int32_t i = 0; i < c->dim; i++)
            want[i] += ((float *)c->addends->initial)[(r * c->addend_count + a) * c->dim + i];
}

static void norm_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const norm_case *c = context;
    sum_formula(c, backend, row, part, want);
    kt_normalise(want, c->dim, c->weight->initial, eps);
}

static void check_norm(const void *context, const lt_backend *backend) {
    const norm_case *c = context;
    kt_rows rows = {"out", c->out, c->rows, .width = c->dim, .stride = c->stride, .formula = norm_formula};
    rows.junk_row = c->junk_row;
    rows.junk_rows = c->junk_rows;
    rows.bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND;
    kt_check_rows(c, backend, &rows);
    if (c->residual && !c->gather) {
        rows.what = "residual";
        rows.buffer = c->residual;
        rows.formula = sum_formula;
        rows.bound = KT_FLOAT_BOUND;
        kt_check_rows(c, backend, &rows);
    }
}

/* Makes three of eight rows junk; a row of `buffer` has `stride` elements. */
static void add_junk(norm_case *c, kt_buffer *buffer, int64_t stride) {
    c->junk_row = 4;
    c->junk_rows = 3;
    if (buffer) {
        memset((float *)buffer->initial + c->junk_row * stride, 0xFF, c->junk_rows * stride * sizeof(float));
        kt_junk(buffer, c->junk_row * stride, c->junk_rows * stride);
    }
}

static void run_add_norm(int32_t rows, int32_t dim, int32_t addend_count, bool gather) {
    if (!kt_begin(0, "add_norm rows=%d dim=%d addends=%d%s", rows, dim, addend_count, gather ? " gather" : ""))
        return;
    norm_case c = {.rows = rows, .dim = dim, .addend_count = addend_count, .stride = dim};
    int32_t sources = gather ? 2 * rows : rows;
    c.residual = kt_output((size_t)sources * dim, sizeof(float));
    c.weight = kt_vector(dim, -1, 2);
    c.out = kt_output((size_t)rows * dim, KT_ACT);
    for (size_t i = 0; i < c.residual->count; i++)
        ((float *)c.residual->initial)[i] = kt_between(-1, 1);
    if (addend_count) {
        c.addends = kt_input((size_t)sources * addend_count * dim, KT_ACT);
        kt_fill_rows(c.addends, 0, sources * addend_count, dim, dim);
    }
    if (gather) {
        c.gather = kt_input(rows, sizeof(int32_t));
        for (int32_t row = 0; row < rows; row++)
            ((int32_t *)c.gather->initial)[row] = (int32_t)kt_below(sources);
        kt_writable(c.residual, 0, 0);
    } else if (rows == 8) {
        add_junk(&c, c.residual, dim);
        add_junk(&c, c.addends, addend_count * dim);
    }
    kt_run(queue_norm, check_norm, &c);
}

static void add_norm(void) {
    static const int32_t sizes[][2] = {{1, 2048}, {8, 576},    {8, 2048},   {3, MAX_DIM}, {300, 96},  {131, 2048},
                                       {2, 16},   {301, 1096}, {301, 1104}, {8, 2056},    {64, 4096}, {65, 4096}};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        run_add_norm(sizes[i][0], sizes[i][1], 0, false);
        run_add_norm(sizes[i][0], sizes[i][1], 1, false);
        run_add_norm(sizes[i][0], sizes[i][1], 9, false);
        run_add_norm(sizes[i][0], sizes[i][1], 3, true);
    }
}

static void norm(void) {
    static const int32_t sizes[][3] = {{1, 1536, 2112},   {8, 1536, 2112},   {300, 48, 56},
                                       {131, 2048, 2048}, {301, 1536, 2112}, {8, 2056, 2112}};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        norm_case c = {.rows = sizes[i][0], .dim = sizes[i][1], .stride = sizes[i][2]};
        if (!kt_begin(0, "norm rows=%d dim=%d", c.rows, c.dim))
            continue;
        c.weight = kt_vector(c.dim, -1, 2);
        c.out = kt_output(c.rows * c.stride, KT_ACT);
        kt_fill_rows(c.out, 0, c.rows, c.stride, c.dim);
        for (int32_t row = 0; row < c.rows; row++)
            kt_writable(c.out, row * c.stride, c.dim);
        if (c.rows == 8)
            add_junk(&c, c.out, c.stride);
        kt_run(queue_norm, check_norm, &c);
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = KT_MAX_ROWS,
                            .sequences = KT_MAX_SEQUENCES,
                            .context_tokens = KT_MAX_CONTEXT,
                            .hidden_dim = MAX_DIM});
    const struct CMUnitTest tests[] = {KT_TESTS(begin_step), KT_TESTS(embed), KT_TESTS(rope_angles), KT_TESTS(add_norm),
                                       KT_TESTS(norm)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
