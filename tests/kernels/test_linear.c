/* The linear operation: plain, gated, biased and batched, in BF16 and block FP8. */
#include "tests/kernels/linear_case.h"

enum { MAX_ROWS = 1031, MANY_ROWS = 2650, MAX_COLS = 11008, MAX_GATED_ROWS = 22016, MAX_HEADS = 128 };

typedef kt_linear_shape shape;

/* The row counts end with 0. */
static void run(shape s, const int32_t *rows) {
    for (; *rows; rows++) {
        if (!s.fine)
            kt_linear_case(s, LT_BF16, *rows, 0, 0);
        if (!s.gated || s.outputs % (2 * LT_SCALE_BLOCK) == 0)
            kt_linear_case(s, LT_FP8, *rows, 0, 0);
    }
}

static const int32_t every_count[] = {1, 2, 3, 8, 9, 16, 17, 33, 64, 65, 129, 300, MAX_ROWS, 0};
static const int32_t some_counts[] = {1, 9, 33, 129, 0};

static void plain(void) {
    run((shape){.outputs = 256, .cols = 384}, every_count);
    run((shape){.outputs = 576, .cols = 96, .gap = 8}, every_count);
    run((shape){.outputs = 200, .cols = 576, .gap = 24}, some_counts);
    run((shape){.outputs = 72, .cols = 2320}, some_counts);
    run((shape){.outputs = 48, .cols = 16}, some_counts);
}

static void logits(void) {
    run((shape){.outputs = 1003, .cols = 128, .out_f32 = true}, every_count);
    run((shape){.outputs = 259, .cols = 576, .out_f32 = true, .gap = 8}, some_counts);
}

static void biased(void) {
    run((shape){.outputs = 320, .cols = 256, .bias = true, .gap = 16}, some_counts);
    run((shape){.outputs = 77, .cols = 96, .bias = true, .out_f32 = true}, some_counts);
}

static void gated(void) {
    run((shape){.outputs = 512, .cols = 256, .gated = true}, every_count);
    run((shape){.outputs = 768, .cols = 96, .gated = true, .gap = 8}, some_counts);
    run((shape){.outputs = 176, .cols = 576, .gated = true}, some_counts);
}

static void batched(void) {
    static const int32_t odd_counts[] = {1, 3, 17, 65, 131, 0};
    run((shape){.heads = 16, .outputs = 512, .cols = 128, .gap = 64}, odd_counts);
    run((shape){.heads = 16, .outputs = 128, .cols = 512}, odd_counts);
    run((shape){.heads = 3, .outputs = 96, .cols = 48, .gap = 32}, odd_counts);
    run((shape){.heads = 5, .outputs = 192, .cols = 192, .gap = 8}, odd_counts);
    run((shape){.heads = 16, .outputs = 512, .cols = 128, .gap = 64}, (const int32_t[]){301, 0});
    run((shape){.heads = MAX_HEADS, .outputs = 512, .cols = 128, .gap = 64}, (const int32_t[]){1, 67, 0});
    run((shape){.heads = MAX_HEADS, .outputs = 128, .cols = 512}, (const int32_t[]){5, 67, 0});
}

static void published_shapes(void) {
    run((shape){.outputs = 3648, .cols = 2048}, (const int32_t[]){1, 16, 64, MAX_ROWS, 0});
    run((shape){.outputs = 2048, .cols = MAX_COLS}, (const int32_t[]){1, 33, 129, 0});
    run((shape){.outputs = 2112, .cols = 7168}, (const int32_t[]){2, 17, 300, 0});
    run((shape){.outputs = MAX_GATED_ROWS, .cols = 2048, .gated = true}, (const int32_t[]){3, 65, 0});
}

/* On Hopper, the number of tiles decides how many blocks share each one's columns: here from seven down to two. */
static void uneven_splits(void) {
    static const int32_t tiles[] = {32, 36, 44, 60, 70, 100};
    for (size_t i = 0; i < LT_COUNT(tiles); i++)
        run((shape){.outputs = 128 * tiles[i] - 8, .cols = 2048 + 128}, (const int32_t[]){3, 16, 57, 0});
    run((shape){.outputs = 512, .cols = 6 * 128, .gated = true}, (const int32_t[]){1, 20, 64, 0});
    run((shape){.heads = 16, .outputs = 128, .cols = 512, .gap = 8}, (const int32_t[]){33, 49, 64, 0});
    run((shape){.heads = 16, .outputs = 512, .cols = 128, .gap = 64}, (const int32_t[]){33, 64, 0});
}

