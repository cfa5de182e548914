// DeepSeek-V4's manifold-constrained hyper-connections (mHC) between two sublayers: the last one's post step, fused
// with the next one's pre step, Sinkhorn iterations and RMSNorm. It takes two kernels.
//
// update_kernel adds the sublayer's output to the residual streams, and multiplies them by the mixing matrix on
// mma.sync. That matrix is larger than most batches, so each warp keeps 32 of its columns in registers, as two BF16
// terms, and the rows pass by eight at a time. It also takes the streams' Gram matrix, which gives the norm of any
// mixture of them. collapse_kernel reduces these partial sums, and writes the normalised mixture.
//
// A long chunk would have left L2 by then, so the second kernel then runs beside the first and follows it by counters.
// It can start only once every block of the first has, and those wait for nobody, so this cannot deadlock.
#include "kernels/cuda/norm/sinkhorn.cuh"
#include "kernels/cuda/norm/summed.cuh"

namespace lt {
namespace {

constexpr int kTileRows = 8, kWarpColumns = 32, kMinWarps = 4, kMaxWarps = 8;
constexpr int kCollapseThreads = 128, kPartColumns = 8 * kCollapseThreads;

// Measured on an H200: up to so many rows each has its own blocks of collapse_kernel, and from so many on the kernels
// run side by side. Shorter runs then cost more fences, and longer ones fall out of L2.
constexpr int kSingleRows = 64, kSideBySideRows = 768, kRunShift = 2;

// Of one row, over some columns.
struct alignas(16) Sums {
    float numbers[LT_MHC_NUMBERS];
    // The Gram matrix: streams 0 and 1 times each stream, then streams 2 and 3 times themselves.
    float gram[6][2];
};

constexpr int kSumPieces = sizeof(Sums) / 16, kUpdatePieces = sizeof(lt_mhc_update) / 16;

struct Mix : lt_mhc_mix_params {
    bool leaves_sinkhorn;
    int slices;        // of the columns
    int run_shift;     // a block takes runs of 2^run_shift tiles, each with a counter
    Sums *sums;        // [rows][slices]
    int32_t *counters; // null unless the kernels run side by side
};

// ---- The update and the GEMM ----

// A warp's shared memory for one tile: the rows' updates, and each lane's own streams and first addends.
template <int kAddends>
struct alignas(16) Stage {
    lt_mhc_update update[kTileRows];
    uint4 input[LT_STREAMS + kAddends][32];
};

template <int kAddends>
constexpr int kStages = kAddends > 1 ? 2 : 3;

// Operands of which rows 0 to 7 are eight of the matrix's rows in BF16, and rows 8 to 15 what that rounding lost.
struct MatrixColumns {
    static constexpr int kTiles = LT_MHC_NUMBERS / 8;
    uint32_t operand[kTiles][LT_STREAMS][2][4];

    // Leaves floats in the operands. Beyond `dim` any will do, since the streams are zeros there.
    __device__ __forceinline__ void fetch(const float *fn, int dim, int column) {
#pragma unroll
        for (int i = 0; i < kTiles * LT_STREAMS * 2; i++) {
            int tile = i / 2 / LT_STREAMS, k = i / 2 % LT_STREAMS;
            int line = (8 * tile + threadIdx.x % 32 / 4) * LT_STREAMS + k;
            uint4 bits = reinterpret_cast<const uint4 *>(fn + line * dim + min(column, dim - 8))[i % 2];
            uint32_t(&a)[4] = operand[tile][k][i % 2];
            a[0] = bits.x, a[1] = bits.y, a[2] = bits.z, a[3] = bits.w;
        }
    }

