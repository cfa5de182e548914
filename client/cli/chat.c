/* A chat from start to end: one answer, or the prompt's loop. */
#include "client/cli/chat.h"

#include "client/cli/answer.h"
#include "client/cli/editor.h"
#include "client/cli/signals.h"
#include "client/cli/slash.h"
#include "client/common/terminal.h"

#include <stdlib.h>

static int converse(lt_chat_session *talk) {
    lt_editor *editor = lt_editor_new(!talk->settings.no_history);
    if (!editor) {
        lt_complain("cannot start the line editor");
        return LT_CLI_FAILED;
    }
    struct sigaction on_interrupt;
    lt_signals_divert(SIGINT, &on_interrupt);
    int status = LT_CLI_GO_ON;
    while (status == LT_CLI_GO_ON) {
        char *line = lt_editor_read(editor);
        status = line ? lt_chat_handle_line(talk, line) : LT_CLI_OK;
        free(line);
    }
    sigaction(SIGINT, &on_interrupt, NULL);
    lt_editor_free(editor);
    return status;
}

static int answer_once(lt_chat_session *talk) {
    lt_turn turn = {0};
    int result = lt_session_take_turn(talk, (lt_string){talk->settings.question, talk->settings.question_size}, &turn);
    return result < 0 || turn.unsaved ? LT_CLI_FAILED : LT_CLI_OK;
}

int lt_cli_chat(latent_client *client, const lt_chat_settings *settings) {
    const latent_status *daemon;
    latent_error error;
    if (latent_get_status(client, &daemon, &error) < 0) {
        lt_complain("%s", error.message);
        return LT_CLI_FAILED;
    }
    lt_chat_session talk = {
        .client = client,
        .settings = *settings,
        .max_context = daemon->max_context,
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
    if (lt_session_open_files(&talk) == 0 && (!settings->system || lt_session_set_system(&talk, settings->system) == 0))
        status = settings->question ? answer_once(&talk) : converse(&talk);
    latent_conversation_free(talk.conversation);
    lt_buffer_release(&talk.attachments);
    lt_buffer_release(&talk.unanswered);
    json_decref(talk.files.hashes);
    return status;
}
