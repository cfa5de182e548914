/* A step's ragged batch, and the operations that open a step: positions, embeddings and RoPE angles. */
#pragma once

#include <stdbool.h>

#include "kernels/formats.h"

enum { LT_FROM_SLOT = -1, LT_MAX_DRAFTS = 5 };

/* A running sequence's latest token, draft tokens and position. `accept` advances it on the device, so the next step
 * can be queued before this one's result is known. */
typedef struct lt_slot_state {
    int32_t token[1 + LT_MAX_DRAFTS]; /* the last one sampled, then the drafts that follow it */
    int32_t position;                 /* of token[0] */
    /* DSpark's estimate for each draft that it is accepted, given that all before it are. */
    float confidence[LT_MAX_DRAFTS];
} lt_slot_state;

typedef struct lt_sequence {
    int32_t slot;
    int32_t first_row, rows; /* its query tokens; sequences are in row order without gaps; padding has rows == 0 */
    int32_t position;        /* of its first row, or LT_FROM_SLOT until begin_step */
    int32_t first_page;      /* where its page table starts in lt_batch.pages */
} lt_sequence;

/* The query tokens (rows) of a step. The three counts size the launches and may be padded, as for a CUDA graph;
 * everything else is on the device. */
typedef struct lt_batch {
    int32_t rows, sequences, max_sequence_rows;
    lt_sequence *sequence; /* [sequences] */
    const int32_t *pages;  /* the page tables of all sequences */
    int32_t *token;        /* [rows]: ids, or LT_FROM_SLOT until begin_step */
    int32_t *position;     /* [rows] */
    int32_t *cache_row;    /* [rows]: where the token goes in the KV cache (the slot mapping); -1 for padding */
    bool is_short;         /* a hint that all contexts together have at most LT_SHORT_BATCH_TOKENS */
} lt_batch;

/* The hint matters only to a batch of at most so many rows, in which a sequence has several. */
enum { LT_SHORT_BATCH_ROWS = 8, LT_SHORT_BATCH_TOKENS = 20480 };

/* Resolves LT_FROM_SLOT and fills position and cache_row. Padding rows get token 0 and position 0. */
typedef struct lt_begin_step_params {
    lt_batch batch;
    const lt_slot_state *slots;
    int32_t first_token; /* a sequence that continues from its slot starts with this one of the slot's tokens */
    /* [sequences] or NULL: whether the first row is in a shared page already. Its cache_row is then `spare_row`. */
    const bool *repeats;
    int32_t spare_row;
    int32_t page_tokens; /* 0 for LT_PAGE_TOKENS */
    /* [rows] or NULL: gets the position of the last row of each row's sequence, for attention without a causal mask. */
    int32_t *last_position;
} lt_begin_step_params;

/* Describes some of a batch's rows as a batch of their own. No sequence in `from` may lie wholly outside them. */
typedef struct lt_cut_batch_params {
    int32_t sequences, first_row, rows;
    const lt_sequence *from;
    lt_sequence *to;
} lt_cut_batch_params;

LT_INLINE lt_sequence lt_cut_sequence(lt_sequence sequence, int32_t first_row, int32_t rows) {
    int32_t before = LT_MAX(first_row - sequence.first_row, 0);
    sequence.first_row += before - first_row;
    sequence.rows = LT_MIN(sequence.rows - before, rows - sequence.first_row);
    sequence.position += before;
    return sequence;
}

/* out[row] = table[token[row]] */
typedef struct lt_embed_params {
    int32_t rows;
    const int32_t *token;
    lt_matrix table; /* BF16 */
    float *out;      /* [rows][table.cols] */
} lt_embed_params;

/* angles[row][i] = factor * (cos, sin)(position[row] * frequency[i]), multiplied in float32. */
typedef struct lt_rope_angles_params {
    int32_t rows, pairs;
    const int32_t *position;
    const float *frequency; /* [pairs] */
    float factor;
    float *angles; /* [rows][pairs][2] */
} lt_rope_angles_params;
