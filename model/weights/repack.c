/* Cutting, padding, transposing and converting stored tensors on the host. */
#include "model/weights/repack.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "kernels/numbers.h"

enum { CHUNK_ELEMENTS = 4 << 20, GROUP = LT_NVFP4_GROUP };

/* F16 becomes a float by moving its fields into place; the product corrects the exponent's bias. */
static float from_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFU;
    float value = lt_bits_float(magnitude << 13 | (magnitude >= 0x7C00 ? 0x7F800000 : 0));
    return value * (half >> 15 ? -0x1p112F : 0x1p112F);
}

static float float_at(const void *values, lt_stored_type type, size_t index) {
    if (type == LT_STORED_F32)
        return ((const float *)values)[index];
    if (type == LT_STORED_E8M0)
        return lt_from_e8m0(((const uint8_t *)values)[index]);
    uint16_t half = ((const uint16_t *)values)[index];
    return type == LT_STORED_BF16 ? lt_from_bf16(half) : from_f16(half);
}

static bool same_type(lt_stored_type stored, lt_dtype dtype) {
    return stored == (dtype == LT_F32 ? LT_STORED_F32 : dtype == LT_BF16 ? LT_STORED_BF16 : LT_STORED_FP8);
}

int32_t lt_chunk_rows(const lt_tensor *tensor) {
    return LT_MAX(CHUNK_ELEMENTS / LT_SCALE_BLOCK / tensor->cols, 1) * LT_SCALE_BLOCK;
}

static size_t row_bytes(const lt_tensor *tensor) {
    return tensor->stored->bytes / (size_t)tensor->rows;
}

/* Of a row in a 4-bit type, or of a band in FP8. */
static size_t scale_row_bytes(const lt_tensor *tensor) {
    return tensor->scales ? tensor->scales->bytes / (size_t)tensor->scales->shape[0] : 0;
}

size_t lt_scratch_bytes(const lt_tensor *tensor, int32_t rows) {
    /* A run of rows may begin inside a band, and so reach one more. */
    size_t scale_rows = (size_t)(lt_is_4bit(tensor->format) ? rows : lt_scale_rows(rows) + 1);
    return row_bytes(tensor) * (size_t)rows + scale_row_bytes(tensor) * scale_rows;
}

/* compressed-tensors stores the reciprocals of ModelOpt's scalars. */
static int read_scalar(const lt_tensor *tensor, const lt_stored *stored, float *value, lt_error *error) {
    union {
        float whole;
        uint16_t half;
    } bytes = {0};
    int status = lt_stored_read(stored, 0, stored->bytes, &bytes, error);
    *value = stored->type == LT_STORED_F32 ? bytes.whole : float_at(&bytes.half, stored->type, 0);
    if (tensor->reciprocal_scales)
        *value = 1 / *value;
    return status;
}

static int read_global_scale(const lt_tensor *tensor, float *scale, lt_error *error) {
    int status = read_scalar(tensor, tensor->global_scale, scale, error);
    if (!status && (!isfinite(*scale) || *scale < 0))
        return lt_fail(error, -EINVAL, "tensor %s in %s is not a usable scale: it multiplies the weights by %g",
                       tensor->global_scale->name, tensor->global_scale->shard->name, (double)*scale);
    return status;
}

/* An expert that no calibration token reached is exported with 0, or its reciprocal. */
int lt_input_scale(const lt_tensor *tensor, float *scale, lt_error *error) {
    *scale = 0;
    int status = tensor->input_scale ? read_scalar(tensor, tensor->input_scale, scale, error) : 0;
    if (!isnormal(*scale) || *scale < 0)
        *scale = 0;
    return status;
}

/* Stored rows in memory, from `first` on, with their scales. Only the columns that were asked for are filled. */
typedef struct slab {
    const lt_tensor *tensor;
    int32_t first;
    size_t row_bytes, scale_row_bytes;
    uint8_t *values, *scales;
    float global_scale;
} slab;

/* Reads the piece's columns of its rows to where they lie in whole rows, of `width` bytes. Other ranks' columns are
 * left in the file, at the price of a call for each row. */
static int read_columns(const lt_tensor *tensor, const lt_stored *stored, size_t width, const lt_piece *piece,
                        uint8_t *out, lt_error *error) {
    if (piece->cols == tensor->cols)
        return lt_stored_read(stored, piece->row * width, piece->rows * width, out, error);
    size_t start = width * piece->col / tensor->cols, bytes = width * piece->cols / tensor->cols;
    int status = 0;
    for (size_t r = 0; r < (size_t)piece->rows && !status; r++)
        status = lt_stored_read(stored, (piece->row + r) * width + start, bytes, out + r * width + start, error);
    return status;
}

