#include "base/chat.h"

#include "base/integer.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static const char *const role_names[] = {"user", "assistant", "system", "tool", "developer", "latest_reminder"};
static const char *const task_names[] = {"", "action", "query", "authority", "domain", "title", "read_url"};
static const char *const effort_names[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

/* Returns the index of the name, or -EINVAL. */
static int find(const char *what, lt_string name, const char *const *names, size_t count, lt_error *error) {
    char choices[128] = "";
    for (size_t i = 0; i < count; i++)
        if (*names[i] && lt_string_equal(name, lt_string_of(names[i])))
            return (int)i;
    for (size_t i = 0, size = 0; i < count; i++)
        size += snprintf(choices + size, sizeof choices - size, "%s%s", size ? ", " : "", names[i]);
    int quoted = 0;
    while ((size_t)quoted < LT_MIN(name.size, 40) && name.data[quoted] >= ' ' && name.data[quoted] <= '~')
        quoted++;
    return lt_fail(error, -EINVAL, "unknown %s \"%.*s\": %s must be one of %s", what, quoted, quoted ? name.data : "",
                   what, choices);
}

int lt_role_parse(lt_string name, lt_chat_role *role, lt_error *error) {
    int index = find("role", name, role_names, LT_COUNT(role_names), error);
    *role = (lt_chat_role)LT_MAX(index, 0);
    return LT_MIN(index, 0);
}

int lt_task_parse(lt_string name, lt_chat_task *task, lt_error *error) {
    int index = find("task", name, task_names, LT_COUNT(task_names), error);
    *task = (lt_chat_task)LT_MAX(index, 0);
    return LT_MIN(index, 0);
}

int lt_effort_parse(lt_string name, lt_effort *effort, lt_error *error) {
    if (name.size == 0 || lt_string_trim_start(name, "-0123456789").size > 0) {
        int index = find("reasoning_effort", name, effort_names, LT_COUNT(effort_names), error);
        *effort = (lt_effort){.name = (lt_effort_name)LT_MAX(index, 0)};
        return LT_MIN(index, 0);
    }
    char digits[8], *end;
    snprintf(digits, sizeof digits, "%.*s", (int)LT_MIN(name.size, sizeof digits), name.data);
    long number = strtol(digits, &end, 10);
    if (number < 1 || number > 100 || (size_t)(end - digits) != name.size)
        return lt_fail(error, -EINVAL, "reasoning_effort must be a name, or a number from 1 to 100");
    /* V4.1 has 50 for low, 75 for high and 100 for max. */
    *effort = (lt_effort){number < 63 ? LT_EFFORT_LOW : number < 88 ? LT_EFFORT_HIGH : LT_EFFORT_MAX, (int)number};
    return 0;
}

int lt_chat_set_effort(lt_chat *chat, lt_string effort, lt_error *error) {
    int status = lt_effort_parse(effort, &chat->effort, error);
    if (status == 0 && chat->effort.name == LT_EFFORT_NONE && chat->thinking == LT_THINKING_DEFAULT)
        chat->thinking = LT_THINKING_OFF;
    return status;
}

const char *lt_chat_role_name(lt_chat_role role) {
    return role_names[role];
}

const char *lt_chat_task_name(lt_chat_task task) {
    return task_names[task];
}

lt_effort_text lt_effort_spell(lt_effort effort) {
    lt_effort_text spelled;
    if (effort.number > 0)
        snprintf(spelled.text, sizeof spelled.text, "%d", effort.number);
    else
        snprintf(spelled.text, sizeof spelled.text, "%s", effort_names[effort.name]);
    return spelled;
}

lt_tools lt_chat_tools(const lt_chat *chat, size_t index) {
    if (chat->tool_choice == LT_TOOLS_NONE)
        return (lt_tools){0};
    return index < chat->message_count ? chat->messages[index].tools : chat->tools;
}

bool lt_chat_has_tools(const lt_chat *chat) {
    for (size_t i = 0; i <= chat->message_count; i++)
        if (lt_chat_tools(chat, i).count > 0)
            return true;
    return false;
}

bool lt_chat_asks_to_think(const lt_chat *chat) {
    return chat->thinking == LT_THINKING_DEFAULT ? chat->effort.name > LT_EFFORT_NONE
                                                 : chat->thinking == LT_THINKING_ON;
}

const lt_tool *lt_chat_find_tool(const lt_chat *chat, lt_string name) {
    for (size_t list = 0; list <= chat->message_count; list++) {
        lt_tools tools = lt_chat_tools(chat, list);
        for (size_t i = 0; i < tools.count; i++)
            if (lt_string_equal(tools.items[i].name, name))
                return &tools.items[i];
    }
    return NULL;
}

bool lt_chat_allows_tool(const lt_chat *chat, lt_string name) {
    bool is_listed = chat->allowed_tool_count == 0;
    for (size_t i = 0; i < chat->allowed_tool_count && !is_listed; i++)
        is_listed = lt_string_equal(chat->allowed_tools[i], name);
    return is_listed && (chat->tool_name.size == 0 || lt_string_equal(chat->tool_name, name));
}
