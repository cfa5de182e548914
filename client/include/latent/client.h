/* libclient: text generation by a local latentd.
 *
 * Calls that can fail return 0 or a negative errno, and fill the latent_error if one is given. A client belongs to one
 * thread at a time. The library prints nothing, starts no thread and installs no signal handler.
 *
 * Later releases only add functions, enum values, and fields at the end of latent_options, latent_event,
 * latent_tool_call and latent_status. Ignore event types that you do not know. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

#define LATENT_DEFAULT_SOCKET "/run/latent/latentd.sock"

/* As the size of a text: it ends at its first NUL. */
#define LATENT_STRLEN ((size_t)-1)

/* `code` is a stable word for programs, and goes with one errno:
 *
 *   no_daemon          ECONNREFUSED      invalid_request   EINVAL       overloaded   EBUSY
 *   permission_denied  EACCES            unsupported       ENOTSUP      unavailable  EAGAIN
 *   version_mismatch   EPROTONOSUPPORT   context_exceeded  E2BIG        stalled      ENOBUFS
 *   timeout            ETIMEDOUT         too_large         EMSGSIZE     non_finite   ERANGE
 *   disconnected       ECONNRESET        out_of_memory     ENOMEM       internal     EIO
 *   protocol           EPROTO            interrupted       EINTR        system       any other */
typedef struct latent_error {
    int number; /* the negative errno */
    char code[32];
    char message[512];
} latent_error;

const char *latent_version(void);

/* Connections */

typedef struct latent_client latent_client;

/* Zero is every field's default. */
typedef struct latent_options {
    size_t size;             /* sizeof(latent_options) */
    const char *socket_path; /* default: $LATENT_SOCKET, then LATENT_DEFAULT_SOCKET */
    int32_t timeout_ms;      /* for connecting; default 30 s; negative waits for ever */
    uint32_t spin_us;        /* how long a waiting call spins before it sleeps */
    const char *tenant;      /* whose share of the uid's limits the connection takes; the default for its requests */
} latent_options;

/* `options` may be NULL. */
int latent_connect(const latent_options *options, latent_client **client, latent_error *error);

/* A restart of the daemon ends requests with `unavailable`, or with `disconnected` if it died. Both may be sent again
 * once this has replaced the connection. It waits like latent_connect, and a failure changes nothing. Requests still in
 * flight get an ERROR, and latent_fd changes. The blocking calls do it by themselves before they send, unless the
 * client has ever used latent_submit. Not to be called from a callback. */
int latent_reconnect(latent_client *client, latent_error *error);

/* Cancels the requests in flight without calling their callbacks. Accepts NULL. Not to be called from a callback. */
void latent_close(latent_client *client);

/* Requests. Setters copy their arguments and cannot fail: they accept the NULL that latent_request_new returns when
 * memory runs out, and any trouble is reported when the request is sent. A request can be changed and sent again. */

typedef struct latent_request latent_request;

typedef enum latent_priority { LATENT_INTERACTIVE = 0, LATENT_BACKGROUND = 1 } latent_priority;

latent_request *latent_request_new(void);
void latent_request_free(latent_request *request);

/* The input is one of: messages, a prompt, a text, or tokens. */

/* `role` is "system", "user", "assistant", "tool", "developer" or V4's "latest_reminder". Control markers in the
 * content stay text. A last message from the assistant is continued. */
void latent_request_add_message(latent_request *request, const char *role, const char *content, size_t size);
/* With true, a last message from the assistant is finished, and the reply is a turn of its own. */
void latent_request_set_new_turn(latent_request *request, bool new_turn);
/* The reasoning_content of the message added last. */
void latent_request_set_reasoning(latent_request *request, const char *reasoning, size_t size);
void latent_request_set_thinking(latent_request *request, bool thinking);
/* "none", "minimal", "low", "medium", "high", "xhigh", "max", or "1" to "100". Unless thinking is set, "none" turns it
 * off and the others turn it on, where the model has the choice. */
void latent_request_set_reasoning_effort(latent_request *request, const char *effort);
/* V4's task for the message added last: "action", "query", "authority", "domain", "title" or "read_url". */
void latent_request_set_task(latent_request *request, const char *task);
/* No chat format: control markers are recognised, and a BOS goes first if the model wants one. */
void latent_request_set_prompt(latent_request *request, const char *prompt, size_t size);
/* With a prompt: the reply is the text between the two, for a model that has fill-in-the-middle tokens. Control markers
 * in both stay text. */
