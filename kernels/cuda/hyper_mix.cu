// The hyper-connections between two sublayers.
//
// The mixing matrix is larger than most batches, so it stays in place and the rows pass by. Each warp of update_kernel
// holds 32 of its columns in registers, as two BF16 terms, fetched before the inputs are ready. It updates those
// columns of the streams, eight rows at a time, and the tensor cores take their products with the matrix and with each
// other. The latter give the norm of any mixture of the streams, so collapse_kernel needs only the sums over the
// blocks.
//
// Many rows would have left L2 by then. So the second kernel runs beside the first and follows it by counters. It can
// start only once every block of the first has, and those wait for nobody, so this cannot deadlock.
#include <cstdlib>

#include "kernels/cuda/hyper.cuh"

namespace lt {
namespace {

constexpr int kTileRows = 8, kWarpColumns = 32, kMostWarps = 8, kStages = 3;
constexpr int kCollapseThreads = 128;

// Of one row, over some columns.
struct alignas(16) Sums {
    float numbers[LT_HYPER_NUMBERS];
    // Streams 0 and 1 times each stream, then streams 2 and 3 times themselves.
    float products[6][2];
};

constexpr int kSumPieces = sizeof(Sums) / 16, kUpdatePieces = kTileRows * sizeof(lt_hyper_update) / 16;

struct Mix : lt_hyper_mix_params {
    int slices;         // of the columns
    int staged_addends; // those that shared memory has room for
    int run_tiles;      // a block takes so many tiles in a row, and they have one counter
    int part_columns;   // of a block of collapse_kernel
    Sums *sums;         // [rows][slices]
    int32_t *counters;  // null unless the kernels run side by side
};

// ---- The update and the products ----

// A warp's shared memory for one tile, in pieces of 16 bytes: the rows' updates, and then each lane's own inputs.
__host__ __device__ constexpr int stage_pieces(int addends) {
    return kUpdatePieces + 32 * (LT_STREAMS + addends);
}

// Operands of which rows 0 to 7 are eight of the matrix's rows in BF16, and rows 8 to 15 what that rounding lost.
struct MatrixColumns {
    uint32_t operand[LT_HYPER_NUMBERS / 8][LT_STREAMS][2][4];

    __device__ __forceinline__ void load(const float *fn, int dim, int column) {
#pragma unroll
        for (int band = 0; band < LT_HYPER_NUMBERS / 8; band++) {
#pragma unroll
            for (int k = 0; k < LT_STREAMS; k++) {
                int line = (8 * band + threadIdx.x % 32 / 4) * LT_STREAMS + k;
                Eight w = Eight::load(fn + line * dim + min(column, dim - 8)); // beyond `dim` the streams are zeros
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    uint32_t high = pack_bf16(w.v[2 * i], w.v[2 * i + 1]);
                    float2 kept = unpack_bf16(high);
                    operand[band][k][i / 2][i % 2 * 2] = high;
                    operand[band][k][i / 2][i % 2 * 2 + 1] = pack_bf16(w.v[2 * i] - kept.x, w.v[2 * i + 1] - kept.y);
                    // Or the compiler would put all this off until after the wait.
                    asm volatile("" : "+r"(operand[band][k][i / 2][i % 2 * 2 + 1]));
                }
            }
        }
    }
};

// Each row has four lanes, with eight columns each.
__device__ __forceinline__ void take_products(const MatrixColumns &matrix, const Streams &x, Sums (&out)[kTileRows]) {
    int group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
#pragma unroll
    for (int band = 0; band < LT_HYPER_NUMBERS / 8; band++) {
        float sum[4] = {};
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) {
            mma_bf16(sum, matrix.operand[band][k][0], x.bits[k].x, x.bits[k].y);
            mma_bf16(sum, matrix.operand[band][k][1], x.bits[k].z, x.bits[k].w);
        }
        out[2 * place].numbers[8 * band + group] = sum[0] + sum[2];
        out[2 * place + 1].numbers[8 * band + group] = sum[1] + sum[3];
    }
#pragma unroll
    for (int i = 0; i < 6; i++) {
        uint4 a = x.bits[i < 4 ? 0 : 2], b = x.bits[i < 4 ? 1 : 3], other = x.bits[i < 4 ? i : i - 2];
        float sum[4] = {};
        mma_bf16(sum, {a.x, b.x, a.y, b.y}, other.x, other.y);
        mma_bf16(sum, {a.z, b.z, a.w, b.w}, other.z, other.w);
        if (place == group / 2) // each row with itself
            *reinterpret_cast<float2 *>(out[group].products[i]) =
                group % 2 ? float2{sum[1], sum[3]} : float2{sum[0], sum[2]};
    }
}

