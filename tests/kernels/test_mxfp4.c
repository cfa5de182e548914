/* MXFP4: making weights, the exactness of widening them, and dense products. test_experts and test_grouped have more.
 */
#include <math.h>

#include "tests/kernels/linear_case.h"

enum { MAX_COLS = 512, MAX_ROWS = 600 };

/* The weights' order is private, so they are read back through grouped products with rows of the identity, which FP8
 * holds exactly. How many rows are taken at a time decides the kernel. */
typedef struct weights_case {
    kt_matrix matrix;
    int32_t at_a_time;
    bool random;
    kt_buffer *count, *x, *out; /* out is [cols][rows] */
} weights_case;

static const float deviation = 0.02F;

static weights_case new_case(int32_t rows, int32_t cols, int32_t at_a_time) {
    weights_case c = {.matrix = kt_random_matrix(LT_MXFP4, 1, rows, cols), .at_a_time = at_a_time};
    c.matrix.data = kt_output(c.matrix.data->count, 1); /* so that the guard zones are checked */
    c.matrix.scales = kt_output(c.matrix.scales->count, sizeof(float));
    c.count = kt_input(1, sizeof(int32_t));
    *(int32_t *)c.count->initial = at_a_time;
    c.x = kt_input((size_t)cols * cols, KT_ACT);
    for (size_t i = 0; i < c.x->count; i++)
        ((float *)c.x->initial)[i] = i % (cols + 1) == 0 ? 1 : 0;
    c.out = kt_output((size_t)cols * rows, KT_ACT);
    return c;
}

static void queue(const void *context, lt_backend *backend) {
    const weights_case *c = context;
    lt_matrix m = kt_device_matrix(&c->matrix);
    if (c->random)
        backend->ops->randomise(backend, &(lt_randomise_params){m, 7, deviation});
    else
        kt_pack(backend, &c->matrix);
    for (size_t first = 0; first < (size_t)m.cols; first += c->at_a_time)
        backend->ops->grouped(backend,
                              &(lt_grouped_params){c->at_a_time, kt_at(c->count, 0), m, false,
                                                   kt_at(c->x, first * m.cols), kt_at(c->out, first * m.rows)});
}

static void check_weights(const void *context, const lt_backend *backend) {
    const weights_case *c = context;
    (void)backend;
    lt_matrix m = c->matrix.shape;
    for (int32_t row = 0; row < m.rows; row++) {
        for (int32_t col = 0; col < m.cols; col++) {
            double want = kt_fp4_weight(&c->matrix, 0, row, col);
            double got = ((float *)c->out->got)[col * m.rows + row];
            kt_expect(fabs(got - want) <= 1e-6 * fabs(want), "weight [%d][%d] is %g for %g", row, col, got, want);
        }
    }
}

static void pack(void) {
    static const int32_t sizes[][3] = {{128, 128, 8}, {584, 96, 16}, {136, 288, 48}, {256, 384, 96}};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        if (!kt_begin(KT_ROUNDS, "pack %dx%d", sizes[i][0], sizes[i][1]))
            continue;
        weights_case c = new_case(sizes[i][0], sizes[i][1], sizes[i][2]);
        kt_run(queue, check_weights, &c);
    }
}

/* FP8 holds scales up to 26 powers of two apart in one product. The first of four bands stays narrow. */
static void run_spread(int32_t top, int32_t spread, int32_t at_a_time) {
    enum { ROWS = 512, COLS = 256, BAND_GROUPS = 128 * COLS / 32 };
    if (!kt_begin(KT_ROUNDS, "scales from 2^%d down by %d, %d rows", top, spread, at_a_time))
        return;
    weights_case c = new_case(ROWS, COLS, at_a_time);
    for (size_t i = BAND_GROUPS; i < c.matrix.group_scales->count; i++)
        ((uint8_t *)c.matrix.group_scales->initial)[i] = 127 + top - kt_below(spread + 1);
    kt_run(queue, check_weights, &c);
}

static void scales_of_any_spread_are_exact(void) {
    static const int32_t ranges[][2] = {{-5, 0}, {-5, 26}, {-5, 27}, {20, 54}, {0, 100}, {100, 30}, {-90, 10}};
    for (size_t i = 0; i < LT_COUNT(ranges); i++)
        for (int32_t at_a_time = 4; at_a_time <= 256; at_a_time *= 8)
            run_spread(ranges[i][0], ranges[i][1], at_a_time);
}

static void check_random(const void *context, const lt_backend *backend) {
    const weights_case *c = context;
    (void)backend;
    const float *weights = c->out->got;
    size_t count = c->out->count;
    const size_t lags[] = {0, 1, c->matrix.shape.rows, (size_t)c->matrix.shape.rows * 16};
    for (size_t i = 0; i < LT_COUNT(lags); i++) {
        double correlation = 0;
        for (size_t j = 0; j < count; j++)
            correlation += weights[j] * weights[(j + lags[i]) % count] / (deviation * deviation) / (double)count;
        kt_expect(fabs(correlation - (lags[i] == 0)) < 0.04, "values %zu apart have a correlation of %g", lags[i],
                  correlation);
    }
}

static void randomise(void) {
    if (!kt_begin(0, "randomise"))
        return;
    weights_case c = new_case(392, 416, 32);
    c.random = true;
    kt_run(queue, check_random, &c);
}

static void dense_products(void) {
    static const kt_linear_shape shapes[] = {
        {.outputs = 200, .cols = 480, .gap = 24},
        {.outputs = 256, .cols = 256, .gated = true},
        {.outputs = 77, .cols = 96, .bias = true, .out_f32 = true},
    };
    static const int32_t rows[] = {1, 16, 40, 131};
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        for (size_t j = 0; j < LT_COUNT(rows); j++)
            kt_linear_case(shapes[i], LT_MXFP4, rows[j], 0, 0);
}

int main(int argc, char **argv) {
    kt_start(argc, argv, (lt_op_limits){.rows = MAX_ROWS, .matrix_cols = MAX_COLS, .hidden_dim = MAX_COLS});
    const struct CMUnitTest tests[] = {
        KT_TESTS(pack),
        KT_TESTS(scales_of_any_spread_are_exact),
        KT_TESTS(randomise),
        KT_TESTS(dense_products),
    };
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
