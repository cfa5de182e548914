// Making MXFP4 weights on the device, in the order of mxfp4_layout.cuh: from a checkpoint's rows, or at random.
#include "kernels/cuda/quant/fp4_weights.cuh"
#include "kernels/cuda/quant/mxfp4_layout.cuh"
#include "kernels/cuda/quant/random.cuh"

namespace lt {
namespace {

constexpr int kThreads = 1024;

// Thirty-two values as a checkpoint holds them.
struct MxGroup {
    uint64_t codes[2];
    int scale;

    // Such a group may have any scale, which must not add to its block row's spread.
    __device__ bool is_zero() const {
        return ((codes[0] | codes[1]) & 0x7777777777777777) == 0 && scale != LT_E8M0_NAN;
    }

    __device__ uint4 reordered() const {
        uint32_t words[4] = {};
#pragma unroll
        for (int column = 0; column < LT_MXFP4_GROUP; column++)
            words[column % 8 / 2] |= (codes[column / 16] >> column % 16 * 4 & 15) << (column / 8 + column % 2 * 4) * 4;
        return {words[0], words[1], words[2], words[3]};
    }
};

// A thread block for each 128 rows. It goes over the groups twice: for the range of their scales, and to store them.
template <typename Source>
__global__ __launch_bounds__(kThreads) void store_kernel(Fp4Target target, Source source) {
    __shared__ int top, bottom;
    pdl_wait(); // with no early trigger, because GEMMs load weights before they wait
    const lt_matrix &to = target.to;
    int index = target.first_index + blockIdx.y, first_row = blockIdx.x * LT_SCALE_BLOCK;
    int groups = LT_ROUND_UP(to.cols, LT_SCALE_BLOCK) / LT_MXFP4_GROUP;
    auto given = [&](int at) {
        int row = first_row + at / groups, col = at % groups * LT_MXFP4_GROUP;
        return row < target.rows && col < target.cols ? source(index, row, col) : MxGroup{};
    };

    int largest = 0, smallest = LT_E8M0_NAN;
    if (threadIdx.x == 0)
        top = largest, bottom = smallest;
    __syncthreads();
    for (int at = threadIdx.x; at < LT_SCALE_BLOCK * groups; at += kThreads)
        if (MxGroup group = given(at); !group.is_zero())
            largest = max(largest, group.scale), smallest = min(smallest, group.scale);
    atomicMax(&top, largest), atomicMin(&bottom, smallest);
    __syncthreads();

    int top_row = target.first_row + first_row;
    if (threadIdx.x == 0)
        reinterpret_cast<MxBlockRow *>(to.scales)[index * lt_scale_rows(to.rows) + top_row / LT_SCALE_BLOCK] = {
            uint8_t(top), uint8_t(max(0, top - bottom))};
    for (int at = threadIdx.x; at < LT_SCALE_BLOCK * groups; at += kThreads) {
        MxGroup group = given(at);
        uint8_t *chunk = mx_chunk(to, index, top_row, at % groups / 4);
        *reinterpret_cast<uint4 *>(chunk + mx_value_offset(at / groups, at % 4)) = group.reordered();
        chunk[mx_scale_offset(at / groups, at % 4)] = max(0, kMxTopScale - (group.is_zero() ? 0 : top - group.scale));
    }
}

template <typename Source>
void store(Context &ctx, const char *name, const Fp4Target &target, int count, Source source) {
    launch(ctx, name, store_kernel<Source>, {dim3(lt_scale_rows(target.rows), count), kThreads}, target, source);
}

struct FromCheckpoint {
    lt_pack_fp4_params p;

    __device__ MxGroup operator()(int, int row, int col) const {
        auto codes = reinterpret_cast<const uint64_t *>(p.values + row * p.value_stride + col / 2);
        return {{codes[0], codes[1]}, p.scales[row * p.scale_stride + col / LT_MXFP4_GROUP]};
    }
};

struct AtRandom {
    lt_randomise_params p;

    __device__ MxGroup operator()(int index, int row, int col) const {
        uint64_t key = lt_mix64(p.seed), at = ((uint64_t)index * p.matrix.rows + row) * p.matrix.cols + col;
        float chance = uint32_t(random_bits(key, at + 2) >> 40) * 0x1p-24f;
        return {{random_bits(key, at), random_bits(key, at + 1)}, lt_random_e8m0(p.deviation, chance)};
    }
};

} // namespace

void mxfp4_pack(Context &ctx, const lt_pack_fp4_params &p) {
    store(ctx, "pack_fp4", Fp4Target::of(p), 1, FromCheckpoint{p});
}

void mxfp4_randomise(Context &ctx, const lt_randomise_params &p) {
    store(ctx, "randomise", Fp4Target::of(p.matrix), p.matrix.count, AtRandom{p});
}

} // namespace lt
