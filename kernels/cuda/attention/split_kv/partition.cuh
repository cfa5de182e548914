// Load balancing for split-KV attention: cuts the units of plan.cuh into parts of equal cost. One block does it.
#pragma once

#include "kernels/cuda/attention/split_kv/plan.cuh"
#include "kernels/cuda/ptx/common.cuh"

namespace lt {

constexpr int kPlanThreads = 256;
constexpr int kUnitCost = 2; // of loading queries and storing results, in pages

// Calls visit(i, the sum of value(j) for j < i) for each i < count and returns the total. All threads call it.
template <typename Value, typename Visit>
__device__ int scan(int count, Value value, Visit visit) {
    __shared__ int warp_total[kPlanThreads / 32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, total = 0;
    for (int i = threadIdx.x; i - (int)threadIdx.x < count; i += kPlanThreads) {
        int own = i < count ? value(i) : 0, through = warp_prefix_sum(own);
        if (lane == 31)
            warp_total[warp] = through;
        __syncthreads();
        int before = total + through - own;
        for (int w = 0; w < kPlanThreads / 32; w++) {
            before += w < warp ? warp_total[w] : 0;
            total += warp_total[w];
        }
        if (i < count)
            visit(i, before);
        __syncthreads();
    }
    return total;
}

// The cut at a given cost from the start, wherever it falls.
__device__ inline KvCut cut_at_cost(const KvPlan &plan, int units, int cost) {
    int low = 0, high = units;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (plan.cost_before[middle] <= cost)
            low = middle;
        else
            high = middle - 1;
    }
    return {low, low == units ? 0 : max(0, cost - plan.cost_before[low] - kUnitCost)};
}

// Completes a plan whose units the block has written.
__device__ inline void cut_into_parts(const KvPlan &plan, const lt_kv_tiling &tiling, int units) {
    __shared__ int longest, split_count;
    if (threadIdx.x == 0)
        longest = 1, split_count = 0;
    __syncthreads();
    int total = scan(
        units, [&](int u) { return plan.units[u].pages() + kUnitCost; },
        [&](int u, int before) {
            plan.cost_before[u] = before;
            atomicMax(&longest, plan.units[u].pages());
        });
    if (threadIdx.x == 0)
        plan.cost_before[units] = total;
    __syncthreads();

    // Units of like length are best dealt whole or in equal pieces; otherwise the total cost is cut evenly.
    int shortest_piece = tiling.tile_rows == kMaxTileRows ? 2 : 1;
    int pieces = max(1, tiling.parts / max(units, 1)), units_each = LT_CEIL_DIV(units, tiling.parts);
    int piece = max(shortest_piece, LT_CEIL_DIV(longest, pieces));
    int even_cost = max(kUnitCost + shortest_piece, LT_CEIL_DIV(total, tiling.parts));
    bool deal = units_each * (piece + kUnitCost) <= even_cost + 2 * kUnitCost + even_cost / 32;
    for (int part = threadIdx.x; part <= tiling.parts; part += kPlanThreads) {
        KvCut cut{part / pieces * units_each, part % pieces * piece};
        if (!deal)
            cut = cut_at_cost(plan, units, part * even_cost);
        if (cut.unit >= units)
            cut = {units, 0};
        else if (cut.page >= plan.units[cut.unit].pages())
            cut = {cut.unit + 1, 0};
        plan.cuts[part] = cut;
    }
    __syncthreads();

    for (int part = threadIdx.x; part < tiling.parts; part += kPlanThreads) {
        KvCut start = plan.cuts[part], end = plan.cuts[part + 1];
        if (end.page == 0 || (start.unit == end.unit && start.page > 0))
            continue;
        KvUnit unit = plan.units[end.unit];
        int last = part + 1, beyond = tiling.parts;
        while (last + 1 < beyond) {
            int middle = (last + beyond) / 2;
            (plan.cuts[middle].unit == end.unit ? last : beyond) = middle;
        }
        plan.splits[atomicAdd(&split_count, 1)] = {unit.first_row, unit.tokens, part, last - part + 1};
    }
    __syncthreads();
    if (threadIdx.x == 0)
        *plan.split_count = split_count;
    __threadfence();
}

} // namespace lt
