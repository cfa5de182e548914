// Absorbed MLA for sm90, dense or sparse, straight from the paged FP8 cache: the producer of sm90_absorbed.cuh. A dense
// page comes in one TMA copy.
#include "kernels/cuda/attention/mla/sm90_small_batch.cuh"

#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

using namespace latent;

#if LT_HOPPER

using MlaJob = Job<lt_mla_attention_params>;

__device__ __forceinline__ const char *page_address(const MlaJob &job, unsigned page) {
    return static_cast<const char *>(job.p.cache.pages) + (size_t)page * kMlaPageBytes;
}

// Copies 16 bytes of each of a row's five tiles, from one address register.
template <int kOffset = 0>
__device__ __forceinline__ void copy_pieces(uint32_t to, const char *from) {
    asm volatile("cp.async.cg.shared.global [%0 + %2], [%1 + %2], 16;" ::"r"(to), "l"(from), "n"(kOffset) : "memory");
    if constexpr (kOffset < kMlaRopeOffset)
        copy_pieces<kOffset + LT_TILE_BYTES>(to, from);
}

// A warp copies 16 cache rows, one named by each lane of either half, eight lanes to a piece of 128 bytes. The pieces
// are swizzled by their place in the page, which changes on the way.
__device__ __forceinline__ void gather_rows(const MlaJob &job, unsigned own_row, uint32_t stage) {
#pragma unroll 1
    for (int i = 0; i < 16; i += 4) {
        unsigned thread = fresh_thread_index(), place = i + thread % 32 / 8, byte = thread % 8 * 16;
        unsigned row = __shfl_sync(kAllLanes, own_row, place);
        copy_pieces(stage + lt_plane_offset(thread / 32 * 16 + place, byte),
                    page_address(job, row / LT_PAGE_TOKENS) + lt_plane_offset(row % LT_PAGE_TOKENS, byte));
    }
    unsigned thread = fresh_thread_index(), lane = thread % 32, first = thread / 32 * 16;
    const char *scale = page_address(job, own_row / LT_PAGE_TOKENS) + kMlaScaleOffset + own_row % LT_PAGE_TOKENS * 4;
    if (lane < 16)
        copy_scale(stage, first + lane, scale);
}

template <typename S>
__device__ __forceinline__ void run_producer(const MlaJob &job, S &shared) {
    Segment segment(job.plan);
#pragma unroll 1
    for (int turn = 0; segment.exists(); segment.advance(job.plan)) {
        if (turn > 0 && threadIdx.x == 0)
            tma_prefetch_l2(static_cast<const bf16 *>(job.p.q_latent) + (size_t)segment.first_pair(job) * kLatentDim,
                            segment.rows(job) * kLatentDim * sizeof(bf16));
        bool listed = S::Kind::kGathers && segment.unit.first_page == kFromList;
        // A page's number, or this lane's cache row. It is read a page ahead.
        auto source = [&](int at) {
            unsigned thread = fresh_thread_index();
            int top_k = job.p.choice.top_k, entry = at * LT_PAGE_TOKENS + thread / 32 * 16 + thread % 16;
            return listed ? job.p.choice.cache_row[(size_t)segment.unit.first_row * top_k + min(entry, top_k - 1)]
                          : job.p.batch.pages[segment.unit.first_page + at];
        };
        if (listed)
            pdl_wait();
        // Pages that earlier steps have filled need not wait for this step's store.
        int next = source(segment.begin), first_written = segment.unit.position - (job.p.batch.max_sequence_rows - 1);
#pragma unroll 1
        for (int at = segment.begin; at < segment.end; at++, turn++) {
            int stage = turn % S::kStages, current = next;
            if (at + 1 < segment.end)
                next = source(at + 1);
            if (!listed && (at + 1) * LT_PAGE_TOKENS > first_written) {
                if (turn == 0 && threadIdx.x == 0)
                    tma_prefetch_l2(page_address(job, current), kMlaPageBytes);
                pdl_wait();
            }
            shared.empty[stage].wait(turn / S::kStages - 1);
            if (listed) {
                gather_rows(job, current, shared_address(shared.page[stage]));
                shared.full[stage].arrive_after_cp_async();
            } else if (threadIdx.x == 0) {
                shared.full[stage].arrive_expect_tx(kMlaPageBytes);
                tma_load_1d(shared.page[stage], page_address(job, current), kMlaPageBytes, shared.full[stage]);
            } else {
                shared.full[stage].arrive();
            }
        }
    }
    // A thread must outlast the arrivals that follow its copies.
    cp_async_commit();
    cp_async_wait<0>();
}

#endif

template <bool kSparse>
struct Mla {
    using Params = lt_mla_attention_params;
    static constexpr const char *kName = kSparse ? "sparse mla_attention" : "mla_attention";
    static constexpr bool kMayRound = true, kHasHoles = false, kGathers = kSparse;

#if LT_HOPPER
    static constexpr int kNarrowDim = kLatentDim;
    static constexpr bool kSinks = false, kNormalises = false, kHasUnusedRows = true;

    template <typename S>
    __device__ __forceinline__ static void fetch(const MlaJob &job, S &shared) {
        run_producer(job, shared);
    }

    __device__ __forceinline__ static QueryRow query_row(const MlaJob &job, const Segment &segment, int row) {
        const Params &p = job.p;
        int pair = segment.first_pair(job) + row;
        return {static_cast<const bf16 *>(p.q_latent) + (size_t)pair * kLatentDim,
                static_cast<const bf16 *>(p.q_rope) + pair / p.heads * p.q_stride + pair % p.heads * p.q_head_stride};
    }
#endif
};

} // namespace

size_t mla_scratch_bytes(const Context &ctx, const lt_op_limits &) {
    Carver carver(nullptr);
    Partials measured(carver, ctx);
    return carver.used;
}

void mla_attention(lt_backend *backend, const lt_mla_attention_params *p) {
    Context &ctx = context(backend);
    lt_attention_plan plan =
        lt_select_attention(gpu_of(ctx), lt_mla_shape(p->cache, p->heads, p->choice.top_k, p->batch));
    if (plan.kernel == LT_ATTENTION_SM80_PAGED)
        return portable_mla_attention(ctx, *p);
    if (plan.kernel == LT_ATTENTION_SM80_SPARSE_PREFILL)
        return sparse_prefill_mla_attention(ctx, *p);
    (p->choice.top_k > 0 ? attend<Mla<true>> : attend<Mla<false>>)(ctx, *p, plan, KvPlan::of(ctx));
}

} // namespace lt
