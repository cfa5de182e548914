#include "client/cli/session.h"

#include "client/cli/answer.h"
#include "client/cli/text_view.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RECONNECTS = 2 };

size_t lt_session_opening_length(const lt_chat_session *talk) {
    const char *role = "";
    latent_conversation_message(talk->conversation, 0, &role, NULL);
    return strcmp(role, "system") == 0;
}

int lt_session_set_system(const lt_chat_session *talk, const char *text) {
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
}

static latent_request *make_request(const lt_chat_session *talk, const char *question, size_t size) {
    latent_request *request = latent_request_new();
    latent_request_set_conversation(request, talk->conversation);
    latent_request_set_tool_choice(request, LATENT_TOOLS_NONE, NULL); /* a loaded conversation may have tools */
    latent_request_add_message(request, "user", question, size);
    if (talk->settings.think || talk->settings.refuses_thinking)
        latent_request_set_thinking(request, talk->settings.think);
    set_sampling(request, &talk->settings);
    if (talk->settings.seed >= 0)
        latent_request_set_seed(request, (uint64_t)talk->settings.seed + talk->retries);
    return request;
}

static void explain_cut(const lt_chat_session *talk, const latent_usage *usage) {
    if (usage->completion_tokens == talk->settings.max_tokens)
        lt_answer_note("The answer was cut at --max-tokens.");
    else
        lt_complain("the context of %u tokens is full, so the answer was cut%s", talk->max_context,
                    talk->settings.question ? "" : "; /clear starts a new conversation");
}

/* Streams the answer, and resends the request if a daemon restart cuts it. In one-answer mode a program may be reading
 * the output, so an answer that has begun is not restarted. */
static int stream_across_restarts(const lt_chat_session *talk, const latent_request *request, lt_answer *answer,
                                  latent_error *error) {
    for (int retries = 0;; retries++) {
        int result = lt_answer_stream(talk->client, request, talk->settings.plain, answer, error);
        bool was_cut = (result == -EAGAIN || result == -ECONNRESET) && !answer->cancelled;
        if (!was_cut || !talk->settings.follows_restarts || retries == MAX_RECONNECTS ||
            (talk->settings.question && answer->size))
            return result;
        lt_answer_note("[%s; reconnecting]", error->message);
        if ((result = latent_reconnect(talk->client, error)) < 0)
            return result;
    }
}

/* Shows the answer, or why there is none. */
static int ask(const lt_chat_session *talk, const char *question, size_t size, lt_answer *answer) {
    latent_request *request = make_request(talk, question, size);
    latent_error error;
    int result = stream_across_restarts(talk, request, answer, &error);
    latent_request_free(request);
    if (result == -E2BIG && latent_conversation_length(talk->conversation) > lt_session_opening_length(talk))
        lt_complain("the context is full (%s); /clear starts a new conversation", error.message);
    else if (result == -E2BIG)
        lt_complain("the message does not fit the context (%s)", error.message);
    else if (result < 0)
        lt_complain("%s", error.message);
    else if (answer->cut_short)
        explain_cut(talk, &answer->usage);
    return result;
}

static void take_conversation(lt_chat_session *talk, lt_chat_file *file) {
    lt_chat_file_acknowledge(file);
    if (!file->conversation)
        return;
    latent_conversation_free(talk->conversation);
    talk->conversation = file->conversation;
    file->conversation = NULL;
}

/* Takes in the turns that other chats have added to --save's file. */
static int catch_up(lt_chat_session *talk, lt_chat_file *file) {
    take_conversation(talk, file);
    if (!talk->settings.question)
        lt_answer_note("Another chat has added to %s, and this one goes on from there.", talk->settings.save);
    return talk->settings.system ? lt_session_set_system(talk, talk->settings.system) : 0;
}

static int save_turn(lt_chat_session *talk, lt_chat_file *file) {
    if (file->changed_elsewhere) {
        lt_complain("another chat has changed %s, so this turn is not saved; use /save FILE", talk->settings.save);
        return -ESTALE;
    }
    talk->follows_file = true;
    return lt_chat_file_save(file, talk->conversation);
}

