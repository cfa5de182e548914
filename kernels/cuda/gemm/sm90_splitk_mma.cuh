// The split-K GEMM's mainloop. It dequantises FP8 weights in registers, and multiplies by wgmma, or by mma.sync if the
// tokens are very few.
#pragma once

#include "kernels/cuda/gemm/sm90_splitk_job.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"

#if LT_HOPPER

namespace lt::splitk {

template <lt_dtype kType, int kTokens_>
struct Tiling {
    static constexpr bool kFp8 = kType != LT_BF16, kFine = kType == kFineFp8;
    static constexpr int kTokens = kTokens_, kPlanes = planes_of(kType), kPlaneBytes = kTokens * kLine;
    static constexpr int kStageBytes = stage_bytes(kType, kTokens);
};

// Scales of 128 x 128 blocks are applied to the sums of each step.
template <typename T>
constexpr bool kScalesSums = T::kFp8 && !T::kFine;

template <typename T>
constexpr bool kByWarp = T::kFp8 && (T::kTokens <= 16);

// A thread has the same row in each half of the tile. In the order of mma.sync's lanes, neighbours differ by four rows,
// which keeps their 16-byte loads in different banks.
template <typename T>
__device__ __forceinline__ int row_in_half(int thread) {
    int warp = thread / 32, g = thread % 32 / 4;
    return 8 * warp + (kByWarp<T> ? g / 2 + g % 2 * 4 : g);
}

// A thread's fine scales for one step, by half of the tile.
struct StepScales {
    uint2 of[2];

    // For a pair from dequant_fp8, in the step's i-th 32 columns.
    template <typename T>
    __device__ __forceinline__ uint32_t apply(uint32_t pair, int half, int i) const {
        return T::kFine
                   ? apply_fine_scale(pair, __byte_perm(i < 2 ? of[half].x : of[half].y, 0, i % 2 ? 0x3232 : 0x1010))
                   : pair;
    }
};

// FP8 weights and very few tokens. K is summed in the order in which 16-byte loads deliver it, for both operands.
template <typename T>
__device__ __forceinline__ void multiply_by_warp(const uint8_t *stage, int row, StepScales scales,
                                                 float (&sum)[T::kTokens / 2]) {
    int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    constexpr int kChains = 16 / T::kTokens; // of dependent instructions, for each eight tokens
    float part[kChains][T::kTokens / 8][4] = {};
#pragma unroll
    for (int plane = 0; plane < 2; plane++) {
        auto from = reinterpret_cast<const uint4 *>(stage + lt_plane_offset(row, (4 * plane + quad) * 16 % kLine));
        uint4 low = from[0], high = from[kHalfRows * kLine / 16];
        uint32_t word[4][2] = {{low.x, high.x}, {low.y, high.y}, {low.z, high.z}, {low.w, high.w}}, a[4][4];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            a[i / 2][i % 2] = scales.apply<T>(dequant_fp8<0>(word[i / 2][i % 2]), i % 2, 2 * plane + quad / 2);
            a[i / 2][i % 2 + 2] = scales.apply<T>(dequant_fp8<1>(word[i / 2][i % 2]), i % 2, 2 * plane + quad / 2);
        }
#pragma unroll
        for (int i = 0; i < T::kTokens / 4; i++) {
            int n = i / 2, k = i % 2 * 2;
            uint4 b = *reinterpret_cast<const uint4 *>(stage + kWeightBytes + plane * T::kPlaneBytes +
                                                       (8 * n + g) * kLine + ((2 * quad + i % 2) ^ g) * 16);
            mma_bf16(part[plane % kChains][n], a[k], b.x, b.y), mma_bf16(part[plane % kChains][n], a[k + 1], b.z, b.w);
        }
    }
#pragma unroll
    for (int i = 0; i < T::kTokens / 2; i++)
        sum[i] = kChains > 1 ? part[0][i / 4][i % 4] + part[kChains - 1][i / 4][i % 4] : part[0][i / 4][i % 4];
}

