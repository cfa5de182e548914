/* Shows a model's text as it streams: on a terminal as layout.h describes, and elsewhere unchanged but for control
 * characters. Text is held back only while later text could change how it is drawn. */
#pragma once

#include "base/buffer.h"
#include "client/cli/layout.h"

typedef struct lt_text_view {
    lt_pen pen;     /* a width of 0 turns the layout off */
    bool line_open; /* the last line of the output lacks its line feed */

    lt_buffer text, styles; /* from the start of a top-level block */
    size_t line_start;      /* of the line that is being drawn */
    size_t drawn;
} lt_text_view;

/* With `plain`, a terminal gets no layout either. NO_COLOR and a dumb terminal get no attributes. */
lt_text_view lt_text_view_open(FILE *out, lt_look look, bool plain);

/* `text` is whole characters. These two return 0, or the negative errno of a failed write. */
int lt_text_view_add(lt_text_view *view, lt_string text);

/* Draws what was held back and ends the last line. The view is then as new, and needs no release. */
int lt_text_view_end(lt_text_view *view);
