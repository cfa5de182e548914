/* Draws tokens from rows of logits, and scores given ones, as kernels/sampling.h describes. */
#include "kernels/cpu/sampling.h"

#include <omp.h>

#include "kernels/numbers.h"

/* Each thread has a row of values and a row of weights. */
size_t lt_cpu_sample_workspace(const lt_cpu *cpu, const lt_op_limits *limits) {
    return (size_t)LT_MIN(cpu->threads, limits->logit_rows) * 2 * limits->vocab;
}

static int32_t argmax(const float *values, int32_t count) {
    int32_t best = 0;
    float largest = -INFINITY;
    for (int32_t i = 0; i < count; i++) {
        if (values[i] > largest) {
            largest = values[i];
            best = i;
        }
    }
    return best;
}

/* A token's log-probability is logit - largest - log_sum. */
typedef struct distribution {
    int32_t argmax;
    float largest, log_sum; /* log_sum is NaN for a row that has no distribution */
} distribution;

static distribution distribution_of(const float *logits, int32_t vocab) {
    int32_t best = argmax(logits, vocab);
    double sum = 0;
    for (int32_t i = 0; i < vocab; i++)
        sum += expf(logits[i] - logits[best]);
    return (distribution){isnan(sum) ? 0 : best, logits[best], (float)log(sum)};
}

static float logprob(distribution d, float logit) {
    return logit - d.largest - d.log_sum;
}

int32_t lt_cpu_list_if_likelier(lt_token_logprob *top, int32_t listed, int32_t wanted, lt_token_logprob entry) {
    if (listed == wanted && (wanted == 0 || !(entry.logprob > top[wanted - 1].logprob)))
        return listed;
    listed = LT_MIN(listed + 1, wanted);
    int32_t place = listed - 1;
    for (; place > 0 && entry.logprob > top[place - 1].logprob; place--)
        top[place] = top[place - 1];
    top[place] = entry;
    return listed;
}

static void list_likeliest(const float *logits, int32_t vocab, distribution d, int32_t wanted, lt_token_logprob *top) {
    int32_t listed = 0;
    for (int32_t token = 0; wanted > 0 && token < vocab; token++)
        listed = lt_cpu_list_if_likelier(top, listed, wanted, (lt_token_logprob){token, logits[token]});
    for (int32_t i = 0; i < listed; i++)
        top[i].logprob = logprob(d, top[i].logprob);
    for (; listed < wanted; listed++)
        top[listed] = (lt_token_logprob){0, -INFINITY};
}

static float penalise(const lt_sampling *sampling, uint16_t seen, float logit) {
    int32_t times = seen & LT_SEEN_COUNT_MASK;
    logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    return times > 0 ? logit - ((float)times * sampling->frequency_penalty + sampling->presence_penalty) : logit;
}

static void apply_penalties(const lt_sample_params *p, const lt_sample_row *row, int32_t first, int32_t count,
                            const float *logits, float *values) {
    const uint16_t *seen = p->seen + (size_t)row->slot * p->vocab + first;
    for (int32_t i = 0; i < count; i++)
        if (seen[i])
            values[i] = penalise(&row->sampling, seen[i], logits[i]);

    const int32_t *drafts = p->slots[row->slot].token + 1;
    for (int32_t i = 0; i < row->drafts; i++) {
        int32_t at = drafts[i] - first;
        if (at < 0 || at >= count)
            continue;
        uint16_t with_drafts = seen[at];
        for (int32_t j = 0; j < row->drafts; j++)
            with_drafts = drafts[j] == drafts[i] ? lt_seen_again(with_drafts) : with_drafts;
        values[at] = penalise(&row->sampling, with_drafts, logits[at]);
    }
}

void lt_cpu_adjust_logits(const lt_sample_params *p, const lt_sample_row *row, int32_t first, int32_t count,
                          const float *logits, float *values) {
    memcpy(values, logits, count * sizeof(float));
    if (lt_sampling_has_penalties(&row->sampling))
        apply_penalties(p, row, first, count, logits, values);
    for (int32_t i = 0; row->sampling.has_bias && i < count; i++)
        values[i] += p->bias[(size_t)row->slot * p->vocab + first + i];
    for (int32_t i = 0; row->mask && i < count; i++)
        if (!lt_mask_allows(p->masks + (size_t)(row->mask - 1) * lt_mask_words(p->vocab), first + i))
            values[i] = -INFINITY;
}

int32_t lt_cpu_sample_position(const lt_sample_params *p, const lt_sample_row *row) {
    return row->position == LT_FROM_SLOT ? p->slots[row->slot].position + 1 + row->drafts : row->position;
}

float lt_cpu_noise(const lt_sampling *sampling, int32_t position, int32_t token) {
    return -logf(-logf(lt_sampling_uniform(sampling->seed, position, token)));
}

