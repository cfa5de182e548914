/* Speculative decoding: accepting drafts, the drafters' inputs, and choosing the drafts that a step verifies. */
#pragma once

#include "kernels/ops/sampling.h"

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

/* The input of DSpark's Markov head, and its confidence head, for draft number `draft` of each row's slot. With t the
 * slot's token before that draft:  out[row] = table[t],  and the slot's confidence[draft] = sigmoid(weight .
 * [hidden[row] | table[t]]). A padding row gets table[0]. */
typedef struct lt_markov_embed_params {
    int32_t rows, draft, dim;
    const lt_sample_row *row;
    lt_slot_state *slots;
    lt_matrix table;    /* BF16 */
    const void *hidden; /* [rows][dim] */
    const void *weight; /* BF16 [dim + table.cols] */
    void *out;          /* [rows][table.cols] */
} lt_markov_embed_params;

/* The drafts that a check could verify. */
typedef struct lt_draft_offer {
    int32_t drafts;       /* at least lt_check.drafts; -1 for padding and for a check that keeps its rows */
    lt_sample_row sample; /* its first */
} lt_draft_offer;

typedef struct lt_draft_share {
    int32_t verified;
    /* For each draft offered, the chance that it and all before it are accepted: the product of their confidences. */
    float survival[LT_MAX_DRAFTS];
} lt_draft_share;

/* A confidence of NaN counts as 0. */
LT_INLINE float lt_survival_after(float survival, float confidence) {
    return confidence > 0 ? survival * LT_MIN(confidence, 1.0F) : 0;
}

/* Orders drafts by survival in 16 bits, then by their place in the sequence, then by check. No two have the same
 * priority, and none has all bits set. A draft's priority depends only on the tokens before it and exceeds those of the
 * drafts after it, so whether it is verified does not depend on its own token. */
LT_INLINE uint32_t lt_draft_priority(float survival, int32_t draft, int32_t check, int32_t checks) {
    return (uint32_t)(survival * 0xFFFF) << 16 | (uint32_t)(0xFFFE - (draft * checks + check));
}

/* Runs before begin_step. Redistributes the drafts that the checks with an offer verify, keeping their total, so that
 * the drafts of the highest lt_draft_priority are verified. Those checks must be adjacent, as must their sequences'
 * rows and their samples, and all their tokens must be LT_FROM_SLOT. It rewrites their checks, sequences and samples.
 */
typedef struct lt_share_drafts_params {
    int32_t checks;              /* at most 0xFFFF / LT_MAX_DRAFTS */
    const lt_draft_offer *offer; /* [checks] */
    const lt_slot_state *slots;
    lt_check *check;
    lt_sequence *sequence;
    lt_sample_row *sample;
    int32_t *sample_source; /* for each sample, the row whose logits it uses */
    lt_draft_share *out;    /* [checks]; written for those with an offer */
} lt_share_drafts_params;

/* ---- The parts of share_drafts that the back ends have in common ---- */

/* Fills in the check's survivals. Returns how many drafts it brings to the total. */
LT_INLINE int32_t lt_begin_share(const lt_share_drafts_params *p, int32_t index) {
    const lt_draft_offer *offer = &p->offer[index];
    float survival = 1;
    for (int32_t i = 0; i < offer->drafts; i++)
        p->out[index].survival[i] = survival = lt_survival_after(survival, p->slots[offer->sample.slot].confidence[i]);
    return offer->drafts < 0 ? 0 : p->check[index].drafts;
}

/* How many of the check's drafts have at least this priority. */
LT_INLINE int32_t lt_drafts_from(const lt_share_drafts_params *p, int32_t index, uint32_t priority) {
    int32_t count = 0;
    for (int32_t i = 0; i < p->offer[index].drafts; i++)
        count += lt_draft_priority(p->out[index].survival[i], i, index, p->checks) >= priority;
    return count;
}

/* Gives the check its drafts of at least this priority, and moves it on by `shift` rows, which the checks before it
 * have gained. Returns the shift of the next check. */
LT_INLINE int32_t lt_end_share(const lt_share_drafts_params *p, int32_t index, uint32_t priority, int32_t shift) {
    if (p->offer[index].drafts < 0)
        return shift;
    lt_check *check = &p->check[index];
    lt_sequence *sequence = &p->sequence[check->sequence];
    int32_t drafts = lt_drafts_from(p, index, priority), gained = drafts - check->drafts;
    int32_t first_sample = check->first_sample += shift, first_row = sequence->first_row += shift;
    p->out[index].verified = check->drafts = drafts;
    sequence->rows = 1 + drafts;
    lt_sample_row sample = p->offer[index].sample;
    for (; sample.drafts <= drafts; sample.drafts++, sample.mask += sample.mask > 0) {
        p->sample[first_sample + sample.drafts] = sample;
        p->sample_source[first_sample + sample.drafts] = first_row + sample.drafts;
    }
    return shift + gained;
}
