// Making NVFP4 weights on the device, in the order that this card's GEMMs read: from a checkpoint's rows, from BF16,
// or at random.
#include "kernels/cuda/quant/fp4_weights.cuh"
#include "kernels/cuda/quant/nvfp4_layout_cublas.cuh"
#include "kernels/cuda/quant/nvfp4_layout_sm90.cuh"
#include "kernels/cuda/quant/random.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kThreads = 256;

struct Target : Fp4Target {
    __host__ __device__ int row_runs() const { return LT_ROUND_UP(to.cols, LT_SCALE_BLOCK) / (4 * LT_NVFP4_GROUP); }
    __host__ __device__ int64_t runs() const { return (int64_t)LT_ROUND_UP(rows, LT_SCALE_BLOCK) * row_runs(); }
};

// A thread for every four groups. `source` gives the group at a matrix, row and column.
template <typename Source>
__global__ __launch_bounds__(kThreads) void store_kernel(Target target, bool sm90_layout, Source source) {
    pdl_wait(); // with no early trigger, because GEMMs load weights before they wait
    int64_t run = (int64_t)blockIdx.x * kThreads + threadIdx.x;
    if (run >= target.runs())
        return;
    int row = run / target.row_runs(), group = run % target.row_runs() * 4, index = target.first_index + blockIdx.y;
    auto given = [&](int col) { return row < target.rows && col < target.cols ? source(index, row, col) : Fp4Group{}; };
    Fp4Group groups[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        groups[i] = given((group + i) * LT_NVFP4_GROUP);

    const lt_matrix &to = target.to;
    if (sm90_layout) {
        store_sm90_nvfp4(fp4_data(to, index), to.cols, target.first_row + row, group, groups);
        return;
    }
    TiledFp4 tiled(fp4_data(to, index), to.rows, to.cols);
#pragma unroll
    for (int i = 0; i < 4; i++)
        tiled.store(target.first_row + row, group + i, groups[i]);
}

template <typename Source>
void store(Context &ctx, const char *name, const Target &target, int count, Source source) {
    dim3 grid(LT_CEIL_DIV(target.runs(), kThreads), count);
    launch(ctx, name, store_kernel<Source>, {grid, kThreads}, target, ctx.hopper, source);
}

struct FromCheckpoint {
    lt_pack_fp4_params p;

    __device__ Fp4Group operator()(int, int row, int col) const {
        return {*reinterpret_cast<const uint64_t *>(p.values + row * p.value_stride + col / 2),
                p.scales[row * p.scale_stride + col / LT_NVFP4_GROUP]};
    }
};

struct FromBf16 {
    lt_quantise_params p;

    __device__ Fp4Group operator()(int index, int row, int col) const {
        auto from = static_cast<const bf16 *>(p.from.data) + ((int64_t)index * p.from.rows + row) * p.from.cols + col;
        float global_scale = p.to.scales[index * lt_scale_rows(p.to.rows) + row / LT_SCALE_BLOCK];
        return Fp4Group::round(Eight::load(from), Eight::load(from + 8), global_scale);
    }
};

// The first group of a block row also writes the scales that the block row and its matrix share.
struct AtRandom {
    lt_randomise_params p;

    __device__ Fp4Group operator()(int index, int row, int col) const {
        constexpr float kGlobalScale = kLargestRandom / LT_NVFP4_RANGE;
        const lt_matrix &m = p.matrix;
        if (col == 0 && row % LT_SCALE_BLOCK == 0)
            m.scales[index * lt_scale_rows(m.rows) + row / LT_SCALE_BLOCK] = kGlobalScale * p.deviation;
        if (col == 0 && row == 0 && m.input_scales)
            m.input_scales[index] = LT_NVFP4_RANDOM_INPUT_SCALE;
        uint64_t key = lt_mix64(p.seed), at = ((uint64_t)index * m.rows + row) * m.cols + col;
        return Fp4Group::round(random_eight(key, at), random_eight(key, at + 8), kGlobalScale);
    }
};

} // namespace

void pack_fp4(lt_backend *backend, const lt_pack_fp4_params *p) {
    if (p->to.dtype == LT_MXFP4)
        return mxfp4_pack(context(backend), *p);
    store(context(backend), "pack_fp4", {Fp4Target::of(*p)}, 1, FromCheckpoint{*p});
}

void nvfp4_quantise(Context &ctx, const lt_quantise_params &p) {
    store(ctx, "quantise", {Fp4Target::of(p.to)}, p.to.count, FromBf16{p});
}

void nvfp4_randomise(Context &ctx, const lt_randomise_params &p) {
    store(ctx, "randomise", {Fp4Target::of(p.matrix)}, p.matrix.count, AtRandom{p});
}

} // namespace lt
