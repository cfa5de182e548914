/* Copies one JSON object or array as it streams, and repairs what models get wrong in it: control characters and bad
 * escapes in strings, trailing commas, and missing final brackets. Valid JSON is copied byte for byte. It does not
 * validate. */
#pragma once

#include "base/buffer.h"

/* Starts zeroed. */
typedef struct lt_json_repair {
    lt_buffer closers; /* the bracket that closes each open container, the innermost last */
    lt_buffer pending; /* an unfinished escape, or a comma and the white space after it */
    bool in_string;
    bool changed; /* stays set from one value to the next */
} lt_json_repair;

/* Takes the next byte. The first is an opening bracket, and the value has ended when `closers` is empty again. */
void lt_json_repair_put(lt_json_repair *repair, char byte, lt_buffer *out);

/* Closes the open containers, unless a string is open too, and makes ready for another value. */
void lt_json_repair_end(lt_json_repair *repair, lt_buffer *out);

void lt_json_repair_release(lt_json_repair *repair);

/* Appends a byte of UTF-8 as it stands within a JSON string. */
void lt_json_put_escaped(lt_buffer *out, char byte);
