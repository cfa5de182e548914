/* The masked grouped product, with weights of every type. */
#include "tests/kernels/values.h"

enum { MAX_ROWS = 1500, MAX_COLS = 7168, MAX_EXPERTS = 160 };

typedef struct shape {
    int32_t outputs, cols; /* of each matrix */
    bool gated;
} shape;

typedef struct load {
    const char *name;
    int32_t max_rows, experts;
    int32_t count[MAX_EXPERTS];
} load;

typedef struct grouped_case {
    shape s;
    const load *l;
    bool rounded; /* the rows are rounded beforehand, as V4's own code would round them */
    int32_t width;
    int32_t expert; /* the one being checked */
    kt_matrix weight;
    kt_buffer *count, *x, *out;
} grouped_case;

static void queue(const void *context, lt_backend *backend) {
    const grouped_case *c = context;
    kt_pack(backend, &c->weight);
    backend->ops->grouped(backend, &(lt_grouped_params){
                                       .max_rows = c->l->max_rows,
                                       .count = kt_at(c->count, 0),
                                       .weight = kt_device_matrix(&c->weight),
                                       .gated = c->s.gated,
                                       .x = kt_at(c->x, 0),
                                       .out = kt_at(c->out, 0),
                                   });
}

static void formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const grouped_case *c = context;
    (void)part;
    static double x[MAX_COLS];
    kt_dequantize((float *)c->x->initial + ((size_t)c->expert * c->l->max_rows + row) * c->s.cols, c->s.cols, x);
    kt_multiply(&c->weight, c->expert, c->s.gated, kt_rounds(backend, c->weight.shape.dtype), x, want);
}

/* An expert may have one row, so the bound on the whole is that on a row. */
static kt_bound bound(const grouped_case *c, const lt_backend *backend) {
    bool fp8 = kt_takes_fp8(c->weight.shape.dtype);
    if (!backend->is_gpu)
        return KT_FLOAT_BOUND;
    if (c->rounded && backend->options.activations != LT_ACTIVATIONS_FP8)
        return KT_BF16_BOUND;
    /* Both sides round, but may break a tie differently. */
    if (fp8 && backend->options.activations == LT_ACTIVATIONS_FP8)
        return (kt_bound){3e-2, 3e-2};
    if (fp8 && backend->options.activations == LT_ACTIVATIONS_AUTO && c->l->max_rows > 32)
        return (kt_bound){c->s.gated ? 1.2e-1 : 8e-2, 8e-2};
    return KT_BF16_BOUND;
}

static void check(const void *context, const lt_backend *backend) {
    grouped_case c = *(const grouped_case *)context;
    for (c.expert = 0; c.expert < c.l->experts; c.expert++) {
        if (c.l->count[c.expert] == 0)
            continue;
        kt_check_rows(&c, backend,
                      &(kt_rows){
                          .what = "out",
                          .buffer = c.out,
                          .rows = c.l->count[c.expert],
                          .width = c.width,
                          .first = (int64_t)c.expert * c.l->max_rows * c.width,
                          .stride = c.width,
                          .formula = formula,
                          .formula_cost = (int64_t)c.l->experts * c.s.outputs * c.s.cols,
                          .bound = bound(&c, backend),
                      });
    }
}

/* The blocks of a row also get sizes up to 64 times apart. */
static void round_beforehand(float *x, size_t count) {
    for (size_t first = 0; first < count; first += LT_SCALE_BLOCK) {
        double block[LT_SCALE_BLOCK], size = 1.0 / (1 << kt_below(7));
        kt_dequantize(x + first, LT_SCALE_BLOCK, block);
        kt_round_binary_group(block, LT_SCALE_BLOCK);
        for (size_t i = 0; i < LT_SCALE_BLOCK; i++)
            x[first + i] = (float)(block[i] * size);
    }
}

