/* Latent attention over the whole cache. */
#include "tests/kernels/mla_case.h"

static void run_attention(kt_mla_shape s, const kt_batch_shape *batch) {
    kt_mla_attend(s, 0, batch);
}

static void run_every_batch(kt_mla_shape s) {
    for (const kt_batch_shape *batch = kt_attention_batches; batch->name; batch++)
        run_attention(s, batch);
}

static void published_sizes(void) {
    run_every_batch((kt_mla_shape){LT_FP8, 512, 64, .heads = 16});
    run_every_batch((kt_mla_shape){LT_BF16, 512, 64, .heads = 16});
    run_attention((kt_mla_shape){LT_FP8, 512, 64, .heads = 16},
                  &(kt_batch_shape){"very-long", .runs = {{1, 2, 20000}}});
    run_attention((kt_mla_shape){LT_FP8, 512, 64, .heads = 16},
                  &(kt_batch_shape){"full-batch", .runs = {{48, 1, 300, 1200}}});
}

/* Beside an attention sink, each of a long context's other tokens has a probability of some millionths. Times the scale
 * of a tiny latent, that must not underflow on its way into the tensor cores. */
static void tiny_latents_with_a_sink(void) {
    run_attention((kt_mla_shape){LT_FP8, 512, 64, 16, .latent_size = 5e-4F},
                  &(kt_batch_shape){"sink at 131,072", .runs = {{1, 32, 131072}}, .scores = KT_SINK});
    run_attention((kt_mla_shape){LT_FP8, 512, 64, 16, .latent_size = 1e-5F},
                  &(kt_batch_shape){"sinks in whole sequences", .runs = {{2, 1, 500, 500}}, .scores = KT_SINK});
}

static void head_counts(void) {
    static const kt_batch_shape batches[] = {
        {"decodes", .runs = {{1, 1, 1}, {1, 1, 64}, {1, 1, 65}, {1, 1, 1100}}, .padding_rows = 4,
         .padding_sequences = 4},
        {"one-to-four-tokens", .runs = {{1, 4, 66}, {1, 3, 3}, {1, 1, 300}, {1, 2, 129}}},
        {"short-drafts", .runs = {{1, 4, 66}, {1, 3, 1300}}, .padding_rows = 1, .is_short = true},
        {"chunk-and-decodes", .runs = {{1, 1, 200}, {1, 45, 150}, {1, 1, 63}}, .padding_rows = 1},
        {"growing", .runs = {{1, 2, 4100}}, .scores = KT_GROWING},
        {"junk", .runs = {{6, 1, 1, 200}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
    };
    static const int32_t heads[] = {4, 16, 20, 32, 64, MAX_HEADS};
    for (size_t i = 0; i < LT_COUNT(heads); i++)
        for (size_t j = 0; j < LT_COUNT(batches); j++)
            run_attention((kt_mla_shape){LT_FP8, 512, 64, .heads = heads[i]}, &batches[j]);
    run_attention((kt_mla_shape){LT_FP8, 512, 64, .heads = MAX_HEADS},
                  &(kt_batch_shape){"many", .runs = {{70, 1, 1, 400}}});
    run_attention((kt_mla_shape){LT_BF16, 512, 64, .heads = 20}, &batches[3]);
    run_attention((kt_mla_shape){LT_BF16, 512, 64, .heads = MAX_HEADS}, &batches[1]);
}

static void small_sizes(void) {
    run_every_batch((kt_mla_shape){LT_FP8, 96, 32, .heads = 3});
    run_every_batch((kt_mla_shape){LT_BF16, 64, 32, .heads = 4});
    run_every_batch((kt_mla_shape){LT_F32, 48, 16, .heads = 2});
}

int main(int argc, char **argv) {
    kt_start(argc, argv, kt_attention_limits(MAX_HEADS, MAX_LATENT));
    const struct CMUnitTest tests[] = {KT_TESTS(small_sizes), KT_TESTS(published_sizes), KT_TESTS(head_counts),
                                       KT_TESTS(tiny_latents_with_a_sink)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
