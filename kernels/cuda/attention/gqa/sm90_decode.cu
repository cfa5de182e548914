// Split-KV GQA decode attention for sm90, straight from the paged cache: one query token for each sequence, heads of 64
// or 128, and up to 8 query heads for each KV head. It is bound by memory.
//
// A block takes one KV head (its lane) through its part of the split-KV plan. The producer thread loads a head's page
// of K, V and scales with one TMA copy. Four consumer warps take 16 tokens of each page and compute the transposed
// products, K Q^T and V^T P^T, so that the query heads are the mma's 8 columns. They merge their results at a segment's
// end. Of the blocks that share a split sequence, the last to finish combines it, which saves a launch.
#include "kernels/cuda/attention/dequant.cuh"
#include "kernels/cuda/attention/gqa/kernels.cuh"
#include "kernels/cuda/attention/split_kv/combine.cuh"
#include "kernels/cuda/ptx/sm90_tma.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt {
namespace {

constexpr int kWarps = 4, kHeads = LT_SM90_MOST_GROUP;
constexpr int kLine = LT_TILE_ROW_BYTES;

struct Job {
    CUtensorMap page_map; // the whole pool, as lines of 128 bytes
    lt_gqa_attention_params p;
    lt_kv_tiling tiling;
    KvPlan plan;
    Partials partials;
    int group;
    unsigned *arrivals; // [parts][lanes], by a split's first part
};

template <int kDim_, bool kFp8_>
struct Shared {
    static constexpr int kDim = kDim_;
    static constexpr bool kFp8 = kFp8_;
    static constexpr int kKeyBytes = 2 * kDim, kValueBytes = kFp8 ? kDim : 2 * kDim; // of a token
    static constexpr int kValueOffset = LT_PAGE_TOKENS * kKeyBytes;
    static constexpr int kScaleOffset = kValueOffset + LT_PAGE_TOKENS * kValueBytes;
    static constexpr int kPageBytes = kScaleOffset + (kFp8 ? LT_PAGE_TOKENS * sizeof(float) : 0);
    static constexpr int kStageBytes = LT_ROUND_UP(kPageBytes, 1024), kStages = (104 << 10) / kStageBytes;

    // The warps' results of a segment. They take the place of its last page.
    struct Results {
        float sum[kWarps][kHeads][kDim + 4];
        float reference[kWarps][kHeads], total[kWarps][kHeads];
    };
    static_assert(sizeof(Results) <= kStageBytes);

    alignas(1024) uint8_t page[kStages][kStageBytes];
    Barrier full[kStages], empty[kStages];
    bool combines;
};

#if LT_HOPPER

constexpr int kWarpTokens = LT_PAGE_TOKENS / kWarps;

// Where a byte of a page lies in its stage, under TMA's 128-byte swizzle.
__device__ __forceinline__ int swizzled(int byte) {
    return byte ^ (byte >> 3 & 0x70);
}

__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t fragment) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
    return fragment;
}

// Only a sequence's last page is written in this step, so the others are loaded while the kernels before still run.
template <typename S>
__device__ __forceinline__ void run_producer(const Job &job, S &shared) {
    uint64_t policy = cache_policy(true);
    int turn = 0;
    for (KvSegment segment(job.plan); segment.exists(); segment.advance(job.plan)) {
        const int32_t *pages = job.p.batch.pages + segment.unit.first_page;
        int next = pages[segment.begin];
#pragma unroll 1
        for (int at = segment.begin; at < segment.end; at++, turn++) {
            int stage = turn % S::kStages, line = (next * gridDim.x + blockIdx.x) * (S::kPageBytes / kLine);
            if (at + 1 < segment.end)
                next = pages[at + 1];
            if (at + 1 == segment.unit.pages())
                pdl_wait();
            shared.empty[stage].wait(turn / S::kStages - 1);
            shared.full[stage].arrive_expect_tx(S::kPageBytes);
            tma_load_2d(shared.page[stage], &job.page_map, 0, line, shared.full[stage], policy);
        }
    }
}

// A warp's online softmax over its 16 tokens of each page. A thread has heads 2 (lane % 4) + c, for c = 0 and 1.
// Entry 2 r + c of a tile of scores is token lane / 4 + 8 r, and of sum[m] it is channel(m, r).
template <typename S>
struct Accumulator {
    static constexpr int kSteps = S::kDim / 16;
    uint32_t query[kSteps][2];
    float sum[kSteps][4] = {};
    float reference[2] = {-1e30f, -1e30f}, total[2] = {}; // a base-2 exponent, and this lane's part of the denominator

    __device__ __forceinline__ Accumulator(const Job &job, int row) {
        int lane = threadIdx.x % 32, head = blockIdx.x * job.group + min(lane / 4, job.group - 1);
        const bf16 *from = static_cast<const bf16 *>(job.p.q) + row * job.p.q_stride + head * S::kDim;
#pragma unroll
        for (int i = 0; i < 2 * kSteps; i++)
            query[i / 2][i % 2] = reinterpret_cast<const uint32_t *>(from)[4 * i + lane % 4];
    }

