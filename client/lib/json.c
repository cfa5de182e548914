/* The calls that take and give JSON, for bindings in other languages. */
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/json_text.h"
#include "client/lib/conversation.h"
#include "client/lib/error.h"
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

/* The buffer's text for the caller to free, or NULL if memory ran out. The buffer is empty afterwards. */
static char *take_text(lt_buffer *buffer) {
    char *text = lt_buffer_append(buffer, (lt_string){"", 1}) == 0 ? buffer->bytes : NULL;
    if (!text)
        lt_buffer_release(buffer);
    *buffer = (lt_buffer){0};
    return text;
}

static void put_member(lt_buffer *out, const char *key, const void *text, size_t size) {
    lt_buffer_print(out, ",\"%s\":", key);
    lt_buffer_quote(out, text, size);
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

static void put_ids(lt_buffer *out, const char *key, const int32_t *ids, size_t count) {
    if (!ids || count == 0)
        return;
    lt_buffer_print(out, ",\"%s\":", key);
    for (size_t i = 0; i < count; i++)
        lt_buffer_print(out, "%c%d", i ? ',' : '[', ids[i]);
    lt_buffer_put(out, "]");
}

/* JSON has no infinity. */
static double finite_logprob(float logprob) {
    return isfinite(logprob) ? logprob : -FLT_MAX;
}

static void put_logprobs(lt_buffer *out, const latent_event *event) {
    for (size_t i = 0; i < event->logprob_count; i++)
        lt_buffer_print(out, "%s%.9g%s", i ? "," : ",\"logprobs\":[", finite_logprob(event->logprobs[i]),
                        i + 1 == event->logprob_count ? "]" : "");
    size_t width = event->top_count;
    size_t count = width * (event->type == LATENT_EVENT_PROMPT ? event->logprob_count : event->token_count);
    for (size_t i = 0; i < count; i++) {
        lt_buffer_put(out, i == 0 ? ",\"top_logprobs\":[[" : i % width ? "," : "],[");
        lt_buffer_print(out, "{\"token\":%d,\"logprob\":%.9g}%s", event->top_tokens[i],
                        finite_logprob(event->top_logprobs[i]), i + 1 == count ? "]]" : "");
    }
}

static void put_call(lt_buffer *out, lt_string id, lt_string name, lt_string arguments) {
    lt_buffer_put(out, "{\"type\":\"function\"");
    put_member(out, "id", id.data, id.size);
    lt_buffer_put(out, ",\"function\":{\"name\":");
    lt_buffer_quote(out, name.data, name.size);
    put_member(out, "arguments", arguments.data, arguments.size);
    lt_buffer_put(out, "}}");
}

static void put_ending(lt_buffer *out, const latent_event *event) {
    const latent_usage *usage = event->usage;
    if (usage)
        lt_buffer_print(out,
                        ",\"finish_reason\":\"%s\",\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":%u,"
                        "\"cached_tokens\":%u,\"drafted_tokens\":%u,\"accepted_tokens\":%u}",
                        event->finish_reason, usage->prompt_tokens, usage->completion_tokens, usage->cached_tokens,
                        usage->drafted_tokens, usage->accepted_tokens);
    if (event->error) {
        lt_buffer_print(out, ",\"error\":{\"code\":\"%s\"", event->error->code);
        put_member(out, "message", event->error->message, strlen(event->error->message));
        lt_buffer_put(out, "}");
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
        put_member(out, "text", event->text, event->text_size);
    if (event->reasoning_size)
        put_member(out, "reasoning", event->reasoning, event->reasoning_size);
    put_ids(out, "tokens", event->tokens, event->token_count);
    put_ids(out, "prompt_argmax", event->prompt_argmax, event->logprob_count);
    locale_t previous = enter_c_locale();
    put_logprobs(out, event);
    leave_c_locale(previous);
    const latent_tool_call *call = event->tool_call ? event->tool_call : event->tool_delta;
    if (call) {
        lt_buffer_put(out, ",\"tool_call\":");
        put_call(out, lt_string_of(call->id), lt_string_of(call->name),
                 (lt_string){call->arguments, call->arguments_size});
    }
    put_ending(out, event);
    lt_buffer_put(out, "}");
    return 0;
}

char *latent_event_log_take(latent_event_log *log) {
    lt_buffer_put(&log->text, log->text.size ? "]" : "[]");
    return take_text(&log->text);
}

/* ---- Conversations and the status ---- */

static lt_string view(ProtobufCBinaryData bytes) {
    return (lt_string){(const char *)bytes.data, bytes.len};
}

static void put_message(lt_buffer *out, const Lt__ChatMessage *message) {
    lt_buffer_put(out, "{\"role\":");
    lt_buffer_quote(out, (const char *)message->role.data, message->role.len);
    put_member(out, "content", message->content.data, message->content.len);
    if (message->reasoning_content.len)
        put_member(out, "reasoning_content", message->reasoning_content.data, message->reasoning_content.len);
    const Lt__MessageDetails *details = message->details;
    if (details && details->tool_call_id.len)
        put_member(out, "tool_call_id", details->tool_call_id.data, details->tool_call_id.len);
    for (size_t i = 0; details && i < details->n_tool_calls; i++) {
        const Lt__ToolCall *call = details->tool_calls[i];
        lt_buffer_put(out, i ? "," : ",\"tool_calls\":[");
        put_call(out, view(call->id), view(call->name), view(call->arguments));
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
    return take_text(&out);
}

char *latent_status_to_json(const latent_status *status) {
    json_t *object = lt_status_to_json(status);
    char *text = json_dumps(object, JSON_REAL_PRECISION(4));
    json_decref(object);
    return text;
}
