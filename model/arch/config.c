/* Reads config.json, and ModelOpt's hf_quant_config.json, and checks them against what the forward passes and the
 * kernels can do. */
#include "model/arch/config.h"

#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "kernels/mhc.h"
#include "model/checkpoint/files.h"

/* These keep every product of dimensions within its integer type. */
enum { MAX_HEADS = 1024, MAX_HEAD_DIM = 4096, MAX_WIDTH = 1 << 18, MAX_VOCAB = 1 << 22 };
enum { MAX_POSITIONS = 1 << 24, MAX_GROUPED_HEAD_DIM = 256, MAX_INDEX_HEAD_DIM = 256, DIM_MULTIPLE = 16 };
enum { MAX_V4_HEAD_DIM = 512, V4_ROPE_DIM = 64 };
enum { REQUIRED = -1 };

/* The first fault is kept and later reads return harmless values, so that a run of keys needs one check. */
typedef struct reader {
    lt_error *error;
    int status;
} reader;

#define refuse(r, code, ...) ((void)((r)->status || ((r)->status = lt_fail((r)->error, (code), __VA_ARGS__))))

static json_t *member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static int32_t whole(reader *r, const json_t *object, const char *key, int32_t fallback, int32_t low, int32_t high) {
    const json_t *value = member(object, key);
    if (!value && fallback != REQUIRED)
        return fallback;
    double number = json_number_value(value);
    if (!value)
        refuse(r, -EINVAL, "%s is missing", key);
    else if (!json_is_number(value) || number != floor(number) || number < low || number > high)
        refuse(r, -EINVAL, "%s must be a whole number from %d to %d", key, low, high);
    else
        return (int32_t)number;
    return LT_MAX(low, 1);
}

static int32_t dimension(reader *r, const json_t *object, const char *key, int32_t fallback, int32_t high) {
    int32_t value = whole(r, object, key, fallback, fallback == 0 ? 0 : 1, high);
    if (value % DIM_MULTIPLE || value > high)
        refuse(r, -ENOTSUP, "%s %d is not supported: it must be a multiple of %d, at most %d", key, value, DIM_MULTIPLE,
               high);
    return value;
}

/* A key whose fallback is 0 may be 0; any other must be positive. */
static double real(reader *r, const json_t *object, const char *key, double fallback) {
    const json_t *value = member(object, key);
    if (!value && fallback != REQUIRED)
        return fallback;
    double number = json_number_value(value);
    if (!value)
        refuse(r, -EINVAL, "%s is missing", key);
    else if (!json_is_number(value) || number < 0 || (number == 0 && fallback != 0))
        refuse(r, -EINVAL, "%s must be a positive number", key);
    else if (number > 1e15 || (number > 0 && number < 1e-15)) /* what is made of it would overflow a float */
        refuse(r, -EINVAL, "%s is %g, but must be from 1e-15 to 1e15", key, number);
    else
        return number;
    return 1;
}

static bool flag(reader *r, const json_t *object, const char *key, bool fallback) {
    const json_t *value = member(object, key);
    if (value && !json_is_boolean(value))
        refuse(r, -EINVAL, "%s must be true or false", key);
    return value ? json_is_true(value) : fallback;
}

static const char *text(reader *r, const json_t *object, const char *key, const char *fallback) {
    const json_t *value = member(object, key);
    if (value && !json_is_string(value))
        refuse(r, -EINVAL, "%s must be a string", key);
    return json_is_string(value) ? json_string_value(value) : fallback;
}

static const json_t *section(reader *r, const json_t *object, const char *key) {
    const json_t *value = member(object, key);
    if (value && !json_is_object(value))
        refuse(r, -EINVAL, "%s must be an object", key);
    return value;
}

static void expect_text(reader *r, const json_t *object, const char *key, const char *only) {
    const char *value = text(r, object, key, only);
    if (strcmp(value, only) != 0)
        refuse(r, -ENOTSUP, "%s \"%s\" is not supported (only \"%s\" is)", key, value, only);
}

