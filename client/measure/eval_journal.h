/* The file behind --resume: JSON Lines, a heading with the settings and then one record for each finished request. */
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <stdio.h>

/* All zeroes is a journal that has nothing and keeps nothing. */
typedef struct lt_eval_journal {
    const char *path;
    FILE *file;
    json_t *records; /* those of earlier runs, by their `key` */
    int failure;     /* of a write, as an errno */
} lt_eval_journal;

/* Creates the file, or reads it if it was begun with the same `settings`, a flat object. Any other is left alone. */
int lt_eval_journal_open(lt_eval_journal *journal, const char *path, json_t *settings, lt_error *error);
void lt_eval_journal_close(lt_eval_journal *journal);

/* NULL if no earlier run left this record. */
const json_t *lt_eval_journal_find(const lt_eval_journal *journal, const char *key);

/* Takes the record, which has a `key`. A failure is reported by the next lt_eval_journal_check. */
void lt_eval_journal_add(lt_eval_journal *journal, json_t *record);
int lt_eval_journal_check(const lt_eval_journal *journal, lt_error *error);
