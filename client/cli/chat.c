/* The conversation: its turns, its slash commands and its loop. */
#include "client/cli/chat.h"

#include "client/cli/answer.h"
#include "client/cli/chat_file.h"
#include "client/cli/editor.h"
#include "client/cli/signals.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const char help[] = "/clear          forget the conversation\n"
                           "/system [TEXT]  set the system prompt, or remove it\n"
                           "/think [on|off] reason before answering, where the model has the choice\n"
                           "/save FILE      write the conversation to a file\n"
                           "/load FILE      go on with a saved conversation\n"
                           "/exit           leave; so does Ctrl-D\n"
                           "Ctrl-C stops an answer. Alt-Enter begins a new line. Up and Ctrl-R recall messages.";

enum { MAX_RETRIES = 2 };

typedef struct chat {
    latent_client *client;
    const lt_chat_settings *settings;
    uint32_t max_context;
    bool think;
    latent_conversation *conversation;
    lt_chat_files files;
    bool follows_file; /* the conversation is that of --save's file, so it takes in the turns that others add there */
} chat;

/* How many messages go before the first turn: the system prompt, or none. */
static size_t opening_length(const chat *talk) {
    const char *role = "";
    latent_conversation_message(talk->conversation, 0, &role, NULL);
    return strcmp(role, "system") == 0;
}

static int set_system(const chat *talk, const char *text) {
    latent_error error;
    int result = latent_conversation_set_system(talk->conversation, text, LATENT_STRLEN, &error);
    if (result < 0)
        lt_complain("%s", error.message);
    return result;
}

static void set_sampling(latent_request *request, const lt_chat_settings *settings) {
    if (settings->max_tokens >= 0)
        latent_request_set_max_tokens(request, (int32_t)settings->max_tokens);
    if (settings->temperature >= 0)
        latent_request_set_temperature(request, (float)settings->temperature);
    if (settings->top_p >= 0)
        latent_request_set_top_p(request, (float)settings->top_p);
    if (settings->top_k >= 0)
        latent_request_set_top_k(request, (int32_t)settings->top_k);
    if (settings->min_p >= 0)
        latent_request_set_min_p(request, (float)settings->min_p);
    if (settings->repetition_penalty >= 0)
        latent_request_set_repetition_penalty(request, (float)settings->repetition_penalty);
    if (settings->seed >= 0)
        latent_request_set_seed(request, (uint64_t)settings->seed);
}

static latent_request *make_request(const chat *talk, const char *question, size_t size) {
    latent_request *request = latent_request_new();
    latent_request_set_conversation(request, talk->conversation);
    latent_request_set_tool_choice(request, LATENT_TOOLS_NONE, NULL); /* a loaded conversation may have tools */
    latent_request_add_message(request, "user", question, size);
    if (talk->think)
        latent_request_set_thinking(request, true);
    set_sampling(request, talk->settings);
    return request;
}

static void explain_cut(const chat *talk, const latent_usage *usage) {
    if (usage->completion_tokens == talk->settings->max_tokens)
        lt_answer_note("The answer was cut at --max-tokens.");
    else
        lt_complain("the context of %u tokens is full, so the answer was cut%s", talk->max_context,
                    talk->settings->question ? "" : "; /clear starts a new conversation");
}

/* Asks again if a restart cuts the answer. A single answer may be going to a program, so it is never begun twice. */
static int stream_across_restarts(const chat *talk, const latent_request *request, lt_answer *answer,
                                  latent_error *error) {
    for (int retries = 0;; retries++) {
        int result = lt_answer_stream(talk->client, request, answer, error);
        bool was_cut = (result == -EAGAIN || result == -ECONNRESET) && !answer->cancelled;
        if (!was_cut || !talk->settings->follows_restarts || retries == MAX_RETRIES ||
            (talk->settings->question && answer->size))
            return result;
        lt_answer_note("[%s; reconnecting]", error->message);
        if ((result = latent_reconnect(talk->client, error)) < 0)
            return result;
    }
}

/* Shows the answer, or why there is none. */
static int ask(const chat *talk, const char *question, size_t size, lt_answer *answer) {
    latent_request *request = make_request(talk, question, size);
    latent_error error;
    int result = stream_across_restarts(talk, request, answer, &error);
    latent_request_free(request);
    if (result == -E2BIG && latent_conversation_length(talk->conversation) > opening_length(talk))
        lt_complain("the context is full (%s); /clear starts a new conversation", error.message);
    else if (result == -E2BIG)
        lt_complain("the message does not fit the context (%s)", error.message);
    else if (result < 0)
        lt_complain("%s", error.message);
    else if (answer->cut_short)
        explain_cut(talk, &answer->usage);
    return result;
}

