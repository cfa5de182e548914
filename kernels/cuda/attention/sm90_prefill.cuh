// Causal prefill attention of one sequence over K and V that have been copied out of the paged cache as BF16.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {

constexpr int kPrefillTile = 128; // of queries, and of keys

struct PrefillQueries {
    int rows, position; // of the first row
    int heads;
    float scale;
    const bf16 *data; // [rows][heads][head_dim, and 64 more with KvWindow::rotated]
    int64_t stride;
    bf16 *out;          // [rows][heads][head_dim]
    float *log_sum_exp; // [rows][heads], in base 2: with `out`, the state that one window leaves to the next
    // Only in MLA, and null if a row sees all its past: [tiles of keys][rows][4] words, of which bit 2 j + c of word q
    // is set if the row sees key 8 j + 2 q + c of the tile.
    const uint32_t *mask;
};

// A run of the sequence's tokens. A context that the work buffer cannot hold takes several windows.
struct KvWindow {
    int kv_heads, head_dim; // 64 or 128
    int first, tokens;      // whole tiles, with zeros beyond the sequence's end
    bf16 *keys;             // [tokens][kv_heads][head_dim]
    bf16 *rotated;          // [tokens][64]: MLA's RoPE key, which all heads of 128 share; null in GQA
    bf16 *values;           // [kv_heads][head_dim][tokens], with rows in the order of channel_of_value_row
};

// The channel that a row of a head's V^T holds. This order gives each thread eight adjacent channels of the wgmma
// accumulator, so that the epilogue stores 16 bytes at a time. It is its own inverse.
__device__ __forceinline__ int channel_of_value_row(int row) {
    return (row & ~0x1E) | (row & 0x06) << 2 | (row & 0x18) >> 2;
}

size_t sparse_mask_bytes(const Context &, const lt_op_limits &);
// Leaves PrefillQueries::mask in the scratch, if any row has a list.
const uint32_t *make_sparse_mask(Context &ctx, const lt_mla_expanded_params &p);

// The windows must come in order, from position 0.
void attend_window(Context &ctx, const PrefillQueries &queries, const KvWindow &window);

} // namespace lt
