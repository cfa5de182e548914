// Split-K W16A16 and W8A16 GEMM for sm90, dense or batched, for the few rows of a decode step.
//
// Such a GEMM lasts a few microseconds, so what counts is how soon it ends after its input is ready. A block takes
// 128 weight rows and a share of K, and at most half of a multiprocessor, so that it fills its stages with weights
// while the previous kernel still runs. The blocks that share the rows form a cluster and reduce through
// distributed shared memory. Splitting K rather than taking fewer rows keeps each block's share of the input small.
#include <algorithm>

#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/ptx/sm90_cluster.cuh"
#include "kernels/cuda/ptx/sm90_wgmma.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt {
namespace {

constexpr char kName[] = "split-K GEMM";
constexpr int kWarps = 8, kThreads = 32 * (kWarps + 1), kTileRows = LT_SPLITK_TILE_N, kHalfRows = kTileRows / 2,
              kLine = LT_TILE_ROW_BYTES;
constexpr int kMaxSplits = LT_SPLITK_MAX_SPLITS, kMaxSteps = LT_SPLITK_MAX_STEPS, kMaxStages = 6;
// Two blocks fit a multiprocessor. More would crowd onto those that the previous kernel leaves first.
constexpr int kMinBlockBytes = 76 << 10, kMaxBlockBytes = 113 << 10, kLoneBlockBytes = 115 << 10;

struct Job {
    CUtensorMap weight_map, x_map;
    lt_linear_params p;
    int splits, lines, stages; // a line is 128 bytes of each weight row
    int token_tiles;
};

// Of a tile, for each step.
struct BlockScales {
    float of[2][kMaxSteps]; // by half of the tile
};

struct FineScales {
    uint2 of[4][kMaxSteps]; // by 32 rows of the tile: four in BF16, as fine_scale_pair gives them
};

template <typename Scales>
struct alignas(1024) ControlWith {
    Barrier full[kMaxStages], empty[kMaxStages], reduced;
    Scales scales;
};

template <lt_dtype kType, int kTokens_>
struct Tiling {
    static constexpr bool kFp8 = kType != LT_BF16, kFine = kType == kFineFp8;
    using Control = ControlWith<std::conditional_t<kFine, FineScales, BlockScales>>;
    static constexpr int kTokens = kTokens_;
    static constexpr int kPlanes = kFp8 ? 2 : 1, kPlaneBytes = kTokens * kLine; // of x
    static constexpr int kWeightBytes = kTileRows * kLine, kStageBytes = kWeightBytes + kPlanes * kPlaneBytes;
};

#if LT_HOPPER

// Scales of 128 x 128 blocks are applied to the sums of each step.
template <typename T>
constexpr bool kScalesSums = T::kFp8 && !T::kFine;

template <typename T>
constexpr bool kByWarp = T::kFp8 && (T::kTokens <= 16);

// A block's tile, and its split of K.
struct Work {
    int split, tile, matrix, first_token, first_line, steps;

