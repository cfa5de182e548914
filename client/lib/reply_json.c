#include "client/lib/reply_json.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

void lt_json_add_ids(lt_buffer *out, const int32_t *ids, size_t count) {
    char text[16];
    for (size_t i = 0; i < count; i++)
        lt_buffer_add(out, text, (size_t)snprintf(text, sizeof text, ",%d", ids[i]));
}

/* JSON has no infinity. Nine digits give any float back exactly. */
static void put_logprob(lt_buffer *out, const char *before, float logprob) {
    lt_buffer_print(out, "%s%.9g", before, isfinite(logprob) ? logprob : -FLT_MAX);
}

void lt_json_add_logprobs(lt_buffer *out, const latent_event *event) {
    for (size_t i = 0; i < event->logprob_count; i++)
        put_logprob(out, ",", event->logprobs[i]);
}

void lt_json_add_top_logprobs(lt_buffer *out, const latent_event *event) {
    size_t positions = event->type == LATENT_EVENT_PROMPT ? event->logprob_count : event->token_count;
    for (size_t position = 0; position < positions; position++) {
        lt_buffer_put(out, ",[");
        for (size_t rank = 0; rank < event->top_count; rank++) {
            size_t at = position * event->top_count + rank;
            lt_buffer_print(out, "%s{\"token\":%d", rank ? "," : "", event->top_tokens[at]);
            put_logprob(out, ",\"logprob\":", event->top_logprobs[at]);
            lt_buffer_put(out, "}");
        }
        lt_buffer_put(out, "]");
    }
}

void lt_json_add_string(lt_buffer *out, const char *key, const void *text, size_t size) {
    lt_buffer_print(out, ",\"%s\":", key);
    lt_buffer_quote(out, text, size);
}

void lt_json_add_finish(lt_buffer *out, const latent_event *finish) {
    const latent_usage *usage = finish->usage;
    lt_buffer_print(out,
                    ",\"finish_reason\":\"%s\",\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":%u,"
                    "\"cached_tokens\":%u,\"drafted_tokens\":%u,\"accepted_tokens\":%u}",
                    finish->finish_reason, usage->prompt_tokens, usage->completion_tokens, usage->cached_tokens,
                    usage->drafted_tokens, usage->accepted_tokens);
}

void lt_json_add_error(lt_buffer *out, const char *code, const char *message) {
    lt_buffer_print(out, ",\"error\":{\"code\":\"%s\"", code);
    lt_json_add_string(out, "message", message, strlen(message));
    lt_buffer_put(out, "}");
}

void lt_json_put_tool_call(lt_buffer *out, const latent_tool_call *call) {
    lt_buffer_put(out, "{\"id\":");
    lt_buffer_quote(out, call->id, strlen(call->id));
    lt_buffer_put(out, ",\"type\":\"function\",\"function\":{\"name\":");
    lt_buffer_quote(out, call->name, strlen(call->name));
    lt_json_add_string(out, "arguments", call->arguments, call->arguments_size);
    lt_buffer_put(out, "}}");
}
