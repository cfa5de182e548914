/* Engram's n-grams, its look-up at the far end of a table of 98 GB, and its gate. */
#include <math.h>
#include <string.h>

#include "kernels/engram.h"
#include "tests/kernels/batch.h"

enum { VOCAB = 50, PAD = 2, TABLE_ROWS = 384006168, MAX_DIM = 5120 };

/* ---- The look-up. Only the table's last rows have memory, and the hash names no others. ---- */

typedef struct look_up_case {
    kt_batch batch;
    lt_engram_hash hash;
    lt_row_table table;
    int32_t
        first_backed; /* the first row that has memory; the hash's first rows are below it, and the rank's end above */
    kt_buffer *classes, *history, *values, *scales, *ngrams, *out;
} look_up_case;

static lt_v4_cache history_in(const void *memory) {
    return lt_v41_ring(16, LT_ENGRAM_TOKENS, (char *)memory);
}

static void *moved_back(void *memory, size_t bytes) {
    return (void *)((uintptr_t)memory - bytes); // NOLINT(performance-no-int-to-ptr)
}

static void queue_look_up(const void *context, lt_backend *backend) {
    const look_up_case *c = context;
    lt_row_table table = c->table;
    size_t unbacked = (size_t)(c->first_backed - table.first_row) * table.cols;
    table.values = moved_back(kt_at(c->values, 0), unbacked * lt_dtype_bytes(table.dtype));
    table.scales = moved_back(kt_at(c->scales, 0), unbacked / LT_ENGRAM_SCALE_GROUP);
    backend->ops->engram_ngrams(backend,
                                &(lt_engram_ngrams_params){kt_device_batch(&c->batch), kt_at(c->classes, 0), PAD,
                                                           history_in(kt_at(c->history, 0)), kt_at(c->ngrams, 0)});
    backend->ops->engram_gather(
        backend, &(lt_engram_gather_params){c->batch.host.rows, kt_at(c->ngrams, 0), c->hash, table, kt_at(c->out, 0)});
    backend->ops->engram_await(backend);
}

static int32_t class_at(const look_up_case *c, const lt_sequence *s, int32_t position) {
    const int32_t *classes = c->classes->initial;
    if (position >= s->position)
        return classes[c->batch.host.token[s->first_row + position - s->position]];
    return position < 0 ? classes[PAD]
                        : *(const int32_t *)lt_v4_ring_key(history_in(c->history->initial), s->slot, position);
}

static void look_up_formula(const void *context, const lt_backend *backend, int32_t row, int32_t column, double *want) {
    const look_up_case *c = context;
    (void)backend;
    uint64_t hash = 0;
    for (int32_t back = 0; back < 2 + column / c->hash.heads; back++)
        hash ^= c->hash.multiplier[back] *
                (uint64_t)class_at(c, kt_sequence_of(&c->batch, row), c->batch.host.position[row] - back);
    int64_t found = c->hash.first_row[column] + (int64_t)(hash % (uint64_t)c->hash.prime[column]);
    bool is_held = found >= c->table.first_row && found < c->table.first_row + c->table.rows;
    for (int32_t i = 0; i < c->table.cols; i++) {
        size_t at = (size_t)(found - c->first_backed) * c->table.cols + i;
        want[i] = is_held ? kt_load(c->values->initial, c->table.dtype, at) : 0;
        if (is_held && c->table.dtype == LT_FP8)
            want[i] = ldexp(want[i], ((const uint8_t *)c->scales->initial)[at / 32] - 127);
    }
}

/* The classes that the next step finds, after the drafts that it may reject. */
static void history_formula(const void *context, const lt_backend *backend, int32_t index, int32_t part, double *want) {
    const look_up_case *c = context;
    const lt_sequence *s = &c->batch.host.sequence[index];
    (void)backend, (void)part;
    for (int32_t i = 0; i < LT_V4_SLACK; i++)
        want[i] = i < s->position + s->rows ? class_at(c, s, s->position + s->rows - 1 - i) : 0;
}

