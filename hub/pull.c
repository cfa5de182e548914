/* A pull has three stages: examine what the disk holds, stage the files that it lacks, and install them (install.h). */
#include "hub/pull.h"

#include "base/clock.h"
#include "base/integer.h"
#include "base/model_files.h"
#include "hub/digest.h"
#include "hub/download.h"
#include "hub/hf_cache.h"
#include "hub/install.h"
#include "hub/record.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define PART_SUFFIX ".part"
enum { THREADS = 4, PROGRESS_INTERVAL_NS = 200000000 };

/* What the folder has under the name of a listed file. */
typedef enum holding {
    HOLDS_CURRENT,
    HOLDS_KEPT_EDIT,        /* an edit of the current version */
    HOLDS_NOTHING_OF_VALUE, /* no file, or another commit's */
    HOLDS_OTHER_EDIT,       /* which has to make way */
} holding;

typedef struct pull {
    lt_hub *hub;
    const lt_hub_listing *listing;
    const char *folder;
    lt_edited_weights edits;
    const json_t *old_files; /* of the record that the folder had */
    struct plan {
        holding holds;
        struct stat facts; /* of the current file, taken before it was read */
    } * plans;             /* for each listed file */

    int (*task)(struct pull *job, size_t index, lt_error *error); /* what the threads do with each file */
    atomic_size_t next_file;
    int result; /* with `error`, set by the thread that cancels the others */
    lt_error error;

    _Atomic int64_t checked_bytes;
    lt_download_progress progress;
    int64_t total_bytes;
} pull;

static bool is_replaced(const pull *job, size_t index) {
    return job->plans[index].holds >= HOLDS_NOTHING_OF_VALUE;
}

static lt_path staged_path(const pull *job, const lt_hub_file *file) {
    return lt_staged_path(job->folder, file->name, lt_hub_version(job->listing, file));
}

static lt_path part_path(const pull *job, const lt_hub_file *file) {
    return lt_path_format("%s/%s" PART_SUFFIX, job->folder, file->name);
}

/* -1 if it is absent. */
static int64_t size_on_disk(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 ? facts.st_size : -1;
}

static bool needs_fetching(const pull *job, size_t index) {
    const lt_hub_file *file = &job->listing->files[index];
    return is_replaced(job, index) && size_on_disk(staged_path(job, file).text) != file->size_bytes;
}

/* ---- Examining ---- */

static bool is_as_recorded(pull *job, const char *path, const json_t *entry, const struct stat *facts) {
    return lt_record_entry_is_fresh(entry, facts) ||
           lt_digest_matches(job->hub, path, lt_record_entry_size(entry), lt_record_text(entry, "digest"),
                             &job->checked_bytes);
}

static holding classify(pull *job, const lt_hub_file *file, struct stat *facts) {
    lt_path path = lt_installed_path(job->folder, file->name);
    if (stat(path.text, facts) < 0)
        return HOLDS_NOTHING_OF_VALUE;
    const json_t *entry = json_object_get(job->old_files, file->name);
    bool same_version = strcmp(lt_record_text(entry, "digest"), lt_hub_version(job->listing, file)) == 0;
    if (lt_record_entry_is_fresh(entry, facts))
        return same_version ? HOLDS_CURRENT : HOLDS_NOTHING_OF_VALUE;
    if (lt_digest_matches(job->hub, path.text, file->size_bytes, file->digest, &job->checked_bytes))
        return HOLDS_CURRENT;
    if (!same_version)
        return is_as_recorded(job, path.text, entry, facts) ? HOLDS_NOTHING_OF_VALUE : HOLDS_OTHER_EDIT;
    if (!file->digest[0] && !json_object_get(entry, "mtime_ns") && facts->st_size == file->size_bytes)
        return HOLDS_CURRENT; /* release 0.1.0 pulled it from a mirror without checksums, so only the size is known */
    return lt_is_weights_file(file->name) && job->edits == LT_RESTORE_WEIGHTS ? HOLDS_OTHER_EDIT : HOLDS_KEPT_EDIT;
}

/* A hard link shares the file's owner and mode. So it must be ours, and as readable as the folder is. Only weights are
 * linked, since an edit of a config here must not change the other cache. */
