// The GEMV's epilogue warps, 16 threads for each token. They wait for the previous kernel and fetch x. While the
// consumers multiply they complete the norm before the GEMV, and then a thread finishes four neighbouring outputs of
// each tile.
#pragma once

#include "kernels/cuda/gemm/sm90_dequant.cuh"
#include "kernels/cuda/gemv/routes.cuh"
#include "kernels/cuda/gemv/streams.cuh"

#if LT_HOPPER

namespace lt::gemv {

// With a round, the results go through an all-reduce before the norm that follows.
template <typename Variant>
class Epilogue {
    static constexpr Mode kMode = Variant::kMode;
    static constexpr bool kMaySum = Variant::kMaySum;

  public:
    __device__ __forceinline__ explicit Epilogue(const Job &j) : job(j), mailbox(j.round, sums_over_ranks()) {}

    __device__ __forceinline__ void run(int warp) {
        if constexpr (kMode == Mode::kGateUp) {
            route_token<Variant::kRouterEach>(job, warp);
            if (2 * warp >= job.tokens)
                return;
            complete_norm();
            control().weighed.wait(0);
        }
        if (kMode == Mode::kDown)
            return finish(1, {job.part[1], blockIdx.x}, true);
        unsigned index = blockIdx.x;
#pragma unroll 1
        for (int i = 0; i < 2; i++) {
            unsigned end = matrices_of<kMode>(job, i) * job.part[i].tiles;
#pragma unroll 1
            for (; index < end; index += job.blocks)
                finish(i, {job.part[i], index}, kMode == Mode::kDense && tiles_done == 0);
            index -= end;
        }
    }

  private:
    const Job &job;
    const Mailbox mailbox;
    int place = threadIdx.x % 16, own_token = (threadIdx.x - kFirstEpilogueThread) / 16;
    int token = min(own_token, job.tokens - 1), tiles_done = 0;
    float factor = kMode == Mode::kDown ? 1 / kHiddenLift : 1;

    __device__ __forceinline__ bool sums_over_ranks() const {
        return kMaySum && job.round.ranks;
    }

    __device__ __forceinline__ void complete_norm() {
        if (kMode != Mode::kDown && job.norm_before.dim)
            factor = job.norm_before.factor(token);
    }

    __device__ __forceinline__ static void add_lane(float (&value)[4], int step) {
#pragma unroll
        for (float &v : value)
            v += __shfl_xor_sync(kAllLanes, v, step);
    }

    // Thread `place` gets rows 4 (place % 4) and on of warp place / 4 along N, summed over the teams and along K.
    __device__ __forceinline__ void collect(int warp_shift, float (&value)[4]) {
        uint32_t sums = hoisted(shared_base() + job.sums_at + (token * kSumStride + 4 * place) * 4);
        control().summed.wait(tiles_done++);
        float4 of[kTeams];
#pragma unroll
        for (int team = 0; team < kTeams; team++)
            of[team] = team == 0 || team < job.teams ? at<float4>(sums + team * 16 * sizeof(float4)) : float4{};
        value[0] = of[0].x, value[1] = of[0].y, value[2] = of[0].z, value[3] = of[0].w;
#pragma unroll
        for (int team = 1; team < kTeams; team++)
            value[0] += of[team].x, value[1] += of[team].y, value[2] += of[team].z, value[3] += of[team].w;
        if (kMode != Mode::kDown)
            control().collected.arrive_warp();
        if (warp_shift < 2)
            add_lane(value, 8);
        if (warp_shift < 1)
            add_lane(value, 4);
    }

