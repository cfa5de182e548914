// The GEMV's epilogue warps, 16 threads for each token. They wait for the previous kernel and fetch x. While the
// consumers multiply they complete the norm before the GEMV, and then a thread finishes four neighbouring outputs of
// each tile.
#pragma once

#include "kernels/cuda/gemv/routes.cuh"

#if LT_HOPPER

namespace lt::gemv {

// With kMaySum and a round, the results go through an all-reduce before the norm that follows.
template <Mode kMode, bool kMaySum>
class Epilogue {
  public:
    __device__ __forceinline__ explicit Epilogue(const Job &j) : job(j), mailbox(j.round, sums_over_ranks()) {}

    // kRouterEach is as in route_token.
    template <int kRouterEach>
    __device__ __forceinline__ void run() {
        int warp = __shfl_sync(kAllLanes, (threadIdx.x - kFirstEpilogueThread) / 32, 0);
        if constexpr (kMode == Mode::kGateUp) {
            route_token<kRouterEach>(job, warp, [&] { request_input(0); });
            if (warp == job.tokens - 1 && blockIdx.x == job.blocks - 1)
                publish_routes(job);
            if (2 * warp >= job.tokens)
                return;
            complete_norm();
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
    float factor = 1, squares = 0;

    __device__ __forceinline__ bool sums_over_ranks() const {
        return kMaySum && job.round.ranks;
    }

    __device__ __forceinline__ void request_input(int matrix) const {
        const lt_linear_params &p = job.part[1].p;
        auto from = hoisted(static_cast<const bf16 *>(p.x) + matrix * p.x_matrix_stride + own_token * p.x_stride);
        uint32_t to = hoisted(shared_base() + job.x_at + own_token * job.x_row_bytes);
        Barrier &full = control(job).x_full;
        bool copies = place == 0 && own_token < job.x_copies;
        if (threadIdx.x == kFirstEpilogueThread)
            full.arrive_expect_tx(job.x_copies * job.x_copy_bytes);
        pdl_wait();
        if (copies)
            tma_load_1d(&at<char>(to), from, job.x_copy_bytes, full);
        __syncwarp();
    }

    __device__ __forceinline__ void complete_norm() {
        if (kMode == Mode::kDown || !job.norm_before.dim)
            return;

        // The blocks share the writing of the norm's own result.
        const SplitNorm &norm = job.norm_before;
        factor = norm.factor(token);
#pragma unroll 1
        for (int column = 8 * (16 * blockIdx.x + place); column < norm.dim && own_token == token;
             column += 128 * job.blocks)
            (Eight::load(norm.weighted + token * norm.stride + column) * factor)
                .store(static_cast<bf16 *>(norm.out) + token * norm.out_stride + column);
    }

    __device__ __forceinline__ static void add_lane(float (&value)[4], int step) {
#pragma unroll
        for (float &v : value)
            v += __shfl_xor_sync(kAllLanes, v, step);
    }

    // Thread `place` gets rows 4 (place % 4) and on of warp place / 4 along N, summed over the warps along K.
    __device__ __forceinline__ void collect(int warps_n, float (&value)[4]) {
        uint32_t sums = hoisted(shared_base() + job.sums_at + (token * kSumStride + 4 * place) * 4);
        control(job).summed.wait(tiles_done++);
        float4 a = at<float4>(sums), b = at<float4>(sums + 16 * sizeof(float4));
        value[0] = a.x + b.x, value[1] = a.y + b.y, value[2] = a.z + b.z, value[3] = a.w + b.w;
        if (kMode != Mode::kDown)
            control(job).collected.arrive_warp();
        if (warps_n < 4)
            add_lane(value, 8);
        if (warps_n < 2)
            add_lane(value, 4);
    }

    __device__ __forceinline__ static void store(bf16 *to, const float (&v)[4]) {
        *reinterpret_cast<uint2 *>(to) = {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3])};
    }