/* Drops every token below the one at which the weights, summed from the best token down, reach `wanted`. No value is
 * positive, so their magnitudes' bits rank them, and that token's bits can be found a byte at a time. */
static void keep_best(float *values, const float *weights, int32_t vocab, double wanted) {
    uint32_t cut = 0;
    uint32_t known = 0;
    for (int32_t shift = 24; shift >= 0; shift -= 8) {
        double mass[256] = {0};
        uint32_t last = 0;
        for (int32_t i = 0; i < vocab; i++) {
            uint32_t bits = lt_float_bits(fabsf(values[i]));
            if ((bits & known) == cut) {
                mass[bits >> shift & 0xFF] += weights ? weights[i] : 1;
                last = LT_MAX(last, bits >> shift & 0xFF);
            }
        }
        uint32_t byte = 0;
        for (; byte < last && mass[byte] < wanted; byte++)
            wanted -= mass[byte];
        cut |= byte << shift;
        known |= 0xFFU << shift;
    }
    for (int32_t i = 0; i < vocab; i++)
        values[i] = lt_float_bits(fabsf(values[i])) > cut ? -INFINITY : values[i];
}

/* `values` holds the logits after penalties, bias and mask. It and `weights` are used up. */
static int32_t draw(const lt_sampling *sampling, int32_t position, int32_t vocab, float *values, float *weights) {
    int32_t best = argmax(values, vocab);
    float largest = values[best];
    if (sampling->temperature == 0 || !isfinite(largest))
        return best;
    /* With the largest taken off first, no temperature can overflow. */
    for (int32_t i = 0; i < vocab; i++)
        values[i] = (values[i] - largest) / sampling->temperature;
    if (sampling->top_k > 0 && sampling->top_k < vocab)
        keep_best(values, NULL, vocab, sampling->top_k);
    if (sampling->top_p < 1) {
        double total = 0;
        for (int32_t i = 0; i < vocab; i++) {
            weights[i] = expf(values[i]);
            total += weights[i];
        }
        keep_best(values, weights, vocab, sampling->top_p * total);
    }
    float least = logf(sampling->min_p);
    for (int32_t i = 0; i < vocab; i++) {
        if (values[i] < least)
            values[i] = -INFINITY;
        else if (values[i] > -INFINITY)
            values[i] += lt_cpu_noise(sampling, position, i);
    }
    return argmax(values, vocab);
}

static void sample_row(const lt_sample_params *p, int32_t index, float *scratch) {
    const lt_sample_row *row = &p->row[index];
    const lt_sampling *sampling = &row->sampling;
    const float *logits = p->logits + (size_t)index * p->vocab;
    lt_slot_state *slot = &p->slots[row->slot];

    if (p->added) {
        float *sums = scratch + p->vocab; /* `draw` overwrites them, but a draft needs no log-probabilities */
        for (int32_t i = 0; i < p->vocab; i++)
            sums[i] = logits[i] + p->added[(size_t)index * p->vocab + i];
        logits = sums;
    }
    distribution d = distribution_of(logits, p->vocab);
    int32_t token = 0;
    if (!isnan(d.log_sum)) {
        lt_cpu_adjust_logits(p, row, 0, p->vocab, logits, scratch);
        token = draw(sampling, lt_cpu_sample_position(p, row), p->vocab, scratch, scratch + p->vocab);
    }

    if (!p->out) {
        slot->token[1 + row->drafts] = token;
        return;
    }
    p->out[index].chosen = (lt_token_logprob){token, logprob(d, logits[token])};
    list_likeliest(logits, p->vocab, d, sampling->top_logprobs, p->out[index].top);
}

static bool rows_worth_threads(int32_t rows, int32_t vocab) {
    return rows > 1 && lt_cpu_worth_threads((int64_t)rows * vocab * LT_SCALAR_WORK);
}

void lt_cpu_sample(lt_backend *backend, const lt_sample_params *p) {
    const lt_cpu *cpu = lt_cpu_of(backend);
    /* Row r falls to thread r modulo the team's size, so fewer rows than threads need only that much workspace. */
#pragma omp parallel for schedule(static, 1) num_threads(cpu->threads) if (rows_worth_threads(p->rows, p->vocab))
    for (int32_t row = 0; row < p->rows; row++)
        if (p->row[row].slot >= 0)
            sample_row(p, row, cpu->workspace + (size_t)omp_get_thread_num() * 2 * p->vocab);
}

void lt_cpu_score(lt_backend *backend, const lt_score_params *p) {
    (void)backend;
#pragma omp parallel for if (rows_worth_threads(p->rows, p->vocab))
    for (int32_t row = 0; row < p->rows; row++) {
        const float *logits = p->logits + (size_t)row * p->vocab;
        distribution d = distribution_of(logits, p->vocab);
        p->out[row] = (lt_scored){logprob(d, logits[p->target[row]]), d.argmax};
    }
}
