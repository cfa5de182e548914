#include "client/common/arguments.h"

#include "base/version.h"
#include "client/common/terminal.h"

#include <assert.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_OPTIONS = 32 };
enum { CODE_OPTION = 256, CODE_VERSION = CODE_OPTION + MAX_OPTIONS };

typedef struct option_list {
    const lt_cli_option *items[MAX_OPTIONS];
    struct option for_getopt[MAX_OPTIONS + 3]; /* with --help, --version and the end mark */
    int count;
} option_list;

static void add_options(option_list *list, const lt_cli_option *table) {
    for (; table && table->name; table++, list->count++) {
        assert(list->count < MAX_OPTIONS);
        list->items[list->count] = table;
        list->for_getopt[list->count] = (struct option){table->name, table->flag ? no_argument : required_argument,
                                                        NULL, CODE_OPTION + list->count};
    }
}

static void print_help(const lt_cli_syntax *syntax, const option_list *list, const char *command) {
    printf("Usage: latent %s [OPTIONS]%s%s\n\n%s\n\nOptions:\n", command, syntax->operands ? " " : "",
           syntax->operands ? syntax->operands : "", syntax->description);
    for (int i = 0; i < list->count; i++) {
        const lt_cli_option *option = list->items[i];
        char left[64];
        snprintf(left, sizeof left, "--%s %s", option->name, option->value_name ? option->value_name : "");
        printf("  %-24s  %s\n", left, option->help);
    }
}

int lt_cli_wrong_call(const char *command, const char *format, ...) {
    char message[512];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    lt_complain("%s. See 'latent %s --help'.", message, command);
    return LT_CLI_WRONG_CALL;
}

bool lt_cli_read_integer(const char *text, double min, double max, int64_t *value) {
    char *end;
    errno = 0;
    long long read = strtoll(text, &end, 10);
    if (errno || end == text || *end || (double)read < min || (double)read > max)
        return false;
    *value = read;
    return true;
}

static bool read_number(const char *text, double min, double max, double *value) {
    char *end;
    double read = strtod(text, &end);
    if (end == text || *end || !(read >= min && read <= max))
        return false;
    *value = read;
    return true;
}

static bool store(const lt_cli_option *option, const char *text) {
    if (option->integer)
        return lt_cli_read_integer(text, option->min, option->max, option->integer);
    if (option->number)
        return read_number(text, option->min, option->max, option->number);
    if (option->text)
        *option->text = text;
    else
        *option->flag = true;
    return true;
}

int lt_cli_set_option(const lt_cli_option *option, const char *text, lt_error *error) {
    if (store(option, text))
        return 0;
    return lt_fail(error, -EINVAL, "%s takes %s from %.16g to %.16g, not '%s'", option->name,
                   option->integer ? "a whole number" : "a number", option->min, option->max, text);
}

int lt_cli_parse(const lt_cli_syntax *syntax, int argc, char **argv, char ***operands) {
    option_list list = {0};
    add_options(&list, syntax->options);
    add_options(&list, syntax->more_options);
    list.for_getopt[list.count] = (struct option){"help", no_argument, NULL, 'h'};
    list.for_getopt[list.count + 1] = (struct option){"version", no_argument, NULL, CODE_VERSION};

    optind = 0;
    for (int code; (code = getopt_long(argc, argv, ":h", list.for_getopt, NULL)) != -1;) {
        if (code == 'h') {
            print_help(syntax, &list, argv[0]);
            return LT_CLI_OK;
        }
        if (code == CODE_VERSION) {
            puts("latent " LT_VERSION);
            return LT_CLI_OK;
        }
        if (code == ':')
            return lt_cli_wrong_call(argv[0], "%s needs a value", argv[optind - 1]);
        if (code == '?' && optopt > 0 && optopt < CODE_OPTION)
            return lt_cli_wrong_call(argv[0], "-%c is not an option", optopt);
        if (code == '?')
            return lt_cli_wrong_call(argv[0], "%s is not an option", argv[optind - 1]);
        lt_error error;
        if (lt_cli_set_option(list.items[code - CODE_OPTION], optarg, &error) < 0)
            return lt_cli_wrong_call(argv[0], "--%s", error.message);
    }
    if (argc - optind < syntax->min_operands)
        return lt_cli_wrong_call(argv[0], "%s needs %s", argv[0], syntax->operands);
    if (argc - optind > syntax->max_operands)
        return lt_cli_wrong_call(argv[0], "'%s' is one argument too many", argv[optind + syntax->max_operands]);
    if (operands)
        *operands = argv + optind;
    return LT_CLI_GO_ON;
}
