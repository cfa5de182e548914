// The attention of sm90_absorbed.cuh for a batch of a few tokens, where a block has only a page or a few and latency is
// all that counts. It keeps that file's plan, producers and partial results.
//
// Eight warps take each page together with mma.sync, for a tile of 16 rows. They dequantise it to BF16 in registers, so
// the queries come straight from global memory, unrounded. For QK a warp has a quarter of the channels and half of the
// keys, for the softmax two rows, and for PV an eighth of the channels. A block needs less than half a multiprocessor,
// which lets the GEMVs that follow fetch their weights meanwhile.
#pragma once

#include "kernels/cuda/attention/mla/sm90_absorbed.cuh"
#include "kernels/cuda/gemm/problem.cuh"

namespace lt::latent {

template <typename Kind_>
struct SmallShared {
    using Kind = Kind_;
    using Job = latent::Job<typename Kind::Params>;
    static constexpr int kRows = 16, kStages = 2, kWarps = 8, kStride = LT_PAGE_TOKENS + 8;
    static constexpr int kProducerThreads = Kind::kGathers ? kWarpgroup : 32;

    alignas(1024) uint8_t page[kStages][LT_ROUND_UP(kMlaPageBytes, 1024)];
    float scores[4][kRows][kStride]; // by quarter of the channels; after the keys comes the query's sum of squares
    bf16 probabilities[kRows][kStride];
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
        int rows = segment.rows(job), own_row = thread / 16, head = blockIdx.x * S::kRows + own_row;
        int last_seen = segment.unit.position + own_row / job.p.heads;
        float sink = -INFINITY;
        if constexpr (Kind::kSinks)
            sink = segment.begin == 0 && head < job.p.heads ? job.p.sinks[head] : sink;
        size_t first = segment.is_partial() ? segment.first_partial(job.tiling) : segment.first_pair(job);
        bf16 *out = (segment.is_partial() ? job.partials.value : static_cast<bf16 *>(job.p.out)) + first * kLatentDim;
        load_queries(rows);
#pragma unroll 1
        for (int at = segment.begin; at < segment.end; at++, turn++) {
            const uint8_t *page = shared.page[turn % S::kStages];
            shared.full[turn % S::kStages].wait(turn / S::kStages);
            score(page);
            named_barrier_sync(1, 32 * S::kWarps);
            softmax(page, last_seen - at * LT_PAGE_TOKENS);
            if (at + 1 == segment.end) {
                float2 closed = close_softmax<Kind::kSinks>(warp_sum<16>(total), reference, sink);
                shared.normaliser[own_row] = closed.x;
                if (segment.is_partial() && thread % 16 == 0)
                    job.partials.log_weight[first + own_row] = closed.y;
            }
            named_barrier_sync(1, 32 * S::kWarps);
            add_values(page, at > segment.begin);
            shared.empty[turn % S::kStages].arrive_warp();
        }
        store(out, rows);
    }

  private:
    const typename S::Job &job;
    S &shared;
    const Segment &segment;
    int thread = threadIdx.x - S::kProducerThreads, lane = thread % 32, warp = __shfl_sync(kAllLanes, thread / 32, 0);
    int g = lane / 4, quad = lane % 4, quarter = warp % 4;
    uint32_t query[9]
                  [4]; // A fragments: a lane has 32 neighbouring FP8 channels of its quarter, and then four BF16 ones
    float reference = -1e30f, total = 0;
    float sum[8][4] = {};

