/* latent-model tokenize: one line out for each request in, with the prompt's ids and their text. */
#include "base/json_text.h"
#include "model/tokenizer/unicode.h"
#include "model/tool/commands.h"
#include "model/tool/request.h"

#include <errno.h>
#include <getopt.h>
#include <stdlib.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static const char usage[] =
    "Usage: latent-model tokenize DIR [--chat-format NAME]\n"
    "Reads requests as `latent batch` does, one JSON object a line, and writes for each\n"
    "{\"tokens\": [...], \"text\": \"...\"}: the prompt's ids and their decoding. It needs no weights.\n"
    "\n"
    "A request has one of these keys:\n"
    "  messages   a conversation, written in the model's prompt format (`thinking`,\n"
    "             `reasoning_effort` and `tools` apply)\n"
    "  prompt     raw text, with a BOS first if the model wants one (`suffix` applies)\n"
    "  text       raw text, with no BOS\n"
    "  tokens     ids to decode\n"
    "\n"
    "  --chat-format NAME  auto, v2, v3, r1, v3.1, v3.2, v4, v4-0731, v4.1, v4.1-1017 or chatml\n";

static void print_string(lt_string text) {
    json_t *string = json_stringn(text.data, text.size);
    json_dumpf(string, stdout, JSON_ENCODE_ANY);
    json_decref(string);
}

static void print_failure(int status, const lt_error *error) {
    const char *code = status == -ENOTSUP ? "unsupported" : status == -ENOMEM ? "out_of_memory" : "invalid_request";
    lt_string message = lt_string_of(error->message);
    message.size = lt_utf8_valid_prefix(message); /* a long quotation may be cut within a character */
    printf("\"error\": {\"code\": \"%s\", \"message\": ", code);
    print_string(message);
    putchar('}');
}

/* Ids are printed directly: as JSON values, a long prompt's would take ten times the memory. */
static int print_prompt(const lt_text *text, json_t *request, lt_error *error) {
    lt_prompt prompt;
    int status = lt_json_request_encode(text, request, &prompt, error);
    if (status < 0)
        return status;
    char *decoded;
    size_t size;
    status = lt_text_decode(text, prompt.tokens.ids, prompt.tokens.count, &decoded, &size, error);
    if (status == 0) {
        fputs("\"tokens\": [", stdout);
        for (size_t i = 0; i < prompt.tokens.count; i++)
            printf("%s%d", i ? ", " : "", prompt.tokens.ids[i]);
        fputs("], \"text\": ", stdout);
        print_string((lt_string){decoded, size});
        free(decoded);
    }
    free(prompt.tokens.ids);
    return status;
}

static int answer(const lt_text *text, const char *line, size_t size) {
    lt_error error;
    json_t *request = lt_json_read((lt_string){line, size}, &error);
    const json_t *id = json_object_get(request, "id");
    putchar('{');
    if (id) {
        fputs("\"id\": ", stdout);
        json_dumpf(id, stdout, JSON_ENCODE_ANY);
        fputs(", ", stdout);
    }
    int status = request ? print_prompt(text, request, &error)
                         : lt_fail(&error, -EINVAL, "the line is not JSON: %s", error.message);
    if (status < 0)
        print_failure(status, &error);
    puts("}");
    json_decref(request);
    return status;
}

static int answer_all(const lt_text *text) {
    char *line = NULL;
    size_t capacity = 0, failures = 0;
    for (ssize_t size; fflush(stdout) == 0 && (size = getline(&line, &capacity, stdin)) >= 0;) {
        size_t mark = strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0 ? strlen(BYTE_ORDER_MARK) : 0;
        if (mark + strspn(line + mark, " \t\r\n") < (size_t)size)
            failures += answer(text, line + mark, (size_t)size - mark) < 0;
    }
    bool unread = !feof(stdin) && !ferror(stdout);
    if (unread)
        perror("latent-model: cannot read standard input");
    if (failures > 0)
        fprintf(stderr, "latent-model: %zu %s failed\n", failures, failures == 1 ? "request" : "requests");
    free(line);
    return unread || failures > 0;
}

int lt_tokenize_main(int argc, char **argv) {
    static const struct option options[] = {
        {"chat-format", required_argument, NULL, 'f'}, {"help", no_argument, NULL, 'h'}, {0}};
    const char *chat_format = NULL;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) == EOF;
        if (option != 'f')
            return 2;
        chat_format = optarg;
    }
    lt_error error;
    int status = optind + 1 == argc ? lt_text_check_format(chat_format, &error)
                                    : lt_fail(&error, -EINVAL, "tokenize takes one model folder; see --help");
    if (status < 0) {
        fprintf(stderr, "latent-model: %s\n", error.message);
        return 2;
    }
    lt_text *text;
    if (lt_text_open(argv[optind], chat_format, &text, &error) < 0) {
        fprintf(stderr, "latent-model: %s\n", error.message);
        return 1;
    }
    status = answer_all(text);
    lt_text_close(text);
    return status;
}
