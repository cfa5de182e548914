// Split-KV attention for sm90 in which all heads share one FP8 key for each token, for decode and short prefill chunks:
// absorbed MLA, as in FlashMLA, and DeepSeek-V4's MQA. sm90_absorbed.cu and v4/sm90.cu each supply a Kind, which loads
// the pages and reads the queries.
//
// A block works through its part of the split-KV plan page by page, in four warpgroups:
//  - The producer loads pages by TMA from one thread. In sparse attention all of its threads gather pages from the rows
//    of an index list with cp.async, and the consumers cannot tell the difference.
//  - The QK warpgroup rounds the tile's queries to FP8, multiplies them with the page as it lies in shared memory,
//    takes the online softmax and leaves the probabilities in shared memory as F16.
//  - Two PV warpgroups each own half of the latent's channels and compute the transposed result, V^T P^T. V is then the
//    wgmma operand that may come from registers, where it is transposed and converted to F16 on the way. So the page is
//    never rewritten, P and the accumulators keep more than FP8's precision, and a tile of 16 rows costs a quarter of
//    one of 64.
#pragma once

#include "kernels/cuda/attention/dequant.cuh"
#include "kernels/cuda/attention/split_kv/combine.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"

namespace lt::latent {

// A Kind has Params, with `heads`, `scale` and `out`, and these:
//  - kNarrowDim: the FP8 channels, which the BF16 ones follow in a page's rows. If they are fewer than kLatentDim, the
//    BF16 channels are values too, and their sums are rotated back by the row's `angles`.
//  - kGathers: whether a whole warpgroup runs fetch(), instead of one thread.
//  - kSinks: whether the softmax has `sinks`.
//  - kNormalises: whether queries get an RMS norm with `eps`, unless `skips_norm`.
//  - kMayRound: whether queries are ever rounded to one FP8 term.
//  - kHasUnusedRows: whether a last page may hold anything after its last token.
//  - kHasHoles: whether a unit of several tokens has keys, besides later ones, that a token does not see. hole() then
//    gives those.
//  - query_row().
template <typename Params>
struct Job {
    Params p;
    lt_kv_tiling tiling;
    KvPlan plan;
    Partials partials;
};

// What the QK warpgroup hands to the PV warpgroups for one page.
template <int kRows>
struct alignas(1024) Handover {
    uint8_t probabilities[kRows * LT_TILE_ROW_BYTES]; // [row][token] F16
    float rescale[kRows];                             // for the sums so far
    float normaliser[kRows];                          // with a segment's last page
    int must_rescale[4];                              // by the QK warp
};

// A precise query is the sum of two FP8 terms, which together hold all of BF16's bits.
template <typename Kind_, int kRows_, bool kPrecise_>
struct Shared {
    using Kind = Kind_;
    using Job = latent::Job<typename Kind::Params>;
    static constexpr int kRows = kRows_, kQueryTileBytes = kRows * LT_TILE_ROW_BYTES;
    static constexpr bool kPrecise = kPrecise_, kIsSmall = false;
    static constexpr int kRopeTile = kLatentDim / LT_TILE_ROW_BYTES, kRestTile = kRopeTile + 1;
    static constexpr int kQueryTiles = kRestTile + (kPrecise ? kRopeTile : 0),
                         kStageBytes = LT_ROUND_UP(kMlaPageBytes, 1024);
    static constexpr int kStages =
        (226 * 1024 - kQueryTiles * kQueryTileBytes - 2 * sizeof(Handover<kRows>)) / kStageBytes;

    // A wgmma reads 64 rows of each tile. With fewer it runs on into what follows, and those scores are dropped.
    alignas(1024) uint8_t query[kQueryTiles][kQueryTileBytes];
    uint8_t page[kStages][kStageBytes];
    Handover<kRows> handover[2];
    float to_log2[kMaxTileRows]; // from a row's raw scores to base-2 exponents
    Barrier full[kStages], empty[kStages], scored[2];

