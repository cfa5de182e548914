// W8A16 for many tokens, on any card: dequantises a slab of an FP8 matrix to BF16 in the scratch, and runs the BF16
// GEMM on it. That pass costs three bytes a weight, which a few hundred tokens repay.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kThreads = 256;

// Rows [first, first + rows) of a matrix, followed by the same rows of its second half if it is gated.
__global__ __launch_bounds__(kThreads) void dequant_kernel(lt_matrix from, int first, int rows, bool gated, bf16 *to) {
    unsigned at = blockIdx.x * kThreads + threadIdx.x, pieces = from.cols / 16;
    int row = at / pieces, column = at % pieces * 16, side = lt_fp8_block(&from);
    bool inside = row < rows << gated;
    row = first + (row < rows ? row : row - rows + from.rows / 2);
    uint4 bits{};
    float scale = 0;
    if (inside) {
        bits =
            *reinterpret_cast<const uint4 *>(static_cast<const char *>(from.data) + (size_t)row * from.cols + column);
        scale = from.scales[row / side * lt_fp8_scale_stride(&from) + column / side];
    }
    pdl_wait(); // with no early trigger, because GEMMs load weights before they wait
    if (!inside)
        return;
    (Eight::from_fp8({bits.x, bits.y}) * scale).store(to + 16 * (size_t)at);
    (Eight::from_fp8({bits.z, bits.w}) * scale).store(to + 16 * (size_t)at + 8);
}

} // namespace

void dequant_gemm(Context &ctx, const GemmProblem &problem) {
    const lt_linear_params &p = problem.p;
    ScratchLease slab(ctx, LT_DEQUANT_SLAB_BYTES);
    int cols = p.weight.cols, width = p.weight.rows >> p.gated;
    int slabs = LT_CEIL_DIV(p.weight.rows, LT_DEQUANT_SLAB_BYTES / (sizeof(bf16) * cols) / 256 * 256);
    int each = LT_ROUND_UP(LT_CEIL_DIV(p.weight.rows, slabs), 256) >> p.gated;
    for (int index = 0; index < p.weight.count; index++) {
        for (int first = 0; first < width; first += each) {
            int rows = LT_MIN(each, width - first);
            lt_linear_params part = p;
            part.weight = {slab.memory, nullptr, LT_BF16, 1, rows << p.gated, cols, nullptr, p.weight.limit};
            part.bias = p.bias ? p.bias + first : nullptr;
            part.x = static_cast<const bf16 *>(p.x) + index * p.x_matrix_stride;
            part.out = static_cast<char *>(p.out) + (index * p.out_matrix_stride + first) * (p.out_f32 ? 4 : 2);
            launch(ctx, "dequantise weights", dequant_kernel,
                   {dim3(LT_CEIL_DIV(part.weight.rows * (cols / 16), kThreads)), kThreads}, one_matrix(p.weight, index),
                   first, rows, p.gated, static_cast<bf16 *>(slab.memory));
            linear(&ctx, &part);
        }
    }
}

} // namespace lt
