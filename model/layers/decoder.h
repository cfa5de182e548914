/* The pre-norm decoder with one residual stream, which architectures complete with MLA or GQA. */
#pragma once

#include "model/arch/arch.h"
#include "model/layers/sublayers.h"
#include "model/weights/declare.h"

/* What differs between MLA and GQA. */
typedef struct lt_attention_sublayer {
    /* Once for a pass, before any layer attends or stores indexer keys. May be NULL. */
    void (*plan)(const lt_pass *p);
    /* From buffers->qkv to the cache, and with `attends` on to buffers->heads. */
    void (*run)(const lt_pass *p, const lt_layer_weights *w, int32_t layer, bool attends);
} lt_attention_sublayer;

extern const lt_attention_sublayer lt_mla_sublayer, lt_gqa_sublayer;
extern const lt_naming lt_transformers_naming;

typedef void lt_attention_declarer(lt_weight_builder *b, lt_layer_weights *w);

/* The embedding, the layers and the head. */
void lt_declare_decoder(lt_weight_builder *b, lt_attention_declarer *declare_attention);
/* One layer, which checkpoints give `number`. */
void lt_declare_decoder_layer(lt_weight_builder *b, int32_t layer, int32_t number,
                              lt_attention_declarer *declare_attention);

/* Entries for an lt_arch. */
void lt_decoder_lay_out(lt_model *model, lt_bump *bump);
void lt_run_decoder(const lt_model *model, const lt_step *step);
void lt_declare_mla_cache(const lt_model_config *config, lt_cache_spec *spec);
void lt_declare_gqa_cache(const lt_model_config *config, lt_cache_spec *spec);
void lt_assess_mla(const lt_model *model, lt_runner_info *info);
void lt_assess_gqa(const lt_model *model, lt_runner_info *info);

void lt_plan_attention(const lt_pass *p);
/* The attention sublayer's first half, from the residual stream to the layer's cache. */
void lt_store_keys(const lt_pass *p, int32_t layer);
void lt_run_layers(lt_pass *p, int32_t first, int32_t end);

/* ---- MLA's parts in other files ---- */

enum { LT_LATENT_REGION, LT_INDEXER_REGION };

lt_mla_cache lt_latent_cache(const lt_model *model, int32_t layer);
/* The indexer, in order: from buffers->normed to its heads' weights, from qkv and query to its cache, and on to its
 * choice. */
void lt_weigh_index_heads(const lt_pass *p, const lt_layer_weights *w);
void lt_store_index(const lt_pass *p, int32_t layer);
void lt_choose_positions(const lt_pass *p, int32_t layer);
