// Making weights on the device: seeded random matrices, and block FP8 from BF16.
#include "kernels/cuda/quant/fp4_weights.cuh"
#include "kernels/cuda/quant/random.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {

namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// A warp for each row. Every FP8 block stores its values with a gain of its own, which its scale undoes.
__global__ void __launch_bounds__(kThreads) randomise_kernel(lt_randomise_params p) {
    pdl_trigger_and_wait();
    const lt_matrix m = p.matrix;
    int64_t line = static_cast<int64_t>(blockIdx.x) * kWarps + threadIdx.x / 32;
    if (line >= static_cast<int64_t>(m.count) * m.rows)
        return;
    int row = static_cast<int>(line % m.rows);
    int side = lt_fp8_block(&m);
    int64_t first_scale = (line / m.rows * lt_fp8_scale_rows(&m) + row / side) * lt_fp8_scale_stride(&m);
    uint64_t value_key = lt_mix64(p.seed), gain_key = lt_mix64(~p.seed);

    for (int col = threadIdx.x % 32 * 8; col < m.cols; col += 32 * 8) {
        int64_t index = line * m.cols + col;
        Eight values = random_eight(value_key, index);
        if (m.dtype != LT_FP8) {
            (values * p.deviation).store(static_cast<bf16 *>(m.data) + index);
            continue;
        }
        int64_t block = first_scale + col / side;
        float gain = static_cast<float>(32 + (random_bits(gain_key, block) >> 32) % 97); // 128 * 3.46 fits E4M3
        float scale = lt_has_fine_scales(&m) ? raise_to_power_of_two(p.deviation / gain) : p.deviation / gain;
        if (lt_has_fine_scales(&m) && scale != 0)
            gain = p.deviation / scale;
        *reinterpret_cast<uint2 *>(static_cast<char *>(m.data) + index) = (values * gain).to_fp8();
        if (row % side == 0 && col % side == 0)
            m.scales[block] = scale;
    }
}

// A thread block for each block of 128 x 128 weights.
__global__ void __launch_bounds__(kThreads) quantise_kernel(lt_quantise_params p) {
    constexpr int kThreadsPerRow = LT_SCALE_BLOCK / 8, kRowsPerPass = kThreads / kThreadsPerRow;
    constexpr int kPasses = LT_SCALE_BLOCK / kRowsPerPass;
    __shared__ float warp_largest[kWarps];
    pdl_trigger_and_wait();
    int rows = p.from.rows, cols = p.from.cols;
    int first_row = blockIdx.y * LT_SCALE_BLOCK + threadIdx.x / kThreadsPerRow;
    int col = blockIdx.x * LT_SCALE_BLOCK + threadIdx.x % kThreadsPerRow * 8;
    int64_t matrix = blockIdx.z;
    auto inside = [&](int pass) { return first_row + pass * kRowsPerPass < rows && col < cols; };
    auto index = [&](int pass) { return (matrix * rows + first_row + pass * kRowsPerPass) * cols + col; };

    Eight values[kPasses];
    float largest = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
        values[pass] = inside(pass) ? Eight::load(static_cast<const bf16 *>(p.from.data) + index(pass)) : Eight{};
        largest = fmaxf(largest, values[pass].largest_magnitude());
    }
    largest = warp_max(largest);
    if (threadIdx.x % 32 == 0)
        warp_largest[threadIdx.x / 32] = largest;
    __syncthreads();
    float scale = lt_fp8_scale(warp_max<kWarps>(warp_largest[threadIdx.x % kWarps]));

    if (threadIdx.x == 0)
        p.to.scales[(matrix * lt_scale_rows(rows) + blockIdx.y) * lt_scale_stride(cols) + blockIdx.x] = scale;
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[pass].v[i] /= scale;
        if (inside(pass))
            *reinterpret_cast<uint2 *>(static_cast<char *>(p.to.data) + index(pass)) = values[pass].to_fp8();
    }
}

} // namespace

void randomise(lt_backend *backend, const lt_randomise_params *p) {
    if (p->matrix.dtype == LT_NVFP4)
        return nvfp4_randomise(context(backend), *p);
    if (p->matrix.dtype == LT_MXFP4)
        return mxfp4_randomise(context(backend), *p);
    dim3 grid(LT_CEIL_DIV(static_cast<int64_t>(p->matrix.count) * p->matrix.rows, kWarps));
    launch(context(backend), "randomise", randomise_kernel, {grid, kThreads}, *p);
}

void quantise(lt_backend *backend, const lt_quantise_params *p) {
    if (p->to.dtype == LT_NVFP4)
        return nvfp4_quantise(context(backend), *p);
    dim3 grid(LT_CEIL_DIV(p->from.cols, LT_SCALE_BLOCK), lt_scale_rows(p->from.rows), p->from.count);
    launch(context(backend), "quantise", quantise_kernel, {grid, kThreads}, *p);
}

} // namespace lt
