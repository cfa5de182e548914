#include "client/cli/store.h"

#include "base/paths.h"
#include "client/cli/download.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

/* {"version": 1, "commit": "...", "complete": true, "files": {NAME: {"size": N, "digest": "..."}}} */
#define RECORD_NAME ".latent-pull.json"
enum { RECORD_VERSION = 1, DOWNLOAD_THREADS = 4, PROGRESS_INTERVAL_NS = 200000000 };

typedef struct pull {
    lt_hub_listing listing;
    int folder_fd;
    lt_download_progress progress;
    int64_t total_bytes;

    pthread_mutex_t lock; /* guards the rest while the threads run */
    json_t *checked;      /* the record's "files" */
    size_t next_file;
    int result;
    lt_error error;
} pull;

int lt_store_folder(const char *models, const char *repo, char folder[PATH_MAX], lt_error *error) {
    char own[PATH_MAX];
    int result = models ? 0 : lt_user_path("XDG_CACHE_HOME", ".cache", "models", own);
    if (result == -ENOENT)
        return lt_fail(error, result, "neither XDG_CACHE_HOME nor HOME is set, so there is no place for models");
    if (result < 0 || snprintf(folder, PATH_MAX, "%s/%s", models ? models : own, repo) >= PATH_MAX)
        return lt_fail(error, -ENAMETOOLONG, "the path of the model's folder is too long");
    return 0;
}

/* NULL if there is none that this version can read. */
static json_t *load_record(int folder_fd) {
    int fd = openat(folder_fd, RECORD_NAME, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    json_t *record = json_loadfd(fd, 0, NULL);
    close(fd);
    if (json_integer_value(json_object_get(record, "version")) == RECORD_VERSION &&
        json_is_object(json_object_get(record, "files")))
        return record;
    json_decref(record);
    return NULL;
}

static int save_record(const pull *job, bool complete, lt_error *error) {
    json_t *record = json_pack("{s:i, s:s, s:b, s:O}", "version", RECORD_VERSION, "commit", job->listing.commit,
                               "complete", complete, "files", job->checked);
    char *text = json_dumps(record, JSON_INDENT(1));
    const char *draft = RECORD_NAME LT_DOWNLOAD_SUFFIX;
    int fd = openat(job->folder_fd, draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666), result = 0;
    if (!text || fd < 0 || dprintf(fd, "%s\n", text) < 0 || fsync(fd) < 0 ||
        renameat(job->folder_fd, draft, job->folder_fd, RECORD_NAME) < 0)
        result = lt_fail(error, -EIO, "cannot write " RECORD_NAME ": %s", strerror(errno));
    if (fd >= 0)
        close(fd);
    free(text);
    json_decref(record);
    return result;
}

/* -1 if it is absent. */
static int64_t size_on_disk(int folder_fd, const char *name) {
    struct stat facts;
    return fstatat(folder_fd, name, &facts, 0) == 0 ? facts.st_size : -1;
}

bool lt_store_is_complete(const char *folder) {
    int folder_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder_fd < 0)
        return false;
    json_t *record = load_record(folder_fd), *files = json_object_get(record, "files"), *entry;
    bool complete = json_is_true(json_object_get(record, "complete"));
    const char *name;
    json_object_foreach(files, name, entry) {
        complete = complete && size_on_disk(folder_fd, name) == json_integer_value(json_object_get(entry, "size"));
    }
    json_decref(record);
    close(folder_fd);
    return complete;
}

static int open_locked(const char *folder, lt_error *error) {
    int result = lt_make_folders(folder, 0777);
    if (result == 0 && access(folder, W_OK) < 0)
        result = -errno;
    if (result < 0)
        return lt_fail(error, result == -EACCES ? -EPERM : result, "cannot write to %s: %s", folder, strerror(-result));
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return lt_fail(error, -EIO, "cannot open %s: %s", folder, strerror(errno));
    if (flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        lt_complain("waiting for another download into %s", folder);
        flock(fd, LOCK_EX);
    }
    return fd;
}

/* Without a digest, only the commit tells one version of a file from another. */
static json_t *describe(const pull *job, const lt_hub_file *file) {
    return json_pack("{s:I, s:s}", "size", (json_int_t)file->size_bytes, "digest",
                     file->digest[0] ? file->digest : job->listing.commit);
}

static bool is_current(const pull *job, const lt_hub_file *file) {
    json_t *wanted = describe(job, file);
    bool same = json_equal(wanted, json_object_get(job->checked, file->name));
    json_decref(wanted);
    return same && size_on_disk(job->folder_fd, file->name) == file->size_bytes;
}

