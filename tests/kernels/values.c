/* Random inputs come from tables of normal values, since real shapes need hundreds of millions of them. */
#include "tests/kernels/values.h"

#include <math.h>
#include <string.h>

enum { TABLE = 4096 };

static uint64_t state;
static const double e2m1_values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
static double fp8_values[256];
static float normal_f32[TABLE];
static uint16_t normal_bf16[TABLE];
static uint8_t normal_fp8[TABLE];

static uint64_t next(void) {
    state += 0x9E3779B97F4A7C15ULL;
    return lt_mix64(state);
}

uint32_t kt_below(uint32_t limit) {
    return (uint32_t)(next() % limit);
}

float kt_between(float low, float high) {
    return low + (high - low) * ((float)kt_below(1 << 23) + 0.5F) * 0x1p-23F;
}

void kt_shuffle(int32_t *values, int32_t count) {
    for (int32_t i = count - 1; i > 0; i--) {
        uint32_t other = kt_below(i + 1);
        int32_t value = values[i];
        values[i] = values[other];
        values[other] = value;
    }
}

double kt_round(double value, lt_dtype dtype) {
    if (dtype == LT_F32)
        return (float)value;
    int exponent;
    frexp(value, &exponent);
    int last_place = dtype == LT_BF16 ? exponent - 8 : LT_MAX(exponent - 4, -9);
    double rounded = ldexp(rint(ldexp(value, -last_place)), last_place);
    return dtype == LT_FP8 && fabs(rounded) > 448 ? copysign(448, value) : rounded;
}

static double round_group(double *values, int32_t count, bool binary) {
    double largest = 1e-4;
    for (int32_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(values[i]));
    /* Inputs that are exact in BF16 often fall on a tie, which only the same float32 quotient breaks the same way. */
    float scale = (float)largest / 448;
    if (binary)
        scale = (float)exp2(ceil(log2((double)scale)));
    for (int32_t i = 0; i < count; i++)
        values[i] = scale * kt_round((float)values[i] / scale, LT_FP8);
    return scale;
}

double kt_round_group(double *values, int32_t count) {
    return round_group(values, count, false);
}

void kt_round_binary_group(double *values, int32_t count) {
    round_group(values, count, true);
}

static double nearest_e2m1(double value) {
    int32_t best = 0;
    for (int32_t code = 1; code < 8; code++) {
        double middle = (e2m1_values[code - 1] + e2m1_values[code]) / 2;
        if (fabs(value) > middle || (fabs(value) == middle && code % 2 == 0))
            best = code;
    }
    return copysign(e2m1_values[best], value);
}

void kt_round_fp4(double *values, float global_scale) {
    double largest = 0;
    for (int32_t i = 0; i < 16; i++)
        largest = fmax(largest, fabs(values[i]));
    float unit = (float)kt_round((float)largest / 6 / global_scale, LT_FP8) * global_scale;
    for (int32_t i = 0; i < 16; i++)
        values[i] = unit == 0 ? 0 : unit * nearest_e2m1((float)values[i] / unit);
}

