// Grouped W4A8 GEMM for sm90: MXFP4 experts times per-token FP8 activations on the FP8 tensor cores, for prefill.
//
// Two consumer warpgroups take stages from sm90_pipeline.cuh, each 128 weight rows in two halves. They dequantise the
// weights to E5M2 in registers, by byte tables that include each group's scale, and issue wgmma on up to 128 tokens. As
// a token has one scale, its accumulators stay in the tensor cores over all of K. E5M2 holds 27 neighbouring scales
// exactly. A block row whose scales spread further is multiplied once for each such window, and summed in float32.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/sm90_pipeline.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"

namespace lt {
namespace {

using namespace pipeline;

#if LT_HOPPER

using MxPipeline = Pipeline<LT_MXFP4, LT_FP8>;

constexpr int kConsumerWarps = 8;

// Below these, weights are further under their block row's largest than float32 reaches.
constexpr int kMaxWindows = 5;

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
        int g = threadIdx.x % 32 / 4, row = first_column<kGated>(g / 2) + g % 2, chunk = row / kBlock * kMxChunkBytes;
        value_place = chunk + mx_value_offset(row % kBlock, threadIdx.x % 4);
        scale_place = chunk + mx_scale_offset(row % kBlock, threadIdx.x % 4);
        marks = kMxMarks + threadIdx.y; // or the compiler would make the constant anew for each use
    }
    __device__ __forceinline__ void load(const MxPipeline &pipe, int half) {
        uint32_t stage = shared_address(pipe.weights());
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int row = kGated ? 2 * r : 4 * half + 2 * r, chunk = kGated ? half * kMxChunkBytes : 0;
            asm volatile("ld.shared.u8 %0, [%1];" : "=r"(scales[r]) : "r"(stage + scale_place + chunk + 4 * row));
            ld_shared_v4(values[r], ((stage + value_place) ^ mx_value_offset(row, 0)) + chunk);
        }
    }
    // With `kWide`, only the groups whose scales lie in `window` count.
    template <bool kWide = false>
    __device__ __forceinline__ void dequant(Operands &to, int window = 0) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int k = i / 2, r = i % 2;
            uint32_t depth = kMxTopScale - scales[r] - window * kMxWindow;
            MxTable table = !kWide || depth < kMxWindow ? MxTable::at(depth) : MxTable::zeros();
            to[k][r] = table.dequant(values[r][k], marks), to[k][r + 2] = table.dequant(values[r][k] >> 16, marks);
        }
    }
};

template <int kSums>
__device__ __forceinline__ void issue_wgmma(const uint8_t *rows, const Operands &operands, float (&sum)[kSums],
                                            bool add) {
    SmemDescriptor x(rows);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++)
        wgmma_e5m2(sum, operands[k], x.at(32 * k), add || k > 0);
    wgmma_commit();
}

// sum[half][4 j + 2 r + c] is the thread's row r for token 8 j + 2 (lane % 4) + c. These are those two tokens' scales.
__device__ __forceinline__ float2 token_scales(const MxPipeline &pipe, int j) {
    return reinterpret_cast<const float2 *>(pipe.x_scales())[4 * j + threadIdx.x % 4];
}

