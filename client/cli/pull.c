/* `latent pull`. */
#include "client/cli/hub.h"
#include "client/cli/store.h"
#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <sys/stat.h>

int lt_command_pull(int argc, char **argv) {
    bool for_system = false;
    const char *models = NULL;
    const lt_cli_option options[] = {
        {"system", NULL, "download into " LT_STORE_SYSTEM_MODELS ", readable by the service", .flag = &for_system},
        {"models-dir", "DIR", "download into DIR/OWNER/NAME instead", .text = &models},
        {0},
    };
    const lt_cli_syntax syntax = {
        .operands = "OWNER/NAME",
        .description = "Downloads a model from the Hugging Face hub into $XDG_CACHE_HOME/latent/models and prints its\n"
                       "folder. Run it again to resume or to update. HF_TOKEN and HF_ENDPOINT are honoured.",
        .min_operands = 1,
        .max_operands = 1,
        .options = options,
    };
    char **operands;
    int status = lt_cli_parse(&syntax, argc, argv, &operands);
    if (status != LT_CLI_GO_ON)
        return status;
    const char *repo = operands[0];
    if (!lt_hub_is_repo(repo))
        return lt_cli_wrong_call(argv[0], "'%s' is not a repository name of the form OWNER/NAME", repo);
    if (models && !models[0])
        return lt_cli_wrong_call(argv[0], "--models-dir is empty");
    if (for_system) {
        umask(022); /* the service runs as a user of its own */
        models = models ? models : LT_STORE_SYSTEM_MODELS;
    }

    char folder[PATH_MAX];
    lt_error error;
    int result = lt_store_folder(models, repo, folder, &error);
    if (result == 0)
        result = lt_store_pull(repo, folder, &error);
    if (result < 0) {
        lt_complain("%s%s", error.message, for_system && result == -EPERM ? "; run it with sudo" : "");
        return LT_CLI_FAILED;
    }
    puts(folder);
    return LT_CLI_OK;
}
