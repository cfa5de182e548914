/* The hyper-connections between DeepSeek-V4's sublayers. */
#include "kernels/mhc.h"

#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu.h"

enum { RUN = 256 };

/* X' for up to RUN columns of a row. Working in runs spares a workspace where the state must be left alone. */
typedef struct run {
    int32_t count;
    float stream[LT_STREAMS][RUN];
} run;

static void update_run(const lt_mhc_state *state, int64_t row, int32_t first, run *out) {
    static const lt_mhc_update plain = {{1, 1, 1, 1}, {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}}};
    const lt_mhc_update *update = state->update ? &state->update[row] : &plain;
    int64_t dim = state->dim;
    out->count = LT_MIN(state->dim - first, RUN);
    float y[RUN] = {0};
    for (int32_t a = 0; a < state->addend_count; a++) {
        const float *addend = (const float *)state->addends + (row * state->addend_count + a) * dim + first;
        for (int32_t i = 0; i < out->count; i++)
            y[i] += addend[i];
    }
    const float *x = (const float *)state->streams + row * LT_STREAMS * dim + first;
    for (int32_t k = 0; k < LT_STREAMS; k++) {
        for (int32_t i = 0; i < out->count; i++)
            out->stream[k][i] = update->post[k] * y[i];
        for (int32_t j = 0; j < LT_STREAMS; j++)
            for (int32_t i = 0; i < out->count; i++)
                out->stream[k][i] += update->carry[j][k] * x[j * dim + i];
    }
}

void lt_cpu_store_streams(const lt_mhc_state *state, int64_t row, float *to) {
    run r;
    for (int32_t first = 0; first < state->dim; first += RUN) {
        update_run(state, row, first, &r);
        for (int64_t k = 0; k < LT_STREAMS; k++)
            memcpy(to + k * state->dim + first, r.stream[k], sizeof(float) * r.count);
    }
}

