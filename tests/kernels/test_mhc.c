/* The hyper-connections, at V4-Flash's and V4-Pro's widths and at odd ones, and at every number of rows at which the
 * kernels divide their work differently. */
#include <math.h>
#include <string.h>

#include "kernels/mhc.h"
#include "kernels/select/gemv.h"
#include "tests/kernels/values.h"

enum { MAX_ROWS = 4096, MAX_DIM = 7168, UPDATE_FLOATS = sizeof(lt_mhc_update) / sizeof(float) };
enum { GEMM_WIDTH = 64 };

/* Large enough to show where they are added. */
static const float eps = 1e-2F, mhc_eps = 1e-3F;

typedef enum operation { MIX, HEAD, MEAN, DRAFT } operation;

typedef struct mhc_case {
    operation operation;
    int32_t rows, dim, addend_count;
    bool has_update, gathers, lags;
    int32_t iterations, junk_rows;
    kt_buffer *streams, *addends, *update, *source, *embedding;
    kt_buffer *fn, *base, *scale, *norm, *hidden_norm;
    kt_buffer *next, *out, *collapsed, *streams_out;
    kt_buffer *pre, *next_pre;
    /* The addend may be a GEMM's result, which repeats the addend's first columns. `out` then goes into another. */
    bool is_between_gemms;
    kt_matrix before, after;
    kt_buffer *repeated, *projected;
} mhc_case;

static uint64_t kernels_launched;

static const float *floats(const kt_buffer *buffer, size_t first) {
    return (const float *)buffer->initial + first;
}

static void add_junk(const mhc_case *c, kt_buffer *buffer) {
    size_t each = buffer ? buffer->count / c->rows : 0;
    if (each && c->junk_rows)
        kt_junk(buffer, (c->rows - c->junk_rows) * each, c->junk_rows * each);
}

static void make_inputs(mhc_case *c) {
    size_t values = (size_t)c->rows * c->dim;
    c->streams = (c->operation == MIX ? kt_output : kt_input)(values * LT_STREAMS, KT_ACT);
    kt_fill_rows(c->streams, 0, c->rows * LT_STREAMS, c->dim, c->dim);
    if (c->addend_count) {
        c->addends = kt_input(values * c->addend_count, KT_ACT);
        kt_fill_rows(c->addends, 0, c->rows * c->addend_count, c->dim, c->dim);
    }
    c->update = c->has_update ? kt_vector((size_t)c->rows * UPDATE_FLOATS, 0, 1) : NULL;
    c->pre = c->lags && c->has_update ? kt_vector((size_t)c->rows * LT_STREAMS, 0, 1) : NULL;
    c->next_pre = c->lags ? kt_output((size_t)c->rows * LT_STREAMS, sizeof(float)) : NULL;
    add_junk(c, c->streams);
    add_junk(c, c->addends);
    add_junk(c, c->update);
    if (c->gathers) {
        c->source = kt_input(c->rows, sizeof(int32_t));
        for (int32_t row = 0; row < c->rows; row++)
            ((int32_t *)c->source->initial)[row] = c->operation == DRAFT && row == 1 ? -1 : (int32_t)kt_below(c->rows);
    }
    int32_t numbers = c->operation == MIX ? LT_MHC_NUMBERS : LT_STREAMS;
    float reach = 1 / sqrtf((float)c->dim);
    c->fn = kt_vector((size_t)numbers * LT_STREAMS * c->dim, -reach, reach);
    c->base = kt_vector(numbers, -2, 2);
    c->scale = kt_vector(c->operation == MIX ? 3 : 1, 0.5F, 1.5F);
    c->norm = kt_vector(c->dim, -1, 2);
    c->out = kt_output(values, KT_ACT);
    if (c->operation == MEAN || (c->operation == HEAD && c->gathers)) {
        c->collapsed = kt_output(3 * values, KT_ACT);
        for (size_t row = 0; row < (size_t)c->rows; row++)
            kt_writable(c->collapsed, (3 * row + 1) * c->dim, c->dim);
    }
    if (c->operation == MIX)
        c->next = kt_output((size_t)c->rows * UPDATE_FLOATS, sizeof(float));
    if (c->operation == DRAFT) {
        c->embedding = kt_vector(values, -3, 3);
        c->hidden_norm = kt_vector(c->dim, -1, 2);
        c->streams_out = kt_output(values * LT_STREAMS, KT_ACT);
    }
}

