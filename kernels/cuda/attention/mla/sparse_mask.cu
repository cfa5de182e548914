// Turns sparse attention's lists of cache rows into the bit mask over positions that sm90_prefill.cu takes. A warp has
// a query token, and finds each listed page's place in the sequence through a hash table in shared memory.
#include "kernels/cuda/attention/sm90_prefill.cuh"
#include "kernels/expanded.h"

namespace lt {
namespace {

constexpr int kWarps = 8, kMaxTiles = LT_EXPANDED_MAX_SPARSE_CONTEXT / kPrefillTile, kTableBits = 10;
static_assert(2 * LT_EXPANDED_MAX_SPARSE_CONTEXT / LT_PAGE_TOKENS <= 1 << kTableBits);

struct PageTable {
    int page[1 << kTableBits], place[1 << kTableBits];

    __device__ static unsigned first_probe(int of_page) { return of_page * 0x9E3779B1u >> (32 - kTableBits); }
    __device__ static unsigned next_probe(unsigned at) { return (at + 1) % (1 << kTableBits); }

    __device__ void insert(int new_page, int its_place) {
        unsigned at = first_probe(new_page);
        while (atomicCAS(page + at, -1, new_page) >= 0)
            at = next_probe(at);
        place[at] = its_place;
    }
    // -1 for another sequence's page.
    __device__ int find(int wanted) const {
        unsigned at = first_probe(wanted);
        while (page[at] != wanted && page[at] >= 0)
            at = next_probe(at);
        return page[at] >= 0 ? place[at] : -1;
    }
};

__global__ __launch_bounds__(32 * kWarps) void mask_kernel(const __grid_constant__ lt_mla_expanded_params p,
                                                           uint4 *mask) {
    __shared__ PageTable table;
    __shared__ uint4 bits[kMaxTiles][kWarps + 1]; // padded against bank conflicts
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_row = blockIdx.x * kWarps, row = first_row + warp;
    int context = p.position + p.rows, tiles = LT_CEIL_DIV(context, kPrefillTile), top_k = p.choice.top_k;
    bool listed = row < p.rows && p.position + row >= top_k;
    for (int i = threadIdx.x; i < 1 << kTableBits; i += blockDim.x)
        table.page[i] = -1;
    for (int tile = lane; tile < tiles; tile += 32)
        bits[tile][warp] = listed ? uint4{} : uint4{~0u, ~0u, ~0u, ~0u};
    __syncthreads();
    pdl_trigger_and_wait();
    for (int i = threadIdx.x; i < LT_CEIL_DIV(context, LT_PAGE_TOKENS); i += blockDim.x)
        table.insert(p.pages[i], i);
    __syncthreads();

    constexpr int kInFlight = 8;
    for (int first = lane; listed && first < top_k; first += 32 * kInFlight) {
        int cache_rows[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; i++)
            cache_rows[i] = p.choice.cache_row[(size_t)row * top_k + min(first + 32 * i, top_k - 1)];
#pragma unroll
        for (unsigned cache_row : cache_rows) {
            int place = table.find(cache_row / LT_PAGE_TOKENS);
            unsigned key = place * LT_PAGE_TOKENS + cache_row % LT_PAGE_TOKENS;
            if (place >= 0)
                atomicOr(&bits[key / kPrefillTile][warp].x + key % 8 / 2, 1u << (key % kPrefillTile / 8 * 2 + key % 2));
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tiles * kWarps; i += blockDim.x)
        if (first_row + i % kWarps < p.rows)
            mask[i / kWarps * p.rows + first_row + i % kWarps] = bits[i / kWarps][i % kWarps];
}

} // namespace

size_t sparse_mask_bytes(const Context &, const lt_op_limits &limits) {
    return sizeof(uint4) * limits.rows * LT_MIN(LT_CEIL_DIV(limits.context_tokens, kPrefillTile), kMaxTiles);
}

const uint32_t *make_sparse_mask(Context &ctx, const lt_mla_expanded_params &p) {
    if (p.choice.top_k == 0 || p.position + p.rows <= p.choice.top_k)
        return nullptr;
    launch(ctx, "sparse mask", mask_kernel, {dim3(LT_CEIL_DIV(p.rows, kWarps)), 32 * kWarps}, p,
           static_cast<uint4 *>(ctx.workspace.scratch));
    return static_cast<const uint32_t *>(ctx.workspace.scratch);
}

} // namespace lt
