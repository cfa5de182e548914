// BF16 GEMV for an MoE router's logits in decode. A block takes two experts' rows of weights and up to four tokens, and
// has the weights in registers before the previous kernel has ended.
//
// Every lane holds the same columns of both operands. A group of four lanes is then a row of mma.sync's A and a column
// of its B, so the dot products lie on the result's diagonal.
#include "kernels/cuda/gemm/gemm.cuh"

namespace lt {
namespace {

constexpr int kWarps = 8, kPasses = LT_ROUTER_GEMV_MAX_K / (8 * 32 * kWarps);

struct Job {
    lt_linear_params p;
    SplitNorm norm;
};

template <int kTokens>
__device__ __forceinline__ void multiply(const lt_linear_params &p, float (&sums)[kTokens][2][kWarps]) {
    int first = blockIdx.y * kTokens, pieces = p.weight.cols / 8;
    uint4 weight[2][kPasses] = {}, x[kTokens][kPasses] = {};
    const uint4 *from[kTokens];
    auto load = [&](uint4(&to)[kPasses], const uint4 *row) {
#pragma unroll
        for (int i = 0; i < kPasses; i++)
            if (32 * kWarps * i + threadIdx.x < pieces)
                to[i] = row[32 * kWarps * i];
    };
#pragma unroll
    for (int r = 0; r < 2; r++)
        load(weight[r], static_cast<const uint4 *>(p.weight.data) +
                            min(2 * int(blockIdx.x) + r, p.weight.rows - 1) * pieces + threadIdx.x);
#pragma unroll
    for (int t = 0; t < kTokens; t++)
        from[t] =
            reinterpret_cast<const uint4 *>(static_cast<const bf16 *>(p.x) + min(first + t, p.rows - 1) * p.x_stride) +
            threadIdx.x;
    pdl_wait();
#pragma unroll
    for (int t = 0; t < kTokens; t++)
        load(x[t], from[t]);
#pragma unroll
    for (int t = 0; t < kTokens; t++) {
        float sum[2][4] = {};
#pragma unroll
        for (int i = 0; i < kPasses; i++) {
            uint4 a = weight[0][i], b = weight[1][i];
            mma_bf16(sum[0], {a.x, b.x, a.y, b.y}, x[t][i].x, x[t][i].y);
            mma_bf16(sum[1], {a.z, b.z, a.w, b.w}, x[t][i].z, x[t][i].w);
        }
        // The diagonal of the even groups is in lanes 0, 9, 18 and 27, and that of the odd ones four lanes on.
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float own = threadIdx.x & 4 ? sum[0][2 * r + 1] + sum[1][2 * r + 1] : sum[0][2 * r] + sum[1][2 * r];
#pragma unroll
            for (int step : {4, 9, 18})
                own += __shfl_xor_sync(kAllLanes, own, step);
            if (threadIdx.x % 32 == 0)
                sums[t][r][threadIdx.x / 32] = own;
        }
    }
}

// After the multiplying warps come 16 threads for each token, which complete the norm meanwhile and write the logits.
template <int kTokens>
__global__ __launch_bounds__(32 * kWarps + 64) void router_gemv_kernel(const __grid_constant__ Job job) {
    __shared__ __align__(16) float sums[kTokens][2][kWarps];
    const lt_linear_params &p = job.p;
    pdl_trigger();
    int t = int(threadIdx.x / 16) - 2 * kWarps, token = blockIdx.y * kTokens + t,
        expert = 2 * blockIdx.x + threadIdx.x % 16;
    float factor = 1;
    if (t < 0) {
        multiply(p, sums);
    } else if (job.norm.dim) {
        pdl_wait();
        factor = job.norm.factor(min(token, p.rows - 1));
    }
    __syncthreads();
    if (t < 0 || t >= kTokens || token >= p.rows || threadIdx.x % 16 >= 2 || expert >= p.weight.rows)
        return;
    Eight own = Eight::load(sums[t][threadIdx.x % 2]);
    static_cast<float *>(p.out)[token * p.out_stride + expert] = own.dot({{1, 1, 1, 1, 1, 1, 1, 1}}) * factor;
}

} // namespace

void router_gemv(Context &ctx, const GemmProblem &problem, const SplitNorm &norm_before) {
    Job job{problem.p, norm_before};
    if (norm_before.dim)
        job.p.x = norm_before.weighted, job.p.x_stride = norm_before.stride;
    int tokens = job.p.rows == 1 ? 1 : LT_ROUTER_GEMV_TILE_M;
    dim3 grid(LT_CEIL_DIV(job.p.weight.rows, 2), LT_CEIL_DIV(job.p.rows, tokens));
    launch(ctx, "router GEMV", tokens == 1 ? router_gemv_kernel<1> : router_gemv_kernel<LT_ROUTER_GEMV_TILE_M>,
           {grid, dim3(32 * kWarps + LT_ROUND_UP(16 * tokens, 32))}, job);
}

} // namespace lt