    __device__ static int query_offset(int row, int byte) {
        return byte / LT_TILE_ROW_BYTES * kQueryTileBytes + lt_plane_offset(row, byte % LT_TILE_ROW_BYTES);
    }
};

// Where a query's FP8 and BF16 channels are, and the angles for the latter if they are values too.
struct QueryRow {
    const bf16 *narrow, *rope;
    const float *angles;
};

struct KeyRange {
    int first, count;
};

// One query row across a warp: 16 latent and 2 rotated values a lane. Lanes past the narrow channels hold zeros.
struct Query {
    uint4 latent[2];
    uint32_t rope;
};

#if LT_HOPPER

struct Segment : KvSegment {
    using KvSegment::KvSegment;

    // The tile's rows are consecutive (token, head) pairs.
    template <typename Job>
    __device__ int first_pair(const Job &job) const {
        return unit.first_row * job.p.heads + blockIdx.x * job.tiling.tile_rows;
    }
    template <typename Job>
    __device__ int rows(const Job &job) const {
        return min(job.tiling.tile_rows, unit.tokens * job.p.heads - (int)blockIdx.x * job.tiling.tile_rows);
    }
};

__device__ __forceinline__ void copy_scale(uint32_t stage, int token, const char *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(stage + kMlaScaleOffset + token * 4), "l"(from)
                 : "memory");
}

// RoPE on a pair of BF16 values.
__device__ __forceinline__ float2 rotated_pair(uint32_t bits, float2 turn) {
    float2 pair = unpack_bf16(bits);
    return {pair.x * turn.x - pair.y * turn.y, pair.x * turn.y + pair.y * turn.x};
}

// Returns what the row's raw scores must be multiplied by. Its scale is a power of two, so that dividing loses nothing.
template <typename S>
__device__ __forceinline__ float stage_query(const typename S::Job &job, const Query &query, float2 rope, S &shared,
                                             int row) {
    constexpr int kNarrowDim = S::Kind::kNarrowDim;
    int lane = threadIdx.x % 32;
    uint8_t *to = shared.query[0] + S::query_offset(row, lane * 16);
    bool narrow = kNarrowDim == kLatentDim || lane < kNarrowDim / 16;
    Eight low = Eight::from_bf16(query.latent[0]), high = Eight::from_bf16(query.latent[1]);
    float factor = job.p.scale * kLog2e, largest;
    if constexpr (S::Kind::kNormalises) {
        // The length will do as a bound on the values: FP8 has exponents to spare.
        float squares = warp_sum(low.dot(low) + high.dot(high) + rope.x * rope.x + rope.y * rope.y);
        float inverse_rms = rsqrtf(squares * (1.0f / (kNarrowDim + kRopeDim)) + job.p.eps);
        factor *= job.p.skips_norm ? 1 : inverse_rms, largest = __fdividef(sqrtf(kNarrowDim + kRopeDim), inverse_rms);
    } else {
        largest = fmaxf(low.largest_magnitude(), high.largest_magnitude());
        largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
    }
    uint32_t exponent = (__float_as_uint(fmaxf(largest, 1e-4f) * (1 / 448.0f)) + 0x7FFFFF) & 0x7F800000;
    float inverse = __uint_as_float(0x7F000000 - exponent);
    low = low * inverse, high = high * inverse;
    uint2 a = low.to_fp8(), b = high.to_fp8();
    if (narrow)
        *reinterpret_cast<uint4 *>(to) = {a.x, a.y, b.x, b.y};
    if constexpr (S::kPrecise) {
        a = (low += Eight::from_fp8(a) * -1.0f).to_fp8(), b = (high += Eight::from_fp8(b) * -1.0f).to_fp8();
        *reinterpret_cast<uint4 *>(to + S::kRestTile * S::kQueryTileBytes) = {a.x, a.y, b.x, b.y};
    }
    *reinterpret_cast<uint32_t *>(shared.query[0] + S::query_offset(row, kNarrowDim + 4 * lane)) =
        pack_bf16(rope.x * inverse, rope.y * inverse);
    return __uint_as_float(exponent) * factor;
}

