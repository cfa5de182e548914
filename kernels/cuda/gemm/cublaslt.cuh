// Dense GEMMs of many rows, through cuBLASLt.
#pragma once

#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// out[row] = W x[row] for one matrix. With FP8 weights (Hopper only) x is FP8 too, with a scale per row and 128
// columns; with BF16 weights x is BF16. With NVFP4 weights (Blackwell only) both are in the order of
// quant/nvfp4_layout_cublas.cuh, weight.scales and x_scales point at their tiled E4M3 scales, and no global scale is
// applied.
struct CublasGemm {
    int32_t rows;
    lt_matrix weight;
    const void *x;
    int64_t x_stride;
    const void *x_scales; // in FP8, floats [LT_CEIL_DIV(weight.cols, 128)][rows]
    void *out;
    int64_t out_stride;
    bool out_f32; // or BF16
};

// Returns nullptr after recording a failure.
Blas *blas_open(Context &ctx);
void blas_close(Blas *blas);

// Returns false, having queued nothing, if cuBLASLt's rules of size and alignment exclude this GEMM. In
// FP8, `rows` must be a multiple of 4, and each row of x and of `out` must start and end on a 16-byte boundary. The
// library takes `rows` as the stride of x_scales, so a caller that splits off odd rows does so before it rounds x.
// Some versions of it refuse `rows` that are not a multiple of 8, which makes that the better place to split.
bool cublas_gemm(Context &ctx, const CublasGemm &gemm);

} // namespace lt
