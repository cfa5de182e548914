// Prefill attention on mma.sync in which each query token gathers its own FP8 keys, as in FlashMLA's sparse prefill:
// MLA, sparse or dense, and DeepSeek-V4's MQA. Sixteen heads fill the instruction's M, where they would waste three
// quarters of a wgmma, so sm90 takes it too for a tensor-parallel rank of V4.
//
// A block is two warps on one token and 16 heads, and walks the keys 16 at a time through a cp.async pipeline. Each
// warp keeps half of the channels' queries and accumulators in registers, and the two add up their partial scores
// through shared memory. Keys stay FP8 there and become F16 in registers, once as K and once, transposed, as V.
#pragma once

#include "kernels/cuda/attention/dequant.cuh"
#include "kernels/cuda/attention/mla/layout.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt::sparse_prefill {

constexpr int kHeads = 16, kStepKeys = 16, kStages = 4, kThreads = 64;

// A Kind describes one token's work, and lies in shared memory. It has:
//  - Params, with `batch`, `heads`, `scale` and `out`; a constructor from those and the row, for a whole warp;
//    and `keys`, which is 0 if another kernel takes the row.
//  - kFp8Dim: the FP8 channels of a key, which kRopeDim BF16 ones and a scale follow.
//  - kV4: whether queries are normalised and rotated here, the softmax has sinks, and the BF16 channels are values too.
//  - list_entry(), which locate() needs the value of to give a key's place; copy(), for eight lanes to copy the key.
//  - fp8_query() and rope_query(), the two parts of a head's query.
template <typename Kind>
struct Shared {
    static constexpr int kScaleByte = Kind::kFp8Dim + 2 * kRopeDim;
    static constexpr int kKeyBytes = kScaleByte + 16; // an odd multiple of 16, so that ldmatrix has no bank conflicts

    alignas(16) uint8_t keys[kStages][kStepKeys][kKeyBytes];
    float4 scores[2][2][2][32]; // [step % 2][warp][8 keys][lane]
    int found[kThreads];
    Kind kind;
};

// A warp copies eight keys of each step. Its lanes find those of four steps at a time, and look up the next four's.
template <typename Kind>
struct Gatherer {
    typename Kind::Place place;

    // Past the end, the last key repeats.
    __device__ __forceinline__ static int own_key(const Kind &kind, int step) {
        return min((step + threadIdx.x % 32 / 8) * kStepKeys + threadIdx.x / 32 * 8 + threadIdx.x % 8, kind.keys - 1);
    }

    __device__ __forceinline__ void start(const typename Kind::Params &p, Shared<Kind> &shared, const Kind &kind,
                                          int step, int steps) {
        if (step < steps && step % 4 == 0) {
            place = kind.locate(p, own_key(kind, step), shared.found[threadIdx.x]);
            cp_async_4(shared.found + threadIdx.x, kind.list_entry(own_key(kind, step + 4)));
        }
#pragma unroll
        for (int i = 0; i < 2 && step < steps; i++) {
            int key = 4 * i + threadIdx.x % 32 / 8;
            Kind::copy(p, __shfl_sync(kAllLanes, place, step % 4 * 8 + key),
                       shared.keys[step % kStages][threadIdx.x / 32 * 8 + key], threadIdx.x % 8);
        }
        cp_async_commit();
    }
};

// A warp's half of the queries, as A fragments. A thread has the heads lane / 4 + 8 r. Within 16 FP8 channels its four
// are neighbours, because ldmatrix hands out the keys' bytes that way.
template <typename Kind>
struct Queries {
    static constexpr int kRuns = Kind::kFp8Dim / 2 / 16, kRopeRuns = kRopeDim / 2 / 16;
    uint32_t fp8[kRuns][4], rope[kRopeRuns][4];
    float to_log2[2]; // from a head's raw scores to base-2 exponents

    __device__ __forceinline__ static int rope_channel(int i, int high) {
        return threadIdx.x / 32 * (kRopeDim / 2) + 16 * i + 8 * high + threadIdx.x % 4 * 2;
    }

