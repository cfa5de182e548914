/* A rule for each GEMM kernel: when it runs, and how it is tiled. The first in `rules` that applies wins. The
 * thresholds were measured on an H200. */
#include "kernels/select/gemm.h"

enum { MIB = 1 << 20 };

static bool is_grouped(const lt_gemm_shape *s) {
    return s->layout == LT_GEMM_ROUTED;
}

/* One matrix per head, as in MLA's absorbed projections. */
static bool is_batched(const lt_gemm_shape *s) {
    return !is_grouped(s) && s->matrices > 1;
}

/* The most bytes of weights that the GEMM reads. */
static size_t weight_bytes(const lt_gemm_shape *s) {
    int32_t matrices = s->layout == LT_GEMM_ROUTED ? LT_MIN(s->m * s->top_k, s->matrices) : s->matrices;
    return matrices * lt_matrix_bytes(s->dtype, s->n, s->k);
}

/* The FP8 tensor cores would have to stop for a fine scale after every instruction, and be no faster than in BF16. */
static bool may_use_sm90_fp8(const lt_gpu *gpu, const lt_gemm_shape *s) {
    return gpu->sm90 && gpu->activations != LT_ACTIVATIONS_BF16 && s->k % LT_SCALE_BLOCK == 0 && !s->fine_scales;
}

lt_act_quant lt_forced_act_quant(lt_gpu gpu, lt_dtype weights) {
    if (gpu.activations == LT_ACTIVATIONS_FP8 && (weights == LT_FP8 || weights == LT_MXFP4))
        return LT_ACT_FP8_PER_BLOCK;
    return gpu.activations == LT_ACTIVATIONS_NVFP4 && weights == LT_NVFP4 ? LT_ACT_NVFP4 : LT_ACT_BF16;
}

int32_t lt_gemm_tokens_per_matrix(lt_gemm_shape shape) {
    return shape.layout == LT_GEMM_ROUTED ? shape.m * shape.top_k / shape.experts / LT_MAX(shape.ep_size, 1) : shape.m;
}

int32_t lt_gemm_max_m_tiles(lt_gemm_shape shape, int32_t tile_m) {
    if (shape.layout != LT_GEMM_ROUTED)
        return shape.matrices * LT_CEIL_DIV(shape.m, tile_m);
    int32_t slots = shape.m * shape.top_k;
    return LT_MIN(slots, shape.experts + (shape.m > tile_m ? slots / tile_m : 0));
}

/* ---- sm90_splitk: dense or batched BF16 and FP8 weights, and few tokens ---- */

/* Beyond 64 tokens it reads the weights again from L2 for every 64. That pays where the other kernels would leave most
 * of the card idle, and for a few more tokens also because cuBLASLt needs the activations rounded first. */
static int32_t splitk_most_m(const lt_gpu *gpu, const lt_gemm_shape *s) {
    if (s->fine_scales)
        return LT_DEQUANT_MIN_M - 1;
    if (s->bias) /* cuBLASLt does not take it */
        return 256;
    if (weight_bytes(s) > 24 * (size_t)MIB)
        return 64;
    if (is_batched(s))
        return s->k <= 512 ? 128 : s->dtype == LT_FP8 ? 512 : 64;
    if (s->layout == LT_GEMM_ROUTER)
        return 256;
    bool has_few_tiles = 8 * LT_CEIL_DIV(s->n, LT_SPLITK_TILE_N) <= gpu->multiprocessors;
    return s->dtype == LT_FP8 && has_few_tiles ? 256 : 128;
}

static bool splitk_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    /* With the short K of a batched GEMM only the tokens are worth splitting, and only among few heads. */
    bool too_shallow = is_batched(s) && s->k <= 512 && s->matrices > LT_SPLITK_MAX_HEADS;
    return gpu->sm90 && !is_grouped(s) && !too_shallow && s->m <= splitk_most_m(gpu, s) &&
           (s->dtype == LT_FP8 || s->dtype == LT_BF16) &&
           lt_splitk_steps(s->dtype, s->k) <= LT_SPLITK_MAX_SPLITS * LT_SPLITK_MAX_STEPS;
}

