// How a step's latent attention is shared out among the multiprocessors.
//
// A unit is a run of one sequence's query tokens that fills a tile of (token, head) rows. Laid end to end, the units'
// pages are cut into parts, one for each block. With more than 64 heads, several blocks ("lanes") take the same part
// side by side, each with its own heads, so that they share its pages in L2. A unit that spans parts leaves partial
// results, which are merged afterwards. In sparse attention every token is a unit, and 64 entries of its list are a
// page.
#pragma once

#include "kernels/cuda/runtime/context.cuh"

namespace lt {

constexpr int kLatentDim = 512, kRopeDim = 64, kMaxTileRows = 64;

constexpr int kMlaRopeOffset = kLatentDim * LT_PAGE_TOKENS, kMlaScaleOffset = kMlaRopeOffset + LT_TILE_BYTES;
constexpr int kMlaPageBytes = kMlaScaleOffset + LT_PAGE_TOKENS * sizeof(float);

struct MlaTiling {
    int tile_rows; // 16, 32 or 64
    int unit_tokens, lanes, parts;

    MlaTiling(const Context &ctx, const lt_batch &batch, int heads, int top_k) {
        int wanted = top_k > 0 ? heads : batch.max_sequence_rows * heads;
        tile_rows = wanted <= 16 ? 16 : wanted <= 32 ? 32 : kMaxTileRows;
        // A few short lists cannot occupy the card, and narrow tiles start and finish sooner.
        int pages = batch.rows * LT_CEIL_DIV(top_k, LT_PAGE_TOKENS);
        while (top_k > 0 && tile_rows > 16 && pages * LT_CEIL_DIV(heads, tile_rows / 2) <= 2 * ctx.multiprocessors)
            tile_rows /= 2;
        unit_tokens = top_k > 0 ? 1 : LT_MAX(1, tile_rows / heads);
        lanes = LT_CEIL_DIV(heads, tile_rows);
        parts = LT_MAX(1, ctx.multiprocessors / lanes);
    }
};

constexpr int kFromList = -1;

struct alignas(16) MlaUnit {
    int first_row, tokens;
    int position;   // of its first token, or of the last entry of its list
    int first_page; // in lt_batch.pages, or kFromList

    __device__ int pages() const { return LT_CEIL_DIV(position + tokens, LT_PAGE_TOKENS); }
};

// Where a part starts; the next part's start is its end.
struct alignas(8) MlaCut {
    int unit, page;
};

struct alignas(16) MlaSplit {
    int first_row, tokens;
    int first_part, parts;
};

// A part has at most two partial results: one for a unit that it joins midway, one for a unit that it opens.
__device__ inline int partial_slot(int part, bool opens_unit) {
    return 2 * part + opens_unit;
}

struct MlaPlan {
    MlaUnit *units;
    int *cost_before; // [units + 1]
    MlaCut *cuts;     // [parts + 1]
    MlaSplit *splits;
    int *split_count;

    MlaPlan(Carver &carver, const Context &ctx, const lt_op_limits &limits)
        : units(carver.take<MlaUnit>(limits.rows)), cost_before(carver.take<int>(limits.rows + 1)),
          cuts(carver.take<MlaCut>(ctx.multiprocessors + 1)), splits(carver.take<MlaSplit>(ctx.multiprocessors)),
          split_count(carver.take<int>(1)) {}

    static MlaPlan of(const Context &ctx) {
        Carver carver(ctx.workspace.mla_plan);
        return {carver, ctx, ctx.limits};
    }
};

} // namespace lt
