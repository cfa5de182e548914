#include "daemon/requests/transcript.h"

#include <errno.h>
#include <stdlib.h>

#include "base/chat_json.h"
#include "base/json_text.h"
#include "daemon/requests/validate.h"

/* The most for one tool or one call's arguments. Parsed JSON takes many times its text, and no context holds more. */
enum { MAX_JSON_BYTES = 4 << 20 };

void lt_transcript_release(lt_transcript *transcript) {
    free(transcript->messages);
    lt_arena_release(&transcript->arena);
}

static int no_memory(lt_error *error) {
    return lt_fail(error, -ENOMEM, "out of memory");
}

static bool keep(lt_arena *arena, ProtobufCBinaryData bytes, lt_string *text) {
    *text = lt_wire_string(bytes);
    return lt_arena_keep(arena, text);
}

static int check_json_size(const char *list, size_t index, ProtobufCBinaryData json, lt_error *error) {
    if (json.len <= MAX_JSON_BYTES)
        return 0;
    return lt_fail(error, -EMSGSIZE, "%s[%zu] is over the limit of %d MiB", list, index, MAX_JSON_BYTES >> 20);
}

/* Leaves `tools` alone if there are none. */
static int read_tools(const ProtobufCBinaryData *given, size_t count, lt_arena *arena, lt_tools *tools,
                      lt_error *error) {
    if (count == 0)
        return 0;
    lt_tool *items = lt_arena_new(arena, count, sizeof *items);
    if (!items)
        return no_memory(error);
    for (size_t i = 0; i < count; i++) {
        if (check_json_size("tools", i, given[i], error) < 0)
            return -EMSGSIZE;
        json_t *function = lt_json_parse(lt_wire_string(given[i]));
        int status =
            function ? lt_tool_from_json(function, arena, &items[i], error) : lt_fail(error, -EINVAL, "is not JSON");
        json_decref(function);
        if (status < 0)
            return lt_fail(error, status, "tools[%zu] %s", i, error->message);
    }
    *tools = (lt_tools){items, count};
    return 0;
}

static int read_calls(const Lt__MessageDetails *given, lt_arena *arena, lt_message *message, lt_error *error) {
    if (given->n_tool_calls == 0)
        return 0;
    lt_tool_call *calls = lt_arena_new(arena, given->n_tool_calls, sizeof *calls);
    if (!calls)
        return no_memory(error);
    for (size_t i = 0; i < given->n_tool_calls; i++) {
        const Lt__ToolCall *call = given->tool_calls[i];
        int status = lt_validate_known(&call->base, error);
        if (status < 0 || (status = check_json_size("tool_calls", i, call->arguments, error)) < 0)
            return status;
        if (!keep(arena, call->id, &calls[i].id) || !keep(arena, call->name, &calls[i].name) ||
            !keep(arena, call->arguments, &calls[i].arguments))
            return no_memory(error);
    }
    message->calls = calls;
    message->call_count = given->n_tool_calls;
    return 0;
}

static int read_sampled(const Lt__Sampled *given, lt_arena *arena, lt_message *message, lt_error *error) {
    if (message->role != LT_ROLE_ASSISTANT || given->thought > given->n_ids)
        return lt_fail(error, -EINVAL, "the sampled ids do not belong to this message");
    int32_t *ids = lt_arena_new(arena, given->n_ids, sizeof *ids);
    if (!ids)
        return no_memory(error);
    if (given->n_ids > 0)
        memcpy(ids, given->ids, given->n_ids * sizeof *ids);
    message->sampled = (lt_sampled_reply){ids, given->n_ids, given->thought};
    return 0;
}

static int read_details(const Lt__MessageDetails *given, uint64_t fingerprint, lt_arena *arena, lt_message *message,
                        lt_error *error) {
    if (!keep(arena, given->tool_call_id, &message->tool_call_id))
        return no_memory(error);
    int status = lt_validate_known(&given->base, error);
    if (status == 0 && given->has_task)
        status = lt_task_parse(lt_wire_string(given->task), &message->task, error);
    if (status == 0 && given->sampled && given->sampled->vocabulary == fingerprint)
        status = read_sampled(given->sampled, arena, message, error);
    if (status == 0)
        status = read_tools(given->tools, given->n_tools, arena, &message->tools, error);
    return status < 0 ? status : read_calls(given, arena, message, error);
}

