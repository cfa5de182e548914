#include "tests/kernels/experts_case.h"

#include <string.h>

typedef struct experts_case {
    kt_experts_shape s;
    int32_t rows, real_rows, top_k, junk_row, junk_rows;
    kt_matrix gate_up[2], down[2]; /* the second ones are the shared experts' own */
    kt_buffer *x, *expert, *weight, *count, *slots, *out;
} experts_case;

static void queue(const void *context, lt_backend *backend) {
    const experts_case *c = context;
    for (int32_t i = 0; i < 2; i++) {
        kt_pack(backend, &c->gate_up[i]);
        kt_pack(backend, &c->down[i]);
    }
    backend->ops->experts(backend,
                          &(lt_experts_params){
                              .rows = c->rows,
                              .x = kt_at(c->x, 0),
                              .routing = {c->s.routed + c->s.shared, c->top_k, kt_at(c->expert, 0), kt_at(c->weight, 0),
                                          kt_at(c->count, 0), kt_at(c->slots, 0), c->s.shared},
                              .gate_up = kt_device_matrix(&c->gate_up[0]),
                              .down = kt_device_matrix(&c->down[0]),
                              .out = kt_at(c->out, 0),
                              .shared_gate_up = kt_device_matrix(&c->gate_up[1]),
                              .shared_down = kt_device_matrix(&c->down[1]),
                          });
}

static void formula(const void *context, const lt_backend *backend, int32_t row, int32_t choice, double *want) {
    const experts_case *c = context;
    int32_t slot = row * c->top_k + choice;
    int32_t expert = ((int32_t *)c->expert->initial)[slot];
    bool apart = expert >= c->down[0].shape.count;
    int32_t index = apart ? expert - c->s.routed : expert;
    bool round = kt_rounds(backend, c->down[apart].shape.dtype);
    double x[KT_MAX_HIDDEN];
    double hidden[KT_MAX_WIDTH];
    kt_dequantize((float *)c->x->initial + row * c->s.hidden, c->s.hidden, x);
    kt_multiply(&c->gate_up[apart], index, true, round, x, hidden);
    kt_multiply(&c->down[apart], index, false, round, hidden, want);
    for (int32_t i = 0; i < c->s.hidden; i++)
        want[i] *= ((float *)c->weight->initial)[slot];
}

/* Where both sides round the hidden row, a value near a tie may still fall either way. In NVFP4 that can
 * change it by half, and a GPU's BF16 gate and up values bring many near one; not rounding at all is off by 0.1. */
static kt_bound bound(const experts_case *c, const lt_backend *backend) {
    if (backend->options.activations == LT_ACTIVATIONS_NVFP4)
        return backend->is_gpu ? (kt_bound){4e-1, 6e-2} : (kt_bound){1e-1, 5e-3};
    if (backend->options.activations == LT_ACTIVATIONS_FP8)
        return backend->is_gpu ? (kt_bound){8e-2, 3e-2} : (kt_bound){2e-2, 2e-3};
    if (!backend->is_gpu)
        return KT_FLOAT_BOUND;
    bool fp8 = kt_takes_fp8(c->s.dtype) || kt_takes_fp8(c->s.shared_dtype);
    if (fp8 && backend->options.activations == LT_ACTIVATIONS_AUTO && c->rows > 64)
        return (kt_bound){1.2e-1, 6e-2};
    return (kt_bound){1.5e-2, 6e-3};
}

static void check(const void *context, const lt_backend *backend) {
    const experts_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){
                      .what = "out",
                      .buffer = c->out,
                      .rows = c->real_rows,
                      .parts = c->top_k,
                      .width = c->s.hidden,
                      .stride = c->top_k * c->s.hidden,
                      .part_stride = c->s.hidden,
                      .formula = formula,
                      .formula_cost = 3 * c->s.hidden * c->s.width,
                      .junk_row = c->junk_row,
                      .junk_rows = c->junk_rows,
                      .bound = bound(c, backend),
                  });
}

