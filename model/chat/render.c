/* The parts that all formats share, and the two plain formats: V2's and ChatML. */
#include "model/chat/writer.h"

/* Qwen's wording, which most models of this format were trained on. */
static const char chatml_before_tools[] =
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>";
static const char chatml_after_tools[] =
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n"
    "<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>";

#define CHATML_NO_THOUGHT LT_THINK_OPEN "\n\n" LT_THINK_CLOSE "\n\n"

bool lt_write_sampled_thought(const lt_writer *w, const lt_message *message) {
    if (message->sampled.thought > 0)
        lt_encoder_tokens(w->encoder, message->sampled.ids, message->sampled.thought);
    return message->sampled.thought > 0;
}

bool lt_write_sampled_answer(const lt_writer *w, const lt_message *message) {
    const lt_sampled_reply *sampled = &message->sampled;
    if (sampled->ids)
        lt_encoder_tokens(w->encoder, sampled->ids + sampled->thought, sampled->count - sampled->thought);
    return sampled->ids != NULL;
}

lt_string lt_after_first_thought(lt_string content) {
    const char *tag = content.size ? memmem(content.data, content.size, LT_THINK_CLOSE, strlen(LT_THINK_CLOSE)) : NULL;
    return tag ? lt_string_slice(content, tag - content.data + strlen(LT_THINK_CLOSE), content.size) : content;
}

lt_string lt_after_last_thought(lt_string content) {
    for (lt_string rest; (rest = lt_after_first_thought(content)).size != content.size;)
        content = rest;
    return content;
}

static lt_string without_leading_newlines(lt_string content) {
    while (content.size > 0 && content.data[0] == '\n')
        content = lt_string_slice(content, 1, content.size);
    return content;
}

static lt_string without_outer_newlines(lt_string content) {
    while (content.size > 0 && content.data[content.size - 1] == '\n')
        content.size--;
    return without_leading_newlines(content);
}

/* R1 and ChatML put the think tags on lines of their own; V3.1 and later formats do not. */
static void write_thought(const lt_writer *w, lt_string reasoning) {
    bool own_lines = !lt_format_has_switch(w->format->kind);
    lt_write_markup(w, own_lines ? LT_THINK_OPEN "\n" : LT_THINK_OPEN);
    lt_write_text(w, own_lines ? without_outer_newlines(reasoning) : reasoning);
    lt_write_markup(w, own_lines ? "\n" LT_THINK_CLOSE "\n\n" : LT_THINK_CLOSE);
}

lt_reply_start lt_open_reply(const lt_writer *w, const char *no_thought) {
    const lt_message *partial = &w->partial;
    if (w->thinking && partial->content.size == 0) {
        lt_write_markup(w, lt_format_has_switch(w->format->kind) ? LT_THINK_OPEN : LT_THINK_OPEN "\n");
        lt_write_text(w, partial->reasoning);
        return LT_REPLY_THINKING;
    }
    if (w->thinking && partial->reasoning.size > 0)
        write_thought(w, partial->reasoning);
    else
        lt_write_markup(w, no_thought);
    lt_write_text(w, partial->content);
    return LT_REPLY_PLAIN;
}

static lt_reply_start render_v2(const lt_writer *w) {
    for (const lt_message *message = w->messages; message < w->messages + w->finished; message++) {
        if (message->role != LT_ROLE_ASSISTANT) {
            lt_write_markup(w, lt_is_system(message) ? "" : "User: ");
            lt_write_text(w, message->content);
            lt_write_markup(w, "\n\n");
            continue;
        }
        lt_write_markup(w, "Assistant:");
        if (!lt_write_sampled_answer(w, message)) {
            lt_write_markup(w, " ");
            lt_write_text(w, message->content);
        }
        lt_encoder_token(w->encoder, w->format->end_of_turn);
    }
    lt_write_markup(w, w->partial.content.size > 0 ? "Assistant: " : "Assistant:");
    return lt_open_reply(w, "");
}

/* Returns how many messages it has used. */
static size_t write_chatml_system(const lt_writer *w) {
    bool is_given = lt_is_system(w->messages);
    lt_string fallback = lt_bytes_view(&w->format->default_system); /* with the newline after the role */
    if (!is_given && fallback.size == 0 && w->tools.count == 0)
        return 0;
    lt_write_markup(w, is_given || fallback.size == 0 ? LT_CHATML_START "system\n" : LT_CHATML_START "system");
    lt_write_text(w, is_given ? w->messages[0].content : fallback);
    if (w->tools.count > 0) {
        lt_write_markup(w, is_given || fallback.size > 0 ? "\n\n" : "");
        lt_write_markup(w, chatml_before_tools);
        for (size_t i = 0; i < w->tools.count; i++) {
            lt_write_markup(w, "\n{\"type\": \"function\", \"function\": ");
            lt_write_text(w, w->tools.items[i].function);
            lt_write_markup(w, "}");
        }
        lt_write_markup(w, chatml_after_tools);
    }
    lt_write_markup(w, LT_CHATML_END "\n");
    return is_given;
}

