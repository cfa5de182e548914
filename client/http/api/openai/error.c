#include "client/http/api/openai/error.h"

#include "client/lib/request_keys.h"

#include <stdio.h>

/* Agents and proxies compact their history when they see these words, and some read the two lengths from them. */
static void word_overflow(const lt_http_error *error, lt_error *worded) {
    bool fills = error->prompt_tokens == error->context_tokens;
    lt_error_set(worded,
                 "This model's maximum context length is %u tokens. However, your messages resulted in %u tokens%s. "
                 "Please reduce the length of the messages.",
                 error->context_tokens, error->prompt_tokens,
                 error->prompt_is_longer ? " or more"
                 : fills                 ? ", which leaves no room for a reply"
                                         : "");
}

/* A message about one key starts with it. The daemon knows the ids of a prompt as `tokens`. */
static void write_param(const lt_http_error *error, lt_buffer *out) {
    char key[64];
    snprintf(key, sizeof key, "%.*s", (int)strspn(error->message, "abcdefghijklmnopqrstuvwxyz_"), error->message);
    if (error->status == 400 && lt_is_request_key(key))
        lt_buffer_print(out, "\"%s\"", !strcmp(key, "tokens") ? "prompt" : key);
    else
        lt_buffer_put(out, "null");
}

void lt_openai_write_error(const lt_http_error *error, bool ends_stream, lt_buffer *out) {
    const char *type = error->status == 429   ? "rate_limit_error"
                       : error->status >= 500 ? "server_error"
                                              : "invalid_request_error";
    const char *code = !strcmp(error->code, "context_exceeded") ? "context_length_exceeded" : error->code;
    lt_error worded;
    if (error->context_tokens)
        word_overflow(error, &worded);
    else
        lt_error_set(&worded, "%s", error->message);
    lt_buffer_print(out, "%s{\"error\":{\"message\":", ends_stream ? "data: " : "");
    lt_buffer_quote(out, worded.message, strlen(worded.message));
    lt_buffer_print(out, ",\"type\":\"%s\",\"code\":\"%s\",\"param\":", type, code);
    write_param(error, out);
    lt_buffer_put(out, ends_stream ? "}}\n\ndata: [DONE]\n\n" : "}}");
}
