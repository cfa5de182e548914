/* `latent list`. */
#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/terminal.h"
#include "hub/models.h"
#include "hub/record.h"

#include <string.h>

static int column_width(const json_t *models, const char *key, const char *heading) {
    size_t width = strlen(heading);
    for (size_t i = 0; i < json_array_size(models); i++)
        if (strlen(lt_record_text(json_array_get(models, i), key)) > width)
            width = strlen(lt_record_text(json_array_get(models, i), key));
    return (int)width;
}

static void print_table(const json_t *models) {
    int name_width = column_width(models, "name", "NAME"),
        revision_width = column_width(models, "revision", "REVISION");
    printf("%-*s  %-*s  %-12s  %9s  %-10s  FOLDER\n", name_width, "NAME", revision_width, "REVISION", "COMMIT", "SIZE",
           "STATE");
    for (size_t i = 0; i < json_array_size(models); i++) {
        const json_t *model = json_array_get(models, i);
        char row[2 * PATH_MAX];
        snprintf(row, sizeof row, "%-*s  %-*s  %-12.12s  %6.1f GB  %-10s  %s\n", name_width,
                 lt_record_text(model, "name"), revision_width, lt_record_text(model, "revision"),
                 lt_record_text(model, "commit"), json_number_value(json_object_get(model, "bytes")) / 1e9,
                 lt_record_text(model, "state"), lt_record_text(model, "folder"));
        lt_write_harmless(stdout, row, strlen(row));
    }
}

int lt_command_list(int argc, char **argv) {
    bool as_json = false;
    const char *folder = NULL;
    const lt_cli_option options[] = {
        {"json", NULL, "print a JSON array in place of the table", .flag = &as_json},
        {"models-dir", "DIR", "list those in DIR instead", .text = &folder},
        {0},
    };
    const lt_cli_syntax syntax = {
        .description = "Lists the models that have been pulled, into your cache or " LT_SYSTEM_MODELS ".",
        .options = options,
    };
    int status = lt_cli_parse(&syntax, argc, argv, NULL);
    if (status != LT_CLI_GO_ON)
        return status;
    if (folder && !lt_path_exists(folder)) {
        lt_complain("there is no folder '%s'", folder);
        return LT_CLI_FAILED;
    }
    json_t *models = json_array();
    lt_path own;
    if (!folder && lt_user_models(&own, NULL) == 0)
        lt_models_list(own.text, models);
    lt_models_list(folder ? folder : LT_SYSTEM_MODELS, models);
    if (as_json) {
        json_dumpf(models, stdout, 0);
        putchar('\n');
    } else if (json_array_size(models) == 0) {
        lt_complain("no model has been pulled; see 'latent pull --help'");
    } else {
        print_table(models);
    }
    json_decref(models);
    return LT_CLI_OK;
}
