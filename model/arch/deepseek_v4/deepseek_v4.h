/* What the files of DeepSeek-V4 share: config.c reads its keys, weights.c declares its tensors, cache.c its KV cache,
 * forward.c runs a step and its layers, attention.c a layer's attention, and mtp.c and dspark.c are its drafters. */
#pragma once

#include "kernels/mhc.h"
#include "kernels/v4_attention.h"
#include "model/arch/arch.h"
#include "model/layers/sublayers.h"
#include "model/weights/declare.h"

extern const lt_family lt_v4_families[];
extern const lt_naming lt_v4_naming;
extern const lt_drafter lt_v4_mtp;

/* The compression ratios beside 0. Layers of the first have an indexer, and blocks that overlap. */
enum { LT_INDEXED_RATIO = 4, LT_HEAVY_RATIO = 128 };

/* The keys that V4.1 has too: all but the drafter's and compress_ratios. */
void lt_v4_read_shared_keys(lt_key_reader *r, const json_t *root, int32_t usual_hash_layers,
                            const char *usual_expert_dtype, lt_model_config *c);
/* A list of 0, `low` and `high`. It may run past the last layer, with a 0 for each of the drafter's. */
void lt_v4_read_ratios(lt_key_reader *r, const json_t *ratios, int32_t low, int32_t high, lt_model_config *c);

/* ---- Weights ---- */

/* A compressor. Its two projections lie in its layer's `compress`. */
typedef struct lt_compressor_weights {
    int32_t value_row, gate_row;
    float *position_bias; /* ape: [ratio][channels] */
    float *norm;
} lt_compressor_weights;

/* lt_layer_weights.own. Of the common part, wq_a and wkv are in `qkv`, both wq_b in `q_b`, and wo_b is `o`. */
typedef struct lt_v4_layer {
    lt_mhc_weights attention_mhc, ffn_mhc;
    lt_matrix compress; /* BF16: the compressors' projections, and from index_weight_row on weights_proj */
    lt_compressor_weights compressor, index_compressor;
    int32_t index_weight_row;
    float *sinks;  /* one for each head */
    lt_matrix o_a; /* one matrix for each group of heads */
} lt_v4_layer;

/* lt_weights.own */
typedef struct lt_v4_weights {
    float *compress_frequency; /* of compress_rope */
    lt_mhc_weights head_mhc;
} lt_v4_weights;

static inline const lt_v4_layer *lt_v4_layer_of(const lt_layer_weights *w) {
    return LT_OWN(const lt_v4_layer, w->own);
}

void lt_v4_declare_weights(lt_weight_builder *b);
/* One layer of the model or of a drafter, as for lt_begin_layer, with `top_k` of `experts` routed experts. */
void lt_v4_declare_layer(lt_weight_builder *b, int32_t layer, const char *prefix, int32_t number, int32_t experts,
                         int32_t top_k);
/* Its two sublayers with their mHC and norms, but for what compresses. */
void lt_v4_declare_attention(lt_weight_builder *b, bool has_indexer, lt_layer_weights *w);
void lt_v4_declare_ffn(lt_weight_builder *b, int32_t layer, int32_t experts, int32_t top_k, lt_layer_weights *w);
/* hc_head_fn, hc_head_base and hc_head_scale. */
void lt_v4_declare_head_mhc(lt_weight_builder *b, lt_mhc_weights *to);

/* ---- The cache ---- */

enum { LT_V4_INDEX_KEYS, LT_V4_ENTRIES, LT_V4_SLOTS, LT_V4_REGIONS };

static inline lt_cache_bytes lt_v4_slot_region(lt_v4_cache format) {
    return (lt_cache_bytes){.slot = lt_v4_slot_bytes(format), .snapshot = lt_v4_snapshot_bytes(format)};
}

void lt_v4_declare_cache(const lt_model_config *config, lt_cache_spec *spec);
/* Until the pool is allocated, it gives only the shape. */
lt_v4_cache lt_compressed_cache(const lt_model *model, int32_t layer);
void lt_v4_copy_snapshots(const lt_model *model, const lt_v4_copy *copy, int32_t copies);

/* ---- The forward pass ---- */

/* lt_buffers.own, with types and shapes per row. Of the common part, `residual` has the embeddings, `mixed` attention's
 * result and `heads` that of wo_a. */
typedef struct lt_v4_buffers {
    void *streams;            /* act [LT_STREAMS][hidden] */
    lt_mhc_update *update[2]; /* sublayers take turns */
    float *pre[2];            /* [LT_STREAMS]: likewise, with hc_lags */
    float *compress_angles;   /* as lt_buffers.angles, for the layers that compress */

    /* These share memory with the FFN's. */
    float *compressor_input; /* [compress.rows] */
    void *spilled;           /* see lt_v4_store_params */
} lt_v4_buffers;

