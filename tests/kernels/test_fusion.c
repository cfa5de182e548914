/* A layer's operations in a row on a few tokens. Hopper fuses them into six GEMVs for up to four, and in part
 * beyond. Each result is held to a formula of the results before it, so an error names its operation. */
#include <math.h>

#include "kernels/comm/group.h"
#include "kernels/select/gemv.h"
#include "tests/kernels/values.h"

enum { MAX_DIM = 7168, MAX_WIDTH = 1408, MAX_ROWS = 64, MAX_ROUTED = 384, MAX_TOP_K = 9, HEAD_WEIGHTS = 6, FINE = 100 };
static const float EPS = 1e-6F, ROUTED_SCALE = 2.5F;

typedef struct layer_shape {
    int32_t dtype, expert_dtype; /* an lt_dtype or FINE; shared experts have the first */
    int32_t dim, attention_dim, width, low_rank;
    int32_t routed, chosen, shared;
    bool combines;
} layer_shape;

typedef struct layer_case {
    layer_shape s;
    int32_t rows, top_k, nan_row, padding_row;
    kt_matrix o, router, gate_up[2], down[2], qkv, head_weights,
        q_b; /* the second experts are the shared ones, if apart */
    kt_buffer *x, *bias, *cache_row, *norm[3];
    kt_buffer *residual, *delta, *normed[2], *expert, *weight, *count, *slots, *inner, *combined, *low, *weights, *out;
} layer_case;

static uint64_t kernels_launched;

static void project(const layer_case *c, lt_backend *backend, const kt_matrix *m, const kt_buffer *x,
                    const kt_buffer *out) {
    backend->ops->linear(backend, &(lt_linear_params){.rows = c->rows,
                                                      .weight = kt_device_matrix(m),
                                                      .bias = m == &c->o ? kt_at(c->bias, 0) : NULL,
                                                      .gated = m == &c->q_b,
                                                      .x = kt_at(x, 0),
                                                      .x_stride = (int64_t)x->count / c->rows,
                                                      .out = kt_at(out, 0),
                                                      .out_stride = (int64_t)out->count / c->rows,
                                                      .out_f32 = !out->is_act});
}

static void add_norm(const layer_case *c, lt_backend *backend, const kt_buffer *addends, int index) {
    backend->ops->add_norm(backend,
                           &(lt_add_norm_params){c->rows, c->s.dim, kt_at(c->residual, 0), kt_at(addends, 0),
                                                 (int32_t)(addends->count / c->residual->count), NULL,
                                                 kt_at(c->norm[index], 0), EPS, .out = kt_at(c->normed[index], 0)});
}

static void run_experts(const layer_case *c, lt_backend *backend, const lt_exchange_ops *exchange) {
    const lt_routing routing = {c->s.routed + c->s.shared, c->top_k,           kt_at(c->expert, 0),
                                kt_at(c->weight, 0),       kt_at(c->count, 0), kt_at(c->slots, 0),
                                .shared = c->s.shared};
    backend->ops->route(backend, &(lt_route_params){.rows = c->rows,
                                                    .cache_row = kt_at(c->cache_row, 0),
                                                    .x = kt_at(c->normed[0], 0),
                                                    .router = kt_device_matrix(&c->router),
                                                    .sigmoid = true,
                                                    .groups = 1,
                                                    .top_groups = 1,
                                                    .scale = ROUTED_SCALE,
                                                    .routing = routing});
    backend->ops->experts(backend, &(lt_experts_params){c->rows, kt_at(c->normed[0], 0), routing,
                                                        kt_device_matrix(&c->gate_up[0]), kt_device_matrix(&c->down[0]),
                                                        kt_at(c->inner, 0), kt_device_matrix(&c->gate_up[1]),
                                                        kt_device_matrix(&c->down[1])});
    if (c->s.combines)
        exchange->combine(backend, &(lt_combine_params){c->rows, c->s.dim, routing, kt_at(c->inner, 0),
                                                        .out = kt_at(c->combined, 0)});
}

