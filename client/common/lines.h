/* Splits a descriptor's bytes into lines, in bounded memory and without ever waiting for a line's end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Set the first two fields and zero the rest. */
typedef struct lt_lines {
    int fd;
    size_t max_line_bytes;

    bool ended; /* the descriptor has no more to give */
    bool skipping;
    size_t number;
    char *bytes;
    size_t start, scanned, end, capacity; /* the next line begins at `start` and has no line feed before `scanned` */
} lt_lines;

typedef struct lt_line {
    const char *text; /* without the line end or a byte-order mark; valid until the next lt_lines_read */
    size_t size;
    size_t number; /* from 1, blank lines counted */
    bool too_long; /* the text is then empty */
} lt_line;

/* One read(), for when lt_lines_next has returned false. Returns 0 or a negative errno. */
int lt_lines_read(lt_lines *lines);

/* Takes the next line that is not blank, if it has been read to its end. */
bool lt_lines_next(lt_lines *lines, lt_line *line);

void lt_lines_free(lt_lines *lines);
