/* What the files of DeepSeek-V4.1 share. It is V4 with other compressors and indexers, mHC that lags by one sublayer,
 * and Engram, so it builds on V4's records and sublayers. */
#pragma once

#include "kernels/engram.h"
#include "kernels/v41_attention.h"
#include "model/arch/deepseek_v4/deepseek_v4.h"

/* ---- config.c ---- */

enum { LT_V41_MAX_LAYERS = 256, LT_MAX_ENGRAM_LAYERS = 4 };

/* What a layer does beyond attending. */
enum { LT_KV_SOURCE = 1, LT_INDEX_SOURCE = 2, LT_CANDIDATE_SOURCE = 4, LT_HAS_ENGRAM = 8 };

/* lt_model_config.own */
typedef struct lt_v41_config {
    uint8_t roles[LT_V41_MAX_LAYERS];
    int32_t candidate_blocks; /* 0 without a candidate source */
    int32_t engram_layers, engram_layer_ids[LT_MAX_ENGRAM_LAYERS], engram_rows[LT_MAX_ENGRAM_LAYERS];
    int32_t engram_heads, engram_columns, engram_dim;
    int32_t engram_first_prime, engram_classes, engram_pad_token;
} lt_v41_config;

extern const lt_family lt_v41_families[];

static inline const lt_v41_config *lt_v41_config_of(const lt_model_config *c) {
    return LT_OWN(const lt_v41_config, c->own);
}

/* Whether a layer has any of the roles. */
static inline bool lt_v41_is(const lt_model_config *c, int32_t layer, int roles) {
    return layer < c->num_hidden_layers && lt_v41_config_of(c)->roles[layer] & roles;
}

/* The last layer up to `layer` that has any of the roles, or -1. */
int32_t lt_v41_latest(const lt_model_config *c, int32_t layer, int roles);

/* ---- weights.c ---- */

typedef struct lt_engram_weights {
    lt_row_table table;
    lt_engram_hash hash;
    lt_matrix projection; /* the rank's rows of wkv */
    lt_matrix query_weight, key_weight;
} lt_engram_weights;

/* lt_layer_weights.own. Of the common part, index_weights is weights_proj and index_norm is k_norm. */
typedef struct lt_v41_layer {
    lt_v4_layer v4;
    lt_matrix index_key; /* wk */
    lt_engram_weights engram;
} lt_v41_layer;

/* lt_weights.own */
typedef struct lt_v41_weights {
    lt_v4_weights v4;
    int32_t *class_of; /* [vocab]: see lt_engram_ngrams_params */
} lt_v41_weights;

static inline const lt_v41_layer *lt_v41_layer_of(const lt_model *model, int32_t layer) {
    return LT_OWN(const lt_v41_layer, model->weights.layers[layer].own);
}

void lt_v41_declare_weights(lt_weight_builder *b);
/* One layer of the model or of a drafter, as for lt_begin_layer, with `top_k` of `experts` routed experts. */
void lt_v41_declare_layer(lt_weight_builder *b, int32_t layer, const char *prefix, int32_t number, int32_t experts,
                          int32_t top_k);

/* ---- engram_hash.c and token_classes.c ---- */

/* Of the `index`-th Engram layer. Returns how many rows its primes add up to. */
int64_t lt_engram_hash_of(const lt_v41_config *c, int32_t index, lt_engram_hash *hash);

/* Numbers the tokens of a folder's tokenizer.json by their normalised text, and returns how many classes that makes, or
 * a negative errno. `class_of` has room for `vocab` ids; those without a token get class 0. */
int32_t lt_classify_tokens(const char *model_dir, int32_t vocab, int32_t *class_of, lt_error *error);

/* ---- cache.c ---- */

void lt_v41_declare_cache(const lt_model_config *config, lt_cache_spec *spec);
/* A layer's own window, with the entries and indexer keys of its KV source. */
lt_v4_cache lt_v41_cache(const lt_model *model, int32_t layer);
/* The rings of a layer's compressor and of Engram. */
lt_v4_cache lt_v41_pairs(const lt_model *model, int32_t layer);
lt_v4_cache lt_v41_history(const lt_model *model);
void lt_v41_copy_snapshots(const lt_model *model, const lt_v4_copy *copy, int32_t copies);

/* ---- The forward pass ---- */

/* lt_buffers.own, with types and shapes per row. The common part's index.choice lasts from one index source to the
 * next.
 */
typedef struct lt_v41_buffers {
    lt_v4_buffers v4;
    lt_sparse_indices candidates; /* all zero unless a context can have more blocks than are kept */
    lt_sequence *narrowed;        /* [sequences]: of the batch without the rows that the upper layers skip */
    lt_ngram *ngram;              /* of every rank's rows under data-parallel attention, as is the next */
    void *embeddings;             /* act [engram_columns][engram_dim] */

    /* These share memory with the FFN's. */
    size_t score_floats;  /* in index.window.scores */
    float *block_scores;  /* an eighth as many */
    void *latent;         /* act [head_dim] */
    void *index_key;      /* act [LT_V41_INDEX_DIM] */
    void *own_embeddings; /* under data-parallel attention, the rank's rows of `embeddings` */
    void *projected;      /* see lt_engram_gate_params */
} lt_v41_buffers;

static inline const lt_v41_buffers *lt_v41_buffers_of(const lt_pass *p) {
    return LT_OWN(const lt_v41_buffers, p->buffers->own);
}

void lt_v41_lay_out(lt_model *model, lt_bump *bump);
void lt_v41_forward(const lt_model *model, const lt_step *step);

/* In a KV source: from buffers->normed to the entries and the indexer's keys. */
void lt_v41_store_entries(const lt_pass *p, int32_t layer);
/* From buffers->normed to the layer's window, and to the pass's addends. */
void lt_v41_attend(lt_pass *p, int32_t layer);

/* Before the layers: finds the n-grams, and begins to read the first Engram layer's table. */
void lt_engram_begin(const lt_pass *p);
/* Before an Engram layer: adds its embeddings to the streams, and begins to read the next one's table. */
void lt_engram_apply(lt_v4_pass *v, int32_t layer);
/* As lt_arch.upload_derived. */
int lt_engram_upload_classes(const lt_model *model, const lt_runner_options *options, lt_error *error);
