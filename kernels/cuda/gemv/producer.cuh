// The GEMV's producer warp. It streams the block's weights and their scales into the ring by TMA and never waits for an
// earlier kernel, so the ring is full by the time the activations are ready.
#pragma once

#include "kernels/cuda/gemv/job.cuh"

#if LT_HOPPER

namespace lt::gemv {

template <Mode kMode>
class Producer {
  public:
    __device__ __forceinline__ explicit Producer(const Job &j) : job(j) {}

    // The next kernel is launched only when this one's weights are nearly all requested. The kernels' loads then follow
    // each other in the order of their use, and do not compete.
    __device__ __forceinline__ void run(bool triggers) {
        unsigned index = blockIdx.x;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const Part &part = job.part[i];
            const Lane lane(part);
            bool is_last = triggers && (i == 1 || (kMode == Mode::kDense && job.part[1].count == 0));
            int matrices = matrices_of<kMode>(job, i);
            unsigned end = matrices * part.tiles, step = kMode == Mode::kDown ? part.tiles : job.blocks;
#pragma unroll 1
            for (; index < end; index += step) {
                Tile tile(part, index);
                int later_tiles = kMode == Mode::kDown ? matrices - 1 - tile.matrix : index + step < end ? job.lead : 0;
                int matrix =
                    kMode != Mode::kDense && i == 1 ? routes(job).routed[tile.matrix] : part.first + tile.matrix;
                load(i, lane, matrix, tile.first_row, is_last ? (later_tiles + 1) * part.tile_stages : INT32_MAX);
            }
            index -= end;
        }
        if (triggers)
            pdl_trigger();
        // A thread must outlast the arrivals that follow its copies.
        cp_async_commit();
        cp_async_wait<0>();
    }

  private:
    const Job &job;
    uint64_t policy = cache_policy(true);
    Turn turn, oldest;
    int room = job.window;

    // A lane fetches the scale of eight rows in one K block: [K block][warp along N][the mma's two halves].
    struct Lane {
        int row, block;

        __device__ __forceinline__ explicit Lane(const Part &part) {
            int lane = threadIdx.x % 32, eight = lane & (2 * part.warps_n - 1);
            row = hoisted(part.p.gated ? eight % 2 * (part.p.weight.rows / 2) + eight / 2 * 8 : eight * 8);
            block = lane >> (part.warp_shift + 1);
            block = hoisted(block < part.stage_blocks && part.p.weight.dtype != LT_BF16 ? block : part.k_blocks);
        }
    };

    __device__ __forceinline__ void load(int index, const Lane &lane, int matrix, int first_row, int stages_left) {
        const Part &part = job.part[index];
        const lt_matrix &weight = part.p.weight;
        bool is_fp4 = lt_is_4bit(weight.dtype);
        unsigned scale_row =
            matrix * part.scale_rows + (min(first_row + lane.row, weight.rows - 1) >> part.scale_shift);
        const float *scales = weight.scales + (size_t)scale_row * part.scale_stride;
        int4 box{is_fp4 ? first_row % LT_SCALE_BLOCK / 8 : first_row, 0, 0,
                 is_fp4 ? matrix * part.scale_rows + first_row / LT_SCALE_BLOCK : matrix};
#pragma unroll 1
        for (; box.z < part.k_blocks; box.z += part.stage_blocks, turn.advance(job)) {
            // Few bytes in flight keep memory's queues short, in which other kernels' activations would wait.
            if (room-- <= 0) {
                at<StageControl>(oldest.control(job)).full.wait(oldest.round);
                oldest.advance(job);
            }
            uint32_t to = turn.data(job), controls = turn.control(job);
            StageControl &stage = at<StageControl>(controls);
            stage.empty.wait(turn.round - 1);
            if (elect_one()) {
                stage.full.arrive_expect_tx(part.stage_bytes);
                tma_load_5d(&at<char>(to), &job.values[index], box, stage.full, policy);
                if (is_fp4)
                    tma_load_5d(&at<char>(to + part.value_bytes), &job.group_scales[index], box, stage.full, policy);
            }
            if (int block = box.z + lane.block; block < part.k_blocks) {
                uint32_t entry = controls + sizeof(StageControl) + threadIdx.x % 32 * job.scale_bytes;
                if (part.scale_step > 1)
                    cp_async(entry, scales + block * part.scale_step);
                else
                    cp_async_4(&at<char>(entry), scales + block * part.scale_step);
            }
            stage.full.arrive_after_cp_async();
            if (--stages_left < job.lead)
                pdl_trigger();
        }
    }
};

} // namespace lt::gemv

#endif
