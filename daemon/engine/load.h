/* What stays loaded: the device, the model on it, and its tokenizer and chat format. */
#pragma once

#include "daemon/config.h"
#include "daemon/fd_store.h"
#include "daemon/ranks/message.h"
#include "daemon/sched/scheduler.h"
#include "daemon/tiers/storage.h"
#include "model/grammar/constraint.h"

/* Once loaded, any thread may read all but `backend`, `group`, `runner` and `tiers`. */
typedef struct lt_served {
    lt_backend *backend;
    lt_group *group;   /* NULL for a single rank */
    lt_runner *runner; /* NULL while asleep */
    lt_tier_storage tiers;
    lt_text *text; /* NULL for synthetic weights from a folder without a tokenizer, and on ranks other than 0 */
    lt_grammars *grammars;
    lt_token_cache *token_cache; /* NULL without `text`, or with --prefix-cache off */
    lt_generation generation;
    lt_request_defaults defaults; /* they override `generation` */
    lt_layout layout;
    lt_runner_info info;           /* of one rank; max_context is no more than its pool holds */
    int32_t pools;                 /* KV pools: one, or with --dp-attention one for each rank */
    int32_t gpus;                  /* of all hosts, each counted once */
    char device[8 * LT_MAX_RANKS]; /* "cpu", or this host's GPUs, such as "cuda:0,1" */
    char device_name[96];
    char model_fingerprint[17]; /* in hex; on rank 0 */
    bool graphs;
    lt_rank_memory memory; /* on rank 0, of all ranks together */
    uint64_t tier_bytes[LT_TIERS];
    char model_type[64]; /* `info` points here, which outlasts the runner */

    /* For waking. */
    lt_runner_options runner_options;
    uint64_t reload_bytes; /* of the device, that must be free */
} lt_served;

/* As in lt_runner_options. */
typedef bool lt_load_progress(void *context, uint64_t done_bytes, uint64_t total_bytes);

typedef struct lt_loading {
    int32_t rank;
    lt_fd_store *store; /* may be NULL */
    /* Called once the device is open. With other ranks it opens served->group, and may change served->layout. */
    int (*rendezvous)(void *context, lt_served *served, const lt_runner_options *options, lt_error *error);
    lt_load_progress *progress;
    bool (*is_cancelled)(void *context); /* may be NULL */
    lt_transfer_answer *answer;
    void *context; /* must last as long as what is loaded */
} lt_loading;

/* `served` starts zeroed, and must be closed even after a failure. It begins the stages of startup.h, and the caller
 * ends them. */
int lt_served_load(lt_served *served, const lt_config *config, const lt_loading *loading, lt_error *error);
void lt_served_close(lt_served *served);

/* The rank's device and its memory, which `rendezvous` needs to choose a layout. */
lt_rank_device lt_served_device(const lt_served *served, const lt_runner_options *options);

/* Sets up the plan's slots and submits it. A rank with nothing to run gives NULL, and takes part all the same. The rest
 * is as in lt_runner_submit. */
int lt_served_submit(const lt_served *served, const lt_plan *plan, const lt_step_shape *shapes, const lt_masker *masker,
                     lt_error *error);