/* Steps of many streams. Hopper splits K for several tiles of tokens, and other cards give a warp 32 x 32 results. */
static void some_dozens_of_rows(void) {
    static const int32_t counts[] = {33, 100, 0};
    run((shape){.outputs = 1500, .cols = 1024 + 96, .bias = true, .out_f32 = true}, (const int32_t[]){33, 200, 0});
    run((shape){.outputs = 3072, .cols = 1024 + 96, .gap = 8}, counts);
    run((shape){.outputs = 3072, .cols = 1024, .gated = true}, counts);
    run((shape){.outputs = 3072, .cols = 1024 + 96, .gated = true, .fine = true}, counts);
    run((shape){.heads = 2, .outputs = 1024, .cols = 4096}, (const int32_t[]){64, 100, 300, 0});
}

/* Enough tiles of 128 x 256 to fill a Hopper card: an odd and an even number each way, with ragged edges. */
static void many_tiles(void) {
    run((shape){.outputs = 13 * 256 + 72, .cols = 384, .bias = true, .gap = 8}, (const int32_t[]){MAX_ROWS, 0});
    run((shape){.outputs = 31 * 256 - 8, .cols = 128, .bias = true}, (const int32_t[]){1000, 0});
    run((shape){.outputs = 14 * 256, .cols = 768, .gated = true, .gap = 8}, (const int32_t[]){MAX_ROWS, 0});
    run((shape){.outputs = 13 * 256 + 80, .cols = 192, .gated = true}, (const int32_t[]){MAX_ROWS, 0});
    run((shape){.outputs = 6 * 256, .cols = 256, .gated = true}, (const int32_t[]){MANY_ROWS, 0});
}

/* 32 x 32 scales. The published shapes are V4.1's, whole and as one rank of eight holds them. */
static void fine_scales(void) {
    static const int32_t counts[] = {1, 9, 17, 64, 150, 300, 0};
    run((shape){.outputs = 200, .cols = 480, .gap = 8, .fine = true}, counts);
    run((shape){.outputs = 512, .cols = 160, .gated = true, .fine = true}, counts);
    run((shape){.outputs = 77, .cols = 96, .bias = true, .out_f32 = true, .fine = true}, counts);
    run((shape){.heads = 3, .outputs = 96, .cols = 640, .gap = 32, .fine = true}, counts);
    run((shape){.outputs = 1792, .cols = 5120, .fine = true}, counts);
    run((shape){.outputs = 4096, .cols = 1280, .fine = true}, counts);
    run((shape){.outputs = 5120, .cols = 8192, .fine = true}, (const int32_t[]){6, 260, 0});
    run((shape){.outputs = 4608, .cols = 5120, .gated = true, .fine = true}, (const int32_t[]){6, 200, 260, 0});
    run((shape){.heads = 2, .outputs = 1024, .cols = 4096, .fine = true}, (const int32_t[]){6, 64, 260, 0});
}

/* Five rows padded to eight, and one bad row among many. */
static void rows_stay_apart(void) {
    static const shape shapes[] = {
        {.outputs = 256, .cols = 384},
        {.outputs = 512, .cols = 256, .gated = true},
        {.heads = 4, .outputs = 128, .cols = 512},
    };
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        for (lt_dtype dtype = LT_BF16; dtype <= LT_FP8; dtype++) {
            kt_linear_case(shapes[i], dtype, 8, 5, 3);
            kt_linear_case(shapes[i], dtype, 130, 70, 1);
        }
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MANY_ROWS,
                            .matrix_cols = MAX_COLS,
                            .gated_rows = MAX_GATED_ROWS,
                            .heads = MAX_HEADS,
                            .value_dim = 512});
    const struct CMUnitTest tests[] = {
        KT_TESTS(plain),
        KT_TESTS(logits),
        KT_TESTS(biased),
        KT_TESTS(gated),
        KT_TESTS(batched),
        KT_TESTS(published_shapes),
        KT_TESTS(uneven_splits),
        KT_TESTS(rows_stay_apart),
        KT_TESTS(many_tiles),
        KT_TESTS(fine_scales),
        KT_TESTS(some_dozens_of_rows),
    };
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
