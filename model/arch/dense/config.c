/* config.json of Llama, Qwen2 and Qwen3. */
#include <errno.h>
#include <math.h>

#include "base/integer.h"
#include "model/arch/arch.h"
#include "model/config/sections.h"

enum { MAX_HEAD_DIM = 256 };

static void read_dense(lt_key_reader *r, const json_t *root, int32_t default_head_dim, lt_model_config *c) {
    c->intermediate_size = lt_key_dim(r, root, "intermediate_size", LT_REQUIRED, LT_MAX_WIDTH);
    c->head_dim = lt_key_dim(r, root, "head_dim", default_head_dim, MAX_HEAD_DIM);
    c->num_key_value_heads = lt_key_int(r, root, "num_key_value_heads", c->num_attention_heads, 1, LT_MAX_HEADS);
    if (c->num_attention_heads % c->num_key_value_heads)
        lt_refuse(r, -EINVAL, "num_key_value_heads %d does not divide num_attention_heads %d", c->num_key_value_heads,
                  c->num_attention_heads);
    c->qkv_bias = c->o_bias = lt_key_flag(r, root, "attention_bias", false);
    c->softmax_scale = (float)(1 / sqrt(c->head_dim));
    c->rope = lt_read_only_rope(r, root, c->head_dim);
    lt_expect_flag(r, root, "rope_interleave", false);
    lt_expect_flag(r, root, "rope_interleaved", false);
    lt_expect_layers(r, root, "layer_types", c->num_hidden_layers, (const char *const[]){"full_attention", NULL});
}

static int32_t even_head_dim(const lt_model_config *c) {
    return LT_MAX(c->hidden_size / c->num_attention_heads, 1);
}

/* Qwen's sliding_window acts only with use_sliding_window, and only from layer max_window_layers on. */
static void refuse_qwen_window(lt_key_reader *r, const json_t *root, const lt_model_config *c) {
    if (lt_key_flag(r, root, "use_sliding_window", false) &&
        lt_key_real(r, root, "max_window_layers", 0) < c->num_hidden_layers)
        lt_refuse(r, -ENOTSUP, "use_sliding_window is not supported");
}

static void read_llama(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    read_dense(r, root, even_head_dim(c), c);
    double window = lt_key_real(r, root, "sliding_window", 0);
    if (window > 0 && window < c->max_position_embeddings && lt_key_flag(r, root, "use_sliding_window", true))
        lt_refuse(r, -ENOTSUP, "a sliding_window shorter than max_position_embeddings is not supported");
}

static void read_qwen2(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    read_dense(r, root, even_head_dim(c), c);
    refuse_qwen_window(r, root, c);
    c->qkv_bias = true;
    c->o_bias = false;
}

static void read_qwen3(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    read_dense(r, root, 128, c);
    refuse_qwen_window(r, root, c);
    c->qk_norm = true;
}

const lt_family lt_dense_families[] = {
    {"llama", read_llama, NULL}, {"qwen2", read_qwen2, NULL}, {"qwen3", read_qwen3, NULL}, {0}};
