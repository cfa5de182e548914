// The GEMM kernels' launchers, and the dispatch among them. kernels/select/gemm.c chooses the kernel and its tiling.
#pragma once

#include "kernels/cuda/gemm/fused_work.cuh"
#include "kernels/cuda/gemm/problem.cuh"
#include "kernels/cuda/quant/activations.cuh"

namespace lt {

// Keeps the start of the scratch from the operations that are queued while it lives.
struct ScratchLease {
    Workspace &workspace;
    void *memory;
    size_t bytes;

    ScratchLease(Context &ctx, size_t wanted)
        : workspace(ctx.workspace), memory(workspace.scratch), bytes(LT_ROUND_UP(wanted, 1024)) {
        workspace.scratch = static_cast<char *>(memory) + bytes, workspace.scratch_bytes -= bytes;
    }
    ScratchLease(const ScratchLease &) = delete;
    ~ScratchLease() { workspace.scratch = memory, workspace.scratch_bytes += bytes; }
};

// ---- dispatch.cu ----

lt_gemm_plan select_gemm(const Context &ctx, const GemmProblem &problem, uint32_t excluded = 0);

// Launches the plan's kernel, which must be one that reads BF16 activations, on x as it is.
void launch_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan);

// Rounds the problem's activations to NVFP4 into BF16 rows of `to`, one for each row that is written, and makes those
// its input. With `gate_up`, the activations are that matrix's ungated results, and SwiGLU is applied first. `to` may
// be the input itself if x_divisor is 1.
void round_input_to_nvfp4(Context &ctx, GemmProblem &problem, const lt_matrix *gate_up, bf16 *to, int64_t to_stride);

// Dense rows are rounded to NVFP4 in batches of this many, which bounds the scratch.
constexpr int kNvfp4BatchRows = 2048;

// ---- Kernels that read BF16 activations ----

void dequant_gemm(Context &ctx, const GemmProblem &problem);
// `second` is another GEMM of the same input, in BF16 or the same type. A norm after the first leaves
// splitk_norm_parts() sums of squares.
void splitk_gemm(Context &ctx, const lt_gemm_plan &plan, const lt_linear_params &p,
                 const lt_linear_params *second = nullptr, const FusedWork &fused = {});
constexpr int splitk_norm_parts(int dim) {
    return 2 * LT_CEIL_DIV(dim, LT_SPLITK_TILE_N);
}
// With K splits, which only `linear` has, it uses the last LT_PERSISTENT_PARTIAL_BYTES of the scratch.
void persistent_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan);
void mma_gemv(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan);
void mma_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan);

// Fills ctx.splitk_clusters. Called once, on sm90.
void query_splitk_occupancy(Context &ctx);

// ---- Kernels that may read quantised activations, `x`, in place of the problem's own ----

// With FP8 weights it reads `x`, and a gated GEMM writes FP8 to `out` if that has memory. With a routing, a gated GEMM
// writes its rows sorted by expert and times their routing weights, and an ungated one reads them in that order.
void cooperative_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan, const Fp8Rows &x = {},
                      const Fp8Rows &out = {});
void w4a8_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan, const Fp8TokenRows &x);

// ---- sm100_cublaslt.cu ----

// Quantises x to NVFP4 and multiplies. Returns false if the library refuses the shape, or its sums would not fit in
// the scratch.
bool nvfp4_cublas_gemm(Context &ctx, const lt_linear_params &p, void *scratch);
size_t nvfp4_cublas_scratch_bytes(int cols);

// Sets ctx.cublaslt_nvfp4 if cuBLASLt gives sm80_mma's results, and leaves a notice for the user if not.
void self_test_nvfp4_cublas(Context &ctx);

} // namespace lt