size_t lt_session_last_question(const lt_chat_session *talk) {
    size_t length = latent_conversation_length(talk->conversation);
    for (size_t i = length; i-- > 0;) {
        const char *role = "";
        latent_conversation_message(talk->conversation, i, &role, NULL);
        if (!strcmp(role, "user"))
            return i;
    }
    return length;
}

/* Goes on with a copy that lacks the last exchange, and returns the original. NULL if memory runs out. */
static latent_conversation *branch_off(lt_chat_session *talk) {
    void *bytes = NULL;
    size_t size;
    latent_conversation *original = talk->conversation, *copy = NULL;
    if (latent_conversation_save(original, &bytes, &size, NULL) == 0)
        latent_conversation_load(talk->client, bytes, size, &copy, NULL);
    free(bytes);
    if (!copy) {
        lt_complain("out of memory");
        return NULL;
    }
    latent_conversation_truncate(copy, lt_session_last_question(talk), NULL);
    talk->conversation = copy;
    return original;
}

static int converse_once(lt_chat_session *talk, lt_string message, lt_turn *turn) {
    latent_conversation *original = turn->replaces_last ? branch_off(talk) : NULL;
    if (turn->replaces_last && !original)
        return -ENOMEM;
    lt_answer answer = {0};
    size_t length = latent_conversation_length(talk->conversation);
    int result = ask(talk, message.data, message.size, &answer);
    turn->answered = result == 0 && (answer.size > 0 || talk->settings.question);
    if (!turn->answered)
        latent_conversation_truncate(talk->conversation, length, NULL);
    if (original && !turn->answered) {
        latent_conversation_free(talk->conversation);
        talk->conversation = original;
    } else {
        latent_conversation_free(original);
    }
    return result;
}

/* --save's file stays locked meanwhile, so that chats that share it take turns. */
int lt_session_take_turn(lt_chat_session *talk, lt_string message, lt_turn *turn) {
    const lt_chat_settings *settings = &talk->settings;
    lt_chat_file file;
    int result = settings->save ? lt_chat_file_open(&talk->files, settings->save, &file) : 0;
    bool is_open = settings->save && result == 0;
    turn->unsaved = result < 0;
    if (turn->unsaved && (settings->question || result == -EINTR))
        return 0;
    result =
        is_open && file.changed_elsewhere && talk->follows_file && !turn->replaces_last ? catch_up(talk, &file) : 0;
    if (result == 0)
        result = converse_once(talk, message, turn);
    if (turn->answered && is_open)
        turn->unsaved = save_turn(talk, &file) < 0;
    if (is_open)
        lt_chat_file_close(&file);
    talk->follows_file &= !turn->unsaved;
    return result;
}

/* Shows where the conversation left off. */
static void recall(const lt_chat_session *talk) {
    size_t length = latent_conversation_length(talk->conversation), size = 0;
    lt_answer_note("Loaded %zu message%s.", length, length == 1 ? "" : "s");
    if (length <= lt_session_opening_length(talk))
        return;
    const char *last = latent_conversation_message(talk->conversation, length - 1, NULL, &size);
    lt_text_view view = lt_text_view_open(stderr, LT_LOOK_STYLED, talk->settings.plain);
    lt_text_view_add(&view, (lt_string){last, size});
    lt_text_view_end(&view);
    fputc('\n', stderr);
}

int lt_session_load(lt_chat_session *talk, const char *path) {
    latent_conversation *loaded;
    int result = lt_chat_load(&talk->files, path, &loaded);
    if (result < 0)
        return result;
    latent_conversation_free(talk->conversation);
    talk->conversation = loaded;
    talk->follows_file = false;
    if (!talk->settings.question)
        recall(talk);
    return 0;
}

int lt_session_save(lt_chat_session *talk, const char *path) {
    lt_chat_file file;
    int result = lt_chat_file_open(&talk->files, path, &file);
    if (result < 0)
        return result;
    if (file.changed_elsewhere)
        lt_complain("another chat has changed %s, so it is left as it is; name another file, or /load this one", path);
    result = file.changed_elsewhere ? -ESTALE : lt_chat_file_save(&file, talk->conversation);
    lt_chat_file_close(&file);
    return result;
}

int lt_session_open_files(lt_chat_session *talk) {
    const lt_chat_settings *settings = &talk->settings;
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
    return settings->load && !talk->follows_file ? lt_session_load(talk, settings->load) : 0;
}