    __device__ explicit Work(const Job &job, int tokens) : split(blockIdx.x), tile(blockIdx.y) {
        matrix = blockIdx.z / job.token_tiles, first_token = blockIdx.z % job.token_tiles * tokens;
        first_line = split * job.lines / job.splits, steps = (split + 1) * job.lines / job.splits - first_line;
    }
    // A gated tile pairs 64 gate rows with their up rows.
    __device__ int first_row(const lt_linear_params &p, int half) const {
        return p.gated ? tile * kHalfRows + half * (p.weight.rows / 2) : tile * kTileRows + half * kHalfRows;
    }
};

template <typename T>
__device__ __forceinline__ void run_producer(const Job &job, const Work &work, typename T::Control &control,
                                             uint8_t *stages) {
    uint64_t policy = cache_policy(true);
    int base = work.matrix * job.p.weight.rows;
    int row[2] = {base + work.first_row(job.p, 0), base + work.first_row(job.p, 1)};
    auto load_weights = [&](int step, int stage) {
        control.full[stage].arrive_expect_tx(T::kStageBytes);
#pragma unroll
        for (int half = 0; half < 2; half++)
            tma_load_2d(stages + stage * T::kStageBytes + half * kHalfRows * kLine, &job.weight_map,
                        (work.first_line + step) * kLine, row[half], control.full[stage], policy);
    };
    auto load_x = [&](int step, int stage) {
#pragma unroll
        for (int plane = 0; plane < T::kPlanes; plane++)
            tma_load_3d(stages + stage * T::kStageBytes + T::kWeightBytes + plane * T::kPlaneBytes, &job.x_map,
                        ((work.first_line + step) * T::kPlanes + plane) * kLine, work.first_token, work.matrix,
                        control.full[stage]);
    };
    int early = min(job.stages, work.steps);
    tma_prefetch_descriptor(&job.x_map);
#pragma unroll 1
    for (int step = 0; step < early; step++)
        load_weights(step, step);
    pdl_wait();
#pragma unroll 1
    for (int step = 0; step < early; step++)
        load_x(step, step);
    StageCursor at;
#pragma unroll 1
    for (int step = early; step < work.steps; step++, at.advance(job.stages)) {
        control.empty[at.stage].wait(at.round);
        load_weights(step, at.stage), load_x(step, at.stage);
    }
}

// A thread has the same row in each half of the tile. In the order of mma.sync's lanes, neighbours differ by four rows,
// which keeps their 16-byte loads in different banks.
template <typename T>
__device__ __forceinline__ int row_in_half(int warp) {
    int g = threadIdx.x % 32 / 4;
    return 8 * warp + (kByWarp<T> ? g / 2 + g % 2 * 4 : g);
}

// A thread's fine scales for one step, by half of the tile.
struct StepScales {
    uint2 of[2];

    // For a pair from dequant_fp8, in the step's i-th 32 columns.
    template <typename T>
    __device__ __forceinline__ uint32_t apply(uint32_t pair, int half, int i) const {
        return T::kFine
                   ? apply_fine_scale(pair, __byte_perm(i < 2 ? of[half].x : of[half].y, 0, i % 2 ? 0x3232 : 0x1010))
                   : pair;
    }
};

// FP8 weights and very few tokens. K is summed in the order in which 16-byte loads deliver it, for both operands.
template <typename T>
__device__ __forceinline__ void multiply_by_warp(const uint8_t *stage, int row, StepScales scales,
                                                 float (&sum)[T::kTokens / 2]) {
    int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    float part[2][T::kTokens / 8][4] = {};
#pragma unroll
    for (int plane = 0; plane < 2; plane++) {
        auto from = reinterpret_cast<const uint4 *>(stage + lt_plane_offset(row, (4 * plane + quad) * 16 % kLine));
        uint4 low = from[0], high = from[kHalfRows * kLine / 16];
        uint32_t word[4][2] = {{low.x, high.x}, {low.y, high.y}, {low.z, high.z}, {low.w, high.w}}, a[4][4];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            a[i / 2][i % 2] = scales.apply<T>(dequant_fp8<0>(word[i / 2][i % 2]), i % 2, 2 * plane + quad / 2);
            a[i / 2][i % 2 + 2] = scales.apply<T>(dequant_fp8<1>(word[i / 2][i % 2]), i % 2, 2 * plane + quad / 2);
        }
#pragma unroll
        for (int i = 0; i < T::kTokens / 4; i++) {
            int n = i / 2, k = i % 2 * 2;
            uint4 b = *reinterpret_cast<const uint4 *>(stage + T::kWeightBytes + plane * T::kPlaneBytes +
                                                       (8 * n + g) * kLine + ((2 * quad + i % 2) ^ g) * 16);
            mma_bf16(part[plane][n], a[k], b.x, b.y), mma_bf16(part[plane][n], a[k + 1], b.z, b.w);
        }
    }
#pragma unroll
    for (int i = 0; i < T::kTokens / 2; i++)
        sum[i] = part[0][i / 4][i % 4] + part[1][i / 4][i % 4];
}

