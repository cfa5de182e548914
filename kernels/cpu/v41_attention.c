/* V4.1's compressor and indexer. */
#include "kernels/v41_attention.h"

#include "kernels/cpu/indexer.h"
#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"

enum { DIM = LT_V41_INDEX_DIM };

/* ---- FP4 ---- */

static void pack(const float *x, int32_t count, float scale, uint32_t *words) {
    memset(words, 0, (size_t)count / 2);
    for (int32_t i = 0; i < count; i++)
        words[i / 8] |= lt_to_e2m1(x[i] / scale) << lt_v41_code_shift(i);
}

static void unpack(const uint32_t *words, int32_t count, float scale, float *out) {
    for (int32_t i = 0; i < count; i++)
        out[i] = lt_from_e2m1(words[i / 8] >> lt_v41_code_shift(i)) * scale;
}

/* Returns the group's scale. */
static float pack_index_group(const float *x, uint32_t *words) {
    float scale = lt_raise_to_power_of_two(lt_v41_index_scale(lt_largest_magnitude(x, LT_V4_FP4_GROUP)));
    pack(x, LT_V4_FP4_GROUP, scale, words);
    return scale;
}

static void put_plain(const float *x, int32_t count, lt_dtype dtype, char *to) {
    for (int32_t i = 0; i < count; i++)
        lt_store_value(to + i * lt_dtype_bytes(dtype), dtype, x[i]);
}

static void put_entry(lt_v4_cache cache, const float *x, char *to) {
    if (cache.dtype != LT_FP8) {
        put_plain(x, cache.head_dim, cache.dtype, to);
        return;
    }
    for (int32_t i = 0; i < cache.head_dim; i += LT_V41_ENTRY_GROUP) {
        uint8_t scale = lt_to_fp8(lt_v41_entry_scale(lt_largest_magnitude(x + i, LT_V41_ENTRY_GROUP)));
        pack(x + i, LT_V41_ENTRY_GROUP, lt_from_fp8(scale), (uint32_t *)to + i / 8);
        to[cache.head_dim / 2 + i / LT_V41_ENTRY_GROUP] = (char)scale;
    }
}

void lt_cpu_unpack_entry(const char *entry, int32_t dim, float *out) {
    for (int32_t i = 0; i < dim; i += LT_V41_ENTRY_GROUP)
        unpack((const uint32_t *)entry + i / 8, LT_V41_ENTRY_GROUP,
               lt_from_fp8((uint8_t)entry[dim / 2 + i / LT_V41_ENTRY_GROUP]), out + i);
}

static void put_index_key(lt_v4_cache cache, int32_t number, const float *x) {
    char *block = lt_v41_index_block(cache, number / LT_V41_BLOCK_KEYS);
    char *values = block + lt_v41_index_value_offset(cache.dtype, number);
    if (cache.dtype != LT_FP8) {
        put_plain(x, DIM, cache.dtype, values);
        return;
    }
    for (int32_t i = 0; i < DIM; i += LT_V4_FP4_GROUP)
        block[lt_v41_index_scale_offset(number) + i / LT_V4_FP4_GROUP] =
            (char)(lt_float_bits(pack_index_group(x + i, (uint32_t *)values + i / 8)) >> 23);
}

static void get_index_key(lt_v4_cache cache, int32_t number, float *out) {
    const char *block = lt_v41_index_block(cache, number / LT_V41_BLOCK_KEYS);
    const char *values = block + lt_v41_index_value_offset(cache.dtype, number);
    if (cache.dtype != LT_FP8) {
        lt_cpu_dequantize(values, cache.dtype, 1, DIM, out);
        return;
    }
    for (int32_t i = 0; i < DIM; i += LT_V4_FP4_GROUP)
        unpack((const uint32_t *)values + i / 8, LT_V4_FP4_GROUP,
               lt_from_e8m0((uint8_t)block[lt_v41_index_scale_offset(number) + i / LT_V4_FP4_GROUP]), out + i);
}

/* ---- Storing ---- */

static bool completes_entry(const lt_batch *batch, int32_t ratio, int32_t row) {
    return batch->cache_row[row] >= 0 && (batch->position[row] + 1) % ratio == 0;
}

/* To the first position of the entry that ends at `position`. */
static void rotate_entry(lt_v4_cache cache, const float *frequency, int32_t position, float *x, int32_t dim) {
    float angles[LT_V4_MAX_DIM];
    int32_t first = position + 1 - cache.ratio;
    lt_cpu_rope_angles(NULL, &(lt_rope_angles_params){1, cache.rope_dim / 2, &first, frequency, 1, angles});
    lt_cpu_rotate(x + dim - cache.rope_dim, cache.rope_dim, true, angles);
}

static void compress_row(const lt_v41_compress_params *p, const lt_sequence *sequence, int32_t row) {
    lt_v4_cache cache = p->cache;
    int32_t dim = cache.head_dim, position = p->batch.position[row];
    float x[LT_V4_MAX_DIM], *latent = (float *)p->latent + (size_t)row * dim;
    memcpy(x, p->value + row * p->stride, sizeof *x * dim);
    if (cache.ratio == 2) {
        const float *gate = p->gate + row * p->stride;
        float *first = (float *)lt_v4_ring_key(p->pairs, sequence->slot, position / 2 * 2);
        if (position % 2 == 0) {
            memcpy(first, x, sizeof *x * dim);
            memcpy(first + dim, gate, sizeof *x * dim);
            return;
        }
        for (int32_t i = 0; i < dim; i++)
            x[i] += (first[i] - x[i]) / (1 + expf(gate[i] - first[dim + i]));
    }
    lt_cpu_rms_norm(x, p->norm_weight, p->eps, dim, latent);
    memcpy(x, latent, sizeof *x * dim);
    rotate_entry(cache, p->frequency, position, x, dim);
    put_entry(cache, x, lt_v4_entry(cache, p->batch.cache_row[row] / cache.ratio));
}