static void queue(const void *context, lt_backend *backend) {
    const layer_case *c = context;
    lt_group *group = NULL;
    assert_int_equal(lt_group_open(backend, 0, 2, NULL, &group, NULL), 0);
    const lt_exchange_ops *exchange = group->ops;
    lt_group_close(group);
    const kt_matrix *const all[] = {&c->o, &c->gate_up[0], &c->down[0], &c->gate_up[1], &c->down[1], &c->qkv, &c->q_b};
    for (size_t i = 0; i < LT_COUNT(all); i++)
        kt_pack(backend, all[i]);
    uint64_t before = backend->kernels_launched;

    project(c, backend, &c->o, c->x, c->delta);
    add_norm(c, backend, c->delta, 0);
    run_experts(c, backend, exchange);
    add_norm(c, backend, c->s.combines ? c->combined : c->inner, 1);
    project(c, backend, &c->qkv, c->normed[1], c->low);
    project(c, backend, &c->head_weights, c->normed[1], c->weights);
    backend->ops->norm(backend, &(lt_norm_params){c->rows, c->s.low_rank, kt_at(c->low, 0), c->qkv.shape.rows,
                                                  kt_at(c->norm[2], 0), .eps = EPS});
    project(c, backend, &c->q_b, c->low, c->out);

    backend->device->fill(backend, kt_at(c->out, 0), 0, 0); /* ends the record */
    kernels_launched = backend->kernels_launched - before;
}

/* ---- Checks ---- */

typedef struct row_check {
    const layer_case *c;
    int32_t row;
    double bound;
} row_check;

static void read_row(const row_check *r, const kt_buffer *buffer, const void *data, double *values) {
    int32_t width = (int32_t)(buffer->count / r->c->rows);
    kt_dequantize((const float *)data + (size_t)r->row * width, width, values);
}

static void expect_near(const row_check *r, const char *what, const double *got, const double *want, int32_t count) {
    double error = 0;
    double size = 0;
    for (int32_t i = 0; i < count; i++) {
        error += (got[i] - want[i]) * (got[i] - want[i]);
        size += want[i] * want[i];
    }
    kt_expect(sqrt(error / size) <= r->bound, "%s of row %d is off by %g", what, r->row, sqrt(error / size));
}

/* Replaces `values` with the buffer's row, once that is found near them. */
static void expect_row(const row_check *r, const char *what, const kt_buffer *buffer, double *values) {
    static double got[2 * MAX_DIM];
    read_row(r, buffer, buffer->got, got);
    expect_near(r, what, got, values, (int32_t)(buffer->count / r->c->rows));
    read_row(r, buffer, buffer->got, values);
}

static void expect_norm(const row_check *r, int index, double *residual, const double *addend, double *normed) {
    for (int32_t i = 0; i < r->c->s.dim; i++)
        normed[i] = residual[i] += addend[i];
    kt_normalise(normed, r->c->s.dim, r->c->norm[index]->initial, EPS);
    expect_row(r, index ? "the second norm" : "the first norm", r->c->normed[index], normed);
}

/* The chosen experts have the best scores, near ties aside, and those are their weights. */
static void expect_routing(const row_check *r, double *x) {
    const layer_case *c = r->c;
    const int32_t *expert = (const int32_t *)c->expert->got + (size_t)r->row * c->top_k;
    double logit[MAX_ROUTED];
    double want[MAX_TOP_K] = {0};
    kt_multiply(&c->router, 0, false, false, x, logit);
    for (int32_t j = 0; j < c->top_k; j++)
        want[j] = j < c->s.chosen ? ROUTED_SCALE / (1 + exp(-logit[expert[j]])) : 1;
    double weakest = logit[expert[c->s.chosen - 1]];
    int32_t better = 0;
    for (int32_t e = 0; e < c->s.routed; e++)
        better += logit[e] > weakest + 0.05;
    kt_expect(better < c->s.chosen, "row %d passes over a better expert", r->row);
    expect_row(r, "the routing weights", c->weight, want);
}

static void expect_experts(const row_check *r, double *x, double *sum) {
    const layer_case *c = r->c;
    static double slots[MAX_TOP_K * MAX_DIM];
    static double want[MAX_DIM];
    static double one[MAX_DIM];
    double hidden[MAX_WIDTH];
    read_row(r, c->inner, c->inner->got, slots);
    for (int32_t j = 0; j < c->top_k; j++) {
        int32_t expert = ((const int32_t *)c->expert->got)[r->row * c->top_k + j];
        bool apart = expert >= c->down[0].shape.count;
        kt_multiply(&c->gate_up[apart], apart ? expert - c->s.routed : expert, true, false, x, hidden);
        kt_multiply(&c->down[apart], apart ? expert - c->s.routed : expert, false, false, hidden, one);
        for (int32_t i = 0; i < c->s.dim; i++) {
            want[i] = (j ? want[i] : 0) + one[i] * ((const float *)c->weight->got)[r->row * c->top_k + j];
            sum[i] = (j ? sum[i] : 0) + slots[j * c->s.dim + i];
        }
    }
    expect_near(r, "the experts' sum", sum, want, c->s.dim);
    if (c->s.combines)
        expect_row(r, "the combined sum", c->combined, sum);
}