static void make_routing(experts_case *c) {
    int32_t experts = c->s.routed + c->s.shared;
    c->expert = kt_input(c->rows * c->top_k, sizeof(int32_t));
    c->weight = kt_vector(c->rows * c->top_k, 0.1F, 1);
    c->count = kt_input(experts, sizeof(int32_t));
    c->slots = kt_input(experts * c->rows, sizeof(int32_t));
    int32_t *expert = c->expert->initial;
    float *weight = c->weight->initial;
    int32_t *count = c->count->initial;
    int32_t *slots = c->slots->initial;

    int32_t order[LT_MAX_EXPERTS] = {0};
    for (int32_t e = 0; e < experts; e++) {
        order[e] = c->s.skewed ? (1 + 2 * e) % c->s.routed : e;
        count[e] = 0;
    }
    for (int32_t slot = 0; slot < c->real_rows * c->top_k; slot++) {
        int32_t choice = slot % c->top_k;
        if (choice == 0 && c->s.counts)
            while (count[order[0]] == c->s.counts[order[0]])
                order[0]++;
        else if (choice == 0)
            kt_shuffle(order + c->s.skewed, c->s.skewed ? c->s.chosen : c->s.routed);
        int32_t e = choice < c->s.chosen ? order[choice] : c->s.routed + choice - c->s.chosen;
        expert[slot] = e;
        weight[slot] = e < c->s.routed ? weight[slot] : 1;
        slots[e * c->rows + count[e]++] = slot;
    }
    for (int32_t slot = c->real_rows * c->top_k; slot < c->rows * c->top_k; slot++)
        weight[slot] = 0;
    for (int32_t e = 0; e < experts; e++)
        kt_shuffle(slots + e * c->rows, count[e]);
}

static kt_matrix random_matrix(const experts_case *c, lt_dtype dtype, int32_t count, int32_t rows, int32_t cols) {
    return c->s.fine && dtype == LT_FP8 ? kt_random_fine_matrix(count, rows, cols)
                                        : kt_random_matrix(dtype, count, rows, cols);
}

/* Zeroes each run of `period` weights from weight `kept` on. */
static void pad(const kt_matrix *m, size_t period, size_t kept) {
    size_t per_byte = m->codes ? 2 : 1, bytes = (size_t)m->shape.count * m->shape.rows * m->shape.cols / per_byte;
    uint8_t *values = (m->codes ? m->codes : m->data)->initial;
    for (size_t at = 0; at < bytes; at += period / per_byte)
        memset(values + at + kept / per_byte, 0, (period - kept) / per_byte);
}

static void make_matrices(experts_case *c, int32_t pair, lt_dtype dtype, int32_t count, int32_t width) {
    c->gate_up[pair] = random_matrix(c, dtype, count, 2 * width, c->s.hidden);
    c->gate_up[pair].shape.limit = kt_limit(c->rows);
    c->gate_up[pair].shape.gated_width = c->s.unpadded;
    c->down[pair] = random_matrix(c, dtype, count, c->s.hidden, width);
    if (c->s.unpadded) {
        pad(&c->gate_up[pair], (size_t)width * c->s.hidden, (size_t)c->s.unpadded * c->s.hidden);
        pad(&c->down[pair], width, c->s.unpadded);
    }
}

void kt_experts_case(kt_experts_shape s, int32_t real_rows, int32_t rows, int32_t bad_row) {
    experts_case c = {.s = s, .rows = rows, .real_rows = real_rows, .top_k = s.chosen + s.shared};
    bool large = s.hidden > 1000 || (int64_t)rows * c.top_k * s.hidden * s.width > 100000000;
    if (!kt_begin((large ? KT_LARGE : 0) | kt_rounding_flag(s.dtype),
                  "experts %s%s%s%s %dx%d %d+%d of %d rows=%d/%d%s%s", s.fine ? "fine " : "", kt_dtype_name(s.dtype),
                  s.shared_width ? "+" : "", s.shared_width ? kt_dtype_name(s.shared_dtype) : "", s.hidden,
                  s.unpadded ? s.unpadded : s.width, s.chosen, s.shared, s.routed, real_rows, rows,
                  s.skewed   ? " skewed"
                  : s.counts ? " counted"
                             : "",
                  bad_row >= 0 ? " junk" : ""))
        return;
    make_matrices(&c, 0, s.dtype, s.routed + (s.shared_width ? 0 : s.shared), s.width);
    if (s.shared_width)
        make_matrices(&c, 1, s.shared_dtype, s.shared, s.shared_width);
    c.x = kt_input(rows * s.hidden, KT_ACT);
    c.out = kt_output((size_t)rows * c.top_k * s.hidden, KT_ACT);
    for (int32_t row = 0; row < rows; row++) {
        if (row < real_rows && row != bad_row)
            kt_fill_rows(c.x, row * s.hidden, 1, 0, s.hidden);
        else if (bad_row >= 0)
            kt_junk(c.x, row * s.hidden, s.hidden);
    }
    c.junk_row = bad_row;
    c.junk_rows = 1;
    make_routing(&c);
    kt_run(queue, check, &c);
}
