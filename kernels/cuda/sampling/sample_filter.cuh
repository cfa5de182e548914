// Top-k, top-p and min-p without sorting. A histogram of the logits narrows the edge of the kept set down to a few
// bins; the tokens in those bins are listed, and one block finds the exact edge among them by bisection. Probabilities
// are summed as integers, so the order of the additions does not matter.
#pragma once

#include "kernels/cuda/sampling/logits.cuh"
#include "kernels/sampling.h"

namespace lt::logits {

constexpr int kBins = 1024;
constexpr int kBinsPerThread = kBins / kThreads;

// The noise of a draw spans less than 20, so a token this many temperatures below the best is never drawn. Its mass
// also rounds to zero, so the filters can ignore it.
constexpr float kReach = 24;

__device__ __forceinline__ float inverse_temperature(const lt_sampling &sampling) {
    return fminf(1 / sampling.temperature, 1e30F); // keeps the scaled logits finite
}

// The finite extremes of a row's logits, after penalties and bias.
struct Extent {
    float lowest = FLT_MAX, highest = -FLT_MAX;

    __device__ void merge(Extent other) { *this = {fminf(lowest, other.lowest), fmaxf(highest, other.highest)}; }
    __device__ Extent across_warp() const { return {-warp_max(-lowest), warp_max(highest)}; }
};

// Measures logits by their distance below the best one.
struct Ruler {
    float highest, length, bins_per_unit, inverse_t;

    __device__ Ruler(Extent extent, const lt_sampling &sampling)
        : highest(extent.highest),
          length(fminf(extent.highest - extent.lowest, fminf(kReach * sampling.temperature, FLT_MAX))),
          bins_per_unit(fminf(kBins / length, FLT_MAX)), inverse_t(inverse_temperature(sampling)) {}

    // Never smaller for a smaller logit; kBins if it is out of reach or NaN.
    __device__ int bin(float logit) const {
        float distance = fmaxf(highest - logit, 0);
        return highest - logit <= length ? min(__float2int_rz(distance * bins_per_unit), kBins - 1) : kBins;
    }
    __device__ float relative_probability(float logit) const { return __expf((logit - highest) * inverse_t); }
    __device__ uint32_t mass(float logit) const { return __float2uint_rn(relative_probability(logit) * 0x1p31F); }
};

// Bins before `first_bin` pass top-k and top-p, and bins after `last_bin` do not.
struct Edge {
    int first_bin, last_bin;
    uint64_t count_before, mass_before; // of the bins before first_bin
    uint64_t total_mass;
};

struct Histogram {
    unsigned long long mass[kBins];
    uint32_t count[kBins];

    __device__ void clear() {
        for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
            mass[bin] = count[bin] = 0;
    }
};

// Adds a block's slice to its row's histogram.
__device__ inline void add_to_histogram(Histogram &histogram, const Part &part, const Ruler &ruler,
                                        const lt_sampling &sampling) {
    // Shared memory has no 64-bit atomic addition, so the carries are counted apart.
    __shared__ uint32_t count[kBins], mass[kBins], carries[kBins];
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
        count[bin] = mass[bin] = carries[bin] = 0;
    __syncthreads();
#pragma unroll
    for (float logit : part.v) {
        int bin = ruler.bin(logit);
        if (bin < kBins && sampling.top_k > 0)
            atomicAdd(&count[bin], 1);
        if (bin < kBins && sampling.top_p < 1) {
            uint32_t own = ruler.mass(logit);
            if (atomicAdd(&mass[bin], own) + own < own)
                atomicAdd(&carries[bin], 1);
        }
    }
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
        if (count[bin])
            atomicAdd(&histogram.count[bin], count[bin]);
        if (mass[bin] | carries[bin])
            atomicAdd(&histogram.mass[bin], static_cast<unsigned long long>(carries[bin]) << 32 | mass[bin]);
    }
}

// Stays below 2^56.
struct Sum {
    uint64_t value = 0;

    __device__ Sum across_warp() const {
        uint64_t low = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value) & 0xFFFFFFU);
        uint64_t high = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value >> 24));
        return {(high << 24) + low};
    }
};

