#include "base/paths.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

lt_path lt_path_format(const char *format, ...) {
    lt_path path;
    va_list args;
    va_start(args, format);
    vsnprintf(path.text, sizeof path.text, format, args);
    va_end(args);
    return path;
}

lt_path lt_path_in(const char *folder, const char *name) {
    return lt_path_format("%s/%s", folder, name);
}

lt_path lt_path_expand(const char *path) {
    const char *home = strncmp(path, "~/", 2) == 0 ? getenv("HOME") : NULL;
    return home ? lt_path_in(home, path + 2) : lt_path_format("%s", path);
}

bool lt_path_exists(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0;
}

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
