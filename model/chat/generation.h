/* What a model folder says about generating: sampling defaults and the ids that end a reply. */
#pragma once

#include "base/error.h"
#include "model/tokenizer/token_list.h"

enum { LT_MAX_EOS_TOKENS = 16 };

typedef struct lt_generation {
    float temperature;        /* 1 if not given; 0 where the file says do_sample: false */
    float top_p, min_p;       /* 1 and 0 if not given */
    int32_t top_k;            /* 0 is off */
    float repetition_penalty; /* 1 is off */
    int32_t eos[LT_MAX_EOS_TOKENS];
    int32_t eos_count;
} lt_generation;

/* Reads generation_config.json and config.json; either may be absent. */
int lt_generation_load(const char *dir, lt_generation *generation, lt_error *error);
int lt_generation_add_eos(lt_generation *generation, int32_t token, lt_error *error);
bool lt_generation_is_eos(const lt_generation *generation, int32_t token);