// Spare rows repeat the last one; their results are dropped.
template <typename S>
__device__ __forceinline__ void stage_queries(const typename S::Job &job, const Segment &segment, S &shared) {
    constexpr int kInFlight = 4;
    constexpr bool kRotates = S::Kind::kNarrowDim < kLatentDim;
    auto row_at = [&](int row) { return S::Kind::query_row(job, segment, min(row, segment.rows(job) - 1)); };
    auto turn_of = [&](int row) { return reinterpret_cast<const float2 *>(row_at(row).angles) + threadIdx.x % 32; };
    auto load = [&](int row) {
        QueryRow from = row_at(row);
        int lane = threadIdx.x % 32;
        auto own = reinterpret_cast<const uint4 *>(from.narrow) + 2 * lane;
        bool narrow = S::Kind::kNarrowDim == kLatentDim || lane < S::Kind::kNarrowDim / 16;
        return Query{{narrow ? own[0] : uint4{}, narrow ? own[1] : uint4{}},
                     reinterpret_cast<const uint32_t *>(from.rope)[lane]};
    };
    int first = threadIdx.x / 32 % 4 * kInFlight;
    Query query[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; i++)
        query[i] = load(first + i);
    float2 turn = kRotates ? *turn_of(first) : float2{}; // a round's rows are of one token
    sync_warpgroup(1);
#pragma unroll 1
    for (; first < S::kRows; first += 4 * kInFlight) {
        float2 next_turn = S::Kind::kHasHoles ? *turn_of(first + 4 * kInFlight) : turn;
#pragma unroll
        for (int i = 0; i < kInFlight; i++) {
            Query current = query[i];
            if (S::kRows > 4 * kInFlight) // the last round reads its own rows again, which saves a branch
                query[i] = load(min(first + 4 * kInFlight, first % (4 * kInFlight) + S::kRows - 4 * kInFlight) + i);
            float2 rope = kRotates ? rotated_pair(current.rope, turn) : unpack_bf16(current.rope);
            float factor = stage_query(job, current, rope, shared, first + i);
            if (threadIdx.x % 32 == 0)
                shared.to_log2[first + i] = factor;
        }
        turn = next_turn;
    }
    fence_proxy_async();
    sync_warpgroup(1);
}

// FP8 wgmmas accumulate with about 14 bits, so the terms come smallest first and the BF16 ones last.
template <typename S>
__device__ __forceinline__ void start_qk(float (&logit)[32], S &shared, int turn) {
    constexpr int kNarrowDim = S::Kind::kNarrowDim;
    SmemDescriptor queries(shared.query), keys(shared.page[turn % S::kStages]);
    shared.full[turn % S::kStages].wait(turn / S::kStages);
    if (S::Kind::kGathers)
        fence_proxy_async(); // gathered rows do not come through TMA
    wgmma_fence();
#pragma unroll
    for (int term = S::kPrecise; term >= 0; term--)
#pragma unroll
        for (int i = 0; i < kNarrowDim / 32; i++)
            wgmma_e4m3(logit, queries.at(term * S::kRestTile * S::kQueryTileBytes + S::query_offset(0, 32 * i)),
                       keys.at(lt_plane_offset(0, 32 * i)), i > 0 || term < S::kPrecise);
#pragma unroll
    for (int byte = kNarrowDim; byte < kNarrowDim + 2 * kRopeDim; byte += 32)
        wgmma_bf16(logit, queries.at(S::query_offset(0, byte)), keys.at(lt_plane_offset(0, byte)), true);
    wgmma_commit();
}

// What a row's sums must be multiplied by, and the base-2 logarithm of their weight. `sum` is that of its
// probabilities.
template <bool kSinks>
__device__ __forceinline__ float2 close_softmax(float sum, float reference, float sink) {
    float log_weight = reference + __log2f(sum);
    if (!kSinks)
        return {sum == 0 ? 0 : __fdividef(1, sum), log_weight};
    if (sum == 0 && sink == -INFINITY)
        return {0, -INFINITY};
    sink *= kLog2e;
    log_weight = fmaxf(log_weight, sink) + __log2f(1 + fast_exp2(-fabsf(log_weight - sink)));
    return {fast_exp2(reference - log_weight), log_weight};
}

// The running softmax of a QK thread's two rows. Entry 4 j + 2 r + c of a page's scores is token
// 8 j + 2 (lane % 4) + c of the thread's row r.
struct Softmax {
    // The reference follows the largest score only when that gains more than kSlack, so sums are rarely rescaled.
    static constexpr float kSlack = 3;
    // The PV wgmma takes probability * token scale in F16. The reference includes the page's largest scale, so that
    // those products peak between 2^kPeak and 2^(kPeak + kSlack) whatever the size of the latents. That leaves the
    // most room below for the many small probabilities of a long context. The factor cancels in the normalisation.
    static constexpr float kPeak = 12;

