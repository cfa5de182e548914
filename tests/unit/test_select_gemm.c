/* The choice of GEMM kernels and MoE paths, on the shapes that are deployed. It needs no GPU. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/select/moe.h"

/* The H200's cluster counts are for an ideal card with two blocks on each multiprocessor; a real one reports fewer. */
static const lt_gpu h200 = {
    .sm90 = true, .multiprocessors = 132, .splitk_clusters = {0, 0, 132, 88, 66, 52, 44, 37, 33}};
static const lt_gpu a100 = {.multiprocessors = 108};
static const lt_gpu b200 = {.cublaslt_nvfp4 = true, .multiprocessors = 148, .activations = LT_ACTIVATIONS_NVFP4};

static lt_gpu with(lt_gpu gpu, lt_activations activations) {
    gpu.activations = activations;
    return gpu;
}

static lt_gemm_shape batched(lt_dtype dtype, int32_t heads, int32_t m, int32_t n, int32_t k) {
    return (lt_gemm_shape){.layout = LT_GEMM_DENSE, .dtype = dtype, .m = m, .n = n, .k = k, .matrices = heads};
}

static lt_gemm_shape dense(lt_dtype dtype, int32_t m, int32_t n, int32_t k) {
    return batched(dtype, 1, m, n, k);
}

static lt_gemm_shape r1_router(int32_t m) {
    lt_gemm_shape shape = dense(LT_BF16, m, 256, 7168);
    shape.layout = LT_GEMM_ROUTER;
    shape.out_f32 = true;
    return shape;
}

/* One rank of R1 under --tp 8. */
static lt_moe_shape r1_eighth(lt_dtype dtype, int32_t tokens) {
    return (lt_moe_shape){tokens, 7168, .experts = 257, .top_k = 9, .routed = {dtype, 257, .width = 256}};
}

/* One rank of V4-Flash under --tp 4. */
static lt_moe_shape v4_quarter(int32_t tokens) {
    return (lt_moe_shape){
        tokens, 4096, 257, 7, .routed = {LT_MXFP4, 256, .width = 512}, .shared = {LT_FP8, 1, .width = 512}};
}

static lt_moe_shape without_shared(lt_moe_shape shape) {
    shape.experts = shape.routed.count;
    shape.shared.count = 0;
    return shape;
}

#define assert_kernel(gpu, shape, wanted) assert_int_equal(lt_select_gemm(gpu, shape).kernel, wanted)
#define assert_path(gpu, shape, wanted) assert_int_equal(lt_select_moe(gpu, shape).path, wanted)

static void assert_plan(lt_gemm_plan plan, lt_gemm_plan wanted) {
    assert_int_equal(plan.kernel, wanted.kernel);
    assert_int_equal(plan.act_quant, wanted.act_quant);
    assert_int_equal(plan.tile_m, wanted.tile_m);
    assert_int_equal(plan.tile_n, wanted.tile_n);
    assert_int_equal(plan.k_splits, wanted.k_splits);
    assert_int_equal(plan.multicast, wanted.multicast);
    assert_int_equal(plan.spreads, wanted.spreads);
}