static void take_conversation(chat *talk, lt_chat_file *file) {
    lt_chat_file_acknowledge(file);
    if (!file->conversation)
        return;
    latent_conversation_free(talk->conversation);
    talk->conversation = file->conversation;
    file->conversation = NULL;
}

/* Takes in the turns that other chats have added to --save's file. */
static int catch_up(chat *talk, lt_chat_file *file) {
    take_conversation(talk, file);
    if (!talk->settings->question)
        lt_answer_note("Another chat has added to %s, and this one goes on from there.", talk->settings->save);
    return talk->settings->system ? set_system(talk, talk->settings->system) : 0;
}

static int save_turn(chat *talk, lt_chat_file *file) {
    if (file->changed_elsewhere) {
        lt_complain("another chat has changed %s, so this turn is not saved; use /save FILE", talk->settings->save);
        return -ESTALE;
    }
    talk->follows_file = true;
    return lt_chat_file_save(file, talk->conversation);
}

/* Asks and saves. --save's file stays locked meanwhile, so that chats that share it take turns. A message that got no
 * answer leaves the conversation as it was. Sets `*unsaved` if the file cannot take the turn. */
static int take_turn(chat *talk, lt_string message, bool *unsaved) {
    const lt_chat_settings *settings = talk->settings;
    lt_chat_file file;
    int result = settings->save ? lt_chat_file_open(&talk->files, settings->save, &file) : 0;
    bool is_open = settings->save && result == 0;
    *unsaved = result < 0;
    if (*unsaved && (settings->question || result == -EINTR))
        return 0;
    result = is_open && file.changed_elsewhere && talk->follows_file ? catch_up(talk, &file) : 0;

    lt_answer answer = {0};
    size_t length = latent_conversation_length(talk->conversation);
    if (result == 0)
        result = ask(talk, message.data, message.size, &answer);
    if (result == 0 && answer.size == 0 && !settings->question)
        latent_conversation_truncate(talk->conversation, length, NULL);
    else if (result == 0 && is_open)
        *unsaved = save_turn(talk, &file) < 0;
    if (is_open)
        lt_chat_file_close(&file);
    return result;
}

static int answer_line(chat *talk, const char *line) {
    bool unsaved;
    int result = take_turn(talk, lt_string_of(line), &unsaved);
    talk->follows_file &= !unsaved;
    bool lost = (result == -ECONNRESET && !talk->settings->follows_restarts) || result == -EPROTO || result == -EINTR ||
                ferror(stdout);
    fputc('\n', stderr);
    return lost ? LT_CLI_FAILED : LT_CLI_GO_ON;
}