static float dot(const float *a, const float *b, int32_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int32_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void take_numbers(const lt_mhc_state *state, int64_t row, const float *fn, int32_t count, float eps,
                         float *numbers) {
    float squares = 0;
    memset(numbers, 0, sizeof *numbers * count);
    run r;
    for (int32_t first = 0; first < state->dim; first += RUN) {
        update_run(state, row, first, &r);
        for (int64_t k = 0; k < LT_STREAMS; k++) {
            squares += dot(r.stream[k], r.stream[k], r.count);
            for (int64_t n = 0; n < count; n++)
                numbers[n] += dot(fn + (n * LT_STREAMS + k) * state->dim + first, r.stream[k], r.count);
        }
    }
    for (int32_t n = 0; n < count; n++)
        numbers[n] /= sqrtf(squares / (float)(LT_STREAMS * state->dim) + eps);
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static void take_pre(const lt_mhc_weights *w, const float *numbers, float mhc_eps, float *pre) {
    for (int32_t j = 0; j < LT_STREAMS; j++)
        pre[j] = sigmoid(w->scale[0] * numbers[j] + w->base[j]) + mhc_eps;
}

static void take_lagged_pre(const lt_mhc_state *state, int64_t row, float *pre) {
    for (int32_t j = 0; j < LT_STREAMS; j++)
        pre[j] = state->pre ? state->pre[row * LT_STREAMS + j] : (float)(j == 0);
}

static void collapse(const lt_mhc_state *state, int64_t row, const float *pre, float *out) {
    memset(out, 0, sizeof *out * state->dim);
    run r;
    for (int32_t first = 0; first < state->dim; first += RUN) {
        update_run(state, row, first, &r);
        for (int32_t j = 0; j < LT_STREAMS; j++)
            for (int32_t i = 0; i < r.count; i++)
                out[first + i] += pre[j] * r.stream[j][i];
    }
}

/* Divides each of the matrix's lines by its sum. Lines start `across` entries apart, and run in steps of `along`. */
static void balance(float *matrix, int32_t across, int32_t along, float eps) {
    for (int32_t line = 0; line < LT_STREAMS; line++) {
        float sum = 0;
        for (int32_t i = 0; i < LT_STREAMS; i++)
            sum += matrix[line * across + i * along];
        for (int32_t i = 0; i < LT_STREAMS; i++)
            matrix[line * across + i * along] /= sum + eps;
    }
}

static lt_mhc_update next_update(const lt_mhc_mix_params *p, const float *numbers) {
    const lt_mhc_weights *w = &p->weights;
    lt_mhc_update next;
    float carry[LT_STREAMS * LT_STREAMS];
    for (int32_t j = 0; j < LT_STREAMS; j++) {
        next.post[j] = 2 * sigmoid(w->scale[1] * numbers[LT_STREAMS + j] + w->base[LT_STREAMS + j]);
        float *line = carry + j * LT_STREAMS;
        for (int32_t k = 0, at = (2 + j) * LT_STREAMS; k < LT_STREAMS; k++)
            line[k] = w->scale[2] * numbers[at + k] + w->base[at + k];
        lt_cpu_softmax(line, LT_STREAMS);
        for (int32_t k = 0; k < LT_STREAMS; k++)
            line[k] += p->mhc_eps;
    }
    for (int32_t i = 0; i < p->iterations; i++) {
        if (i > 0)
            balance(carry, LT_STREAMS, 1, p->mhc_eps);
        balance(carry, 1, LT_STREAMS, p->mhc_eps);
    }
    memcpy(next.carry, carry, sizeof carry);
    return next;
}

static bool worth_threads(int32_t rows, int32_t dim) {
    return rows > 1 && lt_cpu_worth_threads((int64_t)rows * dim * LT_STREAMS * LT_MHC_NUMBERS);
}

void lt_cpu_mhc_start(lt_backend *backend, const lt_mhc_start_params *p) {
    (void)backend;
    for (int64_t i = 0; i < (int64_t)p->rows * LT_STREAMS; i++)
        memcpy((float *)p->streams + i * p->dim, p->x + i / LT_STREAMS * p->dim, sizeof(float) * p->dim);
}

void lt_cpu_mhc_mix(lt_backend *backend, const lt_mhc_mix_params *p) {
    (void)backend;
    int32_t dim = p->state.dim;
    const lt_mhc_state updated = {.dim = dim, .streams = p->state.streams};
#pragma omp parallel for if (worth_threads(p->rows, dim))
    for (int64_t row = 0; row < p->rows; row++) {
        float numbers[LT_MHC_NUMBERS], pre[LT_STREAMS];
        float *out = (float *)p->out + row * dim;
        lt_cpu_store_streams(&p->state, row, (float *)p->state.streams + row * LT_STREAMS * dim);
        take_numbers(&updated, row, p->weights.fn, LT_MHC_NUMBERS, p->eps, numbers);
        p->next[row] = next_update(p, numbers);
        take_pre(&p->weights, numbers, p->mhc_eps, p->state.lags ? p->next_pre + row * LT_STREAMS : pre);
        if (p->state.lags)
            take_lagged_pre(&p->state, row, pre);
        collapse(&updated, row, pre, out);
        lt_cpu_rms_norm(out, p->norm_weight, p->eps, dim, out);
    }
}

void lt_cpu_mhc_head(lt_backend *backend, const lt_mhc_head_params *p) {
    (void)backend;
    int32_t dim = p->state.dim;
#pragma omp parallel for if (worth_threads(p->rows, dim))
    for (int64_t row = 0; row < p->rows; row++) {
        int64_t source = p->gather ? p->gather[row] - p->first_row : row;
        float numbers[LT_STREAMS], pre[LT_STREAMS] = {0.25F, 0.25F, 0.25F, 0.25F};
        if (!p->mean && p->state.lags) {
            take_lagged_pre(&p->state, source, pre);
        } else if (!p->mean) {
            take_numbers(&p->state, source, p->weights.fn, LT_STREAMS, p->eps, numbers);
            take_pre(&p->weights, numbers, p->mhc_eps, pre);
        }
        float *h = p->collapsed ? (float *)p->collapsed + row * p->collapsed_stride : (float *)p->out + row * dim;
        collapse(&p->state, source, pre, h);
        if (p->out)
            lt_cpu_rms_norm(h, p->norm_weight, p->eps, dim, (float *)p->out + row * dim);
    }
}

void lt_cpu_mhc_draft(lt_backend *backend, const lt_mhc_draft_params *p) {
    (void)backend;
    int32_t dim = p->state.dim;
    for (int64_t row = 0; row < p->rows; row++) {
        int64_t source = p->source ? p->source[row] : row;
        float *embedding = (float *)p->embedding_out + row * dim;
        float *streams = (float *)p->streams_out + row * LT_STREAMS * dim;
        if (source < 0) {
            memset(embedding, 0, sizeof(float) * dim);
            memset(streams, 0, sizeof(float) * LT_STREAMS * dim);
            continue;
        }
        lt_cpu_rms_norm(p->embedding + row * dim, p->embedding_norm, p->eps, dim, embedding);
        lt_cpu_store_streams(&p->state, source, streams);
        for (int64_t k = 0; k < LT_STREAMS; k++)
            lt_cpu_rms_norm(streams + k * dim, p->hidden_norm, p->eps, dim, streams + k * dim);
    }
}