template <typename T>
__device__ __forceinline__ void multiply_by_warpgroup(const uint8_t *stage, int row, StepScales scales,
                                                      float (&sum)[T::kTokens / 2], bool add) {
    constexpr int kPairs = 2 * T::kPlanes, kAhead = T::kTokens == 64 ? 2 : kPairs; // as many as the registers hold
    int lane = threadIdx.x % 32;
    const uint8_t *from = T::kFp8 ? stage + row * kLine + lane % 4 * 2
                                  : stage + (row / 8 * 8 + lane % 8 + lane / 8 % 2 * kHalfRows) * kLine;
    SmemDescriptor x(stage + T::kWeightBytes);
    uint32_t fragments[kAhead][2][4];
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
        auto &a = fragments[i % kAhead];
        if (i >= kAhead)
            wgmma_wait<kAhead - 1>();
#pragma unroll
        for (int j = 0; T::kFp8 && j < 8; j++)
            a[j / 4][j % 4] = scales.apply<T>(
                dequant_fp8<0>(*reinterpret_cast<const uint16_t *>(from + ((2 * i + j / 4) ^ row % 8) * 16 +
                                                                   j % 2 * kHalfRows * kLine + j / 2 % 2 * 8)),
                j % 2, i);
#pragma unroll
        for (int j = 0; !T::kFp8 && j < 2; j++)
            ldmatrix_x4(a[j], shared_address(from) + ((4 * i + 2 * j + lane / 16) ^ lane % 8) * 16);
        wgmma_fence();
        wgmma_bf16(sum, a[0], x.at(i / 2 * T::kPlaneBytes + i % 2 * 64), add || i > 0);
        wgmma_bf16(sum, a[1], x.at(i / 2 * T::kPlaneBytes + i % 2 * 64 + 32), true);
        wgmma_commit();
    }
    wgmma_wait<0>();
    pin(sum);
}

// sum[4 n + 2 h + c] is the thread's row in half h for token 8 n + 2 (lane % 4) + c.
template <typename T>
__device__ __forceinline__ void mainloop(const Job &job, int steps, typename T::Control &control, const uint8_t *stages,
                                         float (&sum)[T::kTokens / 2]) {
    int row = row_in_half<T>(threadIdx.x / 32);
    StageCursor at;
#pragma unroll 1
    for (int step = 0; step < steps; step++, at.advance(job.stages)) {
        auto [stage, round] = at;
        float block[T::kTokens / 2];
        StepScales scales{};
        if constexpr (T::kFine)
            scales = {{control.scales.of[row / 32][step], control.scales.of[2 + row / 32][step]}};
        control.full[stage].wait(round);
        if constexpr (kByWarp<T>)
            multiply_by_warp<T>(stages + stage * T::kStageBytes, row, scales, block);
        else
            multiply_by_warpgroup<T>(stages + stage * T::kStageBytes, row, scales, kScalesSums<T> ? block : sum,
                                     !kScalesSums<T>);
        control.empty[stage].arrive_warp();
        if constexpr (kScalesSums<T> || kByWarp<T>) {
            float scale[2] = {1, 1};
            if constexpr (kScalesSums<T>)
                scale[0] = control.scales.of[0][step], scale[1] = control.scales.of[1][step];
#pragma unroll
            for (int i = 0; i < T::kTokens / 2; i++)
                sum[i] += block[i] * scale[i / 2 % 2];
        }
    }
}

// The compiler would branch around each store.
__device__ __forceinline__ void store_if(bool wanted, float *to, float value) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.f32 [%1], %2;\n}" ::"r"(int{wanted}), "l"(to),
                 "f"(value));
}

__device__ __forceinline__ void store_if(bool wanted, bf16 *to, float value) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.b16 [%1], %2;\n}" ::"r"(int{wanted}), "l"(to),
                 "h"(uint16_t(pack_bf16(value, 0))));
}

// Where one warp's rows go. It is worked out before the inputs are there.
struct Epilogue {
    int64_t at; // the element for the first half's row and the lane's first token
    int stride;
    int tokens[2]; // by half: how many from that token on are stored
    float bias[2];

    __device__ __forceinline__ Epilogue(const lt_linear_params &p, const Work &work, int column)
        : stride(p.out_stride) {
        int token = work.first_token + threadIdx.x % 4 * 2;
        at = work.matrix * p.out_matrix_stride + token * p.out_stride + column;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            bool inside = column + h * kHalfRows < p.weight.rows >> p.gated && !(h && p.gated);
            tokens[h] = inside ? p.rows - token : 0;
            bias[h] = p.bias && inside ? p.bias[column + h * kHalfRows] : 0;
        }
    }

    template <typename Out>
    __device__ __forceinline__ void store(const lt_linear_params &p, int first_token, float4 sum) const {
        if (p.gated)
            sum.x = swiglu(sum.x, sum.z, p.weight.limit), sum.y = swiglu(sum.y, sum.w, p.weight.limit);
        Out *even = static_cast<Out *>(p.out) + at + first_token * stride, *odd = even + stride;
        float value[4] = {sum.x + bias[0], sum.y + bias[0], sum.z + bias[1], sum.w + bias[1]};
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_if(first_token + i % 2 < tokens[i / 2], (i % 2 ? odd : even) + i / 2 * kHalfRows, value[i]);
    }
};

