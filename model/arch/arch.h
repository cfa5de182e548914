/* An architecture and its drafter, as tables. Shared code reaches a model's particulars only through these. */
#pragma once

#include "model/config/config.h"
#include "model/config/keys.h"

struct lt_attention_sublayer;
struct lt_bump;
struct lt_cache_spec;
struct lt_model;
struct lt_pass;
struct lt_runner_info;
struct lt_runner_options;
struct lt_step;
struct lt_v4_copy;
struct lt_weight_builder;

/* Reads a family's own keys into a config that has the common ones, and refuses what it does not implement. */
typedef void lt_config_reader(lt_key_reader *r, const json_t *root, lt_model_config *c);

typedef struct lt_family {
    const char *model_type;
    lt_config_reader *read_config;
    const char *section; /* the object of a multimodal config that has the text model's keys, or NULL */
} lt_family;

/* How checkpoints spell the tensors that shared code declares. Names within a layer leave out its prefix. */
typedef struct lt_naming {
    const char *embedding, *final_norm, *head;
    const char *layers; /* what comes before a layer's number */
    const char *attention_norm, *ffn_norm;
    const char *dense_ffn, *routed_experts, *shared_experts; /* what comes before an FFN's three matrices */
    const char *gate, *up, *down;
    const char *router, *router_bias, *expert_table;
    const char *block_scales; /* what takes the place of "weight" in the name of FP8's and MXFP4's scales */
} lt_naming;

/* Stored tensors that are left unloaded, with a line in the log. */
typedef struct lt_skipped {
    const char *pattern; /* for fnmatch with FNM_EXTMATCH */
    const char *name, *reason;
} lt_skipped;

/* Speculative decoding's draft model. A family's config reader chooses it, and sets config->draft_layers. */
typedef struct lt_drafter {
    const char *name; /* for messages: "MTP layer" */
    int32_t max_drafts;
    int32_t block_rows; /* as lt_runner_info.draft_block */
    /* Its layers are numbered on from the model's. Its other weights go into lt_weights.draft. */
    void (*declare_weights)(struct lt_weight_builder *);
    /* Takes lt_buffers.draft. The memory is its own unless `shares_ffn_memory`: then it lies over the attention's
     * buffers, after the FFN's, and lasts only until the next layer runs. */
    void (*lay_out_buffers)(struct lt_model *, struct lt_bump *);
    bool shares_ffn_memory;
    /* After the main pass and its acceptance: fills the drafter's cache, and leaves the step's drafts in the slots. */
    void (*run)(const struct lt_pass *main, const struct lt_step *);
} lt_drafter;

typedef struct lt_arch {
    const lt_family *families; /* ends with a zeroed entry */
    const lt_naming *naming;
    const lt_skipped *skipped; /* ends with a zeroed entry; may be NULL */
    /* Whether it was trained with MXFP4 routed experts, and so with no other matrix in 4 bits. */
    bool has_fp4_experts;
    bool takes_fine_scales;    /* whether every kernel of its forward pass reads FP8 with 32 x 32 scales */
    uint64_t extra_work_bytes; /* what its work buffers may take on a GPU beyond the usual allowance */

    /* Every tensor but the drafter's, with model/weights/declare.h. */
    void (*declare_weights)(struct lt_weight_builder *);
    /* Fills what it has taken with lt_declare_derived, from the config and the tokenizer. May be NULL. */
    int (*upload_derived)(const struct lt_model *, const struct lt_runner_options *, lt_error *);
    /* Given a rank's config, and a spec with `dtype` and `layers`. */
    void (*declare_cache)(const lt_model_config *, struct lt_cache_spec *);
    /* Takes the work buffers of attention and of the FFN, under the model's limits. */
    void (*lay_out_buffers)(struct lt_model *, struct lt_bump *);
    /* Once the buffers are laid out: whether attention has a tuned kernel, and what it adds to prefill. */
    void (*assess_attention)(const struct lt_model *, struct lt_runner_info *);
    /* Queues a whole step. What it queues depends on the addresses and counts in the step alone, so it can be a graph.
     */
    void (*forward)(const struct lt_model *, const struct lt_step *);

    /* For an architecture whose `forward` is lt_run_decoder. */
    const struct lt_attention_sublayer *attention;
    /* For a cache with state in its slots: queues copies between slots and snapshots, from a list in device memory. */
    void (*copy_snapshots)(const struct lt_model *, const struct lt_v4_copy *, int32_t copies);
    /* Prints `latent-model inspect`'s lines on what is particular to the model. May be NULL. */
    void (*describe)(const lt_model_config *);
} lt_arch;
