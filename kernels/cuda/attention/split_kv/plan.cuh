// The split-KV schedule of a step's attention (FlashMLA's tile scheduler metadata), made once on the device and used by
// every layer.
//
//  - A unit is a run of one sequence's query tokens that fills a tile of (token, head) rows.
//  - Laid end to end, the units' pages are cut into parts of equal cost. blockIdx.y is the part.
//  - Lanes are blocks that take the same part side by side, each with its own heads. blockIdx.x is the lane.
//  - A segment is the pages of one unit that fall into one part.
//  - A unit that spans parts is a split. Its segments leave partial results, which combine.cuh merges.
//
// In sparse attention every token is a unit, and 64 entries of its index list are a page.
#pragma once

#include "kernels/cuda/runtime/context.cuh"
#include "kernels/select/attention.h"

namespace lt {

constexpr int kMaxTileRows = LT_SM90_MOST_TILE_ROWS;
constexpr int kFromList = -1;

struct alignas(16) KvUnit {
    int first_row, tokens;
    int position;   // of its first token, or of the last entry of its list
    int first_page; // in lt_batch.pages, or kFromList

    __device__ int pages() const { return LT_CEIL_DIV(position + tokens, LT_PAGE_TOKENS); }
};

// Where a part starts; the next part's start is its end.
struct alignas(8) KvCut {
    int unit, page;
};

struct alignas(16) KvSplit {
    int first_row, tokens;
    int first_part, parts;
};

// A part has at most two partial results: one for a unit that it joins midway, one for a unit that it opens.
__device__ inline int partial_slot(int part, bool opens_unit) {
    return 2 * part + opens_unit;
}

struct KvPlan {
    KvUnit *units;
    int *cost_before; // [units + 1]
    KvCut *cuts;      // [parts + 1]
    KvSplit *splits;
    int *split_count;

    KvPlan(Carver &carver, const Context &ctx, const lt_op_limits &limits)
        : units(carver.take<KvUnit>(limits.rows)), cost_before(carver.take<int>(limits.rows + 1)),
          cuts(carver.take<KvCut>(ctx.multiprocessors + 1)), splits(carver.take<KvSplit>(ctx.multiprocessors)),
          split_count(carver.take<int>(1)) {}

    static KvPlan of(const Context &ctx) {
        Carver carver(ctx.workspace.mla_plan);
        return {carver, ctx, ctx.limits};
    }
};

// Iterates over this block's segments.
struct KvSegment {
    KvUnit unit;
    int index, begin, end; // the unit's number, and its pages from `begin` up to `end`
    KvCut stop;

    __device__ explicit KvSegment(const KvPlan &plan) : stop(plan.cuts[blockIdx.y + 1]) {
        KvCut start = plan.cuts[blockIdx.y];
        enter(plan, start.unit, start.page);
    }
    __device__ void enter(const KvPlan &plan, int next_unit, int first_page) {
        index = next_unit, begin = end = first_page;
        if (index < stop.unit || (index == stop.unit && begin < stop.page)) {
            unit = plan.units[index];
            end = index == stop.unit ? stop.page : unit.pages();
        }
    }
    __device__ void advance(const KvPlan &plan) { enter(plan, index + 1, 0); }
    __device__ bool exists() const { return begin < end; }
    __device__ bool is_partial() const { return begin > 0 || end < unit.pages(); }

    // The row of Partials at which this block's tile starts.
    __device__ int first_partial(const lt_kv_tiling &tiling) const {
        return (partial_slot(blockIdx.y, begin == 0) * tiling.lanes + blockIdx.x) * tiling.tile_rows;
    }
};

} // namespace lt
