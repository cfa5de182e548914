/* Why a request failed, before an API gives it its own shape. */
#pragma once

#include "base/error.h"

#include <latent/client.h>

typedef struct lt_http_error {
    unsigned status; /* HTTP's; 0 while nothing has failed */
    char code[32], message[512];
    char param[64]; /* the request key at fault, or empty */

    /* For a prompt that does not fit the context, and otherwise 0. */
    uint32_t prompt_tokens, context_tokens;
    bool prompt_is_longer; /* it was not tokenized to its end */
} lt_http_error;

/* These return false, for the caller to pass on. */
bool lt_http_fail(lt_http_error *error, unsigned status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
bool lt_http_fail_from_daemon(lt_http_error *error, const latent_error *cause);
bool lt_http_fail_no_memory(lt_http_error *error);

/* Sets `param` if the message starts with a request key: a common one, or one of `own_keys`, which may be NULL. */
void lt_http_error_find_param(lt_http_error *error, const char *own_keys);

/* For what a parser returned: true if `status` is not negative. */
bool lt_http_check_parsed(lt_http_error *error, int status, const lt_error *cause);