static void expect_off(reader *r, const json_t *object, const char *key) {
    if (flag(r, object, key, false))
        refuse(r, -ENOTSUP, "%s is not supported", key);
}

static void read_block_fp8(reader *r, const json_t *quantisation, lt_model_config *c) {
    expect_text(r, quantisation, "fmt", "e4m3");
    expect_text(r, quantisation, "activation_scheme", "dynamic");
    const json_t *block = member(quantisation, "weight_block_size");
    if (json_array_size(block) != 2 || json_number_value(json_array_get(block, 0)) != LT_SCALE_BLOCK ||
        json_number_value(json_array_get(block, 1)) != LT_SCALE_BLOCK)
        refuse(r, -ENOTSUP, "FP8 is supported only with weight_block_size [%d, %d]", LT_SCALE_BLOCK, LT_SCALE_BLOCK);
    c->block_fp8 = true;
    if (member(quantisation, "moe_quant_algo")) {
        expect_text(r, quantisation, "moe_quant_algo", "NVFP4");
        c->nvfp4 = true;
    }
}

static void read_modelopt(reader *r, const json_t *quantisation, lt_model_config *c) {
    if (!member(quantisation, "quant_algo"))
        refuse(r, -EINVAL, "quant_algo is missing");
    /* NVIDIA's V4 releases keep DeepSeek's formats beside NVFP4, and list the modules that have it. */
    json_t *listed = member(quantisation, "quantized_layers");
    if (!lt_is_v4(c) || !listed || strcmp(text(r, quantisation, "quant_algo", ""), "MIXED_PRECISION") != 0)
        expect_text(r, quantisation, "quant_algo", "NVFP4");
    for (void *at = json_object_iter(listed); at; at = json_object_iter_next(listed, at))
        expect_text(r, json_object_iter_value(at), "quant_algo", "NVFP4");
    if (real(r, quantisation, "group_size", LT_NVFP4_GROUP) != LT_NVFP4_GROUP)
        refuse(r, -ENOTSUP, "NVFP4 is supported only with group_size %d", LT_NVFP4_GROUP);
    c->nvfp4 = true;
}

static void read_hf_quant_config(reader *r, const json_t *root, lt_model_config *c) {
    read_modelopt(r, section(r, root, "quantization"), c);
}

static void read_compressed_tensors(reader *r, const json_t *quantisation, lt_model_config *c) {
    if (!member(quantisation, "format"))
        refuse(r, -EINVAL, "format is missing from quantization_config");
    expect_text(r, quantisation, "format", "nvfp4-pack-quantized");
    if (json_object_size(member(quantisation, "transform_config")))
        refuse(r, -ENOTSUP, "a transform_config is not supported");
    c->nvfp4 = true;
}

static void read_quantisation(reader *r, const json_t *root, lt_model_config *c) {
    const json_t *quantisation = section(r, root, "quantization_config");
    if (!quantisation)
        return;
    const char *method = text(r, quantisation, "quant_method", member(quantisation, "quant_algo") ? "modelopt" : NULL);
    if (!method)
        refuse(r, -ENOTSUP, "a quantization_config without quant_method is not supported");
    else if (strcmp(method, "fp8") == 0)
        read_block_fp8(r, quantisation, c);
    else if (strcmp(method, "modelopt") == 0)
        read_modelopt(r, quantisation, c);
    else if (strcmp(method, "compressed-tensors") == 0)
        read_compressed_tensors(r, quantisation, c);
    else
        refuse(r, -ENOTSUP, "quant_method \"%s\" is not supported (fp8, modelopt and compressed-tensors are)", method);
}

