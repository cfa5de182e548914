/* Rearranges a chat as agents send it into the turns that a format's model was trained on. No text is lost:
 *
 * - a developer's message is a system message, and late system messages go where lt_late_system says;
 * - adjacent messages of the assistant are one turn;
 * - results follow their calls, in the calls' order;
 * - a thought that opens an assistant's content is its reasoning. */
#pragma once

#include "base/arena.h"
#include "model/chat/format.h"

typedef struct lt_turns {
    lt_chat chat;        /* with the finished turns only */
    lt_message partial;  /* the assistant's message to continue; empty for a new one */
    bool thought_closed; /* `partial` has ended its reasoning, or begun its answer */
    bool thinking;
} lt_turns;

/* `chat` has passed lt_format_check. `turns` points into it and into `arena`. -EINVAL if a call lacks its result. */
int lt_chat_normalize(const lt_format *format, const lt_chat *chat, lt_arena *arena, lt_turns *turns, lt_error *error);
