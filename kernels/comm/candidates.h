/* Sampling from a vocabulary that is divided among ranks, which exchange candidates and sums in place of logits.
 *
 * A draw is the kept token with the largest logit / temperature + noise (kernels/sampling.h), and a token's noise does
 * not depend on who computes it. Top-k, top-p and min-p keep every token above some logit. So wherever they cut, the
 * draw is on the Pareto front of the two orders: no token with at least its logit beats it. Those tokens are the
 * candidates, and whether one is kept follows from the number or the probability of the tokens above it.
 *
 *     propose    each rank lists its shard's candidates         then an all-gather of lt_proposal
 *     weigh      each weighs its tokens above all candidates    then an all-gather of lt_weighing
 *     choose     each takes the best candidate that is kept
 *
 * The choice rests on the gathered bits alone, so all ranks make the same one. */
#pragma once

#include "kernels/ops/sampling.h"

/* Equally likely tokens have the most candidates: 12 on average among 2^17, and more than this with a chance below
 * 10^-20. A longer list loses those before its last. */
enum { LT_MAX_CANDIDATES = 64 };

typedef struct lt_candidate {
    int32_t token;
    float logit, adjusted; /* the model's own, and after penalties and bias */
    float noise;           /* 0 for a greedy draw */
} lt_candidate;

/* What some of a row's tokens bring to its draw. */
typedef struct lt_proposal {
    float peak, sum; /* their part of the softmax's denominator is sum * exp(peak) */
    int32_t count;   /* at most 1 if the row has no filter */
    /* From the best draw down, which is also from the lowest adjusted logit up. */
    lt_candidate candidate[LT_MAX_CANDIDATES];
    /* The first top_logprobs entries, with logits in place of log-probabilities. Those past the end have token -1. */
    lt_token_logprob likeliest[LT_MAX_TOP_LOGPROBS];
} lt_proposal;

/* A shard's tokens against the whole row's candidates. Under top-k a token weighs 1, and otherwise its probability, in
 * the back end's own unit. */
typedef struct lt_weighing {
    /* The weight above each candidate. Nothing is above the last, and its entry has the whole shard's weight. */
    uint64_t above[LT_MAX_CANDIDATES];
    int32_t below_min_p; /* so many of the first candidates are; rank 0's answer holds for all */
} lt_weighing;

typedef struct lt_shard_sample_params {
    /* Its logits are the shard's, [rows][width]. It has no `masks` or `added`, and its rows lt_suits_candidates. */
    lt_sample_params sample;
    int32_t first_token, tokens, width; /* tokens may be 0 */
    int32_t rank, ranks;
    lt_proposal *proposals; /* [ranks][rows] */
    lt_weighing *weighings; /* [ranks][rows] */
} lt_shard_sample_params;

/* Whether top-k, top-p or min-p has a say in the draw. */
LT_INLINE bool lt_sampling_has_filters(const lt_sampling *sampling) {
    return sampling->temperature > 0 && (sampling->top_k > 0 || sampling->top_p < 1 || sampling->min_p > 0);
}

/* Top-p over what top-k has left needs the k-th logit, which candidates do not give. */
LT_INLINE bool lt_suits_candidates(const lt_sampling *sampling) {
    return sampling->temperature == 0 || sampling->top_k == 0 || sampling->top_p >= 1;
}

/* Of the whole row. `index` is the candidate's. */
LT_INLINE uint64_t lt_weight_above(const lt_shard_sample_params *p, int32_t row, int32_t index) {
    uint64_t sum = 0;
    for (int32_t rank = 0; rank < p->ranks; rank++)
        sum += p->weighings[rank * p->sample.rows + row].above[index];
    return sum;
}

/* Whether the filters keep one of a row's `count` candidates. They always keep the last. */
LT_INLINE bool lt_keeps_candidate(const lt_shard_sample_params *p, int32_t row, int32_t index, int32_t count) {
    if (index == count - 1)
        return true;
    const lt_sampling *sampling = &p->sample.row[row].sampling;
    double above = (double)lt_weight_above(p, row, index), all = (double)lt_weight_above(p, row, count - 1);
    return index >= p->weighings[row].below_min_p &&
           (sampling->top_k > 0 ? above < sampling->top_k : sampling->top_p >= 1 || above < sampling->top_p * all);
}
