/* CPU ranks as threads: their collectives, what the loss of one does to the others, and how a model is divided. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "model/parallel/fit.h"
#include "tests/unit/config_folder.h"
#include "tests/unit/thread_ranks.h"

#include <cmocka.h>

#define GIB ((uint64_t)1 << 30)

/* More than a socket buffers, so that a sender has to wait. */
enum { RANKS = 8, WIDTH = 20000, ROWS = RANKS * (RANKS - 1) / 2 };

static void open_ranks(thread_rank ranks[RANKS]) {
    assert_int_equal(thread_ranks_open(ranks, RANKS, lt_cpu_open, (lt_backend_options){0}), 0);
}

static void fill(float *values, size_t count, int32_t factor) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(i % 1009 * (size_t)factor);
}

static bool holds(const float *values, size_t first, size_t count, int32_t factor) {
    bool equal = true;
    for (size_t i = 0; i < count; i++)
        equal &= values[i] == (float)((first + i) % 1009 * (size_t)factor);
    return equal;
}

/* Rank r has r rows, so rank 0 has none. The factors of all ranks add up to ROWS. */
static void run_collectives(thread_rank *r) {
    lt_group *group = r->group;
    const lt_collectives *calls = group->collectives;
    const lt_rank_rows rows = {{0, 1, 2, 3, 4, 5, 6, 7}};
    size_t all = (size_t)ROWS * WIDTH, first = (size_t)lt_rows_before(&rows, group->rank) * WIDTH;
    size_t own = (size_t)group->rank * WIDTH;
    float *values = malloc(2 * sizeof *values * all);
    if (!values)
        return;
    const lt_spread_rows spread = {.data = values, .rows = rows, .row_bytes = sizeof *values * WIDTH, .overlaps = true};
    fill(values, all, group->rank);
    calls->all_reduce(group, values, all, false);
    r->is_right = holds(values, 0, all, ROWS);

    fill(values, all, group->rank + 1);
    calls->broadcast(group, values, sizeof *values * all);
    r->is_right &= holds(values, 0, all, 1);

    for (int32_t merging = 0; merging < 2; merging++) {
        memset(values, 0, sizeof *values * first);
        memset(values + first + own, 0, sizeof *values * (all - first - own));
        if (merging) {
            calls->all_reduce(group, values, all, true);
        } else {
            calls->await(group, calls->all_gather(group, &spread));
        }
        r->is_right &= holds(values, 0, all, 1);
    }

    fill(values, all, group->rank);
    calls->await(group, calls->reduce_scatter(group, &spread, values + all));
    r->is_right &= holds(values + all, first, own, ROWS);
    free(values);
}

static void every_rank_gets_every_result(void **state) {
    (void)state;
    thread_rank ranks[RANKS];
    open_ranks(ranks);
    thread_ranks_start(ranks, RANKS, run_collectives, -1);
    thread_ranks_join(ranks, RANKS);
    for (int32_t i = 0; i < RANKS; i++) {
        assert_int_equal(ranks[i].status, 0);
        assert_true(ranks[i].is_right);
    }
    thread_ranks_close(ranks, RANKS);
}

static void a_rank_that_ends_fails_all_others(void **state) {
    (void)state;
    for (int32_t lost = 0; lost < RANKS; lost += 5) {
        thread_rank ranks[RANKS];
        open_ranks(ranks);
        thread_ranks_start(ranks, RANKS, run_collectives, lost);
        lt_group_close(ranks[lost].group);
        ranks[lost].group = NULL;
        thread_ranks_join(ranks, RANKS);
        for (int32_t i = 0; i < RANKS; i++)
            assert_int_equal(ranks[i].status, i == lost ? 0 : -ECONNRESET);
        assert_string_equal(ranks[lost ? 0 : 3].error.message,
                            lost ? "rank 0 has lost rank 5" : "rank 3 has lost rank 0");
        thread_ranks_close(ranks, RANKS);
    }
}

