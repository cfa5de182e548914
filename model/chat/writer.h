/* What the writers of all prompt formats share. Each follows its model's official template or encoder. */
#pragma once

#include "model/chat/format.h"

struct lt_writer {
    const lt_format *format;
    lt_encoder *encoder;
    const lt_chat *chat; /* as lt_chat_normalize leaves it */
    const lt_message *messages;
    size_t finished;     /* how many messages are whole turns */
    lt_message partial;  /* the assistant's message to continue; empty for a new one */
    bool thought_closed; /* `partial` is past its reasoning */
    lt_tools tools;      /* the chat's own */
    bool thinking;
};

/* Markers are recognised in markup, and never in text. */
static inline void lt_write_markup(const lt_writer *w, const char *source) {
    lt_encoder_markup(w->encoder, lt_string_of(source));
}

static inline void lt_write_text(const lt_writer *w, lt_string content) {
    lt_encoder_text(w->encoder, content);
}

/* Whether the finished message at `index` has this role. Past either end, as at `0 - 1`, none has. */
static inline bool lt_has_role(const lt_writer *w, size_t index, lt_chat_role role) {
    return index < w->finished && w->messages[index].role == role;
}

static inline lt_string lt_call_arguments(const lt_tool_call *call) {
    return call->arguments.size > 0 ? call->arguments : lt_string_of("{}");
}

/* These write a part of a reply as it was sampled: its reasoning with the closing tag, or its text and calls. They
 * return false, having written nothing, if those ids are not known. */
bool lt_write_sampled_thought(const lt_writer *w, const lt_message *message);
bool lt_write_sampled_answer(const lt_writer *w, const lt_message *message);

/* What follows the first or the last </think> typed into a message, or all of it. */
lt_string lt_after_first_thought(lt_string content);
lt_string lt_after_last_thought(lt_string content);

/* Writes reasoning between its tags. */
void lt_write_thought(const lt_writer *w, lt_string reasoning);

/* Starts or continues the reply. `no_thought` is what the format writes in place of reasoning. */
lt_reply_start lt_open_reply(const lt_writer *w, const char *no_thought);

/* Writes a message's calls, if it has any, in the format's lt_call_syntax, from `open` to `close`. */
void lt_write_calls(const lt_writer *w, const lt_message *message);
