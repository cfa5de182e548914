/* Paths, and where the programs keep a user's files. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

/* A path that was too long fills `text`, and the system then refuses it with ENAMETOOLONG. */
typedef struct lt_path {
    char text[PATH_MAX + 1];
} lt_path;

lt_path lt_path_format(const char *format, ...) __attribute__((format(printf, 1, 2)));
lt_path lt_path_in(const char *folder, const char *name);

/* With the home folder in place of a leading ~/. */
lt_path lt_path_expand(const char *path);

/* A dangling link exists too. */
bool lt_path_exists(const char *path);

/* $variable/latent/name, or $HOME/fallback/latent/name. -ENOENT if neither variable is set. */
int lt_user_path(const char *variable, const char *fallback, const char *name, char path[PATH_MAX]);

/* Creates the folder and those above it. Returns 0 or a negative errno. */
int lt_make_folders(const char *folder, mode_t mode);
