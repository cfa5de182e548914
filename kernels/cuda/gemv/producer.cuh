// The GEMV's producer warp. It streams the block's weights and their scales into the ring by TMA and never waits for an
// earlier kernel, so the ring is full by the time the activations are ready.
//
// A lone warp takes longer to work out a stage's addresses than memory takes to deliver it. So its lanes work out 32
// stages at once, and the loop that issues them only fetches each from its lane.
#pragma once

#include "kernels/cuda/gemv/job.cuh"

#if LT_HOPPER

namespace lt::gemv {

template <Mode kMode>
class Producer {
  public:
    __device__ __forceinline__ Producer(const Job &j, bool triggers) : job(j), holds_next_back(triggers) {}

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int i = 0; i < 2; i++)
            if (job.part[i].matrices)
                load_part(i);
        let_next_load();
        // A thread must outlast the arrivals that follow its copies.
        cp_async_commit();
        cp_async_wait<0>();
    }

  private:
    const Job &job;
    bool holds_next_back;
    int lane = threadIdx.x % 32, index = blockIdx.x,
        issued = 0; // the last two: this part's first tile, and all stages so far
    uint64_t policy = cache_policy(true);

    // The next kernel's loads start only when this one's are nearly all requested. They then follow each other in the
    // order of their use, and do not compete.
    __device__ __forceinline__ void let_next_load() {
        if (holds_next_back)
            pdl_trigger();
        holds_next_back = false;
    }

    // A stage's barrier in a ring of them, as its address plus the parity of its phase. Stages before the first have a
    // phase that is over from the start.
    __device__ __forceinline__ static uint32_t phase_of(const Barrier *ring, int stage) {
        unsigned later = stage + 2 * kBarrierSets;
        return shared_address(ring + later % kBarrierSets) + later / kBarrierSets % 2;
    }
    __device__ __forceinline__ static void await(uint32_t phase) {
        at<Barrier>(phase & ~1).wait(phase);
    }

    struct Stage {
        int4 box;                     // of the tensor maps
        int first_row, first_scale;   // the latter of the matrix, in this stage's first K block
        uint32_t weights, scales;     // in the ring
        uint32_t full, landed, freed; // its barrier, and the phases that it waits for

        // All but the matrix.
        __device__ __forceinline__ static Stage of(const Job &job, const Part &part, int number, unsigned row,
                                                   int block) {
            Turn turn(number - small_quotient(number, job.stages) * job.stages);
            return {{hoisted(int(part.is_fp4() ? row % LT_SCALE_BLOCK / 8 : row)), 0, hoisted(block),
                     hoisted(int(part.is_fp4() ? row / LT_SCALE_BLOCK : 0))},
                    int(row),
                    hoisted(block * part.scale_step),
                    hoisted(turn.weights(job)),
                    hoisted(turn.scales(job)),
                    hoisted(phase_of(control().full, number) & ~1),
                    hoisted(phase_of(control().full, number - job.window)),
                    hoisted(phase_of(control().empty, number - job.stages))};
        }
        __device__ __forceinline__ void set_matrix(const Part &part, int matrix) {
            box.w += matrix * (part.is_fp4() ? part.scale_rows : 1);
            first_scale += matrix * part.scale_rows * part.scale_stride;
        }
        __device__ __forceinline__ Stage of_lane(int lane) const {
            auto its = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
            return {{its(box.x), 0, its(box.z), its(box.w)},
                    its(first_row),
                    its(first_scale),
                    its(weights),
                    its(scales),
                    its(full),
                    its(landed),
                    its(freed)};
        }
    };

    // A lane fetches the scale of eight rows in one K block: [K block][warp along N][the mma's two halves].
    class ScaleCopy {
      public:
        __device__ __forceinline__ ScaleCopy(const Job &job, const Part &part)
            : last_row(hoisted(part.rows - 1)), shift(hoisted(part.scale_shift)), stride(hoisted(part.scale_stride)),
              is_fine(part.scale_step > 1) {
            int lane = threadIdx.x % 32, eight = lane & ((2 << part.warp_shift) - 1),
                block = lane >> (part.warp_shift + 1);
            row = hoisted(part.gated ? eight % 2 * (part.rows >> 1) + eight / 2 * 8 : eight * 8);
            blocks_left =
                hoisted(block < part.stage_blocks && part.format != Format::kBf16 ? part.k_blocks - block : 0);
            scales = hoisted(part.scales + block * part.scale_step), entry = hoisted(lane * job.scale_bytes);
        }

        __device__ __forceinline__ void start(const Stage &stage) const {
            const float *from = scales + (stage.first_scale + (min(stage.first_row + row, last_row) >> shift) * stride);
            if (stage.box.z < blocks_left)
                is_fine ? cp_async(stage.scales + entry, from) : cp_async_4(&at<char>(stage.scales + entry), from);
        }

      private:
        int last_row, shift, stride;
        bool is_fine;
        int row, blocks_left, entry;
        const float *scales;
    };

    __device__ __forceinline__ void load_part(int i) {
        const Part &part = job.part[i];
        const ScaleCopy scales(job, part);
        int stage_bytes = hoisted(part.stage_bytes), value_bytes = hoisted(part.value_bytes);
        bool is_last = i == 1 || job.part[1].matrices == 0;
#pragma unroll 1
        for (int own = lane;; own += 32) {
            int round = small_quotient(own, part.tile_stages), in_tile = own - round * part.tile_stages;
            int tile_index = index + round * job.blocks;
            const Tile tile(part, tile_index);
            Stage stages = Stage::of(job, part, issued + lane, tile.first_row, in_tile * part.stage_blocks);
            int end = matrices_of<kMode>(job, i) * part.tiles;
            stages.set_matrix(part, kMode != Mode::kDense && i == 1
                                        ? routes(job).routed[tile_index < end ? tile.matrix : 0]
                                        : part.first_matrix + tile.matrix);
            int count = __popc(__ballot_sync(kAllLanes, tile_index < end));
            uint32_t triggers =
                __ballot_sync(kAllLanes, is_last && tile_index + job.trigger_tiles * job.blocks >= end &&
                                             in_tile >= job.trigger_stage);
            uint32_t fills = kMode == Mode::kDense
                                 ? __ballot_sync(kAllLanes, stages.weights == Turn(job.stages - 1).weights(job))
                                 : 0;
#pragma unroll 1
            for (int j = 0; j < count; j++, triggers >>= 1, fills >>= 1) {
                const Stage stage = stages.of_lane(j);
                Barrier &full = at<Barrier>(stage.full);
                // Few bytes in flight keep memory's queues short, in which other kernels' activations would wait.
                await(stage.landed), await(stage.freed);
                if (elect_one()) {
                    full.arrive_expect_tx(stage_bytes);
                    tma_load_5d(&at<char>(stage.weights), &job.values[i], stage.box, full, policy);
                    if (stage_bytes != value_bytes)
                        tma_load_5d(&at<char>(stage.weights + value_bytes), &job.group_scales[i], stage.box, full,
                                    policy);
                }
                scales.start(stage);
                full.arrive_after_cp_async();
                // A ring that is full before x has come would leave memory idle.
                if (triggers & 1 || (fills & 1 && !__any_sync(kAllLanes, control().x_full.is_over(0))))
                    let_next_load();
            }
            issued += count;
            if (count < 32) {
                index = __shfl_sync(kAllLanes, tile_index, count) - end;
                return;
            }
        }
    }
};

} // namespace lt::gemv

#endif
