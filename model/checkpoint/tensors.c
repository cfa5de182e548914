/* Names and shapes of each family's tensors, in the order in which a forward pass uses them. */
#include "model/checkpoint/tensors.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/mhc.h"

static const struct {
    const char *name; /* after the prefixes of the layer and, for the three FFN matrices, of the expert */
    lt_tensor_kind kind;
    lt_split split;
    const char *v4_name;
} roles[] = {
    [LT_EMBEDDING] = {"model.embed_tokens.weight", LT_PLAIN_MATRIX, LT_SPLIT_ROWS, "embed.weight"},
    [LT_FINAL_NORM] = {"model.norm.weight", LT_NORM_VECTOR, LT_REPLICATE, "norm.weight"},
    [LT_LM_HEAD] = {"lm_head.weight", LT_PLAIN_MATRIX, LT_SPLIT_ROWS, "head.weight"},

    [LT_ATTENTION_NORM] = {"input_layernorm.weight", LT_NORM_VECTOR, LT_REPLICATE, "attn_norm.weight"},
    [LT_Q_PROJ] = {"self_attn.q_proj.weight", LT_LINEAR, LT_SPLIT_ROWS, NULL},
    [LT_Q_A_PROJ] = {"self_attn.q_a_proj.weight", LT_LINEAR, LT_REPLICATE, "attn.wq_a.weight"},
    [LT_Q_A_NORM] = {"self_attn.q_a_layernorm.weight", LT_NORM_VECTOR, LT_REPLICATE, "attn.q_norm.weight"},
    [LT_Q_B_PROJ] = {"self_attn.q_b_proj.weight", LT_LINEAR, LT_SPLIT_ROWS, "attn.wq_b.weight"},
    [LT_KV_A_PROJ] = {"self_attn.kv_a_proj_with_mqa.weight", LT_LINEAR, LT_REPLICATE, "attn.wkv.weight"},
    [LT_KV_A_NORM] = {"self_attn.kv_a_layernorm.weight", LT_NORM_VECTOR, LT_REPLICATE, "attn.kv_norm.weight"},
    [LT_KV_B_PROJ] = {"self_attn.kv_b_proj.weight", LT_LINEAR, LT_SPLIT_ROWS, NULL},
    [LT_K_PROJ] = {"self_attn.k_proj.weight", LT_LINEAR, LT_SPLIT_ROWS, NULL},
    [LT_V_PROJ] = {"self_attn.v_proj.weight", LT_LINEAR, LT_SPLIT_ROWS, NULL},
    [LT_Q_BIAS] = {"self_attn.q_proj.bias", LT_BIAS_VECTOR, LT_SPLIT_COLS, NULL},
    [LT_K_BIAS] = {"self_attn.k_proj.bias", LT_BIAS_VECTOR, LT_SPLIT_COLS, NULL},
    [LT_V_BIAS] = {"self_attn.v_proj.bias", LT_BIAS_VECTOR, LT_SPLIT_COLS, NULL},
    [LT_Q_NORM] = {"self_attn.q_norm.weight", LT_NORM_VECTOR, LT_REPLICATE, NULL},
    [LT_K_NORM] = {"self_attn.k_norm.weight", LT_NORM_VECTOR, LT_REPLICATE, NULL},
    [LT_O_PROJ] = {"self_attn.o_proj.weight", LT_LINEAR, LT_SPLIT_COLS, "attn.wo_b.weight"},
    [LT_O_BIAS] = {"self_attn.o_proj.bias", LT_BIAS_VECTOR, LT_REPLICATE, NULL},

    [LT_INDEX_Q_PROJ] = {"self_attn.indexer.wq_b.weight", LT_LINEAR, LT_REPLICATE, "attn.indexer.wq_b.weight"},
    [LT_INDEX_K_PROJ] = {"self_attn.indexer.wk.weight", LT_LINEAR, LT_REPLICATE, NULL},
    [LT_INDEX_K_NORM] = {"self_attn.indexer.k_norm.weight", LT_NORM_VECTOR, LT_REPLICATE, NULL},
    [LT_INDEX_K_BIAS] = {"self_attn.indexer.k_norm.bias", LT_BIAS_VECTOR, LT_REPLICATE, NULL},
    [LT_INDEX_WEIGHTS] = {"self_attn.indexer.weights_proj.weight", LT_PLAIN_MATRIX, LT_REPLICATE,
                          "attn.indexer.weights_proj.weight"},

    [LT_FFN_NORM] = {"post_attention_layernorm.weight", LT_NORM_VECTOR, LT_REPLICATE, "ffn_norm.weight"},
    [LT_GATE_PROJ] = {"gate_proj.weight", LT_LINEAR, LT_SPLIT_ROWS, "w1.weight"},
    [LT_UP_PROJ] = {"up_proj.weight", LT_LINEAR, LT_SPLIT_ROWS, "w3.weight"},
    [LT_DOWN_PROJ] = {"down_proj.weight", LT_LINEAR, LT_SPLIT_COLS, "w2.weight"},
    [LT_ROUTER] = {"mlp.gate.weight", LT_PLAIN_MATRIX, LT_REPLICATE, "ffn.gate.weight"},
    [LT_ROUTER_BIAS] = {"mlp.gate.e_score_correction_bias", LT_BIAS_VECTOR, LT_REPLICATE, "ffn.gate.bias"},

    [LT_ATTENTION_MHC_FN] = {NULL, LT_EXACT_MATRIX, LT_REPLICATE, "hc_attn_fn"},
    [LT_ATTENTION_MHC_BASE] = {NULL, LT_BIAS_VECTOR, LT_REPLICATE, "hc_attn_base"},
    [LT_ATTENTION_MHC_SCALE] = {NULL, LT_BIAS_VECTOR, LT_REPLICATE, "hc_attn_scale"},
    [LT_FFN_MHC_FN] = {NULL, LT_EXACT_MATRIX, LT_REPLICATE, "hc_ffn_fn"},
    [LT_FFN_MHC_BASE] = {NULL, LT_BIAS_VECTOR, LT_REPLICATE, "hc_ffn_base"},
    [LT_FFN_MHC_SCALE] = {NULL, LT_BIAS_VECTOR, LT_REPLICATE, "hc_ffn_scale"},
    [LT_HEAD_MHC_FN] = {NULL, LT_EXACT_MATRIX, LT_REPLICATE, "hc_head_fn"},
    [LT_HEAD_MHC_BASE] = {NULL, LT_BIAS_VECTOR, LT_REPLICATE, "hc_head_base"},
    [LT_HEAD_MHC_SCALE] = {NULL, LT_BIAS_VECTOR, LT_REPLICATE, "hc_head_scale"},
    [LT_COMPRESS_VALUE] = {NULL, LT_PLAIN_MATRIX, LT_REPLICATE, "attn.compressor.wkv.weight"},
    [LT_COMPRESS_GATE] = {NULL, LT_PLAIN_MATRIX, LT_REPLICATE, "attn.compressor.wgate.weight"},
    [LT_COMPRESS_POSITION] = {NULL, LT_EXACT_MATRIX, LT_REPLICATE, "attn.compressor.ape"},
    [LT_COMPRESS_NORM] = {NULL, LT_NORM_VECTOR, LT_REPLICATE, "attn.compressor.norm.weight"},
    [LT_INDEX_COMPRESS_VALUE] = {NULL, LT_PLAIN_MATRIX, LT_REPLICATE, "attn.indexer.compressor.wkv.weight"},
    [LT_INDEX_COMPRESS_GATE] = {NULL, LT_PLAIN_MATRIX, LT_REPLICATE, "attn.indexer.compressor.wgate.weight"},
    [LT_INDEX_COMPRESS_POSITION] = {NULL, LT_EXACT_MATRIX, LT_REPLICATE, "attn.indexer.compressor.ape"},
    [LT_INDEX_COMPRESS_NORM] = {NULL, LT_NORM_VECTOR, LT_REPLICATE, "attn.indexer.compressor.norm.weight"},
    [LT_SINKS] = {NULL, LT_BIAS_VECTOR, LT_SPLIT_COLS, "attn.attn_sink"},
    [LT_O_A_PROJ] = {NULL, LT_LINEAR, LT_SPLIT_ROWS, "attn.wo_a.weight"},
    [LT_EXPERT_TABLE] = {NULL, LT_ID_TABLE, LT_REPLICATE, "ffn.gate.tid2eid"},
    [LT_DRAFT_EMBEDDING_PROJ] = {NULL, LT_LINEAR, LT_REPLICATE, "e_proj.weight"},
    [LT_DRAFT_HIDDEN_PROJ] = {NULL, LT_LINEAR, LT_REPLICATE, "h_proj.weight"},

    [LT_DRAFT_EMBEDDING] = {"embed_tokens.weight", LT_PLAIN_MATRIX, LT_SPLIT_ROWS, "emb.tok_emb.weight"},
    [LT_DRAFT_EMBEDDING_NORM] = {"enorm.weight", LT_NORM_VECTOR, LT_REPLICATE, "enorm.weight"},
    [LT_DRAFT_HIDDEN_NORM] = {"hnorm.weight", LT_NORM_VECTOR, LT_REPLICATE, "hnorm.weight"},
    [LT_DRAFT_PROJ] = {"eh_proj.weight", LT_PLAIN_MATRIX, LT_REPLICATE, NULL},
    [LT_DRAFT_FINAL_NORM] = {"shared_head.norm.weight", LT_NORM_VECTOR, LT_REPLICATE, "norm.weight"},
    [LT_DRAFT_HEAD] = {"shared_head.head.weight", LT_PLAIN_MATRIX, LT_SPLIT_ROWS, "head.weight"},
};