    __device__ __forceinline__ void split() {
#pragma unroll
        for (int i = 0; i < kTiles * LT_STREAMS * 4; i++) {
            uint32_t *pair = operand[i / 4 / LT_STREAMS][i / 4 % LT_STREAMS][i / 2 % 2] + i % 2 * 2;
            asm volatile("" : "+r"(pair[0])); // or this work would be moved ahead of the fetching of the rows
            float2 w{__uint_as_float(pair[0]), __uint_as_float(pair[1])};
            pair[0] = pack_bf16(w.x, w.y);
            float2 kept = unpack_bf16(pair[0]);
            pair[1] = pack_bf16(w.x - kept.x, w.y - kept.y);
        }
    }
};

// Each row has four lanes, with eight columns each.
__device__ __forceinline__ void multiply_streams(const MatrixColumns &matrix, const Streams &x,
                                                 Sums (&out)[kTileRows]) {
    int group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < LT_MHC_NUMBERS / 8; tile++) {
        float sum[4] = {};
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) {
            mma_bf16(sum, matrix.operand[tile][k][0], x.bits[k].x, x.bits[k].y);
            mma_bf16(sum, matrix.operand[tile][k][1], x.bits[k].z, x.bits[k].w);
        }
        out[2 * place].numbers[8 * tile + group] = sum[0] + sum[2];
        out[2 * place + 1].numbers[8 * tile + group] = sum[1] + sum[3];
    }
#pragma unroll
    for (int i = 0; i < 6; i++) {
        uint4 a = x.bits[i < 4 ? 0 : 2], b = x.bits[i < 4 ? 1 : 3], other = x.bits[i < 4 ? i : i - 2];
        float sum[4] = {};
        mma_bf16(sum, {a.x, b.x, a.y, b.y}, other.x, other.y);
        mma_bf16(sum, {a.z, b.z, a.w, b.w}, other.z, other.w);
        if (place == group / 2) // each row with itself
            *reinterpret_cast<float2 *>(out[group].gram[i]) =
                group % 2 ? float2{sum[1], sum[3]} : float2{sum[0], sum[2]};
    }
}

__device__ __forceinline__ void add_to(float4 &sum, float4 more) {
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
}

// A lane's eight columns, in the rows of the tiles that it takes.
template <int kAddends>
struct Lane {
    const Mix &p;
    int lane, column;

    __device__ __forceinline__ bool is_inside(int first_row) const {
        return first_row + lane / 4 < p.rows && column < p.state.dim;
    }
    // In a tensor with `count` vectors for each row.
    __device__ __forceinline__ const bf16 *at(const void *tensor, int count, int first_row) const {
        return static_cast<const bf16 *>(tensor) +
               (size_t) unsigned(first_row + lane / 4) * unsigned(count * p.state.dim) + column;
    }

    __device__ __forceinline__ void fetch(int first_row, Stage<kAddends> &stage) const {
        const lt_mhc_state &state = p.state;
        if (is_inside(first_row)) {
#pragma unroll
            for (int k = 0; k < LT_STREAMS; k++)
                cp_async(shared_address(&stage.input[k][lane]),
                         at(state.streams, LT_STREAMS, first_row) + k * state.dim);
#pragma unroll
            for (int i = 0; i < kAddends; i++)
                cp_async(shared_address(&stage.input[LT_STREAMS + i][lane]),
                         at(state.addends, state.addend_count, first_row) + i * state.dim);
        }
        int pieces = state.update ? min(p.rows - first_row, kTileRows) * kUpdatePieces : 0;
#pragma unroll
        for (int i = 0; i < kTileRows * kUpdatePieces; i += 32)
            if (i + lane < pieces)
                cp_async(shared_address(stage.update) + 16 * (i + lane),
                         reinterpret_cast<const uint4 *>(state.update + first_row) + i + lane);
        cp_async_commit();
    }

    // Stores X' and returns it; zeros outside the batch.
    __device__ __forceinline__ Streams update(int first_row, const Stage<kAddends> &stage) const {
        const lt_mhc_state &state = p.state;
        if (!is_inside(first_row))
            return {};
        Eight y = kAddends ? Eight::from_bf16(stage.input[kAddends ? LT_STREAMS : 0][lane]) : Eight{};
#pragma unroll
        for (int i = 1; i < kAddends; i++)
            y += Eight::from_bf16(stage.input[LT_STREAMS + i][lane]);
#pragma unroll 2
        for (int i = 0; !kAddends && i < state.addend_count; i++)
            y += Eight::load(at(state.addends, state.addend_count, first_row) + i * state.dim);
        Streams x{{stage.input[0][lane], stage.input[1][lane], stage.input[2][lane], stage.input[3][lane]}};
        x = x.updated(y, stage.update[lane / 4]);
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) // the compiler would split a plain store into four
            __stwb((uint4 *)(at(state.streams, LT_STREAMS, first_row) + k * state.dim), x.bits[k]);
        return x;
    }
};

// The all-reduce of the addend in a block's only tile, a row for each warp.
template <Shots kShots>
__device__ __forceinline__ void sum_tile(const Mix &p, const Mailbox &mailbox) {
    static_assert(kMaxWarps == kTileRows && kMaxWarps * kWarpColumns == kTwoShotValues);
    int row = blockIdx.y * kTileRows + threadIdx.x / 32, column = blockIdx.x * kTwoShotValues + threadIdx.x % 32 * 8;
    if (row < p.rows && column < p.state.dim)
        mailbox.sum_in_place<kShots>(p.state.addends, (row * p.state.dim + column) / 8);
    __syncthreads();
}

