/* The calls that send one request and wait for its end. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/client.h"
#include "client/lib/error.h"
#include "client/lib/event.h"
#include "client/lib/tokenize.h"
#include "ipc/message.h"

struct latent_vocabulary {
    Lt__Event *reply;
};

static int get_ready(latent_client *client, latent_error *error) {
    int result = lt_client_check_outside_callback(client, error);
    if (!result)
        lt_client_follow_restart(client);
    return result;
}

/* On success *reply is the final event, of the kind expected, and the caller frees it. */
static int await(latent_client *client, const lt_client_outcome *outcome, Lt__Event__KindCase expected,
                 Lt__Event **reply, latent_error *error) {
    /* A wait fails only for a signal or a lost connection, and the latter ends every call. */
    while (!outcome->done)
        latent_wait(client, -1, NULL);
    if (outcome->error.number)
        return lt_client_error_copy(error, &outcome->error);
    if (outcome->reply->kind_case != expected) {
        lt_message_free(outcome->reply);
        return lt_client_fail(error, -EPROTO, "latentd gave the wrong kind of answer");
    }
    *reply = outcome->reply;
    return 0;
}

static int round_trip(latent_client *client, Lt__Request *request, Lt__Event__KindCase expected, Lt__Event **reply,
                      latent_error *error) {
    lt_client_outcome outcome = {0};
    int result = lt_client_start(client, request, (lt_client_call){.outcome = &outcome}, error);
    return result ? result : await(client, &outcome, expected, reply, error);
}

int latent_generate(latent_client *client, const latent_request *request, latent_callback *callback, void *user,
                    latent_error *error) {
    lt_client_outcome outcome = {0};
    lt_client_call call = {.callback = callback, .user = user, .outcome = &outcome};
    Lt__Event *reply = NULL;
    int result = get_ready(client, error);
    if (!result)
        result = lt_client_generate(client, request, call, NULL, error);
    if (!result)
        result = await(client, &outcome, LT__EVENT__KIND_FINISH, &reply, error);
    lt_message_free(reply);
    return result;
}

/* A copy with a zero item after it; NULL if memory runs out. */
static void *copy_items(const void *items, size_t count, size_t item_bytes) {
    void *copy = calloc(count + 1, item_bytes);
    return copy && count > 0 ? memcpy(copy, items, count * item_bytes) : copy;
}

int latent_tokenize(latent_client *client, const latent_request *request, int32_t **tokens, size_t *count,
                    latent_error *error) {
    lt_client_outcome outcome = {0};
    Lt__Event *reply = NULL;
    int result = get_ready(client, error);
    if (result || (result = lt_client_tokenize(client, request, (lt_client_call){.outcome = &outcome}, NULL, error)) ||
        (result = await(client, &outcome, LT__EVENT__KIND_TOKENIZED, &reply, error)))
        return result;
    int32_t *copy = copy_items(reply->tokenized->ids, reply->tokenized->n_ids, sizeof *copy);
    if (copy) {
        *tokens = copy;
        *count = reply->tokenized->n_ids;
    }
    lt_message_free(reply);
    return copy ? 0 : lt_client_fail(error, -ENOMEM, "out of memory");
}

int latent_detokenize(latent_client *client, const int32_t *tokens, size_t count, char **text, size_t *size,
                      latent_error *error) {
    lt_client_outcome outcome = {0};
    lt_client_call call = {.outcome = &outcome};
    Lt__Event *reply = NULL;
    int result = get_ready(client, error);
    if (result || (result = lt_client_detokenize(client, tokens, count, call, NULL, error)) ||
        (result = await(client, &outcome, LT__EVENT__KIND_TOKENIZED, &reply, error)))
        return result;
    char *copy = copy_items(reply->tokenized->text.data, reply->tokenized->text.len, 1);
    if (copy) {
        *text = copy;
        *size = reply->tokenized->text.len;
    }
    lt_message_free(reply);
    return copy ? 0 : lt_client_fail(error, -ENOMEM, "out of memory");
}

/* Sends a request that is answered with the status. */
static int ask_for_status(latent_client *client, Lt__Request *wire, Lt__Event **reply, latent_error *error) {
    int result = get_ready(client, error);
    return result ? result : round_trip(client, wire, LT__EVENT__KIND_STATUS, reply, error);
}

int latent_get_status(latent_client *client, const latent_status **status, latent_error *error) {
    Lt__GetStatus question = LT__GET_STATUS__INIT;
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_STATUS;
    wire.status = &question;
    Lt__Event *reply = NULL;
    int result = ask_for_status(client, &wire, &reply, error);
    if (!reply)
        return result;
    lt_message_free(client->status_reply);
    client->status_reply = reply;
    client->status = lt_client_status_from_wire(reply->status);
    *status = &client->status;
    return 0;
}

static int set_asleep(latent_client *client, bool asleep, latent_error *error) {
    Lt__Sleep command = LT__SLEEP__INIT;
    command.asleep = asleep;
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_SLEEP;
    wire.sleep = &command;
    Lt__Event *reply = NULL;
    int result = ask_for_status(client, &wire, &reply, error);
    lt_message_free(reply);
    return result;
}

int latent_sleep(latent_client *client, latent_error *error) {
    return set_asleep(client, true, error);
}

int latent_wake(latent_client *client, latent_error *error) {
    return set_asleep(client, false, error);
}

int latent_get_vocabulary(latent_client *client, latent_vocabulary **vocabulary, latent_error *error) {
    Lt__GetVocabulary question = LT__GET_VOCABULARY__INIT;
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_VOCABULARY;
    wire.vocabulary = &question;
    latent_vocabulary *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return lt_client_fail(error, -ENOMEM, "out of memory");
    int result = get_ready(client, error);
    if (!result)
        result = round_trip(client, &wire, LT__EVENT__KIND_VOCABULARY, &fresh->reply, error);
    if (result)
        free(fresh);
    else
        *vocabulary = fresh;
    return result;
}

void latent_vocabulary_free(latent_vocabulary *vocabulary) {
    if (vocabulary)
        lt_message_free(vocabulary->reply);
    free(vocabulary);
}

const char *latent_vocabulary_token(const latent_vocabulary *vocabulary, int32_t token, size_t *size) {
    const Lt__Vocabulary *list = vocabulary->reply->vocabulary;
    *size = 0;
    if (token < 0 || (size_t)token >= list->n_ends)
        return "";
    size_t start = token ? list->ends[token - 1] : 0, end = list->ends[token];
    if (start >= end || end > list->text.len)
        return "";
    *size = end - start;
    return (const char *)list->text.data + start;
}
