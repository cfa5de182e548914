/* MXFP4: making weights, the exactness of dequantising them, and dense GEMMs. test_experts has the grouped ones. */
#include <math.h>
#include <string.h>

#include "tests/kernels/linear_case.h"

enum { MAX_COLS = 1024, MAX_WIDTH = 7168, MAX_ROWS = 600 };

/* The weights' order is private, so they are read back through GEMMs with rows of the identity, which FP8 holds
 * exactly. How many rows are taken at a time decides the kernel.
 *
 * Some kernels run only in `experts`. There the matrix is the down projection of a lone expert, whose gate_up hands x
 * on unchanged: every gate is 32, where silu is the identity in float32, and each up row takes 1/32 of one channel. */
typedef struct weights_case {
    kt_matrix matrix, gate_up;
    int32_t tokens, at_a_time, channels; /* the last is the width of x */
    bool random;
    kt_buffer *x, *out; /* out is [tokens][rows] */
    kt_buffer *expert, *weight, *count, *slots;
    int32_t hidden_shift; /* an expert's hidden rows are so many powers of two below 1 */
} weights_case;

static const float deviation = 0.02F;

/* Hidden channel j is channel j % (channels - 1) of x, whose last channel is the constant that opens the gates. */
static void add_expert(weights_case *c) {
    enum { ONE = 2, UNIT_SCALE = 127 };
    size_t width = c->matrix.shape.cols, channels = c->channels;
    c->gate_up = kt_random_matrix(LT_MXFP4, 1, 2 * c->matrix.shape.cols, c->channels);
    uint8_t *codes = memset(c->gate_up.codes->initial, 0, width * channels), *scales = c->gate_up.group_scales->initial;
    memset(scales, UNIT_SCALE + 5, width * channels / 32);
    memset(scales + width * channels / 32, UNIT_SCALE - 5, width * channels / 32);
    for (size_t row = 0; row < 2 * width; row++) {
        size_t col = row < width ? channels - 1 : (row - width) % (channels - 1);
        codes[(row * channels + col) / 2] = ONE << col % 2 * 4;
    }
    for (int32_t token = 0; token < c->tokens; token++)
        ((float *)c->x->initial)[(token + 1) * channels - 1] = 1;

    c->weight = kt_vector(c->at_a_time, 1, 1);
    c->expert = kt_input(c->at_a_time, sizeof(int32_t));
    c->slots = kt_input(c->at_a_time, sizeof(int32_t));
    c->count = kt_input(1, sizeof(int32_t));
    *(int32_t *)c->count->initial = c->at_a_time;
    for (int32_t slot = 0; slot < c->at_a_time; slot++) {
        ((int32_t *)c->expert->initial)[slot] = 0;
        ((int32_t *)c->slots->initial)[slot] = slot;
    }
}

static weights_case new_case(int32_t rows, int32_t cols, int32_t tokens, int32_t at_a_time, bool as_expert) {
    weights_case c = {kt_random_matrix(LT_MXFP4, 1, rows, cols), .tokens = tokens, .at_a_time = at_a_time,
                      .channels = as_expert ? rows : cols};
    c.matrix.data = kt_output(c.matrix.data->count, 1); /* so that the guard zones are checked */
    c.matrix.scales = kt_output(c.matrix.scales->count, sizeof(float));
    c.x = kt_input((size_t)tokens * c.channels, KT_ACT);
    for (size_t i = 0; i < c.x->count; i++)
        ((float *)c.x->initial)[i] = i % (c.channels + 1) == 0 ? 1 : 0;
    c.out = kt_output((size_t)tokens * rows, KT_ACT);
    if (as_expert)
        add_expert(&c);
    return c;
}

static void queue(const void *context, lt_backend *backend) {
    const weights_case *c = context;
    lt_matrix m = kt_device_matrix(&c->matrix);
    if (c->random)
        backend->ops->randomise(backend, &(lt_randomise_params){m, 7, deviation});
    else
        kt_pack(backend, &c->matrix);
    kt_pack(backend, &c->gate_up);
    lt_routing routing = {
        1, 1, kt_at(c->expert, 0), kt_at(c->weight, 0), kt_at(c->count, 0), .slots = kt_at(c->slots, 0)};
    for (size_t first = 0; first < (size_t)c->tokens; first += c->at_a_time) {
        void *x = kt_at(c->x, first * c->channels), *out = kt_at(c->out, first * m.rows);
        if (c->expert)
            backend->ops->experts(
                backend, &(lt_experts_params){c->at_a_time, x, routing, kt_device_matrix(&c->gate_up), m, .out = out});
        else
            backend->ops->linear(backend, &(lt_linear_params){c->at_a_time, m, .x = x, .x_stride = m.cols, .out = out,
                                                              .out_stride = m.rows});
    }
}

