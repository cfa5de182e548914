#include "model/chat/check.h"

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
        if (call->name.size == 0 || !is_utf8(call->name) || !is_utf8(call->arguments))
            return lt_fail(error, -EINVAL, "messages[%zu]: tool_calls[%zu] needs a name and arguments in UTF-8", index,
                           i);
    }
    return 0;
}

/* The first thing in the message that the format has no place for, or NULL. */
static const char *find_unsupported(const lt_chat_format *spec, const lt_message *message) {
    return !spec->has_tasks && message->role == LT_ROLE_REMINDER  ? "the role latest_reminder"
           : !spec->has_tasks && message->task                    ? "task"
           : !spec->has_message_tools && message->tools.count > 0 ? "tools within a message"
           : !spec->calls && message->call_count > 0              ? "tool_calls"
           : !spec->calls && message->role == LT_ROLE_TOOL        ? "the role tool"
                                                                  : NULL;
}

static int check_message(const lt_chat_format *spec, const lt_chat *chat, size_t index, lt_error *error) {
    const lt_message *message = &chat->messages[index];
    const char *unsupported = find_unsupported(spec, message);
    if (unsupported)
        return lt_fail(error, -ENOTSUP, "messages[%zu]: the chat format %s has no place for %s", index, spec->name,
                       unsupported);
    if (message->call_count > 0 && message->role != LT_ROLE_ASSISTANT)
        return lt_fail(error, -EINVAL, "messages[%zu]: tool_calls must be in an assistant's message", index);
    if (message->tools.count > 0 && message->role != LT_ROLE_SYSTEM && message->role != LT_ROLE_DEVELOPER)
        return lt_fail(error, -EINVAL, "messages[%zu]: tools must be in a system or developer message", index);
    return check_texts(message, index, error);
}

static int check_tool_choice(const lt_chat *chat, lt_error *error) {
    for (size_t i = 0; i < chat->allowed_tool_count && chat->tool_choice != LT_TOOLS_NONE; i++)
        if (!lt_chat_find_tool(chat, chat->allowed_tools[i]))
            return lt_fail(error, -EINVAL, "tool_choice: allowed_tools[%zu] is not among the tools", i);
    if (chat->tool_name.size > 0 &&
        !(lt_chat_find_tool(chat, chat->tool_name) && lt_chat_allows_tool(chat, chat->tool_name)))
        return lt_fail(error, -EINVAL, "tool_choice names a function that is not among the tools");
    if (chat->tool_choice == LT_TOOLS_REQUIRED && !lt_chat_has_tools(chat))
        return lt_fail(error, -EINVAL, "tool_choice needs tools");
    return 0;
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
    return status;
}
