// The GEMV's consumer warps. A team divides a stage among its warps along N and K, and they leave their sums in shared
// memory for the epilogue. Every instruction after the wait for x is on the step's critical path, so all else comes
// before it.
#pragma once

#include "kernels/cuda/gemv/mma.cuh"

#if LT_HOPPER

namespace lt::gemv {

template <Mode kMode>
class Consumer {
  public:
    __device__ __forceinline__ Consumer(const Job &j, int w) : job(j), warp(w) {}

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int i = 0; i < 2; i++) {
            Format format = job.part[i].format;
            if (job.part[i].matrices == 0 || (kMode == Mode::kDown && i == 0 && job.are_parts_alike))
                continue;
            if (int tiles = job.part[i].matrices * job.part[i].tiles; kMode == Mode::kDense && index >= tiles) {
                index -= tiles;
                continue;
            }
            if (format == Format::kFp8)
                run_part<Mma<Format::kFp8>>(i);
            else if (format == Format::kBf16)
                run_part<Mma<Format::kBf16>>(i);
            else if (format == Format::kMxfp4)
                run_part<Mma<Format::kMxfp4>>(i);
            else if (format == Format::kNvfp4)
                run_part<Mma<Format::kNvfp4>>(i);
            else
                run_part<Mma<Format::kFineFp8>>(i);
        }
        if (kMode == Mode::kDown)
            hand_over();
    }

  private:
    const Job &job;
    int warp, tiles_done = 0, index = blockIdx.x;
    int stage = warp / kTeamWarps; // the team's next, counted from the start of the tile, or in kDown of the part
    Turn turn{stage};
    uint32_t sums = hoisted(shared_base() + job.sums_at +
                            (threadIdx.x % 4 * 2 * kSumStride + 16 * warp + threadIdx.x % 32 / 4) * 4);
    float sum[4] = {};

    // A warp's way through any stage of a part.
    template <typename M>
    struct Share {
        LaneOffsets own;
        int steps, last_steps; // the latter in a tile's last stage
        int step_rows, step_x_bytes, stage_x_bytes, scale_offset;

        __device__ __forceinline__ Share(const Job &job, const Part &part, int member) {
            constexpr int kXBytes = M::kColumns * sizeof(bf16);
            int warp_n = member & ((1 << part.warp_shift) - 1), warp_k = member >> part.warp_shift;
            int k_shift = kTeamShift - part.warp_shift, rows = part.tile_n << part.gated;
            auto steps_in = [&](int blocks) {
                bool has_rows = (16 * warp_n >> part.gated) < part.tile_n;
                return hoisted(has_rows ? (blocks - warp_k + (1 << k_shift) - 1) >> k_shift : 0);
            };
            steps = steps_in(part.stage_blocks);
            last_steps = steps_in(part.k_blocks - (part.tile_stages - 1) * part.stage_blocks);
            step_rows = hoisted(rows << k_shift), step_x_bytes = hoisted(kXBytes << k_shift);
            stage_x_bytes = hoisted(part.stage_blocks * kXBytes), scale_offset = hoisted(2 * member * job.scale_bytes);
            own = M::offsets(part, warp_n);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                own.values[half] = hoisted(own.values[half] + warp_k * rows * M::kRowBytes);
                own.scales[half] += warp_k * rows * M::kGroupScaleBytes;
            }
            own.x = hoisted(
                own.x + shared_base() + job.x_at + warp_k * kXBytes +
                (kMode == Mode::kDown ? 0 : min(M::token_of(threadIdx.x % 32), job.tokens - 1) * job.x_row_bytes));
        }
    };

    template <typename M>
    __device__ __forceinline__ void run_part(int part_index) {
        const Part &part = job.part[part_index];
        const Share<M> share(job, part, warp % kTeamWarps);
        int tile_stages = hoisted(part.tile_stages), matrices = matrices_of<kMode>(job, part_index);
        if (kMode == Mode::kDown) // tells the compiler that the loop is uniform, which frees registers
            matrices = __shfl_sync(kAllLanes, matrices, 0);
        int first_place = part_index * job.part[0].matrices; // in Routes
        if (kMode == Mode::kDown && job.are_parts_alike)
            matrices += first_place, first_place = 0;
        int end = hoisted(matrices * (kMode == Mode::kDown ? tile_stages : part.tiles));
        if (kMode == Mode::kDown)
            control().routed.wait(0);
        if ((kMode == Mode::kDown ? stage : index) < end) {
            pdl_wait(); // unlike a wait for a barrier, it takes no issue slots from the kernel that is still running
            control().x_full.wait(0);
        }
        if constexpr (kMode == Mode::kDown) {
            // A token takes only the sums of its own experts, so a NaN in another token's stays there.
            uint32_t slots = hoisted(shared_base() + job.routes_at + offsetof(Routes, slot) + first_place * kTokens);
#pragma unroll 1
            for (; stage < end; stage += job.teams) {
                int matrix = stage * part.inverse_tile_stages >> 20, own = stage - matrix * tile_stages;
                uint32_t its = slots + matrix * kTokens;
                take_stage(share,
                           max(at<uint8_t>(its + M::token_of(threadIdx.x % 32)) - 1, 0) * job.x_row_bytes +
                               own * share.stage_x_bytes,
                           own == tile_stages - 1, at<uint16_t>(its + threadIdx.x % 4 * 2));
            }
            stage -= end;
        } else {
#pragma unroll 1
            for (; index < end; index += job.blocks, stage -= tile_stages) {
#pragma unroll 1
                for (; stage < tile_stages; stage += job.teams)
                    take_stage(share, stage * share.stage_x_bytes, stage == tile_stages - 1, ~0u);
                hand_over();
            }
            index -= end;
        }
    }

    // `takes` has a byte for each of the lane's two tokens.
    template <typename M>
    __device__ __forceinline__ void take_stage(const Share<M> &share, int x_offset, bool is_last, uint32_t takes) {
        uint32_t scales = turn.scales(job) + share.scale_offset;
        Step step{turn.weights(job), turn.weights(job), share.own.x + x_offset, {scales, scales + job.scale_bytes}};
        auto add_products = [&](const float(&products)[2][4], float2 factor) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (takes & 0xFF << i % 2 * 8)
                    sum[i] = fmaf(M::kChains > 1 ? products[0][i] + products[1][i] : products[0][i],
                                  i < 2 ? factor.x : factor.y, sum[i]);
        };
        auto factors = [&] { return float2{M::factor(step.scales[0]), M::factor(step.scales[1])}; };
        control().full[turn.set].wait(turn.round);
        int steps = is_last ? share.last_steps : share.steps;
        float of_stage[2][4] = {};
