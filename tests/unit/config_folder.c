/* See config_folder.h. */
#include "tests/unit/config_folder.h"

#include <jansson.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

const char config_v2_lite[] =
    "'model_type': 'deepseek_v2', 'vocab_size': 102400, 'hidden_size': 2048, 'num_hidden_layers': 27,"
    "'first_k_dense_replace': 1, 'num_attention_heads': 16, 'q_lora_rank': null, 'kv_lora_rank': 512,"
    "'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, 'v_head_dim': 128, 'intermediate_size': 10944,"
    "'moe_intermediate_size': 1408, 'n_routed_experts': 64, 'num_experts_per_tok': 6, 'n_shared_experts': 2,"
    "'max_position_embeddings': 163840, 'rope_theta': 10000, 'rope_scaling': {'type': 'yarn', 'factor': 40,"
    "'original_max_position_embeddings': 4096, 'beta_fast': 32, 'beta_slow': 1, 'mscale': 0.707,"
    "'mscale_all_dim': 0.707}";

const char config_v4_flash[] =
    "'model_type': 'deepseek_v4', 'vocab_size': 129280, 'hidden_size': 4096, 'num_hidden_layers': 4,"
    "'num_nextn_predict_layers': 1, 'compress_ratios': [0, 0, 4, 128, 0], 'num_attention_heads': 64, 'head_dim': 512,"
    "'qk_rope_head_dim': 64, 'q_lora_rank': 1024, 'o_groups': 8, 'o_lora_rank': 1024, 'sliding_window': 128,"
    "'index_n_heads': 64, 'index_head_dim': 128, 'index_topk': 512, 'n_routed_experts': 256, 'n_shared_experts': 1,"
    "'num_experts_per_tok': 6, 'moe_intermediate_size': 2048, 'max_position_embeddings': 1048576,"
    "'rope_theta': 10000, 'compress_rope_theta': 160000, 'rope_scaling': {'type': 'yarn', 'factor': 16,"
    "'original_max_position_embeddings': 65536, 'beta_fast': 32, 'beta_slow': 1}";

const char config_small_v3[] =
    "'model_type': 'deepseek_v3', 'vocab_size': 301, 'hidden_size': 64, 'num_hidden_layers': 3,"
    "'first_k_dense_replace': 1, 'num_attention_heads': 2, 'q_lora_rank': 48, 'kv_lora_rank': 64,"
    "'qk_nope_head_dim': 32, 'qk_rope_head_dim': 16, 'v_head_dim': 48, 'intermediate_size': 144,"
    "'moe_intermediate_size': 32, 'n_routed_experts': 16, 'num_experts_per_tok': 3, 'n_shared_experts': 2,"
    "'n_group': 4, 'topk_group': 2, 'max_position_embeddings': 1024";

const char config_small_qwen2[] =
    "'model_type': 'qwen2', 'vocab_size': 301, 'hidden_size': 64, 'num_hidden_layers': 2, 'num_attention_heads': 4,"
    "'num_key_value_heads': 2, 'intermediate_size': 144, 'max_position_embeddings': 1024";

static char folder[32], file[64];

const char *config_folder(const char *base, const char *changes) {
    if (!folder[0]) {
        snprintf(folder, sizeof folder, "/tmp/latent-config-XXXXXX");
        assert_non_null(mkdtemp(folder));
        snprintf(file, sizeof file, "%s/config.json", folder);
    }
    char text[4096];
    snprintf(text, sizeof text, "{%s%s%s}", base, changes[0] ? "," : "", changes);
    for (char *quote = strchr(text, '\''); quote; quote = strchr(quote, '\''))
        *quote = '"';
    json_t *config = json_loads(text, 0, NULL); /* of two equal keys, the later wins */
    assert_int_equal(json_dump_file(config, file, 0), 0);
    json_decref(config);
    return folder;
}

int config_folder_remove(void **state) {
    (void)state;
    int status = folder[0] ? unlink(file) | rmdir(folder) : 0;
    folder[0] = '\0';
    return status;
}
