#include "client/measure/eval_journal.h"

#include "base/file.h"
#include "base/json_text.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { FORMAT_VERSION = 1 };
static const char format_name[] = "latent-eval";

/* A line that the disk cannot take whole is taken back. */
static int append_line(int fd, const json_t *record) {
    char *text = json_dumps(record, JSON_COMPACT);
    if (!text)
        return -ENOMEM;
    size_t size = strlen(text);
    text[size] = '\n';
    off_t end = lseek(fd, 0, SEEK_END);
    int result = lt_write_all(fd, (lt_string){text, size + 1});
    if (result < 0)
        (void)!ftruncate(fd, end);
    free(text);
    return result;
}

void lt_eval_journal_add(lt_eval_journal *journal, json_t *record) {
    int result = journal->file ? append_line(fileno(journal->file), record) : 0;
    if (result < 0)
        journal->failure = -result;
    json_decref(record);
}

int lt_eval_journal_check(const lt_eval_journal *journal, lt_error *error) {
    return journal->failure ? lt_fail(error, -EIO, "cannot write %s: %s", journal->path, strerror(journal->failure))
                            : 0;
}

const json_t *lt_eval_journal_find(const lt_eval_journal *journal, const char *key) {
    return json_object_get(journal->records, key);
}

static int read_heading(const char *path, json_t *heading, json_t *recorded, lt_error *error) {
    const char *format;
    int version;
    if (json_unpack(heading, "{s:s, s:i}", "format", &format, "version", &version) < 0 ||
        strcmp(format, format_name) != 0)
        return lt_fail(error, -EINVAL, "%s was not written by --resume", path);
    if (version != FORMAT_VERSION)
        return lt_fail(error, -ENOTSUP, "%s has version %d, and this latent reads version %d", path, version,
                       FORMAT_VERSION);
    json_object_update(recorded, json_object_get(heading, "settings"));
    return 0;
}

/* Gathers the records, and the headings' settings into `recorded`. A record that was cut short is skipped, and so asked
 * again. */
static int read_lines(lt_eval_journal *journal, json_t *recorded, bool *ends_line, lt_error *error) {
    char *line = NULL;
    size_t capacity = 0;
    int result = 0;
    ssize_t size;
    for (bool is_first = true; result == 0 && (size = getline(&line, &capacity, journal->file)) > 0; is_first = false) {
        json_t *record = lt_json_read((lt_string){line, (size_t)size}, NULL);
        json_object_del(record, "reasoning"); /* large, and never graded */
        if (is_first || json_object_get(record, "format"))
            result = read_heading(journal->path, record, recorded, error);
        else
            json_object_set(journal->records, json_string_value(json_object_get(record, "key")), record);
        json_decref(record);
        *ends_line = line[size - 1] == '\n';
    }
    free(line);
    if (result == 0 && !feof(journal->file))
        return lt_fail(error, -EIO, "cannot read %s: %s", journal->path, strerror(errno));
    return result;
}

/* Fails for the first of `settings` that was recorded with another value. */
static int compare(const char *path, const json_t *recorded, json_t *settings, const char *advice, lt_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(settings, key, value) {
        const json_t *before = json_object_get(recorded, key);
        if (!before || json_equal(before, value))
            continue;
        char was[160] = "";
        json_dumpb(before, was, sizeof was - 1, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
        return lt_fail(error, -EINVAL, "%s was begun with another %s, %s; restore that or name a new file%s", path, key,
                       was, advice);
    }
    return 0;
}

static int check_settings(const char *path, json_t *recorded, const lt_eval_settings *settings, lt_error *error) {
    /* Release 0.1.0 recorded no fingerprint. Its journals go on under a later daemon. */
    bool is_unchecked = json_object_size(recorded) > 0 && !json_object_get(recorded, "model_fingerprint");
    if (is_unchecked)
        json_object_del(recorded, "version");
    int result = compare(path, recorded, settings->sampling, "", error);
    if (result == 0 && !settings->accepts_other_daemon)
        result =
            compare(path, recorded, settings->daemon,
                    ", or add --resume-anyway if the answers cannot differ, as for a copy of the same weights", error);
    if (result == 0 && is_unchecked)
        lt_complain("%s does not record its weights, and is taken to be of the present ones", path);
    return result;
}

/* Appends a heading unless the file has these settings already. */
static void record_settings(lt_eval_journal *journal, const json_t *recorded, const lt_eval_settings *settings) {
    json_t *all = json_copy(settings->sampling);
    json_object_update(all, settings->daemon);
    if (!json_equal(all, recorded))
        lt_eval_journal_add(
            journal, json_pack("{s:s, s:i, s:O}", "format", format_name, "version", FORMAT_VERSION, "settings", all));
    json_decref(all);
}

int lt_eval_journal_open(lt_eval_journal *journal, const char *path, const lt_eval_settings *settings,
                         lt_error *error) {
    *journal = (lt_eval_journal){.path = path, .records = json_object()};
    if (!(journal->file = fopen(path, "a+e")))
        return lt_fail(error, -EIO, "cannot write %s: %s", path, strerror(errno));
    int fd = fileno(journal->file);
    if (flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return lt_fail(error, -EBUSY, "another evaluation is using %s", path);
    json_t *recorded = json_object();
    bool ends_line = true, has_content = lseek(fd, 0, SEEK_END) > 0 && lseek(fd, 0, SEEK_SET) == 0;
    int result = has_content ? read_lines(journal, recorded, &ends_line, error) : 0;
    if (result == 0)
        result = check_settings(path, recorded, settings, error);
    if (result == 0) {
        journal->failure = ends_line ? 0 : -lt_write_all(fd, lt_string_of("\n"));
        record_settings(journal, recorded, settings);
        result = lt_eval_journal_check(journal, error);
    }
    json_decref(recorded);
    return result;
}

void lt_eval_journal_close(lt_eval_journal *journal) {
    if (journal->file)
        fclose(journal->file);
    json_decref(journal->records);
    *journal = (lt_eval_journal){0};
}
