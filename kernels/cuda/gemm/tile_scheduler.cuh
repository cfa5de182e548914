// The tile scheduler of persistent grouped GEMMs: prefix sums over the experts, in shared memory, that map a work
// item's index to its expert without reading global memory.
#pragma once

#include "kernels/cuda/gemm/problem.cuh"

namespace lt {

struct ExpertTable {
    int first_item[LT_MAX_EXPERTS + 1], first_row[LT_MAX_EXPERTS + 1]; // rows count in order of experts

    struct Entry {
        int expert, item;    // the item counts from the expert's first
        int first_row, rows; // rows is 0 past the last item
    };

    // One whole warp calls it. rows_of(e) gives an expert's rows, and items_of(rows) its work items.
    template <typename Rows, typename Items>
    __device__ __forceinline__ void fill(int experts, Rows rows_of, Items items_of) {
        constexpr int kMaxEach = LT_MAX_EXPERTS / 32;
        int each = LT_CEIL_DIV(experts, 32), first = threadIdx.x % 32 * each, count[kMaxEach], rows = 0, items = 0;
#pragma unroll
        for (int i = 0; i < kMaxEach; i++)
            count[i] = i < each && first + i < experts ? rows_of(first + i) : 0;
#pragma unroll
        for (int i = 0; i < kMaxEach; i++)
            rows += count[i], items += items_of(count[i]);
        rows = warp_prefix_sum(rows) - rows, items = warp_prefix_sum(items) - items;
        if (first == 0)
            first_item[0] = first_row[0] = 0;
#pragma unroll
        for (int i = 0; i < kMaxEach; i++) {
            rows += count[i], items += items_of(count[i]);
            if (i < each)
                first_row[first + i + 1] = rows, first_item[first + i + 1] = items;
        }
    }

    // A whole warp calls it, with one index.
    __device__ __forceinline__ Entry find(int experts, int index) const {
        int each = LT_CEIL_DIV(experts, 32), lane = threadIdx.x % 32;
        int run = __popc(__ballot_sync(kAllLanes, index >= first_item[(lane + 1) * each]));
        if (run == 32)
            return {};
        int e = run * each + __popc(__ballot_sync(kAllLanes, index >= first_item[run * each + min(lane + 1, each)]));
        return {e, index - first_item[e], first_row[e], first_row[e + 1] - first_row[e]};
    }
};

} // namespace lt
