/* Sampling from shards of the vocabulary, as kernels/comm/candidates.h describes. */
#include <float.h>

#include "kernels/cpu/sampling.h"
#include "kernels/numbers.h"

static bool beats(const lt_sampling *sampling, const lt_candidate *a, const lt_candidate *b) {
    double temperature = sampling->temperature > 0 ? sampling->temperature : 1;
    double lead = ((double)a->adjusted - b->adjusted) / temperature + ((double)a->noise - b->noise);
    return lead > 0 || (!(lead < 0) && a->token < b->token);
}

/* Adds a token to the candidates unless one of them rules it out, and drops those that it rules out. */
static void offer(lt_proposal *to, const lt_sampling *sampling, lt_candidate offered) {
    bool is_filtered = lt_sampling_has_filters(sampling);
    int32_t place = 0;
    while (place < to->count && beats(sampling, &to->candidate[place], &offered))
        place++;
    if (place > 0 && (!is_filtered || to->candidate[place - 1].adjusted >= offered.adjusted))
        return;
    int32_t next = place;
    while (next < to->count && (!is_filtered || to->candidate[next].adjusted <= offered.adjusted))
        next++;
    lt_candidate last = next < to->count ? to->candidate[to->count - 1] : offered;
    to->count = LT_MIN(place + 1 + to->count - next, LT_MAX_CANDIDATES);
    if (place < to->count) {
        memmove(to->candidate + place + 1, to->candidate + next, sizeof offered * (to->count - place - 1));
        to->candidate[place] = offered;
    }
    to->candidate[to->count - 1] = last;
}

static void end_likeliest(lt_proposal *proposal, int32_t listed) {
    for (; listed < LT_MAX_TOP_LOGPROBS; listed++)
        proposal->likeliest[listed] = (lt_token_logprob){-1, -INFINITY};
}

/* The shard's adjusted logits of a row, in the workspace. */
static const float *adjust(lt_backend *backend, const lt_shard_sample_params *p, int32_t row) {
    float *values = lt_cpu_of(backend)->workspace;
    lt_cpu_adjust_logits(&p->sample, &p->sample.row[row], p->first_token, p->tokens,
                         p->sample.logits + (size_t)row * p->width, values);
    return values;
}

static void propose_row(lt_backend *backend, const lt_shard_sample_params *p, int32_t row) {
    const lt_sampling *sampling = &p->sample.row[row].sampling;
    const float *logits = p->sample.logits + (size_t)row * p->width, *values = adjust(backend, p, row);
    int32_t position = lt_cpu_sample_position(&p->sample, &p->sample.row[row]), listed = 0;
    lt_proposal *own = &p->proposals[p->rank * p->sample.rows + row];
    *own = (lt_proposal){.peak = -FLT_MAX};
    for (int32_t i = 0; i < p->tokens; i++)
        own->peak = fmaxf(own->peak, logits[i]);
    double sum = 0;
    for (int32_t i = 0, token = p->first_token; i < p->tokens; i++, token++) {
        sum += expf(logits[i] - own->peak);
        listed = lt_cpu_list_if_likelier(own->likeliest, listed, sampling->top_logprobs,
                                         (lt_token_logprob){token, logits[i]});
        float noise = sampling->temperature > 0 ? lt_cpu_noise(sampling, position, token) : 0;
        if (values[i] > -INFINITY)
            offer(own, sampling, (lt_candidate){token, logits[i], values[i], noise});
    }
    own->sum = (float)sum;
    end_likeliest(own, listed);
}

void lt_cpu_propose(lt_backend *backend, const lt_shard_sample_params *p) {
    for (int32_t row = 0; row < p->sample.rows; row++)
        if (p->sample.row[row].slot >= 0)
            propose_row(backend, p, row);
}

/* All ranks' proposals for a row as one. */
static lt_proposal merge_proposals(const lt_shard_sample_params *p, int32_t row) {
    const lt_sampling *sampling = &p->sample.row[row].sampling;
    lt_proposal all = {.peak = -FLT_MAX};
    int32_t listed = 0;
    for (int32_t rank = 0; rank < p->ranks; rank++) {
        const lt_proposal *part = &p->proposals[rank * p->sample.rows + row];
        float peak = fmaxf(all.peak, part->peak);
        all.sum = all.sum * expf(all.peak - peak) + part->sum * expf(part->peak - peak);
        all.peak = peak;
        for (int32_t i = 0; i < LT_MIN(part->count, LT_MAX_CANDIDATES); i++)
            offer(&all, sampling, part->candidate[i]);
        for (int32_t i = 0; i < sampling->top_logprobs && part->likeliest[i].token >= 0; i++)
            listed = lt_cpu_list_if_likelier(all.likeliest, listed, sampling->top_logprobs, part->likeliest[i]);
    }
    end_likeliest(&all, listed);
    return all;
}

static void weigh_row(lt_backend *backend, const lt_shard_sample_params *p, int32_t row) {
    const lt_sampling *sampling = &p->sample.row[row].sampling;
    const lt_proposal all = merge_proposals(p, row);
    lt_weighing *own = &p->weighings[p->rank * p->sample.rows + row];
    *own = (lt_weighing){0};
    if (all.count < 2 || !isfinite(all.candidate[all.count - 1].adjusted))
        return;
    const float *values = adjust(backend, p, row), largest = all.candidate[all.count - 1].adjusted;
    for (int32_t i = 0; i < p->tokens; i++) {
        if (!(values[i] > -INFINITY))
            continue;
        float probability = expf(fminf(values[i] - largest, 0) / sampling->temperature);
        uint64_t weight = sampling->top_k > 0 ? 1 : (uint64_t)(probability * 0x1p40F);
        for (int32_t j = 0; j < all.count - 1 && values[i] > all.candidate[j].adjusted; j++)
            own->above[j] += weight;
        own->above[all.count - 1] += weight;
    }
    for (int32_t j = 0; j < all.count - 1; j++)
        own->below_min_p += (all.candidate[j].adjusted - largest) / sampling->temperature < logf(sampling->min_p);
}

void lt_cpu_weigh(lt_backend *backend, const lt_shard_sample_params *p) {
    for (int32_t row = 0; row < p->sample.rows; row++)
        if (p->sample.row[row].slot >= 0)
            weigh_row(backend, p, row);
}

static lt_token_logprob normalised(const lt_proposal *all, int32_t token, float logit) {
    return (lt_token_logprob){isnan(all->sum) ? 0 : LT_MAX(token, 0), logit - all->peak - logf(all->sum)};
}

static void choose_row(const lt_shard_sample_params *p, int32_t row) {
    const lt_sample_row *request = &p->sample.row[row];
    const lt_proposal all = merge_proposals(p, row);
    lt_token_logprob chosen = {0, NAN};
    for (int32_t i = all.count - 1; i >= 0; i--)
        if (lt_keeps_candidate(p, row, i, all.count))
            chosen = normalised(&all, all.candidate[i].token, all.candidate[i].logit);
    if (!p->sample.out) {
        p->sample.slots[request->slot].token[1 + request->drafts] = chosen.token;
        return;
    }
    p->sample.out[row].chosen = chosen;
    for (int32_t i = 0; i < request->sampling.top_logprobs; i++)
        p->sample.out[row].top[i] = normalised(&all, all.likeliest[i].token, all.likeliest[i].logprob);
}

void lt_cpu_choose(lt_backend *backend, const lt_shard_sample_params *p) {
    (void)backend;
    for (int32_t row = 0; row < p->sample.rows; row++)
        if (p->sample.row[row].slot >= 0)
            choose_row(p, row);
}
