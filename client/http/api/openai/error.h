/* A failure as OpenAI's APIs report one. */
#pragma once

#include "base/buffer.h"
#include "client/http/error.h"

/* As lt_api.write_error. */
void lt_openai_write_error(const lt_http_error *error, bool ends_stream, lt_buffer *out);
