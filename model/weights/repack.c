/* Cutting, padding, transposing and converting stored tensors on the host. */
#include "model/weights/repack.h"

#include <errno.h>
#include <inttypes.h>

#include "kernels/numbers.h"

enum { CHUNK_ELEMENTS = 4 << 20, SLAB_BYTES = 1 << 20, GROUP = LT_NVFP4_GROUP };

/* F16 becomes a float by moving its fields into place; the multiplication corrects the exponent's bias. */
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

int32_t lt_chunk_rows(int32_t cols) {
    return LT_MAX(CHUNK_ELEMENTS / LT_SCALE_BLOCK / cols, 1) * LT_SCALE_BLOCK;
}

/* The bytes that `cols` of the tensor's columns take in a row of `stored`: its values, or its 4-bit type's scales. */
static size_t column_bytes(const lt_tensor *tensor, const lt_stored *stored, int32_t cols) {
    return stored->bytes / (size_t)tensor->rows * (size_t)cols / (size_t)tensor->cols;
}

/* FP8's scales are few, and are read at their full width. */
static size_t scale_row_bytes(const lt_tensor *tensor, int32_t cols) {
    if (lt_is_4bit(tensor->format))
        return column_bytes(tensor, tensor->scales, cols);
    return tensor->scales && tensor->kind != LT_ROW_TABLE ? tensor->scales->bytes / (size_t)tensor->scales->shape[0]
                                                          : 0;
}

