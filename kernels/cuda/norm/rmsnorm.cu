// RMSNorm, alone or fused with the residual add, with a block or a cluster for each row. Before an FP8 GEMM of many
// rows it also quantises its result.
#include "kernels/cuda/norm/summed.cuh"
#include "kernels/cuda/ptx/sm90_cluster.cuh"
#include "kernels/cuda/quant/activations.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

// How up to kThreads threads in kBlocks blocks cover a row. Each holds kEach runs of eight values.
template <int kEach_, int kThreads_, int kInFlight_, int kBlocks_ = 1>
struct Tiling {
    static constexpr int kEach = kEach_, kThreads = kThreads_, kInFlight = kInFlight_; // the last counts addends
    static constexpr int kBlocks = kBlocks_, kBlockThreads = kThreads / kBlocks;
    static constexpr bool kManyRows = kThreads < 1024;
    static constexpr int kBlocksPerMultiprocessor = kBlocks * (kManyRows ? 3 : kInFlight == 1 && LT_HOPPER ? 2 : 1);

    __device__ static int row() { return blockIdx.x / kBlocks; }
    __device__ static int thread() { return blockIdx.x % kBlocks * blockDim.x + threadIdx.x; }
    __device__ static int column(int i) { return (i * kBlocks * blockDim.x + thread()) * 8; }
};

template <typename T>
constexpr int kMaxDim = 8 * T::kEach *T::kThreads;

// A few rows finish soonest with all their loads in flight at once. Many keep memory busier in small blocks, which
// overlap one row's loads with another's reduction and stores.
using FewRows = Tiling<1, 1024, 9>;
using OneAddend = Tiling<1, 1024, 1>; // in 32 registers on Hopper, so that two blocks of a GEMM fit beside it
using WideRows = Tiling<2, 1024, 3>;
using ManyRows = Tiling<4, 256, 2>;

// On Hopper a cluster shares one of a few long rows. Its blocks are small enough to start beside the kernel before.
using FewRowsInClusters = Tiling<1, 1024, 9, 4>;
using OneAddendInClusters = Tiling<1, 1024, 1, 4>;

// A sum over a row's threads. It is opened before pdl_wait(), since a cluster must meet for that.
template <typename T>
struct RowSum {
    float of_warp[32];
    Barrier full;

    __device__ __forceinline__ static int warps() { return T::kBlocks * blockDim.x / 32; }

    __device__ __forceinline__ void open() {
#if LT_HOPPER
        if constexpr (T::kBlocks > 1) {
            if (threadIdx.x == 0)
                full.init(1), full.arrive_expect_tx(warps() * sizeof(float)), fence_barrier_init();
            cluster_sync_relaxed();
        }
#endif
    }

    __device__ __forceinline__ float total(float own) {
        int lane = threadIdx.x % 32;
        own = warp_sum(own);
        if constexpr (T::kBlocks == 1) {
            if (lane == 0)
                of_warp[threadIdx.x / 32] = own;
            __syncthreads();
        } else {
#if LT_HOPPER
            if (lane < T::kBlocks)
                st_async(map_shared_rank(of_warp + T::thread() / 32, lane), own, map_shared_rank(&full, lane));
            full.wait(0);
#endif
        }
        return warp_sum(lane < warps() ? of_warp[lane] : 0);
    }
};

