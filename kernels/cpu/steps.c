/* The small steps between the GEMMs: laying out the batch, embeddings, rotation angles and norms. */
#include <math.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"

void lt_cpu_begin_step(lt_backend *backend, const lt_begin_step_params *p) {
    (void)backend;
    const lt_batch *batch = &p->batch;
    int32_t page_tokens = p->page_tokens ? p->page_tokens : LT_PAGE_TOKENS;
    int32_t real_rows = 0;
    for (int32_t s = 0; s < batch->sequences; s++) {
        lt_sequence *sequence = &batch->sequence[s];
        if (sequence->rows == 0)
            continue;
        if (sequence->position == LT_FROM_SLOT)
            sequence->position = p->slots[sequence->slot].position + p->first_token;
        for (int32_t i = 0; i < sequence->rows; i++) {
            int32_t row = sequence->first_row + i;
            int32_t position = sequence->position + i;
            int32_t page = batch->pages[sequence->first_page + position / page_tokens];
            if (batch->token[row] == LT_FROM_SLOT)
                batch->token[row] = p->slots[sequence->slot].token[p->first_token + i];
            batch->position[row] = position;
            if (p->last_position)
                p->last_position[row] = sequence->position + sequence->rows - 1;
            batch->cache_row[row] = page * page_tokens + position % page_tokens;
        }
        if (p->repeats && p->repeats[s])
            batch->cache_row[sequence->first_row] = p->spare_row;
        real_rows = sequence->first_row + sequence->rows;
    }
    for (int32_t row = real_rows; row < batch->rows; row++) {
        batch->token[row] = 0;
        batch->position[row] = 0;
        batch->cache_row[row] = -1;
        if (p->last_position)
            p->last_position[row] = 0;
    }
}

void lt_cpu_cut_batch(lt_backend *backend, const lt_cut_batch_params *p) {
    (void)backend;
    for (int32_t i = 0; i < p->sequences; i++)
        p->to[i] = lt_cut_sequence(p->from[i], p->first_row, p->rows);
}

void lt_cpu_embed(lt_backend *backend, const lt_embed_params *p) {
    (void)backend;
    const uint16_t *table = p->table.data;
    int64_t dim = p->table.cols;
    for (int32_t row = 0; row < p->rows; row++)
        lt_cpu_dequantize(table + p->token[row] * dim, LT_BF16, 1, p->table.cols, p->out + row * dim);
}

void lt_cpu_rope_angles(lt_backend *backend, const lt_rope_angles_params *p) {
    (void)backend;
    for (int32_t row = 0; row < p->rows; row++) {
        for (int32_t i = 0; i < p->pairs; i++) {
            float angle = (float)p->position[row] * p->frequency[i];
            float *out = p->angles + ((size_t)row * p->pairs + i) * 2;
            out[0] = p->factor * cosf(angle);
            out[1] = p->factor * sinf(angle);
        }
    }
}

void lt_cpu_rms_norm(const float *x, const float *weight, float eps, int32_t dim, float *out) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int32_t i = 0; i < dim; i++)
        squares += x[i] * x[i];
    float inverse = 1 / sqrtf(squares / (float)dim + eps);
    for (int32_t i = 0; i < dim; i++)
        out[i] = weight[i] * (x[i] * inverse);
}

void lt_cpu_add_norm(lt_backend *backend, const lt_add_norm_params *p) {
    (void)backend;
    int64_t dim = p->dim;
#pragma omp parallel for if (p->rows > 1 && lt_cpu_worth_threads(p->rows * dim * (p->addend_count + 2)))
    for (int32_t row = 0; row < p->rows; row++) {
        int64_t r = p->gather ? p->gather[row] : row;
        float *residual = p->residual + r * dim;
        float *out = (float *)p->out + row * dim;
        float *h = p->gather ? out : residual;
        for (int32_t i = 0; p->gather && i < dim; i++)
            h[i] = residual[i];
        for (int32_t a = 0; a < p->addend_count; a++) {
            const float *addend = (const float *)p->addends + (r * p->addend_count + a) * dim;
            for (int32_t i = 0; i < dim; i++)
                h[i] += addend[i];
        }
        lt_cpu_rms_norm(h, p->weight, p->eps, p->dim, out);
    }
}

void lt_cpu_norm(lt_backend *backend, const lt_norm_params *p) {
    (void)backend;
#pragma omp parallel for if (lt_cpu_worth_threads((int64_t)p->rows * p->dim))
    for (int32_t row = 0; row < p->rows; row++) {
        float *x = (float *)p->x + row * p->x_stride;
        lt_cpu_rms_norm(x, p->weight, p->eps, p->dim, x);
    }
}