void latent_request_set_suffix(latent_request *request, const char *suffix, size_t size);
/* Like a prompt, but with no BOS added. */
void latent_request_set_text(latent_request *request, const char *text, size_t size);
void latent_request_set_tokens(latent_request *request, const int32_t *tokens, size_t count);

/* Tools go with messages. */

typedef enum latent_tool_choice {
    LATENT_TOOLS_AUTO = 0,
    LATENT_TOOLS_NONE = 1, /* as if the request had no tools */
    LATENT_TOOLS_REQUIRED = 2
} latent_tool_choice;

/* `function` is OpenAI's object of that name, as JSON: {"name": ..., "description": ..., "parameters": ...}. */
void latent_request_add_tool(latent_request *request, const char *function, size_t size);
/* The same, but declared by the message added last, which is a system or developer message. For V4. */
void latent_request_add_message_tool(latent_request *request, const char *function, size_t size);
/* `name` is NULL, or with LATENT_TOOLS_REQUIRED the one tool to call. */
void latent_request_set_tool_choice(latent_request *request, latent_tool_choice choice, const char *name);
/* Once any are named, only those tools may be called. The prompt still declares all, and so stays cached. */
void latent_request_allow_tool(latent_request *request, const char *name);
/* With false, the reply ends at its first call. */
void latent_request_set_parallel_tool_calls(latent_request *request, bool parallel);
/* A call that the message added last, an assistant's, made. `arguments` is a JSON object. */
void latent_request_add_tool_call(latent_request *request, const char *id, const char *name, const char *arguments,
                                  size_t size);
/* The call that the message added last, a tool's, answers. */
void latent_request_set_tool_call_id(latent_request *request, const char *id);

/* The answer must satisfy this schema, given as JSON. */
void latent_request_set_json_schema(latent_request *request, const char *schema, size_t size);
/* In place of a schema: the whole answer matches the regular expression, or is one of the texts added. */
void latent_request_set_regex(latent_request *request, const char *regex, size_t size);
void latent_request_add_one_of(latent_request *request, const char *text, size_t size);

/* Unset, it is the daemon's default, or else the context limit. 0 only scores the prompt. */
void latent_request_set_max_tokens(latent_request *request, int32_t max_tokens);
/* No end-of-sequence token, stop token or stop string ends a reply that has fewer tokens. */
void latent_request_set_min_tokens(latent_request *request, int32_t min_tokens);
/* After so many tokens of reasoning, the model has to close it and answer. It does not turn thinking on. */
void latent_request_set_thinking_budget(latent_request *request, int32_t thinking_budget);

/* Unset, these take the daemon's defaults, or else the model's own. Temperature 0 is greedy. */
void latent_request_set_temperature(latent_request *request, float temperature);
void latent_request_set_top_p(latent_request *request, float top_p);
void latent_request_set_top_k(latent_request *request, int32_t top_k);
void latent_request_set_min_p(latent_request *request, float min_p);
void latent_request_set_repetition_penalty(latent_request *request, float repetition_penalty);
void latent_request_set_frequency_penalty(latent_request *request, float frequency_penalty);
void latent_request_set_presence_penalty(latent_request *request, float presence_penalty);
void latent_request_set_seed(latent_request *request, uint64_t seed);
void latent_request_add_logit_bias(latent_request *request, int32_t token, float bias);

void latent_request_add_stop(latent_request *request, const char *stop, size_t size);
void latent_request_add_stop_token(latent_request *request, int32_t token);
void latent_request_set_ignore_eos(latent_request *request, bool ignore_eos);

void latent_request_set_logprobs(latent_request *request, bool logprobs);
void latent_request_set_top_logprobs(latent_request *request, int32_t top_logprobs);
void latent_request_set_prompt_logprobs(latent_request *request, bool prompt_logprobs);
/* With prompt_logprobs: asks for so many of the likeliest tokens at each position of the prompt. */
void latent_request_set_prompt_top_logprobs(latent_request *request, int32_t prompt_top_logprobs);
/* Asks for the prompt's ids in a LATENT_EVENT_PROMPT. */
void latent_request_set_echo_prompt(latent_request *request, bool echo_prompt);

