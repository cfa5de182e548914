#include "client/cli/batch_reply.h"

#include "client/lib/reply_json.h"

#include <stdlib.h>

enum {
    TEXT,
    REASONING,
    PROMPT_TOKENS,
    TOKENS,
    LOGPROBS,
    TOP_LOGPROBS,
    PROMPT_LOGPROBS,
    PROMPT_ARGMAX,
    TOOL_CALLS,
    FIELD_COUNT
};

static const char *const field_names[FIELD_COUNT] = {
    "text",         "reasoning",       "prompt_tokens", "tokens",     "logprobs",
    "top_logprobs", "prompt_logprobs", "prompt_argmax", "tool_calls",
};

struct lt_batch_reply {
    json_t *id;
    bool is_due[FIELD_COUNT];
    /* Plain text, or a list's items as JSON with a comma before each. Jansson's values would take ten times the room.
     */
    lt_buffer fields[FIELD_COUNT];
};

static bool is_due(int index, const lt_setting *settings) {
    if (index == LOGPROBS)
        return json_is_true(settings[LT_KEY_LOGPROBS].value);
    if (index == TOP_LOGPROBS)
        return json_number_value(settings[LT_KEY_TOP_LOGPROBS].value) > 0;
    if (index == PROMPT_LOGPROBS || index == PROMPT_ARGMAX)
        return json_is_true(settings[LT_KEY_PROMPT_LOGPROBS].value);
    return true;
}

lt_batch_reply *lt_batch_reply_new(json_t *id, const lt_request_keys *keys) {
    lt_batch_reply *reply = calloc(1, sizeof *reply);
    if (!reply)
        return NULL;
    reply->id = json_incref(id);
    for (int i = 0; i < FIELD_COUNT; i++)
        reply->is_due[i] = is_due(i, keys->settings);
    return reply;
}

void lt_batch_reply_free(lt_batch_reply *reply) {
    if (!reply)
        return;
    for (int i = 0; i < FIELD_COUNT; i++)
        lt_buffer_release(&reply->fields[i]);
    json_decref(reply->id);
    free(reply);
}

void lt_batch_reply_add(lt_batch_reply *reply, const latent_event *event) {
    lt_buffer *fields = reply->fields;
    if (event->type == LATENT_EVENT_PROMPT) {
        lt_json_add_ids(&fields[PROMPT_TOKENS], event->tokens, event->token_count);
        lt_json_add_logprobs(&fields[PROMPT_LOGPROBS], event);
        lt_json_add_ids(&fields[PROMPT_ARGMAX], event->prompt_argmax, event->logprob_count);
    } else if (event->type == LATENT_EVENT_TOKENS) {
        lt_buffer_add(&fields[TEXT], event->text, event->text_size);
        lt_buffer_add(&fields[REASONING], event->reasoning, event->reasoning_size);
        lt_json_add_ids(&fields[TOKENS], event->tokens, event->token_count);
        lt_json_add_logprobs(&fields[LOGPROBS], event);
        if (reply->is_due[TOP_LOGPROBS])
            lt_json_add_top_logprobs(&fields[TOP_LOGPROBS], event);
    } else if (event->type == LATENT_EVENT_TOOL_CALL) {
        lt_buffer_put(&fields[TOOL_CALLS], ",");
        lt_json_put_tool_call(&fields[TOOL_CALLS], event->tool_call);
    }
}

static lt_buffer begin_line(const lt_batch_reply *reply) {
    char *id = json_dumps(reply->id ? reply->id : json_null(), JSON_ENCODE_ANY | JSON_COMPACT);
    lt_buffer line = {.failed = !id};
    lt_buffer_print(&line, "{\"id\":%s", id ? id : "");
    free(id);
    return line;
}

static void add_field(lt_buffer *line, int index, const lt_buffer *field) {
    lt_string content = lt_buffer_view(field);
    line->failed |= field->failed;
    if (index == TEXT || index == REASONING) {
        lt_json_add_string(line, field_names[index], content.data, content.size);
        return;
    }
    lt_buffer_print(line, ",\"%s\":[", field_names[index]);
    if (content.size)
        lt_buffer_append(line, lt_string_slice(content, 1, content.size));
    lt_buffer_put(line, "]");
}

char *lt_batch_reply_success(lt_batch_reply *reply, const latent_event *finish) {
    lt_buffer line = begin_line(reply);
    for (int i = 0; i < FIELD_COUNT; i++)
        if (reply->is_due[i])
            add_field(&line, i, &reply->fields[i]);
    lt_json_add_finish(&line, finish);
    lt_buffer_put(&line, "}\n");
    return lt_buffer_take_text(&line);
}

char *lt_batch_reply_failure(const lt_batch_reply *reply, const char *code, const char *message) {
    lt_buffer line = begin_line(reply);
    lt_json_add_error(&line, code, message);
    lt_buffer_put(&line, "}\n");
    return lt_buffer_take_text(&line);
}