/* Older configs have rope_theta beside rope_scaling; newer ones put everything in rope_parameters. */
static void read_rope(reader *r, const json_t *root, lt_model_config *c) {
    const json_t *keys = section(r, root, member(root, "rope_scaling") ? "rope_scaling" : "rope_parameters");
    double theta = real(r, member(root, "rope_parameters"), "rope_theta", real(r, root, "rope_theta", 10000));
    lt_rope *rope = &c->rope;
    rope->dim = c->attention == LT_GROUPED_ATTENTION ? c->head_dim : c->qk_rope_head_dim;
    rope->theta = real(r, keys, "rope_theta", theta);
    if (rope->theta <= 1)
        refuse(r, -EINVAL, "rope_theta must be greater than 1");
    if (real(r, keys, "partial_rotary_factor", real(r, root, "partial_rotary_factor", 1)) != 1)
        refuse(r, -ENOTSUP, "partial_rotary_factor is not supported");

    const char *kind = text(r, keys, "rope_type", text(r, keys, "type", "default"));
    if (strcmp(kind, "default") == 0)
        return;
    if (strcmp(kind, "yarn") == 0) {
        rope->kind = LT_ROPE_YARN;
        rope->beta_fast = real(r, keys, "beta_fast", 32);
        rope->beta_slow = real(r, keys, "beta_slow", 1);
        rope->mscale = real(r, keys, "mscale", 0);
        rope->mscale_all_dim = real(r, keys, "mscale_all_dim", 0);
        rope->attention_factor = real(r, keys, "attention_factor", 0);
        rope->truncate = flag(r, keys, "truncate", true);
    } else if (strcmp(kind, "llama3") == 0) {
        rope->kind = LT_ROPE_LLAMA3;
        rope->low_freq_factor = real(r, keys, "low_freq_factor", REQUIRED);
        rope->high_freq_factor = real(r, keys, "high_freq_factor", REQUIRED);
        if (rope->high_freq_factor <= rope->low_freq_factor)
            refuse(r, -EINVAL, "high_freq_factor must be greater than low_freq_factor");
    } else if (strcmp(kind, "linear") == 0) {
        rope->kind = LT_ROPE_LINEAR;
    } else {
        refuse(r, -ENOTSUP, "RoPE scaling of type \"%s\" is not supported (yarn, llama3 and linear are)", kind);
    }
    rope->factor = real(r, keys, "factor", REQUIRED);
    rope->original_positions = real(r, keys, "original_max_position_embeddings", c->max_position_embeddings);
}

static void read_router(reader *r, const json_t *root, const char *default_method, lt_model_config *c) {
    const char *method = text(r, root, "topk_method", default_method);
    c->router_bias = strcmp(method, "noaux_tc") == 0;
    c->n_group = c->topk_group = 1;
    if (c->router_bias || strcmp(method, "group_limited_greedy") == 0) {
        c->n_group = whole(r, root, "n_group", 1, 1, LT_MAX_EXPERT_GROUPS);
        c->topk_group = whole(r, root, "topk_group", c->n_group, 1, c->n_group);
    } else if (strcmp(method, "greedy") != 0) {
        refuse(r, -ENOTSUP, "topk_method \"%s\" is not supported", method);
    }
    int32_t group_size = c->n_routed_experts / c->n_group;
    if (c->n_routed_experts % c->n_group || (c->router_bias && c->n_group > 1 && group_size < 2))
        refuse(r, -EINVAL, "n_group %d does not suit %d routed experts", c->n_group, c->n_routed_experts);
    if (c->num_experts_per_tok > c->topk_group * group_size)
        refuse(r, -EINVAL, "num_experts_per_tok is %d, but only %d experts compete", c->num_experts_per_tok,
               c->topk_group * group_size);

    const char *scoring = text(r, root, "scoring_func",
                               lt_is_v4(c)      ? "sqrtsoftplus"
                               : c->router_bias ? "sigmoid"
                                                : "softmax");
    c->sigmoid_scores = strcmp(scoring, "sigmoid") == 0;
    c->sqrt_softplus_scores = lt_is_v4(c) && strcmp(scoring, "sqrtsoftplus") == 0;
    if (!c->sigmoid_scores && !c->sqrt_softplus_scores && strcmp(scoring, "softmax") != 0)
        refuse(r, -ENOTSUP, "scoring_func \"%s\" is not supported", scoring);
    c->norm_topk_prob = flag(r, root, "norm_topk_prob", c->router_bias);
    c->routed_scaling_factor = (float)real(r, root, "routed_scaling_factor", 1);
}