static void link_from_hf_cache(pull *job, const lt_hub_file *file) {
    lt_path cached;
    struct stat facts, folder;
    if (lt_is_weights_file(file->name) && lt_hf_cache_find(job->listing, file, &cached) &&
        stat(cached.text, &facts) == 0 && stat(job->folder, &folder) == 0 && facts.st_dev == folder.st_dev &&
        facts.st_uid == geteuid() && (folder.st_mode & 0444 & ~facts.st_mode) == 0 &&
        lt_digest_matches(job->hub, cached.text, file->size_bytes, file->digest, &job->checked_bytes))
        (void)!linkat(AT_FDCWD, cached.text, AT_FDCWD, staged_path(job, file).text, AT_SYMLINK_FOLLOW);
}

static int examine(pull *job, size_t index, lt_error *error) {
    (void)error;
    const lt_hub_file *file = &job->listing->files[index];
    job->plans[index].holds = classify(job, file, &job->plans[index].facts);
    if (needs_fetching(job, index))
        link_from_hf_cache(job, file);
    return 0;
}

/* Whether an earlier pull left this file, and this one has no use for it. */
static bool is_leftover(const pull *job, const char *name) {
    lt_path path = lt_path_in(job->folder, name);
    for (size_t i = 0; i < job->listing->count; i++) {
        const lt_hub_file *file = &job->listing->files[i];
        if (strcmp(path.text, staged_path(job, file).text) == 0)
            return !is_replaced(job, i);
        if (strcmp(path.text, part_path(job, file).text) == 0)
            return !needs_fetching(job, i);
    }
    return fnmatch("@(" LT_STAGED_PREFIX "*|*.safetensors" PART_SUFFIX "|.latent-+([0-9a-f]))", name, FNM_EXTMATCH) ==
           0;
}

static void remove_leftovers(const pull *job) {
    DIR *names = opendir(job->folder);
    for (const struct dirent *entry; names && (entry = readdir(names));)
        if (is_leftover(job, entry->d_name))
            unlinkat(dirfd(names), entry->d_name, 0);
    if (names)
        closedir(names);
}

/* Counts what is there already, and refuses a model that the disk cannot hold. */
static int take_stock(pull *job, lt_error *error) {
    int64_t needed_bytes = 0;
    for (size_t i = 0; i < job->listing->count; i++) {
        const lt_hub_file *file = &job->listing->files[i];
        int64_t part_bytes = size_on_disk(part_path(job, file).text);
        job->total_bytes += file->size_bytes;
        if (needs_fetching(job, i))
            needed_bytes += file->size_bytes - LT_MAX(part_bytes, 0);
        else
            job->progress.held_bytes += file->size_bytes;
    }
    struct statvfs disk;
    if (statvfs(job->folder, &disk) < 0 || disk.f_blocks == 0)
        return 0;
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    if ((double)needed_bytes > free_bytes)
        return lt_fail(error, -ENOSPC, "it needs %.1f GB more and the disk has %.1f GB free%s",
                       (double)needed_bytes / 1e9, free_bytes / 1e9,
                       json_object_size(job->old_files) ? "; the old files stay until the new are whole" : "");
    return 0;
}

/* ---- Staging ---- */

/* Appends what the partial file lacks. The download then checks it, and fetches whatever is missing or wrong. */
static void copy_from_hf_cache(const pull *job, const lt_hub_file *file) {
    lt_path cached;
    int from = lt_hf_cache_find(job->listing, file, &cached) ? open(cached.text, O_RDONLY | O_CLOEXEC) : -1;
    if (from < 0)
        return;
    int to = open(part_path(job, file).text, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (to >= 0) {
        off_t offset = lseek(to, 0, SEEK_END);
        while (!job->hub->cancelled && sendfile(to, from, &offset, INT_MAX) > 0)
            continue;
        close(to);
    }
    close(from);
}

static int stage(pull *job, size_t index, lt_error *error) {
    const lt_hub_file *file = &job->listing->files[index];
    if (!needs_fetching(job, index))
        return 0;
    copy_from_hf_cache(job, file);
    return lt_download(job->hub, job->listing, file, part_path(job, file).text, staged_path(job, file).text,
                       &job->progress, error);
}

/* ---- Threads ---- */

static void *work(void *context) {
    pull *job = context;
    for (size_t index; !job->hub->cancelled && (index = job->next_file++) < job->listing->count;) {
        lt_error error;
        int result = job->task(job, index, &error);
        if (result < 0 && !atomic_exchange(&job->hub->cancelled, true)) {
            job->result = result;
            job->error = error;
        }
    }
    return NULL;
}

static void show(lt_hub *hub, const char *line) {
    pthread_mutex_lock(&hub->output_lock);
    if (hub->show_progress)
        hub->show_progress(line);
    pthread_mutex_unlock(&hub->output_lock);
}

static void show_progress(const pull *job, double seconds) {
    double held = (double)job->progress.held_bytes, total = (double)job->total_bytes;
    double rate = (double)job->progress.received_bytes / seconds;
    char left[48] = "", line[512];
    if (rate > 0 && seconds > 2) { /* the first moments say nothing of the rest */
        long long left_seconds = (long long)((total - held) / rate);
        snprintf(left, sizeof left, ", %lld:%02lld left", left_seconds / 60, left_seconds % 60);
    }
    if (job->task == examine)
        snprintf(line, sizeof line, "checking the files that are here: %.0f MB", (double)job->checked_bytes / 1e6);
    else
        snprintf(line, sizeof line, "pulling %s: %.0f%% of %.0f MB, %.1f MB/s%s", job->listing->repo,
                 total > 0 ? 100 * held / total : 0, total / 1e6, rate / 1e6, left);
    show(job->hub, line);
}

static bool joined_soon(pthread_t thread) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PROGRESS_INTERVAL_NS;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    return pthread_timedjoin_np(thread, NULL, &deadline) != ETIMEDOUT;
}