int lt_transcript_add(lt_transcript *transcript, const Lt__ChatMessage *given, lt_error *error) {
    lt_chat *chat = &transcript->chat;
    if (chat->message_count == transcript->capacity) {
        size_t capacity = 2 * transcript->capacity + 4;
        lt_message *messages = reallocarray(transcript->messages, capacity, sizeof *messages);
        if (!messages)
            return no_memory(error);
        chat->messages = transcript->messages = messages;
        transcript->capacity = capacity;
    }
    lt_message message = {0};
    int status = lt_validate_known(&given->base, error);
    if (status < 0 || (status = lt_role_parse(lt_wire_string(given->role), &message.role, error)) < 0)
        return status;
    if (!keep(&transcript->arena, given->content, &message.content) ||
        !keep(&transcript->arena, given->reasoning_content, &message.reasoning))
        return no_memory(error);
    if (given->details &&
        (status = read_details(given->details, transcript->fingerprint, &transcript->arena, &message, error)) < 0)
        return status;
    transcript->messages[chat->message_count++] = message;
    return 0;
}

static int read_allowed_tools(const Lt__Chat *given, lt_arena *arena, lt_chat *chat, lt_error *error) {
    chat->allowed_tool_count = 0;
    if (given->n_allowed_tools == 0)
        return 0;
    if (given->n_allowed_tools > LT_MAX_ALLOWED_TOOLS)
        return lt_fail(error, -EINVAL, "tool_choice has %zu allowed_tools; the limit is %d", given->n_allowed_tools,
                       LT_MAX_ALLOWED_TOOLS);
    lt_string *names = lt_arena_new(arena, given->n_allowed_tools, sizeof *names);
    if (!names)
        return no_memory(error);
    for (size_t i = 0; i < given->n_allowed_tools; i++)
        if (!keep(arena, given->allowed_tools[i], &names[i]))
            return no_memory(error);
    chat->allowed_tools = names;
    chat->allowed_tool_count = given->n_allowed_tools;
    return 0;
}

static int read_settings(const Lt__Chat *given, lt_arena *arena, lt_chat *chat, lt_error *error) {
    if ((unsigned)given->tool_choice > LT__TOOL_CHOICE__REQUIRED)
        return lt_fail(error, -EINVAL, "tool_choice must be auto, none or required");
    if (given->tool_name.len > 0 && given->tool_choice != LT__TOOL_CHOICE__REQUIRED)
        return lt_fail(error, -EINVAL, "tool_choice may name a tool only if a call is required");
    if (!keep(arena, given->tool_name, &chat->tool_name))
        return no_memory(error);
    chat->tool_choice = (lt_tool_choice)given->tool_choice;
    chat->one_call = given->has_parallel_tool_calls && !given->parallel_tool_calls;
    chat->thinking = !given->has_thinking ? LT_THINKING_DEFAULT : given->thinking ? LT_THINKING_ON : LT_THINKING_OFF;
    chat->new_turn = given->new_turn;
    chat->effort = (lt_effort){0};
    return given->has_reasoning_effort ? lt_chat_set_effort(chat, lt_wire_string(given->reasoning_effort), error) : 0;
}

int lt_transcript_read(lt_transcript *transcript, const Lt__Chat *given, uint64_t fingerprint, lt_error *error) {
    lt_chat *chat = &transcript->chat;
    int status = lt_validate_known(&given->base, error);
    if (status == 0)
        status = read_settings(given, &transcript->arena, chat, error);
    if (status == 0)
        status = read_allowed_tools(given, &transcript->arena, chat, error);
    if (status == 0)
        status = read_tools(given->tools, given->n_tools, &transcript->arena, &chat->tools, error);
    transcript->fingerprint = fingerprint;
    chat->checked = chat->message_count;
    for (size_t i = 0; i < given->n_messages && status == 0; i++)
        if ((status = lt_transcript_add(transcript, given->messages[i], error)) < 0)
            lt_error_set(error, "messages[%zu]: %s", chat->message_count, error->message);
    return status;
}