static void make_gemms(mhc_case *c) {
    c->before = kt_random_matrix(LT_BF16, 1, c->dim, GEMM_WIDTH);
    c->after = kt_random_matrix(LT_BF16, 1, GEMM_WIDTH, c->dim);
    for (size_t i = 0; i < (size_t)c->dim * GEMM_WIDTH; i++)
        kt_store_bf16(c->before.data->initial, i, i / GEMM_WIDTH % GEMM_WIDTH == i % GEMM_WIDTH);
    float *addends = c->addends->initial;
    for (size_t i = 0; i < c->addends->count; i++)
        addends[i] = addends[i - i % c->dim + i % GEMM_WIDTH];
    c->repeated = kt_output(c->addends->count, KT_ACT);
    c->projected = kt_output((size_t)c->rows * GEMM_WIDTH, KT_ACT);
}

static void project(const mhc_case *c, lt_backend *backend, const kt_matrix *m, const kt_buffer *x,
                    const kt_buffer *out) {
    backend->ops->linear(backend, &(lt_linear_params){.rows = c->rows,
                                                      .weight = kt_device_matrix(m),
                                                      .x = kt_at(x, 0),
                                                      .x_stride = c->dim,
                                                      .out = kt_at(out, 0),
                                                      .out_stride = m->shape.rows});
}

static void queue(const void *context, lt_backend *backend) {
    const mhc_case *c = context;
    const lt_mhc_state state = {c->dim,          kt_at(c->streams, 0), kt_at(c->repeated ? c->repeated : c->addends, 0),
                                c->addend_count, kt_at(c->update, 0),  c->lags,
                                kt_at(c->pre, 0)};
    const lt_mhc_weights weights = {kt_at(c->fn, 0), kt_at(c->base, 0), kt_at(c->scale, 0)};
    const float *norm = kt_at(c->norm, 0);
    void *source = kt_at(c->source, 0), *out = kt_at(c->out, 0);
    if (c->operation == MIX)
        backend->ops->mhc_mix(backend, &(lt_mhc_mix_params){c->rows, state, weights, norm, eps, mhc_eps, c->iterations,
                                                            kt_at(c->next, 0), out, kt_at(c->next_pre, 0)});
    else if (c->operation != DRAFT)
        backend->ops->mhc_head(backend,
                               &(lt_mhc_head_params){c->rows, state, source, weights, norm, eps, mhc_eps,
                                                     c->operation == HEAD ? out : NULL, kt_at(c->collapsed, c->dim),
                                                     3 * c->dim, c->operation == MEAN, 0});
    else
        backend->ops->mhc_draft(backend,
                                &(lt_mhc_draft_params){c->rows, state, source, kt_at(c->embedding, 0), norm,
                                                       kt_at(c->hidden_norm, 0), eps, out, kt_at(c->streams_out, 0)});
}

static void queue_between_gemms(const void *context, lt_backend *backend) {
    const mhc_case *c = context;
    uint64_t before = backend->kernels_launched;
    project(c, backend, &c->before, c->addends, c->repeated);
    queue(c, backend);
    project(c, backend, &c->after, c->out, c->projected);
    backend->device->fill(backend, kt_at(c->out, 0), 0, 0); /* ends the record */
    kernels_launched = backend->kernels_launched - before;
}

/* ---- Formulas ---- */

static int32_t source_of(const mhc_case *c, int32_t row) {
    return c->source ? ((const int32_t *)c->source->initial)[row] : row;
}

static void stream_formula(const void *context, const lt_backend *backend, int32_t row, int32_t k, double *want) {
    const mhc_case *c = context;
    (void)backend;
    size_t r = source_of(c, row);
    const float *update = c->update ? floats(c->update, r * UPDATE_FLOATS) : NULL;
    for (int32_t i = 0; i < c->dim; i++) {
        want[i] = 0;
        for (int32_t a = 0; a < c->addend_count; a++)
            want[i] += (update ? update[k] : 1.0) * *floats(c->addends, (r * c->addend_count + a) * c->dim + i);
        for (int32_t j = 0; j < LT_STREAMS; j++)
            want[i] += (update ? (double)update[(1 + j) * LT_STREAMS + k] : j == k) *
                       *floats(c->streams, (r * LT_STREAMS + j) * c->dim + i);
    }
}

