// The GEMV's consumer warps. They divide each tile among themselves along N and K, and leave their sums in shared
// memory for the epilogue. Every instruction after the wait for x is on the step's critical path, so all else comes
// before it.
#pragma once

#include "kernels/cuda/gemv/mma.cuh"
#include "kernels/cuda/gemv/wgmma.cuh"

#if LT_HOPPER

namespace lt::gemv {

template <Mode kMode>
class Consumer {
  public:
    __device__ __forceinline__ Consumer(const Job &j, int w) : job(j), warp(w) {}

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int i = 0; i < 2; i++) {
            switch (job.part[i].format) {
            case Format::kFp8OneToken:
                run_one_token(i);
                break;
            case Format::kFp8:
                run_part<LT_FP8>(i);
                break;
            case Format::kBf16:
                run_part<LT_BF16>(i);
                break;
            case Format::kMxfp4:
                run_part<LT_MXFP4>(i);
                break;
            case Format::kNvfp4:
                run_part<LT_NVFP4>(i);
                break;
            case Format::kFineFp8:
                run_part<LT_FP8, true>(i);
                break;
            case Format::kAbsent:
                break;
            }
        }
        if (kMode == Mode::kDown)
            has_terms ? hand_over<true>() : hand_over();
    }

  private:
    const Job &job;
    int warp, lane = threadIdx.x % 32, tiles_done = 0;
    unsigned index = blockIdx.x;
    uint32_t sums[2]; // where the two halves' sums go
    bool has_terms = false;
    Turn turn;
    float sum[4] = {};

    template <lt_dtype kType, bool kFine = false>
    __device__ __forceinline__ void run_part(int part_index) {
        using Step = Mma<kType, kFine>;
        constexpr int kXBlockBytes = sizeof(bf16) * (kType == LT_BF16 ? 64 : LT_SCALE_BLOCK);
        const Part &part = job.part[part_index];
        int warp_n = warp & (part.warps_n - 1), warp_k = warp >> part.warp_shift;
        const Step step(part, warp_n);
        sums[0] = hoisted(shared_base() + job.sums_at + (lane % 4 * 2 * kSumStride + 16 * warp + lane / 4) * 4),
        sums[1] = sums[0] + 8 * 4;
        bool has_rows = (16 * warp_n >> part.p.gated) < part.tile_n;
        int first = hoisted(has_rows ? warp_k : part.stage_blocks);
        int warps_k = hoisted(kWarps >> part.warp_shift), tile_n = hoisted(part.tile_n << part.p.gated);
        int k_blocks = hoisted(part.k_blocks), stage_blocks = hoisted(part.stage_blocks);
        int scales = hoisted(int(sizeof(StageControl)) + 2 * warp * job.scale_bytes);
        uint32_t x_start = hoisted(shared_base() + job.x_at + Step::x_offset() +
                                   (kMode == Mode::kDown ? 0 : min(Step::token(), job.tokens - 1) * job.x_row_bytes));
        int matrices = matrices_of<kMode>(job, part_index), place = part_index * job.part[0].count;
        unsigned end = hoisted(matrices * part.tiles),
                 index_step = hoisted(kMode == Mode::kDown ? part.tiles : job.blocks);
        if (kMode == Mode::kDown)
            control(job).routed.wait(0);
        pdl_wait(); // unlike a wait for a barrier, it takes no issue slots from the kernel that is still running
        control(job).x_full.wait(0);

#pragma unroll 1
        for (; index < end; index += index_step) {
            // In kDown a token takes only the sums of its own experts, so a NaN in another token's stays there.
            uint32_t x = x_start, takes = ~0u;
            if (kMode == Mode::kDown) {
                const uint8_t *slots = routes(job).slot[place++];
                x += max(slots[Step::token()] - 1, 0) * job.x_row_bytes;
                takes = reinterpret_cast<const uint16_t *>(slots)[lane % 4];
            }
#pragma unroll 1
            for (int block = 0; block < k_blocks; block += stage_blocks, turn.advance(job)) {
                uint32_t controls = turn.control(job);
                at<StageControl>(controls).full.wait(turn.round);
                // Only the 4-bit types come round twice, and their factor is the same in all K blocks.
#pragma unroll 1
                for (int j = first; j < min(stage_blocks, k_blocks - block); j += warps_k) {
                    const uint32_t entries[2] = {controls + scales, controls + scales + job.scale_bytes};
                    float factor[2] = {Step::factor(entries[0]), Step::factor(entries[1])}, own[2][4] = {};
                    step.multiply(own, turn.data(job), j * tile_n, x + (block + j) * kXBlockBytes, entries);
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        if (takes & 0xFF << i % 2 * 8)
                            sum[i] = fmaf(own[0][i] + own[1][i], factor[i / 2], sum[i]);
                }
                at<StageControl>(controls).empty.arrive_warp();
            }
            if (kMode != Mode::kDown)
                hand_over();
        }
        index -= end;
    }

    __device__ __forceinline__ void run_one_token(int part_index) {
        const Part &part = job.part[part_index];
        const WgmmaRows rows(part, warp);
        uint32_t weights = hoisted(rows.first_block * (part.tile_n << part.p.gated) * LT_TILE_ROW_BYTES);
#pragma unroll
        for (int i = 0; i < 2; i++) // spare rows go to the padding
            sums[i] = hoisted(shared_base() + job.sums_at +
                              (rows.entry[i] < 0 ? 16 * kWarps : 8 * rows.entry[i] + lane / 4) * 4);
        // One token's routed slots are in the order of the matrices, but for the shared experts' at the end.
        int operands = kMode == Mode::kDown && part_index == 0 ? (job.x_rows - part.count) * job.row_operands : 0;
        if (!has_terms)
            prepare_terms(job, warp, kMode == Mode::kDense && part.count > 1 ? Tile(part, index).matrix : 0);
        has_terms = true;
        unsigned end = matrices_of<kMode>(job, part_index) * part.tiles;
#pragma unroll 1
        for (; index < end; index += kMode == Mode::kDown ? part.tiles : job.blocks) {
            float own[2] = {};
#pragma unroll 1
            for (int block = 0; block < part.k_blocks; block += part.stage_blocks, turn.advance(job)) {
                uint32_t controls = turn.control(job), operand = operands + unsigned(block + rows.first_block) / 4;
                at<StageControl>(controls).full.wait(turn.round);
                if (block + rows.first_block < part.k_blocks) {
                    float products[4], factor[2];
                    multiply_terms(products, turn.data(job) + weights,
                                   shared_base() + job.terms_at + operand * kOperandBytes);
#pragma unroll
                    for (int i = 0; i < 2; i++)
                        factor[i] = at<float>(controls + sizeof(StageControl) + rows.entry[i] * job.scale_bytes) *
                                    at<float>(shared_base() + job.term_scales_at + 4 * operand);
                    wgmma_wait<0>();
                    pin(products);
#pragma unroll
                    for (int i = 0; i < 2; i++)
                        if (int k = block + rows.block[i]; k < part.k_blocks && ((k ^ lane) & 3) == 0)
                            own[i] = fmaf(products[2 * i] + products[2 * i + 1], factor[i], own[i]);
                }
                at<StageControl>(controls).empty.arrive_warp();
            }
            sum[0] += own[0], sum[2] += own[1];
            if (kMode == Mode::kDown)
                operands += job.row_operands;
            else
                hand_over<true>();
        }
        index -= end;
    }

    // After wgmma, a row's sum is spread over its four lanes.
    template <bool kSpread = false>
    __device__ __forceinline__ void hand_over() {
        if (kSpread)
            sum[0] = warp_sum<4>(sum[0]), sum[2] = warp_sum<4>(sum[2]);
        control(job).collected.wait(tiles_done++ - 1);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (lane % 4 * 2 + i % 2 < job.tokens)
                at<float>(sums[i / 2] + i % 2 * kSumStride * 4) = sum[i];
            sum[i] = 0;
        }
        control(job).summed.arrive_warp();
    }
};

} // namespace lt::gemv

#endif
