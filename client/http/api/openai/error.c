#include "client/http/api/openai/error.h"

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

void lt_openai_write_message(const lt_http_error *error, lt_buffer *out) {
    lt_error worded;
    if (error->context_tokens)
        word_overflow(error, &worded);
    lt_buffer_member(out, "\"message\":", lt_string_of(error->context_tokens ? worded.message : error->message));
}

void lt_openai_write_cause(const lt_http_error *error, lt_buffer *out) {
    lt_openai_write_message(error, out);
    lt_buffer_print(out, ",\"code\":\"%s\",\"param\":",
                    !strcmp(error->code, "context_exceeded") ? "context_length_exceeded" : error->code);
    lt_buffer_print(out, error->param[0] ? "\"%s\"" : "null%s", error->param);
}

void lt_openai_write_error_member(const lt_http_error *error, lt_buffer *out) {
    const char *type = error->status == 429   ? "rate_limit_error"
                       : error->status >= 500 ? "server_error"
                                              : "invalid_request_error";
    lt_buffer_put(out, "\"error\":{");
    lt_openai_write_cause(error, out);
    lt_buffer_print(out, ",\"type\":\"%s\"}", type);
}

void lt_openai_write_error(void *state, const lt_api_reply *reply, const lt_http_error *error, lt_buffer *out) {
    (void)reply;
    lt_buffer_put(out, state ? "data: {" : "{");
    lt_openai_write_error_member(error, out);
    lt_buffer_put(out, state ? "}\n\ndata: [DONE]\n\n" : "}");
}