/* Gives the streams, and the numbers after their scale and base. */
static const double *take_numbers(const mhc_case *c, int32_t row, double *numbers) {
    static double x[LT_STREAMS * MAX_DIM];
    size_t width = (size_t)LT_STREAMS * c->dim;
    for (int32_t k = 0; k < LT_STREAMS; k++)
        stream_formula(c, NULL, row, k, x + (size_t)k * c->dim);
    double squares = 0;
    for (size_t i = 0; i < width; i++)
        squares += x[i] * x[i];
    for (size_t n = 0; n < c->base->count; n++) {
        double sum = 0;
        for (size_t i = 0; i < width; i++)
            sum += *floats(c->fn, n * width + i) * x[i];
        numbers[n] = *floats(c->scale, LT_MIN(n / LT_STREAMS, 2)) * sum / sqrt(squares / (double)width + eps) +
                     *floats(c->base, n);
    }
    return x;
}

static double own_pre(double number) {
    return 1 / (1 + exp(-number)) + mhc_eps;
}

static double lagged_pre(const mhc_case *c, int32_t row, int32_t j) {
    return c->pre ? *floats(c->pre, (size_t)source_of(c, row) * LT_STREAMS + j) : (float)(j == 0);
}

static void next_pre_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    (void)backend, (void)part;
    double numbers[LT_MHC_NUMBERS] = {0};
    take_numbers(context, row, numbers);
    for (int32_t j = 0; j < LT_STREAMS; j++)
        want[j] = own_pre(numbers[j]);
}

static void collapsed_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const mhc_case *c = context;
    (void)backend;
    (void)part;
    memset(want, 0, sizeof *want * c->dim);
    if (c->operation != DRAFT) {
        double numbers[LT_MHC_NUMBERS] = {0};
        const double *x = take_numbers(c, row, numbers);
        for (int32_t j = 0; j < LT_STREAMS; j++)
            for (int32_t i = 0; i < c->dim; i++)
                want[i] += (c->operation == MEAN ? 0.25
                            : c->lags            ? lagged_pre(c, row, j)
                                                 : own_pre(numbers[j])) *
                           x[j * c->dim + i];
    } else if (source_of(c, row) >= 0) {
        kt_dequantize(floats(c->embedding, (size_t)row * c->dim), c->dim, want);
    }
}

static void out_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const mhc_case *c = context;
    collapsed_formula(c, backend, row, part, want);
    kt_normalise(want, c->dim, c->norm->initial, eps);
}

static void projected_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const mhc_case *c = context;
    static double x[MAX_DIM];
    out_formula(c, backend, row, part, x);
    kt_multiply(&c->after, 0, false, false, x, want);
}

static void divide_lines(double *carry, bool columns, double added) {
    double sum[LT_STREAMS] = {0};
    for (int32_t i = 0; i < LT_STREAMS * LT_STREAMS; i++)
        sum[columns ? i % LT_STREAMS : i / LT_STREAMS] += carry[i];
    for (int32_t i = 0; i < LT_STREAMS * LT_STREAMS; i++)
        carry[i] /= sum[columns ? i % LT_STREAMS : i / LT_STREAMS] + added;
}

static void next_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const mhc_case *c = context;
    (void)backend;
    (void)part;
    double numbers[LT_MHC_NUMBERS] = {0}, *carry = want + LT_STREAMS;
    take_numbers(c, row, numbers);
    for (int32_t i = 0; i < UPDATE_FLOATS; i++)
        want[i] = i < LT_STREAMS ? 2 / (1 + exp(-numbers[LT_STREAMS + i])) : exp(numbers[LT_STREAMS + i]);
    divide_lines(carry, false, 0);
    for (int32_t i = 0; i < LT_STREAMS * LT_STREAMS; i++)
        carry[i] += mhc_eps;
    for (int32_t i = 0; i < 2 * c->iterations - 1; i++)
        divide_lines(carry, i % 2 == 0, mhc_eps);
}

