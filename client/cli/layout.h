/* Draws lines of styled Markdown on a terminal, wrapped at words. It only ever appends, and never moves the cursor.
 *
 * The source's own lines and characters are kept, with markup dimmed. Only the asterisks of emphasis and the backticks
 * of code spans are left out, and list markers become bullets. Code blocks are not wrapped, so that they can be copied.
 */
#pragma once

#include "base/slice.h"

#include <stdint.h>
#include <stdio.h>

typedef enum lt_look { LT_LOOK_STYLED, LT_LOOK_DIMMED, LT_LOOK_UNSTYLED } lt_look;

/* Text without control characters other than tabs and line feeds, and each byte's flags from markdown.h. */
typedef struct lt_styled {
    const char *text;
    const uint8_t *styles;
    size_t size;
} lt_styled;

typedef struct lt_pen {
    FILE *out; /* NULL only measures */
    lt_look look;
    size_t width; /* of the terminal, in columns */
    size_t column;
} lt_pen;

lt_styled lt_styled_slice(lt_styled whole, size_t from, size_t to);

/* Whether any of it is not markup. */
bool lt_styled_has_text(lt_styled text);

/* The end of the word at or after `at`: where the line may next be wrapped. */
size_t lt_layout_word_end(lt_styled line, size_t at);

/* Draws bytes `from` to `to` of a line, which has no line feed and may still grow. Attributes are off afterwards. */
void lt_layout_draw(lt_pen *pen, lt_styled line, size_t from, size_t to);

/* Draws a table's rows, each ended by a line feed but perhaps the last, with aligned columns and a final line feed.
 * Returns false, having drawn nothing, if that would not fit the width. */
bool lt_layout_draw_table(lt_pen *pen, lt_styled rows);
