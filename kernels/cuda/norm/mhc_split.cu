// The middle part of mhc_split.cuh. Every warp adds up the four numbers that it needs, so none waits for another.
#include "kernels/cuda/norm/mhc_split.cuh"

namespace lt {
namespace {

constexpr int kWarps = 4, kWarpColumns = 2 * 32, kNumberLanes = 32 / LT_STREAMS,
              kNumberWarps = LT_MHC_NUMBERS / LT_STREAMS;

struct Job {
    const StreamSums *sums;
    int parts;
    SplitNorm norm;
    lt_mhc_mix_params p;
};

// blockIdx.y is the token. Its first warps store four numbers each, and the others mix the streams.
__global__ __launch_bounds__(32 * kWarps, 8) void collapse_kernel(const __grid_constant__ Job job) {
    const lt_mhc_mix_params &p = job.p;
    const SplitNorm &norm = job.norm;
    pdl_trigger();
    int token = blockIdx.y, warp = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
    int part = warp - kNumberWarps, column = part * kWarpColumns + 2 * lane;
    int own = (part < 0 ? LT_STREAMS * warp : 0) + lane / kNumberLanes;
    if (part * kWarpColumns >= norm.dim)
        return;
    bool has_columns = part >= 0 && column < norm.dim;
    float scale = p.weights.scale[min(own / LT_STREAMS, 2)], base = p.weights.base[own];
    float2 weight = has_columns ? *reinterpret_cast<const float2 *>(norm.weight + column) : float2{};
    const StreamSums &sums = job.sums[token];
    auto streams = static_cast<const bf16 *>(p.state.streams) + token * LT_STREAMS * norm.dim + column;
    pdl_wait();

    uint32_t x[LT_STREAMS];
#pragma unroll
    for (int j = 0; j < LT_STREAMS; j++)
        x[j] = has_columns ? *reinterpret_cast<const uint32_t *>(streams + j * norm.dim) : 0;
    float pre = p.state.lags ? lagged_pre(p.state, token, own % LT_STREAMS) : 0;
    if (part < 0 || !p.state.lags) {
        const LaneShare<kNumberLanes> products(sums.numbers[own]);
        const LaneShare<32> stream_squares(sums.squares);
        float product = products.total(job.parts), squares = stream_squares.total(job.parts);
        float number = fmaf(product * scale, rsqrtf(__fdividef(squares, LT_STREAMS * norm.dim) + p.eps), base);
        pre = sigmoid(number) + p.mhc_eps;
        if (own >= LT_STREAMS)
            reinterpret_cast<float *>(p.next + token)[own - LT_STREAMS] = number;
        else if (p.state.lags)
            p.next_pre[token * LT_STREAMS + own] = pre;
    }
    if (part < 0)
        return;
    float2 h{};
#pragma unroll
    for (int j = 0; j < LT_STREAMS; j++) {
        float its = __shfl_sync(kAllLanes, pre, j * kNumberLanes);
        h = {fmaf(its, unpack_bf16(x[j]).x, h.x), fmaf(its, unpack_bf16(x[j]).y, h.y)};
    }
    if (has_columns)
        *reinterpret_cast<uint32_t *>(norm.weighted + token * norm.stride + column) =
            pack_bf16(h.x * (weight.x * SplitNorm::kLift), h.y * (weight.y * SplitNorm::kLift));
    norm.squares[token].of[part] = warp_sum(h.x * h.x + h.y * h.y);
}

} // namespace

int collapse_streams(Context &ctx, const lt_mhc_mix_params &p, const StreamSums *sums, int parts,
                     const SplitNorm &norm) {
    int column_warps = LT_CEIL_DIV(norm.dim, kWarpColumns);
    launch(ctx, "mhc_mix", collapse_kernel,
           {dim3(LT_CEIL_DIV(kNumberWarps + column_warps, kWarps), p.rows), 32 * kWarps}, Job{sums, parts, norm, p});
    return column_warps;
}

} // namespace lt
