/* `latent chat`: its options, and the question that comes from an argument or a pipe. */
#include "base/slice.h"
#include "client/cli/chat.h"
#include "client/common/commands.h"
#include "client/common/connection.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_QUESTION_BYTES = 64 << 20, QUIET_WAIT_MS = 2000 };

void lt_chat_options(lt_chat_settings *settings, lt_cli_option options[LT_CHAT_OPTION_COUNT + 1]) {
    *settings = (lt_chat_settings){.max_tokens = -1,
                                   .top_k = -1,
                                   .seed = -1,
                                   .temperature = -1,
                                   .top_p = -1,
                                   .min_p = -1,
                                   .repetition_penalty = -1};
    const lt_cli_option table[LT_CHAT_OPTION_COUNT + 1] = {
        {"system", "TEXT", "the system prompt", .text = &settings->system},
        {"think", NULL, "reason before answering, where the model has the choice", .flag = &settings->think},
        {"max-tokens", "N", "the longest answer (default: until the context is full)", .integer = &settings->max_tokens,
         .min = 1, .max = INT32_MAX},
        {"temperature", "T", "0 is greedy; sampling defaults are the model's own", .number = &settings->temperature,
         .max = 100},
        {"top-p", "P", "sample from the likeliest tokens that add up to P", .number = &settings->top_p, .max = 1},
        {"top-k", "K", "sample from the K likeliest tokens; 0 is off", .integer = &settings->top_k, .max = INT32_MAX},
        {"min-p", "P", "drop tokens under P times the likeliest's probability", .number = &settings->min_p, .max = 1},
        {"repetition-penalty", "R", "1 is off", .number = &settings->repetition_penalty, .max = 100},
        {"seed", "N", "makes sampling repeatable", .integer = &settings->seed, .max = (double)INT64_MAX},
        {"load", "FILE", "go on with a saved conversation", .text = &settings->load},
        {"save", "FILE", "write the conversation to FILE after every answer", .text = &settings->save},
        {"plain", NULL, "on a terminal, neither wrap the answer nor style its Markdown", .flag = &settings->plain},
        {"no-history", NULL, "neither read nor write the history file", .flag = &settings->no_history},
    };
    memcpy(options, table, sizeof table);
}

/* ssh and CI runners leave a pipe open that never ends, so a long silence beside a TEXT is explained. */
static void explain_silence(void) {
    if (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, QUIET_WAIT_MS) == 0)
        lt_complain("waiting for standard input; if there is none to come, add </dev/null");
}

static int append_piped_input(FILE *question) {
    char bytes[1 << 16];
    for (size_t size, total = 0; (size = fread(bytes, 1, sizeof bytes, stdin)) > 0; total += size) {
        if (total + size > MAX_QUESTION_BYTES)
            return -EFBIG;
        if (total == 0 && ftell(question) > 0)
            fputs("\n\n", question);
        lt_string block = total ? (lt_string){bytes, size} : lt_without_byte_order_mark((lt_string){bytes, size});
        fwrite(block.data, 1, block.size, question);
    }
    return ferror(stdin) ? -errno : 0;
}

int lt_chat_read_question(lt_chat_settings *settings, const char *text) {
    if (!text && isatty(STDIN_FILENO))
        return LT_CLI_GO_ON;
    FILE *question = open_memstream(&settings->question, &settings->question_size);
    int result = -ENOMEM;
    if (question) {
        fputs(text ? text : "", question);
        bool is_piped = !isatty(STDIN_FILENO);
        if (is_piped && text)
            explain_silence();
        result = is_piped ? append_piped_input(question) : 0;
        result = (ferror(question) | fclose(question)) ? -ENOMEM : result;
    }
    if (result == -EFBIG)
        lt_complain("standard input is longer than %d MiB", MAX_QUESTION_BYTES >> 20);
    else if (result < 0)
        lt_complain("cannot read standard input: %s", strerror(-result));
    if (result < 0)
        return LT_CLI_FAILED;

    /* The line end that closes a file or an echo is not part of the question. */
    size_t size = settings->question_size;
    while (size > 0 && (settings->question[size - 1] == '\n' || settings->question[size - 1] == '\r'))
        size--;
    settings->question_size = size;
    if (size == 0)
        lt_complain("there is nothing to answer: give TEXT, pipe some in, or chat on a terminal");
    return size == 0 ? LT_CLI_WRONG_CALL : LT_CLI_GO_ON;
}

int lt_command_chat(int argc, char **argv) {
    lt_chat_settings settings;
    lt_cli_option chat_options[LT_CHAT_OPTION_COUNT + 1];
    lt_chat_options(&settings, chat_options);
    settings.follows_restarts = true;
    const char *socket_path = NULL;
    const lt_cli_option options[] = {LT_CLI_SOCKET_OPTION(&socket_path), {0}};
    const lt_cli_syntax syntax = {
        .operands = "[TEXT]",
        .description = "Chats with the daemon's model. With TEXT, piped input or both, it gives one answer and ends.",
        .max_operands = 1,
        .options = chat_options,
        .more_options = options,
    };
    char **operands;
    int status = lt_cli_parse(&syntax, argc, argv, &operands);
    if (status == LT_CLI_GO_ON)
        status = lt_chat_read_question(&settings, operands[0]);
    if (status == LT_CLI_GO_ON) {
        latent_client *client = lt_cli_connect_ready(socket_path);
        status = client ? lt_cli_chat(client, &settings) : LT_CLI_FAILED;
        latent_close(client);
    }
    free(settings.question);
    return status;
}
