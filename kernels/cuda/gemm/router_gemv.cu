// BF16 GEMV for an MoE router's logits in decode. A block takes one expert's row of weights and up to four tokens, and
// loads the weights before the previous kernel has ended.
#include "kernels/cuda/gemm/gemm.cuh"

namespace lt {
namespace {

constexpr int kThreads = 256, kPasses = LT_ROUTER_GEMV_MAX_K / (8 * kThreads), kRows = LT_ROUTER_GEMV_TILE_M;

// The rows of x and of `logits` are contiguous.
__global__ __launch_bounds__(kThreads) void router_gemv_kernel(lt_linear_params p, float *logits) {
    __shared__ float warp_sums[kRows][kThreads / 32];
    pdl_trigger();
    int cols = p.weight.cols, first = blockIdx.y * kRows;
    auto load = [&](const void *matrix, int row, int pass) {
        int piece = pass * kThreads + threadIdx.x;
        return piece < cols / 8 ? static_cast<const uint4 *>(matrix)[row * (cols / 8) + piece] : uint4{};
    };
    uint4 weight[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; i++)
        weight[i] = load(p.weight.data, blockIdx.x, i);
    pdl_wait();
    float sum[kRows] = {};
#pragma unroll
    for (int i = 0; i < kPasses && i * kThreads * 8 < cols; i++) {
        uint4 x[kRows];
#pragma unroll
        for (int r = 0; r < kRows; r++)
            x[r] = load(p.x, min(first + r, p.rows - 1), i);
#pragma unroll
        for (int r = 0; r < kRows; r++)
            sum[r] += Eight::from_bf16(x[r]).dot(Eight::from_bf16(weight[i]));
    }
#pragma unroll
    for (int r = 0; r < kRows; r++) {
        float total = warp_sum(sum[r]);
        if (threadIdx.x % 32 == 0)
            warp_sums[r][threadIdx.x / 32] = total;
    }
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    int r = threadIdx.x / 8;
    float total = warp_sum<8>(warp_sums[r][threadIdx.x % 8]);
    if (threadIdx.x % 8 == 0 && first + r < p.rows)
        logits[(first + r) * p.weight.rows + blockIdx.x] = total;
}

} // namespace

void router_gemv(Context &ctx, const GemmProblem &problem) {
    const lt_linear_params &p = problem.p;
    launch(ctx, "router GEMV", router_gemv_kernel, {dim3(p.weight.rows, LT_CEIL_DIV(p.rows, kRows)), kThreads}, p,
           static_cast<float *>(p.out));
}

} // namespace lt
