#include "client/cli/slash.h"

#include "base/integer.h"
#include "client/cli/answer.h"
#include "client/cli/chat_markdown.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- Messages ---- */

/* Takes `message`, and keeps it for /retry if it gets no answer. */
static int send_message(lt_chat_session *talk, lt_buffer message, bool replaces_last) {
    lt_turn turn = {.replaces_last = replaces_last};
    if (message.failed)
        lt_complain("out of memory");
    int result = message.failed ? -ENOMEM : lt_session_take_turn(talk, lt_buffer_view(&message), &turn);
    lt_buffer_release(&talk->unanswered);
    if (turn.answered || replaces_last)
        lt_buffer_release(&message);
    else
        talk->unanswered = message;
    bool lost = (result == -ECONNRESET && !talk->settings.follows_restarts) || result == -EPROTO || result == -EINTR ||
                ferror(stdout);
    fputc('\n', stderr);
    return lost ? LT_CLI_FAILED : LT_CLI_GO_ON;
}

static int send_line(lt_chat_session *talk, const char *line) {
    lt_buffer message = talk->attachments;
    talk->attachments = (lt_buffer){0};
    lt_buffer_put(&message, line);
    talk->retries = 0;
    return send_message(talk, message, false);
}

static int retry(lt_chat_session *talk, char *argument) {
    (void)argument;
    lt_string last = lt_buffer_view(&talk->unanswered);
    bool was_answered = last.size == 0;
    if (was_answered)
        last.data = latent_conversation_message(talk->conversation, lt_session_last_question(talk), NULL, &last.size);
    if (!last.data) {
        lt_complain("there is no message to answer again");
        return LT_CLI_GO_ON;
    }
    lt_buffer message = {0};
    lt_buffer_append(&message, last);
    talk->retries += was_answered;
    return send_message(talk, message, was_answered);
}

static int undo(lt_chat_session *talk, char *argument) {
    (void)argument;
    size_t last = lt_session_last_question(talk);
    if (talk->unanswered.size) {
        lt_buffer_release(&talk->unanswered);
        lt_answer_note("The message that got no answer is forgotten.");
    } else if (last == latent_conversation_length(talk->conversation)) {
        lt_complain("there is no message to take back");
    } else {
        latent_conversation_truncate(talk->conversation, last, NULL);
        lt_answer_note("Your last message and its answer are forgotten.");
        if (talk->follows_file)
            talk->follows_file = lt_session_save(talk, talk->settings.save) == 0;
    }
    return LT_CLI_GO_ON;
}

static int clear(lt_chat_session *talk, char *argument) {
    (void)argument;
    latent_conversation_truncate(talk->conversation, lt_session_opening_length(talk), NULL);
    lt_buffer_release(&talk->attachments);
    lt_buffer_release(&talk->unanswered);
    talk->follows_file = false;
    lt_answer_note("The conversation is forgotten.");
    return LT_CLI_GO_ON;
}

/* ---- Settings ---- */

static int change_system(lt_chat_session *talk, char *argument) {
    talk->follows_file = false;
    if (lt_session_set_system(talk, argument[0] ? argument : NULL) == 0)
        lt_answer_note(argument[0] ? "The system prompt is set." : "There is no system prompt now.");
    return LT_CLI_GO_ON;
}

/* Whether the model has a thinking mode. Only the daemon knows, so it is asked to tokenize a prompt with thinking on.
 */
static bool can_think(const lt_chat_session *talk) {
    latent_request *request = latent_request_new();
    latent_request_add_message(request, "user", "?", LATENT_STRLEN);
    latent_request_set_thinking(request, true);
    int32_t *tokens = NULL;
    size_t count;
    latent_error error;
    int result = latent_tokenize(talk->client, request, &tokens, &count, &error);
    if (result < 0)
        lt_complain("%s", error.message);
    free(tokens);
    latent_request_free(request);
    return result == 0;
}

static int set_thinking(lt_chat_session *talk, char *argument) {
    bool wanted = argument[0] ? !strcmp(argument, "on") : !talk->settings.think;
    if (argument[0] && !wanted && strcmp(argument, "off") != 0) {
        lt_complain("/think takes on or off");
    } else if (!wanted || can_think(talk)) {
        talk->settings.think = wanted;
        talk->settings.refuses_thinking = !wanted;
        lt_answer_note(wanted ? "Thinking is on." : "Thinking is off, if the model can answer without.");
    }
    return LT_CLI_GO_ON;
}

static void show_setting(const lt_cli_option *option) {
    if (option->integer ? *option->integer < 0 : *option->number < 0)
        lt_answer_note("%-19s default", option->name);
    else if (option->integer)
        lt_answer_note("%-19s %" PRId64, option->name, *option->integer);
    else
        lt_answer_note("%-19s %g", option->name, *option->number);
}

static void change_setting(const lt_cli_option *option, const char *value) {
    lt_error error;
    if (!strcmp(value, "default") && option->integer)
        *option->integer = -1;
    else if (!strcmp(value, "default"))
        *option->number = -1;
    else if (value[0] && lt_cli_set_option(option, value, &error) < 0)
        lt_complain("%s", error.message);
    show_setting(option);
}