template <int kSums>
__device__ __forceinline__ void store_plain(const MxPipeline &pipe, const float (&sum)[2][kSums]) {
    const lt_linear_params &p = pipe.job.p;
    int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4, size = pipe.info().tile.size,
        column = first_column<false>(quad);
    const Destination *destination = pipe.destinations();
    float factor = pipe.info().scale[column / kBlock] * kMxFp8Factor;
    bf16 *out = static_cast<bf16 *>(p.out) + pipe.info().tile.row_block * 2 * kBlock + column;
#pragma unroll
    for (int j = 0; j < kSums / 4; j++) {
        float2 scale = token_scales(pipe, j);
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
__device__ __forceinline__ void store_gated(const MxPipeline &pipe, const float (&sum)[2][kSums]) {
    const lt_linear_params &p = pipe.job.p;
    int g = threadIdx.x % 32 / 4, size = pipe.info().tile.size;
    float gate = pipe.info().scale[0] * kMxFp8Factor, up = pipe.info().scale[1] * kMxFp8Factor;
    bf16 *out = static_cast<bf16 *>(p.out) + pipe.info().tile.row_block * kBlock + first_column<true>(threadIdx.x % 4);
#pragma unroll
    for (int j = 0; j < kSums / 4; j++) {
        float2 scale = token_scales(pipe, j);
        auto one = [&](int i, float by) {
            return swiglu(sum[0][i] * (gate * by), sum[1][i] * (up * by), p.weight.limit);
        };
        auto two = [&](int i) { return transposed(pack_bf16(one(i, scale.x), one(i + 1, scale.y))); };
        uint2 four{two(4 * j), two(4 * j + 2)};
        if (8 * j + g < size)
            *reinterpret_cast<uint2 *>(out + pipe.destinations()[8 * j + g].row * p.out_stride) = four;
    }
}

// Each half is dequantised while the one before is multiplied.
template <bool kGated, int kSums>
__device__ __forceinline__ void multiply_narrow(MxPipeline &pipe, float (&sum)[2][kSums]) {
    Weights<kGated> weights;
    Operands operands[2];
    weights.load(pipe, 0), weights.dequant(operands[0]);
    pin(sum[0]), pin(sum[1]);
#pragma unroll 1
    for (int left = pipe.job.split_blocks;;) {
        MxPipeline next = pipe;
        if (left > 1)
            next.advance();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (half)
                next.full().wait(next.round);
            weights.load(half ? next : pipe, !half);
            issue_wgmma(pipe.x(), operands[half], sum[half], true);
            if (half)
                wgmma_wait<1>();
            weights.dequant(operands[!half]);
        }
        wgmma_wait<0>(); // with any left running round the loop, ptxas would wait after each
        if (--left == 0)
            break;
        pipe.empty().arrive_warp(), pipe.advance();
    }
    pin(sum[0]), pin(sum[1]);
}

template <bool kGated, int kSums>
__device__ __forceinline__ void multiply_wide(MxPipeline &pipe, int windows, float (&sum)[2][kSums]) {
    constexpr int kAtOnce = 32; // tokens, for want of registers
    Weights<kGated> weights;
#pragma unroll 1
    for (int left = pipe.job.split_blocks;;) {
#pragma unroll 1
        for (int window = 0; window < windows; window++) {
            float factor = __int_as_float((127 - window * kMxWindow) << 23);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Operands operands;
                weights.load(pipe, half), weights.template dequant<true>(operands, window);
#pragma unroll
                for (int first = 0; first < 2 * kSums; first += kAtOnce) {
                    float block[kAtOnce / 2];
                    issue_wgmma(pipe.x() + first * LT_TILE_ROW_BYTES, operands, block, false);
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
        pipe.empty().arrive_warp(), pipe.advance();
        pipe.full().wait(pipe.round);
    }
}

// The tile's first stage is full, and its last stays in use.
template <bool kGated, int kTokens, bool kWide = false>
__device__ __forceinline__ void multiply_tile(MxPipeline &pipe, int windows = 1) {
    float sum[2][kTokens / 2] = {};
    if constexpr (kWide)
        multiply_wide<kGated>(pipe, windows, sum);
    else
        multiply_narrow<kGated>(pipe, sum);
    if constexpr (kGated)
        store_gated(pipe, sum);
    else
        store_plain(pipe, sum);
}

template <bool kGated>
__device__ __forceinline__ void run_consumer(MxPipeline pipe) {
    for (;;) {
        pipe.full().wait(pipe.round);
        const StageInfo &info = pipe.info();
        int size = __shfl_sync(kAllLanes, info.tile.size, 0);
        int windows = __shfl_sync(kAllLanes, max(info.spread[0], info.spread[1]) / kMxWindow + 1, 0);
        if (size == 0)
            return;
        if (windows > 1)
            multiply_tile<kGated, kMaxTokens, true>(pipe, min(windows, kMaxWindows));
        else if (size <= 32)
            multiply_tile<kGated, 32>(pipe);
        else if (size <= 64)
            multiply_tile<kGated, 64>(pipe);
        else if (size <= 96)
            multiply_tile<kGated, 96>(pipe);
        else
            multiply_tile<kGated, kMaxTokens>(pipe);
        pipe.empty().arrive_warp(), pipe.advance();
    }
}

#endif

template <bool kGated>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void w4a8_gemm_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    MxPipeline pipe{{}, job, memory};
    init_pipeline(job, pipe, kConsumerWarps);
    if (threadIdx.x < kWarpgroup) {
        setmaxnreg_dec<72>();
        run_producer(job, pipe);
    } else {
        setmaxnreg_inc<216>();
        run_consumer<kGated>(pipe);
    }
#endif
}

} // namespace

void w4a8_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan, const Fp8TokenRows &x) {
    Job job = make_job(ctx, problem, plan, LT_FP8);
    job.p.x = x.data, job.p.x_stride = x.stride / 2, job.x_scales = x.scales;
    Shape shape{grid_of(ctx, job), 3 * kWarpgroup, size_t(shared_bytes(job))};
    launch(ctx, "W4A8 GEMM", problem.p.gated ? w4a8_gemm_kernel<true> : w4a8_gemm_kernel<false>, shape, job);
}

} // namespace lt
