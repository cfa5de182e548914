#include "base/paths.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

int lt_user_path(const char *variable, const char *fallback, const char *name, char path[PATH_MAX]) {
    const char *base = getenv(variable), *home = getenv("HOME");
    int length;
    if (base && base[0] == '/')
        length = snprintf(path, PATH_MAX, "%s/latent/%s", base, name);
    else if (home && home[0])
        length = snprintf(path, PATH_MAX, "%s/%s/latent/%s", home, fallback, name);
    else
        return -ENOENT;
    return length < PATH_MAX ? 0 : -ENAMETOOLONG;
}

int lt_make_folders(const char *folder, mode_t mode) {
    char path[PATH_MAX];
    for (size_t end = 1; end <= strlen(folder); end++) {
        if (folder[end] != '/' && folder[end] != '\0')
            continue;
        snprintf(path, sizeof path, "%.*s", (int)end, folder);
        if (mkdir(path, mode) < 0 && errno != EEXIST)
            return -errno;
    }
    return 0;
}