static void splitk_configure(const lt_gpu *gpu, const lt_gemm_shape *s, lt_gemm_plan *plan) {
    int32_t steps = lt_splitk_steps(s->dtype, s->k);
    int32_t splits = LT_MIN(LT_MAX(steps / 2, 1), LT_SPLITK_MAX_SPLITS); /* at least two steps each */
    int32_t n_tiles = LT_CEIL_DIV(s->n, LT_SPLITK_TILE_N);

    /* A matrix too small to fill the card is read once for every 16 or 32 tokens. */
    int32_t m = s->m;
    for (int32_t blocks = n_tiles * s->matrices * splits; m > 16 && 2 * blocks <= gpu->multiprocessors; blocks *= 2)
        m = LT_CEIL_DIV(m, 2);
    plan->tile_m = m <= 8 ? 8 : m <= 16 ? 16 : m <= 32 ? 32 : 64;
    plan->tile_n = LT_SPLITK_TILE_N;

    /* The splits of a tile form a cluster. Take as many as let all the clusters run in one wave. */
    int32_t tiles = n_tiles * lt_gemm_max_m_tiles(*s, plan->tile_m);
    while (splits > 1 && tiles > gpu->splitk_clusters[splits])
        splits--;
    /* A quarter of the places is left to the neighbouring kernels, unless that would leave too few blocks. */
    while (splits > 4 && (plan->tile_m == 64 || s->dtype == LT_BF16) && 2 * tiles * splits > 3 * gpu->multiprocessors)
        splits--;
    /* Clusters crowd onto the multiprocessors that are free first, and FP8 blocks that share one run at half the rate.
     * A few long tiles keep their blocks apart. Clusters do not tile the card, so those can take only four fifths. */
    int32_t room = gpu->multiprocessors * 4 / 5;
    plan->spreads = s->dtype == LT_FP8 && steps >= 4 * LT_SPLITK_MAX_SPLITS && 6 * tiles <= room;
    if (plan->spreads)
        splits = LT_MIN(splits, room / LT_MAX(tiles, 1));
    /* Blocks that find no room beside the previous kernel start late, which costs more than a third step. */
    while (plan->tile_m < 64 && splits > 1 && steps <= 3 * (splits - 1) && tiles * splits > gpu->multiprocessors)
        splits--;
    plan->k_splits = LT_MAX(splits, LT_CEIL_DIV(steps, LT_SPLITK_MAX_STEPS));
}

lt_gemm_plan lt_select_gemm_pair(lt_gpu gpu, lt_gemm_shape first, lt_gemm_shape second) {
    lt_gemm_shape both = weight_bytes(&first) >= weight_bytes(&second) ? first : second;
    both.n = LT_ROUND_UP(first.n, LT_SPLITK_TILE_N) + LT_ROUND_UP(second.n, LT_SPLITK_TILE_N);
    lt_gemm_plan plan = {LT_GEMM_SM90_SPLITK, LT_ACT_BF16, .multicast = 1};
    splitk_configure(&gpu, &both, &plan);
    return plan;
}

/* ---- router_gemv: a router is too small for a tiled GEMM to fill the card, so a block takes eight experts ---- */

static bool router_gemv_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    (void)gpu;
    return s->layout == LT_GEMM_ROUTER && s->m <= LT_ROUTER_GEMV_MAX_M && s->k <= LT_ROUTER_GEMV_MAX_K;
}

/* ---- sm90_cooperative: BF16 or FP8 weights, and enough tokens for tiles of 128 x 256 ---- */

enum { COOPERATIVE_TILE_M = 128, COOPERATIVE_TILE_N = 2 * LT_SCALE_BLOCK };

static bool has_busy_experts(const lt_gemm_shape *s, int32_t few_tokens_per_expert) {
    return is_grouped(s) && s->m > 64 && lt_gemm_tokens_per_matrix(*s) > few_tokens_per_expert;
}

