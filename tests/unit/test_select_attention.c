/* The attention kernel and tiling that each deployed shape gets. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/select/attention.h"

static const lt_gpu hopper = {.sm90 = true, .multiprocessors = 132}, ampere = {.multiprocessors = 108};
static const lt_attention_shape llama = {LT_GQA, LT_FP8, 32, 8, 128, .may_expand = true};
static const lt_attention_shape r1_rank = {LT_MLA, LT_FP8, 16, 1, 512, 64, .may_expand = true};

static lt_attention_plan plan_for(lt_gpu gpu, lt_attention_shape shape, int32_t rows, int32_t position) {
    shape.batch_rows = shape.sequence_rows = rows;
    shape.position = position;
    return lt_select_attention(gpu, shape);
}

static void gqa_takes_the_kernel_for_its_rows(void **state) {
    (void)state;
    assert_int_equal(plan_for(hopper, llama, 1, 30000).kernel, LT_ATTENTION_SM90_GQA_DECODE);
    assert_int_equal(plan_for(hopper, llama, 40, 30000).kernel, LT_ATTENTION_SM80_PAGED);
    assert_int_equal(plan_for(hopper, llama, 200, 0).kernel, LT_ATTENTION_SM80_PAGED);
    assert_int_equal(plan_for(hopper, llama, 200, 30000).kernel, LT_ATTENTION_SM90_PREFILL);
    assert_int_equal(plan_for(hopper, llama, 1024, 0).kernel, LT_ATTENTION_SM90_PREFILL);
}

static void every_distills_heads_are_tuned(void **state) {
    (void)state;
    static const int32_t models[][3] = {{9, 3, 64},   {12, 2, 128}, {28, 4, 128}, {32, 8, 128},
                                        {40, 8, 128}, {64, 8, 128}, {8, 1, 128}};
    for (size_t i = 0; i < LT_COUNT(models); i++) {
        lt_attention_shape shape = {LT_GQA, LT_FP8, models[i][0], models[i][1], models[i][2], .may_expand = true};
        lt_attention_plan plan = plan_for(hopper, shape, 1, 100);
        assert_int_equal(plan.kernel, LT_ATTENTION_SM90_GQA_DECODE);
        assert_int_equal(plan.tiling.lanes, shape.kv_heads);
        assert_in_range(plan.tiling.parts, 1, hopper.multiprocessors);
        assert_in_range(plan.tiling.lanes * plan.tiling.parts, hopper.multiprocessors, 2 * hopper.multiprocessors);
        assert_int_equal(plan_for(hopper, shape, 2048, 0).kernel, LT_ATTENTION_SM90_PREFILL);
    }
}

static void mla_expands_long_chunks_unless_sparse_attention_is_cheaper(void **state) {
    (void)state;
    assert_int_equal(plan_for(hopper, r1_rank, 1023, 9000).kernel, LT_ATTENTION_SM90_ABSORBED);
    assert_int_equal(plan_for(hopper, r1_rank, 1024, 9000).kernel, LT_ATTENTION_SM90_PREFILL);
    lt_attention_shape sparse = r1_rank, in_a_graph = r1_rank, v4 = r1_rank;
    sparse.top_k = 2048;
    in_a_graph.may_expand = false;
    v4.kind = LT_MQA_WINDOWED;
    assert_int_equal(plan_for(hopper, sparse, 8192, 8192).kernel, LT_ATTENTION_SM90_PREFILL);
    assert_int_equal(plan_for(hopper, sparse, 8192, 16384).kernel, LT_ATTENTION_SM90_ABSORBED);
    assert_int_equal(plan_for(hopper, in_a_graph, 8192, 0).kernel, LT_ATTENTION_SM90_ABSORBED);
    assert_int_equal(plan_for(hopper, v4, 8192, 0).kernel, LT_ATTENTION_SM80_SPARSE_PREFILL);
    assert_int_equal(plan_for(hopper, v4, 256, 0).kernel, LT_ATTENTION_SM90_ABSORBED);
    assert_true(plan_for(hopper, v4, 1, 0).is_small_batch);
    assert_int_equal(plan_for(hopper, v4, 8192, 0).tiling.unit_tokens, 4);
    lt_attention_shape drafts = in_a_graph;
    drafts.top_k = 0;
    assert_false(plan_for(hopper, drafts, 4, 0).is_small_batch);
    drafts.is_short = true;
    assert_true(plan_for(hopper, drafts, 4, 0).is_small_batch);
    v4.heads = 64;
    assert_int_equal(plan_for(hopper, v4, 8192, 0).kernel, LT_ATTENTION_SM90_ABSORBED);
    assert_false(plan_for(hopper, v4, 1, 0).rounds_queries);
}

static void absorbed_tiles_follow_the_rows_and_heads(void **state) {
    (void)state;
    lt_attention_shape whole = r1_rank;
    whole.heads = 128;
    assert_memory_equal(&(lt_kv_tiling[]){plan_for(hopper, r1_rank, 1, 99).tiling}, (&(lt_kv_tiling){16, 1, 1, 132}),
                        sizeof(lt_kv_tiling));
    assert_int_equal(plan_for(hopper, r1_rank, 4, 99).tiling.unit_tokens, 4);
    assert_int_equal(plan_for(hopper, whole, 1, 99).tiling.lanes, 2);
    assert_int_equal(plan_for(hopper, whole, 1, 99).tiling.parts, 66);
}

static void other_cards_and_sizes_take_the_portable_kernel(void **state) {
    (void)state;
    lt_attention_shape odd_heads = llama, wide_group = llama, bf16_latents = r1_rank;
    odd_heads.value_dim = 80;
    wide_group.kv_heads = 2;
    bf16_latents.dtype = LT_BF16;
    for (int32_t rows = 1; rows <= 8192; rows *= 2) {
        assert_int_equal(plan_for(ampere, llama, rows, 0).kernel, LT_ATTENTION_SM80_PAGED);
        assert_int_equal(plan_for(ampere, r1_rank, rows, 0).kernel,
                         rows < 512 ? LT_ATTENTION_SM80_PAGED : LT_ATTENTION_SM80_SPARSE_PREFILL);
        assert_int_equal(plan_for(hopper, odd_heads, rows, 0).kernel, LT_ATTENTION_SM80_PAGED);
        assert_int_equal(plan_for(hopper, bf16_latents, rows, 0).kernel, LT_ATTENTION_SM80_PAGED);
    }
    assert_int_equal(plan_for(hopper, wide_group, 1, 0).kernel, LT_ATTENTION_SM80_PAGED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gqa_takes_the_kernel_for_its_rows),
        cmocka_unit_test(every_distills_heads_are_tuned),
        cmocka_unit_test(mla_expands_long_chunks_unless_sparse_attention_is_cheaper),
        cmocka_unit_test(absorbed_tiles_follow_the_rows_and_heads),
        cmocka_unit_test(other_cards_and_sizes_take_the_portable_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
