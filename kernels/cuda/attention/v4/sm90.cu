// DeepSeek-V4's attention for sm90: the producer of mla/sm90_absorbed.cuh. It gathers pages from a row's sliding window
// and compressed entries. The queries' RMS norm and RoPE are fused into their load, and the inverse RoPE into the
// epilogue.
#include "kernels/cuda/attention/mla/sm90_small_batch.cuh"
#include "kernels/cuda/attention/v41/v41.cuh"

namespace lt {
namespace {

using namespace latent;

struct V4Traits {
    using Params = V4AttentionParams;
    static constexpr const char *kName = "v4_attention";
    static constexpr bool kMayRound = false, kGathers = true;
};

// With kRuns a unit is a run of neighbouring tokens without lists, which share their keys: the last token's entries,
// and then the union of their windows. Otherwise it is one token, with its window first.
template <bool kRuns>
struct V4 : V4Traits {
    static constexpr bool kHasHoles = kRuns;

#if LT_HOPPER
    static constexpr bool kSinks = true, kNormalises = true, kHasUnusedRows = false;
    static constexpr int kNarrowDim = kLatentDim - kRopeDim;
    static constexpr int kScaleByte = kNarrowDim + 2 * kRopeDim, kKeyBytes = kScaleByte + 16;

    // The key of this page that this lane finds, counted from the first entry; so the window's are negative. Past
    // the end, the last one repeats. `position` is that of the unit's last token.
    __device__ __forceinline__ static int own_key(const Params &p, const KvUnit &unit, int page, int position) {
        unsigned thread = fresh_thread_index();
        int key = page * LT_PAGE_TOKENS + thread / 32 * 16 + thread % 16;
        if (!kRuns)
            return min(key, unit.position) - min(position + 1, p.cache.window);
        int entries = p.cache.ratio ? (position + 1) >> (__ffs(p.cache.ratio) - 1) : 0; // too few registers to divide
        return key < entries ? key : min(key - unit.position - unit.tokens, -1);
    }

    // The entries that are still to come for a token, and the window's keys that it has left behind.
    __device__ __forceinline__ static KeyRange hole(const Params &p, const KvUnit &unit, int token) {
        token = min(token, unit.tokens - 1);
        lt_v4_view view = lt_v4_view_at(p.cache, 0, p.batch.position[unit.first_row] + token);
        return {view.entries, unit.position + token + 1 - view.window_keys - view.entries};
    }

    // An entry's number if it is listed, and otherwise its page.
    __device__ __forceinline__ static int look_up(const Params &p, const KvUnit &unit, int page, int position) {
        int key = own_key(p, unit, page, position);
        if (key < 0)
            return 0;
        return unit.first_page == kFromList
                   ? p.choice.cache_row[(size_t)unit.first_row * p.choice.top_k + key]
                   : p.batch.pages[p.sequence_of[unit.first_row].first_page + (key >> p.page_shift)];
    }

    __device__ __forceinline__ static const char *locate(const Params &p, const KvUnit &unit, int page, int position,
                                                         unsigned found) {
        int key = own_key(p, unit, page, position);
        if (key < 0) {
            lt_v4_cache cache = p.cache;
            cache.dtype = LT_FP8, cache.head_dim = kLatentDim, cache.rope_dim = kRopeDim;
            return lt_v4_window_key(cache, p.spilled, p.sequence_of[unit.first_row], position + 1 + key);
        }
        if (unit.first_page != kFromList)
            found = (found << p.page_shift) + (key & ((1 << p.page_shift) - 1));
        return p.cache.entries + (size_t)found * kKeyBytes;
    }

    template <int kTile = 0>
    __device__ __forceinline__ static void copy_pieces(uint32_t to, const char *from, unsigned byte) {
        if (kTile < kScaleByte / LT_TILE_ROW_BYTES || byte < kScaleByte % LT_TILE_ROW_BYTES)
            asm volatile("cp.async.cg.shared.global [%0 + %2], [%1 + %3], 16;" ::"r"(to), "l"(from),
                         "n"(kTile * LT_TILE_BYTES), "n"(kTile * LT_TILE_ROW_BYTES)
                         : "memory");
        if constexpr (kTile < kScaleByte / LT_TILE_ROW_BYTES)
            copy_pieces<kTile + 1>(to, from, byte);
    }

    // Whether this lane's key was in place before the step's plan was made.
    __device__ __forceinline__ static bool is_settled(const Params &p, const KvUnit &unit, int page, int position) {
        lt_sequence sequence = p.sequence_of[unit.first_row];
        int key = own_key(p, unit, page, position);
        return key < 0 ? sequence.rows <= LT_V4_SLACK && position + 1 + key < sequence.position
                       : (key + 1) * p.cache.ratio <= sequence.position;
    }