/* The settings are the command line's numeric options. */
static int set(lt_chat_session *talk, char *name) {
    size_t length = strcspn(name, " =");
    const char *value = name + length + strspn(name + length, " =");
    name[length] = '\0';
    for (char *underscore; (underscore = strchr(name, '_'));)
        *underscore = '-';
    const lt_chat_settings present = talk->settings;
    lt_cli_option options[LT_CHAT_OPTION_COUNT + 1];
    lt_chat_options(&talk->settings, options);
    talk->settings = present;
    bool is_known = false;
    for (const lt_cli_option *option = options; option->name; option++) {
        if ((option->integer || option->number) && (!name[0] || !strcmp(name, option->name))) {
            change_setting(option, name[0] ? value : "");
            is_known = true;
        }
    }
    if (!is_known)
        lt_complain("%s is not a setting; /set lists them", name);
    return LT_CLI_GO_ON;
}

/* ---- Files ---- */

static int attach(lt_chat_session *talk, char *path) {
    size_t before = talk->attachments.size;
    if (!path[0]) {
        lt_buffer_release(&talk->attachments);
        lt_answer_note("No file is attached now.");
    } else if (lt_chat_quote_file(&talk->attachments, path) == 0) {
        lt_answer_note("%s goes with your next message (%zu bytes).", path, talk->attachments.size - before);
    }
    return LT_CLI_GO_ON;
}

static int save(lt_chat_session *talk, char *path) {
    if (lt_session_save(talk, path) == 0)
        lt_answer_note("Saved.");
    return LT_CLI_GO_ON;
}

static int load(lt_chat_session *talk, char *path) {
    if (lt_session_load(talk, path) == 0)
        lt_buffer_release(&talk->unanswered);
    return LT_CLI_GO_ON;
}

static int export(lt_chat_session *talk, char *path) {
    lt_buffer text = {0};
    if (lt_chat_to_markdown(talk->conversation, &text) == 0 &&
        lt_chat_write_export(&talk->files, path, lt_buffer_view(&text)) == 0)
        lt_answer_note("Exported.");
    lt_buffer_release(&text);
    return LT_CLI_GO_ON;
}

/* ---- Dispatch ---- */

static int leave(lt_chat_session *talk, char *argument) {
    (void)talk, (void)argument;
    return LT_CLI_OK;
}

static int help(lt_chat_session *talk, char *argument);

/* An operand in brackets may be left out. A command without a summary is another name of the one before. */
static const struct command {
    const char *name, *operand;
    int (*run)(lt_chat_session *talk, char *argument);
    const char *summary;
} commands[] = {
    {"/retry", "", retry, "answer the last message again"},
    {"/undo", "", undo, "forget the last message and its answer"},
    {"/clear", "", clear, "forget the conversation"},
    {"/system", "[TEXT]", change_system, "set the system prompt, or remove it"},
    {"/think", "[on|off]", set_thinking, "reason before answering, where the model has the choice"},
    {"/set", "[NAME VALUE]", set, "change a sampling setting, or list them"},
    {"/file", "[FILE]", attach, "attach a text file to the next message, or drop them all"},
    {"/save", "FILE", save, "write the conversation to a file"},
    {"/load", "FILE", load, "go on with a saved conversation"},
    {"/export", "FILE", export, "write the conversation as Markdown, for reading"},
    {"/help", "", help, "show this"},
    {"/?", "", help, NULL},
    {"/exit", "", leave, "leave; so does Ctrl-D"},
    {"/quit", "", leave, NULL},
};

static int help(lt_chat_session *talk, char *argument) {
    (void)talk, (void)argument;
    for (size_t i = 0; i < LT_COUNT(commands); i++)
        if (commands[i].summary)
            fprintf(stderr, "%-7s %-12s  %s\n", commands[i].name, commands[i].operand, commands[i].summary);
    fputs("Ctrl-C stops an answer. Alt-Enter begins a new line. Up and Ctrl-R recall messages.\n", stderr);
    return LT_CLI_GO_ON;
}

/* The length of the leading "/word", or 0 for a message such as "/usr/bin is full" or "// a comment". */
static size_t command_length(const char *line) {
    size_t length = line[0] == '/' ? 1 + strspn(line + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return length > 1 && (line[length] == '\0' || line[length] == ' ') ? length : 0;
}

/* Drops trailing spaces, and the quotes that a terminal puts around a dropped file's path. */
static char *unquote(char *text) {
    size_t size = strlen(text);
    while (size > 0 && text[size - 1] == ' ')
        size--;
    bool is_quoted = size > 2 && strchr("'\"", text[0]) && text[size - 1] == text[0];
    text[size - is_quoted] = '\0';
    return text + is_quoted;
}

int lt_chat_handle_line(lt_chat_session *talk, char *line) {
    size_t length = command_length(line);
    if (length == 0)
        return line[strspn(line, " \t\n")] ? send_line(talk, line) : LT_CLI_GO_ON;
    char *argument = line + length + strspn(line + length, " ");
    line[length] = '\0';
    const struct command *command = commands;
    while (command < commands + LT_COUNT(commands) && strcmp(command->name, line) != 0)
        command++;
    if (command == commands + LT_COUNT(commands))
        lt_complain("%s is not a command; see /help, or put a space before it to send it", line);
    else if (!argument[0] && !strcmp(command->operand, "FILE"))
        lt_complain("%s takes a file's name", line);
    else if (argument[0] && (command->run == retry || command->run == undo))
        lt_complain("%s takes nothing after it", line);
    else
        return command->run(talk, command->run == change_system ? argument : unquote(argument));
    return LT_CLI_GO_ON;
}
