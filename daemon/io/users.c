#include "daemon/io/users.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/integer.h"

enum { MOST_DEFAULT_CONNECTIONS = 4096, QUIET_MS = 10000 };

lt_user *lt_user_join(lt_users *users, uid_t uid) {
    lt_user *user = LIST_FIRST(users);
    while (user && user->uid != uid)
        user = LIST_NEXT(user, link);
    if (!user) {
        user = malloc(sizeof *user);
        if (!user)
            return NULL;
        *user = (lt_user){.uid = uid};
        LIST_INSERT_HEAD(users, user, link);
    }
    user->connections++;
    return user;
}

void lt_user_leave(lt_user *user) {
    if (--user->connections > 0)
        return;
    LIST_REMOVE(user, link);
    free(user);
}

bool lt_user_may_log(lt_user *user) {
    if (lt_ms_until(user->quiet_until_us) > 0)
        return false;
    user->quiet_until_us = lt_deadline_in(QUIET_MS);
    return true;
}

int lt_default_user_connections(void) {
    struct rlimit descriptors = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return (int)LT_MIN(descriptors.rlim_cur / 2, MOST_DEFAULT_CONNECTIONS);
}