double kt_load(const void *stored, lt_dtype dtype, size_t index) {
    if (dtype == LT_FP8)
        return fp8_values[((const uint8_t *)stored)[index]];
    if (dtype == LT_F32)
        return ((const float *)stored)[index];
    uint32_t bits = (uint32_t)((const uint16_t *)stored)[index] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

void kt_store_bf16(void *stored, size_t index, double value) {
    float rounded = (float)kt_round(value, LT_BF16);
    uint32_t bits;
    memcpy(&bits, &rounded, sizeof bits);
    ((uint16_t *)stored)[index] = bits >> 16;
}

static void make_tables(void) {
    for (int32_t code = 0; code < 128; code++) {
        fp8_values[code] = code == 127 ? NAN : code < 8 ? ldexp(code, -9) : ldexp(1 + code % 8 / 8.0, code / 8 - 7);
        fp8_values[code + 128] = -fp8_values[code];
    }
    for (int32_t i = 0; i < TABLE; i++) {
        float radius = sqrtf(-2 * logf(kt_between(0, 1)));
        double value = i % 2 ? -normal_f32[i - 1] : radius * cosf(kt_between(0, 2 * M_PI));
        normal_f32[i] = (float)value;
        kt_store_bf16(normal_bf16, i, value);
        double rounded = kt_round(value * KT_FP8_DEVIATION, LT_FP8);
        while (fp8_values[normal_fp8[i]] != rounded)
            normal_fp8[i]++;
    }
}

void kt_seed(const char *name) {
    if (fp8_values[1] == 0)
        make_tables();
    for (state = 0; *name; name++)
        state = lt_mix64(state + (uint8_t)*name);
}

void kt_fill_normal(float *values, size_t count, float deviation) {
    for (size_t i = 0; i < count; i++) {
        float value = deviation * normal_f32[next() % TABLE];
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        bits &= 0xFFFF0000;
        memcpy(&values[i], &bits, sizeof bits);
    }
}

void kt_fill_stored(void *stored, lt_dtype dtype, size_t count) {
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++) {
        bits = i % 4 ? bits / TABLE : next();
        if (dtype == LT_FP8)
            ((uint8_t *)stored)[i] = normal_fp8[bits % TABLE];
        else if (dtype == LT_BF16)
            ((uint16_t *)stored)[i] = normal_bf16[bits % TABLE];
        else
            ((float *)stored)[i] = normal_f32[bits % TABLE];
    }
}

kt_buffer *kt_vector(size_t count, float low, float high) {
    kt_buffer *buffer = kt_input(count, sizeof(float));
    for (size_t i = 0; i < count; i++)
        ((float *)buffer->initial)[i] = kt_between(low, high);
    return buffer;
}

void kt_fill_rows(kt_buffer *buffer, int64_t first, int32_t rows, int64_t stride, int32_t width) {
    for (int32_t row = 0; row < rows; row++) {
        float *values = (float *)buffer->initial + first + row * stride;
        float size = exp2f(kt_between(-2, 1));
        for (int32_t i = 0; i < width; i += LT_SCALE_BLOCK)
            kt_fill_normal(values + i, LT_MIN(width - i, LT_SCALE_BLOCK), size * kt_between(0.5F, 1.5F));
    }
}

/* Most groups' scales lie between 8 and 448, and one in sixteen is zero or subnormal. The input scales are such that
 * the largest activations saturate under some of them. */
static void fill_fp4(kt_matrix *m) {
    lt_matrix s = m->shape;
    size_t groups = (size_t)s.count * s.rows * s.cols / 16;
    m->data = kt_input(s.count * lt_fp4_bytes(s.rows, s.cols), 1);
    m->codes = kt_input(groups, sizeof(uint64_t));
    m->group_scales = kt_input(groups, 1);
    for (size_t i = 0; i < groups; i++) {
        ((uint64_t *)m->codes->initial)[i] = next();
        ((uint8_t *)m->group_scales->initial)[i] = kt_below(16) ? 0x7E - kt_below(47) : kt_below(8);
    }
    float usual = 1 / (440 * sqrtf((float)s.cols));
    m->scales = kt_vector((size_t)s.count * lt_scale_rows(s.rows), 0.4F * usual, 1.6F * usual);
    m->input_scales = kt_vector(s.count, 0.002F, 0.02F);
}

/* Most scales are one of four neighbours, which differ between block rows. One in sixteen lies up to 2^20 lower, and as
 * many groups are zeros under a scale that is far off. */
static void fill_mxfp4(kt_matrix *m) {
    lt_matrix s = m->shape;
    size_t groups = (size_t)s.count * s.rows * s.cols / 32;
    m->data = kt_input(s.count * lt_matrix_bytes(s.dtype, s.rows, s.cols), 1);
    m->codes = kt_input(2 * groups, sizeof(uint64_t));
    m->group_scales = kt_input(groups, 1);
    m->scales = kt_input((size_t)s.count * lt_scale_rows(s.rows), sizeof(float));
    long usual = 127 - lrint(log2(1.6 * sqrt(s.cols)));
    for (size_t i = 0; i < groups; i++) {
        uint32_t kind = kt_below(16);
        long top = usual - (long)(i / (s.cols / 32) / 128 % 3 == 1);
        for (size_t half = 0; half < 2; half++)
            ((uint64_t *)m->codes->initial)[2 * i + half] = next() & (kind == 0 ? 0x8888888888888888 : UINT64_MAX);
        ((uint8_t *)m->group_scales->initial)[i] = kind == 0 ? 254 * kt_below(2) : top - kt_below(kind == 1 ? 21 : 4);
    }
}

