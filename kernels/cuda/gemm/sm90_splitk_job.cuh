// The split-K GEMM's parameters, its shared memory, and a block's share of the work.
#pragma once

#include "kernels/cuda/gemm/fused_work.cuh"
#include "kernels/cuda/gemm/problem.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt::splitk {

constexpr int kWarps = 8, kProducerWarp = kWarps, kSideWarp = kWarps + 1, kThreads = 32 * (kWarps + 2);
constexpr int kTileRows = LT_SPLITK_TILE_N, kHalfRows = kTileRows / 2, kLine = LT_TILE_ROW_BYTES;
constexpr int kMaxSplits = LT_SPLITK_MAX_SPLITS, kMaxSteps = LT_SPLITK_MAX_STEPS, kMaxStages = 6, kMaxTokens = 64;

// A stage has a line of each of the tile's weight rows, and then the same columns of x in planes of one line.
constexpr int kWeightBytes = kTileRows * kLine;

__host__ __device__ constexpr int planes_of(lt_dtype type) {
    return type == LT_BF16 ? 1 : 2;
}

__host__ __device__ constexpr int stage_bytes(lt_dtype type, int tokens) {
    return kWeightBytes + planes_of(type) * tokens * kLine;
}

// One GEMM.
struct Operand {
    lt_dtype type; // as kernel_type gives it
    int tiles, lines, stages;
    lt_linear_params p;
};

struct Job {
    int splits, token_tiles;
    uint32_t inverse_splits; // 2^16 / splits, rounded up
    int inbox_at;            // counted from the first stage; at 0 the sums take the stages' place
    Operand operand[2];      // they share x; the second may have no tiles
    FusedWork fused;
    CUtensorMap weight_map[2], x_map;

    __device__ __forceinline__ int rows() const { return operand[0].p.rows; }
    __device__ __forceinline__ int over_splits(int value) const { return value * inverse_splits >> 16; }
};

// The start of shared memory, before the stages.
struct alignas(1024) Control {
    Barrier full[kMaxStages], empty[kMaxStages], drained, reduced;
    float factor[kMaxTokens];      // of the norm before
    union {                        // for each step
        float block[2][kMaxSteps]; // by half of the tile
        uint2 fine[4][kMaxSteps];  // by 32 rows of the tile: four in BF16, as fine_scale_pair gives them
    } scales;
};

// A block's tile, and its split of K. The grid is [splits][both operands' tiles][matrices x token tiles].
struct Work {
    int index; // of the operand
    const Operand &operand;
    int tile, matrix = 0, first_token = 0, first_line, steps;

    __device__ __forceinline__ Work(const Job &job, int tokens)
        : index(int(blockIdx.y) >= job.operand[0].tiles), operand(job.operand[index]),
          tile(blockIdx.y - index * job.operand[0].tiles) {
        if (blockIdx.z > 0)
            matrix = blockIdx.z / job.token_tiles, first_token = blockIdx.z % job.token_tiles * tokens;
        first_line = job.over_splits(blockIdx.x * operand.lines);
        steps = job.over_splits((blockIdx.x + 1) * operand.lines) - first_line;
    }
    // A gated tile pairs 64 gate rows with their up rows.
    __device__ __forceinline__ int first_row(int half) const {
        const lt_linear_params &p = operand.p;
        return p.gated ? tile * kHalfRows + half * (p.weight.rows / 2) : tile * kTileRows + half * kHalfRows;
    }
};

} // namespace lt::splitk