lt_tensor_name lt_name_of(const lt_tensor *tensor) {
    char layer[32] = "";
    char ffn[32] = "";
    bool v4 = tensor->v4_name;
    if (v4 && tensor->draft)
        snprintf(layer, sizeof layer, "mtp.%d.", tensor->draft - 1);
    else if (tensor->layer != LT_NO_LAYER)
        snprintf(layer, sizeof layer, "%slayers.%d.", v4 ? "" : "model.", tensor->layer);
    if (tensor->expert >= 0)
        snprintf(ffn, sizeof ffn, "%s.experts.%d.", v4 ? "ffn" : "mlp", tensor->expert);
    else if (tensor->expert == LT_SHARED_EXPERTS)
        snprintf(ffn, sizeof ffn, "%s.shared_experts.", v4 ? "ffn" : "mlp");
    else if (tensor->role == LT_GATE_PROJ || tensor->role == LT_UP_PROJ || tensor->role == LT_DOWN_PROJ)
        snprintf(ffn, sizeof ffn, "mlp.");
    lt_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s", layer, ffn,
             v4 ? roles[tensor->role].v4_name : roles[tensor->role].name);
    return name;
}

lt_tensor_name lt_name_of_module(const lt_tensor *tensor) {
    lt_tensor_name name = lt_name_of(tensor);
    char *last = strrchr(name.text, '.');
    if (last && strcmp(last, ".weight") == 0)
        *last = '\0';
    return name;
}

