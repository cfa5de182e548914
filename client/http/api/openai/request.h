/* Reads the body of a chat completion or a completion. */
#pragma once

#include "client/http/api.h"

/* How the reply is to be written. */
typedef struct lt_openai_request {
    bool is_chat, streams, streams_usage, wants_logprobs, hides_reasoning;
    json_t *echoed_texts; /* with `echo`, a list: each prompt's text, or null for token ids */
} lt_openai_request;

/* Set `is_chat` and zero the rest first. Release `own` whatever the result. */
bool lt_openai_request_parse(lt_openai_request *own, json_t *body, lt_api_request *request, lt_http_error *error);
void lt_openai_request_release(lt_openai_request *own);
