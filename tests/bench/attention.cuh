// What the benchmarks of dense and sparse attention share.
#pragma once

#include "tests/bench/bench.cuh"

constexpr int kLatent = 512, kRope = 64;

// Pages of an FP8 latent cache, full of random entries.
char *random_latent_pages(Bench &bench, int pages);

// The last `tokens` of each sequence, as begin_step leaves them. The sequences' pages are the first ones, shuffled.
lt_batch shuffled_batch(Bench &bench, int sequences, int context, int tokens, int page_tokens = LT_PAGE_TOKENS);
