/* A subcommand's command line, described by tables from which its --help is also made. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

/* Exit statuses, and LT_CLI_GO_ON for a command line that was read without ending the program. */
enum { LT_CLI_GO_ON = -1, LT_CLI_OK = 0, LT_CLI_FAILED = 1, LT_CLI_WRONG_CALL = 2 };

/* Exactly one of the four destinations is set. It keeps its value unless the option is given. */
typedef struct lt_cli_option {
    const char *name;       /* without the dashes; NULL ends a table */
    const char *value_name; /* NULL for a flag */
    const char *help;
    bool *flag;
    const char **text;
    int64_t *integer;
    double *number;
    double min, max; /* of an integer or a number, both included */
} lt_cli_option;

typedef struct lt_cli_syntax {
    const char *operands; /* as the usage line shows them */
    const char *description;
    int min_operands, max_operands;
    const lt_cli_option *options, *more_options; /* the second table is optional */
} lt_cli_syntax;

#define LT_CLI_SOCKET_OPTION(destination)                                                                              \
    { "socket", "PATH", "the daemon's socket (else $LATENT_SOCKET, else the system's)", .text = (destination) }

/* Stores the options and moves the operands to the end of argv, where `*operands` then points; NULL ends them.
 * Returns LT_CLI_GO_ON, or the exit status after it has printed the help, the version or a complaint. */
int lt_cli_parse(const lt_cli_syntax *syntax, int argc, char **argv, char ***operands);

/* Stores `text` as the option's value, if it is a valid one. */
int lt_cli_set_option(const lt_cli_option *option, const char *text, lt_error *error);

/* Complains of a wrong call of `command` and returns LT_CLI_WRONG_CALL. */
int lt_cli_wrong_call(const char *command, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Reads the whole of `text` as a decimal integer within [min, max]. */
bool lt_cli_read_integer(const char *text, double min, double max, int64_t *value);
