/* The rules of the weight-streaming GEMV. The sizes were measured on an H200. */
#include "kernels/select/gemv.h"

/* The kernel takes whole K blocks. */
static bool reads_weights(const lt_gpu *gpu, lt_dtype dtype, int32_t k) {
    return gpu->sm90 && lt_forced_act_quant(*gpu, dtype) == LT_ACT_BF16 && k % lt_gemv_block_k(dtype) == 0;
}

static bool holds_activations(int32_t rows, int32_t k) {
    return (int64_t)rows * k * lt_dtype_bytes(LT_BF16) <= LT_GEMV_MAX_X_BYTES;
}

/* From two tokens on the split-K GEMM is as fast, except for the short rows of MLA's absorbed projections. */
bool lt_gemv_applies(lt_gpu gpu, lt_gemm_shape s) {
    bool is_batched = s.matrices > 1;
    int32_t most_m = is_batched && s.k <= 512 ? LT_GEMV_MAX_M : 1;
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

/* From two tokens on the fused kernel is as fast, but it cannot take BF16. */
bool lt_gemv_takes_experts(lt_gpu gpu, lt_moe_shape s) {
    int32_t most_tokens = s.routed.dtype == LT_BF16 ? LT_GEMV_MAX_M : 1;
    return s.tokens > 0 && s.tokens <= most_tokens && s.tokens * s.top_k <= LT_GEMV_MAX_SLOTS && s.ep_size == 0 &&
           s.hidden <= LT_ROUTER_GEMV_MAX_K && holds_activations(s.tokens, s.hidden) && takes_set(&gpu, &s, s.routed) &&
           takes_set(&gpu, &s, s.shared);
}

/* Eight rows share their scales, and a 4-bit tile must lie within a block row. */
static bool allows_tile(const lt_gemm_shape *s, int32_t tile_n) {
    return (tile_n & (tile_n - 1)) == 0 || !lt_is_4bit(s->dtype);
}

static int32_t warps_for(int32_t rows) {
    return rows <= 16 ? 1 : rows <= 32 ? 2 : 4;
}

/* Of the busiest block, in rows of one K block: its bytes, its arithmetic, which counts the spare rows too, and a fixed
 * amount for each tile. */
static int64_t cost_of(const lt_gpu *gpu, const lt_gemm_shape *s, int32_t tile_n) {
    enum { TILE_COST = 128 };
    int32_t tiles = s->matrices * LT_CEIL_DIV(s->n >> s->gated, tile_n), rows = tile_n << s->gated;
    int64_t k_blocks = s->k / lt_gemv_block_k(s->dtype);
    return LT_CEIL_DIV(tiles, gpu->multiprocessors) * (k_blocks * (rows + 16 * warps_for(rows)) / 2 + TILE_COST);
}

static int32_t best_tile(const lt_gpu *gpu, const lt_gemm_shape *s) {
    int32_t best = LT_GEMV_MAX_TILE_N >> s->gated;
    for (int32_t tile_n = best - 8; tile_n > 0; tile_n -= 8)
        if (allows_tile(s, tile_n) && cost_of(gpu, s, tile_n) < cost_of(gpu, s, best))
            best = tile_n;
    return best;
}

lt_gemv_tiling lt_select_gemv_tiling(lt_gpu gpu, lt_gemm_shape s, int32_t tile_n) {
    lt_gemv_tiling t = {.tile_n = tile_n ? tile_n : best_tile(&gpu, &s)};
    t.tiles = LT_CEIL_DIV(s.n >> s.gated, t.tile_n);
    t.warps_n = warps_for(t.tile_n << s.gated);
    /* A stage is 16 KB: one step for each warp, or two in the 4-bit types. */
    t.stage_blocks = LT_MIN((LT_GEMV_WARPS << lt_is_4bit(s.dtype)) / t.warps_n, s.k / lt_gemv_block_k(s.dtype));
    return t;
}