size_t lt_scratch_bytes(const lt_tensor *tensor, int32_t rows, int32_t cols) {
    /* A run of rows may begin inside a scale block, and so reach one more. */
    size_t scale_rows = (size_t)(lt_is_4bit(tensor->format) ? rows : LT_CEIL_DIV(rows, tensor->scale_block) + 1);
    return SLAB_BYTES + column_bytes(tensor, tensor->stored, cols) * (size_t)rows +
           scale_row_bytes(tensor, cols) * scale_rows;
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

/* Reads the piece's columns of its rows into `out`, with no gaps. A tensor-parallel rank needs a few hundred bytes of
 * each row, so whole rows are read a slab at a time, into the first SLAB_BYTES of `scratch`, and cut there. */
static int read_columns(const lt_tensor *tensor, const lt_stored *stored, const lt_piece *piece, uint8_t *scratch,
                        uint8_t *out, lt_error *error) {
    size_t stride = column_bytes(tensor, stored, tensor->cols), bytes = column_bytes(tensor, stored, piece->cols);
    size_t start = piece->row * stride + column_bytes(tensor, stored, piece->col), rows = (size_t)piece->rows;
    if (bytes == stride)
        return lt_stored_read(stored, start, rows * bytes, out, error);
    size_t slab_rows = LT_MAX(SLAB_BYTES / stride, 1);
    int status = 0;
    for (size_t first = 0; first < rows && !status; first += slab_rows) {
        size_t count = LT_MIN(slab_rows, rows - first);
        uint8_t *to = out + first * bytes;
        status = lt_stored_read(stored, start + first * stride, (count - 1) * stride + bytes, count > 1 ? scratch : to,
                                error);
        for (size_t r = 0; count > 1 && r < count && !status; r++)
            memcpy(to + r * bytes, scratch + r * stride, bytes);
    }
    return status;
}

/* The rows of FP8 scales that the piece reaches. */
static int read_block_scales(const lt_tensor *tensor, const lt_piece *piece, void *out, lt_error *error) {
    size_t stride = scale_row_bytes(tensor, tensor->cols);
    size_t begin = stride * (size_t)(piece->row / tensor->scale_block);
    size_t end = stride * (size_t)LT_CEIL_DIV(piece->row + piece->rows, tensor->scale_block);
    return lt_stored_read(tensor->scales, begin, end - begin, out, error);
}

/* A piece in host memory as it is stored, with its scales. Rows and columns count from the piece's corner. */
typedef struct raw_piece {
    const lt_tensor *tensor;
    const lt_piece *piece;
    size_t row_bytes, scale_row_bytes;
    uint8_t *values, *scales;
    float global_scale;
} raw_piece;

static int read_piece(const lt_tensor *tensor, const lt_piece *piece, uint8_t *scratch, raw_piece *s, lt_error *error) {
    *s = (raw_piece){tensor, piece, column_bytes(tensor, tensor->stored, piece->cols),
                     scale_row_bytes(tensor, piece->cols), .values = scratch + SLAB_BYTES};
    s->scales = s->values + s->row_bytes * (size_t)piece->rows;
    int status = read_columns(tensor, tensor->stored, piece, scratch, s->values, error);
    if (status || !tensor->scales)
        return status;
    if (!lt_is_4bit(tensor->format))
        return read_block_scales(tensor, piece, s->scales, error);
    status = read_columns(tensor, tensor->scales, piece, scratch, s->scales, error);
    return status || tensor->format != LT_NVFP4 ? status : read_global_scale(tensor, &s->global_scale, error);
}

/* One group of columns. Only a vector's last group can be short. */
static void dequantise(const raw_piece *s, int32_t row, int32_t col, float out[GROUP]) {
    const lt_tensor *tensor = s->tensor;
    const lt_piece *piece = s->piece;
    const uint8_t *values = s->values + row * s->row_bytes;
    if (tensor->format == LT_NVFP4) {
        float scale = lt_from_fp8(s->scales[row * s->scale_row_bytes + col / GROUP]) * s->global_scale;
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = lt_from_e2m1(values[(col + i) / 2] >> i % 2 * 4) * scale;
    } else if (tensor->format == LT_FP8) {
        int32_t block = tensor->scale_block;
        const uint8_t *scales = s->scales + (piece->row % block + row) / block * s->scale_row_bytes;
        float scale = float_at(scales, tensor->scales->type, (piece->col + col) / block);
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = lt_from_fp8(values[col + i]) * scale;
    } else if (tensor->stored->type == LT_STORED_BF16 && col + GROUP <= piece->cols) {
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = lt_from_bf16(((const uint16_t *)values)[col + i]);
    } else {
        for (int32_t i = 0; i < GROUP; i++)
            out[i] = col + i < piece->cols ? float_at(values, tensor->stored->type, (size_t)col + i) : 0;
    }
}

static void copy_values(const raw_piece *s, const lt_piece *piece, size_t size, char *out) {
    for (size_t r = 0; r < (size_t)piece->rows; r++) {
        const uint8_t *from = s->values + r * s->row_bytes;
        if (!piece->transposed)
            memcpy(out + r * piece->to.cols * size, from, piece->cols * size);
        else if (size == 1)
            for (size_t c = 0; c < (size_t)piece->cols; c++)
                out[c * piece->to.cols + r] = (char)from[c];
        else
            for (size_t c = 0; c < (size_t)piece->cols; c++)
                memcpy(out + (c * piece->to.cols + r) * size, from + c * size, size);
    }
}

static void convert_values(const raw_piece *s, const lt_piece *piece, lt_dtype dtype, char *out) {
    size_t size = (size_t)lt_dtype_bytes(dtype);
    size_t row_step = piece->transposed ? size : size * piece->to.cols;
    size_t col_step = piece->transposed ? size * piece->to.cols : size;
    for (int32_t r = 0; r < piece->rows; r++) {
        for (int32_t c = 0; c < piece->cols; c += GROUP) {
            float values[GROUP];
            dequantise(s, r, c, values);
            for (int32_t i = 0; i < LT_MIN(GROUP, piece->cols - c); i++)
                lt_store_value(out + r * row_step + (c + i) * col_step, dtype, values[i]);
        }
    }
}

/* The range check matters: kernels index with these ids unchecked. */
static int narrow_ids(const raw_piece *s, const lt_piece *piece, int32_t *out, lt_error *error) {
    const lt_tensor *tensor = s->tensor;
    for (size_t i = 0; i < (size_t)piece->rows * piece->cols; i++) {
        int64_t id = ((const int64_t *)s->values)[i];
        if (id < 0 || id >= tensor->experts)
            return lt_fail(error, -EINVAL, "tensor %s in %s names expert %" PRId64 ", but there are %d",
                           tensor->stored->name, tensor->stored->shard->name, id, tensor->experts);
        out[i] = (int32_t)id;
    }
    return 0;
}

int lt_repack_values(const lt_tensor *tensor, const lt_piece *piece, lt_dtype dtype, void *scratch, void *out,
                     lt_error *error) {
    bool same = same_type(tensor->stored->type, dtype);
    if (same && !piece->transposed && piece->cols == piece->to.cols)
        return read_columns(tensor, tensor->stored, piece, scratch, out, error);
    raw_piece s;
    int status = read_piece(tensor, piece, scratch, &s, error);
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

static bool is_fine_scale(float scale) {
    return scale == 0 || (scale >= 0x1p-126F && scale <= LT_MAX_FINE_SCALE && lt_raise_to_power_of_two(scale) == scale);
}

int lt_repack_scales(const lt_tensor *tensor, const lt_piece *piece, void *scratch, float *out, lt_error *error) {
    int status = read_block_scales(tensor, piece, scratch, error);
    lt_matrix target = lt_target_of(piece);
    int32_t block = tensor->scale_block;
    size_t stride = (size_t)lt_fp8_scale_stride(&target), stored_stride = (size_t)tensor->scales->shape[1];
    size_t first = (size_t)(piece->col / block);
    memset(out, 0, sizeof *out * stride * lt_fp8_scale_rows(&target));
    for (int32_t r = 0; r < LT_CEIL_DIV(piece->rows, block) && !status; r++) {
        for (int32_t c = 0; c < LT_CEIL_DIV(piece->cols, block); c++) {
            float scale = float_at(scratch, tensor->scales->type, first + r * stored_stride + c);
            if (lt_has_fine_scales(&target) && scale == 0x1p-127F) /* E8M0 has no zero, and this stands for it */
                scale = 0;
            if (lt_has_fine_scales(&target) && !is_fine_scale(scale))
                return lt_fail(error, -ENOTSUP,
                               "tensor %s in %s holds the scale %g, but 32 x 32 blocks need powers of two up to %g",
                               tensor->scales->name, tensor->scales->shard->name, (double)scale,
                               (double)LT_MAX_FINE_SCALE);
            out[piece->transposed ? c * stride + r : r * stride + c] = scale;
        }
    }
    return status;
}

/* ---- The 4-bit types ---- */

/* Magnitudes order as their bits do, with NaN above infinity, and integers compare in vectors. */
static uint32_t largest_bits(const raw_piece *s, const lt_piece *piece, uint32_t largest) {
    for (int32_t r = 0; r < piece->rows; r++) {
        for (int32_t c = 0; c < piece->cols; c += GROUP) {
            float values[GROUP];
            dequantise(s, r, c, values);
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
        chunk.rows = LT_MIN(lt_chunk_rows(chunk.cols), end - chunk.row);
        raw_piece s;
        int status = read_piece(tensor, &chunk, scratch, &s, error);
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

/* Returns false for a scale that is NaN, or a float that E8M0 cannot hold. */
static bool copy_e8m0(const uint8_t *from, lt_stored_type type, size_t count, uint8_t *out) {
    if (type == LT_STORED_E8M0)
        return !memchr(memcpy(out, from, count), 0xFF, count);
    bool exact = true;
    for (size_t i = 0; i < count; i++) {
        float scale = float_at(from, type, i);
        out[i] = (uint8_t)(lt_float_bits(scale) >> 23);
        exact &= out[i] != 0xFF && lt_from_e8m0(out[i]) == scale;
    }
    return exact;
}

static int copy_fp4(const lt_tensor *tensor, const lt_piece *piece, uint8_t *scratch, uint8_t *out, lt_error *error) {
    size_t count = (size_t)piece->rows * piece->cols;
    uint8_t *scales = out + count / 2, *stored_scales = tensor->format == LT_NVFP4 ? scales : scratch + SLAB_BYTES;
    int status = read_columns(tensor, tensor->stored, piece, scratch, out, error);
    if (!status)
        status = read_columns(tensor, tensor->scales, piece, scratch, stored_scales, error);
    if (!status && tensor->format == LT_MXFP4 &&
        !copy_e8m0(stored_scales, tensor->scales->type, count / LT_MXFP4_GROUP, scales))
        return lt_fail(error, -EINVAL, "tensor %s in %s holds a scale that is not a power of two", tensor->scales->name,
                       tensor->scales->shard->name);
    return status;
}

int lt_repack_fp4(const lt_tensor *tensor, const lt_piece *piece, float global_scale, void *scratch, uint8_t *out,
                  lt_error *error) {
    if (lt_is_4bit(tensor->format))
        return copy_fp4(tensor, piece, scratch, out, error);
    raw_piece s;
    int status = read_piece(tensor, piece, scratch, &s, error);
    uint8_t *scales = out + (size_t)piece->rows * piece->cols / 2;
    for (int32_t r = 0; r < piece->rows && !status; r++) {
        for (int32_t c = 0; c < piece->cols; c += GROUP, out += GROUP / 2) {
            float values[GROUP];
            dequantise(&s, r, c, values);
            *scales++ = lt_to_fp4(values, global_scale, out);
        }
    }
    return status;
}