__device__ __forceinline__ void add_to(float4 &sum, float4 more) {
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
}

__device__ __forceinline__ void fetch_tile(const Mix &p, int first_row, int column, uint4 *stage) {
    const lt_hyper_state &state = p.state;
    int lane = threadIdx.x % 32;
    if (first_row < p.rows) {
        bool valid = first_row + lane / 4 < p.rows && column < state.dim;
        size_t row = valid ? first_row + lane / 4 : 0;
        column = valid ? column : 0;
        auto streams = static_cast<const bf16 *>(state.streams) + row * LT_STREAMS * state.dim + column;
        auto addends = static_cast<const bf16 *>(state.addends) + row * state.addend_count * state.dim + column;
        uint32_t own = shared_address(stage + kUpdatePieces + lane);
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            copy_async(own + 512 * k, streams + k * state.dim, valid);
#pragma unroll 1
        for (int i = 0; i < p.staged_addends; i++)
            copy_async(own + 512 * (LT_STREAMS + i), addends + i * state.dim, valid);
        int pieces = state.update ? min(p.rows - first_row, kTileRows) * (kUpdatePieces / kTileRows) : 0;
#pragma unroll
        for (int i = lane; i < lane + 64; i += 32)
            if (i < pieces)
                copy_async(shared_address(stage + i), reinterpret_cast<const uint4 *>(state.update + first_row) + i);
    }
    commit_copies();
}

// Stores X' and returns it; zeros outside the batch.
__device__ __forceinline__ Streams update_tile(const Mix &p, int first_row, int column, const uint4 *stage) {
    const lt_hyper_state &state = p.state;
    int lane = threadIdx.x % 32;
    size_t row = first_row + lane / 4;
    if (row >= p.rows || column >= state.dim)
        return {};
    const uint4 *own = stage + kUpdatePieces + lane;
    Eight y{};
#pragma unroll 1
    for (int i = 0; i < p.staged_addends; i++)
        y += Eight::from_bf16(own[32 * (LT_STREAMS + i)]);
#pragma unroll 1
    for (int i = p.staged_addends; i < state.addend_count; i++)
        y +=
            Eight::load(static_cast<const bf16 *>(state.addends) + (row * state.addend_count + i) * state.dim + column);
    Streams x{{own[0], own[32], own[64], own[96]}};
    x = x.updated(y, state.update ? reinterpret_cast<const lt_hyper_update *>(stage) + lane / 4 : nullptr);
    auto streams = static_cast<bf16 *>(state.streams) + row * LT_STREAMS * state.dim + column;
#pragma unroll
    for (int k = 0; k < LT_STREAMS; k++)
        *reinterpret_cast<uint4 *>(streams + k * state.dim) = x.bits[k];
    return x;
}

