#include "client/measure/eval_journal.h"

#include "base/json_text.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

enum { FORMAT_VERSION = 1 };
static const char format_name[] = "latent-eval";

void lt_eval_journal_add(lt_eval_journal *journal, json_t *record) {
    FILE *file = journal->file;
    if (file && (json_dumpf(record, file, JSON_COMPACT) < 0 || fputc('\n', file) < 0 || fflush(file) != 0))
        journal->failure = record ? errno : ENOMEM;
    json_decref(record);
}

int lt_eval_journal_check(const lt_eval_journal *journal, lt_error *error) {
    return journal->failure ? lt_fail(error, -EIO, "cannot write %s: %s", journal->path, strerror(journal->failure))
                            : 0;
}

const json_t *lt_eval_journal_find(const lt_eval_journal *journal, const char *key) {
    return json_object_get(journal->records, key);
}

static int check_heading(const char *path, json_t *heading, json_t *settings, lt_error *error) {
    const char *format, *key;
    int version;
    if (json_unpack(heading, "{s:s, s:i}", "format", &format, "version", &version) < 0 ||
        strcmp(format, format_name) != 0)
        return lt_fail(error, -EINVAL, "%s was not written by --resume", path);
    if (version != FORMAT_VERSION)
        return lt_fail(error, -ENOTSUP, "%s has version %d, and this latent reads version %d", path, version,
                       FORMAT_VERSION);
    json_t *value;
    json_object_foreach(settings, key, value) {
        const json_t *before = json_object_get(json_object_get(heading, "settings"), key);
        if (json_equal(before, value))
            continue;
        char was[160] = "";
        json_dumpb(before ? before : json_null(), was, sizeof was - 1, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
        return lt_fail(error, -EINVAL, "%s was begun with another %s, %s; restore that or name a new file", path, key,
                       was);
    }
    return 0;
}

/* A record that was cut short is passed over, and so asked again. */
static int read_lines(lt_eval_journal *journal, json_t *settings, lt_error *error) {
    char *line = NULL;
    size_t capacity = 0;
    bool is_first = true, ends_line = true;
    int result = 0;
    for (ssize_t size; result == 0 && (size = getline(&line, &capacity, journal->file)) > 0; is_first = false) {
        json_t *record = lt_json_parse(lt_without_byte_order_mark((lt_string){line, (size_t)size}));
        json_object_del(record, "reasoning"); /* large, and only for people */
        if (is_first)
            result = check_heading(journal->path, record, settings, error);
        else
            json_object_set(journal->records, json_string_value(json_object_get(record, "key")), record);
        json_decref(record);
        ends_line = line[size - 1] == '\n';
    }
    free(line);
    if (result == 0 && !feof(journal->file))
        return lt_fail(error, -EIO, "cannot read %s: %s", journal->path, strerror(errno));
    if (result == 0 && !ends_line)
        fputc('\n', journal->file);
    return result;
}

int lt_eval_journal_open(lt_eval_journal *journal, const char *path, json_t *settings, lt_error *error) {
    *journal = (lt_eval_journal){.path = path, .records = json_object()};
    if (!(journal->file = fopen(path, "a+e")))
        return lt_fail(error, -EIO, "cannot write %s: %s", path, strerror(errno));
    if (flock(fileno(journal->file), LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return lt_fail(error, -EBUSY, "another evaluation is using %s", path);
    struct stat about;
    if (fstat(fileno(journal->file), &about) == 0 && about.st_size > 0)
        return read_lines(journal, settings, error);
    lt_eval_journal_add(
        journal, json_pack("{s:s, s:i, s:O}", "format", format_name, "version", FORMAT_VERSION, "settings", settings));
    return lt_eval_journal_check(journal, error);
}

void lt_eval_journal_close(lt_eval_journal *journal) {
    if (journal->file)
        fclose(journal->file);
    json_decref(journal->records);
    *journal = (lt_eval_journal){0};
}
