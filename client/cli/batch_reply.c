#include "client/cli/batch_reply.h"

#include "client/common/terminal.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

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

/* Plain text, or a list's items as JSON with a comma before each. Jansson's values would take ten times the room. */
typedef struct field {
    FILE *stream; /* NULL if the field was not asked for */
    char *bytes;
    size_t size;
} field;

struct lt_batch_reply {
    json_t *id;
    bool lost_a_call; /* for want of memory */
    field fields[FIELD_COUNT];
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
    for (int i = 0; i < FIELD_COUNT; i++) {
        field *item = &reply->fields[i];
        if (is_due(i, keys->settings) && !(item->stream = open_memstream(&item->bytes, &item->size))) {
            lt_batch_reply_free(reply);
            return NULL;
        }
    }
    return reply;
}

void lt_batch_reply_free(lt_batch_reply *reply) {
    if (!reply)
        return;
    for (int i = 0; i < FIELD_COUNT; i++) {
        if (reply->fields[i].stream)
            fclose(reply->fields[i].stream);
        free(reply->fields[i].bytes);
    }
    json_decref(reply->id);
    free(reply);
}

/* JSON has no infinity. Nine digits give any float back exactly. */
static void write_logprob(FILE *out, const char *before, float logprob) {
    fprintf(out, "%s%.9g", before, isfinite(logprob) ? logprob : -FLT_MAX);
}

static void add_ids(FILE *out, const int32_t *ids, size_t count) {
    for (size_t i = 0; out && i < count; i++)
        fprintf(out, ",%d", ids[i]);
}

static void add_logprobs(FILE *out, const latent_event *event) {
    for (size_t i = 0; out && i < event->logprob_count; i++)
        write_logprob(out, ",", event->logprobs[i]);
}

static void add_top_logprobs(FILE *out, const latent_event *event) {
    for (size_t token = 0; out && token < event->token_count; token++) {
        fputs(",[", out);
        for (size_t rank = 0; rank < event->top_count; rank++) {
            size_t at = token * event->top_count + rank;
            fprintf(out, "%s{\"token\":%d", rank ? "," : "", event->top_tokens[at]);
            write_logprob(out, ",\"logprob\":", event->top_logprobs[at]);
            fputc('}', out);
        }
        fputc(']', out);
    }
}

/* In OpenAI's shape, so that it can go back into a request as it is. */
static bool add_tool_call(FILE *out, const latent_tool_call *call) {
    json_t *entry = json_pack("{ss ss s{ss ss%}}", "id", call->id, "type", "function", "function", "name", call->name,
                              "arguments", call->arguments, call->arguments_size);
    fputc(',', out);
    bool written = json_dumpf(entry, out, JSON_COMPACT) == 0;
    json_decref(entry);
    return written;
}

void lt_batch_reply_add(lt_batch_reply *reply, const latent_event *event) {
    field *fields = reply->fields;
    if (event->type == LATENT_EVENT_PROMPT) {
        add_ids(fields[PROMPT_TOKENS].stream, event->tokens, event->token_count);
        add_logprobs(fields[PROMPT_LOGPROBS].stream, event);
        add_ids(fields[PROMPT_ARGMAX].stream, event->prompt_argmax, event->logprob_count);
    } else if (event->type == LATENT_EVENT_TOKENS) {
        fwrite(event->text, 1, event->text_size, fields[TEXT].stream);
        fwrite(event->reasoning, 1, event->reasoning_size, fields[REASONING].stream);
        add_ids(fields[TOKENS].stream, event->tokens, event->token_count);
        add_logprobs(fields[LOGPROBS].stream, event);
        add_top_logprobs(fields[TOP_LOGPROBS].stream, event);
    } else if (event->type == LATENT_EVENT_TOOL_CALL) {
        reply->lost_a_call |= !add_tool_call(fields[TOOL_CALLS].stream, event->tool_call);
    }
}

static bool write_string(FILE *out, const char *text, size_t size) {
    json_t *string = json_stringn(text, size);
    bool written = json_dumpf(string, out, JSON_ENCODE_ANY) == 0;
    json_decref(string);
    return written;
}

static bool begin_line(field *line, const lt_batch_reply *reply) {
    line->stream = open_memstream(&line->bytes, &line->size);
    if (!line->stream)
        return false;
    fputs("{\"id\":", line->stream);
    json_dumpf(reply->id ? reply->id : json_null(), line->stream, JSON_ENCODE_ANY | JSON_COMPACT);
    return true;
}

static char *end_line(field *line, bool whole) {
    fputs("}\n", line->stream);
    if ((ferror(line->stream) | fclose(line->stream)) == 0 && whole)
        return line->bytes;
    free(line->bytes);
    return NULL;
}

static bool write_field(FILE *out, int index, field *item) {
    if (!item->stream)
        return true;
    if (fflush(item->stream) != 0 || ferror(item->stream))
        return false;
    fprintf(out, ",\"%s\":", field_names[index]);
    if (index == TEXT || index == REASONING)
        return write_string(out, item->bytes, item->size);
    return fprintf(out, "[%s]", item->size ? item->bytes + 1 : "") > 0;
}

char *lt_batch_reply_success(lt_batch_reply *reply, const latent_event *finish) {
    field line;
    if (!begin_line(&line, reply))
        return NULL;
    bool whole = !reply->lost_a_call;
    for (int i = 0; i < FIELD_COUNT; i++)
        whole = whole && write_field(line.stream, i, &reply->fields[i]);
    const latent_usage *usage = finish->usage;
    fprintf(line.stream,
            ",\"finish_reason\":\"%s\",\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":%u,"
            "\"cached_tokens\":%u,\"drafted_tokens\":%u,\"accepted_tokens\":%u}",
            finish->finish_reason, usage->prompt_tokens, usage->completion_tokens, usage->cached_tokens,
            usage->drafted_tokens, usage->accepted_tokens);
    return end_line(&line, whole);
}

char *lt_batch_reply_failure(const lt_batch_reply *reply, const char *code, const char *message) {
    /* A message may quote bad input, or be cut within a character, and JSON takes only valid UTF-8. */
    field valid, line;
    if (!(valid.stream = open_memstream(&valid.bytes, &valid.size)))
        return NULL;
    lt_write_harmless(valid.stream, message, strlen(message));
    char *result = NULL;
    if (fclose(valid.stream) == 0 && begin_line(&line, reply)) {
        fprintf(line.stream, ",\"error\":{\"code\":\"%s\",\"message\":", code);
        bool whole = write_string(line.stream, valid.bytes, valid.size);
        fputc('}', line.stream);
        result = end_line(&line, whole);
    }
    free(valid.bytes);
    return result;
}