static void read_history(const void *context, const void *data, int32_t index, int32_t part, float *values) {
    const lt_sequence *s = &((const look_up_case *)context)->batch.host.sequence[index];
    (void)part;
    for (int32_t i = 0, position = s->position + s->rows - 1; i < LT_V4_SLACK; i++, position--)
        values[i] = position < 0 ? 0 : (float)*(const int32_t *)lt_v4_ring_key(history_in(data), s->slot, position);
}

static void check_look_up(const void *context, const lt_backend *backend) {
    const look_up_case *c = context;
    kt_rows rows = kt_real_rows(&c->batch, "embeddings", c->out, c->hash.columns, c->table.cols);
    rows.formula = look_up_formula;
    rows.stride = (int64_t)c->hash.columns * c->table.cols;
    kt_check_rows(c, backend, &rows);
    kt_check_rows(c, backend,
                  &(kt_rows){"history", c->history, c->batch.real_sequences, 1, LT_V4_SLACK, .read = read_history,
                             .formula = history_formula});
}

static void make_table(look_up_case *c) {
    enum { BACKED = 600, OTHERS = 40 }; /* the second are the next rank's */
    c->first_backed = TABLE_ROWS - BACKED - OTHERS;
    c->table.first_row = 1000;
    c->table.rows = TABLE_ROWS - OTHERS - c->table.first_row;
    for (int32_t i = 0; i < c->hash.columns; i++) {
        c->hash.prime[i] = i % 2 ? 613 : 617;
        c->hash.first_row[i] = i == 1 ? 0 : c->first_backed + i % 23; /* column 1 is an earlier rank's */
    }
    for (int32_t i = 0; i < LT_ENGRAM_TOKENS; i++)
        c->hash.multiplier[i] = (uint64_t)kt_below(1 << 22) << 24 | kt_below(1 << 24) | 1;
    size_t count = (size_t)BACKED * c->table.cols;
    c->values = kt_input(count, lt_dtype_bytes(c->table.dtype));
    kt_fill_stored(c->values->initial, c->table.dtype, count);
    c->scales = kt_input(count / 32, 1);
    for (size_t i = 0; i < count / 32; i++)
        ((uint8_t *)c->scales->initial)[i] = (uint8_t)(110 + kt_below(20));
}

static void run_look_up(lt_row_table table, int32_t heads, kt_batch_shape batch) {
    if (!kt_begin(0, "engram look-up %s %dx%d%s %s", kt_dtype_name(table.dtype), heads, table.cols,
                  table.is_on_host ? " beside" : "", batch.name))
        return;
    look_up_case c = {kt_make_batch(&batch), {.columns = 3 * heads, .heads = heads}, .table = table};
    make_table(&c);
    for (int32_t row = 0; row < c.batch.host.rows; row++)
        c.batch.host.token[row] = (int32_t)kt_below(VOCAB);
    c.classes = kt_input(VOCAB, sizeof(int32_t));
    c.history = kt_output(c.batch.host.sequences * lt_v4_slot_bytes(history_in(NULL)) / 4, sizeof(int32_t));
    for (size_t i = 0; i < VOCAB + c.history->count; i++)
        *(i < VOCAB ? (int32_t *)c.classes->initial + i : (int32_t *)c.history->initial + i - VOCAB) =
            (int32_t)kt_below(99092);
    c.ngrams = kt_output((size_t)c.batch.host.rows * LT_ENGRAM_TOKENS, sizeof(int32_t));
    c.out = kt_output((size_t)c.batch.host.rows * c.hash.columns * table.cols, KT_ACT);
    kt_run(queue_look_up, check_look_up, &c);
}

static void look_ups(void) {
    static const kt_batch_shape batches[] = {{"decode", .runs = {{1, 1, 1}, {1, 1, 2}, {1, 2, 3}, {5, 6, 20, 500}},
                                              .padding_rows = 3, .padding_sequences = 1},
                                             {"chunks", .runs = {{1, 300, 301}, {1, 16, 100}, {1, 17, 17}}}};
    for (size_t i = 0; i < LT_COUNT(batches); i++) {
        run_look_up((lt_row_table){.dtype = LT_FP8, .cols = 256}, 8, batches[i]);
        run_look_up((lt_row_table){.dtype = LT_FP8, .cols = 288, .is_on_host = true}, 1, batches[i]);
        run_look_up((lt_row_table){.dtype = LT_BF16, .cols = 32}, 2, batches[i]);
    }
}

