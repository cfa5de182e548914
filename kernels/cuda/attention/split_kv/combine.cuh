// The combine step of split-KV attention: merges the partial results of the units that plan.cuh splits, weighted by
// their log-sum-exp.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/mla/layout.cuh"
#include "kernels/cuda/attention/split_kv/plan.cuh"
#include "kernels/cuda/ptx/common.cuh"

namespace lt {

// Normalised results of the parts of split units, and the base-2 logarithms of their weights.
struct Partials {
    bf16 *value;       // [slot][lane][tile_rows][value dim], which is at most kLatentDim
    float *log_weight; // [slot][lane][tile_rows]

    Partials(Carver &carver, const Context &ctx)
        : value(carver.take<bf16>(rows(ctx) * kLatentDim)), log_weight(carver.take<float>(rows(ctx))) {}
    static size_t rows(const Context &ctx) { return 2 * ctx.multiprocessors * kMaxTileRows; }
};

// A warp merges 256 / kWays channels of one row into `out`, and its lanes share out the parts kWays ways. `row` counts
// through the lanes' tiles, and `channel` is this lane's first. It waits for the previous kernel.
template <int kDim, int kWays, int kInFlight>
__device__ __forceinline__ void merge_row(const Partials &partials, const lt_kv_tiling &tiling, const KvSplit &split,
                                          int row, int channel, bf16 *out) {
    constexpr int kWidth = 32 / kWays;
    int lane = threadIdx.x % 32, slot_rows = tiling.lanes * tiling.tile_rows;
    int first_at = partial_slot(split.first_part + lane / kWidth, false) * slot_rows + row;
    int step = partial_slot(kWays, false) * slot_rows, opening = lane < kWidth ? partial_slot(0, true) * slot_rows : 0;
    float reference = -1e30f, total = 0;
    Eight sum = {};
    pdl_wait();
#pragma unroll 1
    for (int left = split.parts - lane / kWidth; left > 0;
         left -= kWays * kInFlight, first_at += kInFlight * step, opening = 0) {
        float log_weight[kInFlight], next = reference;
        uint4 value[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; i++) {
            unsigned at = first_at + (i ? i * step : opening);
            log_weight[i] = kWays * i < left ? partials.log_weight[at] : -INFINITY;
            value[i] = kWays * i < left ? *reinterpret_cast<uint4 *>(partials.value + (at * kDim + channel)) : uint4{};
            next = fmaxf(next, log_weight[i]);
        }
        total *= fast_exp2(reference - next), sum = sum * fast_exp2(reference - next), reference = next;
#pragma unroll
        for (int i = 0; i < kInFlight; i++) {
            float weight = fast_exp2(log_weight[i] - reference);
            total += weight, sum += Eight::from_bf16(value[i]) * weight;
        }
    }
    if constexpr (kWays > 1) {
        float largest = reference;
#pragma unroll
        for (int other = kWidth; other < 32; other *= 2)
            largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, other));
        total *= fast_exp2(reference - largest), sum = sum * fast_exp2(reference - largest);
#pragma unroll
        for (int other = kWidth; other < 32; other *= 2) {
            total += __shfl_xor_sync(kAllLanes, total, other);
#pragma unroll
            for (float &v : sum.v)
                v += __shfl_xor_sync(kAllLanes, v, other);
        }
    }
    if (lane < kWidth)
        (sum * reciprocal(total)).store(out + channel);
}

// ---- The combine kernel of mla/sm90_absorbed.cuh, whose Job it takes ----

// Units with more parts than kInFlight loads would cover take kMostInFlight at a time.
template <int kWays, int kInFlight, int kMostInFlight = kInFlight, typename Job>
__device__ __forceinline__ void merge_splits(const Job &job, int splits) {
    constexpr int kWidth = 32 / kWays, kChunks = kLatentDim / (8 * kWidth);
    int lane = threadIdx.x % 32, slot_rows = job.tiling.lanes * job.tiling.tile_rows;
    for (int item = threadIdx.x / 32 * gridDim.x + blockIdx.x; item < splits * slot_rows * kChunks;
         item += gridDim.x * 8) {
        KvSplit split = job.plan.splits[item / kChunks / slot_rows];
        int row = item / kChunks % slot_rows, channel = (item % kChunks * kWidth + lane % kWidth) * 8;
        if (row >= split.tokens * job.p.heads)
            continue;
        bf16 *out = static_cast<bf16 *>(job.p.out) + ((size_t)split.first_row * job.p.heads + row) * kLatentDim;
        if (kMostInFlight > kInFlight && split.parts > kWays * kInFlight)
            merge_row<kLatentDim, kWays, kMostInFlight>(job.partials, job.tiling, split, row, channel, out);
        else
            merge_row<kLatentDim, kWays, kInFlight>(job.partials, job.tiling, split, row, channel, out);
    }
}

// Many split units have few parts each, and few may have many. A batch too small for many takes a kernel without the
// choice, which starts sooner.
template <bool kMaybeMany, typename Job>
__global__ __launch_bounds__(256, 4) void merge_kernel(const __grid_constant__ Job job) {
    pdl_trigger();
    int splits = *job.plan.split_count;
    if (kMaybeMany && splits >= job.tiling.parts / 4)
        merge_splits<1, 4>(job, splits);
    else if (kMaybeMany && splits >= job.tiling.parts / 8)
        merge_splits<1, 8>(job, splits);
    else
        merge_splits<8, 3, 9>(job, splits);
    pdl_wait();
}

// Even one token's rows are spread over the card: a few multiprocessors would be slow to read a long context's parts.
template <typename Job>
void merge(Context &ctx, const Job &job) {
    int rows = job.p.batch.rows,
        blocks = std::clamp(2 * rows * job.p.heads, ctx.multiprocessors, 3 * ctx.multiprocessors);
    launch(ctx, "mla_merge", rows >= job.tiling.parts / 8 ? merge_kernel<true, Job> : merge_kernel<false, Job>,
           {dim3(rows ? blocks : 0), 256}, job);
}

} // namespace lt
