// mhc_mix between two GEMVs, in three parts:
//  - The first GEMV's epilogue updates the residual streams, and multiplies its columns of them by the mixing matrix.
//  - collapse_streams adds up those products. It mixes the streams as the first half of a SplitNorm, and leaves the
//    arguments of Sinkhorn's iterations in the place of their results.
//  - The second GEMV completes the norm, and takes the iterations in a spare warp, so that nothing waits for them.
#pragma once

#include "kernels/cuda/norm/sinkhorn.cuh"
#include "kernels/cuda/norm/split_norm.cuh"

namespace lt {

// Of one token.
struct StreamSums {
    PartialSums numbers[LT_MHC_NUMBERS], squares;
};

struct StreamUpdate {
    int dim; // 0 for none
    bf16 *streams;
    const lt_mhc_update *update;
    const float *fn;
    StreamSums *sums; // [tokens]
};

// `parts` is that of the sums. Returns that of the norm's squares.
int collapse_streams(Context &ctx, const lt_mhc_mix_params &p, const StreamSums *sums, int parts,
                     const SplitNorm &norm);

} // namespace lt