static void dense_plans(void **state) {
    (void)state;
    const struct {
        lt_gpu gpu;
        lt_gemm_shape shape;
        lt_gemm_plan plan;
    } cases[] = {
        /* R1's fused q_a and kv_a, and a rank's o_proj. */
        {h200, dense(LT_FP8, 1, 2112, 7168), {LT_GEMM_SM90_SPLITK, LT_ACT_BF16, 8, 128, 6, 1, true}},
        {h200, dense(LT_FP8, 64, 7168, 2048), {LT_GEMM_SM90_SPLITK, LT_ACT_BF16, 64, 128, 4, 1, false}},
        {h200, dense(LT_FP8, 128, 7168, 2048), {LT_GEMM_SM90_SPLITK, LT_ACT_BF16, 64, 128, 2, 1, false}},
        {h200, dense(LT_FP8, 129, 7168, 2048), {LT_GEMM_CUBLASLT, LT_ACT_FP8_PER_BLOCK, 0, 0, 1, 1, false}},
        {with(h200, LT_ACTIVATIONS_BF16),
         dense(LT_FP8, 128, 7168, 16384),
         {LT_GEMM_SM90_PERSISTENT, LT_ACT_BF16, 64, 256, 2, 1, false}},
        {with(h200, LT_ACTIVATIONS_FP8),
         dense(LT_FP8, 16, 7168, 2048),
         {LT_GEMM_SM90_SPLITK, LT_ACT_FP8_PER_BLOCK, 16, 128, 4, 1, false}},
        {h200, dense(LT_NVFP4, 1, 7168, 2048), {LT_GEMM_SM90_PERSISTENT, LT_ACT_BF16, 16, 256, 4, 1, false}},
        {a100, dense(LT_FP8, 1, 2112, 7168), {LT_GEMM_SM80_MMA, LT_ACT_BF16, 8, 16, 4, 1, false}},
        {a100, dense(LT_FP8, 64, 2112, 7168), {LT_GEMM_SM80_MMA, LT_ACT_BF16, 32, 32, 4, 1, false}},
        {a100, dense(LT_FP8, 64, 7168, 2048), {LT_GEMM_SM80_MMA, LT_ACT_BF16, 32, 64, 2, 1, false}},
        {a100, dense(LT_FP8, 256, 7168, 2048), {LT_GEMM_SM80_MMA, LT_ACT_BF16, 64, 128, 1, 1, false}},
        {a100, dense(LT_FP8, 8192, 2112, 7168), {LT_GEMM_DEQUANT, LT_ACT_BF16, 0, 0, 1, 1, false}},
        /* The 8B distill's down and gate_up. */
        {h200, dense(LT_BF16, 64, 4096, 14336), {LT_GEMM_SM90_SPLITK, LT_ACT_BF16, 64, 128, 6, 1, false}},
        {h200, dense(LT_BF16, 1, 28672, 4096), {LT_GEMM_SM90_SPLITK, LT_ACT_BF16, 8, 128, 1, 1, false}},
        {h200, dense(LT_BF16, 8192, 28672, 4096), {LT_GEMM_CUBLASLT, LT_ACT_BF16, 0, 0, 1, 1, false}},
        {a100, dense(LT_BF16, 16, 28672, 4096), {LT_GEMM_SM80_MMA, LT_ACT_BF16, 16, 64, 1, 1, false}},
        {a100, dense(LT_BF16, 17, 28672, 4096), {LT_GEMM_CUBLASLT, LT_ACT_BF16, 0, 0, 1, 1, false}},
        {b200, dense(LT_NVFP4, 16, 28672, 4096), {LT_GEMM_SM80_MMA, LT_ACT_NVFP4, 16, 64, 1, 1, false}},
        {b200, dense(LT_NVFP4, 17, 28672, 4096), {LT_GEMM_SM100_CUBLASLT, LT_ACT_NVFP4, 0, 0, 1, 1, false}},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++)
        assert_plan(lt_select_gemm(cases[i].gpu, cases[i].shape), cases[i].plan);
}

static void cublaslt_is_passed_over_for_a_bias_or_after_refusing(void **state) {
    (void)state;
    lt_gemm_shape shape = dense(LT_FP8, 512, 7168, 5120);
    shape.excluded = 1U << LT_GEMM_CUBLASLT;
    assert_kernel(h200, shape, LT_GEMM_SM90_PERSISTENT);
    shape.excluded = 0;
    shape.bias = true;
    assert_kernel(h200, shape, LT_GEMM_SM90_COOPERATIVE);
    shape.m = 100;
    assert_kernel(h200, shape, LT_GEMM_SM90_SPLITK);
    shape.excluded = UINT32_MAX;
    assert_kernel(h200, shape, LT_GEMM_SM80_MMA);
}

static void fine_scales_stay_off_the_fp8_tensor_cores(void **state) {
    (void)state;
    lt_gemm_shape shape = dense(LT_FP8, 256, 4096, 1280);
    shape.fine_scales = true;
    assert_kernel(h200, shape, LT_GEMM_SM90_SPLITK);
    shape.m = 257;
    assert_kernel(h200, shape, LT_GEMM_DEQUANT);

    /* One rank of V4.1 under --tp 8, where five tiles of 64 channels cover the 288 that are not padding. */
    lt_moe_shape v41 = {
        64, 5120, 385, 7, .routed = {LT_MXFP4, 384, 384, .unpadded_width = 288}, .shared = {LT_FP8, 1, 384, 288, true}};
    lt_moe_plan plan = lt_select_moe(h200, v41);
    assert_int_equal(plan.path, LT_MOE_SM90_FUSED);
    assert_int_equal(plan.fused.gate_up.tile_n, 128);
}

/* V4-Flash's qkv and compressors: the larger matrix chooses the splits, and both must fit one wave. */
static void two_gemms_of_one_input_share_a_plan(void **state) {
    (void)state;
    lt_gemm_plan plan = lt_select_gemm_pair(h200, dense(LT_FP8, 6, 1536, 4096), dense(LT_BF16, 6, 2624, 4096));
    assert_int_equal(plan.kernel, LT_GEMM_SM90_SPLITK);
    assert_int_equal(plan.tile_m, 8);
    assert_int_equal(plan.k_splits, 6);
}

