/* Finds and decodes V4's keys on the host. */
#include "tests/kernels/v4_keys.h"

#include <math.h>

kt_buffer *kt_v4_layer(kt_buffer *(*make)(size_t, size_t), lt_v4_cache shape, const kt_batch *batch,
                       int32_t spare_slots) {
    return make(lt_v4_layer_bytes(shape, batch->page_count, batch->host.sequences + spare_slots), 1);
}

int32_t kt_v4_entry(const kt_batch *batch, const lt_sequence *sequence, int32_t ratio, int32_t index) {
    return kt_cache_row(batch, sequence, index * ratio) / ratio;
}

void kt_v4_read_key(lt_v4_cache cache, const char *key, double *values) {
    int32_t narrow = cache.dtype == LT_FP8 ? cache.head_dim - cache.rope_dim : 0;
    double scale = cache.dtype == LT_FP8 ? kt_load(key + narrow + 2 * cache.rope_dim, LT_F32, 0) : 1;
    for (int32_t i = 0; i < cache.head_dim; i++)
        values[i] = scale * (i < narrow ? kt_load(key, LT_FP8, i)
                                        : kt_load(key + narrow, lt_rotated_dtype(cache.dtype), i - narrow));
}

/* In each four bytes, the first two have the even values and the others the odd ones. */
static double fp4_at(const char *codes, int32_t i) {
    static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    unsigned code = (uint8_t)codes[i / 8 * 4 + i % 2 * 2 + i % 8 / 4] >> i % 4 / 2 * 4;
    return code & 8 ? -sizes[code & 7] : sizes[code & 7];
}

void kt_v4_read_entry(lt_v4_cache cache, const char *entry, double *values) {
    if (!cache.shares_entries || cache.dtype != LT_FP8) {
        kt_v4_read_key(cache, entry, values);
        return;
    }
    for (int32_t i = 0; i < cache.head_dim; i++)
        values[i] = fp4_at(entry, i) * kt_load(entry + cache.head_dim / 2, LT_FP8, i / 16);
}

void kt_v41_read_index_key(lt_dtype dtype, const char *keys, int32_t number, double *values) {
    const char *block = keys + (size_t)(number / 8) * 8 * 68;
    for (int32_t i = 0; i < LT_V41_INDEX_DIM; i++)
        values[i] = dtype == LT_FP8
                        ? ldexp(fp4_at(block + number % 8 * 64, i), (uint8_t)block[512 + number % 8 * 4 + i / 32] - 127)
                        : kt_load(keys, dtype, (size_t)number * LT_V41_INDEX_DIM + i);
}
