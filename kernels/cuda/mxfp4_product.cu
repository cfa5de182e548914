// MXFP4 weights times FP8 activations on Hopper's FP8 tensor cores.
//
// Two warpgroups take stages from the ring, each 128 weight rows in two halves. They widen the weights to E5M2 in
// registers, by byte tables that include each group's scale, and multiply them by up to 128 tokens. E5M2 holds 27
// neighbouring scales exactly. A band whose scales spread further is multiplied once for each such window.
#include "kernels/cuda/fp8_product.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace lt {
namespace {

using namespace ring;

// A gated tile's results meet in shared memory, since a token's are rounded together.
constexpr int kStagedRowBytes = kBand * sizeof(bf16) + 32;

#if LT_HOPPER

using MxRing = Ring<LT_MXFP4, LT_FP8>;

constexpr int kMultiplierWarps = 8;

// Below these, weights are further under their band's largest than float32 reaches.
constexpr int kMostWindows = 5;

// A thread has two rows in each half. Gated, the halves are gate rows and their up rows. The rows are spread so that a
// transposed warp has neighbouring results in each lane, of which this is the first.
template <bool kGated>
__device__ __forceinline__ int first_column(int quad) {
    return (kGated ? 4 : 8) * (4 * (threadIdx.x / 32 - 4) + quad);
}

using Operands = uint32_t[4][4];

template <bool kGated>
struct Weights {
    uint32_t value_place, scale_place, marks;
    uint32_t values[2][4], scales[2];

    __device__ __forceinline__ Weights() {
        int g = threadIdx.x % 32 / 4, row = first_column<kGated>(g / 2) + g % 2, chunk = row / kBand * kMxChunkBytes;
        value_place = chunk + mx_value_offset(row % kBand, threadIdx.x % 4);
        scale_place = chunk + mx_scale_offset(row % kBand, threadIdx.x % 4);
        marks = kMxMarks + threadIdx.y; // or the compiler would make the constant anew for each use
    }
    __device__ __forceinline__ void open(const MxRing &ring, int half) {
        uint32_t stage = shared_address(ring.weights());
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int row = kGated ? 2 * r : 4 * half + 2 * r, chunk = kGated ? half * kMxChunkBytes : 0;
            asm volatile("ld.shared.u8 %0, [%1];" : "=r"(scales[r]) : "r"(stage + scale_place + chunk + 4 * row));
            load_shared(values[r], ((stage + value_place) ^ mx_value_offset(row, 0)) + chunk);
        }
    }
    // With `kWide`, only the groups whose scales lie in `window` count.
    template <bool kWide = false>
    __device__ __forceinline__ void widen(Operands &to, int begin, int end, int window = 0) const {
#pragma unroll
        for (int i = 2 * begin; i < 2 * end; i++) {
            int k = i / 2, r = i % 2;
            uint32_t depth = kMxTopScale - scales[r] - window * kMxWindow;
            MxTable table = !kWide || depth < kMxWindow ? MxTable::at(depth) : MxTable::zeros();
            to[k][r] = table.widen(values[r][k], marks), to[k][r + 2] = table.widen(values[r][k] >> 16, marks);
        }
    }
};

// Starts part of block = one half's weights times x.
template <int kSums>
__device__ __forceinline__ void start_products(const MxRing &ring, const Operands &operands, int begin, int end,
                                               float (&block)[kSums]) {
    Operand x(ring.x());
    begin_products();
#pragma unroll
    for (int k = begin; k < end; k++)
        product_e5m2(block, operands[k], x.at(32 * k), k > 0);
    if (end == 4)
        commit_products();
}

// sum[4 j + 2 r + c] is the thread's row r for token 8 j + 2 (lane % 4) + c.
template <int kSums>
__device__ __forceinline__ void add_scaled(const float *scales, float4 four, float factor, float (&block)[kSums],
                                           float (&sum)[kSums]) {
    pin(block);
#pragma unroll
    for (int j = 0; j < kSums / 8; j++) {
        float scale[4] = {four.x * factor, four.y * factor, four.z * factor, four.w * factor};
        if (j + 1 < kSums / 8)
            four = reinterpret_cast<const float4 *>(scales)[j + 1];
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum[8 * j + i] += block[8 * j + i] * scale[i / 4 * 2 + i % 2];
    }
    pin(sum);
}

