/* What sampling means, for every back end. */
#pragma once

#include <stdbool.h>

#include "kernels/formats.h"

enum { LT_MAX_TOP_LOGPROBS = 20 };

/* In order: the repetition penalty (tokens in the prompt or the reply: positive logits are divided by it, others
 * multiplied), the frequency and presence penalties (tokens in the reply), the bias, the token mask, the temperature,
 * top-k, top-p over what top-k left, and min-p. Tokens that tie with the last one kept are kept too. The draw is the
 * largest logit / temperature - ln(-ln(lt_sampling_uniform)) among the kept; ties go to the lower id. */
typedef struct lt_sampling {
    uint64_t seed;
    float temperature;                         /* 0 is greedy */
    float top_p;                               /* 1 is off */
    float min_p;                               /* 0 is off */
    int32_t top_k;                             /* 0 is off */
    float repetition_penalty;                  /* 1 is off */
    float frequency_penalty, presence_penalty; /* 0 is off */
    int32_t top_logprobs;
    bool has_bias;
} lt_sampling;

LT_INLINE bool lt_sampling_has_penalties(const lt_sampling *sampling) {
    return sampling->repetition_penalty != 1 || sampling->frequency_penalty != 0 || sampling->presence_penalty != 0;
}

/* A token mask has a bit for each token, from the lowest of its first word on. Only tokens whose bit is set are drawn.
 */
LT_INLINE int32_t lt_mask_words(int32_t vocab) {
    return (vocab + 31) / 32;
}

LT_INLINE bool lt_mask_allows(const uint32_t *mask, int32_t token) {
    return mask[token >> 5] >> (token & 31) & 1;
}

/* SplitMix64's output function. */
LT_INLINE uint64_t lt_mix64(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31);
}

/* In (0, 1). It depends only on the seed, the new token's position and the candidate, so a reply is the same whatever
 * else is in the batch and however often it was preempted. */
LT_INLINE float lt_sampling_uniform(uint64_t seed, int32_t position, int32_t token) {
    uint64_t counter = (uint64_t)position << 32 | (uint32_t)token;
    uint64_t bits = lt_mix64(lt_mix64(seed) + (counter + 1) * 0x9E3779B97F4A7C15ULL);
    return ((float)(uint32_t)(bits >> 41) + 0.5F) * 0x1p-23F;
}

typedef struct lt_token_logprob {
    int32_t token;
    float logprob;
} lt_token_logprob;

/* Log-probabilities are the model's own, before penalties, bias, mask and temperature. If any logit of the row is NaN
 * or +infinity, the chosen token is 0 and its logprob is NaN. */
typedef struct lt_sampled {
    lt_token_logprob chosen;
    lt_token_logprob top[LT_MAX_TOP_LOGPROBS]; /* the first top_logprobs entries, likeliest first */
} lt_sampled;

typedef struct lt_scored {
    float logprob; /* of the target; NaN as in lt_sampled */
    int32_t argmax;
} lt_scored;
