/* When the weight-streaming GEMV runs, and its tiles. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/select/gemv.h"

static const lt_gpu h200 = {.sm90 = true, .multiprocessors = 132};

static lt_gemm_shape dense(lt_dtype dtype, int32_t m, int32_t n, int32_t k) {
    return (lt_gemm_shape){.dtype = dtype, .m = m, .n = n, .k = k, .matrices = 1};
}

static lt_gemv_tiling tiling_of(lt_gemm_shape shape) {
    lt_gemm_shape operands[2] = {shape, shape};
    lt_gemv_tiling tilings[2];
    operands[1].matrices = 0;
    lt_select_gemv_tilings(h200, operands, 0, tilings);
    return tilings[0];
}

static void four_tokens_take_it_on_hopper_unless_activations_must_be_rounded(void **state) {
    (void)state;
    lt_gpu rounding = h200;
    rounding.activations = LT_ACTIVATIONS_FP8;
    assert_true(lt_gemv_applies(h200, dense(LT_FP8, 1, 2112, 7168)));
    assert_true(lt_gemv_applies(h200, dense(LT_FP8, 4, 2112, 7168)));
    assert_false(lt_gemv_applies(h200, dense(LT_FP8, 5, 2112, 7168)));
    assert_false(lt_gemv_applies(h200, dense(LT_FP8, 1, 2112, 7168 + 64)));
    assert_false(lt_gemv_applies(rounding, dense(LT_FP8, 1, 2112, 7168)));
    assert_false(lt_gemv_applies((lt_gpu){.multiprocessors = 108}, dense(LT_FP8, 1, 2112, 7168)));
}

static void experts_take_it_for_four_tokens_or_in_bf16(void **state) {
    (void)state;
    lt_moe_shape v2_lite = {
        .tokens = 4, .hidden = 2048, .experts = 66, .top_k = 8, .routed = {LT_FP8, .count = 66, .width = 1408}};
    assert_true(lt_gemv_takes_experts(h200, v2_lite));
    v2_lite.tokens = 5;
    assert_false(lt_gemv_takes_experts(h200, v2_lite));
    v2_lite.routed.dtype = LT_BF16;
    assert_true(lt_gemv_takes_experts(h200, v2_lite));
    v2_lite.ep_size = 2;
    assert_false(lt_gemv_takes_experts(h200, v2_lite));
}

static void r1s_projections_fill_the_card_in_one_wave(void **state) {
    (void)state;
    assert_int_equal(tiling_of(dense(LT_FP8, 1, 2112, 7168)).tiles, 132);
    assert_int_equal(tiling_of(dense(LT_FP8, 1, 7168, 2048)).tiles, 128);
}

static void every_tiling_is_one_that_the_kernel_can_run(void **state) {
    (void)state;
    for (int32_t n = 8; n < 20000; n += n / 7 + 8 - n / 7 % 8) {
        for (int32_t variant = 0; variant < 8; variant++) {
            lt_gemm_shape s = dense((lt_dtype)(LT_BF16 + variant / 2), 1, n, 128 * (1 + n % 57));
            s.gated = variant % 2;
            lt_gemv_tiling t = tiling_of(s);
            assert_true(t.tile_n % 8 == 0 && t.tile_n << s.gated <= 16 * t.warps_n && t.warps_n <= 4);
            assert_true(!lt_is_4bit(s.dtype) || LT_SCALE_BLOCK % t.tile_n == 0);
            assert_in_range(t.tiles * t.tile_n, n >> s.gated, (n >> s.gated) + t.tile_n - 1);
            assert_in_range(2 * t.warps_n * t.stage_blocks, 2, 32); /* a lane fetches each scale */
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(four_tokens_take_it_on_hopper_unless_activations_must_be_rounded),
        cmocka_unit_test(experts_take_it_for_four_tokens_or_in_bf16),
        cmocka_unit_test(r1s_projections_fill_the_card_in_one_wave),
        cmocka_unit_test(every_tiling_is_one_that_the_kernel_can_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