static void read_experts(reader *r, const json_t *root, const char *default_method, lt_model_config *c) {
    int32_t room = LT_MIN(LT_MAX_EXPERTS - c->n_routed_experts, LT_MAX_TOP_K_EXPERTS - 1);
    c->n_shared_experts = whole(r, root, "n_shared_experts", 0, 0, room);
    c->num_experts_per_tok =
        whole(r, root, "num_experts_per_tok", REQUIRED, 1, LT_MAX_TOP_K_EXPERTS - c->n_shared_experts);
    c->moe_intermediate_size = dimension(r, root, "moe_intermediate_size", REQUIRED, MAX_WIDTH);
    c->first_k_dense_replace = whole(r, root, "first_k_dense_replace", 0, 0, LT_MAX_LAYERS);
    if (real(r, root, "moe_layer_freq", 1) != 1)
        refuse(r, -ENOTSUP, "a moe_layer_freq other than 1 is not supported");
    read_router(r, root, default_method, c);
}

static void read_deepseek(reader *r, const json_t *root, const char *default_method, lt_model_config *c) {
    c->attention = LT_LATENT_ATTENTION;
    c->q_lora_rank = dimension(r, root, "q_lora_rank", 0, MAX_WIDTH);
    c->kv_lora_rank = dimension(r, root, "kv_lora_rank", REQUIRED, MAX_HEAD_DIM);
    c->qk_nope_head_dim = dimension(r, root, "qk_nope_head_dim", REQUIRED, MAX_HEAD_DIM);
    c->qk_rope_head_dim = dimension(r, root, "qk_rope_head_dim", REQUIRED, MAX_HEAD_DIM);
    c->v_head_dim = dimension(r, root, "v_head_dim", REQUIRED, MAX_HEAD_DIM);
    c->rope_interleave = flag(r, root, "rope_interleave", true);
    c->num_nextn_predict_layers = whole(r, root, "num_nextn_predict_layers", 0, 0, 8);
    expect_off(r, root, "attention_bias");

    c->n_routed_experts = whole(r, root, "n_routed_experts", 0, 0, LT_MAX_EXPERTS);
    if (c->n_routed_experts)
        read_experts(r, root, default_method, c);
}

static void read_deepseek_v2(reader *r, const json_t *root, lt_model_config *c) {
    read_deepseek(r, root, "greedy", c);
    /* V2's own code either normalises the weights or scales them, never both. */
    c->norm_topk_prob = c->norm_topk_prob && c->num_experts_per_tok > 1;
    if (c->norm_topk_prob)
        c->routed_scaling_factor = 1;
}

static void read_deepseek_v3(reader *r, const json_t *root, lt_model_config *c) {
    read_deepseek(r, root, "noaux_tc", c);
}

static void read_indexer(reader *r, const json_t *root, lt_model_config *c) {
    c->index_n_heads = whole(r, root, "index_n_heads", REQUIRED, 1, MAX_HEADS);
    c->index_head_dim = dimension(r, root, "index_head_dim", REQUIRED, MAX_INDEX_HEAD_DIM);
    if (c->index_head_dim & (c->index_head_dim - 1) || c->index_head_dim < c->qk_rope_head_dim)
        refuse(r, -ENOTSUP, "index_head_dim %d is not supported: it must be a power of two, at least qk_rope_head_dim",
               c->index_head_dim);
    c->index_topk = whole(r, root, "index_topk", REQUIRED, 1, MAX_POSITIONS);
}

