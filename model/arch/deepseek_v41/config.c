/* config.json of DeepSeek-V4.1. The keys that it shares with V4 are read by V4's code. */
#include <errno.h>
#include <inttypes.h>

#include "model/arch/deepseek_v41/deepseek_v41.h"

enum { MAX_PRIME = 1 << 26 }; /* so that a table's rows can be counted in 32 bits */

int32_t lt_v41_latest(const lt_model_config *c, int32_t layer, int roles) {
    while (layer >= 0 && !lt_v41_is(c, layer, roles))
        layer--;
    return layer;
}

/* Gives `role` to the layers that a key lists, by rising number, and returns their count. */
static int32_t read_role(lt_key_reader *r, const json_t *root, const char *key, int role, lt_model_config *c) {
    const json_t *list = lt_key(root, key);
    int32_t count = 0;
    for (int32_t before = -1; (size_t)count < json_array_size(list); count++) {
        before = lt_key_int_at(r, list, key, count, before + 1, c->num_hidden_layers - 1);
        if (r->status)
            return 0;
        LT_OWN(lt_v41_config, c->own)->roles[before] |= role;
    }
    if (list && !json_is_array(list))
        lt_refuse(r, -EINVAL, "%s must be a list of layers", key);
    return count;
}

static void read_candidates(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    lt_v41_config *own = LT_OWN(lt_v41_config, c->own);
    if (!lt_key(root, "candidate_source_layer_id"))
        return;
    int32_t source = lt_key_int(r, root, "candidate_source_layer_id", LT_REQUIRED, 0, c->num_hidden_layers - 1);
    own->candidate_blocks = lt_key_int(r, root, "candidate_topk_blocks", LT_REQUIRED, 1, LT_MAX_POSITIONS / 8);
    own->roles[source] |= LT_CANDIDATE_SOURCE;
    lt_expect_number(r, root, "candidate_block_size", LT_V41_BLOCK_KEYS);
    if (!lt_v41_is(c, source, LT_INDEX_SOURCE) || source < lt_v41_latest(c, c->num_hidden_layers, LT_KV_SOURCE))
        lt_refuse(r, -ENOTSUP, "candidate_source_layer_id must be an index source that no KV source follows");
    if ((own->candidate_blocks - 1) * LT_V41_BLOCK_KEYS < c->index_topk)
        lt_refuse(r, -ENOTSUP, "candidate_topk_blocks %d leaves too few entries for index_topk %d",
                  own->candidate_blocks, c->index_topk);
}

static void read_attention(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    lt_v4_read_ratios(r, lt_key(root, "compress_ratios"), 1, 2, c);
    lt_expect_unset(r, root, "layer_types");
    lt_expect_number(r, root, "index_head_dim", LT_V41_INDEX_DIM);
    if (c->index_n_heads > LT_V41_MAX_INDEX_HEADS)
        lt_refuse(r, -ENOTSUP, "index_n_heads is supported only up to %d", LT_V41_MAX_INDEX_HEADS);
    read_role(r, root, "kv_source_layer_ids", LT_KV_SOURCE, c);
    read_role(r, root, "index_source_layer_ids", LT_INDEX_SOURCE, c);
    for (int32_t layer = 0; layer < c->num_hidden_layers; layer++) {
        int32_t ratio = c->compress_ratios[layer], source = lt_v41_latest(c, layer, LT_KV_SOURCE);
        if (ratio ? source < 0 || c->compress_ratios[source] != ratio
                  : lt_v41_is(c, layer, LT_KV_SOURCE | LT_INDEX_SOURCE))
            lt_refuse(r, -EINVAL, "compress_ratios gives layer %d the ratio %d, which its sources do not have", layer,
                      ratio);
        if (source == layer && !lt_v41_is(c, layer, LT_INDEX_SOURCE))
            lt_refuse(r, -ENOTSUP, "layer %d is in kv_source_layer_ids, and so must be in index_source_layer_ids",
                      layer);
    }
    read_candidates(r, root, c);
}

