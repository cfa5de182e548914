/* Models by name: a folder as it is, or OWNER/NAME, which a pull keeps in MODELS/OWNER/NAME. */
#pragma once

#include "base/paths.h"
#include "hub/http.h"

#include <jansson.h>

#define LT_SYSTEM_MODELS "/var/lib/latent/models"

/* The user's MODELS, which is $XDG_CACHE_HOME/latent/models. */
int lt_user_models(lt_path *models, lt_error *error);

/* Appends an object for each model that was pulled into `models`: `name`, `revision`, `commit`, `bytes`, `folder`, and
 * a `state` of "complete", "modified" or "incomplete". */
void lt_models_list(const char *models, json_t *list);

/* Finds a folder to load. One that was pulled before, by the user or for the system, is used as it is, without asking
 * the hub; otherwise the model is pulled. A NULL `revision` accepts any, and pulls main. */
int lt_models_obtain(lt_hub *hub, const char *model, const char *revision, lt_path *folder, lt_error *error);

/* A folder with at least a model's configuration. */
typedef struct lt_model_preview {
    lt_path folder;
    bool is_temporary;
} lt_model_preview;

/* Like lt_models_obtain, but it downloads only the configuration, into a temporary folder. Close it afterwards,
 * whatever the result. */
int lt_model_preview_open(lt_hub *hub, const char *model, const char *revision, lt_model_preview *preview,
                          lt_error *error);
void lt_model_preview_close(lt_model_preview *preview);
