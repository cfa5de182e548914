#include "client/measure/report.h"

#include "base/file.h"
#include "client/common/arguments.h"
#include "client/common/connection.h"
#include "client/common/status.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>

enum { FORMAT_VERSION = 1 };

json_t *lt_json_figure(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

double lt_json_figure_at(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

void lt_print_figure(int width, int decimals, double value) {
    if (isfinite(value))
        printf(" %*.*f", width - 1, decimals, value);
    else
        printf("%*s", width, "-");
}

bool lt_report_open(lt_report *report) {
    if (!(report->client = lt_cli_connect_ready(report->socket_path)))
        return false;
    latent_error failure;
    lt_error error;
    int result = latent_get_status(report->client, &report->status, &failure);
    if (result < 0)
        lt_error_set(&error, "%s", failure.message);
    else if (report->output_path)
        result = lt_file_check_replaceable(report->output_path, &error);
    if (result < 0) {
        lt_complain("%s", error.message);
        latent_close(report->client);
        return false;
    }

    char date[32];
    strftime(date, sizeof date, "%FT%TZ", gmtime(&(time_t){time(NULL)}));
    report->json = json_pack("{s:i, s:s, s:o}", "version", FORMAT_VERSION, "date", date, "daemon",
                             lt_status_to_json(report->status));
    if (!report->as_json)
        lt_status_print_configuration(report->status);
    return true;
}

static void write_json(FILE *out, const lt_report *report, const void *context) {
    (void)context;
    json_dumpf(report->json, out, JSON_INDENT(2) | JSON_REAL_PRECISION(13));
    fputc('\n', out);
}

int lt_report_save(const lt_report *report, lt_report_writer *write, const void *context, const char *path,
                   lt_error *error) {
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (out)
        write(out, report, context);
    fflush(stdout); /* `path` may be /dev/stdout */
    int result = !out || (ferror(out) | fclose(out))
                     ? lt_fail(error, -ENOMEM, "out of memory")
                     : lt_file_replace(path, (lt_string){text, size}, LT_FILE_USUAL, error);
    free(text);
    return result;
}

static bool has_results(const json_t *json) {
    return json_array_size(json_object_get(json, "results")) || json_array_size(json_object_get(json, "scores"));
}

int lt_report_close(lt_report *report, int result, const lt_error *error) {
    latent_close(report->client);
    bool passed = result == 0 && !report->fell_short;
    json_object_set_new(report->json, "passed", json_boolean(passed));
    if (result < 0) {
        lt_complain("%s", error->message);
        json_object_set_new(report->json, "error", json_string(error->message));
    } else if (report->as_json) {
        write_json(stdout, report, NULL);
    }
    /* The file also keeps what was measured before a failure. */
    lt_error problem;
    if (report->output_path && has_results(report->json) &&
        lt_report_save(report, write_json, NULL, report->output_path, &problem) < 0) {
        lt_complain("%s", problem.message);
        passed = false;
    }
    json_decref(report->json);
    return passed ? LT_CLI_OK : LT_CLI_FAILED;
}