    __device__ __forceinline__ static int channel(int m, int r) {
        int group = threadIdx.x % 32 / 4;
        return 16 * m + (S::kFp8 ? 2 * group + r : group + 8 * r);
    }

    // Of the warp's tokens, those from `live` on may hold anything.
    __device__ __forceinline__ void add_page(const uint8_t *page, int live, float to_log2) {
        int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kWarpTokens;
        auto address = [&](int plane, int token_bytes, int piece) {
            return shared_address(page) +
                   swizzled(plane + (first + lane % 16) * token_bytes + 32 * piece + lane / 16 * 16);
        };
        float chains[2][4] = {}, score[4];
#pragma unroll
        for (int k = 0; k < kSteps; k++) {
            uint32_t keys[4];
            ldmatrix_x4(keys, address(0, S::kKeyBytes, k));
            mma_bf16(chains[k % 2], keys, query[k][0], query[k][1]);
        }
        float scale[2] = {1, 1};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int token = lane / 4 + 8 * r;
            if (S::kFp8)
                scale[r] = *reinterpret_cast<const float *>(page + swizzled(S::kScaleOffset + 4 * (first + token)));
            scale[r] = token < live ? scale[r] : 0;
#pragma unroll
            for (int i = 2 * r; i < 2 * r + 2; i++)
                score[i] = token < live ? (chains[0][i] + chains[1][i]) * to_log2 : -INFINITY;
        }
#pragma unroll
        for (int c = 0; c < 2; c++) {
            float next = fmaxf(reference[c], fmaxf(score[c], score[2 + c]));
#pragma unroll
            for (int step = 4; step < 32; step *= 2)
                next = fmaxf(next, __shfl_xor_sync(kAllLanes, next, step));
            float rescale = fast_exp2(reference[c] - next);
            score[c] = fast_exp2(score[c] - next), score[2 + c] = fast_exp2(score[2 + c] - next);
            reference[c] = next, total[c] = total[c] * rescale + score[c] + score[2 + c];
#pragma unroll
            for (int m = 0; m < kSteps; m++)
                sum[m][c] *= rescale, sum[m][2 + c] *= rescale;
        }
        uint32_t low = movmatrix_trans(pack_bf16(score[0] * scale[0], score[1] * scale[0]));
        uint32_t high = movmatrix_trans(pack_bf16(score[2] * scale[1], score[3] * scale[1]));

        // A register holds tokens 2 (lane % 4) and the next, in the first or the second eight.
        auto live_mask = [&](int token) { return (token < live ? 0xFFFFu : 0) | (token + 1 < live ? 0xFFFF0000u : 0); };
        uint32_t low_mask = live_mask(2 * (lane % 4)), high_mask = live_mask(8 + 2 * (lane % 4));
#pragma unroll
        for (int piece = 0; piece < S::kValueBytes / 32; piece++) {
            uint32_t raw[4];
            ldmatrix_x4_trans(raw, address(S::kValueOffset, S::kValueBytes, piece));
            if constexpr (S::kFp8) { // no byte dequantises to NaN, so a weight of zero is mask enough
#pragma unroll
                for (int i = 0; i < 2; i++)
                    mma_bf16(sum[2 * piece + i],
                             {e4m3_to_bf16<0, 2>(raw[2 * i]), e4m3_to_bf16<1, 3>(raw[2 * i]),
                              e4m3_to_bf16<0, 2>(raw[2 * i + 1]), e4m3_to_bf16<1, 3>(raw[2 * i + 1])},
                             low, high);
            } else {
                mma_bf16(sum[piece], {raw[0] & low_mask, raw[2] & low_mask, raw[1] & high_mask, raw[3] & high_mask},
                         low, high);
            }
        }
    }

    __device__ __forceinline__ void store(typename S::Results &results) const {
        int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
        for (int c = 0; c < 2; c++) {
            int head = 2 * (lane % 4) + c;
            float whole = total[c];
#pragma unroll
            for (int step = 4; step < 32; step *= 2)
                whole += __shfl_xor_sync(kAllLanes, whole, step);
            if (lane < 4)
                results.reference[warp][head] = reference[c], results.total[warp][head] = whole;
#pragma unroll
            for (int i = 0; i < 2 * kSteps; i++)
                results.sum[warp][head][channel(i / 2, i % 2)] = sum[i / 2][i % 2 * 2 + c];
        }
    }
};

__device__ __forceinline__ void sync_consumers() {
    named_barrier_sync(1, 32 * kWarps);
}

template <typename S>
__device__ __forceinline__ bf16 *out_of(const Job &job, int row, int head) {
    return static_cast<bf16 *>(job.p.out) + ((size_t)row * job.p.heads + blockIdx.x * job.group + head) * S::kDim;
}