static void draft_formula(const void *context, const lt_backend *backend, int32_t row, int32_t k, double *want) {
    const mhc_case *c = context;
    memset(want, 0, sizeof *want * c->dim);
    if (source_of(c, row) >= 0)
        stream_formula(c, backend, row, k, want);
    kt_normalise(want, c->dim, c->hidden_norm->initial, eps);
}

static void check(const void *context, const lt_backend *backend) {
    const mhc_case *c = context;
    kt_rows rows = {"out",
                    c->out,
                    c->rows,
                    .width = c->dim,
                    .stride = c->dim,
                    .formula = out_formula,
                    .formula_cost = (int64_t)c->dim * 130,
                    .junk_row = c->rows - c->junk_rows,
                    .junk_rows = c->junk_rows,
                    .bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND};
    if (c->operation != MEAN)
        kt_check_rows(c, backend, &rows);
    if (c->is_between_gemms) {
        kt_rows projected = rows;
        projected.what = "the GEMM after the mix";
        projected.buffer = c->projected;
        projected.formula = projected_formula;
        projected.stride = projected.width = GEMM_WIDTH;
        kt_check_rows(c, backend, &projected);
        if (backend->device->describe(backend).sm90 && c->rows <= LT_GEMV_MAX_DENSE_M)
            kt_expect(kernels_launched == 3, "it took %d kernels", (int)kernels_launched);
    }
    if (c->collapsed) {
        rows.what = "collapsed";
        rows.buffer = c->collapsed;
        rows.formula = collapsed_formula;
        rows.first = c->dim;
        rows.stride = 3 * c->dim;
        kt_check_rows(c, backend, &rows);
    }
    if (c->operation == HEAD || c->operation == MEAN)
        return;

    kt_rows streams = rows;
    streams.what = "streams";
    streams.buffer = c->operation == MIX ? c->streams : c->streams_out;
    streams.formula = c->operation == MIX ? stream_formula : draft_formula;
    streams.parts = LT_STREAMS;
    streams.part_stride = c->dim;
    streams.stride = (int64_t)LT_STREAMS * c->dim;
    kt_check_rows(c, backend, &streams);
    if (c->operation == DRAFT)
        return;

    /* Streams that nothing changes are not rounded, which leaves the precision of the GEMM to be seen. */
    rows.what = "next update";
    rows.buffer = c->next;
    rows.formula = next_formula;
    rows.stride = rows.width = UPDATE_FLOATS;
    if (!c->has_update && !c->addend_count)
        rows.bound = KT_FLOAT_BOUND;
    kt_check_rows(c, backend, &rows);
    if (!c->lags)
        return;
    rows.what = "next pre";
    rows.buffer = c->next_pre;
    rows.formula = next_pre_formula;
    rows.stride = rows.width = LT_STREAMS;
    kt_check_rows(c, backend, &rows);
}

/* ---- Cases ---- */

static void run(mhc_case c) {
    static const char *const names[] = {"mix", "head", "mean", "draft"};
    if (!kt_begin(c.rows * c.dim > 130000 ? KT_LARGE : 0, "%s rows=%d dim=%d addends=%d%s%s%s%s", names[c.operation],
                  c.rows, c.dim, c.addend_count, c.has_update ? "" : " plain", c.gathers ? " gathered" : "",
                  c.lags ? " lagging" : "", c.is_between_gemms ? " between GEMMs" : ""))
        return;
    c.iterations = c.iterations ? c.iterations : 20;
    make_inputs(&c);
    if (c.is_between_gemms)
        make_gemms(&c);
    kt_run(c.is_between_gemms ? queue_between_gemms : queue, check, &c);
}