/* Only the daemon knows whether the model has such a mode, so it is asked to write a prompt. */
static bool can_think(const chat *talk) {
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

static void set_thinking(chat *talk, const char *argument) {
    if (argument[0] && strcmp(argument, "on") != 0 && strcmp(argument, "off") != 0) {
        lt_complain("/think takes on or off");
        return;
    }
    bool wanted = argument[0] ? !strcmp(argument, "on") : !talk->think;
    if (wanted && !can_think(talk))
        return;
    talk->think = wanted;
    lt_answer_note(talk->think ? "Thinking is on." : "Thinking is off, if the model can answer without.");
}

/* Shows where the conversation left off. */
static void recall(const chat *talk) {
    size_t length = latent_conversation_length(talk->conversation), size = 0;
    lt_answer_note("Loaded %zu message%s.", length, length == 1 ? "" : "s");
    if (length <= opening_length(talk))
        return;
    const char *last = latent_conversation_message(talk->conversation, length - 1, NULL, &size);
    lt_write_harmless(stderr, last, size);
    fputs("\n\n", stderr);
}

/* A failure leaves the conversation as it was. */
static int load(chat *talk, const char *path) {
    latent_conversation *loaded;
    int result = lt_chat_load(&talk->files, path, &loaded);
    if (result < 0)
        return result;
    latent_conversation_free(talk->conversation);
    talk->conversation = loaded;
    talk->follows_file = false;
    if (!talk->settings->question)
        recall(talk);
    return 0;
}

static void save(chat *talk, const char *path) {
    lt_chat_file file;
    if (lt_chat_file_open(&talk->files, path, &file) < 0)
        return;
    if (file.changed_elsewhere) {
        lt_complain("another chat has changed %s, so it is left as it is; name another file, or /load this one", path);
    } else if (lt_chat_file_save(&file, talk->conversation) == 0) {
        lt_answer_note("Saved.");
    }
    lt_chat_file_close(&file);
}

/* The length of the leading "/word", or 0 for a message such as "/usr/bin is full" or "// a comment". */
static size_t command_length(const char *line) {
    size_t length = line[0] == '/' ? 1 + strspn(line + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return length > 1 && (line[length] == '\0' || line[length] == ' ') ? length : 0;
}

static int obey(chat *talk, char *line) {
    size_t length = command_length(line);
    const char *argument = line + length + strspn(line + length, " ");
    line[length] = '\0';
    if (!strcmp(line, "/exit") || !strcmp(line, "/quit"))
        return LT_CLI_OK;
    if (!strcmp(line, "/help") || !strcmp(line, "/?")) {
        fprintf(stderr, "%s\n", help);
    } else if (!strcmp(line, "/clear")) {
        latent_conversation_truncate(talk->conversation, opening_length(talk), NULL);
        talk->follows_file = false;
        lt_answer_note("The conversation is forgotten.");
    } else if (!strcmp(line, "/system")) {
        talk->follows_file = false;
        if (set_system(talk, argument[0] ? argument : NULL) == 0)
            lt_answer_note(argument[0] ? "The system prompt is set." : "There is no system prompt now.");
    } else if (!strcmp(line, "/think")) {
        set_thinking(talk, argument);
    } else if (!argument[0] && (!strcmp(line, "/save") || !strcmp(line, "/load"))) {
        lt_complain("%s takes a file's name", line);
    } else if (!strcmp(line, "/save")) {
        save(talk, argument);
    } else if (!strcmp(line, "/load")) {
        load(talk, argument);
    } else {
        lt_complain("%s is not a command; see /help, or put a space before it to send it", line);
    }
    return LT_CLI_GO_ON;
}

static int converse(chat *talk) {
    lt_editor *editor = lt_editor_new(!talk->settings->no_history);
    if (!editor) {
        lt_complain("cannot start the line editor");
        return LT_CLI_FAILED;
    }
    struct sigaction on_interrupt;
    lt_signals_divert(SIGINT, &on_interrupt);
    int status = LT_CLI_GO_ON;
    while (status == LT_CLI_GO_ON) {
        char *line = lt_editor_read(editor);
        if (!line)
            status = LT_CLI_OK;
        else if (command_length(line))
            status = obey(talk, line);
        else if (line[strspn(line, " \t\n")])
            status = answer_line(talk, line);
        free(line);
    }
    sigaction(SIGINT, &on_interrupt, NULL);
    lt_editor_free(editor);
    return status;
}

static int answer_once(chat *talk) {
    bool unsaved;
    int result = take_turn(talk, (lt_string){talk->settings->question, talk->settings->question_size}, &unsaved);
    return result < 0 || unsaved ? LT_CLI_FAILED : LT_CLI_OK;
}

/* Reads --load's file, which need not exist yet if it is also --save's, and refuses a wrong --save before any turn. */
static int open_files(chat *talk) {
    const lt_chat_settings *settings = talk->settings;
    if (settings->save) {
        lt_chat_file file;
        int result = lt_chat_file_open(&talk->files, settings->save, &file);
        if (result < 0)
            return result;
        talk->follows_file = settings->load && lt_chat_file_is_at(&file, settings->load);
        if (talk->follows_file)
            take_conversation(talk, &file);
        lt_chat_file_close(&file);
    }
    if (talk->follows_file && !settings->question)
        recall(talk);
    return settings->load && !talk->follows_file ? load(talk, settings->load) : 0;
}

int lt_cli_chat(latent_client *client, const lt_chat_settings *settings) {
    const latent_status *daemon;
    latent_error error;
    if (latent_get_status(client, &daemon, &error) < 0) {
        lt_complain("%s", error.message);
        return LT_CLI_FAILED;
    }
    chat talk = {
        .client = client,
        .settings = settings,
        .max_context = daemon->max_context,
        .think = settings->think,
        .conversation = latent_conversation_new(client),
        .files = {client, json_object()},
    };
    if (!talk.conversation) {
        json_decref(talk.files.hashes);
        lt_complain("out of memory");
        return LT_CLI_FAILED;
    }
    if (!settings->question)
        lt_answer_note("%s on %s, context %u tokens. /help lists the commands.", daemon->model, daemon->device,
                       daemon->max_context);
    int status = LT_CLI_FAILED;
    if (open_files(&talk) == 0 && (!settings->system || set_system(&talk, settings->system) == 0))
        status = settings->question ? answer_once(&talk) : converse(&talk);
    latent_conversation_free(talk.conversation);
    json_decref(talk.files.hashes);
    return status;
}