void latent_request_set_priority(latent_request *request, latent_priority priority);
/* A name that divides the caller's uid further: tenants share no cached prefix. */
void latent_request_set_tenant(latent_request *request, const char *tenant, size_t size);
/* Divides the tenant's cache further, but not its share: requests reuse only prefixes with the same salt. */
void latent_request_set_cache_salt(latent_request *request, const char *salt, size_t size);

/* Asks for 1 to 256 replies to the one prompt, which is tokenized and prefilled once. Reply i has the seed plus i, its
 * events have `choice` i, and it gets a FINISH of its own. The request ends with the last of those, or with an ERROR.
 * A PROMPT comes once, before all of them. Not for a conversation's turn. */
void latent_request_set_choices(latent_request *request, int32_t choices);

/* Conversations. The daemon remembers the earlier turns, so a turn sends and tokenizes only its own messages, and
 * earlier replies stay the very tokens that were sampled. The library keeps a copy, which it sends by itself when the
 * daemon has restarted or had no room. */

typedef struct latent_conversation latent_conversation;

/* NULL if memory runs out. It serves this client alone, and may be saved and freed after latent_close. */
latent_conversation *latent_conversation_new(latent_client *client);
/* Cancels a turn in flight. Accepts NULL. */
void latent_conversation_free(latent_conversation *conversation);

/* Makes the request a turn: its messages follow the conversation's, and at FINISH they join it, with the reply. A turn
 * that fails, or is cut before any answer, changes nothing. Tools stay declared until a turn declares others. One turn
 * may be in flight at a time. NULL makes the request an ordinary one again. */
void latent_request_set_conversation(latent_request *request, latent_conversation *conversation);

/* The number of messages, replies included. */
size_t latent_conversation_length(const latent_conversation *conversation);
/* A message's content, followed by a NUL, or NULL past the end. It lasts until the conversation changes. `role` and
 * `size` may be NULL. */
const char *latent_conversation_message(const latent_conversation *conversation, size_t index, const char **role,
                                        size_t *size);

/* These two fail while a turn is in flight. The first keeps the first `length` messages. The second replaces the system
 * message that opens the conversation, puts one there, or with NULL removes it. */
int latent_conversation_truncate(latent_conversation *conversation, size_t length, latent_error *error);
int latent_conversation_set_system(latent_conversation *conversation, const char *text, size_t size,
                                   latent_error *error);

/* The bytes of a versioned file that holds the messages, the tools and the sampled tokens. Release them with free(). */
int latent_conversation_save(const latent_conversation *conversation, void **bytes, size_t *size, latent_error *error);
int latent_conversation_load(latent_client *client, const void *bytes, size_t size, latent_conversation **conversation,
                             latent_error *error);

/* Events. A request gets at most one PROMPT, then any number of TOKENS, TOOL_DELTA and TOOL_CALL, then exactly
 * one FINISH or ERROR. */

typedef enum latent_event_type {
    LATENT_EVENT_PROMPT = 1,
    LATENT_EVENT_TOKENS = 2,
    LATENT_EVENT_FINISH = 3,
    LATENT_EVENT_ERROR = 4,
    LATENT_EVENT_TOOL_CALL = 5,
    LATENT_EVENT_TOOL_DELTA = 6
} latent_event_type;

/* A call streams as one or more TOOL_DELTA, whose `arguments` are fragments of whole UTF-8. Once its markup has closed,
 * a TOOL_CALL gives it whole. A call that is cut off gets none, nor does one that proves unreadable and so follows as
 * text, or mended as the next call. The strings end with a NUL. */
typedef struct latent_tool_call {
    const char *id, *name;
    const char *arguments; /* in a TOOL_CALL always a JSON object */
    size_t arguments_size;
    uint32_t index; /* among the calls that the reply has begun */
} latent_tool_call;

typedef struct latent_usage {
    uint32_t prompt_tokens, completion_tokens, cached_tokens, drafted_tokens, accepted_tokens;
} latent_usage;

/* What is known of a request once its prompt has been prefilled. */
typedef struct latent_start {
    uint32_t prompt_tokens, cached_tokens;
    float queue_seconds; /* from its arrival in the daemon to its first step */
} latent_start;

