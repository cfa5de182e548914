// V4.1's indexer logits on mma.sync, for sm80 and later. A warp keeps one or two rows' queries in registers, as the B
// operands, and streams tiles of 16 keys through the A operands, dequantising FP4 on the way. A tile is two candidate
// blocks, so the same loop walks a page table or a list of candidates, and also gives each block's highest score.
#include <algorithm>

#include "kernels/cuda/attention/v41/v41.cuh"

namespace lt {
namespace {

constexpr int kWarps = 4, kTileKeys = 2 * LT_V41_BLOCK_KEYS, kHeadTiles = LT_V41_MAX_INDEX_HEADS / 8;
constexpr int kLaneValues = LT_V41_INDEX_DIM / 4, kLanePairs = kLaneValues / 2;
constexpr int kKeyShift = 16; // FP4 keys come out 2 to this power too small, which keeps their factors finite

// A lane's quarter of one key, as stored. Keys and queries take their channels in the same order, so any order will do.
template <bool kFp4>
struct RawKey {
    static constexpr lt_dtype kType = kFp4 ? LT_FP8 : LT_BF16;
    uint4 bits[kFp4 ? 1 : 4];
    uint32_t scale;

    __device__ __forceinline__ void fetch(const char *keys, unsigned block_number) {
        int key = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
        const char *block = keys + block_number * lt_v41_index_block_bytes(kType);
        auto values = reinterpret_cast<const uint4 *>(block + lt_v41_index_value_offset(kType, key));
#pragma unroll
        for (int i = 0; i < (kFp4 ? 1 : 4); i++)
            bits[i] = values[quarter * (kFp4 ? 1 : 4) + i];
        if (kFp4)
            scale = reinterpret_cast<const uint8_t *>(block)[lt_v41_index_scale_offset(key) + quarter];
    }

    __device__ __forceinline__ void to_pairs(uint32_t (&pairs)[kLanePairs]) const {
        auto words = reinterpret_cast<const uint32_t *>(bits);
#pragma unroll
        for (int i = 0; i < (kFp4 ? 4 : kLanePairs); i++) {
            if (kFp4)
                dequantize_fp4(words[i], (scale + 126 - kKeyShift) * 0x00800080u, pairs + 4 * i);
            else
                pairs[i] = words[i];
        }
    }
};

struct Queries {
    uint32_t pairs[kHeadTiles][kLanePairs];
    float weight[kHeadTiles][2];

    __device__ __forceinline__ void load(const lt_v41_indexer &indexer, int row, float factor) {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int tile = 0; tile < kHeadTiles; tile++) {
            int head = min(8 * tile + lane / 4, indexer.heads - 1);
            auto from =
                reinterpret_cast<const uint4 *>(static_cast<const bf16 *>(indexer.query) + row * indexer.query_stride +
                                                head * LT_V41_INDEX_DIM + lane % 4 * kLaneValues);
#pragma unroll
            for (int i = 0; i < kLanePairs / 4; i++)
                reinterpret_cast<uint4 *>(pairs[tile])[i] = from[i];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int own = 8 * tile + lane % 4 * 2 + i;
                weight[tile][i] = own < indexer.heads ? indexer.head_weight[row * indexer.heads + own] * factor : 0;
            }
        }
    }

    // The score of key lane / 4 in the block lane % 2.
    __device__ __forceinline__ float score(const uint32_t (&keys)[2][kLanePairs]) const {
        float dots[kHeadTiles][4] = {}, sum[2] = {};
#pragma unroll
        for (int i = 0; i < kLanePairs; i += 2)
#pragma unroll
            for (int tile = 0; tile < kHeadTiles; tile++)
                mma_bf16(dots[tile], {keys[0][i], keys[1][i], keys[0][i + 1], keys[1][i + 1]}, pairs[tile][i],
                         pairs[tile][i + 1]);
#pragma unroll
        for (int i = 0; i < 4 * kHeadTiles; i++)
            sum[i / 2 % 2] = fmaf(weight[i / 4][i % 2], fmaxf(dots[i / 4][i % 4], 0), sum[i / 2 % 2]);
        bool odd = threadIdx.x % 2;
        float own = (odd ? sum[1] : sum[0]) + __shfl_xor_sync(kAllLanes, odd ? sum[0] : sum[1], 1);
        return own + __shfl_xor_sync(kAllLanes, own, 2);
    }
};

// Takes what Queries::score gives.
__device__ __forceinline__ void store_scores(const lt_v41_index_scores_params &p, int row, int block, int last_block,
                                             float score) {
    int lane = threadIdx.x % 32;
    size_t first = (size_t)(row - p.window.first_row) * p.window.stride;
    if (lane % 4 < 2)
        p.window.scores[first + block * LT_V41_BLOCK_KEYS + lane / 4] = score;
    if (!p.block_scores)
        return;
#pragma unroll
    for (int step = 4; step < 32; step *= 2)
        score = fmaxf(score, __shfl_xor_sync(kAllLanes, score, step));
    if (lane < 2)
        p.block_scores[first / LT_V41_BLOCK_KEYS + block] = block == last_block ? INFINITY : score;
}

