// MXFP4 weights times FP8 activations on Hopper's FP8 tensor cores.
//
// Two warpgroups take stages from the ring, each 128 weight rows in two halves. They widen the weights to E5M2 in
// registers, by byte tables that include each group's scale, and multiply them by up to 128 tokens. As a token has one
// scale, its sums stay in the tensor cores from the first column to the last. E5M2 holds 27 neighbouring scales
// exactly. A band whose scales spread further is multiplied once for each such window, and summed outside them.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/sm90_pipeline.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"

namespace lt {
namespace {

using namespace ring;

#if LT_HOPPER

using MxRing = Ring<LT_MXFP4, LT_FP8>;

constexpr int kConsumerWarps = 8;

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
            ld_shared_v4(values[r], ((stage + value_place) ^ mx_value_offset(row, 0)) + chunk);
        }
    }
    // With `kWide`, only the groups whose scales lie in `window` count.
    template <bool kWide = false>
    __device__ __forceinline__ void widen(Operands &to, int window = 0) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int k = i / 2, r = i % 2;
            uint32_t depth = kMxTopScale - scales[r] - window * kMxWindow;
            MxTable table = !kWide || depth < kMxWindow ? MxTable::at(depth) : MxTable::zeros();
            to[k][r] = table.widen(values[r][k], marks), to[k][r + 2] = table.widen(values[r][k] >> 16, marks);
        }
    }
};

template <int kSums>
__device__ __forceinline__ void start_products(const uint8_t *rows, const Operands &operands, float (&sum)[kSums],
                                               bool add) {
    SmemDescriptor x(rows);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++)
        wgmma_e5m2(sum, operands[k], x.at(32 * k), add || k > 0);
    wgmma_commit();
}

// sum[half][4 j + 2 r + c] is the thread's row r for token 8 j + 2 (lane % 4) + c. These are those two tokens' scales.
__device__ __forceinline__ float2 token_scales(const MxRing &ring, int j) {
    return reinterpret_cast<const float2 *>(ring.x_scales())[4 * j + threadIdx.x % 4];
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
        float2 scale = token_scales(ring, j);
        float a = destination[8 * j + 2 * quad].weight * scale.x * factor;
        float b = destination[8 * j + 2 * quad + 1].weight * scale.y * factor;
        auto two = [&](int half, int r) {
            return transposed(pack_bf16(sum[half][4 * j + 2 * r] * a, sum[half][4 * j + 2 * r + 1] * b));
        };
        uint4 eight{two(0, 0), two(0, 1), two(1, 0), two(1, 1)};
        if (8 * j + g < size)
            *reinterpret_cast<uint4 *>(out + destination[8 * j + g].row * p.out_stride) = eight;
    }
}

template <int kSums>
__device__ __forceinline__ void store_gated(const MxRing &ring, const float (&sum)[2][kSums]) {
    const lt_linear_params &p = ring.job.p;
    int g = threadIdx.x % 32 / 4, size = ring.notice().tile.size;
    float gate = ring.notice().scale[0] * kMxFp8Factor, up = ring.notice().scale[1] * kMxFp8Factor;
    bf16 *out = static_cast<bf16 *>(p.out) + ring.notice().tile.row_block * kBand + first_column<true>(threadIdx.x % 4);
#pragma unroll
    for (int j = 0; j < kSums / 4; j++) {
        float2 scale = token_scales(ring, j);
        auto one = [&](int i, float by) {
            return swiglu(sum[0][i] * (gate * by), sum[1][i] * (up * by), p.weight.limit);
        };
        auto two = [&](int i) { return transposed(pack_bf16(one(i, scale.x), one(i + 1, scale.y))); };
        uint2 four{two(4 * j), two(4 * j + 2)};
        if (8 * j + g < size)
            *reinterpret_cast<uint2 *>(out + ring.destinations()[8 * j + g].row * p.out_stride) = four;
    }
}

// Each half is widened while the one before is multiplied.
template <bool kGated, int kSums>
__device__ __forceinline__ void multiply_narrow(MxRing &ring, float (&sum)[2][kSums]) {
    Weights<kGated> weights;
    Operands operands[2];
    weights.open(ring, 0), weights.widen(operands[0]);
    pin(sum[0]), pin(sum[1]);
#pragma unroll 1
    for (int left = ring.job.split_blocks;;) {
        MxRing next = ring;
        if (left > 1)
            next.advance();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (half)
                next.landed().wait(next.round);
            weights.open(half ? next : ring, !half);
            start_products(ring.x(), operands[half], sum[half], true);
            if (half)
                wgmma_wait<1>();
            weights.widen(operands[!half]);
        }
        wgmma_wait<0>(); // with any left running round the loop, ptxas would wait after each
        if (--left == 0)
            break;
        ring.used().arrive_warp(), ring.advance();
    }
    pin(sum[0]), pin(sum[1]);
}

template <bool kGated, int kSums>
__device__ __forceinline__ void multiply_wide(MxRing &ring, int windows, float (&sum)[2][kSums]) {
    constexpr int kAtOnce = 32; // tokens, for want of registers
    Weights<kGated> weights;
#pragma unroll 1
    for (int left = ring.job.split_blocks;;) {
#pragma unroll 1
        for (int window = 0; window < windows; window++) {
            float factor = __int_as_float((127 - window * kMxWindow) << 23);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Operands operands;
                weights.open(ring, half), weights.template widen<true>(operands, window);
#pragma unroll
                for (int first = 0; first < 2 * kSums; first += kAtOnce) {
                    float block[kAtOnce / 2];
                    start_products(ring.x() + first * LT_TILE_ROW_BYTES, operands, block, false);
                    wgmma_wait<0>();
                    pin(block);
#pragma unroll
                    for (int i = 0; i < kAtOnce / 2; i++)
                        sum[half][first / 2 + i] += block[i] * factor;
                    pin(sum[half]);
                }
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
        store_gated(ring, sum);
    else
        store_plain(ring, sum);
}

template <bool kGated>
__device__ __forceinline__ void multiply(MxRing ring) {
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
        ring.used().arrive_warp(), ring.advance();
    }
}

#endif

template <bool kGated>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void mxfp4_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    MxRing ring{job, memory};
    open(job, ring, kConsumerWarps);
    if (threadIdx.x < kWarpgroup) {
        setmaxnreg_dec<72>();
        fill(job, ring);
    } else {
        setmaxnreg_inc<216>();
        multiply<kGated>(ring);
    }
#endif
}

} // namespace

void w4a8_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan, const Fp8TokenRows &x) {
    Job job = make_job(ctx, problem, plan, LT_FP8);
    job.p.x = x.data, job.p.x_stride = x.stride / 2, job.x_scales = x.scales;
    Shape shape{grid_of(ctx, job), 3 * kWarpgroup, size_t(shared_bytes(job))};
    launch(ctx, "MXFP4 product", problem.p.gated ? mxfp4_kernel<true> : mxfp4_kernel<false>, shape, job);
}

} // namespace lt
