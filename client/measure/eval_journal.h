/* The file behind --resume: JSON Lines, a heading with the settings and then one record for each finished request.
 * A later heading updates the settings. The file only grows, by whole lines. */
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

/* All zeroes stands for no journal. */
typedef struct lt_eval_journal {
    const char *path;
    FILE *file;
    json_t *records; /* those of earlier runs, by their `key` */
    int failure;     /* of a write, as an errno */
} lt_eval_journal;

/* What the answers depend on, as two flat objects. */
typedef struct lt_eval_settings {
    json_t *sampling, *daemon;
    bool accepts_other_daemon;
} lt_eval_settings;

/* Creates the file, or reads it if it was begun with the same settings. Any other file is refused and left alone. */
int lt_eval_journal_open(lt_eval_journal *journal, const char *path, const lt_eval_settings *settings, lt_error *error);
void lt_eval_journal_close(lt_eval_journal *journal);

/* NULL if no earlier run left this record. */
const json_t *lt_eval_journal_find(const lt_eval_journal *journal, const char *key);

/* Appends and steals the record, which has a `key`. A failure is reported by the next lt_eval_journal_check. */
void lt_eval_journal_add(lt_eval_journal *journal, json_t *record);
int lt_eval_journal_check(const lt_eval_journal *journal, lt_error *error);