lt_tensor_name lt_alias_of_module(const lt_tensor *tensor) {
    static const char *const aliases[][2] = {{"wq_a", "fused_wqa_wkv"},
                                             {"wkv", "fused_wqa_wkv"},
                                             {"w1", "gate_proj"},
                                             {"w3", "up_proj"},
                                             {"w2", "down_proj"}};
    lt_tensor_name name = lt_name_of_module(tensor);
    char *last = strrchr(name.text, '.');
    for (size_t i = 0; last && i < LT_COUNT(aliases); i++)
        if (strcmp(last + 1, aliases[i][0]) == 0)
            snprintf(last + 1, sizeof name.text - (size_t)(last + 1 - name.text), "%s", aliases[i][1]);
    return name;
}

lt_tensor_name lt_name_of_part(const lt_tensor *tensor, const char *part) {
    lt_tensor_name name = lt_name_of_module(tensor);
    size_t used = strlen(name.text);
    snprintf(name.text + used, sizeof name.text - used, ".%s", part);
    return name;
}

/* Without an array to fill it only counts. */
typedef struct lister {
    const lt_model_config *config;
    lt_inventory list;
    int32_t layer, expert;
} lister;

/* Returns the tensor's place in the list. */
static size_t add(lister *l, lt_role role, int32_t rows, int32_t cols) {
    if (l->list.tensors)
        l->list.tensors[l->list.count] = (lt_tensor){.role = role,
                                                     .kind = roles[role].kind,
                                                     .split = roles[role].split,
                                                     .layer = l->layer,
                                                     .expert = l->expert,
                                                     .v4_name = lt_is_v4(l->config),
                                                     .draft = LT_MAX(l->layer + 1 - l->config->num_hidden_layers, 0),
                                                     .rows = rows,
                                                     .cols = cols,
                                                     .format = LT_BF16,
                                                     .id_limit = l->config->n_routed_experts};
    return l->list.count++;
}

