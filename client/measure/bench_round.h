/* One round of `latent bench`: some requests sent at once and timed to their ends. */
#pragma once

#include "base/error.h"
#include "client/measure/bench_figures.h"

#include <latent/client.h>

typedef struct lt_bench_load {
    size_t streams, input_tokens, output_tokens;
    uint32_t vocab_size;
    float temperature;
} lt_bench_load;

typedef struct lt_bench_round {
    double figures[LT_BENCH_FIGURE_COUNT];
    uint64_t cached_tokens; /* of the prompts; meant to be 0 */
} lt_bench_round;

/* Draws new prompts from `random`, a state for nrand48. After a failure the client may only be closed. */
int lt_bench_run_round(latent_client *client, const lt_bench_load *load, unsigned short random[3],
                       lt_bench_round *round, lt_error *error);
