/* The rules of the weight-streaming GEMV. The sizes were measured on an H200. */
#include "kernels/select/gemv.h"

/* ---- When it runs ---- */

/* The kernel takes whole K blocks. */
static bool reads_weights(const lt_gpu *gpu, lt_dtype dtype, int32_t k) {
    return gpu->sm90 && lt_forced_act_quant(*gpu, dtype) == LT_ACT_BF16 && k % lt_gemv_block_k(dtype) == 0;
}

static bool holds_activations(int32_t rows, int32_t k) {
    return (int64_t)rows * k * lt_dtype_bytes(LT_BF16) <= LT_GEMV_MAX_X_BYTES;
}

/* Every block reads all of x, so with more tokens the split-K GEMM is faster. */
bool lt_gemv_applies(lt_gpu gpu, lt_gemm_shape s) {
    bool is_batched = s.matrices > 1;
    /* Split-K leaves the short rows of MLA's absorbed projections to this kernel if the heads are many. */
    int32_t most_m = is_batched && s.k <= 512 && s.matrices > LT_SPLITK_MAX_HEADS ? LT_GEMV_MAX_M : LT_GEMV_MAX_DENSE_M;
    /* Each tile of a batched GEMM takes a block of its own, which pays only while they all run at once. */
    bool is_too_wide = is_batched && s.matrices * LT_CEIL_DIV(s.n, LT_GEMV_MAX_TILE_N) > 4 * gpu.multiprocessors;
    bool stores_fours = s.out_f32 || (s.n >> s.gated) % 4 == 0;
    return s.layout == LT_GEMM_DENSE && s.m > 0 && s.m <= most_m && !is_too_wide && stores_fours &&
           reads_weights(&gpu, s.dtype, s.k) && holds_activations(s.m, s.k);
}

static bool takes_set(const lt_gpu *gpu, const lt_moe_shape *s, lt_expert_set set) {
    return set.count == 0 || (reads_weights(gpu, set.dtype, s->hidden) && reads_weights(gpu, set.dtype, set.width) &&
                              holds_activations(s->tokens * s->top_k, set.width));
}

/* With more tokens the fused kernel is as fast, but it cannot take BF16. */
bool lt_gemv_takes_experts(lt_gpu gpu, lt_moe_shape s) {
    int32_t most_tokens = s.routed.dtype == LT_BF16 ? LT_GEMV_MAX_M : LT_GEMV_MAX_DENSE_M;
    return s.tokens > 0 && s.tokens <= most_tokens && s.tokens * s.top_k <= LT_GEMV_MAX_SLOTS && s.ep_size == 0 &&
           s.hidden <= LT_ROUTER_GEMV_MAX_K && holds_activations(s.tokens, s.hidden) && takes_set(&gpu, &s, s.routed) &&
           takes_set(&gpu, &s, s.shared);
}

/* ---- Tiles. Their costs are in rows of one K block. ---- */

enum { LEAST_TILE_N = 8 }; /* so many rows share their scales */

static bool allows_tile(const lt_gemm_shape *s, int32_t tile_n) {
    bool stays_in_block_row = (tile_n & (tile_n - 1)) == 0;
    return tile_n << s->gated <= LT_GEMV_MAX_TILE_N && (stays_in_block_row || !lt_is_4bit(s->dtype));
}

static int32_t warps_for(int32_t rows) {
    return rows <= 16 ? 1 : rows <= 32 ? 2 : 4;
}

static int32_t tiles_of(const lt_gemm_shape *s, int32_t tile_n) {
    return s->matrices * LT_CEIL_DIV(s->n >> s->gated, tile_n);
}

/* Its bytes, its arithmetic, which counts the spare rows too, and its epilogue. */
static int64_t tile_cost(const lt_gemm_shape *s, int32_t tile_n) {
    enum { EPILOGUE_COST = 64 };
    int32_t rows = tile_n << s->gated;
    return (int64_t)(s->k / lt_gemv_block_k(s->dtype)) * (rows + 16 * warps_for(rows)) / 2 + EPILOGUE_COST;
}

