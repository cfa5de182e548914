/* A chat's conversation with the daemon: its turns, and the files that it is saved in. Functions return 0, or a
 * negative errno after a complaint. */
#pragma once

#include "base/buffer.h"
#include "client/cli/chat.h"
#include "client/cli/chat_file.h"

typedef struct lt_chat_session {
    latent_client *client;
    lt_chat_settings settings; /* as /set and /think have left them */
    uint32_t max_context;
    latent_conversation *conversation;
    lt_chat_files files;
    bool follows_file; /* the conversation is that of --save's file, so it takes in the turns that others add there */

    lt_buffer attachments; /* the files that go before the next message */
    lt_buffer unanswered;  /* the last message, if it got no answer; for /retry */
    uint32_t retries;      /* of the last message; added to the seed, so that each gives another answer */
} lt_chat_session;

/* Reads --load's file, which need not exist yet if it is also --save's, and refuses a wrong --save before any turn. */
int lt_session_open_files(lt_chat_session *talk);

/* How many messages go before the first turn: the system prompt, or none. */
size_t lt_session_opening_length(const lt_chat_session *talk);

/* NULL removes the system prompt. */
int lt_session_set_system(const lt_chat_session *talk, const char *text);

typedef struct lt_turn {
    bool replaces_last; /* set by the caller: it takes the place of the user's last message and all that follows */
    bool answered;
    bool unsaved; /* --save's file could not take it */
} lt_turn;

/* Asks, shows the answer and saves. In a conversation, a message that gets no answer changes nothing. */
int lt_session_take_turn(lt_chat_session *talk, lt_string message, lt_turn *turn);

/* The index of the user's last message, or the conversation's length if there is none. */
size_t lt_session_last_question(const lt_chat_session *talk);

/* A failure leaves the conversation as it was. */
int lt_session_load(lt_chat_session *talk, const char *path);
int lt_session_save(lt_chat_session *talk, const char *path);