    // A warp copies those of 16 keys that are `wanted`, one named by each lane of either half, eight lanes to a piece
    // of 128 bytes.
    __device__ __forceinline__ static void gather(const char *own, uint32_t stage, uint32_t wanted) {
#pragma unroll 1
        for (int i = 0; i < 16; i += 4) {
            unsigned thread = fresh_thread_index(), place = i + thread % 32 / 8, byte = thread % 8 * 16;
            auto key = reinterpret_cast<const char *>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), place));
            if (wanted == kAllLanes || wanted >> place & 1)
                copy_pieces(stage + lt_plane_offset(thread / 32 * 16 + place, byte), key + byte, byte);
        }
        unsigned thread = fresh_thread_index();
        if (thread % 32 < 16 && (wanted == kAllLanes || wanted >> thread % 32 & 1))
            copy_scale(stage, thread / 32 * 16 + thread % 32, own + kScaleByte);
    }

    template <typename S>
    __device__ __forceinline__ static void fetch(const Job<Params> &job, S &shared) {
        const Params &p = job.p;
        Segment segment(job.plan);
#pragma unroll 1
        for (int turn = 0; segment.exists(); segment.advance(job.plan)) {
            const KvUnit &unit = segment.unit;
            if (turn > 0 && threadIdx.x < (kRuns ? unit.tokens : 1))
                tma_prefetch_l2(query_row(job, segment, threadIdx.x * p.heads).narrow,
                                min(segment.rows(job), p.heads) * kLatentDim * sizeof(bf16));
            int position = p.batch.position[unit.first_row] + (kRuns ? unit.tokens - 1 : 0);
            bool is_listed = unit.first_page == kFromList &&
                             (segment.begin + 1) * LT_PAGE_TOKENS > min(position + 1, p.cache.window);
            if (is_listed)
                pdl_wait();
            const char *key = locate(p, unit, segment.begin, position, look_up(p, unit, segment.begin, position));
            uint32_t missing = kAllLanes;
            if (S::kIsSmall && turn == 0 && !is_listed) {
                missing = __ballot_sync(kAllLanes, !is_settled(p, unit, segment.begin, position));
                gather(key, shared_address(shared.page[0]), ~missing);
            } else if (turn == 0 && threadIdx.x % 32 < 16) {
                tma_prefetch_l2(key, kKeyBytes); // it may not be written yet, but L2 stays coherent
            }
            pdl_wait();
#pragma unroll 1
            for (int at = segment.begin; at < segment.end; at++, turn++) {
                int stage = turn % S::kStages, found = at + 1 < segment.end ? look_up(p, unit, at + 1, position) : 0;
                shared.empty[stage].wait(turn / S::kStages - 1);
                if (missing)
                    gather(key, shared_address(shared.page[stage]), missing);
                missing = kAllLanes;
                shared.full[stage].arrive_after_cp_async();
                if (at + 1 < segment.end)
                    key = locate(p, unit, at + 1, position, found);
            }
        }
        // A thread must outlast the arrivals that follow its copies.
        cp_async_commit();
        cp_async_wait<0>();
    }

    __device__ __forceinline__ static QueryRow query_row(const Job<Params> &job, const Segment &segment, int row) {
        const Params &p = job.p;
        int token = kRuns ? small_quotient(row, p.heads) : 0, batch_row = segment.unit.first_row + token;
        int head = blockIdx.x * job.tiling.tile_rows + row - token * p.heads;
        const bf16 *query = static_cast<const bf16 *>(p.q) + batch_row * p.q_stride + head * kLatentDim;
        return {query, query + kNarrowDim, p.angles + batch_row * kRopeDim};
    }
#endif
};

} // namespace

void v4_attention(lt_backend *backend, const lt_v4_attention_params *p) {
    Context &ctx = context(backend);
    if (p->batch.rows == 0 || p->batch.max_sequence_rows == 0)
        return;
    lt_attention_plan chosen = select_v4_attention(ctx, p->cache, p->heads, p->batch);
    if (chosen.kernel == LT_ATTENTION_SM80_PAGED)
        return portable_v4_attention(ctx, *p);
    if (chosen.kernel == LT_ATTENTION_SM80_FP4_ENTRIES)
        return fp4_entry_attention(ctx, *p);
    V4Plan plans = V4Plan::of(ctx);
    const KvPlan &plan = plans.at_ratio(p->cache.ratio);
    bool has_runs = chosen.tiling.unit_tokens > 1;
    V4AttentionParams params{*p, plans.sequence_of, __builtin_ctz(lt_page_keys(p->cache.ratio)), has_runs};
    if (chosen.kernel == LT_ATTENTION_SM90_ABSORBED)
        return attend<V4<false>>(ctx, params, chosen, plan);
    if (has_runs)
        attend<V4<true>>(ctx, params, chosen, plan);
    if (!has_runs || p->choice.top_k > 0)
        sparse_prefill_v4_attention(ctx, params);
}

} // namespace lt
