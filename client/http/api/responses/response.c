#include "client/http/api/responses/response.h"

#include "client/http/api/blocks.h"
#include "client/http/api/openai/error.h"
#include "client/http/api/responses/request.h"
#include "client/http/api/responses/tools.h"

#include <stdio.h>

typedef struct response {
    lt_responses_request request;
    const lt_api_reply *reply;
    lt_blocks blocks;
    size_t events;      /* written so far */
    size_t custom_read; /* of the open call's arguments, for lt_custom_input */
} response;

/* A block as an output item. A call is one of the last two. */
typedef enum item_kind { REASONING, MESSAGE, FUNCTION_CALL, CUSTOM_CALL } item_kind;

static const struct {
    const char *type, *id_prefix;
    const char *events; /* what the names of the events with its text begin with */
    const char *member; /* that holds the whole text */
} kinds[] = {
    [REASONING] = {"reasoning", "rs", "reasoning_text", ",\"text\":"},
    [MESSAGE] = {"message", "msg", "output_text", ",\"text\":"},
    [FUNCTION_CALL] = {"function_call", "fc", "function_call_arguments", ",\"arguments\":"},
    [CUSTOM_CALL] = {"custom_tool_call", "ctc", "custom_tool_call_input", ",\"input\":"},
};

static item_kind kind_of(const response *self, const lt_block *block) {
    if (block->kind != LT_BLOCK_CALL)
        return block->kind == LT_BLOCK_TEXT ? MESSAGE : REASONING;
    return lt_responses_find_tool(self->request.tools, block->name).is_custom ? CUSTOM_CALL : FUNCTION_CALL;
}

/* ---- Items ---- */

static void write_item_id(const response *self, const lt_block *block, const char *key, lt_buffer *out) {
    lt_buffer_print(out, ",\"%s\":\"%s_%s%zu\"", key, kinds[kind_of(self, block)].id_prefix, self->reply->id,
                    block->index);
}

/* The member that holds the block's text so far. */
static void write_text(const response *self, const lt_block *block, lt_buffer *out) {
    item_kind kind = kind_of(self, block);
    lt_buffer input = {0};
    if (kind == CUSTOM_CALL)
        lt_custom_input(lt_buffer_view(&block->text), true, &(size_t){0}, &input);
    lt_buffer_member(out, kinds[kind].member, lt_buffer_view(kind == CUSTOM_CALL ? &input : &block->text));
    out->failed |= input.failed;
    lt_buffer_release(&input);
}

/* The one content part of a message or of reasoning. */
static void write_part(const response *self, const lt_block *block, lt_buffer *out) {
    lt_buffer_print(out, "{\"type\":\"%s\"", kinds[kind_of(self, block)].events);
    write_text(self, block, out);
    lt_buffer_put(out, block->kind == LT_BLOCK_TEXT ? ",\"annotations\":[],\"logprobs\":[]}" : "}");
}

static void write_call(const response *self, const lt_block *block, lt_buffer *out) {
    lt_responses_tool tool = lt_responses_find_tool(self->request.tools, block->name);
    lt_buffer_member(out, ",\"call_id\":", lt_string_of(block->id));
    lt_buffer_member(out, ",\"name\":", lt_string_of(tool.name));
    if (tool.space)
        lt_buffer_member(out, ",\"namespace\":", lt_string_of(tool.space));
    write_text(self, block, out);
}

static void write_item(const response *self, const lt_block *block, bool is_done, lt_buffer *out) {
    const char *status = block->is_cut ? "incomplete" : "completed";
    lt_buffer_print(out, "{\"type\":\"%s\",\"status\":\"%s\"", kinds[kind_of(self, block)].type,
                    is_done ? status : "in_progress");
    write_item_id(self, block, "id", out);
    if (block->kind == LT_BLOCK_CALL) {
        write_call(self, block, out);
    } else {
        lt_buffer_print(out, ",%s,\"content\":[",
                        block->kind == LT_BLOCK_TEXT ? "\"role\":\"assistant\"" : "\"summary\":[]");
        if (is_done)
            write_part(self, block, out);
        lt_buffer_put(out, "]");
    }
    if (block->kind == LT_BLOCK_REASONING && is_done && self->request.seals_reasoning) {
        lt_buffer_put(out, ",\"encrypted_content\":");
        lt_write_opaque_reasoning(lt_buffer_view(&block->text), out);
    }
    lt_buffer_put(out, "}");
}