float kt_limit(int32_t rows) {
    return rows % 3 ? 1.5F : 0;
}

kt_matrix kt_random_matrix(lt_dtype dtype, int32_t count, int32_t rows, int32_t cols) {
    kt_matrix m = {.shape = {.dtype = dtype, .count = count, .rows = rows, .cols = cols}};
    if (lt_is_4bit(dtype)) {
        (dtype == LT_NVFP4 ? fill_fp4 : fill_mxfp4)(&m);
        return m;
    }
    m.data = kt_input((size_t)count * rows * cols, lt_dtype_bytes(dtype));
    kt_fill_stored(m.data->initial, dtype, m.data->count);
    if (dtype == LT_BF16) {
        /* Divides by a power of two near the root of `cols`; no value of the table is near enough to 0 to underflow. */
        uint16_t exponent_step = (uint16_t)(lrint(log2(cols) / 2) << 7);
        for (size_t i = 0; i < m.data->count; i++)
            ((uint16_t *)m.data->initial)[i] -= exponent_step;
        return m;
    }
    int32_t stride = lt_scale_stride(cols);
    m.scales = kt_input((size_t)count * lt_scale_rows(rows) * stride, sizeof(float));
    for (size_t i = 0; i < m.scales->count; i++)
        if ((int32_t)(i % stride) * LT_SCALE_BLOCK < cols)
            ((float *)m.scales->initial)[i] = kt_between(0.4F, 1.6F) / (KT_FP8_DEVIATION * sqrtf((float)cols));
    return m;
}

/* Most scales are one of four neighbours, and one in sixteen lies up to 2^20 lower. */
kt_matrix kt_random_fine_matrix(int32_t count, int32_t rows, int32_t cols) {
    kt_matrix m = {.shape = {.dtype = LT_FP8, .count = count, .rows = rows, .cols = cols, .scale_block = 32}};
    m.data = kt_input((size_t)count * rows * cols, 1);
    kt_fill_stored(m.data->initial, LT_FP8, m.data->count);
    int32_t stride = lt_fp8_scale_stride(&m.shape), top = 1 - (int32_t)lrint(log2(KT_FP8_DEVIATION * sqrt(cols)));
    m.scales = kt_input((size_t)count * lt_fp8_scale_rows(&m.shape) * stride, sizeof(float));
    for (size_t i = 0; i < m.scales->count; i++)
        if ((int32_t)(i % stride) * 32 < cols)
            ((float *)m.scales->initial)[i] = ldexpf(1, top - (int32_t)kt_below(kt_below(16) ? 4 : 21));
    return m;
}

lt_matrix kt_device_matrix(const kt_matrix *matrix) {
    lt_matrix m = matrix->shape;
    m.data = kt_at(matrix->data, 0);
    m.scales = kt_at(matrix->scales, 0);
    m.input_scales = kt_at(matrix->input_scales, 0);
    return m;
}

double kt_fp4_weight(const kt_matrix *matrix, size_t index, int32_t row, int32_t col) {
    const lt_matrix *m = &matrix->shape;
    size_t at = (index * m->rows + row) * m->cols + col;
    int32_t code = ((const uint8_t *)matrix->codes->initial)[at / 2] >> (col % 2 ? 4 : 0) & 15;
    double value = code < 8 ? e2m1_values[code] : -e2m1_values[code - 8];
    if (m->dtype == LT_MXFP4)
        return ldexp(value, ((const uint8_t *)matrix->group_scales->initial)[at / 32] - 127);
    return value * kt_load(matrix->group_scales->initial, LT_FP8, at / 16) *
           ((const float *)matrix->scales->initial)[index * lt_scale_rows(m->rows) + row / 128];
}

