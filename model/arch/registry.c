/* The list of architectures, and the keys of config.json that all of them have. */
#include "model/arch/registry.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/integer.h"
#include "model/arch/arch.h"
#include "model/checkpoint/files.h"
#include "model/config/sections.h"

/* A line for each folder of model/arch/, which defines the table lt_arch_FOLDER. */
#define EACH_ARCH(X)                                                                                                   \
    X(deepseek_v3)                                                                                                     \
    X(deepseek_v4)                                                                                                     \
    X(deepseek_v41)                                                                                                    \
    X(dense)

#define DECLARE(folder) extern const lt_arch lt_arch_##folder;
#define ADDRESS(folder) &lt_arch_##folder,
EACH_ARCH(DECLARE)
static const lt_arch *const archs[] = {EACH_ARCH(ADDRESS)};

enum { MAX_VOCAB = 1 << 22 };

static const lt_family *find_family(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    const char *model_type = lt_key_text(r, root, "model_type", NULL);
    if (!model_type) {
        lt_refuse(r, -EINVAL, "model_type is missing");
        return NULL;
    }
    char known[256] = "";
    for (size_t i = 0; i < LT_COUNT(archs); i++) {
        c->arch = archs[i];
        for (const lt_family *family = archs[i]->families; family->model_type; family++) {
            if (strcmp(model_type, family->model_type) == 0)
                return family;
            size_t used = strlen(known);
            snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", family->model_type);
        }
    }
    lt_refuse(r, -ENOTSUP, "model_type \"%s\" is not supported (these are: %s)", model_type, known);
    return NULL;
}

/* Keys with which other models, and forks of these, change the mathematics while the tensors stay the same. */
static void refuse_variants(lt_key_reader *r, const json_t *root) {
    static const char *const switches[] = {"mlp_bias",
                                           "attn_logit_softcapping",
                                           "final_logit_softcapping",
                                           "clip_qkv",
                                           "attention_multiplier",
                                           "query_pre_attn_scalar",
                                           "scale_depth",
                                           "attention_chunk_size",
                                           "dual_chunk_attention_config",
                                           "llama_4_scaling",
                                           "no_rope_layers",
                                           "use_mrope",
                                           "alibi",
                                           "mla_scale_q_lora",
                                           "mla_scale_kv_lora",
                                           "mla_use_nope",
                                           "use_bidirectional_attention"};
    static const char *const factors[] = {"embedding_multiplier", "residual_multiplier", "logit_scale",
                                          "logits_scaling",       "scale_emb",           "rotary_pct"};
    for (size_t i = 0; i < LT_COUNT(switches); i++)
        lt_expect_unset(r, root, switches[i]);
    for (size_t i = 0; i < LT_COUNT(factors); i++)
        lt_expect_number(r, root, factors[i], 1);
    lt_expect_flag(r, root, "is_causal", true);
    if (strcmp(lt_key_text(r, root, "hidden_act", "silu"), "swish") != 0) /* another name for SiLU */
        lt_expect_text(r, root, "hidden_act", "silu");
}

/* Its keys take the place of the top level's. */
static void lift_section(lt_key_reader *r, json_t *root, const char *key) {
    json_t *section = json_incref(lt_key_object(r, root, key));
    if (!section)
        lt_refuse(r, -EINVAL, "%s is missing", key);
    else if (json_object_update(root, section) != 0)
        lt_refuse(r, -ENOMEM, "out of memory");
    json_decref(section);
}

static void read_model(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    const lt_family *family = find_family(r, root, c);
    if (!family)
        return;
    c->model_type = family->model_type;
    if (family->section)
        lift_section(r, (json_t *)root, family->section);
    c->vocab_size = lt_key_int(r, root, "vocab_size", LT_REQUIRED, 1, MAX_VOCAB);
    c->hidden_size = lt_key_dim(r, root, "hidden_size", LT_REQUIRED, LT_MAX_WIDTH);
    c->num_hidden_layers = lt_key_int(r, root, "num_hidden_layers", LT_REQUIRED, 1, LT_MAX_LAYERS);
    c->num_attention_heads = lt_key_int(r, root, "num_attention_heads", LT_REQUIRED, 1, LT_MAX_HEADS);
    c->max_position_embeddings = lt_key_int(r, root, "max_position_embeddings", LT_REQUIRED, 2, LT_MAX_POSITIONS);
    c->rms_norm_eps = lt_key_epsilon(r, root, "rms_norm_eps", 1e-6);
    c->tie_word_embeddings = lt_key_flag(r, root, "tie_word_embeddings", false);
    refuse_variants(r, root);
    family->read_config(r, root, c);
    if (c->swiglu_limit == 0)
        lt_expect_unset(r, root, "swiglu_limit");
    lt_read_quantization(r, root, c);
}

static int read_file(const char *path, lt_config_reader *read, lt_model_config *config, lt_error *error) {
    json_error_t fault;
    json_t *root = json_load_file(path, JSON_DECODE_INT_AS_REAL, &fault);
    if (!root && json_error_code(&fault) == json_error_cannot_open_file)
        return lt_fail(error, -ENOENT, "cannot open %s: %s", path, strerror(errno));
    if (!root)
        return lt_fail(error, -EINVAL, "%s, line %d: %s", path, fault.line, fault.text);
    lt_error cause;
    lt_key_reader r = {.error = &cause};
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
        status = read_file(path, lt_read_hf_quant_config, &read, error);
    if (!status)
        *config = read;
    return status;
}