static void read_engram_tables(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    lt_v41_config *own = LT_OWN(lt_v41_config, c->own);
    for (int32_t layer = 0, i = 0; layer < c->num_hidden_layers && !r->status; layer++) {
        if (!lt_v41_is(c, layer, LT_HAS_ENGRAM))
            continue;
        lt_engram_hash hash;
        own->engram_layer_ids[i] = layer;
        own->engram_rows[i] =
            lt_key_int_at(r, lt_key(root, "engram_num_embeddings"), "engram_num_embeddings", i, 1, INT32_MAX);
        int64_t hashed = lt_engram_hash_of(own, i, &hash);
        if (hashed != own->engram_rows[i++])
            lt_refuse(r, -EINVAL, "engram_num_embeddings must be %" PRId64 " for layer %d, the sum of its primes",
                      hashed, layer);
    }
}

static void read_engram(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    lt_v41_config *own = LT_OWN(lt_v41_config, c->own);
    own->engram_layers = read_role(r, root, "engram_layer_ids", LT_HAS_ENGRAM, c);
    if (!own->engram_layers)
        return;
    if (own->engram_layers > LT_MAX_ENGRAM_LAYERS)
        lt_refuse(r, -ENOTSUP, "engram_layer_ids is supported only with up to %d layers", LT_MAX_ENGRAM_LAYERS);
    int32_t lengths = lt_key_int(r, root, "engram_max_ngram_size", LT_REQUIRED, 2, LT_ENGRAM_TOKENS) - 1;
    own->engram_heads =
        lt_key_int(r, root, "engram_n_heads", LT_REQUIRED, 1, LT_ENGRAM_MAX_COLUMNS / LT_MAX(lengths, 1));
    own->engram_columns = lengths * own->engram_heads;
    own->engram_dim = lt_key_dim(r, root, "engram_head_dim", LT_REQUIRED, LT_MAX_HEAD_DIM);
    own->engram_first_prime = lt_key_int(r, root, "engram_vocab_size", LT_REQUIRED, 2, MAX_PRIME / 2);
    own->engram_classes = lt_key_int(r, root, "engram_compressed_vocab_size", LT_REQUIRED, 1, c->vocab_size);
    own->engram_pad_token = lt_key_int(r, root, "engram_pad_token_id", LT_REQUIRED, 0, c->vocab_size - 1);
    if (own->engram_dim % LT_ENGRAM_SCALE_GROUP)
        lt_refuse(r, -ENOTSUP, "engram_head_dim must be a multiple of %d", LT_ENGRAM_SCALE_GROUP);
    if (c->hidden_size % (16 * c->o_groups)) /* ranks divide Engram's projection as they do the groups of heads */
        lt_refuse(r, -ENOTSUP, "hidden_size must be a multiple of 16 times o_groups");
    read_engram_tables(r, root, c);
}

static const lt_dspark_variant dspark = {.targets_precede_layers = true,
                                         .markov_embedding = "markov_head.embed.weight",
                                         .markov_head = "markov_head.head.weight",
                                         .declare_layer = lt_v41_declare_layer};

static void read_v41(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    c->model_type = "deepseek_v41";
    c->hc_lags = c->shares_entries = true;
    c->image_token = lt_key_int(r, root, "image_token_id", 0, 0, c->vocab_size - 1);
    if (c->num_hidden_layers > LT_V41_MAX_LAYERS)
        lt_refuse(r, -ENOTSUP, "num_hidden_layers is supported only up to %d", LT_V41_MAX_LAYERS);
    lt_v4_read_shared_keys(r, root, 0, "fp4", c);
    lt_dspark_read_config(r, root, &dspark, c);
    if (!r->status)
        read_attention(r, root, c);
    if (!r->status)
        read_engram(r, root, c);
}

/* The second is the text model saved alone. */
const lt_family lt_v41_families[] = {
    {"deepseek_v41", read_v41, "text_config"}, {"deepseek_v41_text", read_v41, NULL}, {0}};
