/* CSV and TSV as spreadsheets save them, read by libcsv. */
#pragma once

#include "base/error.h"
#include "base/slice.h"

#include <jansson.h>

/* Appends {"line": N, "cells": [...]} to `rows` for each row that has a cell with text. `text` is UTF-8, and `path`
 * is for messages. Cells are trimmed, and their line ends become line feeds. */
int lt_table_parse(const char *path, lt_string text, char delimiter, json_t *rows, lt_error *error);

int lt_table_line(const json_t *row);

/* The number of cells, and that up to the last one with text. */
size_t lt_table_size(const json_t *row);
size_t lt_table_width(const json_t *row);

/* Empty past the row's end. */
const char *lt_table_cell(const json_t *row, size_t column);
