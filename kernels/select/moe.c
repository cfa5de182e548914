/* The rules for the MoE paths. The thresholds were measured on an H200. */
#include "kernels/select/moe.h"

static lt_gemm_shape gemm_shape(const lt_moe_shape *s, lt_expert_set set, bool gate_up) {
    return (lt_gemm_shape){
        .layout = LT_GEMM_ROUTED,
        .dtype = set.dtype,
        .m = s->tokens,
        .n = gate_up ? 2 * set.width : s->hidden,
        .k = gate_up ? s->hidden : set.width,
        .matrices = set.count,
        .experts = s->experts,
        .top_k = s->top_k,
        .ep_size = s->ep_size,
        .gated = gate_up,
        .fine_scales = set.fine_scales,
    };
}

/* ---- The fused kernel: quantised experts with few tokens each, which cost only their bytes ---- */

static bool fused_supports(const lt_gpu *gpu, const lt_moe_shape *s, lt_expert_set set) {
    /* A stage has room for fine scales only at the size that FP8 has beside 4-bit experts. */
    return set.dtype != LT_BF16 && (!set.fine_scales || lt_is_4bit(s->routed.dtype)) &&
           lt_forced_act_quant(*gpu, set.dtype) == LT_ACT_BF16 && s->hidden % LT_SCALE_BLOCK == 0 &&
           set.width % LT_SCALE_BLOCK == 0;
}

/* The registers have room for wide tiles only in a kernel that is compiled for one type. */
static bool may_be_wide(const lt_moe_shape *s) {
    return s->tokens > LT_FUSED_NARROW_M && !s->shared.count && s->routed.dtype != LT_MXFP4;
}

static bool fused_applies(const lt_gpu *gpu, const lt_moe_shape *s) {
    if (!gpu->sm90 || !fused_supports(gpu, s, s->routed) || (s->shared.count && !fused_supports(gpu, s, s->shared)))
        return false;
    lt_gemm_shape gemm = gemm_shape(s, s->routed, true);
    bool few_tokens = s->tokens <= LT_FUSED_NARROW_M || lt_gemm_tokens_per_matrix(gemm) <= (may_be_wide(s) ? 15 : 12);
    return few_tokens && lt_gemm_max_m_tiles(gemm, LT_FUSED_NARROW_M) <= LT_FUSED_MAX_M_TILES;
}

/* Short tiles, split along K, spread a few experts over the card. Tall ones read less of x. */
static lt_fused_tile fused_tile(const lt_gpu *gpu, const lt_moe_shape *s, lt_expert_set set, bool gate_up) {
    if (set.count == 0)
        return (lt_fused_tile){0};
    lt_gemm_shape gemm = gemm_shape(s, set, gate_up);
    int32_t k_blocks = gemm.k / LT_SCALE_BLOCK;
    int32_t active_experts = LT_MIN(s->experts, s->tokens * s->top_k / LT_MAX(s->ep_size, 1));
    int32_t unsplit_n = 16 * LT_FUSED_CONSUMER_WARPS;
    /* Memory is fastest with FP8 rows read 256 bytes at a time, or whole if they are about that short. */
    bool long_fp8_rows = set.dtype == LT_FP8 && k_blocks > 3;

    int32_t splits = gemm.n % 256 || long_fp8_rows ? 2 : 1;
    int32_t max_splits = s->tokens <= 4 && k_blocks > 16 ? LT_FUSED_MAX_SPLITS : LT_FUSED_MAX_SPLITS / 2;
    /* Up to so many splits leave a stage room for the activations of a second block. */
    int32_t deep_splits = 32 / LT_MIN(LT_MAX(s->tokens, 1), may_be_wide(s) ? LT_FUSED_WIDE_M : LT_FUSED_NARROW_M);
    if (lt_is_4bit(s->routed.dtype))
        max_splits = LT_MIN(max_splits, LT_MAX(deep_splits, 2));
    while (2 * splits <= max_splits && 2 * splits <= k_blocks &&
           active_experts * gemm.n / (unsplit_n / splits) < 2 * gpu->multiprocessors)
        splits *= 2;
    /* Shorter tiles leave more of the padding unread, but a second halving costs more than it saves. */
    if (gate_up && splits == 1 && k_blocks > 1 && set.unpadded_width % (unsplit_n / 2))
        splits = 2;
    /* Two blocks of 4-bit weights have the bytes of one in FP8, and so the same overhead for each byte. */
    bool is_deep = lt_is_4bit(set.dtype) && k_blocks > splits && splits <= deep_splits;
    return (lt_fused_tile){.tile_n = unsplit_n / splits, .k_splits = splits, .depth = is_deep ? 2 : 1};
}

static lt_moe_plan fused_plan(const lt_gpu *gpu, const lt_moe_shape *s) {
    lt_moe_plan plan = {.path = LT_MOE_SM90_FUSED};
    plan.fused.gate_up = fused_tile(gpu, s, s->routed, true);
    plan.fused.down = fused_tile(gpu, s, s->routed, false);
    plan.fused.shared_gate_up = fused_tile(gpu, s, s->shared, true);
    plan.fused.shared_down = fused_tile(gpu, s, s->shared, false);
    /* A stage that is split many ways along K has no room for a wide tile's activations. */
    bool wide = may_be_wide(s) && plan.fused.gate_up.k_splits <= 2 && plan.fused.down.k_splits <= 2;
    plan.fused.tile_m = wide ? LT_FUSED_WIDE_M : LT_FUSED_NARROW_M;
    /* More weights in flight hold up the hidden rows, which queue behind them, and keep the next kernels from starting.
     * They pay only in a long run of 4-bit experts, whose arithmetic takes nearly as long as their bytes. */
    plan.fused.bytes_in_flight = (lt_is_4bit(s->routed.dtype) && s->tokens > 8 ? 144 : 108) << 10;
    return plan;
}

/* ---- Two grouped GEMMs ---- */

static lt_moe_plan grouped_plan(const lt_gpu *gpu, const lt_moe_shape *s, uint32_t excluded) {
    lt_gemm_shape gate_up = gemm_shape(s, s->routed, true);
    lt_gemm_shape down = gemm_shape(s, s->routed, false);
    gate_up.excluded = down.excluded = excluded;
    return (lt_moe_plan){
        .path = LT_MOE_GROUPED_GEMM,
        .gate_up = lt_select_gemm(*gpu, gate_up),
        .down = lt_select_gemm(*gpu, down),
    };
}

lt_moe_plan lt_select_moe(lt_gpu gpu, lt_moe_shape shape) {
    if (fused_applies(&gpu, &shape))
        return fused_plan(&gpu, &shape);
    if (shape.shared.count)
        return (lt_moe_plan){.path = LT_MOE_SPLIT_SHARED};
    /* These kernels hand the hidden rows from gate_up to down in a form of their own, so they run both GEMMs or
     * neither. */
    const uint32_t paired_kernels = 1U << LT_GEMM_SM90_COOPERATIVE | 1U << LT_GEMM_SM90_W4A8;
    lt_moe_plan plan = grouped_plan(&gpu, &shape, 0);
    return plan.gate_up.kernel == plan.down.kernel ? plan : grouped_plan(&gpu, &shape, paired_kernels);
}
