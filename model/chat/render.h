/* Writes a chat as a prompt. */
#pragma once

#include "model/chat/format.h"

/* `chat` has passed lt_format_check. The encoder's own failures show when it finishes. */
int lt_format_render(const lt_format *format, const lt_chat *chat, lt_encoder *encoder, lt_reply_start *start,
                     lt_error *error);
