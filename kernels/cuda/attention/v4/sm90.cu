// DeepSeek-V4's attention for sm90: the producer of mla/sm90_absorbed.cuh. It gathers pages from a row's sliding window
// and compressed entries. The queries' RMS norm and RoPE are fused into their load, and the inverse RoPE into the
// epilogue.
#include "kernels/cuda/attention/mla/sm90_small_batch.cuh"
#include "kernels/cuda/attention/v41/v41.cuh"

namespace lt {
namespace {

using namespace latent;

struct V4 {
    struct Params : lt_v4_attention_params {
        const lt_sequence *sequence_of;
        int page_shift; // a page has 2 to this power entries
    };
    static constexpr const char *kName = "v4_attention";
    static constexpr bool kMayRound = false, kGathers = true;

#if LT_HOPPER
    static constexpr bool kSinks = true, kNormalises = true, kHasUnusedRows = false;
    static constexpr int kNarrowDim = kLatentDim - kRopeDim;
    static constexpr int kScaleByte = kNarrowDim + 2 * kRopeDim, kKeyBytes = kScaleByte + 16;

    // The key of this page that this lane finds, counted from the row's first entry; so the window's are negative.
    // Past the end, the last one repeats.
    __device__ __forceinline__ static int own_key(const Params &p, const KvUnit &unit, int page, int position) {
        unsigned thread = fresh_thread_index();
        int key = page * LT_PAGE_TOKENS + thread / 32 * 16 + thread % 16;
        return min(key, unit.position) - min(position + 1, p.cache.window);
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
            if (turn > 0 && threadIdx.x == 0)
                tma_prefetch_l2(queries(job, segment), segment.rows(job) * kLatentDim * sizeof(bf16));
            int position = p.batch.position[unit.first_row];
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

    __device__ __forceinline__ static const bf16 *queries(const Job<Params> &job, const Segment &segment) {
        return static_cast<const bf16 *>(job.p.q) + segment.unit.first_row * job.p.q_stride +
               blockIdx.x * job.tiling.tile_rows * kLatentDim;
    }

    __device__ __forceinline__ static QueryRow query_row(const Job<Params> &job, const Segment &segment, int row) {
        const bf16 *head = queries(job, segment) + row * kLatentDim;
        return {head, head + kNarrowDim};
    }

    __device__ __forceinline__ static auto rotated_query(const Job<Params> &job, const Segment &segment) {
        auto turns = reinterpret_cast<const float2 *>(job.p.angles + segment.unit.first_row * kRopeDim);
        return [turn = turns[threadIdx.x % 32]](float2 pair) {
            return float2{pair.x * turn.x - pair.y * turn.y, pair.x * turn.y + pair.y * turn.x};
        };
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
    if (chosen.kernel == LT_ATTENTION_SM80_SPARSE_PREFILL)
        return sparse_prefill_v4_attention(ctx, *p);
    if (chosen.kernel == LT_ATTENTION_SM80_FP4_ENTRIES)
        return fp4_entry_attention(ctx, *p);
    V4Plan plan = V4Plan::of(ctx);
    V4::Params params{*p, plan.sequence_of, __builtin_ctz(lt_page_keys(p->cache.ratio))};
    attend<V4>(ctx, params, chosen, plan.at_ratio(p->cache.ratio));
}

} // namespace lt
