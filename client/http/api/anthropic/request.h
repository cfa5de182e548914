/* Reads the body of a request to Anthropic's Messages. */
#pragma once

#include "client/http/api.h"

/* As lt_api.own_keys. */
extern const char lt_anthropic_keys[];

/* How the reply is to be written. */
typedef struct lt_anthropic_request {
    bool omits_thinking; /* its text is only in the signature */
    double max_tokens;   /* infinite if it was not given */
} lt_anthropic_request;

bool lt_anthropic_request_parse(lt_anthropic_request *own, json_t *body, lt_api_request *request, lt_http_error *error);