    float to_log2[2];
    float reference[2] = {-1e30f, -1e30f}, total[2] = {0, 0}, rescale[2] = {1, 1};

    // The base-2 logarithm of the page's largest token scale, rounded up. The whole warp calls it.
    __device__ __forceinline__ static float log2_of_scales(const uint8_t *page) {
        constexpr uint32_t kLeastScale = (127 - 32) << 23;
        uint2 two = reinterpret_cast<const uint2 *>(page + kMlaScaleOffset)[threadIdx.x % 32];
        return int(__reduce_max_sync(kAllLanes, max(max(two.x, two.y), kLeastScale)) >> 23) - 126;
    }

    // Turns scores into F16 probabilities times the tokens' scales.
    __device__ __forceinline__ void update(const float (&score)[32], const float2 *token_scales, float log2_scale,
                                           uint32_t (&weights)[16]) {
        float offset[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float largest[2] = {-INFINITY, -INFINITY};
#pragma unroll
            for (int j = 0; j < 8; j++)
                largest[j % 2] = fmaxf(largest[j % 2], fmaxf(score[4 * j + 2 * r], score[4 * j + 2 * r + 1]));
            float next = fmaf(warp_max<4>(fmaxf(largest[0], largest[1])), to_log2[r], log2_scale - kPeak);
            next = next > reference[r] + kSlack ? next : reference[r];
            rescale[r] = fast_exp2(reference[r] - next);
            reference[r] = next, offset[r] = -next, total[r] *= rescale[r];
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            float2 scale = token_scales[i / 2 * 4];
            float a = fast_exp2(fmaf(score[2 * i], to_log2[i % 2], offset[i % 2]));
            float b = fast_exp2(fmaf(score[2 * i + 1], to_log2[i % 2], offset[i % 2]));
            total[i % 2] += a + b;
            weights[i] = pack_f16(a * scale.x, b * scale.y);
        }
    }
};

// Rows past a sequence's end may hold NaN, which a probability of zero would not cancel.
__device__ __forceinline__ void clear_unused_rows(uint8_t *page, int used_tokens) {
    int thread = threadIdx.x % kWarpgroup;
    for (int token = used_tokens + thread / 32; token < LT_PAGE_TOKENS; token += 4)
        *reinterpret_cast<uint4 *>(page + lt_plane_offset(token, thread % 32 * 16)) = {};
    if (thread >= used_tokens && thread < LT_PAGE_TOKENS)
        reinterpret_cast<float *>(page + kMlaScaleOffset)[thread] = 0;
    fence_proxy_async();
    sync_warpgroup(1);
}

