/* What `bench`, `eval` and `report` share: one connection, the daemon's configuration, and the JSON that records both
 * it and the results. The connection is never renewed, so all of a report comes from one run of one daemon. */
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <latent/client.h>
#include <stdio.h>

/* Options set the first three fields; zero the rest. */
typedef struct lt_report {
    const char *socket_path, *output_path;
    bool as_json; /* standard output gets the JSON in place of tables */

    latent_client *client;
    const latent_status *status;
    json_t *json;
    bool fell_short; /* a threshold was missed or requests failed, and this has been said */
} lt_report;

#define LT_REPORT_OPTIONS(report)                                                                                      \
    {"json", NULL, "print JSON in place of the tables", .flag = &(report)->as_json},                                   \
        {"output", "FILE", "also write the JSON to this file", .text = &(report)->output_path},                        \
        LT_CLI_SOCKET_OPTION(&(report)->socket_path)

/* Waits for the daemon and prints its configuration. False after a complaint. */
bool lt_report_open(lt_report *report);

/* Writes the JSON, disconnects and returns the exit status. `error` is read if `result` is negative. */
int lt_report_close(lt_report *report, int result, const lt_error *error);

/* Replaces the file at `path` with what `write` makes of the report, once that is whole. */
typedef void lt_report_writer(FILE *out, const lt_report *report, const void *context);
int lt_report_save(const lt_report *report, lt_report_writer *write, const void *context, const char *path,
                   lt_error *error);

/* A JSON number, or null for a figure that is not finite. */
json_t *lt_json_figure(double value);

/* NaN if the key does not hold a number. */
double lt_json_figure_at(const json_t *object, const char *key);

/* A table's cell, with a dash for a figure that is not finite. */
void lt_print_figure(int width, int decimals, double value);