static void mix(void) {
    static const int32_t dims[] = {4096, 7168}, rows[] = {1, 2, 7, 8, 9, 17, 32, 33, 64, 65, 100, 256, 511, 777};
    for (size_t d = 0; d < LT_COUNT(dims); d++) {
        for (size_t r = 0; r < LT_COUNT(rows); r++)
            run((mhc_case){MIX, rows[r], dims[d], (r + d) % 2 ? 7 : 1, true,
                           .junk_rows = rows[r] % 8 == 1 && r ? 3 : 0});
        run((mhc_case){MIX, 3, dims[d], .addend_count = 0});
        run((mhc_case){MIX, 800, dims[d], .addend_count = 0});
    }
    run((mhc_case){MIX, MAX_ROWS, 2064, 1, .has_update = true});
    run((mhc_case){MIX, 1, 16, 1, .has_update = true, .iterations = 1});
    run((mhc_case){MIX, 37, 96, 4, true, .iterations = 2, .junk_rows = 5});
    run((mhc_case){MIX, 1301, 96, 1, true, .junk_rows = 13});
    run((mhc_case){MIX, 5, 1040, .addend_count = 1});
    run((mhc_case){MIX, 70, 4096, LT_MAX_TOP_K_EXPERTS, .has_update = true});
}

static void between_gemms(void) {
    static const int32_t sizes[][2] = {{1, 64}, {1, 4096}, {3, 7168}, {2, 5120}, {4, 1088}, {5, 1088}};
    for (size_t i = 0; i < 2 * LT_COUNT(sizes); i++)
        run((mhc_case){MIX, sizes[i / 2][0], sizes[i / 2][1], 1, true, .lags = i % 2, .is_between_gemms = true});
}

static void head_and_draft(void) {
    static const int32_t sizes[][3] = {{1, 16, 0},   {5, 96, 4},   {3, 4096, 7},
                                       {6, 5120, 1}, {2, 7168, 1}, {100, 7168, 7}};
    for (operation o = HEAD; o <= DRAFT; o++)
        for (size_t i = 0; i < LT_COUNT(sizes); i++)
            for (int gathers = 0; gathers < 2; gathers++)
                run((mhc_case){o, sizes[i][0], sizes[i][1], sizes[i][2], i > 0, .gathers = gathers});
}

static void lagging(void) {
    static const int32_t sizes[][3] = {{1, 5120, 1}, {6, 5120, 7}, {70, 96, 1}, {900, 5120, 1}};
    for (size_t i = 0; i < 2 * LT_COUNT(sizes); i++) {
        const int32_t *s = sizes[i / 2];
        run((mhc_case){MIX, s[0], s[1], s[2], i % 2, .lags = true});
        run((mhc_case){HEAD, s[0], s[1], s[2], i % 2, .gathers = true, .lags = true});
    }
}

static void queue_start(const void *context, lt_backend *backend) {
    const mhc_case *c = context;
    backend->ops->mhc_start(backend,
                            &(lt_mhc_start_params){c->rows, c->dim, kt_at(c->embedding, 0), kt_at(c->streams, 0)});
}

static void start_formula(const void *context, const lt_backend *backend, int32_t row, int32_t k, double *want) {
    const mhc_case *c = context;
    (void)backend;
    (void)k;
    kt_dequantize(floats(c->embedding, (size_t)row * c->dim), c->dim, want);
}

static void check_start(const void *context, const lt_backend *backend) {
    const mhc_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){"streams", c->streams, c->rows, LT_STREAMS, c->dim, 0, (int64_t)LT_STREAMS * c->dim,
                             c->dim, .formula = start_formula});
}

static void start(void) {
    static const int32_t sizes[][2] = {{1, 16}, {37, 96}, {3, MAX_DIM}};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        mhc_case c = {.rows = sizes[i][0], .dim = sizes[i][1]};
        if (!kt_begin(0, "start rows=%d dim=%d", c.rows, c.dim))
            continue;
        c.embedding = kt_input((size_t)c.rows * c.dim, sizeof(float));
        kt_fill_normal(c.embedding->initial, c.embedding->count, 1);
        c.streams = kt_output(c.embedding->count * LT_STREAMS, KT_ACT);
        kt_run(queue_start, check_start, &c);
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv, (lt_op_limits){.rows = MAX_ROWS, .matrix_cols = MAX_DIM, .hidden_dim = MAX_DIM});
    const struct CMUnitTest tests[] = {KT_TESTS(start), KT_TESTS(mix), KT_TESTS(lagging), KT_TESTS(between_gemms),
                                       KT_TESTS(head_and_draft)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
