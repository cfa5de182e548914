/* GEMMs: dense, batched over heads, and grouped by expert. Each thread takes whole tiles of output. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"

/* The experts keep their hidden rows first, and then the rounded input: in NVFP4, once for every routed slot. */
size_t lt_cpu_linear_workspace(const lt_backend *backend, const lt_op_limits *limits) {
    size_t copies = backend->options.activations == LT_ACTIVATIONS_NVFP4 ? limits->top_k : 1;
    size_t experts = (size_t)limits->top_k * limits->expert_dim + copies * limits->hidden_dim;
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

/* Rounds for the first matrix. `out` is [rows][weight->cols]. */
static void round_rows(const lt_matrix *weight, const float *x, int64_t stride, int32_t rows, float *out) {
#pragma omp parallel for if (lt_cpu_worth_threads((int64_t)rows * weight->cols * LT_SCALAR_WORK))
    for (int64_t row = 0; row < rows; row++)
        round_row(weight, 0, x + row * stride, out + row * weight->cols);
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

void lt_cpu_linear(lt_backend *backend, const lt_linear_params *params) {
    lt_linear_params p = *params;
    if (p.weight.count == 1 && rounds_input(backend, &p.weight)) {
        float *rounded = lt_cpu_of(backend)->workspace;
        round_rows(&p.weight, p.x, p.x_stride, p.rows, rounded);
        p.x = rounded;
        p.x_stride = p.weight.cols;
    }
    int32_t width = output_width(&p.weight, p.gated);
    int64_t work = (int64_t)p.rows * p.weight.count * p.weight.rows * p.weight.cols;
#pragma omp parallel for collapse(3) schedule(guided) if (lt_cpu_worth_threads(work))
    for (int32_t index = 0; index < p.weight.count; index++)
        for (int32_t first_row = 0; first_row < p.rows; first_row += LT_TILE_INPUTS)
            for (int32_t first = 0; first < width; first += LT_TILE_OUTPUTS)
                linear_tile(&p, index, first_row, first);
}

/* One of the experts' two grouped GEMMs. */
typedef struct expert_gemm {
    const lt_matrix *weight;
    bool gated;
    const float *x;
    int32_t x_divisor; /* slot s reads row s / x_divisor */
    float *out;        /* a row per slot */
} expert_gemm;

static void expert_tile(const expert_gemm *gemm, const lt_routing *routing, int32_t expert, const int32_t *slots,
                        int32_t slots_left, int32_t first) {
    lt_tile_inputs x;
    x.count = LT_MIN(slots_left, LT_TILE_INPUTS);
    for (int32_t i = 0; i < x.count; i++)
        x.row[i] = gemm->x + (size_t)(slots[i] / gemm->x_divisor) * gemm->weight->cols;
    lt_tile tile;
    int32_t count = project(gemm->weight, expert, gemm->gated, first, &x, tile);
    for (int32_t i = 0; i < x.count; i++) {
        float *out = gemm->out + (size_t)slots[i] * output_width(gemm->weight, gemm->gated) + first;
        float weight = gemm->gated ? 1 : routing->weight[slots[i]];
        for (int32_t j = 0; j < count; j++)
            out[j] = weight * tile[i][j];
    }
}

static void multiply_experts(const expert_gemm *gemm, const lt_routing *routing, int32_t rows) {
    int32_t width = output_width(gemm->weight, gemm->gated);
    int64_t work = (int64_t)rows * routing->top_k * gemm->weight->rows * gemm->weight->cols;
#pragma omp parallel if (lt_cpu_worth_threads(work))
    for (int32_t expert = 0; expert < routing->experts; expert++) {
        const int32_t *slots = routing->slots + (size_t)expert * rows;
        int32_t count = routing->count[expert];
        if (count == 0)
            continue;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int32_t done = 0; done < count; done += LT_TILE_INPUTS)
            for (int32_t first = 0; first < width; first += LT_TILE_OUTPUTS)
                expert_tile(gemm, routing, expert, slots + done, count - done, first);
    }
}

/* Rounds each slot's input as its expert wants it, into row `slot` of `out`, and makes that the GEMM's input. */
static void round_slots(expert_gemm *gemm, const lt_routing *routing, int32_t rows, float *out) {
    int64_t cols = gemm->weight->cols;
#pragma omp parallel for if (lt_cpu_worth_threads(cols * rows * routing->top_k * LT_SCALAR_WORK))
    for (int32_t slot = 0; slot < rows * routing->top_k; slot++)
        if (routing->expert[slot] >= 0)
            round_row(gemm->weight, routing->expert[slot], gemm->x + slot / gemm->x_divisor * cols, out + slot * cols);
    gemm->x = out;
    gemm->x_divisor = 1;
}

static void run_experts(lt_backend *backend, const lt_experts_params *p) {
    float *hidden = lt_cpu_of(backend)->workspace;
    float *rounded = hidden + (size_t)p->rows * p->routing.top_k * p->down.cols;
    expert_gemm up = {&p->gate_up, true, p->x, p->routing.top_k, hidden};
    expert_gemm down = {&p->down, false, hidden, 1, p->out};
    bool rounds = rounds_input(backend, &p->gate_up);
    if (rounds && p->gate_up.dtype == LT_NVFP4) {
        round_slots(&up, &p->routing, p->rows, rounded);
    } else if (rounds) { /* FP8's rounding is the same for every expert */
        round_rows(&p->gate_up, p->x, p->gate_up.cols, p->rows, rounded);
        up.x = rounded;
    }
    multiply_experts(&up, &p->routing, p->rows);
    if (rounds)
        round_slots(&down, &p->routing, p->rows, hidden);
    multiply_experts(&down, &p->routing, p->rows);
}

void lt_cpu_experts(lt_backend *backend, const lt_experts_params *p) {
    for (int32_t shared = 0; shared <= (p->shared_down.count > 0); shared++) {
        lt_experts_params some = lt_some_experts(*p, shared);
        run_experts(backend, &some);
    }
}
