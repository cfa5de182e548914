// BF16 GEMV for an MoE router's logits in decode. A block takes eight experts, a quarter of K and up to eight tokens,
// so it reads little of x, and has its weights in registers before the previous kernel has ended.
#include "kernels/cuda/moe/router_gemv.cuh"

#include "kernels/cuda/gemm/fused_work.cuh"
#include "kernels/cuda/ptx/sm90_tma.cuh"
#include "kernels/select/gemm.h"

namespace lt {
namespace {

constexpr int kWarps = 8, kSplits = sizeof(SplitLogit) / sizeof(float), kTile = LT_ROUTER_GEMV_TILE;
// A piece is eight columns. In each pass a warp takes four pieces of every row.
constexpr int kPassPieces = 4 * kWarps * kSplits, kPasses = LT_ROUTER_GEMV_MAX_K / (8 * kPassPieces);

struct Job {
    int tokens, experts, pieces, x_pieces; // the last two from row to row
    const uint4 *weights, *x;
    SplitLogit *out;
    SplitNorm norm;
    int main_threads; // a side warp may follow them
};

__device__ __forceinline__ void multiply(const Job &job, float (&sums)[kTile][kTile][kWarps]) {
    int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    int first = 4 * (blockIdx.y * kWarps + warp) + quad;
    uint4 weight[kPasses] = {}, x[kPasses] = {};
    auto load = [&](uint4(&to)[kPasses], const uint4 *matrix, int stride, int row, int rows) {
        const uint4 *from = matrix + row * stride + first;
        int left = row < rows ? job.pieces - first : 0;
#pragma unroll
        for (int i = 0; i < kPasses; i++)
            if (kPassPieces * i < left)
                to[i] = from[kPassPieces * i];
    };
    load(weight, job.weights, job.pieces, kTile * blockIdx.x + group, job.experts);
    pdl_wait();
    load(x, job.x, job.x_pieces, kTile * blockIdx.z + group, job.tokens);
    // The two halves of A are the even and the odd words of the same rows, and each product keeps one of them.
    float sum[2][4] = {};
#pragma unroll
    for (int i = 0; i < kPasses; i++) {
        const uint32_t a[4] = {weight[i].x, weight[i].y, weight[i].z, weight[i].w};
        mma_bf16(sum[0], a, x[i].x, x[i].z), mma_bf16(sum[1], a, x[i].y, x[i].w);
    }
    sums[2 * quad][group][warp] = sum[0][0] + sum[1][2], sums[2 * quad + 1][group][warp] = sum[0][1] + sum[1][3];
}

// The grid is [experts][splits][tokens]. With a norm, 16 more threads for each token complete it meanwhile.
__global__ __maxnreg__(80) void router_gemv_kernel(const __grid_constant__ Job job) {
    __shared__ __align__(16) float sums[kTile][kTile][kWarps]; // by token and expert
    __shared__ float factor[kTile];
    pdl_trigger();
    if (threadIdx.x >= job.main_threads) {
        const SideWarp side{job.tokens, int((blockIdx.z * kSplits + blockIdx.y) * gridDim.x + blockIdx.x),
                            int(gridDim.x * kSplits * gridDim.z)};
        pdl_wait();
        return side.store_normed<2>(job.norm);
    }
    int own = threadIdx.x / kTile, token = kTile * blockIdx.z + own, expert = kTile * blockIdx.x + threadIdx.x % kTile;
    if (int its = int(threadIdx.x / 16) - 2 * kWarps; its < 0) {
        multiply(job, sums);
    } else {
        pdl_wait();
        factor[its] = job.norm.factor(min(int(kTile * blockIdx.z) + its, job.tokens - 1));
    }
    named_barrier_sync(1, job.main_threads);
    if (own < kTile && token < job.tokens && expert < job.experts)
        job.out[token * job.experts + expert].of[blockIdx.y] =
            Eight::load(sums[own][threadIdx.x % kTile]).dot({{1, 1, 1, 1, 1, 1, 1, 1}}) *
            (job.norm.dim ? factor[own] : 1);
}

} // namespace

void router_gemv(Context &ctx, int rows, const lt_matrix &router, const void *x, SplitLogit *out, const SplitNorm &norm,
                 bool stores_normed) {
    int norm_warps = norm.dim ? LT_CEIL_DIV(LT_MIN(rows, kTile), 2) : 0;
    Job job{rows,
            router.rows,
            router.cols / 8,
            (norm.dim ? norm.stride : router.cols) / 8,
            static_cast<const uint4 *>(router.data),
            static_cast<const uint4 *>(norm.dim ? norm.weighted : x),
            out,
            norm,
            32 * (kWarps + norm_warps)};
    launch(ctx, "router GEMV", router_gemv_kernel,
           {dim3(LT_CEIL_DIV(router.rows, kTile), kSplits, LT_CEIL_DIV(rows, kTile)),
            dim3(job.main_threads + 32 * stores_normed)},
           job);
}

} // namespace lt
