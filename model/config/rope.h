/* Rotary position embeddings: the frequency of each pair of channels, and the ways of stretching them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum lt_rope_kind { LT_ROPE_PLAIN, LT_ROPE_LINEAR, LT_ROPE_YARN, LT_ROPE_LLAMA3 } lt_rope_kind;

typedef struct lt_rope {
    lt_rope_kind kind;
    int32_t dim;
    double theta, factor, original_positions;

    double beta_fast, beta_slow;                     /* YaRN */
    double mscale, mscale_all_dim, attention_factor; /* YaRN; 0 when not given */
    bool truncate;                                   /* YaRN: the ramp starts and ends on whole pairs */

    double low_freq_factor, high_freq_factor; /* Llama 3 */
} lt_rope;

/* In radians per position, for pair < dim / 2. */
float lt_rope_frequency(const lt_rope *rope, int32_t pair);

/* What the cosines and sines are multiplied by. */
float lt_rope_amplitude(const lt_rope *rope);

/* What latent attention multiplies its softmax scale by, to make up for YaRN's flatter scores. */
double lt_rope_score_gain(const lt_rope *rope);
