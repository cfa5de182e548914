// The operation `linear`: asks lt_select_gemm for a plan, quantises the activations as it says and
// launches its kernel.
#include <algorithm>

#include "kernels/cuda/gemm/cublaslt.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

// Dense rows are taken in batches of this many, which bounds the scratch.
constexpr int kBatchRows = 8192, kGatedBatchRows = 2048;

__global__ void swiglu_kernel(lt_linear_params p, const bf16 *both) {
    pdl_trigger_and_wait();
    int width = p.weight.rows / 2, column = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (column >= width)
        return;
    const bf16 *from = both + (size_t)blockIdx.x * p.weight.rows + column;
    swiglu(Eight::load(from), Eight::load(from + width), p.weight.limit)
        .store(static_cast<bf16 *>(p.out) + blockIdx.x * p.out_stride + column);
}

// Returns false if the library refuses the shape.
bool run_cublaslt(Context &ctx, const lt_linear_params &p, const lt_gemm_plan &plan) {
    Carver scratch(ctx.workspace.scratch);
    CublasGemm gemm{p.rows, p.weight, p.x, p.x_stride, nullptr, p.out, p.out_stride, p.out_f32};
    if (plan.act_quant == LT_ACT_FP8_PER_BLOCK) {
        Fp8Rows x(scratch, p.rows, p.weight.cols);
        quantise_rows(ctx, {p.rows, p.weight.cols, p.x, p.x_stride}, x);
        gemm.x = x.data, gemm.x_stride = p.weight.cols, gemm.x_scales = x.scales;
    }
    if (!p.gated)
        return cublas_gemm(ctx, gemm);
    bf16 *both = scratch.take<bf16>((size_t)p.rows * p.weight.rows);
    gemm.out = both, gemm.out_stride = p.weight.rows;
    if (!cublas_gemm(ctx, gemm))
        return false;
    launch(ctx, "SwiGLU", swiglu_kernel, {dim3(p.rows, LT_CEIL_DIV(p.weight.rows / 16, 256)), 256}, p, both);
    return true;
}

// Runs a dense problem on one of our own kernels, with any rounded activations in the scratch.
void quantise_and_launch(Context &ctx, GemmProblem problem) {
    lt_gemm_plan plan = select_gemm(ctx, problem, 1u << LT_GEMM_CUBLASLT | 1u << LT_GEMM_SM100_CUBLASLT);
    lt_linear_params &p = problem.p;
    if (plan.kernel == LT_GEMM_SM90_COOPERATIVE && plan.act_quant == LT_ACT_FP8_PER_BLOCK) {
        Carver scratch(ctx.workspace.scratch);
        Fp8Rows x(scratch, p.rows, p.weight.cols);
        quantise_rows(ctx, {p.rows, p.weight.cols, p.x, p.x_stride}, x);
        return cooperative_gemm(ctx, problem, plan, x);
    }
    ScratchLease lease(ctx, plan.act_quant == LT_ACT_BF16 ? 0 : sizeof(bf16) * p.rows * p.weight.cols);
    auto rounded = static_cast<bf16 *>(lease.memory);
    if (plan.act_quant == LT_ACT_FP8_PER_BLOCK) {
        round_rows_to_fp8(ctx, {p.rows, p.weight.cols, p.x, p.x_stride}, rounded);
        p.x = rounded, p.x_stride = p.weight.cols;
    } else if (plan.act_quant == LT_ACT_NVFP4) {
        round_input_to_nvfp4(ctx, problem, nullptr, rounded, p.weight.cols);
    }
    launch_gemm(ctx, problem, plan);
}

void run_dense_batch(Context &ctx, const lt_linear_params &p) {
    int done = 0;
    if (lt_gemm_plan plan = select_gemm(ctx, dense_problem(p)); plan.kernel == LT_GEMM_CUBLASLT) {
        int rows = p.weight.dtype == LT_FP8 ? p.rows / 8 * 8 : p.rows; // its FP8 GEMM wants a multiple of eight
        done = run_cublaslt(ctx, slice_rows(p, 0, rows), plan) ? rows : 0;
    }
    if (done < p.rows)
        quantise_and_launch(ctx, dense_problem(slice_rows(p, done, p.rows - done)));
}

} // namespace

