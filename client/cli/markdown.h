/* Finds, with md4c, which bytes of a Markdown text are markup and how the others are styled. */
#pragma once

#include "base/slice.h"

#include <stdint.h>

/* Bit flags. A byte with none of them is plain text. */
enum {
    LT_MD_MARKUP = 1, /* not part of the text: a list marker, a fence, a link's target, white space between blocks */
    LT_MD_BOLD = 2,
    LT_MD_ITALIC = 4,
    LT_MD_LINK = 8,
    LT_MD_CODE_SPAN = 16,
    LT_MD_CODE_BLOCK = 32,
    LT_MD_TABLE = 64,
};

/* Fills styles[text.size]. */
void lt_markdown_styles(lt_string text, uint8_t *styles);
