/* Divides limited resources fairly among tenants, without taking anything back. A tenant may hold at most half of what
 * the others leave. So k tenants that take all they can get 1/(k + 1) each, and the rest stays free for newcomers.
 * Not thread-safe. */
#pragma once

#include "base/slice.h"

typedef enum lt_resource {
    LT_RESOURCE_CONNECTIONS,
    LT_RESOURCE_REQUESTS,
    LT_RESOURCE_BYTES,
    LT_RESOURCE_IDLE_BYTES, /* held between requests */
    LT_RESOURCES
} lt_resource;

/* Starts zeroed, and holds no memory while no account is open. */
typedef struct lt_ledger {
    void *accounts; /* a tsearch tree, by name; NULL if there are none */
    size_t total[LT_RESOURCES];
} lt_ledger;

/* What one tenant holds. The account with the empty name is the owner's own, and may hold all that the others leave. */
typedef struct lt_account {
    lt_string name; /* first, as the tree's key; followed by a NUL */
    lt_ledger *ledger;
    size_t held[LT_RESOURCES];
    size_t references;
} lt_account;

/* Takes a reference to the tenant's account. NULL if memory runs out. */
lt_account *lt_account_open(lt_ledger *ledger, lt_string name);
lt_account *lt_account_retain(lt_account *account);

/* Drops a reference. The account must hold nothing when the last one goes. Accepts NULL. */
void lt_account_close(lt_account *account);

void lt_account_charge(lt_account *account, lt_resource resource, size_t amount);
void lt_account_refund(lt_account *account, lt_resource resource, size_t amount);

/* Whether it may hold `more` as well, if all accounts together may hold `limit`. */
bool lt_account_fits(const lt_account *account, lt_resource resource, size_t more, size_t limit);

/* The most that it may hold while the others hold nothing. */
size_t lt_account_ceiling(const lt_account *account, size_t limit);
