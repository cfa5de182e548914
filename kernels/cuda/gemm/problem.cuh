// Products of BF16 activations with weights that are widened in registers, and what their kernels share.
#pragma once

#include "kernels/cuda/ptx/sm90_tma.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// Row r of matrix i reads x + r * x_stride + i * x_matrix_stride, and is written likewise. With a routing, matrix i
// takes only its members instead: pick p reads row p / x_divisor and writes row p. A routing without `members` is the
// masked layout, in which expert e's j-th pick is e * p.rows + j.
struct GemmProblem {
    lt_linear_params p;
    lt_routing routing; // count is null without one
    int x_divisor;
    bool weighted;      // by routing.weight
    bool routing_ready; // it was complete before the previous kernel released this one
    bool x_rounded;     // x holds NVFP4 values, so the results are multiplied by weight.input_scales
};

// For weights of every type on every card, except for NVFP4 in the order that Hopper keeps it.
void mma_gemm(Context &ctx, const GemmProblem &product);

// For FP8 and 4-bit weights on Hopper. It uses the last kStreamingScratchBytes of the scratch, which are set aside.
void persistent_gemm(Context &ctx, const GemmProblem &product);
constexpr size_t kStreamingScratchBytes = 32 << 20;

// For dense or batched BF16 and FP8 weights and few rows, on Hopper.
bool suits_splitk_gemm(const Context &ctx, const lt_linear_params &p);
void splitk_gemm(Context &ctx, const lt_linear_params &p);

// The best of these for BF16, FP8 or MXFP4 weights.
void unrounded_product(Context &ctx, const GemmProblem &product);

// The two Products of the experts, which meet in `hidden`: [rows * picks][down.cols].
inline GemmProblem gate_up_product(const lt_experts_params &p, void *hidden) {
    return {
        {p.rows, p.gate_up, nullptr, true, p.x, p.gate_up.cols, 0, hidden, p.down.cols}, p.routing, p.routing.picks};
}

inline GemmProblem down_product(const lt_experts_params &p, const void *hidden) {
    return {{p.rows, p.down, nullptr, false, hidden, p.down.cols, 0, p.out, p.down.rows}, p.routing, 1, true};
}

// The GemmProblem of a masked grouped operation.
inline GemmProblem masked_product(const lt_grouped_params &p) {
    GemmProblem product{
        {p.max_rows, p.weight, nullptr, p.gated, p.x, p.weight.cols, 0, p.out, p.weight.rows >> p.gated}};
    product.routing.experts = p.weight.count, product.routing.count = const_cast<int32_t *>(p.count);
    product.x_divisor = 1;
    return product;
}

__host__ __device__ inline size_t matrix_bytes(const lt_matrix &weight) {
    return lt_matrix_bytes(weight.dtype, weight.rows, weight.cols);
}

// The matrices from `first` on.
inline lt_matrix some_of(lt_matrix weight, int first, int count) {
    weight.data = static_cast<char *>(weight.data) + first * matrix_bytes(weight);
    weight.scales += first * lt_scale_rows(weight.rows) * (lt_is_4bit(weight.dtype) ? 1 : lt_scale_stride(weight.cols));
    weight.input_scales += weight.dtype == LT_NVFP4 ? first : 0;
    weight.count = count;
    return weight;
}

// Runs a masked product as many experts at a time as have room in the scratch for a rounded copy of their rows.
template <typename Run>
void in_batches_of_experts(Context &ctx, const lt_grouped_params &p, Run run) {
    size_t x_size = (size_t)p.max_rows * p.weight.cols, out_size = (size_t)p.max_rows * (p.weight.rows >> p.gated);
    size_t room = ctx.workspace.scratch_bytes - (ctx.hopper ? kStreamingScratchBytes : 0);
    int batch = LT_MIN(room / LT_MAX(x_size * sizeof(bf16), 1), (size_t)p.weight.count);
    if (batch == 0)
        return fail(ctx, "grouped", "one expert's rounded rows do not fit in the workspace");
    for (int first = 0; first < p.weight.count; first += batch)
        run(lt_grouped_params{
            p.max_rows, p.count + first, some_of(p.weight, first, LT_MIN(batch, p.weight.count - first)), p.gated,
            static_cast<const bf16 *>(p.x) + first * x_size, static_cast<bf16 *>(p.out) + first * out_size});
}

// How many rows a matrix can be expected to get. Of a masked product, only the most is known.
inline int rows_each(const GemmProblem &product) {
    const lt_routing &routing = product.routing;
    return routing.members ? product.p.rows * routing.picks / routing.experts / LT_MAX(routing.spread, 1)
                           : product.p.rows;
}

