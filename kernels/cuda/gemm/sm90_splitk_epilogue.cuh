// The split-K GEMM's reduction over its cluster, and its epilogue with both halves of a SplitNorm.
//
// A tile's sums are cut into groups of eight tokens by 32 rows of each half, which are dealt to the cluster's blocks in
// turn. They arrive in the owner's shared memory as [group][split][sender's warp][sender's lane]. There a warp
// takes a pair of tokens, and a lane a row.
#pragma once

#include "kernels/cuda/gemm/sm90_splitk_job.cuh"
#include "kernels/cuda/ptx/sm90_cluster.cuh"

namespace lt::splitk {

constexpr int kGroupSums = 4 * 32, kGroupBytes = kGroupSums * sizeof(float4);

constexpr int inbox_bytes(int tokens, int splits) {
    return LT_ROUND_UP(tokens / 4, splits) * kGroupBytes;
}

#if LT_HOPPER

// The compiler would branch around each store.
__device__ __forceinline__ void store_if(bool wanted, float *to, float value) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.f32 [%1], %2;\n}" ::"r"(int{wanted}), "l"(to),
                 "f"(value));
}

__device__ __forceinline__ void store_if(bool wanted, bf16 *to, float value) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.b16 [%1], %2;\n}" ::"r"(int{wanted}), "l"(to),
                 "h"(uint16_t(pack_bf16(value, 0))));
}

// Each token's factor for the norm before the GEMM. All consumer threads call it after pdl_wait().
template <int kTokens>
__device__ __forceinline__ void complete_norm(const Job &job, const Work &work, Control &control) {
    constexpr int kLanes = 32 * kWarps / kTokens;
    const SplitNorm &norm = job.fused.norm_before;
    int own = threadIdx.x / kLanes;
    control.factor[own] = norm.dim ? norm.factor<kLanes>(min(work.first_token + own, job.rows() - 1)) : 1;
}

// Where a lane's sums go among those of its warpgroup. Eight neighbouring lanes fill one line, without which they
// would travel much slower, and the order within it avoids bank conflicts in the reader.
__device__ __forceinline__ int place_of(int thread) {
    return thread ^ thread % 32 / 8;
}

// Sends a thread's sums, as the mainloop leaves them, to their owners.
template <int kTokens>
__device__ __forceinline__ void send_sums(const Job &job, Control &control, uint8_t *inbox,
                                          const float (&sum)[kTokens / 2]) {
    int thread = fresh_thread_index(), first = thread / 128; // a warpgroup has the rows of one group
    float4 *own = reinterpret_cast<float4 *>(inbox) + kGroupSums * blockIdx.x + place_of(thread % 128);
    auto four = [&](int n) { return float4{sum[4 * n], sum[4 * n + 1], sum[4 * n + 2], sum[4 * n + 3]}; };
    if (job.inbox_at == 0)
        control.drained.arrive_warp_in_cluster(job.splits), control.drained.wait(0);
    if (job.splits == 1) {
#pragma unroll
        for (int n = 0; n < kTokens / 8; n++)
            own[kGroupSums * (2 * n + first)] = four(n);
        return control.reduced.arrive_warp();
    }
#pragma unroll
    for (int n = 0; n < kTokens / 8; n++) {
        int group = 2 * n + first, round = job.over_splits(group) * job.splits;
        st_async(map_shared_rank(own + kGroupSums * round, group - round), four(n),
                 map_shared_rank(&control.reduced, group - round));
    }
    int bytes = job.over_splits(kTokens / 4 - blockIdx.x + job.splits - 1) * job.splits * kGroupBytes;
    __syncwarp();
    if (threadIdx.x % 32 == 0)
        control.reduced.arrive_expect_tx(bytes / kWarps);
}