lt_gemm_plan select_gemm(const Context &ctx, const GemmProblem &problem, uint32_t excluded) {
    lt_gemm_shape shape = shape_of(problem);
    shape.excluded = excluded;
    return lt_select_gemm(gpu_of(ctx), shape);
}

void launch_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan) {
    if (problem.p.rows == 0)
        return;
    switch (plan.kernel) {
    case LT_GEMM_SM90_COOPERATIVE:
        return cooperative_gemm(ctx, problem, plan);
    case LT_GEMM_DEQUANT:
        return dequant_gemm(ctx, problem);
    case LT_GEMM_SM90_SPLITK:
        return splitk_gemm(ctx, plan, problem.p);
    case LT_GEMM_SM90_PERSISTENT:
        return persistent_gemm(ctx, problem, plan);
    case LT_GEMM_SM80_GEMV:
        return mma_gemv(ctx, problem, plan);
    case LT_GEMM_SM80_MMA:
        return mma_gemm(ctx, problem, plan);
    default:
        return fail(ctx, "GEMM", "the plan's kernel does not take BF16 activations");
    }
}

void round_input_to_nvfp4(Context &ctx, GemmProblem &problem, const lt_matrix *gate_up, bf16 *to, int64_t to_stride) {
    const lt_linear_params &p = problem.p;
    const lt_routing &routing = problem.routing;
    Bf16Rows from{routing.count ? p.rows * routing.top_k : p.rows, p.weight.cols, p.x, p.x_stride};
    round_rows_to_nvfp4(ctx, from,
                        {routing.expert, p.weight.input_scales, problem.x_divisor, gate_up != nullptr,
                         gate_up ? gate_up->limit : 0, to, to_stride});
    problem.p.x = to, problem.p.x_stride = to_stride;
    problem.x_divisor = 1, problem.x_rounded = true, problem.routing_ready = false;
}

size_t linear_scratch_bytes(const Context &ctx, const lt_op_limits &limits) {
    int most = LT_MAX(limits.rows, limits.logit_rows), rows = LT_MIN(most, kBatchRows);
    size_t ungated_bytes = sizeof(bf16) * LT_MIN(most, kGatedBatchRows) * limits.gated_rows;
    Carver cublas(nullptr), rounded(nullptr);
    Fp8Rows measured(cublas, rows, limits.matrix_cols);
    cublas.take<char>(ungated_bytes);
    if (most >= LT_DEQUANT_MIN_M)
        rounded.take<char>(LT_DEQUANT_SLAB_BYTES), rounded.take<char>(ungated_bytes);
    if (ctx.options.activations == LT_ACTIVATIONS_FP8)
        rounded.take<bf16>((size_t)rows * limits.matrix_cols);
    if (ctx.options.activations == LT_ACTIVATIONS_NVFP4)
        rounded.take<bf16>((size_t)LT_MIN(most, kNvfp4BatchRows) * limits.matrix_cols);
    size_t nvfp4_cublas = ctx.cublaslt_nvfp4 ? nvfp4_cublas_scratch_bytes(limits.matrix_cols) : 0;
    return std::max({cublas.used, rounded.used + (ctx.hopper ? LT_PERSISTENT_PARTIAL_BYTES : 0), nvfp4_cublas});
}

static void run_linear(Context &ctx, const lt_linear_params *p) {
    lt_gemm_plan plan = select_gemm(ctx, dense_problem(*p));
    if (plan.kernel == LT_GEMM_SM100_CUBLASLT && nvfp4_cublas_gemm(ctx, *p, ctx.workspace.scratch))
        return;
    int batch_rows = p->gated && plan.kernel == LT_GEMM_CUBLASLT ? kGatedBatchRows : kBatchRows;
    if (p->weight.dtype == LT_NVFP4)
        batch_rows = plan.act_quant == LT_ACT_NVFP4 ? kNvfp4BatchRows : p->rows;
    if (p->rows <= batch_rows)
        return run_dense_batch(ctx, *p);
    for (int first = 0; first < p->rows; first += batch_rows) {
        lt_linear_params batch = slice_rows(*p, first, LT_MIN(batch_rows, p->rows - first));
        run_linear(ctx, &batch);
    }
}

void linear(lt_backend *backend, const lt_linear_params *p) {
    run_linear(context(backend), p);
    context(backend).workspace.quantised = {};
}

} // namespace lt
