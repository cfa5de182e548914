/* Finds and decodes V4's keys on the host. */
#include "tests/kernels/v4_keys.h"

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