/* Rows past the counts hold junk and must stay unwritten. A graph first runs with other counts. */
static void run_case(shape s, const load *l, lt_dtype dtype, bool rounded) {
    unsigned flags = ((int64_t)s.outputs * s.cols > 1000000 ? KT_LARGE : 0) | kt_rounding_flag(dtype);
    if (!kt_begin(flags, "grouped %s %dx%d%s %s", kt_dtype_name(dtype), s.outputs, s.cols, s.gated ? " gated" : "",
                  l->name))
        return;
    grouped_case c = {.s = s, .l = l, .rounded = rounded, .width = s.outputs / (s.gated ? 2 : 1)};
    c.weight = kt_random_matrix(dtype, l->experts, s.outputs, s.cols);
    c.weight.shape.limit = kt_limit(l->max_rows);
    c.count = kt_input(l->experts, sizeof(int32_t));
    c.count->decoy = kt_allocate(l->experts, sizeof(int32_t));
    c.x = kt_input((size_t)l->experts * l->max_rows * s.cols, KT_ACT);
    c.out = kt_output((size_t)l->experts * l->max_rows * c.width, KT_ACT);
    for (int32_t e = 0; e < l->experts; e++) {
        int64_t first = (int64_t)e * l->max_rows;
        int32_t count = l->count[e];
        ((int32_t *)c.count->initial)[e] = count;
        ((int32_t *)c.count->decoy)[e] = l->max_rows - count;
        kt_fill_rows(c.x, first * s.cols, count, s.cols, s.cols);
        if (rounded)
            round_beforehand((float *)c.x->initial + first * s.cols, (size_t)count * s.cols);
        kt_junk(c.x, (first + count) * s.cols, (size_t)(l->max_rows - count) * s.cols);
        kt_writable(c.out, first * c.width, (size_t)count * c.width);
    }
    kt_run(queue, check, &c);
}

static void run_type(shape s, const load *l, lt_dtype dtype) {
    run_case(s, l, dtype, false);
}

static void run(shape s, const load *l) {
    for (lt_dtype dtype = LT_BF16; dtype <= (s.cols % LT_MXFP4_GROUP ? LT_NVFP4 : LT_MXFP4); dtype++)
        run_type(s, l, dtype);
}

static const shape plain = {256, 384, false};
static const shape gated = {512, 256, true};
static const load every_count = {"every count", 256, 11, {0, 1, 15, 16, 17, 33, 64, 65, 128, 129, 256}};
static const load few_rows = {"few rows", 40, 6, {33, 0, 40, 1, 17, 0}};

static void counts(void) {
    const load *loads[] = {
        &every_count,
        &few_rows,
        &(load){"one row", 1, 5, {1, 0, 0, 1, 1}},
        &(load){"up to 16", 16, 4, {15, 16, 0, 4}},
        &(load){"up to 32", 32, 3, {32, 9, 17}},
        &(load){"up to 96", 96, 3, {96, 81, 49}},
        &(load){"empty", 24, 3, {0}},
    };
    for (size_t i = 0; i < LT_COUNT(loads); i++) {
        run(plain, loads[i]);
        run(gated, loads[i]);
    }
}

static void skewed(void) {
    run((shape){256, 128, true}, &(load){"one busy expert", MAX_ROWS, 4, {2, 0, MAX_ROWS, 301}});
    load many = {"many experts", 20, MAX_EXPERTS, {0}};
    for (int32_t e = 0; e < MAX_EXPERTS; e++)
        many.count[e] = e % 3 == 1 ? 0 : e * e % 21;
    run((shape){128, 128, false}, &many);
}

static void ragged_shapes(void) {
    run((shape){384, 1408, false}, &few_rows);
    run((shape){768, 96, true}, &few_rows);
    run((shape){200, 208, false}, &few_rows);
    run((shape){328, 144, false}, &every_count);
}

/* With these, W4A4's rounded rows do not fit in a GPU's workspace all at once. */
static void several_batches(void) {
    load l = {"several batches", 256, 9, {3, 256, 0, 70, 1, 0, 130, 256, 17}};
    run_type((shape){256, MAX_COLS, true}, &l, LT_NVFP4);
}

static void published_shapes(void) {
    static const load skew = {"skewed", 144, 4, {4, 0, 130, 17}};
    for (lt_dtype dtype = LT_FP8; dtype <= LT_MXFP4; dtype++) {
        run_type((shape){4096, MAX_COLS, true}, &skew, dtype);
        run_type((shape){MAX_COLS, 2048, false}, &skew, dtype);
    }
    run((shape){2816, 2048, true}, &few_rows);
    run((shape){2048, 1408, false}, &every_count);
}

/* One scale for a row, and sums that stay in the tensor cores, must not add to the error of the model's rounding. */
static void long_sums_of_rounded_rows(void) {
    static const load l = {"rounded rows", 200, 4, {200, 30, 64, 90}};
    run_case((shape){256, 1152, false}, &l, LT_MXFP4, true);
    run_case((shape){256, MAX_COLS, false}, &l, LT_MXFP4, true);
    run_case((shape){512, MAX_COLS, true}, &l, LT_MXFP4, true);
}

int main(int argc, char **argv) {
    kt_start(argc, argv, (lt_op_limits){.rows = MAX_ROWS, .matrix_cols = MAX_COLS, .hidden_dim = MAX_COLS});
    const struct CMUnitTest tests[] = {
        KT_TESTS(counts),          KT_TESTS(skewed),           KT_TESTS(ragged_shapes),
        KT_TESTS(several_batches), KT_TESTS(published_shapes), KT_TESTS(long_sums_of_rounded_rows),
    };
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
