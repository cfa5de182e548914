/* Writes Markdown for /file and /export. Functions return 0, or a negative errno after a complaint. */
#pragma once

#include "base/buffer.h"

#include <latent/client.h>

/* Appends a UTF-8 file's name, and its text in a code block. A failure to read it appends nothing. */
int lt_chat_quote_file(lt_buffer *out, const char *path);

/* Appends each message under a heading, with its reasoning and its tool calls. */
int lt_chat_to_markdown(const latent_conversation *conversation, lt_buffer *out);
