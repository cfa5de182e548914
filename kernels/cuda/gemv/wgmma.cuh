// FP8 weights times one token without dequantising them, which would take longer than reading them. wgmma reads the
// weights as they lie in the stage. The token becomes two FP8 terms, which together hold all of BF16's bits.
//
// A warpgroup takes 64 of a stage's rows, which come from up to four K blocks. The eight columns of its B operand are
// the two terms of four K blocks of x, and of the products each row keeps those of its own block.
#pragma once

#include "kernels/cuda/attention/dequant.cuh"
#include "kernels/cuda/gemv/job.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"

#if LT_HOPPER

namespace lt::gemv {

// A warp turns 512 values into one B operand, [K block][term], and returns their scale. A lane has 16 of them.
__device__ __forceinline__ float split_into_terms(const uint4 (&bits)[2], uint32_t operand) {
    auto pairs = reinterpret_cast<const __nv_bfloat162 *>(bits);
    __nv_bfloat162 largest = __habs2(pairs[0]);
#pragma unroll
    for (int i = 1; i < 8; i++)
        largest = __hmax2_nan(largest, __habs2(pairs[i]));
    uint32_t both = reinterpret_cast<uint32_t &>(largest);
    uint32_t exponent = max(__reduce_max_sync(kAllLanes, max(both << 16, both)) >> 23 & 0xFF, 8u);
    uint32_t up = (127 + 134 - exponent) * 0x00800080; // brings the largest between 128 and 256
    uint16_t terms[2][8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float2 scaled = __bfloat1622float2(pairs[i] * reinterpret_cast<__nv_bfloat162 &>(up));
        __half2 value = __float22half2_rn(scaled);
        terms[0][i] = __nv_cvt_halfraw2_to_fp8x2(value, __NV_SATFINITE, __NV_E4M3);
        __half2 rest = value - __half2(__nv_cvt_fp8x2_to_halfraw2(terms[0][i], __NV_E4M3));
        terms[1][i] = __nv_cvt_halfraw2_to_fp8x2(rest, __NV_SATFINITE, __NV_E4M3);
    }
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int term = 0; term < 2; term++) {
        auto word = [&](int i) { return terms[term][2 * i] | uint32_t{terms[term][2 * i + 1]} << 16; };
        at<uint4>(operand + lt_plane_offset(lane / 8 * 2 + term, lane % 8 * 16)) = {word(0), word(1), word(2), word(3)};
    }
    return exponent == 0xFF ? NAN : __uint_as_float((exponent - 7) << 23);
}

// All consumer warps call it. It waits for the previous kernel.
__device__ __forceinline__ void prepare_terms(const Job &job, int warp, int matrix) {
    const lt_linear_params &p = job.part[1].p;
    int row = 0, piece = warp; // of job.row_operands
    auto find = [&] {
#pragma unroll 1
        for (; piece >= job.row_operands; piece -= job.row_operands)
            row++;
        int column = kOperandColumns * piece + threadIdx.x % 32 * 16;
        auto x = static_cast<const bf16 *>(p.x) + matrix * p.x_matrix_stride + row * p.x_stride + column;
        return hoisted(row < job.x_rows && column < job.x_cols ? reinterpret_cast<const uint4 *>(x) : nullptr);
    };
    const uint4 *from = find();
    piece += kWarps;
    const uint4 *next = find();
    pdl_wait();
    uint4 bits[2] = {from ? from[0] : uint4{}, from ? from[1] : uint4{}};
#pragma unroll 1
    for (int i = warp; i < job.x_rows * job.row_operands; i += kWarps) {
        const uint4 own[2] = {bits[0], bits[1]};
        bits[0] = next ? next[0] : uint4{}, bits[1] = next ? next[1] : uint4{};
        at<float>(shared_base() + job.term_scales_at + 4 * i) =
            split_into_terms(own, shared_base() + job.terms_at + kOperandBytes * i);
        if (i + 2 * kWarps < job.x_rows * job.row_operands)
            piece += kWarps, next = find();
    }
    fence_proxy_async();
    named_barrier_sync(2, 32 * kWarps);
}

// What a thread's two groups of eight rows are, the same in every stage.
struct WgmmaRows {
    int first_block; // of the warpgroup, within a stage
    int block[2];    // likewise, or past the end of K for spare rows
    int entry[2];    // as the producer numbers the scales; -1 for spare rows

    __device__ __forceinline__ WgmmaRows(const Part &part, int warp) {
        int blocks = 4 >> part.warp_shift, half_groups = part.tile_n / 8, groups = half_groups << part.p.gated;
        first_block = hoisted(warp / 4 * blocks);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int group = warp % 4 * 2 + i, own = __float2int_rz((group + 0.5f) * reciprocal(groups));
            group -= own * groups;
            int eight = !part.p.gated ? group : group < half_groups ? 2 * group : 2 * (group - half_groups) + 1;
            block[i] = hoisted(own < blocks ? first_block + own : part.k_blocks);
            entry[i] = hoisted(own < blocks ? (first_block + own) * 2 * part.warps_n + eight : -1);
        }
    }
};

__device__ __forceinline__ void multiply_terms(float (&sum)[4], uint32_t weights, uint32_t terms) {
    SmemDescriptor a(&at<char>(weights)), b(&at<char>(terms));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %6, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %5, p, 1, 1;\n}"
                     : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                     : "l"(a.at(32 * i)), "l"(b.at(32 * i)), "r"(i));
    wgmma_commit();
}

} // namespace lt::gemv

#endif