/* Adds a projection of the same input as the one at `first`, below which it is stacked on the device. */
static void stack(lister *l, size_t first, lt_role role, int32_t rows, int32_t cols) {
    size_t place = add(l, role, rows, cols);
    if (l->list.tensors)
        l->list.tensors[place].lead = (int32_t)(place - first);
}

static void add_indexer(lister *l, size_t q_a, size_t q_b) {
    const lt_model_config *c = l->config;
    stack(l, q_b, LT_INDEX_Q_PROJ, c->index_n_heads * c->index_head_dim, c->q_lora_rank);
    stack(l, q_a, LT_INDEX_K_PROJ, c->index_head_dim, c->hidden_size);
    add(l, LT_INDEX_K_NORM, 1, c->index_head_dim);
    add(l, LT_INDEX_K_BIAS, 1, c->index_head_dim);
    add(l, LT_INDEX_WEIGHTS, c->index_n_heads, c->hidden_size);
}

static void add_latent_attention(lister *l) {
    const lt_model_config *c = l->config;
    int32_t heads = c->num_attention_heads;
    int32_t query_width = heads * (c->qk_nope_head_dim + c->qk_rope_head_dim);
    size_t first = l->list.count;
    size_t q_b = 0;
    if (c->q_lora_rank) {
        add(l, LT_Q_A_PROJ, c->q_lora_rank, c->hidden_size);
        add(l, LT_Q_A_NORM, 1, c->q_lora_rank);
        q_b = add(l, LT_Q_B_PROJ, query_width, c->q_lora_rank);
    } else {
        add(l, LT_Q_PROJ, query_width, c->hidden_size);
    }
    stack(l, first, LT_KV_A_PROJ, c->kv_lora_rank + c->qk_rope_head_dim, c->hidden_size);
    add(l, LT_KV_A_NORM, 1, c->kv_lora_rank);
    if (c->index_topk)
        add_indexer(l, first, q_b);
    add(l, LT_KV_B_PROJ, heads * (c->qk_nope_head_dim + c->v_head_dim), c->kv_lora_rank);
    add(l, LT_O_PROJ, c->hidden_size, heads * c->v_head_dim);
}

static void add_grouped_attention(lister *l) {
    const lt_model_config *c = l->config;
    int32_t query_width = c->num_attention_heads * c->head_dim;
    int32_t key_width = c->num_key_value_heads * c->head_dim;
    size_t first = add(l, LT_Q_PROJ, query_width, c->hidden_size);
    stack(l, first, LT_K_PROJ, key_width, c->hidden_size);
    stack(l, first, LT_V_PROJ, key_width, c->hidden_size);
    if (c->qkv_bias) {
        add(l, LT_Q_BIAS, 1, query_width);
        add(l, LT_K_BIAS, 1, key_width);
        add(l, LT_V_BIAS, 1, key_width);
    }
    if (c->qk_norm) {
        add(l, LT_Q_NORM, 1, c->head_dim);
        add(l, LT_K_NORM, 1, c->head_dim);
    }
    add(l, LT_O_PROJ, c->hidden_size, query_width);
    if (c->o_bias)
        add(l, LT_O_BIAS, 1, c->hidden_size);
}

static void add_mhc(lister *l, lt_role fn) {
    int32_t numbers = fn == LT_HEAD_MHC_FN ? LT_STREAMS : LT_MHC_NUMBERS;
    add(l, fn, numbers, LT_STREAMS * l->config->hidden_size);
    add(l, fn + 1, 1, numbers);
    add(l, fn + 2, 1, fn == LT_HEAD_MHC_FN ? 1 : 3);
}

