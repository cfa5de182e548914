// Where the four streams begin and end: the embedding, the output head and the drafter's input. Each runs once in a
// pass, with a block for each row.
#include "kernels/cuda/norm/mhc.cuh"

namespace lt {
namespace {

constexpr int kMostThreads = 512;

Shape block_for_each_row(int rows, int dim) {
    return {dim3(rows), dim3(LT_MIN(LT_ROUND_UP(dim / 8, 32), kMostThreads))};
}

template <typename Visit>
__device__ __forceinline__ void for_own_columns(int dim, Visit visit) {
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < dim; column += 8 * blockDim.x)
        visit(column);
}

// Replaces each value by its sum over the block. A kernel may call it once for each count.
template <int kCount>
__device__ __forceinline__ void block_sums(float (&value)[kCount]) {
    __shared__ float of_warp[kCount][32];
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kCount; i++)
        if (float sum = warp_sum(value[i]); lane == 0)
            of_warp[i][threadIdx.x / 32] = sum;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; i++)
        value[i] = warp_sum(lane < blockDim.x / 32 ? of_warp[i][lane] : 0);
}

__device__ __forceinline__ Streams load_updated(const lt_mhc_state &state, size_t row, int column) {
    auto streams = static_cast<const bf16 *>(state.streams) + row * LT_STREAMS * state.dim + column;
    auto addends = static_cast<const bf16 *>(state.addends) + row * state.addend_count * state.dim + column;
    Streams x;
#pragma unroll
    for (int k = 0; k < LT_STREAMS; k++)
        x.bits[k] = *reinterpret_cast<const uint4 *>(streams + k * state.dim);
    Eight y{};
    for (int i = 0; i < state.addend_count; i++)
        y += Eight::load(addends + i * state.dim);
    return x.updated(y, state.update ? state.update[row] : plain_update());
}

__global__ __launch_bounds__(kMostThreads) void start_kernel(lt_mhc_start_params p) {
    pdl_trigger_and_wait();
    size_t row = blockIdx.x;
    for_own_columns(p.dim, [&](int column) {
        Eight x = Eight::load(p.x + row * p.dim + column);
        for (int k = 0; k < LT_STREAMS; k++)
            x.store(static_cast<bf16 *>(p.streams) + (row * LT_STREAMS + k) * p.dim + column);
    });
}

// The weights with which the head collapses a row's streams.
__device__ __forceinline__ void take_pre(const lt_mhc_head_params &p, size_t row, float (&pre)[LT_STREAMS]) {
    int dim = p.state.dim;
    float sum[LT_STREAMS + 1] = {}; // the numbers, and then the squares
    for_own_columns(dim, [&](int column) {
        Streams x = load_updated(p.state, row, column);
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) {
            sum[LT_STREAMS] += x[k].dot(x[k]);
#pragma unroll
            for (int n = 0; n < LT_STREAMS; n++)
                sum[n] += x[k].dot(Eight::load(p.weights.fn + (n * LT_STREAMS + k) * dim + column));
        }
    });
    block_sums(sum);
    float scale = p.weights.scale[0] * rsqrtf(sum[LT_STREAMS] / (LT_STREAMS * dim) + p.eps);
#pragma unroll
    for (int j = 0; j < LT_STREAMS; j++)
        pre[j] = sigmoid(scale * sum[j] + p.weights.base[j]) + p.mhc_eps;
}

__global__ __launch_bounds__(kMostThreads) void head_kernel(lt_mhc_head_params p) {
    pdl_trigger_and_wait();
    int dim = p.state.dim;
    size_t row = p.gather ? p.gather[blockIdx.x] : blockIdx.x;
    float pre[LT_STREAMS] = {0.25f, 0.25f, 0.25f, 0.25f};
    if (!p.mean)
        take_pre(p, row, pre);
    auto collapsed = [&](int column) {
        return load_updated(p.state, row, column).mixed({}, [&](int j) { return pre[j]; });
    };
    float squares[1] = {};
    for_own_columns(dim, [&](int column) {
        Eight h = collapsed(column);
        squares[0] += h.dot(h);
        if (p.collapsed)
            h.store(static_cast<bf16 *>(p.collapsed) + blockIdx.x * p.collapsed_stride + column);
    });
    if (!p.out)
        return;
    block_sums(squares);
    float inverse_rms = rsqrtf(squares[0] / dim + p.eps);
    bf16 *out = static_cast<bf16 *>(p.out) + (size_t)blockIdx.x * dim;
    for_own_columns(dim, [&](int column) {
        (collapsed(column) * inverse_rms * Eight::load(p.norm_weight + column)).store(out + column);
    });
}

__global__ __launch_bounds__(kMostThreads) void draft_kernel(lt_mhc_draft_params p) {
    pdl_trigger_and_wait();
    int dim = p.state.dim, source = p.source ? p.source[blockIdx.x] : blockIdx.x;
    size_t row = blockIdx.x;
    auto streams = [&](int column) { return source < 0 ? Streams{} : load_updated(p.state, source, column); };
    auto embedding = [&](int column) { return source < 0 ? Eight{} : Eight::load(p.embedding + row * dim + column); };
    float squares[LT_STREAMS + 1] = {}; // of each stream, and then of the embedding
    for_own_columns(dim, [&](int column) {
        Streams x = streams(column);
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            squares[k] += x[k].dot(x[k]);
        Eight e = embedding(column);
        squares[LT_STREAMS] += e.dot(e);
    });
    block_sums(squares);
    for_own_columns(dim, [&](int column) {
        auto store = [&](Eight x, float sum, const float *weight, void *out, size_t out_row) {
            (x * rsqrtf(sum / dim + p.eps) * Eight::load(weight + column))
                .store(static_cast<bf16 *>(out) + out_row * dim + column);
        };
        Streams x = streams(column);
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            store(x[k], squares[k], p.hidden_norm, p.streams_out, row * LT_STREAMS + k);
        store(embedding(column), squares[LT_STREAMS], p.embedding_norm, p.embedding_out, row);
    });
}

} // namespace

void mhc_start(lt_backend *backend, const lt_mhc_start_params *p) {
    launch(context(backend), "mhc_start", start_kernel, block_for_each_row(p->rows, p->dim), *p);
}

void mhc_head(lt_backend *backend, const lt_mhc_head_params *p) {
    launch(context(backend), "mhc_head", head_kernel, block_for_each_row(p->rows, p->state.dim), *p);
}

void mhc_draft(lt_backend *backend, const lt_mhc_draft_params *p) {
    launch(context(backend), "mhc_draft", draft_kernel, block_for_each_row(p->rows, p->state.dim), *p);
}

} // namespace lt
