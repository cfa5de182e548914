// Making NVFP4 and MXFP4 weights on the device: the parts of `randomise`, `quantise` and `pack_fp4` for those types.
#pragma once

#include "kernels/cuda/runtime/context.cuh"

namespace lt {

void nvfp4_randomise(Context &ctx, const lt_randomise_params &p);
void nvfp4_quantise(Context &ctx, const lt_quantise_params &p);

void mxfp4_pack(Context &ctx, const lt_pack_fp4_params &p);
void mxfp4_randomise(Context &ctx, const lt_randomise_params &p);

// The part of `to` that is written: from a row of one matrix on, `rows` by `cols` given values and then padding.
struct Fp4Target {
    lt_matrix to;
    int first_index, first_row, rows, cols;

    static Fp4Target of(const lt_matrix &whole) { return {whole, 0, 0, whole.rows, whole.cols}; }
    static Fp4Target of(const lt_pack_fp4_params &p) {
        return {p.to, p.index, p.first_block_row * LT_SCALE_BLOCK, p.rows, p.cols};
    }
};

} // namespace lt