static void read_deepseek_v32(reader *r, const json_t *root, lt_model_config *c) {
    read_deepseek_v3(r, root, c);
    if (!c->q_lora_rank)
        refuse(r, -EINVAL, "q_lora_rank is missing: the indexer reads the query latent");
    read_indexer(r, root, c);
    c->indexer_rope_interleave = flag(r, root, "indexer_rope_interleave", false);
    if (member(root, "indexer_types"))
        refuse(r, -ENOTSUP, "indexer_types is not supported: every layer must have an indexer of its own");
    c->f32_norms = true;
}

/* The list runs past the last layer, with a 0 for each of the drafter's. */
static void read_ratios(reader *r, const json_t *root, lt_model_config *c) {
    const json_t *ratios = member(root, "compress_ratios");
    if (json_array_size(ratios) < (size_t)c->num_hidden_layers)
        refuse(r, -EINVAL, "compress_ratios must list a ratio for each of the %d layers", c->num_hidden_layers);
    for (size_t i = 0; i < json_array_size(ratios); i++) {
        double ratio = json_number_value(json_array_get(ratios, i));
        if (!json_is_number(json_array_get(ratios, i)) ||
            (ratio != 0 && ratio != LT_INDEXED_RATIO && ratio != LT_HEAVY_RATIO))
            refuse(r, -ENOTSUP, "entry %zu of compress_ratios is not supported (0, %d and %d are)", i, LT_INDEXED_RATIO,
                   LT_HEAVY_RATIO);
        else if (i < (size_t)c->num_hidden_layers)
            c->compress_ratios[i] = (uint8_t)ratio;
        else if (ratio != 0 && i - c->num_hidden_layers < (size_t)c->num_nextn_predict_layers)
            refuse(r, -ENOTSUP, "an MTP layer that compresses is not supported (entry %zu of compress_ratios)", i);
    }
}

static void read_compressed_attention(reader *r, const json_t *root, lt_model_config *c) {
    c->q_lora_rank = dimension(r, root, "q_lora_rank", REQUIRED, MAX_WIDTH);
    c->head_dim = dimension(r, root, "head_dim", REQUIRED, MAX_V4_HEAD_DIM);
    c->qk_rope_head_dim = dimension(r, root, "qk_rope_head_dim", REQUIRED, MAX_V4_HEAD_DIM);
    if (c->qk_rope_head_dim != V4_ROPE_DIM || c->head_dim <= V4_ROPE_DIM || c->head_dim % V4_ROPE_DIM)
        refuse(r, -ENOTSUP, "qk_rope_head_dim must be %d, and head_dim a larger multiple of it", V4_ROPE_DIM);
    if (whole(r, root, "num_key_value_heads", 1, 1, MAX_HEADS) != 1)
        refuse(r, -ENOTSUP, "a num_key_value_heads other than 1 is not supported");
    c->sliding_window = whole(r, root, "sliding_window", REQUIRED, 1, LT_HEAVY_RATIO);
    c->o_lora_rank = dimension(r, root, "o_lora_rank", REQUIRED, MAX_HEAD_DIM);
    c->o_groups = whole(r, root, "o_groups", REQUIRED, 1, MAX_HEADS);
    if (c->num_attention_heads % c->o_groups)
        refuse(r, -EINVAL, "o_groups %d does not divide num_attention_heads %d", c->o_groups, c->num_attention_heads);
    expect_off(r, root, "attention_bias");
    read_indexer(r, root, c);
    read_ratios(r, root, c);
}

