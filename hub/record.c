#include "hub/record.h"

#include "base/file.h"
#include "base/paths.h"

#include <errno.h>
#include <stdlib.h>

enum { RECORD_VERSION = 1 };

json_t *lt_record_new(const char *revision, const char *commit) {
    return json_pack("{s:i, s:s, s:s, s:b, s:{}}", "version", RECORD_VERSION, "revision", revision, "commit", commit,
                     "complete", false, "files");
}

int lt_record_load(const char *folder, json_t **record, lt_error *error) {
    lt_path path = lt_path_in(folder, LT_RECORD_NAME);
    *record = json_load_file(path.text, 0, NULL);
    json_int_t version = json_integer_value(json_object_get(*record, "version"));
    if (version == RECORD_VERSION && json_is_object(json_object_get(*record, "files")))
        return 0;
    json_decref(*record);
    *record = NULL;
    return version > RECORD_VERSION ? lt_fail(error, -ENOTSUP, "%s was written by a later release", path.text) : 0;
}

int lt_record_save(const char *folder, const json_t *record, lt_error *error) {
    char *text = json_dumps(record, JSON_INDENT(1));
    int result =
        text ? lt_file_replace(lt_path_in(folder, LT_RECORD_NAME).text, lt_string_of(text), LT_FILE_USUAL, error)
             : lt_fail(error, -ENOMEM, "out of memory");
    free(text);
    return result;
}

bool lt_record_is_complete(const json_t *record) {
    return json_is_true(json_object_get(record, "complete"));
}

const char *lt_record_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static json_int_t mtime_ns(const struct stat *file) {
    uint64_t time = (uint64_t)file->st_mtim.tv_sec * 1000000000 + (uint64_t)file->st_mtim.tv_nsec;
    return (json_int_t)time;
}

json_t *lt_record_entry(int64_t size_bytes, const char *digest, const struct stat *checked) {
    return json_pack("{s:I, s:s, s:o}", "size", (json_int_t)size_bytes, "digest", digest, "mtime_ns",
                     checked ? json_integer(mtime_ns(checked)) : json_null());
}

int64_t lt_record_entry_size(const json_t *entry) {
    return json_integer_value(json_object_get(entry, "size"));
}

bool lt_record_entry_is_fresh(const json_t *entry, const struct stat *file) {
    const json_t *time = json_object_get(entry, "mtime_ns");
    return json_is_integer(time) && json_integer_value(time) == mtime_ns(file) &&
           lt_record_entry_size(entry) == file->st_size;
}
