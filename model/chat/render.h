/* Writes a chat as a prompt. */
#pragma once

#include "model/chat/format.h"

/* `chat` has passed lt_format_check. A failure shows when the encoder finishes. */
lt_reply_start lt_format_render(const lt_format *format, const lt_chat *chat, lt_encoder *encoder);