/* Valid until the callback returns. Fields that do not belong to the type are zero, and texts are then empty. */
typedef struct latent_event {
    latent_event_type type;
    uint64_t request_id;

    /* TOKENS: whole UTF-8, followed by a NUL. It may lag its tokens. The reasoning comes before the text. */
    const char *text, *reasoning;
    size_t text_size, reasoning_size;

    /* TOKENS: the new ids. PROMPT: the prompt's ids, with echo_prompt. */
    const int32_t *tokens;
    size_t token_count;

    /* TOKENS, with logprobs: one for each token. PROMPT, with prompt_logprobs: entry i is log p(prompt token i + 1),
     * and prompt_argmax[i] the likeliest id, after tokens 0 to i. */
    const float *logprobs;
    const int32_t *prompt_argmax;
    size_t logprob_count;

    /* TOKENS, with top_logprobs: [token_count][top_count], likeliest first. PROMPT, with prompt_top_logprobs:
     * [logprob_count][top_count]. */
    const int32_t *top_tokens;
    const float *top_logprobs;
    size_t top_count;

    const char *finish_reason; /* FINISH: "stop", "length", "tool_calls" or "cancelled" */
    const latent_usage *usage; /* FINISH */
    const latent_error *error; /* ERROR */

    const latent_tool_call *tool_call; /* TOOL_CALL */

    uint32_t choice; /* see latent_request_set_choices */

    /* An ERROR with context_exceeded: the prompt's length in tokens. A prompt that is far too long is not tokenized to
     * its end, and is then longer than this. */
    uint32_t prompt_tokens;
    bool prompt_is_longer;

    const latent_tool_call *tool_delta; /* TOOL_DELTA */

    const latent_start *start; /* the first TOKENS of each choice */
    const char *stop;          /* FINISH: the stop string that ended the reply, or NULL */
    size_t stop_size;
} latent_event;

/* Returns 0 to go on, or anything else to cancel the request. It may call latent_submit and latent_cancel. */
typedef int latent_callback(const latent_event *event, void *user);

/* Blocking calls. Signals do not interrupt them, and callbacks of other requests in flight run meanwhile. */

/* Returns 0 after FINISH, or the failure that the ERROR event carried. */
int latent_generate(latent_client *client, const latent_request *request, latent_callback *callback, void *user,
                    latent_error *error);

/* The ids of the request's input. Release *tokens with free(). */
int latent_tokenize(latent_client *client, const latent_request *request, int32_t **tokens, size_t *count,
                    latent_error *error);

/* The text of the ids, control tokens included: valid UTF-8 and a NUL. Release *text with free(). */
int latent_detokenize(latent_client *client, const int32_t *tokens, size_t count, char **text, size_t *size,
                      latent_error *error);

/* The text of every token of the daemon's model: about a megabyte, so fetch it once for a connection. It fails with
 * `unavailable` while the model loads. */
typedef struct latent_vocabulary latent_vocabulary;
int latent_get_vocabulary(latent_client *client, latent_vocabulary **vocabulary, latent_error *error);
void latent_vocabulary_free(latent_vocabulary *vocabulary);
/* A token's bytes, which need not be whole UTF-8 and are not followed by a NUL. An id without text has none. */
const char *latent_vocabulary_token(const latent_vocabulary *vocabulary, int32_t token, size_t *size);

/* counts[i] values were at most bounds[i] and above the bound before; counts[bound_count] were above them all. The
 * arrays are NULL if the daemon keeps no such histogram. */
typedef struct latent_histogram {
    const double *bounds;
    const uint64_t *counts;
    size_t bound_count;
    double sum;
} latent_histogram;

/* The prefix cache in host memory or on disk. All is 0 for a tier that is off. */
typedef struct latent_cache_tier {
    uint64_t bytes; /* the most that it takes */
    uint64_t tokens_total, tokens_held;
    uint64_t hit_tokens;     /* loaded from it since the daemon started */
    uint64_t pending_writes; /* pages and snapshots on their way there */
} latent_cache_tier;

