/* The names that the gateway serves, and the daemon behind each. */
#pragma once

#include "client/http/vocabulary.h"

typedef struct lt_http_model {
    const char *name; /* NULL takes any name that no other has, and is served by the name of the daemon's folder */
    const char *socket_path;
    lt_vocabulary_cache vocabularies;
} lt_http_model;

typedef struct lt_http_models {
    lt_http_model *items;
    size_t count;
    char *strings;
} lt_http_models;

/* Both start from zeroes. The first borrows its strings. The second reads NAME=SOCKET,... where the name * takes any
 * other, and fails with -EINVAL and the cause. */
int lt_http_models_add(lt_http_models *models, const char *name, const char *socket_path, lt_error *error);
int lt_http_models_parse(lt_http_models *models, const char *list, lt_error *error);

void lt_http_models_release(lt_http_models *models);

/* An empty name finds the first. NULL on failure. */
lt_http_model *lt_http_models_find(const lt_http_models *models, const char *asked, lt_http_error *error);

/* Whether an earlier name has the same daemon. */
bool lt_http_model_is_alias(const lt_http_models *models, const lt_http_model *model);

/* Its own name, or that of its daemon's folder: OWNER/NAME for a snapshot in the hub's cache. */
void lt_http_model_name(const lt_http_model *model, const latent_status *status, char name[LT_MODEL_NAME_BYTES]);
