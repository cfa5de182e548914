#include "client/http/api/anthropic/response.h"

#include "client/http/api/anthropic/request.h"
#include "client/http/api/blocks.h"

#include <math.h>

typedef struct response {
    lt_anthropic_request request;
    lt_blocks blocks;
    lt_buffer ending; /* the members stop_reason and stop_sequence */
    bool has_begun;
} response;

/* Leaves the event's object open. */
static void begin_event(const char *type, lt_buffer *out) {
    lt_buffer_print(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

/* ---- Content blocks ---- */

/* Some clients send thinking back only if it has a signature, so it is never empty. */
static void write_signature(const response *self, const lt_block *block, lt_buffer *out) {
    lt_buffer_put(out, ",\"signature\":");
    lt_write_opaque_reasoning(self->request.omits_thinking ? lt_buffer_view(&block->text) : lt_string_of(""), out);
}

/* A stream's block starts empty. */
static void write_block(const response *self, const lt_block *block, bool is_whole, lt_buffer *out) {
    lt_string text = lt_buffer_view(&block->text);
    if (block->kind == LT_BLOCK_CALL) {
        lt_buffer_member(out, "{\"type\":\"tool_use\",\"id\":", lt_string_of(block->id));
        lt_buffer_member(out, ",\"name\":", lt_string_of(block->name));
        lt_buffer_put(out, ",\"input\":");
        lt_buffer_append(out, is_whole ? text : lt_string_of("{}"));
    } else if (block->kind == LT_BLOCK_TEXT) {
        lt_buffer_member(out, "{\"type\":\"text\",\"text\":", text);
    } else {
        lt_buffer_member(
            out, "{\"type\":\"thinking\",\"thinking\":", self->request.omits_thinking ? lt_string_of("") : text);
        if (is_whole)
            write_signature(self, block, out);
        else
            lt_buffer_put(out, ",\"signature\":\"\"");
    }
    lt_buffer_put(out, "}");
}

static void open_block(void *state, const lt_block *block, lt_buffer *out) {
    begin_event("content_block_start", out);
    lt_buffer_print(out, ",\"index\":%zu,\"content_block\":", block->index);
    write_block(state, block, false, out);
    lt_buffer_put(out, "}\n\n");
}

/* Leaves the event and its delta open. */
static void begin_delta(const lt_block *block, const char *type, lt_buffer *out) {
    begin_event("content_block_delta", out);
    lt_buffer_print(out, ",\"index\":%zu,\"delta\":{\"type\":\"%s\"", block->index, type);
}

static void add_to_block(void *state, const lt_block *block, lt_string piece, lt_buffer *out) {
    static const struct {
        const char *type, *member;
    } deltas[] = {[LT_BLOCK_REASONING] = {"thinking_delta", ",\"thinking\":"},
                  [LT_BLOCK_TEXT] = {"text_delta", ",\"text\":"},
                  [LT_BLOCK_CALL] = {"input_json_delta", ",\"partial_json\":"}};
    const response *self = state;
    if (block->kind == LT_BLOCK_REASONING && self->request.omits_thinking)
        return;
    begin_delta(block, deltas[block->kind].type, out);
    lt_buffer_member(out, deltas[block->kind].member, piece);
    lt_buffer_put(out, "}}\n\n");
}

static void close_block(void *state, const lt_block *block, lt_buffer *out) {
    if (block->kind == LT_BLOCK_REASONING) {
        begin_delta(block, "signature_delta", out);
        write_signature(state, block, out);
        lt_buffer_put(out, "}}\n\n");
    }
    begin_event("content_block_stop", out);
    lt_buffer_print(out, ",\"index\":%zu}\n\n", block->index);
}

static const lt_block_writer block_writer = {open_block, add_to_block, close_block};

/* ---- The message ---- */

/* Anthropic's input_tokens leaves out the cached ones. Nothing is asked for writing to the cache. */
static void write_usage(const latent_usage *usage, lt_buffer *out) {
    lt_buffer_print(out,
                    ",\"usage\":{\"input_tokens\":%u,\"cache_read_input_tokens\":%u,"
                    "\"cache_creation_input_tokens\":0,\"output_tokens\":%u}",
                    usage->prompt_tokens - usage->cached_tokens, usage->cached_tokens, usage->completion_tokens);
}

/* As far as it has come. */
static void write_message(const response *self, const lt_api_reply *reply, lt_buffer *out) {
    lt_buffer_print(out, "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\"", reply->id);
    lt_buffer_member(out, ",\"model\":", lt_string_of(reply->model));
    lt_buffer_put(out, ",\"content\":[");
    for (size_t i = 0, written = 0; i < self->blocks.count; i++) {
        if (!lt_block_is_usable(&self->blocks.items[i]))
            continue;
        lt_buffer_put(out, written++ ? "," : "");
        write_block(self, &self->blocks.items[i], true, out);
    }
    lt_buffer_put(out, "],");
    lt_buffer_append(out, self->ending.size ? lt_buffer_view(&self->ending)
                                            : lt_string_of("\"stop_reason\":null,\"stop_sequence\":null"));
    write_usage(&reply->usage, out);
    lt_buffer_put(out, "}");
}

static const char *stop_reason(const response *self, const latent_event *finish) {
    double limit = self->request.max_tokens;
    if (!strcmp(finish->finish_reason, "tool_calls"))
        return "tool_use";
    if (!self->blocks.reached_limit)
        return finish->stop_size > 0 ? "stop_sequence" : "end_turn";
    return isfinite(limit) && finish->usage->completion_tokens < limit ? "model_context_window_exceeded" : "max_tokens";
}

static void note_ending(response *self, const latent_event *finish, lt_buffer *out) {
    const char *reason = stop_reason(self, finish);
    lt_buffer_print(&self->ending, "\"stop_reason\":\"%s\",\"stop_sequence\":", reason);
    if (!strcmp(reason, "stop_sequence"))
        lt_buffer_quote(&self->ending, finish->stop, finish->stop_size);
    else
        lt_buffer_put(&self->ending, "null");
    out->failed |= self->ending.failed;
}

static bool parse(void *state, json_t *body, lt_api_request *request, lt_http_error *error) {
    response *self = state;
    bool is_parsed = lt_anthropic_request_parse(&self->request, body, request, error);
    self->blocks = (lt_blocks){.writer = request->streams ? &block_writer : NULL, .state = self};
    return is_parsed;
}

static void on_event(void *state, const lt_api_reply *reply, size_t prompt, const latent_event *event, lt_buffer *out) {
    (void)prompt;
    response *self = state;
    if (reply->request->streams && !self->has_begun) {
        self->has_begun = true;
        begin_event("message_start", out);
        lt_buffer_put(out, ",\"message\":");
        write_message(self, reply, out);
        lt_buffer_put(out, "}\n\n");
    }
    lt_blocks_add(&self->blocks, event, out);
    if (event->type == LATENT_EVENT_FINISH)
        note_ending(self, event, out);
}

static void finish(void *state, const lt_api_reply *reply, lt_buffer *out) {
    response *self = state;
    if (!reply->request->streams) {
        write_message(self, reply, out);
        return;
    }
    begin_event("message_delta", out);
    lt_buffer_put(out, ",\"delta\":{");
    lt_buffer_move(out, &self->ending);
    lt_buffer_put(out, "}");
    write_usage(&reply->usage, out);
    lt_buffer_put(out, "}\n\n");
    begin_event("message_stop", out);
    lt_buffer_put(out, "}\n\n");
}

static void release(void *state) {
    response *self = state;
    lt_blocks_release(&self->blocks);
    lt_buffer_release(&self->ending);
}

/* ---- Errors ---- */

static const char *error_type(unsigned status) {
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 429:
        return "rate_limit_error";
    case 503:
        return "overloaded_error";
    default:
        return status >= 500 ? "api_error" : "invalid_request_error";
    }
}

static void write_error(void *state, const lt_api_reply *reply, const lt_http_error *error, lt_buffer *out) {
    (void)reply;
    lt_error worded;
    /* Agents compact their history when they see these words, and read the two lengths from them. */
    if (error->context_tokens)
        lt_error_set(&worded, "prompt is too long: %u tokens > %u maximum", error->prompt_tokens,
                     error->context_tokens - (error->prompt_tokens == error->context_tokens));
    else
        lt_error_set(&worded, "%s", error->message);
    lt_buffer_print(out, "%s{\"type\":\"error\",\"error\":{\"type\":\"%s\"", state ? "event: error\ndata: " : "",
                    error_type(error->status));
    lt_buffer_member(out, ",\"message\":", lt_string_of(worded.message));
    lt_buffer_put(out, state ? "}}\n\n" : "}}");
}

const lt_api lt_anthropic_messages = {
    .route = "/v1/messages",
    .own_keys = lt_anthropic_keys,
    .state_bytes = sizeof(response),
    .parse = parse,
    .on_event = on_event,
    .finish = finish,
    .write_error = write_error,
    .release = release,
};

/* ---- Counting tokens ---- */

static bool parse_count(void *state, json_t *body, lt_api_request *request, lt_http_error *error) {
    bool is_parsed = lt_anthropic_request_parse(state, body, request, error);
    request->job = LT_API_TOKENIZE;
    request->streams = false;
    return is_parsed;
}

static void finish_count(void *state, const lt_api_reply *reply, lt_buffer *out) {
    (void)state;
    lt_buffer_print(out, "{\"input_tokens\":%u}", reply->usage.prompt_tokens);
}

const lt_api lt_anthropic_count_tokens = {
    .route = "/v1/messages/count_tokens",
    .own_keys = lt_anthropic_keys,
    .state_bytes = sizeof(lt_anthropic_request),
    .parse = parse_count,
    .finish = finish_count,
    .write_error = write_error,
};
