#include "model/chat/calls/json_repair.h"

#include <ctype.h>

void lt_json_put_escaped(lt_buffer *out, char byte) {
    static const char plain[] = "\"\\\n\t\r", letters[] = "\"\\ntr";
    if (lt_is_among(byte, plain))
        lt_buffer_add(out, (char[]){'\\', letters[strchr(plain, byte) - plain]}, 2);
    else if ((unsigned char)byte < ' ')
        lt_buffer_print(out, "\\u%04x", (unsigned)byte);
    else
        lt_buffer_add(out, &byte, 1);
}

/* Returns whether the byte belongs to the pending escape. Otherwise the backslash was meant literally, as in \d. */
static bool continue_escape(lt_json_repair *repair, char byte, lt_buffer *out) {
    size_t size = repair->pending.size;
    if (size == 1 ? lt_is_among(byte, "\"\\/bfnrtu") : isxdigit((unsigned char)byte)) {
        lt_buffer_add(&repair->pending, &byte, 1);
        if (size == 1 ? byte != 'u' : size + 1 == strlen("\\u0000"))
            lt_buffer_move(out, &repair->pending);
        return true;
    }
    repair->changed = true;
    if (size == 1 && byte == '\'')
        repair->pending.size = 0;
    else
        lt_buffer_put(out, "\\");
    lt_buffer_move(out, &repair->pending);
    return false;
}

static void put_in_string(lt_json_repair *repair, char byte, lt_buffer *out) {
    if (repair->pending.size > 0 && continue_escape(repair, byte, out))
        return;
    repair->in_string = byte != '"';
    repair->changed |= (unsigned char)byte < ' ';
    if (byte == '\\' || byte == '"')
        lt_buffer_add(byte == '"' ? out : &repair->pending, &byte, 1);
    else
        lt_json_put_escaped(out, byte);
}

void lt_json_repair_put(lt_json_repair *repair, char byte, lt_buffer *out) {
    out->failed |= repair->closers.failed || repair->pending.failed;
    if (repair->in_string) {
        put_in_string(repair, byte, out);
        return;
    }
    if (byte == ',' || (repair->pending.size > 0 && lt_is_among(byte, LT_WHITE_SPACE))) {
        lt_buffer_add(&repair->pending, &byte, 1);
        return;
    }
    if (lt_is_among(byte, "}]")) {
        repair->changed |= repair->pending.size > 0;
        repair->pending.size = 0;
        repair->closers.size -= repair->closers.size > 0;
    } else if (lt_is_among(byte, "{[")) {
        lt_buffer_put(&repair->closers, byte == '{' ? "}" : "]");
    }
    repair->in_string = byte == '"';
    lt_buffer_move(out, &repair->pending);
    lt_buffer_add(out, &byte, 1);
}

void lt_json_repair_end(lt_json_repair *repair, lt_buffer *out) {
    repair->changed |= repair->closers.size > 0;
    while (repair->closers.size > 0 && !repair->in_string)
        lt_buffer_add(out, &repair->closers.bytes[--repair->closers.size], 1);
    repair->closers.size = repair->pending.size = 0;
    repair->in_string = false;
}

void lt_json_repair_release(lt_json_repair *repair) {
    lt_buffer_release(&repair->closers);
    lt_buffer_release(&repair->pending);
}
