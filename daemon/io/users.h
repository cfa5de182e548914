/* What each uid and each of its tenants hold, against the limits that keep one from crowding out the rest. The server
 * keeps one list of users for connections, and the service one for requests. For the I/O thread only. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>

#include "base/ledger.h"

typedef struct lt_user {
    lt_ledger ledger; /* first, so that an account leads to its user */
    uid_t uid;
    int64_t quiet_until_us;
    LIST_ENTRY(lt_user) link;
} lt_user;

typedef LIST_HEAD(lt_users, lt_user) lt_users;

/* lt_account_open and lt_account_close for a tenant of a uid. A user exists while it has an account. */
lt_account *lt_users_open_account(lt_users *users, uid_t uid, lt_string tenant);
void lt_users_close_account(lt_account *account);

static inline lt_user *lt_user_of(const lt_account *account) {
    return (lt_user *)account->ledger;
}

/* True once in some seconds, so that a flood of refusals does not flood the log. */
bool lt_user_may_log(lt_user *user);

/* The default limit of connections, which leaves at least half of the process's descriptors to others. */
int lt_default_user_connections(void);
