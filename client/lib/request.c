/* Builds a Generate message. Every part comes from malloc, so that protobuf-c's own destructor can free it. */
#include "client/lib/request.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/error.h"
#include "ipc/channel.h"

struct latent_request {
    Lt__Generate *generate;
    bool has_thinking, thinking; /* kept here too, since they may be set before the kind of input is known */
    latent_conversation *conversation;
    latent_error failure; /* once a setter has failed, the others do nothing */
};

static bool usable(const latent_request *request) {
    return request && !request->failure.number;
}

static void *check_memory(latent_request *request, void *memory) {
    if (!memory)
        lt_client_error_set(&request->failure, -ENOMEM, "out of memory");
    return memory;
}

static void *new_message(latent_request *request, const ProtobufCMessageDescriptor *type) {
    void *message = check_memory(request, malloc(type->sizeof_message));
    if (message)
        protobuf_c_message_init(type, message);
    return message;
}

/* Room for one more item, or NULL. The capacity is implied: the array doubles when its count is a power of two. */
static void *grow(latent_request *request, void *items, size_t count, size_t item_bytes) {
    if (count & (count - 1))
        return items;
    return check_memory(request, reallocarray(items, count ? 2 * count : 1, item_bytes));
}

static void *duplicate(latent_request *request, const char *name, const void *items, size_t count, size_t item_bytes) {
    if (!items && count > 0) {
        lt_client_error_set(&request->failure, -EINVAL, "%s is NULL", name);
        return NULL;
    }
    if (count > LT_MAX_MESSAGE_BYTES) {
        lt_client_error_set(&request->failure, -EMSGSIZE, "%s is over a request's limit of %d MiB", name,
                            LT_MAX_MESSAGE_BYTES >> 20);
        return NULL;
    }
    void *copy = check_memory(request, malloc(count * item_bytes + 1));
    return copy && count > 0 ? memcpy(copy, items, count * item_bytes) : copy;
}

static void set_bytes(latent_request *request, const char *name, ProtobufCBinaryData *field, const char *text,
                      size_t size) {
    if (text && size == LATENT_STRLEN)
        size = strlen(text);
    uint8_t *copy = duplicate(request, name, text, size, 1);
    if (!copy)
        return;
    free(field->data);
    *field = (ProtobufCBinaryData){.len = size, .data = copy};
}

latent_request *latent_request_new(void) {
    latent_request *request = calloc(1, sizeof *request);
    if (!request)
        return NULL;
    request->generate = new_message(request, &lt__generate__descriptor);
    if (request->generate)
        request->generate->input = new_message(request, &lt__input__descriptor);
    return request;
}

void latent_request_free(latent_request *request) {
    if (!request)
        return;
    lt__generate__free_unpacked(request->generate, NULL);
    free(request);
}

int lt_client_request_message(const latent_request *request, Lt__Generate **generate, latent_error *error) {
    if (!request)
        return lt_client_fail(error, -ENOMEM, "out of memory");
    if (request->failure.number)
        return lt_client_error_copy(error, &request->failure);
    if (request->generate->input->kind_case == LT__INPUT__KIND__NOT_SET)
        return lt_client_fail(error, -EINVAL, "a request needs messages, a prompt, a text or tokens");
    if (request->thinking && request->generate->input->kind_case != LT__INPUT__KIND_CHAT)
        return lt_client_fail(error, -EINVAL, "thinking applies only to messages");
    *generate = request->generate;
    return 0;
}

latent_conversation *lt_client_request_conversation(const latent_request *request) {
    return request->conversation;
}

static void add_bytes(latent_request *request, const char *name, ProtobufCBinaryData **list, size_t *count,
                      const char *text, size_t size) {
    ProtobufCBinaryData *items = grow(request, *list, *count, sizeof *items);
    if (!items)
        return;
    *list = items;
    items[*count] = (ProtobufCBinaryData){0};
    set_bytes(request, name, &items[(*count)++], text, size);
}

