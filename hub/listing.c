#include "hub/listing.h"

#include "base/buffer.h"
#include "base/model_files.h"
#include "base/paths.h"

#include <curl/curl.h>
#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

enum { MAX_NAME_BYTES = 200, MAX_PAGES = 1000, MAX_PAGE_BYTES = 64 << 20 };
static const int64_t max_file_bytes = INT64_C(1) << 44;

/* The length of the leading plain name: one that needs no escaping and is neither hidden, "." nor "..". */
static size_t plain_length(const char *text) {
    size_t length = strspn(text, PLAIN_CHARACTERS);
    return text[0] == '.' || length > MAX_NAME_BYTES ? 0 : length;
}

static bool is_plain(const char *text) {
    return text[0] && text[plain_length(text)] == '\0';
}

bool lt_hub_is_digest(const char *text) {
    size_t digits = text ? strspn(text, "0123456789abcdef") : 0;
    return (digits == 40 || digits == 64) && text[digits] == '\0';
}

bool lt_hub_is_repo(const char *repo) {
    size_t owner = plain_length(repo);
    return owner && repo[owner] == '/' && is_plain(repo + owner + 1);
}

bool lt_hub_is_revision(const char *revision) {
    size_t length = strspn(revision, PLAIN_CHARACTERS "/+=,@#");
    return length > 0 && length <= MAX_NAME_BYTES && !revision[length] && revision[0] != '.' && !strstr(revision, "..");
}

bool lt_hub_is_wanted(const char *name) {
    return is_plain(name) && lt_is_model_file(name);
}

static int append_to_page(void *context, const char *bytes, size_t size) {
    lt_buffer *page = context;
    return page->size > MAX_PAGE_BYTES ? -EFBIG : lt_buffer_append(page, (lt_string){bytes, size});
}

static int get_json(lt_hub *hub, const char *path, lt_hub_request *request, json_t **value, lt_error *error) {
    lt_buffer page = {0};
    lt_hub_backoff backoff = {0};
    int result;
    do {
        page.size = 0;
        *request = (lt_hub_request){.write = append_to_page, .context = &page};
        result = lt_hub_get(hub, path, request, error);
    } while (result == -EAGAIN && (result = lt_hub_await_retry(hub, &backoff, request, error)) == 0);
    request->context = NULL;
    json_error_t problem;
    if (result == 0 && !(*value = json_loadb(lt_buffer_view(&page).data, page.size, 0, &problem)))
        result = lt_fail(error, -EPROTO, "the hub's answer is not JSON: %s", problem.text);
    lt_buffer_release(&page);
    return result;
}

static int find_commit(lt_hub *hub, lt_hub_listing *listing, lt_error *error) {
    char *revision = curl_easy_escape(NULL, listing->revision, 0);
    if (!revision)
        return lt_fail(error, -ENOMEM, "out of memory");
    lt_path path = lt_path_format("api/models/%s/revision/%s", listing->repo, revision);
    curl_free(revision);
    lt_hub_request request;
    json_t *model = NULL;
    int result = get_json(hub, path.text, &request, &model, error);
    if (result < 0)
        return result;
    const char *commit = json_string_value(json_object_get(model, "sha"));
    if (lt_hub_is_digest(commit))
        snprintf(listing->commit, sizeof listing->commit, "%s", commit);
    else
        result = lt_fail(error, -EPROTO, "the hub's answer names no commit");
    json_decref(model);
    return result;
}

const lt_hub_file *lt_hub_find(const lt_hub_listing *listing, const char *name) {
    for (size_t i = 0; i < listing->count; i++)
        if (!strcmp(listing->files[i].name, name))
            return &listing->files[i];
    return NULL;
}

const char *lt_hub_version(const lt_hub_listing *listing, const lt_hub_file *file) {
    return file->digest[0] ? file->digest : listing->commit;
}

static int add_entry(lt_hub_listing *listing, const json_t *entry, lt_error *error) {
    const char *name = json_string_value(json_object_get(entry, "path"));
    const char *type = json_string_value(json_object_get(entry, "type"));
    if (!name || !type || strcmp(type, "file") != 0 || !lt_hub_is_wanted(name) || lt_hub_find(listing, name))
        return 0;
    const json_t *size = json_object_get(entry, "size"), *large = json_object_get(entry, "lfs");
    if (!json_is_integer(size) || json_integer_value(size) < 0 || json_integer_value(size) > max_file_bytes)
        return lt_fail(error, -EPROTO, "the hub gives no usable size for %s", name);
    lt_hub_file *files = reallocarray(listing->files, listing->count + 1, sizeof *files);
    if (!files)
        return lt_fail(error, -ENOMEM, "out of memory");
    listing->files = files;
    lt_hub_file *file = &files[listing->count++];
    const char *digest = json_string_value(json_object_get(json_is_object(large) ? large : entry, "oid"));
    file->size_bytes = json_integer_value(size);
    snprintf(file->name, sizeof file->name, "%s", name);
    snprintf(file->digest, sizeof file->digest, "%s", lt_hub_is_digest(digest) ? digest : "");
    return 0;
}

static int list_files(lt_hub *hub, lt_hub_listing *listing, lt_error *error) {
    lt_hub_request request = {0};
    for (int page = 0; page < MAX_PAGES; page++) {
        lt_path path = lt_path_format("api/models/%s/tree/%s%s", listing->repo, listing->commit, request.next_query);
        json_t *entries = NULL;
        int result = get_json(hub, path.text, &request, &entries, error);
        if (result == 0 && !json_is_array(entries))
            result = lt_fail(error, -EPROTO, "the hub's answer is not a list of files");
        for (size_t i = 0; result == 0 && i < json_array_size(entries); i++)
            result = add_entry(listing, json_array_get(entries, i), error);
        json_decref(entries);
        if (result < 0 || !request.next_query[0])
            return result;
    }
    return lt_fail(error, -EPROTO, "the hub's list of files does not end");
}

int lt_hub_list(lt_hub *hub, const char *repo, const char *revision, lt_hub_listing *listing, lt_error *error) {
    *listing = (lt_hub_listing){.repo = repo, .revision = revision ? revision : "main"};
    int result = find_commit(hub, listing, error);
    if (result == 0)
        result = list_files(hub, listing, error);
    if (result == 0 && !lt_hub_find(listing, "config.json"))
        return lt_fail(error, -ENOENT, "it has no config.json, so it is not a model in Hugging Face's layout");
    return result;
}
