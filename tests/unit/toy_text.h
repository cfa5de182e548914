/* A model folder with a toy tokenizer, for tests of model/text/. Ids below 256 are the bytes themselves. */
#pragma once

#include "model/chat/text.h"

enum {
    TOY_AA = 256, /* "aa" */
    TOY_AAAA,     /* "aaaa" */
    TOY_HI,       /* "Hi" */
    TOY_DOT_ONE,  /* ". one" */
    TOY_F0_9F,    /* the first half of an emoji */
    TOY_BOS,
    TOY_EOS,
    TOY_USER,
    TOY_ASSISTANT,
    TOY_THINK,
    TOY_END_THINK,
};

typedef struct toy_folder {
    const char *tokenizer_config, *config, *generation_config; /* a file's contents, or NULL for no file */
    const char *chat_format;
    bool without_think_tokens;
} toy_folder;

int toy_text_try(toy_folder folder, lt_text **text, lt_error *error);

/* Fails the test if the folder does not open. */
lt_text *toy_text_open(toy_folder folder);

/* cmocka fixtures whose state is the lt_text of a folder in the format v3. */
int toy_text_set_up(void **state);
int toy_text_tear_down(void **state);