static int for_each_file(pull *job, int (*task)(pull *, size_t, lt_error *), lt_error *error) {
    job->task = task;
    job->next_file = 0;
    pthread_t threads[THREADS];
    int started = 0;
    double start = lt_now_seconds();
    while (started < THREADS && pthread_create(&threads[started], NULL, work, job) == 0)
        started++;
    if (started == 0)
        return lt_fail(error, -ENOMEM, "cannot start a thread");
    for (int i = 0; i < started; i++)
        while (!joined_soon(threads[i]))
            show_progress(job, lt_now_seconds() - start);
    show(job->hub, NULL);
    return job->result < 0 ? lt_fail(error, job->result, "%s", job->error.message) : 0;
}

/* ---- Installing ---- */

static bool add_pending(json_t *pending, const char *name, bool is_edit) {
    return json_object_set_new(pending, name, json_string(is_edit ? LT_PENDING_SET_ASIDE : LT_PENDING_DISCARD)) == 0;
}

static bool record_listed_file(pull *job, size_t index, json_t *files, json_t *pending) {
    const lt_hub_file *file = &job->listing->files[index];
    struct plan *plan = &job->plans[index];
    if (plan->holds == HOLDS_KEPT_EDIT)
        lt_hub_note(job->hub,
                    "%s differs from the hub's and stays as it is; to get the hub's, delete it and pull again",
                    lt_path_in(job->folder, file->name).text);
    if (is_replaced(job, index) && (stat(staged_path(job, file).text, &plan->facts) < 0 ||
                                    !add_pending(pending, file->name, plan->holds == HOLDS_OTHER_EDIT)))
        return false;
    const struct stat *checked = plan->holds == HOLDS_KEPT_EDIT ? NULL : &plan->facts;
    return json_object_set_new(files, file->name,
                               lt_record_entry(file->size_bytes, lt_hub_version(job->listing, file), checked)) == 0;
}

/* Removes a file that the commit lacks. */
static bool drop(pull *job, const char *name, json_t *pending) {
    lt_path path = lt_path_in(job->folder, name);
    struct stat facts;
    if (lt_hub_find(job->listing, name) || !lt_hub_is_wanted(name) || stat(path.text, &facts) < 0)
        return true;
    return add_pending(pending, name, !is_as_recorded(job, path.text, json_object_get(job->old_files, name), &facts));
}

static bool drop_unlisted(pull *job, json_t *pending) {
    bool done = true;
    for (void *at = json_object_iter((json_t *)job->old_files); at && done;
         at = json_object_iter_next((json_t *)job->old_files, at))
        done = drop(job, json_object_iter_key(at), pending);
    /* Whoever put them there, the daemon would prefer these two to the listed weights. */
    return done && drop(job, "model.safetensors.index.json", pending) && drop(job, "model.safetensors", pending);
}

