/* Causal attention over the paged cache. Latent attention is grouped-query attention with one KV head, a key in two
 * parts and the first part for the value, so one routine serves both. A thread takes a block of queries that share a
 * KV head through the pages, keeping a running softmax for each. In sparse attention a block is one row's, and its
 * list takes the place of the pages. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"

/* Columns of a page that are dequantised to float at a time. */
enum { KEY_SLICE = 256, VALUE_SLICE = 64 };

/* One vector of each token in a page. */
typedef struct plane {
    int32_t offset; /* in bytes, within a KV head's part of the page */
    int32_t dim;
    lt_dtype dtype;
    bool scaled; /* by the token's scale */
} plane;

/* A part of the key, and the part of the queries that meets it. */
typedef struct key_part {
    plane key;
    const float *query;
    int64_t row_stride, head_stride;
} key_part;

typedef struct attention {
    const lt_batch *batch;
    const char *pages;
    int32_t kv_heads, head_bytes, scale_offset;
    bool swizzled;
    key_part part[2];
    int32_t parts;
    plane value;
    int32_t heads;
    float scale;
    float *out; /* [rows][heads][value.dim] */
    lt_sparse_indices choice;
} attention;

/* Up to a page's worth of tokens, from anywhere in the cache. */
typedef struct token_run {
    int32_t count;
    const char *page[LT_PAGE_TOKENS]; /* the KV head's part of it */
    int32_t place[LT_PAGE_TOKENS];
} token_run;

typedef struct query_block {
    int32_t count;
    lt_tile_inputs part[2];
    int32_t context[LT_TILE_INPUTS]; /* how many tokens the query sees; never less than for the one before */
    float *out[LT_TILE_INPUTS];      /* the sum of exp(score - largest) * value */
    float largest[LT_TILE_INPUTS];
    float total[LT_TILE_INPUTS]; /* the sum of exp(score - largest) */
} query_block;

/* Writes [tokens][length] floats, from `column` on. */
static void dequant_slice(const attention *a, const token_run *run, plane from, int32_t column, int32_t length,
                          float *out) {
    int32_t size = lt_dtype_bytes(from.dtype);
    for (int32_t i = 0; i < run->count; i++) {
        const char *page = run->page[i];
        int32_t token = run->place[i];
        const char *row = page + from.offset + (token * from.dim + column) * size;
        _Alignas(float) char in_order[KEY_SLICE * sizeof(float)];
        if (a->swizzled) {
            for (int32_t byte = 0; byte < length * size; byte += 16)
                memcpy(in_order + byte, page + from.offset + lt_plane_offset(token, column * size + byte), 16);
            row = in_order;
        }
        float scale = from.scaled ? ((const float *)(page + a->scale_offset))[token] : 1;
        lt_cpu_dequantize(row, from.dtype, scale, length, out + i * length);
    }
}

/* Turns the products of query i with its `seen` tokens of a page into weights, and returns the factor that brings the
 * query's earlier sums to the same footing. */
static float weigh(query_block *q, int32_t i, float scale, int32_t seen, float products[LT_PAGE_TOKENS]) {
    float largest = q->largest[i];
#pragma omp simd reduction(max : largest)
    for (int32_t token = 0; token < seen; token++) {
        products[token] *= scale;
        largest = LT_MAX(products[token], largest);
    }
    for (int32_t token = seen; token < LT_PAGE_TOKENS; token++)
        products[token] = -INFINITY;
    float keep = expf(q->largest[i] - largest);
    q->largest[i] = largest;
    q->total[i] = keep * q->total[i] + lt_cpu_exponentiate(products, largest);
    return keep;
}

static void attend_run(const attention *a, query_block *q, const token_run *run, int32_t first_position) {
    int32_t tokens = run->count;
    _Alignas(64) float slice[LT_PAGE_TOKENS * KEY_SLICE];
    lt_tile weights;
    memset(weights, 0, q->count * sizeof weights[0]);
    for (int32_t part = 0; part < a->parts; part++) {
        plane key = a->part[part].key;
        for (int32_t column = 0; column < key.dim; column += KEY_SLICE) {
            int32_t length = LT_MIN(key.dim - column, KEY_SLICE);
            dequant_slice(a, run, key, column, length, slice);
            lt_cpu_add_dots(slice, tokens, length, &q->part[part], column, weights);
        }
    }

    int32_t seen[LT_TILE_INPUTS];
    float keep[LT_TILE_INPUTS];
    for (int32_t i = 0; i < q->count; i++) {
        seen[i] = LT_MAX(LT_MIN(q->context[i] - first_position, tokens), 0);
        keep[i] = weigh(q, i, a->scale, seen[i], weights[i]);
    }

    for (int32_t column = 0; column < a->value.dim; column += VALUE_SLICE) {
        int32_t length = LT_MIN(a->value.dim - column, VALUE_SLICE);
        dequant_slice(a, run, a->value, column, length, slice);
        for (int32_t i = 0; i < q->count; i++)
            lt_cpu_add_weighted(slice, seen[i], length, weights[i], keep[i], q->out[i] + column);
    }
}