    __device__ __forceinline__ static void store(bf16 *to, const float (&v)[4]) {
        *reinterpret_cast<uint2 *>(to) = {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3])};
    }

    // What the outputs need besides the sums is read first, and the first tile's weights even before the input.
    __device__ __forceinline__ void finish(int part_index, const Tile &tile, bool takes_input) {
        const Part &part = job.part[part_index];
        const SplitNorm &norm = job.norm_after;
        bool gated = kMode == Mode::kGateUp || (kMode == Mode::kDense && part.gated);
        int row = gated ? place / 4 * 8 + place % 4 * 4 : 4 * place, column = tile.first_row + row;
        int columns_left = (part.rows >> gated) - column;
        bool is_inside = row < part.tile_n && columns_left > 0 && !(gated && place & 2),
             exists = is_inside && own_token == token;
        bool has_norm = kMode != Mode::kGateUp && takes_input && blockIdx.x < norm.parts;
        bool is_normed = has_norm && exists && column < norm.dim;
        bool updates_streams = kMode != Mode::kGateUp && Variant::kMayMix && job.streams.dim;
        float bias[4] = {}, scale = 1, value[4];
        // A norm and the streams never both follow, so what each needs shares registers.
        float4 kept[LT_STREAMS] = {}, &norm_weight = kept[0], &residual = kept[1];
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (kMode == Mode::kDense && part.bias && is_inside && i < columns_left)
                bias[i] = part.bias[column + i];
        if (is_normed)
            norm_weight = *reinterpret_cast<const float4 *>(norm.weight + column);
        if (takes_input)
            request_input(job, kMode == Mode::kDense ? tile.matrix : 0, place == 0 ? own_token : kTokens);
        float4 *residual_at = is_normed && norm.residual
                                  ? reinterpret_cast<float4 *>(norm.residual + token * norm.dim + column)
                                  : nullptr;
        if (residual_at)
            residual = *residual_at;
        NextStreams streams(kept);
        if (takes_input)
            complete_norm();
        if (updates_streams)
            streams.carry(job, token, column, exists);
        int out_row = token;
        if (kMode == Mode::kGateUp) {
            out_row = routes(job).slot[part_index * job.part[0].matrices + tile.matrix][token] - 1;
            exists &= out_row >= 0;
            scale = routes(job).weight[max(out_row, 0)] * kHiddenLift;
        }
        int offset = hoisted(out_row * part.out_stride +
                             (kMode == Mode::kDense ? tile.matrix * part.out_matrix_stride : 0) + column);
        bf16 *out = static_cast<bf16 *>(part.out) + offset;

        collect(part.warp_shift, value);
#pragma unroll
        for (int i = 0; i < 4; i++)
            value[i] = fmaf(value[i], factor, bias[i]);
        if (gated) {
#pragma unroll
            for (float &v : value)
                v = swiglu(v, __shfl_xor_sync(kAllLanes, v, 2), part.limit) * scale;
        }
        if (kMode == Mode::kDense && part.out_f32) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (exists && i < columns_left)
                    static_cast<float *>(part.out)[offset + i] = value[i];
        } else if (exists) {
            store(out, value);
        }
        uint2 pairs{pack_bf16(value[0], value[1]), pack_bf16(value[2], value[3])};
        if (sums_over_ranks()) {
            int element = token * part.rows + column;
            pairs = mailbox.sum_in_half_warps(pairs, Mailbox::word_of(element >> 3, element >> 2 & 1),
                                              job.tokens == 1 ? is_inside : exists, job.tokens == 1);
        }
        float2 low = unpack_bf16(pairs.x), high = unpack_bf16(pairs.y);
        if (updates_streams) {
            streams.finish(job, token, row, column, exists, {low.x, low.y, high.x, high.y});
        } else if (has_norm) {
            constexpr float kLift = SplitNorm::kLift;
            float4 h{residual.x + low.x, residual.y + low.y, residual.z + high.x, residual.w + high.y}, w = norm_weight;
            if (is_normed)
                store(norm.weighted + token * norm.stride + column,
                      {h.x * (w.x * kLift), h.y * (w.y * kLift), h.z * (w.z * kLift), h.w * (w.w * kLift)});
            if (residual_at)
                *residual_at = h;
            float squares = warp_sum<16>(is_normed ? h.x * h.x + h.y * h.y + h.z * h.z + h.w * h.w : 0);
            if (own_token == token)
                norm.squares[token].of[blockIdx.x] = squares;
        }
        if ((kMode == Mode::kDown || kMaySum) && exists && job.combined)
            *reinterpret_cast<uint2 *>(job.combined + token * part.rows + column) = pairs;
    }
};

} // namespace lt::gemv

#endif
