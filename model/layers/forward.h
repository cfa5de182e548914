/* One step of a model, written once against kernels/ops.h, and the device memory that it works in. */
#pragma once

#include "kernels/backend.h"
#include "kernels/select/attention.h"
#include "model/memory/bump.h"
#include "model/memory/kv_pool.h"
#include "model/parallel/shard.h"
#include "model/step.h"
#include "model/weights/layout.h"

/* All zero unless a context can outgrow the indexer's top k. Only the choice lasts until attention. */
typedef struct lt_index_buffers {
    lt_sparse_indices choice;
    float *head_weight;     /* [rows][index_n_heads]; the architecture's to lay out */
    void *queries;          /* as in lt_indexer */
    lt_index_window window; /* at its largest */
} lt_index_buffers;

/* What several ranks need; unused ones are NULL. The experts' buffers share memory as `inner` does. */
typedef struct lt_exchange_buffers {
    lt_routing held;        /* of the rank's own experts, for lt_expert_rows rows */
    void *received;         /* act [lt_expert_rows][hidden]: their input */
    char *packets;          /* every rank's rows, on their way to the experts */
    char *combined;         /* act [hidden] for each of those, on the way back */
    void *vocabulary;       /* the batch's embeddings, or every rank's part of the logits */
    lt_proposal *proposals; /* these two: see lt_shard_sample_params */
    lt_weighing *weighings;
    int32_t *index;         /* [rows]: see lt_look_up_params */
    lt_sequence *sequences; /* [limits.sequences + 1]: of two micro-batches */
} lt_exchange_buffers;

/* Types and shapes are given per row; "act" is the back end's working type. */
typedef struct lt_buffers {
    int32_t *position, *cache_row;
    float *angles;   /* [rope pairs][2] */
    float *residual; /* [hidden] */
    void *normed;    /* act [hidden]: a sublayer's input */
    void *delta;     /* act [hidden]: its output, unless it has experts and one rank */

    /* Attention's buffers and the FFN's are the same memory. */
    void *qkv;      /* act [qkv.rows] */
    void *query;    /* act [q_b.rows] */
    void *absorbed; /* act [heads][latent]: the queries */
    void *mixed;    /* act [heads][latent]: attention's result */
    void *heads;    /* act [o.cols]; shares `absorbed` */
    void *inner;    /* act [down.cols] of a dense FFN, or [top_k][hidden] from experts */
    lt_routing routing;
    lt_index_buffers index;
    lt_exchange_buffers exchange;
    lt_own own, draft; /* the architecture's and the drafter's */

    float *logits;   /* [limits.logit_rows][vocab] */
    uint32_t *masks; /* one for each sample of the largest step: see lt_sample_params */

    int32_t *last_row; /* per slot: see lt_accept_params */

    lt_slot_state *slots; /* these three are per slot: see lt_sample_params */
    uint16_t *seen;
    float *bias;
} lt_buffers;

typedef struct lt_model {
    lt_backend *backend;
    lt_group *group;   /* NULL with one rank */
    bool divides_rows; /* of large batches among the ranks: see sublayers.c */
    lt_shard_spec share;
    lt_model_config config; /* the share's */
    lt_weights weights;
    lt_op_limits limits;
    lt_buffers buffers;
    lt_cache_spec cache;
    lt_kv_pool kv;
} lt_model;

/* Queues the whole step. What it queues depends on the addresses and counts in `step` alone, so it can be a graph. */
void lt_forward(const lt_model *model, const lt_step *step);

/* The most rows that the experts take at a time. Under data-parallel attention it may exceed limits.rows. */
int32_t lt_expert_rows(const lt_model *model);

lt_routing lt_take_routing(lt_bump *bump, size_t rows, int32_t experts, int32_t top_k);
static inline lt_attention_plan lt_select_for(const lt_model *model, lt_attention_shape shape) {
    return lt_select_attention(model->backend->device->describe(model->backend), shape);
}

/* Whether decoding takes a Hopper kernel for attention of this shape, whatever batch that was made for. */
static inline bool lt_attention_is_tuned(const lt_model *model, lt_attention_shape shape) {
    shape.batch_rows = shape.sequence_rows = 1;
    return lt_select_for(model, shape).kernel != LT_ATTENTION_SM80_PAGED;
}

/* `width` act values for each of the model's rows. */
static inline void *lt_take_rows(const lt_model *model, lt_bump *bump, int64_t width) {
    return lt_bump_take(bump, (size_t)model->limits.rows * (size_t)width * lt_dtype_bytes(model->backend->act));
}

/* Takes buffers.logits, with what ranks need beside it. */
void lt_vocabulary_lay_out(lt_model *model, lt_bump *bump);

/* Lays the FFN's buffers, and those of a drafter that shares their memory, over whatever is taken next from the bump.
 * Returns where they end. */
size_t lt_ffn_lay_out(lt_model *model, const lt_bump *bump);

/* Takes buffers.index.choice from the bump, and lays the indexer's other buffers over whatever is taken next. Returns
 * where they end. `ratio` is as in lt_index_window. */
size_t lt_indexer_lay_out(lt_model *model, int32_t ratio, lt_bump *bump);
