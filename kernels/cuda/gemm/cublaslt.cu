// Dense BF16, block-scaled FP8 and NVFP4 GEMMs through cuBLASLt, with a cache of its plans by shape.
//
// cuBLASLt is column-major, so it computes the transpose of what we store: out^T = W x^T, with the weights as operand A
// (transposed) and x as operand B. That is the "TN" form, the only one it has for FP8 on Hopper. In it, A's 128 x 128
// scales run along the columns of W, in rows padded to a multiple of four, and B's scales run along the rows of x.
#include "kernels/cuda/gemm/cublaslt.cuh"

#include <cublasLt.h>

#include <array>
#include <map>

namespace lt {

namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;
constexpr size_t kMaxPlans = 4096;
constexpr uint32_t kVectorBytes = 16;

// The descriptors and the algorithm for one shape. The library reads them during a call and keeps no reference.
struct Plan {
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatrixLayout_t weight = nullptr, x = nullptr, out = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatmulHeuristicResult_t choice{};
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS; // the first failure in making it

    Plan() = default;
    Plan(const Plan &) = delete;
    ~Plan() {
        if (preference)
            cublasLtMatmulPreferenceDestroy(preference);
        for (cublasLtMatrixLayout_t layout : {weight, x, out})
            if (layout)
                cublasLtMatrixLayoutDestroy(layout);
        if (operation)
            cublasLtMatmulDescDestroy(operation);
    }

    bool ok() const { return status == CUBLAS_STATUS_SUCCESS; }
    void note(cublasStatus_t result) { status = ok() ? result : status; }

    template <typename T>
    void set(cublasLtMatmulDescAttributes_t attribute, T value) {
        note(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value));
    }
    template <typename T>
    void prefer(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
        note(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
    }
    void point_at_scales(const CublasGemm &gemm) {
        set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.weight.scales);
        set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.x_scales);
    }
};

// The largest power of two, up to kVectorBytes, that divides the address of every row.
uint32_t alignment(const void *first_row, int64_t stride_bytes) {
    uint64_t bits = reinterpret_cast<uint64_t>(first_row) | static_cast<uint64_t>(stride_bytes) | kVectorBytes;
    return static_cast<uint32_t>(bits & -bits);
}

int64_t out_element_bytes(const CublasGemm &gemm) {
    return gemm.out_f32 ? 4 : 2;
}

uint32_t out_alignment(const CublasGemm &gemm) {
    return alignment(gemm.out, gemm.out_stride * out_element_bytes(gemm));
}

// A single row may come with any stride, but the library wants one that spans it.
CublasGemm with_spanning_strides(CublasGemm gemm) {
    if (gemm.rows == 1) {
        gemm.x_stride = gemm.weight.cols;
        gemm.out_stride = LT_ROUND_UP(gemm.weight.rows, 8);
    }
    return gemm;
}

bool follows_rules(const Context &ctx, const CublasGemm &gemm) {
    const lt_matrix &weight = gemm.weight;
    int64_t element_bytes = lt_dtype_bytes(weight.dtype);
    if (alignment(weight.data, weight.cols * element_bytes) < kVectorBytes ||
        alignment(gemm.x, gemm.x_stride * element_bytes) < kVectorBytes || gemm.x_stride < weight.cols ||
        gemm.out_stride < weight.rows)
        return false;
    if (weight.dtype != LT_FP8)
        return true;
    return ctx.hopper && gemm.rows % 4 == 0 && weight.rows * out_element_bytes(gemm) % kVectorBytes == 0 &&
           out_alignment(gemm) == kVectorBytes && alignment(weight.scales, 0) == kVectorBytes &&
           alignment(gemm.x_scales, 0) == kVectorBytes;
}