template <typename S>
__device__ __forceinline__ void run_qk(const typename S::Job &job, S &shared) {
    // The tensor cores start on the next page during this one's softmax.
    constexpr bool kLookAhead = !S::kPrecise;
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32 % 4, 0), lane = threadIdx.x % 32, row = 16 * warp + lane / 4;
    bool has_rows = S::kRows == kMaxTileRows || 16 * warp < S::kRows;
    Segment segment(job.plan);
    if (segment.exists() || blockIdx.y == 0) // idle blocks make room for later kernels, and one block's wait is enough
        pdl_wait();
    for (int turn = 0; segment.exists(); segment.advance(job.plan)) {
        stage_queries(job, segment, shared);
        Softmax softmax{{shared.to_log2[row], shared.to_log2[row + 8]}};
        KeyRange hole[2] = {};
        if constexpr (S::Kind::kHasHoles)
#pragma unroll
            for (int r = 0; r < 2; r++)
                hole[r] = S::Kind::hole(job.p, segment.unit, (row + 8 * r) / job.p.heads);
        float logit[32];
        auto take_page = [&](int at, bool last) {
            uint8_t *page = shared.page[turn % S::kStages];
            auto token_scales = reinterpret_cast<const float2 *>(page + kMlaScaleOffset) + lane % 4;
            float sink[2] = {-INFINITY, -INFINITY};
            if constexpr (S::Kind::kSinks)
#pragma unroll
                for (int r = 0; r < 2; r++)
                    if (last && segment.begin == 0)
                        sink[r] = job.p.sinks[(blockIdx.x * S::kRows + row + 8 * r) % job.p.heads];
            if (!kLookAhead)
                start_qk(logit, shared, turn);
            wgmma_wait<0>();
            pin(logit);
            int behind = segment.unit.position - at * LT_PAGE_TOKENS; // the first token's place in the page
            if (S::Kind::kHasUnusedRows && last && behind + segment.unit.tokens < LT_PAGE_TOKENS)
                clear_unused_rows(page, behind + segment.unit.tokens);
            float log2_scale = Softmax::log2_of_scales(page), score[32];
#pragma unroll
            for (int i = 0; i < 32; i++)
                score[i] = logit[i] * (i % 2 ? token_scales[i / 4 * 4].y : token_scales[i / 4 * 4].x);
            pin(score);
            if (kLookAhead && !last)
                start_qk(logit, shared, turn + 1);

            uint32_t weights[16];
            if (behind < LT_PAGE_TOKENS - 1) {
                int seen[2] = {behind + row / job.p.heads - 2 * (lane % 4),
                               behind + (row + 8) / job.p.heads - 2 * (lane % 4)};
#pragma unroll
                for (int i = 0; i < 32; i++)
                    score[i] = i / 4 * 8 + i % 2 <= seen[i / 2 % 2] ? score[i] : -INFINITY;
            }
            if constexpr (S::Kind::kHasHoles) {
                int from[2] = {hole[0].first - at * LT_PAGE_TOKENS, hole[1].first - at * LT_PAGE_TOKENS};
                if (__any_sync(kAllLanes, from[0] < LT_PAGE_TOKENS && from[1] + hole[1].count > 0)) {
#pragma unroll
                    for (int i = 0, r = 0; i < 32; i++, r = i / 2 % 2)
                        score[i] = unsigned(i / 4 * 8 + i % 2 + 2 * (lane % 4) - from[r]) < hole[r].count ? -INFINITY
                                                                                                          : score[i];
                }
            }
            if (has_rows)
                softmax.update(score, token_scales, log2_scale, weights);

            // The handover is free once the page of two turns ago is.
            if (turn >= 2)
                shared.empty[(turn - 2) % S::kStages].wait((turn - 2) / S::kStages);
            auto &handover = shared.handover[turn % 2];
            bool must_rescale = __any_sync(kAllLanes, softmax.rescale[0] != 1 || softmax.rescale[1] != 1);
            if (lane == 0)
                handover.must_rescale[warp] = must_rescale;
#pragma unroll
            for (int j = 0; j < 4 && has_rows; j++)
                stmatrix_x4(shared_address(handover.probabilities) +
                                lt_plane_offset(16 * warp + lane % 16, 32 * j + lane / 16 * 16),
                            weights[4 * j], weights[4 * j + 1], weights[4 * j + 2], weights[4 * j + 3]);
#pragma unroll
            for (int r = 0; r < 2 && has_rows; r++) {
                float2 closed =
                    last ? close_softmax<S::Kind::kSinks>(warp_sum<4>(softmax.total[r]), softmax.reference[r], sink[r])
                         : float2{};
                if (lane % 4)
                    continue;
                handover.rescale[row + 8 * r] = softmax.rescale[r];
                if (last)
                    handover.normaliser[row + 8 * r] = closed.x;
                if (last && segment.is_partial())
                    job.partials.log_weight[segment.first_partial(job.tiling) + row + 8 * r] = closed.y;
            }
            fence_proxy_async();
            shared.scored[turn++ % 2].arrive_warp();
        };
        if (kLookAhead)
            start_qk(logit, shared, turn);
#pragma unroll 1
        for (int at = segment.begin; at < segment.end - 1; at++)
            take_page(at, false);
        take_page(segment.end - 1, true);
    }
}

// A PV warp's four runs of 16 channels, for all rows: sum[m][4 j + 2 c + r] is channel 2 (lane / 4) + c of run m
// and row 8 j + 2 (lane % 4) + r. If the warpgroup has the BF16 channels, they are each warp's last run, so that all
// four warps do the same work. There the channel is lane / 4 + 8 c.
template <int kRows, bool kWide>
struct Sums {
    static constexpr int kFirstWide = kLatentDim - kRopeDim;
    float sum[4][kRows / 2];

