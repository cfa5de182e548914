/* Compares a model folder's Jinja template with the built-in format that stands in for it. Both write a few sample
 * chats when the folder is opened. A chat is refused if it is like a sample that they write differently, so a template
 * with other markup for tools still serves chats without tools. */
#pragma once

#include "model/chat/text.h"

enum { LT_TEMPLATE_SAMPLES = 24 };

/* Starts zeroed, as for a folder without a template. */
typedef struct lt_template_differences {
    struct {
        unsigned traits; /* of the sample */
        lt_error refusal;
    } items[LT_TEMPLATE_SAMPLES];
    size_t count;
} lt_template_differences;

/* `text` has its tokenizer and a format. `bos` and `eos` are the ids that the template's variables stand for. Returns 0
 * or -ENOMEM. */
int lt_template_compare(const lt_text *text, const char *template, int32_t bos, int32_t eos,
                        lt_template_differences *differences);

/* -ENOTSUP, naming the difference, if the template would write this chat otherwise. */
int lt_template_check(const lt_text *text, const lt_chat *chat, lt_error *error);
