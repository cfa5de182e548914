#include "hub/download.h"

#include "base/file.h"
#include "base/paths.h"
#include "hub/digest.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

/* A growing file, with the running checksum of its `size_bytes` bytes. */
typedef struct partial {
    lt_hub *hub;
    const lt_hub_listing *listing;
    const lt_hub_file *file;
    lt_download_progress *progress;
    int fd;
    int64_t size_bytes;
    EVP_MD_CTX *sum;
} partial;

static int discard(partial *part, lt_error *error) {
    part->progress->held_bytes -= part->size_bytes;
    part->size_bytes = 0;
    lt_digest_start(part->sum, part->file->digest, part->file->size_bytes);
    return ftruncate(part->fd, 0) < 0 ? lt_fail(error, -EIO, "%s", strerror(errno)) : 0;
}

/* Takes in what an earlier run left. Without a digest, nothing would show that it came from another commit. */
static int recover(partial *part, lt_error *error) {
    if (!part->file->digest[0])
        return discard(part, error);
    lt_digest_start(part->sum, part->file->digest, part->file->size_bytes);
    int64_t size = lt_digest_read(part->hub, part->sum, part->fd, &part->progress->held_bytes);
    if (part->hub->cancelled)
        return lt_fail(error, -ECANCELED, "cancelled");
    part->size_bytes = size > 0 ? size : 0;
    return size >= 0 && size <= part->file->size_bytes ? 0 : discard(part, error);
}

static int append(void *context, const char *bytes, size_t size) {
    partial *part = context;
    if ((int64_t)size > part->file->size_bytes - part->size_bytes)
        return -EOVERFLOW;
    int result = lt_write_all(part->fd, (lt_string){bytes, size});
    if (result < 0)
        return result;
    EVP_DigestUpdate(part->sum, bytes, size);
    part->size_bytes += (int64_t)size;
    part->progress->held_bytes += (int64_t)size;
    part->progress->received_bytes += (int64_t)size;
    return 0;
}

static int fetch_rest(partial *part, lt_error *error) {
    const lt_path path =
        lt_path_format("%s/resolve/%s/%s", part->listing->repo, part->listing->commit, part->file->name);
    const int64_t wanted_bytes = part->file->size_bytes;
    int64_t furthest_bytes = part->size_bytes;
    for (lt_hub_backoff backoff = {0}; part->size_bytes < wanted_bytes;) {
        lt_hub_request request = {.write = append, .context = part, .offset = part->size_bytes};
        int result = lt_hub_get(part->hub, path.text, &request, error);
        if (result == -ERANGE && part->size_bytes > 0 && (result = discard(part, error)) == 0)
            continue;
        if (result == -EOVERFLOW)
            return lt_fail(error, -EBADMSG, "it is longer than the %" PRId64 " bytes that the hub lists", wanted_bytes);
        if (result == 0 && part->size_bytes < wanted_bytes)
            return lt_fail(error, -EBADMSG, "it has %" PRId64 " bytes where the hub lists %" PRId64, part->size_bytes,
                           wanted_bytes);
        if (result != -EAGAIN)
            return result;
        if (part->size_bytes > furthest_bytes) {
            furthest_bytes = part->size_bytes;
            backoff = (lt_hub_backoff){0};
        }
        if ((result = lt_hub_await_retry(part->hub, &backoff, &request, error)) < 0)
            return result;
    }
    return 0;
}

/* -EBADMSG means that the bytes are wrong. */
static int complete(partial *part, lt_error *error) {
    int result = fetch_rest(part, error);
    if (result < 0 || !part->file->digest[0])
        return result;
    char hex[LT_DIGEST_BYTES];
    lt_digest_finish(part->sum, hex);
    if (strcmp(hex, part->file->digest) != 0)
        return lt_fail(error, -EBADMSG, "its checksum is %s where the hub lists %s", hex, part->file->digest);
    return 0;
}

static int fill(partial *part, lt_error *error) {
    int result = recover(part, error);
    if (result < 0)
        return result;
    bool resumed = part->size_bytes > 0;
    result = complete(part, error);
    /* The earlier run's bytes may be the wrong ones: damaged, or of an older commit. */
    if (result == -EBADMSG && resumed && (result = discard(part, error)) == 0)
        result = complete(part, error);
    return result;
}

int lt_download(lt_hub *hub, const lt_hub_listing *listing, const lt_hub_file *file, const char *part_path,
                const char *path, lt_download_progress *progress, lt_error *error) {
    partial part = {.hub = hub, .listing = listing, .file = file, .progress = progress};
    part.fd = open(part_path, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (part.fd < 0)
        return lt_fail(error, -EIO, "cannot write %s: %s", part_path, strerror(errno));
    part.sum = EVP_MD_CTX_new();
    int result = part.sum ? fill(&part, error) : lt_fail(error, -ENOMEM, "out of memory");
    if (result == 0)
        result = lt_file_commit(part.fd, part_path, path, error);
    if (result == -EBADMSG)
        unlink(part_path);
    EVP_MD_CTX_free(part.sum);
    close(part.fd);
    return result < 0 ? lt_fail(error, result, "%s: %s", file->name, error->message) : 0;
}