/* NULL if the request has failed, or has an input of another kind. */
static Lt__Input *choose_input(latent_request *request, Lt__Input__KindCase kind) {
    if (!usable(request))
        return NULL;
    Lt__Input *input = request->generate->input;
    if (input->kind_case != LT__INPUT__KIND__NOT_SET && input->kind_case != kind) {
        lt_client_error_set(&request->failure, -EINVAL,
                            "a request takes only one of: messages, a prompt, a text, tokens");
        return NULL;
    }
    input->kind_case = kind;
    return input;
}

static Lt__Chat *choose_chat(latent_request *request) {
    Lt__Input *input = choose_input(request, LT__INPUT__KIND_CHAT);
    if (!input)
        return NULL;
    if (!input->chat)
        input->chat = new_message(request, &lt__chat__descriptor);
    if (input->chat) {
        input->chat->has_thinking = request->has_thinking;
        input->chat->thinking = request->thinking;
    }
    return input->chat;
}

void latent_request_set_conversation(latent_request *request, latent_conversation *conversation) {
    if (conversation ? choose_chat(request) != NULL : usable(request))
        request->conversation = conversation;
}

void latent_request_add_message(latent_request *request, const char *role, const char *content, size_t size) {
    Lt__Chat *chat = choose_chat(request);
    Lt__ChatMessage **messages = chat ? grow(request, chat->messages, chat->n_messages, sizeof(void *)) : NULL;
    if (!messages)
        return;
    chat->messages = messages;
    Lt__ChatMessage *message = new_message(request, &lt__chat_message__descriptor);
    if (!message)
        return;
    messages[chat->n_messages++] = message;
    set_bytes(request, "role", &message->role, role, LATENT_STRLEN);
    set_bytes(request, "content", &message->content, content, size);
}

/* The message added last, for setting its `field`; NULL after a failure. */
static Lt__ChatMessage *last_message(latent_request *request, const char *field) {
    const Lt__Chat *chat = choose_chat(request);
    if (chat && chat->n_messages == 0)
        lt_client_error_set(&request->failure, -EINVAL, "%s needs a message to belong to", field);
    return chat && chat->n_messages > 0 ? chat->messages[chat->n_messages - 1] : NULL;
}

static Lt__MessageDetails *last_details(latent_request *request, const char *field) {
    Lt__ChatMessage *message = last_message(request, field);
    if (message && !message->details)
        message->details = new_message(request, &lt__message_details__descriptor);
    return message ? message->details : NULL;
}

void latent_request_set_reasoning(latent_request *request, const char *reasoning, size_t size) {
    Lt__ChatMessage *message = last_message(request, "reasoning_content");
    if (!message)
        return;
    message->has_reasoning_content = true;
    set_bytes(request, "reasoning_content", &message->reasoning_content, reasoning, size);
}

void latent_request_set_task(latent_request *request, const char *task) {
    Lt__MessageDetails *details = last_details(request, "task");
    if (!details)
        return;
    details->has_task = true;
    set_bytes(request, "task", &details->task, task, task ? LATENT_STRLEN : 0);
}

void latent_request_set_tool_call_id(latent_request *request, const char *id) {
    Lt__MessageDetails *details = last_details(request, "tool_call_id");
    if (!details)
        return;
    details->has_tool_call_id = true;
    set_bytes(request, "tool_call_id", &details->tool_call_id, id, id ? LATENT_STRLEN : 0);
}

void latent_request_add_tool_call(latent_request *request, const char *id, const char *name, const char *arguments,
                                  size_t size) {
    Lt__MessageDetails *details = last_details(request, "a tool call");
    Lt__ToolCall **calls = details ? grow(request, details->tool_calls, details->n_tool_calls, sizeof(void *)) : NULL;
    if (!calls)
        return;
    details->tool_calls = calls;
    Lt__ToolCall *call = new_message(request, &lt__tool_call__descriptor);
    if (!call)
        return;
    calls[details->n_tool_calls++] = call;
    set_bytes(request, "a call's id", &call->id, id, id ? LATENT_STRLEN : 0);
    set_bytes(request, "a call's name", &call->name, name, LATENT_STRLEN);
    set_bytes(request, "a call's arguments", &call->arguments, arguments, size);
}