// The grid is [slices][groups], and the groups take turns at runs of tiles. A third of the registers is left free for
// collapse_kernel.
__global__ __maxnreg__(168) void update_kernel(Mix p) {
    extern __shared__ uint4 staging[];
    __shared__ Sums of_warp[2][kMostWarps][kTileRows];
    int warp = threadIdx.x / 32, warps = blockDim.x / 32, column = (blockIdx.x * warps + warp) * kWarpColumns;
    column += threadIdx.x % 4 * 8;
    if (!p.counters)
        release_dependents();
    MatrixColumns matrix;
    matrix.load(p.weights.fn, p.state.dim, column);
    await_inputs();
    release_dependents(); // the counters are now free

    auto run_of = [&](int step) { return (step >> (__ffs(p.run_tiles) - 1)) * gridDim.y + blockIdx.y; };
    auto first_row = [&](int step) { return int(run_of(step) * p.run_tiles + (step & p.run_tiles - 1)) * kTileRows; };
    auto stage = [&](int step) { return staging + (warp * kStages + step % kStages) * stage_pieces(p.staged_addends); };
#pragma unroll 1
    for (int step = 0; step < kStages; step++)
        fetch_tile(p, first_row(step), column, stage(step));
    for (int step = 0, first; (first = first_row(step)) < p.rows; step++) {
        await_copies<kStages - 1>();
        __syncwarp();
        Streams x = update_tile(p, first, column, stage(step));
        __syncwarp();
        fetch_tile(p, first_row(step + kStages), column, stage(step));
        take_products(matrix, x, of_warp[step % 2][warp]);
        __syncthreads();
        for (int i = threadIdx.x; i < min(p.rows - first, kTileRows) * kSumPieces; i += blockDim.x) {
            float4 sum{};
#pragma unroll
            for (int w = 0; w < kMostWarps; w++)
                if (w < warps)
                    add_to(sum, reinterpret_cast<float4 *>(of_warp[step % 2][w])[i]);
            size_t row = first + i / kSumPieces;
            reinterpret_cast<float4 *>(p.sums + row * p.slices + blockIdx.x)[i % kSumPieces] = sum;
        }
        if (p.counters && (run_of(step + 1) != run_of(step) || first + kTileRows >= p.rows)) {
            __syncthreads();
            if (threadIdx.x == blockDim.x - 1)
                asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(p.counters + run_of(step)) : "memory");
        }
    }
}

// ---- The weights and the collapse ----

__device__ __forceinline__ float reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

template <bool kColumns>
__device__ __forceinline__ void balance(float (&c)[LT_STREAMS][LT_STREAMS], float eps) {
#pragma unroll
    for (int line = 0; line < LT_STREAMS; line++) {
        auto at = [&](int i) -> float & { return kColumns ? c[i][line] : c[line][i]; };
        float factor = reciprocal((at(0) + at(1) + eps) + (at(2) + at(3)));
#pragma unroll
        for (int i = 0; i < LT_STREAMS; i++)
            at(i) *= factor;
    }
}

// From the arguments of the sigmoids and of the softmax. One thread is faster at this than several that shuffle.
__device__ __forceinline__ lt_hyper_update settle(lt_hyper_update u, float eps, int iterations) {
#pragma unroll
    for (int j = 0; j < LT_STREAMS; j++) {
        u.post[j] = 2 * sigmoid(u.post[j]);
        float(&line)[LT_STREAMS] = u.carry[j];
        float largest = fmaxf(fmaxf(line[0], line[1]), fmaxf(line[2], line[3])), sum = 0;
#pragma unroll
        for (float &value : line)
            sum += value = __expf(value - largest);
#pragma unroll
        for (float &value : line)
            value = value * reciprocal(sum) + eps;
    }
    balance<true>(u.carry, eps);
#pragma unroll 1
    for (int i = 1; i < iterations; i++) {
        balance<false>(u.carry, eps);
        balance<true>(u.carry, eps);
    }
    return u;
}

__global__ void settle_kernel(Mix p) {
    begin_kernel();
    if (int row = blockIdx.x * blockDim.x + threadIdx.x; row < p.rows)
        p.next[row] = settle(p.next[row], p.hyper_eps, p.iterations);
}

// The sum of the squares of the streams' mixture.
__device__ __forceinline__ float mixed_squares(const float (&g)[6][2], const float (&w)[LT_STREAMS]) {
    auto low = [&](int i) { return w[0] * g[i][0] + w[1] * g[i][1]; };
    auto high = [&](int i) { return w[2] * g[i][0] + w[3] * g[i][1]; };
    float sum = w[0] * low(0) + w[1] * low(1) + w[2] * (2 * low(2) + high(4)) + w[3] * (2 * low(3) + high(5));
    return sum < 0 ? 0 : sum;
}

