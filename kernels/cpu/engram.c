/* Engram's n-grams, table look-ups and gate. */
#include "kernels/engram.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"

static int32_t *kept_class(const lt_engram_ngrams_params *p, const lt_sequence *s, int32_t position) {
    return (int32_t *)lt_v4_ring_key(p->history, s->slot, position);
}

void lt_cpu_engram_ngrams(lt_backend *backend, const lt_engram_ngrams_params *p) {
    (void)backend;
    memset(p->out, 0, sizeof *p->out * p->batch.rows);
    for (const lt_sequence *s = p->batch.sequence; s < p->batch.sequence + p->batch.sequences; s++) {
        for (int32_t row = s->first_row; row < s->first_row + s->rows; row++) {
            int32_t position = p->batch.position[row];
            *kept_class(p, s, position) = p->class_of[p->batch.token[row]];
            for (int32_t i = 0; i < LT_ENGRAM_TOKENS; i++)
                p->out[row].classes[i] = i > position ? p->class_of[p->pad_token] : *kept_class(p, s, position - i);
        }
    }
}

void lt_cpu_engram_gather(lt_backend *backend, const lt_engram_gather_params *p) {
    (void)backend;
    const lt_row_table *table = &p->table;
    float *out = p->out;
    for (int64_t i = 0; i < (int64_t)p->rows * p->hash.columns; i++) {
        int64_t row =
            lt_engram_row(&p->hash, &p->ngram[i / p->hash.columns], (int32_t)(i % p->hash.columns)) - table->first_row;
        for (int64_t at = row * table->cols; at < (row + 1) * table->cols; at += LT_ENGRAM_SCALE_GROUP) {
            if (row < 0 || row >= table->rows)
                memset(out, 0, sizeof *out * LT_ENGRAM_SCALE_GROUP);
            else
                lt_cpu_dequantize((const char *)table->values + at * lt_dtype_bytes(table->dtype), table->dtype,
                                  table->dtype == LT_FP8 ? lt_from_e8m0(table->scales[at / LT_ENGRAM_SCALE_GROUP]) : 1,
                                  LT_ENGRAM_SCALE_GROUP, out);
            out += LT_ENGRAM_SCALE_GROUP;
        }
    }
}

/* The gather has finished when it returns. */
void lt_cpu_engram_await(lt_backend *backend) {
    (void)backend;
}

static float projected(const lt_engram_gate_params *p, int64_t row, int32_t column) {
    int32_t width = (LT_STREAMS + 1) * p->state.dim / p->parts;
    return ((const float *)p->projected)[((int64_t)(column / width) * p->rows + row) * width + column % width];
}

static void gate_stream(const lt_engram_gate_params *p, int64_t row, int32_t stream, float *x) {
    int32_t dim = p->state.dim, first = stream * dim;
    float dot = 0, x_squares = 0, key_squares = 0;
    for (int32_t i = 0; i < dim; i++) {
        float key = projected(p, row, first + i);
        dot += x[i] * lt_from_bf16(p->query_weight[first + i]) * key * lt_from_bf16(p->key_weight[first + i]);
        x_squares += x[i] * x[i];
        key_squares += key * key;
    }
    float a =
        dot / sqrtf(x_squares / (float)dim + p->eps) / sqrtf(key_squares / (float)dim + p->eps) / sqrtf((float)dim);
    float gate = 1 / (1 + expf(-copysignf(sqrtf(fmaxf(fabsf(a), 1e-6F)), a)));
    for (int32_t i = 0; i < dim; i++)
        x[i] += gate * projected(p, row, LT_STREAMS * dim + i);
}

void lt_cpu_engram_gate(lt_backend *backend, const lt_engram_gate_params *p) {
    (void)backend;
    int64_t dim = p->state.dim;
#pragma omp parallel for if (lt_cpu_worth_threads(p->rows * dim * LT_STREAMS * LT_SCALAR_WORK))
    for (int64_t row = 0; row < p->rows; row++) {
        float *streams = (float *)p->state.streams + row * LT_STREAMS * dim;
        lt_cpu_store_streams(&p->state, row, streams);
        for (int32_t stream = 0; stream < LT_STREAMS; stream++)
            gate_stream(p, row, stream, streams + stream * dim);
    }
}
