// Absorbed MLA for many tokens, sparse or dense: gathers a row's keys from the swizzled pages for
// attention/sm80_sparse_prefill.cuh.
#include "kernels/cuda/attention/sm80_sparse_prefill.cuh"

#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

struct Mla {
    using Params = lt_mla_attention_params;
    using Place = unsigned; // the key's cache row
    static constexpr int kFp8Dim = kLatentDim;
    static constexpr bool kV4 = false;

    const int32_t *list; // of cache rows, or else the sequence's pages
    int keys, shift;

    __device__ __forceinline__ Mla(const Params &p, int row) {
        int position = p.batch.position[row], top_k = p.choice.top_k, first_page = 0;
        bool listed = top_k > 0 && position >= top_k;
        for (int s = threadIdx.x % 32; !listed && s < p.batch.sequences; s += 32)
            if (lt_sequence sequence = p.batch.sequence[s]; unsigned(row - sequence.first_row) < sequence.rows)
                first_page = sequence.first_page;
        first_page = __reduce_max_sync(kAllLanes, first_page);
        keys = listed ? top_k : position + 1, shift = listed ? 0 : __ffs(LT_PAGE_TOKENS) - 1;
        list = listed ? p.choice.cache_row + (size_t)row * top_k : p.batch.pages + first_page;
    }

    __device__ __forceinline__ const int32_t *list_entry(int key) const { return list + (key >> shift); }

    __device__ __forceinline__ Place locate(const Params &, int key, unsigned found) const {
        return (found << shift) + (key & ((1 << shift) - 1));
    }

    __device__ __forceinline__ static void copy(const Params &p, Place place, uint8_t *to, int lane) {
        auto page = static_cast<const char *>(p.cache.pages) + (size_t)(place / LT_PAGE_TOKENS) * kMlaPageBytes;
        const char *from = page + lt_plane_offset(place % LT_PAGE_TOKENS, 16 * lane);
#pragma unroll
        for (int tile = 0; tile < kMlaScaleOffset / LT_TILE_BYTES; tile++)
            cp_async(shared_address(to) + 16 * lane + tile * LT_TILE_ROW_BYTES, from + tile * LT_TILE_BYTES);
        if (lane == 0)
            cp_async_4(to + kFp8Dim + 2 * kRopeDim, page + kMlaScaleOffset + place % LT_PAGE_TOKENS * sizeof(float));
    }

    __device__ __forceinline__ static const bf16 *fp8_query(const Params &p, int row, int head) {
        return static_cast<const bf16 *>(p.q_latent) + ((size_t)row * p.heads + head) * kLatentDim;
    }
    __device__ __forceinline__ static const bf16 *rope_query(const Params &p, int row, int head) {
        return static_cast<const bf16 *>(p.q_rope) + row * p.q_stride + head * p.q_head_stride;
    }
};

} // namespace

void sparse_prefill_mla_attention(Context &ctx, const lt_mla_attention_params &p) {
    sparse_prefill::attend<Mla>(ctx, "mla_attention", p);
}

} // namespace lt