constexpr int resident_blocks(bool fp4, int rows) {
    return fp4 && rows == 1 ? 3 : 2;
}

// The grid's x is the window's rows, so that blocks which run together read the same keys. Its y shares out a row's
// tiles. With kRows = 2, which is not for candidates, x is pairs of rows that share the dequantising; a pair from two
// sequences takes a block (z) for each.
template <bool kFp4, int kRows>
__global__ __launch_bounds__(32 * kWarps, resident_blocks(kFp4, kRows)) void logits_kernel(
    const __grid_constant__ lt_v41_index_scores_params p, const lt_sequence *sequence_of) {
    pdl_trigger();
    const lt_index_window &window = p.window;
    int lowest = window.first_row + kRows * blockIdx.x + blockIdx.z, end = window.first_row + window.rows;
    bool is_pair = false;
    if (int odd = lowest + 1 - blockIdx.z; kRows == 2 && odd < end)
        is_pair = p.batch.cache_row[odd] >= 0 && sequence_of[odd].first_row < odd;
    if (blockIdx.z == 1 && (is_pair || lowest == end))
        return;
    int row = lowest + is_pair, lane = threadIdx.x % 32, stride = gridDim.y * kWarps;
    lt_index_view view = lt_index_view_at(&window, p.batch.position[row]);
    int tile = blockIdx.y * kWarps + threadIdx.x / 32, last_block = (view.count - 1) / LT_V41_BLOCK_KEYS;
    if (view.count <= p.indexer.top_k || tile * kTileKeys >= view.count) {
        if (blockIdx.x + blockIdx.y == 0) // idle blocks make room for later kernels, and one block's wait is enough
            pdl_wait();
        return;
    }
    const int32_t *pages = view.listed ? window.candidates.cache_row + (size_t)row * window.candidates.top_k
                                       : p.batch.pages + sequence_of[row].first_page;
    int page_shift = __ffs(view.page_keys / LT_V41_BLOCK_KEYS) - 1;
    pdl_wait();

    // Past the end, the last block repeats. Pages are looked up two tiles ahead, and keys fetched one ahead.
    auto block_at = [&](int at, int half) { return min(2 * at + half, last_block); };
    int page[2];
    RawKey<kFp4> raw[2];
    auto look_up = [&](int at) {
        page[0] = pages[block_at(at, 0) >> page_shift], page[1] = pages[block_at(at, 1) >> page_shift];
    };
    auto fetch = [&](int at) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            raw[half].fetch(p.indexer.cache.index_keys,
                            (page[half] << page_shift) + (block_at(at, half) & ((1 << page_shift) - 1)));
    };
    look_up(tile);
    Queries queries[kRows];
#pragma unroll
    for (int r = 0; r < kRows; r++)
        queries[r].load(p.indexer, r ? lowest : row,
                        rsqrtf(p.indexer.heads * LT_V41_INDEX_DIM) * (kFp4 ? 1 << kKeyShift : 1));
    fetch(tile);
    look_up(tile + stride);
    int lowest_last_block = (lt_keys_seen(p.batch.position[lowest], window.ratio) - 1) / LT_V41_BLOCK_KEYS;
#pragma unroll 1
    for (; tile * kTileKeys < view.count; tile += stride) {
        uint32_t keys[2][kLanePairs];
        raw[0].to_pairs(keys[0]), raw[1].to_pairs(keys[1]);
        fetch(tile + stride);
        look_up(tile + 2 * stride);
        float scores[kRows];
#pragma unroll
        for (int r = 0; r < kRows; r++)
            scores[r] = queries[r].score(keys);
#pragma unroll
        for (int r = 0; r < kRows; r++)
            store_scores(p, r ? lowest : row, 2 * tile + lane % 2, r ? lowest_last_block : last_block, scores[r]);
    }
}

} // namespace

void v41_index_scores(lt_backend *backend, const lt_v41_index_scores_params *p) {
    Context &ctx = context(backend);
    constexpr int kLeastRowsToPair = 32;
    bool is_fp4 = p->indexer.cache.dtype == LT_FP8;
    int together = is_fp4 && !p->window.candidates.top_k && p->batch.max_sequence_rows >= kLeastRowsToPair ? 2 : 1;
    int blocks = LT_CEIL_DIV(p->window.rows, together);
    int resident = resident_blocks(is_fp4, together) * ctx.multiprocessors;
    int most = LT_MIN(resident, LT_CEIL_DIV(p->window.stride, kWarps * kTileKeys));
    int splits = std::clamp(2 * resident / LT_MAX(blocks, 1), 1, most);
    auto kernel = together == 2 ? logits_kernel<true, 2> : is_fp4 ? logits_kernel<true, 1> : logits_kernel<false, 1>;
    launch(ctx, "v41_index_scores", kernel, {dim3(blocks, splits, together), 32 * kWarps}, *p,
           V4Plan::of(ctx).sequence_of);
}

} // namespace lt
