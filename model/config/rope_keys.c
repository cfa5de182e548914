/* Reads RoPE's settings. Every key in their object changes the scores, so one that is not known is refused. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "base/integer.h"
#include "model/config/sections.h"

static const char *const common_keys[] = {
    "rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor", NULL};
/* "finetuned" is in the YaRN authors' own configs, where only their dynamic variant reads it. */
static const char *const yarn_keys[] = {
    "beta_fast",   "beta_slow",          "mscale",   "mscale_all_dim",       "attention_factor",
    "attn_factor", "apply_yarn_scaling", "truncate", "extrapolation_factor", "finetuned",
    NULL};
static const char *const llama3_keys[] = {"low_freq_factor", "high_freq_factor", NULL};
static const char *const no_keys[] = {NULL};

static const struct rope_type {
    const char *name;
    lt_rope_kind kind;
    const char *const *keys;
} types[] = {{"default", LT_ROPE_PLAIN, no_keys},
             {"linear", LT_ROPE_LINEAR, no_keys},
             {"yarn", LT_ROPE_YARN, yarn_keys},
             {"deepseek_yarn", LT_ROPE_YARN, yarn_keys}, /* as vLLM and SGLang respell it */
             {"llama3", LT_ROPE_LLAMA3, llama3_keys}};

static const struct rope_type *read_type(lt_key_reader *r, json_t *keys) {
    const char *name = lt_key_text(r, keys, "rope_type", lt_key_text(r, keys, "type", "default"));
    const struct rope_type *type = types;
    while (type < types + LT_COUNT(types) && strcmp(type->name, name) != 0)
        type++;
    if (type == types + LT_COUNT(types)) {
        lt_refuse(r, -ENOTSUP, "RoPE scaling of type \"%s\" is not supported (yarn, llama3 and linear are)", name);
        return types;
    }
    for (void *at = json_object_iter(keys); at; at = json_object_iter_next(keys, at)) {
        const char *key = json_object_iter_key(at);
        if (lt_key(keys, key) && lt_index_in(common_keys, key) < 0 && lt_index_in(type->keys, key) < 0)
            lt_refuse(r, -ENOTSUP, "%s is not supported in RoPE of type \"%s\"", key, name);
    }
    return type;
}

/* attention_factor, transformers' key, is the whole factor on cos and sin. vLLM's attn_factor multiplies the one that
 * YaRN derives, and its apply_yarn_scaling: false takes that one as 1. */
static void read_yarn_magnitude(lt_key_reader *r, const json_t *keys, lt_rope *rope) {
    rope->mscale = lt_key_real(r, keys, "mscale", 0);
    rope->mscale_all_dim = lt_key_real(r, keys, "mscale_all_dim", 0);
    bool is_derived = lt_key_flag(r, keys, "apply_yarn_scaling", true);
    double multiplier = lt_key_real(r, keys, "attn_factor", 1);
    double given = lt_key_real(r, keys, "attention_factor", 0);
    if (multiplier != 1 || !is_derived) {
        double implied = multiplier * (is_derived ? lt_rope_amplitude(rope) : 1);
        if (given > 0 && fabs(given - implied) > 1e-3 * given)
            lt_refuse(r, -EINVAL, "attention_factor is %g, but attn_factor and apply_yarn_scaling imply %g", given,
                      implied);
        given = given > 0 ? given : implied;
    }
    rope->attention_factor = given;
}

json_t *lt_rope_keys(lt_key_reader *r, const json_t *root) {
    json_t *scaling = lt_key_object(r, root, "rope_scaling");
    return json_object_size(scaling) ? scaling : lt_key_object(r, root, "rope_parameters");
}

lt_rope lt_read_rope(lt_key_reader *r, const json_t *root, json_t *keys, int32_t dim, double theta, double fraction) {
    lt_rope rope = {.kind = read_type(r, keys)->kind, .dim = dim, .theta = lt_key_real(r, keys, "rope_theta", theta)};
    if (rope.theta <= 1)
        lt_refuse(r, -EINVAL, "rope_theta must be greater than 1");
    lt_expect_number(r, lt_key(keys, "partial_rotary_factor") ? keys : root, "partial_rotary_factor", fraction);
    if (rope.kind == LT_ROPE_PLAIN) {
        if (lt_key_real(r, keys, "factor", 1) != 1)
            lt_refuse(r, -EINVAL, "RoPE has a factor, but no rope_type that uses one");
        return rope;
    }
    rope.factor = lt_key_real(r, keys, "factor", LT_REQUIRED);
    /* As in transformers, the key at the top level wins. */
    static const char original[] = "original_max_position_embeddings";
    double longest = lt_key_real(r, root, "max_position_embeddings", LT_REQUIRED);
    rope.original_positions = lt_key_real(r, lt_key(root, original) ? root : keys, original, longest);
    if (rope.kind == LT_ROPE_YARN) {
        rope.beta_fast = lt_key_real(r, keys, "beta_fast", 32);
        rope.beta_slow = lt_key_real(r, keys, "beta_slow", 1);
        rope.truncate = lt_key_flag(r, keys, "truncate", true);
        lt_expect_number(r, keys, "extrapolation_factor", 1);
        read_yarn_magnitude(r, keys, &rope);
    } else if (rope.kind == LT_ROPE_LLAMA3) {
        rope.low_freq_factor = lt_key_real(r, keys, "low_freq_factor", LT_REQUIRED);
        rope.high_freq_factor = lt_key_real(r, keys, "high_freq_factor", LT_REQUIRED);
        if (rope.high_freq_factor <= rope.low_freq_factor)
            lt_refuse(r, -EINVAL, "high_freq_factor must be greater than low_freq_factor");
    }
    return rope;
}

lt_rope lt_read_only_rope(lt_key_reader *r, const json_t *root, int32_t dim) {
    double theta = lt_key_real(r, root, "rope_theta", 10000);
    theta = lt_key_real(r, lt_key(root, "rope_parameters"), "rope_theta", theta);
    return lt_read_rope(r, root, lt_rope_keys(r, root), dim, theta, 1);
}