    // Spare rows repeat the last one; their results are dropped.
    __device__ __forceinline__ void load_queries(int rows) {
        QueryRow from[2] = {Kind::query_row(job, segment, min(g, rows - 1)),
                            Kind::query_row(job, segment, min(g + 8, rows - 1))};
        int channel = 128 * quarter + 32 * quad, rotated = 16 * quarter + 4 * quad;
        pdl_wait();
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint4 v = !kWide || channel < Kind::kNarrowDim
                              ? reinterpret_cast<const uint4 *>(from[r].narrow + channel)[i]
                              : uint4{};
                query[2 * i][r] = v.x, query[2 * i][r + 2] = v.y, query[2 * i + 1][r] = v.z,
                          query[2 * i + 1][r + 2] = v.w;
            }
            uint2 v = *reinterpret_cast<const uint2 *>(from[r].rope + rotated);
            query[8][r] = v.x, query[8][r + 2] = v.y;
        }
        if constexpr (kWide) {
            float4 turn = *reinterpret_cast<const float4 *>(job.p.angles + segment.unit.first_row * kRopeDim + rotated);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 pair = unpack_bf16(query[8][i]), by = i < 2 ? float2{turn.x, turn.y} : float2{turn.z, turn.w};
                query[8][i] = pack_bf16(pair.x * by.x - pair.y * by.y, pair.x * by.y + pair.y * by.x);
            }
        }
        if constexpr (Kind::kNormalises) {
            float squares[2][4] = {}; // on the diagonal of the queries times themselves
#pragma unroll
            for (int i = 0; i < 18; i++)
                mma_bf16(squares[i % 2], query[i / 2], query[i / 2][i % 2], query[i / 2][i % 2 + 2]);
            if (quad == g / 2) {
                shared.scores[quarter][g][LT_PAGE_TOKENS] = g % 2 ? squares[0][1] : squares[0][0];
                shared.scores[quarter][g + 8][LT_PAGE_TOKENS] = g % 2 ? squares[1][3] : squares[1][2];
            }
        }
    }

    __device__ __forceinline__ void score(const uint8_t *page) const {
        const uint8_t *keys = page + warp / 4 * 32 * LT_TILE_ROW_BYTES;
#pragma unroll
        for (int n = 0; n < 4; n++) {
            auto at = [&](int byte) { return keys + 8 * n * LT_TILE_ROW_BYTES + lt_plane_offset(g, byte); };
            float narrow[2][4] = {}, wide[4] = {};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint4 v = *reinterpret_cast<const uint4 *>(at(128 * quarter + 32 * quad + 16 * i));
                const uint32_t word[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
                for (int k = 0; k < 4; k++)
                    mma_bf16(narrow[i], query[4 * i + k], dequant_fp8<0>(word[k]), dequant_fp8<1>(word[k]));
            }
            uint2 key = *reinterpret_cast<const uint2 *>(at(Kind::kNarrowDim + 32 * quarter + 8 * quad));
            mma_bf16(wide, query[8], key.x, key.y);
#pragma unroll
            for (int i = 0; i < 4; i++)
                wide[i] = fmaf(narrow[0][i] + narrow[1][i], kFp8Factor, wide[i]);
#pragma unroll
            for (int r = 0; r < 2; r++)
                *reinterpret_cast<float2 *>(&shared.scores[quarter][g + 8 * r][warp / 4 * 32 + 8 * n + 2 * quad]) = {
                    wide[2 * r], wide[2 * r + 1]};
        }
    }

    // Half a warp takes a row. Keys after `last_seen` may hold anything, which dequantises to a finite number.
    __device__ __forceinline__ void softmax(const uint8_t *page, int last_seen) {
        int row = thread / 16, first = thread % 16 * 4;
        float to_log2 = job.p.scale * kLog2e, score[4] = {}, squares = 0, largest = -INFINITY;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 part = *reinterpret_cast<const float4 *>(&shared.scores[i][row][first]);
            score[0] += part.x, score[1] += part.y, score[2] += part.z, score[3] += part.w;
            squares += Kind::kNormalises ? shared.scores[i][row][LT_PAGE_TOKENS] : 0;
        }
        if constexpr (Kind::kNormalises)
            to_log2 *= job.p.skips_norm ? 1 : rsqrtf(squares * (1.0f / (Kind::kNarrowDim + kRopeDim)) + job.p.eps);
        float4 four = *reinterpret_cast<const float4 *>(page + kMlaScaleOffset + first * sizeof(float));
        float scale[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            bool seen = first + i <= last_seen;
            score[i] = seen ? score[i] * scale[i] * to_log2 : -INFINITY, scale[i] = seen ? scale[i] * kLift : 0;
            largest = fmaxf(largest, score[i]);
        }
        float next = fmaxf(reference, warp_max<16>(largest)), rescale = fast_exp2(reference - next);
        reference = next, total *= rescale;
