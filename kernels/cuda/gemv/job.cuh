// The GEMV kernel's parameters, its shared memory, and the order of a block's tiles, which all its warps follow.
#pragma once

#include <cuda.h>

#include "kernels/cuda/gemv/gemv.cuh"
#include "kernels/cuda/ptx/sm90_tma.cuh"

namespace lt::gemv {

// The consumer warps come first, then the producer, then an epilogue warp for every two tokens. In kGateUp there is one
// for each token, which takes its top-k.
constexpr int kWarps = LT_GEMV_WARPS, kTokens = LT_GEMV_MAX_M, kFirstEpilogueThread = 32 * (kWarps + 1);

// The consumers' sums meet as [token][warp][half][row].
constexpr int kSumStride = 16 * kWarps + 4;

// One B operand of wgmma.cuh.
constexpr int kOperandColumns = 4 * LT_SCALE_BLOCK, kOperandBytes = 2 * kOperandColumns;

enum class Format { kAbsent, kFp8OneToken, kFp8, kBf16, kMxfp4, kNvfp4, kFineFp8 };

// A stage holds one TMA box: [K block][half of a gated matrix][row]. In the 4-bit types a second box follows, with the
// groups' scales in the same order.
struct Part : Operand, lt_gemv_tiling {
    Format format;
    int k_blocks, tile_stages;
    int warp_shift;               // log2 of warps_n
    int value_bytes, stage_bytes; // of the first box, and of both
    int scale_rows, scale_stride; // of weight.scales
    int scale_shift, scale_step;  // a row of them serves 2^scale_shift weight rows, and a K block takes scale_step
    uint64_t inverse_tiles;       // 2^32 / tiles, rounded up
};

// The experts that have tokens: the shared ones, and then the routed ones.
struct alignas(16) Routes {
    uint32_t chosen[LT_MAX_EXPERTS / 32];
    uint8_t slot[LT_GEMV_MAX_SLOTS][kTokens]; // by place in that order and token: one more than the routed slot, or 0
    int16_t routed[LT_GEMV_MAX_SLOTS];
    int16_t expert[LT_GEMV_MAX_SLOTS]; // these two by slot, as in lt_routing
    float weight[LT_GEMV_MAX_SLOTS];
    int routed_count;
};

struct alignas(16) Control {
    Barrier x_full, routed, summed, collected;
};

// One for each stage of the ring. 32 scales of Job.scale_bytes follow it.
struct StageControl {
    Barrier full, empty;
};

struct Job {
    CUtensorMap values[2], group_scales[2];
    Part part[2];
    SplitNorm norm_before, norm_after;
    int tokens, blocks;
    int x_rows, x_cols, row_operands;
    int x_copies, x_copy_bytes, x_row_bytes; // no copies if only wgmma reads x
    int stages, stage_stride, control_stride, scale_bytes;
    int window, lead; // the most stages in flight, and how many are left when the next kernel may start
    int terms_at, term_scales_at, x_at, stage_controls_at, sums_at, control_at,
        routes_at; // in shared memory, after the stages

    lt_route_params route;
    const float *logits;
    bf16 *combined;
    Round round;
    lt_mla_store_params store;
};

#if LT_HOPPER

// An address's top byte names the block within its cluster, and is slow to look up. Here it is 0.
__device__ __forceinline__ uint32_t shared_base() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return shared_address(memory) & 0xFFFFFF;
}

template <typename T>
__device__ __forceinline__ T &at(uint32_t address) {
    return *static_cast<T *>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ Control &control(const Job &job) {
    return at<Control>(shared_base() + job.control_at);
}

__device__ __forceinline__ Routes &routes(const Job &job) {
    return at<Routes>(shared_base() + job.routes_at);
}

// Makes the compiler compute a value here, ahead of a wait, and keep it in a register.
template <typename T>
__device__ __forceinline__ T hoisted(T value) {
    if constexpr (sizeof(T) == 8)
        asm volatile("" : "+l"(value));
    else
        asm volatile("" : "+r"(value));
    return value;
}

// A place in the ring.
struct Turn {
    int stage = 0, round = 0;

    __device__ __forceinline__ uint32_t data(const Job &job) const { return shared_base() + stage * job.stage_stride; }
    __device__ __forceinline__ uint32_t control(const Job &job) const {
        return shared_base() + job.stage_controls_at + stage * job.control_stride;
    }
    __device__ __forceinline__ void advance(const Job &job) {
        if (++stage == job.stages)
            stage = 0, round ^= 1;
    }
};

// How many matrices a part has. For the routed experts, that waits for the top-k.
template <Mode kMode>
__device__ __forceinline__ int matrices_of(const Job &job, int part) {
    if (kMode == Mode::kDense || part == 0)
        return job.part[part].count;
    control(job).routed.wait(0);
    return routes(job).routed_count;
}

// The tiles of both parts' matrices are numbered in a row, and dealt to the blocks in turn. In kDown a block has one
// tile, of all the matrices.
struct Tile {
    int matrix, first_row;

    __device__ __forceinline__ Tile(const Part &part, unsigned index)
        : matrix(index * part.inverse_tiles >> 32), first_row((index - matrix * part.tiles) * part.tile_n) {}
};

#endif

} // namespace lt::gemv
