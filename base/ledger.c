#include "base/ledger.h"

#include "base/integer.h"

#include <search.h>
#include <stdlib.h>

static int compare_names(const void *left, const void *right) {
    const lt_string *a = left, *b = right;
    if (a->size != b->size)
        return a->size < b->size ? -1 : 1;
    return a->size ? memcmp(a->data, b->data, a->size) : 0;
}

lt_account *lt_account_open(lt_ledger *ledger, lt_string name) {
    lt_account **found = tfind(&name, &ledger->accounts, compare_names);
    if (found)
        return lt_account_retain(*found);
    lt_account *account = calloc(1, sizeof *account + name.size + 1);
    if (!account)
        return NULL;
    if (name.size)
        memcpy(account + 1, name.data, name.size);
    *account = (lt_account){.name = {(const char *)(account + 1), name.size}, .ledger = ledger, .references = 1};
    if (tsearch(account, &ledger->accounts, compare_names))
        return account;
    free(account);
    return NULL;
}

lt_account *lt_account_retain(lt_account *account) {
    account->references++;
    return account;
}

void lt_account_close(lt_account *account) {
    if (!account || --account->references > 0)
        return;
    tdelete(account, &account->ledger->accounts, compare_names);
    free(account);
}

void lt_account_charge(lt_account *account, lt_resource resource, size_t amount) {
    account->held[resource] += amount;
    account->ledger->total[resource] += amount;
}

void lt_account_refund(lt_account *account, lt_resource resource, size_t amount) {
    account->held[resource] -= amount;
    account->ledger->total[resource] -= amount;
}

size_t lt_account_ceiling(const lt_account *account, size_t limit) {
    return account->name.size ? LT_CEIL_DIV(limit, 2) : limit;
}

bool lt_account_fits(const lt_account *account, lt_resource resource, size_t more, size_t limit) {
    size_t held = account->held[resource], others = account->ledger->total[resource] - held;
    return others <= limit && held + more <= lt_account_ceiling(account, limit - others);
}
