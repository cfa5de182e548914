/* Everything that writes V4's cache: the window, the compressors, the indexer's queries, and snapshots. */
#include "kernels/cpu/indexer.h"
#include "kernels/numbers.h"
#include "kernels/v41_attention.h"

static void rotate_end(float *x, int32_t dim, int32_t rope_dim, const float *angles) {
    lt_cpu_rotate(x + dim - rope_dim, rope_dim, true, angles);
}

static void put_key(lt_v4_cache cache, const float *x, char *to) {
    int32_t plain = lt_v4_plain_dim(cache);
    float scale = 1;
    if (cache.dtype == LT_FP8) {
        scale = lt_raise_to_power_of_two(
            lt_v4_unrounded_scale(lt_largest_magnitude(x, plain), lt_largest_magnitude(x + plain, cache.rope_dim)));
        memcpy(to + lt_v4_scale_offset(cache), &scale, sizeof scale);
    }
    for (int32_t i = 0; i < cache.head_dim; i++) {
        lt_dtype dtype = i < plain ? cache.dtype : lt_rotated_dtype(cache.dtype);
        lt_store_value(to, dtype, x[i] / scale);
        to += lt_dtype_bytes(dtype);
    }
}

/* What follows the rotation of the indexer's keys and queries. */
static void spread_and_round(lt_v4_cache cache, float *x) {
    lt_cpu_hadamard(x, cache.index_dim);
    for (float *group = x; cache.dtype == LT_FP8 && group < x + cache.index_dim; group += LT_V4_FP4_GROUP) {
        float scale = lt_raise_to_power_of_two(LT_MAX(lt_largest_magnitude(group, LT_V4_FP4_GROUP) / 6, 0x1p-126F));
        for (int32_t i = 0; i < LT_V4_FP4_GROUP; i++)
            group[i] = lt_from_e2m1(lt_to_e2m1(group[i] / scale)) * scale;
    }
}

static void round_in_groups(float *x, int32_t dim) {
    for (float *group = x; group < x + dim; group += LT_V41_WINDOW_GROUP) {
        float scale = lt_raise_to_power_of_two(lt_fp8_scale(lt_largest_magnitude(group, LT_V41_WINDOW_GROUP)));
        for (int32_t i = 0; i < LT_V41_WINDOW_GROUP; i++)
            group[i] = lt_from_fp8(lt_to_fp8(group[i] / scale)) * scale;
    }
}

static void store_window_key(const lt_v4_store_params *p, int32_t row) {
    lt_v4_cache cache = p->cache;
    const lt_sequence *sequence = lt_cpu_sequence_of(&p->batch, row);
    float x[LT_V4_MAX_DIM];
    lt_cpu_rms_norm((const float *)p->key + row * p->key_stride, p->norm_weight, p->eps, cache.head_dim, x);
    rotate_end(x, cache.head_dim, cache.rope_dim, p->angles + (size_t)row * cache.rope_dim);
    if (cache.shares_entries && cache.dtype == LT_FP8)
        round_in_groups(x, cache.head_dim);

    char *spilled = (char *)p->spilled + (size_t)row * lt_v4_key_bytes(cache);
    char *ring = lt_v4_ring_key(cache, sequence->slot, p->batch.position[row]);
    bool has_room = sequence->first_row + sequence->rows - row <= lt_v4_ring_keys(cache);
    if (has_room && sequence->rows > LT_V4_SLACK)
        memcpy(spilled, ring, lt_v4_key_bytes(cache));
    put_key(cache, x, has_room ? ring : spilled);
}

static void store_queries(const lt_v4_store_params *p, int32_t row) {
    int32_t dim = p->cache.index_dim;
    for (int32_t head = 0; head < p->indexer.heads; head++) {
        float x[LT_V4_MAX_DIM];
        memcpy(x, (const float *)p->index_query + row * p->index_query_stride + head * dim, dim * sizeof(float));
        rotate_end(x, dim, p->cache.rope_dim, p->angles + (size_t)row * p->cache.rope_dim);
        spread_and_round(p->cache, x);
        lt_cpu_put_index_query(&p->indexer, row, head, x, p->head_weight[row * p->head_weight_stride + head]);
    }
}

/* ---- The compressors ---- */

static void add_candidate(lt_v4_mean *mean, float value, float gate) {
    float lesser = expf(-fabsf(gate - mean->log_weight));
    mean->value += (value - mean->value) * (gate > mean->log_weight ? 1 : lesser) / (1 + lesser);
    mean->log_weight = LT_MAX(gate, mean->log_weight) + log1pf(lesser);
}

