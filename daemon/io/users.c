#include "daemon/io/users.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/integer.h"

enum { MOST_DEFAULT_CONNECTIONS = 4096, QUIET_MS = 10000 };

static void forget_if_idle(lt_user *user) {
    if (user->ledger.accounts)
        return;
    LIST_REMOVE(user, link);
    free(user);
}

lt_account *lt_users_open_account(lt_users *users, uid_t uid, lt_string tenant) {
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
    lt_account *account = lt_account_open(&user->ledger, tenant);
    forget_if_idle(user);
    return account;
}

void lt_users_close_account(lt_account *account) {
    lt_user *user = lt_user_of(account);
    lt_account_close(account);
    forget_if_idle(user);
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
