/* Files that are replaced atomically: a reader, a crash or a full disk finds the old content or the new, never a part.
 */
#pragma once

#include "base/error.h"
#include "base/slice.h"

#include <limits.h>

typedef enum lt_file_access {
    LT_FILE_USUAL,   /* the old file's mode, or for a new one what the umask allows */
    LT_FILE_PRIVATE, /* for its owner alone */
} lt_file_access;

/* Creates or replaces the file at `path`, and syncs it. A symbolic link stays, and its target is replaced. A read-only
 * file is refused. A pipe, a device or /dev/stdout is written to as it is. */
int lt_file_replace(const char *path, lt_string content, lt_file_access access, lt_error *error);

/* Fails if lt_file_replace would for want of a folder or of permission, so that a wrong path costs no long run. */
int lt_file_check_replaceable(const char *path, lt_error *error);

/* The last step of lt_file_replace, for a file or folder that is too large for memory: syncs `draft`, which is open as
 * `fd`, renames it to `path`, and syncs the folder that now holds it. */
int lt_file_commit(int fd, const char *draft, const char *path, lt_error *error);

/* Makes the folder's renames survive a power cut, on the file systems that can. */
void lt_sync_folder(const char *folder);

/* Returns 0 or a negative errno. */
int lt_write_all(int fd, lt_string content);

/* The whole of a file or pipe, for the caller to free. -EFBIG if it has more than `max_bytes`. */
int lt_file_read(const char *path, size_t max_bytes, char **bytes, size_t *size, lt_error *error);

/* Keeps other processes from reading, changing and replacing one file at the same time. */
typedef struct lt_file_lock {
    int fd;
    bool created; /* an absent file is locked by creating an empty, private one */
    char path[PATH_MAX];
} lt_file_lock;

/* Locks a regular file until it is replaced or unlocked. Without `wait`, -EWOULDBLOCK if another process has it. */
int lt_file_lock_take(lt_file_lock *lock, const char *path, bool wait, lt_error *error);

/* Also removes the empty file, if one was created and not replaced. */
void lt_file_lock_release(lt_file_lock *lock);