    // Leaves them in BF16, and returns each head's sum of squares over this warp's channels.
    __device__ __forceinline__ float2 load(const typename Kind::Params &p, int row, int first_head) {
        float squares[2] = {};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int head = min(first_head + threadIdx.x % 32 / 4 + 8 * r, p.heads - 1);
            const bf16 *from = Kind::fp8_query(p, row, head) + threadIdx.x / 32 * kRuns * 16 + threadIdx.x % 4 * 4;
#pragma unroll
            for (int i = 0; i < kRuns; i++) {
                uint2 four = *reinterpret_cast<const uint2 *>(from + 16 * i);
                fp8[i][r] = four.x, fp8[i][r + 2] = four.y;
            }
#pragma unroll
            for (int i = 0; i < 2 * kRopeRuns; i++)
                rope[i / 2][r + i % 2 * 2] =
                    *reinterpret_cast<const uint32_t *>(Kind::rope_query(p, row, head) + rope_channel(i / 2, i % 2));
        }
#pragma unroll
        for (int i = 0; i < 4 * (kRuns + kRopeRuns); i++) {
            float2 pair = unpack_bf16(i < 4 * kRuns ? fp8[i / 4][i % 4] : rope[i / 4 - kRuns][i % 4]);
            squares[i % 2] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[i % 2]));
        }
        return {warp_sum<4>(squares[0]), warp_sum<4>(squares[1])};
    }

    // A power of two brings each head's length to just under F16's limit, so converting it loses nothing that counts.
    __device__ __forceinline__ void convert(const typename Kind::Params &p, int row, float2 squares) {
        float up[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float own = r ? squares.y : squares.x, down = raise_to_power_of_two(sqrtf(fmaxf(own, 1e-30f)) * 0x1p-15f);
            up[r] = __frcp_rn(down), to_log2[r] = down * p.scale * kLog2e;
            if constexpr (Kind::kV4)
                to_log2[r] *= p.skips_norm ? 1 : rsqrtf(own * (1.0f / kLatentDim) + p.eps);
        }
#pragma unroll
        for (int i = 0; i < 4 * kRuns; i++) {
            float2 pair = unpack_bf16(fp8[i / 4][i % 4]);
            fp8[i / 4][i % 4] = pack_f16(pair.x * up[i % 2], pair.y * up[i % 2]);
        }
#pragma unroll
        for (int i = 0; i < 4 * kRopeRuns; i++) {
            float2 pair = unpack_bf16(rope[i / 4][i % 4]);
            if constexpr (Kind::kV4) {
                float2 turn =
                    *reinterpret_cast<const float2 *>(p.angles + row * kRopeDim + rope_channel(i / 4, i / 2 % 2));
                pair = {pair.x * turn.x - pair.y * turn.y, pair.x * turn.y + pair.y * turn.x};
            }
            rope[i / 4][i % 4] = pack_bf16(pair.x * up[i % 2], pair.y * up[i % 2]);
        }
    }

    // score[n][2 r + c] is head r with key 8 n + 2 (lane % 4) + c. The addresses are the lane's, for ldmatrix.
    __device__ __forceinline__ void multiply(uint32_t fp8_keys, uint32_t rope_keys, float (&score)[2][4]) const {
        float part[2][2][4] = {}; // two chains of dependent instructions for each eight keys
#pragma unroll
        for (int i = 0; i < kRuns; i += 2) {
            uint32_t raw[4];
            ldmatrix_x4(raw, fp8_keys + 16 * i);
#pragma unroll
            for (int j = 0; j < 4; j++)
                mma_f16(part[j / 2][j % 2], fp8[i + j / 2], e4m3_to_f16(raw[j]), e4m3_to_f16(raw[j] >> 16));
        }
#pragma unroll
        for (int i = 0; i < kRopeRuns; i++) {
            uint32_t raw[4];
            ldmatrix_x4(raw, rope_keys + 32 * i);
            mma_bf16(part[i][0], rope[i], raw[0], raw[2]), mma_bf16(part[i][1], rope[i], raw[1], raw[3]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            score[i / 4][i % 4] = part[0][i / 4][i % 4] + part[1][i / 4][i % 4];
    }
};

// The online softmax, and a warp's half of the weighted sums.
template <typename Kind>
struct Accumulator {
    using Q = Queries<Kind>;
    // PV takes probability * key scale in F16. The reference keeps the largest of those between 2^kPeak and
    // 2^(kPeak + kSlack), whatever the size of the keys, and so rarely has to move.
    static constexpr float kPeak = 12, kSlack = 3;

    float fp8[Q::kRuns][2][4] = {};       // of 16 channels, the even and the odd ones
    float rope[2 * Q::kRopeRuns][4] = {}; // only in V4
    float reference[2] = {-1e30f, -1e30f}, total[2] = {};

    __device__ __forceinline__ void rescale(const float (&peak)[2]) {
        float factor[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float next = fmaxf(warp_max<4>(peak[r]) - kPeak, reference[r]);
            factor[r] = fast_exp2(reference[r] - next), reference[r] = next, total[r] *= factor[r];
        }
#pragma unroll
        for (int i = 0; i < 8 * Q::kRuns; i++)
            fp8[i / 8][i / 4 % 2][i % 4] *= factor[i / 2 % 2];
#pragma unroll
        for (int i = 0; Kind::kV4 && i < 8 * Q::kRopeRuns; i++)
            rope[i / 4][i % 4] *= factor[i / 2 % 2];
    }

    // Turns raw scores into probabilities times their keys' scales. `scales` is that of the thread's first key, and
    // `live` counts from there.
    __device__ __forceinline__ void softmax(float (&score)[2][4], const float (&to_log2)[2], const uint8_t *scales,
                                            int live) {
        float scale[4], peak[2] = {-INFINITY, -INFINITY};
#pragma unroll
        for (int k = 0; k < 4; k++) {
            int key = k / 2 * 8 + k % 2;
            scale[k] = *reinterpret_cast<const float *>(scales + key * Shared<Kind>::kKeyBytes);
            float log_scale = __log2f(scale[k]);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float &value = score[k / 2][2 * r + k % 2];
                value = key < live ? value * scale[k] * to_log2[r] : -INFINITY;
                peak[r] = fmaxf(peak[r], value + log_scale);
            }
        }
        if (__any_sync(kAllLanes, fmaxf(peak[0] - reference[0], peak[1] - reference[1]) > kPeak + kSlack))
            rescale(peak);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float &value = score[i / 4][i % 4];
            value = fast_exp2(value - reference[i / 2 % 2]);
            total[i / 2 % 2] += value;
            value *= scale[i / 4 * 2 + i % 2];
        }
    }

    __device__ __forceinline__ void add_values(const float (&w)[2][4], uint32_t fp8_keys, uint32_t rope_keys) {
        uint32_t a[4], raw[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = pack_f16(w[i / 2][i % 2 * 2], w[i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int i = 0; i < Q::kRuns; i++) {
            if (i % 2 == 0)
                ldmatrix_x4_trans(raw, fp8_keys + 16 * i); // each word is two channels of two keys
            uint32_t low = __byte_perm(raw[i % 2 * 2], 0, 0x3120), high = __byte_perm(raw[i % 2 * 2 + 1], 0, 0x3120);
            mma_f16(fp8[i][0], a, e4m3_to_f16(low), e4m3_to_f16(high));
            mma_f16(fp8[i][1], a, e4m3_to_f16(low >> 16), e4m3_to_f16(high >> 16));
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = pack_bf16(w[i / 2][i % 2 * 2], w[i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int i = 0; Kind::kV4 && i < Q::kRopeRuns; i++) {
            ldmatrix_x4_trans(raw, rope_keys + 32 * i);
            mma_bf16(rope[2 * i], a, raw[0], raw[1]), mma_bf16(rope[2 * i + 1], a, raw[2], raw[3]);
        }
    }

    __device__ __forceinline__ void store(const typename Kind::Params &p, int row, int first_head) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int head = first_head + threadIdx.x % 32 / 4 + 8 * r;
            float sum = warp_sum<4>(total[r]);
            if constexpr (Kind::kV4)
                sum += exp2f(p.sinks[min(head, p.heads - 1)] * kLog2e - reference[r]);
            if (head >= p.heads)
                continue;
            float inverse = 1 / sum;
            bf16 *out = static_cast<bf16 *>(p.out) + ((size_t)row * p.heads + head) * kLatentDim;
#pragma unroll
            for (int i = 0; i < Q::kRuns; i++) {
                auto pair = [&](int c) {
                    return pack_bf16(fp8[i][0][2 * r + c] * inverse, fp8[i][1][2 * r + c] * inverse);
                };
                *reinterpret_cast<uint2 *>(out + (threadIdx.x / 32 * Q::kRuns + i) * 16 +
                                           threadIdx.x % 4 * 4) = {pair(0), pair(1)};
            }
            if constexpr (Kind::kV4) {
#pragma unroll
                for (int i = 0; i < 2 * Q::kRopeRuns; i++) {
                    int channel = Q::rope_channel(i / 2, i % 2);
                    float2 turn = *reinterpret_cast<const float2 *>(p.angles + row * kRopeDim + channel);
                    float a = rope[i][2 * r] * inverse, b = rope[i][2 * r + 1] * inverse;
                    *reinterpret_cast<uint32_t *>(out + Kind::kFp8Dim + channel) =
                        pack_bf16(a * turn.x + b * turn.y, b * turn.x - a * turn.y);
                }
            }
        }
    }
};

template <typename Kind>
__global__ __launch_bounds__(kThreads, 4) void sparse_prefill_kernel(const __grid_constant__ typename Kind::Params p) {
    using S = Shared<Kind>;
    extern __shared__ uint4 memory[];
    S &shared = *reinterpret_cast<S *>(memory);
    pdl_trigger_and_wait();
    int tiles = LT_CEIL_DIV(p.heads, kHeads), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    int row = p.batch.rows - 1 - blockIdx.x / tiles, first_head = blockIdx.x % tiles * kHeads; // late rows see the most
    if (p.batch.cache_row[row] < 0)
        return;

    const Kind kind(p, row);
    int keys = kind.keys, steps = LT_CEIL_DIV(keys, kStepKeys);
    if (keys == 0)
        return;
    Gatherer<Kind> gatherer;
    int found = *kind.list_entry(gatherer.own_key(kind, 0));
    Queries<Kind> queries;
    float2 squares = queries.load(p, row, first_head);
    shared.found[threadIdx.x] = found;
#pragma unroll
    for (int step = 0; step < kStages - 1; step++)
        gatherer.start(p, shared, kind, step, steps);
    if (threadIdx.x == 0)
        shared.kind = kind; // the mainloop has no registers for it
    shared.scores[1][warp][0][lane] = {squares.x, squares.y};
    cp_async_wait<kStages - 2>();
    __syncthreads();
    float4 other = shared.scores[1][!warp][0][lane];
    queries.convert(p, row, {squares.x + other.x, squares.y + other.y});

    // One barrier a step exchanges the scores, publishes the next step's keys and frees the last step's.
    Accumulator<Kind> accumulator;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        auto &stage = shared.keys[step % kStages];
        uint32_t own = shared_address(stage[lane % 16]) + lane / 16 * 16;
        uint32_t fp8_keys = own + warp * (Kind::kFp8Dim / 2), rope_keys = own + Kind::kFp8Dim + warp * kRopeDim;
        float score[2][4];
        queries.multiply(fp8_keys, rope_keys, score);
#pragma unroll
        for (int n = 0; n < 2; n++)
            shared.scores[step % 2][warp][n][lane] = {score[n][0], score[n][1], score[n][2], score[n][3]};
        cp_async_wait<kStages - 3>();
        __syncthreads();
#pragma unroll
        for (int n = 0; n < 2; n++) {
            other = shared.scores[step % 2][!warp][n][lane];
            score[n][0] += other.x, score[n][1] += other.y, score[n][2] += other.z, score[n][3] += other.w;
        }
        gatherer.start(p, shared, shared.kind, step + kStages - 1, steps);
        accumulator.softmax(score, queries.to_log2, stage[lane % 4 * 2] + S::kScaleByte,
                            keys - step * kStepKeys - lane % 4 * 2);
        accumulator.add_values(score, fp8_keys, rope_keys);
    }
    accumulator.store(p, row, first_head);
}

template <typename Kind>
void attend(Context &ctx, const char *name, const typename Kind::Params &p) {
    launch(ctx, name, sparse_prefill_kernel<Kind>,
           {dim3(p.batch.rows * LT_CEIL_DIV(p.heads, kHeads)), kThreads, sizeof(Shared<Kind>)}, p);
}

} // namespace lt::sparse_prefill
