/* One answer of a chat, shown as it comes: the text on standard output, the reasoning and the speed dimmed on
 * standard error. */
#pragma once

#include <latent/client.h>

typedef struct lt_answer {
    size_t size;    /* of the text shown, without the reasoning */
    bool cut_short; /* by the token limit or the context's */
    bool cancelled; /* by Ctrl-C */
    latent_usage usage;
} lt_answer;

/* `plain` is as in text_view.h. A diverted SIGINT cancels the request, which is no failure. If the daemon does not
 * react, a second one gives up with -EINTR, and the client may then only be closed. */
int lt_answer_stream(latent_client *client, const latent_request *request, bool plain, lt_answer *answer,
                     latent_error *error);

/* Prints a dimmed line on standard error. */
void lt_answer_note(const char *format, ...) __attribute__((format(printf, 1, 2)));