#pragma unroll
        for (int i = 0; i < 4; i++)
            total += score[i] = fast_exp2(score[i] - next);
        *reinterpret_cast<uint2 *>(&shared.probabilities[row][first]) = {
            pack_bf16(score[0] * scale[0], score[1] * scale[1]), pack_bf16(score[2] * scale[2], score[3] * scale[3])};
        shared.rescale[row] = rescale;
    }

    __device__ __forceinline__ bool has_wide_channels() const {
        return kWide && warp == S::kWarps - 1;
    }

    // Of FP8 channels, sum[2 j] has the even and sum[2 j + 1] the odd ones of the j-th 16. BF16 ones go by eights.
    __device__ __forceinline__ void add_values(const uint8_t *page, bool rescales) {
        if (rescales) {
            float rescale[2] = {shared.rescale[g], shared.rescale[g + 8]};
#pragma unroll
            for (int i = 0; i < 32; i++)
                sum[i / 4][i % 4] *= rescale[i / 2 % 2];
        }
        uint32_t weights[4][4], raw[4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            ldmatrix_x4(weights[k], shared_address(&shared.probabilities[lane % 16][16 * k + lane / 16 * 8]));
        auto load = [&](int k, int byte) {
            ldmatrix_x4_trans(raw, shared_address(page) + lt_plane_offset(lane % 16, byte + lane / 16 * 16) +
                                       16 * k * LT_TILE_ROW_BYTES);
        };
        if (has_wide_channels()) {
#pragma unroll
            for (int i = 0; i < 16; i++) {
                load(i / 4, Kind::kNarrowDim + i % 4 * 32);
                mma_bf16(sum[i % 4 * 2], weights[i / 4], raw[0], raw[1]),
                    mma_bf16(sum[i % 4 * 2 + 1], weights[i / 4], raw[2], raw[3]);
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            load(i / 2, 64 * warp + i % 2 * 32); // a word is two channels of two keys
#pragma unroll
            for (int j = 0; j < 2; j++) {
                uint32_t low = raw[2 * j], high = raw[2 * j + 1];
                mma_bf16(sum[i % 2 * 4 + 2 * j], weights[i / 2], dequant_fp8_bytes<0, 2>(low),
                         dequant_fp8_bytes<0, 2>(high));
                mma_bf16(sum[i % 2 * 4 + 2 * j + 1], weights[i / 2], dequant_fp8_bytes<1, 3>(low),
                         dequant_fp8_bytes<1, 3>(high));
            }
        }
    }

    __device__ __forceinline__ void store(bf16 *out, int rows) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (g + 8 * r >= rows)
                break;
            bf16 *to = out + (g + 8 * r) * kLatentDim + 64 * warp;
            float factor = shared.normaliser[g + 8 * r] * (has_wide_channels() ? 1 / kLift : kFp8Factor / kLift);
            if (!has_wide_channels()) {
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const float *even = sum[2 * j] + 2 * r, *odd = sum[2 * j + 1] + 2 * r;
                    reinterpret_cast<uint2 *>(to)[4 * j + quad] = {pack_bf16(even[0] * factor, odd[0] * factor),
                                                                   pack_bf16(even[1] * factor, odd[1] * factor)};
                }
            } else if constexpr (kWide) {
                auto turns = reinterpret_cast<const float2 *>(job.p.angles + segment.unit.first_row * kRopeDim);
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    float2 turn = turns[4 * j + quad], pair{sum[j][2 * r] * factor, sum[j][2 * r + 1] * factor};
                    reinterpret_cast<uint32_t *>(to)[4 * j + quad] =
                        pack_bf16(pair.x * turn.x + pair.y * turn.y, pair.y * turn.x - pair.x * turn.y);
                }
            }
        }
    }
};

#endif

template <typename S>
__global__ __maxnreg__(112) void small_batch_kernel(const __grid_constant__ typename S::Job job) {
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
    Carver scratch(ctx.workspace.scratch);
    Job<typename Kind::Params> job{p, chosen.tiling, plan, Partials(scratch, ctx)};
    int rows = chosen.tiling.tile_rows;
    dim3 grid(job.tiling.lanes, job.tiling.parts);
    if (chosen.is_small_batch)
        launch(ctx, Kind::kName, small_batch_kernel<S>, {grid, S::kProducerThreads + 32 * S::kWarps, sizeof(S)}, job);
    else
        (rows == 16   ? launch_rows<Kind, 16>
         : rows == 32 ? launch_rows<Kind, 32>
                      : launch_rows<Kind, 64>)(ctx, job, !chosen.rounds_queries);
    merge(ctx, job);
}

} // namespace lt::latent
