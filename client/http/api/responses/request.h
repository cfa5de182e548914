/* Reads the body of a request to OpenAI's Responses. */
#pragma once

#include "client/http/api.h"

/* As lt_api.own_keys. */
extern const char lt_responses_keys[];

/* How the reply is to be written. */
typedef struct lt_responses_request {
    json_t *tools;        /* the table of tools.h */
    char *echo;           /* an object of the settings that each response object repeats */
    bool seals_reasoning; /* reasoning items get encrypted_content */
} lt_responses_request;

/* Zero `own` first, and release it whatever the result. */
bool lt_responses_request_parse(lt_responses_request *own, json_t *body, lt_api_request *request, lt_http_error *error);
void lt_responses_request_release(lt_responses_request *own);
