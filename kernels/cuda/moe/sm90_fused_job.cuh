// The fused MoE kernel's parameters, tile queue and shared-memory pipeline.
#pragma once

#include "kernels/cuda/gemm/sm90_dequant.cuh"
#include "kernels/cuda/norm/sinkhorn.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"
#include "kernels/select/moe.h"

namespace lt::fused {

constexpr int kConsumers = LT_FUSED_CONSUMER_WARPS, kEpilogueWarps = 2,
              kThreads = 32 * (kConsumers + 2 + kEpilogueWarps);

// The tokens of a group. An expert with more has its weights read and dequantised again for each further group.
constexpr int kNarrow = LT_FUSED_NARROW_M, kWide = LT_FUSED_WIDE_M;

constexpr int kMaxGroups = LT_FUSED_MAX_M_TILES, kMaxSplits = LT_FUSED_MAX_SPLITS, kMaxStages = 10;

// The first slots of the first groups are kept in shared memory, since a short list of tiles cannot hide their latency.
constexpr int kCachedGroups = 64;

// No warp is ever this many tiles ahead of another.
constexpr int kQueueDepth = 16;

// One of the matrices. A tile of it is two halves of 8 x row_tiles rows: gate rows and their up rows, or neighbours.
// A stage holds `stage_blocks` blocks of 128 columns of both: `depth` neighbours for each of the `splits`.
struct Part {
    CUtensorMap values, scales; // the second only in the 4-bit types
    lt_matrix weight;
    bool gated;
    int first_expert, row_tiles, splits, depth, stage_blocks, row_blocks, column_blocks;
    int value_bytes, scale_bytes; // of one block of one half
    // Padding is not multiplied. These count each half's rows in eights, and the columns in groups of 32, without it.
    int real_row_tiles, real_groups;

    __host__ __device__ int half_bytes() const { return stage_blocks * (value_bytes + scale_bytes); }
    __host__ __device__ int x_row_bytes() const { return stage_blocks * LT_SCALE_BLOCK * sizeof(bf16) + 16; }
    __device__ int fine_scale_rows() const { return LT_CEIL_DIV(row_tiles, 4); } // in each half
    __host__ __device__ int sum_stride() const { return 16 * row_tiles + 4; }
    __device__ int first_row(int row_block, int half) const {
        return gated ? 8 * row_tiles * row_block + half * (weight.rows / 2) : 8 * row_tiles * (2 * row_block + half);
    }
};

// In the workspace's counters.
struct Progress {
    unsigned ticket, blocks_done;
    unsigned gate_stores[kMaxGroups];
};
static_assert(sizeof(Progress) <= kCounters * sizeof(int32_t));

struct Job {
    Part part[4]; // in the order of the work: gate and up of the shared and the routed experts, then down of both
    lt_routing routing;
    int rows, capacity;
    const bf16 *x;
    bf16 *hidden, *out;
    int hidden_stride;
    Progress *progress;
    SinkhornWork sinkhorn;
    int stages, stage_bytes, x_offset;
};

struct PackedGroup {
    uint32_t expert : 10, size : 6, first : 16;
};

struct QueueEntry {
    struct alignas(16) Tile {
        int part, row_block, group;
        PackedGroup group_rows; // a size of 0 ends the work
    } tile;
    // These come with the tile's first stage.
    int slot[kWide];
    float weight[kWide];
    uint32_t block_row[2]; // each half's entry in a 4-bit matrix's `scales`
};

struct Control {
    Barrier full[kMaxStages], empty[kMaxStages], queued[kQueueDepth], sums_full, sums_empty;
    QueueEntry entry[kQueueDepth];
    // FP8's scales as [split][half], or fine ones as [split][32 rows][half][4].
    alignas(16) float scale[kMaxStages][kMaxSplits * 2 * 4];
    PackedGroup group[kMaxGroups];
    uint16_t slot[kCachedGroups][kNarrow];
    int groups, shared_groups, warp_groups[kConsumers];
};

constexpr int kControlBytes = LT_ROUND_UP(sizeof(Control), 1024);

// Shared memory is the control block, the stages (for each half values [block] and scales [block], then x
// [token][block]) and the tile's sums.
struct Pipeline : StageCursor {
    const Job &job;
    uint8_t *memory;
    int turn = 0;

    __device__ Control &control() const { return *reinterpret_cast<Control *>(memory); }
    __device__ uint8_t *weights() const { return memory + kControlBytes + stage * job.stage_bytes; }
    __device__ float *sums() const {
        return reinterpret_cast<float *>(memory + kControlBytes + job.stages * job.stage_bytes);
    }
    __device__ Barrier &full() const { return control().full[stage]; }
    __device__ Barrier &empty() const { return control().empty[stage]; }
    __device__ QueueEntry &entry() const { return control().entry[turn % kQueueDepth]; }
    __device__ QueueEntry::Tile await_tile() const {
        control().queued[turn % kQueueDepth].wait(turn / kQueueDepth);
        return entry().tile;
    }
    __device__ void advance() { StageCursor::advance(job.stages); }
};

} // namespace lt::fused