#pragma unroll 1
        for (int left = steps; left > 0; left--) {
            if constexpr (M::kStepFactors) {
                float products[2][4] = {};
                float2 factor = factors();
                M::multiply(products, share.own, step);
                add_products(products, factor);
            } else {
                M::multiply(of_stage, share.own, step);
            }
            step.weights += share.step_rows * M::kRowBytes, step.group_scales += share.step_rows * M::kGroupScaleBytes;
            step.x += share.step_x_bytes;
            if (M::kGroupScaleBytes == 0) // a 4-bit type's factor is the same in all K blocks
                step.scales[0] += 2 * kTeamWarps * job.scale_bytes, step.scales[1] += 2 * kTeamWarps * job.scale_bytes;
        }
        if (!M::kStepFactors && steps > 0)
            add_products(of_stage, factors());
        control().empty[turn.set].arrive_warp();
        turn.advance(job, job.teams);
    }

    __device__ __forceinline__ void hand_over() {
        if (kMode != Mode::kDown && tiles_done > 0)
            control().collected.wait(tiles_done - 1);
        tiles_done++;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (threadIdx.x % 4 * 2 + i % 2 < job.tokens)
                at<float>(sums + (i % 2 * kSumStride + i / 2 * 8) * 4) = sum[i];
            sum[i] = 0;
        }
        control().summed.arrive_warp();
    }
};

} // namespace lt::gemv

#endif