/* A KV head's queries are numbered by row, and then by head. */
static void attend_block(const attention *a, const lt_sequence *sequence, int32_t kv_head, int32_t first,
                         int32_t count) {
    int32_t group = a->heads / a->kv_heads;
    int32_t top_k = a->choice.top_k;
    bool sparse = top_k > 0 && sequence->position + first / group >= top_k;
    query_block q = {.count = count, .part = {{.count = count}, {.count = count}}};
    for (int32_t i = 0; i < count; i++) {
        int64_t row = sequence->first_row + (first + i) / group;
        int32_t head = kv_head * group + (first + i) % group;
        for (int32_t part = 0; part < a->parts; part++)
            q.part[part].row[i] =
                a->part[part].query + row * a->part[part].row_stride + head * a->part[part].head_stride;
        q.context[i] = sparse ? top_k : sequence->position + (first + i) / group + 1;
        q.out[i] = a->out + (row * a->heads + head) * a->value.dim;
        q.largest[i] = -INFINITY;
        memset(q.out[i], 0, a->value.dim * sizeof(float));
    }
    for (int32_t position = 0; position < q.context[count - 1]; position += LT_PAGE_TOKENS) {
        token_run run = {.count = LT_MIN(q.context[count - 1] - position, LT_PAGE_TOKENS)};
        for (int32_t i = 0; i < run.count; i++) {
            size_t cache_row =
                sparse ? a->choice.cache_row[(size_t)(sequence->first_row + first / group) * top_k + position + i]
                       : a->batch->pages[sequence->first_page + position / LT_PAGE_TOKENS] * LT_PAGE_TOKENS + i;
            run.page[i] = a->pages + (cache_row / LT_PAGE_TOKENS * a->kv_heads + kv_head) * a->head_bytes;
            run.place[i] = (int32_t)(cache_row % LT_PAGE_TOKENS);
        }
        attend_run(a, &q, &run, position);
    }
    for (int32_t i = 0; i < count; i++)
        for (int32_t k = 0; k < a->value.dim; k++)
            q.out[i][k] /= q.total[i];
}

static void attend(const attention *a) {
    const lt_batch *batch = a->batch;
    int64_t pairs = 0;
    for (int32_t s = 0; s < batch->sequences; s++)
        pairs += batch->sequence[s].rows * ((int64_t)batch->sequence[s].position + batch->sequence[s].rows);

#pragma omp parallel if (lt_cpu_worth_threads(2 * pairs * a->heads * a->value.dim))
    for (int32_t s = 0; s < batch->sequences; s++) {
        const lt_sequence *sequence = &batch->sequence[s];
        int32_t group = a->heads / a->kv_heads;
        int32_t dense_rows = sequence->rows;
        if (a->choice.top_k > 0)
            dense_rows = LT_MIN(dense_rows, LT_MAX(a->choice.top_k - sequence->position, 0));
        int32_t queries = dense_rows * group;
        /* Large blocks share the cost of dequantising a page; small ones let threads share a single token's heads. */
        int32_t block = queries > 4 * LT_TILE_INPUTS ? LT_TILE_INPUTS : LT_TILE_INPUTS / 4;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int32_t kv_head = 0; kv_head < a->kv_heads; kv_head++)
            for (int32_t first = 0; first < queries; first += block)
                attend_block(a, sequence, kv_head, first, LT_MIN(queries - first, block));
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int32_t row = dense_rows; row < sequence->rows; row++)
            for (int32_t head = 0; head < group; head += LT_TILE_INPUTS)
                attend_block(a, sequence, 0, row * group + head, LT_MIN(group - head, LT_TILE_INPUTS));
    }
}

/* The CPU needs no split-KV schedule, here or for MLA: threads take blocks as they come. */
void lt_cpu_gqa_plan(lt_backend *backend, const lt_gqa_plan_params *p) {
    (void)backend;
    (void)p;
}

void lt_cpu_mla_plan(lt_backend *backend, const lt_mla_plan_params *p) {
    (void)backend;
    (void)p;
}

void lt_cpu_mla_attention(lt_backend *backend, const lt_mla_attention_params *p) {
    (void)backend;
    lt_mla_cache cache = p->cache;
    plane latent = {0, cache.latent_dim, cache.dtype, cache.dtype == LT_FP8};
    plane rotated = {lt_mla_rope_offset(cache), cache.rope_dim, lt_rotated_dtype(cache.dtype), latent.scaled};
    attend(&(attention){
        .batch = &p->batch,
        .pages = cache.pages,
        .kv_heads = 1,
        .head_bytes = lt_mla_page_bytes(cache),
        .scale_offset = lt_mla_scale_offset(cache),
        .swizzled = true,
        .part = {{latent, p->q_latent, (int64_t)p->heads * latent.dim, latent.dim},
                 {rotated, p->q_rope, p->q_stride, p->q_head_stride}},
        .parts = 2,
        .value = latent,
        .heads = p->heads,
        .scale = p->scale,
        .out = p->out,
        .choice = p->choice,
    });
}

void lt_cpu_gqa_attention(lt_backend *backend, const lt_gqa_attention_params *p) {
    (void)backend;
    lt_gqa_cache cache = p->cache;
    plane key = {0, cache.head_dim, lt_rotated_dtype(cache.dtype), false};
    attend(&(attention){
        .batch = &p->batch,
        .pages = cache.pages,
        .kv_heads = cache.kv_heads,
        .head_bytes = lt_gqa_head_bytes(cache),
        .scale_offset = lt_gqa_scale_offset(cache),
        .part = {{key, p->q, p->q_stride, key.dim}},
        .parts = 1,
        .value = {lt_gqa_value_offset(cache), cache.head_dim, cache.dtype, cache.dtype == LT_FP8},
        .heads = p->heads,
        .scale = p->scale,
        .out = p->out,
    });
}
