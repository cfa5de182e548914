#include "client/measure/eval_data.h"

#include "base/integer.h"
#include "base/json_text.h"
#include "client/measure/table.h"

#include <errno.h>
#include <fnmatch.h>
#include <openssl/sha.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

void lt_eval_digest(const void *bytes, size_t size, char digest[LT_DIGEST_CHARS + 1]) {
    unsigned char sum[SHA256_DIGEST_LENGTH];
    SHA256(bytes, size, sum);
    for (size_t i = 0; i < sizeof sum; i++)
        snprintf(digest + 2 * i, 3, "%02x", sum[i]);
}

/* Where a row stands, for messages. */
typedef struct place {
    const char *path;
    int line;
} place;

static int bad_row(place at, const char *problem, lt_error *error) {
    return lt_fail(error, -EINVAL, "%s, line %d: %s", at.path, at.line, problem);
}

static bool is_text(const json_t *value) {
    return json_string_length(value) > 0 && strlen(json_string_value(value)) == json_string_length(value);
}

/* Steals the three values. `wrong` may be NULL. */
static int add_row(place at, json_t *question, json_t *answer, json_t *wrong, json_t *rows, lt_error *error) {
    bool is_whole = is_text(question) && is_text(answer);
    json_t *row = json_pack("{s:o*, s:o*, s:o*, s:o*, s:i}", "question", question, "answer", answer, "wrong", wrong,
                            "file", json_string(at.path), "line", at.line);
    if (json_array_append_new(rows, row) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    return is_whole ? 0 : bad_row(at, "a question and its answer are needed", error);
}

/* ---- JSON Lines ---- */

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
    place at = {path, 1};
    for (const char *line = json_string_value(text); result == 0 && *line; at.line++) {
        size_t length = strcspn(line, "\r\n");
        if (strspn(line, " \t") < length) {
            json_t *object = lt_json_read((lt_string){line, length}, error);
            if (!object)
                return lt_fail(error, -EINVAL, "%s, line %d is not JSON: %s", path, at.line, error->message);
            result = add_row(at, field(object, questions), field(object, answers), NULL, rows, error);
            json_decref(object);
        }
        line += length + (line[length] != '\0');
    }
    return result;
}

/* ---- MGSM ---- */

static bool matches(const char *pattern, const char *cell) {
    return fnmatch(pattern, cell, FNM_EXTMATCH) == 0;
}

/* Digits, with commas between thousands or without, and any decimals after a full stop. */
static bool is_number(const char *cell) {
    return matches("+([0-9])*(,[0-9][0-9][0-9])?(.+([0-9]))", cell);
}

static int add_mgsm_row(const char *path, const json_t *row, json_t *rows, lt_error *error) {
    const place at = {path, lt_table_line(row)};
    const char *question = lt_table_cell(row, 0), *answer = lt_table_cell(row, 1);
    if (strchr(question, '\t'))
        return bad_row(at,
                       "the question holds a tab, or its opening quote does not close at its end; quote the whole "
                       "question, and double the quotes within it",
                       error);
    if (lt_table_width(row) < 2)
        return bad_row(at, "a tab must stand between the question and its answer", error);
    if (!is_number(answer) || matches("[1-9]?([0-9])?([0-9]).[0-9][0-9][0-9]", answer)) /* 2.125 may mean 2,125 */
        return lt_fail(error, -EINVAL, "%s, line %d: the answer \"%.40s\" is not a plain number such as 2125 or 2,125",
                       path, at.line, answer);
    for (size_t i = 2; i < lt_table_width(row); i++)
        if (is_number(lt_table_cell(row, i)))
            return bad_row(at, "two cells could be the answer; keep only the question and its answer", error);
    return add_row(at, json_string(question), json_string(answer), NULL, rows, error);
}

int lt_eval_parse_tsv(const char *path, const json_t *text, json_t *rows, lt_error *error) {
    json_t *table = json_array();
    int result = lt_table_parse(path, lt_string_of(json_string_value(text)), '\t', table, error);
    bool has_heading = strncasecmp(lt_table_cell(json_array_get(table, 0), 1), "answer", strlen("answer")) == 0;
    for (size_t i = has_heading; result == 0 && i < json_array_size(table); i++)
        result = add_mgsm_row(path, json_array_get(table, i), rows, error);
    json_decref(table);
    return result;
}

/* ---- GPQA ---- */

static const char *const gpqa_columns[] = {"Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2",
                                           "Incorrect Answer 3"};

/* How many cells of the row have this name. `*column` is the last of them. */
static size_t find_column(const json_t *heading, const char *name, size_t *column) {
    size_t count = 0;
    for (size_t i = 0, width = lt_table_width(heading); i < width; i++) {
        if (strcasecmp(lt_table_cell(heading, i), name) == 0) {
            *column = i;
            count++;
        }
    }
    return count;
}

/* Row `first` is the heading. */
static int add_gpqa_rows(const char *path, const json_t *table, size_t first, json_t *rows, lt_error *error) {
    const json_t *heading = json_array_get(table, first);
    size_t columns[LT_COUNT(gpqa_columns)] = {0};
    for (size_t i = 0; i < LT_COUNT(columns); i++) {
        size_t count = find_column(heading, gpqa_columns[i], &columns[i]);
        if (count != 1)
            return lt_fail(error, -EINVAL, "%s has %s column \"%s\"", path, count ? "more than one" : "no",
                           gpqa_columns[i]);
    }
    int result = 0;
    for (size_t i = first + 1; result == 0 && i < json_array_size(table); i++) {
        const json_t *row = json_array_get(table, i);
        const place at = {path, lt_table_line(row)};
        if (lt_table_width(row) > lt_table_size(heading) || lt_table_size(row) < lt_table_width(heading))
            return bad_row(at, "the row has more or fewer cells than the heading", error);
        const char *cells[LT_COUNT(columns)];
        for (size_t j = 0; j < LT_COUNT(columns); j++)
            if (!*(cells[j] = lt_table_cell(row, columns[j])))
                return lt_fail(error, -EINVAL, "%s, line %d: \"%s\" is empty", path, at.line, gpqa_columns[j]);
        result = add_row(at, json_string(cells[0]), json_string(cells[1]),
                         json_pack("[sss]", cells[2], cells[3], cells[4]), rows, error);
    }
    return result;
}

/* The heading is the first row with the cell "Question". It shows which delimiter the spreadsheet's locale has. */
int lt_eval_parse_gpqa(const char *path, const json_t *text, json_t *rows, lt_error *error) {
    for (const char *delimiter = ",;\t"; *delimiter; delimiter++) {
        json_t *table = json_array();
        int result = lt_table_parse(path, lt_string_of(json_string_value(text)), *delimiter, table, error);
        size_t first = 0, column;
        while (first < json_array_size(table) && !find_column(json_array_get(table, first), gpqa_columns[0], &column))
            first++;
        bool has_heading = first < json_array_size(table);
        if (has_heading && result == 0)
            result = add_gpqa_rows(path, table, first, rows, error);
        json_decref(table);
        if (has_heading || result == -ENOMEM)
            return result;
    }
    return lt_fail(error, -EINVAL, "%s has no column \"%s\"", path, gpqa_columns[0]);
}