// Eight lanes share each piece.
__device__ __forceinline__ void add_slices(const float4 *pieces, int slices, Sums &total) {
    int piece = threadIdx.x / 8;
    float4 sum{};
#pragma unroll 4
    for (int slice = threadIdx.x % 8; slice < slices && piece < kSumPieces; slice += 8)
        add_to(sum, pieces[slice * kSumPieces + piece]);
    sum = {warp_sum<8>(sum.x), warp_sum<8>(sum.y), warp_sum<8>(sum.z), warp_sum<8>(sum.w)};
    if (threadIdx.x % 8 == 0 && piece < kSumPieces)
        reinterpret_cast<float4 *>(&total)[piece] = sum;
}

__device__ __forceinline__ void await_count(const int32_t *counter, int count) {
    for (int seen = 0; threadIdx.x == 0; __nanosleep(100)) {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
        if (seen >= count)
            break;
    }
    __syncthreads();
}

// Each row has `parts` blocks. The last also makes the next update: beside update_kernel it leaves that to
// settle_kernel, and otherwise it has no columns, so that Sinkhorn's iterations start at once.
__global__ __maxnreg__(40) void collapse_kernel(Mix p, int parts) {
    extern __shared__ uint4 staging[];
    __shared__ Sums total;
    __shared__ float argument[LT_HYPER_NUMBERS];
    release_dependents();
    int dim = p.state.dim, row = blockIdx.x / parts, part = blockIdx.x % parts, run_rows = p.run_tiles * kTileRows;
    int first = part * p.part_columns + 8 * threadIdx.x, end = min((part + 1) * p.part_columns, dim);
    int number = min(threadIdx.x, LT_HYPER_NUMBERS - 1);
    float scale = p.weights.scale[min(number / LT_STREAMS, 2)], base = p.weights.base[number];
    Eight weight = first < end ? Eight::load(p.norm_weight + first) : Eight{};
    // The counter shows that all this row needs is done. One block's wait keeps the kernel from ending too early.
    if (!p.counters || blockIdx.x == gridDim.x - 1)
        await_inputs();
    if (p.counters)
        await_count(p.counters + row / run_rows, p.slices);

    uint4 *pieces = staging + p.part_columns / 8 * LT_STREAMS;
    for (int i = threadIdx.x; i < p.slices * kSumPieces; i += kCollapseThreads)
        copy_async(shared_address(pieces + i), reinterpret_cast<const uint4 *>(p.sums + (size_t)row * p.slices) + i);
    commit_copies();
    auto streams = static_cast<const bf16 *>(p.state.streams) + (size_t)row * LT_STREAMS * dim;
    uint4 *own = staging + threadIdx.x;
    for (int column = first; column < end; column += 8 * kCollapseThreads)
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++, own += kCollapseThreads)
            copy_async(shared_address(own), streams + k * dim + column);
    commit_copies();
    await_copies<1>();
    __syncthreads();
    add_slices(reinterpret_cast<float4 *>(pieces), p.slices, total);
    __syncthreads();
    const float(&g)[6][2] = total.products;
    float squares = g[0][0] + g[1][1] + g[4][0] + g[5][1];
    if (threadIdx.x < LT_HYPER_NUMBERS)
        argument[number] = scale * total.numbers[number] * rsqrtf(squares / (LT_STREAMS * dim) + p.eps) + base;
    __syncthreads();

    float pre[LT_STREAMS];
#pragma unroll
    for (int j = 0; j < LT_STREAMS; j++)
        pre[j] = sigmoid(argument[j]) + p.hyper_eps;
    float inverse_rms = rsqrtf(mixed_squares(g, pre) / dim + p.eps);
    await_copies<0>();
    own = staging + threadIdx.x;
