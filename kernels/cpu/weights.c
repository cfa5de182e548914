/* Makes weights on the device: random ones, FP8 and NVFP4 ones from BF16, and 4-bit ones from a checkpoint. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"

static uint64_t random_bits(uint64_t stream, int64_t index) {
    return lt_mix64(stream + (uint64_t)index * 0x9E3779B97F4A7C15ULL);
}

/* Uniform in (-1, 1). */
static float uniform(uint64_t stream, int64_t index) {
    return ((float)(uint32_t)(random_bits(stream, index) >> 41) + 0.5F) * 0x1p-22F - 1;
}

static void randomise_fp4(const lt_matrix *m, uint64_t stream, float bound) {
    float global_scale = bound / LT_NVFP4_RANGE;
    for (int64_t i = 0; i < (int64_t)m->count * lt_scale_rows(m->rows); i++)
        m->scales[i] = global_scale;
    for (int32_t i = 0; m->input_scales && i < m->count; i++)
        m->input_scales[i] = LT_NVFP4_RANDOM_INPUT_SCALE;
    int64_t lines = (int64_t)m->count * m->rows;
#pragma omp parallel for if (lt_cpu_worth_threads(lines * m->cols * LT_SCALAR_WORK))
    for (int64_t line = 0; line < lines; line++) {
        lt_fp4_row to = lt_cpu_fp4_row(m, line / m->rows, (int32_t)(line % m->rows));
        for (int32_t col = 0; col < m->cols; col += LT_NVFP4_GROUP) {
            float values[LT_NVFP4_GROUP];
            for (int32_t i = 0; i < LT_NVFP4_GROUP; i++)
                values[i] = bound * uniform(stream, line * m->cols + col + i);
            to.scales[col / LT_NVFP4_GROUP] = lt_to_fp4(values, global_scale, to.values + col / 2);
        }
    }
}

static void randomise_mxfp4(const lt_matrix *m, uint64_t stream, float deviation) {
    int64_t lines = (int64_t)m->count * m->rows;
#pragma omp parallel for if (lt_cpu_worth_threads(lines * m->cols))
    for (int64_t line = 0; line < lines; line++) {
        lt_fp4_row to = lt_cpu_fp4_row(m, line / m->rows, (int32_t)(line % m->rows));
        for (int32_t col = 0; col < m->cols; col += LT_MXFP4_GROUP) {
            int64_t at = line * m->cols + col;
            uint64_t codes[2] = {random_bits(stream, at), random_bits(stream, at + 1)};
            memcpy(to.values + col / 2, codes, sizeof codes);
            to.scales[col / LT_MXFP4_GROUP] = lt_random_e8m0(deviation, fabsf(uniform(stream, at + 2)));
        }
    }
}

void lt_cpu_randomise(lt_backend *backend, const lt_randomise_params *p) {
    (void)backend;
    const lt_matrix *m = &p->matrix;
    float bound = p->deviation * sqrtf(3);
    uint64_t stream = lt_mix64(p->seed);
    if (m->dtype == LT_NVFP4) {
        randomise_fp4(m, stream, bound);
        return;
    }
    if (m->dtype == LT_MXFP4) {
        randomise_mxfp4(m, stream, p->deviation);
        return;
    }
    if (m->dtype == LT_FP8) {
        float scale = lt_has_fine_scales(m) ? exp2f(ceilf(log2f(bound / 448))) : bound / 448;
        for (int64_t i = 0; i < (int64_t)m->count * lt_fp8_scale_rows(m) * lt_fp8_scale_stride(m); i++)
            m->scales[i] = scale;
        bound = lt_has_fine_scales(m) ? bound / scale : 448;
    }
    int64_t values = (int64_t)m->count * m->rows * m->cols;
#pragma omp parallel for if (lt_cpu_worth_threads(values * LT_SCALAR_WORK))
    for (int64_t i = 0; i < values; i++)
        lt_store_value((char *)m->data + i * lt_dtype_bytes(m->dtype), m->dtype, bound * uniform(stream, i));
}

static void quantise_fp4(const uint16_t *from, const lt_matrix *m) {
    int64_t lines = (int64_t)m->count * m->rows;
#pragma omp parallel for if (lt_cpu_worth_threads(lines * m->cols * LT_SCALAR_WORK))
    for (int64_t line = 0; line < lines; line++) {
        int32_t row = (int32_t)(line % m->rows);
        lt_fp4_row to = lt_cpu_fp4_row(m, line / m->rows, row);
        float global_scale = m->scales[line / m->rows * lt_scale_rows(m->rows) + row / LT_SCALE_BLOCK];
        for (int32_t col = 0; col < m->cols; col += LT_NVFP4_GROUP) {
            float values[LT_NVFP4_GROUP];
            lt_cpu_dequantize(from + line * m->cols + col, LT_BF16, 1, LT_NVFP4_GROUP, values);
            to.scales[col / LT_NVFP4_GROUP] = lt_to_fp4(values, global_scale, to.values + col / 2);
        }
    }
}

void lt_cpu_quantise(lt_backend *backend, const lt_quantise_params *p) {
    (void)backend;
    const lt_matrix *to = &p->to;
    if (to->dtype == LT_NVFP4) {
        quantise_fp4(p->from.data, to);
        return;
    }
    int64_t values = (int64_t)to->count * to->rows * to->cols;
#pragma omp parallel for collapse(3) if (lt_cpu_worth_threads(values * LT_SCALAR_WORK))
    for (int64_t index = 0; index < to->count; index++) {
        for (int32_t row = 0; row < to->rows; row += LT_SCALE_BLOCK) {
            for (int32_t col = 0; col < to->cols; col += LT_SCALE_BLOCK) {
                int64_t at = (index * to->rows + row) * to->cols + col;
                int64_t scale_row = index * lt_scale_rows(to->rows) + row / LT_SCALE_BLOCK;
                to->scales[scale_row * lt_scale_stride(to->cols) + col / LT_SCALE_BLOCK] =
                    lt_to_fp8_block((const uint16_t *)p->from.data + at, (uint8_t *)to->data + at, to->cols,
                                    LT_MIN(to->rows - row, LT_SCALE_BLOCK), LT_MIN(to->cols - col, LT_SCALE_BLOCK));
            }
        }
    }
}

void lt_cpu_pack_fp4(lt_backend *backend, const lt_pack_fp4_params *p) {
    (void)backend;
    int32_t rows = LT_ROUND_UP(p->rows, LT_SCALE_BLOCK);
    int32_t first_row = p->first_block_row * LT_SCALE_BLOCK;
    memset(lt_cpu_fp4_row(&p->to, p->index, first_row).values, 0, lt_matrix_bytes(p->to.dtype, rows, p->to.cols));
    for (int32_t row = 0; row < p->rows; row++) {
        lt_fp4_row to = lt_cpu_fp4_row(&p->to, p->index, first_row + row);
        memcpy(to.values, p->values + row * p->value_stride, p->cols / 2);
        memcpy(to.scales, p->scales + row * p->scale_stride, p->cols / lt_fp4_group(p->to.dtype));
    }
}
