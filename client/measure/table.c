#include "client/measure/table.h"

#include <csv.h>
#include <errno.h>

typedef struct reader {
    json_t *rows, *cells;
    int line, row_line; /* being parsed, and where the present row began */
    bool out_of_memory;
} reader;

static void on_cell(void *bytes, size_t size, void *context) {
    reader *self = context;
    char *text = bytes;
    for (; size > 0 && strchr(" \t\r\n", *text); size--)
        text++;
    while (size > 0 && strchr(" \t\r\n", text[size - 1]))
        size--;
    for (size_t i = 0; i < size; i++)
        if (text[i] == '\r')
            text[i] = '\n';
    self->out_of_memory |= json_array_append_new(self->cells, json_stringn(size ? text : "", size)) < 0;
}

static void on_row_end(int terminator, void *context) {
    (void)terminator;
    reader *self = context;
    json_t *row = json_pack("{s:i, s:o}", "line", self->row_line, "cells", self->cells);
    self->out_of_memory |= !row || (lt_table_width(row) > 0 && json_array_append(self->rows, row) < 0);
    json_decref(row);
    self->cells = json_array();
    self->row_line = self->line + 1;
}

int lt_table_parse(const char *path, lt_string text, char delimiter, json_t *rows, lt_error *error) {
    struct csv_parser parser;
    csv_init(&parser, CSV_REPALL_NL);
    csv_set_delim(&parser, (unsigned char)delimiter);
    reader self = {rows, json_array(), .line = 1, .row_line = 1};
    /* It is fed line by line, since libcsv counts no lines. */
    for (size_t start = 0, end = 0; start < text.size && !self.out_of_memory; start = end) {
        while (end < text.size && !strchr("\r\n", text.data[end++]))
            continue;
        self.out_of_memory |=
            csv_parse(&parser, text.data + start, end - start, on_cell, on_row_end, &self) < end - start;
        self.line++;
    }
    /* Only the end is strict, so that a quote within an unquoted cell stays text. */
    csv_set_opts(&parser, CSV_STRICT | CSV_STRICT_FINI);
    bool is_closed = csv_fini(&parser, on_cell, on_row_end, &self) == 0;
    csv_free(&parser);
    json_decref(self.cells);
    if (self.out_of_memory)
        return lt_fail(error, -ENOMEM, "out of memory");
    return is_closed ? 0
                     : lt_fail(error, -EINVAL, "%s, line %d: a quote is never closed, or no %s follows it", path,
                               self.row_line,
                               delimiter == '\t'  ? "tab"
                               : delimiter == ',' ? "comma"
                                                  : "semicolon");
}

int lt_table_line(const json_t *row) {
    return (int)json_integer_value(json_object_get(row, "line"));
}

const char *lt_table_cell(const json_t *row, size_t column) {
    const char *text = json_string_value(json_array_get(json_object_get(row, "cells"), column));
    return text ? text : "";
}

size_t lt_table_size(const json_t *row) {
    return json_array_size(json_object_get(row, "cells"));
}

size_t lt_table_width(const json_t *row) {
    size_t width = lt_table_size(row);
    while (width > 0 && !lt_table_cell(row, width - 1)[0])
        width--;
    return width;
}