typedef struct latent_status {
    bool ready;
    float load_progress; /* 0 to 1 */
    const char *version, *model, *model_type, *device, *device_name, *kv_dtype, *quantize;
    bool synthetic_weights, graphs, tuned_attention, prefix_cache;
    uint32_t vocab_size, max_context, max_batch, prefill_chunk;
    uint32_t clients, running, queued;
    uint64_t kv_tokens_total, kv_tokens_held;
    uint64_t weight_bytes, kv_bytes, work_bytes, device_bytes_used;
    const char *activations;
    const char *mtp;                          /* "auto" or a number of drafts; "0" without an MTP layer */
    uint32_t drafts;                          /* made for each request by the latest step */
    uint64_t drafted_tokens, accepted_tokens; /* since the daemon started */
    /* Likewise, for all users together. Refused requests met a limit; cached tokens are among the prompts' tokens. */
    uint64_t requests, refused_requests, preemptions, prompt_tokens, cached_tokens, generated_tokens;
    latent_histogram first_token_seconds, token_seconds;
    /* The layout. With several ranks, the sizes above are of all together. A GPU with two ranks counts once. */
    uint32_t tp, ep, gpus, hosts;
    bool dp_attention;
    bool one_rank;             /* a benchmark of one rank's share, with the collectives left out */
    uint32_t synthetic_layers; /* 0 for all */

    const char *model_fingerprint; /* changes with the weights, configs or tokenizer; empty while loading */
    uint64_t evicted_tokens;       /* from the KV pool's prefix cache, since the daemon started */
    bool asleep;
    latent_cache_tier kv_host, kv_disk;
    bool awaits_wake; /* it was told to sleep, and refuses requests until it is told to wake */
} latent_status;

/* The client owns *status, which lasts until the next latent_get_status or latent_close. */
int latent_get_status(latent_client *client, const latent_status **status, latent_error *error);

/* The daemon frees its GPU memory and refuses requests, or loads its model again. Both return when that is done. They
 * fail with -EACCES except for root and the daemon's own user, and waking with -EAGAIN if the memory has been taken. */
int latent_sleep(latent_client *client, latent_error *error);
int latent_wake(latent_client *client, latent_error *error);

/* Many requests in flight, from any event loop. */

/* Never blocks, and runs no callback. `request_id` may be NULL. After a failure the callback is never called. */
int latent_submit(latent_client *client, const latent_request *request, latent_callback *callback, void *user,
                  uint64_t *request_id, latent_error *error);

/* latent_tokenize and latent_detokenize, submitted likewise. The one event is an ERROR, or a FINISH that has the result
 * in its `tokens` or its `text`. */
int latent_submit_tokenize(latent_client *client, const latent_request *request, latent_callback *callback, void *user,
                           uint64_t *request_id, latent_error *error);
int latent_submit_detokenize(latent_client *client, const int32_t *tokens, size_t count, latent_callback *callback,
                             void *user, uint64_t *request_id, latent_error *error);

/* From now on the request gets only its FINISH or ERROR. Does nothing if the request has ended. */
void latent_cancel(latent_client *client, uint64_t request_id);

/* Submitted requests whose FINISH or ERROR has not come. */
size_t latent_in_flight(const latent_client *client);

/* When this is readable (POLLIN), call latent_dispatch. Do not read, write or close it. */
int latent_fd(const latent_client *client);

/* Runs the callbacks of the events that have arrived, without blocking. If the connection is lost, each request in
 * flight gets an ERROR, and calls fail until latent_reconnect. */
int latent_dispatch(latent_client *client, latent_error *error);

/* Waits up to `timeout_ms` (negative: for ever) for the descriptor, then dispatches. Returns 0 on a timeout too, and
 * -EINTR if a signal handler ran. */
int latent_wait(latent_client *client, int timeout_ms, latent_error *error);

/* JSON, for bindings in other languages. Release a text that these return with free(); NULL means that memory ran out.
 */

/* Makes a request from a JSON object with the keys of `latent batch`. Setters may change it further. */
int latent_request_from_json(const char *json, size_t size, latent_request **request, latent_error *error);

/* Gathers events, so that a binding needs no callback: submit with latent_event_log_add as the callback and a log as
 * its `user`, and take what has come after each dispatch. */
typedef struct latent_event_log latent_event_log;
latent_event_log *latent_event_log_new(void);
void latent_event_log_free(latent_event_log *log);
int latent_event_log_add(const latent_event *event, void *log);
/* Empties the log into an array. Each event has `type`, such as "tokens", `request_id`, and those fields of
 * latent_event that are not empty, in the shapes of `latent batch`'s replies. A TOOL_DELTA's is named `tool_call`. */
char *latent_event_log_take(latent_event_log *log);

/* An array of the messages in OpenAI's shape, with their reasoning and tool calls. */
char *latent_conversation_to_json(const latent_conversation *conversation);

/* What `latent status --json` prints. */
char *latent_status_to_json(const latent_status *status);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
