#include "client/cli/chat_file.h"

#include "base/paths.h"
#include "client/cli/signals.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <xxhash.h>

/* Twice what a request can carry. */
enum { MAX_FILE_BYTES = 64 << 20 };
enum { LOCK_RETRY_MS = 20, QUIET_LOCK_RETRIES = 50 };

static json_int_t hash_of(const void *bytes, size_t size) {
    return (json_int_t)XXH3_64bits(bytes, size);
}

static void remember(lt_chat_files *files, const char *real_path, json_int_t hash) {
    json_object_set_new_nocheck(files->hashes, real_path, json_integer(hash));
}

/* -ENODATA if the file is empty. */
static int read_chat(latent_client *client, const char *path, latent_conversation **conversation, json_int_t *hash,
                     lt_error *error) {
    char *bytes;
    size_t size;
    int result = lt_file_read(path, MAX_FILE_BYTES, &bytes, &size, error);
    if (result < 0)
        return result;
    *hash = hash_of(bytes, size);
    latent_error fault;
    if ((result = latent_conversation_load(client, bytes, size, conversation, &fault)) < 0)
        result = lt_fail(error, size ? result : -ENODATA, "%s: %s", path, fault.message);
    free(bytes);
    return result;
}

int lt_chat_load(lt_chat_files *files, const char *path, latent_conversation **conversation) {
    lt_path full = lt_path_expand(path);
    char real_path[PATH_MAX];
    json_int_t hash = 0;
    lt_error error;
    int result = read_chat(files->client, full.text, conversation, &hash, &error);
    if (result < 0)
        lt_complain("cannot load the chat: %s", error.message);
    else if (realpath(full.text, real_path))
        remember(files, real_path, hash);
    return result;
}

/* It polls, since a blocking lock would not notice a Ctrl-C that the chat has diverted. */
static int wait_for_lock(lt_file_lock *lock, const char *path, lt_error *error) {
    for (int retries = 0;; retries++) {
        int result = lt_file_lock_take(lock, path, false, error);
        if (result != -EWOULDBLOCK)
            return result;
        if (retries == QUIET_LOCK_RETRIES)
            lt_complain("waiting for another chat's turn in %s", path);
        if (poll(&(struct pollfd){lt_signals_fd(), POLLIN, 0}, 1, LOCK_RETRY_MS) > 0 && lt_signals_take() == SIGINT)
            return lt_fail(error, -EINTR, "another chat is using %s", path);
    }
}

static int examine(lt_chat_file *file, lt_error *error) {
    if (!realpath(file->lock.path, file->real_path))
        return lt_fail(error, -EIO, "%s: %s", file->lock.path, strerror(errno));
    int result = read_chat(file->files->client, file->lock.path, &file->conversation, &file->hash, error);
    if (result < 0 && result != -ENODATA)
        return lt_fail(error, result, "%s, so it is left as it is", error->message);
    const json_t *seen = json_object_get(file->files->hashes, file->real_path);
    file->changed_elsewhere = file->conversation && seen && json_integer_value(seen) != file->hash;
    return 0;
}

int lt_chat_file_open(lt_chat_files *files, const char *path, lt_chat_file *file) {
    *file = (lt_chat_file){.files = files};
    lt_error error;
    int result = wait_for_lock(&file->lock, lt_path_expand(path).text, &error);
    if (result == 0 && (result = examine(file, &error)) < 0)
        lt_chat_file_close(file);
    if (result < 0)
        lt_complain("cannot save the chat: %s", error.message);
    return result;
}

void lt_chat_file_close(lt_chat_file *file) {
    latent_conversation_free(file->conversation);
    lt_file_lock_release(&file->lock);
}

bool lt_chat_file_is_at(const lt_chat_file *file, const char *path) {
    char real_path[PATH_MAX];
    return realpath(lt_path_expand(path).text, real_path) && strcmp(real_path, file->real_path) == 0;
}

void lt_chat_file_acknowledge(lt_chat_file *file) {
    remember(file->files, file->real_path, file->hash);
    file->changed_elsewhere = false;
}

int lt_chat_file_save(lt_chat_file *file, const latent_conversation *conversation) {
    void *bytes = NULL;
    size_t size;
    lt_error error;
    int result = latent_conversation_save(conversation, &bytes, &size, NULL) < 0
                     ? lt_fail(&error, -ENOMEM, "out of memory")
                     : lt_file_replace(file->lock.path, (lt_string){bytes, size}, LT_FILE_PRIVATE, &error);
    if (result < 0)
        lt_complain("cannot save the chat: %s", error.message);
    else
        remember(file->files, file->real_path, hash_of(bytes, size));
    free(bytes);
    return result;
}

/* It differs from a saved chat's hash, so that an export never replaces one. */
static json_int_t export_hash(lt_string text) {
    return ~hash_of(text.data, text.size);
}

static int check_exportable(const lt_chat_files *files, const char *path, const char *real_path, lt_error *error) {
    char *bytes;
    size_t size = 0;
    int result = lt_file_read(real_path, MAX_FILE_BYTES, &bytes, &size, error);
    const json_t *seen = json_object_get(files->hashes, real_path);
    if (result == 0 && size > 0 && json_integer_value(seen) != export_hash((lt_string){bytes, size}))
        result = lt_fail(error, -EEXIST, "%s exists, and is left as it is; name a new file", path);
    free(bytes);
    return result;
}

int lt_chat_write_export(lt_chat_files *files, const char *path, lt_string text) {
    lt_file_lock lock;
    lt_error error;
    char real_path[PATH_MAX];
    int result = wait_for_lock(&lock, lt_path_expand(path).text, &error);
    if (result == 0) {
        result = realpath(lock.path, real_path) ? check_exportable(files, path, real_path, &error)
                                                : lt_fail(&error, -EIO, "%s: %s", path, strerror(errno));
        if (result == 0 && (result = lt_file_replace(lock.path, text, LT_FILE_PRIVATE, &error)) == 0)
            remember(files, real_path, export_hash(text));
        lt_file_lock_release(&lock);
    }
    if (result < 0)
        lt_complain("cannot export the chat: %s", error.message);
    return result;
}
