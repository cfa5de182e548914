// V4.1's attention operations on CUDA, and the FP4 codes of kernels/v41_cache.h in registers.
#pragma once

#include "kernels/cuda/attention/v4/v4.cuh"
#include "kernels/cuda/ptx/common.cuh"
#include "kernels/nvfp4.h"
#include "kernels/v41_attention.h"

namespace lt {

void v41_compress(lt_backend *, const lt_v41_compress_params *);
void v41_index_keys(lt_backend *, const lt_v41_index_keys_params *);
void v41_index_queries(lt_backend *, const lt_v41_index_queries_params *);
void v41_index_scores(lt_backend *, const lt_v41_index_scores_params *);

// v4_attention for a cache with FP4 entries.
void fp4_entry_attention(Context &, const lt_v4_attention_params &);

__device__ __forceinline__ uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
    return a;
}

// A word's eight values times 2^-126 times `factor`, as BF16 pairs; exact unless a result is subnormal. One integer
// multiplication moves a code's sign to bit 15 and its magnitude to the bottom of the exponent.
__device__ __forceinline__ void dequantize_fp4(uint32_t word, uint32_t factor, uint32_t *pairs) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t codes = (word >> i / 2 * 8) & (0x000F000Fu << i % 2 * 4);
        pairs[i] = multiply_bf16x2(codes * (0x1040u >> i % 2 * 4) & 0x81C081C0u, factor);
    }
}

} // namespace lt