static inline const lt_v4_buffers *lt_v4_buffers_of(const lt_pass *p) {
    return LT_OWN(const lt_v4_buffers, p->buffers->own);
}

/* The buffers that last through a pass, and those from the projections to the cache. */
void lt_v4_lay_out_streams(lt_model *model, lt_bump *bump);
void lt_v4_lay_out_projections(lt_model *model, lt_bump *bump);
void lt_v4_lay_out(lt_model *model, lt_bump *bump);
void lt_v4_forward(const lt_model *model, const lt_step *step);

/* A sublayer's output, which is the common part's addends, goes into the streams when the next sublayer begins. */
typedef struct lt_v4_pass {
    lt_pass common;
    int32_t mixes;     /* so far; they take the two buffers of `update` and of `pre` in turn */
    bool has_update;   /* or else lt_mhc_state.update is NULL */
    int32_t first_row; /* of the step's batch, if the pass has dropped the rows before it */
} lt_v4_pass;

/* The step's own batch, with its streams started and its attention planned. */
lt_v4_pass lt_v4_begin_main_pass(const lt_model *model, const lt_step *step);
/* For lt_answer, which must be given such a pass's common part. */
lt_final_states lt_v4_final_states;

lt_mhc_state lt_v4_state(const lt_v4_pass *v);

/* Sets every stream to the embedding in buffers->residual. */
void lt_v4_start_streams(const lt_pass *p);

/* Begins a sublayer: leaves its input in buffers->normed. */
void lt_v4_mix(lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight);

/* Collapses the streams of some rows into buffers->normed, for the head. */
void lt_v4_collapse(const lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight, const int32_t *gather,
                    int32_t rows);
lt_mhc_head_params lt_v4_describe_collapse(const lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight,
                                           const int32_t *gather, int32_t rows);

/* Once for a pass, before any of its layers attends. */
void lt_v4_plan_attention(const lt_pass *p, int32_t first_layer);
/* From buffers->normed to the layer's cache, and to the pass's addends. */
void lt_v4_attend(lt_pass *p, int32_t layer);
/* The same in two parts, around the choice of entries. */
void lt_v4_begin_attention(const lt_pass *p, int32_t layer);
void lt_v4_finish_attention(lt_pass *p, int32_t layer, lt_v4_cache cache, lt_sparse_indices choice);
/* Only as far as the cache, in a layer that does not compress. */
void lt_v4_store_window(const lt_pass *p, int32_t layer);

/* What differs between the layers of V4 and of V4.1. */
typedef struct lt_v4_layer_calls {
    void (*attend)(lt_pass *p, int32_t layer);
    void (*skip_rows)(const lt_pass *p, lt_buffers *b, int32_t rows); /* as in lt_sublayers */
} lt_v4_layer_calls;

extern const lt_v4_layer_calls lt_v4_layers;

void lt_v4_run_layers(lt_v4_pass *v, const lt_v4_layer_calls *calls, int32_t first, int32_t end);

/* Of a token on one rank, without its compressed entries. */
int64_t lt_v4_layer_multiplications(const lt_model *model);

/* ---- DSpark ---- */

/* What differs between the DSpark of V4 and of V4.1, beside config->hc_lags. */
typedef struct lt_dspark_variant {
    bool targets_precede_layers;                /* a target is its layer's input; otherwise its output */
    const char *markov_embedding, *markov_head; /* tensors' names */
    /* As for lt_begin_layer, with `top_k` of `experts` routed experts. */
    void (*declare_layer)(lt_weight_builder *b, int32_t layer, const char *prefix, int32_t number, int32_t experts,
                          int32_t top_k);
} lt_dspark_variant;

/* Makes DSpark the drafter and returns true, if the config announces it. The model's own keys must have been read. */
bool lt_dspark_read_config(lt_key_reader *r, const json_t *root, const lt_dspark_variant *variant, lt_model_config *c);
/* The main pass calls it before each layer and after the last. It does nothing unless DSpark is loaded. */
void lt_dspark_take_means(const lt_v4_pass *v, int32_t layers_run);
/* Where those go, for the pass's rows. */
struct lt_row_tensor lt_dspark_means(const lt_pass *p);
/* The fewest layers_run at which a mean is taken, or INT32_MAX. */
int32_t lt_dspark_first_target(const lt_model *model);
