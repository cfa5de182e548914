#include "hub/models.h"

#include "base/integer.h"
#include "hub/download.h"
#include "hub/hf_cache.h"
#include "hub/pull.h"
#include "hub/record.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MIN_COMMIT_DIGITS = 7 };

int lt_user_models(lt_path *models, lt_error *error) {
    int result = lt_user_path("XDG_CACHE_HOME", ".cache", "models", models->text);
    if (result == -ENOENT)
        return lt_fail(error, result, "neither XDG_CACHE_HOME nor HOME is set, so there is no place for models");
    return result < 0 ? lt_fail(error, result, "the path of the models' folder is too long") : 0;
}

/* Release 0.1.0 pulled only main. */
static const char *revision_of(const json_t *record) {
    return lt_record_text(record, "revision")[0] ? lt_record_text(record, "revision") : "main";
}

typedef struct survey {
    bool is_usable, is_modified;
    int64_t bytes;
} survey;

/* Compares the files with the record, without reading them. To delete an optional file is an edit like any other. */
static survey survey_folder(const char *folder, json_t *record) {
    survey found = {.is_usable = lt_record_is_complete(record)};
    const char *name;
    json_t *entry;
    json_object_foreach(json_object_get(record, "files"), name, entry) {
        struct stat facts;
        if (stat(lt_path_in(folder, name).text, &facts) < 0) {
            found.is_usable &= !strcmp(name, "generation_config.json") || !strcmp(name, "special_tokens_map.json");
            found.is_modified = true;
            continue;
        }
        found.bytes += facts.st_size;
        found.is_modified |= json_object_get(entry, "mtime_ns") ? !lt_record_entry_is_fresh(entry, &facts)
                                                                : facts.st_size != lt_record_entry_size(entry);
    }
    return found;
}

/* ---- Listing ---- */

static void list_model(const char *models, const char *repo, json_t *list) {
    lt_path folder = lt_path_in(models, repo);
    json_t *record;
    lt_record_load(folder.text, &record, NULL);
    if (!record)
        return;
    survey found = survey_folder(folder.text, record);
    const char *state = !found.is_usable ? "incomplete" : found.is_modified ? "modified" : "complete";
    json_array_append_new(list, json_pack("{s:s, s:s, s:s, s:I, s:s, s:o?}", "name", repo, "revision",
                                          revision_of(record), "commit", lt_record_text(record, "commit"), "bytes",
                                          (json_int_t)found.bytes, "state", state, "folder", json_string(folder.text)));
    json_decref(record);
}

/* `owner` is NULL at the top. */
static void list_folder(const char *models, const char *owner, json_t *list) {
    struct dirent **entries = NULL;
    int count = scandir(owner ? lt_path_in(models, owner).text : models, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (!owner && name[0] != '.')
            list_folder(models, name, list);
        else if (owner && lt_hub_is_repo(lt_path_in(owner, name).text))
            list_model(models, lt_path_in(owner, name).text, list);
        free(entries[i]);
    }
    free((void *)entries);
}

void lt_models_list(const char *models, json_t *list) {
    list_folder(models, NULL, list);
}

/* ---- Finding ---- */

static bool is_at_revision(const json_t *record, const char *revision) {
    return !revision || !strcmp(revision, revision_of(record)) ||
           (strlen(revision) >= MIN_COMMIT_DIGITS &&
            !strncmp(revision, lt_record_text(record, "commit"), strlen(revision)));
}

/* A folder without a record was put there by hand, and its revision is unknown. */
static bool is_usable(lt_hub *hub, const char *folder, const char *revision) {
    json_t *record = NULL;
    if (lt_pull_finish(hub, folder, NULL) < 0 || lt_record_load(folder, &record, NULL) < 0)
        return false;
    bool usable = record ? is_at_revision(record, revision) && survey_folder(folder, record).is_usable
                         : !revision && lt_path_exists(lt_path_in(folder, "config.json").text);
    json_decref(record);
    return usable;
}

