/* The expanded form of latent attention, against the operations that it stands for. */
#include <math.h>

#include "kernels/expanded.h"
#include "tests/kernels/mla_case.h"

typedef struct expanded_case {
    kt_mla_case mla;
    kt_matrix absorb_key, absorb_value;
    kt_buffer *heads;
    int32_t work_rows;
} expanded_case;

static void queue_heads(lt_backend *backend, int32_t rows, const kt_matrix *weight, const kt_buffer *x, int64_t stride,
                        int64_t head_stride, const kt_buffer *out) {
    backend->ops->linear(backend, &(lt_linear_params){.rows = rows,
                                                      .weight = kt_device_matrix(weight),
                                                      .x = kt_at(x, 0),
                                                      .x_stride = stride,
                                                      .x_matrix_stride = head_stride,
                                                      .out = kt_at(out, 0),
                                                      .out_stride = (int64_t)weight->shape.count * weight->shape.rows,
                                                      .out_matrix_stride = weight->shape.rows});
}

static void queue_expanded(const void *context, lt_backend *backend) {
    const expanded_case *e = context;
    const kt_mla_case *c = &e->mla;
    const lt_sequence *s = c->batch.host.sequence;
    if (!kt_mla_is_tuned(c, backend)) {
        queue_heads(backend, s->rows, &e->absorb_key, c->q, c->q_stride, c->head_stride, c->q_latent);
        kt_mla_queue(c, backend);
        queue_heads(backend, s->rows, &e->absorb_value, c->out, (int64_t)c->s.heads * MAX_LATENT, MAX_LATENT, e->heads);
        return;
    }
    backend->ops->mla_expanded(backend, &(lt_mla_expanded_params){.rows = s->rows,
                                                                  .position = s->position,
                                                                  .pages = kt_at(c->batch.pages, s->first_page),
                                                                  .cache = kt_mla_cache(c),
                                                                  .absorb_key = kt_device_matrix(&e->absorb_key),
                                                                  .absorb_value = kt_device_matrix(&e->absorb_value),
                                                                  .scale = c->scale,
                                                                  .query = kt_at(c->q, 0),
                                                                  .query_stride = c->q_stride,
                                                                  .out = kt_at(e->heads, 0),
                                                                  .work = kt_at(c->out, 0),
                                                                  .work_rows = e->work_rows,
                                                                  .choice = {c->top_k, kt_at(c->chosen, 0)}});
}

static void check_expanded(const void *context, const lt_backend *backend) {
    const expanded_case *e = context;
    kt_rows rows = kt_real_rows(&e->mla.batch, "heads", e->heads, e->mla.s.heads, LT_EXPANDED_DIM);
    rows.stride = (int64_t)rows.parts * LT_EXPANDED_DIM;
    rows.bound = (kt_bound){3e-2, 1e-2};
    if (backend->is_gpu)
        kt_check_rows(e, backend, &rows);
}

static void run_expanded(lt_dtype weights, int32_t heads, int32_t work_rows, int32_t top_k,
                         const kt_batch_shape *batch) {
    if (!kt_begin(0, "expanded %s heads=%d work=%d top=%d %s", kt_dtype_name(weights), heads, work_rows, top_k,
                  batch->name))
        return;
    expanded_case e = {kt_mla_make((kt_mla_shape){LT_FP8, MAX_LATENT, MAX_ROPE, .heads = heads}, batch, kt_input),
                       kt_random_matrix(weights, heads, MAX_LATENT, NOPE_DIM),
                       kt_random_matrix(weights, heads, LT_EXPANDED_DIM, MAX_LATENT), .work_rows = work_rows};
    kt_mla_case *c = &e.mla;
    c->scale = 1 / sqrtf(MAX_LATENT + MAX_ROPE);
    c->q_latent = kt_output((size_t)c->batch.host.rows * heads * MAX_LATENT, KT_ACT);
    c->out = kt_output((size_t)work_rows * heads * MAX_LATENT, KT_ACT);
    e.heads = kt_output((size_t)c->batch.host.rows * heads * LT_EXPANDED_DIM, KT_ACT);
    /* A rotated key times its scale is rounded to BF16, which would blur scores that are shifted by hundreds. */
    c->round_scales = batch->scores != KT_LEVEL;
    kt_mla_fill(c, c->batch.host.sequence);
    if (top_k) { /* the first fill has written the tokens that no list names, as a model would */
        c->top_k = top_k;
        c->chosen = kt_input((size_t)c->batch.host.rows * top_k, sizeof(int32_t));
        kt_mla_fill(c, c->batch.host.sequence);
    }
    for (int32_t i = 0; i < c->batch.host.rows * heads; i++) {
        float *query = (float *)c->q->initial + kt_mla_query_at(c, i / heads, i % heads) - NOPE_DIM;
        kt_fill_normal(query, c->head_stride, 1.5F);
        query[NOPE_DIM] = SHIFT_QUERY;
    }
    kt_run(queue_expanded, check_expanded, &e);
}

/* The least work buffer holds 256 to 384 tokens, so those cases take several windows. */
static void expanded(void) {
    run_expanded(LT_FP8, 16, KT_MAX_ROWS, 0, &(kt_batch_shape){"whole", .runs = {{1, 700, 700}}});
    run_expanded(LT_FP8, 32, KT_MAX_ROWS, 0, &(kt_batch_shape){"more items than blocks", .runs = {{1, 1000, 1100}}});
    run_expanded(LT_FP8, 16, 512, 0, &(kt_batch_shape){"growing", .runs = {{1, 512, 1301}}, .scores = KT_GROWING});
    run_expanded(LT_BF16, 3, 512, 0, &(kt_batch_shape){"falling", .runs = {{1, 511, 640}}, .scores = KT_FALLING});
    run_expanded(LT_FP8, 40, 512, 0, &(kt_batch_shape){"one row", .runs = {{1, 1, 129}}, .scores = KT_PEAKED});
}

/* Lists that begin within the chunk; and lists so short that many rows see nothing in a tile, or in a window. */
static void masked(void) {
    run_expanded(LT_FP8, 16, KT_MAX_ROWS, 300, &(kt_batch_shape){"whole", .runs = {{1, 701, 701}}});
    run_expanded(LT_FP8, 16, 512, 5, &(kt_batch_shape){"short lists", .runs = {{1, 500, 1301}}});
    run_expanded(LT_BF16, 3, KT_MAX_ROWS, 2048, &(kt_batch_shape){"long", .runs = {{1, 130, 19001}}});
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(MAX_HEADS, MAX_LATENT));
    const struct CMUnitTest tests[] = {KT_HALF(expanded, "_on_gpu", true), KT_HALF(masked, "_on_gpu", true)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
