/* The forward pass knows nothing of this: an operation's layer and name are found from the weights that it uses. */
#include "model/nan_check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/mhc.h"
#include "kernels/numbers.h"
#include "kernels/v41_attention.h"

struct lt_finite_check {
    lt_ops ops; /* first, so that a back end's table leads here */
    const lt_ops *inner;
    const lt_model *model;
    lt_reporter reporter;
    bool has_reported;     /* in this step */
    bool is_gathered;      /* whether the rows are some of the batch's, picked for the head */
    int32_t layer;         /* of the latest weights */
    int32_t rows, dropped; /* of the batch, and of those the first that the pass has left behind */
    int32_t *cache_row;    /* [limits.rows]: a copy of the batch's */
};

/* `rows` runs of `count` runs of `width` values. */
typedef struct view {
    const void *data;
    lt_dtype dtype;
    int32_t rows, width;
    int64_t stride;
    int32_t count;
    int64_t count_stride;
} view;

static lt_finite_check *check_of(const lt_backend *backend) {
    return (lt_finite_check *)backend->ops;
}

static view dense(const void *data, lt_dtype dtype, int32_t rows, int32_t width) {
    return (view){.data = data, .dtype = dtype, .rows = rows, .width = width, .stride = width, .count = 1};
}

/* A failure of the device is left for the step's own wait to report. */
static bool fetch(lt_backend *backend, void *host, const void *device, size_t bytes) {
    backend->device->copy_out(backend, host, device, bytes);
    return lt_drain(backend, NULL) == 0;
}

static void report(lt_finite_check *check, const char *name, int32_t row, int64_t column, float value) {
    char layer[32] = "";
    if (check->layer != LT_NO_LAYER)
        snprintf(layer, sizeof layer, "layer %d, ", check->layer);
    lt_report(&check->reporter, "the step's first value that is not finite is in %s%s: %g at row %d, column %lld",
              layer, name, (double)value, row, (long long)column);
    check->has_reported = true;
}

static void inspect(lt_backend *backend, const char *name, view v) {
    lt_finite_check *check = check_of(backend);
    if (check->has_reported || !v.rows)
        return;
    size_t bytes =
        (size_t)((v.rows - 1) * v.stride + (v.count - 1) * v.count_stride + v.width) * lt_dtype_bytes(v.dtype);
    void *copy = malloc(bytes);
    bool has_copy = copy && fetch(backend, copy, v.data, bytes);
    for (int32_t row = 0; has_copy && row < v.rows && !check->has_reported; row++) {
        if (!check->is_gathered && check->cache_row[check->dropped + row] < 0)
            continue;
        for (int32_t run = 0; run < v.count; run++) {
            int64_t first = row * v.stride + run * v.count_stride;
            for (int64_t i = first; i < first + v.width && !check->has_reported; i++) {
                float value = v.dtype == LT_F32 ? ((const float *)copy)[i] : lt_from_bf16(((const uint16_t *)copy)[i]);
                if (!isfinite(value))
                    report(check, name, check->is_gathered ? row : check->dropped + row,
                           (int64_t)run * v.width + i - first, value);
            }
        }
    }
    free(copy);
}

/* The name of what `weight` produces, from its declaration. Notes its layer. */
static const char *locate(lt_backend *backend, const void *weight) {
    lt_finite_check *check = check_of(backend);
    const lt_weights *all = &check->model->weights;
    for (const lt_weight_label *label = all->labels; label < all->labels + all->label_count; label++) {
        if (label->data == weight) {
            check->layer = label->layer;
            return label->name.text;
        }
    }
    return "an unnamed tensor";
}

/* ---- The operations ---- */

static void begin_step(lt_backend *backend, const lt_begin_step_params *p) {
    lt_finite_check *check = check_of(backend);
    check->inner->begin_step(backend, p);
    check->is_gathered = false;
    check->rows = p->batch.rows;
    check->dropped = 0;
    if (p->repeats) /* which only a step's first pass has */
        check->has_reported = false;
    fetch(backend, check->cache_row, p->batch.cache_row, sizeof *check->cache_row * p->batch.rows);
}

static void cut_batch(lt_backend *backend, const lt_cut_batch_params *p) {
    lt_finite_check *check = check_of(backend);
    check->inner->cut_batch(backend, p);
    check->dropped = p->first_row;
}

static void embed(lt_backend *backend, const lt_embed_params *p) {
    lt_finite_check *check = check_of(backend);
    check->inner->embed(backend, p);
    check->layer = LT_NO_LAYER;
    inspect(backend, "embed_tokens", dense(p->out, LT_F32, p->rows, p->table.cols));
}

