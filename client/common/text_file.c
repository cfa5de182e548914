#include "client/common/text_file.h"

#include "base/file.h"

#include <errno.h>
#include <stdlib.h>

/* Drops a byte-order mark and the CR of each CRLF. NULL unless the text is UTF-8 without NULs. */
static json_t *plain_text(char *bytes, size_t size) {
    size_t kept = 0;
    for (size_t at = size >= 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0; at < size; at++)
        if (bytes[at] != '\r' || at + 1 == size || bytes[at + 1] != '\n')
            bytes[kept++] = bytes[at];
    return memchr(bytes, 0, kept) ? NULL : json_stringn(bytes, kept);
}

int lt_text_file_read(const char *path, size_t max_bytes, json_t **text, lt_error *error) {
    char *bytes;
    size_t size;
    int result = lt_file_read(path, max_bytes, &bytes, &size, error);
    if (result == 0 && !(*text = plain_text(bytes, size)))
        result = lt_fail(error, -EINVAL, "%s is not UTF-8 text, or holds a NUL; save it as UTF-8", path);
    free(bytes);
    return result;
}
