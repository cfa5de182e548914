/* Every kind of scaling slows a pair down by a share of `factor`; they differ in how the share depends on the pair. */
#include "model/config/rope.h"

#include <math.h>

static double unit_clamp(double x) {
    return fmin(fmax(x, 0), 1);
}

/* The pair, as a real number, that turns so many times over the original context. */
static double pair_turning(const lt_rope *rope, double turns) {
    return rope->dim / 2.0 * log(rope->original_positions / (2 * M_PI * turns)) / log(rope->theta);
}

static double yarn_share(const lt_rope *rope, int32_t pair) {
    double low = pair_turning(rope, rope->beta_fast);
    double high = pair_turning(rope, rope->beta_slow);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, rope->dim - 1);
    return unit_clamp((pair - low) / (high == low ? 0.001 : high - low));
}

static double llama3_share(const lt_rope *rope, double frequency) {
    double turns = rope->original_positions * frequency / (2 * M_PI);
    return unit_clamp((rope->high_freq_factor - turns) / (rope->high_freq_factor - rope->low_freq_factor));
}

float lt_rope_frequency(const lt_rope *rope, int32_t pair) {
    double frequency = pow(rope->theta, -2.0 * pair / rope->dim);
    if (rope->kind == LT_ROPE_PLAIN)
        return (float)frequency;
    double share = rope->kind == LT_ROPE_YARN     ? yarn_share(rope, pair)
                   : rope->kind == LT_ROPE_LLAMA3 ? llama3_share(rope, frequency)
                                                  : 1;
    return (float)(frequency * (1 - share + share / rope->factor));
}

static double yarn_magnitude(const lt_rope *rope, double mscale) {
    return rope->kind == LT_ROPE_YARN && rope->factor > 1 ? 1 + 0.1 * mscale * log(rope->factor) : 1;
}

float lt_rope_amplitude(const lt_rope *rope) {
    if (rope->attention_factor > 0)
        return (float)rope->attention_factor;
    double mscale = rope->mscale > 0 ? rope->mscale : 1;
    return (float)(yarn_magnitude(rope, mscale) / yarn_magnitude(rope, rope->mscale_all_dim));
}

double lt_rope_score_gain(const lt_rope *rope) {
    return pow(yarn_magnitude(rope, rope->mscale_all_dim), 2);
}