void latent_request_add_message_tool(latent_request *request, const char *function, size_t size) {
    Lt__MessageDetails *details = last_details(request, "a message's tool");
    if (details)
        add_bytes(request, "a tool", &details->tools, &details->n_tools, function, size);
}

void latent_request_add_tool(latent_request *request, const char *function, size_t size) {
    Lt__Chat *chat = choose_chat(request);
    if (chat)
        add_bytes(request, "a tool", &chat->tools, &chat->n_tools, function, size);
}

void latent_request_set_tool_choice(latent_request *request, latent_tool_choice choice, const char *name) {
    Lt__Chat *chat = choose_chat(request);
    if (!chat)
        return;
    chat->has_tool_choice = true;
    chat->tool_choice = (Lt__ToolChoice)choice; /* the values are the wire's */
    chat->has_tool_name = name != NULL;
    set_bytes(request, "tool_choice", &chat->tool_name, name, name ? LATENT_STRLEN : 0);
}

void latent_request_allow_tool(latent_request *request, const char *name) {
    Lt__Chat *chat = choose_chat(request);
    if (chat)
        add_bytes(request, "an allowed tool", &chat->allowed_tools, &chat->n_allowed_tools, name, LATENT_STRLEN);
}

void latent_request_set_new_turn(latent_request *request, bool new_turn) {
    Lt__Chat *chat = choose_chat(request);
    if (chat)
        chat->has_new_turn = chat->new_turn = new_turn;
}

void latent_request_set_parallel_tool_calls(latent_request *request, bool parallel) {
    Lt__Chat *chat = choose_chat(request);
    if (!chat)
        return;
    chat->has_parallel_tool_calls = true;
    chat->parallel_tool_calls = parallel;
}

void latent_request_set_reasoning_effort(latent_request *request, const char *effort) {
    Lt__Chat *chat = choose_chat(request);
    if (!chat)
        return;
    chat->has_reasoning_effort = effort != NULL;
    set_bytes(request, "reasoning_effort", &chat->reasoning_effort, effort, effort ? LATENT_STRLEN : 0);
}

void latent_request_set_thinking(latent_request *request, bool thinking) {
    if (!usable(request))
        return;
    request->has_thinking = true;
    request->thinking = thinking;
    if (request->generate->input->kind_case == LT__INPUT__KIND_CHAT)
        choose_chat(request);
}

void latent_request_set_prompt(latent_request *request, const char *prompt, size_t size) {
    Lt__Input *input = choose_input(request, LT__INPUT__KIND_PROMPT);
    if (input)
        set_bytes(request, "prompt", &input->prompt, prompt, size);
}

void latent_request_set_suffix(latent_request *request, const char *suffix, size_t size) {
    if (!usable(request))
        return;
    request->generate->input->has_suffix = true;
    set_bytes(request, "suffix", &request->generate->input->suffix, suffix, size);
}

void latent_request_set_text(latent_request *request, const char *text, size_t size) {
    Lt__Input *input = choose_input(request, LT__INPUT__KIND_TEXT);
    if (input)
        set_bytes(request, "text", &input->text, text, size);
}

void latent_request_set_tokens(latent_request *request, const int32_t *tokens, size_t count) {
    Lt__Input *input = choose_input(request, LT__INPUT__KIND_TOKENS);
    if (input && !input->tokens)
        input->tokens = new_message(request, &lt__token_list__descriptor);
    int32_t *copy = input && input->tokens ? duplicate(request, "tokens", tokens, count, sizeof *tokens) : NULL;
    if (!copy)
        return;
    free(input->tokens->ids);
    input->tokens->ids = copy;
    input->tokens->n_ids = count;
}

