#include "client/http/unknown_keys.h"

#include "client/common/terminal.h"
#include "client/lib/request_keys.h"

#include <pthread.h>
#include <stdio.h>

enum { MAX_NAME_BYTES = 48, MAX_LOGGED_NAMES = 100 };

/* Only a name that looks like a key's is shown, since anything else may be the caller's text. */
void lt_log_unknown_key(const char *name) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char logged[MAX_LOGGED_NAMES][MAX_NAME_BYTES + 1];
    static size_t count;
    if (strlen(name) > MAX_NAME_BYTES || name[strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_.")])
        name = "(not shown)";
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < count && strcmp(logged[i], name) != 0)
        i++;
    bool is_new = i == count && count < MAX_LOGGED_NAMES;
    if (is_new)
        snprintf(logged[count++], sizeof *logged, "%s", name);
    pthread_mutex_unlock(&lock);
    if (is_new)
        lt_complain("ignoring the unknown request key %s%s", name,
                    i + 1 == MAX_LOGGED_NAMES ? "; no more will be logged" : "");
}

void lt_log_unknown_members(const char *name, json_t *object, const char *known) {
    const char *member;
    json_t *value;
    json_object_foreach(object, member, value) {
        char full_name[MAX_NAME_BYTES + 2];
        snprintf(full_name, sizeof full_name, "%s.%s", name, member);
        if (!json_is_null(value) && !lt_is_listed(known, member))
            lt_log_unknown_key(full_name);
    }
}
