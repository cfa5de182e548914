/* Writes a step's tokens into the KV pages, and rotates its queries. */
#include "kernels/cpu/cpu.h"
#include "kernels/numbers.h"

enum { MAX_HEAD_DIM = 256 };

/* The normalised latents. */
size_t lt_cpu_store_workspace(const lt_op_limits *limits) {
    return (size_t)limits->rows * limits->value_dim;
}

/* Where the two values of a rotated pair lie. */
typedef struct pair {
    int32_t a, b;
} pair;

static pair pair_at(int32_t i, int32_t dim, bool interleaved) {
    return interleaved ? (pair){2 * i, 2 * i + 1} : (pair){i, i + dim / 2};
}

static void turn(float *a, float *b, const float angle[2]) {
    float turned_a = *a * angle[0] - *b * angle[1];
    *b = *a * angle[1] + *b * angle[0];
    *a = turned_a;
}

void lt_cpu_rotate(float *x, int32_t dim, bool interleaved, const float *angles) {
    for (int32_t i = 0; i < dim / 2; i++) {
        pair at = pair_at(i, dim, interleaved);
        turn(&x[at.a], &x[at.b], angles + 2 * i);
    }
}

/* Returns what a token's values are divided by before they are stored, and records it if the cache is FP8. */
static float store_scale(char *scales, lt_dtype dtype, int32_t token, const float *values, int32_t count) {
    if (dtype != LT_FP8)
        return 1;
    float scale = lt_fp8_scale(lt_largest_magnitude(values, count));
    ((float *)scales)[token] = scale;
    return scale;
}

static void store_in_plane(char *plane, lt_dtype dtype, int32_t token, int32_t index, float value) {
    lt_store_value(plane + lt_plane_offset(token, index * lt_dtype_bytes(dtype)), dtype, value);
}

static void store_mla_row(const lt_mla_store_params *p, int32_t row, float *latent) {
    lt_mla_cache cache = p->cache;
    const float *kv = (const float *)p->kv + row * p->kv_stride;
    const float *angles = p->angles + (size_t)row * cache.rope_dim;
    char *page = (char *)cache.pages + (size_t)(p->batch.cache_row[row] / LT_PAGE_TOKENS) * lt_mla_page_bytes(cache);
    int32_t token = p->batch.cache_row[row] % LT_PAGE_TOKENS;

    lt_cpu_rms_norm(kv, p->norm_weight, p->eps, cache.latent_dim, latent);
    float scale = store_scale(page + lt_mla_scale_offset(cache), cache.dtype, token, latent, cache.latent_dim);
    for (int32_t i = 0; i < cache.latent_dim; i++)
        store_in_plane(page, cache.dtype, token, i, latent[i] / scale);

    for (int32_t i = 0; i < cache.rope_dim / 2; i++) {
        pair at = pair_at(i, cache.rope_dim, p->interleaved);
        float a = kv[cache.latent_dim + at.a];
        float b = kv[cache.latent_dim + at.b];
        turn(&a, &b, angles + 2 * i);
        store_in_plane(page + lt_mla_rope_offset(cache), lt_rotated_dtype(cache.dtype), token, at.a, a / scale);
        store_in_plane(page + lt_mla_rope_offset(cache), lt_rotated_dtype(cache.dtype), token, at.b, b / scale);
    }

    for (int32_t head = 0; head < p->heads; head++)
        lt_cpu_rotate((float *)p->q_rope + row * p->q_stride + head * p->q_head_stride, cache.rope_dim, p->interleaved,
                      angles);
}

void lt_cpu_mla_store(lt_backend *backend, const lt_mla_store_params *p) {
    float *latents = lt_cpu_of(backend)->workspace;
    int64_t values = (int64_t)p->batch.rows * (p->cache.latent_dim + p->heads * p->cache.rope_dim);
#pragma omp parallel for if (lt_cpu_worth_threads(values * LT_SCALAR_WORK))
    for (int32_t row = 0; row < p->batch.rows; row++)
        if (p->batch.cache_row[row] >= 0)
            store_mla_row(p, row, latents + (size_t)row * p->cache.latent_dim);
}

static void prepare_head(const lt_gqa_store_params *p, int32_t row, const float *norm_weight, float *x) {
    int32_t dim = p->cache.head_dim;
    if (norm_weight)
        lt_cpu_rms_norm(x, norm_weight, p->eps, dim, x);
    lt_cpu_rotate(x, dim, false, p->angles + (size_t)row * dim);
}

static void store_token(char *tokens, lt_dtype dtype, int32_t token, const float *values, int32_t dim, float scale) {
    for (int32_t i = 0; i < dim; i++)
        lt_store_value(tokens + (token * dim + i) * lt_dtype_bytes(dtype), dtype, values[i] / scale);
}

static void store_gqa_row(const lt_gqa_store_params *p, int32_t row) {
    lt_gqa_cache cache = p->cache;
    int32_t dim = cache.head_dim;
    char *page = (char *)cache.pages + (size_t)(p->batch.cache_row[row] / LT_PAGE_TOKENS) * lt_gqa_page_bytes(cache);
    int32_t token = p->batch.cache_row[row] % LT_PAGE_TOKENS;

    for (int32_t head = 0; head < p->heads; head++)
        prepare_head(p, row, p->q_norm_weight, (float *)p->q + row * p->stride + head * dim);

    for (int32_t head = 0; head < cache.kv_heads; head++) {
        char *part = page + head * lt_gqa_head_bytes(cache);
        float key[MAX_HEAD_DIM];
        memcpy(key, (const float *)p->k + row * p->stride + head * dim, dim * sizeof(float));
        prepare_head(p, row, p->k_norm_weight, key);
        store_token(part, lt_rotated_dtype(cache.dtype), token, key, dim, 1);

        const float *value = (const float *)p->v + row * p->stride + head * dim;
        float scale = store_scale(part + lt_gqa_scale_offset(cache), cache.dtype, token, value, dim);
        store_token(part + lt_gqa_value_offset(cache), cache.dtype, token, value, dim, scale);
    }
}

void lt_cpu_gqa_store(lt_backend *backend, const lt_gqa_store_params *p) {
    (void)backend;
    int64_t values = (int64_t)p->batch.rows * (p->heads + 2 * p->cache.kv_heads) * p->cache.head_dim;
#pragma omp parallel for if (lt_cpu_worth_threads(values * LT_SCALAR_WORK))
    for (int32_t row = 0; row < p->batch.rows; row++)
        if (p->batch.cache_row[row] >= 0)
            store_gqa_row(p, row);
}