/* Counts what is there already, and refuses a model that the disk cannot hold. */
static int take_stock(pull *job, lt_error *error) {
    int64_t needed_bytes = 0;
    for (size_t i = 0; i < job->listing.count; i++) {
        const lt_hub_file *file = &job->listing.files[i];
        char part_name[sizeof file->name + sizeof LT_DOWNLOAD_SUFFIX];
        snprintf(part_name, sizeof part_name, "%s" LT_DOWNLOAD_SUFFIX, file->name);
        int64_t part_bytes = size_on_disk(job->folder_fd, part_name);
        job->total_bytes += file->size_bytes;
        if (is_current(job, file))
            job->progress.held_bytes += file->size_bytes;
        else
            needed_bytes += file->size_bytes - (part_bytes > 0 ? part_bytes : 0);
    }
    struct statvfs disk;
    if (fstatvfs(job->folder_fd, &disk) < 0)
        return 0;
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    if ((double)needed_bytes > free_bytes)
        return lt_fail(error, -ENOSPC, "it needs %.1f GB more and the disk has %.1f GB free",
                       (double)needed_bytes / 1e9, free_bytes / 1e9);
    return 0;
}

static void *download_files(void *context) {
    pull *job = context;
    pthread_mutex_lock(&job->lock);
    while (job->result == 0 && job->next_file < job->listing.count) {
        const lt_hub_file *file = &job->listing.files[job->next_file++];
        if (is_current(job, file))
            continue;
        lt_error error;
        /* Before a file changes: a mixture of two commits must never count as complete. */
        int result = save_record(job, false, &error);
        pthread_mutex_unlock(&job->lock);
        if (result == 0)
            result = lt_download(&job->listing, file, job->folder_fd, &job->progress, &error);
        pthread_mutex_lock(&job->lock);
        if (result == 0) {
            json_object_set_new(job->checked, file->name, describe(job, file));
            result = save_record(job, false, &error);
        }
        if (result < 0 && job->result == 0) {
            job->result = result;
            job->error = error;
            job->progress.cancelled = true;
        }
    }
    pthread_mutex_unlock(&job->lock);
    return NULL;
}

static void show_progress(const pull *job, double seconds) {
    double held = (double)job->progress.held_bytes, total = (double)job->total_bytes;
    double rate = (double)job->progress.received_bytes / seconds;
    char left[48] = "";
    if (rate > 0 && seconds > 2) { /* the first moments say nothing of the rest */
        long long left_seconds = (long long)((total - held) / rate);
        snprintf(left, sizeof left, ", %lld:%02lld left", left_seconds / 60, left_seconds % 60);
    }
    lt_progress_show("pulling %s: %.0f%% of %.0f MB, %.1f MB/s%s", job->listing.repo,
                     total > 0 ? 100 * held / total : 0, total / 1e6, rate / 1e6, left);
}

static bool joined_soon(pthread_t thread) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PROGRESS_INTERVAL_NS;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    return pthread_timedjoin_np(thread, NULL, &deadline) != ETIMEDOUT;
}

static int download_all(pull *job, lt_error *error) {
    pthread_t threads[DOWNLOAD_THREADS];
    int started = 0;
    double start = lt_cli_seconds();
    while (started < DOWNLOAD_THREADS && pthread_create(&threads[started], NULL, download_files, job) == 0)
        started++;
    if (started == 0)
        return lt_fail(error, -EAGAIN, "cannot start a thread");
    for (int i = 0; i < started; i++)
        while (!joined_soon(threads[i]))
            show_progress(job, lt_cli_seconds() - start);
    lt_progress_clear();
    if (job->result == 0 && job->progress.received_bytes > 0)
        fprintf(stderr, "pulled %s: 100%% of %.0f MB in %.0f s\n", job->listing.repo, (double)job->total_bytes / 1e6,
                lt_cli_seconds() - start);
    return job->result < 0 ? lt_fail(error, job->result, "%s", job->error.message) : 0;
}

/* Removes what an earlier pull brought and this commit lacks, since the daemon would refuse a leftover shard. */
static void remove_dropped_files(pull *job) {
    const char *name;
    json_t *entry;
    void *next;
    json_object_foreach_safe(job->checked, next, name, entry) {
        if (lt_hub_is_listed(&job->listing, name))
            continue;
        if (lt_hub_is_wanted(name))
            unlinkat(job->folder_fd, name, 0);
        json_object_del(job->checked, name);
    }
}

static int update_folder(pull *job, lt_error *error) {
    json_t *record = load_record(job->folder_fd);
    job->checked = record ? json_incref(json_object_get(record, "files")) : json_object();
    json_decref(record);
    int result = take_stock(job, error);
    if (result == 0)
        result = download_all(job, error);
    if (result == 0) {
        remove_dropped_files(job);
        result = save_record(job, true, error);
    }
    json_decref(job->checked);
    return result;
}

int lt_store_pull(const char *repo, const char *folder, lt_error *error) {
    pull job = {.lock = PTHREAD_MUTEX_INITIALIZER};
    int result = lt_hub_list(repo, &job.listing, error);
    if (result == 0)
        result = job.folder_fd = open_locked(folder, error);
    if (result >= 0) {
        result = update_folder(&job, error);
        close(job.folder_fd);
    }
    free(job.listing.files);
    return result < 0 ? lt_fail(error, result, "cannot pull %s: %s", repo, error->message) : 0;
}