static bool cooperative_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    bool fp8 = s->dtype == LT_FP8;
    if (fp8 ? !may_use_sm90_fp8(gpu, s) : !gpu->sm90 || s->dtype != LT_BF16 || s->k % 64)
        return false;
    if (is_batched(s) || s->out_f32 || (s->n >> s->gated) % 8)
        return false;
    if (is_grouped(s))
        return has_busy_experts(s, fp8 ? 24 : 12);
    /* cuBLASLt has smaller tiles for shapes whose last wave would leave much of the card idle. Otherwise it is as fast
     * in BF16 and nearly so in FP8, but needs a pass of its own for SwiGLU, and in FP8 cannot add a bias. */
    int64_t tiles = (int64_t)LT_CEIL_DIV(s->m, COOPERATIVE_TILE_M) * LT_CEIL_DIV(s->n, COOPERATIVE_TILE_N);
    int64_t places = LT_ROUND_UP(LT_MAX(tiles, 1), gpu->multiprocessors) * COOPERATIVE_TILE_M * COOPERATIVE_TILE_N;
    int64_t percent_busy = 100 * (int64_t)s->m * s->n / places;
    return s->m > 64 && (s->bias ? percent_busy >= 30 : (fp8 || s->gated) && percent_busy >= 90);
}

static void cooperative_configure(const lt_gpu *gpu, const lt_gemm_shape *s, lt_gemm_plan *plan) {
    (void)gpu;
    plan->act_quant = s->dtype == LT_FP8 ? LT_ACT_FP8_PER_BLOCK : LT_ACT_BF16;
    plan->tile_m = COOPERATIVE_TILE_M;
    plan->tile_n = COOPERATIVE_TILE_N;
    plan->multicast = lt_gemm_tokens_per_matrix(*s) > COOPERATIVE_TILE_M ? 2 : 1;
}

/* ---- cublaslt: one BF16 matrix, or on sm90 one FP8 matrix, and many tokens ---- */

static bool cublaslt_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    if (splitk_applies(gpu, s))
        return false;
    if (s->layout == LT_GEMM_ROUTER)
        return s->m >= 16;
    /* A bias must be added before the result is rounded, which cuBLASLt's block-scaled GEMM cannot do. */
    if (s->layout != LT_GEMM_DENSE || is_batched(s) || s->bias || (s->gated && s->n % 16))
        return false;
    if (s->dtype == LT_FP8)
        return s->m > 64 && may_use_sm90_fp8(gpu, s);
    /* sm80_mma reads the weights again for every 16 tokens, which only a small matrix can afford. */
    return s->dtype == LT_BF16 && s->m > (gpu->sm90 || weight_bytes(s) <= 4 * (size_t)MIB ? 64 : 16);
}

static void cublaslt_configure(const lt_gpu *gpu, const lt_gemm_shape *s, lt_gemm_plan *plan) {
    (void)gpu;
    plan->act_quant = s->dtype == LT_FP8 ? LT_ACT_FP8_PER_BLOCK : LT_ACT_BF16;
}

/* ---- sm100_cublaslt: one NVFP4 matrix under `--activations nvfp4` ---- */

static bool sm100_cublaslt_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    /* The tokens are padded to 128, which a few cannot repay. */
    return gpu->cublaslt_nvfp4 && s->layout == LT_GEMM_DENSE && !is_batched(s) && s->m > 16 &&
           lt_forced_act_quant(*gpu, s->dtype) == LT_ACT_NVFP4 && !s->bias && !s->out_f32 && s->n % 8 == 0;
}

/* ---- dequant_weights: FP8 that no FP8 kernel takes, and many tokens ---- */

static bool dequant_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    /* Scales that are no powers of two make it round the weights, which sm90's kernels need not. */
    if (s->layout != LT_GEMM_DENSE || s->dtype != LT_FP8 || (gpu->sm90 && !s->fine_scales) || s->m < LT_DEQUANT_MIN_M)
        return false;
    /* A slab has at least 256 rows. An MLA head's matrix is too small for launches of its own. */
    return 256 * sizeof(uint16_t) * s->k <= LT_DEQUANT_SLAB_BYTES &&
           (!is_batched(s) || lt_matrix_bytes(s->dtype, s->n, s->k) >= MIB);
}

/* ---- sm90_w4a8: MXFP4 experts with enough tokens to repay quantising them for the FP8 tensor cores ---- */

static bool w4a8_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    /* `--activations fp8` asks for a scale per 128 channels, where this kernel has one per token. */
    return s->dtype == LT_MXFP4 && has_busy_experts(s, 12) && may_use_sm90_fp8(gpu, s) &&
           s->n % (2 * LT_SCALE_BLOCK) == 0 && s->k <= LT_W4A8_MAX_K &&
           lt_forced_act_quant(*gpu, s->dtype) == LT_ACT_BF16;
}

