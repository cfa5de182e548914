#include "client/common/lines.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { READ_BYTES = 1 << 16 };
static const char byte_order_mark[] = "\xef\xbb\xbf";

int lt_lines_read(lt_lines *lines) {
    if (lines->start > 0) {
        memmove(lines->bytes, lines->bytes + lines->start, lines->end - lines->start);
        lines->scanned -= lines->start;
        lines->end -= lines->start;
        lines->start = 0;
    }
    if (lines->capacity - lines->end < READ_BYTES) {
        size_t capacity = 2 * lines->end + READ_BYTES;
        char *bytes = realloc(lines->bytes, capacity);
        if (!bytes)
            return -ENOMEM;
        lines->bytes = bytes;
        lines->capacity = capacity;
    }
    ssize_t size = read(lines->fd, lines->bytes + lines->end, READ_BYTES);
    if (size < 0)
        return errno == EINTR || errno == EAGAIN ? 0 : -errno;
    lines->end += (size_t)size;
    lines->ended = size == 0;
    return 0;
}

static void trim(lt_line *line) {
    const size_t mark_size = sizeof byte_order_mark - 1;
    if (line->size >= mark_size && !memcmp(line->text, byte_order_mark, mark_size)) {
        line->text += mark_size;
        line->size -= mark_size;
    }
    for (; line->size > 0; line->size--) {
        char last = line->text[line->size - 1];
        if (last != '\r' && last != ' ' && last != '\t')
            break;
    }
}

bool lt_lines_next(lt_lines *lines, lt_line *line) {
    while (lines->start < lines->end || lines->skipping) {
        const char *feed = memchr(lines->bytes + lines->scanned, '\n', lines->end - lines->scanned);
        size_t stop = feed ? (size_t)(feed - lines->bytes) : lines->end;
        if (stop - lines->start > lines->max_line_bytes)
            lines->skipping = true;
        if (lines->skipping)
            lines->start = stop;
        lines->scanned = stop;
        if (!feed && !lines->ended)
            return false;

        *line = (lt_line){lines->bytes + lines->start, stop - lines->start, ++lines->number, lines->skipping};
        lines->start = lines->scanned = feed ? stop + 1 : stop;
        lines->skipping = false;
        trim(line);
        if (line->size > 0 || line->too_long)
            return true;
    }
    return false;
}

void lt_lines_free(lt_lines *lines) {
    free(lines->bytes);
    lines->bytes = NULL;
}
