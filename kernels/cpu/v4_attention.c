/* V4's attention. A thread takes some of one row's heads through that row's keys, with a running softmax for each. */
#include "kernels/v4_attention.h"

#include "kernels/cpu/indexer.h"
#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"

enum { HEAD_GROUP = 32, RUN_KEYS = LT_TILE_OUTPUTS };

/* The sums are of exp(score - largest), alone and times the keys. */
typedef struct softmax {
    float largest, total;
    float *sum;
} softmax;

static const char *key_at(const lt_v4_attention_params *p, int32_t row, const lt_sequence *sequence, lt_v4_view view,
                          int32_t i) {
    if (i < view.window_keys)
        return lt_v4_window_key(p->cache, p->spilled, *sequence, p->batch.position[row] + 1 - view.window_keys + i);
    i -= view.window_keys;
    int32_t page_keys = lt_page_keys(p->cache.ratio);
    size_t entry = view.listed ? p->choice.cache_row[(size_t)row * p->choice.top_k + i]
                               : p->batch.pages[sequence->first_page + i / page_keys] * page_keys + i % page_keys;
    return lt_v4_entry(p->cache, entry);
}

static void dequant_key(lt_v4_cache cache, const char *key, bool is_entry, float *out) {
    if (is_entry && lt_v4_has_fp4_entries(cache)) {
        lt_cpu_unpack_entry(key, cache.head_dim, out);
        return;
    }
    int32_t plain = lt_v4_plain_dim(cache);
    float scale = cache.dtype == LT_FP8 ? *(const float *)(key + lt_v4_scale_offset(cache)) : 1;
    lt_cpu_dequantize(key, cache.dtype, scale, plain, out);
    lt_cpu_dequantize(key + plain * lt_dtype_bytes(cache.dtype), lt_rotated_dtype(cache.dtype), scale, cache.rope_dim,
                      out + plain);
}

/* The result includes the scale of the scores. */
static void prepare_query(const lt_v4_attention_params *p, const float *q, const float *angles, float *out) {
    int32_t dim = p->cache.head_dim;
    for (int32_t i = 0; i < dim; i++)
        out[i] = p->skips_norm ? p->scale * q[i] : p->scale;
    if (!p->skips_norm)
        lt_cpu_rms_norm(q, out, p->eps, dim, out);
    lt_cpu_rotate(out + lt_v4_plain_dim(p->cache), p->cache.rope_dim, true, angles);
}

static void add_keys(softmax *s, float scores[RUN_KEYS], const float *keys, int32_t count, int32_t dim) {
    float largest = s->largest;
    for (int32_t i = 0; i < RUN_KEYS; i++) {
        scores[i] = i < count ? scores[i] : -INFINITY;
        largest = LT_MAX(scores[i], largest);
    }
    float keep = expf(s->largest - largest);
    s->largest = largest;
    s->total = keep * s->total + lt_cpu_exponentiate(scores, largest);
    lt_cpu_add_weighted(keys, count, dim, scores, keep, s->sum);
}

static void finish(lt_v4_cache cache, const softmax *s, const float *angles) {
    float back[LT_V4_MAX_DIM];
    for (int32_t i = 0; i < cache.head_dim; i++)
        s->sum[i] /= s->total;
    for (int32_t i = 0; i < cache.rope_dim; i++)
        back[i] = i % 2 ? -angles[i] : angles[i];
    lt_cpu_rotate(s->sum + lt_v4_plain_dim(cache), cache.rope_dim, true, back);
}

static void attend(const lt_v4_attention_params *p, int32_t row, int32_t first_head) {
    int32_t dim = p->cache.head_dim;
    const float *angles = p->angles + (size_t)row * p->cache.rope_dim;
    _Alignas(64) float prepared[HEAD_GROUP * LT_V4_MAX_DIM];
    _Alignas(64) float keys[RUN_KEYS * LT_V4_MAX_DIM];
    softmax heads[HEAD_GROUP];
    lt_tile_inputs queries = {.count = LT_MIN(p->heads - first_head, HEAD_GROUP)};
    for (int32_t i = 0; i < queries.count; i++) {
        int32_t head = first_head + i;
        prepare_query(p, (const float *)p->q + row * p->q_stride + head * dim, angles, prepared + i * dim);
        queries.row[i] = prepared + i * dim;
        heads[i] = (softmax){p->sinks[head], 1, (float *)p->out + ((size_t)row * p->heads + head) * dim};
        memset(heads[i].sum, 0, dim * sizeof(float));
    }

    const lt_sequence *sequence = lt_cpu_sequence_of(&p->batch, row);
    lt_v4_view view = lt_v4_view_at(p->cache, p->choice.top_k, p->batch.position[row]);
    for (int32_t first = 0; first < view.window_keys + view.entries; first += RUN_KEYS) {
        int32_t count = LT_MIN(view.window_keys + view.entries - first, RUN_KEYS);
        for (int32_t i = 0; i < count; i++)
            dequant_key(p->cache, key_at(p, row, sequence, view, first + i), first + i >= view.window_keys,
                        keys + i * dim);
        lt_tile scores;
        memset(scores, 0, queries.count * sizeof scores[0]);
        lt_cpu_add_dots(keys, count, dim, &queries, 0, scores);
        for (int32_t i = 0; i < queries.count; i++)
            add_keys(&heads[i], scores[i], keys, count, dim);
    }
    for (int32_t i = 0; i < queries.count; i++)
        finish(p->cache, &heads[i], angles);
}

/* Threads take rows as they come, so there is nothing to plan. */
void lt_cpu_v4_plan(lt_backend *backend, const lt_v4_plan_params *p) {
    (void)backend;
    (void)p;
}

void lt_cpu_v4_attention(lt_backend *backend, const lt_v4_attention_params *p) {
    (void)backend;
    int64_t work = (int64_t)p->batch.rows * p->heads * p->cache.window * p->cache.head_dim;
#pragma omp parallel for collapse(2) schedule(dynamic) if (lt_cpu_worth_threads(2 * work))
    for (int32_t row = 0; row < p->batch.rows; row++)
        for (int32_t head = 0; head < p->heads; head += HEAD_GROUP)
            if (p->batch.cache_row[row] >= 0)
                attend(p, row, head);
}
