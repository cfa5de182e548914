/* Sampling, log-probabilities and speculative decoding. */
#pragma once

#include "kernels/ops/batch.h"
#include "kernels/sampling.h"

typedef struct lt_sample_row {
    int32_t slot;     /* -1 for padding, which changes nothing */
    int32_t position; /* of the new token; LT_FROM_SLOT if it follows the slot's token and `drafts` drafts */
    int32_t drafts;   /* so many of the slot's drafts come before it, and count as generated */
    lt_sampling sampling;
    int32_t mask; /* 1 + the index of its token mask; 0 for none */
} lt_sample_row;

enum { LT_SEEN_IN_PROMPT = 0x8000, LT_SEEN_COUNT_MASK = 0x7FFF };

LT_INLINE uint16_t lt_seen_again(uint16_t seen) {
    return (uint16_t)(seen + ((seen & LT_SEEN_COUNT_MASK) != LT_SEEN_COUNT_MASK));
}

/* Draws a token for each row, as sampling.h describes. */
typedef struct lt_sample_params {
    int32_t rows, vocab;
    const float *logits; /* [rows][vocab] */
    const lt_sample_row *row;
    lt_slot_state *slots;
    const uint16_t *seen;  /* [slots][vocab]: LT_SEEN_IN_PROMPT | times generated; read only by rows with penalties */
    const float *bias;     /* [slots][vocab]; read only by rows with has_bias */
    lt_sampled *out;       /* [rows]; with NULL and no top_logprobs, each token becomes its slot's next draft instead */
    const uint32_t *masks; /* [][lt_mask_words(vocab)] */
} lt_sample_params;

/* Each row's log-probability of a given token, and its argmax. */
typedef struct lt_score_params {
    int32_t rows, vocab;
    const float *logits;   /* [rows][vocab] */
    const int32_t *target; /* [rows] */
    lt_scored *out;        /* [rows] */
} lt_score_params;

/* ---- Speculative decoding ---- */

/* A sequence that samples a token and verifies its drafts. Its last 1 + drafts rows have a sample each, and the last
 * `drafts` rows hold its slot's draft tokens. */
typedef struct lt_check {
    int32_t sequence; /* index into the batch; -1 for padding */
    int32_t first_sample, drafts;
    int32_t draft_row; /* the row of the drafter's batch that takes the first sample */
    bool has_penalties;
} lt_check;

/* Accepts drafts for as long as each equals the token sampled for its position. The sample after them goes into the
 * slot, with its position. With penalties, that sample and the accepted drafts are counted in `seen`. */
typedef struct lt_accept_params {
    int32_t checks, vocab;
    const lt_check *check;
    const lt_sequence *sequence;
    const lt_sampled *sampled;
    lt_slot_state *slots;
    uint16_t *seen;
    int32_t *accepted; /* [checks] */

    /* The drafter's batch, which runs one position ahead, or NULL. It gets the samples as tokens, and positions in
     * place of LT_FROM_SLOT. */
    lt_sequence *draft_sequence;
    int32_t *draft_token;
    int32_t *last_row; /* [checks]: its row with the slot's new token; 0 for padding */
} lt_accept_params;

/* The MTP layer's input: out[row] = the RMSNorm of table[token[row]], then that of hidden[source[row]]; zeros if the
 * source is -1. It also clears the rows of the residual. */
typedef struct lt_draft_input_params {
    int32_t rows;
    const int32_t *token;
    const int32_t *source; /* NULL for the same row */
    lt_matrix table;       /* BF16 */
    const void *hidden;    /* [][table.cols] */
    const float *embedding_norm, *hidden_norm;
    float eps;
    void *out;       /* [rows][2 * table.cols] */
    float *residual; /* [rows][table.cols] */
} lt_draft_input_params;