// Each consumer warpgroup takes a half of the tile, and each of its threads a step.
template <typename T>
__device__ __forceinline__ void load_scales(const Job &job, const Work &work, typename T::Control &control) {
    constexpr int kSide = T::kFine ? LT_FINE_SCALE_BLOCK : LT_SCALE_BLOCK;
    const lt_matrix &weight = job.p.weight;
    int half = threadIdx.x / kWarpgroup, step = threadIdx.x % kWarpgroup, line = work.first_line + step;
    if (step >= work.steps)
        return;
    auto scales_of = [&](int row) {
        int block_row = min(work.first_row(job.p, half) + row, weight.rows - 1) / kSide;
        return weight.scales + (work.matrix * LT_CEIL_DIV(weight.rows, kSide) + block_row) *
                                   LT_ROUND_UP(LT_CEIL_DIV(weight.cols, kSide), 4);
    };
    if constexpr (T::kFine) {
        int live = weight.cols / kSide - 4 * line; // a row's padding may hold anything
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float4 four = reinterpret_cast<const float4 *>(scales_of(kSide * i))[line];
            control.scales.of[2 * half + i][step] = {
                pack_bf16(four.x * kFp8Factor, live > 1 ? four.y * kFp8Factor : 0),
                pack_bf16(live > 2 ? four.z * kFp8Factor : 0, live > 3 ? four.w * kFp8Factor : 0)};
        }
    } else if constexpr (T::kFp8) {
        control.scales.of[half][step] = kFp8Factor * scales_of(0)[line];
    }
}

// The cluster reduces in even shares: warp w's n-th eight tokens are added up by warp w of block (w + n) % splits. They
// arrive where the stages were, as [w][n / splits][split][lane].
template <typename T>
__device__ __forceinline__ void run_consumer(const Job &job, const Work &work, typename T::Control &control,
                                             uint8_t *stages) {
    constexpr int kTiles = T::kTokens / 8;
    int warp = threadIdx.x / 32, splits = job.splits, peer = warp % splits;
    int first_own = work.split - peer + (work.split < peer ? splits : 0);
    load_scales<T>(job, work, control);
    Epilogue epilogue(job.p, work, work.first_row(job.p, 0) + row_in_half<T>(warp));
    float4 *inbox = reinterpret_cast<float4 *>(stages) + warp * LT_ROUND_UP(kTiles, splits) * 32 + threadIdx.x % 32;
    if (threadIdx.x % 32 == 0)
        control.reduced.arrive_expect_tx(LT_CEIL_DIV(kTiles - first_own, splits) * splits * 32 * sizeof(float4));
    named_barrier_sync(1, 32 * kWarps);

    float sum[T::kTokens / 2] = {};
    pin(sum);
    mainloop<T>(job, work.steps, control, stages, sum);
    auto tile_of = [&](int n) { return float4{sum[4 * n], sum[4 * n + 1], sum[4 * n + 2], sum[4 * n + 3]}; };
    if (splits == 1 && !job.p.out_f32) {
#pragma unroll
        for (int n = 0; n < kTiles; n++)
            epilogue.store<bf16>(job.p, 8 * n, tile_of(n));
        return;
    }
    if (splits == 1) {
        named_barrier_sync(1, 32 * kWarps);
#pragma unroll
        for (int n = 0; n < kTiles; n++)
            inbox[32 * n] = tile_of(n);
    } else {
        cluster_sync_relaxed();
#pragma unroll
        for (int n = 0, round = 0; n < kTiles; n++) {
            round = n - round == splits ? n : round;
            st_async(map_shared_rank(inbox + 32 * (round + work.split), peer), tile_of(n),
                     map_shared_rank(&control.reduced, peer));
            peer = peer + 1 < splits ? peer + 1 : 0;
        }
        control.reduced.wait(0);
    }
#pragma unroll 1
    for (int n = first_own; n < kTiles; n += splits) {
        float4 part[kMaxSplits] = {}, total{};
#pragma unroll
        for (int s = 0; s < kMaxSplits; s++)
            if (s < splits)
                part[s] = inbox[32 * (n - first_own + s)];
#pragma unroll
        for (float4 more : part)
            total.x += more.x, total.y += more.y, total.z += more.z, total.w += more.w;
        job.p.out_f32 ? epilogue.store<float>(job.p, 8 * n, total) : epilogue.store<bf16>(job.p, 8 * n, total);
    }
}

