// Accepting what was sampled, and the drafter's input.
#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {

namespace {

constexpr int kThreads = 256;

// A thread for each check.
__global__ void __launch_bounds__(kThreads) accept_kernel(lt_accept_params p) {
    pdl_trigger_and_wait();
    int index = blockIdx.x * kThreads + threadIdx.x;
    if (index >= p.checks)
        return;
    lt_check check = p.check[index];
    if (check.sequence < 0) {
        if (p.draft_token)
            p.last_row[index] = 0;
        return;
    }
    lt_sequence sequence = p.sequence[check.sequence];
    const lt_sampled *drawn = p.sampled + check.first_sample;
    lt_slot_state &slot = p.slots[sequence.slot];
    int accepted = 0;
    while (accepted < check.drafts && drawn[accepted].chosen.token == slot.token[1 + accepted])
        accepted++;
    p.accepted[index] = accepted;
    slot.token[0] = drawn[accepted].chosen.token;
    slot.position = sequence.position + sequence.rows - check.drafts + accepted;

    for (int i = 0; check.has_penalties && i <= accepted; i++) {
        uint16_t &seen = p.seen[static_cast<int64_t>(sequence.slot) * p.vocab + drawn[i].chosen.token];
        seen = lt_seen_again(seen);
    }
    if (!p.draft_token)
        return;
    for (int i = 0; i <= check.drafts; i++)
        p.draft_token[check.draft_row + i] = drawn[i].chosen.token;
    if (p.draft_sequence[check.sequence].position == LT_FROM_SLOT)
        p.draft_sequence[check.sequence].position = sequence.position + 1;
    p.last_row[index] = check.draft_row + accepted;
}

// A block for each row (x) and half of it (y).
__global__ void __launch_bounds__(kThreads) draft_input_kernel(lt_draft_input_params p) {
    __shared__ float warp_squares[kThreads / 32];
    pdl_trigger_and_wait();
    int dim = p.table.cols;
    int64_t row = blockIdx.x, source = p.source ? p.source[row] : row;
    bool is_embedding = blockIdx.y == 0;
    const bf16 *x = is_embedding ? static_cast<const bf16 *>(p.table.data) + static_cast<int64_t>(p.token[row]) * dim
                                 : static_cast<const bf16 *>(p.hidden) + source * dim;
    auto load = [&](int column) { return source < 0 ? Eight{} : Eight::load(x + column); };

    float squares = 0;
#pragma unroll 4
    for (int column = threadIdx.x * 8; column < dim; column += kThreads * 8) {
        Eight value = load(column);
        squares += value.dot(value);
    }
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0)
        warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = warp_sum(threadIdx.x % 32 < kThreads / 32 ? warp_squares[threadIdx.x % 32] : 0);
    float inverse_rms = rsqrtf(squares / dim + p.eps);

    const float *weight = is_embedding ? p.embedding_norm : p.hidden_norm;
    bf16 *out = static_cast<bf16 *>(p.out) + (2 * row + blockIdx.y) * dim;
#pragma unroll 4
    for (int column = threadIdx.x * 8; column < dim; column += kThreads * 8) {
        (load(column) * inverse_rms * Eight::load(weight + column)).store(out + column);
        if (is_embedding)
            Eight{}.store(p.residual + row * dim + column);
    }
}

} // namespace

void accept(lt_backend *backend, const lt_accept_params *p) {
    launch(context(backend), "accept", accept_kernel, {dim3(LT_CEIL_DIV(p->checks, kThreads)), kThreads}, *p);
}

void draft_input(lt_backend *backend, const lt_draft_input_params *p) {
    launch(context(backend), "draft_input", draft_input_kernel, {dim3(p->rows, 2), kThreads}, *p);
}

} // namespace lt
