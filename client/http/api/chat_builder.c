#include "client/http/api/chat_builder.h"

#include "base/integer.h"
#include "base/json_text.h"
#include "client/http/api/blocks.h"
#include "client/lib/request_json.h"

#include <errno.h>
#include <stdlib.h>

/* Moves a buffer's bytes into the arena. */
static lt_string keep(lt_chat_builder *self, lt_buffer *buffer) {
    lt_string kept = lt_buffer_view(buffer);
    self->failed |= buffer->failed || !lt_arena_keep(&self->arena, &kept);
    buffer->size = 0;
    return kept;
}

static void end_message(lt_chat_builder *self) {
    if (!self->is_open)
        return;
    self->open.content = keep(self, &self->content);
    self->open.reasoning = keep(self, &self->reasoning);
    self->open.call_count = self->calls.size / sizeof(lt_tool_call);
    if (self->open.call_count > 0) {
        lt_tool_call *calls = lt_arena_new(&self->arena, self->open.call_count, sizeof *calls);
        self->open.calls = calls ? memcpy(calls, self->calls.bytes, self->calls.size) : NULL;
        self->failed |= !calls;
    }
    self->calls.size = 0;
    lt_buffer_add(&self->messages, (const char *)&self->open, sizeof self->open);
    self->is_open = false;
}

void lt_chat_builder_begin(lt_chat_builder *builder, lt_chat_role role) {
    end_message(builder);
    builder->open = (lt_message){.role = role};
    builder->is_open = true;
}

void lt_chat_builder_continue(lt_chat_builder *builder, lt_chat_role role) {
    if (!builder->is_open || builder->open.role != role)
        lt_chat_builder_begin(builder, role);
}

static void add_paragraph(lt_buffer *joined, lt_string text) {
    if (joined->size > 0 && text.size > 0)
        lt_buffer_put(joined, "\n\n");
    lt_buffer_append(joined, text);
}

void lt_chat_builder_add_text(lt_chat_builder *builder, lt_string text) {
    add_paragraph(&builder->content, text);
}

void lt_chat_builder_add_reasoning(lt_chat_builder *builder, lt_string text) {
    add_paragraph(&builder->reasoning, text);
}

bool lt_chat_builder_add_opaque_reasoning(lt_chat_builder *builder, lt_string field) {
    size_t mark = strlen(LT_PLAIN_REASONING);
    if (field.size <= mark || memcmp(field.data, LT_PLAIN_REASONING, mark) != 0)
        return false;
    lt_chat_builder_add_reasoning(builder, lt_string_slice(field, mark, field.size));
    return true;
}

void lt_chat_builder_add_call(lt_chat_builder *builder, lt_tool_call call) {
    lt_buffer_add(&builder->calls, (const char *)&call, sizeof call);
}

lt_string lt_chat_builder_write_json(lt_chat_builder *builder, const json_t *value) {
    char *written = value ? lt_json_as_python(value) : NULL;
    lt_string text = lt_string_of(written ? written : "");
    bool is_kept = written && lt_arena_keep(&builder->arena, &text);
    builder->failed |= !is_kept;
    free(written);
    return is_kept ? text : lt_string_of("");
}

/* The prompt declares a tool as Chat Completions does, which is what the models were trained on. */
int lt_chat_builder_add_tool(lt_chat_builder *builder, lt_string name, lt_string description, json_t *parameters,
                             bool strict, lt_error *error) {
    json_t *function = json_pack("{s:s%, s:o*, s:O*, s:O*}", "name", name.data, name.size, "description",
                                 description.size ? json_stringn_nocheck(description.data, description.size) : NULL,
                                 "parameters", parameters, "strict", strict ? json_true() : NULL);
    lt_tool tool;
    int status = function ? lt_tool_from_json(function, &builder->arena, &tool, error)
                          : lt_fail(error, -ENOMEM, "out of memory");
    json_decref(function);
    if (status == 0)
        lt_buffer_add(&builder->tools, (const char *)&tool, sizeof tool);
    return status;
}

void lt_chat_builder_allow_tool(lt_chat_builder *builder, lt_string name) {
    lt_buffer_add(&builder->allowed_tools, (const char *)&name, sizeof name);
}

static int refuse_other_settings(lt_request_keys *keys, const lt_api_request *request, lt_error *error) {
    if (request->choices > 1)
        return lt_api_must_be(keys->settings[LT_KEY_N].name, "1 in this API", error);
    static const lt_key refused[] = {LT_KEY_PROMPT, LT_KEY_ECHO, LT_KEY_LOGPROBS, LT_KEY_TOP_LOGPROBS};
    for (size_t i = 0; i < LT_COUNT(refused); i++) {
        if (lt_request_keys_refuse(keys, refused[i], error) < 0)
            return -ENOTSUP;
        lt_api_take(keys, refused[i]);
    }
    const char *name;
    json_t *value;
    json_object_foreach(keys->chat, name, value) {
        if (!json_is_null(value) && !lt_is_listed(" thinking reasoning_effort chat_template_kwargs ", name))
            return lt_fail(error, -ENOTSUP, "%s is not supported in this API", name);
    }
    return 0;
}

int lt_chat_builder_finish(lt_chat_builder *builder, lt_request_keys *keys, lt_api_request *request, lt_error *error) {
    end_message(builder);
    if (builder->failed || builder->messages.failed || builder->tools.failed || builder->allowed_tools.failed ||
        builder->calls.failed)
        return lt_fail(error, -ENOMEM, "out of memory");
    lt_chat *chat = &builder->chat;
    chat->messages = (const lt_message *)builder->messages.bytes;
    chat->message_count = builder->messages.size / sizeof(lt_message);
    chat->tools = (lt_tools){(const lt_tool *)builder->tools.bytes, builder->tools.size / sizeof(lt_tool)};
    chat->allowed_tools = (const lt_string *)builder->allowed_tools.bytes;
    chat->allowed_tool_count = builder->allowed_tools.size / sizeof(lt_string);
    int status = refuse_other_settings(keys, request, error);
    if (status < 0 || (status = lt_thinking_from_json(keys->chat, chat, error)) < 0)
        return status;
    latent_request *prompt = request->prompts[request->prompt_count++] = latent_request_new();
    lt_request_set_chat(prompt, chat);
    return lt_request_json_apply(prompt, keys, error);
}

void lt_chat_builder_release(lt_chat_builder *builder) {
    lt_buffer *buffers[] = {&builder->messages, &builder->tools,     &builder->allowed_tools,
                            &builder->content,  &builder->reasoning, &builder->calls};
    for (size_t i = 0; i < LT_COUNT(buffers); i++)
        lt_buffer_release(buffers[i]);
    lt_arena_release(&builder->arena);
}