static void an_abort_ends_the_wait_for_a_stalled_rank(void **state) {
    (void)state;
    thread_rank ranks[RANKS];
    open_ranks(ranks);
    thread_ranks_start(ranks, RANKS, run_collectives, 3);
    lt_group_abort(ranks[0].group);
    thread_ranks_join(ranks, RANKS);
    for (int32_t i = 0; i < RANKS; i++)
        assert_int_equal(ranks[i].status, i == 3 ? 0 : i ? -ECONNRESET : -ECONNABORTED);
    thread_ranks_close(ranks, RANKS);
}

/* ---- Shares and layouts ---- */

static void check_widths(lt_model_config *config, lt_dtype dtype, int32_t ranks) {
    int32_t end = 0, widest = 0;
    for (int32_t i = 0; i < ranks; i++) {
        lt_shard_spec share = {.layout = {ranks, .dp_attention = true}, .rank = i};
        lt_shard_divide(&share, config, &(lt_tensor){.dtype = dtype}, 1);
        lt_part part = share.expert_width;
        int32_t start = part.first % LT_SCALE_BLOCK;
        assert_int_equal(part.first, end);
        assert_int_equal(part.count % lt_fp4_group(dtype), 0);
        assert_true(dtype == LT_BF16 || start == 0 || start + part.count <= LT_SCALE_BLOCK);
        end += part.count;
        widest = LT_MAX(widest, part.count);
    }
    assert_int_equal(end, config->moe_intermediate_size);
    assert_true(widest <= LT_ROUND_UP(LT_CEIL_DIV(end, ranks), dtype == LT_BF16 ? 16 : LT_SCALE_BLOCK));
}

static void parts_cover_a_width_and_keep_its_scales(void **state) {
    (void)state;
    lt_model_config config = {.n_routed_experts = 8, .scale_block = LT_SCALE_BLOCK};
    for (config.moe_intermediate_size = 32; config.moe_intermediate_size <= 3072; config.moe_intermediate_size += 32)
        for (lt_dtype dtype = LT_BF16; dtype <= LT_MXFP4; dtype++)
            for (int32_t ranks = 2; ranks <= 17; ranks++)
                check_widths(&config, dtype, ranks);
}

static void assert_choice(const char *changes, int32_t ranks, uint64_t bytes, int status, const char *words) {
    lt_runner_options options = {
        .model_dir = config_folder(config_v2_lite, changes), .kv_dtype = LT_FP8, .synthetic_weights = true};
    lt_layout layout = {0};
    lt_error error;
    assert_int_equal(lt_layout_choose(&options, ranks, bytes, &layout, &error), status);
    if (status)
        assert_non_null(strstr(error.message, words));
    else
        assert_string_equal(lt_name_of_layout(layout).text, words);
}

static void the_choice_is_a_layout_that_works_and_fits(void **state) {
    (void)state;
    assert_choice("", 2, 23 * GIB, 0, "--tp 2");
    assert_choice("", 3, 23 * GIB, 0, "--tp 3 --ep 3 --dp-attention");
    assert_choice("", 2, 16 * GIB, -ENOMEM, "does not fit on 2 GPUs with 16.00 GiB free on each");
    /* The experts are 11 blocks wide, so some ranks would get two of each. */
    assert_choice("'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [128, 128]}", 8,
                  8 * GIB + GIB / 4, 0, "--tp 8 --ep 8");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_gets_every_result),
        cmocka_unit_test(a_rank_that_ends_fails_all_others),
        cmocka_unit_test(an_abort_ends_the_wait_for_a_stalled_rank),
        cmocka_unit_test(parts_cover_a_width_and_keep_its_scales),
        cmocka_unit_test(the_choice_is_a_layout_that_works_and_fits),
    };
    return cmocka_run_group_tests(tests, NULL, config_folder_remove);
}