static void absorbed_projections_never_quantise(void **state) {
    (void)state;
    assert_kernel(h200, batched(LT_FP8, 16, 5, 512, 128), LT_GEMM_SM90_SPLITK);
    assert_kernel(h200, batched(LT_FP8, 16, 64, 512, 128), LT_GEMM_SM90_SPLITK);
    assert_kernel(h200, batched(LT_FP8, 128, 64, 512, 128), LT_GEMM_SM80_MMA);
    assert_kernel(h200, batched(LT_FP8, 16, 256, 512, 128), LT_GEMM_SM90_PERSISTENT);
    assert_kernel(h200, batched(LT_FP8, 16, 256, 128, 512), LT_GEMM_SM80_MMA);
    lt_gemm_plan plan = lt_select_gemm(with(h200, LT_ACTIVATIONS_FP8), batched(LT_FP8, 16, 256, 512, 128));
    assert_int_equal(plan.act_quant, LT_ACT_BF16);
}

static void routers(void **state) {
    (void)state;
    assert_kernel(h200, r1_router(32), LT_GEMM_ROUTER_GEMV);
    assert_kernel(h200, r1_router(33), LT_GEMM_SM90_SPLITK);
    assert_kernel(h200, r1_router(257), LT_GEMM_CUBLASLT);
    assert_kernel(a100, r1_router(9), LT_GEMM_ROUTER_GEMV);
    assert_kernel(a100, r1_router(33), LT_GEMM_CUBLASLT);
}

static void decode_takes_the_fused_kernel(void **state) {
    (void)state;
    lt_moe_plan plan = lt_select_moe(h200, r1_eighth(LT_FP8, 1));
    assert_int_equal(plan.path, LT_MOE_SM90_FUSED);
    assert_int_equal(plan.fused.tile_m, 16);
    assert_int_equal(plan.fused.gate_up.k_splits, 8);
    assert_int_equal(plan.fused.gate_up.tile_n, 32);
    assert_int_equal(plan.fused.down.k_splits, 2);
    assert_int_equal(lt_select_moe(h200, r1_eighth(LT_FP8, 64)).fused.tile_m, 32);
    assert_int_equal(lt_select_moe(h200, v4_quarter(64)).fused.tile_m, 16);
    assert_int_equal(lt_select_moe(h200, v4_quarter(64)).fused.gate_up.depth, 2);
    assert_int_equal(lt_select_moe(h200, v4_quarter(64)).fused.shared_gate_up.depth, 1);
    assert_path(h200, r1_eighth(LT_FP8, 456), LT_MOE_SM90_FUSED);
    assert_path(h200, r1_eighth(LT_FP8, 457), LT_MOE_GROUPED_GEMM);
    assert_path(h200, r1_eighth(LT_BF16, 1), LT_MOE_GROUPED_GEMM);
    assert_path(a100, r1_eighth(LT_FP8, 1), LT_MOE_GROUPED_GEMM);
    assert_path(with(h200, LT_ACTIVATIONS_FP8), r1_eighth(LT_FP8, 1), LT_MOE_GROUPED_GEMM);

    /* Under --ep 8 a rank sees every token, and holds the experts of an eighth of the slots. */
    lt_moe_shape rank = {256, 7168, .experts = 32, .top_k = 8, .ep_size = 8, .routed = {LT_FP8, 32, .width = 2048}};
    assert_path(h200, rank, LT_MOE_SM90_FUSED);
    rank.ep_size = 0;
    assert_path(h200, rank, LT_MOE_GROUPED_GEMM);
}

static void other_cards_decode_4_bit_experts_as_gemvs(void **state) {
    (void)state;
    lt_moe_plan plan = lt_select_moe(a100, without_shared(v4_quarter(64)));
    assert_plan(plan.gate_up, (lt_gemm_plan){LT_GEMM_SM80_GEMV, LT_ACT_BF16, 8, 128, 1, 1, false});
    assert_plan(plan.down, (lt_gemm_plan){LT_GEMM_SM80_GEMV, LT_ACT_BF16, 8, 512, 1, 1, false});
    assert_int_equal(lt_select_moe(a100, without_shared(v4_quarter(4))).gate_up.tile_n, 64);
    assert_int_equal(lt_select_moe(a100, without_shared(v4_quarter(512))).down.kernel, LT_GEMM_SM80_MMA);
    assert_int_equal(lt_select_moe(a100, r1_eighth(LT_FP8, 64)).down.kernel, LT_GEMM_SM80_MMA);
}