/* ---- The gate ---- */

typedef struct gate_case {
    int32_t rows, dim, parts;
    kt_buffer *streams, *addend, *projected, *weights;
} gate_case;

static const float eps = 1e-2F;

static void queue_gate(const void *context, lt_backend *backend) {
    const gate_case *c = context;
    lt_mhc_state state = {c->dim, kt_at(c->streams, 0), kt_at(c->addend, 0), .addend_count = 1};
    backend->ops->engram_gate(backend, &(lt_engram_gate_params){c->rows, state, kt_at(c->projected, 0), c->parts,
                                                                kt_at(c->weights, 0),
                                                                kt_at(c->weights, (size_t)LT_STREAMS * c->dim), eps});
}

static double projected(const gate_case *c, int32_t row, int32_t column) {
    int32_t width = 5 * c->dim / c->parts;
    return ((const float *)c->projected->initial)[(column / width * c->rows + row) * width + column % width];
}

static void gate_formula(const void *context, const lt_backend *backend, int32_t row, int32_t stream, double *want) {
    const gate_case *c = context;
    (void)backend;
    static double x[MAX_DIM], key[MAX_DIM];
    static float weights[2][MAX_DIM];
    for (int32_t i = 0; i < c->dim; i++) {
        x[i] = want[i] = (double)((const float *)c->streams->initial)[(row * LT_STREAMS + stream) * c->dim + i] +
                         ((const float *)c->addend->initial)[row * c->dim + i];
        key[i] = projected(c, row, stream * c->dim + i);
        for (int32_t w = 0; w < 2; w++)
            weights[w][i] = (float)kt_load(c->weights->initial, LT_BF16, (w * LT_STREAMS + stream) * c->dim + i);
    }
    kt_normalise(x, c->dim, weights[0], eps);
    kt_normalise(key, c->dim, weights[1], eps);
    double a = 0;
    for (int32_t i = 0; i < c->dim; i++)
        a += x[i] * key[i] / sqrt(c->dim);
    for (int32_t i = 0; i < c->dim; i++)
        want[i] += projected(c, row, LT_STREAMS * c->dim + i) / (1 + exp(-copysign(sqrt(fmax(fabs(a), 1e-6)), a)));
}

/* The square root is steep at 0, where it magnifies BF16's rounding of the streams. */
static void check_gate(const void *context, const lt_backend *backend) {
    const gate_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){"streams", c->streams, c->rows, LT_STREAMS, c->dim, .stride = LT_STREAMS * c->dim,
                             .part_stride = c->dim, .formula = gate_formula,
                             .bound = backend->is_gpu ? (kt_bound){3e-2, 5e-3} : (kt_bound){2e-4, 2e-5}});
}

static void gates(void) {
    static const int32_t shapes[][3] = {{1, 5120, 1}, {7, 5120, 8}, {33, 64, 2}, {3, 4224, 1}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        gate_case c = {shapes[i][0], shapes[i][1], .parts = shapes[i][2]};
        if (!kt_begin(0, "engram gate %dx%d in %d parts", c.rows, c.dim, c.parts))
            continue;
        size_t values = (size_t)c.rows * c.dim;
        c.streams = kt_output(LT_STREAMS * values, KT_ACT);
        c.addend = kt_input(values, KT_ACT);
        c.projected = kt_input(5 * values, KT_ACT);
        c.weights = kt_input((size_t)2 * LT_STREAMS * c.dim, sizeof(uint16_t));
        kt_fill_rows(c.streams, 0, c.rows * LT_STREAMS, c.dim, c.dim);
        kt_fill_normal(c.addend->initial, values, 1);
        kt_fill_normal(c.projected->initial, 5 * values, 1);
        kt_fill_stored(c.weights->initial, LT_BF16, c.weights->count);
        kt_run(queue_gate, check_gate, &c);
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(8, 512));
    const struct CMUnitTest tests[] = {KT_TESTS(look_ups), KT_TESTS(gates)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
