// One GEMM call as the kernels see it, dense, batched or grouped, and the device code that they all share.
#pragma once

#include "kernels/cuda/ptx/sm90_tma.cuh"
#include "kernels/cuda/runtime/context.cuh"
#include "kernels/select/gemm.h"

namespace lt {

// Row r of matrix i reads x + r * x_stride + i * x_matrix_stride, and is written likewise. With a routing the GEMM is
// grouped: matrix i takes only its expert's routed slots, and slot s reads row s / x_divisor and writes row s.
struct GemmProblem {
    lt_linear_params p;
    lt_routing routing; // count is null without one
    int x_divisor;
    bool weighted;      // by routing.weight
    bool routing_ready; // it was complete before the previous kernel triggered this one (PDL)
    bool x_rounded;     // x holds NVFP4 values, so the results are multiplied by weight.input_scales
};

inline GemmProblem dense_problem(const lt_linear_params &p) {
    return {p, {}, 1};
}

inline lt_gemm_shape shape_of(const GemmProblem &problem) {
    const lt_linear_params &p = problem.p;
    const lt_routing &routing = problem.routing;
    return {.layout = routing.count ? LT_GEMM_ROUTED : LT_GEMM_DENSE,
            .dtype = p.weight.dtype,
            .m = p.rows,
            .n = p.weight.rows,
            .k = p.weight.cols,
            .matrices = p.weight.count,
            .experts = routing.experts,
            .top_k = routing.top_k,
            .ep_size = routing.ep_size,
            .gated = p.gated,
            .bias = p.bias != nullptr,
            .out_f32 = p.out_f32,
            .fine_scales = lt_has_fine_scales(&p.weight) != 0};
}

inline lt_linear_params slice_rows(lt_linear_params p, int first, int rows) {
    p.x = static_cast<const bf16 *>(p.x) + first * p.x_stride;
    p.out = static_cast<char *>(p.out) + first * p.out_stride * (p.out_f32 ? sizeof(float) : sizeof(bf16));
    p.rows = rows;
    return p;
}

__host__ __device__ inline size_t matrix_bytes(const lt_matrix &weight) {
    return lt_matrix_bytes(weight.dtype, weight.rows, weight.cols);
}

inline lt_matrix one_matrix(lt_matrix weight, int index) {
    weight.data = static_cast<char *>(weight.data) + index * matrix_bytes(weight);
    if (weight.dtype == LT_FP8)
        weight.scales += (size_t)index * lt_fp8_scale_rows(&weight) * lt_fp8_scale_stride(&weight);
    if (lt_is_4bit(weight.dtype))
        weight.scales += index * lt_scale_rows(weight.rows);
    if (weight.dtype == LT_NVFP4)
        weight.input_scales += index;
    weight.count = 1;
    return weight;
}

// What kernels are compiled for beside the lt_dtypes: FP8 with 32 x 32 scales.
constexpr auto kFineFp8 = lt_dtype(LT_MXFP4 + 1);

__host__ __device__ inline lt_dtype kernel_type(const lt_matrix &weight) {
    return lt_has_fine_scales(&weight) ? kFineFp8 : weight.dtype;
}

// The tokens of one M tile: up to `capacity` of one expert's slots.
struct Group {
    int expert, first, size; // size is 0 past the last group
};

// The index-th group, in order of experts. A whole warp calls it. `capacity` is a power of two.
__device__ __forceinline__ Group find_group(const lt_routing &routing, int capacity, int index) {
    int each = LT_CEIL_DIV(routing.experts, 32), begin = threadIdx.x % 32 * each;
    int end = min(begin + each, routing.experts), shift = __ffs(capacity) - 1, own = 0;
    auto groups_of = [&](int e) { return (routing.count[e] + capacity - 1) >> shift; };
#pragma unroll 3
    for (int e = begin; e < end; e++)
        own += groups_of(e);
    int rest = index - (warp_prefix_sum(own) - own);
    Group group{};
    if (rest >= 0 && rest < own) {
        int e = begin;
#pragma unroll 1
        for (; rest >= groups_of(e); e++)
            rest -= groups_of(e);
        group = {e, rest * capacity, min(capacity, routing.count[e] - rest * capacity)};
    }
    return {__reduce_add_sync(kAllLanes, group.expert), __reduce_add_sync(kAllLanes, group.first),
            __reduce_add_sync(kAllLanes, group.size)};
}

// Where a token's results go, and its routing weight.
struct alignas(8) Destination {
    int row;
    float weight;
};

// The row that a group's token is written to.
__device__ __forceinline__ int row_of(const GemmProblem &problem, const Group &group, int token) {
    int at = group.first + token;
    return problem.routing.count ? problem.routing.slots[group.expert * problem.p.rows + at] : at;
}

// A position in a ring of pipeline stages. `round` counts the passes over the ring, which are its barriers' phases.
struct StageCursor {
    int stage = 0, round = 0;