#endif

template <typename T>
__global__ __launch_bounds__(kThreads, 2) void splitk_gemm_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &control = *reinterpret_cast<typename T::Control *>(memory);
    uint8_t *stages = memory + sizeof(typename T::Control);
    Work work(job, T::kTokens);
    pdl_trigger();
    if (threadIdx.x < kMaxStages)
        control.full[threadIdx.x].init(1), control.empty[threadIdx.x].init(kWarps);
    if (threadIdx.x == 0) {
        control.reduced.init(kWarps);
        fence_barrier_init();
    }
    fence_proxy_async();
    __syncthreads();
    // Waiting for x implies pdl_wait(). The producer warp has left by the time that the cluster meets.
    if (__shfl_sync(kAllLanes, threadIdx.x / 32, 0) < kWarps)
        run_consumer<T>(job, work, control, stages);
    else if (elect_one())
        run_producer<T>(job, work, control, stages);
#endif
}

template <typename T>
void launch_tiling(Context &ctx, const lt_linear_params &p, const lt_gemm_plan &plan) {
    Job job{.p = p,
            .splits = plan.k_splits,
            .lines = lt_splitk_steps(p.weight.dtype, p.weight.cols),
            .token_tiles = LT_CEIL_DIV(p.rows, T::kTokens)};
    size_t x_stride = p.x_stride * sizeof(bf16);
    size_t x_matrix_stride = p.weight.count > 1 ? p.x_matrix_stride * sizeof(bf16) : x_stride;
    if (!map_weights(ctx, p.weight, kHalfRows, job.weight_map) ||
        !map_rows(
            ctx, {p.x, p.weight.cols * sizeof(bf16), (size_t)p.rows, x_stride, (size_t)p.weight.count, x_matrix_stride},
            T::kTokens, job.x_map))
        return;
    job.stages = std::min(kMaxStages, int(kMaxBlockBytes - sizeof(typename T::Control)) / T::kStageBytes);
    unsigned splits = job.splits;
    size_t bytes =
        sizeof(typename T::Control) + std::min<int>(job.stages, LT_CEIL_DIV(job.lines, splits)) * T::kStageBytes;
    Shape shape{dim3(splits, LT_CEIL_DIV(p.weight.rows, kTileRows), p.weight.count * job.token_tiles), kThreads,
                std::max<size_t>(bytes, plan.spreads ? kLoneBlockBytes : kMinBlockBytes), splits};
    launch(ctx, kName, splitk_gemm_kernel<T>, shape, job);
}

template <lt_dtype kType>
auto launcher_for(int tile_m) {
    return tile_m == 8    ? launch_tiling<Tiling<kType, kType == LT_BF16 ? 16 : 8>>
           : tile_m == 16 ? launch_tiling<Tiling<kType, 16>>
           : tile_m == 32 ? launch_tiling<Tiling<kType, 32>>
                          : launch_tiling<Tiling<kType, 64>>;
}

} // namespace

void query_splitk_occupancy(Context &ctx) {
    auto kernel = splitk_gemm_kernel<Tiling<LT_FP8, 64>>;
    configure_kernel(ctx, kName, reinterpret_cast<const void *>(kernel));
    for (unsigned splits = 2; splits <= kMaxSplits; splits++) {
        cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
        cluster.val.clusterDim = {splits, 1, 1};
        cudaLaunchConfig_t config{splits, kThreads, kMaxBlockBytes, ctx.stream, &cluster, 1};
        check(ctx, cudaOccupancyMaxActiveClusters(&ctx.splitk_clusters[splits], kernel, &config), kName);
    }
}

void splitk_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan) {
    lt_dtype type = kernel_type(problem.p.weight);
    auto launcher = type == LT_FP8     ? launcher_for<LT_FP8>(plan.tile_m)
                    : type == kFineFp8 ? launcher_for<kFineFp8>(plan.tile_m)
                                       : launcher_for<LT_BF16>(plan.tile_m);
    launcher(ctx, problem.p, plan);
}

} // namespace lt