/* -ENODATA if `model` is the name of a repository that has not been pulled. */
static int find_here(lt_hub *hub, const char *model, const char *revision, lt_path *folder, lt_error *error) {
    struct stat facts;
    *folder = lt_path_format("%s", model);
    if (stat(model, &facts) == 0) {
        if (!S_ISDIR(facts.st_mode))
            return lt_fail(error, -ENOTDIR, "%s is a file, but a model is a folder with config.json and safetensors",
                           model);
        return revision ? lt_fail(error, -EINVAL, "%s is a folder, which has no revisions", model) : 0;
    }
    if (!lt_hub_is_repo(model))
        return lt_fail(error, -ENOENT, "'%s' is neither a folder nor a repository name of the form OWNER/NAME", model);
    lt_path own;
    const char *places[] = {lt_user_models(&own, NULL) == 0 ? own.text : NULL, LT_SYSTEM_MODELS};
    for (size_t i = 0; i < LT_COUNT(places); i++)
        if (places[i] && (*folder = lt_path_in(places[i], model), is_usable(hub, folder->text, revision)))
            return 0;
    return -ENODATA;
}

/* A folder that only lacks files gets them from its own commit, and an interrupted pull goes on with its revision. */
static int pull_for_use(lt_hub *hub, const char *repo, const char *revision, lt_path *folder, lt_error *error) {
    json_t *record;
    int result = lt_record_load(folder->text, &record, error);
    if (result < 0)
        return result;
    bool stays = record && is_at_revision(record, revision), is_repair = stays && lt_record_is_complete(record);
    revision = stays ? revision_of(record) : revision;
    lt_path snapshot;
    bool has_snapshot = !is_repair && lt_hf_cache_find_snapshot(repo, revision, &snapshot);
    int64_t retry_seconds = hub->retry_seconds;
    hub->retry_seconds = has_snapshot ? 0 : retry_seconds;
    lt_hub_listing listing;
    result = lt_hub_list(hub, repo, is_repair ? lt_record_text(record, "commit") : revision, &listing, error);
    hub->retry_seconds = retry_seconds;
    listing.revision = is_repair ? revision : listing.revision;
    if (result == 0) {
        result = lt_pull(hub, &listing, folder->text, LT_KEEP_WEIGHTS, error);
    } else if (has_snapshot) {
        lt_hub_note(hub, "%s; using %s", error->message, snapshot.text);
        *folder = snapshot;
        result = 0;
    }
    free(listing.files);
    json_decref(record);
    return result;
}

int lt_models_obtain(lt_hub *hub, const char *model, const char *revision, lt_path *folder, lt_error *error) {
    int result = find_here(hub, model, revision, folder, error);
    if (result != -ENODATA)
        return result;
    lt_path own;
    if ((result = lt_user_models(&own, error)) < 0)
        return result;
    *folder = lt_path_in(own.text, model);
    result = pull_for_use(hub, model, revision, folder, error);
    return result < 0 ? lt_fail(error, result, "cannot pull %s: %s", model, error->message) : 0;
}

/* ---- Previews ---- */

static const char *const preview_names[] = {"config.json", "hf_quant_config.json"};
#define PREVIEW_PART "part"

static int download_preview(lt_hub *hub, const lt_hub_listing *listing, lt_model_preview *preview, lt_error *error) {
    const char *scratch = getenv("TMPDIR");
    preview->folder = lt_path_in(scratch && scratch[0] ? scratch : "/tmp", "latent-XXXXXX");
    char *folder = preview->folder.text;
    if (!(preview->is_temporary = mkdtemp(folder)))
        return lt_fail(error, -EIO, "cannot create %s: %s", folder, strerror(errno));
    int result = 0;
    for (size_t i = 0; i < LT_COUNT(preview_names) && result == 0; i++) {
        const lt_hub_file *file = lt_hub_find(listing, preview_names[i]);
        if (file)
            result = lt_download(hub, listing, file, lt_path_in(folder, PREVIEW_PART).text,
                                 lt_path_in(folder, file->name).text, &(lt_download_progress){0}, error);
    }
    return result;
}

int lt_model_preview_open(lt_hub *hub, const char *model, const char *revision, lt_model_preview *preview,
                          lt_error *error) {
    preview->is_temporary = false;
    int result = find_here(hub, model, revision, &preview->folder, error);
    if (result != -ENODATA)
        return result;
    lt_hub_listing listing;
    result = lt_hub_list(hub, model, revision, &listing, error);
    if (result == 0)
        result = download_preview(hub, &listing, preview, error);
    free(listing.files);
    return result < 0 ? lt_fail(error, result, "%s is not a folder, and as a repository: %s", model, error->message)
                      : 0;
}

void lt_model_preview_close(lt_model_preview *preview) {
    if (!preview->is_temporary)
        return;
    for (size_t i = 0; i < LT_COUNT(preview_names); i++)
        unlink(lt_path_in(preview->folder.text, preview_names[i]).text);
    unlink(lt_path_in(preview->folder.text, PREVIEW_PART).text);
    rmdir(preview->folder.text);
}