    // What the outputs need besides the sums is read first, and the first tile's weights even before the input.
    __device__ __forceinline__ void finish(int part_index, const Tile &tile, bool takes_input) {
        const Part &part = job.part[part_index];
        const lt_linear_params &p = part.p;
        const SplitNorm &norm = job.norm_after;
        bool gated = kMode == Mode::kGateUp || (kMode == Mode::kDense && p.gated);
        int row = gated ? place / 4 * 8 + place % 4 * 4 : 4 * place, column = tile.first_row + row;
        int columns_left = (p.weight.rows >> gated) - column;
        bool is_inside = row < part.tile_n && columns_left > 0 && !(gated && place & 2),
             exists = is_inside && own_token == token;
        bool is_normed =
            kMode != Mode::kGateUp && exists && (kMode == Mode::kDown || part_index == 0) && column < norm.dim;
        float bias[4] = {}, scale = 1, value[4];
        float4 norm_weight{}, residual{};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (kMode == Mode::kDense && p.bias && is_inside && i < columns_left)
                bias[i] = p.bias[column + i];
        if (is_normed)
            norm_weight = *reinterpret_cast<const float4 *>(norm.weight + column);
        if (takes_input)
            request_input(kMode == Mode::kDense ? tile.matrix : 0);
        float4 *residual_at = is_normed && norm.residual
                                  ? reinterpret_cast<float4 *>(norm.residual + token * norm.dim + column)
                                  : nullptr;
        if (residual_at)
            residual = *residual_at;
        if (takes_input)
            complete_norm();
        int out_row = token;
        if (kMode == Mode::kGateUp) {
            control(job).routed.wait(0);
            out_row = routes(job).slot[part_index * job.part[0].count + tile.matrix][token] - 1;
            exists &= out_row >= 0;
            scale = routes(job).weight[max(out_row, 0)];
        }
        int64_t offset =
            hoisted(out_row * p.out_stride + (kMode == Mode::kDense ? tile.matrix * p.out_matrix_stride : 0) + column);
        bf16 *out = static_cast<bf16 *>(p.out) + offset;
#pragma unroll 1
        for (int slot = 1; kMode == Mode::kDown && exists && slot < job.route.routing.top_k; slot++)
            store(out + slot * p.weight.rows, {});

        collect(part.warps_n, value);
#pragma unroll
        for (int i = 0; i < 4; i++)
            value[i] = fmaf(value[i], factor, bias[i]);
        if (gated) {
#pragma unroll
            for (float &v : value)
                v = swiglu(v, __shfl_xor_sync(kAllLanes, v, 2), p.weight.limit) * scale;
        }
        if (kMode == Mode::kDense && p.out_f32) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (exists && i < columns_left)
                    static_cast<float *>(p.out)[offset + i] = value[i];
        } else if (exists) {
            store(out, value);
        }
        uint2 pairs{pack_bf16(value[0], value[1]), pack_bf16(value[2], value[3])};
        if (sums_over_ranks())
            pairs = mailbox.sum_in_half_warps(pairs, Mailbox::word_of(column >> 3, column >> 2 & 1), is_inside);
        if (is_normed) {
            float2 low = unpack_bf16(pairs.x), high = unpack_bf16(pairs.y);
            float4 h{residual.x + low.x, residual.y + low.y, residual.z + high.x, residual.w + high.y}, w = norm_weight;
            constexpr float kLift = SplitNorm::kLift;
            store(norm.weighted + token * norm.stride + column,
                  {h.x * (w.x * kLift), h.y * (w.y * kLift), h.z * (w.z * kLift), h.w * (w.w * kLift)});
            if (residual_at)
                *residual_at = h;
            squares += h.x * h.x + h.y * h.y + h.z * h.z + h.w * h.w;
        }
        if ((kMode == Mode::kDown || kMaySum) && exists && job.combined)
            *reinterpret_cast<uint2 *>(job.combined + token * p.weight.rows + column) = pairs;
        if (kMode != Mode::kGateUp && norm.dim)
            if (float total = warp_sum<16>(squares); place == 0 && own_token == token)
                norm.squares[token * SplitNorm::kMostBlocks + blockIdx.x] = total;
    }
};

} // namespace lt::gemv

#endif