template <typename T>
__device__ __forceinline__ void multiply_by_warpgroup(const uint8_t *stage, int row, StepScales scales,
                                                      float (&sum)[T::kTokens / 2], bool add) {
    constexpr int kPairs = 2 * T::kPlanes, kAhead = T::kTokens == 64 ? 2 : kPairs; // as many as the registers hold
    int lane = threadIdx.x % 32;
    const uint8_t *from = T::kFp8 ? stage + row * kLine + lane % 4 * 2
                                  : stage + (row / 8 * 8 + lane % 8 + lane / 8 % 2 * kHalfRows) * kLine;
    SmemDescriptor x(stage + kWeightBytes);
    uint32_t fragments[kAhead][2][4];
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
        auto &a = fragments[i % kAhead];
        if (i >= kAhead)
            wgmma_wait<kAhead - 1>();
#pragma unroll
        for (int j = 0; T::kFp8 && j < 8; j++)
            a[j / 4][j % 4] = scales.apply<T>(
                dequant_fp8<0>(*reinterpret_cast<const uint16_t *>(from + ((2 * i + j / 4) ^ row % 8) * 16 +
                                                                   j % 2 * kHalfRows * kLine + j / 2 % 2 * 8)),
                j % 2, i);
#pragma unroll
        for (int j = 0; !T::kFp8 && j < 2; j++)
            ldmatrix_x4(a[j], shared_address(from) + ((4 * i + 2 * j + lane / 16) ^ lane % 8) * 16);
        wgmma_fence();
        wgmma_bf16(sum, a[0], x.at(i / 2 * T::kPlaneBytes + i % 2 * 64), add || i > 0);
        wgmma_bf16(sum, a[1], x.at(i / 2 * T::kPlaneBytes + i % 2 * 64 + 32), true);
        wgmma_commit();
    }
    wgmma_wait<0>();
    pin(sum);
}

// sum[4 n + 2 h + c] is the thread's row in half h for token 8 n + 2 (lane % 4) + c.
template <typename T>
__device__ __forceinline__ void mainloop(const Work &work, Control &control, const uint8_t *stages,
                                         float (&sum)[T::kTokens / 2]) {
    int row = row_in_half<T>(threadIdx.x);
    StageCursor at;
#pragma unroll 1
    for (int step = 0; step < work.steps; step++, at.advance(work.operand.stages)) {
        auto [stage, round] = at;
        float block[T::kTokens / 2];
        StepScales scales{};
        if constexpr (T::kFine)
            scales = {{control.scales.fine[row / 32][step], control.scales.fine[2 + row / 32][step]}};
        control.full[stage].wait(round);
        if constexpr (kByWarp<T>)
            multiply_by_warp<T>(stages + stage * T::kStageBytes, row, scales, block);
        else
            multiply_by_warpgroup<T>(stages + stage * T::kStageBytes, row, scales, kScalesSums<T> ? block : sum,
                                     !kScalesSums<T>);
        control.empty[stage].arrive_warp();
        if constexpr (kScalesSums<T> || kByWarp<T>) {
            float scale[2] = {1, 1};
            if constexpr (kScalesSums<T>)
                scale[0] = control.scales.block[0][step], scale[1] = control.scales.block[1][step];
#pragma unroll
            for (int i = 0; i < T::kTokens / 2; i++)
                sum[i] += block[i] * scale[i / 2 % 2];
        }
    }
}

// Each consumer warpgroup takes a half of the tile, and each of its threads a step.
template <typename T>
__device__ __forceinline__ void load_scales(const Work &work, Control &control) {
    constexpr int kSide = T::kFine ? LT_FINE_SCALE_BLOCK : LT_SCALE_BLOCK;
    const lt_matrix &weight = work.operand.p.weight;
    int half = threadIdx.x / kWarpgroup, step = threadIdx.x % kWarpgroup, line = work.first_line + step;
    if (step >= work.steps)
        return;
    auto scales_of = [&](int row) {
        int block_row = min(work.first_row(half) + row, weight.rows - 1) / kSide;
        return weight.scales + (work.matrix * LT_CEIL_DIV(weight.rows, kSide) + block_row) *
                                   LT_ROUND_UP(LT_CEIL_DIV(weight.cols, kSide), 4);
    };
    if constexpr (T::kFine) {
        int live = weight.cols / kSide - 4 * line; // a row's padding may hold anything
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float4 four = reinterpret_cast<const float4 *>(scales_of(kSide * i))[line];
            control.scales.fine[2 * half + i][step] = {
                pack_bf16(four.x * kFp8Factor, live > 1 ? four.y * kFp8Factor : 0),
                pack_bf16(live > 2 ? four.z * kFp8Factor : 0, live > 3 ? four.w * kFp8Factor : 0)};
        }
    } else if constexpr (T::kFp8) {
        control.scales.block[half][step] = kFp8Factor * scales_of(0)[line];
    }
}

} // namespace lt::splitk

#endif
