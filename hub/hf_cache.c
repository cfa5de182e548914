#include "hub/hf_cache.h"

#include "base/file.h"
#include "base/integer.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_REF_BYTES = 1024 };

/* CACHE/models--OWNER--NAME, or empty if no variable names the cache. */
static lt_path repository_folder(const char *repo) {
    static const char *const places[][2] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
        {"HOME", "/.cache/huggingface/hub"},
    };
    int owner = (int)strcspn(repo, "/");
    for (size_t i = 0; i < LT_COUNT(places); i++) {
        const char *base = getenv(places[i][0]);
        if (base && base[0])
            return lt_path_format("%s%s/models--%.*s--%s", lt_path_expand(base).text, places[i][1], owner, repo,
                                  repo + owner + 1);
    }
    return (lt_path){""};
}

static bool has_size(const char *path, int64_t size_bytes) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_size == size_bytes;
}

bool lt_hf_cache_find(const lt_hub_listing *listing, const lt_hub_file *file, lt_path *path) {
    lt_path folder = repository_folder(listing->repo);
    if (!folder.text[0] || !file->digest[0])
        return false;
    *path = lt_path_format("%s/blobs/%s", folder.text, file->digest);
    if (has_size(path->text, file->size_bytes))
        return true;
    /* On a file system without links, the snapshots hold the files themselves. */
    *path = lt_path_format("%s/snapshots/%s/%s", folder.text, listing->commit, file->name);
    return has_size(path->text, file->size_bytes);
}

static bool holds(const lt_path *folder, const char *name) {
    return access(lt_path_in(folder->text, name).text, R_OK) == 0;
}

bool lt_hf_cache_find_snapshot(const char *repo, const char *revision, lt_path *folder) {
    lt_path root = repository_folder(repo);
    if (!root.text[0])
        return false;
    revision = revision ? revision : "main";
    char *commit;
    size_t size;
    lt_file_read(lt_path_format("%s/refs/%s", root.text, revision).text, MAX_REF_BYTES, &commit, &size, NULL);
    *folder = lt_path_format("%s/snapshots/%s", root.text, lt_hub_is_digest(commit) ? commit : revision);
    free(commit);
    return holds(folder, "config.json") &&
           (holds(folder, "model.safetensors") || holds(folder, "model.safetensors.index.json"));
}
