/* A safetensors file is the length of its header in 8 little-endian bytes, the header in JSON, and the tensors' bytes.
 * Nothing in a header is trusted. */
#include "model/checkpoint/safetensors.h"

#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <jansson.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000 }; /* the format's own limit */

static const struct {
    const char *name;
    size_t bytes;
} types[] = {
    [LT_STORED_F32] = {"F32", 4},     [LT_STORED_BF16] = {"BF16", 2},    [LT_STORED_F16] = {"F16", 2},
    [LT_STORED_FP8] = {"F8_E4M3", 1}, [LT_STORED_U8] = {"U8", 1},        [LT_STORED_I8] = {"I8", 1},
    [LT_STORED_I64] = {"I64", 8},     [LT_STORED_E8M0] = {"F8_E8M0", 1}, [LT_STORED_OTHER] = {"", 0},
};

const char *lt_stored_type_name(lt_stored_type type) {
    return types[type].name;
}

static int read_exactly(const lt_shard *shard, uint64_t offset, size_t bytes, void *out, lt_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(shard->fd, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got < 0 && errno == EINTR)
            continue;
        if (got <= 0)
            return lt_fail(error, -EIO, "cannot read %s: %s", shard->name, got ? strerror(errno) : "it is truncated");
        done += (size_t)got;
    }
    return 0;
}

int lt_stored_read(const lt_stored *tensor, uint64_t offset, size_t bytes, void *out, lt_error *error) {
    lt_error cause;
    int status = read_exactly(tensor->shard, tensor->offset + offset, bytes, out, &cause);
    return status ? lt_fail(error, status, "tensor %s: %s", tensor->name, cause.message) : 0;
}

/* ---- Finding the shards. Their names are gathered as the keys of a JSON object, which drops repeats. ---- */

static int names_in_index(const char *path, json_t *names, lt_error *error) {
    json_error_t fault;
    json_t *index = json_load_file(path, JSON_DECODE_INT_AS_REAL, &fault);
    if (!index)
        return lt_fail(error, -EINVAL, "%s: %s", path, fault.text);
    json_t *map = json_object_get(index, "weight_map");
    int status = json_object_size(map) ? 0 : lt_fail(error, -EINVAL, "%s has no weight_map", path);
    for (void *at = json_object_iter(map); at && !status; at = json_object_iter_next(map, at)) {
        const char *name = json_string_value(json_object_iter_value(at));
        if (!name || strchr(name, '/'))
            status = lt_fail(error, -EINVAL, "%s: the shard of %s is not a file of this folder", path,
                             json_object_iter_key(at));
        else if (json_object_set_new(names, name, json_null()))
            status = lt_fail(error, -ENOMEM, "out of memory");
    }
    json_decref(index);
    return status;
}

static int is_shard(const struct dirent *entry) {
    return fnmatch("*.safetensors", entry->d_name, FNM_PERIOD) == 0;
}