    __device__ __forceinline__ void advance(int stages) {
        if (++stage == stages)
            stage = 0, round++;
    }
};

// Memory is idle while the router runs, so kernels draw the shared experts, which are sure to be needed, into L2.
constexpr int kPrefetchPiece = 8 << 10;

// Prefetches the piece at byte `at` of the last `count` matrices, if they reach so far. Returns their size.
__device__ __forceinline__ size_t prefetch_last_matrices(const lt_matrix &weight, int count, size_t at) {
    size_t each = matrix_bytes(weight), bytes = min(count, weight.count) * each;
#if LT_HOPPER
    if (at + kPrefetchPiece <= bytes)
        tma_prefetch_l2(static_cast<const char *>(weight.data) + weight.count * each - bytes + at, kPrefetchPiece);
#endif
    return bytes;
}

// Every GEMM kernel starts with this. Triggering only after the wait is what lets the next kernel count on
// routing_ready.
__device__ __forceinline__ void gemm_prologue(const GemmProblem &problem) {
    if (problem.routing.count && !problem.routing_ready) {
        constexpr unsigned kBlocks = (16 << 20) / kPrefetchPiece / 32;
        if (threadIdx.x < 32 && blockIdx.x < kBlocks)
            prefetch_last_matrices(problem.p.weight, problem.routing.shared,
                                   (threadIdx.x * kBlocks + blockIdx.x) * kPrefetchPiece);
        pdl_wait();
    }
    pdl_trigger();
}

// Adds the bias and stores one result in the row that starts at element `row_start`.
__device__ __forceinline__ void store_one(const lt_linear_params &p, int64_t row_start, int column, float value) {
    value += p.bias ? p.bias[column] : 0;
    if (p.out_f32)
        static_cast<float *>(p.out)[row_start + column] = value;
    else
        static_cast<bf16 *>(p.out)[row_start + column] = __float2bfloat16(value);
}

// Places the bits of two E4M3 values in a BF16 pair. That gives the values over kFp8Factor, subnormals
// included, and the tensor cores keep enough of such small sums.
constexpr float kFp8Factor = 0x1p120f;

template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t dequant_fp8_bytes(uint32_t four) {
    uint32_t sign_extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(four), "n"(0x8080 + kLow * 0x11 + kHigh * 0x1100));
    return sign_extended << 4 & 0x87F087F0;
}

template <int kHalf>
__device__ __forceinline__ uint32_t dequant_fp8(uint32_t four) {
    return dequant_fp8_bytes<2 * kHalf, 2 * kHalf + 1>(four);
}

// A fine scale is a power of two, so it is applied to the weights and not to their sums: this is the factor for
// apply_fine_scale, in both halves.
__device__ __forceinline__ uint32_t fine_scale_pair(float scale) {
    return pack_bf16(scale * kFp8Factor, scale * kFp8Factor);
}

// Turns a result of dequant_fp8 into the two weights, exactly.
__device__ __forceinline__ uint32_t apply_fine_scale(uint32_t pair, uint32_t scale_pair) {
    __nv_bfloat162 weights =
        __hmul2(reinterpret_cast<__nv_bfloat162 &>(pair), reinterpret_cast<__nv_bfloat162 &>(scale_pair));
    return reinterpret_cast<uint32_t &>(weights);
}

} // namespace lt