static void w4a8_configure(const lt_gpu *gpu, const lt_gemm_shape *s, lt_gemm_plan *plan) {
    (void)gpu, (void)s;
    plan->act_quant = LT_ACT_FP8_PER_TOKEN;
    plan->tile_m = 128;
    plan->tile_n = 2 * LT_SCALE_BLOCK;
}

/* ---- sm90_persistent: quantised weights and BF16 activations ---- */

static bool persistent_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    if (!gpu->sm90 || s->dtype == LT_BF16 || s->fine_scales)
        return false;
    if (s->dtype == LT_NVFP4) /* sm80_mma cannot read the layout that sm90 keeps them in */
        return true;
    /* A head's matrix may be half a tile high, and is little work for few tokens. */
    if (is_batched(s) && (s->n % (2 * LT_SCALE_BLOCK) || s->m < 256))
        return false;
    /* sm80_mma starts sooner, which wins while there are few bytes to read. */
    return weight_bytes(s) > (size_t)MIB * (s->m <= 8 ? 64 : s->m <= 16 ? 16 : 0);
}

static void persistent_configure(const lt_gpu *gpu, const lt_gemm_shape *s, lt_gemm_plan *plan) {
    plan->tile_m = s->m <= 16 ? 16 : s->m <= 32 ? 32 : s->m <= 64 || s->dtype == LT_FP8 ? 64 : 128;
    plan->tile_n = 2 * LT_SCALE_BLOCK;
    if (is_grouped(s) || is_batched(s) || s->n % 4 || s->m == 0)
        return;

    /* A dense matrix with too few tiles to fill the card is split along K, as far as the partial sums have room. */
    int32_t tiles = lt_gemm_max_m_tiles(*s, plan->tile_m) * LT_CEIL_DIV(s->n, plan->tile_n);
    int32_t room = (int32_t)(LT_PERSISTENT_PARTIAL_BYTES / (sizeof(float) * s->m * s->n));
    int32_t wanted = LT_MIN(gpu->multiprocessors / tiles, s->k / (2 * LT_SCALE_BLOCK));
    int32_t splits = LT_MAX(LT_MIN(wanted, room), 1);
    int32_t k_blocks = LT_CEIL_DIV(s->k, LT_SCALE_BLOCK);
    plan->k_splits = LT_CEIL_DIV(k_blocks, LT_CEIL_DIV(k_blocks, splits)); /* so that none is empty */
}

/* ---- sm80_gemv: 4-bit experts with few tokens each, and enough rows for warps that do not split K ---- */

enum { GEMV_TILE_M = 8, GEMV_TILE_N = 128 };

static int64_t gemv_blocks(const lt_gemm_shape *s, int32_t tile_n) {
    return (int64_t)lt_gemm_max_m_tiles(*s, GEMV_TILE_M) * LT_CEIL_DIV(s->n, tile_n);
}

static bool gemv_applies(const lt_gpu *gpu, const lt_gemm_shape *s) {
    if (!is_grouped(s) || !lt_is_4bit(s->dtype) || s->n % GEMV_TILE_N || s->k % LT_SCALE_BLOCK)
        return false;
    return lt_gemm_tokens_per_matrix(*s) <= 6 && gemv_blocks(s, GEMV_TILE_N) >= gpu->multiprocessors;
}

static void gemv_configure(const lt_gpu *gpu, const lt_gemm_shape *s, lt_gemm_plan *plan) {
    /* A block needs about so many weights to repay the search for its expert. */
    enum { BLOCK_WEIGHTS = 1 << 18 };
    int64_t many_blocks = 8 * (int64_t)gpu->multiprocessors;
    plan->tile_m = GEMV_TILE_M;
    plan->tile_n = GEMV_TILE_N;
    if (GEMV_TILE_N * s->k >= BLOCK_WEIGHTS) {
        plan->tile_n /= gemv_blocks(s, GEMV_TILE_N) < many_blocks ? 2 : 1;
        return;
    }
    do
        plan->tile_n *= 2;
    while (plan->tile_n * s->k < BLOCK_WEIGHTS && gemv_blocks(s, 2 * plan->tile_n) >= many_blocks);
}

