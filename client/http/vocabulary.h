/* The texts of a model's tokens, fetched from its daemon once and shared by all requests. */
#pragma once

#include "client/http/api.h"

#include <pthread.h>

/* A vocabulary lasts while the cache or any request holds it, since the daemon may restart with another model. */
typedef struct lt_shared_vocabulary {
    latent_vocabulary *tokens;
    char *model; /* the model's folder and sizes, which identify it */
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