// The grid is [slices][groups], and the groups take turns at runs of tiles. With kAddends 0, any number of addends is
// read without staging. A third of the registers is left free for collapse_kernel.
template <int kAddends, Shots kShots>
__global__ __maxnreg__(kShots == Shots::kOne ? 224 : 168) void update_kernel(const __grid_constant__ Mix p,
                                                                             const __grid_constant__ Round round) {
    constexpr bool kSums = kShots != Shots::kNone;
    static_assert(!kSums || kAddends == 0, "staging would fetch the addend before its sum");
    const Mailbox mailbox(round, kSums);
    extern __shared__ uint4 staging[];
    __shared__ Sums of_warp[2][kMaxWarps][kTileRows];
    constexpr int kDepth = kStages<kAddends>;
    int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
    const Lane<kAddends> own{p, lane, int(blockIdx.x * warps + warp) * kWarpColumns + lane % 4 * 8};
    auto stage = reinterpret_cast<Stage<kAddends> *>(staging) + warp * kDepth;
    if (!p.counters && !kSums)
        pdl_trigger();
    MatrixColumns matrix;
    matrix.fetch(p.weights.fn, p.state.dim, own.column);
    for (int i = lane; !p.state.update && i < kDepth * kTileRows; i += 32)
        stage[i / kTileRows].update[i % kTileRows] = plain_update();
    pdl_wait();
    pdl_trigger(); // the counters are now free

    auto run_of = [&](int step) { return int((step >> p.run_shift) * gridDim.y + blockIdx.y); };
    auto first_row = [&](int step) {
        return ((run_of(step) << p.run_shift) + (step & (1 << p.run_shift) - 1)) * kTileRows;
    };
#pragma unroll 1
    for (int step = 0; step < kDepth; step++)
        own.fetch(first_row(step), stage[step]);
    matrix.split();
    if (kSums)
        sum_tile<kShots>(p, mailbox);
    for (int step = 0, turn = 0, first; (first = first_row(step)) < p.rows;
         step++, turn = turn + 1 < kDepth ? turn + 1 : 0) {
        cp_async_wait<kDepth - 1>();
        __syncwarp();
        Streams x = own.update(first, stage[turn]);
        __syncwarp();
        own.fetch(first_row(step + kDepth), stage[turn]);
        multiply_streams(matrix, x, of_warp[step % 2][warp]);
        __syncthreads();
        if (int i = threadIdx.x; i < min(p.rows - first, kTileRows) * kSumPieces) {
            float4 sum{};
#pragma unroll
            for (int w = 0; w < kMaxWarps; w++)
                if (w < warps)
                    add_to(sum, reinterpret_cast<float4 *>(of_warp[step % 2][w])[i]);
            reinterpret_cast<float4 *>(p.sums + (first + i / kSumPieces) * p.slices + blockIdx.x)[i % kSumPieces] = sum;
        }
        if (p.counters && (run_of(step + 1) != run_of(step) || first + kTileRows >= p.rows)) {
            __syncthreads();
            if (threadIdx.x == blockDim.x - 1)
                asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(p.counters + run_of(step)) : "memory");
        }
    }
}

template <int kAddends, Shots kShots = Shots::kNone>
bool launch_update(Context &ctx, const Mix &p, int groups, int warps) {
    size_t bytes = sizeof(Stage<kAddends>) * kStages<kAddends> * warps;
    if ((kAddends && p.state.addend_count != kAddends) ||
        bytes + sizeof(Sums[2][kMaxWarps][kTileRows]) > (size_t)ctx.max_shared_bytes)
        return false;
    launch(ctx, "mhc_mix", update_kernel<kAddends, kShots>, {dim3(p.slices, groups), dim3(32 * warps), bytes}, p,
           kShots == Shots::kNone ? Round{} : ctx.peers->next_round());
    return true;
}

// ---- The weights and the collapse ----

// The sum of the squares of the streams' mixture.
__device__ __forceinline__ float mixed_squares(const float (&g)[6][2], const float (&w)[LT_STREAMS]) {
    auto low = [&](int i) { return w[0] * g[i][0] + w[1] * g[i][1]; };
    auto high = [&](int i) { return w[2] * g[i][0] + w[3] * g[i][1]; };
    float sum = w[0] * low(0) + w[1] * low(1) + w[2] * (2 * low(2) + high(4)) + w[3] * (2 * low(3) + high(5));
    return sum < 0 ? 0 : sum;
}