void make_plan(cublasLtHandle_t handle, const CublasGemm &gemm, Plan &plan) {
    const lt_matrix &weight = gemm.weight;
    cudaDataType_t in_type = weight.dtype == LT_NVFP4 ? CUDA_R_4F_E2M1
                             : weight.dtype == LT_FP8 ? CUDA_R_8F_E4M3
                                                      : CUDA_R_16BF;
    cudaDataType_t out_type = gemm.out_f32 ? CUDA_R_32F : CUDA_R_16BF;
    plan.note(cublasLtMatmulDescCreate(&plan.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    plan.note(cublasLtMatrixLayoutCreate(&plan.weight, in_type, weight.cols, weight.rows, weight.cols));
    plan.note(cublasLtMatrixLayoutCreate(&plan.x, in_type, weight.cols, gemm.rows, gemm.x_stride));
    plan.note(cublasLtMatrixLayoutCreate(&plan.out, out_type, weight.rows, gemm.rows, gemm.out_stride));
    plan.note(cublasLtMatmulPreferenceCreate(&plan.preference));
    if (!plan.ok())
        return;

    plan.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    plan.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_N);
    if (weight.dtype != LT_BF16) {
        bool fp4 = weight.dtype == LT_NVFP4;
        plan.set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                          fp4 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
        plan.set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                          fp4 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
        plan.point_at_scales(gemm); // the heuristic refuses these modes without them
    }
    plan.prefer<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    // The other ways to split the columns round their partial sums to BF16.
    plan.prefer<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    plan.prefer<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, kVectorBytes);
    plan.prefer<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, kVectorBytes);
    plan.prefer<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment(gemm));
    plan.prefer<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment(gemm));
    if (!plan.ok())
        return;

    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle, plan.operation, plan.weight, plan.x, plan.out,
                                                           plan.out, plan.preference, 1, &plan.choice, &found);
    // The library has three ways to say that it has no kernel for a shape.
    bool refused = status == CUBLAS_STATUS_INVALID_VALUE || (status == CUBLAS_STATUS_SUCCESS && found == 0);
    plan.note(refused ? CUBLAS_STATUS_NOT_SUPPORTED : status);
}

} // namespace

struct Blas {
    cublasLtHandle_t handle = nullptr;
    void *workspace = nullptr;
    std::map<std::array<int64_t, 8>, Plan> plans;

    Plan &plan_for(const CublasGemm &p) {
        std::array<int64_t, 8> shape = {p.rows,     p.weight.rows, p.weight.cols, p.weight.dtype,
                                        p.x_stride, p.out_stride,  p.out_f32,     out_alignment(p)};
        if (auto known = plans.find(shape); known != plans.end())
            return known->second;
        if (plans.size() == kMaxPlans)
            plans.clear();
        Plan &plan = plans[shape];
        make_plan(handle, p, plan);
        return plan;
    }
};

Blas *blas_open(Context &ctx) {
    Blas *blas = new Blas;
    if (cublasStatus_t status = cublasLtCreate(&blas->handle))
        fail(ctx, "starting cuBLASLt", cublasLtGetStatusString(status));
    else if (check(ctx, cudaMalloc(&blas->workspace, kWorkspaceBytes), "allocating cuBLASLt's workspace"))
        return blas;
    blas_close(blas);
    return nullptr;
}

void blas_close(Blas *blas) {
    if (!blas)
        return;
    blas->plans.clear();
    cudaFree(blas->workspace);
    if (blas->handle)
        cublasLtDestroy(blas->handle);
    delete blas;
}

bool cublas_gemm(Context &ctx, const CublasGemm &given) {
    if (given.rows == 0)
        return true;
    CublasGemm gemm = with_spanning_strides(given);
    if (!follows_rules(ctx, gemm))
        return false;
    Blas &blas = *ctx.blas;
    Plan &plan = blas.plan_for(gemm);
    if (plan.ok() && gemm.weight.dtype != LT_BF16)
        plan.point_at_scales(gemm);
    const float one = 1, zero = 0;
    if (plan.ok())
        plan.note(cublasLtMatmul(blas.handle, plan.operation, &one, gemm.weight.data, plan.weight, gemm.x, plan.x,
                                 &zero, gemm.out, plan.out, gemm.out, plan.out, &plan.choice.algo, blas.workspace,
                                 kWorkspaceBytes, ctx.stream));
    if (plan.status == CUBLAS_STATUS_NOT_SUPPORTED)
        return false;
    if (!plan.ok())
        fail(ctx, "cuBLASLt", cublasLtGetStatusString(plan.status));
    return true;
}

} // namespace lt