/* ---- sm80_mma: everything else, on every card ---- */

static void mma_configure(const lt_gpu *gpu, const lt_gemm_shape *s, lt_gemm_plan *plan) {
    int32_t tokens = lt_gemm_tokens_per_matrix(*s);
    int64_t large_tiles = (int64_t)s->matrices * LT_CEIL_DIV(s->n, 128) * LT_CEIL_DIV(tokens, 64);
    if (s->m > 8 && tokens > 24 && large_tiles >= gpu->multiprocessors) {
        plan->tile_m = 64;
        plan->tile_n = 128;
        return;
    }

    /* With smaller tiles than 32 x 32 for each warp, a long K keeps L2 busy with the tokens. */
    int64_t square_tiles = (int64_t)s->matrices * LT_CEIL_DIV(s->n, 32) * LT_CEIL_DIV(s->m, 32);
    if (!is_grouped(s) && s->m > 16 && s->k >= 1024 && 10 * square_tiles >= 7 * gpu->multiprocessors) {
        plan->tile_m = 32;
        plan->k_splits = square_tiles <= 2 * gpu->multiprocessors ? 4 : 2;
        plan->tile_n = 128 / plan->k_splits;
        return;
    }

    /* Each of a block's four warps takes 16 weight rows. They split K as far as it takes to fill the card. */
    plan->tile_m = s->m <= 8 ? 8 : 16;
    int64_t warps = (int64_t)lt_gemm_max_m_tiles(*s, plan->tile_m) * LT_CEIL_DIV(s->n, 16);
    int32_t k_steps = LT_CEIL_DIV(s->k, s->dtype == LT_BF16 ? 64 : 128);
    while (plan->k_splits < 4 && warps * plan->k_splits < 12 * (int64_t)gpu->multiprocessors &&
           2 * plan->k_splits <= k_steps)
        plan->k_splits *= 2;
    plan->tile_n = 64 / plan->k_splits;
    /* With waves to spare a warp takes 32 rows, which halves the blocks' fixed costs. Experts that seldom have more
     * than eight tokens then take the narrow tile, of which more fit a multiprocessor. */
    if (plan->tile_m == 16 && warps >= 96 * (int64_t)gpu->multiprocessors) {
        plan->tile_n = 128;
        plan->tile_m = tokens <= 4 ? 8 : 16;
    }
}

typedef struct rule {
    lt_gemm_kernel kernel;
    bool (*applies)(const lt_gpu *, const lt_gemm_shape *);                   /* NULL for always */
    void (*configure)(const lt_gpu *, const lt_gemm_shape *, lt_gemm_plan *); /* NULL to keep the defaults */
} rule;

static const rule rules[] = {
    {LT_GEMM_ROUTER_GEMV, router_gemv_applies, NULL},
    {LT_GEMM_SM90_COOPERATIVE, cooperative_applies, cooperative_configure},
    {LT_GEMM_CUBLASLT, cublaslt_applies, cublaslt_configure},
    {LT_GEMM_SM100_CUBLASLT, sm100_cublaslt_applies, NULL},
    {LT_GEMM_DEQUANT, dequant_applies, NULL},
    {LT_GEMM_SM90_W4A8, w4a8_applies, w4a8_configure},
    {LT_GEMM_SM90_SPLITK, splitk_applies, splitk_configure},
    {LT_GEMM_SM90_PERSISTENT, persistent_applies, persistent_configure},
    {LT_GEMM_SM80_GEMV, gemv_applies, gemv_configure},
    {LT_GEMM_SM80_MMA, NULL, mma_configure},
};

lt_gemm_plan lt_select_gemm(lt_gpu gpu, lt_gemm_shape shape) {
    const rule *r = rules;
    while (r->applies && (shape.excluded >> r->kernel & 1 || !r->applies(&gpu, &shape)))
        r++;
    lt_gemm_plan plan = {
        .kernel = r->kernel,
        .act_quant = is_batched(&shape) ? LT_ACT_BF16 : lt_forced_act_quant(gpu, shape.dtype),
        .k_splits = 1,
        .multicast = 1,
    };
    if (r->configure)
        r->configure(&gpu, &shape, &plan);
    return plan;
}
