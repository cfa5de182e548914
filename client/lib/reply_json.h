/* Writes the parts of a reply as JSON, for `latent batch` and libclient's event log. Those named `add` write members
 * or a list's items, each with a comma before it. */
#pragma once

#include "base/buffer.h"

#include <latent/client.h>

void lt_json_add_ids(lt_buffer *out, const int32_t *ids, size_t count);
void lt_json_add_logprobs(lt_buffer *out, const latent_event *event);

/* A list of {"token": ID, "logprob": X} for each position. */
void lt_json_add_top_logprobs(lt_buffer *out, const latent_event *event);

void lt_json_add_string(lt_buffer *out, const char *key, const void *text, size_t size);

/* The members `finish_reason` and `usage`. */
void lt_json_add_finish(lt_buffer *out, const latent_event *finish);
void lt_json_add_error(lt_buffer *out, const char *code, const char *message);

/* In OpenAI's shape, so that it can go back into a request as it is. */
void lt_json_put_tool_call(lt_buffer *out, const latent_tool_call *call);
