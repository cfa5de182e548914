/* Latent attention over chosen rows. */
#include "tests/kernels/mla_case.h"

static void sparse(void) {
    static const kt_batch_shape real[] = {
        {"edge", .runs = {{1, 1, 2047}, {1, 1, 2048}, {1, 1, 2049}, {1, 4, 2050}}, .padding_rows = 1,
         .padding_sequences = 4},
        {"longest", .runs = {{1, 1, 131072}}},
        {"drafts", .runs = {{1, 2, 5000}}},
        {"chunk", .runs = {{1, 1, 70}, {1, 9, 2052}, {3, 1, 3000, 3000}}},
    };
    for (size_t i = 0; i < LT_COUNT(real); i++)
        kt_mla_attend((kt_mla_shape){LT_FP8, 512, 64, .heads = MAX_HEADS}, 2048, &real[i]);
    kt_mla_attend((kt_mla_shape){LT_BF16, 512, 64, .heads = MAX_HEADS}, 2048, &real[2]);

    static const kt_batch_shape batches[] = {
        {"prefill", .runs = {{1, 131, 131}}},
        {"chunks-and-decodes", .runs = {{4, 1, 1, 300}, {1, 37, 230}, {1, 3, 101}}, .padding_rows = 3,
         .padding_sequences = 2},
        {"growing", .runs = {{1, 2, 900}}, .scores = KT_GROWING},
        {"junk", .runs = {{6, 1, 90, 200}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
    };
    for (size_t i = 0; i < LT_COUNT(batches); i++) {
        kt_mla_attend((kt_mla_shape){LT_FP8, 512, 64, .heads = 16}, 100, &batches[i]);
        kt_mla_attend((kt_mla_shape){LT_FP8, 96, 32, .heads = 3}, 16, &batches[i]);
        kt_mla_attend((kt_mla_shape){LT_BF16, 64, 32, .heads = 52}, 64, &batches[i]);
        kt_mla_attend((kt_mla_shape){LT_F32, 48, 16, .heads = 2}, 70, &batches[i]);
    }
    kt_mla_attend((kt_mla_shape){LT_FP8, 512, 64, .heads = 4}, 16, &batches[0]);
    kt_mla_attend((kt_mla_shape){LT_FP8, 512, 64, .heads = 72}, 200, &batches[2]);
    kt_mla_attend((kt_mla_shape){LT_FP8, 512, 64, .heads = MAX_HEADS}, 448,
                  &(kt_batch_shape){"many", .runs = {{75, 1, 300, 500}}});
}

/* Enough rows for every token to have blocks of its own. */
static void long_chunks(void) {
    static const kt_batch_shape batches[] = {
        {"long-chunks", .runs = {{3, 1, 1, 900}, {1, 300, 300}, {1, 310, 700}}, .padding_rows = 3,
         .padding_sequences = 2},
        {"long-growing", .runs = {{1, 600, 900}}, .scores = KT_GROWING},
        {"long-junk", .runs = {{4, 150, 150, 400}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
    };
    for (size_t i = 0; i < LT_COUNT(batches); i++)
        kt_mla_attend((kt_mla_shape){LT_FP8, 512, 64, .heads = i == 2 ? 8 : 16}, 200, &batches[i]);
    kt_mla_attend((kt_mla_shape){LT_FP8, 512, 64, .heads = 20}, 0, &batches[0]);
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(MAX_HEADS, MAX_LATENT));
    const struct CMUnitTest tests[] = {KT_TESTS(sparse), KT_TESTS(long_chunks)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
