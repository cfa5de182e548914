/* config.json: YaRN's published values, defaults, and what is refused. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "base/integer.h"
#include "model/arch/registry.h"
#include "tests/unit/config_folder.h"

#include <cmocka.h>

static lt_model_config read_config(const char *base, const char *changes) {
    lt_model_config config = {0};
    lt_error error;
    if (lt_model_config_read(config_folder(base, changes), &config, &error))
        fail_msg("%s", error.message);
    return config;
}

static void assert_near(double got, double want) {
    if (!(fabs(got - want) <= 2e-7 * fabs(want)))
        fail_msg("%.9g is not %.9g", got, want);
}

/* Pairs up to `low` keep their frequency, those from `high` are slowed by the factor, and a line joins the two. */
static void assert_ramp(const lt_model_config *config, double theta, double factor, int low, int high) {
    for (int pair = 0; pair < 32; pair++) {
        double share = pair <= low ? 0 : pair >= high ? 1 : (double)(pair - low) / (high - low);
        assert_near(lt_rope_frequency(&config->rope, pair), pow(theta, -pair / 32.0) * (1 - share + share / factor));
    }
}

static void yarn_has_the_published_values(void **state) {
    (void)state;
    lt_model_config lite = read_config(config_v2_lite, "");
    assert_near(lt_model_softmax_scale(&lite), 0.11472139);
    assert_near(lt_rope_amplitude(&lite.rope), 1);
    assert_ramp(&lite, 1e4, 40, 10, 23);

    lt_model_config v3 =
        read_config(config_v2_lite, "'rope_scaling': {'type': 'yarn', 'factor': 40, 'mscale': 1.0,"
                                    "'mscale_all_dim': 1.0, 'original_max_position_embeddings': 4096}");
    assert_near(lt_model_softmax_scale(&v3), 0.13523378);
    assert_near(lt_rope_amplitude(&v3.rope), 1);
    assert_ramp(&v3, 1e4, 40, 10, 23);

    lt_model_config kimi =
        read_config(config_v2_lite, "'rope_theta': 5e4, 'rope_scaling': {'type': 'yarn', 'factor': 32, 'beta_fast': 1,"
                                    "'mscale': 1, 'mscale_all_dim': 1, 'original_max_position_embeddings': 4096}");
    assert_near(lt_model_softmax_scale(&kimi), 0.13086080);
    assert_ramp(&kimi, 5e4, 32, 19, 20);
}

static void yarn_has_a_second_spelling(void **state) {
    (void)state;
    lt_model_config config =
        read_config(config_v2_lite, "'rope_scaling': null, 'rope_theta': null, 'rope_parameters': {'rope_type': 'yarn',"
                                    "'rope_theta': 5e4, 'factor': 64, 'mscale': 1, 'mscale_all_dim': 1,"
                                    "'original_max_position_embeddings': 4096}");
    assert_near(lt_model_softmax_scale(&config), 0.14467963);
    assert_ramp(&config, 5e4, 64, 8, 20);
}

static void without_mscale_all_dim_yarn_scales_the_rotation(void **state) {
    (void)state;
    lt_model_config config = read_config(config_v2_lite, "'rope_scaling': {'type': 'yarn', 'factor': 40}");
    assert_near(lt_model_softmax_scale(&config), 1 / sqrt(192));
    assert_near(lt_rope_amplitude(&config.rope), 1 + 0.1 * log(40));
}

static void v4_stretches_only_the_layers_that_compress_and_scales_nothing(void **state) {
    (void)state;
    lt_model_config v4 = read_config(config_v4_flash, "");
    assert_near(lt_model_softmax_scale(&v4), 1 / sqrt(512));
    assert_near(lt_rope_amplitude(&v4.rope), 1);
    assert_ramp(&v4, 1e4, 1, 0, 1);
    v4.rope = v4.compress_rope;
    assert_near(lt_rope_amplitude(&v4.rope), 1);
    assert_ramp(&v4, 16e4, 16, 15, 25);
}

