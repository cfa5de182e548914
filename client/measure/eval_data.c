#include "client/measure/eval_data.h"

#include "base/file.h"
#include "base/integer.h"

#include <errno.h>
#include <openssl/sha.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 256 << 20 };

void lt_eval_digest(const void *bytes, size_t size, char digest[LT_DIGEST_CHARS + 1]) {
    unsigned char sum[SHA256_DIGEST_LENGTH];
    SHA256(bytes, size, sum);
    for (size_t i = 0; i < sizeof sum; i++)
        snprintf(digest + 2 * i, 3, "%02x", sum[i]);
}

static json_t *plain_text(char *bytes, size_t size) {
    size_t kept = 0;
    for (size_t at = size >= 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0; at < size; at++)
        if (bytes[at] != '\r' || at + 1 == size || bytes[at + 1] != '\n')
            bytes[kept++] = bytes[at];
    return memchr(bytes, 0, kept) ? NULL : json_stringn(bytes, kept);
}

int lt_eval_read_text(const char *path, json_t **text, lt_error *error) {
    char *bytes;
    size_t size;
    int result = lt_file_read(path, MAX_FILE_BYTES, &bytes, &size, error);
    if (result == 0 && !(*text = plain_text(bytes, size)))
        result = lt_fail(error, -EINVAL, "%s is not UTF-8 text", path);
    free(bytes);
    return result;
}

typedef struct cursor {
    const char *path, *at;
    int line;
} cursor;

/* Moves to the start of the next line that is not blank. False at the end. */
static bool skip_blank_lines(cursor *self) {
    for (;; self->line++) {
        const char *end = self->at + strspn(self->at, " \t");
        if (*end != '\n')
            return *end;
        self->at = end + 1;
    }
}

static int bad_row(const cursor *self, const char *problem, lt_error *error) {
    return lt_fail(error, -EINVAL, "%s, line %d: %s", self->path, self->line, problem);
}

static json_t *trimmed(const char *text, size_t size) {
    for (; size > 0 && strchr(" \t\n", *text); size--)
        text++;
    while (size > 0 && strchr(" \t\n", text[size - 1]))
        size--;
    return json_stringn(text, size);
}

