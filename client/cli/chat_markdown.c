#include "client/cli/chat_markdown.h"

#include "base/integer.h"
#include "base/json_text.h"
#include "base/paths.h"
#include "client/common/terminal.h"
#include "client/common/text_file.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { MAX_ATTACHMENT_BYTES = 16 << 20 };

static void put_line(lt_buffer *out, lt_string text) {
    lt_buffer_append(out, text);
    lt_buffer_put(out, text.size && text.data[text.size - 1] == '\n' ? "" : "\n");
}

/* The fence is longer than any run of backticks in the text. */
static void put_code_block(lt_buffer *out, lt_string text) {
    size_t fence = 3;
    for (size_t at = 0, run = 0; at < text.size; at++) {
        run = text.data[at] == '`' ? run + 1 : 0;
        fence = LT_MAX(fence, run + 1);
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < fence; i++)
            lt_buffer_put(out, "`");
        lt_buffer_put(out, "\n");
        put_line(out, side == 0 ? text : lt_string_of(""));
    }
}

static int check_memory(const lt_buffer *out) {
    if (out->failed)
        lt_complain("out of memory");
    return out->failed ? -ENOMEM : 0;
}

static lt_string text_of(const json_t *string) {
    return (lt_string){json_is_string(string) ? json_string_value(string) : "", json_string_length(string)};
}

int lt_chat_quote_file(lt_buffer *out, const char *path) {
    lt_path full = lt_path_expand(path);
    struct stat facts;
    json_t *text = NULL;
    lt_error error;
    int result = stat(full.text, &facts) == 0 && !S_ISREG(facts.st_mode) /* a pipe would block the chat */
                     ? lt_fail(&error, -EINVAL, "%s is not a regular file", path)
                     : lt_text_file_read(full.text, MAX_ATTACHMENT_BYTES, &text, &error);
    if (result < 0) {
        lt_complain("%s", error.message);
        return result;
    }
    lt_buffer_print(out, "%s:\n", path);
    put_code_block(out, text_of(text));
    json_decref(text);
    return check_memory(out);
}

static void put_quotation(lt_buffer *out, lt_string text) {
    for (size_t at = 0, end; at < text.size; at = end) {
        const char *feed = memchr(text.data + at, '\n', text.size - at);
        end = feed ? (size_t)(feed + 1 - text.data) : text.size;
        lt_buffer_put(out, "> ");
        put_line(out, lt_string_slice(text, at, end));
    }
    lt_buffer_put(out, text.size ? "\n" : "");
}

static void put_message(lt_buffer *out, const json_t *message) {
    const char *role = text_of(json_object_get(message, "role")).data;
    lt_string content = text_of(json_object_get(message, "content"));
    lt_buffer_print(out, "## %c%s\n\n", role[0] ? toupper((unsigned char)role[0]) : '?', role + (role[0] != '\0'));
    put_quotation(out, text_of(json_object_get(message, "reasoning_content")));
    if (!strcmp(role, "tool")) {
        put_code_block(out, content);
    } else if (content.size) {
        put_line(out, content);
        lt_buffer_put(out, "\n");
    }
    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = json_object_get(json_array_get(calls, i), "function");
        lt_buffer_print(out, "Calls `%s` with:\n", text_of(json_object_get(function, "name")).data);
        put_code_block(out, text_of(json_object_get(function, "arguments")));
    }
}

int lt_chat_to_markdown(const latent_conversation *conversation, lt_buffer *out) {
    char *text = latent_conversation_to_json(conversation);
    json_t *messages = text ? lt_json_parse(lt_string_of(text)) : NULL;
    out->failed |= !messages;
    for (size_t i = 0; i < json_array_size(messages); i++)
        put_message(out, json_array_get(messages, i));
    json_decref(messages);
    free(text);
    return check_memory(out);
}
