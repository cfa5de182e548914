/* The requests of InferenceX's method. For a given seed their lengths are the very ones that its client draws. */
#pragma once

#include "base/integer.h"
#include "client/measure/bench.h"

/* A prompt is consecutive ids from `first_token` on, modulo the vocabulary's size. */
typedef struct lt_bench_request {
    uint32_t input_tokens, output_tokens, first_token;
} lt_bench_request;

/* The ids that random prompts use: not the last thousandth, where a model may have an image token that it refuses. */
static inline uint32_t lt_bench_vocab(uint32_t vocab_size) {
    return vocab_size - LT_CEIL_DIV(vocab_size, 1024);
}

/* Generates the requests. Any `vocab_size` consecutive ones have different first tokens, and so share no cached prefix.
 * Release the result with free(); NULL without memory. */
lt_bench_request *lt_bench_draw(const lt_bench *job, size_t count, uint32_t vocab_size);
