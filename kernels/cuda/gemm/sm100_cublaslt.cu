// W4A4 on Blackwell's FP4 tensor cores, through cuBLASLt, and the self-test that it must pass when the back end opens.
// The library applies the E4M3 scales. A kernel of ours then applies the global ones, one for each 128 weight rows.
#include <cmath>
#include <cstdio>
#include <vector>

#include "kernels/cuda/gemm/cublaslt.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/quant/fp4_weights.cuh"
#include "kernels/cuda/quant/nvfp4_layout_cublas.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kThreads = 256;
constexpr size_t kSumBytes = 64 << 20;

// Rounds the input and packs it for the library, with zeros as padding. A block for each padded row.
__global__ __launch_bounds__(kThreads) void pack_kernel(lt_linear_params p, TiledFp4 to) {
    pdl_trigger_and_wait();
    int row = blockIdx.x;
    for (int col = threadIdx.x * LT_NVFP4_GROUP; col < to.cols; col += kThreads * LT_NVFP4_GROUP) {
        Fp4Group group{};
        if (row < p.rows && col < p.weight.cols) {
            const bf16 *from = static_cast<const bf16 *>(p.x) + row * p.x_stride + col;
            group = Fp4Group::round(Eight::load(from), Eight::load(from + 8), *p.weight.input_scales);
        }
        to.store(row, col / LT_NVFP4_GROUP, group);
    }
}

__global__ __launch_bounds__(kThreads) void scale_kernel(lt_linear_params p, const bf16 *sums, int stride) {
    pdl_trigger_and_wait();
    int width = p.weight.rows >> p.gated, column = (blockIdx.y * kThreads + threadIdx.x) * 8;
    if (column >= width)
        return;
    auto scaled = [&](int at) {
        float scale = p.weight.scales[at / LT_SCALE_BLOCK] * *p.weight.input_scales;
        return Eight::load(sums + (size_t)blockIdx.x * stride + at) * scale;
    };
    Eight value = scaled(column);
    if (p.gated)
        value = swiglu(value, scaled(width + column), p.weight.limit);
    value.store(static_cast<bf16 *>(p.out) + blockIdx.x * p.out_stride + column);
}

bool multiply_batch(Context &ctx, const lt_linear_params &p, void *scratch) {
    Carver carver(scratch);
    auto sums = reinterpret_cast<bf16 *>(carver.take<char>(kSumBytes));
    TiledFp4 x(carver.take<char>(lt_fp4_bytes(p.rows, p.weight.cols)), p.rows, p.weight.cols);
    TiledFp4 weight(p.weight.data, p.weight.rows, p.weight.cols);
    lt_matrix padded{weight.values, reinterpret_cast<float *>(weight.scales), LT_NVFP4, 1, weight.rows, weight.cols};
    launch(ctx, "pack NVFP4 rows", pack_kernel, {dim3(x.rows), kThreads}, p, x);
    if (!cublas_gemm(ctx, {x.rows, padded, x.values, x.cols, x.scales, sums, weight.rows, false}))
        return false;
    dim3 grid(p.rows, LT_CEIL_DIV((p.weight.rows >> p.gated) / 8, kThreads));
    launch(ctx, "scale NVFP4 sums", scale_kernel, {grid, kThreads}, p, sums, weight.rows);
    return true;
}

// ---- The self-test: several tiles each way, with ragged edges and a different global scale for each block row ----

constexpr int kTestRows = 200, kTestOutputs = 328, kTestCols = 592;
constexpr int kTestResults = kTestRows * kTestOutputs;

struct SelfTestMemory {
    uint8_t *weights;
    float *scales, *input_scale;
    bf16 *x, *rounded, *results; // the portable kernel's results, and then the library's
    char *scratch;
    size_t bytes;

