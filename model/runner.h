/* A loaded model with its KV pool, which runs ragged batches. The caller decides which pages and slots hold what.
 * One thread at a time may use a runner. */
#pragma once

#include "kernels/comm/group.h"
#include "model/parallel/strategy.h"

typedef struct lt_runner lt_runner;
typedef struct lt_step_shape lt_step_shape;

enum { LT_MAX_MTP_DRAFTS = 3 }; /* DSpark makes up to LT_MAX_DRAFTS */

typedef enum lt_quantize { LT_QUANTIZE_OFF, LT_QUANTIZE_FP8, LT_QUANTIZE_NVFP4 } lt_quantize;

/* What the prefix cache is made of. */
typedef enum lt_block_kind { LT_PAGE_BLOCK, LT_SNAPSHOT_BLOCK, LT_BLOCK_KINDS } lt_block_kind;
/* Where the row tables (V4.1's Engram) lie. AUTO takes the device if a roomy KV cache still fits there. */
typedef enum lt_table_place { LT_TABLES_AUTO, LT_TABLES_ON_DEVICE, LT_TABLES_ON_HOST } lt_table_place;

/* An allocation that outlives the process. It goes into lt_runner_open as an earlier process left it, and comes out as
 * the one in use. */
typedef struct lt_persistent {
    int fd; /* the caller's; -1 for none */
    uint64_t fingerprint, bytes;
    int32_t pages;         /* of a pool */
    const char *objection; /* why it must not be used, or NULL */
    bool was_adopted;
} lt_persistent;

typedef struct lt_persistent_memory {
    lt_persistent weights, pool;
    lt_persistent tables; /* row tables in host memory, which keep_weights keeps too */
    /* Must close every descriptor of the allocation, other processes' too, and set `fd` to -1. */
    void (*drop)(const struct lt_persistent_memory *memory, lt_persistent *persistent, const char *reason);
    /* Called once fresh weights are complete, before the warm-up, so that they outlive its failure. May be NULL. */
    void (*keep_weights)(struct lt_persistent_memory *memory);
} lt_persistent_memory;

