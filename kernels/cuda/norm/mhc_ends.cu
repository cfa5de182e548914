// Where mHC's four residual streams begin and end: the embedding, the output head and the drafter's input. Each runs
// once in a pass, with a block for each row.
#include "kernels/cuda/norm/mhc.cuh"

namespace lt {
namespace {

__global__ __launch_bounds__(kMaxRowThreads) void start_kernel(lt_mhc_start_params p) {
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

__global__ __launch_bounds__(kMaxRowThreads) void head_kernel(lt_mhc_head_params p) {
    int dim = p.state.dim;
    pdl_trigger();
    if (blockIdx.x == 0) { // draws the weights into L2, since the loads below wait for each other
        for (int at = 32 * threadIdx.x; !p.mean && !p.state.lags && at < LT_STREAMS * LT_STREAMS * dim;
             at += 32 * blockDim.x)
            prefetch_l2(p.weights.fn + at);
        for (int at = 32 * threadIdx.x; p.out && at < dim; at += 32 * blockDim.x)
            prefetch_l2(p.norm_weight + at);
    }
    pdl_wait();
    size_t row = p.gather ? p.gather[blockIdx.x] - p.first_row : blockIdx.x;
    float pre[LT_STREAMS] = {0.25f, 0.25f, 0.25f, 0.25f};
#pragma unroll
    for (int j = 0; j < LT_STREAMS; j++)
        if (!p.mean && p.state.lags)
            pre[j] = lagged_pre(p.state, row, j);
    if (!p.mean && !p.state.lags)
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

__global__ __launch_bounds__(kMaxRowThreads) void draft_kernel(lt_mhc_draft_params p) {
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