static int install(pull *job, lt_error *error) {
    json_t *record = lt_record_new(job->listing->revision, job->listing->commit);
    json_object_set_new(record, "pending", json_object());
    json_t *pending = json_object_get(record, "pending");
    bool planned = pending && drop_unlisted(job, pending);
    for (size_t i = 0; planned && i < job->listing->count; i++)
        planned = record_listed_file(job, i, json_object_get(record, "files"), pending);
    /* With nothing to change, config.json is not withdrawn, since a daemon may be starting. */
    bool is_switch = json_object_size(pending) > 0 || !lt_path_exists(lt_path_in(job->folder, "config.json").text);
    if (!is_switch) {
        json_object_del(record, "pending");
        json_object_set_new(record, "complete", json_true());
    }
    int result = planned ? lt_record_save(job->folder, record, error) : 0;
    if (planned && result == 0 && is_switch)
        result = lt_install(job->hub, job->folder, record, error);
    if (result == 0 && !(planned && lt_record_is_complete(record)))
        result = lt_fail(error, -EIO, "files vanished from %s meanwhile; try again", job->folder);
    json_decref(record);
    return result;
}

/* ---- The whole ---- */

static int open_locked(lt_hub *hub, const char *folder, lt_error *error) {
    int result = lt_make_folders(folder, 0777);
    if (result == 0 && access(folder, W_OK) < 0)
        result = -errno;
    if (result < 0)
        return lt_fail(error, result == -EACCES ? -EPERM : result, "cannot write to %s: %s", folder, strerror(-result));
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return lt_fail(error, -EIO, "cannot open %s: %s", folder, strerror(errno));
    if (flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        lt_hub_note(hub, "waiting for another download into %s", folder);
        flock(fd, LOCK_EX);
    }
    return fd;
}

/* Loads the record, after settling what an interrupted pull left. */
static int settle(lt_hub *hub, const char *folder, json_t **record, lt_error *error) {
    int result = lt_record_load(folder, record, error);
    if (result == 0 && json_object_get(*record, "pending"))
        return lt_install(hub, folder, *record, error);
    /* Release 0.1.0 replaced files one by one, so an update that it did not finish may have left a mixture. */
    return result == 0 && *record && !lt_record_is_complete(*record) ? lt_withdraw_config(folder, error) : result;
}

/* Lets `latent list` show a first download that was interrupted. A model that was put there by hand stays usable. */
static int record_beginning(const pull *job, lt_error *error) {
    if (lt_path_exists(lt_path_in(job->folder, "config.json").text))
        return 0;
    json_t *record = lt_record_new(job->listing->revision, job->listing->commit);
    int result = lt_record_save(job->folder, record, error);
    json_decref(record);
    return result;
}

static int update(pull *job, lt_error *error) {
    double start = lt_now_seconds();
    int result = for_each_file(job, examine, error);
    if (result < 0)
        return result;
    remove_leftovers(job);
    result = take_stock(job, error);
    if (result == 0 && !job->old_files)
        result = record_beginning(job, error);
    if (result == 0)
        result = for_each_file(job, stage, error);
    if (result == 0)
        result = install(job, error);
    if (result == 0 && job->progress.received_bytes > 0)
        lt_hub_note(job->hub, "pulled %s at commit %.12s: %.0f MB of %.0f downloaded in %.0f s", job->listing->repo,
                    job->listing->commit, (double)job->progress.received_bytes / 1e6, (double)job->total_bytes / 1e6,
                    lt_now_seconds() - start);
    return result;
}

int lt_pull(lt_hub *hub, const lt_hub_listing *listing, const char *folder, lt_edited_weights edits, lt_error *error) {
    bool has_weights = false;
    for (size_t i = 0; i < listing->count; i++)
        has_weights |= lt_is_weights_file(listing->files[i].name);
    if (!has_weights)
        return lt_fail(error, -ENOENT, "it has no weights in safetensors format");
    int lock = open_locked(hub, folder, error);
    if (lock < 0)
        return lock;
    json_t *record = NULL;
    pull job = {.hub = hub, .listing = listing, .folder = folder, .edits = edits};
    job.plans = calloc(listing->count, sizeof *job.plans);
    int result = job.plans ? settle(hub, folder, &record, error) : lt_fail(error, -ENOMEM, "out of memory");
    job.old_files = json_object_get(record, "files");
    if (result == 0)
        result = update(&job, error);
    free(job.plans);
    json_decref(record);
    close(lock);
    return result;
}

int lt_pull_finish(lt_hub *hub, const char *folder, lt_error *error) {
    json_t *record;
    int result = lt_record_load(folder, &record, error);
    bool is_pending = json_object_get(record, "pending");
    json_decref(record);
    if (!is_pending)
        return result;
    int lock = open_locked(hub, folder, error);
    if (lock < 0)
        return lock;
    result = settle(hub, folder, &record, error);
    json_decref(record);
    close(lock);
    return result;
}
