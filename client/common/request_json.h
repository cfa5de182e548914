/* A request in JSON, with OpenAI's keys and ours, as a libclient request. Shapes and types are checked here; the ranges
 * that depend on the model are the daemon's to check. */
#pragma once

#include "base/chat_json.h"

#include <latent/client.h>

/* Returns -EINVAL, with a message that starts with the key at fault, or -ENOMEM. A null stands for an absent key. */
int lt_request_json_fill(latent_request *request, json_t *object, lt_unknown_keys unknown, lt_error *error);
