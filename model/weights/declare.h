/* Declaring a model's tensors, each once, with its name, its shape, its split over ranks and its destination.
 *
 * An architecture's declarations run twice. The first run lists the tensors, for the check of a checkpoint and the
 * choice of their types. The second lays out a rank's part of each on the device and fills in the destinations. So what
 * is declared may depend on the config alone, and shapes are the whole model's. */
#pragma once

#include "kernels/engram.h"
#include "model/memory/bump.h"
#include "model/parallel/shard.h"
#include "model/weights/layout.h"

typedef struct lt_weight_builder {
    const lt_model_config *config; /* the whole model's */
    lt_weights *weights;

    /* The rest is private to model/weights/. */
    lt_tensor scope;            /* what the tensors that are declared next have in common */
    lt_inventory list;          /* `count` is of those declared so far */
    const lt_shard_spec *share; /* NULL in the first run */
    size_t loaded_count;
    lt_bump bump, host_bump;
    bool pads_parts; /* whether any matrix is quantised */
    bool is_out_of_memory;
    lt_layer_weights unloaded_layer;
} lt_weight_builder;

/* The first run. */
int lt_inventory_make(const lt_model_config *config, lt_inventory *inventory, lt_error *error);

typedef struct lt_weight_memory {
    void *device, *host; /* the second for the row tables of a share that has them there */
} lt_weight_memory;

/* The second run, over the first `loaded_count` tensors of a planned inventory, in `memory`. With NULL it gives only
 * shapes and the size. Padding relies on the memory being zeroed. `weights` starts zeroed and may be used again. */
int lt_weights_place(lt_weights *weights, const lt_model_config *config, const lt_inventory *inventory,
                     size_t loaded_count, const lt_shard_spec *share, lt_weight_memory memory, lt_error *error);

/* The names declared from here on begin with `prefix`, `number` and a dot, and belong to `layer`. */
lt_layer_weights *lt_begin_layer(lt_weight_builder *b, int32_t layer, const char *prefix, int32_t number);
/* From here on they have no prefix. */
void lt_end_layers(lt_weight_builder *b);

void lt_declare_vector(lt_weight_builder *b, lt_tensor_kind kind, const char *name, int32_t length, lt_split split,
                       float **to);
void lt_declare_matrix(lt_weight_builder *b, lt_tensor_kind kind, const char *name, int32_t rows, int32_t cols,
                       lt_split split, lt_matrix *to);
/* A replicated LT_EXACT_MATRIX. */
void lt_declare_exact(lt_weight_builder *b, const char *name, int32_t rows, int32_t cols, float **to);

static inline void lt_declare_norm(lt_weight_builder *b, const char *name, int32_t length, float **to) {
    lt_declare_vector(b, LT_NORM_VECTOR, name, length, LT_REPLICATE, to);
}

static inline void lt_declare_linear(lt_weight_builder *b, const char *name, int32_t rows, int32_t cols, lt_split split,
                                     lt_matrix *to) {
    lt_declare_matrix(b, LT_LINEAR, name, rows, cols, split, to);
}

/* One of several projections of the same input. A list of them ends with a zeroed entry. One without rows is absent. */
typedef struct lt_stacked {
    const char *name;
    int32_t rows;
    lt_split split;
    int32_t *first_row; /* gets its place in the stack; may be NULL */
} lt_stacked;

/* Stacks them into one matrix, for one GEMM. */
void lt_declare_stack(lt_weight_builder *b, lt_tensor_kind kind, const lt_stacked *parts, int32_t cols, lt_matrix *to);
/* The biases of a stack of linear layers, at the same places. */
void lt_declare_stacked_bias(lt_weight_builder *b, const lt_stacked *parts, float **to);

/* A linear layer of `groups` times `rows` rows, as a batch of one matrix for each of the rank's groups of heads. */
void lt_declare_grouped(lt_weight_builder *b, const char *name, int32_t groups, int32_t rows, int32_t cols,
                        lt_matrix *to);
/* MLA's kv_b_proj, as w->absorb_key and w->absorb_value. */
void lt_declare_absorbed(lt_weight_builder *b, const char *name, lt_layer_weights *w);

/* An LT_ROW_TABLE, of which every rank has its share of rows. Returns whether `to` now has memory. */
bool lt_declare_row_table(lt_weight_builder *b, const char *name, int32_t rows, int32_t cols, lt_row_table *to);

/* Device memory among the weights, for lt_arch.upload_derived to fill. */
void *lt_declare_derived(lt_weight_builder *b, size_t bytes);

/* A tensor that is checked if it is there, and never loaded. */
void lt_declare_unused(lt_weight_builder *b, lt_use use, lt_tensor_kind kind, const char *name, int32_t rows,
                       int32_t cols);
void lt_declare_frequencies(lt_weight_builder *b, const lt_rope *rope, float **to);

/* These take their names from the architecture's lt_naming. */
void lt_declare_embedding(lt_weight_builder *b);
/* The final norm and the output head. */
void lt_declare_head(lt_weight_builder *b);
void lt_declare_dense_ffn(lt_weight_builder *b, lt_layer_weights *w);
/* The router, `routed` experts of which a token takes `top_k`, and the config's shared ones. With `is_hashed`, a table
 * of token ids routes. */
void lt_declare_moe(lt_weight_builder *b, int32_t routed, int32_t top_k, bool is_hashed, lt_layer_weights *w);
