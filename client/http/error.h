/* A failure as OpenAI's API reports one. */
#pragma once

#include "base/buffer.h"

#include <latent/client.h>

typedef struct lt_problem {
    unsigned status; /* HTTP's; 0 while there is no problem */
    char code[32], param[64], message[512];
} lt_problem;

/* These return false, for the caller to pass on. */
bool lt_problem_set(lt_problem *problem, unsigned status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
bool lt_problem_from(lt_problem *problem, const latent_error *error);
bool lt_problem_no_memory(lt_problem *problem);

void lt_problem_write(lt_buffer *out, const lt_problem *problem);