static void check_row(const row_check *r) {
    const layer_case *c = r->c;
    static double x[MAX_DIM];
    static double y[2 * MAX_DIM];
    static double residual[MAX_DIM];
    read_row(r, c->residual, c->residual->initial, residual);
    read_row(r, c->x, c->x->initial, x);
    kt_multiply(&c->o, 0, false, false, x, y);
    for (int32_t i = 0; i < c->s.dim; i++)
        y[i] += ((const float *)c->bias->initial)[i];
    expect_row(r, "the output projection", c->delta, y);
    expect_norm(r, 0, residual, y, x);
    expect_routing(r, x);
    expect_experts(r, x, y);
    expect_norm(r, 1, residual, y, x);
    expect_row(r, "the residual", c->residual, residual);
    kt_multiply(&c->head_weights, 0, false, false, x, y);
    expect_row(r, "the second GEMM of one input", c->weights, y);
    kt_multiply(&c->qkv, 0, false, false, x, y);
    kt_normalise(y, c->s.low_rank, c->norm[2]->initial, EPS);
    expect_row(r, "the partly normalised projection", c->low, y);
    kt_multiply(&c->q_b, 0, true, false, y, x);
    expect_row(r, "the gated projection", c->out, x);
}

/* The most kernels that Hopper may launch with split-K, which leaves the top-k, `combine` and the norm after the
 * experts on their own. */
static uint64_t most_split_k_kernels(const layer_case *c) {
    enum { WITH_FUSED_MOE = 7 };
    if (c->s.dtype == LT_NVFP4) /* which split-K cannot read */
        return UINT64_MAX;
    bool has_fused_moe = c->s.expert_dtype != LT_BF16 && (c->s.dtype != LT_BF16 || !c->s.shared) &&
                         c->rows * c->top_k <= 12 * (c->s.routed + c->s.shared);
    return WITH_FUSED_MOE + c->s.combines + (has_fused_moe ? 0 : 3);
}

static void check(const void *context, const lt_backend *backend) {
    enum { GEMVS = 6 };
    const layer_case *c = context;
    for (int32_t row = 0; row < c->rows; row++)
        if (row != c->nan_row && row != c->padding_row)
            check_row(&(row_check){c, row, backend->is_gpu ? 1e-2 : 2e-5});
    if (c->padding_row >= 0)
        kt_expect(((const int32_t *)c->expert->got)[(size_t)c->padding_row * c->top_k] == -1,
                  "a padding row was routed");
    if (backend->device->describe(backend).sm90)
        kt_expect(c->rows <= LT_GEMV_MAX_DENSE_M ? kernels_launched == GEMVS
                                                 : kernels_launched <= most_split_k_kernels(c),
                  "it took %d kernels", (int)kernels_launched);
}

/* ---- Cases ---- */

static kt_matrix matrix(int32_t dtype, int32_t count, int32_t rows, int32_t cols) {
    return dtype == FINE ? kt_random_fine_matrix(count, rows, cols)
                         : kt_random_matrix((lt_dtype)dtype, count, rows, cols);
}

static void make_weights(layer_case *c) {
    const layer_shape s = c->s;
    bool apart = s.shared && s.dtype != s.expert_dtype;
    for (int32_t i = 0; i <= apart; i++) {
        int32_t count = i ? s.shared : s.routed + (apart ? 0 : s.shared);
        c->gate_up[i] = matrix(i ? s.dtype : s.expert_dtype, count, 2 * s.width, s.dim);
        c->gate_up[i].shape.limit = kt_limit(c->rows);
        c->down[i] = matrix(i ? s.dtype : s.expert_dtype, count, s.dim, s.width);
    }
    c->o = matrix(s.dtype, 1, s.dim, s.attention_dim);
    c->router = matrix(LT_BF16, 1, s.routed, s.dim);
    c->qkv = matrix(s.dtype, 1, s.low_rank + 576, s.dim);
    c->head_weights = matrix(LT_BF16, 1, HEAD_WEIGHTS, s.dim);
    c->q_b = matrix(s.dtype, 1, 2 * s.attention_dim, s.low_rank);
    c->bias = kt_vector(s.dim, -1, 1);
    for (size_t i = 0; i < LT_COUNT(c->norm); i++)
        c->norm[i] = kt_vector(s.dim, 0.5F, 1.5F);
}

