// One row of a sampling call: its penalties, bias and mask, its noise, its likeliest tokens and its result.
#pragma once

#include "kernels/cuda/sampling/sample_filter.cuh"
#include "kernels/ops/sampling.h"

namespace lt::logits {

// -ln(-ln(u)). Winners have u close to 1, where the hardware's logarithm is too coarse and a series is not.
__device__ __forceinline__ float gumbel(float u) {
    float t = 1 - u;
    float series = t * (1 + t * (1.0F / 2 + t * (1.0F / 3 + t * (1.0F / 4 + t * (1.0F / 5)))));
    return -__logf(t < 1.0F / 16 ? series : -__logf(u));
}

__device__ inline lt_sample_row read_request(const lt_sample_params &p, int64_t row) {
    lt_sample_row request = p.row[row];
    if (request.sampling.top_k >= p.vocab)
        request.sampling.top_k = 0;
    return request;
}

// The token with the largest of these is drawn.
__device__ __forceinline__ float perturbed(float logit, float inverse_t, float noise) {
    return fmaf(logit, inverse_t, noise);
}

// Finds a block's `count` best entries in order. best_below(bound) gives the calling thread's best entry below a bound,
// and take(rank, entry) is called in thread 0.
template <typename BestBelow, typename Take>
__device__ void rank_entries(int count, BestBelow best_below, Take take) {
    Ranked bound = ~Ranked{0};
    Best own{bound};
    for (int rank = 0; rank < count; rank++) {
        if (own.entry == bound)
            own = best_below(bound);
        bound = across_block(own).entry;
        if (threadIdx.x == 0)
            take(rank, bound);
    }
}

// The same among `entries` entries, which entry_at(i) gives to any thread.
template <typename EntryAt, typename Take>
__device__ void rank_lists(int count, int entries, EntryAt entry_at, Take take) {
    auto best_below = [&](Ranked bound) {
        Best best;
        for (int i = threadIdx.x; i < entries; i += kThreads)
            if (Ranked entry = entry_at(i); entry < bound)
                best.merge({entry});
        return best;
    };
    rank_entries(count, best_below, take);
}

// An entry of lt_sampled.top.
__device__ inline lt_token_logprob as_reported(Ranked entry, Denominator denominator) {
    bool exists = entry != 0 && !denominator.broken();
    return {exists ? token_of(entry) : 0, denominator.logprob(exists ? value_of(entry) : -INFINITY)};
}

// The block's row, which must not be padding. Its slices cover `tokens` tokens from `first_token` on.
struct Row {
    const lt_sample_params &p;
    int64_t index;
    lt_sampling sampling;
    int64_t slot;
    int drafts, mask;
    int position; // of the new token
    int first_token, tokens;

    __device__ Row(const lt_sample_params &params, int64_t row, const lt_sample_row &request, int first, int count)
        : p(params), index(row), sampling(request.sampling), slot(request.slot), drafts(request.drafts),
          mask(request.mask),
          position(request.position == LT_FROM_SLOT ? p.slots[slot].position + 1 + drafts : request.position),
          first_token(first), tokens(count) {}
    __device__ Row(const lt_sample_params &params, int64_t row, const lt_sample_row &request)
        : Row(params, row, request, 0, params.vocab) {}

    // The id of the thread's i-th token, and whether there is one.
    __device__ int token(int i) const { return first_token + Part::token(i); }
    __device__ bool has(int i) const { return Part::token(i) < tokens; }

    // Calls take(rank, entry) in thread 0 for the `count` likeliest tokens of the block's slice.
    template <typename Take>
    __device__ void rank_slice(const Part &part, int count, Take take) const {
        auto best_below = [&](Ranked bound) {
            Best best;
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                if (Ranked entry = ranked(part.v[i], token(i)); has(i) && entry < bound)
                    best.merge({entry});
            return best;
        };
        rank_entries(count, best_below, take);
    }

    // How often each of the thread's tokens is among the drafts, in four bits each.
    __device__ uint64_t count_drafts() const {
        static_assert(LT_MAX_DRAFTS < 16 && kPerThread <= 16);
        uint64_t counts = 0;
#pragma unroll 1
        for (int d = 1; d <= drafts; d++)
            if (unsigned from = p.slots[slot].token[d] - token(0); from < kSliceTokens && from % kThreads == 0)
                counts += uint64_t{1} << from / kThreads * 4;
        return counts;
    }

    // Applies the penalties, the bias and the mask. The roundings are spelled out because all kernels must agree
    // on them.
    __device__ void adjust(Part &part) const {
        if (lt_sampling_has_penalties(&sampling)) {
            uint64_t drafted = count_drafts();
            uint16_t seen[kPerThread];
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                seen[i] = has(i) ? p.seen[slot * p.vocab + token(i)] : 0;
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                if (int more = drafted >> 4 * i & 15; seen[i] || more)
                    part.v[i] = penalise(part.v[i], min((seen[i] & LT_SEEN_COUNT_MASK) + more, LT_SEEN_COUNT_MASK));
        }
        if (sampling.has_bias) {
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                if (has(i))
                    part.v[i] = __fadd_rn(part.v[i], p.bias[slot * p.vocab + token(i)]);
        }
        if (mask) {
            const uint32_t *allowed = p.masks + static_cast<int64_t>(mask - 1) * lt_mask_words(p.vocab);
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                if (has(i) && !lt_mask_allows(allowed, token(i)))
                    part.v[i] = -INFINITY;
        }
    }

    __device__ float penalise(float logit, int times_generated) const {
        float penalty = sampling.repetition_penalty;
        logit = logit > 0 ? __fdiv_rn(logit, penalty) : __fmul_rn(logit, penalty);
        if (times_generated == 0)
            return logit;
        float frequency = __fmul_rn(sampling.frequency_penalty, static_cast<float>(times_generated));
        return __fsub_rn(logit, __fadd_rn(frequency, sampling.presence_penalty));
    }

    __device__ float noise(int id) const {
        return gumbel(lt_sampling_uniform(sampling.seed, position, id));
    }
    __device__ float perturb(float logit, float inverse_t, int id) const {
        return perturbed(logit, inverse_t, noise(id));
    }

    // Gives the result, from one thread. `logit` is the model's own.
    __device__ void finish(int drawn, float logit, Denominator denominator) const {
        drawn = denominator.broken() ? 0 : drawn;
        if (p.out)
            p.out[index].chosen = {drawn, denominator.logprob(logit)};
        else
            p.slots[slot].token[1 + drafts] = drawn;
    }
};

} // namespace lt::logits
