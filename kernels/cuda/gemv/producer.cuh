// The GEMV's producer warp. It streams the block's weights and their scales into the ring by TMA and never waits for an
// earlier kernel, so the ring is full by the time the activations are ready.
#pragma once

#include "kernels/cuda/gemv/job.cuh"

#if LT_HOPPER

namespace lt::gemv {

template <Mode kMode>
class Producer {
  public:
    __device__ __forceinline__ Producer(const Job &j, bool triggers) : job(j), holds_next_back(triggers) {}

    __device__ __forceinline__ void run() {
        int index = blockIdx.x;
#pragma unroll 1
        for (int i = 0; i < 2; i++) {
            const Part &part = job.part[i];
            const Lane lane(part);
            bool is_last = i == 1 || job.part[1].matrices == 0;
            int end = matrices_of<kMode>(job, i) * part.tiles;
#pragma unroll 1
            for (; index < end; index += job.blocks) {
                Tile tile(part, index);
                int matrix =
                    kMode != Mode::kDense && i == 1 ? routes(job).routed[tile.matrix] : part.first_matrix + tile.matrix;
                bool may_trigger = is_last && index + job.trigger_tiles * job.blocks >= end;
                load(i, lane, matrix, tile.first_row, may_trigger ? job.trigger_stage * part.stage_blocks : INT32_MAX);
            }
            index -= end;
        }
        let_next_load();
        // A thread must outlast the arrivals that follow its copies.
        cp_async_commit();
        cp_async_wait<0>();
    }

  private:
    const Job &job;
    bool holds_next_back;
    uint64_t policy = cache_policy(true);
    Turn turn{0};
    Phase freed{-job.stages}, landed{-job.window};

    // The next kernel's loads start only when this one's are nearly all requested. They then follow each other in the
    // order of their use, and do not compete.
    __device__ __forceinline__ void let_next_load() {
        if (holds_next_back)
            pdl_trigger();
        holds_next_back = false;
    }

    // A lane fetches the scale of eight rows in one K block: [K block][warp along N][the mma's two halves].
    struct Lane {
        int row, block;

        __device__ __forceinline__ explicit Lane(const Part &part) {
            int lane = threadIdx.x % 32, eight = lane & ((2 << part.warp_shift) - 1);
            row = hoisted(part.gated ? eight % 2 * (part.rows >> 1) + eight / 2 * 8 : eight * 8);
            block = lane >> (part.warp_shift + 1);
            block = hoisted(block < part.stage_blocks && part.format != Format::kBf16 ? block : part.k_blocks);
        }
    };

    __device__ __forceinline__ void load(int index, const Lane &lane, int matrix, unsigned first_row,
                                         int trigger_block) {
        const Part &part = job.part[index];
        bool is_fp4 = part.stage_bytes != part.value_bytes;
        unsigned scale_row = matrix * part.scale_rows + (min(first_row + lane.row, part.rows - 1) >> part.scale_shift);
        const float *scales = part.scales + (size_t)scale_row * part.scale_stride;
        int4 box{int(is_fp4 ? first_row % LT_SCALE_BLOCK / 8 : first_row), 0, 0,
                 is_fp4 ? matrix * part.scale_rows + int(first_row / LT_SCALE_BLOCK) : matrix};
#pragma unroll 1
        for (; box.z < part.k_blocks;
             box.z += part.stage_blocks, turn.advance(job), freed.advance(), landed.advance()) {
            // Few bytes in flight keep memory's queues short, in which other kernels' activations would wait.
            control().full[landed.set].wait(landed.round);
            control().empty[freed.set].wait(freed.round);
            uint32_t to = turn.weights(job);
            Barrier &full = control().full[turn.set];
            if (elect_one()) {
                full.arrive_expect_tx(part.stage_bytes);
                tma_load_5d(&at<char>(to), &job.values[index], box, full, policy);
                if (is_fp4)
                    tma_load_5d(&at<char>(to + part.value_bytes), &job.group_scales[index], box, full, policy);
            }
            if (int block = box.z + lane.block; block < part.k_blocks) {
                uint32_t entry = turn.scales(job) + threadIdx.x % 32 * job.scale_bytes;
                if (part.scale_step > 1)
                    cp_async(entry, scales + block * part.scale_step);
                else
                    cp_async_4(&at<char>(entry), scales + block * part.scale_step);
            }
            full.arrive_after_cp_async();
            // A ring that is full before x has come would leave memory idle.
            bool is_full = kMode == Mode::kDense && turn.place == job.stages - 1;
            if (box.z >= trigger_block || (is_full && !__any_sync(kAllLanes, control().x_full.is_over(0))))
                let_next_load();
        }
    }
};

} // namespace lt::gemv

#endif