// load(values) provides the row, and zeros beyond it. If it waits for other ranks, only the next kernel may start.
template <typename T, bool kWaitsForRanks = false, typename Load>
__device__ __forceinline__ void normalise(int dim, const float *weight, float eps, bf16 *out, const Fp8Rows &fp8,
                                          Load load) {
    constexpr bool kEarlyWeights = !T::kManyRows;
    __shared__ RowSum<T> row_sum;
    Eight value[T::kEach], factor[T::kEach];
    auto load_weights = [&] {
#pragma unroll
        for (int i = 0; i < T::kEach; i++)
            factor[i] = T::column(i) < dim ? Eight::load(weight + T::column(i)) : Eight{};
    };
    if (!kWaitsForRanks)
        pdl_trigger();
    if (kEarlyWeights)
        load_weights();
    row_sum.open();
    pdl_wait();
    if (kWaitsForRanks)
        pdl_trigger();
    load(value);
    if (!kEarlyWeights)
        load_weights();
    float squares = 0;
#pragma unroll
    for (const Eight &eight : value)
        squares += eight.dot(eight);
    float inverse_rms = rsqrtf(row_sum.total(squares) / dim + eps);
#pragma unroll
    for (int i = 0; i < T::kEach; i++) {
        uint4 result = (value[i] * inverse_rms * factor[i]).to_bf16();
        if (T::column(i) < dim)
            *reinterpret_cast<uint4 *>(out + T::column(i)) = result;
        if (T::kManyRows && fp8.data)
            fp8.store(Eight::from_bf16(result), T::row(), T::column(i), T::column(i) < dim);
    }
}

template <typename T, typename Element>
__device__ __forceinline__ void load_row(Eight (&value)[T::kEach], const Element *row, int dim) {
#pragma unroll
    for (int i = 0; i < T::kEach; i++)
        value[i] = T::column(i) < dim ? Eight::load(row + T::column(i)) : Eight{};
}

// Eight::store, except that pairs of lanes trade halves first, so that each instruction writes whole 32-byte sectors.
__device__ __forceinline__ void store_sectors(const Eight &value, float *to, bool inside) {
    bool odd = threadIdx.x % 2;
    float first[4], second[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float other = __shfl_xor_sync(kAllLanes, odd ? value.v[i] : value.v[4 + i], 1);
        first[i] = odd ? other : value.v[i], second[i] = odd ? value.v[4 + i] : other;
    }
    auto at = reinterpret_cast<float4 *>(to) - odd;
    if (inside)
        at[0] = {first[0], first[1], first[2], first[3]}, at[2] = {second[0], second[1], second[2], second[3]};
}

template <typename T>
__global__ __launch_bounds__(T::kBlockThreads, T::kBlocksPerMultiprocessor) void norm_kernel(lt_add_norm_params p,
                                                                                             Fp8Rows fp8) {
    normalise<T>(p.dim, p.weight, p.eps, static_cast<bf16 *>(p.out) + (size_t)T::row() * p.dim, fp8,
                 [&](Eight(&sum)[T::kEach]) {
                     size_t row = p.gather ? p.gather[T::row()] : T::row();
                     float *residual = p.residual + row * p.dim;
                     auto addends = static_cast<const bf16 *>(p.addends) + row * p.addend_count * p.dim;
                     load_row<T>(sum, residual, p.dim);
#pragma unroll 1
                     for (int first = 0; first < p.addend_count; first += T::kInFlight) {
                         uint4 addend[T::kInFlight * T::kEach] = {};
#pragma unroll
                         for (int j = 0; j < T::kInFlight * T::kEach; j++)
                             if (int at = first + j / T::kEach, column = T::column(j % T::kEach);
                                 at < p.addend_count && column < p.dim)
                                 addend[j] = *reinterpret_cast<const uint4 *>(addends + at * p.dim + column);
#pragma unroll
                         for (int j = 0; j < T::kInFlight * T::kEach; j++)
                             sum[j % T::kEach] += Eight::from_bf16(addend[j]);
                     }
#pragma unroll
                     for (int i = 0; i < T::kEach && !p.gather && p.addend_count; i++)
                         if (T::kManyRows && p.dim % 16 == 0)
                             store_sectors(sum[i], residual + T::column(i), T::column(i) < p.dim);
                         else if (T::column(i) < p.dim)
                             sum[i].store(residual + T::column(i));
                 });
}

template <typename T>
__global__ __launch_bounds__(T::kBlockThreads, T::kBlocksPerMultiprocessor) void norm_kernel(lt_norm_params p,
                                                                                             Fp8Rows fp8) {
    bf16 *x = static_cast<bf16 *>(p.x) + T::row() * p.x_stride;
    normalise<T>(p.dim, p.weight, p.eps, x, fp8, [&](Eight(&value)[T::kEach]) { load_row<T>(value, x, p.dim); });
}