/* Takes the three values. `wrong` may be NULL. */
static int add_row(const cursor *self, json_t *question, json_t *answer, json_t *wrong, json_t *rows, lt_error *error) {
    bool is_whole = json_string_length(question) > 0 && json_string_length(answer) > 0;
    json_t *row = json_pack("{s:o*, s:o*, s:o*, s:o*, s:i}", "question", question, "answer", answer, "wrong", wrong,
                            "file", json_string(self->path), "line", self->line);
    if (json_array_append_new(rows, row) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    return is_whole ? 0 : bad_row(self, "a question and its answer are needed", error);
}

/* The first of these keys that the object has, as a string. The sets' publishers differ in their choice. */
static json_t *field(const json_t *object, const char *const *keys) {
    for (; *keys; keys++) {
        json_t *value = json_object_get(object, *keys);
        if (json_is_string(value))
            return json_incref(value);
        if (json_is_number(value))
            return json_sprintf("%.15g", json_number_value(value));
    }
    return NULL;
}

int lt_eval_parse_jsonl(const char *path, const json_t *text, json_t *rows, lt_error *error) {
    static const char *const questions[] = {"question", "problem", "Question", "Problem", NULL};
    static const char *const answers[] = {"answer", "Answer", "expected_answer", NULL};
    int result = 0;
    for (cursor self = {path, json_string_value(text), 1}; result == 0 && skip_blank_lines(&self);) {
        size_t length = strcspn(self.at, "\n");
        json_error_t syntax;
        json_t *object = json_loadb(self.at, length, 0, &syntax);
        if (!object)
            return lt_fail(error, -EINVAL, "%s, line %d is not JSON: %s", path, self.line, syntax.text);
        result = add_row(&self, field(object, questions), field(object, answers), NULL, rows, error);
        json_decref(object);
        self.at += length;
    }
    return result;
}

int lt_eval_parse_tsv(const char *path, const json_t *text, json_t *rows, lt_error *error) {
    int result = 0;
    for (cursor self = {path, json_string_value(text), 1}; result == 0 && skip_blank_lines(&self);) {
        size_t length = strcspn(self.at, "\n"), question = strcspn(self.at, "\t\n");
        if (question == length)
            return bad_row(&self, "a tab must stand between the question and its answer", error);
        result = add_row(&self, trimmed(self.at, question), trimmed(self.at + question, length - question), NULL, rows,
                         error);
        self.at += length;
    }
    return result;
}

/* A quoted cell may hold commas, line feeds and doubled quotes. NULL if its quote never closes. */
static json_t *read_cell(cursor *self, char *scratch) {
    size_t size = 0;
    bool is_quoted = *self->at == '"';
    for (self->at += is_quoted; is_quoted ? *self->at : !strchr(",\n", *self->at); self->at++) {
        if (is_quoted && *self->at == '"' && self->at[1] != '"') {
            is_quoted = false;
            continue;
        }
        self->at += is_quoted && *self->at == '"';
        self->line += *self->at == '\n';
        scratch[size++] = *self->at;
    }
    return is_quoted ? NULL : trimmed(scratch, size);
}

static int read_record(cursor *self, char *scratch, json_t *cells, lt_error *error) {
    const cursor start = *self;
    for (json_array_clear(cells);; self->at++) {
        if (json_array_append_new(cells, read_cell(self, scratch)) < 0)
            return bad_row(&start, "a quote is never closed", error);
        if (*self->at != ',')
            return 0;
    }
}

static const char *const gpqa_columns[] = {"Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2",
                                           "Incorrect Answer 3"};

static int find_columns(const char *path, const json_t *headings, size_t *columns, lt_error *error) {
    for (size_t i = 0; i < LT_COUNT(gpqa_columns); i++) {
        while (columns[i] < json_array_size(headings) &&
               strcmp(json_string_value(json_array_get(headings, columns[i])), gpqa_columns[i]) != 0)
            columns[i]++;
        if (columns[i] == json_array_size(headings))
            return lt_fail(error, -EINVAL, "%s has no column \"%s\"", path, gpqa_columns[i]);
    }
    return 0;
}

static int read_gpqa(cursor *self, char *scratch, json_t *cells, json_t *rows, lt_error *error) {
    size_t columns[LT_COUNT(gpqa_columns)] = {0};
    skip_blank_lines(self);
    int result = read_record(self, scratch, cells, error);
    if (result == 0)
        result = find_columns(self->path, cells, columns, error);
    for (size_t width = json_array_size(cells); result == 0 && skip_blank_lines(self);) {
        const cursor start = *self;
        if ((result = read_record(self, scratch, cells, error)) < 0)
            return result;
        if (json_array_size(cells) != width)
            return bad_row(&start, "the row has more or fewer cells than the heading", error);
        json_t *picked[LT_COUNT(columns)];
        for (size_t i = 0; i < LT_COUNT(columns); i++)
            picked[i] = json_incref(json_array_get(cells, columns[i]));
        result =
            add_row(&start, picked[0], picked[1], json_pack("[ooo]", picked[2], picked[3], picked[4]), rows, error);
    }
    return result;
}

int lt_eval_parse_gpqa(const char *path, const json_t *text, json_t *rows, lt_error *error) {
    cursor self = {path, json_string_value(text), 1};
    char *scratch = calloc(json_string_length(text) + 1, 1);
    json_t *cells = json_array();
    int result =
        scratch && cells ? read_gpqa(&self, scratch, cells, rows, error) : lt_fail(error, -ENOMEM, "out of memory");
    json_decref(cells);
    free(scratch);
    return result;
}
