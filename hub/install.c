#include "hub/install.h"

#include "base/file.h"
#include "hub/listing.h"
#include "hub/record.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#define CONFIG "config.json"
#define WITHDRAWN_CONFIG "config.json.updating"

lt_path lt_staged_path(const char *folder, const char *name, const char *version) {
    return lt_path_format("%s/" LT_STAGED_PREFIX "%s-%.40s", folder, name, version);
}

/* During a switch. */
static lt_path working_path(const char *folder, const char *name) {
    return lt_path_in(folder, strcmp(name, CONFIG) == 0 ? WITHDRAWN_CONFIG : name);
}

lt_path lt_installed_path(const char *folder, const char *name) {
    lt_path usual = lt_path_in(folder, name);
    return lt_path_exists(usual.text) ? usual : working_path(folder, name);
}

static int move(const char *from, const char *to, lt_error *error) {
    return rename(from, to) < 0 ? lt_fail(error, -EIO, "cannot rename %s: %s", from, strerror(errno)) : 0;
}

int lt_withdraw_config(const char *folder, lt_error *error) {
    lt_path config = lt_path_in(folder, CONFIG);
    int result = lt_path_exists(config.text) ? move(config.text, lt_path_in(folder, WITHDRAWN_CONFIG).text, error) : 0;
    lt_sync_folder(folder);
    return result;
}

static int set_aside(lt_hub *hub, const char *folder, const char *name, lt_error *error) {
    lt_path kept = lt_path_format("%s/%s.edited", folder, name);
    for (int number = 2; lt_path_exists(kept.text); number++)
        kept = lt_path_format("%s/%s.edited-%d", folder, name, number);
    int result = move(working_path(folder, name).text, kept.text, error);
    if (result == 0)
        lt_hub_note(hub, "your %s is not the hub's, and is kept as %s", name, kept.text);
    return result;
}

/* `entry` is NULL for a file that the new commit lacks. -ENOENT if its staged file has vanished. */
static int change_file(lt_hub *hub, const char *folder, const char *name, const json_t *entry, bool keeps_old,
                       lt_error *error) {
    lt_path place = working_path(folder, name), staged = lt_staged_path(folder, name, lt_record_text(entry, "digest"));
    struct stat facts;
    if (entry && !lt_path_exists(staged.text)) /* an earlier attempt should have moved it */
        return stat(place.text, &facts) == 0 && lt_record_entry_is_fresh(entry, &facts) ? 0 : -ENOENT;
    int result = keeps_old && lt_path_exists(place.text) ? set_aside(hub, folder, name, error) : 0;
    if (result < 0)
        return result;
    if (entry)
        return move(staged.text, place.text, error);
    if (unlink(place.text) < 0 && errno != ENOENT)
        return lt_fail(error, -EIO, "cannot remove %s: %s", place.text, strerror(errno));
    return 0;
}

int lt_install(lt_hub *hub, const char *folder, json_t *record, lt_error *error) {
    json_t *files = json_object_get(record, "files"), *action;
    const char *name;
    bool is_whole = true;
    int result = lt_withdraw_config(folder, error);
    json_object_foreach(json_object_get(record, "pending"), name, action) {
        if (result < 0 || !lt_hub_is_wanted(name))
            continue;
        bool keeps_old = !json_is_string(action) || strcmp(json_string_value(action), LT_PENDING_DISCARD) != 0;
        result = change_file(hub, folder, name, json_object_get(files, name), keeps_old, error);
        if (result == -ENOENT) {
            json_object_del(files, name);
            is_whole = false;
            result = 0;
        }
    }
    lt_path withdrawn = lt_path_in(folder, WITHDRAWN_CONFIG);
    is_whole = is_whole && lt_path_exists(withdrawn.text);
    lt_sync_folder(folder); /* or a power cut could keep the next rename and lose the others */
    if (result == 0 && is_whole)
        result = move(withdrawn.text, lt_path_in(folder, CONFIG).text, error);
    if (result < 0)
        return result;
    lt_sync_folder(folder);
    json_object_del(record, "pending");
    json_object_set_new(record, "complete", json_boolean(is_whole));
    return lt_record_save(folder, record, error);
}