/* ---- Their events ---- */

/* Begins the event response.SUBJECT.WHAT, or with an empty `subject` response.WHAT, and leaves its object open. */
static void begin_event(response *self, const char *subject, const char *what, lt_buffer *out) {
    char type[64];
    snprintf(type, sizeof type, "response.%s%s%s", subject, *subject ? "." : "", what);
    lt_buffer_print(out, "event: %s\ndata: {\"type\":\"%s\",\"sequence_number\":%zu", type, type, self->events++);
}

static void write_item_event(response *self, const lt_block *block, bool is_done, lt_buffer *out) {
    begin_event(self, "output_item", is_done ? "done" : "added", out);
    lt_buffer_print(out, ",\"output_index\":%zu,\"item\":", block->index);
    write_item(self, block, is_done, out);
    lt_buffer_put(out, "}\n\n");
}

static void write_place(const response *self, const lt_block *block, lt_buffer *out) {
    write_item_id(self, block, "item_id", out);
    lt_buffer_print(out, ",\"output_index\":%zu%s", block->index,
                    block->kind == LT_BLOCK_CALL ? "" : ",\"content_index\":0");
}

static void write_part_event(response *self, const lt_block *block, const char *what, lt_buffer *out) {
    if (block->kind == LT_BLOCK_CALL)
        return;
    begin_event(self, "content_part", what, out);
    write_place(self, block, out);
    lt_buffer_put(out, ",\"part\":");
    write_part(self, block, out);
    lt_buffer_put(out, "}\n\n");
}

/* Leaves the event's object open. */
static void begin_text_event(response *self, const lt_block *block, const char *what, lt_buffer *out) {
    begin_event(self, kinds[kind_of(self, block)].events, what, out);
    write_place(self, block, out);
    lt_buffer_put(out, block->kind == LT_BLOCK_TEXT ? ",\"logprobs\":[]" : "");
}

static void write_delta(response *self, const lt_block *block, lt_string piece, lt_buffer *out) {
    begin_text_event(self, block, "delta", out);
    lt_buffer_member(out, ",\"delta\":", piece);
    lt_buffer_put(out, "}\n\n");
}

static void write_custom_delta(response *self, const lt_block *block, bool is_last, lt_buffer *out) {
    lt_buffer input = {0};
    lt_custom_input(lt_buffer_view(&block->text), is_last, &self->custom_read, &input);
    if (input.size > 0)
        write_delta(self, block, lt_buffer_view(&input), out);
    out->failed |= input.failed;
    lt_buffer_release(&input);
}

static void open_item(void *state, const lt_block *block, lt_buffer *out) {
    response *self = state;
    self->custom_read = 0;
    write_item_event(self, block, false, out);
    write_part_event(self, block, "added", out);
}

static void add_to_item(void *state, const lt_block *block, lt_string piece, lt_buffer *out) {
    if (kind_of(state, block) == CUSTOM_CALL)
        write_custom_delta(state, block, false, out);
    else
        write_delta(state, block, piece, out);
}

static void close_item(void *state, const lt_block *block, lt_buffer *out) {
    response *self = state;
    if (kind_of(self, block) == CUSTOM_CALL)
        write_custom_delta(self, block, true, out);
    begin_text_event(self, block, "done", out);
    if (block->kind == LT_BLOCK_CALL)
        lt_buffer_member(out,
                         ",\"name\":", lt_string_of(lt_responses_find_tool(self->request.tools, block->name).name));
    write_text(self, block, out);
    lt_buffer_put(out, "}\n\n");
    write_part_event(self, block, "done", out);
    write_item_event(self, block, true, out);
}

static const lt_block_writer item_writer = {open_item, add_to_item, close_item};

/* ---- The response ---- */

static void write_output(const response *self, lt_buffer *out) {
    lt_buffer_put(out, ",\"output\":[");
    for (size_t i = 0, written = 0; i < self->blocks.count - self->blocks.is_open; i++) {
        if (!self->blocks.writer && !lt_block_is_usable(&self->blocks.items[i]))
            continue;
        lt_buffer_put(out, written++ ? "," : "");
        write_item(self, &self->blocks.items[i], true, out);
    }
    lt_buffer_put(out, "]");
}