    explicit SelfTestMemory(void *memory) {
        Carver carver(memory);
        weights = carver.take<uint8_t>(lt_fp4_bytes(kTestOutputs, kTestCols));
        scales = carver.take<float>(lt_scale_rows(kTestOutputs)), input_scale = carver.take<float>(1);
        x = carver.take<bf16>(kTestRows * kTestCols), rounded = carver.take<bf16>(kTestRows * kTestCols);
        results = carver.take<bf16>(2 * kTestResults);
        scratch = carver.take<char>(nvfp4_cublas_scratch_bytes(kTestCols));
        bytes = carver.used;
    }
};

// Returns what is wrong, or nullptr.
const char *run_self_test(Context &ctx, const SelfTestMemory &memory) {
    static const float kGlobalScales[] = {1e-4f, 3e-4f, 2e-4f};
    lt_linear_params p{kTestRows, {memory.weights, memory.scales, LT_NVFP4, 1, kTestOutputs, kTestCols}};
    p.weight.input_scales = memory.input_scale;
    p.x = memory.x, p.x_stride = kTestCols;
    p.out = memory.results, p.out_stride = kTestOutputs;
    lt_randomise_params x{{memory.x, nullptr, LT_BF16, 1, kTestRows, kTestCols}, 1, 1};
    randomise(&ctx, &x);
    nvfp4_randomise(ctx, {p.weight, 2, 1});
    ctx.device->copy_in(&ctx, memory.scales, kGlobalScales, sizeof kGlobalScales);

    GemmProblem portable = dense_problem(p);
    round_input_to_nvfp4(ctx, portable, nullptr, memory.rounded, kTestCols);
    launch_gemm(ctx, portable, select_gemm(ctx, portable, 1u << LT_GEMM_SM100_CUBLASLT));
    p.out = memory.results + kTestResults;
    if (!nvfp4_cublas_gemm(ctx, p, memory.scratch))
        return "the library has no such kernel for this card";

    std::vector<bf16> results(2 * kTestResults);
    ctx.device->copy_out(&ctx, results.data(), memory.results, results.size() * sizeof(bf16));
    check(ctx, cudaStreamSynchronize(ctx.stream), "the NVFP4 self-test");
    double errors = 0, squares = 0;
    for (int i = 0; i < kTestResults; i++) {
        double want = __bfloat162float(results[i]), error = __bfloat162float(results[kTestResults + i]) - want;
        errors += error * error, squares += want * want;
    }
    // BF16's roundings give a third of this, and a misplaced scale many times more.
    return std::sqrt(errors / squares) < 1e-2 ? nullptr : "its results differ from the portable kernel's";
}

} // namespace

size_t nvfp4_cublas_scratch_bytes(int cols) {
    return kSumBytes + lt_fp4_bytes(kNvfp4BatchRows, cols);
}

bool nvfp4_cublas_gemm(Context &ctx, const lt_linear_params &p, void *scratch) {
    size_t tile_bytes = sizeof(bf16) * LT_SCALE_BLOCK * LT_ROUND_UP(p.weight.rows, LT_SCALE_BLOCK);
    int batch = LT_MIN(kSumBytes / tile_bytes * LT_SCALE_BLOCK, (size_t)kNvfp4BatchRows);
    if (batch == 0)
        return false;
    for (int first = 0; first < p.rows; first += batch)
        if (!multiply_batch(ctx, slice_rows(p, first, LT_MIN(batch, p.rows - first)), scratch))
            return false;
    return true;
}

void self_test_nvfp4_cublas(Context &ctx) {
    void *memory = nullptr;
    const char *problem = nullptr;
    if (check(ctx, cudaMalloc(&memory, SelfTestMemory(nullptr).bytes), "the NVFP4 self-test"))
        problem = run_self_test(ctx, SelfTestMemory(memory));
    cudaFree(memory);
    if (ctx.failure.message[0])
        problem = ctx.failure.message;
    ctx.cublaslt_nvfp4 = !problem;
    if (problem)
        snprintf(ctx.notice, sizeof ctx.notice, "cuBLASLt's FP4 GEMM is turned off: %.200s", problem);
    // A failure that has harmed the device is reported again by the next call.
    ctx.failure = {};
}

} // namespace lt
