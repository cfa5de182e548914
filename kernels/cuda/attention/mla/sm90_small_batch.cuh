// The attention of sm90_absorbed.cuh for a batch of a few tokens, where a block has only a page or a few and latency is
// all that counts. It keeps that file's plan, producers and partial results.
//
// A warp issues an instruction only every few cycles, so sixteen take each page together with mma.sync, for a tile of
// 16 rows. They dequantise it to BF16 in registers, so the queries stay unrounded. For QK a warp has a quarter of the
// channels and 16 keys, for the softmax one row, and for PV 32 channels. A block needs about half a multiprocessor,
// which lets the GEMVs that follow fetch their weights meanwhile.
#pragma once

#include "kernels/cuda/attention/mla/sm90_absorbed.cuh"
#include "kernels/cuda/gemm/problem.cuh"

namespace lt::latent {

template <typename Kind_>
struct SmallShared {
    using Kind = Kind_;
    using Job = latent::Job<typename Kind::Params>;
    static constexpr int kRows = 16, kStages = 2, kWarps = 16;
    static constexpr bool kIsSmall = true;
    static constexpr int kProducerThreads = Kind::kGathers ? kWarpgroup : 32;

    alignas(1024) uint8_t page[kStages][LT_ROUND_UP(kMlaPageBytes, 1024)];
    uint4 queries[kRows][(kLatentDim + kRopeDim) / 8 + 1]; // the pieces are swizzled against bank conflicts
    float scores[4][kRows][LT_PAGE_TOKENS + 4];            // by quarter of the channels
    alignas(16) bf16 probabilities[kRows][LT_PAGE_TOKENS + 8];
    float rescale[kRows], normaliser[kRows];
    Barrier full[kStages], empty[kStages];
};

#if LT_HOPPER

// One segment's attention, in a consumer thread.
template <typename S>
class SmallAttention {
    using Kind = typename S::Kind;
    static constexpr bool kWide = Kind::kNarrowDim < kLatentDim;
    static constexpr float kLift = 0x1p60f; // keeps products with dequantised FP8 far from underflow

  public:
    __device__ __forceinline__ SmallAttention(const typename S::Job &j, S &s, const Segment &part)
        : job(j), shared(s), segment(part) {}

    __device__ __forceinline__ void run(int &turn) {
        int rows = segment.rows(job), head = blockIdx.x * S::kRows + warp;
        int last_seen = segment.unit.position + warp / job.p.heads - segment.begin * LT_PAGE_TOKENS;
        float sink = -INFINITY;
        if constexpr (Kind::kSinks)
            sink = segment.begin == 0 && head < job.p.heads ? job.p.sinks[head] : sink;
        bool is_partial = segment.is_partial();
        int first = is_partial ? segment.first_partial(job.tiling) : segment.first_pair(job);
        QueryRow query = Kind::query_row(job, segment, min(warp, rows - 1));
        float to_log2 = 0;
        // The wait is inside the loop, so that what the compiler takes out of the loop comes before it.
#pragma unroll 1
        for (int at = 0, pages = segment.end - segment.begin; at < pages; at++, turn++) {
            if (at == 0)
                to_log2 = stage_query(query);
            uint32_t page = shared_address(shared.page[turn % S::kStages]);
            shared.full[turn % S::kStages].wait(turn / S::kStages);
            score(page);
            named_barrier_sync(1, 32 * S::kWarps);
            softmax(shared.page[turn % S::kStages], last_seen - at * LT_PAGE_TOKENS, to_log2);
            if (at + 1 == pages) {
                float2 closed = close_softmax<Kind::kSinks>(warp_sum(total), reference, sink);
                shared.normaliser[warp] = closed.x;
                if (is_partial)
                    job.partials.log_weight[first + warp] = closed.y;
            }
            named_barrier_sync(1, 32 * S::kWarps);
            add_values(page, at > 0);
            shared.empty[turn % S::kStages].arrive_warp();
        }
        store((is_partial ? job.partials.value : static_cast<bf16 *>(job.p.out)) + (size_t)first * kLatentDim, rows);
    }

  private:
    const typename S::Job &job;
    S &shared;
    const Segment &segment;
    int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, (threadIdx.x - S::kProducerThreads) / 32, 0);
    int g = lane / 4, quad = lane % 4, quarter = warp % 4;
    float reference = -1e30f, total = 0;
    float sum[4][4] = {};

    __device__ __forceinline__ const float2 *angles() const {
        return reinterpret_cast<const float2 *>(job.p.angles + segment.unit.first_row * kRopeDim);
    }