void lt_cpu_v41_compress(lt_backend *backend, const lt_v41_compress_params *p) {
    (void)backend;
    memset(p->latent, 0, sizeof(float) * p->batch.rows * p->cache.head_dim);
    for (const lt_sequence *s = p->batch.sequence; s < p->batch.sequence + p->batch.sequences; s++)
        for (int32_t row = s->first_row; row < s->first_row + s->rows; row++)
            compress_row(p, s, row);
}

void lt_cpu_v41_index_keys(lt_backend *backend, const lt_v41_index_keys_params *p) {
    (void)backend;
    for (int32_t row = 0; row < p->batch.rows; row++) {
        if (!completes_entry(&p->batch, p->cache.ratio, row))
            continue;
        float x[DIM];
        lt_cpu_rms_norm((const float *)p->key + (size_t)row * DIM, p->norm_weight, p->eps, DIM, x);
        rotate_entry(p->cache, p->frequency, p->batch.position[row], x, DIM);
        put_index_key(p->cache, p->batch.cache_row[row] / p->cache.ratio, x);
    }
}

void lt_cpu_v41_index_queries(lt_backend *backend, const lt_v41_index_queries_params *p) {
    (void)backend;
    const lt_v41_indexer *indexer = &p->indexer;
    int32_t rope_dim = indexer->cache.rope_dim;
    for (int32_t row = 0; row < p->batch.rows; row++) {
        if (lt_keys_seen(p->batch.position[row], indexer->cache.ratio) <= indexer->top_k)
            continue;
        float *x = (float *)indexer->query + row * indexer->query_stride;
        for (int32_t head = 0; head < indexer->heads; head++)
            lt_cpu_rotate(x + (head + 1) * DIM - rope_dim, rope_dim, true, p->angles + (size_t)row * rope_dim);
        for (int32_t i = 0; indexer->cache.dtype == LT_FP8 && i < indexer->heads * DIM; i += LT_V4_FP4_GROUP) {
            uint32_t words[LT_V4_FP4_GROUP / 8];
            float scale = pack_index_group(x + i, words);
            unpack(words, LT_V4_FP4_GROUP, scale, x + i);
        }
    }
}

/* ---- Scores ---- */

static void score_row(const lt_v41_index_scores_params *p, int32_t row, lt_index_view view, float *scores) {
    const lt_v41_indexer *indexer = &p->indexer;
    const int32_t *pages = lt_cpu_view_pages(&p->batch, &p->window, view, row);
    lt_tile_inputs queries = {.count = indexer->heads};
    for (int32_t head = 0; head < indexer->heads; head++)
        queries.row[head] = (const float *)indexer->query + row * indexer->query_stride + head * DIM;
    for (int32_t first = 0; first < view.count; first += LT_TILE_OUTPUTS) {
        _Alignas(64) float keys[LT_TILE_OUTPUTS * DIM];
        lt_tile dots = {0};
        int32_t count = LT_MIN(view.count - first, LT_TILE_OUTPUTS);
        for (int32_t i = 0, key = first; i < count; i++, key++)
            get_index_key(indexer->cache, pages[key / view.page_keys] * view.page_keys + key % view.page_keys,
                          keys + i * DIM);
        lt_cpu_add_dots(keys, count, DIM, &queries, 0, dots);
        for (int32_t i = 0; i < count; i++) {
            float sum = 0;
            for (int32_t head = 0; head < indexer->heads; head++)
                sum += indexer->head_weight[row * indexer->heads + head] * LT_MAX(dots[head][i], 0);
            scores[first + i] = sum / sqrtf((float)(indexer->heads * DIM));
        }
    }
}

static void score_blocks(const float *scores, int32_t count, float *blocks) {
    for (int32_t i = 0; i < count; i++) {
        float *block = &blocks[i / LT_V41_BLOCK_KEYS];
        *block = i == count - 1 ? INFINITY : i % LT_V41_BLOCK_KEYS ? fmaxf(*block, scores[i]) : scores[i];
    }
}

void lt_cpu_v41_index_scores(lt_backend *backend, const lt_v41_index_scores_params *p) {
    (void)backend;
#pragma omp parallel for schedule(dynamic) if (p->window.rows > 1)
    for (int32_t i = 0; i < p->window.rows; i++) {
        int32_t row = p->window.first_row + i;
        lt_index_view view = lt_index_view_at(&p->window, p->batch.position[row]);
        if (view.count <= p->indexer.top_k)
            continue;
        size_t first = (size_t)i * p->window.stride;
        score_row(p, row, view, p->window.scores + first);
        if (p->block_scores)
            score_blocks(p->window.scores + first, view.count, p->block_scores + first / LT_V41_BLOCK_KEYS);
    }
}
