// The small kernels of speculative decoding: accepting drafts, and preparing the drafter's input. ops/speculative.h
// specifies them.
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

// Every thread of the block calls it, and gets the sum.
__device__ float block_sum(float own) {
    __shared__ float of_warp[kThreads / 32];
    int lane = threadIdx.x % 32;
    if (own = warp_sum(own); lane == 0)
        of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    return warp_sum(lane < kThreads / 32 ? of_warp[lane] : 0);
}

// A block for each row (x) and half of it (y).
__global__ void __launch_bounds__(kThreads) draft_input_kernel(lt_draft_input_params p) {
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
    float inverse_rms = rsqrtf(block_sum(squares) / dim + p.eps);

    const float *weight = is_embedding ? p.embedding_norm : p.hidden_norm;
    bf16 *out = static_cast<bf16 *>(p.out) + (2 * row + blockIdx.y) * dim;
#pragma unroll 4
    for (int column = threadIdx.x * 8; column < dim; column += kThreads * 8) {
        (load(column) * inverse_rms * Eight::load(weight + column)).store(out + column);
        if (is_embedding)
            Eight{}.store(p.residual + row * dim + column);
    }
}

// A block for each row.
__global__ void __launch_bounds__(kThreads) markov_embed_kernel(lt_markov_embed_params p) {
    pdl_trigger_and_wait();
    int64_t row = blockIdx.x, rank = p.table.cols;
    int slot = p.row[row].slot, token = slot < 0 ? 0 : p.slots[slot].token[p.draft];
    const bf16 *weight = static_cast<const bf16 *>(p.weight);
    float logit = 0;
    for (int column = threadIdx.x * 8; column < rank; column += kThreads * 8) {
        Eight embedding = Eight::load(static_cast<const bf16 *>(p.table.data) + token * rank + column);
        embedding.store(static_cast<bf16 *>(p.out) + row * rank + column);
        logit += embedding.dot(Eight::load(weight + p.dim + column));
    }
    const bf16 *hidden = static_cast<const bf16 *>(p.hidden) + row * p.dim;
#pragma unroll 4
    for (int column = threadIdx.x * 8; column < p.dim; column += kThreads * 8)
        logit += Eight::load(hidden + column).dot(Eight::load(weight + column));
    logit = block_sum(logit);
    if (threadIdx.x == 0 && slot >= 0)
        p.slots[slot].confidence[p.draft] = 1 / (1 + __expf(-logit));
}

struct Scan {
    int before, total; // the sums over the earlier threads, and over the block
};

__device__ Scan block_scan(int own) {
    __shared__ int of_warp[kThreads / 32];
    int through = warp_prefix_sum(own);
    __syncthreads(); // the previous call's readers are done
    if (threadIdx.x % 32 == 31)
        of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    Scan scan{through - own, 0};
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; warp++) {
        scan.before += warp < threadIdx.x / 32 ? of_warp[warp] : 0;
        scan.total += of_warp[warp];
    }
    return scan;
}

// One block, whose threads each take a run of checks. It finds the lowest priority that is verified a bit at a time.
__global__ void __launch_bounds__(kThreads) share_drafts_kernel(const __grid_constant__ lt_share_drafts_params p) {
    pdl_trigger_and_wait();
    int each = LT_CEIL_DIV(p.checks, kThreads), first = threadIdx.x * each, end = min(first + each, p.checks);
    auto scan_checks = [&](auto value) {
        int own = 0;
        for (int i = first; i < end; i++)
            own += value(i);
        return block_scan(own);
    };
    Scan given = scan_checks([&](int i) { return lt_begin_share(&p, i); });
    uint32_t lowest = 0, bit = 1U << 31;
    auto scan_from = [&](uint32_t priority) {
        return scan_checks([&](int i) { return lt_drafts_from(&p, i, priority); });
    };
    Scan chosen = scan_from(0);
    for (; chosen.total != given.total && bit; bit >>= 1)
        if (Scan higher = scan_from(lowest | bit); higher.total >= given.total)
            chosen = higher, lowest |= bit;
    for (int i = first, shift = chosen.before - given.before; i < end; i++)
        shift = lt_end_share(&p, i, lowest, shift);
}

} // namespace

void accept(lt_backend *backend, const lt_accept_params *p) {
    launch(context(backend), "accept", accept_kernel, {dim3(LT_CEIL_DIV(p->checks, kThreads)), kThreads}, *p);
}

void draft_input(lt_backend *backend, const lt_draft_input_params *p) {
    launch(context(backend), "draft_input", draft_input_kernel, {dim3(p->rows, 2), kThreads}, *p);
}

void markov_embed(lt_backend *backend, const lt_markov_embed_params *p) {
    launch(context(backend), "markov_embed", markov_embed_kernel, {dim3(p->rows), kThreads}, *p);
}

void share_drafts(lt_backend *backend, const lt_share_drafts_params *p) {
    launch(context(backend), "share_drafts", share_drafts_kernel, {dim3(1), kThreads}, *p);
}

} // namespace lt
