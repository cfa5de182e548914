/* Turns a request's input into the ids of a prompt. Any thread may call it. */
#pragma once

#include "daemon/requests/request.h"
#include "daemon/requests/transcript.h"

/* The input of a generate or tokenize request, as lt_text's encoders give it. A chat's messages are added to
 * `transcript`. A failure fills the request's error. */
int lt_input_encode(lt_request *request, const lt_served *served, size_t max_tokens, lt_transcript *transcript,
                    lt_prompt *prompt);

/* Leaves the answer to a tokenize request in it: the ids, or their text. */
int lt_input_tokenize(lt_request *request, const lt_served *served);
