/* Products with weights: dense, batched over heads, and grouped by expert. Each thread takes whole tiles of output. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"

/* The expert products keep their hidden rows first, and then the rounded input: in NVFP4, once for every pick. */
size_t lt_cpu_linear_workspace(const lt_backend *backend, const lt_op_limits *limits) {
    size_t copies = backend->options.activations == LT_ACTIVATIONS_NVFP4 ? limits->picks : 1;
    size_t experts = (size_t)limits->picks * limits->expert_dim + copies * limits->hidden_dim;
    return limits->rows * LT_MAX((size_t)limits->matrix_cols, experts);
}

static bool rounds_input(const lt_backend *backend, const lt_matrix *weight) {
    if (backend->options.activations == LT_ACTIVATIONS_FP8)
        return weight->dtype == LT_FP8 || weight->dtype == LT_MXFP4;
    return backend->options.activations == LT_ACTIVATIONS_NVFP4 && weight->dtype == LT_NVFP4;
}

/* Gives each value as FP8 would hold it, with a scale per 128 channels. */
static void round_to_fp8(const float *x, int32_t cols, float *out) {
    for (int32_t first = 0; first < cols; first += LT_SCALE_BLOCK) {
        int32_t count = LT_MIN(cols - first, LT_SCALE_BLOCK);
        float scale = lt_fp8_scale(lt_largest_magnitude(x + first, count));
        for (int32_t i = first; i < first + count; i++)
            out[i] = scale * lt_from_fp8(lt_to_fp8(x[i] / scale));
    }
}

static void round_to_fp4(const float *x, int32_t cols, float input_scale, float *out) {
    for (int32_t first = 0; first < cols; first += LT_NVFP4_GROUP) {
        uint8_t codes[LT_NVFP4_GROUP / 2];
        float unit = lt_from_fp8(lt_to_fp4(x + first, input_scale, codes)) * input_scale;
        for (int32_t i = 0; i < LT_NVFP4_GROUP; i++)
            out[first + i] = unit * lt_from_e2m1(codes[i / 2] >> i % 2 * 4);
    }
}

/* Rounds an input of matrix `index` to NVFP4 if that is the matrix's type, or else to FP8. `out` may be `x`. */
static void round_row(const lt_matrix *weight, int32_t index, const float *x, float *out) {
    if (weight->dtype == LT_NVFP4)
        round_to_fp4(x, weight->cols, weight->input_scales[index], out);
    else
        round_to_fp8(x, weight->cols, out);
}

/* `out` is [rows][weight->cols]. */
static void round_rows(const lt_matrix *weight, int32_t index, const float *x, int64_t stride, int32_t rows,
                       float *out) {
#pragma omp parallel for if (lt_cpu_worth_threads((int64_t)rows * weight->cols * LT_SCALAR_WORK))
    for (int64_t row = 0; row < rows; row++)
        round_row(weight, index, x + row * stride, out + row * weight->cols);
}

static int32_t output_width(const lt_matrix *weight, bool gated) {
    return gated ? weight->rows / 2 : weight->rows;
}

/* NaN stays NaN. */
static float gate(float gate_sum, float up_sum, float limit) {
    if (limit > 0) {
        gate_sum = gate_sum > limit ? limit : gate_sum;
        up_sum = fabsf(up_sum) > limit ? copysignf(limit, up_sum) : up_sum;
    }
    return gate_sum / (1 + expf(-gate_sum)) * up_sum;
}

/* Fills the tile with the outputs from `first` on, and returns how many each row has. */
static int32_t project(const lt_matrix *weight, int32_t index, bool gated, int32_t first, const lt_tile_inputs *x,
                       lt_tile tile) {
    int32_t width = output_width(weight, gated);
    int32_t count = LT_MIN(width - first, LT_TILE_OUTPUTS);
    lt_cpu_multiply_tile(weight, index, first, count, x, tile);
    if (gated) {
        lt_tile up;
        lt_cpu_multiply_tile(weight, index, width + first, count, x, up);
        for (int32_t i = 0; i < x->count; i++)
            for (int32_t j = 0; j < count; j++)
                tile[i][j] = gate(tile[i][j], up[i][j], weight->limit);
    }
    return count;
}

static void linear_tile(const lt_linear_params *p, int32_t index, int32_t first_row, int32_t first) {
    lt_tile_inputs x;
    x.count = LT_MIN(p->rows - first_row, LT_TILE_INPUTS);
    for (int32_t i = 0; i < x.count; i++)
        x.row[i] = (const float *)p->x + (first_row + i) * p->x_stride + index * p->x_matrix_stride;
    lt_tile tile;
    int32_t count = project(&p->weight, index, p->gated, first, &x, tile);
    for (int32_t i = 0; i < x.count; i++) {
        float *out = (float *)p->out + (first_row + i) * p->out_stride + index * p->out_matrix_stride + first;
        for (int32_t j = 0; j < count; j++)
            out[j] = p->bias ? tile[i][j] + p->bias[first + j] : tile[i][j];
    }
}