// Merges the warps' results into the output, or into the segment's partial result. A thread takes 8 channels of a head.
template <typename S>
__device__ __forceinline__ void merge_warps(const Job &job, const KvSegment &segment,
                                            const typename S::Results &results) {
    int head = threadIdx.x / (S::kDim / 8), channel = threadIdx.x % (S::kDim / 8) * 8;
    if (head >= job.group)
        return;
    float reference = -INFINITY, total = 0;
    Eight sum = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++)
        reference = fmaxf(reference, results.reference[warp][head]);
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++) {
        float weight = fast_exp2(results.reference[warp][head] - reference);
        total += weight * results.total[warp][head], sum += Eight::load(&results.sum[warp][head][channel]) * weight;
    }
    int partial = segment.first_partial(job.tiling) + head;
    bf16 *to =
        segment.is_partial() ? job.partials.value + partial * S::kDim : out_of<S>(job, segment.unit.first_row, head);
    (sum * __fdividef(1, total)).store(to + channel);
    if (segment.is_partial() && channel == 0)
        job.partials.log_weight[partial] = reference + __log2f(total);
}

// The split of the unit that starts at `row`. The whole warp calls it.
__device__ __forceinline__ KvSplit find_split(const KvPlan &plan, int row) {
    int found = 0;
    for (int i = threadIdx.x % 32; i < *plan.split_count; i += 32)
        found = plan.splits[i].first_row == row ? i : found;
    return plan.splits[__reduce_max_sync(kAllLanes, found)];
}

template <typename S>
__device__ __forceinline__ void combine_if_last(const Job &job, const KvSplit &split, S &shared) {
    constexpr int kWays = 256 / S::kDim;
    sync_consumers();
    if (threadIdx.x == 0) {
        __threadfence();
        unsigned last = split.parts - 1; // the counter wraps back to zero with it
        shared.combines = atomicInc(job.arrivals + split.first_part * gridDim.x + blockIdx.x, last) == last;
        __threadfence();
    }
    sync_consumers();
    for (int head = threadIdx.x / 32; shared.combines && head < job.group; head += kWarps)
        merge_row<S::kDim, kWays, 18>(job.partials, job.tiling, split, blockIdx.x * kHeads + head,
                                      threadIdx.x % (32 / kWays) * 8, out_of<S>(job, split.first_row, head));
}

template <typename S>
__device__ __forceinline__ void run_consumer(const Job &job, S &shared) {
    KvSegment segment(job.plan);
    if (!segment.exists() && blockIdx.y == 0) // idle blocks make room for later kernels, and one block's wait is enough
        pdl_wait();
    for (int turn = 0; segment.exists(); segment.advance(job.plan)) {
        KvSplit split = segment.is_partial() ? find_split(job.plan, segment.unit.first_row) : KvSplit{};
        pdl_wait();
        Accumulator<S> accumulator(job, segment.unit.first_row);
        int stage = 0;
#pragma unroll 1
        for (int at = segment.begin; at < segment.end; at++, turn++) {
            stage = turn % S::kStages;
            shared.full[stage].wait(turn / S::kStages);
            int live = segment.unit.position + 1 - at * LT_PAGE_TOKENS - threadIdx.x / 32 * kWarpTokens;
            accumulator.add_page(shared.page[stage], live, job.p.scale * kLog2e);
            if (at + 1 < segment.end)
                shared.empty[stage].arrive_warp();
        }
        auto &results = *reinterpret_cast<typename S::Results *>(shared.page[stage]);
        sync_consumers();
        accumulator.store(results);
        sync_consumers();
        merge_warps<S>(job, segment, results);
        fence_proxy_async();
        shared.empty[stage].arrive_warp();
        if (segment.is_partial())
            combine_if_last(job, split, shared);
    }
}

#endif

template <typename S>
__global__ __launch_bounds__(32 * (kWarps + 1), 2) void decode_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<S *>(memory);
    pdl_trigger();
    if (threadIdx.x < S::kStages)
        shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(kWarps);
    fence_proxy_async();
    __syncthreads();
    if (__shfl_sync(kAllLanes, threadIdx.x / 32, 0) < kWarps)
        run_consumer(job, shared);
    else if (elect_one())
        run_producer(job, shared);
#endif
}

template <typename S>
void launch_decode(Context &ctx, Job &job) {
    if (map_rows(ctx, {job.p.cache.pages, kLine, INT32_MAX, kLine}, S::kPageBytes / kLine, job.page_map))
        launch(ctx, "gqa decode", decode_kernel<S>,
               {dim3(job.tiling.lanes, job.tiling.parts), 32 * (kWarps + 1), sizeof(S)}, job);
}

} // namespace

void gqa_decode(Context &ctx, const lt_gqa_attention_params &p, const lt_kv_tiling &tiling) {
    Carver scratch(ctx.workspace.scratch);
    Job job{{},
            p,
            tiling,
            KvPlan::of(ctx),
            Partials(scratch, ctx),
            p.heads / p.cache.kv_heads,
            reinterpret_cast<unsigned *>(ctx.workspace.counters)};
    if (p.cache.head_dim == 128)
        (p.cache.dtype == LT_FP8 ? launch_decode<Shared<128, true>> : launch_decode<Shared<128, false>>)(ctx, job);
    else
        (p.cache.dtype == LT_FP8 ? launch_decode<Shared<64, true>> : launch_decode<Shared<64, false>>)(ctx, job);
}

} // namespace lt
