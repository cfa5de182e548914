/* One generate or tokenize request, from its message to its final event. A request for several choices is prepared as
 * one, and then becomes one lt_request for each, all with its id. */
#pragma once

#include <stdatomic.h>

#include "daemon/engine/load.h"
#include "daemon/io/server.h"
#include "daemon/sched/sequence.h"

enum { LT_MAX_STOP_TOKENS = 256, LT_MAX_CHOICES = 256 };

typedef struct lt_client lt_client;

STAILQ_HEAD(lt_request_queue, lt_request);

typedef struct lt_request {
    uint64_t id;
    uid_t uid;
    lt_string tenant;
    int32_t choice, choices; /* its index, and how many it stands for: all, until the others are split off */
    bool shares_cache;       /* with the members of cache_group */
    gid_t cache_group;
    Lt__Request *message; /* until it is prepared */
    struct lt_turn *turn; /* NULL outside a conversation */

    /* What lt_request_prepare leaves: a refusal, or a sequence, or the ids of a tokenize request. */
    int refusal;
    lt_error error;
    uint32_t overflow_tokens;              /* with a refusal of -E2BIG: the prompt's length */
    bool overflow_is_longer;               /* tokenizing stopped there */
    struct lt_request_queue other_choices; /* prepared, and owned by this one until they are split off */
    lt_sequence_state *sequence;
    lt_token_list tokenized;
    char *detokenized; /* NULL unless their text was asked for */
    size_t detokenized_size;
    lt_reply *reply;           /* NULL without a tokenizer */
    lt_constraint *constraint; /* NULL if the reply is free */
    bool must_be_whole;        /* an answer that a stop string or stop token cuts would break the constraint */
    lt_logit_bias *biases;
    int32_t stop_tokens[LT_MAX_STOP_TOKENS + LT_MAX_EOS_TOKENS];
    bool wants_logprobs, wants_prompt_ids;

    /* How far the client has been told. */
    bool sent_prompt, sent_call;
    uint64_t first_call_id; /* random; the others count up from it */
    int32_t sent_tokens, cached_tokens, drafted_tokens, accepted_tokens;

    /* What it counts for in its tenant's account, and how far the metrics have followed it. */
    struct lt_account *account;
    size_t charged_bytes, message_bytes;
    bool noted_prompt;
    int32_t noted_tokens;
    double noted_seconds, queue_seconds;

    /* The service's. */
    lt_client *client;                 /* NULL once the final event is sent or the client has gone */
    bool is_scheduled;                 /* the engine has `sequence` */
    atomic_bool is_closed;             /* tells a worker that `client` is NULL; it orders nothing */
    struct lt_request_queue followers; /* the other choices, which wait until this one has prefilled the prompt */
    uint64_t work_round;               /* workers.c's: its place in the round robin of tenants */
    LIST_ENTRY(lt_request) service_link, client_link;
    STAILQ_ENTRY(lt_request) queue_link;
} lt_request;

/* Takes the message, unless it returns NULL for want of memory. */
lt_request *lt_request_new(Lt__Request *message, uid_t uid);
void lt_request_free(lt_request *request);

/* Whether preparing it takes about as little time as handing it to another thread. */
bool lt_request_is_small(const lt_request *request);

/* Whether preparing it compiles a grammar, which may take any time. */
bool lt_request_compiles(const lt_request *request);

/* Checks every field, and renders and tokenizes the prompt. Any thread may call it. */
void lt_request_prepare(lt_request *request, const lt_served *served);
