#include "client/http/models.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static lt_http_model *find_exactly(const lt_http_models *models, const char *name) {
    for (lt_http_model *model = models->items; model < models->items + models->count; model++)
        if (name && model->name ? !strcmp(name, model->name) : name == model->name)
            return model;
    return NULL;
}

int lt_http_models_add(lt_http_models *models, const char *name, const char *socket_path, lt_error *error) {
    if (name && strlen(name) + 1 >= LT_MODEL_NAME_BYTES) /* a longer name in a request is cut to one byte more */
        return lt_fail(error, -EINVAL, "a model's name may have %d bytes at most", LT_MODEL_NAME_BYTES - 2);
    if (models->count > 0 && find_exactly(models, name))
        return lt_fail(error, -EINVAL, "--models names %s twice", name ? name : "*");
    lt_http_model *items = reallocarray(models->items, models->count + 1, sizeof *items);
    if (!items)
        return lt_fail(error, -ENOMEM, "out of memory");
    models->items = items;
    items[models->count++] = (lt_http_model){name, socket_path, {.lock = PTHREAD_MUTEX_INITIALIZER}};
    return 0;
}

int lt_http_models_parse(lt_http_models *models, const char *list, lt_error *error) {
    char *rest = models->strings = strdup(list);
    int status = rest ? 0 : lt_fail(error, -ENOMEM, "out of memory");
    while (rest && status == 0) {
        char *path = strsep(&rest, ",");
        path += strspn(path, " ");
        const char *name = strsep(&path, "=");
        if (!*name || !path || !*path)
            return lt_fail(error, -EINVAL, "--models takes NAME=SOCKET,... and not '%.200s'", list);
        status = lt_http_models_add(models, strcmp(name, "*") != 0 ? name : NULL, path, error);
    }
    return status;
}

void lt_http_models_release(lt_http_models *models) {
    for (size_t i = 0; i < models->count; i++)
        lt_vocabulary_drop(models->items[i].vocabularies.latest);
    free(models->items);
    free(models->strings);
}

lt_http_model *lt_http_models_find(const lt_http_models *models, const char *asked, lt_http_error *error) {
    if (!*asked)
        return models->items;
    lt_http_model *found = find_exactly(models, asked);
    if (found || (found = find_exactly(models, NULL)))
        return found;
    lt_buffer names = {0};
    for (size_t i = 0; i < models->count; i++)
        lt_buffer_print(&names, "%s'%s'", i ? " or " : "", models->items[i].name);
    lt_http_fail(error, 404, "model_not_found", "the model here is %.*s, not '%.100s'", (int)names.size,
                 lt_buffer_view(&names).data, asked);
    lt_buffer_release(&names);
    return NULL;
}

bool lt_http_model_is_alias(const lt_http_models *models, const lt_http_model *model) {
    const lt_http_model *first = models->items;
    while (strcmp(first->socket_path, model->socket_path) != 0)
        first++;
    return first != model;
}

static void name_folder(const char *folder, char name[LT_MODEL_NAME_BYTES]) {
    const char *repository = strstr(folder, "models--");
    char owner[100], model[100];
    if (repository && sscanf(repository, "models--%99[^/]", owner) == 1 && strstr(owner, "--")) {
        char *dashes = strstr(owner, "--");
        snprintf(model, sizeof model, "%s", dashes + 2);
        *dashes = '\0';
        snprintf(name, LT_MODEL_NAME_BYTES, "%s/%s", owner, model);
        return;
    }
    const char *end = folder + strlen(folder);
    while (end > folder + 1 && end[-1] == '/')
        end--;
    const char *slash = memrchr(folder, '/', (size_t)(end - folder)), *start = slash ? slash + 1 : folder;
    snprintf(name, LT_MODEL_NAME_BYTES, "%.*s", (int)(end - start), start);
}

void lt_http_model_name(const lt_http_model *model, const latent_status *status, char name[LT_MODEL_NAME_BYTES]) {
    if (model->name)
        snprintf(name, LT_MODEL_NAME_BYTES, "%s", model->name);
    else
        name_folder(status->model, name);
}