static void prefill_takes_grouped_gemms(void **state) {
    (void)state;
    assert_path(h200, v4_quarter(8192), LT_MOE_SPLIT_SHARED);
    const struct {
        lt_gpu gpu;
        lt_moe_shape shape;
        lt_gemm_plan plan;
    } cases[] = {
        {h200, r1_eighth(LT_FP8, 713), {LT_GEMM_SM90_PERSISTENT, LT_ACT_BF16, 64, 256, 1, 1, false}},
        {h200, r1_eighth(LT_FP8, 714), {LT_GEMM_SM90_COOPERATIVE, LT_ACT_FP8_PER_BLOCK, 128, 256, 1, 1, false}},
        {h200, r1_eighth(LT_FP8, 8192), {LT_GEMM_SM90_COOPERATIVE, LT_ACT_FP8_PER_BLOCK, 128, 256, 1, 2, false}},
        {h200, r1_eighth(LT_NVFP4, 8192), {LT_GEMM_SM90_PERSISTENT, LT_ACT_BF16, 128, 256, 1, 1, false}},
        {h200, without_shared(v4_quarter(8192)), {LT_GEMM_SM90_W4A8, LT_ACT_FP8_PER_TOKEN, 128, 256, 1, 1, false}},
        {with(h200, LT_ACTIVATIONS_FP8),
         without_shared(v4_quarter(8192)),
         {LT_GEMM_SM90_PERSISTENT, LT_ACT_FP8_PER_BLOCK, 128, 256, 1, 1, false}},
        {a100, r1_eighth(LT_FP8, 8192), {LT_GEMM_SM80_MMA, LT_ACT_BF16, 64, 128, 1, 1, false}},
        {h200, r1_eighth(LT_BF16, 8192), {LT_GEMM_SM90_COOPERATIVE, LT_ACT_BF16, 128, 256, 1, 2, false}},
        /* W4A8 could run gate_up, but not a down matrix of one and a half tiles. */
        {h200,
         {8192, 384, 8, 2, .routed = {LT_MXFP4, 8, .width = 128}},
         {LT_GEMM_SM90_PERSISTENT, LT_ACT_BF16, 128, 256, 1, 1, false}},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        lt_moe_plan plan = lt_select_moe(cases[i].gpu, cases[i].shape);
        assert_int_equal(plan.path, LT_MOE_GROUPED_GEMM);
        assert_plan(plan.gate_up, cases[i].plan);
        assert_plan(plan.down, cases[i].plan);
    }
}

static void check_runnable(lt_gpu gpu, lt_gemm_shape s) {
    lt_gemm_plan plan = lt_select_gemm(gpu, s);
    bool portable =
        plan.kernel == LT_GEMM_SM80_MMA || plan.kernel == LT_GEMM_CUBLASLT || plan.kernel == LT_GEMM_DEQUANT;
    assert_true(gpu.sm90 || portable);
    assert_true(!gpu.sm90 || s.dtype != LT_NVFP4 || plan.kernel == LT_GEMM_SM90_PERSISTENT);
    assert_true(gpu.activations != LT_ACTIVATIONS_BF16 || plan.act_quant == LT_ACT_BF16);
    assert_true(plan.k_splits >= 1);
    if (plan.kernel == LT_GEMM_SM90_SPLITK) {
        int32_t steps = lt_splitk_steps(s.dtype, s.k);
        assert_in_range(plan.k_splits, LT_CEIL_DIV(steps, LT_SPLITK_MAX_STEPS), LT_MIN(steps, LT_SPLITK_MAX_SPLITS));
    }
    if (plan.kernel == LT_GEMM_SM90_PERSISTENT && plan.k_splits > 1)
        assert_true(sizeof(float) * plan.k_splits * s.m * s.n <= LT_PERSISTENT_PARTIAL_BYTES);
}

static void every_plan_is_within_its_kernels_limits(void **state) {
    (void)state;
    uint64_t dice = 0;
    for (int32_t i = 0; i < 50000; i++) {
        int32_t size[3];
        for (size_t j = 0; j < LT_COUNT(size); j++) {
            uint64_t bits = lt_mix64(++dice);
            size[j] = (int32_t)((bits >> 8) % (2U << bits % 13));
        }
        lt_gpu gpu = with(i % 3 ? h200 : a100, lt_mix64(++dice) % 4);
        check_runnable(gpu, dense(LT_BF16 + i % 4, size[0], 1 + 8 * size[1], 32 * (1 + size[2])));
        check_runnable(gpu, dense(LT_BF16 + i % 4, size[0], 8 * (1 + size[1]), 32 * (1 + size[2])));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_plans),
        cmocka_unit_test(cublaslt_is_passed_over_for_a_bias_or_after_refusing),
        cmocka_unit_test(two_gemms_of_one_input_share_a_plan),
        cmocka_unit_test(absorbed_projections_never_quantise),
        cmocka_unit_test(routers),
        cmocka_unit_test(fine_scales_stay_off_the_fp8_tensor_cores),
        cmocka_unit_test(decode_takes_the_fused_kernel),
        cmocka_unit_test(other_cards_decode_4_bit_experts_as_gemvs),
        cmocka_unit_test(prefill_takes_grouped_gemms),
        cmocka_unit_test(every_plan_is_within_its_kernels_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