    __device__ __forceinline__ static int first_channel(int m) {
        int warp = threadIdx.x / 32 % (kWide ? 4 : 8);
        return !kWide ? 64 * warp + 16 * m : m < 2 ? 256 + 32 * warp + 16 * m : 256 + 64 * m + 16 * warp;
    }

    __device__ __forceinline__ void scale_rows(const float *factors) {
#pragma unroll
        for (int j = 0; j < kRows / 8; j++) {
            float2 factor = reinterpret_cast<const float2 *>(factors)[4 * j + threadIdx.x % 4];
#pragma unroll
            for (int m = 0; m < 4; m++) {
                sum[m][4 * j] *= factor.x, sum[m][4 * j + 1] *= factor.y;
                sum[m][4 * j + 2] *= factor.x, sum[m][4 * j + 3] *= factor.y;
            }
        }
    }

    __device__ __forceinline__ void add_page(const uint8_t *page, const uint8_t *probabilities, bool add) {
        constexpr int kAhead = kRows == kMaxTileRows ? 2 : 4; // as many sets of fragments as the registers hold
        int lane = threadIdx.x % 32;
        auto address = [&](int byte) { return shared_address(page) + lt_plane_offset(lane % 16, byte); };
        uint32_t values = address(first_channel(0) + lane / 16 * 16);
        uint32_t third = address(first_channel(2)), wide = address(2 * first_channel(3) - kFirstWide + lane / 16 * 16);
        uint32_t fragments[kAhead][2][4];
        SmemDescriptor weights(probabilities);
#pragma unroll
        for (int step = 0; step < 8; step++) {
            int tokens = step / 2 * 16, m = step % 2 * 2;
            bool mixed = kWide && m == 2;
            uint32_t raw[4], raw_wide[4]; // two tokens each, of two channels and of one
            ldmatrix_x4_trans(raw, (mixed ? third : values ^ 16 * m) + tokens * LT_TILE_ROW_BYTES);
            if (mixed)
                ldmatrix_x4_trans(raw_wide, wide + tokens * LT_TILE_ROW_BYTES);
            if (step >= kAhead)
                wgmma_wait<kAhead - 1>();
            auto &fragment = fragments[step % kAhead];
#pragma unroll
            for (int i = 0; i < (mixed ? 2 : 4); i++) {
                uint32_t by_channel = __byte_perm(raw[i], 0, 0x3120);
                fragment[i / 2][i % 2 * 2] = e4m3_to_f16(by_channel);
                fragment[i / 2][i % 2 * 2 + 1] = e4m3_to_f16(by_channel >> 16);
            }
#pragma unroll
            for (int i = 0; i < 4 && mixed; i++)
                fragment[1][i % 2 * 2 + i / 2] = pack_f16(unpack_bf16(raw_wide[i]).x, unpack_bf16(raw_wide[i]).y);
            wgmma_fence();
            wgmma_f16(sum[m], fragment[0], weights.at(2 * tokens), add || tokens > 0);
            wgmma_f16(sum[m + 1], fragment[1], weights.at(2 * tokens), add || tokens > 0);
            wgmma_commit();
        }
        wgmma_wait<0>();
#pragma unroll
        for (int m = 0; m < 4; m++)
            pin(sum[m]);
    }

    // The first of the two channels of a run that this thread stores.
    __device__ __forceinline__ static int own_channel(int m) {
        int group = threadIdx.x % 32 / 4;
        return first_channel(m) + (kWide && m == 3 ? group + group % 2 * 7 : 2 * group);
    }

    // Neighbouring channels of the last run trade places first, so that a thread has both of a rotated pair.
    // angles_of(row) gives a row's.
    template <typename AnglesOf>
    __device__ __forceinline__ void rotate_back(AnglesOf angles_of) {
        bool odd = threadIdx.x / 4 % 2;
#pragma unroll
        for (int i = 0; i < kRows / 4; i++) {
            float2 turn = *reinterpret_cast<const float2 *>(angles_of(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2) +
                                                            own_channel(3) - kFirstWide);
            float &low = sum[3][i / 2 * 4 + i % 2], &high = sum[3][i / 2 * 4 + 2 + i % 2];
            float other = __shfl_xor_sync(kAllLanes, odd ? low : high, 4);
            float a = odd ? other : low, b = odd ? high : other;
            low = a * turn.x + b * turn.y, high = b * turn.x - a * turn.y;
        }
    }