/* A size of 0 leaves the choice to the runner. */
typedef struct lt_runner_options {
    const char *model_dir;
    lt_dtype kv_dtype;
    int64_t kv_tokens;
    int32_t max_context, max_batch, prefill_chunk;
    bool graphs;
    bool check_finite; /* has `log` name the first NaN or infinity of each step; not with graphs */
    lt_quantize quantize;
    lt_table_place tables;
    bool drafter;         /* loads the model's drafter, if it has one */
    int32_t fixed_drafts; /* the number that every step asks for, which needs a drafter; 0 if it varies */
    bool synthetic_weights;
    int32_t synthetic_layers;
    bool no_snapshots;                /* for a caller that keeps no prefix cache */
    bool takes_reserve;               /* for a caller that has checked that the sizes which it gives still fit */
    lt_persistent_memory *persistent; /* or NULL. An adopted pool keeps the content of all pages but its last. */

    /* With several ranks, all open a runner with the same options, and each with its own group, which outlives the
     * runner. They end up with the same sizes in lt_runner_info, and adopt their pools either all or none. */
    lt_layout layout;
    lt_group *group;

    /* Called one at a time, from any thread, during lt_runner_open. `progress` returns false to give up (-ECANCELED).
     */
    void (*log)(void *context, const char *line);
    void (*stage)(void *context, const char *name); /* the next stage begins, such as "warming up"; may be NULL */
    bool (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
} lt_runner_options;

static inline void lt_begin_stage(const lt_runner_options *options, const char *name) {
    if (options->stage)
        options->stage(options->context, name);
}

/* What attention adds to the work of a prompt's chunk, in one of its forms. */
typedef struct lt_attention_cost {
    int32_t parity;     /* the position at which a prompt's token costs twice what its first does; 0 if none does */
    int32_t setup_rows; /* preparing the context's K and V for a chunk costs as much as so many more query tokens */
} lt_attention_cost;

typedef struct lt_prefill_cost {
    lt_attention_cost paged;    /* straight from the cache; in MLA, the absorbed form */
    lt_attention_cost expanded; /* MLA's expanded form */
    int32_t expanded_rows;      /* the shortest chunk that takes the expanded form; 0 if none does */
} lt_prefill_cost;

typedef struct lt_runner_info {
    const char *model_type;
    int32_t vocab, max_context;
    int32_t image_token; /* stands for an image, so no prompt may have it; 0 if there is none */
    int32_t slots;       /* the most live sequences, and the most in a step */
    int32_t step_rows; /* the most query tokens in a step, all sequences together; at least slots * (1 + max_drafts) */
    int32_t prefill_chunk; /* the most query tokens of one sequence in a step */
    int32_t max_drafts;    /* 0 without a drafter */
    int32_t pages;         /* ids 0 to pages - 1 */
    int32_t page_tokens;   /* a multiple of LT_PAGE_TOKENS */
    lt_prefill_cost prefill_cost;
    uint64_t weight_bytes, kv_bytes, work_bytes;
    bool tuned_attention, tables_on_host;

    int32_t noise_token; /* DSpark's */
    int32_t draft_block; /* DSpark's rows for each sequence that it drafts for; 0 with MTP */
    bool shares_drafts;  /* the device chooses which drafts a step verifies: see lt_runner_submit */

    /* V4 keeps part of a sequence's state in its slot, so a sequence can start after shared pages only from a snapshot
     * of that part. Both are 0 for other models. */
    int32_t snapshots;    /* ids 0 to snapshots - 1; at least two for each slot */
    int32_t snapshot_lag; /* how far behind a step's end a snapshot may lie; at least 2 * max_drafts */

    /* For copies of the cache outside the pool. */
    uint64_t block_bytes[LT_BLOCK_KINDS];
    uint64_t cache_id;            /* of the files and options that shape those bytes; equal on a host's ranks */
    bool ranks_have_equal_caches; /* as with a latent cache under tensor parallelism, and with one rank */
} lt_runner_info;

/* Returns once a token can be served. The back end must outlive the runner. */
int lt_runner_open(lt_backend *backend, const lt_runner_options *options, lt_runner **runner, lt_error *error);
void lt_runner_close(lt_runner *runner);
const lt_runner_info *lt_runner_describe(const lt_runner *runner);

typedef struct lt_block_copy {
    lt_block_kind kind;
    int32_t id;
    void *host; /* staging memory, [block_bytes] */
    bool to_device;
} lt_block_copy;

/* Copies a page or a snapshot beside the steps, and returns when it has arrived. Any thread may call it. No step in
 * flight may write the block, or use one that is being overwritten. */
int lt_runner_copy_block(lt_runner *runner, const lt_block_copy *copy, lt_error *error);

typedef struct lt_logit_bias {
    int32_t token;
    float bias;
} lt_logit_bias;

/* What penalties and biases need to know. Ids must be within the vocabulary. */
typedef struct lt_slot_setup {
    const int32_t *tokens; /* the prompt, then what has been generated so far */
    int32_t prompt_tokens, total_tokens;
    const lt_logit_bias *biases;
    int32_t bias_count;
} lt_slot_setup;

/* Needed only for a sequence with penalties or biases, each time it takes a slot. It takes effect after the steps
 * already submitted. */
int lt_runner_setup_slot(lt_runner *runner, int32_t slot, const lt_slot_setup *setup, lt_error *error);

/* A slot's state after `position` tokens, which are whole pages. A position of 0 stands for none. */
typedef struct lt_snapshot {
    int32_t id, position;
} lt_snapshot;

typedef struct lt_step_sequence {
    int32_t slot;
    int32_t rows;
    /* [rows] ids that start at `position`. NULL continues from the token last sampled in this slot, at its position,
     * even if that step has not been collected; the other rows then check drafts that the same step made. */
    const int32_t *tokens;
    int32_t position;
    /* From position 0 to the last row. With a drafter, to max_drafts positions beyond it, as far as the sequence can
     * ever reach. */
    const int32_t *pages;
    int32_t page_count;
    const lt_sampling *sampling; /* draws a token after the last row, or with drafts after each; NULL for none */
    bool is_masked;              /* each of those draws has a token mask: see lt_runner_submit */
    const int32_t *targets;      /* scores targets[i] after row i, for i < target_count <= rows */
    int32_t target_count;
    int32_t target_top_logprobs; /* how many of the likeliest tokens to list beside each target */

    /* A drafter's cache needs the tokens on either side of `tokens`. */
    bool follows_shared;    /* the position before was computed by another sequence */
    int32_t previous_token; /* with follows_shared */
    int32_t next_token;     /* without `sampling` */

    /* Into the slot before the step, at `position`. With snapshots, follows_shared needs it. */
    lt_snapshot restore;
    /* From the slot after the step. It holds nothing of use if rejected drafts leave the slot short of its position. */
    lt_snapshot save;
    /* How many more of its tokens will run before any is scored or sampled after, or its slot is saved. In a step's
     * first sequence, a model may then leave out work that only those would need. 0 is always safe. */
    int32_t unneeded;
} lt_step_sequence;

/* How many drafts the sequence checks, or with shares_drafts the most that it may. */
static inline int32_t lt_checked_drafts(const lt_step_sequence *sequence) {
    return sequence->tokens ? 0 : sequence->rows - 1;
}

static inline int32_t lt_masks_of(const lt_step_sequence *sequence) {
    return sequence->is_masked ? 1 + lt_checked_drafts(sequence) : 0;
}

typedef struct lt_step_result {
    const lt_sampled *sampled;   /* [1 + *accepted]; NULL without `sampling` */
    const int32_t *accepted;     /* how many of the drafts were right; likewise */
    const lt_scored *scored;     /* [target_count] */
    const int32_t *drafts;       /* that the step made for a masked sequence; NULL if it made none */
    const lt_sampled *likeliest; /* [target_count], of which only `top` counts; NULL without target_top_logprobs */
    const lt_draft_share *share; /* NULL unless the device chose how many of the sequence's drafts to verify */
} lt_step_result;

static inline int32_t lt_verified_drafts(const lt_step_sequence *sequence, const lt_step_result *result) {
    return result->share ? result->share->verified : lt_checked_drafts(sequence);
}

enum { LT_STEPS_IN_FLIGHT = 2 };

/* Writes `count` token masks: for each masked sequence in turn, that of its first draw and then those after each draft.
 * A mask depends on the tokens before it, so it must first collect the step before, which it alone may do from within a
 * submit. */
typedef struct lt_masker {
    int (*fill)(void *context, uint32_t *masks, int32_t count, lt_error *error);
    void *context;
} lt_masker;

/* Queues a step, copying all it needs; the CPU back end runs it before returning. Steps run in order, so a page or slot
 * that an earlier step uses may be handed to another sequence in a later one. The step ends by making
 * `drafts` drafts for each sequence that samples. Any failure is final.
 * With shares_drafts and `drafts` above 0, the step makes max_drafts instead. Sequences without `tokens` must then come
 * last. Each adds up to `drafts` of its drafts to a budget, which the device spends on the likeliest drafts of them
 * all. Every rank of a group submits and collects every step. Under data-parallel attention each brings its own
 * sequences, or none, and `shapes` has every rank's, from lt_step_measure; NULL stands for this rank's own. Otherwise
 * all bring the same, set up the same slots, and only rank 0 has results and needs masks. With a masker the step is
 * queued in two parts, and the masks are filled while the device runs the layers. If one rank has a masker for a step,
 * all have. With NULL, no sequence may be masked. */
int lt_runner_submit(lt_runner *runner, const lt_step_sequence *sequences, int32_t count, int32_t drafts,
                     const lt_step_shape *shapes, const lt_masker *masker, lt_error *error);

/* Waits for the oldest step in flight. `*results` has one entry per sequence and lasts until the next submit. */
int lt_runner_collect(lt_runner *runner, const lt_step_result **results, lt_error *error);
