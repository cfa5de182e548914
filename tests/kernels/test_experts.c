/* The experts' grouped GEMMs and the fused MoE kernel, given a routing. */
#include "tests/kernels/experts_case.h"

enum { MAX_ROWS = 1500, MAX_EXPERTS = 385, MAX_TOP_K = 9 };

typedef kt_experts_shape shape;

static void run(shape s, int32_t rows) {
    kt_experts_case(s, rows, rows, -1);
}

static const shape tiny[] = {
    {LT_FP8, 256, 128, .routed = 16, .chosen = 3, .shared = 1},
    {LT_BF16, 96, 32, .routed = 8, .chosen = 2, .shared = 2},
    {LT_MXFP4, 256, 128, .routed = 16, .chosen = 3, .shared = 1},
};

static void row_counts(void) {
    static const int32_t rows[] = {1, 2, 3, 8, 17, 64, 65, 129, 300, MAX_ROWS};
    for (size_t i = 0; i < LT_COUNT(tiny); i++)
        for (size_t j = 0; j < LT_COUNT(rows); j++)
            run(tiny[i], rows[j]);
}

static void other_shapes(void) {
    static const shape shapes[] = {
        {LT_FP8, 128, 128, .routed = 256, .chosen = 8, .shared = 1},
        {LT_FP8, 192, 256, .routed = 4, .chosen = 2},
        {LT_BF16, 256, 176, .routed = 5, .chosen = 1},
        {LT_MXFP4, 160, 128, .routed = 4, .chosen = 2},
    };
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        run(shapes[i], 4);
        kt_experts_case(shapes[i], 131, 160, -1);
    }
}

static void uneven_load(void) {
    for (size_t i = 0; i < LT_COUNT(tiny); i++) {
        shape s = tiny[i];
        s.skewed = true;
        run(s, 33);
        run(s, 64);
        run(s, 700);
    }
}

/* Experts of every size at which a tile or an instruction changes, side by side. */
static void every_count(void) {
    static const int32_t counts[] = {0, 1, 15, 16, 17, 33, 49, 64, 65, 81, 96, 128, 129, 256, 0, 257};
    int32_t rows = 0;
    for (size_t i = 0; i < LT_COUNT(counts); i++)
        rows += counts[i];
    for (lt_dtype dtype = LT_BF16; dtype <= LT_MXFP4; dtype++) {
        run((shape){dtype, 256, 128, .routed = LT_COUNT(counts), .chosen = 1, .counts = counts}, rows);
        run((shape){dtype, 160, 128, .routed = LT_COUNT(counts), .chosen = 1, .counts = counts}, rows);
        run((shape){dtype, 1280, 384, .routed = LT_COUNT(counts), .chosen = 1, .counts = counts}, rows);
    }
}

static void published_widths(void) {
    shape s = {LT_FP8, 2048, 1408, .routed = 10, .chosen = 6, .shared = 2};
    run(s, 1);
    run(s, 16);
    run(s, 64);
    s = (shape){LT_FP8, 2048, 1408, .routed = 6, .chosen = 2, .shared = 1};
    run(s, 200);
    s.skewed = true;
    run(s, MAX_ROWS);
    s = (shape){LT_BF16, 2048, 1408, .routed = 4, .chosen = 2, .shared = 1};
    run(s, 3);
    run(s, 300);
}

/* As in a decode step of many streams: the shared experts, and one routed one if skewed, get every row. */
static void few_rows_each_but_busy_shared_experts(void) {
    static const int32_t rows[] = {17, 25, 32, 33, 64, 105};
    for (lt_dtype dtype = LT_FP8; dtype <= LT_NVFP4; dtype++)
        for (size_t i = 0; i < LT_COUNT(rows); i++)
            run((shape){dtype, 1152, 384, .routed = 64, .chosen = 6, .shared = 2, .skewed = i % 2}, rows[i]);
}

/* Enough of them for the portable kernels' taller tiles, and for the GEMV that takes 4-bit ones in whole blocks. */
static void many_experts_with_few_rows(void) {
    for (lt_dtype dtype = LT_BF16; dtype <= LT_MXFP4; dtype++)
        for (int32_t rows = 64; rows <= 320; rows *= 5)
            run((shape){dtype, 1024, 512, .routed = 256, .chosen = 6}, rows);
    run((shape){LT_FP8, 1024, 512, .routed = 256, .chosen = 6, .skewed = true, .fine = true}, 64);
    for (lt_dtype dtype = LT_NVFP4; dtype <= LT_MXFP4; dtype++) {
        run((shape){dtype, 2176, 384, .routed = 32, .chosen = 4, .skewed = true}, 12);
        run((shape){dtype, 1056, 128, .routed = 256, .chosen = 6}, 64);
    }
}