static int names_in_folder(const char *dir, json_t *names, lt_error *error) {
    struct dirent **entries = NULL;
    int count = scandir(dir, &entries, is_shard, alphasort);
    if (count < 0)
        return lt_fail(error, -EIO, "cannot list %s: %s", dir, strerror(errno));
    int status = count ? 0 : lt_fail(error, -ENODATA, "%s has no weights: no *.safetensors file is there", dir);
    for (int i = 0; i < count; i++) {
        if (json_object_set_new_nocheck(names, entries[i]->d_name, json_null()))
            status = lt_fail(error, -ENOMEM, "out of memory");
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

static int find_shards(const char *dir, json_t *names, lt_error *error) {
    char path[PATH_MAX];
    struct stat link;
    snprintf(path, sizeof path, "%s/model.safetensors.index.json", dir);
    if (lstat(path, &link) == 0)
        return names_in_index(path, names, error);
    snprintf(path, sizeof path, "%s/model.safetensors", dir);
    if (lstat(path, &link) != 0)
        return names_in_folder(dir, names, error);
    return json_object_set_new(names, "model.safetensors", json_null()) ? lt_fail(error, -ENOMEM, "out of memory") : 0;
}

/* ---- Headers ---- */

static bool parse_shape(const json_t *shape, lt_stored *tensor, uint64_t *elements) {
    if (!json_is_array(shape) || json_array_size(shape) > LT_MAX_RANK)
        return false;
    tensor->rank = (int32_t)json_array_size(shape);
    *elements = 1;
    for (int32_t i = 0; i < tensor->rank; i++) {
        const json_t *size = json_array_get(shape, (size_t)i);
        tensor->shape[i] = json_integer_value(size);
        if (!json_is_integer(size) || tensor->shape[i] < 0 ||
            __builtin_mul_overflow(*elements, tensor->shape[i], elements))
            return false;
    }
    return *elements <= UINT64_MAX / sizeof(float);
}

/* The offset is left relative to the end of the header. */
static int parse_entry(json_t *entry, lt_stored *tensor, lt_error *error) {
    const char *type = NULL;
    json_t *shape = NULL;
    json_int_t begin = 0;
    json_int_t end = 0;
    uint64_t elements = 0;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &type, "shape", &shape, "data_offsets", &begin, &end) ||
        !parse_shape(shape, tensor, &elements) || begin < 0 || end < begin)
        return lt_fail(error, -EINVAL, "tensor %s has a malformed header entry in %s", tensor->name,
                       tensor->shard->name);
    snprintf(tensor->type_name, sizeof tensor->type_name, "%s", type);
    while (tensor->type < LT_STORED_OTHER && strcmp(types[tensor->type].name, type) != 0)
        tensor->type++;
    tensor->offset = (uint64_t)begin;
    tensor->bytes = (uint64_t)(end - begin);
    uint64_t needed = elements * types[tensor->type].bytes;
    if (tensor->type != LT_STORED_OTHER && tensor->bytes != needed)
        return lt_fail(error, -EINVAL, "tensor %s has %" PRIu64 " bytes in %s, but its shape needs %" PRIu64,
                       tensor->name, tensor->bytes, tensor->shard->name, needed);
    return 0;
}

static int by_place(const void *left, const void *right) {
    const lt_stored *a = left;
    const lt_stored *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int place_tensors(lt_stored *tensors, size_t count, uint64_t data_start, uint64_t file_bytes, lt_error *error) {
    qsort(tensors, count, sizeof *tensors, by_place);
    uint64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        lt_stored *tensor = &tensors[i];
        tensor->offset += data_start;
        if (tensor->offset < end)
            return lt_fail(error, -EINVAL, "tensor %s overlaps %s in %s", tensor->name, tensors[i - 1].name,
                           tensor->shard->name);
        end = tensor->offset + tensor->bytes;
        if (end > file_bytes)
            return lt_fail(error, -EINVAL,
                           "tensor %s is truncated: it ends at byte %" PRIu64 ", but %s has only %" PRIu64
                           " (was the download cut short?)",
                           tensor->name, end, tensor->shard->name, file_bytes);
    }
    return 0;
}

static int read_header(const lt_shard *shard, uint64_t file_bytes, json_t **header, uint64_t *data_start,
                       lt_error *error) {
    uint64_t length = 0;
    int status = read_exactly(shard, 0, sizeof length, &length, error);
    if (status)
        return status;
    length = le64toh(length);
    if (length == 0 || length > MAX_HEADER_BYTES)
        return lt_fail(error, -EINVAL, "%s is not a safetensors file (a Git LFS pointer, perhaps)", shard->name);
    if (sizeof length + length > file_bytes)
        return lt_fail(error, -EINVAL, "%s is truncated within its header", shard->name);
    char *text = malloc(length);
    if (!text)
        return lt_fail(error, -ENOMEM, "out of memory");
    json_error_t fault;
    status = read_exactly(shard, sizeof length, length, text, error);
    if (!status && !(*header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &fault)))
        status = lt_fail(error, -EINVAL, "%s has a malformed header: %s", shard->name, fault.text);
    else if (!status && !json_is_object(*header))
        status = lt_fail(error, -EINVAL, "%s has a malformed header: it is not an object", shard->name);
    free(text);
    *data_start = sizeof length + length;
    return status;
}