// A warp adds up a row's slices, four lanes for each piece. Of the numbers it takes the first four, or all the others.
template <int kInFlight>
__device__ __forceinline__ void add_slices(const Sums *slice, int slices, bool takes_first, Sums &total) {
    constexpr int kFirstGram = LT_MHC_NUMBERS / 4;
    int lane = threadIdx.x % 32, piece = lane / 4 + (lane >= 4 || !takes_first);
    slices = takes_first && piece > 0 && piece < kFirstGram ? 0 : slices;
    float4 sum{};
    for (int first = lane % 4; first < slices; first += 4 * kInFlight) {
        float4 more[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; i++)
            if (first + 4 * i < slices)
                more[i] = reinterpret_cast<const float4 *>(slice + first + 4 * i)[piece];
#pragma unroll
        for (int i = 0; i < kInFlight; i++)
            add_to(sum, more[i]);
    }
    sum = {warp_sum<4>(sum.x), warp_sum<4>(sum.y), warp_sum<4>(sum.z), warp_sum<4>(sum.w)};
    if (lane % 4 == 0)
        reinterpret_cast<float4 *>(&total)[piece] = sum;
    __syncwarp();
}

__device__ __forceinline__ void await_count(const int32_t *counter, int count) {
    for (int seen = 0; threadIdx.x == 0; __nanosleep(100)) {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
        if (seen >= count)
            break;
    }
    __syncthreads();
}

// A block takes kRows rows, and kPartColumns of their columns. One more block makes those rows' next updates, so that
// nothing waits for Sinkhorn's iterations but the kernel's end.
template <int kRows>
__global__ __maxnreg__(kRows == 1 ? 96 : 56) void collapse_kernel(Mix p) {
    __shared__ uint4 staging[kRows][LT_STREAMS][kCollapseThreads];
    __shared__ Sums total[kRows];
    __shared__ float weights[kRows][LT_MHC_NUMBERS]; // the streams', and the arguments for the next update
    pdl_trigger();
    int dim = p.state.dim, first = blockIdx.y * kRows, rows = min(p.rows - first, kRows);
    int part = blockIdx.x, column = (part - 1) * kPartColumns + 8 * threadIdx.x;
    int warp = threadIdx.x / 32, number = min(threadIdx.x % 32, LT_MHC_NUMBERS - 1),
        run = first / kTileRows >> p.run_shift;
    bool has_columns = part > 0 && column < dim;
    float scale = p.weights.scale[min(number / LT_STREAMS, 2)], base = p.weights.base[number];
    Eight norm_weight = has_columns ? Eight::load(p.norm_weight + column) : Eight{};
    // The counter shows that all these rows need is done. One block's wait keeps the kernel from ending too early.
    if (!p.counters || (part == 0 && blockIdx.y == gridDim.y - 1))
        pdl_wait();
    if (p.counters)
        await_count(p.counters + run, p.slices);

    auto streams = static_cast<const bf16 *>(p.state.streams) + (size_t)first * LT_STREAMS * dim + column;
#pragma unroll
    for (int i = 0; i < kRows * LT_STREAMS; i++)
        if (has_columns && i / LT_STREAMS < rows)
            cp_async(shared_address(&staging[i / LT_STREAMS][i % LT_STREAMS][threadIdx.x]), streams + i * dim);
    cp_async_commit();
    if (warp < rows) {
        float lagged = p.state.lags ? lagged_pre(p.state, first + warp, number % LT_STREAMS) : 0;
        add_slices<kRows == 1 ? 16 : 8>(p.sums + (first + warp) * p.slices, p.slices, part > 0, total[warp]);
        const float(&g)[6][2] = total[warp].gram;
        float squares = g[0][0] + g[1][1] + g[4][0] + g[5][1];
        float value =
            scale * total[warp].numbers[number] * rsqrtf(__fdividef(squares, LT_STREAMS * dim) + p.eps) + base;
        if (part > 0) {
            value = sigmoid(value) + p.mhc_eps;
            if (p.state.lags && part == 1 && number < LT_STREAMS)
                p.next_pre[(first + warp) * LT_STREAMS + number] = value;
            value = p.state.lags ? lagged : value;
            float pre[LT_STREAMS];
#pragma unroll
            for (int j = 0; j < LT_STREAMS; j++)
                pre[j] = __shfl_sync(kAllLanes, value, j);
            value *= rsqrtf(__fdividef(mixed_squares(g, pre), dim) + p.eps);
        }
        if (threadIdx.x % 32 < LT_MHC_NUMBERS)
            weights[warp][number] = value;
    }
    cp_async_wait<0>();
    __syncthreads();

    if (part == 0 && threadIdx.x < rows) {
        const auto &arguments = *reinterpret_cast<const lt_mhc_update *>(weights[threadIdx.x] + LT_STREAMS);
        p.next[first + threadIdx.x] = p.leaves_sinkhorn ? arguments : sinkhorn(arguments, p.mhc_eps, p.iterations);
    }
#pragma unroll
    for (int r = 0; r < kRows; r++) {
        if (!has_columns || r >= rows)
            break;
        Streams x{{staging[r][0][threadIdx.x], staging[r][1][threadIdx.x], staging[r][2][threadIdx.x],
                   staging[r][3][threadIdx.x]}};
        Eight out = x.mixed({}, [&](int j) { return weights[r][j]; }) * norm_weight;
        __stwb(reinterpret_cast<uint4 *>(static_cast<bf16 *>(p.out) + (size_t)(first + r) * dim + column),
               out.to_bf16());
    }
    if (p.counters && threadIdx.x == kCollapseThreads - 1) {
        int run_rows = kTileRows << p.run_shift,
            readers = LT_CEIL_DIV(min(p.rows - run * run_rows, run_rows), kRows) * gridDim.x;
        if (atomicAdd(p.counters + run, 1) == p.slices + readers - 1)
            p.counters[run] = 0;
    }
}

