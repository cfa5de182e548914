/* Latent attention: writing the paged cache. */
#include <string.h>

#include "tests/kernels/mla_case.h"

static const float eps = 1e-2F;

static void queue_store(const void *context, lt_backend *backend) {
    const kt_mla_case *c = context;
    lt_mla_store_params p = {
        .batch = kt_device_batch(&c->batch),
        .cache = kt_mla_cache(c),
        .kv = kt_at(c->kv, 0),
        .kv_stride = c->kv_stride,
        .norm_weight = kt_at(c->norm_weight, 0),
        .eps = eps,
        .angles = kt_at(c->angles, 0),
        .interleaved = c->interleaved,
        .heads = c->s.heads,
        .q_rope = kt_at(c->q, NOPE_DIM),
        .q_stride = c->q_stride,
        .q_head_stride = c->head_stride,
    };
    backend->ops->mla_store(backend, &p);
}

static void read_latent(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const kt_mla_case *c = context;
    (void)part;
    kt_mla_read(c, data, c->batch.host.cache_row[row], 0, c->s.latent_dim, values);
}

static void read_key(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const kt_mla_case *c = context;
    (void)part;
    kt_mla_read(c, data, c->batch.host.cache_row[row], c->s.latent_dim, c->s.rope_dim, values);
}

/* Returns the token's scale. */
static double stored_latent(const kt_mla_case *c, int32_t row, double *latent) {
    kt_dequantize((float *)c->kv->initial + row * c->kv_stride, c->s.latent_dim, latent);
    kt_normalise(latent, c->s.latent_dim, c->norm_weight->initial, eps);
    if (c->s.dtype == LT_FP8)
        return kt_round_group(latent, c->s.latent_dim);
    for (int32_t i = 0; i < c->s.latent_dim; i++)
        latent[i] = kt_round(latent[i], c->s.dtype);
    return 1;
}

static void latent_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    (void)backend;
    (void)part;
    stored_latent(context, row, want);
}

static void key_formula(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const kt_mla_case *c = context;
    (void)backend;
    (void)part;
    double latent[MAX_LATENT];
    double scale = stored_latent(c, row, latent);
    kt_dequantize((float *)c->kv->initial + row * c->kv_stride + c->s.latent_dim, c->s.rope_dim, want);
    kt_rotate(want, c->s.rope_dim, c->interleaved, c->angles, row);
    for (int32_t i = 0; i < c->s.rope_dim; i++)
        want[i] = scale * kt_round(want[i] / scale, lt_rotated_dtype(c->s.dtype));
}

static void query_formula(const void *context, const lt_backend *backend, int32_t row, int32_t head, double *want) {
    const kt_mla_case *c = context;
    (void)backend;
    kt_dequantize((float *)c->q->initial + kt_mla_query_at(c, row, head), c->s.rope_dim, want);
    kt_rotate(want, c->s.rope_dim, c->interleaved, c->angles, row);
}

static void check_store(const void *context, const lt_backend *backend) {
    const kt_mla_case *c = context;
    kt_rows rows = kt_real_rows(&c->batch, "latent", c->pages, 1, c->s.latent_dim);
    rows.read = read_latent;
    rows.formula = latent_formula;
    rows.bound = kt_cache_bound(backend, c->s.dtype);
    kt_check_rows(c, backend, &rows);

    rows = kt_real_rows(&c->batch, "rotated key", c->pages, 1, c->s.rope_dim);
    rows.read = read_key;
    rows.formula = key_formula;
    rows.bound = kt_cache_bound(backend, lt_rotated_dtype(c->s.dtype));
    kt_check_rows(c, backend, &rows);

    rows = kt_real_rows(&c->batch, "rotated query", c->q, c->s.heads, c->s.rope_dim);
    rows.first = NOPE_DIM;
    rows.stride = c->q_stride;
    rows.part_stride = c->head_stride;
    rows.formula = query_formula;
    rows.bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND;
    kt_check_rows(c, backend, &rows);
}

static void run_store(kt_mla_shape s, const kt_batch_shape *batch, bool interleaved) {
    if (!kt_begin(s.dtype == LT_F32 ? KT_CPU_ONLY : 0, "mla_store %s %d+%d heads=%d %s %s", kt_dtype_name(s.dtype),
                  s.latent_dim, s.rope_dim, s.heads, interleaved ? "interleaved" : "half-split", batch->name))
        return;
    kt_mla_case c = kt_mla_make(s, batch, kt_output);
    int32_t dim = s.latent_dim + s.rope_dim;
    c.interleaved = interleaved;
    c.kv_stride = dim + 24;
    c.kv = kt_input(c.batch.host.rows * c.kv_stride, KT_ACT);
    c.norm_weight = kt_vector(s.latent_dim, 0.5F, 1.5F);
    c.angles = kt_random_angles(c.batch.host.rows, s.rope_dim / 2);
    for (int32_t row = 0; row < c.batch.host.rows; row++) {
        if (!kt_is_junk_row(&c.batch, row)) {
            kt_fill_rows(c.kv, row * c.kv_stride, 1, 0, dim);
            kt_fill_rows(c.q, kt_mla_query_at(&c, row, 0), s.heads, c.head_stride, s.rope_dim);
        } else if (batch->junk) {
            kt_junk(c.kv, row * c.kv_stride, dim);
        }
        for (int32_t head = 0; head < s.heads; head++)
            kt_writable(c.q, kt_mla_query_at(&c, row, head), s.rope_dim);
    }
    memset(c.kv->initial, 0, c.batch.real_rows > 100 ? s.latent_dim * sizeof(float) : 0); /* the smallest scale */
    for (int32_t row = 0; row < c.batch.real_rows; row++) {
        for (int32_t i = 0; i < dim; i++)
            kt_writable(c.pages, kt_mla_value_at(&c, c.batch.host.cache_row[row], i),
                        lt_dtype_bytes(kt_mla_dtype(&c, i)));
        if (s.dtype == LT_FP8)
            kt_writable(c.pages, kt_mla_scale_at(&c, c.batch.host.cache_row[row]), sizeof(float));
    }
    kt_run(queue_store, check_store, &c);
}

static void store(void) {
    static const kt_mla_shape shapes[] = {
        {LT_FP8, 512, 64, .heads = 16}, {LT_BF16, 512, 64, .heads = 20}, {LT_FP8, 512, 64, .heads = 128},
        {LT_FP8, 96, 32, .heads = 3},   {LT_BF16, 64, 32, .heads = 4},   {LT_FP8, 32, 16, .heads = 2},
        {LT_F32, 96, 48, .heads = 2},
    };
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        for (const kt_batch_shape *batch = kt_store_batches; batch->name; batch++)
            run_store(shapes[i], batch, true);
        run_store(shapes[i], &kt_store_batches[1], false);
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(MAX_HEADS, MAX_LATENT));
    const struct CMUnitTest tests[] = {KT_TESTS(store)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
