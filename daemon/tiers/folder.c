#include "daemon/tiers/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/paths.h"

/* Hosts may share a folder. */
static lt_path file_path(const lt_config *config) {
    char name[32];
    snprintf(name, sizeof name, "prefix-cache.%d", config->host_index);
    return lt_path_in(config->kv_disk, name);
}

static bool is_private(const struct stat *file) {
    return S_ISREG(file->st_mode) && file->st_uid == geteuid() && file->st_nlink == 1 && !(file->st_mode & 077);
}

static int cannot_use(const char *path, lt_error *error) {
    return lt_fail(error, -EIO, "--kv-disk: cannot use %s: %m%s", path,
                   errno == EROFS ? "; the service can write only under /var/cache/latent and ReadWritePaths=" : "");
}

int lt_kv_disk_open(const lt_config *config, int more_flags, lt_error *error) {
    lt_path path = file_path(config);
    int fd = open(path.text, O_RDWR | O_NOFOLLOW | O_CLOEXEC | more_flags, 0600);
    if (fd < 0)
        return cannot_use(path.text, error);
    struct stat file;
    if (fstat(fd, &file) == 0 && is_private(&file))
        return fd;
    close(fd);
    return lt_fail(error, -EPERM, "--kv-disk: %s cannot be kept private to this user", path.text);
}

int lt_kv_disk_claim(const lt_config *config, lt_error *error) {
    if (mkdir(config->kv_disk, 0700) < 0 && errno != EEXIST)
        return cannot_use(config->kv_disk, error);
    lt_path path = file_path(config);
    struct stat file;
    if (lstat(path.text, &file) == 0 && !is_private(&file) && unlink(path.text) < 0)
        return cannot_use(path.text, error);
    int fd = lt_kv_disk_open(config, O_CREAT, error);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return fd;
    close(fd);
    return lt_fail(error, -EBUSY, "--kv-disk: another latentd is using %s; give each its own folder", config->kv_disk);
}