static void the_router_follows_the_method(void **state) {
    (void)state;
    lt_model_config v3 = read_config(config_small_v3, "'routed_scaling_factor': 2.5");
    assert_true(v3.sigmoid_scores && v3.router_bias && v3.norm_topk_prob && v3.n_group == 4);
    assert_near(v3.routed_scaling_factor, 2.5);

    lt_model_config greedy = read_config(config_v2_lite, "'n_group': 8, 'topk_group': 3");
    assert_true(!greedy.sigmoid_scores && !greedy.router_bias && !greedy.norm_topk_prob && greedy.n_group == 1);

    lt_model_config normalised = read_config(config_v2_lite, "'norm_topk_prob': true, 'routed_scaling_factor': 16");
    assert_near(normalised.routed_scaling_factor, 1);
}

static void attn_factor_multiplies_yarns_magnitude(void **state) {
    (void)state;
    lt_model_config r1_qwen3 = read_config(
        config_small_qwen2, "'rope_scaling': {'rope_type': 'yarn', 'factor': 4, 'attn_factor': 0.8782488562869419}");
    assert_near(lt_rope_amplitude(&r1_qwen3.rope), 1);
    lt_model_config unscaled = read_config(
        config_small_qwen2, "'rope_scaling': {'rope_type': 'yarn', 'factor': 4, 'apply_yarn_scaling': false}");
    assert_near(lt_rope_amplitude(&unscaled.rope), 1);
}

static void absent_keys_have_the_familys_published_values(void **state) {
    (void)state;
    lt_model_config v4 = read_config(config_v4_flash, "'model_type': 'deepseek_ref'");
    assert_string_equal(v4.model_type, "deepseek_v4");
    assert_true(v4.routed_scaling_factor == 1.5F && v4.swiglu_limit == 10 && v4.num_hash_layers == 3);
    assert_true(read_config(config_v4_flash, "'swiglu_limit': 0").swiglu_limit == 0);
    assert_true(read_config(config_small_v3, "").routed_scaling_factor == 2.5F);
}

static void keys_that_restate_what_is_implemented_are_accepted(void **state) {
    (void)state;
    read_config(config_small_qwen2,
                "'sliding_window': 16, 'use_sliding_window': true, 'max_window_layers': 2,"
                "'use_mrope': false, 'embedding_multiplier': 1.0, 'partial_rotary_factor': 1.0, 'hidden_act': 'swish',"
                "'rope_scaling': {'rope_type': 'default', 'factor': 1, 'attn_factor': null}");
    lt_model_config v32 = read_config(
        config_small_v3, "'model_type': 'deepseek_v32', 'index_n_heads': 4, 'index_head_dim': 32,"
                         "'index_topk': 8, 'indexer_types': ['full', 'full', 'full'], 'num_local_experts': 16,"
                         "'mlp_layer_types': ['dense', 'dense', 'sparse']");
    assert_int_equal(v32.first_k_dense_replace, 2);
}

#define MIXED(weights)                                                                                                 \
    "'quantization_config': {'quant_method': 'compressed-tensors', 'format': 'mixed-precision',"                       \
    "'config_groups': {'group_0': {'weights': {" weights "}}}}"