// A thread's outputs: one column in each half of the tile, for a pair of tokens in every other group
// of the block's. Its four values for a pair are [half][token], as in the sums.
class Epilogue {
  public:
    // Reads only weights, so that it can come before the input is there. `row` counts within a group.
    __device__ __forceinline__ Epilogue(const Job &job, const Work &work, int tile_tokens, int row) {
        const lt_linear_params &p = work.operand.p;
        const SplitNorm &norm = job.fused.norm_after;
        int group = blockIdx.x + threadIdx.x / 128 * job.splits, end = min(p.rows, work.first_token + tile_tokens);
        token = work.first_token + group / 2 * 8 + threadIdx.x / 32 % 4 * 2;
        column = work.first_row(0) + group % 2 * 32 + row;
        left = end - token;
        int64_t at = work.matrix * p.out_matrix_stride + token * p.out_stride + column;
        out = hoisted(static_cast<char *>(p.out) + at * (p.out_f32 ? sizeof(float) : sizeof(bf16)));
        int norm_dim = work.index == 0 ? norm.dim : 0;
        flags = (p.gated ? kGated : 0) | (p.out_f32 ? kF32 : 0) | (work.first_row(0) < norm_dim ? kHasNorm : 0);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int own = column + h * kHalfRows;
            bool is_stored = own < p.weight.rows >> p.gated && !(h && p.gated), is_normed = own < norm_dim;
            flags |= (is_stored ? kStored << h : 0) | (is_normed ? kNormed << h : 0);
            bias[h] = hoisted(p.bias && is_stored && left > 0 ? p.bias[own] : 0);
            norm_weight[h] = hoisted(is_normed && left > 0 ? norm.weight[own] : 0);
        }
        flags = hoisted(flags | (max(left, 0) << kLeftShift));
    }

    // Draws the residual into L1. It must follow pdl_wait().
    __device__ __forceinline__ void prefetch(const Job &job) const {
        const SplitNorm &norm = job.fused.norm_after;
        int lane = threadIdx.x % 32, later = lane / 4 * 8 * job.splits + lane % 2, half = lane / 2 % 2;
        if (norm.residual && later < left && flags & kNormed << half)
            prefetch_l1(norm.residual + ((token + later) * norm.dim + column + half * kHalfRows));
    }

    template <int kTokens>
    __device__ __forceinline__ void run(const Job &job, Control &control, const uint8_t *inbox) {
        const SplitNorm &norm = job.fused.norm_after;
        const lt_linear_params &p = job.operand[int(blockIdx.y) >= job.operand[0].tiles].p;
        float limit = p.weight.limit;
        int stride = p.out_stride, step = 8 * job.splits, thread = fresh_thread_index();
        auto from = reinterpret_cast<const float4 *>(inbox) + thread / 128 * job.splits * kGroupSums +
                    place_of(thread % 32 * 4 + thread / 32 % 4);
        int kind = __shfl_sync(kAllLanes, flags, 0); // the shuffle tells the compiler that no branch below diverges
        left = kind >> kLeftShift;
        if (left <= 0) // the block must outlast the sums that are sent to it
            control.reduced.wait(0);
#pragma unroll 1
        for (; left > 0; left -= step, token += step, from += 2 * job.splits * kGroupSums) {
            float residual[4] = {}, value[4];
            if (norm.residual) {
                const float *first = norm.residual + (token * norm.dim + column), *rows[2] = {first, first + norm.dim};
#pragma unroll
                for (int i = 0; i < 4; i++)
                    residual[i] = has(kNormed, i) ? rows[i % 2][i / 2 * kHalfRows] : 0;
            }
            collect(job, control, from, token % kTokens, value);
            if (kind & kGated)
                value[0] = swiglu(value[0], value[2], limit), value[1] = swiglu(value[1], value[3], limit);
            if (kind & kF32)
                store(kStored, reinterpret_cast<float *>(out), stride, value), out += step * stride * sizeof(float);
            else
                store(kStored, reinterpret_cast<bf16 *>(out), stride, value), out += step * stride * sizeof(bf16);
            if (kind & kHasNorm)
                start_norm(norm, residual, value);
        }
    }

  private:
    enum { kStored = 1, kNormed = 4, kGated = 16, kF32 = 32, kHasNorm = 64 }; // the first two have a bit for each half
    static constexpr int kLeftShift = 7; // `left` waits there too, since the mainloop has no register to spare

    char *out;
    int flags, token, column, left; // `left` counts the tile's tokens from `token` on
    float bias[2], norm_weight[2];

    __device__ __forceinline__ bool has(int flag, int i) const {
        return flags & flag << i / 2 && i % 2 < left;
    }

    template <typename T>
    __device__ __forceinline__ void store(int flag, T *to, int to_stride, const float (&value)[4]) const {
        T *rows[2] = {to, to + to_stride};
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_if(has(flag, i), rows[i % 2] + i / 2 * kHalfRows, value[i]);
    }

    __device__ __forceinline__ void collect(const Job &job, Control &control, const float4 *from, int in_tile,
                                            float (&value)[4]) const {
        control.reduced.wait(0);
        float2 factor = reinterpret_cast<const float2 *>(control.factor)[in_tile / 2];
        float4 total{};
#pragma unroll
        for (int first = 0; first < kMaxSplits; first += 4) {
            if (first > 0 && first >= job.splits)
                break;
            float4 parts[4] = {};
#pragma unroll
            for (int s = 0; s < 4; s++)
                if (s == 0 || first + s < job.splits)
                    parts[s] = from[kGroupSums * (first + s)];
#pragma unroll
            for (float4 more : parts)
                total.x += more.x, total.y += more.y, total.z += more.z, total.w += more.w;
        }
        value[0] = fmaf(total.x, factor.x, bias[0]), value[1] = fmaf(total.y, factor.y, bias[0]);
        value[2] = fmaf(total.z, factor.x, bias[1]), value[3] = fmaf(total.w, factor.y, bias[1]);
    }

    __device__ __forceinline__ void start_norm(const SplitNorm &norm, float (&h)[4], const float (&value)[4]) const {
        float weighted[4], squares[2] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            h[i] += unpack_bf16(pack_bf16(0, value[i])).y;
            weighted[i] = h[i] * (norm_weight[i / 2] * SplitNorm::kLift);
            squares[i % 2] += flags & kNormed << i / 2 ? h[i] * h[i] : 0;
        }
        store(kNormed, norm.weighted + (token * norm.stride + column), norm.stride, weighted);
        if (norm.residual)
            store(kNormed, norm.residual + (token * norm.dim + column), norm.dim, h);
        // Each half of the warp adds up one token's squares.
        bool second = threadIdx.x % 32 >= 16;
        float own =
            (second ? squares[1] : squares[0]) + __shfl_xor_sync(kAllLanes, second ? squares[0] : squares[1], 16);
        store_if(second < left, norm.squares[token + second].of + (column / kTileRows * 2 + column / 32 % 2),
                 warp_sum<16>(own));
    }
};

#endif

} // namespace lt::splitk