/* Each matrix goes in two pieces, the later rows first. */
void kt_pack(lt_backend *backend, const kt_matrix *matrix) {
    lt_matrix m = kt_device_matrix(matrix);
    int32_t groups = m.cols / lt_fp4_group(m.dtype);
    int32_t middle = m.rows / 256 * 128;
    for (int32_t piece = 0; matrix->codes && piece < 2 * m.count; piece++) {
        int32_t first = piece % 2 ? 0 : middle;
        size_t group = ((size_t)(piece / 2) * m.rows + first) * groups;
        backend->ops->pack_fp4(backend, &(lt_pack_fp4_params){
                                            .rows = piece % 2 ? middle : m.rows - middle,
                                            .cols = m.cols,
                                            .values = kt_at(matrix->codes, group * lt_fp4_group(m.dtype) / 16),
                                            .scales = kt_at(matrix->group_scales, group),
                                            .value_stride = m.cols / 2,
                                            .scale_stride = groups,
                                            .to = m,
                                            .index = piece / 2,
                                            .first_block_row = first / 128,
                                        });
    }
}

bool kt_takes_fp8(lt_dtype dtype) {
    return dtype == LT_FP8 || dtype == LT_MXFP4;
}

unsigned kt_rounding_flag(lt_dtype dtype) {
    return kt_takes_fp8(dtype) ? KT_ROUNDS : dtype == LT_NVFP4 ? KT_ROUNDS_FP4 : 0;
}

bool kt_rounds(const lt_backend *backend, lt_dtype dtype) {
    return (kt_takes_fp8(dtype) && backend->options.activations == LT_ACTIVATIONS_FP8) ||
           (dtype == LT_NVFP4 && backend->options.activations == LT_ACTIVATIONS_NVFP4);
}

static double dot_fp4(const kt_matrix *matrix, size_t index, int32_t row, const double *x) {
    double sum = 0;
    for (int32_t col = 0; col < matrix->shape.cols; col++)
        sum += kt_fp4_weight(matrix, index, row, col) * x[col];
    return sum;
}

static double dot(const kt_matrix *matrix, size_t index, int32_t row, const double *x) {
    const lt_matrix *m = &matrix->shape;
    if (lt_is_4bit(m->dtype))
        return dot_fp4(matrix, index, row, x);
    int32_t side = m->scale_block ? m->scale_block : 128;
    size_t scale_row = (index * LT_CEIL_DIV(m->rows, side) + row / side) * lt_fp8_scale_stride(m);
    size_t start = (index * m->rows + row) * m->cols;
    double sum = 0;
    for (int32_t first = 0; first < m->cols; first += side) {
        double block = 0;
        for (int32_t col = first; col < LT_MIN(first + side, m->cols); col++)
            block += kt_load(matrix->data->initial, m->dtype, start + col) * x[col];
        sum += block * (matrix->scales ? ((const float *)matrix->scales->initial)[scale_row + first / side] : 1);
    }
    return sum;
}

void kt_multiply(const kt_matrix *matrix, int32_t index, bool gated, bool round, double *x, double *out) {
    bool fp4 = matrix->shape.dtype == LT_NVFP4;
    for (int32_t col = 0; round && fp4 && col < matrix->shape.cols; col += 16)
        kt_round_fp4(x + col, ((const float *)matrix->input_scales->initial)[index]);
    for (int32_t col = 0; round && !fp4 && col < matrix->shape.cols; col += 128)
        kt_round_group(x + col, LT_MIN(matrix->shape.cols - col, 128));
    int32_t width = matrix->shape.rows / (gated ? 2 : 1);
    double limit = matrix->shape.limit > 0 ? matrix->shape.limit : INFINITY;
    for (int32_t i = 0; i < width; i++) {
        out[i] = dot(matrix, index, i, x);
        if (gated) {
            double gate = fmin(out[i], limit);
            out[i] = gate / (1 + exp(-gate)) * fmax(-limit, fmin(dot(matrix, index, width + i, x), limit));
        }
    }
}

void kt_normalise(double *values, int32_t count, const float *weight, double eps) {
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += values[i] * values[i];
    for (int32_t i = 0; i < count; i++)
        values[i] *= weight[i] / sqrt(squares / count + eps);
}

void kt_dequantize(const float *from, int32_t count, double *to) {
    for (int32_t i = 0; i < count; i++)
        to[i] = from[i];
}

const char *kt_dtype_name(lt_dtype dtype) {
    static const char *const names[] = {"f32", "bf16", "fp8", "nvfp4", "mxfp4"};
    return names[dtype];
}
