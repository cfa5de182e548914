#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { MAX_LINKS = 40, READ_BYTES = 1 << 16 };

/* Where a write to some path ends up. */
typedef struct destination {
    char path[PATH_MAX];
    bool exists;
    bool is_stream; /* it cannot be replaced, only written to */
    struct stat old;
} destination;

static int cannot_write(const char *path, int code, lt_error *error) {
    return lt_fail(error, code, "cannot write %s: %s", path, strerror(-code));
}

/* The path of `name` in the folder that holds `path`. */
static int sibling(const char *path, const char *name, char out[PATH_MAX]) {
    const char *slash = name[0] == '/' ? NULL : strrchr(path, '/');
    int size = snprintf(out, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, name);
    return size < PATH_MAX ? 0 : -ENAMETOOLONG;
}

/* A link in /proc, where /dev/stdout leads, stands for an open descriptor and not for the file that it names. */
static bool is_descriptor(const char *link) {
    char folder[PATH_MAX];
    struct statfs system;
    return sibling(link, ".", folder) == 0 && statfs(folder, &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/* Unlike realpath, it also follows a link whose target does not exist yet. */
static int follow_links(const char *path, destination *to) {
    if (snprintf(to->path, PATH_MAX, "%s", path) >= PATH_MAX)
        return -ENAMETOOLONG;
    for (int links = 0; links < MAX_LINKS; links++) {
        to->exists = lstat(to->path, &to->old) == 0;
        to->is_stream = to->exists && !S_ISREG(to->old.st_mode);
        if (!to->exists)
            return errno == ENOENT && path[0] ? 0 : -errno;
        if (!S_ISLNK(to->old.st_mode) || is_descriptor(to->path))
            return S_ISDIR(to->old.st_mode) ? -EISDIR : 0;
        char target[PATH_MAX] = "", next[PATH_MAX];
        if (readlink(to->path, target, sizeof target - 1) < 0)
            return -errno;
        if (sibling(to->path, target, next) < 0)
            return -ENAMETOOLONG;
        memcpy(to->path, next, sizeof next);
    }
    return -ELOOP;
}

static int find_destination(const char *path, destination *to, lt_error *error) {
    char folder[PATH_MAX];
    int result = follow_links(path, to);
    if (result == 0 && to->exists && access(to->path, W_OK) < 0)
        result = -errno;
    if (result == 0 && !to->is_stream && (result = sibling(to->path, ".", folder)) == 0 && access(folder, W_OK) < 0) {
        result = -errno;
        if (to->exists)
            return lt_fail(error, result, "cannot replace %s, since its folder is not writable", path);
    }
    return result < 0 ? cannot_write(path, result, error) : 0;
}

int lt_file_check_replaceable(const char *path, lt_error *error) {
    destination to;
    return find_destination(path, &to, error);
}

int lt_write_all(int fd, lt_string content) {
    for (size_t done = 0; done < content.size;) {
        ssize_t written = write(fd, content.data + done, content.size - done);
        if (written < 0 && errno != EINTR)
            return -errno;
        done += written > 0 ? (size_t)written : 0;
    }
    return 0;
}

static int write_stream(const char *path, lt_string content) {
    int fd = open(path, O_WRONLY | O_APPEND | O_NOCTTY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int result = lt_write_all(fd, content);
    close(fd);
    return result;
}

void lt_sync_folder(const char *folder) {
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
}

int lt_file_commit(int fd, const char *draft, const char *path, lt_error *error) {
    if (fsync(fd) < 0 || rename(draft, path) < 0)
        return cannot_write(path, -errno, error);
    char folder[PATH_MAX];
    if (sibling(path, ".", folder) == 0)
        lt_sync_folder(folder);
    return 0;
}

/* Only root may give a file away. If the group cannot be kept either, the new group gets none of its rights. */
static void inherit_access(int fd, const struct stat *old, lt_file_access access) {
    bool same_group = fchown(fd, old->st_uid, old->st_gid) == 0 || fchown(fd, (uid_t)-1, old->st_gid) == 0;
    if (access == LT_FILE_USUAL)
        fchmod(fd, old->st_mode & (same_group ? 0777 : 0707));
}

static int write_draft_and_commit(const destination *to, lt_string content, lt_file_access access) {
    uint64_t random;
    if (getrandom(&random, sizeof random, 0) < 0)
        return -errno;
    char name[32], draft[PATH_MAX];
    snprintf(name, sizeof name, ".latent-%016" PRIx64, random);
    if (sibling(to->path, name, draft) < 0)
        return -ENAMETOOLONG;
    int fd =
        open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, to->exists || access == LT_FILE_PRIVATE ? 0600 : 0666);
    if (fd < 0)
        return -errno;
    if (to->exists)
        inherit_access(fd, &to->old, access);
    int result = lt_write_all(fd, content);
    if (result == 0)
        result = lt_file_commit(fd, draft, to->path, NULL);
    if (result < 0)
        unlink(draft);
    close(fd);
    return result;
}

int lt_file_replace(const char *path, lt_string content, lt_file_access access, lt_error *error) {
    destination to;
    int result = find_destination(path, &to, error);
    if (result < 0)
        return result;
    if (to.is_stream) {
        result = write_stream(to.path, content);
    } else { /* with signals held back, so that Ctrl-C leaves no draft */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, &before);
        result = write_draft_and_commit(&to, content, access);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    return result < 0 ? cannot_write(path, result, error) : 0;
}

static int copy_stream(FILE *in, size_t max_bytes, FILE *out) {
    char block[READ_BYTES];
    for (size_t total = 0, size; (size = fread(block, 1, sizeof block, in)) > 0;) {
        if ((total += size) > max_bytes)
            return -EFBIG;
        if (fwrite(block, 1, size, out) != size)
            return -ENOMEM;
    }
    return ferror(in) ? -errno : 0;
}

int lt_file_read(const char *path, size_t max_bytes, char **bytes, size_t *size, lt_error *error) {
    *bytes = NULL;
    FILE *in = fopen(path, "re"), *out = in ? open_memstream(bytes, size) : NULL;
    int result = out ? copy_stream(in, max_bytes, out) : -errno;
    if (out && fclose(out) != 0)
        result = -ENOMEM;
    if (in)
        fclose(in);
    if (result == 0)
        return 0;
    free(*bytes);
    *bytes = NULL;
    if (result == -EFBIG)
        return lt_fail(error, result, "%s is larger than %zu MiB", path, max_bytes >> 20);
    return lt_fail(error, result, "cannot read %s: %s", path, strerror(-result));
}

static bool is_still_named(const lt_file_lock *lock) {
    struct stat held, named;
    return fstat(lock->fd, &held) == 0 && stat(lock->path, &named) == 0 && held.st_dev == named.st_dev &&
           held.st_ino == named.st_ino;
}

/* -ESTALE if another process created, replaced or removed the file meanwhile. */
static int lock_once(lt_file_lock *lock, const destination *to, bool wait) {
    memcpy(lock->path, to->path, sizeof lock->path);
    lock->created = !to->exists;
    lock->fd = open(to->path, O_RDWR | O_CLOEXEC | (to->exists ? 0 : O_CREAT | O_EXCL), 0600);
    if (lock->fd < 0)
        return errno == (to->exists ? ENOENT : EEXIST) ? -ESTALE : -errno;
    int result = flock(lock->fd, LOCK_EX | (wait ? 0 : LOCK_NB)) < 0 ? -errno : is_still_named(lock) ? 0 : -ESTALE;
    if (result < 0)
        close(lock->fd);
    return result;
}

int lt_file_lock_take(lt_file_lock *lock, const char *path, bool wait, lt_error *error) {
    int result;
    do {
        destination to;
        if ((result = find_destination(path, &to, error)) < 0)
            return result;
        if (to.is_stream)
            return lt_fail(error, -ENOTSUP, "%s is not a regular file", path);
        result = lock_once(lock, &to, wait);
    } while (result == -ESTALE);
    return result < 0 ? lt_fail(error, result, "cannot lock %s: %s", path, strerror(-result)) : 0;
}

void lt_file_lock_release(lt_file_lock *lock) {
    if (lock->created && is_still_named(lock))
        unlink(lock->path);
    close(lock->fd);
}
