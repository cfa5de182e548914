/* A request in JSON, with OpenAI's keys and ours, as a libclient request. Shapes and types are checked here; the ranges
 * that depend on the model are the daemon's to check. */
#pragma once

#include "client/lib/request_keys.h"

#include <latent/client.h>

/* Applies the settings that concern the daemon, and the chat. Returns -EINVAL
 * or -ENOTSUP, with a message that starts with the key at fault, or -ENOMEM. */
int lt_request_json_fill(latent_request *request, const lt_request_keys *keys, lt_error *error);

/* The same, for a caller that gives one reply without the prompt's text: it refuses `n`, `best_of` and `echo`. */
int lt_request_json_fill_one(latent_request *request, const lt_request_keys *keys, lt_error *error);

/* Applies the settings alone, for a caller that sets the chat itself. */
int lt_request_json_apply(latent_request *request, const lt_request_keys *keys, lt_error *error);

/* Sets the messages, the tools and all else that a chat has. */
void lt_request_set_chat(latent_request *request, const lt_chat *chat);

/* Reads a list of token ids. Free *ids whatever the result. */
int lt_json_read_ids(const char *key, const json_t *value, int32_t **ids, size_t *count, lt_error *error);
