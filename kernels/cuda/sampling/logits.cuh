// Reductions over a row of logits, which is cut into slices with a block for each. The cut does not depend on the batch
// and nothing depends on the order in which blocks run, so results repeat exactly.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/cuda/ptx/common.cuh"

namespace lt::logits {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kPerThread = 16;
constexpr int kSliceTokens = kThreads * kPerThread;

// Rows are taken in waves of this many, which bounds the scratch. A launch has a block for each slice (x) and row (y).
constexpr int kWaveRows = 64;

inline int slice_count(int vocab) {
    return LT_CEIL_DIV(vocab, kSliceTokens);
}

// ---- Ordering ----

// An integer that orders as `value` does, with both zeros equal.
__device__ __forceinline__ uint32_t ordinal(float value) {
    uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0F));
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordinal(uint32_t key) {
    return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFU : ~key);
}

// A value and its token in one integer: the larger value wins, then the lower id. Zero loses to all.
using Ranked = uint64_t;

__device__ __forceinline__ Ranked ranked(float value, int token) {
    return static_cast<Ranked>(ordinal(value)) << 32 | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ uint32_t ordinal_of(Ranked entry) {
    return static_cast<uint32_t>(entry >> 32);
}

__device__ __forceinline__ float value_of(Ranked entry) {
    return from_ordinal(ordinal_of(entry));
}

__device__ __forceinline__ int token_of(Ranked entry) {
    return static_cast<int>(~static_cast<uint32_t>(entry));
}

// ---- Things that can be merged. Each has a neutral value, which it starts as. ----

struct Best {
    Ranked entry = 0;

    __device__ void merge(Best other) { entry = max(entry, other.entry); }
    __device__ Best across_warp() const {
        uint32_t high = __reduce_max_sync(kAllLanes, ordinal_of(entry));
        uint32_t low = __reduce_max_sync(kAllLanes, ordinal_of(entry) == high ? static_cast<uint32_t>(entry) : 0U);
        return {static_cast<Ranked>(high) << 32 | low};
    }
};

// The denominator of a softmax: sum * exp(peak). A logit of NaN or +infinity turns `sum` into NaN.
struct Denominator {
    float peak = -FLT_MAX, sum = 0;

    __device__ void merge(Denominator other) {
        float higher = fmaxf(peak, other.peak);
        *this = {higher, sum * __expf(peak - higher) + other.sum * __expf(other.peak - higher)};
    }
    __device__ Denominator across_warp() const {
        float highest = warp_max(peak);
        return {highest, warp_sum(sum * __expf(peak - highest))};
    }
    __device__ bool broken() const { return isnan(sum); }
    __device__ float logprob(float logit) const { return logit - peak - logf(sum); }
};

// Merges the values of a block's threads and gives the result to all of them.
template <typename T>
__device__ __forceinline__ T across_block(T own) {
    __shared__ __align__(8) char storage[kWarps * sizeof(T)];
    T *of_warp = reinterpret_cast<T *>(storage);
    int lane = threadIdx.x % 32;
    own = own.across_warp();
    __syncthreads(); // the previous call's readers are done
    if (lane == 0)
        of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    return (lane < kWarps ? of_warp[lane] : T{}).across_warp();
}

// True in the last of a row's blocks to get here, which may then read what the others wrote. Leaves the counter zero.
__device__ __forceinline__ bool arrives_last(int32_t *counters) {
    bool last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence(); // publishes this block's writes to the fence below in the last block
        last = atomicInc(reinterpret_cast<unsigned *>(counters) + blockIdx.y, gridDim.x - 1) == gridDim.x - 1;
        if (last)
            __threadfence();
    }
    return __syncthreads_or(last);
}

// Merges the values of all threads of a row. Returns true, with the result in `value`, in one of its blocks.
template <typename T>
__device__ __forceinline__ bool across_row(T &value, T *partials, int32_t *counters) {
    T *of_slice = partials + blockIdx.y * gridDim.x;
    value = across_block(value);
    if (threadIdx.x == 0)
        of_slice[blockIdx.x] = value;
    if (!arrives_last(counters))
        return false;
    value = T{};
    for (int slice = threadIdx.x % 32; slice < gridDim.x; slice += 32)
        value.merge(of_slice[slice]);
    value = value.across_warp();
    return true;
}

// ---- A thread's part of its block's slice. Past the end of the vocabulary it holds -infinity. ----

struct Part {
    float v[kPerThread];

    __device__ static int token(int i) { return blockIdx.x * kSliceTokens + i * kThreads + threadIdx.x; }

    __device__ static Part load(const float *row, int vocab) {
        Part part;
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            part.v[i] = token(i) < vocab ? row[token(i)] : -INFINITY;
        return part;
    }

    // Passes over NaN. If nothing in the row is above -infinity, token 0 wins.
    __device__ Best best() const {
        float largest = -INFINITY;
        int index = 0;
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            if (v[i] > largest) {
                largest = v[i];
                index = i;
            }
        return {ranked(largest, token(index))};
    }

    __device__ Denominator denominator() const {
        Denominator result;
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            result.peak = fmaxf(result.peak, v[i]);
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            result.sum += __expf(v[i] - result.peak);
        return result;
    }
};

// The scratch that score needs.
size_t score_scratch_bytes(int rows, int vocab);

} // namespace lt::logits