/* Multiplies by the matrices from `begin` up to `end`. Only the input of a single one can be rounded. */
static void multiply(lt_backend *backend, lt_linear_params p, int32_t begin, int32_t end) {
    if (end - begin == 1 && rounds_input(backend, &p.weight)) {
        float *rounded = lt_cpu_of(backend)->workspace;
        round_rows(&p.weight, begin, (const float *)p.x + begin * p.x_matrix_stride, p.x_stride, p.rows, rounded);
        p.x = rounded;
        p.x_stride = p.weight.cols;
        p.x_matrix_stride = 0;
    }
    int32_t width = output_width(&p.weight, p.gated);
    int64_t work = (int64_t)p.rows * (end - begin) * p.weight.rows * p.weight.cols;
#pragma omp parallel for collapse(3) schedule(guided) if (lt_cpu_worth_threads(work))
    for (int32_t index = begin; index < end; index++)
        for (int32_t first_row = 0; first_row < p.rows; first_row += LT_TILE_INPUTS)
            for (int32_t first = 0; first < width; first += LT_TILE_OUTPUTS)
                linear_tile(&p, index, first_row, first);
}

void lt_cpu_linear(lt_backend *backend, const lt_linear_params *p) {
    multiply(backend, *p, 0, p->weight.count);
}

void lt_cpu_grouped(lt_backend *backend, const lt_grouped_params *p) {
    int64_t width = output_width(&p->weight, p->gated);
    lt_linear_params each = {
        .weight = p->weight,
        .gated = p->gated,
        .x = p->x,
        .x_stride = p->weight.cols,
        .x_matrix_stride = (int64_t)p->max_rows * p->weight.cols,
        .out = p->out,
        .out_stride = width,
        .out_matrix_stride = p->max_rows * width,
    };
    for (int32_t expert = 0; expert < p->weight.count; expert++) {
        each.rows = p->count[expert];
        multiply(backend, each, expert, expert + 1);
    }
}

/* One of the two expert products. */
typedef struct expert_product {
    const lt_matrix *weight;
    bool gated;
    const float *x;
    int32_t x_divisor; /* pick p reads row p / x_divisor */
    float *out;        /* a row per pick */
} expert_product;

static void expert_tile(const expert_product *product, const lt_routing *routing, int32_t expert, const int32_t *picks,
                        int32_t picks_left, int32_t first) {
    lt_tile_inputs x;
    x.count = LT_MIN(picks_left, LT_TILE_INPUTS);
    for (int32_t i = 0; i < x.count; i++)
        x.row[i] = product->x + (size_t)(picks[i] / product->x_divisor) * product->weight->cols;
    lt_tile tile;
    int32_t count = project(product->weight, expert, product->gated, first, &x, tile);
    for (int32_t i = 0; i < x.count; i++) {
        float *out = product->out + (size_t)picks[i] * output_width(product->weight, product->gated) + first;
        float weight = product->gated ? 1 : routing->weight[picks[i]];
        for (int32_t j = 0; j < count; j++)
            out[j] = weight * tile[i][j];
    }
}

static void multiply_experts(const expert_product *product, const lt_routing *routing, int32_t rows) {
    int32_t width = output_width(product->weight, product->gated);
    int64_t work = (int64_t)rows * routing->picks * product->weight->rows * product->weight->cols;
#pragma omp parallel if (lt_cpu_worth_threads(work))
    for (int32_t expert = 0; expert < routing->experts; expert++) {
        const int32_t *members = routing->members + (size_t)expert * rows;
        int32_t count = routing->count[expert];
        if (count == 0)
            continue;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int32_t done = 0; done < count; done += LT_TILE_INPUTS)
            for (int32_t first = 0; first < width; first += LT_TILE_OUTPUTS)
                expert_tile(product, routing, expert, members + done, count - done, first);
    }
}

/* Rounds each pick's input as its expert wants it, into row `pick` of `out`, and makes that the product's input. */
static void round_picks(expert_product *product, const lt_routing *routing, int32_t rows, float *out) {
    int64_t cols = product->weight->cols;
#pragma omp parallel for if (lt_cpu_worth_threads(cols * rows * routing->picks * LT_SCALAR_WORK))
    for (int32_t pick = 0; pick < rows * routing->picks; pick++)
        if (routing->expert[pick] >= 0)
            round_row(product->weight, routing->expert[pick], product->x + pick / product->x_divisor * cols,
                      out + pick * cols);
    product->x = out;
    product->x_divisor = 1;
}

static void run_experts(lt_backend *backend, const lt_experts_params *p) {
    float *hidden = lt_cpu_of(backend)->workspace;
    float *rounded = hidden + (size_t)p->rows * p->routing.picks * p->down.cols;
    expert_product up = {&p->gate_up, true, p->x, p->routing.picks, hidden};
    expert_product down = {&p->down, false, hidden, 1, p->out};
    bool rounds = rounds_input(backend, &p->gate_up);
    if (rounds && p->gate_up.dtype == LT_NVFP4) {
        round_picks(&up, &p->routing, p->rows, rounded);
    } else if (rounds) { /* FP8's rounding is the same for every expert */
        round_rows(&p->gate_up, 0, p->x, p->gate_up.cols, p->rows, rounded);
        up.x = rounded;
    }
    multiply_experts(&up, &p->routing, p->rows);
    if (rounds)
        round_picks(&down, &p->routing, p->rows, hidden);
    multiply_experts(&down, &p->routing, p->rows);
}

void lt_cpu_experts(lt_backend *backend, const lt_experts_params *p) {
    for (int32_t shared = 0; shared <= (p->shared_down.count > 0); shared++) {
        lt_experts_params some = lt_some_experts(*p, shared);
        run_experts(backend, &some);
    }
}
