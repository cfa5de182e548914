/* The calls that take and give JSON, for bindings in other languages. */
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/json_text.h"
#include "client/lib/conversation.h"
#include "client/lib/error.h"
#include "client/lib/reply_json.h"
#include "client/lib/request_json.h"
#include "client/lib/status_json.h"

/* The program's locale may write decimal commas. Returns the locale to restore. */
static locale_t enter_c_locale(void) {
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t previous) {
    locale_t used = uselocale(previous);
    if (used != previous)
        freelocale(used);
}

/* ---- Requests ---- */

static int read_request(latent_request *request, json_t *object, lt_error *error) {
    lt_request_keys keys = {0};
    int result = lt_request_keys_read(object, (lt_key_options){0}, &keys, error);
    if (result == 0)
        result = lt_request_json_fill_one(request, &keys, error);
    lt_request_keys_release(&keys);
    return result;
}

int latent_request_from_json(const char *json, size_t size, latent_request **request, latent_error *error) {
    latent_request *fresh = latent_request_new();
    lt_error problem;
    locale_t previous = enter_c_locale();
    json_t *object = lt_json_read((lt_string){json, size == LATENT_STRLEN ? strlen(json) : size}, &problem);
    int result = object ? read_request(fresh, object, &problem)
                        : lt_fail(&problem, -EINVAL, "the request is not valid JSON: %s", problem.message);
    leave_c_locale(previous);
    json_decref(object);
    if (result == 0 && fresh) {
        *request = fresh;
        return 0;
    }
    latent_request_free(fresh);
    return result ? lt_client_fail(error, result, "%s", problem.message)
                  : lt_client_fail(error, -ENOMEM, "out of memory");
}

/* ---- Events ---- */

struct latent_event_log {
    lt_buffer text; /* a JSON array without its closing bracket, or nothing */
};

latent_event_log *latent_event_log_new(void) {
    return calloc(1, sizeof(latent_event_log));
}

void latent_event_log_free(latent_event_log *log) {
    if (log)
        lt_buffer_release(&log->text);
    free(log);
}

/* Ends a member whose items have a comma before each, the first of which, at `start`, becomes the bracket. */
static void end_list(lt_buffer *out, size_t start) {
    lt_buffer_put(out, "]");
    if (!out->failed)
        out->bytes[start] = '[';
}

static size_t begin_list(lt_buffer *out, const char *key) {
    lt_buffer_print(out, ",\"%s\":", key);
    return out->size;
}

static void put_ids(lt_buffer *out, const char *key, const int32_t *ids, size_t count) {
    if (!ids || count == 0)
        return;
    size_t start = begin_list(out, key);
    lt_json_add_ids(out, ids, count);
    end_list(out, start);
}

static void put_logprobs(lt_buffer *out, const latent_event *event) {
    if (event->logprob_count) {
        size_t start = begin_list(out, "logprobs");
        lt_json_add_logprobs(out, event);
        end_list(out, start);
    }
    if (event->top_count && (event->type == LATENT_EVENT_PROMPT ? event->logprob_count : event->token_count)) {
        size_t start = begin_list(out, "top_logprobs");
        lt_json_add_top_logprobs(out, event);
        end_list(out, start);
    }
}

int latent_event_log_add(const latent_event *event, void *log) {
    static const char *const types[] = {
        [LATENT_EVENT_PROMPT] = "prompt",       [LATENT_EVENT_TOKENS] = "tokens",
        [LATENT_EVENT_FINISH] = "finish",       [LATENT_EVENT_ERROR] = "error",
        [LATENT_EVENT_TOOL_CALL] = "tool_call", [LATENT_EVENT_TOOL_DELTA] = "tool_delta",
    };
    lt_buffer *out = &((latent_event_log *)log)->text;
    lt_buffer_print(out, "%c{\"type\":\"%s\",\"request_id\":%" PRIu64, out->size ? ',' : '[', types[event->type],
                    event->request_id);
    if (event->choice)
        lt_buffer_print(out, ",\"choice\":%u", event->choice);
    if (event->text_size)
        lt_json_add_string(out, "text", event->text, event->text_size);
    if (event->reasoning_size)
        lt_json_add_string(out, "reasoning", event->reasoning, event->reasoning_size);
    put_ids(out, "tokens", event->tokens, event->token_count);
    put_ids(out, "prompt_argmax", event->prompt_argmax, event->logprob_count);
    locale_t previous = enter_c_locale();
    put_logprobs(out, event);
    leave_c_locale(previous);
    const latent_tool_call *call = event->tool_call ? event->tool_call : event->tool_delta;
    if (call) {
        lt_buffer_put(out, ",\"tool_call\":");
        lt_json_put_tool_call(out, call);
    }
    if (event->usage)
        lt_json_add_finish(out, event);
    if (event->error)
        lt_json_add_error(out, event->error->code, event->error->message);
    lt_buffer_put(out, "}");
    return 0;
}

char *latent_event_log_take(latent_event_log *log) {
    lt_buffer_put(&log->text, log->text.size ? "]" : "[]");
    return lt_buffer_take_text(&log->text);
}

/* ---- Conversations and the status ---- */

/* A conversation's strings end with a NUL. */
static const char *text_of(ProtobufCBinaryData bytes) {
    return bytes.len ? (const char *)bytes.data : "";
}

static void put_message(lt_buffer *out, const Lt__ChatMessage *message) {
    lt_buffer_put(out, "{\"role\":");
    lt_buffer_quote(out, (const char *)message->role.data, message->role.len);
    lt_json_add_string(out, "content", message->content.data, message->content.len);
    if (message->reasoning_content.len)
        lt_json_add_string(out, "reasoning_content", message->reasoning_content.data, message->reasoning_content.len);
    const Lt__MessageDetails *details = message->details;
    if (details && details->tool_call_id.len)
        lt_json_add_string(out, "tool_call_id", details->tool_call_id.data, details->tool_call_id.len);
    for (size_t i = 0; details && i < details->n_tool_calls; i++) {
        const Lt__ToolCall *call = details->tool_calls[i];
        lt_buffer_put(out, i ? "," : ",\"tool_calls\":[");
        lt_json_put_tool_call(out, &(latent_tool_call){.id = text_of(call->id),
                                                       .name = text_of(call->name),
                                                       .arguments = text_of(call->arguments),
                                                       .arguments_size = call->arguments.len});
        lt_buffer_put(out, i + 1 == details->n_tool_calls ? "]" : "");
    }
    lt_buffer_put(out, "}");
}

char *latent_conversation_to_json(const latent_conversation *conversation) {
    Lt__Chat none = LT__CHAT__INIT, chat;
    if (lt_conversation_join(conversation, &none, 0, &chat, NULL) < 0)
        return NULL;
    lt_buffer out = {0};
    lt_buffer_put(&out, "[");
    for (size_t i = 0; i < chat.n_messages; i++) {
        lt_buffer_put(&out, i ? "," : "");
        put_message(&out, chat.messages[i]);
    }
    lt_buffer_put(&out, "]");
    free(chat.messages);
    return lt_buffer_take_text(&out);
}

char *latent_status_to_json(const latent_status *status) {
    json_t *object = lt_status_to_json(status);
    char *text = json_dumps(object, JSON_REAL_PRECISION(4));
    json_decref(object);
    return text;
}
