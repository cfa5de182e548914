/* Reads a user's text file. */
#pragma once

#include "base/error.h"

#include <jansson.h>

/* The whole file as a JSON string, without a byte-order mark and with LF for CRLF. It must be UTF-8 without NULs. */
int lt_text_file_read(const char *path, size_t max_bytes, json_t **text, lt_error *error);
