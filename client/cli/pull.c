/* `latent pull`. */
#include "client/cli/pull.h"

#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/terminal.h"
#include "hub/models.h"
#include "hub/pull.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

static void note(const char *line) {
    lt_complain("%s", line);
}

static void show_progress(const char *line) {
    if (line)
        lt_progress_show("%s", line);
    else
        lt_progress_clear();
}

void lt_cli_hub_init(lt_hub *hub) {
    *hub = (lt_hub)LT_HUB(note);
    hub->show_progress = show_progress;
}

static int pull(lt_hub *hub, const char *repo, const char *revision, const char *folder, lt_error *error) {
    lt_hub_listing listing;
    int result = lt_hub_list(hub, repo, revision, &listing, error);
    if (result == 0)
        result = lt_pull(hub, &listing, folder, LT_RESTORE_WEIGHTS, error);
    free(listing.files);
    return result;
}

int lt_command_pull(int argc, char **argv) {
    lt_hub hub;
    lt_cli_hub_init(&hub);
    bool for_system = false;
    const char *models = NULL, *revision = NULL;
    const lt_cli_option options[] = {
        LT_CLI_REVISION_OPTION(&revision),
        {"system", NULL, "download into " LT_SYSTEM_MODELS ", readable by the service", .flag = &for_system},
        {"models-dir", "DIR", "download into DIR/OWNER/NAME instead", .text = &models},
        {"retry-for", "SECONDS", "how long to ride out an outage or a rate limit (default 900)",
         .integer = &hub.retry_seconds, .max = 1 << 24},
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
    if (revision && !lt_hub_is_revision(revision))
        return lt_cli_wrong_call(argv[0], "'%s' is not the name of a branch, tag or commit", revision);
    if (models && !models[0])
        return lt_cli_wrong_call(argv[0], "--models-dir is empty");
    if (for_system) {
        umask(022); /* the service runs as a user of its own */
        models = models ? models : LT_SYSTEM_MODELS;
    }

    lt_path own;
    lt_error error;
    int result = models ? 0 : lt_user_models(&own, &error);
    if (result == 0) {
        lt_path folder = lt_path_in(models ? models : own.text, repo);
        if ((result = pull(&hub, repo, revision, folder.text, &error)) == 0)
            puts(folder.text);
    }
    if (result < 0)
        lt_complain("cannot pull %s: %s%s", repo, error.message,
                    for_system && result == -EPERM ? "; run it with sudo" : "");
    return result < 0 ? LT_CLI_FAILED : LT_CLI_OK;
}