/* Of the busiest block, when the first operand's tiles and then the second's are dealt out in turn. */
static int64_t busiest_cost(const lt_gpu *gpu, const lt_gemm_shape shapes[2], const int32_t tile_n[2]) {
    int64_t whole_rounds = 0;
    int64_t last[2];
    int32_t left_over = 0;
    for (int i = 0; i < 2; i++) {
        int32_t tiles = tiles_of(&shapes[i], tile_n[i]);
        int64_t cost = tile_cost(&shapes[i], tile_n[i]);
        whole_rounds += tiles / gpu->multiprocessors * cost;
        last[i] = tiles % gpu->multiprocessors ? cost : 0;
        left_over += tiles % gpu->multiprocessors;
    }
    return whole_rounds + (left_over > gpu->multiprocessors ? last[0] + last[1] : LT_MAX(last[0], last[1]));
}

/* A stage has up to `steps` K blocks for each warp of a team. */
static lt_gemv_tiling tiling_at(const lt_gemm_shape *s, int32_t tile_n, int32_t steps) {
    lt_gemv_tiling t = {tile_n, LT_CEIL_DIV(s->n >> s->gated, tile_n), .warps_n = warps_for(tile_n << s->gated)};
    int32_t warps_k = LT_GEMV_TEAM_WARPS / t.warps_n;
    int32_t k_blocks = s->k / lt_gemv_block_k(s->dtype);
    int32_t stages = LT_CEIL_DIV(k_blocks, steps * warps_k);
    t.stage_blocks = LT_CEIL_DIV(k_blocks, stages);
    return t;
}

static int64_t cost_of(const lt_gpu *gpu, const lt_gemm_shape shapes[2], const int32_t tile_n[2]) {
    if (!allows_tile(&shapes[0], tile_n[0]) || !allows_tile(&shapes[1], tile_n[1]))
        return INT64_MAX;
    if (shapes[1].layout == LT_GEMM_DENSE)
        return busiest_cost(gpu, shapes, tile_n);
    if (tile_n[0] != tile_n[1])
        return INT64_MAX;
    /* gate_up takes the least tiles, which spread any number of experts evenly. */
    if (shapes[1].gated)
        return tile_n[1];
    return LT_CEIL_DIV(LT_CEIL_DIV(shapes[1].n, tile_n[1]), gpu->multiprocessors) * tile_cost(&shapes[1], tile_n[1]);
}

void lt_select_gemv_tilings(lt_gpu gpu, const lt_gemm_shape shapes[2], int32_t norm_dim, lt_gemv_tiling tilings[2]) {
    int32_t least_first = LT_MAX(LT_CEIL_DIV(norm_dim, LT_GEMV_MAX_NORM_TILES), LEAST_TILE_N);
    int32_t best[2] = {LT_GEMV_MAX_TILE_N, LT_GEMV_MAX_TILE_N};
    int64_t least_cost = INT64_MAX;
    for (int32_t first = LT_GEMV_MAX_TILE_N; first >= least_first; first -= LEAST_TILE_N) {
        for (int32_t second = LT_GEMV_MAX_TILE_N; second > 0; second -= LEAST_TILE_N) {
            int64_t cost = cost_of(&gpu, shapes, (const int32_t[]){first, second});
            if (cost < least_cost)
                least_cost = cost, best[0] = first, best[1] = second;
        }
    }
    /* Two steps are up to 16 KB, or half that in the 4-bit types, whose long gate_up rows take twice as many. */
    int32_t steps = shapes[1].layout == LT_GEMM_ROUTED && shapes[1].gated && lt_is_4bit(shapes[1].dtype) ? 4 : 2;
    tilings[1] = tiling_at(&shapes[1], best[1], steps);
    /* Shared experts of a wider type have stages no larger than the routed ones'. */
    bool shrinks = shapes[1].layout == LT_GEMM_ROUTED && lt_is_4bit(shapes[1].dtype) && !lt_is_4bit(shapes[0].dtype);
    tilings[0] = tiling_at(&shapes[0], best[0], shrinks ? 1 : steps);
}
