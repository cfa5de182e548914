/* One choice of a completion: gathers a request's events, and writes what it has as OpenAI's JSON. */
#pragma once

#include "client/http/api/openai/request.h"

/* Lists of JSON values, without their brackets. A chat has only the first, whose entries hold everything. */
typedef struct lt_logprob_lists {
    lt_buffer tokens, logprobs, top, offsets;
    size_t offset; /* of the next token, in characters */
} lt_logprob_lists;

/* Set the first four fields before the first event, and zero the rest. */
typedef struct lt_openai_choice {
    const lt_openai_request *request;
    const latent_vocabulary *vocabulary; /* for log-probabilities and echoes */
    size_t index;
    const json_t *prompt; /* for an echo */

    lt_buffer text, reasoning, calls;
    lt_logprob_lists lists;
    size_t call_count;
    char last_call_id[64];
    char finish_reason[16];
    bool was_written;
} lt_openai_choice;

/* False if the event gives a stream nothing to send. */
bool lt_openai_choice_add(lt_openai_choice *choice, const latent_event *event);

/* Writes what has come since the last call: a stream's next piece, or the whole choice. */
void lt_openai_choice_write(lt_openai_choice *choice, lt_buffer *out);

/* A token's text as a JSON string, as it stands among log-probabilities. */
void lt_openai_write_token(lt_buffer *out, const latent_vocabulary *vocabulary, int32_t token);

void lt_openai_choice_release(lt_openai_choice *choice);