static void read_deepseek_v4(reader *r, const json_t *root, lt_model_config *c) {
    c->attention = LT_COMPRESSED_ATTENTION;
    c->dspark = whole(r, root, "dspark_block_size", 0, 0, MAX_POSITIONS) > 0;
    c->num_nextn_predict_layers = c->dspark ? 0 : whole(r, root, "num_nextn_predict_layers", 0, 0, 8);
    read_compressed_attention(r, root, c);

    if (real(r, root, "hc_mult", LT_STREAMS) != LT_STREAMS)
        refuse(r, -ENOTSUP, "an hc_mult other than %d is not supported", LT_STREAMS);
    c->hc_sinkhorn_iters = whole(r, root, "hc_sinkhorn_iters", 20, 1, 1000);
    c->hc_eps = (float)real(r, root, "hc_eps", 1e-6);

    c->n_routed_experts = whole(r, root, "n_routed_experts", REQUIRED, 1, LT_MAX_EXPERTS);
    read_experts(r, root, "noaux_tc", c);
    if (c->first_k_dense_replace)
        refuse(r, -ENOTSUP, "first_k_dense_replace is not supported: V4 has no dense layers");
    c->num_hash_layers = LT_MIN(whole(r, root, "num_hash_layers", 0, 0, LT_MAX_LAYERS), c->num_hidden_layers);
    c->swiglu_limit = (float)real(r, root, "swiglu_limit", 0);
    /* The first configs of V4-Pro leave expert_dtype out. */
    c->fp4_experts =
        strcmp(text(r, root, "expert_dtype", member(root, "quantization_config") ? "fp4" : ""), "fp4") == 0;
}

/* The scaling that config.json gives belongs to the layers that compress, and changes only their frequencies. */
static void split_rope(reader *r, const json_t *root, lt_model_config *c) {
    c->compress_rope = c->rope;
    c->compress_rope.theta = real(r, root, "compress_rope_theta", REQUIRED);
    c->compress_rope.attention_factor = 1;
    if (c->compress_rope.theta <= 1)
        refuse(r, -EINVAL, "compress_rope_theta must be greater than 1");
    c->rope = (lt_rope){.kind = LT_ROPE_PLAIN, .dim = c->rope.dim, .theta = c->rope.theta};
}

static void read_dense(reader *r, const json_t *root, int32_t default_head_dim, lt_model_config *c) {
    c->attention = LT_GROUPED_ATTENTION;
    c->head_dim = dimension(r, root, "head_dim", default_head_dim, MAX_GROUPED_HEAD_DIM);
    c->num_key_value_heads = whole(r, root, "num_key_value_heads", c->num_attention_heads, 1, MAX_HEADS);
    if (c->num_attention_heads % c->num_key_value_heads)
        refuse(r, -EINVAL, "num_key_value_heads %d does not divide num_attention_heads %d", c->num_key_value_heads,
               c->num_attention_heads);
    c->qkv_bias = c->o_bias = flag(r, root, "attention_bias", false);

    expect_off(r, root, "use_sliding_window");
    const json_t *types = member(root, "layer_types");
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        if (!type || strcmp(type, "full_attention") != 0)
            refuse(r, -ENOTSUP, "layer_types \"%s\" is not supported", type ? type : "?");
    }
}

static void read_llama(reader *r, const json_t *root, lt_model_config *c) {
    read_dense(r, root, LT_MAX(c->hidden_size / c->num_attention_heads, 1), c);
}

static void read_qwen2(reader *r, const json_t *root, lt_model_config *c) {
    read_llama(r, root, c);
    c->qkv_bias = true;
    c->o_bias = false;
}

static void read_qwen3(reader *r, const json_t *root, lt_model_config *c) {
    read_dense(r, root, 128, c);
    c->qk_norm = true;
}

static const struct family {
    const char *model_type;
    void (*read)(reader *, const json_t *, lt_model_config *);
} families[] = {
    {"deepseek_v2", read_deepseek_v2},
    {"deepseek_v3", read_deepseek_v3},
    {"deepseek_v32", read_deepseek_v32},
    {"deepseek_v4", read_deepseek_v4},
    {"llama", read_llama},
    {"qwen2", read_qwen2},
    {"qwen3", read_qwen3},
};

