/* The chat that `latent chat` and `latent run` share. */
#pragma once

#include "client/common/arguments.h"

#include <latent/client.h>

enum { LT_CHAT_OPTION_COUNT = 13 };

/* A negative number leaves the choice to the daemon. */
typedef struct lt_chat_settings {
    const char *system;
    const char *load, *save; /* files; the latter is written after every answer */
    bool think, no_history, plain;
    bool refuses_thinking; /* after /think off, which overrides the daemon's default */
    bool follows_restarts; /* whether another daemon may take the place of this one */
    int64_t max_tokens, top_k, seed;
    double temperature, top_p, min_p, repetition_penalty;

    char *question; /* for a single answer; NULL for a conversation */
    size_t question_size;
} lt_chat_settings;

/* Sets the defaults, and fills the table of options that change them. */
void lt_chat_options(lt_chat_settings *settings, lt_cli_option options[LT_CHAT_OPTION_COUNT + 1]);

/* Sets the question from `text`, which may be NULL, and from piped input; the caller frees it. Returns LT_CLI_GO_ON,
 * or the exit status after a complaint. */
int lt_chat_read_question(lt_chat_settings *settings, const char *text);

/* Chats with a daemon that is ready. Returns the exit status. */
int lt_cli_chat(latent_client *client, const lt_chat_settings *settings);
