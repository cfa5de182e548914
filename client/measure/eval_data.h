/* The data sets' own files, read as rows. A byte-order mark, the kind of line end and empty rows make no difference.
 *
 * A row is a JSON object of strings, `question` and `answer`, with its `file` and `line`. GPQA's also have the list
 * `wrong`. */
#pragma once

#include "base/error.h"

#include <jansson.h>

enum { LT_DIGEST_CHARS = 64 };

/* SHA-256 in hexadecimal. */
void lt_eval_digest(const void *bytes, size_t size, char digest[LT_DIGEST_CHARS + 1]);

/* Appends the rows of a file's text. */
typedef int lt_eval_parser(const char *path, const json_t *text, json_t *rows, lt_error *error);
lt_eval_parser lt_eval_parse_jsonl, lt_eval_parse_tsv, lt_eval_parse_gpqa;