/* They belong to the shard added last. */
static int add_tensors(lt_checkpoint *checkpoint, json_t *header, lt_error *error) {
    const lt_shard *shard = &checkpoint->shards[checkpoint->shard_count - 1];
    json_object_del(header, "__metadata__");
    lt_stored *grown =
        reallocarray(checkpoint->tensors, checkpoint->count + json_object_size(header) + 1, sizeof *grown);
    if (!grown)
        return lt_fail(error, -ENOMEM, "out of memory");
    checkpoint->tensors = grown;
    int status = 0;
    for (void *at = json_object_iter(header); at && !status; at = json_object_iter_next(header, at)) {
        lt_stored *tensor = &grown[checkpoint->count++];
        *tensor = (lt_stored){.name = strdup(json_object_iter_key(at)), .shard = shard};
        status = tensor->name ? parse_entry(json_object_iter_value(at), tensor, error)
                              : lt_fail(error, -ENOMEM, "out of memory");
    }
    return status;
}

static int add_shard(lt_checkpoint *checkpoint, const char *dir, const char *name, lt_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", dir, name);
    lt_shard *shard = &checkpoint->shards[checkpoint->shard_count++];
    shard->name = strdup(name);
    shard->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang the start */
    struct stat file;
    if (!shard->name || shard->fd < 0 || fstat(shard->fd, &file) != 0)
        return lt_fail(error, -EIO, "cannot open %s: %s", path, strerror(errno));

    json_t *header = NULL;
    uint64_t data_start = 0;
    size_t first = checkpoint->count;
    int status = read_header(shard, (uint64_t)file.st_size, &header, &data_start, error);
    if (!status)
        status = add_tensors(checkpoint, header, error);
    json_decref(header);
    if (status)
        return status;
    return place_tensors(checkpoint->tensors + first, checkpoint->count - first, data_start, (uint64_t)file.st_size,
                         error);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const lt_stored *)left)->name, ((const lt_stored *)right)->name);
}

static int add_shards(lt_checkpoint *checkpoint, const char *dir, json_t *names, lt_error *error) {
    checkpoint->shards = calloc(json_object_size(names), sizeof *checkpoint->shards);
    if (!checkpoint->shards)
        return lt_fail(error, -ENOMEM, "out of memory");
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        int status = add_shard(checkpoint, dir, json_object_iter_key(at), error);
        if (status)
            return status;
    }
    if (!checkpoint->count)
        return lt_fail(error, -EINVAL, "the safetensors files of %s hold no tensors", dir);
    lt_stored *tensors = checkpoint->tensors;
    qsort(tensors, checkpoint->count, sizeof *tensors, by_name);
    for (size_t i = 1; i < checkpoint->count; i++)
        if (by_name(&tensors[i - 1], &tensors[i]) == 0)
            return lt_fail(error, -EINVAL, "tensor %s is in both %s and %s", tensors[i].name,
                           tensors[i - 1].shard->name, tensors[i].shard->name);
    return 0;
}

int lt_checkpoint_open(const char *model_dir, lt_checkpoint *checkpoint, lt_error *error) {
    json_t *names = json_object();
    if (!names)
        return lt_fail(error, -ENOMEM, "out of memory");
    lt_checkpoint opened = {0};
    int status = find_shards(model_dir, names, error);
    if (!status)
        status = add_shards(&opened, model_dir, names, error);
    json_decref(names);
    if (status)
        lt_checkpoint_close(&opened);
    else
        *checkpoint = opened;
    return status;
}

void lt_checkpoint_close(lt_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->count; i++)
        free(checkpoint->tensors[i].name);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        if (checkpoint->shards[i].fd >= 0)
            close(checkpoint->shards[i].fd);
        free(checkpoint->shards[i].name);
    }
    free(checkpoint->tensors);
    free(checkpoint->shards);
    *checkpoint = (lt_checkpoint){0};
}

const lt_stored *lt_checkpoint_find(const lt_checkpoint *checkpoint, const char *name) {
    const lt_stored key = {.name = (char *)name};
    return bsearch(&key, checkpoint->tensors, checkpoint->count, sizeof key, by_name);
}
