// RMS normalisation, a block for each row.
#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kMostThreads = 1024, kMostEach = 2;

// Each thread holds kEach runs of eight values, which load(column) provides.
template <int kEach, typename Load>
__device__ __forceinline__ void normalise(int dim, const float *weight, float eps, bf16 *out, Load load) {
    __shared__ float warp_squares[32];
    Eight value[kEach], factor[kEach];
    auto column = [](int i) { return (i * blockDim.x + threadIdx.x) * 8; };
    pdl_trigger();
#pragma unroll
    for (int i = 0; i < kEach; i++)
        factor[i] = column(i) < dim ? Eight::load(weight + column(i)) : Eight{};
    pdl_wait();
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; i++) {
        value[i] = column(i) < dim ? load(column(i)) : Eight{};
        squares += value[i].dot(value[i]);
    }
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0)
        warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warp_squares[threadIdx.x % 32] : 0);
    float inverse_rms = rsqrtf(squares / dim + eps);
#pragma unroll
    for (int i = 0; i < kEach; i++)
        if (column(i) < dim)
            (value[i] * inverse_rms * factor[i]).store(out + column(i));
}

template <int kEach>
__global__ __launch_bounds__(kMostThreads) void add_norm_kernel(lt_add_norm_params p) {
    constexpr int kInFlight = kEach == 1 ? 9 : 3;
    normalise<kEach>(p.dim, p.weight, p.eps, static_cast<bf16 *>(p.out) + (size_t)blockIdx.x * p.dim, [&](int column) {
        size_t row = p.gather ? p.gather[blockIdx.x] : blockIdx.x;
        float *residual = p.residual + row * p.dim + column;
        auto addends = static_cast<const bf16 *>(p.addends) + row * p.addend_count * p.dim + column;
        Eight sum = Eight::load(residual);
        for (int first = 0; first < p.addend_count; first += kInFlight) {
            uint4 addend[kInFlight] = {};
#pragma unroll
            for (int i = 0; i < kInFlight; i++)
                if (first + i < p.addend_count)
                    addend[i] = *reinterpret_cast<const uint4 *>(addends + (first + i) * p.dim);
#pragma unroll
            for (int i = 0; i < kInFlight; i++)
                sum += Eight::from_bf16(addend[i]);
        }
        if (!p.gather && p.addend_count)
            sum.store(residual);
        return sum;
    });
}

template <int kEach>
__global__ __launch_bounds__(kMostThreads) void norm_kernel(lt_norm_params p) {
    bf16 *x = static_cast<bf16 *>(p.x) + blockIdx.x * p.x_stride;
    normalise<kEach>(p.dim, p.weight, p.eps, x, [&](int column) { return Eight::load(x + column); });
}

template <typename Params>
void launch_norm(Context &ctx, const Params &p, void (*narrow)(Params), void (*wide)(Params)) {
    if (p.dim > 8 * kMostEach * kMostThreads)
        return fail(ctx, "norm", "rows of more than 16,384 values are not supported");
    int threads = LT_MIN(LT_ROUND_UP(p.dim / 8, 32), kMostThreads);
    launch(ctx, "norm", p.dim <= 8 * kMostThreads ? narrow : wide, {dim3(p.rows), dim3(threads)}, p);
}

} // namespace

void add_norm(lt_backend *backend, const lt_add_norm_params *p) {
    launch_norm(context(backend), *p, add_norm_kernel<1>, add_norm_kernel<kMostEach>);
}

void norm(lt_backend *backend, const lt_norm_params *p) {
    launch_norm(context(backend), *p, norm_kernel<1>, norm_kernel<kMostEach>);
}

} // namespace lt
