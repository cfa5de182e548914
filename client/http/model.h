/* What the gateway knows of the daemon's model: a name for it, and its tokens' texts. */
#pragma once

#include "client/http/api.h"

#include <pthread.h>

/* The folder's name, or OWNER/NAME for a snapshot in the hub's cache. */
void lt_model_name(const char *folder, char name[LT_MODEL_NAME_BYTES]);

/* A vocabulary lasts while the cache or any request holds it, since the daemon may restart with another model. */
typedef struct lt_shared_vocabulary {
    latent_vocabulary *tokens;
    char *model; /* what tells this model from another */
    _Atomic size_t holders;
} lt_shared_vocabulary;

typedef struct lt_vocabulary_cache {
    pthread_mutex_t lock;
    lt_shared_vocabulary *latest;
} lt_vocabulary_cache;

/* Fetches it through `client` unless the cache has it. NULL on failure. */
lt_shared_vocabulary *lt_vocabulary_hold(lt_vocabulary_cache *cache, latent_client *client, const latent_status *status,
                                         lt_http_error *error);

/* Accepts NULL. */
void lt_vocabulary_drop(lt_shared_vocabulary *vocabulary);
