/* MLA prefill in expanded form, for a long run of one sequence's query tokens. It up-projects the cached latents to
 * every head's K and V, which costs less than the absorbed form's wide heads once enough queries share them.
 *
 * It may be called where lt_select_attention names LT_ATTENTION_SM90_PREFILL. Its result is that of `linear` with
 * absorb_key, mla_attention and `linear` with absorb_value, which are its specification. */
#pragma once

#include "kernels/ops.h"

enum { LT_EXPANDED_DIM = 128 /* of a head's unrotated key, and of its value */, LT_EXPANDED_LEAST_ROWS = 512 };

/* Sparse attention takes this form as a mask over all keys, which pays only while the context is short. */
enum { LT_EXPANDED_MAX_SPARSE_CONTEXT = 32768 };

typedef struct lt_mla_expanded_params {
    int32_t rows, position; /* of the first row */
    const int32_t *pages;   /* the sequence's */
    lt_mla_cache cache;
    lt_matrix absorb_key, absorb_value; /* [heads][latent_dim][dim] and [heads][dim][latent_dim], in BF16 or FP8 */
    float scale;
    const void *query; /* [rows][heads][dim + rope_dim], after mla_store */
    int64_t query_stride;
    void *out; /* [rows][heads][dim] */

    /* Act [work_rows][heads][latent_dim], for at least `rows` and LT_EXPANDED_LEAST_ROWS. More makes it faster. */
    void *work;
    int32_t work_rows;

    lt_sparse_indices choice; /* from the first row's list on */
} lt_mla_expanded_params;