#pragma unroll 1
    for (int column = first; column < end; column += 8 * kCollapseThreads, own += LT_STREAMS * kCollapseThreads) {
        if (column > first)
            weight = Eight::load(p.norm_weight + column);
        Streams x{{own[0], own[kCollapseThreads], own[2 * kCollapseThreads], own[3 * kCollapseThreads]}};
        (x.mixed({}, [&](int j) { return pre[j]; }) * inverse_rms * weight)
            .store(static_cast<bf16 *>(p.out) + (size_t)row * dim + column);
    }

    if (threadIdx.x > 0)
        return;
    if (part == parts - 1) {
        const auto &next = *reinterpret_cast<const lt_hyper_update *>(argument + LT_STREAMS);
        p.next[row] = p.counters ? next : settle(next, p.hyper_eps, p.iterations);
    }
    int readers = min(p.rows - row / run_rows * run_rows, run_rows) * parts;
    if (p.counters && atomicAdd(p.counters + row / run_rows, 1) == p.slices + readers - 1)
        p.counters[row / run_rows] = 0;
}

int fewest_slices(int dim) {
    return LT_CEIL_DIV(dim, kMostWarps * kWarpColumns);
}

int knob(const char *name, int usual) {
    return getenv(name) ? atoi(getenv(name)) : usual;
}

} // namespace

// There is at most a block for each multiprocessor, unless even the widest slices are too many.
size_t hyper_scratch_bytes(const Context &ctx, const lt_op_limits &limits) {
    return sizeof(Sums) *
           ((size_t)limits.rows * 2 * fewest_slices(limits.hidden_dim) + kTileRows * ctx.multiprocessors);
}

void hyper_mix(lt_backend *backend, const lt_hyper_mix_params *params) {
    Context &ctx = context(backend);
    Mix p{*params};
    int dim = p.state.dim, tiles = LT_CEIL_DIV(p.rows, kTileRows), units = LT_CEIL_DIV(dim, kWarpColumns);
    if (tiles == 0)
        return;
    int groups = LT_MIN(tiles, LT_MAX(ctx.multiprocessors / fewest_slices(dim), 1));
    int warps = LT_MIN(LT_MAX(LT_CEIL_DIV(units, ctx.multiprocessors / groups), knob("H_WARPS", 2)), kMostWarps);
    p.slices = LT_CEIL_DIV(units, warps);
    p.sums = static_cast<Sums *>(ctx.workspace.scratch);
    int run_tiles = knob("H_RUN", 2);
    bool side_by_side = ctx.dependent_launch && p.rows >= knob("H_SIDE", 600) && tiles <= kCounters * run_tiles;
    p.counters = side_by_side ? ctx.workspace.counters : nullptr;
    p.run_tiles = side_by_side ? run_tiles : 1;
    p.part_columns = 8 * kCollapseThreads * (side_by_side ? knob("H_PART", 4) : p.rows > 32 ? knob("H_PART2", 2) : 1);

    auto staging_bytes = [&](int addends) { return sizeof(uint4) * warps * kStages * stage_pieces(addends); };
    size_t room = ctx.max_shared_bytes - sizeof(Sums[2][kMostWarps][kTileRows]);
    for (p.staged_addends = p.state.addend_count; staging_bytes(p.staged_addends) > room;)
        p.staged_addends--;
    launch(ctx, "hyper_mix", update_kernel, {dim3(p.slices, groups), dim3(32 * warps), staging_bytes(p.staged_addends)},
           p);
    if (knob("H_ONLY", 0))
        return;

    int parts = LT_CEIL_DIV(dim, p.part_columns) + !side_by_side;
    size_t bytes = sizeof(bf16) * LT_STREAMS * p.part_columns + sizeof(Sums) * p.slices;
    launch(ctx, "hyper_mix", collapse_kernel, {dim3(p.rows * parts), dim3(kCollapseThreads), bytes}, p, parts);
    if (side_by_side)
        launch(ctx, "hyper_mix", settle_kernel, {dim3(LT_CEIL_DIV(p.rows, 32)), dim3(32)}, p);
}

} // namespace lt