static void add_compressor(lister *l, lt_role value, int32_t ratio, int32_t width) {
    int32_t channels = lt_compressor_channels(ratio, width);
    add(l, value, channels, l->config->hidden_size);
    add(l, value + 1, channels, l->config->hidden_size);
    add(l, value + 2, ratio, channels);
    add(l, value + 3, 1, width);
}

static void add_compressed_attention(lister *l) {
    const lt_model_config *c = l->config;
    int32_t ratio = l->layer < c->num_hidden_layers ? c->compress_ratios[l->layer] : 0;
    int32_t query_width = c->num_attention_heads * c->head_dim;
    add_mhc(l, LT_ATTENTION_MHC_FN);
    size_t q_a = add(l, LT_Q_A_PROJ, c->q_lora_rank, c->hidden_size);
    add(l, LT_Q_A_NORM, 1, c->q_lora_rank);
    size_t q_b = add(l, LT_Q_B_PROJ, query_width, c->q_lora_rank);
    stack(l, q_a, LT_KV_A_PROJ, c->head_dim, c->hidden_size);
    add(l, LT_KV_A_NORM, 1, c->head_dim);
    if (ratio)
        add_compressor(l, LT_COMPRESS_VALUE, ratio, c->head_dim);
    if (ratio == LT_INDEXED_RATIO) {
        add_compressor(l, LT_INDEX_COMPRESS_VALUE, ratio, c->index_head_dim);
        stack(l, q_b, LT_INDEX_Q_PROJ, c->index_n_heads * c->index_head_dim, c->q_lora_rank);
        add(l, LT_INDEX_WEIGHTS, c->index_n_heads, c->hidden_size);
    }
    add(l, LT_SINKS, 1, c->num_attention_heads);
    add(l, LT_O_A_PROJ, c->o_groups * c->o_lora_rank, query_width / c->o_groups);
    add(l, LT_O_PROJ, c->hidden_size, c->o_groups * c->o_lora_rank);
    add_mhc(l, LT_FFN_MHC_FN);
}

static void add_ffn(lister *l, int32_t expert, int32_t width) {
    l->expert = expert;
    size_t gate = add(l, LT_GATE_PROJ, width, l->config->hidden_size);
    stack(l, gate, LT_UP_PROJ, width, l->config->hidden_size);
    add(l, LT_DOWN_PROJ, l->config->hidden_size, width);
    l->expert = LT_NO_EXPERT;
}

static void add_layer(lister *l, int32_t layer) {
    const lt_model_config *c = l->config;
    l->layer = layer;
    add(l, LT_ATTENTION_NORM, 1, c->hidden_size);
    if (c->attention == LT_LATENT_ATTENTION)
        add_latent_attention(l);
    else if (lt_is_v4(c))
        add_compressed_attention(l);
    else
        add_grouped_attention(l);
    add(l, LT_FFN_NORM, 1, c->hidden_size);
    if (!lt_layer_has_experts(c, layer)) {
        add_ffn(l, LT_NO_EXPERT, c->intermediate_size);
        return;
    }
    add(l, LT_ROUTER, c->n_routed_experts, c->hidden_size);
    if (layer < c->num_hash_layers)
        add(l, LT_EXPERT_TABLE, c->vocab_size, c->num_experts_per_tok);
    else if (c->router_bias)
        add(l, LT_ROUTER_BIAS, 1, c->n_routed_experts);
    for (int32_t expert = 0; expert < c->n_routed_experts; expert++)
        add_ffn(l, expert, c->moe_intermediate_size);
    if (c->n_shared_experts)
        add_ffn(l, LT_SHARED_EXPERTS, c->n_shared_experts * c->moe_intermediate_size);
}