    // Brings one row into shared memory, and returns what its scores must be multiplied by. Spare rows repeat the last
    // one; their results are dropped.
    __device__ __forceinline__ float stage_query(const QueryRow &from) const {
        pdl_wait();
        uint4 narrow[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            narrow[i] = 8 * (32 * i + lane) < Kind::kNarrowDim
                            ? reinterpret_cast<const uint4 *>(from.narrow)[32 * i + lane]
                            : uint4{};
        uint32_t rope = reinterpret_cast<const uint32_t *>(from.rope)[lane];
        if constexpr (kWide) {
            float2 pair = rotated_pair(rope, angles()[lane]);
            rope = pack_bf16(pair.x, pair.y);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            shared.queries[warp][32 * i + (lane ^ lane / 8 % 2 * 2)] = narrow[i];
        reinterpret_cast<uint32_t *>(shared.queries[warp] + kLatentDim / 8)[lane] = rope;
        float to_log2 = job.p.scale * kLog2e;
        if constexpr (Kind::kNormalises) {
            Eight low = Eight::from_bf16(narrow[0]), high = Eight::from_bf16(narrow[1]);
            float2 pair = unpack_bf16(rope);
            float squares = warp_sum(low.dot(low) + high.dot(high) + pair.x * pair.x + pair.y * pair.y);
            to_log2 *= job.p.skips_norm ? 1 : rsqrtf(squares * (1.0f / (Kind::kNarrowDim + kRopeDim)) + job.p.eps);
        }
        named_barrier_sync(1, 32 * S::kWarps);
        return to_log2;
    }

    // The keys are the mma's rows, and two eights of the tile's rows its columns. A lane has 32 neighbouring FP8
    // channels of its quarter, and four BF16 ones.
    __device__ __forceinline__ void score(uint32_t page) const {
        int key = warp / 4 * 16 + g;
        float narrow[2][4] = {}, wide[2][4] = {};
#pragma unroll
        for (int piece = 0; piece < 2; piece++) {
            uint32_t low[4], high[4], at = page + lt_plane_offset(key, 128 * quarter + 32 * quad + 16 * piece);
            ld_shared_v4(low, at), ld_shared_v4(high, at + 8 * LT_TILE_ROW_BYTES);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint32_t b[2][4];
#pragma unroll
                for (int n = 0; n < 2; n++)
                    ld_shared_v4(
                        b[n],
                        shared_address(
                            &shared.queries[8 * n + g][16 * quarter + 4 * quad + ((2 * piece + i) ^ (quad & 2))]));
#pragma unroll
                for (int k = 0; k < 2; k++) {
                    const uint32_t a[4] = {dequant_fp8<0>(low[2 * i + k]), dequant_fp8<0>(high[2 * i + k]),
                                           dequant_fp8<1>(low[2 * i + k]), dequant_fp8<1>(high[2 * i + k])};
#pragma unroll
                    for (int n = 0; n < 2; n++)
                        mma_bf16(narrow[n], a, b[n][2 * k], b[n][2 * k + 1]);
                }
            }
        }
        uint32_t a[4], b[4];
        ldmatrix_x4(
            a, page + lt_plane_offset(warp / 4 * 16 + lane % 16, Kind::kNarrowDim + 32 * quarter + lane / 16 * 16));
        ldmatrix_x4(
            b, shared_address(&shared.queries[lane / 16 * 8 + lane % 8][kLatentDim / 8 + 2 * quarter + lane / 8 % 2]));
#pragma unroll
        for (int n = 0; n < 2; n++) {
            mma_bf16(wide[n], a, b[2 * n], b[2 * n + 1]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                shared.scores[quarter][8 * n + 2 * quad + i % 2][key + i / 2 * 8] =
                    fmaf(narrow[n][i], kFp8Factor, wide[n][i]);
        }
    }

    // Keys after `last_seen` may hold anything, which dequantises to a finite number. The reference is a whole number.
    __device__ __forceinline__ void softmax(const uint8_t *page, int last_seen, float to_log2) {
        float2 scale = reinterpret_cast<const float2 *>(page + kMlaScaleOffset)[lane], score{};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 part = reinterpret_cast<const float2 *>(shared.scores[i][warp])[lane];
            score.x += part.x, score.y += part.y;
        }
        bool seen[2] = {2 * lane <= last_seen, 2 * lane + 1 <= last_seen};
        score = {seen[0] ? score.x * scale.x * to_log2 : -INFINITY, seen[1] ? score.y * scale.y * to_log2 : -INFINITY};
        float next = fmaxf(reference, __reduce_max_sync(kAllLanes, __float2int_ru(fmaxf(score.x, score.y))));
        float rescale = fast_exp2(reference - next), a = fast_exp2(score.x - next), b = fast_exp2(score.y - next);
        reference = next, total = total * rescale + a + b;
        reinterpret_cast<uint32_t *>(shared.probabilities[warp])[lane] =
            pack_bf16(seen[0] ? a * (scale.x * kLift) : 0, seen[1] ? b * (scale.y * kLift) : 0);
        shared.rescale[warp] = rescale;
    }

    __device__ __forceinline__ bool has_wide_channels() const {
        return kWide && 32 * warp >= Kind::kNarrowDim;
    }

    // Of FP8 channels, sum[2 j] has the even and sum[2 j + 1] the odd ones of the j-th 16. BF16 ones go by eights.
    __device__ __forceinline__ void add_values(uint32_t page, bool rescales) {
        if (rescales) {
            float rescale[2] = {shared.rescale[g], shared.rescale[g + 8]};
#pragma unroll
            for (int i = 0; i < 16; i++)
                sum[i / 4][i % 4] *= rescale[i / 2 % 2];
        }
        uint32_t weights[4], raw[4];
        auto load_weights = [&](int k) {
            ldmatrix_x4(weights, shared_address(&shared.probabilities[lane % 16][16 * k + lane / 16 * 8]));
        };
        auto load_values = [&](int k, int byte) {
            ldmatrix_x4_trans(raw,
                              page + lt_plane_offset(lane % 16, byte + lane / 16 * 16) + 16 * k * LT_TILE_ROW_BYTES);
        };
        if (has_wide_channels()) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (i % 2 == 0)
                    load_weights(i / 2);
                load_values(i / 2, 64 * warp - Kind::kNarrowDim + i % 2 * 32);
                mma_bf16(sum[i % 2 * 2], weights, raw[0], raw[1]),
                    mma_bf16(sum[i % 2 * 2 + 1], weights, raw[2], raw[3]);
            }
            return;
        }
#pragma unroll
        for (int k = 0; k < 4; k++) {
            load_weights(k), load_values(k, 32 * warp); // a word is two channels of two keys
#pragma unroll
            for (int j = 0; j < 2; j++) {
                uint32_t low = raw[2 * j], high = raw[2 * j + 1];
                mma_bf16(sum[2 * j], weights, dequant_fp8_bytes<0, 2>(low), dequant_fp8_bytes<0, 2>(high));
                mma_bf16(sum[2 * j + 1], weights, dequant_fp8_bytes<1, 3>(low), dequant_fp8_bytes<1, 3>(high));
            }
        }
    }

    __device__ __forceinline__ void store(bf16 *out, int rows) const {
        float2 turn[4];
        if constexpr (kWide)
#pragma unroll
            for (int j = 0; j < 4; j++)
                turn[j] = has_wide_channels() ? angles()[warp % 2 * 16 + 4 * j + quad] : float2{};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (g + 8 * r >= rows)
                break;
            bf16 *to = out + (g + 8 * r) * kLatentDim + 32 * warp;
            float factor = shared.normaliser[g + 8 * r] * (has_wide_channels() ? 1 / kLift : kFp8Factor / kLift);
            if (!has_wide_channels()) {
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    const float *even = sum[2 * j] + 2 * r, *odd = sum[2 * j + 1] + 2 * r;
                    reinterpret_cast<uint2 *>(to)[4 * j + quad] = {pack_bf16(even[0] * factor, odd[0] * factor),
                                                                   pack_bf16(even[1] * factor, odd[1] * factor)};
                }
            } else {
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    float2 pair{sum[j][2 * r] * factor, sum[j][2 * r + 1] * factor};
                    reinterpret_cast<uint32_t *>(to)[4 * j + quad] =
                        pack_bf16(pair.x * turn[j].x + pair.y * turn[j].y, pair.y * turn[j].x - pair.x * turn[j].y);
                }
            }
        }
    }
};

