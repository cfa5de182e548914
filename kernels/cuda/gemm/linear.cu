// Chooses how a dense or batched product runs: cuBLASLt for many rows, our own products for the rest.
#include "kernels/cuda/gemm/cublaslt.cuh"
#include "kernels/cuda/gemm/nvfp4.cuh"
#include "kernels/cuda/quant/activations.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

// Rows are taken in batches of this many, which bounds the scratch.
constexpr int kBatchRows = 8192, kGatedBatchRows = 2048;

__global__ void gate_kernel(lt_linear_params p, const bf16 *both) {
    pdl_trigger_and_wait();
    int width = p.weight.rows / 2, column = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (column >= width)
        return;
    const bf16 *from = both + (size_t)blockIdx.x * p.weight.rows + column;
    swiglu(Eight::load(from), Eight::load(from + width), p.weight.limit)
        .store(static_cast<bf16 *>(p.out) + blockIdx.x * p.out_stride + column);
}

bool is_small(const lt_matrix &weight) {
    constexpr size_t kSmallBytes = 8 << 20;
    return weight.count * matrix_bytes(weight) <= kSmallBytes;
}

// Off Hopper, our BF16 product reads the weights again for every 16 rows, which only a small matrix can afford.
bool suits_blas(const Context &ctx, const lt_linear_params &p) {
    int few = p.weight.dtype == LT_FP8 || ctx.hopper || is_small(p.weight) ? 64 : 16;
    // A bias is added before the result is rounded, which cuBLASLt's block-scaled product cannot do.
    if (p.weight.dtype == LT_MXFP4 || p.weight.count > 1 || p.bias || p.rows <= few || (p.gated && p.weight.rows % 16))
        return false;
    return p.weight.dtype == LT_BF16 ||
           (ctx.hopper && ctx.options.activations != LT_ACTIVATIONS_BF16 && p.weight.cols % LT_SCALE_BLOCK == 0);
}

bool run_blas(Context &ctx, const lt_linear_params &p) {
    Carver scratch(ctx.workspace.scratch);
    CublasGemm product{p.rows, p.weight, p.x, p.x_stride, nullptr, p.out, p.out_stride, p.out_f32};
    if (p.weight.dtype == LT_FP8) {
        Fp8Rows rounded(scratch, p.rows, p.weight.cols);
        quantise_rows(ctx, {p.rows, p.weight.cols, p.x, p.x_stride}, rounded);
        product.x = rounded.data, product.x_stride = p.weight.cols, product.x_scales = rounded.scales;
    }
    if (!p.gated)
        return cublas_gemm(ctx, product);
    bf16 *both = scratch.take<bf16>((size_t)p.rows * p.weight.rows);
    product.out = both, product.out_stride = p.weight.rows;
    if (!cublas_gemm(ctx, product))
        return false;
    launch(ctx, "gate", gate_kernel, {dim3(p.rows, LT_CEIL_DIV(p.weight.rows / 16, 256)), 256}, p, both);
    return true;
}

void run_own(Context &ctx, lt_linear_params p) {
    if (must_round(ctx, p.weight) && p.weight.count == 1) {
        auto rounded = static_cast<bf16 *>(ctx.workspace.scratch);
        round_rows(ctx, {p.rows, p.weight.cols, p.x, p.x_stride}, rounded);
        p.x = rounded, p.x_stride = p.weight.cols;
    }
    unrounded_product(ctx, {p, {}, 1});
}

} // namespace

// Among experts, the widening product starts sooner, and the streaming one runs faster.
void unrounded_product(Context &ctx, const GemmProblem &product) {
    const lt_linear_params &p = product.p;
    // Attention's batched matrices have few columns, so only the tokens are worth splitting, and only among few heads.
    bool shallow = p.weight.count > 1 && p.weight.cols <= 512 && (p.rows <= 32 || p.weight.count > 16);
    if (!product.routing.count && !shallow && suits_splitk_gemm(ctx, p))
        return splitk_gemm(ctx, p);
    // Attention's batched matrices may be half a streaming tile high, and are small for a few rows.
    bool ill_fitting = !product.routing.count && p.weight.count > 1 && (p.weight.rows % 256 || p.rows < 256);
    int matrices = product.routing.members ? LT_MIN(p.rows * product.routing.picks, p.weight.count) : p.weight.count;
    size_t bytes = matrices * matrix_bytes(p.weight);
    bool brief = bytes <= (p.rows <= 8 ? 64 << 20 : p.rows <= 16 ? 16 << 20 : 0);
    if (ctx.hopper && p.weight.dtype != LT_BF16 && !ill_fitting && !brief)
        persistent_gemm(ctx, product);
    else
        mma_gemm(ctx, product);
}

size_t linear_scratch_bytes(const Context &ctx, const lt_op_limits &limits) {
    int most = LT_MAX(limits.rows, limits.logit_rows), rows = LT_MIN(most, kBatchRows);
    Carver blas(nullptr), widening(nullptr);
    Fp8Rows measured(blas, rows, limits.matrix_cols);
    blas.take<bf16>((size_t)LT_MIN(most, kGatedBatchRows) * limits.gated_rows);
    if (ctx.options.activations == LT_ACTIVATIONS_FP8)
        widening.take<bf16>((size_t)rows * limits.matrix_cols);
    return LT_MAX(blas.used, widening.used);
}

void linear(lt_backend *backend, const lt_linear_params *whole) {
    Context &ctx = context(backend);
    if (whole->weight.dtype == LT_NVFP4)
        return fp4_linear(ctx, *whole);
    int batch_rows = whole->gated ? kGatedBatchRows : kBatchRows;
    for (int first = 0; first < whole->rows; first += batch_rows) {
        lt_linear_params p = some_rows(*whole, first, LT_MIN(batch_rows, whole->rows - first));
        // cuBLASLt's FP8 product wants a multiple of eight rows.
        int done = p.weight.dtype == LT_FP8 ? p.rows / 8 * 8 : p.rows;
        if (!suits_blas(ctx, p) || !run_blas(ctx, some_rows(p, 0, done)))
            done = 0;
        if (done < p.rows)
            run_own(ctx, some_rows(p, done, p.rows - done));
    }
}

} // namespace lt
