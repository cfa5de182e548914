#include "client/http/vocabulary.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void lt_vocabulary_drop(lt_shared_vocabulary *vocabulary) {
    if (!vocabulary || --vocabulary->holders > 0)
        return;
    latent_vocabulary_free(vocabulary->tokens);
    free(vocabulary->model);
    free(vocabulary);
}

/* Takes `model`. */
static lt_shared_vocabulary *fetch(latent_client *client, char *model, lt_http_error *error) {
    lt_shared_vocabulary *fresh = calloc(1, sizeof *fresh);
    latent_error cause;
    if (fresh && latent_get_vocabulary(client, &fresh->tokens, &cause) == 0) {
        fresh->model = model;
        fresh->holders = 1;
        return fresh;
    }
    if (fresh)
        lt_http_fail_from_daemon(error, &cause);
    else
        lt_http_fail_no_memory(error);
    free(fresh);
    free(model);
    return NULL;
}

lt_shared_vocabulary *lt_vocabulary_hold(lt_vocabulary_cache *cache, latent_client *client, const latent_status *status,
                                         lt_http_error *error) {
    char *model;
    if (asprintf(&model, "%s %u %" PRIu64, status->model, status->vocab_size, status->weight_bytes) < 0) {
        lt_http_fail_no_memory(error);
        return NULL;
    }
    pthread_mutex_lock(&cache->lock);
    lt_shared_vocabulary *held = cache->latest;
    if (held && !strcmp(held->model, model)) {
        free(model);
    } else {
        lt_vocabulary_drop(held);
        held = cache->latest = fetch(client, model, error);
    }
    if (held)
        held->holders++;
    pthread_mutex_unlock(&cache->lock);
    return held;
}