static int read_slab(const lt_tensor *tensor, const lt_piece *piece, void *scratch, slab *s, lt_error *error) {
    *s = (slab){tensor, piece->row, row_bytes(tensor), scale_row_bytes(tensor), .values = scratch};
    s->scales = s->values + s->row_bytes * (size_t)piece->rows;
    int status = read_columns(tensor, tensor->stored, s->row_bytes, piece, s->values, error);
    if (status || !tensor->scales)
        return status;
    if (!lt_is_4bit(tensor->format)) {
        size_t begin = s->scale_row_bytes * (size_t)(piece->row / LT_SCALE_BLOCK);
        size_t end = s->scale_row_bytes * (size_t)lt_scale_rows(piece->row + piece->rows);
        return lt_stored_read(tensor->scales, begin, end - begin, s->scales, error);
    }
    status = read_columns(tensor, tensor->scales, s->scale_row_bytes, piece, s->scales, error);
    return status || tensor->format != LT_NVFP4 ? status : read_global_scale(tensor, &s->global_scale, error);
}

/* The true values of a group of columns; only a vector's last group can be short. */
static void widen(const slab *s, int32_t row, int32_t col, float out[GROUP]) {
    const lt_tensor *tensor = s->tensor;
    const uint8_t *values = s->values + row * s->row_bytes;
    if (tensor->format == LT_NVFP4) {
        float scale = lt_from_fp8(s->scales[row * s->scale_row_bytes + col / GROUP]) * s->global_scale;
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = lt_from_e2m1(values[(col + i) / 2] >> i % 2 * 4) * scale;
    } else if (tensor->format == LT_FP8) {
        int32_t band = (s->first % LT_SCALE_BLOCK + row) / LT_SCALE_BLOCK;
        float scale = float_at(s->scales + band * s->scale_row_bytes, tensor->scales->type, col / LT_SCALE_BLOCK);
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = lt_from_fp8(values[col + i]) * scale;
    } else if (tensor->stored->type == LT_STORED_BF16 && col + GROUP <= tensor->cols) {
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = lt_from_bf16(((const uint16_t *)values)[col + i]);
    } else {
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = col + i < tensor->cols ? float_at(values, tensor->stored->type, (size_t)col + i) : 0;
    }
}

static void copy_values(const slab *s, const lt_piece *piece, size_t size, char *out) {
    for (size_t r = 0; r < (size_t)piece->rows; r++) {
        const uint8_t *from = s->values + r * s->row_bytes + piece->col * size;
        if (!piece->transposed) {
            memcpy(out + r * piece->to.cols * size, from, piece->cols * size);
            continue;
        }
        for (size_t c = 0; c < (size_t)piece->cols; c++)
            memcpy(out + (c * piece->to.cols + r) * size, from + c * size, size);
    }
}

static void convert_values(const slab *s, const lt_piece *piece, lt_dtype dtype, char *out) {
    size_t size = (size_t)lt_dtype_bytes(dtype);
    size_t row_step = piece->transposed ? size : size * piece->to.cols;
    size_t col_step = piece->transposed ? size * piece->to.cols : size;
    for (int32_t r = 0; r < piece->rows; r++) {
        for (int32_t c = 0; c < piece->cols; c += GROUP) {
            float values[GROUP];
            widen(s, r, piece->col + c, values);
            for (int32_t i = 0; i < LT_MIN(GROUP, piece->cols - c); i++)
                lt_store_value(out + r * row_step + (c + i) * col_step, dtype, values[i]);
        }
    }
}

/* Kernels index with these unchecked. */
static int narrow_ids(const slab *s, const lt_piece *piece, int32_t *out, lt_error *error) {
    const lt_tensor *tensor = s->tensor;
    for (size_t i = 0; i < (size_t)piece->rows * piece->cols; i++) {
        int64_t id = ((const int64_t *)s->values)[i];
        if (id < 0 || id >= tensor->id_limit)
            return lt_fail(error, -EINVAL, "tensor %s in %s names expert %" PRId64 ", but there are %d",
                           tensor->stored->name, tensor->stored->shard->name, id, tensor->id_limit);
        out[i] = (int32_t)id;
    }
    return 0;
}

int lt_repack_values(const lt_tensor *tensor, const lt_piece *piece, lt_dtype dtype, void *scratch, void *out,
                     lt_error *error) {
    bool same = same_type(tensor->stored->type, dtype);
    if (same && !piece->transposed && piece->cols == tensor->cols && piece->cols == piece->to.cols)
        return lt_stored_read(tensor->stored, piece->row * row_bytes(tensor), piece->rows * row_bytes(tensor), out,
                              error);
    slab s;
    int status = read_slab(tensor, piece, scratch, &s, error);
    if (status)
        return status;
    if (tensor->kind == LT_ID_TABLE)
        return narrow_ids(&s, piece, out, error);
    size_t size = (size_t)lt_dtype_bytes(dtype);
    memset(out, 0, size * lt_target_rows(piece) * piece->to.cols);
    if (same)
        copy_values(&s, piece, size, out);
    else
        convert_values(&s, piece, dtype, out);
    return 0;
}

