#include "model/checkpoint/files.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { READ_BYTES = 1 << 16 };

static bool has_entry(DIR *listing, const char *pattern) {
    rewinddir(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch(pattern, entry->d_name, FNM_EXTMATCH) == 0)
            return true;
    return false;
}

int lt_folder_check(const char *dir, lt_error *error) {
    DIR *listing = opendir(dir);
    if (!listing && errno == ENOTDIR)
        return lt_fail(error, -ENOTDIR, "%s is a file, but a model is a folder with config.json and safetensors", dir);
    if (!listing)
        return 0; /* reading its files gives the cause */
    bool has_files = has_entry(listing, "@(config|tokenizer).json");
    int status = 0;
    if (!has_files && has_entry(listing, "snapshots"))
        status = lt_fail(error, -EINVAL, "%s is an entry of the hub's cache: give a folder in its snapshots/", dir);
    else if (!has_files && has_entry(listing, "*.gguf"))
        status = lt_fail(error, -ENOTSUP, "%s holds GGUF, which is not supported: use the model's safetensors", dir);
    closedir(listing);
    return status;
}

static int read_all(FILE *file, lt_buffer *contents) {
    do {
        if (lt_buffer_reserve(contents, READ_BYTES + 1) < 0)
            return -ENOMEM;
        contents->size += fread(contents->bytes + contents->size, 1, READ_BYTES, file);
        contents->bytes[contents->size] = '\0';
        if (ferror(file))
            return -EIO;
    } while (!feof(file));
    return 0;
}

int lt_folder_read(const char *dir, const char *name, lt_buffer *contents, lt_error *error) {
    char *path;
    if (asprintf(&path, "%s/%s", dir, name) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    FILE *file = fopen(path, "rbe");
    int status = file ? read_all(file, contents) : -errno;
    if (status < 0)
        lt_error_set(error, "cannot read %s: %s", path, strerror(-status));
    if (file)
        fclose(file);
    free(path);
    return status;
}

int lt_folder_read_json(const char *dir, const char *name, json_t **object, lt_error *error) {
    lt_buffer contents = {0};
    json_error_t fault;
    int status = lt_folder_read(dir, name, &contents, error);
    json_t *root =
        status < 0 ? NULL : json_loadb(contents.bytes, contents.size, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &fault);
    free(contents.bytes);
    if (status < 0)
        return status;
    if (!root)
        return lt_fail(error, -EINVAL, "%s/%s, line %d: %s", dir, name, fault.line, fault.text);
    if (!json_is_object(root)) {
        json_decref(root);
        return lt_fail(error, -EINVAL, "%s/%s is not a JSON object", dir, name);
    }
    *object = root;
    return 0;
}

int lt_folder_read_optional_json(const char *dir, const char *name, json_t **object, lt_error *error) {
    *object = NULL;
    int status = lt_folder_read_json(dir, name, object, error);
    return status == -ENOENT ? 0 : status;
}

int32_t lt_json_index(const json_t *value, int32_t limit) {
    double number = json_is_number(value) ? json_number_value(value) : -1;
    return number >= 0 && number < limit && number == (int32_t)number ? (int32_t)number : -1;
}

lt_string lt_json_text(const json_t *value) {
    return json_is_string(value) ? (lt_string){json_string_value(value), json_string_length(value)} : lt_string_of("");
}

const char *lt_json_name(const json_t *object, const char *key) {
    return lt_json_text(json_object_get(object, key)).data;
}
