/* The parts from which an architecture builds its forward pass: forward.c has a step's two ends, embed_head.c its
 * embeddings and logits, layer.c GEMMs and norms, sublayers.c the sums over ranks, indexer.c the top-k of sparse
 * attention, and moe.c the experts. */
#pragma once

#include "model/layers/forward.h"

/* DeepSeek's code gives the norms of the two latents this value, whatever rms_norm_eps says. */
#define LT_LATENT_NORM_EPS 1e-6F

typedef struct lt_micro_batch lt_micro_batch;

/* A batch on its way through layers. A sublayer's output is added to the residual stream by the norm that follows. */
typedef struct lt_pass {
    const lt_model *model;
    lt_backend *backend;
    const lt_ops *ops;
    const lt_model_config *config;
    const lt_buffers *buffers;
    lt_batch batch;
    const void *addends;
    int32_t addend_count;
    const lt_rank_rows *rank_rows;    /* of every rank's batch; NULL if all have as many as this one */
    const lt_sequence *host_sequence; /* as in lt_step */
    int32_t *last_position;           /* as in lt_begin_step_params; NULL if attention is causal */
    lt_micro_batch *micro_batch;      /* NULL unless the ranks divide the rows */
    int32_t slice_row;                /* then, where this slice begins in the whole pass */
} lt_pass;

/* The step's own batch, with its embeddings in buffers->residual. */
lt_pass lt_begin_main_pass(const lt_model *model, const lt_step *step);
/* The batch of one of MTP's passes. */
lt_pass lt_begin_draft_pass(const lt_model *model, const lt_step *step, int32_t index);
/* DSpark's blocks, with their embeddings in buffers->residual. `rank_rows` is filled in, and must outlive the pass. */
lt_pass lt_begin_block_pass(const lt_model *model, const lt_step *step, int32_t *last_position,
                            lt_rank_rows *rank_rows);

/* The batch for attention and its plan, in which a row's position is that of the last key that it sees. */
static inline lt_batch lt_attending_batch(const lt_pass *p) {
    lt_batch batch = p->batch;
    batch.position = p->last_position ? p->last_position : batch.position;
    return batch;
}

/* The batch's embeddings: row i's is table[index[i]]. They last until the next look-up or logits. */
typedef struct lt_embeddings {
    lt_matrix table;
    const int32_t *index;
} lt_embeddings;

lt_embeddings lt_look_up(const lt_pass *p);
/* Into buffers->residual. */
void lt_embed(const lt_pass *p);

static inline size_t lt_act_bytes(const lt_pass *p, int64_t elements) {
    return (size_t)elements * lt_dtype_bytes(p->backend->act);
}

static inline void *lt_advance(const lt_pass *p, void *activations, int64_t elements) {
    return (char *)activations + lt_act_bytes(p, elements);
}

void lt_project(const lt_pass *p, lt_matrix weight, const float *bias, const void *x, int64_t x_stride, void *out);
/* From buffers->normed. */
void lt_project_to_f32(const lt_pass *p, lt_matrix weight, float *out);
void lt_project_to_residual(lt_pass *p, lt_matrix weight, const float *bias, const void *x);

/* Before the operation that makes a sublayer's output, during which another micro-batch's input can travel. */
void lt_before_output(const lt_pass *p);
/* Ends a sublayer whose output is in buffers->delta, if ranks have each made a part of it. */
void lt_sum_over_ranks(const lt_pass *p);

static inline bool lt_is_block_fp8(const lt_matrix *weight) {
    return weight->dtype == LT_FP8 && !lt_has_fine_scales(weight);
}

/* Into buffers->normed. `next` is NULL, or the weights of the GEMM or the experts that follow at once. */
void lt_add_norm(const lt_pass *p, const float *weight, const int32_t *gather, int32_t rows, const lt_matrix *next);

/* Puts the final states of some of the batch's rows into buffers->normed. */
typedef void lt_final_states(const lt_pass *p, const int32_t *gather, int32_t rows);

/* After the last layer: the step's scores and samples, the acceptance of its drafts, and the drafter. */
void lt_answer(const lt_pass *p, const lt_step *step, lt_final_states *final_states);

/* Of ranks that work on the same rows, only the first gets whole rows of logits. */
static inline bool lt_has_logits(const lt_pass *p) {
    return p->model->share.rank == 0 || p->model->share.layout.dp_attention;
}

/* From buffers->normed to buffers->logits. */
void lt_run_head(const lt_pass *p, int32_t rows);
/* From buffers->normed to samples, which every rank gets. `out` is as in lt_sample_params. */
void lt_draw(const lt_pass *p, const lt_step *step, const lt_sample_row *row, int32_t rows, lt_sampled *out);
/* Gives every rank the drafts of the one that sampled them. */
void lt_broadcast_drafts(const lt_pass *p);

static inline bool lt_is_sparse(const lt_pass *p) {
    return p->buffers->index.choice.top_k > 0;
}

/* Whether the ranks divide the indexer's rows. Its queries are then made only for each rank's own, as it chooses. */
bool lt_defers_index_queries(const lt_pass *p, const lt_layer_weights *w);
/* Projects the normalised latent in buffers->qkv to buffers->query, without any deferred queries. */
void lt_project_queries(const lt_pass *p, const lt_layer_weights *w, bool defers);

/* Stores the indexer's queries, and nothing else, for a slice of the pass that starts at its row `first`. */
typedef void lt_store_index_queries(const lt_pass *slice, int32_t layer, int32_t first, lt_indexer indexer);

/* Fills buffers->index.choice. `store` is called if the queries were deferred. */
void lt_choose_with(const lt_pass *p, int32_t layer, lt_indexer indexer, lt_store_index_queries *store);

/* From buffers->normed to buffers->inner. */
void lt_project_gated(const lt_pass *p, lt_matrix gate_up, lt_matrix down);
/* From buffers->normed to the pass's addends. A micro-batch's rows have been routed already. */
void lt_run_experts(lt_pass *p, const lt_layer_weights *w);

/* The multiplications of a token's FFN in one layer, on one rank. */
int64_t lt_ffn_multiplications(const lt_model *model);
