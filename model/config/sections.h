/* Readers for the groups of keys that several architectures share. */
#pragma once

#include "model/config/config.h"
#include "model/config/keys.h"

/* The object with a config's RoPE settings: rope_scaling, or as transformers 5 writes it, rope_parameters. */
json_t *lt_rope_keys(lt_key_reader *r, const json_t *root);

/* Reads `keys`, which may be NULL, for `dim` rotated channels. `theta` is the base unless they give one, and `fraction`
 * the only partial_rotary_factor that they or the root may have. Any key in them that is not applied is refused. */
lt_rope lt_read_rope(lt_key_reader *r, const json_t *root, json_t *keys, int32_t dim, double theta, double fraction);

/* The same for a model with one kind of RoPE, over all `dim` channels. */
lt_rope lt_read_only_rope(lt_key_reader *r, const json_t *root, int32_t dim);

/* What a family's own code assumes for the MoE keys that a config leaves out. */
typedef struct lt_moe_defaults {
    const char *topk_method;
    const char *scoring_func; /* NULL: sigmoid under noaux_tc, and otherwise softmax */
    int32_t n_shared_experts, n_group, topk_group;
    double routed_scaling_factor;
} lt_moe_defaults;

/* The routed and shared experts, and the router. Without n_routed_experts it reads nothing. */
void lt_read_moe(lt_key_reader *r, const json_t *root, const lt_moe_defaults *defaults, lt_model_config *c);

/* How many layers at the start of mlp_layer_types are of the kind choices[0]. All later ones must be choices[1]. */
int32_t lt_read_leading_layers(lt_key_reader *r, const json_t *root, int32_t layers, const char *const choices[3]);

/* The dimensions of the sparse-attention indexer, given qk_rope_head_dim. */
void lt_read_indexer(lt_key_reader *r, const json_t *root, lt_model_config *c);

/* config.json's quantization_config, and the whole of ModelOpt's hf_quant_config.json. */
void lt_read_quantization(lt_key_reader *r, const json_t *root, lt_model_config *c);
void lt_read_hf_quant_config(lt_key_reader *r, const json_t *root, lt_model_config *c);

/* The format of one of compressed-tensors' config_groups: LT_FP8 or LT_NVFP4 once lt_read_quantization has passed. */
lt_dtype lt_format_of_group(const json_t *group);