// before[bin] = the sum of bins[0] to bins[bin - 1], up to and including before[kBins].
template <typename T>
__device__ void sum_bins(const T *bins, uint64_t *before) {
    __shared__ uint64_t of_warp[kWarps];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = threadIdx.x * kBinsPerThread;
    uint64_t own[kBinsPerThread], through = 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; i++)
        through += own[i] = bins[first + i];
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        uint64_t earlier = __shfl_up_sync(kAllLanes, through, step);
        through += lane >= step ? earlier : 0;
    }
    if (lane == 31)
        of_warp[warp] = through;
    __syncthreads();
    for (int earlier = 0; earlier < warp; earlier++)
        through += of_warp[earlier];
    if (threadIdx.x == kThreads - 1)
        before[kBins] = through;
#pragma unroll
    for (int i = kBinsPerThread - 1; i >= 0; i--)
        before[first + i] = through -= own[i];
    __syncthreads();
}

// The bin in which a running sum reaches `target`, which is at least 1; the last bin if it never does.
__device__ inline int bin_reaching(const uint64_t *before, uint64_t target) {
    int bin = 0;
    for (int step = kBins / 2; step > 0; step /= 2)
        bin += before[bin + step] < target ? step : 0;
    return bin;
}

__device__ inline uint64_t nucleus_mass(float top_p, uint64_t total_mass) {
    return max(__double2ull_ru(static_cast<double>(top_p) * static_cast<double>(total_mass)), 1ULL);
}

__device__ inline Edge find_edge(const Histogram &histogram, const lt_sampling &sampling) {
    __shared__ uint64_t count_before[kBins + 1], mass_before[kBins + 1];
    sum_bins(histogram.count, count_before);
    sum_bins(histogram.mass, mass_before);
    int last = sampling.top_k > 0 ? bin_reaching(count_before, sampling.top_k) : kBins - 1, first = last;
    if (sampling.top_p < 1 && sampling.top_k > 0) // what top-k leaves is not yet known, but it is at least this much
        first = min(last, bin_reaching(mass_before, nucleus_mass(sampling.top_p, mass_before[last])));
    else if (sampling.top_p < 1)
        first = last = bin_reaching(mass_before, nucleus_mass(sampling.top_p, mass_before[kBins]));
    return {first, last, count_before[first], mass_before[first], mass_before[kBins]};
}

// The tokens in an edge's bins, in any order. A whole block calls its functions.
struct Undecided {
    const Ranked *entries;
    int count;

    // The summed weight of the entries whose ordinal is at least `floor`.
    template <typename Weight>
    __device__ uint64_t weigh(uint32_t floor, Weight weight) const {
        Sum sum;
        for (int i = threadIdx.x; i < count; i += kThreads)
            sum.value += ordinal_of(entries[i]) >= floor ? weight(value_of(entries[i])) : 0;
        return across_block(sum).value;
    }

    // The highest floor from `low` to `high` that keeps `target` weight, or else `low`.
    template <typename Weight>
    __device__ uint32_t bisect(uint32_t low, uint32_t high, uint64_t target, Weight weight) const {
        while (low < high) {
            uint32_t middle = high - (high - low) / 2;
            if (weigh(middle, weight) >= target)
                low = middle;
            else
                high = middle - 1;
        }
        return low;
    }

    // The entries at or above this ordinal pass top-k and top-p.
    __device__ uint32_t floor(const Edge &edge, const Ruler &ruler, const lt_sampling &sampling) const {
        Extent extent;
        for (int i = threadIdx.x; i < count; i += kThreads)
            extent.merge({value_of(entries[i]), value_of(entries[i])});
        extent = across_block(extent);
        uint32_t low = ordinal(extent.lowest), high = ordinal(extent.highest);
        auto one = [](float) { return 1U; };
        auto mass = [&](float logit) { return ruler.mass(logit); };
        if (sampling.top_k > 0)
            low = bisect(low, high, sampling.top_k - edge.count_before, one);
        if (sampling.top_p < 1) {
            uint64_t total = sampling.top_k > 0 ? edge.mass_before + weigh(low, mass) : edge.total_mass;
            low = bisect(low, high, nucleus_mass(sampling.top_p, total) - edge.mass_before, mass);
        }
        return low;
    }
};

} // namespace lt::logits
