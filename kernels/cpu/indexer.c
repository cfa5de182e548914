/* The indexer: its keys and queries, their logits, and the top-k. */
#include "kernels/cpu/indexer.h"

#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"
#include "kernels/v4_cache.h"

enum { MAX_DIM = 256 };

static float *scale_of(lt_index_cache cache, void *page, int32_t place) {
    return (float *)((char *)page + lt_index_scale_offset(cache)) + place;
}

static char *page_of(lt_index_cache cache, int32_t page) {
    return (char *)cache.pages + (size_t)page * lt_index_page_bytes(cache);
}

static char *query_page(const lt_indexer *indexer, int32_t row, int32_t head) {
    return (char *)indexer->queries + row * lt_index_query_bytes(indexer->cache, indexer->heads) +
           head / LT_PAGE_TOKENS * lt_index_page_bytes(indexer->cache);
}

const lt_sequence *lt_cpu_sequence_of(const lt_batch *batch, int32_t row) {
    const lt_sequence *sequence = batch->sequence;
    while (row >= sequence->first_row + sequence->rows)
        sequence++;
    return sequence;
}

static const int32_t *page_table_of(const lt_batch *batch, int32_t row) {
    return batch->pages + lt_cpu_sequence_of(batch, row)->first_page;
}

const int32_t *lt_cpu_view_pages(const lt_batch *batch, const lt_index_window *window, lt_index_view view,
                                 int32_t row) {
    return view.listed ? window->candidates.cache_row + (size_t)row * window->candidates.top_k
                       : page_table_of(batch, row);
}

/* ---- Storing ---- */

static void layer_norm(const lt_index_store_params *p, const float *x, float *out) {
    int32_t dim = p->indexer.cache.dim;
    float sum = 0;
    for (int32_t i = 0; i < dim; i++)
        sum += x[i];
    for (int32_t i = 0; i < dim; i++)
        out[i] = x[i] - sum / (float)dim;
    lt_cpu_rms_norm(out, p->norm_weight, p->eps, dim, out);
    for (int32_t i = 0; i < dim; i++)
        out[i] += p->norm_bias[i];
}

void lt_cpu_hadamard(float *x, int32_t dim) {
    for (int32_t step = 1; step < dim; step *= 2) {
        for (int32_t i = 0; i < dim; i++) {
            if (i & step) {
                float difference = x[i - step] - x[i];
                x[i - step] += x[i];
                x[i] = difference;
            }
        }
    }
    for (int32_t i = 0; i < dim; i++)
        x[i] /= sqrtf((float)dim);
}

static void store_vector(lt_index_cache cache, const float *x, float weight, char *page, int32_t place) {
    float largest = lt_largest_magnitude(x, cache.dim);
    float scale = cache.dtype == LT_FP8 ? lt_raise_to_power_of_two(lt_fp8_scale(largest)) : 1;
    for (int32_t i = 0; i < cache.dim; i++)
        lt_store_value(page + lt_plane_offset(place, i * lt_dtype_bytes(cache.dtype)), cache.dtype, x[i] / scale);
    *scale_of(cache, page, place) = scale * weight;
}

void lt_cpu_put_index_key(lt_index_cache cache, int32_t cache_row, const float *x) {
    store_vector(cache, x, 1, page_of(cache, cache_row / LT_PAGE_TOKENS), cache_row % LT_PAGE_TOKENS);
}

void lt_cpu_put_index_query(const lt_indexer *indexer, int32_t row, int32_t head, const float *x, float weight) {
    store_vector(indexer->cache, x, weight / sqrtf((float)(indexer->heads * indexer->cache.dim)),
                 query_page(indexer, row, head), head % LT_PAGE_TOKENS);
}

static void transform(const lt_index_store_params *p, int32_t row, float *x) {
    lt_cpu_rotate(x, p->rope_dim, p->interleaved, p->angles + (size_t)row * p->rope_dim);
    lt_cpu_hadamard(x, p->indexer.cache.dim);
}

static void store_row(const lt_index_store_params *p, int32_t row) {
    const lt_indexer *indexer = &p->indexer;
    int32_t dim = indexer->cache.dim;
    float x[MAX_DIM] = {0};
    if (p->key) {
        layer_norm(p, (const float *)p->key + row * p->key_stride, x);
        transform(p, row, x);
        lt_cpu_put_index_key(indexer->cache, p->batch.cache_row[row], x);
    }
    if (!p->query || p->batch.position[row] < indexer->top_k)
        return;
    for (int32_t head = 0; head < indexer->heads; head++) {
        memcpy(x, (const float *)p->query + row * p->query_stride + head * dim, dim * sizeof(float));
        transform(p, row, x);
        lt_cpu_put_index_query(indexer, row, head, x, p->head_weight[row * indexer->heads + head]);
    }
}

void lt_cpu_index_store(lt_backend *backend, const lt_index_store_params *p) {
    (void)backend;
    int64_t values = (int64_t)p->batch.rows * (p->indexer.heads + 1) * p->indexer.cache.dim;
#pragma omp parallel for if (lt_cpu_worth_threads(values * LT_SCALAR_WORK))
    for (int32_t row = 0; row < p->batch.rows; row++)
        if (p->batch.cache_row[row] >= 0)
            store_row(p, row);
}

/* ---- Scores ---- */