/* Reasoning is kept since the user last spoke. A sampled reply there opens as its own prompt did. */
static void write_chatml_thought(const lt_writer *w, const lt_message *message) {
    if (message->sampled.thought > 0) {
        lt_write_markup(w, w->format->thinks == LT_THINKS_ALWAYS ? LT_THINK_OPEN "\n" : "");
        lt_write_sampled_thought(w, message);
    } else if (w->format->template_reasons && message->reasoning.size > 0) {
        write_thought(w, message->reasoning);
    } else if (message->sampled.ids && w->format->thinks == LT_THINKS_ON_REQUEST && !w->thinking) {
        lt_write_markup(w, CHATML_NO_THOUGHT);
    }
}

static void write_chatml_answer(const lt_writer *w, const lt_message *message) {
    lt_string content = message->content;
    if (w->format->template_reasons && message->reasoning.size == 0) {
        lt_string answer = lt_after_last_thought(content);
        content = answer.size == content.size ? content : without_leading_newlines(answer);
    }
    lt_write_text(w, content);
    for (size_t i = 0; i < message->call_count; i++) {
        lt_write_markup(w, i > 0 || content.size > 0 ? "\n" : "");
        lt_write_markup(w, LT_CHATML_CALL_OPEN "\n{\"name\": \"");
        lt_write_text(w, message->calls[i].name);
        lt_write_markup(w, "\", \"arguments\": ");
        lt_write_text(w, lt_call_arguments(&message->calls[i]));
        lt_write_markup(w, "}\n" LT_CHATML_CALL_CLOSE);
    }
}

static lt_reply_start render_chatml(const lt_writer *w) {
    size_t last_user = 0;
    for (size_t i = 0; i < w->finished; i++)
        last_user = w->messages[i].role == LT_ROLE_USER ? i : last_user;
    for (size_t i = write_chatml_system(w); i < w->finished; i++) {
        const lt_message *message = &w->messages[i];
        if (message->role == LT_ROLE_TOOL) {
            lt_write_markup(w, message[-1].role == LT_ROLE_TOOL ? "" : LT_CHATML_START "user");
            lt_write_markup(w, "\n<tool_response>\n");
            lt_write_text(w, message->content);
            lt_write_markup(w, "\n</tool_response>");
            if (i + 1 < w->finished && message[1].role == LT_ROLE_TOOL)
                continue;
        } else if (message->role == LT_ROLE_ASSISTANT) {
            lt_write_markup(w, LT_CHATML_START "assistant\n");
            if (i > last_user)
                write_chatml_thought(w, message);
            if (!lt_write_sampled_answer(w, message))
                write_chatml_answer(w, message);
        } else {
            lt_write_markup(w, lt_is_system(message) ? LT_CHATML_START "system\n" : LT_CHATML_START "user\n");
            lt_write_text(w, message->content);
        }
        lt_write_markup(w, LT_CHATML_END "\n");
    }
    lt_write_markup(w, LT_CHATML_START "assistant\n");
    /* With its switch on, Qwen3 writes the opening tag itself. */
    if (w->format->thinks == LT_THINKS_ON_REQUEST && w->thinking &&
        w->partial.content.size + w->partial.reasoning.size == 0)
        return LT_REPLY_MAY_THINK;
    return lt_open_reply(w, w->format->thinks == LT_THINKS_NEVER ? "" : CHATML_NO_THOUGHT);
}

lt_reply_start lt_format_render(const lt_format *format, const lt_chat *chat, lt_encoder *encoder) {
    lt_writer w = {
        .format = format,
        .encoder = encoder,
        .chat = chat,
        .messages = chat->messages,
        .finished = chat->message_count,
        .tools = lt_chat_tools(chat, chat->message_count),
        .thinking = format->thinks == LT_THINKS_ALWAYS || chat->thinking == LT_THINKING_ON,
    };
    /* A task, such as a title, is about the finished answer. */
    const lt_message *last = &chat->messages[w.finished - 1];
    if (last->role == LT_ROLE_ASSISTANT && !last->task)
        w.partial = chat->messages[--w.finished];
    if (format->bos >= 0)
        lt_encoder_token(encoder, format->bos);
    if (lt_format_is_v4(format->kind))
        return lt_render_v4(&w);
    if (format->kind == LT_FORMAT_CHATML)
        return render_chatml(&w);
    if (format->kind == LT_FORMAT_V32)
        return lt_render_v32(&w);
    return format->kind == LT_FORMAT_V2 ? render_v2(&w) : lt_render_v3(&w);
}