static void add_norm(lt_backend *backend, const lt_add_norm_params *p) {
    check_of(backend)->inner->add_norm(backend, p);
    check_of(backend)->is_gathered = p->gather != NULL;
    inspect(backend, locate(backend, p->weight), dense(p->out, backend->act, p->rows, p->dim));
}

static void mhc_mix(lt_backend *backend, const lt_mhc_mix_params *p) {
    check_of(backend)->inner->mhc_mix(backend, p);
    inspect(backend, locate(backend, p->norm_weight), dense(p->out, backend->act, p->rows, p->state.dim));
}

static void mhc_head(lt_backend *backend, const lt_mhc_head_params *p) {
    check_of(backend)->inner->mhc_head(backend, p);
    check_of(backend)->is_gathered = p->gather != NULL;
    if (p->out)
        inspect(backend, locate(backend, p->norm_weight), dense(p->out, backend->act, p->rows, p->state.dim));
}

static void norm(lt_backend *backend, const lt_norm_params *p) {
    check_of(backend)->inner->norm(backend, p);
    inspect(backend, locate(backend, p->weight), (view){p->x, backend->act, p->rows, p->dim, p->x_stride, .count = 1});
}

static void linear(lt_backend *backend, const lt_linear_params *p) {
    check_of(backend)->inner->linear(backend, p);
    /* Rows that are not the batch's tokens may hold padding's NaN. The norm that follows shows what was made of them.
     */
    if (p->rows != check_of(backend)->rows - check_of(backend)->dropped && !check_of(backend)->is_gathered)
        return;
    inspect(backend, locate(backend, p->weight.data),
            (view){p->out, p->out_f32 ? LT_F32 : backend->act, p->rows, p->weight.rows / (p->gated ? 2 : 1),
                   p->out_stride, p->weight.count, p->out_matrix_stride});
}

static void mla_attention(lt_backend *backend, const lt_mla_attention_params *p) {
    check_of(backend)->inner->mla_attention(backend, p);
    inspect(backend, "attention", dense(p->out, backend->act, p->batch.rows, p->heads * p->cache.latent_dim));
}

static void gqa_attention(lt_backend *backend, const lt_gqa_attention_params *p) {
    check_of(backend)->inner->gqa_attention(backend, p);
    inspect(backend, "attention", dense(p->out, backend->act, p->batch.rows, p->heads * p->cache.head_dim));
}

static void v4_attention(lt_backend *backend, const lt_v4_attention_params *p) {
    check_of(backend)->inner->v4_attention(backend, p);
    inspect(backend, "attention", dense(p->out, backend->act, p->batch.rows, p->heads * p->cache.head_dim));
}

static void route(lt_backend *backend, const lt_route_params *p) {
    check_of(backend)->inner->route(backend, p);
    inspect(backend, "mlp.gate", dense(p->routing.weight, LT_F32, p->rows, p->routing.top_k));
}

static void experts(lt_backend *backend, const lt_experts_params *p) {
    lt_finite_check *check = check_of(backend);
    check->inner->experts(backend, p);
    /* The routed slots are then not this batch's, or not all made here. The norm that follows shows their sum. */
    if (lt_routed_slots_travel(check->model->share.layout))
        return;
    inspect(backend, "mlp.experts", dense(p->out, backend->act, p->rows, p->routing.top_k * p->down.rows));
}

lt_finite_check *lt_finite_check_start(const lt_model *model, lt_reporter reporter) {
    lt_finite_check *check = malloc(sizeof *check);
    int32_t *cache_row = calloc((size_t)model->limits.rows, sizeof *cache_row);
    if (!check || !cache_row) {
        free(check);
        free(cache_row);
        return NULL;
    }
    const lt_ops *inner = model->backend->ops;
    *check =
        (lt_finite_check){.ops = *inner, .inner = inner, .model = model, .reporter = reporter, .cache_row = cache_row};
    check->ops.begin_step = begin_step;
    check->ops.cut_batch = cut_batch;
    check->ops.embed = embed;
    check->ops.add_norm = add_norm;
    check->ops.norm = norm;
    check->ops.linear = linear;
    check->ops.mla_attention = mla_attention;
    check->ops.gqa_attention = gqa_attention;
    check->ops.v4_attention = v4_attention;
    check->ops.mhc_mix = mhc_mix;
    check->ops.mhc_head = mhc_head;
    check->ops.route = route;
    check->ops.experts = experts;
    check->ops.mla_expanded = NULL;
    model->backend->ops = &check->ops;
    return check;
}

void lt_finite_check_end(lt_finite_check *check) {
    if (!check)
        return;
    check->model->backend->ops = check->inner;
    free(check->cache_row);
    free(check);
}