/* On Hopper each block takes many tiles: alone and in clusters, and in turn or by tickets. */
static void many_tiles(void) {
    shape s = {LT_FP8, 1152, 1024, .routed = 24, .chosen = 3, .shared = 1};
    run(s, 400);
    s.skewed = true;
    run(s, MAX_ROWS);
    run((shape){LT_BF16, 3200, 512, .routed = 9, .chosen = 7}, MAX_ROWS);
}

static void shared_experts_apart(void) {
    static const shape shapes[] = {
        {LT_MXFP4, 256, 128, .routed = 12, .chosen = 2, .shared = 1, .shared_dtype = LT_FP8, .shared_width = 128},
        {LT_NVFP4, 384, 128, .routed = 12, .chosen = 2, .shared = 2, .shared_dtype = LT_FP8, .shared_width = 256},
        {LT_NVFP4, 256, 256, .routed = 12, .chosen = 2, .shared = 1, .shared_dtype = LT_BF16, .shared_width = 48},
    };
    static const int32_t rows[] = {1, 7, 35, 140};
    for (size_t i = 0; i < LT_COUNT(shapes); i++)
        for (size_t j = 0; j < LT_COUNT(rows); j++)
            run(shapes[i], rows[j]);
}

/* V4-Flash and V4-Pro, whole and as one rank of eight holds them. */
static void v4_widths(void) {
    shape s = {
        LT_MXFP4, 4096, 2048, .routed = 4, .chosen = 2, .shared = 1, .shared_dtype = LT_FP8, .shared_width = 2048};
    run(s, 1);
    run(s, 70);
    s.hidden = 7168, s.width = s.shared_width = 3072, s.routed = 2;
    run(s, 4);
    s.width = s.shared_width = 384, s.routed = 9;
    run(s, 2);
    run(s, 200);
    s.hidden = 1024, s.width = s.shared_width = 256, s.routed = 384, s.chosen = 6;
    run(s, 1);
    run(s, 256);
}

/* V4.1 has FP4 experts beside a shared one with fine scales. One rank of eight or of four holds a padded width. */
static void v41_widths(void) {
    static const int32_t sizes[][2] = {{256, 96}, {384, 160}, {5120, 288}, {5120, 576}, {5120, 2304}};
    static const int32_t rows[] = {1, 6, 24, 64, 300};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        int32_t width = LT_ROUND_UP(sizes[i][1], LT_SCALE_BLOCK);
        shape s = {LT_MXFP4,
                   sizes[i][0],
                   width,
                   .routed = width > 1000 ? 3 : 16,
                   .chosen = 2,
                   .shared = 1,
                   .shared_dtype = LT_FP8,
                   .shared_width = width,
                   .fine = true,
                   .unpadded = sizes[i][1]};
        for (size_t j = 0; j<LT_COUNT(rows); j += width> 1000 ? 4 : 1)
            run(s, rows[j]);
    }
    shape many = {
        LT_MXFP4,    1024, 256, .routed = 384, .chosen = 6, .shared = 1, .shared_dtype = LT_FP8, .shared_width = 256,
        .fine = true};
    run(many, 64);
    for (size_t j = 0; j < LT_COUNT(rows); j++)
        run((shape){LT_FP8, 224, 128, .routed = 6, .chosen = 2, .shared = 1, .fine = true}, rows[j]);
}

/* Five rows padded to eight, and one bad row among many. */
static void rows_stay_apart(void) {
    for (size_t i = 0; i < LT_COUNT(tiny); i++) {
        kt_experts_case(tiny[i], 5, 8, 7);
        kt_experts_case(tiny[i], 6, 6, 2);
        kt_experts_case(tiny[i], 150, 160, 70);
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS,
                            .experts = MAX_EXPERTS,
                            .top_k = MAX_TOP_K,
                            .hidden_dim = KT_MAX_HIDDEN,
                            .expert_dim = KT_MAX_WIDTH});
    const struct CMUnitTest tests[] = {
        KT_TESTS(row_counts),           KT_TESTS(other_shapes),
        KT_TESTS(uneven_load),          KT_TESTS(published_widths),
        KT_TESTS(rows_stay_apart),      KT_TESTS(few_rows_each_but_busy_shared_experts),
        KT_TESTS(shared_experts_apart), KT_TESTS(v4_widths),
        KT_TESTS(every_count),          KT_TESTS(many_experts_with_few_rows),
        KT_TESTS(v41_widths),           KT_TESTS(many_tiles),
    };
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
