#include "model/chat/check.h"

#include "base/json_text.h"
#include "model/tokenizer/unicode.h"

#include <errno.h>

static bool is_utf8(lt_string text) {
    return lt_utf8_valid_prefix(text) == text.size;
}

static int check_texts(const lt_message *message, size_t index, lt_error *error) {
    if (!is_utf8(message->content) || !is_utf8(message->reasoning))
        return lt_fail(error, -EINVAL, "message %zu is not valid UTF-8", index);
    for (size_t i = 0; i < message->call_count; i++) {
        const lt_tool_call *call = &message->calls[i];
        if (call->name.size == 0 || !is_utf8(call->name) ||
            (call->arguments.size > 0 && !lt_json_is_object_text(call->arguments)))
            return lt_fail(
                error, -EINVAL,
                "messages[%zu]: tool_calls[%zu] needs a function with a name, and a JSON object as arguments", index,
                i);
    }
    return 0;
}

/* The first thing in the message that the format has no place for, or NULL. */
static const char *find_foreign(const lt_chat_format *spec, const lt_message *message) {
    return !spec->has_tasks && message->role == LT_ROLE_REMINDER  ? "the role latest_reminder"
           : !spec->has_tasks && message->task                    ? "task"
           : !spec->has_message_tools && message->tools.count > 0 ? "tools within a message"
           : !spec->calls && message->call_count > 0              ? "tool_calls"
           : !spec->calls && message->role == LT_ROLE_TOOL        ? "the role tool"
                                                                  : NULL;
}

static int check_message(const lt_chat_format *spec, const lt_chat *chat, size_t index, lt_error *error) {
    const lt_message *message = &chat->messages[index];
    const char *foreign = find_foreign(spec, message);
    if (foreign)
        return lt_fail(error, -ENOTSUP, "messages[%zu]: the chat format %s has no place for %s", index, spec->name,
                       foreign);
    if (message->call_count > 0 && message->role != LT_ROLE_ASSISTANT)
        return lt_fail(error, -EINVAL, "messages[%zu]: tool_calls must be in an assistant's message", index);
    if (message->call_count > LT_MAX_TOOL_CALLS)
        return lt_fail(error, -EINVAL, "messages[%zu] has %zu tool_calls; the limit is %d", index, message->call_count,
                       LT_MAX_TOOL_CALLS);
    if (message->tools.count > 0 && message->role != LT_ROLE_SYSTEM && message->role != LT_ROLE_DEVELOPER)
        return lt_fail(error, -EINVAL, "messages[%zu]: tools must be in a system or developer message", index);
    return check_texts(message, index, error);
}

static int check_results(const lt_chat *chat, lt_error *error) {
    size_t awaited = 0;
    for (size_t i = 0; i < chat->message_count; i++) {
        const lt_message *message = &chat->messages[i];
        bool result = message->role == LT_ROLE_TOOL;
        if (result && awaited == 0)
            return lt_fail(error, -EINVAL, "messages[%zu] is a tool's result, but no call awaits one", i);
        awaited = result ? awaited - 1 : message->call_count;
        /* A user may pass over a turn's calls altogether. */
        bool last = i + 1 == chat->message_count;
        if (awaited > 0 && (last || (result && message[1].role != LT_ROLE_TOOL)))
            return lt_fail(error, -EINVAL, "a tool's result is missing after messages[%zu]: each call needs one", i);
    }
    return 0;
}

static int check_tool_choice(const lt_chat *chat, lt_error *error) {
    for (size_t i = 0; i < chat->allowed_tool_count; i++)
        if (!lt_chat_find_tool(chat, chat->allowed_tools[i]))
            return lt_fail(error, -EINVAL, "tool_choice: allowed_tools[%zu] is not among the tools", i);
    if (chat->tool_choice != LT_TOOLS_REQUIRED)
        return 0;
    if (chat->tool_name.size ? lt_chat_find_tool(chat, chat->tool_name) != NULL : lt_chat_has_tools(chat))
        return lt_chat_allows_tool(chat, chat->tool_name) || chat->tool_name.size == 0
                   ? 0
                   : lt_fail(error, -EINVAL, "tool_choice names a function that is not among allowed_tools");
    return lt_fail(error, -EINVAL, "tool_choice %s",
                   chat->tool_name.size ? "names a function that is not among the tools" : "needs tools");
}

int lt_format_check(const lt_format *format, const lt_chat *chat, lt_error *error) {
    if (!format->spec)
        return lt_fail(error, -EINVAL, "messages cannot be used: %s", format->why_none.message);
    if (chat->message_count == 0)
        return lt_fail(error, -EINVAL, "messages is empty");
    if (chat->thinking == LT_THINKING_ON && format->thinks == LT_THINKS_NEVER)
        return lt_fail(error, -EINVAL, "thinking cannot be turned on: the model's chat format (%s) has no such mode",
                       format->spec->name);
    if (!format->spec->calls && lt_chat_tools(chat, chat->message_count).count > 0)
        return lt_fail(error, -ENOTSUP, "the chat format %s has no place for tools", format->spec->name);
    int status = check_tool_choice(chat, error);
    for (size_t i = chat->checked; i < chat->message_count && status == 0; i++)
        status = check_message(format->spec, chat, i, error);
    return status < 0 ? status : check_results(chat, error);
}