static void write_usage(const response *self, lt_buffer *out) {
    const latent_usage *usage = &self->reply->usage;
    lt_buffer_print(out,
                    "{\"input_tokens\":%u,\"input_tokens_details\":{\"cached_tokens\":%u,\"cache_write_tokens\":0},"
                    "\"output_tokens\":%u,\"output_tokens_details\":{\"reasoning_tokens\":%u},\"total_tokens\":%u}",
                    usage->prompt_tokens, usage->cached_tokens, usage->completion_tokens, self->blocks.reasoning_tokens,
                    usage->prompt_tokens + usage->completion_tokens);
}

/* `error` is NULL unless the status is "failed". */
static void write_response(const response *self, const char *status, const lt_http_error *error, lt_buffer *out) {
    lt_buffer_print(out, "{\"id\":\"resp_%s\",\"object\":\"response\",\"created_at\":%lld,\"status\":\"%s\"",
                    self->reply->id, (long long)self->reply->created, status);
    lt_buffer_member(out, ",\"model\":", lt_string_of(self->reply->model));
    lt_buffer_print(out, ",\"incomplete_details\":%s,\"error\":",
                    !strcmp(status, "incomplete") ? "{\"reason\":\"max_output_tokens\"}" : "null");
    if (error) {
        const char *code = error->status == 429  ? "rate_limit_exceeded"
                           : error->status < 500 ? "invalid_prompt"
                                                 : "server_error";
        lt_buffer_print(out, "{\"code\":\"%s\",", code);
        lt_openai_write_message(error, out);
    }
    lt_buffer_put(out, error ? "}" : "null");
    write_output(self, out);
    lt_buffer_put(out, ",\"usage\":");
    if (!strcmp(status, "in_progress"))
        lt_buffer_put(out, "null");
    else
        write_usage(self, out);
    lt_buffer_put(out, ",");
    lt_buffer_put(out, self->request.echo + 1); /* its members, and the closing brace */
}

static void write_response_event(response *self, const char *what, const lt_http_error *error, lt_buffer *out) {
    begin_event(self, "", what, out);
    lt_buffer_put(out, ",\"response\":");
    write_response(self, !strcmp(what, "created") ? "in_progress" : what, error, out);
    lt_buffer_put(out, "}\n\n");
}

static void begin(response *self, const lt_api_reply *reply, lt_buffer *out) {
    self->reply = reply;
    if (!reply->request->streams || self->events > 0)
        return;
    write_response_event(self, "created", NULL, out);
    write_response_event(self, "in_progress", NULL, out);
}

static bool parse(void *state, json_t *body, lt_api_request *request, lt_http_error *error) {
    response *self = state;
    bool is_parsed = lt_responses_request_parse(&self->request, body, request, error);
    self->blocks = (lt_blocks){.writer = request->streams ? &item_writer : NULL, .state = self};
    return is_parsed;
}

static void on_event(void *state, const lt_api_reply *reply, size_t prompt, const latent_event *event, lt_buffer *out) {
    (void)prompt;
    response *self = state;
    begin(self, reply, out);
    lt_blocks_add(&self->blocks, event, out);
}

static void finish(void *state, const lt_api_reply *reply, lt_buffer *out) {
    response *self = state;
    const char *status = self->blocks.reached_limit ? "incomplete" : "completed";
    if (reply->request->streams)
        write_response_event(self, status, NULL, out);
    else
        write_response(self, status, NULL, out);
}

/* The schema has the error's members in the event itself, and the official packages raise only if it has `error`. */
static void write_error(void *state, const lt_api_reply *reply, const lt_http_error *error, lt_buffer *out) {
    response *self = state;
    if (!self) {
        lt_openai_write_error(NULL, reply, error, out);
        return;
    }
    begin(self, reply, out);
    lt_buffer_print(out, "event: error\ndata: {\"type\":\"error\",\"sequence_number\":%zu,", self->events++);
    lt_openai_write_cause(error, out);
    lt_buffer_put(out, ",");
    lt_openai_write_error_member(error, out);
    lt_buffer_put(out, "}\n\n");
    write_response_event(self, "failed", error, out);
}

static void release(void *state) {
    response *self = state;
    lt_blocks_release(&self->blocks);
    lt_responses_request_release(&self->request);
}

const lt_api lt_openai_responses = {
    .route = "/v1/responses",
    .own_keys = lt_responses_keys,
    .state_bytes = sizeof(response),
    .parse = parse,
    .on_event = on_event,
    .finish = finish,
    .write_error = write_error,
    .release = release,
};