// Up to `capacity` members of one expert.
struct Group {
    int expert, first, size; // size is 0 past the last group
};

// The index-th group, in order of experts. A whole warp calls it. `capacity` is a power of two.
__device__ __forceinline__ Group find_group(const lt_routing &routing, int capacity, int index) {
    int each = LT_CEIL_DIV(routing.experts, 32), begin = threadIdx.x % 32 * each;
    int end = min(begin + each, routing.experts), shift = __ffs(capacity) - 1, own = 0;
    auto groups_of = [&](int e) { return (routing.count[e] + capacity - 1) >> shift; };
#pragma unroll 3
    for (int e = begin; e < end; e++)
        own += groups_of(e);
    int rest = index - (warp_prefix_sum(own) - own);
    Group group{};
    if (rest >= 0 && rest < own) {
        int e = begin;
#pragma unroll 1
        for (; rest >= groups_of(e); e++)
            rest -= groups_of(e);
        group = {e, rest * capacity, min(capacity, routing.count[e] - rest * capacity)};
    }
    return {__reduce_add_sync(kAllLanes, group.expert), __reduce_add_sync(kAllLanes, group.first),
            __reduce_add_sync(kAllLanes, group.size)};
}

// The row that a group's token is written to.
__device__ __forceinline__ int member(const GemmProblem &product, const Group &group, int token) {
    int at = group.first + token, masked = group.expert * product.p.rows + at;
    return product.routing.members ? product.routing.members[masked] : product.routing.count ? masked : at;
}

// Memory is idle while the router runs, so the first blocks draw the weights that are sure to be needed into L2.
__device__ __forceinline__ void prefetch_shared_experts(const GemmProblem &product) {
#if LT_HOPPER
    constexpr size_t kPiece = 8 << 10, kMostBytes = 16 << 20;
    constexpr unsigned kBlocks = kMostBytes / kPiece / 32;
    if (threadIdx.x >= 32 || blockIdx.x >= kBlocks)
        return;
    size_t each = matrix_bytes(product.p.weight), bytes = product.routing.shared * each;
    size_t at = (threadIdx.x * kBlocks + blockIdx.x) * kPiece;
    auto end = static_cast<const char *>(product.p.weight.data) + product.p.weight.count * each;
    if (at + kPiece <= bytes)
        tma_prefetch_l2(end - bytes + at, kPiece);
#endif
}

// A product's first act. Releasing only after the wait is what lets the next kernel count on routing_ready.
__device__ __forceinline__ void open_product(const GemmProblem &product) {
    if (product.routing.count && !product.routing_ready) {
        prefetch_shared_experts(product);
        pdl_wait();
    }
    pdl_trigger();
}

// The gate of a matrix with this `limit`. NaN stays NaN.
__device__ __forceinline__ float swiglu(float gate, float up, float limit) {
    float most = limit > 0 ? limit : INFINITY;
    asm("min.NaN.f32 %0, %0, %2;\nmin.NaN.f32 %1, %1, %2;" : "+f"(gate), "+f"(up) : "f"(most));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-most));
    return silu(gate) * up;
}

__device__ __forceinline__ Eight swiglu(Eight gate, const Eight &up, float limit) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        gate.v[i] = swiglu(gate.v[i], up.v[i], limit);
    return gate;
}

// Adds the bias and stores one result in the row that starts at element `row_start`.
__device__ __forceinline__ void store_one(const lt_linear_params &p, int64_t row_start, int column, float value) {
    value += p.bias ? p.bias[column] : 0;
    if (p.out_f32)
        static_cast<float *>(p.out)[row_start + column] = value;
    else
        static_cast<bf16 *>(p.out)[row_start + column] = __float2bfloat16(value);
}

// Places the bits of two E4M3 values in a BF16 pair. That gives the values over kFp8Factor, subnormals
// included, and the tensor cores keep enough of such small sums.
constexpr float kFp8Factor = 0x1p120f;

template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t widen_fp8_bytes(uint32_t four) {
    uint32_t sign_extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(four), "n"(0x8080 + kLow * 0x11 + kHigh * 0x1100));
    return sign_extended << 4 & 0x87F087F0;
}

template <int kHalf>
__device__ __forceinline__ uint32_t widen_fp8(uint32_t four) {
    return widen_fp8_bytes<2 * kHalf, 2 * kHalf + 1>(four);
}

// No routing of `rows` tokens has more groups than this.
inline int most_groups(const lt_routing &routing, int rows, int capacity) {
    if (!routing.members)
        return routing.experts * LT_CEIL_DIV(rows, capacity);
    int picks = rows * routing.picks;
    return LT_MIN(picks, routing.experts + (rows > capacity ? picks / capacity : 0));
}

} // namespace lt
