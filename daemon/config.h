/* The daemon's settings, from its flags and its configuration file. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "base/chat.h"
#include "daemon/io/server.h"
#include "model/runner.h"

typedef enum lt_device_kind { LT_DEVICE_AUTO, LT_DEVICE_CPU, LT_DEVICE_CUDA } lt_device_kind;

typedef enum lt_action { LT_ACTION_SERVE, LT_ACTION_HELP, LT_ACTION_VERSION } lt_action;

/* The values of `mtp` below it are numbers of drafts. */
enum { LT_MTP_AUTO = LT_MAX_DRAFTS + 1 };

/* For what a request leaves out. */
typedef struct lt_request_defaults {
    float temperature, top_p, top_k, min_p, repetition_penalty; /* NaN for the model's own */
    int max_tokens;                                             /* 0 for the context limit */
    int thinking;                                               /* 0 or 1 */
    lt_effort effort;                                           /* while thinking */
} lt_request_defaults;

enum { LT_AUTO_MIB = -1 };

/* Settings chosen from a list of words are ints that hold the enum named beside them. A size of 0 is "auto". */
typedef struct lt_config {
    lt_action action;
    char model[PATH_MAX], socket[PATH_MAX], chat_format[PATH_MAX];
    lt_device_kind device;
    int gpus[LT_MAX_RANKS], gpu_count; /* of this host's ranks; without any, they take GPUs 0, 1 and so on */
    int kv_dtype;                      /* lt_dtype */
    int activations;                   /* lt_activations */
    int quantize;                      /* lt_quantize */
    int tables;                        /* lt_table_place */
    int collectives;                   /* lt_collectives_mode */
    int poller;                        /* lt_poller_kind */
    int kv_tokens, max_context, max_batch, prefill_chunk, synthetic_layers;
    int prefix_cache, graphs, portable_kernels, synthetic_weights, check_finite; /* 0 or 1 */
    int mtp;
    int kv_host_mib;        /* or LT_AUTO_MIB; 0 is off */
    char kv_disk[PATH_MAX]; /* empty for off */
    int kv_disk_mib;
    int idle_sleep_s; /* 0 is off */
    int stall_timeout_s, step_timeout_s, drain_timeout_s, crash_reuses;
    int user_connections, user_memory_mib, user_requests, user_request_mib;
    lt_request_defaults defaults;
    bool shares_cache;
    gid_t cache_group; /* with shares_cache */

    int tp, ep, dp_attention, one_rank;
    int hosts, host_index;
    char coordinator[PATH_MAX], secret_file[PATH_MAX];

    /* What follows from those. */
    int ranks;           /* of all hosts together */
    bool chooses_layout; /* several GPUs are named, and no layout */
} lt_config;

/* Reads the flags and the file, which the flags override. Any failure is a wrong call. */
int lt_config_read(int argc, char **argv, lt_config *config, lt_error *error);
void lt_config_print_help(FILE *out);

/* Prints the settings that all hosts must have in common, as lines of --NAME=VALUE. */
void lt_config_print_shared(const lt_config *config, FILE *out);

static inline bool lt_has_other_ranks(const lt_config *config) {
    return config->ranks > 1 && !config->one_rank;
}

static inline int lt_ranks_per_host(const lt_config *config) {
    return config->one_rank ? 1 : config->ranks / config->hosts;
}

static inline int lt_gpu_of_rank(const lt_config *config, int rank) {
    int place = rank % lt_ranks_per_host(config);
    return config->gpu_count ? config->gpus[place] : place;
}

const char *lt_config_kv_dtype_name(const lt_config *config);
const char *lt_config_activations_name(const lt_config *config);
const char *lt_config_mtp_name(const lt_config *config);
const char *lt_config_quantize_name(const lt_config *config);