int lt_repack_scales(const lt_tensor *tensor, const lt_piece *piece, float *out, lt_error *error) {
    void *scales = malloc(tensor->scales->bytes);
    if (!scales)
        return lt_fail(error, -ENOMEM, "out of memory");
    int status = lt_stored_read(tensor->scales, 0, tensor->scales->bytes, scales, error);
    size_t stride = (size_t)lt_scale_stride(piece->to.cols);
    size_t stored_stride = (size_t)lt_scale_rows(tensor->cols);
    size_t first = piece->row / LT_SCALE_BLOCK * stored_stride + piece->col / LT_SCALE_BLOCK;
    memset(out, 0, sizeof *out * stride * lt_scale_rows(lt_target_rows(piece)));
    for (int32_t r = 0; r < lt_scale_rows(piece->rows) && !status; r++)
        for (int32_t c = 0; c < lt_scale_rows(piece->cols); c++)
            out[piece->transposed ? c * stride + r : r * stride + c] =
                float_at(scales, tensor->scales->type, first + r * stored_stride + c);
    free(scales);
    return status;
}

/* ---- The 4-bit types ---- */

/* Magnitudes order as their bits do, with NaN above infinity, and integers compare in vectors. */
static uint32_t largest_bits(const slab *s, const lt_piece *piece, uint32_t largest) {
    for (int32_t r = 0; r < piece->rows; r++) {
        for (int32_t c = piece->col; c < piece->col + piece->cols; c += GROUP) {
            float values[GROUP];
            widen(s, r, c, values);
            for (int32_t i = 0; i < GROUP; i++)
                largest = LT_MAX(largest, lt_float_bits(fabsf(values[i])));
        }
    }
    return largest;
}

int lt_global_scale(const lt_tensor *tensor, const lt_piece *part, void *scratch, float *scale, lt_error *error) {
    if (tensor->format == LT_NVFP4)
        return read_global_scale(tensor, scale, error);
    uint32_t largest = 0;
    lt_piece chunk = part ? *part : (lt_piece){.rows = tensor->rows, .cols = tensor->cols};
    for (int32_t end = chunk.row + chunk.rows; chunk.row < end; chunk.row += chunk.rows) {
        chunk.rows = LT_MIN(lt_chunk_rows(tensor), end - chunk.row);
        slab s;
        int status = read_slab(tensor, &chunk, scratch, &s, error);
        if (status)
            return status;
        largest = largest_bits(&s, &chunk, largest);
    }
    *scale = lt_bits_float(largest) / LT_NVFP4_RANGE;
    if (!isfinite(*scale))
        return lt_fail(error, -EINVAL, "tensor %s in %s cannot be quantised: it holds infinity or NaN",
                       tensor->stored->name, tensor->stored->shard->name);
    return 0;
}

/* Gives false for a scale that is NaN, or a float that no byte stands for. */
static bool copy_e8m0(const uint8_t *from, lt_stored_type type, size_t first, size_t count, uint8_t *out) {
    if (type == LT_STORED_E8M0)
        return !memchr(memcpy(out, from + first, count), 0xFF, count);
    bool exact = true;
    for (size_t i = 0; i < count; i++) {
        float scale = float_at(from, type, first + i);
        out[i] = (uint8_t)(lt_float_bits(scale) >> 23);
        exact &= out[i] != 0xFF && lt_from_e8m0(out[i]) == scale;
    }
    return exact;
}

int lt_repack_fp4(const lt_tensor *tensor, const lt_piece *piece, float global_scale, void *scratch, uint8_t *out,
                  lt_error *error) {
    slab s;
    int status = read_slab(tensor, piece, scratch, &s, error);
    size_t value_bytes = (size_t)piece->cols / 2;
    size_t scale_bytes = (size_t)piece->cols / lt_fp4_group(tensor->dtype);
    for (int32_t r = 0; r < piece->rows && !status; r++) {
        uint8_t *codes = out + r * value_bytes;
        uint8_t *scales = out + piece->rows * value_bytes + r * scale_bytes;
        if (tensor->format == LT_MXFP4) {
            memcpy(codes, s.values + r * s.row_bytes + piece->col / 2, value_bytes);
            if (!copy_e8m0(s.scales + r * s.scale_row_bytes, tensor->scales->type, piece->col / LT_MXFP4_GROUP,
                           scale_bytes, scales))
                status = lt_fail(error, -EINVAL, "tensor %s in %s holds a scale that is not a power of two",
                                 tensor->scales->name, tensor->scales->shard->name);
            continue;
        }
        if (tensor->format == LT_NVFP4) {
            memcpy(codes, s.values + r * s.row_bytes + piece->col / 2, value_bytes);
            memcpy(scales, s.scales + r * s.scale_row_bytes + piece->col / GROUP, scale_bytes);
            continue;
        }
        for (int32_t c = 0; c < piece->cols; c += GROUP) {
            float values[GROUP];
            widen(&s, r, piece->col + c, values);
            scales[c / GROUP] = lt_to_fp4(values, global_scale, codes + c / 2);
        }
    }
    return status;
}
