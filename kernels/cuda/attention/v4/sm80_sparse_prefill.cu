// DeepSeek-V4's attention for many tokens: gathers a row's sliding window and compressed entries for
// attention/sm80_sparse_prefill.cuh.
#include "kernels/cuda/attention/sm80_sparse_prefill.cuh"

#include "kernels/cuda/attention/v4/v4.cuh"

namespace lt {
namespace {

struct V4 {
    using Params = V4AttentionParams;
    using Place = uint64_t; // the key's address
    static constexpr int kFp8Dim = kLatentDim - kRopeDim, kKeyBytes = kFp8Dim + 2 * kRopeDim + 16;
    static constexpr bool kV4 = true;

    lt_sequence sequence;
    const int32_t *list; // of entries, or else the sequence's pages
    int position, window_keys, keys, shift;

    __device__ __forceinline__ V4(const Params &p, int row)
        : sequence(p.sequence_of[row]), position(p.batch.position[row]) {
        lt_v4_view view = lt_v4_view_at(p.cache, p.choice.top_k, position);
        window_keys = view.window_keys, shift = view.listed ? 0 : p.page_shift;
        keys = p.has_runs && !view.listed ? 0 : view.window_keys + view.entries;
        list = view.listed ? p.choice.cache_row + (size_t)row * p.choice.top_k : p.batch.pages + sequence.first_page;
    }

    __device__ __forceinline__ const int32_t *list_entry(int key) const {
        return list + (max(key - window_keys, 0) >> shift);
    }

    __device__ __forceinline__ Place locate(const Params &p, int key, unsigned found) const {
        lt_v4_cache cache = p.cache;
        cache.dtype = LT_FP8, cache.head_dim = kLatentDim, cache.rope_dim = kRopeDim; // for the compiler to fold
        key -= window_keys;
        size_t entry = (found << shift) + (key & ((1 << shift) - 1));
        return reinterpret_cast<Place>(key < 0 ? lt_v4_window_key(cache, p.spilled, sequence, position + 1 + key)
                                               : cache.entries + entry * kKeyBytes);
    }

    __device__ __forceinline__ static void copy(const Params &, Place place, uint8_t *to, int lane) {
#pragma unroll
        for (int first = 0; first < kKeyBytes; first += 128)
            if (first + 128 <= kKeyBytes || first + 16 * lane < kKeyBytes)
                cp_async(shared_address(to) + 16 * lane + first,
                         reinterpret_cast<const char *>(place) + 16 * lane + first);
    }

    __device__ __forceinline__ static const bf16 *fp8_query(const Params &p, int row, int head) {
        return static_cast<const bf16 *>(p.q) + row * p.q_stride + head * kLatentDim;
    }
    __device__ __forceinline__ static const bf16 *rope_query(const Params &p, int row, int head) {
        return fp8_query(p, row, head) + kFp8Dim;
    }
};

} // namespace

void sparse_prefill_v4_attention(Context &ctx, const V4AttentionParams &p) {
    sparse_prefill::attend<V4>(ctx, "v4_attention", p);
}

} // namespace lt
