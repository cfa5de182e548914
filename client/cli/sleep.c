/* `latent sleep` and `latent wake`. */
#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/connection.h"
#include "client/common/terminal.h"

static int run(int argc, char **argv, const char *description, int (*command)(latent_client *, latent_error *)) {
    const char *socket_path = NULL;
    const lt_cli_option options[] = {LT_CLI_SOCKET_OPTION(&socket_path), {0}};
    int exit_status = lt_cli_parse(&(lt_cli_syntax){.description = description, .options = options}, argc, argv, NULL);
    if (exit_status != LT_CLI_GO_ON)
        return exit_status;
    latent_client *client = lt_cli_connect(socket_path);
    if (!client)
        return LT_CLI_FAILED;
    latent_error error;
    int result = command(client, &error);
    if (result < 0)
        lt_complain("%s", error.message);
    latent_close(client);
    return result < 0 ? LT_CLI_FAILED : LT_CLI_OK;
}

int lt_command_sleep(int argc, char **argv) {
    return run(
        argc, argv,
        "Frees the daemon's GPU memory, once its requests have ended or its drain-timeout has passed. It refuses\n"
        "requests until `latent wake`. For root and the daemon's own user.",
        latent_sleep);
}

int lt_command_wake(int argc, char **argv) {
    return run(argc, argv, "Loads a sleeping daemon's model again. For root and the daemon's own user.", latent_wake);
}