#endif

template <typename S>
__global__ __maxnreg__(80) void small_batch_kernel(const __grid_constant__ typename S::Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<S *>(memory);
    pdl_trigger();
    if (threadIdx.x < S::kStages)
        shared.full[threadIdx.x].init(S::Kind::kGathers ? kWarpgroup : 1), shared.empty[threadIdx.x].init(S::kWarps);
    fence_proxy_async();
    __syncthreads();
    if (__shfl_sync(kAllLanes, threadIdx.x, 0) < S::kProducerThreads) {
        if (S::Kind::kGathers || threadIdx.x == 0)
            S::Kind::fetch(job, shared);
        return;
    }
    int turn = 0;
#pragma unroll 1
    for (Segment segment(job.plan); segment.exists(); segment.advance(job.plan))
        SmallAttention<S>(job, shared, segment).run(turn);
    if (blockIdx.y == 0) // idle blocks make room for later kernels, and one block's wait is enough
        pdl_wait();
#endif
}

// Runs the kernel that was chosen, and the combine.
template <typename Kind>
void attend(Context &ctx, const typename Kind::Params &p, const lt_attention_plan &chosen, const KvPlan &plan) {
    using S = SmallShared<Kind>;
    static_assert(sizeof(S) <= kLargerShare);
    Carver scratch(ctx.workspace.scratch);
    Job<typename Kind::Params> job{p, chosen.tiling, plan, Partials(scratch, ctx)};
    int rows = chosen.tiling.tile_rows;
    dim3 grid(job.tiling.lanes, job.tiling.parts);
    if constexpr (Kind::kHasHoles)
        launch_rows<Kind, kMaxTileRows>(ctx, job, true);
    else if (chosen.is_small_batch)
        launch(ctx, Kind::kName, small_batch_kernel<S>, {grid, S::kProducerThreads + 32 * S::kWarps, kLargerShare},
               job);
    else
        (rows == 16   ? launch_rows<Kind, 16>
         : rows == 32 ? launch_rows<Kind, 32>
                      : launch_rows<Kind, 64>)(ctx, job, !chosen.rounds_queries);
    merge(ctx, job);
}

} // namespace lt::latent
