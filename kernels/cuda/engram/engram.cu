// Engram's n-grams, its embedding look-up by hash, and its gate. A table in host memory is read on a side stream,
// beside the layers before the one that needs it.
#include "kernels/cuda/engram/engram.cuh"

#include <utility>

#include "kernels/cuda/norm/mhc.cuh"
#include "kernels/nvfp4.h"

namespace lt {
namespace {

constexpr int kThreads = 256, kEarlier = LT_ENGRAM_TOKENS - 1;

// A block for each sequence, and one more for the padding rows.
__global__ __launch_bounds__(kThreads) void ngrams_kernel(const __grid_constant__ lt_engram_ngrams_params p) {
    __shared__ int32_t earlier[kEarlier]; // the classes before the sequence's first row, latest first
    pdl_trigger_and_wait();
    const lt_batch &batch = p.batch;
    if (blockIdx.x == batch.sequences) {
        for (int row = batch.rows - 1 - threadIdx.x; row >= 0 && batch.cache_row[row] < 0; row -= kThreads)
            p.out[row] = {};
        return;
    }
    lt_sequence s = batch.sequence[blockIdx.x];
    auto kept = [&](int position) { return reinterpret_cast<int32_t *>(lt_v4_ring_key(p.history, s.slot, position)); };
    if (int position = s.position - 1 - threadIdx.x; s.rows > 0 && threadIdx.x < kEarlier)
        earlier[threadIdx.x] = position < 0 ? p.class_of[p.pad_token] : *kept(position);
    __syncthreads();
    for (int i = threadIdx.x; i < s.rows; i += kThreads) {
        lt_ngram ngram;
#pragma unroll
        for (int back = 0; back < LT_ENGRAM_TOKENS; back++)
            ngram.classes[back] = back > i ? earlier[back - i - 1] : p.class_of[batch.token[s.first_row + i - back]];
        p.out[s.first_row + i] = ngram;
        if (s.rows - i <= lt_v4_ring_keys(p.history))
            *kept(s.position + i) = ngram.classes[0];
    }
}

// A warp takes one of the table's rows at a time.
__global__ __launch_bounds__(kThreads) void gather_kernel(const __grid_constant__ lt_engram_gather_params p) {
    pdl_trigger_and_wait();
    const lt_row_table &table = p.table;
    for (int i = (blockIdx.x * kThreads + threadIdx.x) / 32; i < p.rows * p.hash.columns;
         i += gridDim.x * kThreads / 32) {
        lt_ngram ngram = p.ngram[i / p.hash.columns];
        int row = lt_engram_row(&p.hash, &ngram, i % p.hash.columns) - table.first_row;
        for (int column = threadIdx.x % 32 * 8; column < table.cols; column += 256) {
            size_t at = (size_t)row * table.cols + column;
            Eight x{};
            if (row >= 0 && row < table.rows)
                x = table.dtype == LT_BF16 ? Eight::load(static_cast<const bf16 *>(table.values) + at)
                                           : Eight::from_fp8(static_cast<const uint2 *>(table.values)[at / 8]) *
                                                 lt_from_e8m0(table.scales[at / LT_ENGRAM_SCALE_GROUP]);
            x.store(static_cast<bf16 *>(p.out) + (size_t)i * table.cols + column);
        }
    }
}

// A block for each row. X' waits in the streams for the gates.
__global__ __launch_bounds__(kMaxRowThreads) void gate_kernel(const __grid_constant__ lt_engram_gate_params p) {
    pdl_trigger_and_wait();
    int dim = p.state.dim, width = (LT_STREAMS + 1) * dim / p.parts;
    size_t row = blockIdx.x;
    bf16 *streams = static_cast<bf16 *>(p.state.streams) + row * LT_STREAMS * dim;
    auto projected = [&](int at) {
        return Eight::load(static_cast<const bf16 *>(p.projected) + (at / width * p.rows + row) * width + at % width);
    };
    auto weight = [](const uint16_t *all, int at) { return Eight::load(reinterpret_cast<const bf16 *>(all) + at); };
    float sums[3 * LT_STREAMS] = {}; // for each stream: the dot product, its own squares and its key's
    for_own_columns(dim, [&](int column) {
        Streams x = load_updated(p.state, row, column);
        Eight keys[LT_STREAMS];
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++) {
            int at = k * dim + column;
            keys[k] = projected(at);
            sums[3 * k] += (x[k] * weight(p.query_weight, at)).dot(keys[k] * weight(p.key_weight, at));
            sums[3 * k + 1] += x[k].dot(x[k]), sums[3 * k + 2] += keys[k].dot(keys[k]);
        }
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            *reinterpret_cast<uint4 *>(streams + k * dim + column) = x.bits[k];
    });
    block_sums(sums);
    float gate[LT_STREAMS];
#pragma unroll
    for (int k = 0; k < LT_STREAMS; k++) {
        float a =
            sums[3 * k] * rsqrtf(sums[3 * k + 1] / dim + p.eps) * rsqrtf(sums[3 * k + 2] / dim + p.eps) * rsqrtf(dim);
        gate[k] = sigmoid(copysignf(sqrtf(fmaxf(fabsf(a), 1e-6f)), a));
    }
    for_own_columns(dim, [&](int column) {
        Eight value = projected(LT_STREAMS * dim + column), x[LT_STREAMS];
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            x[k] = Eight::load(streams + k * dim + column);
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            (x[k] += value * gate[k]).store(streams + k * dim + column);
    });
}

void make_wait(Context &ctx, cudaStream_t waiter, cudaStream_t first) {
    check(ctx, cudaEventRecord(ctx.side_event, first), "engram_gather");
    check(ctx, cudaStreamWaitEvent(waiter, ctx.side_event), "engram_gather");
}

} // namespace

void engram_ngrams(lt_backend *backend, const lt_engram_ngrams_params *p) {
    launch(context(backend), "engram_ngrams", ngrams_kernel, {dim3(p->batch.sequences + 1), kThreads}, *p);
}

void engram_gather(lt_backend *backend, const lt_engram_gather_params *p) {
    Context &ctx = context(backend);
    int blocks = LT_CEIL_DIV(p->rows * p->hash.columns, kThreads / 32);
    if (!p->table.is_on_host)
        return launch(ctx, "engram_gather", gather_kernel, {dim3(blocks), kThreads}, *p);
    // These blocks mostly wait for the bus, so they leave room on every multiprocessor for the layers beside them.
    make_wait(ctx, ctx.side_stream, ctx.stream);
    gather_kernel<<<LT_MIN(blocks, ctx.multiprocessors / 2), kThreads, 0, ctx.side_stream>>>(*p);
    check(ctx, cudaGetLastError(), "engram_gather");
    ctx.is_side_stream_busy = true;
}

void engram_await(lt_backend *backend) {
    Context &ctx = enter(backend);
    if (std::exchange(ctx.is_side_stream_busy, false))
        make_wait(ctx, ctx.stream, ctx.side_stream);
}

void engram_gate(lt_backend *backend, const lt_engram_gate_params *p) {
    launch(context(backend), "engram_gate", gate_kernel, block_for_each_row(p->rows, p->state.dim), *p);
}

} // namespace lt