/* Without their scales, which may be negative for queries and so must follow the maximum. */
static void dequant_vectors(lt_index_cache cache, const char *page, int32_t first, int32_t count, float *out) {
    for (int32_t i = 0; i < count; i++) {
        _Alignas(float) char in_order[MAX_DIM * sizeof(float)];
        for (int32_t byte = 0; byte < cache.dim * lt_dtype_bytes(cache.dtype); byte += 16)
            memcpy(in_order + byte, page + lt_plane_offset(first + i, byte), 16);
        lt_cpu_dequantize(in_order, cache.dtype, 1, cache.dim, out + i * cache.dim);
    }
}

/* It divides a page, so a group of heads lies in one. */
enum { HEAD_GROUP = 32 };

static void add_heads(const lt_index_scores_params *p, int32_t row, int32_t first_head, float *scores) {
    lt_index_cache cache = p->indexer.cache;
    _Alignas(64) float dequantised[HEAD_GROUP * MAX_DIM];
    _Alignas(64) float keys[LT_PAGE_TOKENS * MAX_DIM];
    lt_tile_inputs queries = {.count = LT_MIN(p->indexer.heads - first_head, HEAD_GROUP)};
    char *heads = query_page(&p->indexer, row, first_head);
    const float *weights = scale_of(cache, heads, first_head % LT_PAGE_TOKENS);
    dequant_vectors(cache, heads, first_head % LT_PAGE_TOKENS, queries.count, dequantised);
    for (int32_t head = 0; head < queries.count; head++)
        queries.row[head] = dequantised + head * cache.dim;

    const int32_t *pages = page_table_of(&p->batch, row);
    int32_t seen = lt_keys_seen(p->batch.position[row], p->window.ratio);
    int32_t page_keys = lt_page_keys(p->window.ratio);
    for (int32_t first = 0; first < seen; first += page_keys) {
        int32_t tokens = LT_MIN(seen - first, page_keys);
        int32_t cache_row = pages[first / page_keys] * page_keys;
        char *page = page_of(cache, cache_row / LT_PAGE_TOKENS);
        const float *scales = scale_of(cache, page, cache_row % LT_PAGE_TOKENS);
        lt_tile dots = {0};
        dequant_vectors(cache, page, cache_row % LT_PAGE_TOKENS, tokens, keys);
        lt_cpu_add_dots(keys, tokens, cache.dim, &queries, 0, dots);
        for (int32_t head = 0; head < queries.count; head++)
            for (int32_t t = 0; t < tokens; t++)
                scores[first + t] += weights[head] * scales[t] * LT_MAX(dots[head][t], 0);
    }
}

static bool window_is_worth_threads(const lt_batch *batch, const lt_index_window *window, int32_t work_each) {
    int64_t pairs = 0;
    for (int32_t i = 0; i < window->rows; i++)
        pairs += lt_keys_seen(batch->position[window->first_row + i], window->ratio);
    return lt_cpu_worth_threads(pairs * work_each);
}

void lt_cpu_index_scores(lt_backend *backend, const lt_index_scores_params *p) {
    (void)backend;
    bool threads = window_is_worth_threads(&p->batch, &p->window, p->indexer.heads * p->indexer.cache.dim);
#pragma omp parallel for schedule(dynamic) if (threads)
    for (int32_t i = 0; i < p->window.rows; i++) {
        int32_t row = p->window.first_row + i;
        int32_t seen = lt_keys_seen(p->batch.position[row], p->window.ratio);
        if (seen <= p->indexer.top_k)
            continue;
        float *scores = p->window.scores + (size_t)i * p->window.stride;
        memset(scores, 0, seen * sizeof *scores);
        for (int32_t head = 0; head < p->indexer.heads; head += HEAD_GROUP)
            add_heads(p, row, head, scores);
    }
}

/* ---- Choosing ---- */

/* Ranks rise with the scores. */
static uint32_t rank_of(float score) {
    uint32_t bits = score == 0 ? 0 : lt_float_bits(score);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* Finds the rank of the last one chosen a byte at a time, and then takes all above it and the first that equal it. */
static void choose(const float *scores, int32_t count, const int32_t *pages, int32_t page_keys, int32_t wanted,
                   int32_t *out) {
    uint32_t threshold = 0;
    for (int32_t shift = 24; shift >= 0; shift -= 8) {
        int32_t histogram[256] = {0};
        for (int32_t t = 0; t < count; t++) {
            uint32_t digit = (rank_of(scores[t]) ^ threshold) >> shift;
            if (digit < 256)
                histogram[digit]++;
        }
        uint32_t digit = 255;
        while (digit > 0 && histogram[digit] < wanted)
            wanted -= histogram[digit--];
        threshold |= digit << shift;
    }
    for (int32_t t = 0; t < count; t++)
        if (rank_of(scores[t]) > threshold || (rank_of(scores[t]) == threshold && wanted-- > 0))
            *out++ = pages[t / page_keys] * page_keys + t % page_keys;
}

void lt_cpu_index_choose(lt_backend *backend, const lt_index_choose_params *p) {
    (void)backend;
    int32_t top_k = p->choice.top_k;
    bool threads = window_is_worth_threads(&p->batch, &p->window, 5 * LT_SCALAR_WORK);
#pragma omp parallel for schedule(dynamic) if (threads)
    for (int32_t i = 0; i < p->window.rows; i++) {
        int32_t row = p->window.first_row + i;
        lt_index_view view = lt_index_view_at(&p->window, p->batch.position[row]);
        if (view.count > top_k)
            choose(p->window.scores + (size_t)i * p->window.stride, view.count,
                   lt_cpu_view_pages(&p->batch, &p->window, view, row), view.page_keys, top_k,
                   p->choice.cache_row + (size_t)row * top_k);
    }
}
