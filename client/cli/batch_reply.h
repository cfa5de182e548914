/* Gathers a request's events into its line of `latent batch` output. */
#pragma once

#include "client/lib/request_keys.h"

#include <latent/client.h>

typedef struct lt_batch_reply lt_batch_reply;

/* `id` may be NULL, and `keys` say which log-probabilities are due. NULL if out of memory. */
lt_batch_reply *lt_batch_reply_new(json_t *id, const lt_request_keys *keys);
void lt_batch_reply_free(lt_batch_reply *reply);

void lt_batch_reply_add(lt_batch_reply *reply, const latent_event *event);

/* These return the line with its line feed, for the caller to free, or NULL if memory ran out. */
char *lt_batch_reply_success(lt_batch_reply *reply, const latent_event *finish);
char *lt_batch_reply_failure(const lt_batch_reply *reply, const char *code, const char *message);
