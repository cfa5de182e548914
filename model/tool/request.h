/* The prompt of one request in the JSON shape of `latent batch`. Keys that only steer generation are left unread. */
#pragma once

#include "model/chat/text.h"

#include <jansson.h>

/* Fills `prompt` only on success. */
int lt_json_request_encode(const lt_text *text, json_t *request, lt_prompt *prompt, lt_error *error);
