#include "client/cli/chat_file.h"

#include "client/common/terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Twice what a request can carry. */
enum { MAX_FILE_BYTES = 64 << 20 };

static int expand(const char *path, const char *suffix, char full[PATH_MAX]) {
    const char *home = strncmp(path, "~/", 2) == 0 ? getenv("HOME") : NULL;
    int size = snprintf(full, PATH_MAX, "%s%s%s", home ? home : "", home ? path + 1 : path, suffix);
    return size < PATH_MAX ? 0 : -ENAMETOOLONG;
}

static int replace_file(const char *path, const void *bytes, size_t size) {
    char named[PATH_MAX], resolved[PATH_MAX], draft[PATH_MAX];
    if (expand(path, "", named) < 0)
        return -ENAMETOOLONG;
    const char *target = realpath(named, resolved) ? resolved : named; /* or a link would be replaced */
    if (expand(target, ".XXXXXX", draft) < 0)
        return -ENAMETOOLONG;
    struct stat old;
    if (stat(target, &old) == 0 && !S_ISREG(old.st_mode))
        return S_ISDIR(old.st_mode) ? -EISDIR : -ENOTSUP;
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return -errno;
    ssize_t written = write(fd, bytes, size);
    int result = written < 0 ? -errno : (size_t)written < size ? -ENOSPC : fsync(fd) < 0 ? -errno : 0;
    close(fd);
    if (result == 0 && rename(draft, target) < 0)
        result = -errno;
    if (result < 0)
        unlink(draft);
    return result;
}

int lt_chat_save(const latent_conversation *conversation, const char *path) {
    void *bytes = NULL;
    size_t size;
    int result = latent_conversation_save(conversation, &bytes, &size, NULL);
    if (result == 0)
        result = replace_file(path, bytes, size);
    if (result < 0)
        lt_complain("cannot save the chat to %s: %s", path, strerror(-result));
    free(bytes);
    return result;
}

/* `bytes` has room for more than MAX_FILE_BYTES. */
static int read_file(const char *path, char *bytes, size_t *size) {
    char full[PATH_MAX];
    if (expand(path, "", full) < 0)
        return -ENAMETOOLONG;
    FILE *file = fopen(full, "rbe");
    if (!file)
        return -errno;
    *size = fread(bytes, 1, MAX_FILE_BYTES + 1, file);
    int result = ferror(file) ? -errno : *size > MAX_FILE_BYTES ? -EFBIG : 0;
    fclose(file);
    return result;
}

int lt_chat_load(latent_client *client, const char *path, latent_conversation **conversation) {
    char *bytes = malloc(MAX_FILE_BYTES + 1);
    size_t size = 0;
    latent_error error;
    int result = bytes ? read_file(path, bytes, &size) : -ENOMEM;
    if (result < 0)
        lt_complain("cannot read %s: %s", path, strerror(-result));
    else if ((result = latent_conversation_load(client, bytes, size, conversation, &error)) < 0)
        lt_complain("cannot load %s: %s", path, error.message);
    free(bytes);
    return result;
}