static const struct family *find_family(reader *r, const json_t *root) {
    const char *model_type = text(r, root, "model_type", NULL);
    if (!model_type) {
        refuse(r, -EINVAL, "model_type is missing");
        return NULL;
    }
    if (strcmp(model_type, "deepseek_v41") == 0)
        refuse(r, -ENOTSUP, "model_type \"deepseek_v41\" is not supported: V4.1 is another architecture than V4");
    char known[128] = "";
    for (size_t i = 0; i < LT_COUNT(families); i++) {
        if (strcmp(model_type, families[i].model_type) == 0)
            return &families[i];
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "", families[i].model_type);
    }
    refuse(r, -ENOTSUP, "model_type \"%s\" is not supported (these are: %s)", model_type, known);
    return NULL;
}

static void read_model(reader *r, const json_t *root, lt_model_config *c) {
    const struct family *family = find_family(r, root);
    if (!family)
        return;
    c->model_type = family->model_type;
    c->vocab_size = whole(r, root, "vocab_size", REQUIRED, 1, MAX_VOCAB);
    c->hidden_size = dimension(r, root, "hidden_size", REQUIRED, MAX_WIDTH);
    if (family->read != read_deepseek_v4)
        c->intermediate_size = dimension(r, root, "intermediate_size", REQUIRED, MAX_WIDTH);
    c->num_hidden_layers = whole(r, root, "num_hidden_layers", REQUIRED, 1, LT_MAX_LAYERS);
    c->num_attention_heads = whole(r, root, "num_attention_heads", REQUIRED, 1, MAX_HEADS);
    c->max_position_embeddings = whole(r, root, "max_position_embeddings", REQUIRED, 2, MAX_POSITIONS);
    c->rms_norm_eps = (float)real(r, root, "rms_norm_eps", 1e-6);
    c->tie_word_embeddings = flag(r, root, "tie_word_embeddings", false);
    expect_text(r, root, "hidden_act", "silu");
    expect_off(r, root, "mlp_bias");
    family->read(r, root, c);
    read_rope(r, root, c);
    if (lt_is_v4(c))
        split_rope(r, root, c);
    read_quantisation(r, root, c);
}

static int read_file(const char *path, void (*read)(reader *, const json_t *, lt_model_config *),
                     lt_model_config *config, lt_error *error) {
    json_error_t fault;
    json_t *root = json_load_file(path, JSON_DECODE_INT_AS_REAL, &fault);
    if (!root && json_error_code(&fault) == json_error_cannot_open_file)
        return lt_fail(error, -ENOENT, "cannot open %s: %s", path, strerror(errno));
    if (!root)
        return lt_fail(error, -EINVAL, "%s, line %d: %s", path, fault.line, fault.text);
    lt_error cause;
    reader r = {.error = &cause};
    read(&r, root, config);
    json_decref(root);
    return r.status ? lt_fail(error, r.status, "%s: %s", path, cause.message) : 0;
}

int lt_model_config_read(const char *model_dir, lt_model_config *config, lt_error *error) {
    char path[PATH_MAX];
    lt_model_config read = {0};
    snprintf(path, sizeof path, "%s/config.json", model_dir);
    int status = lt_folder_check(model_dir, error);
    if (!status)
        status = read_file(path, read_model, &read, error);
    snprintf(path, sizeof path, "%s/hf_quant_config.json", model_dir);
    if (!status && access(path, F_OK) == 0)
        status = read_file(path, read_hf_quant_config, &read, error);
    if (!status)
        *config = read;
    return status;
}

float lt_model_softmax_scale(const lt_model_config *config) {
    if (config->attention != LT_LATENT_ATTENTION)
        return (float)(1 / sqrt(config->head_dim));
    return (float)(lt_rope_score_gain(&config->rope) / sqrt(config->qk_nope_head_dim + config->qk_rope_head_dim));
}
