// Products with NVFP4 weights, and making weights of both 4-bit types.
#pragma once

#include "kernels/cuda/gemm/problem.cuh"

namespace lt {

// The operations, for weights of type LT_NVFP4.
void fp4_linear(Context &ctx, const lt_linear_params &p);
void fp4_experts(Context &ctx, const lt_experts_params &p);
void fp4_grouped(Context &ctx, const lt_grouped_params &p);
void fp4_randomise(Context &ctx, const lt_randomise_params &p);
void fp4_quantise(Context &ctx, const lt_quantise_params &p);

void mxfp4_pack(Context &ctx, const lt_pack_fp4_params &p);
void mxfp4_randomise(Context &ctx, const lt_randomise_params &p);

// The part of `to` that is made: from a band of a matrix on, `rows` by `cols` given values and then padding.
struct Fp4Target {
    lt_matrix to;
    int first_index, first_row, rows, cols;

    static Fp4Target of(const lt_matrix &whole) { return {whole, 0, 0, whole.rows, whole.cols}; }
    static Fp4Target of(const lt_pack_fp4_params &p) {
        return {p.to, p.index, p.first_band * LT_SCALE_BLOCK, p.rows, p.cols};
    }
};

// Dense rows are rounded in batches of this many, which bounds the scratch.
constexpr int kFp4BatchRows = 2048;

size_t fp4_scratch_bytes(const Context &ctx, const lt_op_limits &limits);

inline lt_linear_params some_rows(lt_linear_params p, int first, int rows) {
    p.x = static_cast<const bf16 *>(p.x) + first * p.x_stride;
    p.out = static_cast<char *>(p.out) + first * p.out_stride * (p.out_f32 ? sizeof(float) : sizeof(bf16));
    p.rows = rows;
    return p;
}

// Rounds and multiplies through cuBLASLt, for weights in the order of quant/nvfp4_layout_cublas.cuh. Returns false if
// it leaves the product to others.
bool fp4_blas_linear(Context &ctx, const lt_linear_params &p, void *scratch);
size_t fp4_blas_scratch_bytes(int cols);

// Sets ctx.fp4_blas if cuBLASLt gives the portable kernel's results, and leaves a notice if not.
void try_fp4_blas(Context &ctx);

} // namespace lt
