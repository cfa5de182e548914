/* Where the programs keep a user's files. */
#pragma once

#include <limits.h>
#include <sys/types.h>

/* $variable/latent/name, or $HOME/fallback/latent/name. -ENOENT if neither variable is set. */
int lt_user_path(const char *variable, const char *fallback, const char *name, char path[PATH_MAX]);

/* Creates the folder and those above it. Returns 0 or a negative errno. */
int lt_make_folders(const char *folder, mode_t mode);
