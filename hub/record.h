/* The record in a pulled folder: its commit, and each file as it was when its checksum was last seen to match.
 *
 *   {"version": 1, "revision": "main", "commit": "...", "complete": true,
 *    "files": {NAME: {"size": N, "digest": "...", "mtime_ns": N}},
 *    "pending": {NAME: ACTION}}
 *
 * Release 0.1.0 wrote no `revision` or `mtime_ns`. `pending` is there only while install.c changes the folder. */
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#define LT_RECORD_NAME ".latent-pull.json"

/* Of no files, and not complete. */
json_t *lt_record_new(const char *revision, const char *commit);

/* Sets NULL if the folder has none or a damaged one, and fails only for one of a later release. */
int lt_record_load(const char *folder, json_t **record, lt_error *error);
int lt_record_save(const char *folder, const json_t *record, lt_error *error);

bool lt_record_is_complete(const json_t *record);

/* The string under `key` of a record or of a file's entry; empty if there is none. */
const char *lt_record_text(const json_t *object, const char *key);

/* A file's entry. `checked` is the file that was seen to have this content, or NULL if it has been edited. */
json_t *lt_record_entry(int64_t size_bytes, const char *digest, const struct stat *checked);

int64_t lt_record_entry_size(const json_t *entry);

/* Whether the file has the size and the time of change that it had when it was checked. */
bool lt_record_entry_is_fresh(const json_t *entry, const struct stat *file);
