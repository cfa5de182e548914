/* Streamed text that is cut at the first of some stop strings. A tail that may yet become one is held back. */
#pragma once

#include "base/buffer.h"

/* Starts zeroed, and is to be released even after a failure. */
typedef struct lt_stop_buffer {
    lt_buffer text;
    size_t released; /* by the last take */
    struct lt_stop_search *stops;
    size_t stop_count;
    lt_string found; /* the stop string that cut it last */
    bool ignores_stops;
} lt_stop_buffer;

/* Copies the stop strings, and makes room for the text of one token of `token_bytes`. Returns 0 or -ENOMEM. */
int lt_stop_buffer_init(lt_stop_buffer *buffer, const lt_string *stops, size_t count, size_t token_bytes);
void lt_stop_buffer_release(lt_stop_buffer *buffer);

/* `text` must have room for the character. True if it completes a stop string, which is then cut off. */
bool lt_stop_buffer_put(lt_stop_buffer *buffer, lt_string character);

/* The text that cannot be part of a stop string, or with `ended` all of it. It lasts until the buffer is compacted,
 * which must come before the next put. */
lt_string lt_stop_buffer_take(lt_stop_buffer *buffer, bool ended);
void lt_stop_buffer_compact(lt_stop_buffer *buffer);