template <typename T, Shots kShots>
__global__ __launch_bounds__(T::kBlockThreads) void sum_and_norm_kernel(lt_add_norm_params p,
                                                                        const __grid_constant__ Round round) {
    static_assert(T::kEach == 1, "or a thread would wait for the other ranks several times");
    const Mailbox mailbox(round);
    int first = T::row() * p.dim, at = first + T::column(0);
    normalise<T, true>(p.dim, p.weight, p.eps, static_cast<bf16 *>(p.out) + first, {}, [&](Eight(&sum)[1]) {
        load_row<T>(sum, p.residual + first, p.dim);
        if (T::column(0) < p.dim) {
            sum[0] += Eight::from_bf16(mailbox.sum_in_place<kShots>(p.addends, at / 8));
            sum[0].store(p.residual + at);
        }
    });
}

template <typename T>
Shape shape_for(int rows, int dim) {
    return {dim3(rows * T::kBlocks), dim3(LT_ROUND_UP(LT_CEIL_DIV(dim, 8 * T::kEach * T::kBlocks), 32)), 0, T::kBlocks};
}

template <typename T, typename Params>
void launch_tiling(Context &ctx, const Params &p, const Fp8Rows &fp8 = {}) {
    void (*kernel)(Params, Fp8Rows) = norm_kernel<T>;
    launch(ctx, "norm", kernel, shape_for<T>(p.rows, p.dim), p, fp8);
}

// The start of the scratch, where the GEMM would quantise the rows itself; or no memory, if it will not.
template <typename Params>
Fp8Rows place_for_fp8(Context &ctx, const Params &p, const void *out) {
    if (!p.feeds_fp8_gemm || !ctx.hopper || ctx.options.activations == LT_ACTIVATIONS_BF16 || p.dim % LT_SCALE_BLOCK ||
        fp8_rows_bytes(p.rows, p.dim) > ctx.workspace.scratch_bytes)
        return {};
    ctx.workspace.quantised = {out, p.rows, p.dim};
    Carver scratch(ctx.workspace.scratch);
    return {scratch, p.rows, p.dim};
}

template <typename Params>
void launch_norm(Context &ctx, const Params &p, const void *out, int addends) {
    ctx.workspace.quantised = {};
    if (p.dim > kMaxDim<WideRows>)
        fail(ctx, "norm", "rows of more than 16,384 values are not supported");
    else if (p.dim > kMaxDim<FewRows>)
        launch_tiling<WideRows>(ctx, p);
    else if (p.dim <= kMaxDim<ManyRows> && p.rows > 2 * ctx.multiprocessors)
        launch_tiling<ManyRows>(ctx, p, place_for_fp8(ctx, p, out));
    else if (ctx.hopper && p.dim > 2048 && 2 * p.rows <= ctx.multiprocessors)
        addends <= 1 ? launch_tiling<OneAddendInClusters>(ctx, p) : launch_tiling<FewRowsInClusters>(ctx, p);
    else if (addends <= 1)
        launch_tiling<OneAddend>(ctx, p);
    else
        launch_tiling<FewRows>(ctx, p);
}

} // namespace

void add_norm(lt_backend *backend, const lt_add_norm_params *p) {
    launch_norm(context(backend), *p, p->out, p->addend_count);
}

bool sum_and_add_norm(Context &ctx, const lt_add_norm_params &p, Shots shots) {
    using T = OneAddendInClusters;
    if (!ctx.hopper || p.gather || p.dim > kMaxDim<T> || p.rows > 2 * ctx.multiprocessors)
        return false;
    ctx.workspace.quantised = {};
    launch(ctx, "norm",
           shots == Shots::kOne ? sum_and_norm_kernel<T, Shots::kOne> : sum_and_norm_kernel<T, Shots::kTwo>,
           shape_for<T>(p.rows, p.dim), p, ctx.peers->next_round());
    return true;
}

void norm(lt_backend *backend, const lt_norm_params *p) {
    launch_norm(context(backend), *p, p->x, 0);
}

} // namespace lt