template <int kSums>
__device__ __forceinline__ void store_plain(const MxRing &ring, const float (&sum)[2][kSums]) {
    const lt_linear_params &p = ring.job.p;
    int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4, size = ring.notice().tile.size,
        column = first_column<false>(quad);
    const Destination *destination = ring.destinations();
    float factor = ring.notice().scale[column / kBand] * kMxFp8Factor;
    bf16 *out = static_cast<bf16 *>(p.out) + ring.notice().tile.row_block * 2 * kBand + column;
#pragma unroll
    for (int j = 0; j < kSums / 4; j++) {
        float a = destination[8 * j + 2 * quad].weight * factor, b = destination[8 * j + 2 * quad + 1].weight * factor;
        auto two = [&](int half, int r) {
            return transposed(pack_bf16(sum[half][4 * j + 2 * r] * a, sum[half][4 * j + 2 * r + 1] * b));
        };
        uint4 eight{two(0, 0), two(0, 1), two(1, 0), two(1, 1)};
        if (8 * j + g < size)
            *reinterpret_cast<uint4 *>(out + destination[8 * j + g].row * p.out_stride) = eight;
    }
}

template <int kSums>
__device__ __forceinline__ void stage_gated(const MxRing &ring, const float (&sum)[2][kSums]) {
    float gate = ring.notice().scale[0] * kMxFp8Factor, up = ring.notice().scale[1] * kMxFp8Factor;
    uint8_t *to = ring.memory + shared_bytes(ring.job) + threadIdx.x % 32 / 4 * kStagedRowBytes +
                  first_column<true>(threadIdx.x % 4) * sizeof(bf16);
    auto one = [&](int i) { return swiglu(sum[0][i] * gate, sum[1][i] * up, ring.job.p.weight.limit); };
    sync_threads(2, 32 * kMultiplierWarps); // the last tile's have left
#pragma unroll
    for (int j = 0; j < kSums / 4; j++)
        *reinterpret_cast<uint2 *>(to + 8 * j * kStagedRowBytes) = {
            transposed(pack_bf16(one(4 * j), one(4 * j + 1))), transposed(pack_bf16(one(4 * j + 2), one(4 * j + 3)))};
}

__device__ __forceinline__ void send_staged(const MxRing &ring, const Fp8Rows &hidden) {
    const lt_linear_params &p = ring.job.p;
    int thread = threadIdx.x - kWarpgroup, piece = thread % kLanesPerBlock, size = ring.notice().tile.size;
    int column = ring.notice().tile.row_block * kBand + 8 * piece;
    sync_threads(2, 32 * kMultiplierWarps);
#pragma unroll 4
    for (int first = 0; first < size; first += 32 * kMultiplierWarps / kLanesPerBlock) {
        int token = first + thread / kLanesPerBlock, row = ring.destinations()[token].row;
        uint4 eight =
            reinterpret_cast<const uint4 *>(ring.memory + shared_bytes(ring.job) + token * kStagedRowBytes)[piece];
        if (!p.out)
            RoundedEight(Eight::from_bf16(eight)).store(hidden, row, column, token < size);
        else if (token < size)
            *reinterpret_cast<uint4 *>(static_cast<bf16 *>(p.out) + row * p.out_stride + column) = eight;
    }
}

// The first columns of a half are widened while the half before is scaled, and the rest while those are multiplied.
template <bool kGated, int kSums>
__device__ __forceinline__ void multiply_narrow(MxRing &ring, float (&sum)[2][kSums]) {
    Weights<kGated> weights;
    Operands operands;
    int lane_scales = __shfl_sync(kAllLanes, threadIdx.x % 4 * kLaneScales, threadIdx.x % 32); // cheaper kept
    weights.open(ring, 0), weights.widen(operands, 0, 2);
#pragma unroll 1
    for (int left = ring.job.split_blocks;;) {
        MxRing next = ring;
        if (left > 1)
            next.advance();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float block[kSums];
            bool last = half == 1;
            const float *scales = ring.x_scales() + lane_scales;
            start_products(ring, operands, 0, 2, block);
            weights.widen(operands, 2, 4);
            start_products(ring, operands, 2, 4, block);
            if (last)
                next.landed().wait(next.round);
            float4 four = *reinterpret_cast<const float4 *>(scales);
            weights.open(last ? next : ring, last ? 0 : 1);
            await_products<0>();
            add_scaled(scales, four, 1, block, sum[half]);
            weights.widen(operands, 0, 2);
        }
        if (--left == 0)
            return;
        ring.used().arrive_warp(), ring.advance();
    }
}

