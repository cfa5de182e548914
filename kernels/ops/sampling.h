/* Sampling and log-probabilities. */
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
    const float *added;    /* [rows][vocab] or NULL: added to the logits first. Only for drafts, so without `out` */
} lt_sample_params;

/* Each row's log-probability of a given token, and its argmax. */
typedef struct lt_score_params {
    int32_t rows, vocab;
    const float *logits;   /* [rows][vocab] */
    const int32_t *target; /* [rows] */
    lt_scored *out;        /* [rows] */
} lt_score_params;