    __device__ __forceinline__ void store(bf16 *out, int rows) const {
        int first = 2 * (threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < kRows / 4; i++) {
            int j = i / 2, r = i % 2;
#pragma unroll
            for (int m = 0; m < 4; m++) {
                auto to = reinterpret_cast<uint32_t *>(out + first * kLatentDim + own_channel(m));
                if (first + 8 * j + r < rows)
                    to[(8 * j + r) * (kLatentDim / 2)] = pack_bf16(sum[m][4 * j + r], sum[m][4 * j + 2 + r]);
            }
        }
    }
};

template <bool kWide, typename S>
__device__ __forceinline__ void run_pv(const typename S::Job &job, S &shared) {
    int turn = 0;
    Sums<S::kRows, kWide> sums;
    // Waiting for the QK warpgroup implies pdl_wait().
    for (Segment segment(job.plan); segment.exists(); segment.advance(job.plan)) {
        for (int at = segment.begin; at < segment.end; at++, turn++) {
            auto &handover = shared.handover[turn % 2];
            shared.scored[turn % 2].wait(turn / 2);
            int4 flags = *reinterpret_cast<const int4 *>(handover.must_rescale);
            if (at > segment.begin && (flags.x | flags.y | flags.z | flags.w))
                sums.scale_rows(handover.rescale);
            sums.add_page(shared.page[turn % S::kStages], handover.probabilities, at > segment.begin);
            if (at + 1 == segment.end)
                sums.scale_rows(handover.normaliser);
            shared.empty[turn % S::kStages].arrive_warp();
        }
        if constexpr (kWide)
            sums.rotate_back(
                [&](int row) { return S::Kind::query_row(job, segment, min(row, segment.rows(job) - 1)).angles; });
        bf16 *out = segment.is_partial()
                        ? job.partials.value + (size_t)segment.first_partial(job.tiling) * kLatentDim
                        : static_cast<bf16 *>(job.p.out) + (size_t)segment.first_pair(job) * kLatentDim;
        sums.store(out, segment.rows(job));
    }
}

#endif

// The producer has 32 registers. If it wants more, the compiler serialises the other warpgroups' wgmmas.
template <typename S>
__global__ __launch_bounds__(4 * kWarpgroup, 1) void attention_kernel(const __grid_constant__ typename S::Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<S *>(memory);
    pdl_trigger();
    constexpr int kProducers = S::Kind::kGathers ? kWarpgroup : 1;
    if (threadIdx.x < S::kStages)
        shared.full[threadIdx.x].init(kProducers), shared.empty[threadIdx.x].init(8);
    if (threadIdx.x < 2)
        shared.scored[threadIdx.x].init(4);
    fence_proxy_async();
    __syncthreads();
    // The shuffle tells the compiler that warps do not diverge here, which lets it use their uniform registers.
    int role = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
    if (role == 0) {
        setmaxnreg_dec<32>();
        if (S::Kind::kGathers || threadIdx.x == 0)
            S::Kind::fetch(job, shared);
    } else if (role == 1) {
        run_qk(job, shared);
    } else {
        setmaxnreg_inc<176>();
        constexpr bool kWide = S::Kind::kNarrowDim < kLatentDim;
        if (kWide && role == 3)
            run_pv<kWide>(job, shared);
        else
            run_pv<false>(job, shared);
    }
#endif
}

template <typename S>
void launch_variant(Context &ctx, const typename S::Job &job) {
    Shape shape{dim3(job.tiling.lanes, job.tiling.parts), 4 * kWarpgroup, sizeof(S)};
    launch(ctx, S::Kind::kName, attention_kernel<S>, shape, job);
}

template <typename Kind, int kRows>
void launch_rows(Context &ctx, const Job<typename Kind::Params> &job, bool precise) {
    if constexpr (Kind::kMayRound)
        if (!precise)
            return launch_variant<Shared<Kind, kRows, false>>(ctx, job);
    launch_variant<Shared<Kind, kRows, true>>(ctx, job);
}

} // namespace lt::latent
