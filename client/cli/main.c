/* The `latent` command: picks the subcommand. */
#include "base/integer.h"
#include "base/version.h"
#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"chat", lt_command_chat, "chat with the daemon's model"},
    {"run", lt_command_run, "fetch a model if need be, start a private daemon and chat"},
    {"pull", lt_command_pull, "download a model from the Hugging Face hub"},
    {"list", lt_command_list, "list the models that have been pulled"},
    {"batch", lt_command_batch, "answer requests given as JSON Lines"},
    {"status", lt_command_status, "show what the daemon is doing"},
    {"sleep", lt_command_sleep, "free the daemon's GPU memory"},
    {"wake", lt_command_wake, "load its model again"},
    {"http", lt_command_http, "serve OpenAI's API for the daemon"},
    {"bench", lt_command_bench, "measure the daemon's speed as a client sees it"},
    {"eval", lt_command_eval, "score the model on a data set"},
    {"report", lt_command_report, "measure speed and accuracy into one report"},
};

static void print_usage(FILE *out) {
    fputs("Usage: latent COMMAND [OPTIONS]\n\nCommands:\n", out);
    for (size_t i = 0; i < LT_COUNT(commands); i++)
        fprintf(out, "  %-8s%s\n", commands[i].name, commands[i].summary);
    fputs("\n'latent COMMAND --help' lists a command's options; 'latent --version' prints the version.\n", out);
}

static int dispatch(int argc, char **argv) {
    if (argc == 0) {
        print_usage(stderr);
        return LT_CLI_WRONG_CALL;
    }
    if (argc == 2 && !strcmp(argv[0], "help"))
        return dispatch(2, (char *[]){argv[1], "--help", NULL});
    if (!strcmp(argv[0], "--help") || !strcmp(argv[0], "-h") || !strcmp(argv[0], "help")) {
        print_usage(stdout);
        return LT_CLI_OK;
    }
    if (!strcmp(argv[0], "--version")) {
        puts("latent " LT_VERSION);
        return LT_CLI_OK;
    }
    for (size_t i = 0; i < LT_COUNT(commands); i++)
        if (!strcmp(argv[0], commands[i].name))
            return commands[i].run(argc, argv);
    lt_complain("'%s' is not a command; options go after the command. See 'latent --help'.", argv[0]);
    return LT_CLI_WRONG_CALL;
}

/* The daemon's socket must not get the number of a closed standard stream. Reading such a stream finds nothing, and
 * writing to it still fails. */
static void fill_closed_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDONLY);
}

int main(int argc, char **argv) {
    fill_closed_streams();
    int status = dispatch(argc - 1, argv + 1);
    if (status == LT_CLI_OK && (fflush(stdout) != 0 || ferror(stdout))) {
        lt_complain("cannot write to standard output: %s", strerror(errno));
        return LT_CLI_FAILED;
    }
    return status;
}
