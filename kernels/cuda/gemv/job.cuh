// The GEMV kernel's parameters, its shared memory, and the order of a block's tiles, which all its warps follow.
#pragma once

#include <cuda.h>

#include "kernels/cuda/gemv/gemv.cuh"
#include "kernels/cuda/ptx/sm90_tma.cuh"

namespace lt::gemv {

// There is an epilogue warp for every two tokens, or in kGateUp one for each, which takes its top-k. The consumer warps
// follow them, in teams that take the stages in turn.
enum { kProducerWarp, kSideWarp, kFirstEpilogueWarp };
constexpr int kTeams = 3, kTeamWarps = LT_GEMV_TEAM_WARPS, kConsumerWarps = kTeams * kTeamWarps;
constexpr int kTeamShift = 2;
static_assert(1 << kTeamShift == kTeamWarps);
constexpr int kTokens = LT_GEMV_MAX_M, kFirstEpilogueThread = 32 * kFirstEpilogueWarp;

// The consumers' sums meet as [token][warp][half][row].
constexpr int kSumStride = 16 * kConsumerWarps + 4;

enum class Format { kFp8, kBf16, kMxfp4, kNvfp4, kFineFp8 };

// What a kernel is compiled for. kRouterEach is as in route_token. kMaySum allows an all-reduce, and kMayMix the parts
// of mhc_mix.
template <Mode kMode_, bool kMaySum_, bool kMayMix_, int kRouterEach_ = 0>
struct Variant {
    static constexpr Mode kMode = kMode_;
    static constexpr bool kMaySum = kMaySum_, kMayMix = kMayMix_;
    static constexpr int kRouterEach = kRouterEach_;
};

// One operand. A stage has one TMA box of its weights: [K block][half of a gated matrix][row]. In the 4-bit types a
// second box follows, with the groups' scales in the same order.
struct Part {
    int matrices;                         // of routed experts, the most that there can be
    int tiles, tile_n, warp_shift, gated; // warp_shift is log2 of lt_gemv_tiling.warps_n
    int k_blocks, stage_blocks, tile_stages;
    uint32_t inverse_tile_stages; // 2^20 / tile_stages, rounded up
    uint64_t inverse_tiles;       // 2^32 / tiles, rounded up
    Format format;
    int value_bytes, stage_bytes; // of the first box, and of both

    int first_matrix, rows;
    int scale_rows, scale_stride; // of `scales`
    int scale_shift, scale_step;  // a row of them serves 2^scale_shift weight rows, and a K block takes scale_step
    const float *scales;

    void *out;
    const float *bias;
    int out_stride, out_matrix_stride;
    float limit;
    bool out_f32;

    __host__ __device__ bool is_fp4() const { return stage_bytes != value_bytes; }
};

// The barriers go round a ring of their own. Its length is a multiple of the teams, so a team sees every phase of its
// barriers, however many stages there are.
constexpr int kBarrierSets = 4 * kTeams, kMaxStages = kBarrierSets;

// The experts that have tokens: the shared ones, and then the routed ones.
struct alignas(16) Routes {
    uint32_t chosen[LT_MAX_EXPERTS / 32];
    uint8_t slot[LT_GEMV_MAX_SLOTS][kTokens]; // by place in that order and token: one more than the routed slot, or 0
    int16_t routed[LT_GEMV_MAX_SLOTS];
    int16_t expert[LT_GEMV_MAX_SLOTS]; // these two by slot, as in lt_routing
    float weight[LT_GEMV_MAX_SLOTS];
    int routed_count;
};

// The start of shared memory, before the stages' weights.
struct alignas(1024) Control {
    Barrier full[kBarrierSets], empty[kBarrierSets];
    Barrier x_full, routed, weighed, summed, collected;
};

// What the kernel reads first comes first, and so lies in few lines of the constant cache.
struct Job {
    int tokens, blocks, first_consumer, teams;
    int stages, stage_stride, scale_bytes;                      // a stage has 32 scales
    int scales_at, x_at, sums_at, routes_at, streams_at, fn_at; // in shared memory
    int window;                                                 // the most stages in flight
    // The next kernel may start at once, or once the previous one has ended. Otherwise it waits for this stage of a
    // block's last so many tiles.
    int triggers_at_once, triggers_after_wait, trigger_stage, trigger_tiles;
    int are_parts_alike; // in kDown: the consumers take both as one
    int x_copies, x_copy_bytes, x_row_bytes, x_stride, x_matrix_stride;
    const bf16 *x;
    Part part[2];

    SplitNorm norm_before, norm_after;
    StreamUpdate streams;
    bf16 *combined;
    SinkhornWork sinkhorn;
    const SplitLogit *logits;
    lt_route_params route;
    Round round;
    lt_mla_store_params store;
    CUtensorMap values[2], group_scales[2];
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

__device__ __forceinline__ Control &control() {
    return at<Control>(shared_base());
}

__device__ __forceinline__ Routes &routes(const Job &job) {
    return at<Routes>(shared_base() + job.routes_at);
}

// A stage's barriers, their phase, and its place in the ring.
struct Turn {
    int set, round = 0, place;

    // For one of the first stages.
    __device__ __forceinline__ explicit Turn(int stage) : set(stage), place(stage) {}
    __device__ __forceinline__ uint32_t weights(const Job &job) const {
        return shared_base() + sizeof(Control) + place * job.stage_stride;
    }
    __device__ __forceinline__ uint32_t scales(const Job &job) const {
        return shared_base() + job.scales_at + place * 32 * job.scale_bytes;
    }
    __device__ __forceinline__ void advance(const Job &job, int by) {
        if ((set += by) >= kBarrierSets)
            set -= kBarrierSets, round ^= 1;
        if ((place += by) >= job.stages)
            place -= job.stages;
    }
};

// Waits for the previous kernel, and starts the copy of x that has this thread's number, if there is one.
__device__ __forceinline__ void request_input(const Job &job, int matrix, int copy) {
    auto from = hoisted(job.x + matrix * job.x_matrix_stride + copy * job.x_stride);
    uint32_t to = hoisted(shared_base() + job.x_at + copy * job.x_row_bytes);
    if (copy == 0)
        control().x_full.arrive_expect_tx(job.x_copies * job.x_copy_bytes);
    pdl_wait();
    if (copy < job.x_copies)
        tma_load_1d(&at<char>(to), from, job.x_copy_bytes, control().x_full);
    __syncwarp();
}

// How many matrices a part has. For the routed experts, that waits for the top-k.
template <Mode kMode>
__device__ __forceinline__ int matrices_of(const Job &job, int part) {
    if (kMode == Mode::kDense || part == 0)
        return job.part[part].matrices;
    control().routed.wait(0);
    return routes(job).routed_count;
}

// The tiles of both parts' matrices are numbered in a row, and dealt to the blocks in turn. In kDown there is a block
// for each tile of one matrix, so it has the same rows in all of them.
struct Tile {
    int matrix, first_row;

    __device__ __forceinline__ Tile(const Part &part, unsigned index)
        : matrix(index * part.inverse_tiles >> 32), first_row((index - matrix * part.tiles) * part.tile_n) {}
};

#endif

} // namespace lt::gemv