template <bool kGated, int kSums>
__device__ __forceinline__ void multiply_wide(MxRing &ring, int windows, float (&sum)[2][kSums]) {
    Weights<kGated> weights;
#pragma unroll 1
    for (int left = ring.job.split_blocks;;) {
#pragma unroll 1
        for (int window = 0; window < windows; window++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Operands operands;
                float block[kSums];
                const float *scales = ring.x_scales() + threadIdx.x % 4 * kLaneScales;
                weights.open(ring, half), weights.template widen<true>(operands, 0, 4, window);
                start_products(ring, operands, 0, 4, block);
                await_products<0>();
                add_scaled(scales, *reinterpret_cast<const float4 *>(scales),
                           __int_as_float((127 - window * kMxWindow) << 23), block, sum[half]);
            }
        }
        if (--left == 0)
            return;
        ring.used().arrive_warp(), ring.advance();
        ring.landed().wait(ring.round);
    }
}

// The tile's first stage has landed, and its last stays in use.
template <bool kGated, int kTokens, bool kWide = false>
__device__ __forceinline__ void multiply_tile(MxRing &ring, int windows = 1) {
    float sum[2][kTokens / 2] = {};
    if constexpr (kWide)
        multiply_wide<kGated>(ring, windows, sum);
    else
        multiply_narrow<kGated>(ring, sum);
    if constexpr (kGated)
        stage_gated(ring, sum);
    else
        store_plain(ring, sum);
}

template <bool kGated>
__device__ __forceinline__ void multiply(MxRing ring, const Fp8Rows &hidden) {
    for (;;) {
        ring.landed().wait(ring.round);
        const Notice &notice = ring.notice();
        int size = __shfl_sync(kAllLanes, notice.tile.size, 0);
        int windows = __shfl_sync(kAllLanes, max(notice.spread[0], notice.spread[1]) / kMxWindow + 1, 0);
        if (size == 0)
            return;
        if (windows > 1)
            multiply_tile<kGated, kMostTokens, true>(ring, min(windows, kMostWindows));
        else if (size <= 32)
            multiply_tile<kGated, 32>(ring);
        else if (size <= 64)
            multiply_tile<kGated, 64>(ring);
        else if (size <= 96)
            multiply_tile<kGated, 96>(ring);
        else
            multiply_tile<kGated, kMostTokens>(ring);
        if (kGated)
            send_staged(ring, hidden);
        ring.used().arrive_warp(), ring.advance();
    }
}

#endif

template <bool kGated>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void mxfp4_kernel(const __grid_constant__ Job job,
                                                                  const __grid_constant__ Fp8Rows hidden) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    MxRing ring{job, memory};
    open(job, ring, kMultiplierWarps);
    if (threadIdx.x < kWarpgroup) {
        shrink_registers<40>();
        fill(job, ring);
    } else {
        grow_registers<232>();
        multiply<kGated>(ring, hidden);
    }
#endif
}

} // namespace

void mxfp4_product(Context &ctx, const Product &product, const Fp8Rows &x, const Fp8Rows &hidden) {
    int staged_bytes = product.p.gated ? kMostTokens * kStagedRowBytes : 0;
    Job job = plan(ctx, product, kMostTokens, LT_FP8, staged_bytes);
    job.p.x = x.data, job.p.x_stride = x.cols / 2;
    job.x_scales = x.scales, job.x_scale_stride = x.scale_stride;
    Shape shape{dim3(std::min(ctx.multiprocessors, most_tiles(job))), 3 * kWarpgroup,
                size_t(shared_bytes(job) + staged_bytes)};
    launch(ctx, "MXFP4 product", product.p.gated ? mxfp4_kernel<true> : mxfp4_kernel<false>, shape, job, hidden);
}

} // namespace lt
