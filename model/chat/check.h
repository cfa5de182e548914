/* Whether a chat is well formed, and a format can express it. */
#pragma once

#include "model/chat/format.h"

int lt_format_check(const lt_format *format, const lt_chat *chat, lt_error *error);