static void check_weights(const void *context, const lt_backend *backend) {
    const weights_case *c = context;
    (void)backend;
    lt_matrix m = c->matrix.shape;
    for (int32_t row = 0; row < m.rows; row++) {
        for (int32_t col = 0; col < m.cols; col++) {
            double want = ldexp(kt_fp4_weight(&c->matrix, 0, row, col), -c->hidden_shift);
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
        weights_case c = new_case(sizes[i][0], sizes[i][1], sizes[i][1], sizes[i][2], false);
        kt_run(queue, check_weights, &c);
    }
}

/* FP8 holds scales up to 26 powers of two apart in one wgmma. The first of four block rows stays narrow. */
static void run_spread(int32_t top, int32_t spread, int32_t at_a_time, bool as_expert) {
    enum { ROWS = 512, COLS = 256, BLOCK_ROW_GROUPS = 128 * COLS / 32 };
    if (!kt_begin(KT_ROUNDS, "scales from 2^%d down by %d, %d rows%s", top, spread, at_a_time,
                  as_expert ? ", expert" : ""))
        return;
    weights_case c = new_case(ROWS, COLS, COLS, at_a_time, as_expert);
    for (size_t i = BLOCK_ROW_GROUPS; i < c.matrix.group_scales->count; i++)
        ((uint8_t *)c.matrix.group_scales->initial)[i] = 127 + top - kt_below(spread + 1);
    kt_run(queue, check_weights, &c);
}

static void tiny_hidden_rows_are_exact(void) {
    enum { ROWS = 256, COLS = 128, SHIFT = 30 };
    for (int32_t at_a_time = 1; at_a_time <= 16; at_a_time *= 4) {
        if (!kt_begin(0, "tiny hidden rows, %d at a time", at_a_time))
            continue;
        weights_case c = new_case(ROWS, COLS, COLS, at_a_time, true);
        const kt_buffer *scales = c.gate_up.group_scales;
        for (size_t i = scales->count / 2; i < scales->count; i++)
            ((uint8_t *)scales->initial)[i] -= SHIFT;
        c.hidden_shift = SHIFT;
        kt_run(queue, check_weights, &c);
    }
}

static void scales_of_any_spread_are_exact(void) {
    static const int32_t ranges[][2] = {{-5, 0}, {-5, 26}, {-5, 27}, {20, 54}, {0, 100}, {100, 30}, {-90, 10}};
    for (size_t i = 0; i < LT_COUNT(ranges); i++)
        for (int32_t at_a_time = 4; at_a_time <= 256; at_a_time *= 8)
            for (int32_t as_expert = 0; as_expert < 2; as_expert++)
                run_spread(ranges[i][0], ranges[i][1], at_a_time, as_expert);
}

static void long_sum(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const weights_case *c = context;
    (void)backend, (void)part;
    static double hidden[MAX_WIDTH];
    for (int32_t j = 0; j < c->matrix.shape.cols; j++)
        hidden[j] = ((float *)c->x->initial)[row * c->channels + j % (c->channels - 1)];
    kt_multiply(&c->matrix, 0, false, false, hidden, want);
}

static void check_long_sums(const void *context, const lt_backend *backend) {
    const weights_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){.what = "out",
                             .buffer = c->out,
                             .rows = c->tokens,
                             .width = c->channels,
                             .stride = c->channels,
                             .formula = long_sum,
                             .formula_cost = (int64_t)c->channels * c->matrix.shape.cols,
                             .bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND});
}

/* One scale for a token, and sums that stay in the tensor cores, must not add to the error of V4's own rounding. So x
 * is rounded that way beforehand, in blocks whose sizes lie up to 64 times apart. */
static void long_sums_of_rounded_rows(void) {
    enum { HIDDEN = 256, TOKENS = 200 };
    for (int32_t width = 1152; width <= MAX_WIDTH; width += MAX_WIDTH - 1152) {
        if (!kt_begin(width == MAX_WIDTH ? KT_LARGE : 0, "sums of %d rounded values", width))
            continue;
        weights_case c = new_case(HIDDEN, width, TOKENS, TOKENS, true);
        for (float *x = c.x->initial; x < (float *)c.x->initial + c.x->count; x += LT_SCALE_BLOCK) {
            float values[LT_SCALE_BLOCK];
            double block[LT_SCALE_BLOCK], size = 1.0 / (1 << kt_below(7));
            kt_fill_normal(values, LT_SCALE_BLOCK, 1);
            kt_dequantize(values, LT_SCALE_BLOCK, block);
            kt_round_binary_group(block, LT_SCALE_BLOCK);
            for (int32_t i = 0; i < LT_SCALE_BLOCK; i++)
                if ((x + i - (float *)c.x->initial) % HIDDEN != HIDDEN - 1)
                    x[i] = (float)(block[i] * size);
        }
        kt_run(queue, check_long_sums, &c);
    }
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
    weights_case c = new_case(392, 416, 416, 32, false);
    c.random = true;
    kt_run(queue, check_random, &c);
}

static void dense_gemms(void) {
    static const kt_linear_shape shapes[] = {
        {.outputs = 200, .cols = 480, .gap = 24},
        {.outputs = 256, .cols = 256, .gated = true},
        {.outputs = 1792, .cols = 1024},
        {.outputs = 77, .cols = 96, .bias = true, .out_f32 = true},
    };
    static const int32_t rows[] = {1, 16, 40, 131};
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        for (size_t j = 0; j < LT_COUNT(rows); j++)
            kt_linear_case(shapes[i], LT_MXFP4, rows[j], 0, 0);
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS,
                            .matrix_cols = MAX_COLS,
                            .experts = 1,
                            .top_k = 1,
                            .hidden_dim = MAX_COLS,
                            .expert_dim = MAX_WIDTH});
    const struct CMUnitTest tests[] = {
        KT_TESTS(pack),
        KT_TESTS(scales_of_any_spread_are_exact),
        KT_TESTS(tiny_hidden_rows_are_exact),
        KT_TESTS(long_sums_of_rounded_rows),
        KT_TESTS(randomise),
        KT_TESTS(dense_gemms),
    };
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
