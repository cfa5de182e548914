/* A failure as OpenAI's APIs report one. */
#pragma once

#include "client/http/api.h"

/* As lt_api.write_error. */
void lt_openai_write_error(void *state, const lt_api_reply *reply, const lt_http_error *error, lt_buffer *out);

/* These write members of an object: `message`; that with `code` and `param`; and `error`, which holds them all. */
void lt_openai_write_message(const lt_http_error *error, lt_buffer *out);
void lt_openai_write_cause(const lt_http_error *error, lt_buffer *out);
void lt_openai_write_error_member(const lt_http_error *error, lt_buffer *out);