void launch_collapse(Context &ctx, const Mix &p) {
    constexpr int kManyRows = 4;
    int parts = 1 + LT_CEIL_DIV(p.state.dim, kPartColumns), rows = p.rows > kSingleRows ? kManyRows : 1;
    launch(ctx, "mhc_mix", rows == 1 ? collapse_kernel<1> : collapse_kernel<kManyRows>,
           {dim3(parts, LT_CEIL_DIV(p.rows, rows)), dim3(kCollapseThreads)}, p);
}

int fewest_slices(int dim) {
    return LT_CEIL_DIV(dim, kMaxWarps * kWarpColumns);
}

} // namespace

// There is at most a block for each multiprocessor, unless even the widest slices are too many.
size_t mhc_scratch_bytes(const Context &ctx, const lt_op_limits &limits) {
    return sizeof(Sums) *
           ((size_t)limits.rows * 2 * fewest_slices(limits.hidden_dim) + kTileRows * ctx.multiprocessors);
}

void mhc_mix(Context &ctx, const lt_mhc_mix_params &params, bool leaves_sinkhorn) {
    Mix p{params, leaves_sinkhorn};
    int dim = p.state.dim, tiles = LT_CEIL_DIV(p.rows, kTileRows), units = LT_CEIL_DIV(dim, kWarpColumns);
    if (tiles == 0)
        return;
    int groups = LT_MIN(tiles, LT_MAX(ctx.multiprocessors / fewest_slices(dim), 1));
    int warps = LT_MIN(LT_MAX(LT_CEIL_DIV(units, ctx.multiprocessors / groups), kMinWarps), kMaxWarps);
    if (ctx.dependent_launch && p.rows >= kSideBySideRows && tiles <= kCounters << kRunShift) {
        p.counters = ctx.workspace.counters;
        p.run_shift = kRunShift;
        warps = kMaxWarps;
    }
    p.slices = LT_CEIL_DIV(units, warps);
    p.sums = static_cast<Sums *>(ctx.workspace.scratch);
    // Attention's output is one addend, and V4's experts' are seven.
    if (!launch_update<1>(ctx, p, groups, warps) && !launch_update<7>(ctx, p, groups, warps))
        launch_update<0>(ctx, p, groups, warps);
    launch_collapse(ctx, p);
}

// Each tile needs blocks of its own that run at once, or they would wait for the other ranks several times.
bool sum_and_mhc_mix(Context &ctx, const lt_mhc_mix_params &params, Shots shots, bool leaves_sinkhorn) {
    Mix p{params, leaves_sinkhorn, fewest_slices(params.state.dim), 0, static_cast<Sums *>(ctx.workspace.scratch)};
    int tiles = LT_CEIL_DIV(p.rows, kTileRows);
    auto launch_summed = shots == Shots::kOne ? launch_update<0, Shots::kOne> : launch_update<0, Shots::kTwo>;
    if (tiles * p.slices > ctx.multiprocessors || !launch_summed(ctx, p, tiles, kMaxWarps))
        return false;
    launch_collapse(ctx, p);
    return true;
}

} // namespace lt
