/* Reproduces the random lengths of InferenceX's client, which uses NumPy's RandomState: MT19937 with masked rejection
 * sampling. */
#include "client/measure/bench_workload.h"

#include "base/integer.h"

#include <stdlib.h>
#include <string.h>

enum { WORDS = 624, FAR_WORD = 397 };

typedef struct twister {
    uint32_t words[WORDS];
    size_t at;
} twister;

static twister seeded(uint32_t seed) {
    twister self = {.words = {seed}};
    for (uint32_t i = 1; i < WORDS; i++)
        self.words[i] = 1812433253U * (self.words[i - 1] ^ (self.words[i - 1] >> 30)) + i;
    return self;
}

static uint32_t next_word(twister *self) {
    size_t at = self->at;
    self->at = (at + 1) % WORDS;
    uint32_t joined = (self->words[at] & 0x80000000U) | (self->words[self->at] & 0x7fffffffU);
    uint32_t word = self->words[(at + FAR_WORD) % WORDS] ^ (joined >> 1) ^ (joined & 1 ? 0x9908b0dfU : 0);
    self->words[at] = word;
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680U;
    word ^= (word << 15) & 0xefc60000U;
    return word ^ (word >> 18);
}

/* A uniform integer from `lowest` to `highest`, inclusive. */
static uint32_t uniform(twister *self, uint32_t lowest, uint32_t highest) {
    uint32_t span = highest - lowest, drawn;
    if (span == 0)
        return lowest;
    do
        drawn = next_word(self) & (UINT32_MAX >> __builtin_clz(span));
    while (drawn > span);
    return lowest + drawn;
}

static uint32_t draw_length(twister *self, int64_t longest, double range_ratio) {
    uint32_t length = uniform(self, (uint32_t)((double)longest * range_ratio), (uint32_t)longest);
    return LT_MAX(length, 1);
}

lt_bench_request *lt_bench_draw(const lt_bench *job, size_t count, uint32_t vocab_size) {
    lt_bench_request *requests = calloc(count, sizeof *requests);
    bool *is_taken = calloc(vocab_size, sizeof *is_taken);
    if (!requests || !is_taken) {
        free(requests);
        free(is_taken);
        return NULL;
    }
    twister random = seeded((uint32_t)job->seed);
    for (size_t i = 0; i < count; i++)
        requests[i].input_tokens = draw_length(&random, job->input_tokens, job->range_ratio);
    for (size_t i = 0; i < count; i++)
        requests[i].output_tokens = draw_length(&random, job->output_tokens, job->range_ratio);
    for (size_t i = 0; i < count; i++) {
        if (i % vocab_size == 0)
            memset(is_taken, 0, vocab_size * sizeof *is_taken);
        uint32_t first = (uint32_t)((uniform(&random, 0, vocab_size - 1) + i) % vocab_size);
        while (is_taken[first])
            first = (first + 1) % vocab_size;
        is_taken[first] = true;
        requests[i].first_token = first;
    }
    free(is_taken);
    return requests;
}
