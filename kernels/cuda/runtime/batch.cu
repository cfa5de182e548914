// The first kernels of a step: each row's token, position and KV slot, the embedding lookup, and RoPE's cos and sin.
#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {

namespace {

constexpr int kThreads = 256;

__device__ void resolve_sequence(const lt_begin_step_params &p, int index) {
    const lt_batch &batch = p.batch;
    lt_sequence sequence = batch.sequence[index];
    if (sequence.rows == 0)
        return;
    __syncthreads(); // everyone has read the position before it is replaced
    if (sequence.position == LT_FROM_SLOT) {
        sequence.position = p.slots[sequence.slot].position + p.first_token;
        if (threadIdx.x == 0)
            batch.sequence[index].position = sequence.position;
    }
    int page_tokens = p.page_tokens ? p.page_tokens : LT_PAGE_TOKENS;
    for (int i = threadIdx.x; i < sequence.rows; i += kThreads) {
        int row = sequence.first_row + i, position = sequence.position + i;
        int token = batch.token[row];
        int page = batch.pages[sequence.first_page + position / page_tokens];
        if (token == LT_FROM_SLOT)
            batch.token[row] = p.slots[sequence.slot].token[p.first_token + i];
        batch.position[row] = position;
        if (p.last_position)
            p.last_position[row] = sequence.position + sequence.rows - 1;
        bool repeats = i == 0 && p.repeats && p.repeats[index];
        batch.cache_row[row] = repeats ? p.spare_row : page * page_tokens + position % page_tokens;
    }
}

__device__ void mark_padding(const lt_begin_step_params &p) {
    const lt_batch &batch = p.batch;
    int real_rows = 0; // each warp counts for itself, which saves a barrier
    for (int i = threadIdx.x % 32; i < batch.sequences; i += 32)
        real_rows += batch.sequence[i].rows;
    for (int row = __reduce_add_sync(kAllLanes, real_rows) + threadIdx.x; row < batch.rows; row += kThreads) {
        batch.token[row] = 0;
        batch.position[row] = 0;
        batch.cache_row[row] = -1;
        if (p.last_position)
            p.last_position[row] = 0;
    }
}

// A block for each sequence, and one more for the padding rows.
__global__ void __launch_bounds__(kThreads) begin_step_kernel(lt_begin_step_params p) {
    pdl_trigger_and_wait();
    if (blockIdx.x < p.batch.sequences)
        resolve_sequence(p, blockIdx.x);
    else
        mark_padding(p);
}

__global__ void __launch_bounds__(kThreads) embed_kernel(lt_embed_params p) {
    pdl_trigger_and_wait();
    int64_t row = blockIdx.x, cols = p.table.cols;
    int col = (blockIdx.y * kThreads + threadIdx.x) * 8;
    if (col < cols)
        Eight::load(static_cast<const bf16 *>(p.table.data) + p.token[row] * cols + col)
            .store(p.out + row * cols + col);
}

__global__ void __launch_bounds__(kThreads) rope_angles_kernel(lt_rope_angles_params p) {
    int index = blockIdx.x * kThreads + threadIdx.x;
    pdl_trigger();
    float frequency = p.frequency[index % p.pairs];
    pdl_wait();
    if (index >= p.rows * p.pairs)
        return;
    float sine, cosine;
    sincosf(static_cast<float>(p.position[index / p.pairs]) * frequency, &sine, &cosine);
    reinterpret_cast<float2 *>(p.angles)[index] = {p.factor * cosine, p.factor * sine};
}

__global__ __launch_bounds__(kThreads) void cut_batch_kernel(lt_cut_batch_params p) {
    pdl_trigger_and_wait();
    if (int i = blockIdx.x * kThreads + threadIdx.x; i < p.sequences)
        p.to[i] = lt_cut_sequence(p.from[i], p.first_row, p.rows);
}

} // namespace

void begin_step(lt_backend *backend, const lt_begin_step_params *p) {
    launch(context(backend), "begin_step", begin_step_kernel, {dim3(p->batch.sequences + 1), kThreads}, *p);
}

void cut_batch(lt_backend *backend, const lt_cut_batch_params *p) {
    launch(context(backend), "cut_batch", cut_batch_kernel, {dim3(LT_CEIL_DIV(p->sequences, kThreads)), kThreads}, *p);
}

void embed(lt_backend *backend, const lt_embed_params *p) {
    dim3 grid(p->rows, LT_CEIL_DIV(p->table.cols, kThreads * 8));
    launch(context(backend), "embed", embed_kernel, {grid, kThreads}, *p);
}

void rope_angles(lt_backend *backend, const lt_rope_angles_params *p) {
    dim3 grid(LT_CEIL_DIV(p->rows * p->pairs, kThreads));
    launch(context(backend), "rope_angles", rope_angles_kernel, {grid, kThreads}, *p);
}

} // namespace lt
