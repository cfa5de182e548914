// The part of norm/mhc_split.cuh that is in the GEMV. A block has one tile. Its epilogue warps update the streams, and
// its consumer warps then multiply them by the mixing matrix. In shared memory a token's streams, and each row of that
// matrix, are [stream][tile_n].
#pragma once

#include "kernels/cuda/gemv/job.cuh"

#if LT_HOPPER

namespace lt::gemv {

constexpr int kStreamsBarrier = 2;

__device__ __forceinline__ int streams_threads(const Job &job) {
    return 32 * (job.first_consumer - kFirstEpilogueWarp + kConsumerWarps);
}

// X' of four columns, in an epilogue thread.
class NextStreams {
  public:
    __device__ __forceinline__ explicit NextStreams(float4 (&registers)[LT_STREAMS]) : next(registers) {}

    // Does all that does not need the sublayer's output.
    __device__ __forceinline__ void carry(const Job &job, int token, int column, bool exists) {
        const StreamUpdate &s = job.streams;
        auto update = reinterpret_cast<const float4 *>(s.update + token);
        float4 lines[1 + LT_STREAMS];
        uint2 bits[LT_STREAMS];
        lines[0] = update[0];
#pragma unroll
        for (int j = 0; j < LT_STREAMS; j++) {
            lines[1 + j] = update[1 + j];
            bits[j] = exists ? *reinterpret_cast<const uint2 *>(s.streams + (token * LT_STREAMS + j) * s.dim + column)
                             : uint2{};
        }
        auto entry = [](float4 line, int k) { return k == 0 ? line.x : k == 1 ? line.y : k == 2 ? line.z : line.w; };
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) {
            post[k] = entry(lines[0], k), next[k] = {};
#pragma unroll
            for (int j = 0; j < LT_STREAMS; j++) {
                float2 low = unpack_bf16(bits[j].x), high = unpack_bf16(bits[j].y);
                add(next[k], entry(lines[1 + j], k), {low.x, low.y, high.x, high.y});
            }
        }
    }

    // All epilogue threads call it. `row` counts within the tile.
    __device__ __forceinline__ void finish(const Job &job, int token, int row, int column, bool exists, float4 y) {
        const StreamUpdate &s = job.streams;
        int tile_n = job.part[0].tile_n;
        uint2 bits[LT_STREAMS];
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) {
            add(next[k], post[k], y);
            bits[k] = {pack_bf16(next[k].x, next[k].y), pack_bf16(next[k].z, next[k].w)};
            if (exists)
                at<uint2>(shared_base() + job.streams_at + ((token * LT_STREAMS + k) * tile_n + row) * sizeof(bf16)) =
                    bits[k];
        }
        named_barrier_arrive(kStreamsBarrier, streams_threads(job));
        float squares[LT_STREAMS];
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) {
            if (exists)
                *reinterpret_cast<uint2 *>(s.streams + (token * LT_STREAMS + k) * s.dim + column) = bits[k];
            squares[k] = next[k].x * next[k].x + next[k].y * next[k].y + next[k].z * next[k].z + next[k].w * next[k].w;
        }
        float total = warp_sum<16>(exists ? (squares[0] + squares[1]) + (squares[2] + squares[3]) : 0);
        if (exists && row == 0)
            s.sums[token].squares.of[blockIdx.x] = total;
    }

  private:
    float post[LT_STREAMS];
    float4 (&next)[LT_STREAMS];

    __device__ __forceinline__ static void add(float4 &sum, float factor, float4 more) {
        sum = {fmaf(factor, more.x, sum.x), fmaf(factor, more.y, sum.y), fmaf(factor, more.z, sum.z),
               fmaf(factor, more.w, sum.w)};
    }
};

// The tile's columns of the mixing matrix. Half a consumer warp takes a row, and a lane four columns of each stream.
class MixingRow {
    static constexpr int kLanes = 16;
    static_assert(kLanes * LT_MHC_NUMBERS == 32 * kConsumerWarps && 4 * kLanes == LT_GEMV_MAX_TILE_N);

  public:
    __device__ __forceinline__ explicit MixingRow(const Job &j) : job(j) {}

    __device__ __forceinline__ void fetch() const {
        const StreamUpdate &s = job.streams;
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            if (is_inside)
                cp_async(own(k), s.fn + (number * LT_STREAMS + k) * s.dim + blockIdx.x * tile_n + row);
        cp_async_commit();
    }

    __device__ __forceinline__ void multiply() const {
        float4 weight[LT_STREAMS] = {};
        cp_async_wait<0>();
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            if (is_inside)
                weight[k] = at<float4>(own(k));
        uint32_t streams = shared_base() + job.streams_at + row * sizeof(bf16);
        float *to = job.streams.sums->numbers[number].of + blockIdx.x;
        named_barrier_sync(kStreamsBarrier, streams_threads(job));
#pragma unroll 1
        for (int token = 0; token < job.tokens; token++, to += sizeof(StreamSums) / sizeof(float)) {
            float sum[LT_STREAMS];
#pragma unroll
            for (int k = 0; k < LT_STREAMS; k++, streams += tile_n * sizeof(bf16)) {
                uint2 bits = is_inside ? at<uint2>(streams) : uint2{};
                float2 low = unpack_bf16(bits.x), high = unpack_bf16(bits.y);
                sum[k] = weight[k].x * low.x + weight[k].y * low.y + weight[k].z * high.x + weight[k].w * high.y;
            }
            *to = warp_sum<kLanes>((sum[0] + sum[1]) + (sum[2] + sum[3]));
        }
    }

  private:
    const Job &job;
    int tile_n = job.part[0].tile_n, number = threadIdx.x / kLanes - 2 * job.first_consumer,
        row = threadIdx.x % kLanes * 4;
    bool is_inside = row < tile_n && int(blockIdx.x) * tile_n + row < job.streams.dim;

    __device__ __forceinline__ uint32_t own(int stream) const {
        return shared_base() + job.fn_at + ((number * LT_STREAMS + stream) * tile_n + row) * sizeof(float);
    }
};

} // namespace lt::gemv

#endif