static void refusals_name_their_cause(void **state) {
    (void)state;
    static const struct {
        const char *base, *changes, *cause;
    } cases[] = {
        {config_small_v3, "'model_type': 'mixtral'", "\"mixtral\" is not supported"},
        {config_small_v3, "'model_type': null", "model_type is missing"},
        {config_small_v3, "'model_type': 3", "model_type must be a string"},
        {config_small_v3, "'hidden_size': null", "hidden_size is missing"},
        {config_small_v3, "'hidden_size': 72", "hidden_size 72"},
        {config_small_v3, "'vocab_size': 1e15", "vocab_size"},
        {config_small_v3, "'num_hidden_layers': -1", "num_hidden_layers"},
        {config_small_v3, "'num_hidden_layers': '3'", "num_hidden_layers"},
        {config_small_v3, "'rope_scaling': {'type': 'yarn', 'factor': 1e-320}", "factor is"},
        {config_small_v3, "'routed_scaling_factor': 1e308", "routed_scaling_factor is 1e+308"},
        {config_small_v3, "'hidden_act': 'gelu'", "hidden_act \"gelu\""},
        {config_small_v3, "'attention_bias': true", "attention_bias"},
        {config_small_v3, "'topk_method': 'lottery'", "topk_method \"lottery\""},
        {config_small_v3, "'scoring_func': 'sqrtsoftplus'", "scoring_func \"sqrtsoftplus\""},
        {config_small_v3, "'n_group': 3", "n_group"},
        {config_small_v3, "'n_group': 0", "n_group"},
        {config_small_v3, "'topk_group': 5", "topk_group"},
        {config_small_v3, "'num_experts_per_tok': 9", "num_experts_per_tok"},
        {config_small_v3, "'moe_layer_freq': 2", "moe_layer_freq"},
        {config_small_v3, "'quantization_config': {'quant_method': 'awq'}", "quant_method \"awq\""},
        {config_small_v3, "'quantization_config': {'bits': 4}", "without quant_method"},
        {config_small_v3, "'quantization_config': {'quant_method': 'fp8'}", "weight_block_size"},
        {config_small_v3, "'quantization_config': {'quant_method': 'modelopt', 'quant_algo': 'FP8'}", "\"FP8\""},
        {config_small_v3, "'quantization_config': {'quant_algo': 'NVFP4', 'group_size': 32}", "group_size 16"},
        {config_small_v3, "'quantization_config': {'quant_method': 'compressed-tensors', 'format': 'pack-quantized'}",
         "\"pack-quantized\""},
        {config_small_v3, "'model_type': 'deepseek_v32'", "index_n_heads is missing"},
        {config_small_v3, "'model_type': 'deepseek_v32', 'q_lora_rank': null", "q_lora_rank is missing"},
        {config_small_v3, "'model_type': 'deepseek_v32', 'index_n_heads': 4, 'index_head_dim': 96",
         "index_head_dim 96"},
        {config_small_v3, "'rope_scaling': {'type': 'longrope'}", "\"longrope\""},
        {config_small_v3, "'rope_scaling': {'type': 'yarn'}", "factor is missing"},
        {config_small_v3, "'rope_scaling': 'yarn'", "rope_scaling must be an object"},
        {config_small_v3, "'rope_theta': 1", "rope_theta"},
        {config_v4_flash, "'model_type': 'deepseek_v5'", "\"deepseek_v5\" is not supported"},
        {config_v4_flash, "'model_type': 'deepseek_v4_1'", "is not supported"},
        {config_v4_flash, "'compress_ratios': [0, 0, 4]", "compress_ratios must list"},
        {config_v4_flash, "'compress_ratios': [0, 0, 4, 8]", "entry 3 of compress_ratios"},
        {config_v4_flash, "'compress_ratios': [0, 0, 4, '4']", "entry 3 of compress_ratios"},
        {config_v4_flash, "'compress_ratios': [0, 0, 4, 128, 4]", "a drafter's layer that compresses"},
        {config_v4_flash, "'hc_mult': 2", "hc_mult"},
        {config_v4_flash, "'o_groups': 7", "o_groups 7"},
        {config_v4_flash, "'num_key_value_heads': 8", "num_key_value_heads"},
        {config_v4_flash, "'head_dim': 1024", "head_dim"},
        {config_v4_flash, "'qk_rope_head_dim': 32", "qk_rope_head_dim"},
        {config_v4_flash, "'sliding_window': 4096", "sliding_window"},
        {config_v4_flash, "'compress_rope_theta': 1", "compress_rope_theta must be"},
        {config_v4_flash, "'compress_rates': {'heavily_compressed_attention': 64}", "compress_rates"},
        {config_v4_flash, "'layer_types': ['sliding_attention']", "none for layer 1"},
        {config_v4_flash, "'layer_types': ['heavily_compressed_attention']", "disagree on layer 0"},
        {config_v4_flash, "'mlp_layer_types': ['moe', 'hash_moe', 'moe', 'moe']", "mlp_layer_types"},
        {config_v4_flash, "'partial_rotary_factor': 0.25", "partial_rotary_factor 0.125"},
        {config_v4_flash, "'rope_interleave': false", "rope_interleave"},
        {config_v4_flash, "'rope_scaling': {'type': 'yarn', 'factor': 16, 'attention_factor': 1.2}",
         "attention_factor"},
        {config_v4_flash, "'rope_scaling': {'type': 'yarn', 'factor': 16, 'mscale': 1}", "mscale"},
        {config_v4_flash, "'rope_scaling': {'main': {}}", "compress is missing"},
        {config_v4_flash, "'rope_scaling': {'main': {'type': 'linear', 'factor': 2}, 'compress': {}}",
         "rope_parameters.main"},
        {config_small_v3, "'rope_scaling': {'type': 'yarn', 'factor': 4, 'stretch': 2}", "stretch is not supported"},
        {config_small_v3, "'rope_scaling': {'type': 'yarn', 'factor': 4, 'extrapolation_factor': 2}",
         "extrapolation_factor"},
        {config_small_v3, "'rope_scaling': {'type': 'yarn', 'factor': 4, 'attn_factor': 2, 'attention_factor': 1}",
         "attn_factor"},
        {config_small_v3, "'rope_scaling': {'type': 'linear', 'factor': 4, 'attn_factor': 2}", "attn_factor is not"},
        {config_small_v3, "'rope_scaling': {'factor': 4}", "no rope_type"},
        {config_small_v3, "'rope_parameters': {'full_attention': {'rope_theta': 5}}", "full_attention is not"},
        {config_small_v3, "'layer_types': ['full_attention', 'linear_attention']", "linear_attention"},
        {config_small_v3, "'mlp_layer_types': ['sparse', 'dense', 'sparse']", "mlp_layer_types"},
        {config_small_v3, "'num_local_experts': 8", "num_local_experts"},
        {config_small_v3, "'swiglu_limit': 7", "swiglu_limit"},
        {config_small_v3, "'mla_scale_q_lora': true", "mla_scale_q_lora"},
        {config_small_v3, MIXED("'num_bits': 8, 'type': 'int'"), "type \"int\""},
        {config_small_v3, MIXED("'num_bits': 8, 'strategy': 'channel'"), "strategy \"channel\""},
        {config_small_v3, MIXED("'num_bits': 4, 'group_size': 32"), "group_size 16"},
        {config_small_qwen2, "'final_logit_softcapping': 30", "final_logit_softcapping"},
        {config_small_qwen2, "'embedding_multiplier': 12", "embedding_multiplier"},
        {config_small_qwen2, "'model_type': 'llama', 'rope_interleaved': true", "rope_interleaved"},
        {config_small_qwen2, "'model_type': 'llama', 'sliding_window': 512", "sliding_window"},
        {config_v4_flash, "'first_k_dense_replace': 1", "first_k_dense_replace"},
        {config_small_qwen2, "'use_sliding_window': true", "use_sliding_window"},
        {config_small_qwen2, "'layer_types': ['full_attention', 'sliding_attention']", "sliding_attention"},
        {config_small_qwen2, "'partial_rotary_factor': 0.5", "partial_rotary_factor"},
        {config_small_qwen2, "'mlp_bias': true", "mlp_bias"},
        {config_small_qwen2, "'num_attention_heads': 0", "num_attention_heads"},
        {config_small_qwen2, "'num_key_value_heads': 3", "num_key_value_heads"},
        {config_small_qwen2, "'hidden_size': 2048", "head_dim 512"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        lt_model_config config;
        lt_error error = {""};
        int status = lt_model_config_read(config_folder(cases[i].base, cases[i].changes), &config, &error);
        if (status >= 0 || !strstr(error.message, cases[i].cause))
            fail_msg("%s gave \"%s\"", cases[i].changes, error.message);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(yarn_has_the_published_values),
        cmocka_unit_test(yarn_has_a_second_spelling),
        cmocka_unit_test(without_mscale_all_dim_yarn_scales_the_rotation),
        cmocka_unit_test(v4_stretches_only_the_layers_that_compress_and_scales_nothing),
        cmocka_unit_test(the_router_follows_the_method),
        cmocka_unit_test(attn_factor_multiplies_yarns_magnitude),
        cmocka_unit_test(absent_keys_have_the_familys_published_values),
        cmocka_unit_test(keys_that_restate_what_is_implemented_are_accepted),
        cmocka_unit_test(refusals_name_their_cause),
    };
    return cmocka_run_group_tests(tests, NULL, config_folder_remove);
}