static void store_entry(const lt_v4_store_params *p, bool for_indexer, int32_t row, const lt_v4_mean *means) {
    lt_v4_cache cache = p->cache;
    int32_t width = for_indexer ? cache.index_dim : cache.head_dim;
    float x[LT_V4_MAX_DIM];
    float angles[LT_V4_MAX_DIM];
    for (int32_t i = 0; i < width; i++)
        x[i] = means[i].value;
    lt_cpu_rms_norm(x, (for_indexer ? p->index_compressor : p->compressor).norm_weight, p->eps, width, x);
    int32_t first_position = p->batch.position[row] + 1 - cache.ratio;
    lt_cpu_rope_angles(NULL, &(lt_rope_angles_params){1, cache.rope_dim / 2, &first_position, p->frequency, 1, angles});
    rotate_end(x, width, cache.rope_dim, angles);

    int32_t entry = p->batch.cache_row[row] / cache.ratio;
    if (for_indexer) {
        spread_and_round(cache, x);
        lt_cpu_put_index_key(lt_v4_index_cache(cache), entry, x);
    } else {
        put_key(cache, x, cache.entries + (size_t)entry * lt_v4_key_bytes(cache));
    }
}

/* The last `width` means are this block's entry. At ratio 4 those before them are the next block's. */
static void compress(const lt_v4_store_params *p, bool for_indexer, const lt_sequence *sequence) {
    static const lt_v4_mean empty = {0, -INFINITY};
    lt_v4_cache cache = p->cache;
    const lt_v4_compressor *c = for_indexer ? &p->index_compressor : &p->compressor;
    int32_t width = for_indexer ? cache.index_dim : cache.head_dim;
    int32_t channels = cache.ratio == LT_V4_INDEXED_RATIO ? 2 * width : width;
    size_t offset = for_indexer ? sizeof(lt_v4_mean) * 2 * cache.head_dim : 0;
    lt_v4_mean means[2 * LT_V4_MAX_DIM] = {0};
    if (sequence->position > 0)
        memcpy(means, lt_v4_ring_state(cache, sequence->slot, sequence->position - 1) + offset,
               channels * sizeof *means);

    for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->rows; row++) {
        int32_t position = p->batch.position[row];
        int32_t place = position % cache.ratio;
        for (int32_t i = channels - 1; place == 0 && i >= 0; i--)
            means[i] = i >= width && position > 0 ? means[i - width] : empty;
        for (int32_t i = 0; i < channels; i++)
            add_candidate(&means[i], c->value[row * c->stride + i],
                          c->gate[row * c->stride + i] + c->bias[place * channels + i]);
        memcpy(lt_v4_ring_state(cache, sequence->slot, position) + offset, means, channels * sizeof *means);
        if (place == cache.ratio - 1)
            store_entry(p, for_indexer, row, means + channels - width);
    }
}

void lt_cpu_v4_store(lt_backend *backend, const lt_v4_store_params *p) {
    (void)backend;
    const lt_batch *batch = &p->batch;
    int32_t compressors = p->cache.shares_entries ? 0 : (p->cache.ratio > 0) + (p->cache.ratio == LT_V4_INDEXED_RATIO);
    bool has_queries = compressors == 2 && p->indexer.queries;
    int64_t values = (int64_t)batch->rows * p->cache.head_dim * (1 + 4 * compressors);
#pragma omp parallel if (lt_cpu_worth_threads(values * LT_SCALAR_WORK))
    {
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int32_t s = 0; s < batch->sequences; s++)
            for (int32_t i = 0; i < compressors; i++)
                if (p->key && batch->sequence[s].rows > 0)
                    compress(p, i == 1, &batch->sequence[s]);
#pragma omp for schedule(dynamic, 8)
        for (int32_t row = 0; row < batch->rows; row++) {
            if (batch->cache_row[row] < 0)
                continue;
            if (p->key)
                store_window_key(p, row);
            if (has_queries && lt_keys_seen(batch->position[row], p->cache.ratio) > p->indexer.top_k)
                store_queries(p, row);
        }
    }
}

/* ---- Snapshots ---- */

static void move(const lt_v4_copy *copy, char *in_slot, char *saved, size_t bytes) {
    memcpy(copy->restores ? in_slot : saved, copy->restores ? saved : in_slot, bytes);
}

static void copy_layer(const lt_v4_copy *copy, lt_v4_cache cache, char *saved) {
    for (int32_t t = copy->position - cache.window; t < copy->position; t++, saved += lt_v4_key_bytes(cache))
        if (t >= 0)
            move(copy, lt_v4_ring_key(cache, copy->slot, t), saved, lt_v4_key_bytes(cache));
    for (int32_t t = copy->position - LT_V4_SNAPSHOT_STATES; t < copy->position; t++, saved += lt_v4_state_bytes(cache))
        if (t >= 0)
            move(copy, lt_v4_ring_state(cache, copy->slot, t), saved, lt_v4_state_bytes(cache));
}

void lt_cpu_v4_snapshots(lt_backend *backend, const lt_v4_snapshots_params *p) {
    (void)backend;
    size_t bytes = 0;
    for (int32_t layer = 0; layer < p->layers; layer++)
        bytes += lt_v4_snapshot_bytes(p->layer[layer]);
    for (const lt_v4_copy *copy = p->copy; copy < p->copy + p->copies; copy++) {
        size_t offset = copy->snapshot * bytes;
        for (int32_t layer = 0; copy->slot >= 0 && layer < p->layers; layer++) {
            copy_layer(copy, p->layer[layer], (char *)p->snapshots + offset);
            offset += lt_v4_snapshot_bytes(p->layer[layer]);
        }
    }
}