static void add_v4_drafter(lister *l) {
    int32_t hidden = l->config->hidden_size;
    add(l, LT_DRAFT_EMBEDDING_NORM, 1, hidden);
    add(l, LT_DRAFT_HIDDEN_NORM, 1, hidden);
    add(l, LT_DRAFT_EMBEDDING_PROJ, hidden, hidden);
    add(l, LT_DRAFT_HIDDEN_PROJ, hidden, hidden);
    add_mhc(l, LT_HEAD_MHC_FN);
    add(l, LT_DRAFT_FINAL_NORM, 1, hidden);
    add(l, LT_DRAFT_EMBEDDING, l->config->vocab_size, hidden);
    add(l, LT_DRAFT_HEAD, l->config->vocab_size, hidden);
}

static lt_inventory list(const lt_model_config *c, lt_tensor *tensors) {
    lister l = {.config = c, .list.tensors = tensors, .layer = LT_NO_LAYER, .expert = LT_NO_EXPERT};
    add(&l, LT_EMBEDDING, c->vocab_size, c->hidden_size);
    for (int32_t layer = 0; layer < c->num_hidden_layers; layer++)
        add_layer(&l, layer);
    l.layer = LT_NO_LAYER;
    if (lt_is_v4(c))
        add_mhc(&l, LT_HEAD_MHC_FN);
    add(&l, LT_FINAL_NORM, 1, c->hidden_size);
    if (!c->tie_word_embeddings)
        add(&l, LT_LM_HEAD, c->vocab_size, c->hidden_size);
    l.list.main_count = l.list.count;

    for (int32_t i = 0; i < c->num_nextn_predict_layers; i++) {
        add_layer(&l, c->num_hidden_layers + i);
        if (lt_is_v4(c)) {
            add_v4_drafter(&l);
            continue;
        }
        add(&l, LT_DRAFT_EMBEDDING, c->vocab_size, c->hidden_size);
        add(&l, LT_DRAFT_EMBEDDING_NORM, 1, c->hidden_size);
        add(&l, LT_DRAFT_HIDDEN_NORM, 1, c->hidden_size);
        add(&l, LT_DRAFT_PROJ, c->hidden_size, 2 * c->hidden_size);
        add(&l, LT_DRAFT_FINAL_NORM, 1, c->hidden_size);
        add(&l, LT_DRAFT_HEAD, c->vocab_size, c->hidden_size);
    }
    return l.list;
}

int lt_inventory_make(const lt_model_config *config, lt_inventory *inventory, lt_error *error) {
    lt_tensor *tensors = calloc(list(config, NULL).count, sizeof *tensors);
    if (!tensors)
        return lt_fail(error, -ENOMEM, "out of memory");
    *inventory = list(config, tensors);
    return 0;
}

void lt_inventory_free(lt_inventory *inventory) {
    free(inventory->tensors);
    *inventory = (lt_inventory){0};
}

lt_totals lt_inventory_totals(const lt_inventory *inventory, const lt_model_config *config) {
    lt_totals totals = {.tensors = inventory->count};
    for (size_t i = 0; i < inventory->count; i++) {
        const lt_tensor *t = &inventory->tensors[i];
        uint64_t elements = (uint64_t)t->rows * (uint64_t)t->cols;
        if (t->v4_name && (t->role == LT_DRAFT_EMBEDDING || t->role == LT_DRAFT_HEAD)) {
            totals.tensors--;
        } else if (t->format == LT_FP8) {
            totals.tensors++;
            totals.bytes +=
                elements + (config->fp4_experts ? 1 : sizeof(float)) * lt_scale_rows(t->rows) * lt_scale_rows(t->cols);
        } else if (t->format == LT_NVFP4) {
            totals.tensors += 3;
            totals.bytes += elements / 2 + elements / LT_NVFP4_GROUP + 2 * sizeof(float);
        } else if (t->format == LT_MXFP4) {
            totals.tensors++;
            totals.bytes += elements / 2 + elements / LT_MXFP4_GROUP;
        } else if (t->kind == LT_ID_TABLE) {
            totals.bytes += elements * sizeof(int64_t);
        } else {
            bool f32 = t->role == LT_ROUTER_BIAS || (lt_is_vector(t) && config->f32_norms) ||
                       t->kind == LT_EXACT_MATRIX || (t->kind == LT_BIAS_VECTOR && t->v4_name);
            totals.bytes += elements * lt_dtype_bytes(f32 ? LT_F32 : LT_BF16);
        }
    }
    return totals;
}