/* With `bad_rows`, the second row is NaN and the last one is padding. */
static void run_case(layer_shape s, int32_t rows, bool bad_rows) {
    layer_case c = {s, rows, s.chosen + s.shared, bad_rows ? 1 : -1, .padding_row = bad_rows ? rows - 1 : -1};
    if (!kt_begin(s.dim > 1000 ? KT_LARGE : 0, "layer %d/%d %dx%d %d+%d of %d rows=%d%s", s.dtype, s.expert_dtype,
                  s.dim, s.width, s.chosen, s.shared, s.routed, rows, bad_rows ? " bad" : ""))
        return;
    make_weights(&c);
    size_t values = (size_t)rows * s.dim;
    c.x = kt_input((size_t)rows * s.attention_dim, KT_ACT);
    c.cache_row = kt_input(rows, sizeof(int32_t));
    for (int32_t row = 0; row < rows; row++) {
        if (row != c.nan_row && row != c.padding_row)
            kt_fill_rows(c.x, (int64_t)row * s.attention_dim, 1, 0, s.attention_dim);
        ((int32_t *)c.cache_row->initial)[row] = row == c.padding_row ? -1 : row;
    }
    c.residual = kt_output(values, sizeof(float));
    kt_fill_normal(c.residual->initial, values, 1);
    kt_buffer **const as_wide_as_the_residual[] = {&c.delta, &c.normed[0], &c.normed[1], &c.combined};
    for (size_t i = 0; i < LT_COUNT(as_wide_as_the_residual); i++)
        *as_wide_as_the_residual[i] = kt_output(values, KT_ACT);
    c.expert = kt_output((size_t)rows * c.top_k, sizeof(int32_t));
    c.weight = kt_output((size_t)rows * c.top_k, sizeof(float));
    c.count = kt_output(s.routed + s.shared, sizeof(int32_t));
    c.slots = kt_output((size_t)(s.routed + s.shared) * rows, sizeof(int32_t));
    c.inner = kt_output(values * c.top_k, KT_ACT);
    c.low = kt_output((size_t)rows * c.qkv.shape.rows, KT_ACT);
    c.weights = kt_output((size_t)rows * HEAD_WEIGHTS, sizeof(float));
    c.out = kt_output((size_t)rows * s.attention_dim, KT_ACT);
    kt_run(queue, check, &c);
}

static void every_type(void) {
    static const layer_shape shapes[] = {{LT_BF16, LT_BF16, 320, 128, 128, 192, 6, 2, 0, false},
                                         {LT_FP8, LT_FP8, 384, 256, 256, 128, 16, 4, 1, false},
                                         {LT_FP8, LT_MXFP4, 256, 128, 384, 256, 70, 6, 1, true},
                                         {LT_NVFP4, LT_NVFP4, 384, 128, 128, 128, 8, 3, 2, false},
                                         {FINE, LT_MXFP4, 256, 256, 128, 128, 260, 6, 1, false},
                                         {LT_BF16, LT_NVFP4, 256, 128, 128, 128, 8, 2, 1, true}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        for (int32_t rows = 1; rows <= MAX_ROWS; rows += rows < 5 ? 1 : rows - 1)
            run_case(shapes[i], rows, false);
        run_case(shapes[i], 4, true);
        run_case(shapes[i], 8, true);
        run_case(shapes[i], MAX_ROWS, true);
    }
}

/* One rank of eight of R1, V2-Lite, and one of four of V4-Flash, each with fewer experts. */
static void published_widths(void) {
    static const layer_shape shapes[] = {{LT_FP8, LT_FP8, 7168, 2048, 256, 1536, 24, 8, 1, false},
                                         {LT_FP8, LT_FP8, 2048, 2048, 1408, 512, 12, 6, 2, false},
                                         {LT_FP8, LT_MXFP4, 4096, 2048, 512, 1024, 16, 6, 1, true}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        run_case(shapes[i], 1, false);
        run_case(shapes[i], 4, true);
        run_case(shapes[i], 5, true);
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS,
                            .matrix_cols = MAX_DIM,
                            .gated_rows = MAX_DIM,
                            .experts = MAX_ROUTED,
                            .top_k = MAX_TOP_K,
                            .hidden_dim = MAX_DIM,
                            .expert_dim = MAX_WIDTH});
    const struct CMUnitTest tests[] = {KT_TESTS(every_type), KT_TESTS(published_widths)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