void latent_request_add_logit_bias(latent_request *request, int32_t token, float bias) {
    if (!usable(request))
        return;
    Lt__Generate *generate = request->generate;
    Lt__LogitBias **entries = grow(request, generate->logit_bias, generate->n_logit_bias, sizeof(void *));
    if (!entries)
        return;
    generate->logit_bias = entries;
    Lt__LogitBias *entry = new_message(request, &lt__logit_bias__descriptor);
    if (!entry)
        return;
    entry->token = token;
    entry->bias = bias;
    entries[generate->n_logit_bias++] = entry;
}

void latent_request_add_stop(latent_request *request, const char *stop, size_t size) {
    if (usable(request))
        add_bytes(request, "stop", &request->generate->stop, &request->generate->n_stop, stop, size);
}

void latent_request_set_json_schema(latent_request *request, const char *schema, size_t size) {
    if (!usable(request))
        return;
    request->generate->has_json_schema = true;
    set_bytes(request, "json_schema", &request->generate->json_schema, schema, size);
}

void latent_request_set_regex(latent_request *request, const char *regex, size_t size) {
    if (!usable(request))
        return;
    request->generate->has_regex = true;
    set_bytes(request, "regex", &request->generate->regex, regex, size);
}

void latent_request_add_one_of(latent_request *request, const char *text, size_t size) {
    if (usable(request))
        add_bytes(request, "one_of", &request->generate->one_of, &request->generate->n_one_of, text, size);
}

void latent_request_add_stop_token(latent_request *request, int32_t token) {
    if (!usable(request))
        return;
    Lt__Generate *generate = request->generate;
    int32_t *tokens = grow(request, generate->stop_tokens, generate->n_stop_tokens, sizeof *tokens);
    if (!tokens)
        return;
    generate->stop_tokens = tokens;
    tokens[generate->n_stop_tokens++] = token;
}

void latent_request_set_tenant(latent_request *request, const char *tenant, size_t size) {
    if (!usable(request))
        return;
    request->generate->has_tenant = true;
    set_bytes(request, "tenant", &request->generate->tenant, tenant, size);
}

void latent_request_set_cache_salt(latent_request *request, const char *salt, size_t size) {
    if (!usable(request))
        return;
    request->generate->has_cache_salt = true;
    set_bytes(request, "cache_salt", &request->generate->cache_salt, salt, size);
}

void latent_request_set_priority(latent_request *request, latent_priority priority) {
    if (!usable(request))
        return;
    request->generate->has_priority = true;
    request->generate->priority = (Lt__Priority)priority; /* the values are the wire's */
}

/* Defines latent_request_set_FIELD for an optional scalar of Generate. */
#define DEFINE_SETTER(type, field)                                                                                     \
    void latent_request_set_##field(latent_request *request, type field) {                                             \
        if (!usable(request))                                                                                          \
            return;                                                                                                    \
        request->generate->has_##field = true;                                                                         \
        request->generate->field = field;                                                                              \
    }

DEFINE_SETTER(int32_t, max_tokens)
DEFINE_SETTER(int32_t, min_tokens)
DEFINE_SETTER(int32_t, thinking_budget)
DEFINE_SETTER(float, temperature)
DEFINE_SETTER(float, top_p)
DEFINE_SETTER(int32_t, top_k)
DEFINE_SETTER(float, min_p)
DEFINE_SETTER(float, repetition_penalty)
DEFINE_SETTER(float, frequency_penalty)
DEFINE_SETTER(float, presence_penalty)
DEFINE_SETTER(uint64_t, seed)
DEFINE_SETTER(bool, ignore_eos)
DEFINE_SETTER(bool, logprobs)
DEFINE_SETTER(int32_t, top_logprobs)
DEFINE_SETTER(bool, prompt_logprobs)
DEFINE_SETTER(int32_t, prompt_top_logprobs)
DEFINE_SETTER(bool, echo_prompt)
DEFINE_SETTER(int32_t, choices)
