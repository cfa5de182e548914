#include "tests/kernels/linear_case.h"

typedef struct linear_case {
    lt_linear_params p;
    kt_matrix weight;
    kt_buffer *x, *bias, *out;
    int32_t width, junk_row, junk_rows;
} linear_case;

static void queue(const void *context, lt_backend *backend) {
    const linear_case *c = context;
    lt_linear_params p = c->p;
    p.weight = kt_device_matrix(&c->weight);
    p.bias = kt_at(c->bias, 0);
    p.x = kt_at(c->x, 0);
    p.out = kt_at(c->out, 0);
    kt_pack(backend, &c->weight);
    backend->ops->linear(backend, &p);
}

static bool may_round_to_fp8(const linear_case *c) {
    return kt_takes_fp8(c->weight.shape.dtype) && c->weight.shape.count == 1;
}

static void formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const linear_case *c = context;
    static double x[KT_MAX_COLS];
    kt_dequantize((float *)c->x->initial + row * c->p.x_stride + head * c->p.x_matrix_stride, c->weight.shape.cols, x);
    bool round = c->weight.shape.count == 1 && kt_rounds(backend, c->weight.shape.dtype);
    kt_multiply(&c->weight, head, c->p.gated, round, x, want);
    for (int32_t i = 0; c->bias && i < c->width; i++)
        want[i] += ((float *)c->bias->initial)[i];
}

static kt_bound bound(const linear_case *c, const lt_backend *backend) {
    if (!backend->is_gpu)
        return KT_FLOAT_BOUND;
    /* Both sides round, but may break a tie differently. */
    if (may_round_to_fp8(c) && backend->options.activations == LT_ACTIVATIONS_FP8)
        return (kt_bound){3e-2, 1.2e-2};
    if (may_round_to_fp8(c) && backend->options.activations == LT_ACTIVATIONS_AUTO && c->p.rows > 64 &&
        !lt_has_fine_scales(&c->weight.shape))
        return c->p.gated ? (kt_bound){8e-2, 5e-2} : (kt_bound){5e-2, 3.5e-2};
    return c->p.gated ? (kt_bound){1.2e-2, 6e-3} : KT_BF16_BOUND;
}

static void check(const void *context, const lt_backend *backend) {
    const linear_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){
                      .what = "out",
                      .buffer = c->out,
                      .rows = c->p.rows,
                      .parts = c->weight.shape.count,
                      .width = c->width,
                      .stride = c->p.out_stride,
                      .part_stride = c->p.out_matrix_stride,
                      .formula = formula,
                      .formula_cost = (int64_t)c->weight.shape.rows * c->weight.shape.cols,
                      .junk_row = c->junk_row,
                      .junk_rows = c->junk_rows,
                      .bound = bound(c, backend),
                  });
}

void kt_linear_case(kt_linear_shape s, lt_dtype dtype, int32_t rows, int32_t junk_row, int32_t junk_rows) {
    int32_t count = LT_MAX(s.heads, 1);
    int64_t weights = (int64_t)count * s.outputs * s.cols;
    unsigned flags = (weights > 2000000 || weights * rows > 150000000 ? KT_LARGE : 0) | kt_rounding_flag(dtype);
    if (!kt_begin(flags, "linear %s %dx%dx%d rows=%d gap=%d%s%s%s%s", s.fine ? "fine fp8" : kt_dtype_name(dtype), count,
                  s.outputs, s.cols, rows, s.gap, s.gated ? " gated" : "", s.bias ? " bias" : "",
                  s.out_f32 ? " f32" : "", junk_rows ? " junk" : ""))
        return;
    linear_case c = {.width = s.outputs / (s.gated ? 2 : 1), .junk_row = junk_row, .junk_rows = junk_rows};
    c.p = (lt_linear_params){
        .rows = rows,
        .gated = s.gated,
        .x_stride = count * (s.cols + s.gap),
        .x_matrix_stride = s.heads ? s.cols + s.gap : 0,
        .out_stride = count * (c.width + s.gap),
        .out_matrix_stride = s.heads ? c.width + s.gap : 0,
        .out_f32 = s.out_f32,
    };
    c.weight =
        s.fine ? kt_random_fine_matrix(count, s.outputs, s.cols) : kt_random_matrix(dtype, count, s.outputs, s.cols);
    c.weight.shape.limit = kt_limit(rows);
    c.bias = s.bias ? kt_vector(s.outputs, -1, 1) : NULL;
    c.x = kt_input(rows * c.p.x_stride, KT_ACT);
    c.out = kt_output(rows * c.p.out_stride, s.out_f32 ? sizeof(float) : KT_ACT);
    for (int32_t row = 0; row < rows; row++) {
        if (row >= junk_row && row < junk_row + junk_rows)
            kt_junk(c.x, row * c.p.x_stride, c.p.x_stride);
        else
            kt_fill_rows(c.x, row * c.p.x_stride, count, s.cols + s.gap, s.cols);
    }
    for (size_t i = 0; i < (size_t)rows * count; i++)
        kt_writable(c.out, i * (c.width + s.gap), c.width);
    kt_run(queue, check, &c);
}
